"""What a machine's node agent reports to the controllers, and the orders that they send it."""

from typing import Literal, Self

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from muster.common.cache_pools import DEFAULT_PREFILL_TOKENS
from muster.common.protocol.manifests import Source

RunState = Literal["fetching", "loading", "ready", "updating", "draining", "failed"]

# A machine's `agent_version`. Version 0 would ignore a model's options and stages, and cannot be paused.
AGENT_VERSION = 1


class ModelOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A listed model's own settings. None leaves one to the flags of the machine that runs it."""

    quantization: str | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    context_length: int | None = None
    backend: str | None = None
    concurrency: int | None = None
    experts_from_disk: bool | None = None
    memory: int | None = None  # bytes, for each replica
    split: int | None = None  # stages, for each replica

    def over(self, defaults: Self) -> Self:
        return replace(defaults, **{name: value for name, value in asdict(self).items() if value is not None})


class Stage(Struct, frozen=True):
    """The layers of a split model that one process holds. The stages of a group together are one replica."""

    group: str  # it outlasts the loss of any stage, and of the controller
    first_layer: int
    last_layer: int  # inclusive
    layer_count: int  # the whole model's

    @property
    def is_head(self) -> bool:
        """The head also holds the embedding and the sampler, and is the worker that gateways see."""
        return self.first_layer == 0

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.last_layer + 1)


class DeviceInfo(Struct, frozen=True, kw_only=True):
    """Where one worker goes: the CPU, a GPU, or the GPUs of one tensor-parallel group."""

    kind: Literal["cpu", "cuda", "apple"]
    name: str
    memory: int  # bytes that models may take
    speed: float  # memory bandwidth in GB/s, which bounds decoding; measured on a CPU, guessed for a GPU
    overhead: int = 0  # bytes that each model takes beyond its estimate
    host_memory: int = 0  # bytes beside a GPU, in which llama.cpp keeps what the GPU cannot hold
    gpus: tuple[int, ...] = ()
    backends: frozenset[str] = frozenset()  # that a model may ask for here
    defaults: ModelOptions = ModelOptions()  # the machine's flags
    max_prefill_tokens: int = DEFAULT_PREFILL_TOKENS
    is_text_only: bool = False  # its flags keep a model that takes images on our own engine
    is_gpu_host: bool = False  # the CPU of a machine with GPUs: the last resort, for stages and Ollama's layouts

    def options_for(self, options: ModelOptions, source: Source, *, is_stage: bool) -> ModelOptions:
        """What a model really runs with here. The placer and the machine must agree on this."""
        # A machine's --quantization is for float checkpoints.
        merged = options.over(replace(self.defaults, quantization=None) if source.is_gguf else self.defaults)
        if is_stage and merged.backend in (None, "auto"):  # only our own engine runs a range of layers
            return replace(merged, backend="cuda" if self.kind == "cuda" else "cpu")
        return merged


class Run(Struct, frozen=True, kw_only=True):
    """A worker or a stage that a machine keeps running, across restarts of its process."""

    worker: str
    models: tuple[str, ...]
    state: RunState
    device: int | None = None  # None: it was named by --model-path, not placed
    memory: int = 0  # bytes reserved for it
    version: str = "0"  # of its weights
    digest: str = ""  # of its `Source`, if it has one
    progress: float | None = None  # of a download
    restarts: int = 0
    failures: int = 0  # starts in a row that did not come to serve
    reason: str | None = None  # of the last failure or crash
    memory_used: int | None = None  # bytes of its device, as measured
    options: ModelOptions = ModelOptions()  # as they were ordered
    stage: Stage | None = None
    is_swappable: bool = True  # False if another server, or several nodes, hold its weights


class MachineStatus(Struct, frozen=True, kw_only=True, tag=True):
    """A node agent's heartbeat."""

    name: str
    devices: tuple[DeviceInfo, ...] = ()  # none, unless it is free to be given models
    runs: tuple[Run, ...] = ()
    is_draining: bool = False
    is_file_server: bool = field(default=False, name="is_library")  # a controller's own, which only reads files
    obeys: float = 0.0  # the start time of the controller that places its models: the oldest that it is linked to
    agent_version: int = 0
    paused: str | None = None  # why, as in "by its owner"
    copies: tuple[str, ...] = ()  # the digests of the checkpoints in its state folder


class Describe(Struct, frozen=True, tag="Survey"):
    """Make the manifest of this checkpoint, from a folder or the hub."""

    path: str
    revision: str | None
    is_update: bool = True  # if not, what is already downloaded will do


class Hold(Struct, frozen=True, tag=True):
    """Succeed if you have these files."""

    source: Source
    may_download: bool = False  # from the hub


class Upload(Struct, frozen=True, tag=True):
    """Send one piece of a file to the controller's relay."""

    transfer: str
    digest: str
    file: int
    offset: int


class Discard(Struct, frozen=True, tag=True):
    """Delete the copy in your state folder, unless a worker of yours needs it."""

    digest: str


class Load(Struct, frozen=True, tag=True):
    """Start a worker, or a stage. A stage of the same group on that device is restarted with these layers."""

    model: str
    source: Source
    version: str
    device: int
    memory: int
    options: ModelOptions = ModelOptions()
    stage: Stage | None = None


class Unload(Struct, frozen=True, tag=True):
    """Drain a worker, and end it."""

    worker: str


class Prepare(Struct, frozen=True, tag=True):
    """Fetch these weights, and check that they could replace the worker's."""

    worker: str
    source: Source


class Swap(Struct, frozen=True, tag=True):
    """Replace a worker's process by one with these weights and, if it was placed, this memory and these options."""

    worker: str
    source: Source
    version: str
    memory: int | None = None  # None keeps what it has
    options: ModelOptions = ModelOptions()


class Revert(Struct, frozen=True, tag=True):
    """Undo the last swap, unless the worker has already left that version."""

    worker: str
    version: str


Task = Describe | Hold | Upload | Discard | Load | Unload | Prepare | Swap | Revert


class Order(Struct, frozen=True, tag=True):
    number: int
    task: Task


class Outcome(Struct, frozen=True, tag=True):
    """The answer to an order. It follows a status that shows the order's effect."""

    number: int
    error: str | None = None
    is_absent: bool = False  # the error is only that this machine lacks the files
    source: Source | None = None
