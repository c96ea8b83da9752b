"""The bundles that a sampler holds or awaits, within a budget of bytes."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from mlindex.order.phase import PartitionName
from mlindex.stream.gather import PLACE_BYTES, Gather, HeldBundle, Pieces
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
    finished_at: int = 0  # How many will have been when its lanes are done with it.

    @property
    def pass_number(self) -> int | None:
        return next(iter(self.firsts)).pass_number


class RunCache:
    """Only the producer thread uses it."""

    def __init__(self, read_ahead: ReadAhead, budget: int, bundle_bytes: int) -> None:
        self.nbytes = 0
        self.overflowed = False
        self._read_ahead, self._budget, self._bundle_bytes = read_ahead, budget, bundle_bytes
        self._by_run: defaultdict[PartitionName, dict[Run, Cached]] = defaultdict(dict)
        self._gathered: Counter[PartitionName] = Counter()
        self._spare: dict[Cached, None] = {}  # Inherited or finished. They give way to others.
        # Reading ahead stops here, since a bundle may prove larger than its estimate.
        self._nearly_full = budget - bundle_bytes // 2

    def inherit(self, bundles: Iterable[Cached]) -> None:
        """Begin with those of an earlier cache."""
        for earlier in bundles:
            self._add(bundle := replace(earlier, wanted_by=_NO_CHUNK, used_at=0, finished_at=0))
            self._spare[bundle] = None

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
                if not self._make_room(self._nearly_full - bundle.nbytes):
                    return False
                self._add(bundle)
            bundle.wanted_by = chunk
        return True

    def collect(self, gather: Gather, chunk: int, turn: int, horizon: int) -> Pieces:
        """Find the records, and drop the bundles that the last `horizon` slots have not used.

        A turn of all this rank's lanes takes `turn` slots.
        """
        name, by_run = gather.track.name, self._bundles_of(gather)
        before = self._gathered[name]
        self._gathered[name] = now = before + gather.slots
        for bundle, slots in zip(by_run, gather.finished_by(turn), strict=True):
            bundle.used_at, bundle.finished_at = now, max(bundle.finished_at, before + slots)
        is_finished = partial(self._is_finished, gather, chunk)
        # Finished ones come first, so that the next runs of their lanes can take their place.
        bundles = deque(sorted(dict.fromkeys(by_run), key=is_finished, reverse=True))
        origins = list(map(dict(zip(bundles, itertools.count())).__getitem__, by_run))
        firsts = [bundle.firsts[run] for bundle, run in zip(by_run, gather.runs, strict=True)]
        del by_run, bundle  # Or a bundle that is dropped on the way would stay in memory.
        self._spare |= dict.fromkeys(filter(is_finished, self._held(name).difference(bundles)))
        pieces = gather.collect(origins, firsts, self._in_turn(gather, bundles, chunk))
        for bundle in filter(is_finished, self._held(name)):
            self._spare[bundle] = None
            if bundle.used_at <= now - horizon:
                self._drop(bundle)
        return pieces

    def _bundles_of(self, gather: Gather) -> list[Cached]:
        """Each run's bundle. The runs that are missing get new ones, which are yet to be added."""
        name, new = gather.track.name, dict[Run, Cached]()
        found = list(map(self._by_run[name].get, gather.runs))
        missing = [run for run, bundle in zip(gather.runs, found, strict=True) if bundle is None]
        row_bytes, largest = gather.partition.row_bytes + PLACE_BYTES, self._read_ahead.largest_run
        for runs in gather.bundled(missing, self._bundle_bytes):
            sizes = [run.stop - run.start for run in runs]
            firsts = dict(zip(runs, itertools.accumulate(sizes, initial=0), strict=False))
            nbytes = int(sum(min(size * row_bytes, largest) for size in sizes))
            new |= dict.fromkeys(runs, Cached(name, firsts, Bundle(gather, runs, nbytes), nbytes))
        for bundle in self._spare.keys() & found:
            del self._spare[bundle]
        return [bundle or new[run] for bundle, run in zip(found, gather.runs, strict=True)]

    def _in_turn(
        self, gather: Gather, bundles: deque[Cached], chunk: int
    ) -> Iterator[tuple[HeldBundle, bool]]:
        """Each bundle's records once they have come, and whether the cache has dropped them."""
        missing = sum(bundle.nbytes for bundle in bundles if not self._has(bundle))
        all_fit = self._make_room(self._nearly_full - missing)
        while bundles:
            bundle = bundles.popleft()
            if not self._has(bundle):
                self._add(bundle)
            if isinstance(bundle.content, Bundle):
                bundle.content = self._read_ahead.claim(bundle.content)
                self.nbytes += bundle.content.nbytes - bundle.nbytes
                bundle.nbytes = bundle.content.nbytes
            fits = self._make_room(self._budget)
            if self._is_finished(gather, chunk, bundle):
                # Where a pass ends, its runs go as the next one's come, or both would be held.
                if bundle.pass_number != gather.runs[-1].pass_number or not (all_fit and fits):
                    self._drop(bundle)
            elif not fits:
                # Lanes take turns, so the runs just used are those that are needed again last.
                self.overflowed = True
                self._drop(bundle)
            yield bundle.content, not self._has(bundle)

    def _is_finished(self, gather: Gather, chunk: int, bundle: Cached) -> bool:
        """Whether its lanes are done with `bundle` after `gather`, which is part of `chunk`."""
        is_past = bundle.pass_number != gather.runs[-1].pass_number
        is_used_up = bundle.finished_at <= self._gathered[bundle.name]
        return (is_past or is_used_up) and bundle.wanted_by <= chunk

    def _held(self, name: PartitionName) -> set[Cached]:
        return {
            one for one in set(self._by_run[name].values()) if isinstance(one.content, HeldBundle)
        }

    def _has(self, bundle: Cached) -> bool:
        return next(iter(bundle.firsts)) in self._by_run[bundle.name]

    def _make_room(self, most: int) -> bool:
        """Drop spare bundles until `most` bytes are held at most, and say whether they are."""
        while self._spare and self.nbytes > most:
            self._drop(next(reversed(self._spare)))
        return self.nbytes <= most

    def _add(self, bundle: Cached) -> None:
        self._by_run[bundle.name] |= dict.fromkeys(bundle.firsts, bundle)
        self.nbytes += bundle.nbytes
        if isinstance(bundle.content, Bundle):
            self._read_ahead.queue(bundle.content)

    def _drop(self, bundle: Cached) -> None:
        for run in bundle.firsts:
            del self._by_run[bundle.name][run]
        self._spare.pop(bundle, None)
        self.nbytes -= bundle.nbytes
