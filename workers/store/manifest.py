"""A checkpoint's manifest: its files' checksums, its architecture and its sizes. All of this blocks."""

import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from muster.common.errors import SetupError
from muster.common.printable import printable
from muster.common.protocol.manifests import Build, File, Source
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.checkpoints.gguf_checkpoint import GgufCheckpoint
from muster.workers.checkpoints.locations.folder import BASE_FOLDER, ModelFile
from muster.workers.checkpoints.lora import ADAPTER_WEIGHTS, LoraCheckpoint
from muster.workers.checkpoints.sources import AskHub, local_path, open_checkpoint
from muster.workers.store.architecture import architecture_of, context_length_of, kv_values_of
from muster.workers.store.sizes import sizes_of

# Nothing else in a folder is ever sent: no optimiser state, no pickle, no hidden file.
_BESIDE_WEIGHTS = re.compile(
    r"[^./\\][^/\\]*\.(json|jinja|txt|model|tiktoken|py)|[0-9]+_\w+/\w+\.(json|safetensors)"
    r"|additional_chat_templates/\w+\.jinja"
)
_SHARD = re.compile(r"\w[^/\\\ud800-\udfff]*\.safetensors")
_TEXT_PARTS = {
    "tokenizer": re.compile(r"tokenizer\.json|vocab\.(json|txt)|[^/]+\.(model|tiktoken)"),
    "chat template": re.compile(r"chat_template\.(jinja|json)"),
}
_GGUF_TEXT_PARTS = {"tokenizer": "tokenizer.ggml.tokens", "chat template": "tokenizer.chat_template"}


def describe(path: str, revision: str | None, ask_hub: AskHub = "first") -> Source:
    """Weights on the hub are not downloaded for this, if it states their checksums."""
    checkpoint = open_checkpoint(path, revision, ask_hub)
    config, weights, listed = checkpoint.config, checkpoint.headers(), listed_files(checkpoint)
    if not weights.tensors:
        raise SetupError(f"{path} holds no weights. Give a whole model.")
    files = []
    for name, file in listed.items():
        try:
            files.append(File(name, *file.checksum()))
        except OSError as error:
            raise SetupError(f"Cannot read {name} of {path}: {error.strerror}. Check it and its permissions.") from None
    weight_paths = {checkpoint.files[name].path for name in checkpoint.weight_names()}
    numbers = {file.path: number for number, file in enumerate(listed.values()) if file.path in weight_paths}
    sizes = sizes_of(config, weights, numbers, takes_images=checkpoint.takes_images)
    return Source(
        path=path,
        revision=revision,
        files=tuple(files),
        architecture=architecture_of(config, weights),
        context_length=context_length_of(config),
        token_bytes=4 * kv_values_of(config),
        text_parts=_text_parts(checkpoint),
        is_folder=local_path(path) is not None,
        sizes=replace(sizes, is_ollamas_own=isinstance(checkpoint, GgufCheckpoint) and checkpoint.is_ollamas_own),
        info=checkpoint.info(),
    )


def listed_files(checkpoint: Checkpoint) -> dict[str, ModelFile]:
    """The files of its manifest, in order, by the names that they have in a copy."""
    if isinstance(checkpoint, GgufCheckpoint):
        return dict(sorted(checkpoint.files.items()))
    if isinstance(checkpoint, LoraCheckpoint):
        base = {
            f"{BASE_FOLDER}/{name}": file for name, file in listed_files(checkpoint.base).items() if "/" not in name
        }
        return _with_small_files(checkpoint.adapter, [ADAPTER_WEIGHTS]) | base
    if not all(map(_SHARD.fullmatch, shards := checkpoint.weight_names())):
        raise SetupError(f"{checkpoint.name} keeps its shards in folders, which is not supported. Put them at its top.")
    return _with_small_files(checkpoint, shards)


def local_paths(path: str, revision: str | None) -> list[Path]:
    """Where this machine may already have that model."""
    with suppress(SetupError):
        return [open_checkpoint(path, revision, "never").path]
    return []


def build_in(path: Path) -> Build:
    """The build of a local checkpoint. Refuses one whose weights are missing or cut short."""
    checkpoint = open_checkpoint(str(path), ask_hub="never")
    return Build(architecture_of(checkpoint.config, checkpoint.headers()), _text_parts(checkpoint))


def is_whole(path: Path, file: File) -> bool:
    try:
        return path.stat().st_size == file.size and ModelFile(path).checksum() == (file.size, file.sha256)
    except OSError:
        return False


def _text_parts(checkpoint: Checkpoint) -> frozenset[str]:
    """Trainers often save weights without them."""
    if isinstance(checkpoint, GgufCheckpoint):
        held = {part for part, key in _GGUF_TEXT_PARTS.items() if key in checkpoint.metadata}
        return frozenset(held | {"chat template"} if checkpoint.modelfile.chat_format else held)
    parts = {part for part, pattern in _TEXT_PARTS.items() if any(map(pattern.fullmatch, checkpoint.files))}
    if checkpoint.options("tokenizer_config.json").get("chat_template"):
        parts.add("chat template")
    return frozenset(parts)


def _with_small_files(checkpoint: Checkpoint, weights: list[str]) -> dict[str, ModelFile]:
    """The weights and the small files beside them.

    It leaves out a pipe, whose reading never ends, and a name that is not UTF-8, which no message can carry.
    """
    small = (
        name
        for name, file in checkpoint.files.items()
        if _BESIDE_WEIGHTS.fullmatch(name) and printable(name) == name and (file.is_here() or not file.path.exists())
    )
    return {name: checkpoint.files[name] for name in sorted({*weights, *small}) if name in checkpoint}
