"""The commands' flags, in groups that several commands share. Each is also an environment variable."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import typer

from muster.common.addresses import base_url
from muster.common.cache_pools import DEFAULT_PREFILL_TOKENS
from muster.common.errors import SetupError
from muster.common.link import tls
from muster.common.logs import FORMAT_VARIABLE, LEVEL_VARIABLE
from muster.common.sizes import parse_size
from muster.gateway.routing.router import DispatchMethod
from muster.gateway.settings import GatewaySettings
from muster.workers.settings import BACKENDS, DEFAULT_GPU_SHARE, DEFAULT_LIMIT, GPU_DEFAULTS


def flag(default: Any, help: str, **options: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, **options})


@dataclass(frozen=True)
class LocalFlags:
    state_dir: Path | None = flag(
        None, "Where secrets, keys and copies of models are kept.", show_default="~/.local/state/muster"
    )
    ssl_ca_certs: Path | None = flag(None, "A private authority's certificates in PEM, to trust when dialling.")

    @property
    def ca_certs(self) -> str | None:
        path = str(self.ssl_ca_certs.absolute()) if self.ssl_ca_certs else None
        tls.trust(path)  # a bad file is found at the start
        return path


@dataclass(frozen=True)
class ClusterFlags(LocalFlags):
    join_token: str | None = flag(None, "The secret with which workers join.", show_default="in the state folder")


@dataclass(frozen=True)
class GatewayFlags:
    host: str = flag("127.0.0.1", "The address to listen on; 0.0.0.0 lets other machines in.")
    port: int = flag(8000, "The port to listen on.", min=0, max=65535)
    admin_key: str | None = flag(None, "The secret for the /admin routes.", show_default="in the state folder")
    api_keys: str | None = flag(None, "The keys that callers may use, with commas between.")
    dispatch_method: DispatchMethod = flag(GatewaySettings.dispatch_method, "How a request's worker is chosen.")
    max_queue: int = flag(GatewaySettings.max_queue, "How many requests may wait for a worker.", min=0)
    queue_timeout: float = flag(
        GatewaySettings.queue_timeout, "How many seconds a request may wait.", min=0, max=86_400
    )
    allowed_hosts: str | None = flag(None, "Host names that callers may use, with commas between.")
    allowed_origins: str | None = flag(None, "Origins whose web pages may call the API, with commas between.")
    allowed_image_hosts: str | None = flag(None, "Hosts from which image URLs are fetched, with commas between.")
    ssl_certfile: Path | None = flag(None, "A certificate in PEM, to serve HTTPS.")
    ssl_keyfile: Path | None = flag(None, "The certificate's private key.")
    advertise_address: str | None = flag(
        None, "The URL at which workers reach this process, when others name it.", show_default="a guess"
    )


@dataclass(frozen=True)
class ControllerFlags(GatewayFlags):
    redis_url: str | None = flag(None, "A Redis that several controllers share, such as redis://host:6379/0.")
    allow_fastchat_workers: str | None = flag(None, "Networks whose stock FastChat workers may join.", metavar="CIDR")


@dataclass(frozen=True)
class ModelFlags:
    model_path: str | None = flag(
        None, "A Hugging Face name, owner/repo:Q4_K_M, a GGUF file, a folder or an Ollama tag."
    )
    model_names: str | None = flag(None, "Names to serve it under, with commas between.", show_default="the path")
    revision: str | None = flag(None, "A branch, tag or commit of a Hugging Face model.")
    name: str | None = flag(None, "This worker's name in the cluster.", show_default="from the host's")
    backend: str = flag("auto", f"What runs the model: {', '.join(BACKENDS)}, or package.module:Class.")
    limit_worker_concurrency: int | None = flag(
        None,
        "How many sequences are generated at once.",
        min=1,
        max=65_536,
        show_default=f"{DEFAULT_LIMIT}; {GPU_DEFAULTS['limit']} on cuda",
    )
    threads: int | None = flag(None, "Threads to compute with.", min=1, show_default="one for each core")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag("auto", "The weights' type; auto keeps theirs.")
    quantization: Literal["int8", "int4"] | None = flag(None, "Shrink the weights to these as they are loaded.")
    load_8bit: bool = flag(False, "FastChat's name for --quantization int8.")
    kv_cache_dtype: Literal["auto", "float16", "float32"] = flag(
        "auto", "The KV cache's type; auto is float16 beside quantised weights."
    )
    no_speculation: bool = flag(False, "Turn speculative decoding off.")
    draft_model: str | None = flag(
        None, "A small model with the same tokenizer, for speculative decoding.", show_default="n-grams of the context"
    )
    context_length: int | None = flag(None, "The most tokens in a prompt and its reply.", min=2)
    max_total_tokens: int | None = flag(None, "The KV cache's size.", min=16, show_default="from free memory")
    max_prefill_tokens: int | None = flag(
        None,
        "The most prompt tokens that one step computes.",
        min=1,
        show_default=f"{DEFAULT_PREFILL_TOKENS}; {GPU_DEFAULTS['max_prefill_tokens']} on cuda",
    )
    prompt_cache_size: str | None = flag(
        None, "Keep prompts' KV cache on disk, up to this size, such as 20GiB.", metavar="SIZE", show_default="none"
    )
    weight_cache_size: str | None = flag(
        None, "The most disk for packed weights; 0 keeps none.", metavar="SIZE", show_default="a quarter of the disk"
    )
    experts_from_disk: bool = flag(False, "Read experts from disk as they are needed, for a model beyond memory.")
    tokenizer_path: str | None = flag(None, "Another model or folder to take the tokenizer from.")
    json_model_override_args: str | None = flag(None, "A JSON object of options that replace config.json's.")
    chat_template: str | None = flag(None, "A Jinja template, or a file that holds one, to replace the model's.")
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")
    gpus: str | None = flag(None, "The GPUs to use, such as 0,1.", show_default="all that are visible")
    gpu_memory_utilization: float = flag(DEFAULT_GPU_SHARE, "The share of each GPU's memory to take.", min=0.01, max=1)
    tensor_parallel_size: int = flag(
        1, "How many ranks share the model, over all nodes.", min=1, max=256, alias="--num-gpus"
    )
    nnodes: int = flag(1, "How many machines share the model.", min=1)
    node_rank: int = flag(0, "Which of them this is; 0 joins the cluster.", min=0)
    dist_init_addr: str | None = flag(None, "Where they meet: an address of node 0.", metavar="HOST:PORT")
    upstream: str | None = flag(None, "The URL of a running server of OpenAI's API, to attach.")
    upstream_key: str | None = flag(None, "That server's API key.")
    upstream_features: str | None = flag(
        None, "What that server honours, with commas between.", show_default="by its kind"
    )
    # No flags: what follows `--`, and where else a `Runtime`'s caller finds its modules.
    vllm_arguments: tuple[str, ...] = ()
    import_paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class MachineFlags:
    max_memory: str | None = flag(
        None,
        "The most that models may take of each device, such as 24GiB.",
        metavar="SIZE",
        show_default="what is free",
    )
    when_idle: bool = flag(False, "Serve only while on mains power and while other programs leave the CPU free.")
    ready_file: Path | None = flag(None, "A file that exists while this machine is ready, for a container's probe.")


@dataclass(frozen=True)
class LogFlags:
    log_format: Literal["text", "json"] = flag("text", "How the log is written to standard error.")
    log_level: Literal["info", "warning", "error"] = flag("info", "With info, each request has a line.")

    def apply(self) -> None:
        os.environ.update({FORMAT_VARIABLE: self.log_format, LEVEL_VARIABLE: self.log_level})


@dataclass(frozen=True)
class FastChatFlags:
    """Flags for FastChat's routes. They have their own variables, so a file shared with a controller opens no port."""

    host: str | None = flag(None, "The address to listen on.", envvar="MUSTER_WORKER_HOST", show_default="127.0.0.1")
    port: int | None = flag(
        None, "Serve FastChat's worker routes on this port.", envvar="MUSTER_WORKER_PORT", min=0, max=65535
    )
    worker_address: str | None = flag(
        None, "The URL at which FastChat reaches them.", show_default="from --host and --port"
    )
    no_register: bool = flag(False, "Join no controller, and only serve them.")
    conv_template: str | None = flag(
        None, "FastChat's name for a template, or a JSON file of one.", show_default="the model's"
    )


@dataclass(frozen=True)
class DialFlags:
    controller_address: str = flag("http://127.0.0.1:8000", "The controller's URL; several with commas between.")

    def urls(self) -> tuple[str, ...]:
        return tuple(map(base_url, comma_list(self.controller_address) or ("",)))


@dataclass(frozen=True)
class ClientFlags(LocalFlags, DialFlags):
    admin_key: str | None = flag(None, "The controller's admin key.", show_default="in the state folder")


def new_command(help: str | None = None) -> typer.Typer:
    # Typer's own tracebacks can show local variables, and so secrets.
    options: dict[str, Any] = {"help": help, "no_args_is_help": True} if help else {}
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each parameter that is a group as that group's flags."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: item.annotation for name, item in parameters.items() if dataclasses.is_dataclass(item.annotation)
    }

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in flags_of(group)})
        command(**values)

    shown = [item for name, item in parameters.items() if name not in groups]
    shown += [_parameter(field) for group in groups.values() for field in flags_of(group)]
    gather.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    gather.__annotations__ = {item.name: item.annotation for item in shown}
    return gather


def flags_of(group: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(group) if field.metadata]


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    spelling, variable = f"--{field.name.replace('_', '-')}", f"MUSTER_{field.name.upper()}"
    options = {"envvar": variable, **field.metadata}
    option = typer.Option(field.default, *filter(None, [spelling, options.pop("alias", None)]), **options)
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=field.type)


def size_of(spelling: str, text: str | None) -> int | None:
    if text is not None and not parse_size(text):
        raise SetupError(f"{spelling} {text!r} will not do. Give a size such as 24GiB or 512MiB.")
    return None if text is None else parse_size(text)


def comma_list(text: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item.strip() for item in (text or "").split(",") if item.strip()))
