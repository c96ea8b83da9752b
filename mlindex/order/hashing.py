"""Keys, and the 64-bit hash that every random choice comes from."""

import hashlib
import json
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = NDArray[np.uint64]

# SplitMix64's constants.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


@lru_cache(maxsize=16_384, typed=True)
def derive_key(*parts: int | str | None) -> int:
    """A 64-bit key for `parts`. Unlike a sum, it never gives (0, 1) the stream of (1, 0)."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def hashed(keys: ArrayLike, counters: ArrayLike) -> Keys:
    """Value number `counters` of the streams `keys`, broadcast, with at least one dimension."""
    x: Keys = np.atleast_1d(counters).astype(np.uint64) * _GAMMA + np.asarray(keys, np.uint64)
    for shift, multiplier in _ROUNDS:
        x ^= x >> np.uint64(shift)
        x *= np.uint64(multiplier)
    x ^= x >> np.uint64(31)
    return x
