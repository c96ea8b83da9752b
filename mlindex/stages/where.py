"""`--where`: conditions of the form FIELD OP VALUE, which are parsed and never run as code."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.errors import ArgumentError
from mlindex.index.arrays import (
    as_numpy,
    bool_array,
    empty_batch,
    is_number,
    strings,
    text_scalar,
    true_flags,
)
from mlindex.index.packs import kept_fields
from mlindex.index.records import ROW
from mlindex.stages.base import INPUT_ROW, Context, Flag, ListStage
from mlindex.stages.keys import Key
from mlindex.stages.options import Operand, is_quoted, texts
from mlindex.wording import counted, option

_KERNELS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "in": "equal",
    "not in": "not_equal",
}
_QUOTED = r""""[^"]*"|'[^']*'"""
_FIELD = rf"{_QUOTED}|len\((?:{_QUOTED})\)|[^<>=!]+?"
_FORMS = (
    re.compile(rf"({_FIELD})\s*(==?|!=|<=?|>=?)\s*(.+)", re.S),
    re.compile(rf"({_FIELD})\s+(not in|in)\s+(.+)", re.S),
)
_OR_NULL = re.compile(r"\s+or\s+null$", re.I)
_ITEM = re.compile(rf"\s*({_QUOTED}|[^,]*?)\s*,")
# Without quotes, these are more likely a second condition or a slip than a value.
_SUSPECT = re.compile(r"""^$|^['"(\[]|[<>=]|\s(and|or|&&?|\|\|?)\s""", re.I)


@dataclass(frozen=True)
class Condition:
    """`values` are as written, with their quotes. A null meets no condition but `== null`.

    `nulls` is "keep" after `or null`. It is "ask" for `!=` and `not in`, whose mask is then null
    for a null: people expect those to keep it.
    """

    operand: Operand
    operator: str
    values: tuple[str, ...]
    nulls: Literal["drop", "keep", "ask"] = "drop"

    @classmethod
    def parse(cls, text: object) -> "Condition":
        bare, keeps_nulls = _OR_NULL.subn("", text.strip() if isinstance(text, str) else "")
        matches = (form.fullmatch(bare) for form in _FORMS)
        match = min(filter(None, matches), key=lambda found: found.start(2), default=None)
        if match is None:
            raise ArgumentError(
                f"Cannot read the condition {text!r}. Expected FIELD OP VALUE, as in width>=512, "
                f"where OP is one of {', '.join(_KERNELS)}."
            )
        field, operator, value = match.groups()
        values = _ITEM.findall(value + ",") if operator.endswith("in") else [value]
        if any(not is_quoted(one) and _SUSPECT.search(one) for one in values):
            raise ArgumentError(
                f"Cannot read the value in the condition {text!r}. Give {option('where')} one "
                "condition at a time, write a list as `in a,b`, and put text like this in quotes."
            )
        if "null" in values and operator[0] in "<>":
            raise ArgumentError(f"In {text!r}, null can only follow ==, !=, in or not in.")
        asks = operator in ("!=", "not in") and "null" not in values
        operator = "==" if operator == "=" else operator
        nulls: Any = "keep" if keeps_nulls else "ask" if asks else "drop"
        return cls(Operand.parse(field), operator, tuple(values), nulls)

    def __str__(self) -> str:
        ending = " or null" if self.nulls == "keep" else ""
        return f"{self.operand} {self.operator} {','.join(self.values)}{ending}"

    def saved(self) -> Any:
        return {"ask": str(self)} if self.nulls == "ask" else str(self)

    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        """True for the records that meet the condition, and false or null for the rest."""
        column = self.operand.values(batch)
        either = pc.or_kleene if self.operator == "in" else pc.and_kleene
        met = reduce(either, (self._compare(column, value) for value in self.values))
        if self.nulls == "ask":
            return pc.if_else(column.is_null(), pa.nulls(len(met), pa.bool_()), met)
        return (
            pc.or_kleene(met, column.is_null())
            if self.nulls == "keep"
            else bool_array(true_flags(met))
        )

    def _compare(self, column: pa.Array, value: str) -> pa.Array:
        kernel = _KERNELS[self.operator]
        if value == "null":
            return column.is_null() if kernel == "equal" else column.is_valid()
        if pa.types.is_null(column.type):
            return column.is_valid()
        text = value[1:-1] if is_quoted(value) else value
        if pa.types.is_string(column.type) and self.operator[0] in "<>" and _is_finite(value):
            raise ArgumentError(
                f"In the condition `{self}`, {self.operand} holds text, in which '9' comes after "
                f"'10'. Pass {option('types', {self.operand.field: 'float'})}, or quote the value."
            )
        if pa.types.is_float16(column.type):
            column = column.cast(pa.float32())
        try:
            return pc.call_function(kernel, [column, text_scalar(text).cast(column.type)])
        except pa.ArrowException:
            if is_number(column.type) and _is_finite(text):  # Such as 0.5 for whole numbers.
                wanted = text_scalar(repr(float(text))).cast(pa.float64())
                return pc.call_function(kernel, [column.cast(pa.float64(), safe=False), wanted])
            raise ArgumentError(
                f"In the condition `{self}`, {self.operand} holds {column.type}, which cannot be "
                f"compared with {text!r}."
            ) from None


@dataclass(frozen=True)
class NoneOf:
    """The condition `FIELD not in ...`, with hashes in place of the values."""

    operand: Operand
    hashes: tuple[int, ...]
    nulls: Literal["drop", "keep"]

    @classmethod
    def instead_of(cls, condition: Condition, batch: pa.RecordBatch) -> "Condition | NoneOf":
        """An update's `condition`, without the values of the records that it removes."""
        # It has met no null. One that is appended later is none of those values, so it is kept.
        nulls: Any = "drop" if condition.nulls == "drop" else "keep"
        kind = condition.operand.values(batch).type
        is_whole = pa.types.is_integer(kind) and not condition.operand.length
        values = [v[1:-1] if is_quoted(v) else v for v in condition.values if v != "null"]
        are_keys = (
            all(v.lstrip("-").isdecimal() for v in values) if is_whole else kind == pa.string()
        )
        if not (values and are_keys and condition.operator in ("!=", "not in")):
            return replace(condition, nulls=nulls)
        listed = pa.record_batch({"key": strings([one.encode() for one in values])})
        _, high, low = Key(Operand("key"), numerals=is_whole).hashes(listed)
        hashes = (
            upper << 64 | lower for upper, lower in zip(high.tolist(), low.tolist(), strict=True)
        )
        return cls(condition.operand, tuple(sorted(hashes)), nulls)

    def __str__(self) -> str:
        return f"{self.operand} not in ({counted(len(self.hashes), 'value')})"

    def saved(self) -> Any:
        hashes = [f"{one:032x}" for one in self.hashes]
        return {"field": str(self.operand), "hashes": hashes, "nulls": self.nulls}

    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        rows, high, low = Key(self.operand).hashes(batch)
        kept, hashes = np.full(len(batch), self.nulls == "keep"), set(self.hashes)
        kept[rows] = True
        for at in np.flatnonzero(np.isin(high, np.array([h >> 64 for h in hashes], np.uint64))):
            kept[rows[at]] = (int(high[at]) << 64 | int(low[at])) not in hashes
        return bool_array(kept)


@dataclass(frozen=True)
class Where(ListStage[Condition | NoneOf]):
    name = "where"
    flags = (Flag("where", "'FIELD OP VALUE'", "keep the records that meet it", repeatable=True),)
    removes = True

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        conditions = tuple(dict.fromkeys(map(Condition.parse, texts("where", options["where"]))))
        for one in conditions:
            value, *others = one.values
            is_file = os.path.isfile(value[1:]) or re.search(
                r"\.(txt|[ct]sv|jsonl?|parquet)$", value
            )
            if one.operator.endswith("in") and value.startswith("@") and is_file and not others:
                flag = "include" if one.operator == "in" else "exclude"
                raise ArgumentError(
                    f"The condition `{one}` does not read a file. Use "
                    f"{option(flag, {str(one.operand): value[1:]})}, or quote the value if it is "
                    "text."
                )
        return cls(conditions)

    @classmethod
    def load(cls, saved: Any) -> Self:
        def condition(one: Any) -> Condition | NoneOf:
            if isinstance(one, str):
                found = Condition.parse(one)
                return replace(found, nulls="drop") if found.nulls == "ask" else found
            if "ask" in one:
                return Condition.parse(one["ask"])
            hashes = tuple(int(text, 16) for text in one["hashes"])
            return NoneOf(Operand.parse(one["field"]), hashes, one.get("nulls", "drop"))

        return cls(tuple(map(condition, saved)))

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        """An append may also answer what a stored condition asks, as no old record had a null."""
        built, answered = stored[0], dict[object, list[Condition | NoneOf]]()
        for one in built.items if built else ():
            if isinstance(one, Condition) and one.nulls == "ask":
                keeping, dropping = (
                    replace(one, nulls="keep"),
                    Condition(one.operand, "!=", ("null",)),
                )
                if keeping in self.items:
                    answered[one] = [keeping]
                elif dropping in self.items:
                    answered[one] = [one, dropping]
        if built and answered:
            items = (new for one in built.items for new in answered.get(one) or [one])
            built = replace(built, items=tuple(dict.fromkeys(items)))
            if set(self.items) <= set(built.items):
                return [built, *stored[1:]]
        return super().continuing(stored)

    def apply(self, records: Records, context: Context) -> Records:
        batch, conditions = empty_batch(records.schema), _merged(self.items)
        for one in conditions:
            if not one.operand.length and one.operand.field in kept_fields(records.schema):
                raise ArgumentError(
                    f"{one.operand} has a value for each document of a pack. To take documents "
                    f"out, list their values in {option('exclude', {str(one.operand): 'FILE'})}."
                )
            one.mask(batch)
        if context.mode == "update":  # No file may keep the text of a record that was removed.
            hidden = (
                NoneOf.instead_of(one, batch) for one in conditions if isinstance(one, Condition)
            )
            context.settle(replace(self, items=tuple(hidden)))
            conditions = [_asking(one, records.schema, context) for one in conditions]
        records = records.measured(context.work).rereadable(context.work)
        _check_joined(records, [one.operand for one in conditions if one.nulls != "keep"], context)
        fields = [one.operand.top_field(records.schema) for one in conditions]
        kept, counts = records.sifted(conditions, fields, context.work, context.title)
        for one, failed, undecided in zip(conditions, *counts, strict=True):
            if undecided:
                raise ArgumentError(
                    f"`{one}` would drop {counted(undecided, 'record')} without {one.operand} too. "
                    f"To keep those, pass {option('where', f'{one} or null')}. To drop them, add "
                    f"{option('where', f'{one.operand} != null')}."
                )
            context.notes.append(f"dropped {counted(failed, 'record')}, keeping those where {one}")
            context.effect(option("where", str(one)), failed, "dropped no record")
        if len(conditions) > 1:
            context.notes.append(f"dropped {counted(records.rows - kept.rows, 'record')} in all")
        return kept


def _merged(conditions: Iterable[Condition | NoneOf]) -> list[Condition | NoneOf]:
    """With one `NoneOf` for each field, so that its values are hashed once."""
    merged: dict[object, Condition | NoneOf] = {}
    for one in conditions:
        if isinstance(one, NoneOf):
            earlier = getattr(merged.get((one.operand, one.nulls)), "hashes", ())
            merged[one.operand, one.nulls] = replace(one, hashes=(*earlier, *one.hashes))
        else:
            merged[one] = one
    return list(merged.values())


def _asking(one: Condition | NoneOf, schema: pa.Schema, context: Context) -> Condition | NoneOf:
    """An update cannot be undone, so it asks before a record goes for want of a joined value."""
    if isinstance(one, NoneOf) or one.nulls != "drop" or "null" in one.values:
        return one
    is_joined = context.awaiting_joins and one.operand.top_field(schema) not in context.read_fields
    return replace(one, nulls="ask") if is_joined else one


def _check_joined(records: Records, operands: Sequence[Operand], context: Context) -> None:
    """Stop an append that would drop a whole input for want of joined values, and call it read."""
    if context.mode == "update" or not context.awaiting_joins:
        return
    starts = np.array([row for row, _ in context.awaiting_joins])
    for operand in operands:
        field = operand.top_field(records.schema)
        if field in context.read_fields:
            continue
        found = list(context.work.each(partial(_inputs_in, operand, field, starts), records.pieces))
        every, valued = (set[int]().union(*(one[n] for one in found)) for n in (0, 1))
        for number in sorted(every - valued):
            raise ArgumentError(
                f"No record of {context.awaiting_joins[number][1]} has a joined {operand}, so "
                f"{option('where')} would drop them all, and no later append would read them. Give "
                f"{option('join')} a file that has their rows, or leave that input out for now. If "
                f"they are meant to go, pass {option('allow_unmatched', True)}."
            )


def _inputs_in(
    operand: Operand, field: str, starts: Any, piece: Piece
) -> tuple[set[int], set[int]]:
    """The numbers of the inputs that `piece` has records of, and of those with a value."""
    every, valued = set[int](), set[int]()
    for batch in read_pieces([piece], [field, ROW]):
        rows = as_numpy(batch[ROW], np.int64) & INPUT_ROW
        numbers = np.searchsorted(starts, rows, side="right") - 1
        every.update(np.unique(numbers).tolist())
        valued.update(np.unique(numbers[true_flags(operand.values(batch).is_valid())]).tolist())
    return every, valued


def _is_finite(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
