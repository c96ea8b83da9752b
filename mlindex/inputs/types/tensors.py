"""Tensor columns, which Arrow and Ray keep flat, as lists of lists of fixed sizes."""

import json
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import int_array

_RAY_NAMES = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")


class Tensor(NamedTuple):
    """Values lie in row-major order of `shape`, and are meant transposed by `axes`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def nested_type(self, item: pa.DataType) -> pa.DataType:
        for axis in reversed(self.axes):
            item = pa.list_(item, self.shape[axis])
        return item

    def nested(self, flat: pa.Array) -> pa.Array:
        """`flat`, which has one list of values for each tensor."""
        rows, size = len(flat), math.prod(self.shape)
        flat = flat.cast(pa.list_(flat.type.value_type, size))
        values = flat.values.slice(flat.offset * size, rows * size)
        if self.axes != tuple(sorted(self.axes)):
            order = np.arange(size).reshape(self.shape).transpose(self.axes).ravel()
            values = values.take(int_array((size * np.arange(rows)[:, None] + order).ravel()))
        outer, *inner = (self.shape[axis] for axis in self.axes)
        for length in reversed(inner):
            values = pa.FixedSizeListArray.from_arrays(values, length)
        return pa.FixedSizeListArray.from_arrays(values, outer, mask=flat.is_null())


def tensor_of(field: pa.Field) -> Tensor | None:
    """The field's tensors, if it holds some of one shape that is known and not empty."""
    kind, metadata = field.type, field.metadata or {}
    axes = None
    if isinstance(kind, pa.FixedShapeTensorType):
        shape, axes = kind.shape, kind.permutation
    elif getattr(kind, "extension_name", None) in _RAY_NAMES:
        shape = kind.shape
    elif is_unregistered_tensor(field):
        try:
            shape = json.loads(metadata.get(b"ARROW:extension:metadata", b""))
        except ValueError:  # Ray can also pickle the shape, which is not safe to load.
            return None
    else:
        return None
    if not isinstance(shape, list | tuple) or not all(type(n) is int and n > 0 for n in shape):
        return None
    return Tensor(tuple(shape), tuple(axes or range(len(shape)))) if shape else None


def is_unregistered_tensor(field: pa.Field) -> bool:
    """Whether a field has Ray's type, in a process that has not imported Ray."""
    name = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    return name.decode(errors="replace") in _RAY_NAMES


def is_stored_flat(kind: pa.DataType, stored: pa.DataType) -> bool:
    """Whether a source holds tensors of this nested type as flat lists, as older indexes do."""
    item, size = _item_and_size(kind)
    nested = pa.types.is_fixed_size_list(kind) and kind.value_type != item
    return bool(nested and stored in (pa.list_(item, size), pa.list_(item)))


def _item_and_size(kind: pa.DataType) -> tuple[pa.DataType, int]:
    size = 1
    while pa.types.is_fixed_size_list(kind):
        size, kind = size * kind.list_size, kind.value_type
    return kind, size


def flattened(array: pa.Array) -> pa.Array:
    """Nested fixed-size lists as one."""
    values = array
    while pa.types.is_fixed_size_list(values.type):
        size = values.type.list_size
        values = values.values.slice(values.offset * size, len(values) * size)
    size = _item_and_size(array.type)[1]
    return pa.FixedSizeListArray.from_arrays(values, size, mask=array.is_null())
