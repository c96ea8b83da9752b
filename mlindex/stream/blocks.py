"""Single records, read from their blocks.

This is how a sampler reads a run that is too large to hold. A run's length is set by the first
records of its partition, so later ones can make it gigabytes. A block never exceeds about 8 MB,
unless it is one record.
"""

from collections.abc import Callable
from operator import methodcaller

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from mlindex.index.arrays import inverse, take
from mlindex.index.leaf import decode_blocks
from mlindex.index.node import Node
from mlindex.index.tree import Found, TreeReader
from mlindex.order.hashing import Ints
from mlindex.storage.pool import submitted_ahead
from mlindex.stream.gather import Pieces
from mlindex.stream.partition import Partition
from mlindex.stream.read_ahead import ReadAhead

_BLOCK_BYTES = 8 << 20
_BLOCKS_AHEAD = 2
_BLOCKS_REMEMBERED = 4096


class BlockCache:
    """Keeps the latest blocks in what `room()` allows. Only the producer thread uses it."""

    def __init__(self, tree: TreeReader, read_ahead: ReadAhead, room: Callable[[], int]) -> None:
        self.overflowed = False
        self._tree, self._read_ahead, self._room = tree, read_ahead, room
        self._blocks: LRUCache[tuple[str, Node], pa.RecordBatch]
        self._blocks = LRUCache(float("inf"), methodcaller("get_total_buffer_size"))
        self._dropped: LRUCache[tuple[str, Node], None] = LRUCache(_BLOCKS_REMEMBERED)

    @property
    def nbytes(self) -> int:
        return int(self._blocks.currsize)

    def sizes(self, partition: Partition, rows: Ints) -> Ints:
        """About the most bytes that each of `rows` can take, to judge by its block's rows."""
        sizes = np.empty_like(rows)
        for node, places, _ in self._find(partition, rows):
            sizes[places] = _BLOCK_BYTES // node.rows
        return sizes

    def records(self, partition: Partition, rows: Ints) -> pa.RecordBatch:
        """The records at `rows` of the partition, shaped as those of a held run are."""
        source, found = partition.source, self._find(partition, rows)
        # Cached blocks come first, before reading the others can push them out.
        found.sort(key=lambda block: (source.name, block.node) not in self._blocks)
        missing = [[node] for node, _, _ in found if (source.name, node) not in self._blocks]
        reads = submitted_ahead(
            missing, lambda n: self._read_ahead.submit(self._tree.read, n), lambda: _BLOCKS_AHEAD
        )
        parts = []
        for node, places, within in found:
            key = source.name, node
            if (block := self._blocks.get(key)) is None:
                self.overflowed |= key in self._dropped
                data = self._read_ahead.result(next(reads))
                (block,) = decode_blocks(source.schema, [node], [data])
                self._blocks[key] = block
                self.trim()
            parts.append(partition.shape(take(block, within), rows[places]))
        order = inverse(np.concatenate([places for _, places, _ in found]))
        return Pieces(source.name, parts, order).copied()

    def trim(self) -> None:
        while self._blocks and self.nbytes > self._room():
            self._dropped[self._blocks.popitem()[0]] = None

    def clear(self) -> None:
        self._blocks.clear()

    def _find(self, partition: Partition, rows: Ints) -> list[Found]:
        finding = self._read_ahead.submit(self._tree.find, partition.meta.top, rows)
        return self._read_ahead.result(finding)
