"""A checkpoint's manifest, which names it by its files' content, and the memory that it needs on each backend."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from muster.common.cache_pools import BLOCK_SIZE, DEFAULT_PREFILL_TOKENS, FEWEST_STATE_SLOTS, pool_blocks
from muster.common.protocol.status import ModelInfo

PIECE_BYTES = 1 << 20  # that travel in one request; nginx takes no larger body unless it is told to
OLLAMAS_LAYOUT = "llama.cpp does not read Ollama's layout of this model. Take its GGUF from Hugging Face."

_WORKING_BYTES = 768 << 20  # a model's process, beside its weights and its cache
_CPU_WORKING_BYTES = 640 << 20  # the cpu backend's, which loads no torch, and packs some rows at a time
_VOCABULARY_ENTRY_BYTES = 1200  # in a tokenizer; Llama 3's and Gemma 4's take 1,100
_USUAL_TOKENIZER_BYTES = 96 << 20  # which the working bytes include
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8.5, "int4": 4.5}  # a weight, with its share of a scale
_BACKENDS = ("cpu", "cuda", "mlx", "transformers", "vllm", "llama.cpp")  # whose needs are known
BACKENDS_WITH = {  # those that take each of these options; a worker on any other refuses it
    "quantization": ("cpu", "mlx"),
    "kv_cache_dtype": ("cpu", "llama.cpp"),
    "experts_from_disk": ("cpu", "llama.cpp"),
}

# At most one folder deep, and never hidden or above: a machine writes under these names.
_FileName = Annotated[str, Meta(pattern=r"\A([^./\\\x00][^/\\\x00]*/)?[^./\\\x00][^/\\\x00]*\Z")]


class File(Struct, frozen=True, array_like=True):
    name: _FileName
    size: Annotated[int, Meta(ge=0)]
    sha256: str


class ByteRange(NamedTuple):
    file: int  # its place in `Source.files`
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


class PartSizes(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sizes of one layer, or of the embedding and the output head."""

    values: int = 0  # its parameters
    stored_bytes: int = 0
    cpu_bytes: dict[str, int] = {}  # as the cpu backend holds it, by the value of --quantization or --dtype
    cpu_expert_bytes: dict[str, int] = {}  # the experts' part of that
    kv_values: int = 0  # cached for each token
    index_values: int = 0  # those of them that are always float32
    is_windowed: bool = False  # it attends only within a sliding window
    state_values: int = 0  # recurrent state for each sequence
    ranges: tuple[ByteRange, ...] = ()  # where its tensors are stored


class ModelSizes(Struct, frozen=True, kw_only=True):
    """A model's sizes, layer by layer. One that our decoder cannot run counts as one layer."""

    head: PartSizes
    layers: tuple[PartSizes, ...]
    obstacle: str | None = None  # why our decoder cannot run it
    cuda_obstacle: str | None = None  # why it can on the cpu backend alone
    vocab_size: int = 0
    window: int | None = None  # the largest sliding window, in tokens
    vision: PartSizes | None = None  # of a model that takes images: what it has beside its text model
    is_quantized: bool = False  # as it is stored
    is_ollamas_own: bool = False  # a GGUF in a layout that only the cpu backend reads
    cuts: tuple[int, ...] = ()  # the layers at which a stage may begin, from 0
    headers: tuple[ByteRange, ...] = ()  # of the weight files, which every stage reads


class LoadOptions(NamedTuple):
    """How and where a model is loaded. The values are those of the flags."""

    backend: str = "auto"
    device: str = "cpu"  # or `cuda` or `apple`
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    experts_from_disk: bool = False
    max_prefill_tokens: int = DEFAULT_PREFILL_TOKENS
    is_text_only: bool = False  # other flags keep a model that takes images on our own engine
    has_mlx: bool = True  # a Mac without it runs models as any CPU does


class Footprint(NamedTuple):
    """The memory that a model takes, in bytes."""

    head_bytes: int  # the embedding and the output head
    layer_bytes: tuple[int, ...]
    layer_token_bytes: tuple[int, ...]  # the KV cache, for each token
    layer_sequence_bytes: tuple[int, ...]  # recurrent state, for each sequence
    working_bytes: int  # the process, also at the peak of loading
    cuts: tuple[int, ...] = ()  # the layers at which a stage may begin; none if the backend cannot split it
    refusal: str | None = None  # why that backend cannot load it so
    layer_window_bytes: tuple[int, ...] = ()  # for each token within `window`, in place of `layer_token_bytes`
    window: int | None = None  # None if the backend frees nothing behind a sliding window
    max_prefill_tokens: int = DEFAULT_PREFILL_TOKENS
    tokenizer_bytes: int = 0  # of a large one, beyond `working_bytes`

    def memory(self, cache_tokens: int, layers: range | None = None, sequences: int = 1) -> int:
        """Layers that begin at 0 come with the head."""
        own = slice(None) if layers is None else slice(layers.start, layers.stop)
        weights = sum(self.layer_bytes[own]) + (0 if own.start else self.head_bytes + self.tokenizer_bytes)
        blocks, window_blocks = pool_blocks(cache_tokens, self.window, self.max_prefill_tokens)
        paged = blocks * sum(self.layer_token_bytes[own]) + window_blocks * sum(self.layer_window_bytes[own])
        states = max(sequences, FEWEST_STATE_SLOTS) * sum(self.layer_sequence_bytes[own])
        return self.working_bytes + weights + BLOCK_SIZE * paged + states

    def cache_tokens_within(self, memory: int) -> int:
        """The largest cache with which the whole model takes no more than that."""
        return bisect_right(range(1, memory), memory, key=self.memory)


class Source(Struct, frozen=True, kw_only=True):
    """A manifest. This is stored, so a field added here needs a default."""

    path: str  # the model's name, as the admin gave it
    revision: str | None = None
    files: tuple[File, ...]
    architecture: dict[str, str] = {}
    context_length: int | None = None
    token_bytes: int = 0  # of a KV cache in float32, for a machine that cannot read `sizes`
    text_parts: frozenset[str] = frozenset()  # "tokenizer" and "chat template", if it has them
    is_folder: bool = False  # or a file, or Ollama's; so the hub's model of that name, if there is one, is another
    # These are None in what an earlier release stored.
    sizes: ModelSizes | None = None
    info: ModelInfo | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.files)).hexdigest()[:32]

    @property
    def version(self) -> str:
        """The label of a model that has been updated to these weights."""
        return self.digest[:12]

    @property
    def build(self) -> "Build":
        return Build(self.architecture, self.text_parts)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_detailed(self) -> bool:
        return self.sizes is not None

    @property
    def is_gguf(self) -> bool:
        return any(file.name.endswith(".gguf") for file in self.files)

    @property
    def is_ollamas_own(self) -> bool:
        return bool(self.sizes and self.sizes.is_ollamas_own)

    @property
    def is_adapter(self) -> bool:
        """A LoRA adapter, with its base model in a folder of its own."""
        return any(file.name == "base/config.json" for file in self.files)

    @property
    def sparse_files(self) -> list[int]:
        """The weight files, of which a stage needs only some ranges."""
        return sorted({span.file for span in self.sizes.headers}) if self.sizes else []

    def ranges_for(self, layers: range) -> tuple[ByteRange, ...]:
        """The byte ranges of `sparse_files` that these layers need. Layers that begin at 0 come with the head."""
        if self.sizes is None:
            return ()
        parts = [*self.sizes.layers[layers.start : layers.stop], *([] if layers.start else [self.sizes.head])]
        return joined([*self.sizes.headers, *(span for part in parts for span in part.ranges)])

    def bytes_for(self, layers: range | None) -> int:
        """What a machine must fetch to run those layers."""
        if layers is None:
            return self.size
        whole = self.size - sum(self.files[number].size for number in self.sparse_files)
        return whole + sum(span.length for span in self.ranges_for(layers))

    def footprint(self, precision: LoadOptions) -> Footprint:
        if (sizes := self.sizes) is None or (backend := self._backend(sizes, precision)) not in _BACKENDS:
            return Footprint(0, (self.size,), (self.token_bytes,), (0,), _WORKING_BYTES)
        precision = precision._replace(backend=backend)
        is_ours = backend in ("cpu", "cuda") and sizes.obstacle is None
        window = sizes.window if backend == "cpu" else None
        beside = [sizes.head, *([sizes.vision] if sizes.vision and backend in ("transformers", "vllm") else [])]
        weight_bytes = partial(self._weight_bytes, sizes, precision)
        if backend == "cpu":
            usual = "float16" if sizes.is_quantized or precision.quantization else "float32"
            kv_bytes = 2 if precision.kv_cache_dtype.replace("auto", usual) == "float16" else 4
        else:
            kv_bytes = (
                4 if precision.dtype == "float32" or (backend, precision.device) == ("transformers", "cpu") else 2
            )

        def token_bytes(*, in_window: bool) -> tuple[int, ...]:
            return tuple(
                kv_bytes * layer.kv_values + (4 - kv_bytes) * layer.index_values
                if in_window == bool(window and layer.is_windowed)
                else 0
                for layer in sizes.layers
            )

        return Footprint(
            head_bytes=sum(map(weight_bytes, beside)),
            layer_bytes=tuple(map(weight_bytes, sizes.layers)),
            layer_token_bytes=token_bytes(in_window=False),
            layer_sequence_bytes=tuple(4 * layer.state_values for layer in sizes.layers),
            working_bytes=_CPU_WORKING_BYTES if backend in ("cpu", "llama.cpp") else _WORKING_BYTES,
            cuts=sizes.cuts if is_ours else (),
            refusal=self._refusal(sizes, precision),
            layer_window_bytes=token_bytes(in_window=True),
            window=window,
            max_prefill_tokens=precision.max_prefill_tokens,
            tokenizer_bytes=max(0, _VOCABULARY_ENTRY_BYTES * sizes.vocab_size - _USUAL_TOKENIZER_BYTES),
        )

    def _weight_bytes(self, sizes: ModelSizes, precision: LoadOptions, part: PartSizes) -> int:
        narrowed = precision.quantization or precision.dtype
        if precision.backend == "cpu" and sizes.obstacle is None:
            on_disk = part.cpu_expert_bytes.get(narrowed, 0) if precision.experts_from_disk else 0
            return part.cpu_bytes.get(narrowed, part.stored_bytes) - on_disk
        if self.is_gguf:
            return part.stored_bytes
        held = int(part.values * _BITS[narrowed] / 8) if narrowed in _BITS else part.stored_bytes
        if precision.backend != "transformers":
            return held
        if sizes.is_quantized:  # a CPU has no kernels for most methods, so there the weights are expanded
            return max(held, 2 * part.values) if precision.device == "cpu" else part.stored_bytes
        # While it converts them, the stored weights are mapped beside their copy.
        return held + part.stored_bytes if precision.device == "cpu" and held != part.stored_bytes else held

    def _backend(self, sizes: ModelSizes, precision: LoadOptions) -> str:
        """The one that a worker would choose."""
        if precision.backend != "auto":
            return precision.backend
        if sizes.is_ollamas_own:
            return "cpu"
        if self.is_gguf:
            return "cpu" if precision.device == "cpu" and sizes.obstacle is None else "llama.cpp"
        if sizes.vision and not (precision.is_text_only or precision.quantization or precision.experts_from_disk):
            return "transformers"
        if precision.device == "apple" and precision.has_mlx:
            return "mlx"
        is_declined = sizes.obstacle or (precision.device == "cuda" and sizes.cuda_obstacle)
        return "transformers" if is_declined else "cuda" if precision.device == "cuda" else "cpu"

    def _refusal(self, sizes: ModelSizes, precision: LoadOptions) -> str | None:
        backend = precision.backend
        if not self.is_gguf and backend == "llama.cpp":
            return "The llama.cpp backend runs only GGUF files."
        if sizes.is_ollamas_own and sizes.obstacle:
            return f"{sizes.obstacle.partition('. ')[0].rstrip('.')}, and {OLLAMAS_LAYOUT}"
        if sizes.is_ollamas_own and (backend != "cpu" or precision.device == "cuda"):
            return f"Only the cpu backend runs it, on a CPU, and {OLLAMAS_LAYOUT}"
        if self.is_gguf and backend not in ("cpu", "llama.cpp"):
            return f"The {backend} backend does not run GGUF files. Use cpu or llama.cpp."
        if obstacle := {"cpu": sizes.obstacle, "cuda": sizes.obstacle or sizes.cuda_obstacle}.get(backend):
            return obstacle
        for name, backends in BACKENDS_WITH.items():
            if backend not in backends and getattr(precision, name) != getattr(LoadOptions(), name):
                return (
                    f"The {backend} backend has no --{name.replace('_', '-')}, which is for {' and '.join(backends)}."
                )
        return None


def joined(spans: Iterable[ByteRange], gap: int = 0) -> tuple[ByteRange, ...]:
    """Sorted, with those that overlap or lie within `gap` bytes of each other as one."""
    result: list[ByteRange] = []
    for span in sorted(spans):
        if result and (last := result[-1]).file == span.file and span.start <= last.end + gap:
            result[-1] = last._replace(end=max(last.end, span.end))
        else:
            result.append(span)
    return tuple(result)


class Build(NamedTuple):
    """What other weights must have in common with a checkpoint to replace it."""

    architecture: dict[str, str]
    text_parts: frozenset[str]

    def objection_to(self, new: "Build") -> str | None:
        """Why `new` cannot replace this architecture, as the end of a sentence.

        What only one states is not compared.
        """
        for name, old in self.architecture.items():
            if (other := new.architecture.get(name, old)) != old:
                return f"is another architecture: its `{name}` is {other}, and that of the weights now served is {old}."
        if lacking := self.text_parts - new.text_parts:
            return f"has no {' and no '.join(sorted(lacking, reverse=True))}. Save the model's tokenizer there too."
        return None
