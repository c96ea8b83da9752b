"""A seekable file that reads only what its user comes to, such as one clip of a long video."""

import io
from typing import Any

from mlindex.errors import CorruptIndexError
from mlindex.storage.ranges import Range
from mlindex.storage.reader import FileReader, Read

_BLOCK_BYTES = 64 << 10  # Reads are whole blocks, so that the cache can serve them again.
_FIRST_BLOCKS, _MOST_BLOCKS = 2, 64


class LazyFile(io.RawIOBase):
    """The file at `path`, or the range `part` of it. It holds nothing open, and can be pickled.

    While it is read in order, each request is twice as long as the last. A range's checksum is
    checked only if all of it is read at once.
    """

    def __init__(self, reader: FileReader, path: str, part: Range | None) -> None:
        self._reader, self._path, self._part = reader, path, part
        self._start = part.start if part else 0
        self._size = part.length if part else reader.locate(path).info().size
        if not self._size and not part:  # A pipe or a device has no size either, and is refused.
            self._size = len(reader.locate(path).read())
        self._position = 0
        self._held, self._held_at, self._blocks = b"", 0, _FIRST_BLOCKS

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyFile, (self._reader, self._path, self._part), {"_position": self._position}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"A file has no position {position}.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """It fills `buffer` unless the file ends, as decoders take a short read for the end."""
        view, count = memoryview(buffer).cast("B"), 0
        while count < len(view) and self._position < self._size:
            if not self._held_at <= self._position < self._held_at + len(self._held):
                self._hold(len(view) - count)
            first = self._position - self._held_at
            data = memoryview(self._held)[first : first + len(view) - count]
            view[count : count + len(data)] = data
            count, self._position = count + len(data), self._position + len(data)
        return count

    def readall(self) -> bytes:
        if self._position or self._part is None:
            return self.read(max(0, self._size - self._position)) or b""
        data = self._joined([Read.of(self._part)])
        self._position = len(data)
        return data

    def _hold(self, wanted: int) -> None:
        is_in_order = bool(self._held) and self._position == self._held_at + len(self._held)
        self._blocks = min(2 * self._blocks, _MOST_BLOCKS) if is_in_order else _FIRST_BLOCKS
        first = self._position - self._position % _BLOCK_BYTES
        stop = max(first + self._blocks * _BLOCK_BYTES, self._position + wanted)
        reads = [
            Read(self._path, self._start + at, min(_BLOCK_BYTES, self._size - at))
            for at in range(first, min(stop, self._size), _BLOCK_BYTES)
        ]
        if self._part is None and first + len(reads) * _BLOCK_BYTES >= self._size:
            reads[-1] = reads[-1]._replace(length=None)  # To notice a file that goes on.
        held = self._joined(reads)
        if reads[-1].length is None and first + len(held) != self._size:
            raise CorruptIndexError(
                f"{self._reader.locate(self._path)} does not have the {self._size:,} bytes that "
                "its store gave. It has changed, or it is stored with a Content-Encoding and can "
                "be fetched only as bytes."
            )
        self._held, self._held_at = held, first

    def _joined(self, reads: list[Read]) -> bytes:
        with self._reader.reading(reads) as results:
            return b"".join(result.result() for result in results)
