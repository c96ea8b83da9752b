"""`--join`: fields from another input, found by a key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from mlindex.engine.lookup import Entries, TableCell, look_up, table_of
from mlindex.engine.records import Records, common_type
from mlindex.engine.work import Needs
from mlindex.errors import ArgumentError, ManifestError
from mlindex.stages.base import Context, Flag, ListStage
from mlindex.stages.columns import KeepColumns
from mlindex.stages.keys import Key, key_type
from mlindex.stages.options import Operand, quoted
from mlindex.stages.reading import SideInput, reading_flags
from mlindex.stages.rename import Rename
from mlindex.storage import StorageOptions
from mlindex.wording import counted, option


@dataclass(frozen=True)
class JoinedFile:
    """Matches our key `ours` with the key `theirs` of `table`.

    `rename` and `columns` apply to the table. A join that a ledger remembers has no table, but
    only its `label` and the `flags` that it was read with.
    """

    ours: Operand
    theirs: Operand
    label: str
    flags: str
    table: SideInput | None = None
    rename: Rename | None = None
    columns: KeepColumns | None = None

    @classmethod
    def of(cls, inputs: Any, on: Any) -> "JoinedFile":
        table = SideInput.of("join", inputs, ("rename", "columns"))
        rename = Rename.parse(table.options) if "rename" in table.options else None
        columns = KeepColumns.parse(table.options) if "columns" in table.options else None
        own = (line for stage in (rename, columns) if stage for line in stage.lines())
        flags = " ".join([*reading_flags(table.options), *own])
        return cls(*_parse_on(on), str(table), flags, table, rename, columns)

    @property
    def on(self) -> str:
        return str(self.ours) + ("" if self.ours == self.theirs else f"={self.theirs}")

    def __str__(self) -> str:
        return f"{option('join')} {self.label}"


@dataclass(frozen=True)
class Join(ListStage[JoinedFile]):
    name = "join"
    flags = (
        Flag(
            "join",
            "FILE",
            "add or replace fields from any input; flags from here to --on say how to read it",
            repeatable=True,
        ),
        Flag("on", "KEY[=THEIRS]", "the key of the --join before it", repeatable=True),
    )
    sets_fields = given_again = True

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        join, on = options.get("join"), options.get("on")
        if join is None or on is None:
            raise ArgumentError(f"{option('join')} and {option('on')} must be given together.")
        if not isinstance(on, list | tuple):
            join, on = [join], [on]
        elif len(on) == 1 and not isinstance(join, list | tuple):
            join = [join]
        if not isinstance(join, list | tuple) or len(join) != len(on):
            raise ArgumentError(f"Each {option('join')} takes exactly one field in {option('on')}.")
        return cls(tuple(map(JoinedFile.of, join, on)))

    def lines(self) -> Iterator[str]:
        for one in self.items:
            words = ["--join", quoted(one.label), one.flags, "--on", quoted(one.on)]
            yield " ".join(filter(None, words))

    def saved(self) -> Any:
        return [[one.on, one.label, one.flags] for one in self.items]

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls(tuple(JoinedFile(*_parse_on(on), *rest) for on, *rest in saved))

    def outline(self) -> list[object]:
        return [one.on for one in self.items]

    def needs(self, storage_options: StorageOptions | None) -> Needs:
        tables = (one.table for one in self.items if one.table)
        return Needs([file for table in tables for file in table.locations(storage_options)])

    def apply(self, records: Records, context: Context) -> Records:
        for given in self.items:
            records = _joined(records, given, context)
        return records


def _parse_on(text: Any) -> tuple[Operand, Operand]:
    ours, equals, theirs = text.partition("=") if isinstance(text, str) else ("", "", "")
    if not ours.strip() or (equals and not theirs.strip()):
        raise ArgumentError(
            f"{option('on')} must be one field, as KEY or OURS=THEIRS, not {text!r}."
        )
    return Operand.parse(ours), Operand.parse(theirs or ours)


def _joined(records: Records, join: JoinedFile, context: Context) -> Records:
    work, title, ours = context.work, f"Joining {join.label}", key_type(join.ours, records.fields)
    rows, fields = _table(join, ours, context)
    context.set_fields(fields.names, records.schema, "--join")
    schema = _joined_schema(records.schema, fields, join)
    if not records.rows:
        return replace(records, schema=schema)
    records, rows, is_whole = records.measured(work), rows.measured(work), pa.types.is_integer(ours)
    integers = is_whole and pa.types.is_integer(key_type(join.theirs, rows.schema))
    theirs = Key(join.theirs, numerals=is_whole, integers=integers)
    table = table_of([(rows, theirs)], fields, work, title)
    for repeated in (one for one in work.each(_repeated, table.cells.values()) if len(one.high)):
        found = work.each(partial(theirs.texts_of, repeated), rows.shares(work))
        raise ManifestError(
            f"{join} has the key {join.theirs} = {next(filter(None, found))[0]!r:.200} more than "
            "once, so it is not known which row to take. Keep one row for each key, or make that "
            "file the source and join the other to it."
        )
    matches, used = look_up(records, Key(join.ours, integers=integers), table, work, title)
    unused = rows.rows - sum(int(flags.sum()) for flags in used.values())
    replaced = [name for name in fields.names if name in records.schema.names]
    context.notes.append(
        f"joined {join.label} on {join.on}: {counted(matches.rows, 'record')} matched and "
        f"{records.rows - matches.rows:,} did not; {unused:,} of its {counted(rows.rows, 'row')} "
        "matched nothing" + (f"; it replaced {', '.join(replaced)}" if replaced else "")
    )
    if context.mode != "replay":
        idle = f"{join} matched no record on {join.on}."
        work.report.effect(str(join), changed=bool(matches.rows), otherwise=idle)
    size = records.size + rows.size * matches.rows / records.rows
    return replace(records.annotated(matches, schema), size=size)


def _table(join: JoinedFile, ours: pa.DataType, context: Context) -> tuple[Records, pa.Schema]:
    """The table after its first pass, for keys of the type `ours`, and the fields it brings."""
    assert join.table is not None
    key, is_text = join.theirs.field, pa.types.is_string(ours)
    try:
        before = {new: old for old, new in join.rename.items} if join.rename else {}
        table = join.table.found(context).read(before.get(key, key) if is_text else None)
        table = join.rename.apply(table, context) if join.rename else table
        key_type(join.theirs, table.schema)
        names = (table.selected(join.columns.names) if join.columns else table).schema.names
    except (ArgumentError, ManifestError) as error:
        raise type(error)(
            f"{join}: {error} (Options for that input go between --join and --on, or in Python in "
            "join=Source(...).)"
        ) from None
    if names == [key]:
        raise ArgumentError(
            f"{join} has no field to add beside its key. To keep only the records that it lists, "
            f"use {option('include')}."
        )
    return table, pa.schema(table.schema.field(name) for name in names if name != key)


def _joined_schema(ours: pa.Schema, fields: pa.Schema, join: JoinedFile) -> pa.Schema:
    for field in fields:
        at = ours.get_field_index(field.name)
        if at < 0:
            ours = ours.append(field)
        elif (kind := common_type(ours.field(at).type, field.type)) is not None:
            ours = ours.set(at, ours.field(at).with_type(kind))
        else:
            raise ArgumentError(
                f"{join} has {field.type} in the field {field.name!r}, but the records have "
                f"{ours.field(at).type}. Use {option('rename')} on one of them."
            )
    return ours


def _repeated(cell: TableCell) -> Entries:
    """One hash that `cell` has twice, or none."""
    entries = Entries.of(cell)
    return entries.at(entries.repeats[:1])
