"""The runs that a sampler holds or awaits, within a budget of bytes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mlindex.index.tree import Span, TreeReader, decode_spans
from mlindex.storage import Pool
from mlindex.stream.gather import RUNS_AT_ONCE, Gather, Run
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
        # Where a pass ends, its runs go as the next one's come, or both would be held at once.
        ends_pass = gather.runs[0].pass_number != gather.runs[-1].pass_number
        in_bulk = not ends_pass and all(map(self._entries[partition].__contains__, gather.runs))
        if not ends_pass:
            self._decode(gather, gather.runs)  # In fewer calls than if each waited for its turn.
        batch = gather.collect(lambda runs: self._load(gather, runs, chunk), in_bulk=in_bulk)
        idle_since = self._gathered[partition] - horizon
        for run, entry in list(self._entries[partition].items()):
            if entry.wanted_by <= chunk and entry.used_at <= idle_since:
                self._drop(partition, run)
        return batch

    def keep_only(self, partitions: Collection[Partition]) -> None:
        for partition in self._entries.keys() - partitions:
            self.nbytes -= sum(entry.nbytes for entry in self._entries.pop(partition).values())

    def _load(self, gather: Gather, runs: Sequence[Run], chunk: int) -> list[pa.RecordBatch]:
        partition, held = gather.partition, self._entries[gather.partition]
        entries = [held.get(run) or self._request(partition, run) for run in runs]
        self._decode(gather, runs)
        now = self._gathered[partition]
        for run, entry in zip(runs, entries, strict=True):
            entry.used_at = now
            if run.pass_number != gather.runs[-1].pass_number and entry.wanted_by <= chunk:
                self._drop(partition, run)
            elif self.nbytes > self._budget:
                # Lanes take turns, so the run just used is the one that is needed again last.
                self.overflowed = True
                self._drop(partition, run)
        return [entry.batch for entry in entries]

    def _decode(self, gather: Gather, runs: Sequence[Run]) -> None:
        """Await, decode and permute those of `runs` that have only been requested."""
        held = self._entries[gather.partition]
        requests = [(run, r) for run in runs if run in held and (r := held[run].request)]
        for first in range(0, len(requests), RUNS_AT_ONCE):
            spans = {run: self._await(request) for run, request in requests[first:][:RUNS_AT_ONCE]}
            stored = decode_spans(gather.partition.source.schema, list(spans.values()))
            for run, batch in zip(spans, gather.arrange(list(spans), stored), strict=True):
                entry, nbytes = held[run], batch.get_total_buffer_size()
                self.nbytes += nbytes - entry.nbytes
                entry.request, entry.batch, entry.nbytes = None, batch, nbytes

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
