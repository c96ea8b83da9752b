"""Arrow's many types and names as those that an index stores, in batches of bounded size."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.index.arrays import int_array, offsets_of
from mlindex.inputs.types.shapes import MAX_DEPTH, TOO_DEEP

BATCH_ROWS = 32_768

_BATCH_BYTES = 4 << 20
_COLUMN_BYTES = 16 << 10
_MOST_BATCH_BYTES = 64 << 20

_RAY_NAMES = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")

RESERVED = (
    *("__source__", "__row__", "__bucket__", "__padding__", "__bytes__", "__seed__"),  # Samplers'.
    # The builder adds these to records on their way.
    *("__split__", "__marked__", "__low__", "__listed__", "__origin__", "__asker__", "__fault__"),
    *("__weight__", "__unique__", "__own__", "__first__", "__held_out_key__", "__training_key__"),
)


def batch_bytes(columns: int) -> int:
    """How large a batch should be. Each of its columns has a cost, so wide ones are larger."""
    return min(max(_BATCH_BYTES, columns * _COLUMN_BYTES), _MOST_BATCH_BYTES)


def plain_batches(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """A batch in slices of bounded size, with usable names and the plainest types."""
    names, fields = usable_names(batch.schema.names)[0], list(batch.schema)
    types = [plain_type(field) for field in fields]
    for part in _slices(batch, batch_bytes(len(fields))):
        yield pa.record_batch(list(map(_plain, part.columns, fields, types)), names)


def plain_type(field: pa.Field | pa.DataType, depth: int = 1) -> pa.DataType:
    """The type without dictionaries, views, run ends, large offsets, extensions or metadata."""
    field = field if isinstance(field, pa.Field) else pa.field("", field)
    types, kind = pa.types, field.type
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if types.is_primitive(kind) or kind == pa.string():
        return kind
    if isinstance(kind, pa.JsonType) and depth == 1:
        return pa.json_()
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if tensor := tensor_of(field):
        item = getattr(kind, "storage_type", kind).value_type
        return tensor.nested_type(plain_type(item, depth + len(tensor.shape)))
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type, depth)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type, depth)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_struct(kind):
        return pa.struct([(member.name, plain_type(member, depth + 1)) for member in kind])
    if types.is_map(kind):
        return pa.map_(*(plain_type(t, depth + 1) for t in (kind.key_type, kind.item_type)))
    if types.is_union(kind):
        raise ValueError(f"the type {kind} is not supported")
    if types.is_nested(kind):
        size = kind.list_size if types.is_fixed_size_list(kind) else -1
        return pa.list_(plain_type(kind.value_field, depth + 1), size)
    return kind


def paths_type(kind: pa.DataType) -> pa.DataType | None:
    """What bytes, the Hub's `struct<bytes, path>`, or lists of those become."""
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        items = paths_type(kind.value_type)
        return None if items is None else pa.list_(items)
    is_hubs = pa.types.is_struct(kind) and set(kind.names) - {"path"} == {"bytes"}
    return pa.string() if is_hubs or pa.types.is_binary(kind) else None


def plain_size(data: pa.Table | pa.RecordBatch) -> int:
    """About how many bytes the data takes in plain types, where a repeated value is written out."""
    batches = data.to_batches() if isinstance(data, pa.Table) else [data]
    return sum(_size(column) for batch in batches for column in batch.columns)


def leaves_of(array: pa.Array) -> Iterator[pa.Array]:
    """The arrays inside lists, maps and structs, or else the array itself."""
    types, kind = pa.types, array.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from leaves_of(array.storage)
    elif types.is_struct(kind):
        for member in array.flatten():
            yield from leaves_of(member)
    elif types.is_map(kind):
        start, stop = offsets_of(array)[[0, -1]].tolist() if len(array) else (0, 0)
        yield from leaves_of(array.values[start:stop])
    elif hasattr(kind, "value_field"):
        yield from leaves_of(array.flatten())
    else:
        yield array


def value_sizes(array: pa.Array) -> np.ndarray:
    """The bytes of each value of a leaf: exact for text and bytes, and otherwise their mean."""
    types, kind = pa.types, array.type
    if not len(array):
        return np.zeros(0, np.int64)
    if types.is_string_view(kind) or types.is_binary_view(kind):
        # Each view begins with its length. Arrow's `nbytes` crashes on views before version 25.
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return views[::4].clip(0)
    if kind in (pa.string(), pa.binary()):
        return np.diff(offsets_of(array))
    if kind in (pa.large_string(), pa.large_binary()):
        offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
        return np.diff(offsets)
    return np.full(len(array), _size(array) // len(array))


def _size(array: pa.Array) -> int:
    types, size = pa.types, 0
    for leaf in leaves_of(array):
        kind = leaf.type
        if types.is_dictionary(kind):
            size += int(value_sizes(leaf.dictionary)[leaf.indices.drop_null().to_numpy()].sum())
            size += 4 * len(leaf)
        elif types.is_run_end_encoded(kind):
            size += len(leaf) * int(value_sizes(leaf.values).max(initial=0) + 4)
        elif types.is_string_view(kind) or types.is_binary_view(kind):
            size += int(value_sizes(leaf).sum()) + 4 * len(leaf)
        else:
            size += leaf.nbytes
    return size


def _slices(batch: pa.RecordBatch, limit: int) -> Iterator[pa.RecordBatch]:
    rows, size = batch.num_rows, plain_size(batch)
    if rows <= 1 or (rows <= BATCH_ROWS and size <= 2 * limit):
        yield from [batch] if rows else []
        return
    step = min(max(limit * rows // max(size, 1), 1), BATCH_ROWS)
    for start in range(0, rows, step):  # The large rows may all lie in one of these.
        yield from _slices(batch.slice(start, step), limit)


def _plain(array: pa.Array, field: pa.Field, to: pa.DataType) -> pa.Array:
    if array.type == to and not to.num_fields:
        return array
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    if isinstance(array, pa.ExtensionArray) and array.type != to:
        array = array.storage
    if tensor := tensor_of(field):
        array = tensor.nested(array)
    elif _holds_tensors(array.type):
        array = _with_plain_children(array)
    if "list_view" not in str(array.type):  # Arrow's cast of these makes invalid offsets.
        with contextlib.suppress(pa.ArrowNotImplementedError):
            return array.cast(to)
    return pa.array(array.to_pylist(), to)


def _holds_tensors(kind: pa.DataType) -> bool:
    children = map(kind.field, range(kind.num_fields))
    return any(tensor_of(child) or _holds_tensors(child.type) for child in children)


def _with_plain_children(array: pa.Array) -> pa.Array:
    kind, mask = array.type, array.is_null()
    if pa.types.is_struct(kind):
        members = [_plain(array.field(i), f, plain_type(f, 2)) for i, f in enumerate(kind)]
        return pa.StructArray.from_arrays(members, [field.name for field in kind], mask=mask)
    field = kind.field(0)
    array = array.view(pa.list_(field)) if pa.types.is_map(kind) else array
    items = _plain(array.flatten(), field, plain_type(field, 2))
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    offsets = np.concatenate(([0], lengths.cumsum()))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), items, mask=mask)


class Tensor(NamedTuple):
    """A type that Arrow and Ray keep flat, and an index as lists of lists of fixed sizes.

    Values lie in row-major order of `shape`, and are meant transposed by `axes`.
    """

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


def usable_names(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Names with the empty, repeated and reserved ones replaced, and a note for each of those."""
    taken, usable, notes = set(names), dict[str, None](), []
    for position, name in enumerate(names):
        new = name
        if not name or name in RESERVED or name in usable:
            new = stem = name.strip("_") if name in RESERVED else name or f"f{position}"
            number = 1
            while new in taken:
                new = f"{stem}_{(number := number + 1)}"
            taken.add(new)
            notes.append(renaming(name, new, position))
        usable[new] = None
    return list(usable), notes


def renaming(name: str, new: str, position: int) -> str:
    """Why `usable_names` changed a name."""
    why = "is reserved" if name in RESERVED else "is repeated" if name else "is empty"
    return f"the name {name!r} {why}, so field {position + 1} is called {new!r}"
