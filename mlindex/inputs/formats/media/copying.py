"""`copy_media`: plain tars for media that cannot be read by a range where it lies."""

import contextlib
import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any, cast

import xxhash

from mlindex.errors import ArgumentError, MlindexError, StorageError
from mlindex.inputs.base.manifest import digest
from mlindex.inputs.base.options import ReadingOptions
from mlindex.inputs.formats.media.context import Context
from mlindex.inputs.formats.media.listing import COPY_NAME
from mlindex.inputs.formats.media.members import Watched
from mlindex.storage import Location, Locator
from mlindex.storage.ranges import Range
from mlindex.wording import option

SHARD_BYTES = 1 << 30


def ready_to_copy(context: Context) -> Context:
    """`context` with a `copy_media` that can be written, and is the same place in every worker."""
    folder = _folder(context.options)
    if folder is None:
        return context
    folder.check_writable()
    if folder.connection.protocol == "memory" != context.scratch.connection.protocol:
        raise ArgumentError(f"{option('copy_media')} can be in memory:// only if the index is too.")
    if not folder.on_disk:
        return context
    return replace(context, options=replace(context.options, copy_media=folder.path))


def _folder(options: ReadingOptions) -> Location | None:
    url = options.copy_media
    return None if url is None else Locator(options.storage_options).locate(url)


class Shards:
    """Tars in `folder`, each of which appears when it is whole."""

    def __init__(self, folder: Location, name: str) -> None:
        self._folder, self._name, self._number = folder, name, 0
        self._stack = contextlib.ExitStack()
        self._file: IO[bytes] | None = None
        self._url, self._key = "", ""

    def add(self, key: str, name: str, size: int, content: IO[bytes]) -> Range:
        """Copy a member of the record `key`. A tar ends only between records."""
        if self._file is not None and key != self._key and self._file.tell() >= SHARD_BYTES:
            self.finish()
        if self._file is None:
            shard = self._folder / COPY_NAME.format(digest=self._name, number=self._number)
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

    def abandon(self, error: BaseException) -> None:
        self._stack.__exit__(type(error), error, error.__traceback__)


@contextlib.contextmanager
def copying(options: ReadingOptions, *source: Any) -> Iterator[Shards | None]:
    """Tars for one task's media, if it is to be copied.

    They are named by `source`, which says what is copied, so a task that is run again writes the
    same files, and no other task does.
    """
    folder = _folder(options)
    if folder is None:
        yield None
        return
    shards = Shards(folder, digest(*source, options.media, options.dotted_names, options.encoding))
    try:
        yield shards
        shards.finish()
    except BaseException as error:
        shards.abandon(error)
        if isinstance(error, OSError) and not isinstance(error, MlindexError):
            raise StorageError(f"Could not copy media to {folder}: {error}.") from error
        raise
