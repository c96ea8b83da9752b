"""Types that no value has shown yet, as of a field that is always null or always `[]`.

In an open type, Arrow's null type stands for each unknown part. An index stores text there, and an
append may settle the part as something else.
"""

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.errors import ManifestError
from mlindex.inputs.types.shapes import to_json


def as_stored(kind: pa.DataType) -> pa.DataType:
    """The type with text for its unknown parts."""
    if pa.types.is_list(kind):
        return pa.list_(as_stored(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, as_stored(field.type)) for field in kind])
    return pa.string() if kind == pa.null() else kind


def completed(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """`kind`, with its unknown parts taken from `other`."""
    if kind == pa.null() or (kind == pa.list_(pa.null()) and other == pa.json_()):
        return other
    if pa.types.is_list(kind) and (pa.types.is_list(other) or pa.types.is_fixed_size_list(other)):
        return pa.list_(completed(kind.value_type, other.value_type))
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        others = {field.name: field.type for field in other}
        return pa.struct([(f.name, completed(f.type, others.get(f.name, f.type))) for f in kind])
    return kind


def reopened(kind: pa.DataType, shown: pa.DataType) -> pa.DataType:
    """`kind`, with the parts unknown that are so in `shown`."""
    if pa.types.is_list(kind) and pa.types.is_list(shown):
        return pa.list_(reopened(kind.value_type, shown.value_type))
    if pa.types.is_struct(kind) and pa.types.is_struct(shown):
        parts = {field.name: field.type for field in shown}
        return pa.struct([(f.name, reopened(f.type, parts.get(f.name, f.type))) for f in kind])
    return shown if shown == pa.null() else kind


def retyped(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Stored records, under the `schema` of an append that has settled some of their types."""
    columns = [_retyped(batch[field.name], field) for field in schema]
    return pa.record_batch(columns, schema=schema)


def _retyped(column: pa.Array, field: pa.Field) -> pa.Array:
    if column.type == field.type:
        return column
    # Empty cells of delimited text are "" in a field of text, and null in any other.
    empty = column.type == pa.string() and not pc.max(pc.binary_length(column)).as_py()
    if empty or column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    try:
        values = column.to_pylist()
        if field.type == pa.json_():
            return to_json(field.name, values)
        return pa.array(values, field.type)
    except (pa.ArrowException, ValueError) as error:
        raise ManifestError(
            f"The stored values of {field.name!r} do not fit its new type {field.type}: {error}"
        ) from None
