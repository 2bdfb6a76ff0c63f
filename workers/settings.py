from typing import Any

from msgspec import Struct

BACKENDS = ("auto", "cpu", "cuda", "mlx", "transformers", "openai", "vllm", "neuron")
DEFAULT_LIMIT = 16
DEFAULT_PREFILL_TOKENS = 512
DEFAULT_GPU_SHARE = 0.9
GPU_DEFAULTS = {"limit": 256, "max_prefill_tokens": 4096}


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """Everything that a model's process is told. Most come from the flags in `docs/reference.md`."""

    controllers: tuple[str, ...]
    known_controllers: tuple[str, ...] = ()  # others, that an earlier process of this worker was told of
    join_token: str | None = None  # None: whatever the state folder holds when the worker dials
    state_dir: str
    ca_certs: str | None = None
    pinned_certificate: str | None = None  # the controller's own, to trust under any host name
    name: str
    instance: str  # the same across restarts by one supervisor
    model_path: str  # empty if the backend needs none
    model_names: tuple[str, ...]  # empty for those of the upstream
    backend: str = "auto"
    limit: int = DEFAULT_LIMIT  # sequences at once
    revision: str | None = None
    weights_version: str = "0"  # which only a weight update changes
    threads: int | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    speculation: bool = True
    draft_model: str | None = None
    context_length: int | None = None
    max_total_tokens: int | None = None
    max_prefill_tokens: int = DEFAULT_PREFILL_TOKENS
    left_to_backend: tuple[str, ...] = ()  # those of `GPU_DEFAULTS` that no flag gave
    memory_share: float = 0.5  # of what is free beside the weights, for the cache
    tokenizer_path: str | None = None
    config_overrides: dict[str, Any] = {}
    chat_template: str | None = None
    trust_remote_code: bool = False
    gpus: tuple[int, ...] = ()
    gpu_memory_utilization: float = DEFAULT_GPU_SHARE
    tensor_parallel_size: int = 1  # over all nodes
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: tuple[str, int] | None = None
    upstream: str | None = None
    upstream_key: str | None = None
    upstream_features: frozenset[str] | None = None
    vllm_arguments: tuple[str, ...] = ()
    import_paths: tuple[str, ...] = ()  # where else to look for the user's own backend
    # For FastChat.
    host: str = "127.0.0.1"
    port: int | None = None  # None opens none
    worker_address: str | None = None
    conv_template: str | None = None

    @property
    def ranks_per_node(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    @property
    def subject(self) -> str:
        """What it serves, for messages."""
        return self.model_path or self.upstream or self.backend
