"""Finding the checkpoint that a user named: in a folder, or on the Hugging Face hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from common.errors import SetupError, first_line
from workers.models.checkpoint import GGUF_ADVICE, Checkpoint, lacking
from workers.progress import ProgressBar
from workers.settings import WorkerSettings

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OLLAMA_TAG = re.compile(r"\w[\w./-]*:[\w.-]+")
_DEFINING_FILES = ("config.json", "tokenizer.json")  # a repository may hold a tokenizer alone
_SMALL_FILE = re.compile(r"[^/]*\.(json|jinja|txt|model|tiktoken)")


def open_model(settings: WorkerSettings) -> Checkpoint:
    checkpoint = open_checkpoint(settings.model_path, settings.revision)
    checkpoint.overrides = settings.config_overrides
    if settings.trust_remote_code:
        checkpoint.fetch_code()
    return checkpoint


def tokenizer_folder(settings: WorkerSettings, model: Checkpoint) -> Path:
    return open_checkpoint(settings.tokenizer_path).folder if settings.tokenizer_path else model.folder


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
    try:
        if path.is_dir():
            return _in_folder(name, path)
        is_file = path.exists()
    except OSError as error:
        raise SetupError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.") from None
    if name.lower().endswith(".gguf"):
        raise SetupError(f"{name} is a GGUF file. {GGUF_ADVICE}")
    if is_file:
        raise SetupError(f"{name} is a file. Give the folder that holds the model's config.json and weights.")
    if _OLLAMA_TAG.fullmatch(name):
        raise SetupError(f"{name} looks like an Ollama tag. {GGUF_ADVICE}")
    if not _HUB_NAME.fullmatch(name):
        raise SetupError(
            f"There is no folder {name}. Give a folder that holds a model, or a Hugging Face name such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    return _open_on_hub(name, revision)


def _in_folder(name: str, folder: Path) -> Checkpoint:
    files = [*folder.iterdir(), *folder.glob("[0-9]*_*/*")]  # the latter are sentence-transformers' modules
    return Checkpoint(name, folder, [file.relative_to(folder).as_posix() for file in files], folder.joinpath)


def _open_on_hub(name: str, revision: str | None) -> Checkpoint:
    with _explained(name):
        try:
            files = [file.rfilename for file in hub.model_info(name, revision=revision, timeout=10).siblings or ()]
        except Exception:
            # Offline, or no longer allowed: what was downloaded earlier still serves.
            for file in _DEFINING_FILES:
                if isinstance(cached := hub.try_to_load_from_cache(name, file, revision=revision), str):
                    return _in_folder(name, Path(cached).parent)
            raise

    def fetch(file: str) -> Path:
        bar: Any = partial(_download_bar, f"Downloading {name}/{file}", shown=file.endswith(".safetensors"))
        with _explained(name):
            return Path(hub.hf_hub_download(name, file, revision=revision, tqdm_class=bar))

    if not any(file in files for file in _DEFINING_FILES):
        raise lacking(name, "config.json", files)
    folders = [fetch(file).parent for file in files if _SMALL_FILE.fullmatch(file)]
    return Checkpoint(name, folders[0], files, fetch)


def _download_bar(description: str, *, shown: bool, **options: Any) -> ProgressBar:
    return ProgressBar(**options | {"desc": description, "disable": not shown})


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise SetupError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then set HF_TOKEN to a token "
            "of that account (https://huggingface.co/settings/tokens)."
        ) from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{name} has no such revision. Give --revision a branch, tag or commit of it.") from None
    except Exception as error:  # the library lets errors of the network, the disk and its own through
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise SetupError(
                f"{name} is not a folder here, nor a model that huggingface.co will give us. Check the name, which "
                "looks like HuggingFaceTB/SmolLM2-360M-Instruct; for a private or gated model, accept any licence "
                f"at https://huggingface.co/{name} and set HF_TOKEN."
            ) from None
        raise SetupError(
            f"{name} is not a folder here, and downloading it failed: {first_line(error).rstrip('.')}. "
            "Check the network and the free disk space, or give a folder that holds the model."
        ) from None
