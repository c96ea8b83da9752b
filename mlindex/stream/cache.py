"""The runs that a sampler holds or awaits, within a budget of bytes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import int_array
from mlindex.index.tree import Span, TreeReader, decode_spans
from mlindex.storage import Pool
from mlindex.stream.gather import Gather, Run
from mlindex.stream.partition import Partition


@dataclass(slots=True)
class _Entry:
    request: Future[Span] | None
    nbytes: int  # An estimate until the run is decoded.
    batch: pa.RecordBatch = None
    wanted_by: int = -1  # The last planned chunk that needs it.
    used_at: int = 0  # How many of the partition's records had been gathered at its last use.


class RunCache:
    """Only the producer thread uses it. Completing `stopped` ends any wait."""

    def __init__(self, tree: TreeReader, pool: Pool, budget: int, stopped: Future[Any]) -> None:
        self.nbytes = 0
        self.overflowed = False
        self._tree, self._pool, self._budget, self._stopped = tree, pool, budget, stopped
        self._entries: defaultdict[Partition, dict[Run, _Entry]] = defaultdict(dict)
        self._gathered: Counter[Partition] = Counter()

    def prefetch(self, gather: Gather, chunk: int) -> bool:
        """Request the runs that `chunk` will need, and say whether there was room for all."""
        entries = self._entries[gather.partition]
        for run in gather.runs:
            entry = entries.get(run)
            if entry is None:
                if self.nbytes + _estimate(gather.partition, run) > self._budget:
                    return False
                entry = self._request(gather.partition, run)
            entry.wanted_by = max(entry.wanted_by, chunk)
        return True

    def collect(self, gather: Gather, chunk: int, horizon: int) -> pa.RecordBatch:
        """Carry out `gather`, and drop the runs that its last `horizon` records have not used."""
        partition = gather.partition
        self._gathered[partition] += gather.records
        batch = gather.collect(lambda runs: self._load(gather, runs))
        idle_since = self._gathered[partition] - horizon
        for run, entry in list(self._entries[partition].items()):
            if entry.wanted_by <= chunk and entry.used_at <= idle_since:
                self._drop(partition, run)
        return batch

    def keep_only(self, partitions: Collection[Partition]) -> None:
        for partition in self._entries.keys() - partitions:
            self.nbytes -= sum(entry.nbytes for entry in self._entries.pop(partition).values())

    def _load(self, gather: Gather, runs: Sequence[Run]) -> list[pa.RecordBatch]:
        partition = gather.partition
        held = self._entries[partition]
        entries = {run: held.get(run) or self._request(partition, run) for run in runs}
        spans = {run: self._await(entry.request) for run, entry in entries.items() if entry.request}
        decoded = decode_spans(partition.source.schema, list(spans.values())) if spans else []
        for run, stored in zip(spans, decoded, strict=True):
            entry = entries[run]
            entry.request, entry.batch = None, _arranged(gather, run, stored)
            self.nbytes -= entry.nbytes
            entry.nbytes = entry.batch.get_total_buffer_size()
            self.nbytes += entry.nbytes
        for run, entry in entries.items():
            entry.used_at = self._gathered[partition]
            # Lanes take turns, so the run just used is the one that is needed again last.
            if self.nbytes > self._budget:
                self.overflowed = True
                self._drop(partition, run)
        return [entry.batch for entry in entries.values()]

    def _request(self, partition: Partition, run: Run) -> _Entry:
        request = self._pool.submit(self._tree.fetch, partition.meta.top, run.start, run.stop)
        entry = self._entries[partition][run] = _Entry(request, _estimate(partition, run))
        self.nbytes += entry.nbytes
        return entry

    def _await(self, request: Future[Span]) -> Span:
        if not request.done():
            wait([request, self._stopped], return_when=FIRST_COMPLETED)
        if self._stopped.done():
            raise CancelledError
        return request.result()

    def _drop(self, partition: Partition, run: Run) -> None:
        self.nbytes -= self._entries[partition].pop(run).nbytes


def _estimate(partition: Partition, run: Run) -> int:
    return int((run.stop - run.start) * partition.row_bytes)


def _arranged(gather: Gather, run: Run, stored: pa.RecordBatch) -> pa.RecordBatch:
    first_row = gather.partition.first_row
    shaped = gather.partition.maker.shape(stored, np.arange(run.start, run.stop) + first_row)
    if run.pass_number is None:
        return shaped
    order = gather.order.run_order(run.pass_number, run.start // gather.order.run_rows)
    return shaped.take(int_array(order))
