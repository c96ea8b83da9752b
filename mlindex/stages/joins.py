"""`--join`: fields from another input, found by a key."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mlindex.builder.annotations import Annotations
from mlindex.builder.running import Work
from mlindex.builder.spills import SORT_KEY, Spilled, keys_of
from mlindex.builder.tasks import key_of, read_pieces
from mlindex.builder.values import Pair
from mlindex.engine.pieces import Piece
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import empty_batch, int_array, join, with_column
from mlindex.stages.keys import Entries, Key, hash_order
from mlindex.stages.lookup import LOW, Table, divide, look_up
from mlindex.stages.operands import Operand
from mlindex.stages.records import Records, Share, common_type, only
from mlindex.stages.tables import SideInput
from mlindex.storage import StorageOptions
from mlindex.wording import counted, option


@dataclass(frozen=True)
class Join:
    """Matches our key `ours` with the key `theirs` of `table`.

    `rename` and `columns` apply to the table. A join that a ledger remembers has no table, but
    only its `label` and the `flags` that it was read with.
    """

    ours: Operand
    theirs: Operand
    label: str
    flags: str
    table: SideInput | None = None
    rename: Sequence[Pair] = ()
    columns: Sequence[str] | None = None

    @property
    def on(self) -> str:
        return str(self.ours) + ("" if self.ours == self.theirs else f"={self.theirs}")

    def __str__(self) -> str:
        return f"{option('join')} {self.label}"


def parse_on(text: Any) -> tuple[Operand, Operand]:
    ours, equals, theirs = text.partition("=") if isinstance(text, str) else ("", "", "")
    if not ours.strip() or (equals and not theirs.strip()):
        raise ArgumentError(
            f"{option('on')} must be one field, as KEY or OURS=THEIRS, not {text!r}."
        )
    return Operand.parse(ours), Operand.parse(theirs or ours)


@dataclass(frozen=True)
class Joining:
    """A join whose table has had its first pass. `fields` are those that it brings."""

    join: Join
    table: Records
    fields: pa.Schema
    ours: Key
    theirs: Key

    @classmethod
    def open(
        cls, given: Join, schema: pa.Schema, storage: StorageOptions | None, work: Work
    ) -> "Joining":
        """Read the table, and check that it can be joined to records of `schema`."""
        ours = given.ours.values(empty_batch(schema)).type
        Key(given.ours).hashes(empty_batch(schema))
        try:
            assert given.table is not None
            found = given.table.found(storage, work)
            table = found.read(work)
            if pa.types.is_string(ours):
                before = {new: old for old, new in given.rename}
                name = before.get(given.theirs.field, given.theirs.field)
                table = found.with_text(table, name, work)
            table = table.renamed(given.rename)
            theirs = given.theirs.values(empty_batch(table.schema)).type
            Key(given.theirs).hashes(empty_batch(table.schema))
            names = table.selected(given.columns or table.schema.names).schema.names
        except (ArgumentError, ManifestError) as error:
            raise type(error)(
                f"{given}: {error} (Options for that input go between --join and --on, or in "
                "Python in join=Source(...).)"
            ) from None
        fields = pa.schema(table.schema.field(name) for name in names if name != given.theirs.field)
        if not len(fields):
            raise ArgumentError(
                f"{given} has no field to add beside its key. To keep only the records that it "
                f"lists, use {option('include')}."
            )
        is_whole = pa.types.is_integer(ours)
        integers = is_whole and pa.types.is_integer(theirs)
        theirs_key = Key(given.theirs, numerals=is_whole, integers=integers)
        return cls(given, table, fields, Key(given.ours, integers=integers), theirs_key)

    def schema(self, ours: pa.Schema) -> pa.Schema:
        """The fields of the joined records."""
        for field in self.fields:
            at = ours.get_field_index(field.name)
            if at < 0:
                ours = ours.append(field)
            elif (kind := common_type(ours.field(at).type, field.type)) is not None:
                ours = ours.set(at, ours.field(at).with_type(kind))
            else:
                raise ArgumentError(
                    f"{self.join} has {field.type} in the field {field.name!r}, but the records "
                    f"have {ours.field(at).type}. Use {option('rename')} on one of them."
                )
        return ours

    def apply(self, records: Records, work: Work) -> tuple[Records, int, str]:
        """The joined records, how many of them matched, and a note for the summary."""
        schema, table = self.schema(records.schema), self.table.measured(work)
        title = f"Joining {self.join.label}"
        depth, cells = divide([(table, self.theirs)], self.fields, work, title)
        loaded = {bits: _Cell(piece) for bits, piece in cells.items()}
        repeats = work.journal.run(cell.repeated for cell in loaded.values())
        if repeated := [one for one in repeats if one is not None]:
            raise self._repeated(table, repeated[0], work)
        matches, used = look_up(records, self.ours, Table(depth, loaded, self.fields), work, title)
        pieces = [
            _Joined(piece, row, matches.around(row, row + piece.rows), schema)
            for row, piece in records.numbered()
        ]
        size = records.size + table.size * matches.rows / max(1, records.rows)
        matched = matches.rows
        replaced = [name for name in self.fields.names if name in records.schema.names]
        note = (
            f"joined {self.join.label} on {self.join.on}: {counted(matched, 'record')} matched and "
            f"{records.rows - matched:,} did not; {table.rows - used:,} of its "
            f"{counted(table.rows, 'row')} matched nothing"
            + (f"; it replaced {', '.join(replaced)}" if replaced else "")
        )
        return replace(records, schema=schema, pieces=pieces, size=size), matched, note

    def _repeated(self, table: Records, wanted: tuple[int, int], work: Work) -> ManifestError:
        searches = (partial(_text_of, share, self.theirs, wanted) for share in table.shares())
        text = next(one for one in work.journal.run(searches) if one is not None)
        return ManifestError(
            f"{self.join} has the key {self.join.theirs} = {text!r:.200} more than once, so it is "
            "not known which row to take. Keep one row for each key, or make that file the source "
            "and join the other to it."
        )


def _text_of(share: Share, key: Key, wanted: tuple[int, int]) -> Any:
    """The key in `share` whose hash is `wanted`, if there is one."""
    for _, batch in share.read():
        rows, high, low = key.hashes(batch)
        for row in rows[(high == np.uint64(wanted[0])) & (low == np.uint64(wanted[1]))].tolist():
            return key.operand.values(batch)[row].as_py()
    return None


@dataclass(frozen=True)
class _Cell:
    piece: Spilled

    @property
    def key(self) -> str:
        return self.piece.key

    def load(self) -> Entries:
        whole = join(list(self.piece.read()))
        high, low = keys_of(whole), keys_of(whole, LOW)
        order, _ = hash_order(high, low)
        values = whole.drop_columns([SORT_KEY, LOW]).take(int_array(order))
        return Entries(high[order], low[order], values)

    def repeated(self) -> tuple[int, int] | None:
        """A hash that the cell has twice."""
        whole = join([batch.select([SORT_KEY, LOW]) for batch in self.piece.read()])
        high, low = keys_of(whole), keys_of(whole, LOW)
        order, repeats = hash_order(high, low)
        return next(((int(high[at]), int(low[at])) for at in order[repeats]), None)


@dataclass(frozen=True)
class _Joined:
    """A piece that begins at row `first_row`, with the fields of `matches`."""

    piece: Piece
    first_row: int
    matches: Annotations
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def key(self) -> str:
        schema = self.schema.serialize().to_pybytes()
        return key_of("joined", self.piece.key, self.first_row, self.matches.piece.key, schema)

    def only(self, names: Sequence[str]) -> Piece:
        return self if set(names) & set(self.matches.schema.names) else only(self.piece, names)

    def read(self) -> Iterator[pa.RecordBatch]:
        for batch, places, found in self.matches.beside(read_pieces([self.piece]), self.first_row):
            # Each record's place in what was found, followed by what the records had.
            picks = np.arange(len(batch)) + len(found)
            picks[places] = np.arange(len(found))
            for name in itertools.filterfalse(SORT_KEY.__eq__, found.schema.names):
                kind = self.schema.field(name).type
                column = self._cast(found[name], kind, name)
                if len(found) < len(batch):
                    had = batch[name] if name in batch.schema.names else pa.nulls(len(batch), kind)
                    both = pa.concat_arrays([column, self._cast(had, kind, name)])
                    column = both.take(int_array(picks))
                batch = with_column(batch, name, column)
            yield pa.record_batch(batch.columns, schema=self.schema)

    @staticmethod
    def _cast(column: pa.Array, kind: pa.DataType, name: str) -> pa.Array:
        try:
            return column if column.type == kind else column.cast(kind)
        except pa.ArrowException as error:
            raise ManifestError(f"The joined field {name!r} does not fit {kind}: {error}") from None
