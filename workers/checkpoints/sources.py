"""Finding the checkpoint that a user named: a folder, a GGUF file, a model of Ollama's, or one on the hub."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from muster.common.errors import SetupError
from muster.common.printable import printable
from muster.workers.checkpoints.checkpoint import Checkpoint, lacking
from muster.workers.checkpoints.completeness import has_tokenizer, is_complete
from muster.workers.checkpoints.files.gguf import MAGIC
from muster.workers.checkpoints.gguf_checkpoint import GgufCheckpoint
from muster.workers.checkpoints.locations import ollama
from muster.workers.checkpoints.locations.folder import BASE_FOLDER, ModelFile, files_in
from muster.workers.checkpoints.locations.gguf_names import (
    DEFAULT_QUANTIZATION,
    choose_model,
    models_among,
    parts_of,
    quantization_of,
)
from muster.workers.checkpoints.lora import ADAPTER_CONFIG, LoraCheckpoint, is_adapter
from muster.workers.settings import ModelSettings

logger = logging.getLogger(__name__)

# When the hub is asked: only for what this machine lacks, or first, to see whether the model has changed there.
AskHub = Literal["never", "if needed", "first"]

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "muster")  # noqa: PTH111


def open_model(settings: ModelSettings) -> Checkpoint:
    checkpoint = open_checkpoint(settings.model_path, settings.revision)
    checkpoint.overrides = settings.config_overrides
    if isinstance(checkpoint, LoraCheckpoint):
        checkpoint.merges_in_float32 = settings.dtype == "float32"
    if settings.trust_remote_code:
        checkpoint.fetch_code()
    return checkpoint


def tokenizer_checkpoint(settings: ModelSettings, model: Checkpoint) -> Checkpoint:
    """The one that `--tokenizer-path` names, which needs no weights, or else the model's own."""
    return _open(settings.tokenizer_path, None, "if needed", has_tokenizer) if settings.tokenizer_path else model


def open_checkpoint(name: str, revision: str | None = None, ask_hub: AskHub = "if needed") -> Checkpoint:
    """Downloads a hub model's small files, and no weights."""
    checkpoint = _open(name, revision, ask_hub, is_complete)
    if isinstance(checkpoint, GgufCheckpoint) and checkpoint.taken_file and ask_hub != "never":
        logger.info(
            "%s holds GGUF files; taking %s. To take another, add it, as in `:Q8_0`.", name, checkpoint.taken_file
        )
    return _with_base(checkpoint, ask_hub) if is_adapter(checkpoint) else checkpoint


def _with_base(checkpoint: Checkpoint, ask_hub: AskHub) -> LoraCheckpoint:
    name, options = checkpoint.name, checkpoint.options(ADAPTER_CONFIG)
    if not isinstance(named := options.get("base_model_name_or_path"), str) or not named:
        raise SetupError(f"{name} names no base model. Set `base_model_name_or_path` in its {ADAPTER_CONFIG}.")
    folders = (checkpoint.path / BASE_FOLDER, checkpoint.path / named)
    base_name = next((str(folder) for folder in folders if os.path.isfile(folder / "config.json")), named)  # noqa: PTH113
    try:
        base = _open(base_name, options.get("revision") or None, ask_hub, is_complete)
    except SetupError as error:
        raise SetupError(f"The base model in the {ADAPTER_CONFIG} of {name} cannot be used. {error}") from None
    return LoraCheckpoint(checkpoint, base, _CACHE / "merged")


def local_path(name: str) -> Path | None:
    """The folder, the file or the Ollama manifest that a name means on this machine. None for a name on the hub."""
    for path in map(os.path.expanduser, (name, _folder_before_tag(name))):
        if os.path.exists(path):  # noqa: PTH110 (Path's own raises for what it may not read)
            return Path(path)
    return ollama.find_manifest(name)


def _open(name: str, revision: str | None, ask_hub: AskHub, suffices: Callable[[Checkpoint], bool]) -> Checkpoint:
    if (path := local_path(name)) is None:
        return _open_on_hub(name, revision, ask_hub, suffices)
    if path.is_dir():
        tag = None if path == Path(os.path.expanduser(name)) else name.rpartition(":")[2]  # noqa: PTH111
        return _among(name, path, files_in(path), tag)
    if ollama.is_manifest(path):
        files = ollama.files_of(name, path)
        return GgufCheckpoint(name, path, [files["model.gguf"]], files)
    if path.suffix.lower() != ".gguf" and not _begins_as_gguf(path):
        raise SetupError(f"{name} is not a GGUF file. Give the folder that holds the model's config.json and weights.")
    parts = {part: ModelFile(path.with_name(part)) for part in parts_of(path.name) if path.with_name(part).exists()}
    return _gguf(name, parts, path.name)


def _open_on_hub(
    name: str, revision: str | None, ask_hub: AskHub, suffices: Callable[[Checkpoint], bool]
) -> Checkpoint:
    from muster.workers.checkpoints.locations import hub  # a local model starts sooner without that library

    address = hub.parse_hub_name(name, revision)
    if address is None or (address.wanted and "/" not in address.repository and "://" not in name):
        raise _not_found(name, is_tag=address is not None)
    cached = None
    with suppress(SetupError):
        if snapshot := hub.cached_snapshot(address):
            cached = _among(name, *snapshot, address.wanted)
    # A GGUF that happens to be here is not the one that a bare name means.
    taken = cached.taken_file if isinstance(cached, GgufCheckpoint) else None
    is_meant = not taken or quantization_of(taken).endswith(DEFAULT_QUANTIZATION)
    if cached and is_meant and ask_hub == "if needed" and suffices(cached):
        return cached
    try:
        if ask_hub == "never":
            raise SetupError(f"{name} has not been downloaded.")
        folder, files = hub.list_repository(address)
    except SetupError:
        if cached:  # offline, or no longer allowed: what was downloaded earlier still serves
            return cached
        raise
    checkpoint = _among(name, folder, files, address.wanted)
    if checkpoint.format != "gguf":
        if not {"config.json", "tokenizer.json", ADAPTER_CONFIG} & files.keys():
            raise lacking(name, "config.json", list(files))
        hub.fetch_small_files(files)
    return checkpoint


def _among(name: str, folder: Path, files: Mapping[str, ModelFile], wanted: str | None) -> Checkpoint:
    """The model that a folder or a repository holds. Safetensors come before GGUF, unless a GGUF is `wanted`."""
    has_safetensors = any(file.endswith(".safetensors") and "/" not in file for file in files)
    names_other_file = wanted in files and not str(wanted).lower().endswith(".gguf")  # as the address of its page does
    if names_other_file or (wanted is None and (has_safetensors or not models_among(files))):
        return Checkpoint(name, folder, files)
    chosen = choose_model(name.removesuffix(f":{wanted}"), files, wanted)
    checkpoint = _gguf(name, files, chosen)
    if (
        chosen == checkpoint.weight_names()[0] and not wanted
    ):  # as in a cluster's copy, which only its folder opens whole
        parts = [checkpoint.files[part] for part in checkpoint.weight_names()]
        return GgufCheckpoint(name, folder, parts, files)
    checkpoint.taken_file = None if wanted else printable(chosen)
    return checkpoint


def _gguf(name: str, files: Mapping[str, ModelFile], chosen: str) -> GgufCheckpoint:
    parts = parts_of(chosen)
    if missing := [part for part in parts if part not in files]:
        raise SetupError(f"{name} lacks the part {printable(missing[0])}. Put all {len(parts)} parts in one folder.")
    return GgufCheckpoint(name, files[parts[0]].path, [files[part] for part in parts])


def _folder_before_tag(name: str) -> str:
    """The `folder` of `folder:Q8_0`, if it holds GGUF files."""
    folder = os.path.expanduser(name.rpartition(":")[0])  # noqa: PTH111
    with suppress(SetupError):
        if os.path.isdir(folder) and models_among(files_in(Path(folder))):  # noqa: PTH112
            return folder
    return ""


def _begins_as_gguf(path: Path) -> bool:
    """Whether a file begins with GGUF's magic, as Ollama's blobs do, whose names have no suffix."""
    try:
        return path.is_file() and ModelFile(path).read_range(0, len(MAGIC)) == MAGIC
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from None


def _not_found(name: str, *, is_tag: bool) -> SetupError:
    if is_tag:
        places = " or ".join(map(str, ollama.stores()[:2]))
        return SetupError(
            f"{name} looks like an Ollama tag, and Ollama has no such model in {places}. Run `ollama pull {name}`, "
            "set OLLAMA_MODELS, or give a Hugging Face name such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    try:
        Path(os.path.expanduser(name)).stat()  # noqa: PTH111
    except PermissionError as error:
        return SetupError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.")
    except (OSError, ValueError):
        pass
    return SetupError(
        f"There is no {'file' if name.lower().endswith('.gguf') else 'folder'} {name}. Give a GGUF file, a folder that "
        "holds a model, or a Hugging Face name such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )
