"""One rank's forward pass: from a ForwardBatch to logits, from a CUDA graph when every sequence is decoding."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from muster.workers.backends.cuda.context import CudaContext
from muster.workers.backends.cuda.device import CudaDevice, Hidden, Step
from muster.workers.backends.cuda.kernels.attention import TILE_TOKENS, AttentionMetadata
from muster.workers.backends.cuda.kernels.elementwise import BLOCK_SIZE
from muster.workers.checkpoints.progress import ProgressBar
from muster.workers.models.forward_batch import ForwardBatch
from muster.workers.models.spec import ModelSpec
from muster.workers.parallel.tensor.group import Group

_LARGEST_GRAPH = 512  # beyond it, a step takes so long that launching its kernels costs nothing
_EMPTY_BATCH = ForwardBatch._make([np.zeros(0, np.int64)] * len(ForwardBatch._fields))


def buckets_for(limit: int) -> list[int]:
    """Batch sizes to capture graphs for. Beyond the smallest, padding adds less than half."""
    sizes = [1, 2, 4, 8, *range(16, 64, 8), *range(64, 256, 32), *range(256, _LARGEST_GRAPH, 64)]
    return [*(size for size in sizes if size < limit), min(limit, _LARGEST_GRAPH)]


class CudaModel:
    def __init__(
        self,
        spec: ModelSpec,
        gpu: CudaContext,
        dtype: torch.dtype,
        context_length: int,
        group: Group,
        *,
        shows_progress: bool = False,
    ) -> None:
        self.spec = spec
        self.last_tokens = torch.zeros(1, dtype=torch.int64, device=gpu.device)  # the last step's samples, on rank 0
        self._gpu = gpu
        self._dtype = dtype
        self._group = group
        self._context_length = context_length
        self._device = CudaDevice(spec, gpu, dtype, context_length, group)
        self._embed = self._device.embedding(spec.embedding) if spec.embedding else None
        layers = ProgressBar(spec.layers, desc="Loading", unit="layer", disable=not shows_progress)
        self._layers = [self._device.layer(layer) for layer in layers]
        self._head = self._device.head(spec.head) if spec.head else None
        self._graphs: dict[int, Callable[[], object]] = {}
        self._padding_block = 0  # for the rows that pad a batch to write to

    def allocate(self, blocks: int) -> None:
        self._graphs = {}  # they hold the old cache's address
        self._device.allocate(blocks + 1)
        self._padding_block = blocks

    def capture_graphs(self, limit: int) -> None:
        buckets, device = buckets_for(limit), self._gpu.device
        numbers = buckets[-1] * (-(-self._context_length // BLOCK_SIZE) + 4) + 64
        self._inputs = torch.zeros(4 * numbers, dtype=torch.uint8, device=device)
        self._logits = torch.empty(buckets[-1], self.spec.vocab_size, dtype=torch.float32, device=device)
        graphs = {}
        for rows in reversed(buckets):  # the largest first, so that the others fit into its scratch memory
            graphs[rows] = self._capture(rows)
        self._graphs = dict(sorted(graphs.items()))

    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        """[len(logits_indices), vocabulary] in float32, good until the next call. Returns before they are computed."""
        tokens = len(batch.token_ids)
        is_decoding = tokens == len(batch.query_lens) == len(batch.logits_indices)
        bucket = next((rows for rows in self._graphs if rows >= tokens), None) if is_decoding else None
        step = self._upload(batch) if bucket is None else self._upload(self._padded(batch, bucket), self._inputs)
        if (batch.token_ids < 0).any():
            ids = step.token_ids
            if self._group.rank == 0:
                ids.copy_(torch.where(ids < 0, self.last_tokens.index_select(0, (~ids).clamp(min=0)), ids))
            self._group.broadcast(ids)
        if bucket is None:
            return self._forward(step).float().contiguous()
        self._graphs[bucket]()
        return self._logits[:tokens]

    def run_layers(self, batch: ForwardBatch, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        """A pipeline stage's step, on [tokens, hidden] in host memory."""
        (residual,) = self._gpu.upload(hidden)
        result = self._run_layers(Hidden(residual, torch.zeros_like(residual, dtype=self._dtype)), self._upload(batch))
        return self._gpu.download(result.residual + result.update)()

    def run_last_layers(self, batch: ForwardBatch, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        return self.run_layers(batch, hidden)[batch.logits_indices]

    def _forward(self, step: Step) -> torch.Tensor:
        assert self._embed and self._head, "a later pipeline stage has only layers"
        return self._head(self._run_layers(self._embed(step), step), step)

    def _run_layers(self, hidden: Hidden, step: Step) -> Hidden:
        for layer in self._layers:
            hidden = layer(hidden, step)
        return hidden

    def _capture(self, rows: int) -> Callable[[], object]:
        step = self._upload(self._padded(_EMPTY_BATCH, rows), self._inputs)
        # The block tables come last, and run on for as long as each later step makes them.
        start = step.attention.block_tables.data_ptr() - self._inputs.data_ptr()
        step = step._replace(attention=step.attention._replace(block_tables=self._inputs[start:].view(torch.int32)))
        return self._gpu.capture(lambda: self._logits[:rows].copy_(self._forward(step)))

    def _padded(self, batch: ForwardBatch, rows: int) -> ForwardBatch:
        def filled(array: NDArray[np.int64], value: int) -> NDArray[np.int64]:
            return np.concatenate([array, np.full(rows - len(array), value)])

        return ForwardBatch(
            token_ids=filled(batch.token_ids, 0),
            positions=filled(batch.positions, 0),
            slot_mapping=filled(batch.slot_mapping, self._padding_block * BLOCK_SIZE),
            query_lens=np.ones(rows, np.int64),
            block_table_starts=filled(batch.block_table_starts, len(batch.block_tables)),
            block_tables=np.append(batch.block_tables, self._padding_block),
            logits_indices=np.arange(rows),
        )

    def _upload(self, batch: ForwardBatch, into: torch.Tensor | None = None) -> Step:
        decoding = int(np.argmax(np.append(batch.query_lens, 0) != 1))  # the leading chunks of one token
        ends = np.cumsum(batch.query_lens)
        spans = zip((ends - batch.query_lens)[decoding:].tolist(), ends[decoding:].tolist(), strict=True)
        tiles = [(at, min(TILE_TOKENS, end - at)) for start, end in spans for at in range(start, end, TILE_TOKENS)]
        wants_all = len(batch.logits_indices) == len(batch.token_ids)
        arrays = (
            batch.token_ids,
            batch.slot_mapping,
            batch.logits_indices[:0] if wants_all else batch.logits_indices,
            batch.positions,
            np.repeat(batch.block_table_starts, batch.query_lens),
            np.reshape(tiles, (-1, 2)),
            batch.block_tables,
        )
        uploaded = self._gpu.upload(*(array.astype(np.int32) for array in arrays), into=into)
        token_ids, slot_mapping, logits_indices, positions, table_starts, tile_rows, block_tables = uploaded
        attention = AttentionMetadata(positions, table_starts, block_tables, tile_rows, decoding)
        return Step(token_ids, slot_mapping, attention, None if wants_all else logits_indices)
