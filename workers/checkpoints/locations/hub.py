"""A checkpoint's files on the Hugging Face hub, and in the cache that its library keeps."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub as hub
from huggingface_hub import constants, errors

from muster.common.errors import SetupError, first_line
from muster.workers.checkpoints.files.header import Header, IncompleteHeaderError, Parser
from muster.workers.checkpoints.locations.folder import ModelFile, files_in
from muster.workers.checkpoints.progress import ProgressBar

_SITE = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(:(?P<tag>[\w.-]+)|/(?P<file>.+\.gguf))?", re.IGNORECASE)
_PAGE = re.compile(
    r"(?P<repository>[^/]+(/[^/]+)?)/(tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(/(?P<path>.+))?"
)
_SMALL_FILE = re.compile(r"[^/]*\.(json|jinja|txt|model|tiktoken)|additional_chat_templates/\w+\.jinja")
_FIRST_HEADER_BYTES = 1 << 20
_RETRY_SECONDS = (0.2, 1.0, 4.0)  # before each further attempt at a request
_Answer = TypeVar("_Answer")


class HubName(NamedTuple):
    repository: str
    revision: str | None = None
    wanted: str | None = None  # among GGUFs: a quantisation or a file


def parse_hub_name(name: str, revision: str | None) -> HubName | None:
    """Parses `owner/repo`, `owner/repo:Q4_K_M`, `owner/repo/file.gguf`, or the address of any of a model's pages."""
    wanted = None
    if site := _SITE.match(name):
        address = urlsplit(f"//site/{name[site.end() :]}")
        name, wanted = unquote(address.path).strip("/"), parse_qs(address.query).get("show_file_info", [None])[0]
        if page := _PAGE.fullmatch(name):
            name, revision = page["repository"], revision or page["revision"]
            wanted = page["path"] or wanted
    if not (found := _NAME.fullmatch(name)) or found["repository"].endswith(".gguf"):
        return None
    return HubName(found["repository"], revision, found["tag"] or found["file"] or wanted)


def cached_snapshot(name: HubName) -> tuple[Path, dict[str, ModelFile]] | None:
    """The folder and the files of what has been downloaded of that revision. It makes no request."""
    folder = _cache_folder(name) / "snapshots" / (commit := _cached_commit(name))
    return (folder, files_in(folder)) if re.fullmatch("[0-9a-f]{40}", commit) and folder.is_dir() else None


def list_repository(name: HubName) -> tuple[Path, dict[str, ModelFile]]:
    """The folder that downloads go to, and the files on the hub. Nothing is downloaded."""
    with _explained(name.repository):
        about = _retried(
            lambda: hub.HfApi().model_info(name.repository, revision=name.revision, timeout=10), _is_hiccup
        )
    folder = _cache_folder(name) / "snapshots" / str(about.sha)
    return folder, {each.rfilename: HubFile(name, folder, each.rfilename) for each in about.siblings or ()}


def fetch_small_files(files: dict[str, ModelFile]) -> None:
    """The config and the tokenizer, which libraries expect to find in the folder."""
    for name in filter(_SMALL_FILE.fullmatch, files):
        files[name].fetch()


class HubFile(ModelFile):
    """`path` is where the file lies once it has been fetched. Its header and checksum need no download."""

    def __init__(self, name: HubName, folder: Path, file: str) -> None:
        super().__init__(folder / file)
        self._repository, self._revision, self._commit, self._file = name.repository, name.revision, folder.name, file

    def fetch(self) -> Path:
        label, is_weights = f"{self._repository}/{self._file}", self._file.endswith((".safetensors", ".gguf"))

        class Bar(ProgressBar):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"desc": f"Downloading {label}", "disable": not is_weights})

        # By its commit, a file that is here takes no request. By its branch, the library notes where that points.
        is_noted = _cached_commit(HubName(self._repository, self._revision)) == self._commit
        with _explained(self._repository):
            for revision in [self._commit] if is_noted else [self._revision, self._commit]:
                hub.hf_hub_download(self._repository, self._file, revision=revision, tqdm_class=Bar)
        return self.path

    def header(self, parse: Parser[Header]) -> Header:
        if self.is_here():
            return super().header(parse)
        length = _FIRST_HEADER_BYTES
        while True:  # a parser asks for no more than its format's limit, nor for more than the file has
            with suppress(IncompleteHeaderError):
                start = self.read_range(0, min(length, self.size()))
                return parse(f"{self._repository}/{self._file}", start, self.size())
            length *= 4

    def size(self) -> int:
        return super().size() if self.is_here() else self._about.size or 0

    def checksum(self) -> tuple[int, str]:
        """The hub states that of a large file."""
        is_large = not _SMALL_FILE.fullmatch(self._file)
        if is_large and self._about.size and re.fullmatch("[0-9a-f]{64}", self._about.etag or ""):
            return self._about.size, str(self._about.etag)
        self.fetch()
        return super().checksum()

    def read_range(self, offset: int, length: int) -> bytes:
        if not self.is_here():
            with _explained(self._repository):
                content = _retried(lambda: self._download_range(offset, length), _may_pass)
            if content is not None:
                return content
            self.fetch()
        return super().read_range(offset, length)

    def _download_range(self, offset: int, length: int) -> bytes | None:
        """Downloads a byte range. Returns None from a mirror that sends only whole files."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers() | {"range": f"bytes={offset}-{offset + length - 1}"}
        content = bytearray()
        with hub.get_session().stream("GET", self._url, headers=headers, follow_redirects=True, timeout=60) as response:
            hub.hf_raise_for_status(response)
            if offset and response.status_code != 206:
                return None
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) >= length:
                    return bytes(content[:length])
            raise OSError(f"{self._file} ended early")

    @property
    def _url(self) -> str:
        return hub.hf_hub_url(self._repository, self._file, revision=self._commit)

    @cached_property
    def _about(self) -> "hub.HfFileMetadata":
        with _explained(self._repository):
            return _retried(lambda: hub.get_hf_file_metadata(self._url), _may_pass)


def _cache_folder(name: HubName) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *name.repository.split("/")]))


def _cached_commit(name: HubName) -> str:
    revision = name.revision or constants.DEFAULT_REVISION
    with suppress(OSError, ValueError):
        return (_cache_folder(name) / "refs" / revision).read_text().strip()
    return revision


def _retried(request: Callable[[], _Answer], may_pass: Callable[[Exception], bool]) -> _Answer:
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            if not may_pass(error):
                raise
        time.sleep(seconds)
    return request()


def _status_of(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(error: Exception) -> bool:
    """A broken connection, or a server that is busy or failing."""
    status = _status_of(error) or 500
    return (status >= 500 or status in (408, 429)) and not isinstance(error, errors.OfflineModeIsEnabled)


def _is_hiccup(error: Exception) -> bool:
    """A passing fault of a hub that was reached. Without a network, a model that is downloaded must start at once."""
    if _status_of(error):
        return _may_pass(error)
    return type(error).__name__ in ("ReadError", "RemoteProtocolError")  # of httpx or httpx2, by the library's release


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
        if _status_of(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise SetupError(
                f"{name} is not a folder here, nor a model that huggingface.co will give us. Check the name, which "
                "looks like HuggingFaceTB/SmolLM2-360M-Instruct; for a private or gated model, accept any licence "
                f"at https://huggingface.co/{name} and set HF_TOKEN."
            ) from None
        raise SetupError(
            f"{name} is not a folder here, and downloading it failed: {first_line(error).rstrip('.')}. "
            "Check the network and the free disk space, or give a folder that holds the model."
        ) from None
