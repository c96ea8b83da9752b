"""What the readers of tars and zips have in common."""

import contextlib
import io
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from mlindex.inputs.base.text import MAX_RECORD_BYTES
from mlindex.storage.ranges import LIMIT, Range

IN_MEMORY_BYTES = MAX_RECORD_BYTES
TOO_LARGE = f"it inflates to more than {LIMIT}"

Wanted = Callable[[str], bool]  # Whether the content of a large member of this name is needed.

_STEP_BYTES = 1 << 20
# In Shift-JIS and its like, the second byte of a character may be that of a backslash.
_BACKSLASH = re.compile(r"(?<![\udc80-\udcff])\\")


class DamageError(Exception):
    """An archive that cannot be read to its end. The message is the reason."""


class Member(NamedTuple):
    """A file in an archive, whose `content` is open until the next one is asked for.

    It has no `place` if it cannot be read by a range. It has no `content` if it has a `problem`,
    or is a `link` to the member of that name.
    """

    name: str
    size: int = 0
    content: IO[bytes] | None = None
    place: Range | None = None
    problem: str | None = None
    link: str | None = None


class Watched(io.RawIOBase):
    """A file that shows `seen` each run of bytes that is read from it, with its offset."""

    def __init__(self, file: IO[bytes], seen: Callable[[int, bytes], None]) -> None:
        self._file, self.seen = file, seen

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        offset, data = self._file.tell(), self._file.read(size)
        self.seen(offset, data)
        return data


@contextlib.contextmanager
def held(source: IO[bytes], size: int, wanted: bool, digest: Any = None) -> Iterator[IO[bytes]]:
    """The next `size` bytes of `source`, as a file, which is empty if they are many and not wanted.

    A large member waits in a temporary file that has no name. `digest` is updated with the bytes.
    """
    small = size <= IN_MEMORY_BYTES
    with tempfile.TemporaryFile() if wanted and not small else io.BytesIO() as file:
        while size:
            data = source.read(min(size, _STEP_BYTES))
            if not data:
                raise DamageError("it ends in the middle of a member")
            size -= len(data)
            if digest is not None:
                digest.update(data)
            if small or wanted:
                file.write(data)
        file.seek(0)
        yield file


def symbolic_link(name: str, target: str) -> Member:
    return Member(name, link=posixpath.join(posixpath.dirname(name), name_as_text(target)) or ".")


def name_as_text(name: str) -> str:
    """A member's name with `/` between its folders, and escapes for bytes that are not text."""
    if name.isascii():
        return name.replace("\\", "/")
    name = _BACKSLASH.sub("/", name)
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
