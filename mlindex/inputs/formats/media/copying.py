"""`copy_media`: plain tars for media that cannot be read by a range where it lies."""

import contextlib
import re
import shutil
import tarfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, cast

import xxhash

from mlindex.engine.pieces import key_of
from mlindex.errors import ArgumentError, ManifestError, MlindexError, StorageError
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.formats.media.context import MediaContext
from mlindex.inputs.formats.media.members import Watched
from mlindex.storage import Location, Locator
from mlindex.storage.ranges import Range
from mlindex.wording import option

SHARD_BYTES = 1 << 30

_COPY = re.compile(r"copy-[0-9a-f]{32}-\d{5,}\.tar(?:\.[0-9a-f]{32}\.tmp)?")
_ABANDONED_SECONDS = 3600


def is_copy(name: str) -> bool:
    return _COPY.fullmatch(name) is not None


def needs_copy(why: str) -> ManifestError:
    return ManifestError(
        f"{why}, so its media cannot be read where it lies. To copy the media into plain tars, "
        f"pass {option('copy_media', 'FOLDER')}."
    )


def check_address(location: Location, options: InputOptions) -> None:
    """Refuse a file such as `get.tar?id=1`, since an index stores no query: it may be a secret."""
    if options.copy_media is None and location.identity != str(location):
        raise needs_copy(f"{location} is chosen by its URL's query, which an index does not store")


def ready_to_copy(context: MediaContext) -> MediaContext:
    """`context` with a `copy_media` that can be written, and is the same place in every worker."""
    folder = _folder(context.options)
    if folder is None:
        return context
    folder.check_writable()
    if folder.connection.protocol == "memory" != context.scratch.connection.protocol:
        raise ArgumentError(f"{option('copy_media')} can be in memory:// only if the index is too.")
    if not folder.on_disk:
        return context
    _remove_unfinished(folder, "copy-", time.time() - _ABANDONED_SECONDS)
    return replace(context, options=replace(context.options, copy_media=folder.path))


def _remove_unfinished(folder: Location, prefix: str, cutoff: float) -> None:
    """Remove the temporary files that killed builds left on a disk. Buckets have none."""
    for path in Path(folder.path).glob(f"{prefix}*.tmp") if folder.on_disk else ():
        if is_copy(path.name):
            (folder / path.name).delete_if_older(cutoff)


def _folder(options: InputOptions) -> Location | None:
    url = options.copy_media
    return None if url is None else Locator(options.storage_options).locate(url)


class Shards:
    """Tars in `folder`, each of which appears when it is whole."""

    def __init__(self, folder: Location, name: str, stack: contextlib.ExitStack) -> None:
        self._folder, self._name, self._number, self._stack = folder, name, 0, stack
        self._file: IO[bytes] | None = None
        self._url, self._key = "", ""

    def add(self, key: str, name: str, size: int, content: IO[bytes]) -> Range:
        """Copy a member of the record `key`. A tar ends only between records."""
        if self._file is not None and key != self._key and self._file.tell() >= SHARD_BYTES:
            self.finish()
        if self._file is None:
            shard = self._folder / f"copy-{self._name}-{self._number:05}.tar"
            _remove_unfinished(self._folder, shard.name, time.time())
            self._file = self._stack.enter_context(shard.writer(overwrite=True))
            self._url, self._number = str(shard), self._number + 1
        self._key, info, checksum = key, tarfile.TarInfo(name), xxhash.xxh3_64()
        info.size = size
        self._file.write(info.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        start = self._file.tell()
        content.seek(0)
        watched = Watched(content, lambda _, data: checksum.update(data))
        shutil.copyfileobj(cast(IO[bytes], watched), self._file)
        self._file.write(bytes(-size % tarfile.BLOCKSIZE))
        return Range(self._url, start, size, checksum.intdigest())

    def finish(self) -> None:
        if self._file is not None:
            self._file.write(bytes(2 * tarfile.BLOCKSIZE))
            self._file = None
            self._stack.close()


@contextlib.contextmanager
def copying(options: InputOptions, *source: Any) -> Iterator[Shards | None]:
    """Tars for one task's media, if it is to be copied.

    They are named by `source`, which says what is copied, so a task that is run again writes the
    same files, and no other task does.
    """
    folder = _folder(options)
    if folder is None:
        yield None
        return
    name = key_of(*source, options.media, options.encoding)
    try:
        with contextlib.ExitStack() as stack:
            yield (shards := Shards(folder, name, stack))
            shards.finish()
    except MlindexError:
        raise
    except OSError as error:
        raise StorageError(f"Could not copy media to {folder}: {error}.") from error
