"""Random and sequential access to the rows of an index's partitions."""

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from cachetools import LRUCache
from numpy.typing import NDArray

from mlindex.index.arrays import join, take
from mlindex.index.leaf import decode_blocks
from mlindex.index.node import Node
from mlindex.index.root import PartitionMeta
from mlindex.index.tree import Found, Span, TreeReader, blocks_of
from mlindex.storage import Location, Pool

S = TypeVar("S")
T = TypeVar("T")

_CACHE_BYTES = 32 << 20
_REQUESTS_AT_ONCE = 32
# A scan's requests and batches end at this many blocks or bytes.
_SCAN_BLOCKS = 8
_SCAN_BYTES = 4 << 20


class Lookup:
    """Reads blocks, and keeps the latest. A copy made by pickle or fork starts afresh."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.folder,)

    def take(
        self, schema: pa.Schema, partition: PartitionMeta, rows: Sequence[int]
    ) -> Iterator[tuple[list[int], pa.RecordBatch]]:
        """The stored `rows` in parts, each after its places in `rows`. Cached ones come first."""
        self._reset_after_fork()
        top, by_run = partition.top, defaultdict[int, list[int]](list)
        for place, row in enumerate(rows):
            by_run[row - row % partition.run_rows].append(place)
        missing = []
        for start, places in by_run.items():
            # Nearly every run is one block, which is then found without a descent.
            block, within = self._cached(top, start), [rows[place] - start for place in places]
            if block is not None and max(within) < block.num_rows:
                yield places, take(block, within)
            else:
                missing.append(np.array(places))

        def find(places: NDArray[np.int64]) -> list[Found]:
            found = self._tree.find(top, np.array([rows[place] for place in places]))
            return [block._replace(places=places[block.places]) for block in found]

        def read(found: Found) -> tuple[int, pa.RecordBatch | bytes]:
            first = rows[found.places[0]] - int(found.within[0])
            block = self._cached(top, first)
            return first, self._tree.read([found.node]) if block is None else block

        blocks = list(itertools.chain.from_iterable(self._each(find, missing)))
        for found, (first, block) in zip(blocks, self._each(read, blocks), strict=True):
            if isinstance(block, bytes):
                (block,) = decode_blocks(schema, [found.node], [block])
                self._keep(top, first, block)
            yield found.places.tolist(), take(block, found.within)

    def scan(self, schema: pa.Schema, partition: PartitionMeta) -> Iterator[pa.RecordBatch]:
        """All of a partition's rows, in order, in batches of a few blocks."""
        self._reset_after_fork()

        def read(blocks: list[tuple[int, Node]]) -> Span:
            return self._tree.span(blocks, blocks[0][0], blocks[-1][0] + blocks[-1][1].rows)

        requests = _scan_requests(self._tree.blocks(partition.top, 0, partition.rows))
        for span in self._each(read, requests):
            held, nbytes = [], 0
            for number, block in enumerate(blocks_of(schema, span), 1):
                held.append(block)
                nbytes += block.get_total_buffer_size()
                if nbytes >= _SCAN_BYTES or number == len(span.nodes):
                    yield join(held)
                    held, nbytes = [], 0

    def _each(self, read: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
        """`map`, with requests to a remote store made side by side."""
        if self.folder.connection.is_local or (isinstance(items, list) and len(items) < 2):
            yield from map(read, items)
            return
        with Pool(_REQUESTS_AT_ONCE) as pool:
            yield from pool.in_order(read, items)

    def _cached(self, top: Node, first: int) -> pa.RecordBatch | None:
        with self._lock:
            return self._blocks.get((top, first))

    def _keep(self, top: Node, first: int, block: pa.RecordBatch) -> None:
        if block.get_total_buffer_size() <= _CACHE_BYTES:
            with self._lock:
                self._blocks[top, first] = block

    def _reset_after_fork(self) -> None:
        # A lock that another thread held at the fork would never be released.
        if self._process != os.getpid():
            self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._tree = TreeReader(self.folder)
        self._blocks: LRUCache[tuple[Node, int], pa.RecordBatch]  # By top and first row.
        self._blocks = LRUCache(_CACHE_BYTES, pa.RecordBatch.get_total_buffer_size)
        self._lock = threading.Lock()


def _scan_requests(blocks: Iterable[tuple[int, Node]]) -> Iterator[list[tuple[int, Node]]]:
    request, nbytes = [], 0
    for block in blocks:
        request.append(block)
        nbytes += block[1].length
        if len(request) == _SCAN_BLOCKS or nbytes >= _SCAN_BYTES:
            yield request
            request, nbytes = [], 0
    if request:
        yield request
