"""Records made to fit the schema of their source: those of an input, and those already stored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.pieces import Columns, Piece
from mlindex.errors import ManifestError, MlindexError
from mlindex.index.arrays import strings
from mlindex.inputs.base.manifest import changed
from mlindex.inputs.types import cells
from mlindex.inputs.types.shapes import to_json


@dataclass(frozen=True)
class FittedPiece:
    """A piece of the input `name`, with the fields of `schema`.

    `columns` is the input's name for each field. Typed columns in `forced` are converted as the
    option `types` asks. `constants` have the text and the type of columns that are the same in
    every row.
    """

    piece: Piece
    name: str = field(compare=False)
    schema: pa.Schema
    columns: Mapping[str, str]
    forced: frozenset[str]
    constants: Mapping[str, tuple[str, pa.DataType]]

    @property
    def rows(self) -> int:
        return self.piece.rows

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        wanted, rows = set(columns or ()), 0
        fields = [field for field in self.schema if field.name in wanted]
        schema = pa.schema(fields) if fields else self.schema
        names, types = [self.columns[name] for name in schema.names], schema.types
        for batch in self.piece.read(names):
            if (rows := rows + batch.num_rows) > self.rows:
                break
            if batch.num_rows:
                arrays = list(map(partial(self._fit, batch), names, types))
                yield pa.record_batch(arrays, schema=schema)
        if rows != self.rows:
            raise changed(self.name)

    def check(self) -> None:
        """Raise now if some value does not fit."""
        for _ in self.read():
            pass

    def _column(self, batch: pa.RecordBatch, column: str) -> pa.Array:
        if column in self.constants:
            text, kind = self.constants[column]
            return pa.repeat(cells.convert(strings([text.encode()]), kind)[0], batch.num_rows)
        index = batch.schema.get_field_index(column)
        return batch.column(index) if index >= 0 else pa.nulls(batch.num_rows)

    def _fit(self, batch: pa.RecordBatch, column: str, to: pa.DataType) -> pa.Array:
        try:
            array = self._column(batch, column)
            if array.type == to:
                return array
            if array.null_count == len(array):
                return pa.nulls(len(array), to)
            if is_stored_flat(array.type, to):
                array = _flattened(array)
            if array.type == pa.date32() and to == pa.int64():
                array = array.view(pa.int32())
            if column in self.forced and array.type == pa.string():
                values = cells.parsed(array, to)
                return to_json(column, values) if to == pa.json_() else pa.array(values, to)
            return to_json(column, array.to_pylist()) if to == pa.json_() else array.cast(to)
        except MlindexError:
            raise
        except (pa.ArrowException, ValueError) as error:
            raise ManifestError(
                f"{self.name}: the field {column!r} does not fit the type {to}: {error}"
            ) from None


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


def _flattened(array: pa.Array) -> pa.Array:
    """Nested fixed-size lists as one."""
    values = array
    while pa.types.is_fixed_size_list(values.type):
        size = values.type.list_size
        values = values.values.slice(values.offset * size, len(values) * size)
    size = _item_and_size(array.type)[1]
    return pa.FixedSizeListArray.from_arrays(values, size, mask=array.is_null())
