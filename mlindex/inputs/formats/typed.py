"""The survey of an input that brings its own types: Parquet, Arrow files and tables."""

import datetime

import numpy as np
import pyarrow as pa

from mlindex.errors import ManifestError
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.types.names import usable_names
from mlindex.inputs.types.plain import leaves_of, plain_type
from mlindex.inputs.types.tensors import is_unregistered_tensor, tensor_of

_EPOCH = datetime.date(1970, 1, 1)
_FIRST_DAY, _LAST_DAY = ((day - _EPOCH).days for day in (datetime.date.min, datetime.date.max))
_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}

_TOO_FINE = (
    "times finer than a microsecond. Those are stored, but in a dict they may be cut to "
    "microseconds, which is all that Python's datetime holds"
)
_TOO_FAR = (
    "dates outside the years 1 to 9999. Those are stored, but Python's datetime cannot hold them, "
    "so reading such a record as a dict fails"
)


def typed_manifest(name: str, description: str, schema: pa.Schema) -> Manifest:
    """A manifest, as yet without chunks, for batches that pass through `plain_batches`.

    Every column counts as blank until `look_at` or the caller finds a value in it.
    """
    names, warnings = usable_names(schema.names)
    try:
        columns = dict(zip(names, map(plain_type, schema), strict=True))
    except ValueError as error:
        raise ManifestError(f"{name}: {error}.") from None
    warnings += [
        f"the shape of the tensors in {field.name!r} cannot be read, so they are flat lists"
        for field in schema
        if is_unregistered_tensor(field) and not tensor_of(field)
    ]
    return Manifest(name, description, columns, warnings=warnings, blank=set(names))


def look_at(manifest: Manifest, batch: pa.RecordBatch) -> None:
    """Learn which columns have values, and which have times that Python cannot hold."""
    for (name, kind), column in zip(manifest.columns.items(), batch.columns, strict=True):
        if column.null_count < len(column):
            manifest.blank.discard(name)
        if has_times(kind):
            look_at_times(manifest, name, column)


def has_times(kind: pa.DataType) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_temporal(kind) or any(map(has_times, children))


def look_at_times(manifest: Manifest, name: str, column: pa.Array) -> None:
    for leaf in leaves_of(column):
        leaf = leaf.dictionary if pa.types.is_dictionary(leaf.type) else leaf
        kind = leaf.type
        if not pa.types.is_temporal(kind) or pa.types.is_interval(kind):
            continue
        numbers, unit = time_numbers(leaf), getattr(kind, "unit", "ms")
        days = numbers if kind == pa.date32() else numbers // _PER_DAY[unit]
        if not pa.types.is_duration(kind) and ((days < _FIRST_DAY) | (days > _LAST_DAY)).any():
            manifest.odd_times[name] = _TOO_FAR
        elif unit == "ns" and (numbers % 1000).any():
            manifest.odd_times.setdefault(name, _TOO_FINE)


def time_numbers(times: pa.Array) -> np.ndarray:
    """The counts of units that Arrow stores for the times that are not null."""
    numbers = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    return np.asarray(numbers.drop_null().to_numpy(), np.int64)
