"""The runs that a sampler holds or awaits, within a budget of bytes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pyarrow as pa

from mlindex.stream.gather import Gather, Pieces
from mlindex.stream.partition import Partition
from mlindex.stream.read_ahead import Bundle, ReadAhead
from mlindex.stream.runs import Run

_BUNDLE_RUNS = 32  # Enough that the runs which a chunk opens are one bundle.


@dataclass(slots=True)
class _Entry:
    bundle: Bundle | None  # Until the run has come.
    nbytes: int  # An estimate until then.
    wanted_by: int  # The last planned chunk that needs it.
    batch: pa.RecordBatch = None
    used_at: int = 0  # How many of the partition's records had been gathered at its last use.


class RunCache:
    """Only the producer thread uses it."""

    def __init__(self, read_ahead: ReadAhead, budget: int) -> None:
        self.nbytes = 0
        self.overflowed = False
        self._read_ahead, self._budget = read_ahead, budget
        self._entries: defaultdict[Partition, dict[Run, _Entry]] = defaultdict(dict)
        self._gathered: Counter[Partition] = Counter()

    def prefetch(self, gather: Gather, chunk: int) -> bool:
        """Request the runs that `chunk` will need, and say whether there was room for all."""
        held, missing = self._entries[gather.partition], []
        room = self._budget - self.nbytes
        for run in gather.runs:
            if entry := held.get(run):
                entry.wanted_by = max(entry.wanted_by, chunk)
            elif (room := room - _estimate(gather.partition, run)) >= 0:
                missing.append(run)
        self._request(gather, missing, chunk)
        return all(map(held.__contains__, gather.runs))

    def collect(self, gather: Gather, chunk: int, horizon: int) -> Pieces:
        """Find the records, and drop the runs that the last `horizon` records have not used."""
        partition, held = gather.partition, self._entries[gather.partition]
        self._gathered[partition] += gather.records
        # Where a pass ends, its runs go as the next one's come, or both would be held at once.
        ends_pass = gather.runs[0].pass_number != gather.runs[-1].pass_number
        in_bulk = not ends_pass and all(map(held.__contains__, gather.runs))
        pieces = gather.collect(lambda runs: self._load(gather, runs, chunk), in_bulk=in_bulk)
        idle_since = self._gathered[partition] - horizon
        for run, entry in list(held.items()):
            if entry.used_at <= idle_since and entry.wanted_by <= chunk and not entry.bundle:
                self._drop(partition, run)
        return pieces

    def keep_only(self, partitions: Collection[Partition]) -> None:
        for partition in self._entries.keys() - partitions:
            self.nbytes -= sum(entry.nbytes for entry in self._entries.pop(partition).values())

    def _load(self, gather: Gather, runs: Sequence[Run], chunk: int) -> list[pa.RecordBatch]:
        partition, held = gather.partition, self._entries[gather.partition]
        self._request(gather, [run for run in runs if run not in held], chunk)
        entries, now = [held[run] for run in runs], self._gathered[partition]
        for entry in entries:
            entry.used_at = now
            if entry.bundle:
                self._receive(entry.bundle)
        last_pass = gather.runs[-1].pass_number
        if self.nbytes > self._budget or runs[0].pass_number != last_pass:
            for run, entry in zip(runs, entries, strict=True):
                if run.pass_number != last_pass and entry.wanted_by <= chunk:
                    self._drop(partition, run)
                elif self.nbytes > self._budget:
                    # Lanes take turns, so the run just used is the one that is needed again last.
                    self.overflowed = True
                    self._drop(partition, run)
        return [entry.batch for entry in entries]

    def _request(self, gather: Gather, runs: Sequence[Run], chunk: int) -> None:
        partition, held = gather.partition, self._entries[gather.partition]
        for first in range(0, len(runs), _BUNDLE_RUNS):
            sizes = {run: _estimate(partition, run) for run in runs[first : first + _BUNDLE_RUNS]}
            bundle = Bundle(gather, list(sizes), sum(sizes.values()))
            held.update((run, _Entry(bundle, nbytes, chunk)) for run, nbytes in sizes.items())
            self.nbytes += bundle.nbytes
            self._read_ahead.queue(bundle)

    def _receive(self, bundle: Bundle) -> None:
        held = self._entries[bundle.gather.partition]
        arranged = bundle.gather.arrange(bundle.runs, self._read_ahead.claim(bundle))
        for run, batch in zip(bundle.runs, arranged, strict=True):
            entry, nbytes = held[run], batch.get_total_buffer_size()
            self.nbytes += nbytes - entry.nbytes
            entry.bundle, entry.batch, entry.nbytes = None, batch, nbytes

    def _drop(self, partition: Partition, run: Run) -> None:
        self.nbytes -= self._entries[partition].pop(run).nbytes


def _estimate(partition: Partition, run: Run) -> int:
    return int((run.stop - run.start) * partition.row_bytes)
