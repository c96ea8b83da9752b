"""Arrow values, made from buffers, copied from batches or viewed as NumPy's.

`pa.array` and `pa.scalar` import pandas where it is installed, which can delay the first batch by
seconds.
"""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

Scalar = TypeVar("Scalar", bound=np.generic)
Ints = NDArray[np.integer[Any]]


# What is read lives here. Arrow's default pool keeps spare pages for each thread and each size of
# buffer, which took a third more memory for a sampler's runs.
POOL = pa.system_memory_pool()
# Blocks of megabytes that come and go live here. In the system's pool they left holes that took
# twice as much again.
LARGE_BLOCK_POOL = pa.default_memory_pool()


def take(data: Any, rows: ArrayLike, pool: pa.MemoryPool = POOL) -> Any:
    """Some `rows` of a batch or an array. Users' fields need this, and not Arrow's own method."""
    return pc.call_function("take", [selectable(data), int_array(rows)], memory_pool=pool)


def filtered(data: Any, mask: pa.Array) -> Any:
    """As `take`, for the rows in which `mask` is true."""
    return selectable(data).filter(mask)


def selectable(data: Any) -> Any:
    """A batch or an array, copied if Arrow's own `take` and `filter` would misread it."""
    if isinstance(data, pa.Array):
        return pa.concat_arrays([data]) if _is_misread(data) else data
    nested = (data[at] for at, kind in enumerate(data.schema.types) if not _is_flat(kind))
    return pa.concat_batches([data]) if any(map(_is_misread, nested)) else data


def _is_misread(array: pa.Array) -> bool:
    """Whether it has a slice of fixed-size lists of fixed-size lists, such as matrices.

    From those, Arrow's `take` and `filter` give other rows, or memory past the end (as of 27.0).
    """
    kind, is_fixed = array.type, pa.types.is_fixed_size_list
    if isinstance(kind, pa.BaseExtensionType):
        return _is_misread(array.storage)
    if pa.types.is_struct(kind) or pa.types.is_union(kind):
        return any(_is_misread(array.field(at)) for at in range(kind.num_fields))
    if is_fixed(kind) and is_fixed(kind.value_type) and (array.offset or array.values.offset):
        return True
    return not _is_flat(kind) and _is_misread(array.values)


def _is_flat(kind: pa.DataType) -> bool:
    return not getattr(kind, "storage_type", kind).num_fields


def join(batches: Sequence[pa.RecordBatch], pool: pa.MemoryPool = POOL) -> pa.RecordBatch:
    """The batches as one. A lone batch is not copied."""
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches, memory_pool=pool)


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


def named(codes: ArrayLike, names: Sequence[str]) -> pa.Array:
    """`names[code]` for each of `codes`."""
    return strings([name.encode() for name in names]).take(int_array(codes))


def positions(text: Ints, wanted: bytes) -> Ints:
    """Where any of the `wanted` bytes is."""
    marked = text == wanted[0]
    for byte in wanted[1:]:
        marked |= text == byte
    return np.flatnonzero(marked)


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


def as_numpy(column: pa.Array, dtype: type[Scalar]) -> NDArray[Scalar]:
    """The values, with anything under a null. Arrow's own `to_numpy` would import pandas."""
    size = np.dtype(dtype).itemsize
    return np.frombuffer(column.buffers()[1] or b"", dtype, len(column), size * column.offset)


def bool_array(flags: NDArray[np.bool_]) -> pa.Array:
    bits = pa.py_buffer(np.packbits(flags, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, bits])


def true_flags(mask: pa.Array) -> NDArray[np.bool_]:
    """Where `mask` is true, and not false or null."""
    mask = pc.and_kleene(mask, mask.is_valid()) if mask.null_count else mask
    return as_numpy(mask.cast(pa.uint8()), np.bool_)


def is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def lengths_of(column: pa.Array) -> pa.Array | None:
    """Each value's number of characters or items, or None for a type that has no length."""
    kind = column.type
    if pa.types.is_string(kind):
        return pc.binary_length(column) if _is_ascii(column) else pc.utf8_length(column)
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pc.list_value_length(column)
    if isinstance(kind, pa.JsonType):
        return pa.array(map(_json_length, column.storage.to_pylist()), pa.int32())
    return None


def _is_ascii(texts: pa.Array) -> bool:
    if not len(texts):
        return True
    start, stop = offsets_of(texts)[[0, -1]]
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    return bool(data[start:stop].max(initial=0) < 128)


def _json_length(text: str | None) -> int | None:
    try:
        return len(json.loads(text or "null"))
    except (TypeError, ValueError, RecursionError):  # Null, a number, or not JSON after all.
        return None


def with_column(batch: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    """`batch` with the field `name` replaced, or else added last."""
    at = batch.schema.get_field_index(name)
    return batch.append_column(name, column) if at < 0 else batch.set_column(at, name, column)


def _over(data: bytes, offsets: Ints) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)
