"""A source's records between two stages, as pieces that apply the earlier stages when read."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from mlindex.builder.annotations import Annotations
from mlindex.builder.leaves import record_bytes
from mlindex.builder.running import Work
from mlindex.builder.spills import Tally, keyed, with_keys
from mlindex.builder.tasks import grouped, key_of, read_pieces
from mlindex.builder.values import Pair
from mlindex.engine.pieces import Piece
from mlindex.errors import ArgumentError, ManifestError, unknown
from mlindex.index.arrays import empty_batch
from mlindex.inputs import retyped
from mlindex.wording import option

_MANY_ROWS = 1 << 20  # Python gets through fewer before processes would have started.


class Step(Protocol):
    """Turns a batch into one of as many rows. Steps with one `repr` do the same."""

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch: ...

    def origins(self, names: Sequence[str]) -> Sequence[str] | None:
        """The fields that it passes on as `names`, or None if it works out any of those."""


def only(piece: Piece, names: Sequence[str]) -> Piece:
    """A piece with at least the fields `names`, which is cheaper to read if `piece` allows."""
    return piece.only(names) if hasattr(piece, "only") else piece


@dataclass(frozen=True)
class Mapped:
    piece: Piece
    step: Step

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def key(self) -> str:
        return key_of(self.piece.key, self.step)

    def read(self) -> Iterator[pa.RecordBatch]:
        return map(self.step, read_pieces([self.piece]))

    def only(self, names: Sequence[str]) -> Piece:
        origins = self.step.origins(names)
        if origins is None:
            return self
        return Mapped(only(self.piece, origins), Select(tuple(origins), tuple(names)))


@dataclass(frozen=True)
class Select:
    """Keeps `fields`, in that order, and calls them `names`."""

    fields: tuple[str, ...]
    names: tuple[str, ...]

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        kept = batch.select(self.fields)
        named = [field.with_name(name) for field, name in zip(kept.schema, self.names, strict=True)]
        return pa.record_batch(kept.columns, schema=pa.schema(named)) if named else kept

    def origins(self, names: Sequence[str]) -> Sequence[str]:
        return [self.fields[self.names.index(name)] for name in names]


@dataclass(frozen=True, repr=False)
class Cast:
    """Gives records the order of fields and the types of `schema`."""

    schema: pa.Schema

    def __repr__(self) -> str:
        return f"Cast({self.schema.serialize().to_pybytes()!r})"

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = []
        for field in self.schema:
            column = batch[field.name]
            try:
                columns.append(column if column.type == field.type else column.cast(field.type))
            except pa.ArrowException as error:
                raise ManifestError(
                    f"The field {field.name!r} holds {column.type}, which does not fit the type "
                    f"{field.type}: {error}"
                ) from None
        return pa.record_batch(columns, schema=self.schema)

    def origins(self, names: Sequence[str]) -> None:
        return None


class Retype(Cast):
    """Gives stored records the types that an append has settled."""

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return retyped(batch, self.schema)


@dataclass(frozen=True)
class Share:
    """Consecutive pieces for one task. The first record is row `first_row` of the source."""

    pieces: Sequence[Piece]
    first_row: int

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def key(self) -> str:
        return key_of([piece.key for piece in self.pieces], self.first_row)

    def read(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each batch after its first row's number."""
        row = self.first_row
        for batch in read_pieces(self.pieces):
            yield row, batch
            row += batch.num_rows

    def only(self, names: Sequence[str]) -> "Share":
        return replace(self, pieces=[only(piece, names) for piece in self.pieces])


@dataclass(frozen=True)
class Records:
    """A stage keeps the pieces and their rows one for one, so callers can tell them apart by place.

    `size` is a record's bytes, roughly. `costly` records should be read only once.
    """

    schema: pa.Schema
    pieces: Sequence[Piece]
    size: float = 0
    costly: bool = False

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def many(self) -> bool:
        """Whether work in Python on each record is worth starting processes for."""
        return self.rows >= (_MANY_ROWS >> 4 if self.costly else _MANY_ROWS)

    def numbered(self) -> Iterator[tuple[int, Piece]]:
        """Each piece after its first row's number."""
        starts = itertools.accumulate((piece.rows for piece in self.pieces), initial=0)
        return zip(starts, self.pieces, strict=False)

    def measured(self, work: Work) -> "Records":
        """These records with their `size`, which is found from the first few thousand."""
        if self.size or not self.rows:
            return self
        (size,) = work.journal.run([partial(record_bytes, self.pieces, self.schema.names)])
        return replace(self, size=max(size, 1))

    def shares(self, first_row: int = 0) -> list[Share]:
        """The pieces, dealt out to tasks by their `size`."""
        shares = []
        for group in grouped(self.pieces, lambda piece: piece.rows * self.size):
            shares.append(Share(group, first_row))
            first_row += shares[-1].rows
        return shares

    def mapped(self, step: Step, schema: pa.Schema | None = None) -> "Records":
        schema = step(empty_batch(self.schema)).schema if schema is None else schema
        return replace(self, schema=schema, pieces=[Mapped(piece, step) for piece in self.pieces])

    def selected(self, names: Sequence[str]) -> "Records":
        for name in names:
            if name not in self.schema.names:
                raise unknown("column", name, self.schema.names)
        same = list(names) == self.schema.names
        return self if same else self.mapped(Select(tuple(names), tuple(names)))

    def renamed(self, renames: Sequence[Pair]) -> "Records":
        new = dict(renames)
        for name in new.keys() - set(self.schema.names):
            raise unknown(f"field in {option('rename')}:", name, self.schema.names)
        names = [new.get(name, name) for name in self.schema.names]
        for name in new.values():
            if names.count(name) > 1:
                raise ArgumentError(
                    f"After {option('rename')}, two fields would be called {name!r}. Rename the "
                    "other one too."
                )
        return self.mapped(Select(tuple(self.schema.names), tuple(names))) if new else self

    def fitted(self, schema: pa.Schema) -> "Records":
        """These records with the types of `schema`, whose fields they must have."""
        if set(schema.names) != set(self.schema.names):
            raise ManifestError(
                f"The new records have the fields {', '.join(self.schema.names):.300}, but the "
                f"source has {', '.join(schema.names):.300}."
            )
        return self if self.schema == schema else self.mapped(Cast(schema))

    def rereadable(self, work: Work, title: str) -> "Records":
        """These records, spilled first if they are `costly`."""
        if not self.costly:
            return self
        copy = Annotations(work.scratch, keyed(self.schema), [])
        copies = [_Copy(share) for share in self.shares()]
        for _ in copy.fill(copies, work, title, holds_gil=self.many):
            pass
        # No block holds rows of two pieces.
        pieces = [copy.around(row, row + piece.rows).piece for row, piece in self.numbered()]
        size = sum(one.block.decoded_bytes for one in copy.ranges) / max(1, self.rows)
        return Records(copy.schema, pieces, size).selected(self.schema.names)


@dataclass(frozen=True)
class _Copy:
    share: Share

    @property
    def rows(self) -> int:
        return self.share.rows

    @property
    def key(self) -> str:
        return key_of("copy", self.share.key)

    def __call__(self, tally: Tally) -> Iterator[pa.RecordBatch]:
        for row, batch in self.share.read():
            yield with_keys(batch, np.arange(row, row + len(batch), dtype=np.uint64))


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The type that holds the values of both, if there is one."""
    try:
        schemas = [pa.schema([("", kind)]) for kind in (a, b)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def concatenated(parts: Sequence[tuple[str, Records]]) -> Records:
    """The records of all the named `parts`, which must have the same fields."""
    if not parts:
        raise ManifestError("The index has no sources.")
    first, schema = parts[0][0], parts[0][1].schema
    for name, part in parts[1:]:
        if set(part.schema.names) != set(schema.names):
            raise ManifestError(
                f"They cannot be read as one: {name} has the fields "
                f"{', '.join(part.schema.names):.300}, but {first} has "
                f"{', '.join(schema.names):.300}."
            )
        for at, field in enumerate(schema):
            theirs = part.schema.field(field.name).type
            if (kind := common_type(field.type, theirs)) is None:
                raise ManifestError(
                    f"The field {field.name!r} holds {theirs} in {name}, but {field.type} in "
                    f"{first}."
                )
            schema = schema.set(at, field.with_type(kind))
    pieces = [piece for _, part in parts for piece in part.fitted(schema).pieces]
    return Records(schema, pieces, max(part.size for _, part in parts))
