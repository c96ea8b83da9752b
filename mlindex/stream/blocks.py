"""Single records, read from their blocks.

This is how a sampler reads a run that is too large to hold. A run's length is set by the first
records of its partition, so later ones can make it gigabytes. A block never exceeds about 8 MB,
unless it is one record.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import methodcaller

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from mlindex.index.arrays import LARGE_BLOCK_POOL, inverse, take
from mlindex.index.leaf import decode_blocks
from mlindex.index.node import Node
from mlindex.index.root import SourceMeta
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
        source, by_node = partition.source, defaultdict[Node, list[Found]](list)
        for found in self._find(partition, rows):  # A tree may hold one node many times.
            by_node[found.node].append(found)
        parts, places = [], []
        for node, block in self._blocks_of(source, by_node):
            for found in by_node[node]:
                parts.append(partition.shape(take(block, found.within), rows[found.places]))
                places.append(found.places)
        return Pieces(source.name, parts, inverse(np.concatenate(places))).copied()

    def trim(self) -> None:
        while self._blocks and self.nbytes > self._room():
            self._dropped[self._blocks.popitem()[0]] = None

    def clear(self) -> None:
        self._blocks.clear()

    def _blocks_of(
        self, source: SourceMeta, nodes: Iterable[Node]
    ) -> Iterator[tuple[Node, pa.RecordBatch]]:
        """Cached blocks come first, before reading the others can push them out."""
        missing = []
        for node in nodes:
            if (block := self._blocks.get((source.name, node))) is None:
                missing.append(node)
            else:
                yield node, block
        submit = partial(self._read_ahead.submit, self._tree.read)
        reads = submitted_ahead(([node] for node in missing), submit, lambda: _BLOCKS_AHEAD)
        for node, read in zip(missing, reads, strict=True):
            data = self._read_ahead.result(read)
            (block,) = decode_blocks(source.schema, [node], [data], pool=LARGE_BLOCK_POOL)
            self.overflowed |= (source.name, node) in self._dropped
            self._blocks[source.name, node] = block
            self.trim()
            yield node, block

    def _find(self, partition: Partition, rows: Ints) -> list[Found]:
        finding = self._read_ahead.submit(self._tree.find, partition.meta.top, rows)
        return self._read_ahead.result(finding)
