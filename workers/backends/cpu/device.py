"""A `ModelSpec` on the CPU kernels. It knows kinds of layer, never families. Activations are float32.

The model is recorded in four parts: the embedding, the body, the tail and the head. The body ends with the last block
that writes to the cache. So nothing later needs the tail's work on a token whose logits are not wanted, and a prefill
skips it: that is the last MLP, and every layer that shares an earlier one's keys and values.
"""

import numpy as np

from muster.workers.backends.cpu.cache import allocate_cache
from muster.workers.backends.cpu.kernels.layers.elementwise import softcap
from muster.workers.backends.cpu.kernels.matmul.matmul import WRITE
from muster.workers.backends.cpu.kernels.simd import Floats
from muster.workers.backends.cpu.kernels.thread_pool import ThreadPool
from muster.workers.backends.cpu.layers.attention import AttentionRecorder
from muster.workers.backends.cpu.layers.embeddings import (
    record_embedding,
    record_ngram_embedding,
    record_per_layer_input,
)
from muster.workers.backends.cpu.layers.feed_forward import record_mlp, record_mlp_and_moe, record_moe
from muster.workers.backends.cpu.layers.recorder import Destination, Recorder
from muster.workers.backends.cpu.layers.recurrent import record_delta_net, record_short_conv
from muster.workers.backends.cpu.layers.residual import block_input, residual_block
from muster.workers.backends.cpu.packing.weights import Packer
from muster.workers.backends.cpu.program import Variable
from muster.workers.backends.cpu.workspace import Workspace
from muster.workers.engine.cache.layout import CacheLayout
from muster.workers.models.forward_batch import ForwardBatch
from muster.workers.models.spec import Attention, GatedDeltaNet, Head, Layer, Linear, Mlp, ModelSpec, Moe, Norm
from muster.workers.parallel.tensor.group import Group


class CpuDevice:
    def __init__(
        self, spec: ModelSpec, layout: CacheLayout, packer: Packer, pool: ThreadPool, group: Group, *, is_half: bool
    ) -> None:
        """Records the model, and hands its matrices to `packer`. `is_half` keeps keys and values in float16."""
        self._spec, self._layout, self._group, self._threads = spec, layout, group, pool.threads
        self._ranks = group if group.size > 1 else None
        self._caches, self.cache_arrays = allocate_cache(spec, layout, is_half=is_half)
        self._workspace = workspace = Workspace()
        self._parts = [Recorder(pool.state, workspace, packer) for _ in range(4)]
        self._embedding, self._body, self._tail, self._head = self._parts
        self._state = workspace.buffer(spec.state_width)
        self._hidden = workspace.columns(self._state, 0, spec.streams * spec.hidden_size)
        self._logits = Variable(np.empty((0, 0), np.float32))

        if spec.embedding:
            with workspace.scope():
                record_embedding(self._embedding, self._state, spec.embedding, spec, group)
        last_writer = max((layer.index for layer in spec.layers if self._caches[layer.index]), default=-1)
        for layer in spec.layers:
            self._record_mixer(self._body if layer.index <= last_writer else self._tail, layer)
            self._record_feed_forward(self._body if layer.index < last_writer else self._tail, layer)
        if spec.head:
            self._record_head(self._head, spec.head)

    def compile(self) -> None:
        """Builds the kernels that the model uses, or loads them from the kernel cache."""
        for part in self._parts:
            part.program.compile()

    def forward(self, batch: ForwardBatch) -> Floats:
        """[len(batch.logits_indices), vocabulary]: the same bits as `embed`, `run_layers` and `logits` give."""
        self._workspace.resize(len(batch.token_ids))
        self._embedding.run(batch, len(batch.token_ids))
        wanted = len(self._run_for_logits(batch))
        return self._run_head(wanted) if wanted else self._no_logits()

    def embed(self, batch: ForwardBatch) -> Floats:
        """[tokens, ModelSpec.state_width]"""
        self._workspace.resize(len(batch.token_ids))
        self._embedding.run(batch, len(batch.token_ids))
        return self._state.array.copy()

    def run_layers(self, batch: ForwardBatch, hidden: Floats) -> Floats:
        self._load(hidden)
        self._body.run(batch, len(hidden))
        self._tail.run(batch, len(hidden))
        return self._state.array.copy()

    def run_last_layers(self, batch: ForwardBatch, hidden: Floats) -> Floats:
        """The rows `batch.logits_indices` of `run_layers`."""
        self._load(hidden)
        return self._run_for_logits(batch).copy()

    def logits(self, hidden: Floats) -> Floats:
        """[rows, vocabulary], from the last layer's [rows, ModelSpec.state_width]."""
        if not len(hidden):
            return self._no_logits()
        self._load(hidden)
        return self._run_head(len(hidden))

    def _load(self, hidden: Floats) -> None:
        self._workspace.resize(len(hidden))
        self._state.array[:] = hidden

    def _run_for_logits(self, batch: ForwardBatch) -> Floats:
        tokens, wanted = len(batch.token_ids), len(batch.logits_indices)
        self._body.run(batch, tokens)
        if not wanted:
            return self._state.array[:0]
        if wanted < tokens:
            self._load(self._state.array[batch.logits_indices])
            batch = _only_wanted(batch)
        self._tail.run(batch, wanted)
        return self._state.array

    def _run_head(self, rows: int) -> Floats:
        self._logits.set(own := np.empty((rows, len(self._spec.vocabulary)), np.float32))
        self._head.program.run(rows)
        return self._group.all_gather(own, self._spec.vocabulary_share)[:, : self._spec.vocab_size]

    def _no_logits(self) -> Floats:
        return np.empty((0, self._spec.vocab_size), np.float32)

    def _record_mixer(self, recorder: Recorder, layer: Layer) -> None:
        mixer, norm, cache = layer.mixer.body, _plain(layer.mixer.norm), self._caches[layer.index]
        if layer.ngram:
            with self._workspace.scope():
                record_ngram_embedding(recorder, self._hidden, layer.ngram, cache)
        with residual_block(recorder, self._hidden, layer.mixer, self._ranks) as (target, x):
            if isinstance(mixer, Attention):
                cache = cache if mixer.kv_source is None else self._caches[mixer.kv_source]
                attention = AttentionRecorder(recorder, mixer, cache, frees_window=self._layout.window is not None)
                attention.record(target, x, norm, self._threads)
            elif isinstance(mixer, GatedDeltaNet):
                record_delta_net(recorder, target, x, mixer, norm, cache)
            else:
                record_short_conv(recorder, target, x, mixer, norm, cache)

    def _record_feed_forward(self, recorder: Recorder, layer: Layer) -> None:
        """All of a layer that follows its mixer."""
        ffn, norm, hidden = layer.ffn.body, _plain(layer.ffn.norm), self._hidden
        with residual_block(recorder, hidden, layer.ffn, self._ranks) as (target, x):
            if isinstance(ffn, Mlp):
                record_mlp(recorder, target, x, ffn, norm)
            elif isinstance(ffn, Moe):
                record_moe(recorder, target, x, ffn, norm)
            else:
                record_mlp_and_moe(recorder, target, x, ffn)
        if block := layer.per_layer_input:
            size = block.body.gate.outputs
            own = self._workspace.columns(self._state, hidden.size + layer.index * size, size)
            with residual_block(recorder, hidden, block) as (target, x):
                record_per_layer_input(recorder, target, x, block.body, own)
        if layer.output_scale:
            recorder.copy_to(Destination(hidden, layer.output_scale.to_float32().item()), hidden)

    def _record_head(self, recorder: Recorder, head: Head) -> None:
        x, _ = block_input(recorder, self._hidden, head.norm)
        weights = recorder.pack(Linear(head.weight), role="head", norm=_plain(head.norm))
        recorder.matmul(self._logits, x, weights, (WRITE, float(head.scale), 0.0))
        if head.softcap:
            recorder.program.call_parallel(softcap, self._logits, float(head.softcap), from_tokens=2)


def _plain(norm: object) -> Norm | None:
    return norm if isinstance(norm, Norm) else None


def _only_wanted(batch: ForwardBatch) -> ForwardBatch:
    """What the tail reads of a batch, for the tokens whose logits are wanted."""
    wanted_by_end = np.searchsorted(batch.logits_indices, batch.query_lens.cumsum())
    return batch._replace(positions=batch.positions[batch.logits_indices], query_lens=np.diff(wanted_by_end, prepend=0))
