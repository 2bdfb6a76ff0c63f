"""From flags to what a model's process is told."""

import json
import re
import secrets
import socket
from pathlib import Path
from typing import Any

from muster.common.addresses import base_url
from muster.common.cache_pools import DEFAULT_PREFILL_TOKENS
from muster.common.errors import SetupError
from muster.common.protocol.features import FEATURES
from muster.flags import ClusterFlags, FastChatFlags, ModelFlags, comma_list, size_of
from muster.launch.credentials import checked_secret, secret_store
from muster.workers.settings import BACKENDS, DEFAULT_LIMIT, WorkerSettings


def gpus_of(flags: ModelFlags) -> tuple[int, ...]:
    if flags.gpus is None:
        return ()
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", flags.gpus):
        raise SetupError(f"--gpus {flags.gpus!r} will not do. Give numbers as nvidia-smi shows them, such as 0,1.")
    gpus = tuple(map(int, flags.gpus.split(",")))
    if len(set(gpus)) < len(gpus):
        raise SetupError(f"--gpus {flags.gpus} names a GPU twice. Each rank needs its own.")
    return gpus


def rendezvous_address_of(flags: ModelFlags, backend: str) -> tuple[str, int] | None:
    if flags.node_rank >= flags.nnodes:
        raise SetupError(f"--node-rank {flags.node_rank} is not below --nnodes {flags.nnodes}. Nodes count from 0.")
    if flags.nnodes == 1:
        return None
    if backend not in ("auto", "cpu", "cuda"):
        raise SetupError(f"The {backend} backend does not span machines by --nnodes. Use cuda or cpu.")
    if flags.tensor_parallel_size % flags.nnodes:
        raise SetupError(
            f"--tensor-parallel-size {flags.tensor_parallel_size} counts the ranks of all {flags.nnodes} nodes, "
            f"and each has as many. Make it a multiple of {flags.nnodes}."
        )
    found = re.fullmatch(r"\[?([\w.:-]+)\]?:([0-9]{1,5})", flags.dist_init_addr or "", re.ASCII)
    if not found or not 0 < int(found[2]) < 1 << 16 or found[1] in ("0.0.0.0", "::"):
        raise SetupError("--nnodes needs --dist-init-addr HOST:PORT, at which the other nodes reach node 0.")
    return found[1], int(found[2])


_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")  # it goes into headers and paths
_FASTCHAT_PORT = 21002
_OF_ONE_MODEL = (
    "model_names",
    "revision",
    "draft_model",
    "tokenizer_path",
    "json_model_override_args",
    "chat_template",
    "nnodes",
)
_NEED_THE_MODEL = (
    "revision",
    "dtype",
    "quantization",
    "load_8bit",
    "kv_cache_dtype",
    "draft_model",
    "json_model_override_args",
    "chat_template",
    "tensor_parallel_size",
    "gpus",
    "gpu_memory_utilization",
)


def is_free_machine(flags: ModelFlags, fastchat: FastChatFlags) -> bool:
    """Whether nothing names a model, or speaks of one."""
    is_silent = flags.model_path is None and not flags.upstream and flags.backend != "openai"
    is_silent = is_silent and all(getattr(flags, name) == getattr(ModelFlags, name) for name in _OF_ONE_MODEL)
    return is_silent and fastchat == FastChatFlags()


def worker_settings(
    cluster: ClusterFlags, flags: ModelFlags, controllers: tuple[str, ...], *, is_free: bool = False
) -> WorkerSettings:
    backend = _backend(flags)
    is_named = flags.model_path or (comma_list(flags.model_names) and ":" in backend)
    if not is_named and not is_free and backend != "openai":
        raise SetupError("Name a model with --model-path, such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    if flags.name is not None and not _NAME.fullmatch(flags.name):
        raise SetupError(f"--name {flags.name!r} will not do. Use up to 100 letters, digits, dots, - and _.")
    state_dir = str(secret_store(cluster).folder)
    for name, value in {**vars(flags), "state_dir": state_dir}.items():
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise SetupError(f"--{name.replace('_', '-')} is not valid UTF-8. Rename or retype it.")
    instance = secrets.token_hex(8)
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]) or "worker"
    sizes = {"limit": flags.limit_worker_concurrency, "max_prefill_tokens": flags.max_prefill_tokens}
    return WorkerSettings().updated(
        controllers=controllers,
        join_token=checked_secret("--join-token", cluster.join_token),
        state_dir=state_dir,
        ca_certs=cluster.ca_certs,
        name=flags.name or f"{host}-{instance[:4]}",
        instance=instance,
        model_path=flags.model_path or "",
        model_names=comma_list(flags.model_names) or ((flags.model_path,) if flags.model_path else ()),
        backend=backend,
        limit=flags.limit_worker_concurrency or DEFAULT_LIMIT,
        revision=flags.revision,
        threads=flags.threads,
        dtype=flags.dtype,
        quantization=flags.quantization or ("int8" if flags.load_8bit else None),
        kv_cache_dtype=flags.kv_cache_dtype,
        speculation=not flags.no_speculation,
        draft_model=flags.draft_model,
        context_length=flags.context_length,
        max_total_tokens=flags.max_total_tokens,
        max_prefill_tokens=flags.max_prefill_tokens or DEFAULT_PREFILL_TOKENS,
        left_to_backend=tuple(name for name, given in sizes.items() if given is None),
        prompt_cache_size=size_of("--prompt-cache-size", flags.prompt_cache_size),
        weight_cache_size=0
        if flags.weight_cache_size == "0"
        else size_of("--weight-cache-size", flags.weight_cache_size),
        experts_from_disk=flags.experts_from_disk,
        tokenizer_path=flags.tokenizer_path,
        config_overrides=_overrides(flags.json_model_override_args),
        chat_template=_chat_template(flags.chat_template),
        trust_remote_code=flags.trust_remote_code,
        gpus=gpus_of(flags),
        gpu_memory_utilization=flags.gpu_memory_utilization,
        tensor_parallel_size=flags.tensor_parallel_size,
        nnodes=flags.nnodes,
        node_rank=flags.node_rank,
        dist_init_addr=rendezvous_address_of(flags, backend),
        upstream=flags.upstream and base_url(flags.upstream, "a server's"),
        upstream_key=checked_secret("--upstream-key", flags.upstream_key),
        upstream_features=_features(flags.upstream_features),
        vllm_arguments=flags.vllm_arguments,
        import_paths=(str(Path.cwd()), *flags.import_paths) if ":" in backend else (),
    )


def with_port(settings: WorkerSettings, flags: FastChatFlags) -> WorkerSettings:
    if flags.port is None and not flags.no_register:
        if name := next((name for name, value in vars(flags).items() if value), None):
            raise SetupError(f"--{name.replace('_', '-')} is for FastChat's routes. Add --port {_FASTCHAT_PORT}.")
        return settings
    return settings.updated(
        controllers=() if flags.no_register else settings.link.controllers,
        host=flags.host or settings.fastchat.host,
        port=_FASTCHAT_PORT if flags.port is None else flags.port,
        worker_address=flags.worker_address and base_url(flags.worker_address, "a worker's"),
        conv_template=flags.conv_template,
    )


def _backend(flags: ModelFlags) -> str:
    """Refuses flags that the backend would have to ignore."""
    backend = "openai" if flags.upstream and flags.backend == "auto" else flags.backend
    if backend not in BACKENDS and ":" not in backend:
        raise SetupError(f"There is no backend {backend!r}. Use {', '.join(BACKENDS)}, or package.module:Class.")
    if (rest := flags.vllm_arguments) and backend not in ("llama.cpp", "vllm", "neuron"):
        raise SetupError(
            f"{rest[0]!r} is no flag of ours. Those after `--` are for --backend llama.cpp, vllm or neuron."
        )
    if flags.upstream and backend != "openai" and ":" not in backend:
        raise SetupError(f"The {backend} backend attaches no server. Leave out --upstream, or use --backend openai.")
    if flags.load_8bit and flags.quantization == "int4":
        raise SetupError("--load-8bit contradicts --quantization int4. Leave out one of them.")
    if flags.draft_model and flags.no_speculation:
        raise SetupError("--no-speculation leaves nothing for --draft-model to do. Leave out one of them.")
    for name in _NEED_THE_MODEL if backend == "openai" else ():
        if getattr(flags, name) != getattr(ModelFlags, name):
            raise SetupError(f"--{name.replace('_', '-')} cannot change an attached server. Set that on the server.")
    return backend


def _features(text: str | None) -> frozenset[str] | None:
    if unknown := sorted((named := frozenset(comma_list(text))) - FEATURES):
        raise SetupError(f"--upstream-features names {unknown[0]!r}. Choose among {', '.join(sorted(FEATURES))}.")
    return named or None


def _overrides(text: str | None) -> dict[str, Any]:
    try:
        overrides = json.loads(text or "{}")
    except ValueError:
        overrides = None
    if not isinstance(overrides, dict):
        raise SetupError("""--json-model-override-args must be a JSON object, such as '{"rope_theta": 500000}'.""")
    return overrides


def _chat_template(given: str | None) -> str | None:
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot read --chat-template ({error}). Give a Jinja template, or a UTF-8 file of one."
        ) from None
