"""Nodes and branches: how a parent names, counts and checks its children."""

import itertools
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from mlindex.errors import CorruptIndexError
from mlindex.storage import Location

MAX_HEIGHT = 64
MAX_FANOUT = 65_536
MAX_ROWS = 2**62
MAX_BLOCK_BYTES = 2**31 - 1

_ENTRY = struct.Struct("<16sQQQII")
_ROWS_WORD = 2  # `rows` is this 64-bit word of an entry.


def checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def file_id(data: bytes | memoryview) -> bytes:
    """The 16 bytes that name a file with this content."""
    return xxhash.xxh3_128_digest(data)


class Node(NamedTuple):
    """A checked byte range that holds `rows` records: a block at height 0, a branch above.

    It names its file by ID, not by path, so no index can point a reader outside itself.
    """

    file: bytes
    rows: int
    checksum: int
    offset: int
    length: int
    height: int

    @property
    def path(self) -> str:
        name = self.file.hex()
        return f"branches/{name}.bin" if self.height else f"leaves/{name}.arrow"

    def checked(self) -> "Node":
        """This node, if it is within the format's limits."""
        most = MAX_FANOUT * _ENTRY.size if self.height else MAX_BLOCK_BYTES
        if not (
            len(self.file) == 16
            and 0 < self.rows <= MAX_ROWS
            and 0 <= self.checksum < 2**64
            and 0 <= self.offset <= MAX_ROWS
            and 0 < self.length <= most
            and 0 <= self.height <= MAX_HEIGHT
        ):
            raise CorruptIndexError(
                f"a node of height {self.height} with {self.rows:,} records in {self.length:,} "
                f"bytes at offset {self.offset:,} is outside the format's limits."
            )
        return self


def encode_branch(children: Iterable[Node]) -> bytes:
    return b"".join(_ENTRY.pack(*child) for child in children)


class Branch:
    """The children of `parent`. Child i holds the parent's rows `starts[i]` to `starts[i + 1]`."""

    def __init__(self, parent: Node, data: bytes) -> None:
        if len(data) % _ENTRY.size:
            raise CorruptIndexError(f"{len(data):,} bytes are not a whole number of nodes.")
        self._data, self._height = data, parent.height
        counts = np.frombuffer(data, "<u8")[_ROWS_WORD :: _ENTRY.size // 8].tolist()
        starts = list(itertools.accumulate(counts, initial=0))
        if starts[-1] != parent.rows:
            raise CorruptIndexError(
                f"a branch's children hold {starts[-1]:,} records, expected {parent.rows:,}."
            )
        self.starts = np.array(starts, np.int64).data

    @property
    def nbytes(self) -> int:
        return len(self._data) + self.starts.nbytes

    def __len__(self) -> int:
        return len(self.starts) - 1

    def child(self, number: int) -> Node:
        child = Node(*_ENTRY.unpack_from(self._data, number * _ENTRY.size)).checked()
        # Heights fall by one at every level, so a descent ends and no cycle is possible.
        if child.height != self._height - 1:
            raise CorruptIndexError(
                f"a branch of height {self._height} has a child of height {child.height}."
            )
        return child


def read_checked(file: Location, name: bytes) -> bytes:
    """The content of a file whose ID is `name`."""

    def checked(data: bytes) -> bytes:
        if file_id(data) != name:
            raise CorruptIndexError("it fails its checksum.")
        return data

    return file.read_as(checked)
