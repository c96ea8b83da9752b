"""Plain tars of media, for `copy_media`.

The scan unpacks into them, under scratch, the media that cannot be read by a range where it lies.
The last stage of a build writes those that stay.
"""

import contextlib
import re
import tarfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import xxhash

from mlindex.engine.pieces import key_of
from mlindex.errors import ManifestError, MlindexError, StorageError
from mlindex.inputs.base.input import MEDIA, extension, is_copy
from mlindex.storage import Location
from mlindex.storage.ranges import Range
from mlindex.wording import option

SHARD_BYTES = 1 << 30

_ABANDONED_SECONDS = 3600
_MAGIC = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
    rb"|(?P<tif>II\*\0|MM\0\*)|(?P<avif>....ftypavi[fs])|(?P<wav>RIFF....WAVE)|(?P<flac>fLaC)"
    rb"|(?P<mp3>ID3[\2-\4])|(?P<ogv>OggS)|(?P<mp4>....ftyp)|(?P<mkv>\x1aE\xdf\xa3)",
    re.S,
)


def kind_of(data: bytes, name: str | None = None) -> str:
    """A medium's extension, by its file's name or else its first bytes. It may be empty."""
    if name and extension(name) in MEDIA:
        return extension(name)
    found = _MAGIC.match(data)
    return found.lastgroup or "" if found else ""


def needs_copy(why: str) -> ManifestError:
    return ManifestError(
        f"{why}, so its media cannot be read where it lies. To copy the media into plain tars, "
        f"pass {option('copy_media', 'FOLDER')}."
    )


def check_address(location: Location) -> None:
    """Refuse a file such as `get.tar?id=1`, since an index stores no query: it may be a secret."""
    if location.identity != str(location):
        raise needs_copy(f"{location} is chosen by its URL's query, which an index does not store")


class Shards:
    """Tars in `folder`, each of which appears when it is whole."""

    def __init__(self, folder: Location, name: str, stack: contextlib.ExitStack) -> None:
        self._folder, self._name, self._number, self._stack = folder, name, 0, stack
        self._file: IO[bytes] | None = None
        self._url = ""

    def add(self, name: str, size: int, content: Iterable[bytes]) -> Range:
        if self._file is not None and self._file.tell() >= SHARD_BYTES:
            self.finish()
        if self._file is None:
            shard = self._folder / f"copy-{self._name}-{self._number:05}.tar"
            _remove_unfinished(self._folder, shard.name, time.time())
            self._file = self._stack.enter_context(shard.writer(overwrite=True))
            self._url, self._number = str(shard), self._number + 1
        info, checksum = tarfile.TarInfo(name), xxhash.xxh3_64()
        info.size = size
        self._file.write(info.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        start = self._file.tell()
        for data in content:
            checksum.update(data)
            self._file.write(data)
        self._file.write(bytes(-size % tarfile.BLOCKSIZE))
        return Range(self._url, start, size, checksum.intdigest())

    def finish(self) -> None:
        if self._file is not None:
            self._file.write(bytes(2 * tarfile.BLOCKSIZE))
            self._file = None
            self._stack.close()


@contextlib.contextmanager
def writing_shards(folder: Location, source: object) -> Iterator[Shards]:
    """Tars for one task's media.

    They are named by `source`, which says what is copied, so a task that is run again writes the
    same files, and no other task does.
    """
    try:
        with contextlib.ExitStack() as stack:
            yield (shards := Shards(folder, key_of(source), stack))
            shards.finish()
    except MlindexError:
        raise
    except OSError as error:
        raise StorageError(f"Could not copy media to {folder}: {error}.") from error


def remove_abandoned(folder: Location) -> None:
    """Remove the half-written tars of killed builds. One that is being written is young."""
    _remove_unfinished(folder, "copy-", time.time() - _ABANDONED_SECONDS)


def _remove_unfinished(folder: Location, prefix: str, cutoff: float) -> None:
    # Only a disk has them: a bucket shows no upload until it is complete.
    for path in Path(folder.path).glob(f"{prefix}*.tmp") if folder.on_disk else ():
        if is_copy(path.name):
            (folder / path.name).delete_if_older(cutoff)
