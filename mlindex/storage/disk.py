"""Files on a local disk, where fsspec's writes are neither atomic nor safely create-only."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from typing import BinaryIO

_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_SMALL_BYTES = 16 << 20


def read(path: str, start: int, end: int | None) -> bytes:
    """The file's bytes from `start` to `end`, or as many of them as it has."""
    if end is not None and end - start <= _SMALL_BYTES and hasattr(os, "pread"):
        # Each system call lets go of the GIL and must win it back, so this makes the fewest.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.pread(descriptor, end - start, start)
        finally:
            os.close(descriptor)
        if len(data) == end - start:
            return data
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # `read` would allocate whatever it is asked for.
        file.seek(min(start, size))
        return file.read(-1 if end is None else max(0, min(end, size) - start))


@contextlib.contextmanager
def writing(path: str, *, exclusive: bool) -> Iterator[BinaryIO]:
    """A file that appears at `path`, whole, if the block ends without an error.

    If `exclusive` and the path is taken by then, it raises FileExistsError.
    """
    with contextlib.suppress(FileExistsError):  # Not a folder, which `open` says more clearly.
        os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (_link if exclusive else os.replace)(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def delete_if_older(path: str, cutoff: float) -> bool:
    """Remove the file unless it was written since `cutoff`, and say whether it was removed."""
    if os.stat(path).st_mtime > cutoff:
        return False
    # A writer may have replaced it by now. Under another name it can be judged in peace.
    aside = path if path.endswith(".tmp") else f"{path}.{uuid.uuid4().hex}.tmp"
    os.rename(path, aside)
    if os.stat(aside).st_mtime > cutoff:
        os.replace(aside, path)
        return False
    os.unlink(aside)
    return True


def _link(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # As on exFAT or a mounted bucket. Two writers can now both succeed.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        os.replace(temporary, path)
