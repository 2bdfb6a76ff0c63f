"""The models in this machine's Ollama store, which are read where they lie."""

import os
import re
from pathlib import Path

import msgspec

from muster.common.errors import SetupError
from muster.workers.checkpoints.locations.folder import ModelFile

# Our names for what the store keeps of a Modelfile, by the kind of layer. A cluster's copy has them too.
MODELFILE = {
    "params": "ollama-parameters.json",
    "template": "ollama-template.txt",
    "system": "ollama-system.txt",
    "config": "ollama-config.json",
}

_NAME = re.compile(r"(?P<path>\w[\w.-]*(/\w[\w.-]*){0,2})(:(?P<tag>\w[\w.-]*))?")
_DEFAULT_PATH = ["registry.ollama.ai", "library"]
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None
    config: _Layer | None = None


def stores() -> list[Path]:
    """A user's own, and that of the Linux service."""
    named = [chosen] if (chosen := os.environ.get("OLLAMA_MODELS")) else ["~/.ollama/models", *_SERVICE_STORES]
    return [Path(os.path.expanduser(store)) for store in named]  # noqa: PTH111 (Path's own may raise)


def find_manifest(name: str) -> Path | None:
    """The manifest of `name`, `name:tag`, `user/name:tag` or `host/user/name:tag`, in any letter case, as in Ollama."""
    if not (found := _NAME.fullmatch(name)):
        return None
    path = found["path"].split("/")
    parts = [*_DEFAULT_PATH[: 3 - len(path)], *path, found["tag"] or "latest"]
    for store in stores():
        try:
            matches = [store / "manifests"]
            for part in parts:
                matches = [each for folder in matches for each in folder.iterdir() if each.name.lower() == part.lower()]
        except PermissionError:
            if found["tag"] and len(path) == 1:  # it can be nothing else
                raise SetupError(
                    f"Cannot read Ollama's store, {store}. Add this user to the group `ollama`, or set OLLAMA_MODELS."
                ) from None
        except OSError:
            continue
        else:
            if matches:
                return matches[0]
    return None


def is_manifest(path: Path) -> bool:
    return len(path.parents) > 4 and path.parents[3].name == "manifests"


def files_of(name: str, manifest: Path) -> dict[str, ModelFile]:
    """The weights, as `model.gguf`, and the Modelfile's parts. A projector is left out: the model serves text."""
    try:
        listed = msgspec.json.decode(manifest.read_bytes(), type=_Manifest)
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {manifest} ({error}). Run `ollama pull {name}` again.") from None
    layers = [*(listed.layers or ()), *([_Layer("config", listed.config.digest)] if listed.config else ())]
    blobs = {
        layer.media_type.removeprefix("application/vnd.ollama.image."): layer.digest.replace(":", "-")
        for layer in layers
        if re.fullmatch("sha256[:-][0-9a-f]{64}", layer.digest)
    }
    if "model" not in blobs:
        raise SetupError(
            f"Ollama's {name} has no GGUF file on this machine, as a cloud model has none. Choose another."
        )
    if "adapter" in blobs:
        raise SetupError(f"Ollama's {name} has an ADAPTER, which Muster cannot apply to GGUF. Merge it into the model.")
    names = {"model": "model.gguf"} | MODELFILE
    files = {
        file: ModelFile(manifest.parents[4] / "blobs" / blobs[kind]) for kind, file in names.items() if kind in blobs
    }
    if missing := [file.path for file in files.values() if not file.is_here()]:
        raise SetupError(f"Ollama's {name} lacks its file {missing[0]}. Run `ollama pull {name}` again.")
    return files
