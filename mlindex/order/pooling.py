"""`mix="record"`: steps that hold the records of several sources.

The sources that have a bucket of one name fill its steps together. Its turn t takes from each its
quota of the records from t * batch to (t + 1) * batch, so shares are exact at every step. The
step's records are then sorted by a fixed number for each lane, and each rank takes a stretch of
them. So a rank keeps to about the same lanes, and the step does not depend on the number of ranks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlindex.order.hashing import GOLDEN_RATIO, Ints, Keys
from mlindex.order.quotas import Quotas

_RECORDS_AT_ONCE = 1 << 16  # Their arrays fit the processor's cache.


@dataclass(frozen=True)
class PooledBucket:
    """The tracks `numbers`, which fill steps of `batch` records, and have `left` to give."""

    numbers: list[int]
    batch: int
    quotas: Quotas
    left: Ints

    def taken(self, turns: int) -> Ints:
        """Each track's records in the first `turns`."""
        taken: Ints = np.minimum(self.quotas.at(turns * self.batch), self.left)
        return taken

    def taken_along(self, turns: range) -> Ints:
        """`taken` before each of `turns` and after the last, of shape (turns + 1, tracks)."""
        counts = np.arange(turns.start, turns.stop + 1) * self.batch
        taken: Ints = np.minimum(self.quotas.along(counts), self.left)
        return taken


class Lanes(NamedTuple):
    """Where steps begin in each track. Both are of shape (steps, tracks)."""

    first: Ints
    how_many: Ints


class Stretches(NamedTuple):
    """Of each step's sorted records, `sizes` from `starts` on."""

    starts: Ints
    sizes: Ints

    @classmethod
    def of(cls, filled: Ints, rank: int, num_replicas: int) -> "Stretches":
        """A rank's part of steps of `filled` records. One that gets none repeats another's."""
        each, rest = np.divmod(filled, num_replicas)
        ranks = np.where(each, rank, rank % filled)
        return cls(ranks * each + np.minimum(ranks, rest), each + (ranks < rest))


def mixed_records(
    taken: Ints, lanes: Lanes | None, offsets: Keys, wanted: Stretches
) -> tuple[Ints, Ints]:
    """For each `wanted` record, its track's place in the pool and the track's records before it.

    `taken` is as `taken_along` gives it. `offsets` set the tracks' lanes apart. Tracks in stored
    order have no `lanes`, and each is spread evenly over the step.
    """
    counts = np.diff(taken, axis=0)
    at_once = max(1, _RECORDS_AT_ONCE // int(counts.sum(axis=1).max()))
    found = []
    for first in range(0, len(counts), at_once):
        steps = slice(first, first + at_once)
        # A cell is one track's part of one step. Its records are counted by `within`.
        sizes = counts[steps].ravel()
        cells = np.repeat(np.arange(len(sizes)), sizes)
        within = np.arange(len(cells)) - np.repeat(sizes.cumsum() - sizes, sizes)
        if lanes is None:
            places = (((2 * within + 1) << 31) // sizes[cells]).astype(np.uint64) << np.uint64(32)
        else:
            lane = np.repeat(lanes.first[steps].ravel(), sizes) + within
            lane %= np.repeat(lanes.how_many[steps].ravel(), sizes)
            places = lane.view(np.uint64) * GOLDEN_RATIO
            places += np.repeat(np.tile(offsets, len(counts[steps])), sizes)
        own = Stretches(wanted.starts[steps], wanted.sizes[steps])
        picked = _picked(places, counts[steps].sum(axis=1), own)
        cells = cells[picked]
        found.append((cells % len(offsets), taken[:-1][steps].ravel()[cells] + within[picked]))
    tracks, before = map(np.concatenate, zip(*found, strict=True))
    return tracks, before


def _picked(places: Keys, filled: Ints, wanted: Stretches) -> Ints:
    """Which records are `wanted`, once each step's `filled` records are sorted by `places`."""
    # A record's number in the low bits breaks ties, and tells after the sort which it was. The
    # places are cut to their high half, so that ties do not depend on how many are sorted at once.
    low_bits = np.uint64(2**32 - 1)
    tagged = places & ~low_bits | np.arange(len(places), dtype=np.uint64)
    firsts = filled.cumsum() - filled
    if filled.min() == filled.max():
        tagged.reshape(len(filled), -1).sort()
    else:
        for step in np.split(tagged, firsts[1:]):
            step.sort()
    before = wanted.sizes.cumsum() - wanted.sizes
    slots = np.repeat(firsts + wanted.starts - before, wanted.sizes) + np.arange(wanted.sizes.sum())
    picked: Ints = (tagged[slots] & low_bits).astype(np.int64)
    return picked
