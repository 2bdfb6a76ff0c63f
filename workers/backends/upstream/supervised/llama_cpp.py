"""The `llama.cpp` backend: `llama-server`, started and attached, which runs any GGUF on the GPUs it was built for."""

import asyncio
import logging

from msgspec.structs import replace

from muster.common.errors import SetupError
from muster.common.protocol.status import Capabilities
from muster.workers import hardware
from muster.workers.backends.device_names import device_name
from muster.workers.backends.gpus import find_program, llama_cpp_gpus
from muster.workers.backends.upstream.supervised.worker import (
    HOST,
    SupervisedWorker,
    as_arguments,
    flags_in,
    refuse_flags,
)
from muster.workers.backends.upstream.tokens.relay import TokenRelay
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.checkpoints.gguf_checkpoint import GgufCheckpoint
from muster.workers.checkpoints.sizes import stated_sizes
from muster.workers.settings import WorkerSettings

logger = logging.getLogger(__name__)

INSTALL_ADVICE = (
    "Install llama.cpp so that `llama-server` is on PATH: `brew install llama.cpp`, "
    "`conda install -c conda-forge llama.cpp`, or a build from https://github.com/ggml-org/llama.cpp/releases."
)

_OURS = ("--host", "--port", "--api-key", "--api-key-file", "--api-prefix", "-m", "--model", "-a", "--alias")
_TEMPLATE_FLAGS = {"--chat-template", "--chat-template-file"}
_FOR_ITS_OWN_ROUTES = {"-mm", "--mmproj", "--embedding", "--embeddings", "--rerank", "--reranking", "--pooling"}
_FOR_ITS_OWN_ROUTES |= {*_TEMPLATE_FLAGS, "--reasoning-format"}
_DEFAULT_CACHE_TOKENS = 32_768  # it allocates the KV cache at once, and a model's own context can take tens of GiB


def find_llama_server() -> str | None:
    return find_program("llama-server")


class LlamaCppWorker(SupervisedWorker):
    backend = "llama.cpp"
    accepts = frozenset({"kv_cache_dtype", "experts_from_disk"})  # it always maps the file
    program_name = "llama-server"

    _checkpoint: GgufCheckpoint

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        if not isinstance(checkpoint, GgufCheckpoint):
            raise SetupError(f"The llama.cpp backend runs GGUF, and {checkpoint.name} is not. Use --backend auto.")
        if (program := find_llama_server()) is None:
            raise SetupError(f"The llama.cpp backend cannot start. {INSTALL_ADVICE}")
        if settings.model.dtype != "auto" or settings.model.config_overrides:
            raise SetupError(
                "The llama.cpp backend has no --dtype or --json-model-override-args. Give its own flags after `--`."
            )
        refuse_flags(settings, "llama-server", _OURS)
        self._program = program
        self._gpus = llama_cpp_gpus()
        metadata = checkpoint.config["gguf"]["metadata"]
        self._is_pooling = bool(metadata.get(f"{metadata['general.architecture']}.pooling_type"))
        super().__init__(settings, checkpoint)

    def takes_token_ids(self) -> bool:
        return not self._is_pooling and not flags_in(self.settings) & _FOR_ITS_OWN_ROUTES

    def open_token_relay(self) -> TokenRelay | None:
        relay = super().open_token_relay()
        if relay is None and not self._is_pooling:
            self._warn_of_modelfile()
        return relay

    def _warn_of_modelfile(self) -> None:
        """llama-server is given the GGUF alone."""
        checkpoint = self._checkpoint
        is_given = self.settings.model.chat_template or flags_in(self.settings) & _TEMPLATE_FLAGS
        parts = {
            "SYSTEM": checkpoint.modelfile.system,
            "`stop`": checkpoint.stops,
            "chat format": checkpoint.needs_built_in_template and not is_given,
        }
        if lost := [name for name, is_stated in parts.items() if is_stated]:
            logger.warning(
                "llama-server's own routes serve %s, without its Modelfile's %s. Send a system message and stop "
                "strings with each request, and give a template with --chat-template.",
                checkpoint.name,
                " and ".join(lost),
            )

    def command(self) -> tuple[list[str], dict[str, str]]:
        """llama-server's command and variables.

        Its `--fit`, on by default, fills the GPUs and leaves the rest on the CPU, experts first.
        """
        engine, is_capped = self.settings.engine, self.settings.engine.max_memory is not None
        margins = [max(1024, (gpu.free - (engine.max_memory or 0)) >> 20) for gpu in self._gpus]
        cache_type = {"float32": "f32"}.get(engine.kv_cache_dtype)
        flags = {
            "--model": self._checkpoint.weight_files()[0],
            "--host": HOST,
            "--port": self._port,
            "--parallel": min(engine.limit, 256),  # its most; further requests wait there
            "--ctx-size": self._cache_tokens(),
            "--threads": engine.threads or hardware.usable_cores(),
            "--cache-type-k": cache_type,
            "--cache-type-v": cache_type,
            "--cache-ram": 0 if is_capped else None,  # its store of idle prompts, 8 GiB by default
            "--fit-target": ",".join(map(str, margins)) if is_capped and margins else None,
            "--chat-template": None if self.takes_token_ids() else self.settings.model.chat_template,
            "--log-verbosity": 1,  # errors
        }
        switches = ["--kv-unified", "--offline", "--no-webui", "--no-slots", *(["--embeddings"] * self._is_pooling)]
        arguments = [self._program, *as_arguments(flags), *switches, *self.settings.server.vllm_arguments]
        return arguments, {"LLAMA_API_KEY": self._key}

    async def describe(self) -> Capabilities:
        offer = await super().describe()
        info = self._offer.model_info if self._offer else await asyncio.to_thread(self._checkpoint.info)
        device = ", ".join(gpu.name for gpu in self._gpus) or device_name("cpu", self.settings)
        return replace(offer, model_info=info, device=device, max_total_tokens=self._cache_tokens())

    def _cache_tokens(self) -> int:
        """The size of the KV cache that all sequences share."""
        asked, engine = self.settings.model.context_length or 0, self.settings.engine
        context = asked or stated_sizes(self._checkpoint.config)[1] or _DEFAULT_CACHE_TOKENS
        return engine.max_total_tokens or max(asked, min(engine.limit * context, _DEFAULT_CACHE_TOKENS))
