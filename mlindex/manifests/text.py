"""A text file as a stream of UTF-8, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from mlindex.errors import ManifestError, MlindexError
from mlindex.storage import Location

MAX_RECORD_BYTES = 16 << 20
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB"
SAMPLE_BYTES = 64 << 10

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


@dataclass(frozen=True)
class Text:
    """Offsets count bytes of the UTF-8 stream. Undecodable input comes out as invalid UTF-8."""

    location: Location
    size: int
    compression: str | None = None
    encoding: str = "utf-8"
    cr_line_ends: bool = False

    @classmethod
    def detect(cls, location: Location, size: int, head: bytes, encoding: str | None) -> "Text":
        """The text of a file that begins with `head`. A byte-order mark overrules `encoding`."""
        compression = next((c for mark, c in _COMPRESSIONS.items() if head.startswith(mark)), None)
        text = cls(location, size, compression)
        head = text.head() if compression else head
        marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
        if encoding in (None, "utf-16"):
            encoding = _unmarked_utf16(head) or (encoding and "utf-16-le")
        encoding = marked or {"utf-8-sig": "utf-8"}.get(encoding or "", encoding) or "utf-8"
        unquoted = re.sub(r'"[^"]*"', "", head.decode(encoding, "replace"))
        line_feeds = unquoted.count("\n")
        only_cr = len(re.findall(r"\r(?!\r*\n|\Z)", unquoted)) + unquoted.endswith("\r")
        return replace(text, encoding=encoding, cr_line_ends=only_cr > 0 and line_feeds == 0)

    @property
    def splittable(self) -> bool:
        return not self.compression and not self._recoded

    @property
    def traits(self) -> list[str]:
        """What sets this file apart from plain UTF-8, for the summary."""
        encoding = None if self.encoding == "utf-8" else self.encoding
        traits = (self.compression, encoding, "CR line ends" if self.cr_line_ends else None)
        return [trait for trait in traits if trait]

    @property
    def undecodable(self) -> str:
        """Why a line that is not valid UTF-8 in the stream is bad."""
        return (
            f"the text is not valid {self.encoding.upper()}. Name its encoding with --encoding "
            "(such as cp1252, shift_jis or gb18030)"
        )

    @property
    def _recoded(self) -> bool:
        return self.encoding != "utf-8" or self.cr_line_ends

    def head(self) -> bytes:
        with self.open(ahead=SAMPLE_BYTES) as stream:
            return stream.read(SAMPLE_BYTES)

    @contextlib.contextmanager
    def open(self, start: int = 0, ahead: int = 8 << 20) -> Iterator[BinaryIO]:
        """The stream from `start`. A store is asked for `ahead` bytes at a time."""
        with contextlib.ExitStack() as stack:
            stream: Any = self.location.open(self.size)
            if not self.location.on_disk:
                stream = io.BufferedReader(stream.detach(), max(1, min(ahead, self.size)))
            stack.enter_context(stream)
            if self.compression:
                inflated = stack.enter_context(pa.CompressedInputStream(stream, self.compression))
                stream = self._buffered(inflated.read, f"is damaged or cut-off {self.compression}")
            if self._recoded:
                newline = None if self.cr_line_ends else ""
                decoded = io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline)
                stack.enter_context(decoded)
                stream = self._buffered(
                    lambda size: decoded.read(size).encode("utf-8", "surrogatepass"),
                    f"is not valid {self.encoding}; name its encoding with --encoding",
                )
            if self.splittable:
                stream.seek(start)
            else:
                stream.read(start)
            yield stream

    def _buffered(self, read: Callable[[int], bytes], fault: str) -> BinaryIO:
        return io.BufferedReader(_Stream(read, f"{self.location} {fault}"), SAMPLE_BYTES)


def is_utf8(data: bytes) -> bool:
    """Checked by Arrow, which copies nothing and releases the GIL."""
    if np.frombuffer(data, np.uint8).max(initial=0) < 128:
        return True
    offsets = pa.py_buffer(bytes(8) + len(data).to_bytes(8, "little"))
    try:
        whole = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)])
        whole.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


class _Stream(io.RawIOBase):
    """A file made of a `read` function that may return more than it was asked for."""

    def __init__(self, read: Callable[[int], bytes], fault: str) -> None:
        self._read, self._fault, self._left = read, fault, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._left = self._left or memoryview(self._read(len(buffer)))
        except MlindexError:
            raise
        except (OSError, ValueError) as error:
            raise ManifestError(f"{self._fault} ({error}).") from error
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
