"""Where in a Parquet or Arrow file a value lies.

Neither format's reader tells that. But a value that is stored plainly is among the bytes that the
reader has just read, and after the value before it, so a search finds it in one pass. Any place
that has the same bytes would do as well.
"""

import bisect
import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO

import xxhash

from mlindex.inputs.formats.media.members import Watched
from mlindex.storage import Location

_STEP_BYTES = 256 << 10


class Trail:
    """The bytes that have been read from `file`. They can be read again, without a request."""

    def __init__(self, source: IO[bytes], again: IO[bytes], *, is_copy: bool) -> None:
        self.file = Watched(source, self._seen)
        self._again, self._is_copy = again, is_copy
        self._bounds: list[int] = []  # Where the runs that were read start and end, by turns.

    def read_from(self, offset: int, size: int) -> tuple[int, bytes]:
        """The start, and up to `size` bytes, of what has been read at or after `offset`."""
        index = bisect.bisect_right(self._bounds, offset)
        if index == len(self._bounds):
            return offset, b""
        if index % 2 == 0:
            offset, index = self._bounds[index], index + 1
        self._again.seek(offset)
        return offset, self._again.read(min(size, self._bounds[index] - offset))

    def _seen(self, offset: int, data: bytes) -> None:
        if not data:
            return
        if self._is_copy:
            self._again.seek(offset)
            self._again.write(data)
        end = offset + len(data)
        left, right = bisect.bisect_left(self._bounds, offset), bisect.bisect(self._bounds, end)
        # An odd place is within a run, which this one then joins.
        ends = ((left, offset), (right, end))
        self._bounds[left:right] = [bound for place, bound in ends if place % 2 == 0]


@contextlib.contextmanager
def trail_of(location: Location, size: int) -> Iterator[Trail]:
    """What is read from a store is kept in a temporary file, at the same offsets."""
    with (
        location.open(size, ahead=64 << 10) as source,
        location.open(size) if location.on_disk else tempfile.TemporaryFile() as again,
    ):
        yield Trail(source, again, is_copy=not location.on_disk)


class Finder:
    """Finds the values of one column, which are asked for in order."""

    def __init__(self, trail: Trail) -> None:
        self._trail, self._next = trail, 0
        self._found: dict[int, int] = {}  # A dictionary page holds a repeated value only once.

    def find(self, value: bytes) -> int | None:
        """The offset of `value` in the file, if it lies there whole."""
        key = xxhash.xxh3_128_intdigest(value)
        if not value or key in self._found:
            return self._found.get(key, 0)
        start = self._search(value, self._next)
        if start is None and (start := self._search(value, 0)) is None:
            return None
        self._found[key], self._next = start, start + len(value)
        return start

    def _search(self, value: bytes, offset: int) -> int | None:
        size = len(value) + 64  # It usually begins within a few bytes.
        while True:
            offset, data = self._trail.read_from(offset, size)
            if not data:
                return None
            near = data.find(value[:32], 0, 96)
            if near >= 0 and data.startswith(value, near):
                return offset + near
            if (found := data.find(value)) >= 0:
                return offset + found
            # The value may straddle the end of this read, unless that is the end of a run.
            offset += len(data) if len(data) < size else size - len(value) + 1
            size = 2 * len(value) + _STEP_BYTES
