"""The pieces of an input, made to fit the schema of its source."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.pieces import Columns, Piece
from mlindex.errors import ManifestError, MlindexError
from mlindex.index.arrays import strings
from mlindex.inputs.base.manifest import changed
from mlindex.inputs.types import cells
from mlindex.inputs.types.cells import ARROW_TYPES
from mlindex.inputs.types.shapes import to_json
from mlindex.inputs.types.tensors import flattened, is_stored_flat


@dataclass(frozen=True)
class Fitting:
    """How an input's columns become the source's fields.

    `columns` is the input's name for each field of `schema`. Typed columns in `forced` are
    converted as the option `types` asks. `constants` have the text and the type of columns that
    are the same in every row. `name` is the input's, for errors.
    """

    name: str = field(compare=False)
    schema: pa.Schema
    columns: tuple[str, ...]
    forced: frozenset[str]
    constants: Mapping[str, tuple[str, pa.DataType]]

    def only(self, names: Sequence[str]) -> "Fitting":
        places = [index for index, name in enumerate(self.schema.names) if name in names]
        if not places:
            return self
        schema = pa.schema(map(self.schema.field, places))
        return replace(self, schema=schema, columns=tuple(self.columns[i] for i in places))


@dataclass(frozen=True)
class FittedPiece:
    piece: Piece
    fitting: Fitting

    @property
    def rows(self) -> int:
        return self.piece.rows

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        fitting, rows = self.fitting.only(columns) if columns else self.fitting, 0
        for batch in self.piece.read(fitting.columns):
            if (rows := rows + batch.num_rows) > self.rows:
                break
            if batch.num_rows:
                named = zip(fitting.columns, fitting.schema.types, strict=True)
                arrays = [self._fit(batch, column, kind) for column, kind in named]
                yield pa.record_batch(arrays, schema=fitting.schema)
        if rows != self.rows:
            raise changed(fitting.name)

    def check(self) -> None:
        """Raise now if some value does not fit."""
        for _ in self.read():
            pass

    def _column(self, batch: pa.RecordBatch, column: str) -> pa.Array:
        if column in self.fitting.constants:
            text, kind = self.fitting.constants[column]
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
                array = flattened(array)
            if array.type == pa.date32() and to == pa.int64():
                array = array.view(pa.int32())
            if column in self.fitting.forced and array.type == pa.string():
                kind = next(kind for kind, known in ARROW_TYPES.items() if known == to)
                values = [cells.parse(cell or "", kind) for cell in array.to_pylist()]
                return to_json(column, values) if kind == "json" else pa.array(values, to)
            return to_json(column, array.to_pylist()) if to == pa.json_() else array.cast(to)
        except MlindexError:
            raise
        except (pa.ArrowException, ValueError) as error:
            raise ManifestError(
                f"{self.fitting.name}: the field {column!r} does not fit the type {to}: {error}"
            ) from None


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
