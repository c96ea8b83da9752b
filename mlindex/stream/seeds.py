"""The `__seed__` of each draw of a record."""

import numpy as np

from mlindex.order.hashing import Ints, derive_key, hashed
from mlindex.order.phase import PartitionName


def seeds(seed: int, name: PartitionName, passes: Ints, rows: Ints) -> Ints:
    """A seed for each of `rows`, which count as their `passes` do.

    They have 32 bits, which is the most that `numpy.random.seed` takes.
    """
    keys = hashed(derive_key(seed, "seeds", *name), passes)
    return (hashed(keys, rows) >> np.uint64(32)).astype(np.int64)
