"""Pieces that change another piece's batches as they are read, and keep its rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mlindex.engine.pieces import Columns, Piece, read_pieces, without
from mlindex.errors import ManifestError
from mlindex.index.arrays import int_array, text_scalar, with_column
from mlindex.index.records import ROW


class Step(ABC):
    """Turns a batch into one of as many rows. It is a frozen dataclass, as it is part of a key."""

    @abstractmethod
    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch: ...

    def narrowed(self, columns: Columns) -> tuple[Columns, "Step | None"]:
        """The fields to read, and the step to run on them, if only `columns` are wanted."""
        return None, self


@dataclass(frozen=True)
class SetField(Step):
    """Adds or replaces the field `name`, for which it needs only `fields`."""

    name: str
    fields: tuple[str, ...]

    @abstractmethod
    def values(self, batch: pa.RecordBatch) -> pa.Array: ...

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return with_column(batch, self.name, self.values(batch))

    def narrowed(self, columns: Columns) -> tuple[Columns, Step | None]:
        if columns is None:
            return None, self
        if self.name not in columns:
            return columns, None
        others = (one for one in columns if one != self.name)
        return list(dict.fromkeys([*others, *self.fields])), self


@dataclass(frozen=True)
class Constant(SetField):
    text: str

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        return pa.repeat(text_scalar(self.text), len(batch))


@dataclass(frozen=True)
class CopyField(SetField):
    def values(self, batch: pa.RecordBatch) -> pa.Array:
        return batch[self.fields[0]]


@dataclass(frozen=True)
class Select(Step):
    """Keeps `fields`, in that order, and calls them `names`."""

    fields: tuple[str, ...]
    names: tuple[str, ...]

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        kept = batch.select(self.fields)
        if self.names == self.fields:
            return kept
        named = [field.with_name(name) for field, name in zip(kept.schema, self.names, strict=True)]
        return pa.record_batch(kept.columns, schema=pa.schema(named))

    def narrowed(self, columns: Columns) -> tuple[Columns, Step]:
        if columns is None:
            return self.fields, self
        olds = dict(zip(self.names, self.fields, strict=True))
        fields = tuple(olds[name] for name in columns)
        return fields, Select(fields, tuple(columns))


@dataclass(frozen=True)
class Cast(Step):
    """Gives records the fields of `schema`, with its types. One that they lack is null."""

    schema: pa.Schema

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns, names = [], set(batch.schema.names)
        for field in self.schema:
            column = batch[field.name] if field.name in names else pa.nulls(len(batch), field.type)
            columns.append(cast(column, field))
        return pa.record_batch(columns, schema=self.schema)


def cast(column: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return column if column.type == field.type else column.cast(field.type)
    except pa.ArrowException as error:
        raise ManifestError(
            f"The field {field.name!r} holds {column.type}, which does not fit the type "
            f"{field.type}: {error}"
        ) from None


@dataclass(frozen=True)
class Mapped:
    piece: Piece
    step: Step

    @property
    def rows(self) -> int:
        return self.piece.rows

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        fields, step = self.step.narrowed(columns)
        batches = read_pieces([self.piece], fields)
        return map(step, batches) if step else batches


@dataclass(frozen=True)
class Chain:
    """Consecutive pieces as one. With `first_row`, the field ROW numbers its records from that.

    With `fields`, it is read for those alone.
    """

    pieces: Sequence[Piece]
    first_row: int | None = None
    fields: Columns = None

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def only(self, fields: Sequence[str]) -> "Chain":
        return replace(self, fields=tuple(dict.fromkeys(fields)))

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        columns, row = self.fields if columns is None else columns, self.first_row
        if row is None:
            yield from read_pieces(self.pieces, columns)
            return
        for batch in read_pieces(self.pieces, without(columns, ROW)):
            yield with_column(batch, ROW, int_array(np.arange(row, row + len(batch))))
            row += len(batch)
