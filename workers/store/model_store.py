"""The checkpoints that this machine holds: where the user keeps them, in the hub's cache, or in the state folder."""

import logging
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from muster.common.errors import SetupError
from muster.common.protocol.manifests import PIECE_BYTES, ByteRange, Source
from muster.common.secrets import SecretStore
from muster.common.sizes import readable_size
from muster.workers.backends.cpu.packing.cache import WeightCache
from muster.workers.checkpoints.locations.folder import ModelFile
from muster.workers.checkpoints.sources import local_path, open_checkpoint
from muster.workers.store.copying import OnProgress, Supplier, TransferError, copy, copy_layers, has_layers
from muster.workers.store.manifest import is_whole, listed_files
from muster.workers.store.threads import in_background

logger = logging.getLogger(__name__)

_HUB_PIECE_BYTES = 16 << 20  # each request to the hub is redirected, which takes its time
_COPIES, _STAGES = "models", "stages"  # in the state folder: whole models, and some layers of models


class ModelStore:
    def __init__(self, state_dir: str) -> None:
        self._state = SecretStore(Path(state_dir))
        self._held: dict[str, list[Path]] = {}  # by digest, each file of a manifest

    def copies(self) -> list[str]:
        """The digests of what the state folder holds, whole or in part. It blocks."""
        folders = (self._state.folder / kind for kind in (_COPIES, _STAGES))
        return sorted({each.name for folder in folders for each in folder.glob("*/")})

    async def find(self, source: Source) -> Path | None:
        """The path of a checkpoint in which every file has its checksum."""
        if found := await in_background(partial(self._search, source)):
            self._held[source.digest] = found[1]
            return found[0]
        self._held.pop(source.digest, None)
        return None

    async def find_layers(self, source: Source, layers: range | None) -> Path | None:
        """Like `find`, but a copy of only those layers will do."""
        stages = self._state.folder / _STAGES
        if layers is not None and await in_background(partial(has_layers, source, layers, stages)):
            return stages / source.digest
        return await self.find(source)

    async def fetch(self, source: Source, supplier: Supplier, on_progress: OnProgress, layers: range | None) -> Path:
        """Into the state folder, so that removing the model removes it from the disk."""
        if layers is not None:
            return await copy_layers(source, layers, self._state.prepare() / _STAGES, supplier, on_progress)
        await copy(source, self._state.prepare() / _COPIES, supplier, on_progress)
        if found := await self.find(source):
            return found
        raise TransferError(f"{source.path} changed while it was copied.")

    async def get_from_hub(
        self, source: Source, on_progress: OnProgress = lambda _: None, layers: range | None = None
    ) -> Path:
        supplier = await in_background(partial(_hub_supplier, source))
        logger.info("Downloading %s (%s).", source.path, readable_size(source.bytes_for(layers)))
        return await self.fetch(source, supplier, on_progress, layers)

    async def check_room(self, source: Source, layers: range | None) -> None:
        """Raises the DiskError that `fetch` would raise before its first piece."""

        async def give_nothing(_: ByteRange) -> bytes:
            return b""

        with suppress(TransferError):
            await self.fetch(source, Supplier(give_nothing), lambda _: None, layers)

    def read_piece(self, digest: str, file: int, offset: int) -> bytes:
        """Reads a piece of a checkpoint that `find` has found. It blocks."""
        try:
            return ModelFile(self._held[digest][file]).read_range(offset, PIECE_BYTES)
        except (LookupError, OSError):
            raise SetupError("It no longer has that file.") from None

    def discard(self, digest: str) -> None:
        """Deletes our own copy of a model, never the user's, and the weights that were packed from it. It blocks."""
        self._held.pop(digest, None)
        for kind in (_COPIES, _STAGES) if digest.isalnum() else ():
            shutil.rmtree(self._state.folder / kind / digest, ignore_errors=True)
        WeightCache().remove_orphans()

    def _search(self, source: Source) -> tuple[Path, list[Path]] | None:
        own = self._state.folder / _COPIES / source.digest
        candidates = [(own, [own / file.name for file in source.files])]
        with suppress(SetupError, KeyError):
            checkpoint = open_checkpoint(source.path, source.revision, "never")
            files = listed_files(checkpoint)
            candidates.insert(0, (checkpoint.path, [files[file.name].path for file in source.files]))
        return next((each for each in candidates if all(map(is_whole, each[1], source.files))), None)


def _hub_supplier(source: Source) -> Supplier:
    """The files where the model's name says that they are, if they still have their checksums there. It blocks."""
    is_local = source.is_folder or source.path.startswith(("/", ".", "~"))
    with suppress(KeyError, OSError):
        # The hub's model of a folder's name is another. A local adapter may have its base on the hub, though.
        if not is_local or local_path(source.path):
            listed = listed_files(open_checkpoint(source.path, source.revision, "first"))
            files = [listed[file.name] for file in source.files]
            if [file.checksum() for file in files] == [(file.size, file.sha256) for file in source.files]:
                return Supplier(
                    lambda span: in_background(partial(files[span.file].read_range, span.start, span.length)),
                    _HUB_PIECE_BYTES,
                )
    if is_local:
        raise SetupError(f"No machine has {source.path} as it was listed. Put it back, or use `muster models update`.")
    raise SetupError(
        f"What the hub gives for {source.path} is not what was listed: it has changed there, or its download is "
        "damaged. Run `muster models update`, or delete it from this machine's Hugging Face cache."
    )
