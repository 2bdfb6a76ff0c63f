"""What a model's process is told, in one part for each layer. Most fields are flags in `docs/reference.md`."""

from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from muster.common.cache_pools import DEFAULT_PREFILL_TOKENS
from muster.common.protocol.machines import Stage

BACKENDS = ("auto", "cpu", "cuda", "mlx", "transformers", "openai", "llama.cpp", "vllm", "neuron")
DEFAULT_LIMIT = 16
DEFAULT_GPU_SHARE = 0.9
GPU_DEFAULTS = {"limit": 256, "max_prefill_tokens": 4096}


class LinkSettings(Struct, frozen=True, kw_only=True):
    """Whom the worker dials, and as whom."""

    name: str = ""
    instance: str = ""  # the same across restarts by one supervisor
    controllers: tuple[str, ...] = ()
    known_controllers: tuple[str, ...] = ()  # others, that an earlier process of this worker was told of
    join_token: str | None = None  # None: whatever the state folder holds when the worker dials
    machine: str = ""  # the name under which this machine enrols; the workers placed on it share it
    credential: str | None = None  # that machine's own secret
    state_dir: str = ""
    ca_certs: str | None = None
    pinned_certificate: str | None = None  # the controller's own, to trust under any host name


class ModelSettings(Struct, frozen=True, kw_only=True):
    """Which checkpoint is loaded, and in what precision."""

    model_path: str = ""  # empty if the backend needs none
    revision: str | None = None
    tokenizer_path: str | None = None
    chat_template: str | None = None
    config_overrides: dict[str, Any] = {}
    trust_remote_code: bool = False
    context_length: int | None = None
    dtype: str = "auto"
    quantization: str | None = None
    weight_cache_size: int | None = None  # bytes of packed weights on disk; None is a quarter of the disk

    @property
    def quantized_bits(self) -> int | None:
        return {"int8": 8, "int4": 4}[self.quantization] if self.quantization else None


class EngineSettings(Struct, frozen=True, kw_only=True):
    """Batching, the KV cache and speculative decoding."""

    limit: int = DEFAULT_LIMIT  # sequences at once
    threads: int | None = None
    max_prefill_tokens: int = DEFAULT_PREFILL_TOKENS
    left_to_backend: tuple[str, ...] = ()  # those of `GPU_DEFAULTS` that no flag gave
    kv_cache_dtype: str = "auto"
    max_total_tokens: int | None = None
    memory_share: float = 0.5  # of what is free beside the weights, for the KV cache
    gpu_memory_utilization: float = DEFAULT_GPU_SHARE
    speculation: bool = True
    draft_model: str | None = None
    max_memory: int | None = None  # bytes, for everything that the process loads and caches
    experts_from_disk: bool = False  # experts are read from the mapped file, and need not fit in memory
    prompt_cache_size: int | None = None  # bytes on disk, under the state folder; None keeps none

    @property
    def needs_cpu(self) -> bool:
        """Whether a setting is given that only the cpu backend has."""
        return bool(self.draft_model or self.prompt_cache_size)


class ParallelSettings(Struct, frozen=True, kw_only=True):
    """The GPUs and nodes that share one model."""

    gpus: tuple[int, ...] = ()
    tensor_parallel_size: int = 1  # over all nodes
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: tuple[str, int] | None = None
    stage: Stage | None = None  # this process's layers, if the model is split over machines

    @property
    def ranks_per_node(self) -> int:
        return self.tensor_parallel_size // self.nnodes


class ServerSettings(Struct, frozen=True, kw_only=True):
    """Another inference server, which the worker attaches or starts."""

    upstream: str | None = None
    upstream_key: str | None = None
    upstream_features: frozenset[str] | None = None
    vllm_arguments: tuple[str, ...] = ()  # what follows `--`, for llama-server too


class FastChatSettings(Struct, frozen=True, kw_only=True):
    """FastChat's worker routes."""

    host: str = "127.0.0.1"
    port: int | None = None  # None opens none
    worker_address: str | None = None
    conv_template: str | None = None


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """All the parts. No two share a field's name, so that a field can be named without its part."""

    backend: str = "auto"
    import_paths: tuple[str, ...] = ()  # where else to look for the user's own backend
    model_names: tuple[str, ...] = ()  # empty for those of the upstream
    weights_version: str = "0"  # which only a weight update changes
    link: LinkSettings = LinkSettings()
    model: ModelSettings = ModelSettings()
    engine: EngineSettings = EngineSettings()
    parallel: ParallelSettings = ParallelSettings()
    server: ServerSettings = ServerSettings()
    fastchat: FastChatSettings = FastChatSettings()

    @property
    def subject(self) -> str:
        """What it serves, for messages."""
        return self.model.model_path or self.server.upstream or self.backend

    def updated(self, **fields: Any) -> Self:
        """A copy with these fields changed, in whichever part each lies."""
        settings = self
        for name, value in fields.items():
            if part := _PART_OF.get(name):
                settings = replace(settings, **{part: replace(getattr(settings, part), **{name: value})})
            else:
                settings = replace(settings, **{name: value})
        return settings

    if not TYPE_CHECKING:  # so that mypy holds our own code to the parts

        def __getattr__(self, name: str) -> Any:
            """Users' backends read every field from the top, as in `settings.model_path`."""
            if name not in _PART_OF:
                raise AttributeError(f"A worker has no setting {name!r}.")
            return getattr(getattr(self, _PART_OF[name]), name)


_PART_OF = {
    name: part
    for part, kind in WorkerSettings.__annotations__.items()
    for name in getattr(kind, "__struct_fields__", ())
}
