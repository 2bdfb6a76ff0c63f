"""The worker for our own decoder.

Where several processes share the model, this one alone schedules and samples: it is rank 0 of a tensor-parallel group,
or the head of a pipeline. `follower.py` runs the others.
"""

import asyncio
import contextlib
import hashlib
import json
import logging
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, Protocol, cast

import numpy as np

from muster.common.errors import SetupError
from muster.common.process.children import SendEvent
from muster.common.protocol.generation import Sampling
from muster.common.protocol.status import Capabilities
from muster.workers import hardware
from muster.workers.backends.engine_worker import EngineWorker, ModelLimits
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.engine.cache.disk import BlockFiles
from muster.workers.engine.cache.paged import PagedCache
from muster.workers.engine.cache.prompt_cache import PromptCache
from muster.workers.engine.runner import Chunk, Runner
from muster.workers.engine.sequence import Sequence
from muster.workers.models.families import build_spec, is_vision_wrapper
from muster.workers.models.forward_batch import ForwardBatch, build_forward_batch
from muster.workers.models.sharding import shard_spec
from muster.workers.models.spec import ModelSpec, tensors
from muster.workers.models.stages import stage_spec
from muster.workers.parallel.pipeline.frames import Bounds
from muster.workers.parallel.pipeline.head import PipelineHead
from muster.workers.parallel.pipeline.runner import HeadRunner, PipelineRunner
from muster.workers.parallel.tensor.group import Group
from muster.workers.parallel.tensor.ranks import Assignment, keep_local_ranks
from muster.workers.parallel.tensor.rendezvous import join_rendezvous, open_rendezvous
from muster.workers.parallel.tensor.watchdog import watch_ranks
from muster.workers.runtime.events import Following
from muster.workers.settings import WorkerSettings

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 10.0  # that a worker which leaves waits for the prompt cache's writer
_DRAIN_CHECK_SECONDS = 0.1


class _StrandedError(Exception):
    """A head is draining and has lost a stage, so it can finish nothing."""


class RankRunner(Runner[Any], Protocol):
    @property
    def cache(self) -> PagedCache: ...

    def compute(self, batch: ForwardBatch, /) -> object:
        """This rank's part of a step."""


@dataclass(frozen=True, kw_only=True)
class Loading:
    """What a device needs to build a runner. Both specs are only this rank's shard, or this stage's layers."""

    spec: ModelSpec  # with placeholders for tensors, so that a model can be refused before it is downloaded
    load_spec: Callable[[], ModelSpec]  # downloads the weights
    context_length: int
    settings: WorkerSettings
    group: Group


class DecoderWorker(EngineWorker):
    _send_event: SendEvent
    _bounds: Bounds  # of a head

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self._rendezvous = open_rendezvous(settings.parallel) if settings.parallel.tensor_parallel_size > 1 else None
        self._is_inspected: Future[None] = Future()
        self._store: Future[Any] = Future()
        stage = settings.parallel.stage
        # The last survivor of a group may have been given every layer.
        self._head = PipelineHead(settings.link, stage) if stage and len(stage.layers) < stage.layer_count else None
        self._has_loaded = asyncio.Event()
        self._prompt_cache: PromptCache | None = None

    @staticmethod
    def check_spec(spec: ModelSpec) -> None:
        """Refuses, by name, a kind of layer that the device lacks."""

    @staticmethod
    def claim_device(settings: WorkerSettings, rank: int) -> str:
        """Takes a device for this thread, and returns its kind as torch names it.

        Refuses a machine that lacks one for each rank.
        """
        return "cpu"

    @staticmethod
    @abstractmethod
    def load_share(loading: Loading) -> tuple[RankRunner, str]:
        """The runner, and the name of its precision."""

    @classmethod
    def load_rank(
        cls, settings: WorkerSettings, checkpoint: Checkpoint, context_length: int, group: Group
    ) -> tuple[RankRunner, str]:
        """Loads this process's part of the model. Called on every rank and every pipeline stage."""
        if group.size > 1:
            settings, context_length = cls._agree(settings, checkpoint, context_length, group)

        def own_part(spec: ModelSpec) -> ModelSpec:
            return _part_of(spec, settings, group.rank)

        config = checkpoint.config
        loading = Loading(
            spec=own_part(build_spec(config, context_length=context_length)),
            load_spec=lambda: own_part(build_spec(config, checkpoint.weight_source(), context_length=context_length)),
            context_length=context_length,
            settings=settings,
            group=group,
        )
        cls.check_spec(loading.spec)
        loaded = cls.load_share(loading)
        group.minimum(0)  # a barrier: a slower rank's loading would otherwise look like a stuck step
        return loaded

    @classmethod
    def _agree(
        cls, settings: WorkerSettings, checkpoint: Checkpoint, context_length: int, group: Group
    ) -> tuple[WorkerSettings, int]:
        """Checks that the ranks hold one model, and gives each rank 0's values for whatever shapes a step."""
        model, engine = settings.model, settings.engine
        own = _fingerprint([cls.backend, model.dtype, model.quantization, engine.kv_cache_dtype, checkpoint.config])
        if group.minimum(own) != -group.minimum(-own):
            raise SetupError(
                "The nodes differ in their model, backend, --dtype, --quantization or --kv-cache-dtype. "
                "Start each with the same."
            )
        terms = np.array([context_length, engine.limit, engine.max_prefill_tokens, engine.max_total_tokens or 0])
        context_length, limit, prefill, total = group.broadcast(terms).tolist()
        whole = build_spec(checkpoint.config)
        share = _matrix_size(_part_of(whole, settings, group.rank)) / _matrix_size(whole)
        logger.info("Rank %d of %d holds %.0f%% of the weights.", group.rank, group.size, 100 * share)
        return settings.updated(limit=limit, max_prefill_tokens=prefill, max_total_tokens=total or None), context_length

    def inspect(self) -> ModelLimits:
        spec = build_spec(self._checkpoint.config, warns=True)
        self.check_spec(_part_of(spec, self.settings, 0))
        if is_vision_wrapper(self._checkpoint.config):
            logger.warning(
                "%s is served as text only on the %s backend. For images, use --backend transformers.",
                self.settings.model.model_path,
                self.backend,
            )
        self._device_kind = self.claim_device(self.settings, 0)
        self._is_inspected.set_result(None)
        return ModelLimits(spec.vocab_size, spec.context_length, bool(spec.window) or spec.is_recurrent)

    def load_runner(self, context_length: int) -> Runner[Any]:
        size = self.settings.parallel.tensor_parallel_size
        if self._rendezvous:
            listener, address = self._rendezvous
            if self.settings.parallel.nnodes > 1:
                logger.info("Waiting for the other nodes at %s:%d. Whoever reaches it can join them.", *address)
            join_rendezvous(address, 0, size, self.claim_device(self.settings, 0), self._store.set_result, listener)
        runner, self._precision = self.load_rank(self.settings, self._checkpoint, context_length, Group(0, size))
        if not self._head:
            return runner
        self._bounds = bounds_of(runner, build_spec(self._checkpoint.config), context_length)
        return PipelineRunner(cast(HeadRunner, runner), self._head, self._bounds.width)

    def load_prompt_cache(self, runner: Any) -> PromptCache | None:
        if not (size := self.settings.engine.prompt_cache_size):
            return None
        if self._head or self._rendezvous:
            logger.warning("--prompt-cache-size is not used for a model that several processes share.")
            return None
        # The logits of a fixed prompt stand for the precision, the options and this CPU's kernels.
        weights = [
            tensor.key for tensor in tensors(build_spec(self._checkpoint.config, self._checkpoint.weight_source()))
        ]
        identity = json.dumps([version("muster-llm"), self._checkpoint.config, weights], sort_keys=True).encode()
        identity = hashlib.sha256(identity + _probe(runner, self._vocab_size)).digest()
        files = BlockFiles(Path(self.settings.link.state_dir) / "prompt-cache", size)
        threads = self.settings.engine.threads or hardware.usable_cores()
        self._prompt_cache = PromptCache(runner.cache, runner.cache_arrays, files, identity, threads)
        return self._prompt_cache

    async def load(self) -> Capabilities:
        capabilities = await super().load()
        self._has_loaded.set()
        return capabilities

    async def run(self, send_event: SendEvent = lambda _: None) -> None:
        self._send_event = send_event
        with contextlib.suppress(_StrandedError):
            await super().run(send_event)
        if self._prompt_cache:
            await asyncio.to_thread(self._prompt_cache.flush, _FLUSH_SECONDS)

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(super().watch())
            if self._head:
                tasks.create_task(self._head.run())
                await self._follow_ring(self._head)
            if self._rendezvous:
                await asyncio.shield(asyncio.wrap_future(self._is_inspected))
                kind = f"{type(self).__module__}:{type(self).__name__}"
                tasks.create_task(keep_local_ranks(Assignment(self.settings, kind, self._rendezvous[1], 0)))
                store = await asyncio.shield(asyncio.wrap_future(self._store))
                await watch_ranks(store, 0, self.settings.parallel.tensor_parallel_size, lambda: self.resumes)

    async def _wait_for_stages(self) -> None:
        if self._head:
            self._head.offer(self._bounds)
            self._send_event(Following())
            while not self._head.ring:
                await self._head.change_from(None)
            self._engine.capacity = self._head.ring.capacity

    async def _follow_ring(self, head: PipelineHead) -> NoReturn:
        """Tracks the ring.

        Without all its stages the head is `loading`, so gateways move its replies and blame none.
        """
        await self._has_loaded.wait()
        while True:
            if ring := head.ring:
                self._engine.capacity = ring.capacity
                self.declare(self._capabilities())
                await head.change_from(ring)
            self.step_aside("loading")
            while not head.ring:
                if self.status().state == "draining":
                    raise _StrandedError
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(head.change_from(None), _DRAIN_CHECK_SECONDS)


def bounds_of(runner: RankRunner, spec: ModelSpec, context_length: int) -> Bounds:
    return Bounds(runner.cache.layout, spec.vocab_size, context_length, spec.state_width)


def _probe(runner: RankRunner, vocab_size: int) -> bytes:
    token_ids = [index * vocab_size // 4 for index in range(4)]
    sequence = Sequence(token_ids=token_ids, prompt_length=4, max_length=5, sampling=Sampling(seed=0))
    runner.cache.admit(sequence, len(token_ids))
    logits = runner.compute(build_forward_batch([Chunk(sequence, 0, len(token_ids), samples=True)], runner.cache))
    runner.cache.release(sequence)
    return np.asarray(logits).tobytes()


def _part_of(spec: ModelSpec, settings: WorkerSettings, rank: int) -> ModelSpec:
    if stage := settings.parallel.stage:
        return stage_spec(spec, stage.layers, is_head=stage.is_head)
    return shard_spec(spec, rank, settings.parallel.tensor_parallel_size)


def _matrix_size(spec: ModelSpec) -> int:
    return sum(tensor.size for tensor in tensors(spec) if len(tensor.shape) > 1)


def _fingerprint(value: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:7])
