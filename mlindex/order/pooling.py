"""`mix="record"`: steps that hold the records of several sources.

The sources that have a bucket of one name fill its steps together. Its turn t takes from each its
quota of the records from t * batch to (t + 1) * batch, so shares are exact at every step. Each
lane of each source has a fixed *spot* on a circle. The step's records are sorted by their spots,
and each rank takes a stretch of them. So a rank keeps to about the same lanes, and the step does
not depend on the number of ranks.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlindex.order.hashing import Ints, Keys
from mlindex.order.lanes import divide
from mlindex.order.quotas import Quotas

_RECORDS_AT_ONCE = 1 << 16  # Their arrays fit the processor's cache.
_CIRCLE = 2**64
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Its fraction, in parts of the circle.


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


class Spots(NamedTuple):
    """Where the records of each step and track lie: the `first`, and a `stride` to each next one.

    Both are of shape (steps, tracks), and count in parts of the circle, so that sums wrap around.
    """

    first: Keys
    stride: Keys

    @classmethod
    def of_lanes(cls, positions: Ints, lanes: Ints, offsets: Keys) -> "Spots":
        """For steps that begin at `positions` of passes with so many `lanes`."""
        # Each track has its lanes of the first step, or else those of the last.
        early, late = (np.array([*map(_stride, row)], np.uint64) for row in lanes[[0, -1]].tolist())
        strides = np.where(lanes == lanes[0], early, late)
        return cls((positions % lanes).astype(np.uint64) * strides + offsets, strides)

    @classmethod
    def in_order(cls, counts: Ints) -> "Spots":
        """Each track's records keep their order, and are spread evenly over the step."""
        strides = np.uint64(_CIRCLE - 1) // np.maximum(counts, 1).astype(np.uint64)
        return cls(strides >> np.uint64(1), strides)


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


def mixed_records(taken: Ints, batch: int, spots: Spots, wanted: Stretches) -> tuple[Ints, Ints]:
    """For each `wanted` record, its track's place in the pool and the track's records before it.

    `taken` is as `taken_along` gives it.
    """
    # A *cell* is one track's part of one step. A last one holds a short step's empty slots.
    counts = np.diff(taken, axis=0)
    sizes = np.column_stack([counts, batch - counts.sum(axis=1)])
    starts = sizes.cumsum(axis=1) - sizes
    strides = _high_half(spots.stride, then=0)
    origins = _high_half(spots.first, then=2**32 - 1) - starts.astype(np.uint32) * strides
    slots = np.arange(batch, dtype=np.uint32)
    low_bits = np.uint32(2 ** (batch - 1).bit_length() - 1)
    at_once, found = max(1, _RECORDS_AT_ONCE // batch), []
    for first in range(0, len(sizes), at_once):
        steps = slice(first, first + at_once)
        repeats, own = sizes[steps].ravel(), wanted.sizes[steps]
        placed = strides[steps].repeat(repeats).reshape(-1, batch)
        placed *= slots
        placed += origins[steps].repeat(repeats).reshape(-1, batch)
        # A record's slot in the low bits breaks ties, and tells after the sort which it was.
        placed &= ~low_bits
        placed |= slots
        placed.sort()
        step_starts = np.arange(0, placed.size, batch)
        places = (step_starts + wanted.starts[steps] + own - own.cumsum()).repeat(own)
        picked = placed.ravel()[places + np.arange(len(places))] & low_bits
        cells = np.arange(len(repeats), dtype=np.int32).repeat(repeats)
        found.append((first * sizes.shape[1] + cells[step_starts.repeat(own) + picked], picked))
    cells, picked = map(np.concatenate, zip(*found, strict=True))
    step, track = divide(cells.astype(np.int64), sizes.shape[1])
    return track, (taken[:-1] - starts[:, :-1]).ravel()[cells - step] + picked


def _high_half(spots: Keys, then: int) -> NDArray[np.uint32]:
    """`spots` in 32 bits, which sort twice as fast, and `then` a column for the empty slots."""
    halves = np.full((len(spots), spots.shape[1] + 1), then, np.uint32)
    halves[:, :-1] = spots >> np.uint64(32)
    return halves


@lru_cache(maxsize=4096)
def _stride(lanes: int) -> int:
    """A whole number of 1 / `lanes` of the circle, which visits every lane's spot in turn.

    It is near the golden ratio, so that any few lanes in a row are spread evenly.
    """
    golden = lanes * _GOLDEN_RATIO
    coprime = (n for n in range(lanes) if math.gcd(n, lanes) == 1)
    return min(coprime, key=lambda n: abs(n * _CIRCLE - golden)) * _CIRCLE // lanes
