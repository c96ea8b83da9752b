"""Keyed permutations of range(n) that can be read at any place, in either direction."""

import numpy as np
from numpy.typing import ArrayLike

from mlindex.order.hashing import Ints, Keys, hashed

# A Feistel network on fewer bits than this is measurably biased, so small sizes are sorted.
SORTED_UP_TO = 4096

_PLACE_BITS = np.uint64(SORTED_UP_TO - 1)
_ROUNDS = 8


def tables(n: int, keys: ArrayLike) -> Ints:
    """A whole permutation for each key, of shape (keys, n). `n` is at most SORTED_UP_TO."""
    places = np.arange(n, dtype=np.uint64)
    # The place in the low bits breaks ties, which makes this a stable argsort on any sort routine.
    tagged = hashed(np.asarray(keys, np.uint64).reshape(-1, 1), places) & ~_PLACE_BITS | places
    tagged.sort()
    return (tagged & _PLACE_BITS).astype(np.int64)


def permute(places: ArrayLike, n: int, keys: ArrayLike) -> Ints:
    """The values at `places`, under one key or a key for each place."""
    return _apply(places, n, keys, inverse=False)


def unpermute(values: ArrayLike, n: int, keys: ArrayLike) -> Ints:
    """The places that hold `values`."""
    return _apply(values, n, keys, inverse=True)


def _apply(inputs: ArrayLike, n: int, keys: ArrayLike, *, inverse: bool) -> Ints:
    given, each_key = np.broadcast_arrays(np.atleast_1d(inputs), np.asarray(keys, np.uint64))
    if n <= SORTED_UP_TO:
        distinct, which = np.unique(each_key, return_inverse=True)
        table = tables(n, distinct)
        found: Ints = (table.argsort() if inverse else table)[which, given]
        return found
    # The network permutes up to twice as many values. Following a cycle until it is back inside
    # range(n) permutes just those.
    bits = (n - 1).bit_length()
    values = _feistel(given.astype(np.uint64), bits, each_key, inverse)
    outside = np.flatnonzero(values >= np.uint64(n))
    while len(outside):
        values[outside] = _feistel(values[outside], bits, each_key[outside], inverse)
        outside = outside[values[outside] >= np.uint64(n)]
    return values.astype(np.int64)


def _feistel(values: Keys, bits: int, keys: Keys, inverse: bool) -> Keys:
    """Each round changes one half by a hash of the other, so the rounds reversed undo it."""
    low_bits = np.uint64(bits // 2)
    masks = (np.uint64(2 ** (bits // 2) - 1), np.uint64(2 ** (bits - bits // 2) - 1))
    halves = [values & masks[0], values >> low_bits]
    for number in reversed(range(_ROUNDS)) if inverse else range(_ROUNDS):
        side = number % 2
        halves[side] ^= hashed(keys, halves[1 - side] | np.uint64(number << 32)) & masks[side]
    joined: Keys = halves[1] << low_bits | halves[0]
    return joined
