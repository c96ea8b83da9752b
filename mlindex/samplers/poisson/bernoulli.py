"""A subset of range(n) that holds each item independently, at a cost that follows its size."""

import math
import os
from collections.abc import Callable

import numpy as np

from mlindex.order.hashing import Ints, Keys, hashed

Words = Callable[[int], Keys]  # Gives that many new uniform 64-bit words.

# From here on a coin for every item is as quick, and such a rate is a whole multiple of 2^-64.
_DENSE_RATE = 1 / 8
_BELOW_ONE = 1 - 2.0**-53


def secret_words(count: int) -> Keys:
    """Every bit is the operating system's. No generator is seeded, so none can be recovered."""
    return np.frombuffer(os.urandom(8 * count), np.uint64)


def keyed_words(key: int) -> Words:
    used = 0

    def words(count: int) -> Keys:
        nonlocal used
        used += count
        return hashed(key, np.arange(used - count, used))

    return words


def subset(size: int, rate: float, words: Words) -> Ints:
    """The chosen items, in rising order."""
    if rate >= _DENSE_RATE:
        return np.flatnonzero(words(size) <= np.uint64(int(rate * 2**64) - 1))
    # Throw a Poisson number of darts at the items. Their hits are then independent Poisson counts,
    # and with a mean of -log(1 - rate) each is above 0 with probability `rate`. Floats decide only
    # the number of darts, so their rounding can favour no item, however many there are.
    darts = _poisson(-math.log1p(-rate) * size, words)
    hits = np.sort(_uniform(darts, size, words))
    return hits[np.diff(hits, prepend=-1) > 0]


def _poisson(mean: float, words: Words) -> int:
    """The number of arrivals before time `mean`, with exponential waits between them."""
    count = 0
    while mean > 0:
        # Short waits decide a small mean, and in this form they keep all 64 bits.
        uniform = np.minimum(words(int(mean + math.sqrt(mean)) + 1) * 2.0**-64, _BELOW_ONE)
        arrivals = np.cumsum(-np.log1p(-uniform))
        count += int(np.searchsorted(arrivals, mean))
        mean -= float(arrivals[-1])
    return count


def _uniform(count: int, size: int, words: Words) -> Ints:
    """Numbers below `size`. Words past its last whole multiple would favour the small ones."""
    kept = np.empty(0, np.uint64)
    while len(kept) < count:
        drawn = words(count - len(kept))
        kept = np.concatenate([kept, drawn[drawn <= np.uint64(2**64 - 2**64 % size - 1)]])
    return (kept % np.uint64(max(size, 1))).astype(np.int64)
