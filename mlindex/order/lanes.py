"""How many lanes a partition has, and how a step's slots are laid over them.

Neither depends on the number of ranks. Yet whatever that number, a rank's slots fall on the same
few lanes at every step, so the ranks do not read each other's runs.
"""

import math
from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mlindex.order.hashing import Ints

# With more slots than this on a lane, ranks with small batches would all read the same runs.
_MOST_SLOTS_PER_LANE = 32
# A lane of a clumped partition gives whole clumps, whose records may be alike. So it needs more.
_CLUMP, _MOST_SLOTS_PER_CLUMP, _STEPS_PER_CLUMP = 16, 4, 4


def divide(numbers: Ints, by: int) -> tuple[Ints, Ints]:
    """`np.divmod`, several times faster: NumPy vectorises `//` by a scalar, but not `%`."""
    quotients = numbers // by
    return quotients, numbers - quotients * by


def ascending(numbers: Ints) -> Ints:
    """A stable `argsort` of numbers from 0 up. Narrow ones sort several times faster."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0))).argsort(kind="stable")


class Laning(NamedTuple):
    """A sequence of `size` items, cut into near-equal lanes that take turns."""

    size: int
    lanes: int

    def place_of(self, positions: Ints) -> Ints:
        depth, lane = divide(positions, self.lanes)
        places: Ints = _dealt(self.size, self.lanes)[lane] + depth
        return places

    def position_of(self, places: Ints) -> Ints:
        starts = _dealt(self.size, self.lanes)
        lane = np.searchsorted(starts, places, "right") - 1
        positions: Ints = (places - starts[lane]) * self.lanes + lane
        return positions

    def place_of_rest(self, taken: int, rest: Ints) -> Ints:
        """The places of the items that are left after `taken` positions, counted by `rest`."""
        gone = _dealt(taken, self.lanes)
        lane = np.searchsorted(_dealt(self.size, self.lanes) - gone, rest, "right") - 1
        places: Ints = rest + gone[lane + 1]
        return places

    def rest_of(self, taken: int, places: Ints) -> Ints:
        """The inverse of `place_of_rest`."""
        rest: Ints = places - _dealt(taken, self.lanes)[self.position_of(places) % self.lanes + 1]
        return rest


def widening(columns: int) -> float:
    """How many times larger the runs and chunks of so many columns are, and fewer the lanes.

    Each column of a run costs the same to read and to slice, however short the run is.
    """
    return 1 if columns <= 256 else columns / 200


def choose_lanes(lanes: int, part: int, total: int, batch: int, runs: int) -> int:
    """For a partition that has `part` of the `total` weight of those that share `lanes`."""
    return _nearest(lanes * part, total, batch, runs, -(-batch // _MOST_SLOTS_PER_LANE))


def choose_pooled_lanes(lanes: int, part: int, total: int, batch: int, runs: int) -> int:
    """`choose_lanes`, where sources share a step. It is their sum that fits the batch.

    Each step then holds nearly the same lanes, and few of those move from one rank to the next.
    """
    shared = choose_lanes(lanes, 1, 1, batch, lanes)
    own = min((2 * shared * part + total) // (2 * total), max(batch, runs))
    return max(own, -(-batch // _MOST_SLOTS_PER_LANE))


def choose_clumped_lanes(lanes: int, part: int, total: int, batch: int, rows: int) -> int:
    """`choose_lanes`, where `total` is the weight of the clumped partitions."""
    shared, fewest = max(2 * lanes, _STEPS_PER_CLUMP * batch), -(-batch // _MOST_SLOTS_PER_CLUMP)
    return _nearest(shared * part, total, batch, rows // _CLUMP, fewest)


def _nearest(numerator: int, denominator: int, batch: int, runs: int, fewest: int) -> int:
    """The divisor or multiple of the global batch size that is the smallest factor from a target.

    The target is `numerator / denominator`, as Fractions would slow a long curriculum down.
    """
    # With more lanes than runs, a step that spans only some lanes would draw on few runs.
    numerator = max(fewest * denominator, min(numerator, max(batch, runs) * denominator))
    whole = numerator // denominator
    if whole >= batch:
        below = whole // batch * batch
        above = below + batch
    else:
        divisors = _divisors(batch)
        place = bisect_right(divisors, whole)
        below, above = divisors[place - 1], divisors[place]
    is_nearer = numerator**2 <= below * above * denominator**2
    lanes = below if below >= fewest and is_nearer else above
    # A size with no divisor nearby, such as a prime, is not shared by many ranks anyway.
    return lanes if lanes * denominator <= 4 * numerator else -(-numerator // denominator)


def slot_offsets(slots: Ints, batch: int, lanes: int) -> Ints:
    """Each slot's position among the `batch` positions of its step."""
    if lanes >= batch or batch % lanes:
        return slots
    lane, depth = divide(slots, batch // lanes)
    return depth * lanes + lane


def _dealt(count: int, lanes: int) -> Ints:
    """Of `count` items dealt to the lanes in turn, how many go before each lane, and then all."""
    numbers = np.arange(lanes + 1)
    before: Ints = numbers * (count // lanes) + np.minimum(numbers, count % lanes)
    return before


@lru_cache(maxsize=1024)
def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
