"""A text file as a stream of UTF-8, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, TextIO

import numpy as np
import pyarrow as pa

from mlindex.errors import ManifestError, MlindexError
from mlindex.storage import Location
from mlindex.wording import option

MAX_RECORD_BYTES = 16 << 20
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB"
SAMPLE_BYTES = 64 << 10

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_MARKS = {
    (codecs.BOM_UTF8,): "utf-8-sig",
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_ESCAPED_BYTE = re.compile("[\ud800-\udfff]")


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """A small file's content as text. If it is none, the ValueError's message says what to do."""
    encoding = _encoding_of(data, encoding)
    with contextlib.suppress(UnicodeError):
        text = data.decode(encoding, "surrogateescape")
        if first_undecodable(text) is None:
            return text
    raise ValueError(undecodable(encoding))


def first_line(location: Location, size: int) -> str:
    """The first line of a text file that is not blank. For any other file, some noise."""
    head = Text(location, size).head()
    with contextlib.suppress(ManifestError):
        text = Text.detect(location, size, head, None)
        head = head if text.splittable else text.head()
    return head.decode("utf-8-sig", "surrogateescape").lstrip().partition("\n")[0]


def first_undecodable(text: str) -> int | None:
    """Where decoded text has a byte that its encoding does not allow, if it has one."""
    found = None if text.isascii() else _ESCAPED_BYTE.search(text)
    return found.start() if found else None


def undecodable(encoding: str) -> str:
    """The reason to give for text that is not in `encoding`."""
    return (
        f"the text is not valid {encoding.removesuffix('-sig').upper()}. Name its encoding, as in "
        f"{option('encoding', 'cp1252')} (or shift_jis, gb18030, ...)"
    )


def _encoding_of(head: bytes, given: str | None) -> str:
    """The encoding of a byte-order mark, or else the `given` one, or else UTF-8."""
    return next(
        (name for marks, name in _MARKS.items() if head.startswith(marks)), given or "utf-8"
    )


def _decoder(stream: BinaryIO, encoding: str, cr_line_ends: bool = False) -> TextIO:
    """A stream as text. Bad bytes are escaped, to spoil only their row."""
    return io.TextIOWrapper(stream, encoding, "surrogateescape", None if cr_line_ends else "")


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
        """The text of a file whose stored bytes begin with `head`."""
        compression = next((c for mark, c in _COMPRESSIONS.items() if head.startswith(mark)), None)
        text = cls(location, size, compression)
        head = text.head() if compression else head
        if encoding in ("utf-16", "utf-32") and _encoding_of(head, None) == "utf-8":
            orders = (option("encoding", f"{encoding}-{order}") for order in ("le", "be"))
            raise ManifestError(f"{location} has no byte-order mark. Pass {' or '.join(orders)}.")
        # UTF-8's mark is left to the readers, so that offsets in the stream are those in the file.
        text = replace(text, encoding=_encoding_of(head, encoding).removesuffix("-sig"))
        unquoted = re.sub(rb'"[^"]*"', b"", text.head() if text._recoded else head)
        return replace(text, cr_line_ends=b"\r" in unquoted and b"\n" not in unquoted)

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
    def _recoded(self) -> bool:
        return self.encoding != "utf-8" or self.cr_line_ends

    def head(self, size: int = SAMPLE_BYTES) -> bytes:
        with self.open(ahead=size) as stream:
            return stream.read(size)

    @contextlib.contextmanager
    def open(self, start: int = 0, ahead: int = 8 << 20) -> Iterator[BinaryIO]:
        """The stream from `start`. A store is asked for `ahead` bytes at a time."""
        with contextlib.ExitStack() as stack:
            stream: Any = stack.enter_context(self.location.open(self.size, ahead))
            if self.compression:
                inflated = stack.enter_context(pa.CompressedInputStream(stream, self.compression))
                stream = self._buffered(inflated.read, f"is damaged or cut-off {self.compression}")
            if self._recoded:
                decoded = stack.enter_context(_decoder(stream, self.encoding, self.cr_line_ends))
                stream = self._buffered(
                    lambda size: decoded.read(size).encode("utf-8", "surrogatepass"),
                    f"cannot be read: {undecodable(self.encoding)}",
                )
            if self.splittable:
                stream.seek(start)
            else:
                stream.read(start)
            yield stream

    @contextlib.contextmanager
    def characters(self) -> Iterator[TextIO]:
        """The stream as text, to be checked with `first_undecodable`."""
        with self.open() as stream, _decoder(stream, "utf-8") as decoded:
            yield decoded

    def _buffered(self, read: Callable[[int], bytes], fault: str) -> BinaryIO:
        return io.BufferedReader(_CalledFile(read, f"{self.location} {fault}"), SAMPLE_BYTES)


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


class _CalledFile(io.RawIOBase):
    """A file made of a `read` function, which may return more than it was asked for.

    What that raises becomes a ManifestError that begins with `fault`.
    """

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
            raise ManifestError(f"{self._fault}. The decoder says: {error}.") from error
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
