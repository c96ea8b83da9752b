"""Range paths: `URL#bytes=FIRST-LAST[&xxh3=HEX][&codec=deflate]`, the address of part of a file.

LAST is included, as in HTTP, so an empty part ends one byte before it begins. The checksum is the
64-bit XXH3 of the bytes as they are stored, and `deflate` is the raw stream that a zip holds.
"""

import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash

from mlindex.errors import ArgumentError, CorruptIndexError
from mlindex.storage.credentials import redact

MARK = "#bytes="
MAX_INFLATED_BYTES = 1 << 30
LIMIT = f"the limit of {MAX_INFLATED_BYTES >> 30} GiB"
_STEP = 1 << 20
_UNMEASURED_BYTES = 32 << 20

_TAIL = re.compile(
    r"([0-9]{1,18})-(-1|[0-9]{1,18})(?:&xxh3=([0-9a-fA-F]{16}))?(&codec=deflate)?", re.ASCII
)


class Range(NamedTuple):
    url: str
    start: int
    length: int
    checksum: int | None = None
    deflated: bool = False

    @classmethod
    def parse(cls, path: str) -> "Range | None":
        """The range that `path` names, or None if it names a whole file."""
        url, mark, tail = path.rpartition(MARK)
        if not mark or "/" in tail or _is_file(path):
            return None
        found = _TAIL.fullmatch(tail)
        if not url or found is None or int(found[2]) + 1 < int(found[1]):
            raise ArgumentError(
                f"{redact(url)}{MARK}{tail:.80} is not a range path. Expected "
                "URL#bytes=FIRST-LAST, then perhaps &xxh3= with 16 hex digits, and &codec=deflate."
            )
        first, last, checksum, deflated = found.groups()
        length = int(last) + 1 - int(first)
        if deflated and length > MAX_INFLATED_BYTES + _STEP:  # Deflate adds little to any data.
            raise ArgumentError(f"{redact(url)}{MARK}{tail} would inflate to more than {LIMIT}.")
        return cls(url, int(first), length, int(checksum, 16) if checksum else None, bool(deflated))

    def __str__(self) -> str:
        checksum = "" if self.checksum is None else f"&xxh3={self.checksum:016x}"
        codec = "&codec=deflate" if self.deflated else ""
        return f"{self.url}{MARK}{self.start}-{self.end - 1}{checksum}{codec}"

    @property
    def end(self) -> int:
        return self.start + self.length

    def intact(self, stored: bytes | memoryview) -> bool:
        return self.checksum is None or xxhash.xxh3_64_intdigest(stored) == self.checksum

    def content(self, stored: bytes) -> bytes:
        """The part itself, given the range's bytes."""
        if not self.deflated:
            return stored
        try:
            content = joined_within_limit(lambda: self._inflating(stored))
        except zlib.error as error:
            raise self._damaged(f"cannot be inflated ({error})") from None
        if content is None:
            raise self._damaged(f"inflate to more than {LIMIT}")
        return content

    def _inflating(self, stored: bytes) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        for start in range(0, len(stored), _STEP):
            part = inflater.decompress(stored[start : start + _STEP], _STEP)
            while part:
                yield part
                part = inflater.decompress(inflater.unconsumed_tail, _STEP)
            if inflater.eof:
                return
        raise self._damaged("end before their deflate stream does")

    def _damaged(self, what: str) -> CorruptIndexError:
        return CorruptIndexError(
            f"Bytes {self.start:,} to {self.end:,} of {redact(self.url)} {what}."
        )


def joined_within_limit(parts: Callable[[], Iterator[bytes]]) -> bytes | None:
    """What `parts()` inflates, or None if that is over the limit.

    Large content is first only measured, so that refusing it takes little memory.
    """
    kept, size = [], 0
    for part in parts():
        size += len(part)
        if size > MAX_INFLATED_BYTES:
            return None
        if size <= _UNMEASURED_BYTES:
            kept.append(part)
    if size <= _UNMEASURED_BYTES:
        return b"".join(kept)
    content = io.BytesIO()  # Joining a list would hold everything twice.
    content.writelines(parts())
    return content.getvalue()


def _is_file(path: str) -> bool:
    local = path.removeprefix("file://")
    return "://" not in local and os.access(os.path.expanduser(local), os.F_OK)
