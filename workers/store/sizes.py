"""A checkpoint's sizes, layer by layer, for its manifest: from its spec and the cpu backend's own reckoning."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from muster.common.errors import SetupError
from muster.common.protocol.manifests import ByteRange, ModelSizes, PartSizes, joined
from muster.workers.backends.cpu.precision import Precision
from muster.workers.backends.cpu.sizes import has_half_cache, weight_bytes
from muster.workers.backends.cuda.kinds import check_kinds
from muster.workers.checkpoints.extents import Extent
from muster.workers.checkpoints.tensor import Tensor
from muster.workers.checkpoints.weight_source import WeightSource
from muster.workers.models.families import build_spec
from muster.workers.models.spec import Layer, ModelSpec, tensors
from muster.workers.models.stages import layer_groups
from muster.workers.store.architecture import kv_values_of

# By the value of --quantization, or else of --dtype.
_CPU_PRECISIONS = {"auto": Precision(), "int8": Precision(bits=8), "int4": Precision(bits=4)} | {
    dtype: Precision(dtype) for dtype in ("float32", "float16", "bfloat16")
}
_GAP_BYTES = 1 << 16  # ranges that are closer than this are fetched as one


def sizes_of(
    config: Mapping[str, Any], weights: WeightSource, numbers: Mapping[Path, int], *, takes_images: bool = False
) -> ModelSizes:
    """`numbers` gives each weight file's place in the manifest."""
    stored = [extent for tensor in weights.tensors.values() for extent in tensor.extents() if extent.path in numbers]
    try:
        spec = build_spec(config, weights)
    except SetupError as error:
        whole = _sizes(weights.tensors.values(), kv_values=kv_values_of(config))
        vision = PartSizes() if takes_images else None
        return ModelSizes(head=PartSizes(), layers=(whole,), obstacle=str(error)[:400], vision=vision)

    starts: dict[Path, int] = {}
    for extent in stored:
        starts[extent.path] = min(extent.offset, starts.get(extent.path, extent.offset))
    used = {extent for tensor in tensors(spec) for extent in tensor.extents()}
    others = (tensor for tensor in weights.tensors.values() if used.isdisjoint(tensor.extents()))
    return replace(
        sizes_of_spec(spec, numbers),
        vision=_sizes(others) if takes_images else None,
        headers=_ranges((Extent(path, 0, start) for path, start in starts.items()), numbers),
    )


def sizes_of_spec(spec: ModelSpec, numbers: Mapping[Path, int]) -> ModelSizes:
    def part(piece: Any) -> PartSizes:
        def packed(*, only_experts: bool) -> dict[str, int]:
            return {
                name: weight_bytes(piece, each, only_experts=only_experts) for name, each in _CPU_PRECISIONS.items()
            }

        return _sizes(
            own := tensors(piece),
            cpu_bytes=packed(only_experts=False),
            cpu_expert_bytes={name: size for name, size in packed(only_experts=True).items() if size},
            ranges=_ranges((extent for tensor in own for extent in tensor.extents()), numbers),
            **_cache_sizes(piece) if isinstance(piece, Layer) else {},
        )

    return ModelSizes(
        head=part((spec.embedding, spec.head)),
        layers=tuple(map(part, spec.layers)),
        cuda_obstacle=_cuda_obstacle(spec),
        vocab_size=spec.vocab_size,
        window=spec.window,
        is_quantized=has_half_cache(spec, "auto", is_quantizing=False),
        cuts=tuple(group.start for group in layer_groups(spec)),
    )


def _cache_sizes(layer: Layer) -> dict[str, Any]:
    attention = layer.attention
    return {
        "kv_values": layer.kv_size,
        "index_values": attention.indexer.head_dim if attention and attention.indexer and layer.kv_size else 0,
        "is_windowed": bool(attention and attention.window),
        "state_values": layer.state_size,
    }


def _cuda_obstacle(spec: ModelSpec) -> str | None:
    try:
        check_kinds(spec)
    except SetupError as error:
        return f"{str(error).partition('. ')[0]}."
    return None


def _sizes(own: Iterable[Tensor], **more: Any) -> PartSizes:
    own = list(own)
    return PartSizes(
        values=sum(tensor.size for tensor in own), stored_bytes=sum(tensor.nbytes for tensor in own), **more
    )


def _ranges(extents: Iterable[Extent], numbers: Mapping[Path, int]) -> tuple[ByteRange, ...]:
    listed = (extent for extent in extents if extent.path in numbers)
    return joined((ByteRange(numbers[path], start, start + length) for path, start, length in listed), _GAP_BYTES)
