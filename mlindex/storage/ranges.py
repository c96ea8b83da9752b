"""Range paths: `URL#bytes=FIRST-LAST[&xxh3=HEX][&codec=deflate]`, the address of part of a file.

LAST is included, as in HTTP, so an empty part ends one byte before it begins. The checksum is the
64-bit XXH3 of the bytes as they are stored, and `deflate` is the raw stream that a zip holds.
"""

import os
import re
import zlib
from typing import NamedTuple

import xxhash

from mlindex.errors import ArgumentError, CorruptIndexError
from mlindex.storage.redact import redact

MARK = "#bytes="
MAX_INFLATED_BYTES = 1 << 30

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
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        try:
            data = inflater.decompress(stored, MAX_INFLATED_BYTES + 1)
        except zlib.error as error:
            raise self._damaged(f"cannot be inflated ({error})") from None
        if len(data) > MAX_INFLATED_BYTES:
            raise self._damaged(f"inflate to more than the limit of {MAX_INFLATED_BYTES >> 30} GiB")
        if not inflater.eof:
            raise self._damaged("end before their deflate stream does")
        return data

    def _damaged(self, what: str) -> CorruptIndexError:
        return CorruptIndexError(
            f"Bytes {self.start:,} to {self.end:,} of {redact(self.url)} {what}."
        )


def _is_file(path: str) -> bool:
    local = path.removeprefix("file://")
    return "://" not in local and os.access(os.path.expanduser(local), os.F_OK)
