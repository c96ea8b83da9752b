"""The bundles that a sampler holds or awaits, within a budget of bytes."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from mlindex.order.phase import PartitionName
from mlindex.stream.gather import Gather, HeldBundle, Pieces
from mlindex.stream.read_ahead import Bundle, ReadAhead
from mlindex.stream.runs import Run

_NO_CHUNK = -1


@dataclass(slots=True, eq=False)
class Cached:
    """A bundle of the partition `name`. `firsts` has the slot at which each of its runs begins."""

    name: PartitionName
    firsts: dict[Run, int]
    content: HeldBundle | Bundle  # The latter until it has come.
    nbytes: int  # An estimate until then.
    wanted_by: int = _NO_CHUNK  # The last planned chunk that needs it.
    used_at: int = 0  # How many of the partition's slots had been gathered at its last use.


class RunCache:
    """Only the producer thread uses it."""

    def __init__(self, read_ahead: ReadAhead, budget: int, bundle_bytes: int) -> None:
        self.nbytes = 0
        self.overflowed = False
        self._read_ahead, self._budget, self._bundle_bytes = read_ahead, budget, bundle_bytes
        self._by_run: defaultdict[PartitionName, dict[Run, Cached]] = defaultdict(dict)
        self._gathered: Counter[PartitionName] = Counter()
        self._inherited: dict[Cached, None] = {}  # Those that no chunk has wanted yet.

    def inherit(self, bundles: Iterable[Cached]) -> None:
        """Begin with those of an earlier cache. Any that no chunk wants give way to others."""
        for earlier in bundles:
            self._add(bundle := replace(earlier, wanted_by=_NO_CHUNK, used_at=0))
            self._inherited[bundle] = None

    def hand_over(self) -> list[Cached]:
        """Empty the cache, and return the bundles that had come."""
        held = [bundle for name in self._by_run for bundle in self._held(name)]
        self.keep_only(())
        return held

    def keep_only(self, names: Collection[PartitionName]) -> None:
        for name in self._by_run.keys() - names:
            for bundle in set(self._by_run[name].values()):
                self._drop(bundle)

    def prefetch(self, gather: Gather, chunk: int) -> bool:
        """Request the runs that `chunk` will need, and say whether there was room for all."""
        for bundle in dict.fromkeys(self._bundles_of(gather)):
            if not self._has(bundle):
                self._make_room(bundle.nbytes)
                if self.nbytes + bundle.nbytes > self._budget:
                    return False
                self._add(bundle)
            bundle.wanted_by = chunk
        return True

    def collect(self, gather: Gather, chunk: int, horizon: int) -> Pieces:
        """Find the records, and drop the bundles that the last `horizon` slots have not used."""
        name = gather.track.name
        self._gathered[name] += gather.slots
        by_run = self._bundles_of(gather)
        numbers = dict(zip(dict.fromkeys(by_run), itertools.count()))
        origins = [numbers[bundle] for bundle in by_run]
        firsts = [bundle.firsts[run] for bundle, run in zip(by_run, gather.runs, strict=True)]
        bundles = deque(numbers)
        del by_run, numbers  # Or a bundle that is dropped on the way would stay in memory.
        pieces = gather.collect(origins, firsts, self._in_turn(gather, bundles, chunk))
        for bundle in self._held(name):
            if bundle.used_at <= self._gathered[name] - horizon and bundle.wanted_by <= chunk:
                self._drop(bundle)
        return pieces

    def _bundles_of(self, gather: Gather) -> list[Cached]:
        """Each run's bundle. The runs that are missing get new ones, which are yet to be added."""
        name, new = gather.track.name, dict[Run, Cached]()
        found = list(map(self._by_run[name].get, gather.runs))
        missing = [run for run, bundle in zip(gather.runs, found, strict=True) if bundle is None]
        row_bytes, largest = gather.partition.row_bytes, self._read_ahead.largest_run
        for runs in gather.bundled(missing, self._bundle_bytes):
            sizes = [run.stop - run.start for run in runs]
            firsts = dict(zip(runs, itertools.accumulate(sizes, initial=0), strict=False))
            nbytes = int(sum(min(size * row_bytes, largest) for size in sizes))
            new |= dict.fromkeys(runs, Cached(name, firsts, Bundle(gather, runs, nbytes), nbytes))
        for bundle in self._inherited.keys() & found:
            del self._inherited[bundle]
        return [bundle or new[run] for bundle, run in zip(found, gather.runs, strict=True)]

    def _in_turn(
        self, gather: Gather, bundles: deque[Cached], chunk: int
    ) -> Iterator[tuple[HeldBundle, bool]]:
        """Each bundle's records once they have come, and whether the cache has dropped them."""
        while bundles:
            bundle = bundles.popleft()
            if not self._has(bundle):
                self._add(bundle)
            if isinstance(bundle.content, Bundle):
                bundle.content = self._read_ahead.claim(bundle.content)
                self.nbytes += bundle.content.nbytes - bundle.nbytes
                bundle.nbytes = bundle.content.nbytes
            bundle.used_at = self._gathered[bundle.name]
            self._make_room(0)
            # Where a pass ends, its runs go as the next one's come, or both would be held at once.
            is_past = next(iter(bundle.firsts)).pass_number != gather.runs[-1].pass_number
            if is_past and bundle.wanted_by <= chunk:
                self._drop(bundle)
            elif self.nbytes > self._budget:
                # Lanes take turns, so the runs just used are those that are needed again last.
                self.overflowed = True
                self._drop(bundle)
            yield bundle.content, not self._has(bundle)

    def _held(self, name: PartitionName) -> set[Cached]:
        return {
            one for one in set(self._by_run[name].values()) if isinstance(one.content, HeldBundle)
        }

    def _has(self, bundle: Cached) -> bool:
        return next(iter(bundle.firsts)) in self._by_run[bundle.name]

    def _make_room(self, nbytes: int) -> None:
        while self._inherited and self.nbytes + nbytes > self._budget:
            self._drop(next(reversed(self._inherited)))

    def _add(self, bundle: Cached) -> None:
        self._by_run[bundle.name] |= dict.fromkeys(bundle.firsts, bundle)
        self.nbytes += bundle.nbytes
        if isinstance(bundle.content, Bundle):
            self._read_ahead.queue(bundle.content)

    def _drop(self, bundle: Cached) -> None:
        for run in bundle.firsts:
            del self._by_run[bundle.name][run]
        self._inherited.pop(bundle, None)
        self.nbytes -= bundle.nbytes
