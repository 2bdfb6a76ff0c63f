"""Attention with its options, and the indexer of sparse attention."""

import numpy as np

from muster.workers.backends.cpu.cache import LayerCache
from muster.workers.backends.cpu.kernels.layers import elementwise, indexer
from muster.workers.backends.cpu.kernels.layers.attention import attend, query_bands, store_kv
from muster.workers.backends.cpu.layers.recorder import Destination, Recorder, floats_or
from muster.workers.backends.cpu.program import Variable
from muster.workers.backends.cpu.workspace import Buffer
from muster.workers.models.forward_batch import ForwardBatch
from muster.workers.models.spec import Attention, Indexer, Norm, QueryScaling, Rope

_NO_WINDOW = 1 << 40


class AttentionRecorder:
    def __init__(self, recorder: Recorder, spec: Attention, cache: LayerCache, *, frees_window: bool) -> None:
        """With `spec.kv_source`, `cache` is that layer's."""
        self._recorder, self._spec, self._cache = recorder, spec, cache
        self._pool_prefix = "window_" if spec.window and frees_window else ""

    def record(self, target: Destination, x: Buffer, norm: Norm | None, threads: int) -> None:
        """`norm` is the one that made `x`."""
        recorder, spec = self._recorder, self._spec
        parts = list(dict.fromkeys(part for part in (spec.query, spec.output_gate, spec.key, spec.value) if part))
        outputs = dict(zip(parts, recorder.linears(x, *parts, role="qkv", norm=norm), strict=True))
        q = outputs[spec.query]
        self._norm_and_rotate(q, spec.heads, spec.query_norm)
        if spec.key and spec.value:
            self._store(outputs[spec.key], outputs[spec.value])

        kv_heads, group = spec.kv_heads, spec.heads // spec.kv_heads
        bands = recorder.step_input(
            ("bands", kv_heads, group),
            lambda batch: query_bands(batch.query_lens, batch.block_table_starts, kv_heads, group, threads),
        )
        scaling = spec.query_scaling or QueryScaling(beta=0, period=1)
        mixed = recorder.workspace.buffer(q.size)
        recorder.program.call_parallel(
            attend,
            mixed,
            q,
            self._cache["keys"],
            self._cache["values"],
            group,
            spec.window or _NO_WINDOW,
            (float(spec.scale), float(scaling.beta), scaling.period),
            floats_or(spec.sinks, 0, 0),
            self._select(x, spec.indexer) if spec.indexer else np.empty((0, 0), np.bool_),
            spec.indexer.group_size if spec.indexer else 0,
            recorder.batch_field("positions"),
            bands,
            self._pool_field("block_tables"),
        )
        if spec.output_gate:
            recorder.gate(mixed, outputs[spec.output_gate], elementwise.SIGMOID)
        recorder.linear_to(target, mixed, spec.output, "out")

    def _store(self, k: Buffer, v: Buffer) -> None:
        recorder, spec = self._recorder, self._spec
        if v is k:
            v = recorder.workspace.buffer(k.size)
            recorder.copy_to(Destination(v), k)
        if spec.value_norm:
            recorder.norm_to(Destination(v), v, spec.value_norm)
        self._norm_and_rotate(k, spec.kv_heads, spec.key_norm)
        pages = self._cache["keys"], self._cache["values"]
        recorder.program.call_parallel(store_kv, *pages, k, v, self._pool_field("slot_mapping"))

    def _select(self, x: Buffer, spec: Indexer) -> Variable:
        """[tokens, groups]: whether each token sees each group."""
        recorder, cache, size = self._recorder, self._cache["index_keys"], spec.group_size

        def no_selection(batch: ForwardBatch) -> object:
            return np.empty((len(batch.positions), batch.positions.max() // size + 1), np.bool_)

        positions = recorder.batch_field("positions")
        starts = recorder.step_input("starts", lambda batch: np.repeat(batch.block_table_starts, batch.query_lens))
        places = positions, starts, self._pool_field("block_tables")
        queries, keys = recorder.linears(x, spec.query, spec.key)
        self._norm_and_rotate(queries, spec.heads, spec.query_norm)

        pooled = recorder.workspace.buffer(spec.head_dim)
        recorder.program.call(indexer.pool_index_keys, pooled, keys, cache, size, *places)
        self._norm_and_rotate(pooled, 1, spec.key_norm, shift=1 - size)  # to the group's first position
        recorder.program.call(
            indexer.store_group_keys, cache, pooled, size, positions, self._pool_field("slot_mapping")
        )

        selected = recorder.step_input(("selected", size), no_selection)
        recorder.program.call_parallel(
            indexer.select_groups, selected, queries, spec.heads, cache, size, spec.top_groups, *places, from_tokens=2
        )
        return selected

    def _norm_and_rotate(self, x: Buffer, heads: int, norm: Norm | None, *, shift: int = 0) -> None:
        if norm:
            self._recorder.norm_to(Destination(x), x, norm)
        if rope := self._spec.rope:
            self._recorder.row_by_row(elementwise.rope, x, heads, x.size // heads, self._rotations(rope, shift))

    def _rotations(self, rope: Rope, shift: int) -> Variable:
        frequencies, scale = rope.frequencies.to_float32(), float(rope.scale)
        return self._recorder.step_input(
            (rope, shift), lambda batch: elementwise.rotations(batch.positions, shift, frequencies, scale)
        )

    def _pool_field(self, name: str) -> Variable:
        return self._recorder.batch_field(self._pool_prefix + name)
