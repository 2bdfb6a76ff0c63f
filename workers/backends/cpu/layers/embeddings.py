"""The token embedding, per-layer embeddings and the n-gram embedding. Tables are read by row, from the checkpoint."""

import math

import numpy as np

from muster.workers.backends.cpu.cache import LayerCache
from muster.workers.backends.cpu.kernels.layers import elementwise
from muster.workers.backends.cpu.kernels.layers.streams import gate_by_match
from muster.workers.backends.cpu.kernels.simd import Ints
from muster.workers.backends.cpu.layers.recorder import Destination, Recorder
from muster.workers.backends.cpu.layers.recurrent import record_conv, state_chunks
from muster.workers.backends.cpu.packing.cache import WeightCache
from muster.workers.backends.cpu.workspace import Buffer
from muster.workers.models.forward_batch import ForwardBatch
from muster.workers.models.spec import Embedding, ModelSpec, NgramEmbedding, PerLayerEmbedding, PerLayerInput
from muster.workers.parallel.tensor.group import Group

_GATES = {"silu": elementwise.SILU, "gelu_tanh": elementwise.GELU_TANH}


def record_embedding(recorder: Recorder, state: Buffer, spec: Embedding, model: ModelSpec, group: Group) -> None:
    """Fills `state`, [tokens, ModelSpec.state_width]."""
    *streams, per_layer = recorder.split(state, [model.hidden_size] * model.streams + [model.per_layer_size])
    # A trainer may save over its last checkpoint. The hub's cache, whose files are links, is never written over.
    paths = [extent.path for extent in spec.table.extents()]
    may_change = any(path.suffix == ".safetensors" and not path.is_symlink() for path in paths)
    read_rows, own = spec.table.row_reader(WeightCache().folder if may_change else None), model.vocabulary

    def look_up() -> None:
        ids = recorder.batch.token_ids
        if len(own) == model.vocab_size:
            rows = read_rows(ids)
        else:  # each rank has some of the rows, and gives zeros for the others
            rows = read_rows(ids.clip(own.start, own.stop - 1) - own.start)
            rows[(ids < own.start) | (ids >= own.stop)] = 0
            group.all_reduce(rows)
        for stream in streams:
            np.multiply(rows, spec.scale, out=stream.array)

    recorder.program.call_python(look_up)
    if spec.per_layer:
        _record_per_layer_embedding(recorder, per_layer, streams[0], spec.per_layer)


def _record_per_layer_embedding(recorder: Recorder, out: Buffer, x: Buffer, spec: PerLayerEmbedding) -> None:
    read_rows, table_scale = spec.table.row_reader(), math.sqrt(spec.norm.weight.size / 2)
    recorder.program.call_python(lambda: np.multiply(read_rows(recorder.batch.token_ids), table_scale, out=out.array))
    projected = recorder.workspace.buffer(out.size)
    recorder.linear_to(Destination(projected, 1 / math.sqrt(x.size)), x, spec.projection)
    recorder.norm_to(Destination(out, math.sqrt(1 / 2), adds=True), projected, spec.norm)


def record_per_layer_input(
    recorder: Recorder, target: Destination, x: Buffer, spec: PerLayerInput, own: Buffer
) -> None:
    """`own` is this layer's row of the per-layer embedding."""
    (gated,) = recorder.linears(x, spec.gate)
    recorder.row_by_row(elementwise.gate, gated, gated, own, own.size, _GATES[spec.activation.kind])
    recorder.linear_to(target, gated, spec.output)


def record_ngram_embedding(recorder: Recorder, hidden: Buffer, spec: NgramEmbedding, cache: LayerCache) -> None:
    """Adds to `hidden`, [tokens, streams * hidden size]."""
    read_rows, embedded = spec.table.row_reader(), recorder.workspace.buffer(spec.key.inputs)

    def look_up() -> None:
        rows = spec.row_indices(_advance_ngrams(recorder.batch, cache["ngram_ids"]))
        embedded.array[:] = read_rows(rows.reshape(-1)).reshape(len(rows), -1)

    recorder.program.call_python(look_up)
    keys, value = recorder.linears(embedded, spec.key, spec.value)
    recorder.norm_to(Destination(keys), keys, spec.key_norm)
    queries, gated = recorder.normed(hidden, spec.query_norm), recorder.workspace.buffer(hidden.size)
    recorder.row_by_row(gate_by_match, gated, queries, keys, value, hidden.size // value.size, value.size)
    normed = recorder.normed(gated, spec.conv_norm)
    convolved = record_conv(recorder, normed, spec.conv, cache["ngram_conv"], dilation=spec.order, has_silu=True)
    for part in (gated, convolved):
        recorder.copy_to(Destination(hidden, adds=True), part)


def _advance_ngrams(batch: ForwardBatch, state: Ints) -> Ints:
    """[tokens, order]: each token's id, then those before it. `state` is [slots, order - 1], and is brought on."""
    history = state.shape[1]
    ngrams = np.empty((len(batch.token_ids), history + 1), np.int64)
    for first, count, source, slot in state_chunks(batch).tolist():
        earlier = state[source, ::-1] if source >= 0 else np.full(history, -1)
        ids = np.concatenate([earlier, batch.token_ids[first : first + count]])
        ngrams[first : first + count] = np.lib.stride_tricks.sliding_window_view(ids, history + 1)[:, ::-1]
        state[slot] = ngrams[first + count - 1, :history]
    is_snapshot = batch.snapshot_slots >= 0
    state[batch.snapshot_slots[is_snapshot]] = ngrams[is_snapshot, :history]
    return ngrams
