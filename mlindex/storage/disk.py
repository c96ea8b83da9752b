"""Files on a disk or a mount.

fsspec's writes are neither atomic nor safely create-only. Its listings leave out a folder after any
fault, and every folder behind a link.

A file is written under a temporary name, and then renamed or linked. A mounted bucket may have
neither. There it is written in place, and the bucket shows it whole once it is closed.
"""

import contextlib
import errno
import heapq
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from mlindex.errors import StorageError
from mlindex.storage.store import NO_CONDITIONS, Details, ListingPage, PagedStore

_UNSUPPORTED = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV}
_NOBODYS_DATA = re.compile(r"/(\.|lost\+found)")  # A hidden folder, or the file system's own.
_SMALL_BYTES = 16 << 20
# Opening a FIFO would otherwise wait for its writer.
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Disk(PagedStore):
    def read(self, path: str, start: int, end: int | None, *, stored: bool = False) -> bytes:
        return read(path, start, end)

    def details(self, path: str) -> Details:
        return _details(os.stat(path))

    def page(self, folder: str, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        found = _walk(folder) if deep else _scan(folder, os.path.dirname(folder), prefix)
        return ListingPage(dict(found))

    def glob(self, pattern: str, name: object) -> Mapping[str, Details]:
        """A file matches only once, even if its folder has a second name such as `latest`."""
        matches = super().glob(pattern, name)
        names: dict[str, str] = {}
        for folder in sorted(set(map(os.path.dirname, matches)), key=_preference):
            names.setdefault(os.path.realpath(folder), folder)
        kept = set(names.values())
        return {path: one for path, one in matches.items() if os.path.dirname(path) in kept}

    def delete(self, path: str) -> None:
        os.unlink(path)

    def write(self, path: str, data: bytes | memoryview) -> None:
        self._write(path, data, exclusive=False)

    def write_unsynced(self, path: str, data: bytes | memoryview) -> None:
        self._write(path, data, exclusive=False, sync=False)

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._write(path, data, exclusive=True)
        except FileExistsError:
            return False
        return True

    @contextlib.contextmanager
    def writer(
        self, path: str, name: object, *, overwrite: bool, sync: bool = True
    ) -> Iterator[BinaryIO]:
        _make_folder(path)
        temporary = f"{path}.{uuid.uuid4().hex}.tmp"
        try:
            with (_synced if sync else open)(temporary, "wb") as file:
                yield file
            self._move(temporary, path, exclusive=not overwrite)
        finally:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.unlink(temporary)

    def _write(
        self, path: str, data: bytes | memoryview, *, exclusive: bool, sync: bool = True
    ) -> None:
        if not self.connection.learned.get("no rename"):
            with self.writer(path, path, overwrite=not exclusive, sync=sync) as file:
                file.write(data)
            return
        _make_folder(path)
        # Such a mount may refuse to overwrite, and files that are named by their hash need not be.
        with contextlib.suppress(OSError):
            if not exclusive and read(path, 0, len(data) + 1) == data:
                return
        with _in_place(path, exclusive=exclusive) as file:
            file.write(data)

    def _move(self, temporary: str, path: str, *, exclusive: bool) -> None:
        if exclusive:
            with self._if_supported(NO_CONDITIONS):
                os.link(temporary, path)
                return
            if os.path.lexists(path):  # As on exFAT. Writers of a root take turns there.
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        with self._if_supported("no rename"):
            os.replace(temporary, path)
            return
        with open(temporary, "rb") as source, _in_place(path, exclusive=exclusive) as file:
            shutil.copyfileobj(source, file)

    @contextlib.contextmanager
    def _if_supported(self, lack: str) -> Iterator[None]:
        """If the file system does not support the block's call, note `lack` and go on."""
        try:
            yield
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self.connection.learned[lack] = True


def read(path: str, start: int, end: int | None) -> bytes:
    """The file's bytes from `start` to `end`, or as many of them as it has."""
    descriptor = os.open(path, _READING)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):  # Such as /dev/zero, which would fill the memory.
            raise ValueError("it is not a regular file")
        length = max(0, (status.st_size if end is None else min(end, status.st_size)) - start)
        if 0 < length <= _SMALL_BYTES and hasattr(os, "pread"):
            # Each system call lets go of the GIL and must win it back, so this makes the fewest.
            # One more byte shows a file that is longer than it says, as on a mount that lags.
            data = os.pread(descriptor, length if end is not None else length + 1, start)
            if len(data) == length:
                return data
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(min(start, status.st_size))
            return file.read(-1 if end is None else length)
    finally:
        os.close(descriptor)


def delete_if_older(path: str, cutoff: float) -> bool:
    """Remove the file unless it was written since `cutoff`, and say whether it was removed."""
    if os.stat(path).st_mtime > cutoff:
        return False
    # A writer may replace it at any moment. Once it is renamed none can, so look again then.
    aside = path if path.endswith(".tmp") else f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        os.rename(path, aside)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        aside = path
    if os.stat(aside).st_mtime > cutoff:
        if aside != path:
            os.replace(aside, path)
        return False
    os.unlink(aside)
    return True


def _walk(top: str) -> Iterator[tuple[str, Details]]:
    """The files below `top`, through links too. No folder is entered twice, nor any above `top`."""
    home = os.path.join(os.path.realpath(top), "")
    folders, seen = [(_preference(top), top)], set[str]()
    while folders:
        _, folder = heapq.heappop(folders)
        real = os.path.join(os.path.realpath(folder), "")
        if real in seen or (seen and home.startswith(real)):
            continue
        seen.add(real)
        for path, details in _scan(folder, top):
            if details["type"] != "directory":
                yield path, details
            # A link such as `.cache` may lead to millions of files, none of which is an input.
            elif not (os.path.islink(path) and _NOBODYS_DATA.search(path, len(top))):
                heapq.heappush(folders, (_preference(path), path))


def _preference(folder: str) -> tuple[int, int, str]:
    """Of a folder's names, the least is listed: one that is not hidden, with the fewest links.

    A build leaves hidden folders out, so it would lose one that was listed only by such a name.
    """
    links = sum(map(os.path.islink, [Path(folder), *Path(folder).parents]))
    return folder.count("/."), links, folder


def _scan(folder: str, top: str, prefix: str = "") -> Iterator[tuple[str, Details]]:
    """What is in `folder` and begins with `prefix`, by name. The listing began at `top`."""
    try:
        with os.scandir(folder) as found:
            paths = sorted(entry.path for entry in found if entry.name.startswith(prefix))
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:
        if _NOBODYS_DATA.search(folder, len(top)):
            return
        raise StorageError(
            f"The folder {folder} may not be read, so its files would be left out. Change its "
            "permissions, or name the other folders."
        ) from None
    for path in paths:
        try:
            yield path, _details(os.stat(path))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            with contextlib.suppress(FileNotFoundError):
                # A link that leads nowhere stays, to fail when it is read.
                yield path, {**_details(os.lstat(path)), "size": 0}


def _details(status: os.stat_result) -> Details:
    kind = "directory" if stat.S_ISDIR(status.st_mode) else "file"
    created = getattr(status, "st_birthtime", status.st_ctime)
    return {"type": kind, "size": status.st_size, "mtime": status.st_mtime, "created": created}


def _make_folder(path: str) -> None:
    with contextlib.suppress(FileExistsError):  # Not a folder, which `open` says more clearly.
        os.makedirs(os.path.dirname(path), exist_ok=True)


@contextlib.contextmanager
def _synced(path: str, mode: str) -> Iterator[Any]:
    with open(path, mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _in_place(path: str, *, exclusive: bool) -> Iterator[BinaryIO]:
    """A write that removes what it leaves unfinished."""
    is_open = False
    try:
        with _synced(path, "xb" if exclusive else "wb") as file:
            is_open = True
            yield file
    except BaseException:
        if is_open:
            with contextlib.suppress(OSError):
                os.unlink(path)
        raise
