"""Random and sequential access to the rows of an index's partitions."""

import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from cachetools import LRUCache

from mlindex.index.node import Node
from mlindex.index.root import PartitionMeta
from mlindex.index.tree import Span, TreeReader, decode_spans
from mlindex.storage import Location, Pool

_CACHE_BYTES = 32 << 20
_REQUESTS_AT_ONCE = 32
_RUNS_PER_SCAN_REQUEST = 8


class Lookup:
    """Reads runs, and keeps the latest. A copy made by pickle or fork starts afresh."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.folder,)

    def runs(
        self, schema: pa.Schema, partition: PartitionMeta, numbers: Iterable[int]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each of the runs `numbers` after its number, cached ones first."""
        self._reset_after_fork()
        missing = []
        for number in numbers:
            with self._lock:
                batch = self._runs.get((partition.top, partition.run_rows, number))
            if batch is None:
                missing.append(number)
            else:
                yield number, batch
        size = partition.run_rows
        starts = [number * size for number in missing]
        spans = self._spans(partition.top, starts, size, concurrently=len(starts) > 1)
        for number, span in zip(missing, spans, strict=True):
            (batch,) = decode_spans(schema, [span])
            self._keep((partition.top, size, number), batch)
            yield number, batch

    def scan(self, schema: pa.Schema, partition: PartitionMeta) -> Iterator[pa.RecordBatch]:
        """All of a partition's rows, in order."""
        self._reset_after_fork()
        size = partition.run_rows * _RUNS_PER_SCAN_REQUEST
        starts = range(0, partition.rows, size)
        for span in self._spans(partition.top, starts, size, concurrently=len(starts) > 1):
            yield from decode_spans(schema, [span])

    def _spans(
        self, top: Node, starts: Iterable[int], size: int, *, concurrently: bool
    ) -> Iterator[Span]:
        def fetch(start: int) -> Span:
            return self._tree.fetch(top, start, min(start + size, top.rows))

        if not concurrently or self.folder.connection.is_local:
            yield from map(fetch, starts)
            return
        with Pool(_REQUESTS_AT_ONCE) as pool:
            yield from pool.in_order(fetch, starts)

    def _keep(self, key: tuple[Node, int, int], batch: pa.RecordBatch) -> None:
        if batch.get_total_buffer_size() <= _CACHE_BYTES:
            with self._lock:
                self._runs[key] = batch

    def _reset_after_fork(self) -> None:
        # A lock that another thread held at the fork would never be released.
        if self._process != os.getpid():
            self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._tree = TreeReader(self.folder)
        self._runs: LRUCache[tuple[Node, int, int], pa.RecordBatch]
        self._runs = LRUCache(_CACHE_BYTES, pa.RecordBatch.get_total_buffer_size)
        self._lock = threading.Lock()
