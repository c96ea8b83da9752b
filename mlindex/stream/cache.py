"""The runs that a sampler holds or awaits, within a budget of bytes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mlindex.order.phase import PartitionName
from mlindex.stream.gather import Gather, Pieces
from mlindex.stream.read_ahead import Bundle, ReadAhead
from mlindex.stream.runs import HeldRun, Run

HeldRuns: TypeAlias = Mapping[tuple[PartitionName, Run], HeldRun]

_NO_CHUNK = -1


@dataclass(slots=True)
class _CachedRun:
    content: HeldRun | Bundle  # The bundle that will bring it, until it has come.
    nbytes: int  # An estimate until then.
    wanted_by: int  # The last planned chunk that needs it.
    used_at: int = 0  # How many of the partition's slots had been gathered at its last use.


class RunCache:
    """Only the producer thread uses it."""

    def __init__(self, read_ahead: ReadAhead, budget: int) -> None:
        self.nbytes = 0
        self.overflowed = False
        self._read_ahead, self._budget = read_ahead, budget
        self._entries: defaultdict[PartitionName, dict[Run, _CachedRun]] = defaultdict(dict)
        self._gathered: Counter[PartitionName] = Counter()
        self._inherited: list[tuple[PartitionName, Run]] = []

    def inherit(self, runs: HeldRuns) -> None:
        """Begin with the runs of an earlier cache. Those that no chunk wants give way to others."""
        for (name, run), held in runs.items():
            self._entries[name][run] = _CachedRun(held, held.nbytes, _NO_CHUNK)
            self.nbytes += held.nbytes
        self._inherited = list(runs)

    def hand_over(self) -> HeldRuns:
        """Empty the cache, and return the runs that had come."""
        runs = {
            (name, run): entry.content
            for name, entries in self._entries.items()
            for run, entry in entries.items()
            if isinstance(entry.content, HeldRun)
        }
        self.keep_only(())
        return runs

    def prefetch(self, gather: Gather, chunk: int) -> bool:
        """Request the runs that `chunk` will need, and say whether there was room for all."""
        held, missing = self._entries[gather.track.name], []
        for run in gather.runs:
            if entry := held.get(run):
                entry.wanted_by = max(entry.wanted_by, chunk)
            else:
                missing.append(run)
        sizes = [self._estimate(gather, run) for run in missing]
        self._make_room(sum(sizes))
        room = self._budget - self.nbytes
        fitting = [
            run for run, size in zip(missing, sizes, strict=True) if (room := room - size) >= 0
        ]
        self._request(gather, fitting, chunk)
        return len(fitting) == len(missing)

    def collect(self, gather: Gather, chunk: int, horizon: int) -> Pieces:
        """Find the records, and drop the runs that the last `horizon` slots have not used."""
        name = gather.track.name
        held = self._entries[name]
        self._gathered[name] += gather.slots
        # Where a pass ends, its runs go as the next one's come, or both would be held at once.
        ends_pass = gather.runs[0].pass_number != gather.runs[-1].pass_number
        in_bulk = not ends_pass and all(map(held.__contains__, gather.runs))
        pieces = gather.collect(lambda runs: self._load(gather, runs, chunk), in_bulk=in_bulk)
        idle_since = self._gathered[name] - horizon
        for run, entry in list(held.items()):
            idle = entry.used_at <= idle_since and entry.wanted_by <= chunk
            if idle and isinstance(entry.content, HeldRun):
                self._drop(name, run)
        return pieces

    def keep_only(self, names: Collection[PartitionName]) -> None:
        for name in self._entries.keys() - names:
            self.nbytes -= sum(entry.nbytes for entry in self._entries.pop(name).values())

    def _load(self, gather: Gather, runs: Sequence[Run], chunk: int) -> list[HeldRun]:
        name = gather.track.name
        held, now = self._entries[name], self._gathered[name]
        self._request(gather, [run for run in runs if run not in held], chunk)
        entries, found = [held[run] for run in runs], []
        for entry in entries:
            entry.used_at = now
            while isinstance(entry.content, Bundle):
                self._receive(entry.content)
            found.append(entry.content)
        self._make_room(0)
        last_pass = gather.runs[-1].pass_number
        if self.nbytes > self._budget or runs[0].pass_number != last_pass:
            for run, entry in zip(runs, entries, strict=True):
                if run.pass_number != last_pass and entry.wanted_by <= chunk:
                    self._drop(name, run)
                elif self.nbytes > self._budget:
                    # Lanes take turns, so the run just used is the one that is needed again last.
                    self.overflowed = True
                    self._drop(name, run)
        return found

    def _make_room(self, nbytes: int) -> None:
        while self._inherited and self.nbytes + nbytes > self._budget:
            name, run = self._inherited.pop()
            entry = self._entries[name].get(run)
            if entry and entry.wanted_by == _NO_CHUNK and not entry.used_at:
                self._drop(name, run)

    def _request(self, gather: Gather, runs: Sequence[Run], chunk: int) -> None:
        held, count = self._entries[gather.track.name], gather.runs_at_once
        for first in range(0, len(runs), count):
            sizes = {run: self._estimate(gather, run) for run in runs[first : first + count]}
            bundle = Bundle(gather, list(sizes), sum(sizes.values()))
            held.update((run, _CachedRun(bundle, nbytes, chunk)) for run, nbytes in sizes.items())
            self.nbytes += bundle.nbytes
            self._read_ahead.queue(bundle)

    def _receive(self, bundle: Bundle) -> None:
        held = self._entries[bundle.gather.track.name]
        arranged = bundle.gather.arrange(bundle.runs, *self._read_ahead.claim(bundle))
        for run, content in zip(bundle.runs, arranged, strict=True):
            entry = held[run]
            self.nbytes += content.nbytes - entry.nbytes
            entry.content, entry.nbytes = content, content.nbytes

    def _drop(self, name: PartitionName, run: Run) -> None:
        self.nbytes -= self._entries[name].pop(run).nbytes

    def _estimate(self, gather: Gather, run: Run) -> int:
        nbytes = (run.stop - run.start) * gather.partition.row_bytes
        return int(min(nbytes, self._read_ahead.largest_run))
