"""Arrow values, made from buffers or copied from batches.

`pa.array` and `pa.scalar` import pandas where it is installed, which can delay the first batch by
seconds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.integer[Any]]


# What is read lives here. Arrow's default pool keeps spare pages for each thread and each size of
# buffer, which took a third more memory for a sampler's runs.
POOL = pa.system_memory_pool()
# Blocks of megabytes that come and go live here. In the system's pool they left holes that took
# twice as much again.
LARGE_BLOCK_POOL = pa.default_memory_pool()


def take(batch: pa.RecordBatch, rows: ArrayLike) -> pa.RecordBatch:
    return pc.call_function("take", [batch, int_array(rows)], memory_pool=POOL)


def join(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """The batches as one. A lone batch is not copied."""
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches, memory_pool=POOL)


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def inverse(permutation: NDArray[np.int64]) -> NDArray[np.int64]:
    places = np.empty_like(permutation)
    places[permutation] = np.arange(len(permutation))
    return places


def int_array(values: ArrayLike) -> pa.Array:
    numbers = np.ascontiguousarray(values, np.int64)
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def text_scalar(text: str) -> pa.Scalar:
    return strings([text.encode()])[0]


def strings(values: Sequence[bytes]) -> pa.Array:
    """Values that are known to be UTF-8."""
    offsets = np.zeros(len(values) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, values), np.int32, len(values)), out=offsets[1:])
    return _over(b"".join(values), offsets)


def substrings(data: bytes, starts: Ints, ends: Ints) -> pa.Array:
    """`data[start:end]` for each of one or more ranges, which ascend and do not overlap."""
    offsets = np.empty(2 * len(starts), np.int32)
    offsets[0::2], offsets[1::2] = starts, ends
    return every(_over(data, offsets), 0, 2)


def every(array: pa.Array, start: int, step: int) -> pa.Array:
    """`array[start::step]`."""
    rows = np.arange(start, len(array), step, dtype=np.int32)
    return array.take(pa.Array.from_buffers(pa.int32(), len(rows), [None, pa.py_buffer(rows)]))


def offsets_of(array: pa.Array) -> Ints:
    """Where each of a string or list array's values begins, and where the last one ends."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def _over(data: bytes, offsets: Ints) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)
