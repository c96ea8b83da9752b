"""`--include` and `--exclude`: lists of keys, which an index stores only as hashes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.engine.lookup import Used
from mlindex.engine.pieces import Columns, Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.steps import Step
from mlindex.engine.work import Needs, Work
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import filtered, is_number, offsets_of, true_flags
from mlindex.index.packs import PackFields, piece_bounds
from mlindex.inputs import Input, extension
from mlindex.stages.base import Context, Flag, ListStage
from mlindex.stages.keys import (
    LISTED,
    Key,
    KeyFiles,
    flagged,
    key_type,
    searched_together,
    unlisted,
)
from mlindex.stages.options import Operand, pairs
from mlindex.stages.pack import Packing, Packs
from mlindex.stages.reading import FoundInput, Inputs, SideInput
from mlindex.stages.where import Condition
from mlindex.storage import StorageOptions
from mlindex.wording import counted, option

_WITH_NAMES = ("parquet", "arrow", "feather", "jsonl", "ndjson", "json")
_VALUE = "value"
_NO_KEYS = Records.of(pa.schema({_VALUE: pa.string()}))
_ACCESS = ("storage_options", "encoding")  # Any other option says how to read a manifest.
_EXAMPLES = 3


class Unmatched(NamedTuple):
    """How many of a list's keys were not found, and some of them."""

    keys: int
    examples: list[object]


@dataclass(frozen=True)
class KeyList:
    """The values of `operand` in any of `given`, or in `stored` once that is known."""

    operand: Operand
    label: str
    given: Sequence[SideInput] = ()
    stored: KeyFiles | None = None

    def __str__(self) -> str:
        return f"{self.operand}={self.label}"

    def saved(self) -> dict[str, Any]:
        assert self.stored is not None
        return {"field": str(self.operand), "label": self.label, **self.stored.saved()}

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "KeyList":
        rest = dict(saved)
        return cls(Operand.parse(rest.pop("field")), rest.pop("label"), (), KeyFiles(**rest))

    def key_type(self, schema: pa.Schema) -> pa.DataType:
        return key_type(self.operand, _as_documents(schema, self.operand) or schema)

    def files(self, numerals: bool, plain_paths: bool, context: Context) -> KeyFiles:
        """Read and hash the list, unless that has been done."""

        def store() -> KeyFiles:
            parts = self._parts(numerals, plain_paths, context)
            return KeyFiles.store(parts, context.work, f"Hashing {self.label}")

        return self.stored or context.work.once((*self.given, numerals, plain_paths), store)

    def unmatched(
        self, used: Sequence[Used], earlier: Sequence[KeyFiles], context: Context
    ) -> Unmatched:
        """The keys that are not among the `used` ones of any source, nor in an `earlier` list."""
        assert self.stored is not None
        work, count, examples = context.work, 0, list[object]()
        for bits in self.stored.files:
            left = self.stored.cell(work.index, bits)
            matched = [flags[bits] for flags in used if bits in flags]
            left = left.at(
                np.flatnonzero(~np.any([np.zeros(len(left.high), bool), *matched], axis=0))
            )
            for old, theirs in ((one, cell) for one in earlier for cell in one.files):
                if len(left.high) and (bits.startswith(theirs) or theirs.startswith(bits)):
                    places = old.cell(work.index, theirs).find(left.high, left.low)
                    left = left.at(np.flatnonzero(places < 0))
            count += len(left.high)
            if len(left.high) and not examples:
                wanted = left.at(np.arange(len(left.high))[:_EXAMPLES])
                for records, key in self._parts(self.stored.numerals, True, context):
                    for texts in work.each(partial(key.texts_of, wanted), records.pieces):
                        examples += texts
        return Unmatched(count, list(dict.fromkeys(examples))[:_EXAMPLES])

    def _parts(
        self, numerals: bool, plain_paths: bool, context: Context
    ) -> list[tuple[Records, Key]]:
        parts = []
        for side in self.given:
            try:
                records, field = _entries(side, self.operand, context)
                key_type(field, records.schema)
            except (ArgumentError, ManifestError) as error:
                raise type(error)(f"{option(side.flag)} {self}: {error}") from None
            parts.append((records, Key(field, numerals, plain_paths)))
        return parts


@dataclass(frozen=True)
class KeyFilter(ListStage[KeyList]):
    """A stage that `keeps` the records whose keys are listed, or else drops them."""

    keeps: ClassVar[bool]
    removes = True

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """One list for each field. Several files for one field make one list."""
        by_field: dict[str, list[SideInput]] = defaultdict(list)
        for field, value in pairs(cls.name, options[cls.name], distinct=False):
            by_field[field].append(SideInput.of(cls.name, _as_inputs(cls.name, value)))
        lists = (
            KeyList(Operand.parse(field), ",".join(map(str, sides)), tuple(sides))
            for field, sides in by_field.items()
        )
        return cls(tuple(lists))

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls(tuple(map(KeyList.load, saved)))

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        return stored  # The lists are compared by their keys, in `check_known`.

    def check_known(self, stored: Iterable[Self], context: Context) -> None:
        """Refuse a list that is not among those that the source was made with."""
        olds = [old for stage in stored for old in stage.items]
        for listed in self.items:
            known = (old.stored for old in olds if old.stored and old.operand == listed.operand)
            if not any(
                listed.files(old.numerals, old.plain_paths, context).digest == old.digest
                for old in known
            ):
                raise ArgumentError(
                    f"It was not made with the keys of {option(self.name)} {listed}, and an append "
                    "would apply them to its new records alone. Apply them to the old ones with "
                    "`mlindex update` first. Every later append then repeats that."
                )

    def needs(self, storage_options: StorageOptions | None) -> Needs:
        sides = (side for listed in self.items for side in listed.given)
        return Needs([file for side in sides for file in side.locations(storage_options)])

    def key_files(self) -> Iterable[str]:
        return (name for one in self.items if one.stored for name in one.stored.files.values())

    def schema(self, schema: pa.Schema, context: Context) -> pa.Schema:
        for listed in self.items:
            listed.key_type(schema)
        return schema

    def apply(self, records: Records, context: Context) -> Records:
        lists = [
            (one, one.files(is_number(one.key_type(records.schema)), True, context))
            for one in self.items
        ]
        settled = tuple(replace(one, stored=files) for one, files in lists)
        context.settle(replace(self, items=settled))
        if context.mode == "replay" and not self.keeps:  # It may have a thousand updates' lists.
            for operand in dict.fromkeys(one.operand for one in self.items):
                same = [files for one, files in lists if one.operand == operand]
                records, _, _ = self._filtered(records, operand, same, context, context.title)
            return records
        for listed, (_, files) in zip(settled, lists, strict=True):
            operand, title = listed.operand, f"Finding {listed}"
            keys = counted(files.entries, "key")
            noun = "piece" if _as_documents(records.schema, operand) else "record"
            records, used, dropped = self._filtered(records, operand, [files], context, title)
            matched = sum(int(one.sum()) for one in used.values())
            context.notes.append(
                f"dropped {counted(dropped, noun)} whose {operand} is "
                f"{'not in' if self.keeps else 'in'} {listed.label}; {files.entries - matched:,} "
                f"of its {keys} matched nothing"
            )
            if context.mode == "update" and not self.keeps:
                context.used.append((listed, used))  # The update judges all its sources together.
                continue
            why = "all are listed" if matched else f"none of its {keys} matched"
            context.effect(f"{option(self.name)} {listed}", dropped, f"dropped no record: {why}")
        return records

    def _filtered(
        self,
        records: Records,
        key: Operand,
        lists: Sequence[KeyFiles],
        context: Context,
        title: str,
    ) -> tuple[Records, Used, int]:
        """What `unlisted` gives, and how many records it dropped, or how many pieces of packs."""
        if _as_documents(records.schema, key) is None:
            left, used = unlisted(records, key, lists, context.work, title, listed=self.keeps)
            return left, used, records.rows - left.rows
        used, dropped = Used(), 0
        for some in searched_together(lists):
            records, used, pieces = _taken_down(records, key, some, context.work, title, self.keeps)
            dropped += pieces
        context.changes_values |= dropped > 0
        return records, used, dropped


class Include(KeyFilter):
    name, keeps = "include", True
    flags = (
        Flag(name, "FIELD=FILE", "keep the records whose value is in this list or manifest", True),
    )


class Exclude(KeyFilter):
    name, keeps = "exclude", False
    flags = (
        Flag(name, "FIELD=FILE", "drop the records whose value is in this list or manifest", True),
    )


def _as_inputs(flag: str, value: Any) -> Any:
    """Inputs as they are, and values as a table."""
    if isinstance(value, str | os.PathLike | Inputs | pa.Table | pa.RecordBatch):
        return value
    if isinstance(value, pa.RecordBatchReader) or hasattr(value, "columns"):  # A data frame.
        return value
    if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
        raise ArgumentError(f"{option(flag)} takes a file or a list of values, not {value!r:.80}.")
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return pa.table({_VALUE: value})
    values = value if hasattr(value, "__array__") else list(value)
    if isinstance(values, list) and values and isinstance(values[0], os.PathLike | Mapping):
        return values
    try:
        return pa.table({_VALUE: pa.array(values)})
    except (pa.ArrowException, OverflowError):  # Numbers and text together.
        return pa.table({_VALUE: [one if one is None else str(one) for one in values]})


def _entries(side: SideInput, field: Operand, context: Context) -> tuple[Records, Operand]:
    """A list's rows, and which of their fields has the keys."""
    found = side.found(context)
    if found.is_files:
        found = replace(found, inputs=[one for one in found.inputs if not _is_blank(one)])
        if not found.inputs:
            return _NO_KEYS, Operand(_VALUE)
    kind = extension(str(found.inputs[0].name))
    if found.is_files and kind not in _WITH_NAMES and not side.options.keys() - _ACCESS:
        if (lines := _lines(found, kind, field)) is not None:
            return lines.mapped(_Trim()), Operand(_VALUE)
        found = found.with_defaults(header=True)
    schema = found.read().schema
    if len(schema) == 1 and not pa.types.is_struct(schema.types[0]):
        field = Operand(schema.names[0])
    return found.read(field.field), field


def _is_blank(file: Input) -> bool:
    return file.size < 16 and file.location is not None and not file.location.read().strip()


def _lines(found: FoundInput, kind: str, field: Operand) -> Records | None:
    """A text file as one value a line, or None if its first line is a header with `field`."""
    found = found.with_defaults(format="csv", header=False, types={"f0": "str"})
    lines = found.with_defaults(delimiter="none", quoting="none").read()
    (first,) = found.work.each(_first_value, [lines.pieces[:1]])
    if field.field in (name.strip('" ') for name in re.split(r"[,;|\t]", first)):
        return None if lines.rows > 1 else _NO_KEYS
    if kind in ("csv", "tsv"):
        lines = found.with_defaults(delimiter="," if kind == "csv" else "\t").read()
        if len(lines.schema) > 1:
            raise ManifestError(
                f"it has {len(lines.schema)} columns, but no header that names {field}."
            )
    return lines


def _first_value(pieces: Sequence[Piece]) -> str:
    return next((batch.column(0)[0].as_py() or "" for batch in read_pieces(pieces)), "")


@dataclass(frozen=True)
class _Trim(Step):
    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch({_VALUE: pc.utf8_trim_whitespace(batch.column(0))})


def _as_documents(schema: pa.Schema, operand: Operand) -> pa.Schema | None:
    """The schema in which `operand` is one document's value, or None if packs do not keep it."""
    packs = PackFields.of(schema)
    if packs is None or operand.field not in packs.kept:
        return None
    return pa.schema({operand.field: schema.field(operand.field).type.value_type})


def _taken_down(
    records: Records,
    operand: Operand,
    lists: Sequence[KeyFiles],
    work: Work,
    title: str,
    listed: bool,
) -> tuple[Records, Used, int]:
    """The packs with only the documents that are in none of `lists`, or that are `listed`.

    Each piece of a document becomes a record of the value that `--pack ...,keep=FIELD` kept, and is
    looked up as any key is. The others move up in their packs, and a pack that is left with none is
    dropped. It also returns the keys that were found, and how many pieces were taken out.
    """
    packs = PackFields.of(records.schema)
    assert packs is not None
    packing = replace(Packing.parse(packs.packing), field=packs.tokens)
    records = records.measured(work).rereadable(work)
    counts = work.each(partial(_count_pieces, operand.field), records.pieces)
    values = [
        _KeptValues(piece, operand.field, n)
        for piece, n in zip(records.pieces, counts, strict=True)
    ]
    documents = Records.of(_as_documents(records.schema, operand), values)
    marked, used = flagged(documents, operand, lists, work, title)
    gone = list(work.each(partial(_count_unwanted, listed), marked.pieces))
    if not any(gone):
        return records, used, 0
    pieces = [
        _Without(piece, marks, listed, packs, packing) if count else piece
        for piece, marks, count in zip(records.pieces, marked.pieces, gone, strict=True)
    ]
    has_tokens = Condition(Operand(packs.seq_lens, length=True), ">", ("0",))
    left, _ = replace(records, pieces=pieces).sifted([has_tokens], [packs.seq_lens], work, title)
    return left, used, sum(gone)


def _count_pieces(field: str, packs: Piece) -> int:
    return sum(len(batch[field].flatten()) for batch in read_pieces([packs], [field]))


def _count_unwanted(listed: bool, marks: Piece) -> int:
    return sum(int((~flags).sum()) for flags in _wanted(marks, listed))


def _wanted(marks: Piece, listed: bool) -> Iterator[NDArray[np.bool_]]:
    return (true_flags(batch[LISTED]) == listed for batch in read_pieces([marks], [LISTED]))


@dataclass(frozen=True)
class _KeptValues:
    """A record for each of the `rows` pieces in `packs`, with its value of `field`."""

    packs: Piece
    field: str
    rows: int

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        for batch in read_pieces([self.packs], [self.field]):
            yield pa.record_batch({self.field: batch[self.field].flatten()})


@dataclass(frozen=True)
class _Without:
    """`packs` with only the pieces whose `marks` equal `listed`."""

    packs: Piece
    marks: Piece
    listed: bool
    fields: PackFields
    packing: Packing

    @property
    def rows(self) -> int:
        return self.packs.rows

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        seq_lens = self.fields.seq_lens
        columns = None if columns is None else list(dict.fromkeys([*columns, seq_lens]))
        marks, wanted = _wanted(self.marks, self.listed), np.zeros(0, bool)
        for batch in read_pieces([self.packs], columns):
            count = len(batch[seq_lens].flatten())
            while len(wanted) < count:
                wanted = np.concatenate([wanted, next(marks)])
            yield batch if wanted[:count].all() else self._only(batch, wanted[:count])
            wanted = wanted[count:]

    def _only(self, batch: pa.RecordBatch, wanted: NDArray[np.bool_]) -> pa.RecordBatch:
        fields, seq_lens = self.fields, batch[self.fields.seq_lens]
        starts, stops = piece_bounds(seq_lens, fields.length)
        offsets = offsets_of(seq_lens) - offsets_of(seq_lens)[0]
        offsets = np.concatenate([[0], wanted.cumsum()])[offsets]
        layout = Packs(starts[wanted], (stops - starts)[wanted], offsets)
        slots, columns = layout.slots(fields.length), []
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if field.name in fields.lists:
                column = self.packing.filled(self.packing.after_padding(field, column), slots)
            elif field.name in (fields.seq_lens, *fields.kept):
                column = layout.listed(filtered(column.flatten(), wanted))
            columns.append(column)
        return pa.record_batch(columns, schema=batch.schema)
