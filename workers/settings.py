from typing import Any

from msgspec import Struct


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """Everything that a model's process is told. `docs/reference.md` describes each as a flag."""

    controllers: tuple[str, ...]
    join_token: str | None = None  # None: whatever the state folder holds when the worker dials
    state_dir: str
    pinned_certificate: str | None = None  # the controller's own, to trust under any host name
    name: str
    instance: str  # the same across restarts by one supervisor
    model_path: str
    model_names: tuple[str, ...]
    limit: int = 16  # sequences at once
    revision: str | None = None
    threads: int | None = None
    dtype: str = "auto"
    context_length: int | None = None
    max_total_tokens: int | None = None
    max_prefill_tokens: int = 512
    memory_share: float = 0.5  # of what is free beside the weights, for the cache
    tokenizer_path: str | None = None
    config_overrides: dict[str, Any] = {}
    chat_template: str | None = None
