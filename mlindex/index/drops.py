"""The rows that an update removed from one partition, stored under INDEX/drops/.

They lie in a tree like that of a partition, whose nodes count the partition's old rows. So the
block that covers a row is found by the usual descent, however many rows were dropped. A block is
one record: how many rows were dropped before it, and the gaps between its own.
"""

import threading
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from cachetools import LRUCache
from numpy.typing import ArrayLike, NDArray

from mlindex.errors import CorruptIndexError
from mlindex.index.arrays import int_array
from mlindex.index.leaf import decode_blocks, encode_leaf
from mlindex.index.node import Node
from mlindex.index.tree import TreeReader
from mlindex.index.tree_writer import TreeWriter
from mlindex.storage import Location

Rows: TypeAlias = NDArray[np.int64]

DROPS = "drops"

_SCHEMA = pa.schema({"before": pa.int64(), "gaps": pa.large_list(pa.int64())})
_BLOCK_DROPS = 4096
_LEAF_BLOCKS = 512
_CACHE_BYTES = 16 << 20
_NO_ROWS = np.zeros(0, np.int64)


class DropsBlock(NamedTuple):
    """`before` rows were dropped ahead of this block, and `rows` in it, counted from its start."""

    before: int
    rows: Rows


class DropsReader:
    """Reads the blocks under the index's drops/, and keeps the latest. Threads may share one."""

    def __init__(self, index: Location) -> None:
        self._index = index
        self.tree = TreeReader(index / DROPS, _CACHE_BYTES)
        self._blocks: LRUCache[Node, DropsBlock] = LRUCache(
            _CACHE_BYTES, lambda b: b.rows.nbytes + 256
        )
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return DropsReader, (self._index,)

    def block(self, node: Node) -> DropsBlock:
        with self._lock:
            block = self._blocks.get(node)
        if block is None:
            block = decode_block(self.tree.folder, node, self.tree.read([node]))
            with self._lock:
                self._blocks[node] = block
        return block


def decode_block(folder: Location, node: Node, data: bytes | memoryview) -> DropsBlock:
    """The block whose checked bytes are `data`. `folder` is drops/, for messages."""
    (batch,) = decode_blocks(_SCHEMA, [node._replace(rows=1)], [data])
    before, gaps = batch["before"][0].as_py(), batch["gaps"].flatten()
    if before is not None and 0 < len(gaps) <= _BLOCK_DROPS and not gaps.null_count:
        rows = np.cumsum(np.frombuffer(gaps.buffers()[1], np.int64, len(gaps), 8 * gaps.offset))
        if before >= 0 and rows[0] >= 0 and rows[-1] < node.rows and (rows[1:] > rows[:-1]).all():
            return DropsBlock(before, rows)
    raise CorruptIndexError(
        f"{folder / node.path} is damaged: a block's rows are out of order or out of range."
    )


class Drops:
    """What one update removed from a partition. Rows are numbered as they were before it."""

    def __init__(self, reader: DropsReader, top: Node) -> None:
        self._reader, self.top = reader, top

    def before(self, row: int) -> int:
        """How many rows below `row` were dropped."""
        first, node = self._node_of(min(row, self.top.rows - 1))
        block = self._reader.block(node)
        return block.before + int(block.rows.searchsorted(row - first))

    def within(self, start: int, stop: int) -> Rows:
        """The dropped rows from `start` to `stop`, in order."""
        found = [_NO_ROWS]
        for first, node in self._reader.tree.blocks(self.top, start, stop) if start < stop else ():
            found.append(HeldDrops(first + self._reader.block(node).rows).within(start, stop))
        return np.concatenate(found)

    def renumber(self, rows: Rows) -> Rows:
        """Each row's number after the update. A dropped row gets -1, and -1 stays."""
        order = np.argsort(rows)
        ascending, result = rows[order], np.full(len(rows), -1, np.int64)
        low = int(ascending.searchsorted(0))
        while low < len(rows):
            first, node = self._node_of(int(ascending[low]))
            high = int(ascending.searchsorted(first + node.rows))
            block = self._reader.block(node)
            own = HeldDrops(first + block.rows).renumber(ascending[low:high])
            result[order[low:high]] = np.where(own < 0, -1, own - block.before)
            low = high
        return result

    def _node_of(self, row: int) -> tuple[int, Node]:
        if not 0 <= row < self.top.rows:
            raise IndexError(f"Row {row:,} is not among the {self.top.rows:,} before the update.")
        return next(self._reader.tree.blocks(self.top, row, row + 1))


class HeldDrops:
    """What one or more updates removed, as `Drops` has it, but with all the `rows` in memory."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def followed_by(self, later: Rows) -> "HeldDrops":
        """With the rows that a `later` update removed, which it numbered without these."""
        kept_before = self.rows - np.arange(len(self.rows))
        places = kept_before.searchsorted(later, "right")
        return HeldDrops(np.insert(self.rows, places, later + places))

    def before(self, row: int) -> int:
        return int(self.rows.searchsorted(row))

    def within(self, start: int, stop: int) -> Rows:
        return self.rows[self.before(start) : self.before(stop)]

    def renumber(self, rows: Rows) -> Rows:
        below = self.rows.searchsorted(rows)
        return np.where(self.rows.searchsorted(rows, "right") > below, -1, rows - below)


class DropsWriter:
    """Stores the rows dropped from a partition of `rows` rows. They must arrive in order."""

    def __init__(self, index: Location, rows: int) -> None:
        self._folder, self._rows = index / DROPS, rows
        self._tree = TreeWriter(self._folder)
        self._waiting = _NO_ROWS
        self._blocks: list[tuple[pa.RecordBatch, int]] = []  # Each with the rows that it covers.
        self._first = self._before = 0  # Of the next block.

    def add(self, dropped: ArrayLike) -> None:
        waiting = np.concatenate([self._waiting, np.asarray(dropped, np.int64)])
        while len(waiting) > _BLOCK_DROPS:
            self._add_block(waiting[:_BLOCK_DROPS], stop=int(waiting[_BLOCK_DROPS]))
            waiting = waiting[_BLOCK_DROPS:]
        self._waiting = waiting

    def finish(self) -> Node | None:
        """The top of the tree, or None if no row was dropped."""
        if not len(self._waiting):
            return None
        self._add_block(self._waiting, stop=self._rows)
        if self._blocks:
            self._write_leaf()
        return self._tree.finish()

    def _add_block(self, dropped: Rows, stop: int) -> None:
        gaps = int_array(np.diff(dropped, prepend=self._first))
        lists = pa.LargeListArray.from_arrays(int_array([0, len(gaps)]), gaps)
        block = pa.RecordBatch.from_arrays([int_array([self._before]), lists], schema=_SCHEMA)
        self._blocks.append((block, stop - self._first))
        self._first, self._before = stop, self._before + len(dropped)
        if len(self._blocks) == _LEAF_BLOCKS:
            self._write_leaf()

    def _write_leaf(self) -> None:
        blocks, covered = zip(*self._blocks, strict=True)
        data, nodes = encode_leaf(_SCHEMA, blocks)
        (self._folder / nodes[0].path).write(data)
        self._tree.add(node._replace(rows=rows) for node, rows in zip(nodes, covered, strict=True))
        self._blocks = []
