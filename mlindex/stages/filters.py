"""Which records are kept: by conditions, and by the flags that lists of keys have set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.builder.annotations import Annotations
from mlindex.builder.running import Work
from mlindex.builder.spills import SORT_KEY, Tally, keyed, keys_of
from mlindex.builder.tasks import key_of, read_pieces
from mlindex.engine.pieces import Piece
from mlindex.index.arrays import bool_array, int_array, strings, true_flags
from mlindex.stages.keys import Key, top_field
from mlindex.stages.operands import Operand, is_quoted
from mlindex.stages.records import Records, Select, Share, only
from mlindex.stages.where import Condition
from mlindex.wording import counted

_FLAG = "__listed__ "


class Filter(Protocol):
    @property
    def operand(self) -> Operand: ...

    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        """True for the records to keep."""


@dataclass(frozen=True)
class Flagged:
    """Keeps the records whose flag is as `wanted`."""

    operand: Operand
    wanted: bool

    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        flags = self.operand.values(batch)
        return flags if self.wanted else pc.invert(flags)


def flag_name(number: int) -> str:
    """The field that tells which records are in the list `number`, until they are filtered."""
    return f"{_FLAG}{number}"


def without_flags(schema: pa.Schema) -> pa.Schema:
    return pa.schema(field for field in schema if not field.name.startswith(_FLAG))


@dataclass(frozen=True)
class NoneOf:
    """The condition `FIELD not in ...`, with hashes in place of the values."""

    operand: Operand
    hashes: tuple[int, ...]

    @classmethod
    def instead_of(cls, condition: Condition, batch: pa.RecordBatch) -> "Condition | NoneOf":
        """`condition` without the values of the records that it removes, if it names any."""
        kind = condition.operand.values(batch).type
        is_whole = pa.types.is_integer(kind) and not condition.operand.length
        values = [v[1:-1] if is_quoted(v) else v for v in condition.values if v != "null"]
        names_keys = values and condition.operator in ("!=", "not in")
        if not names_keys or not (is_whole or pa.types.is_string(kind)):
            return condition
        if is_whole and not all(one.lstrip("-").isdecimal() for one in values):
            return condition
        listed = pa.record_batch({"key": strings([one.encode() for one in values])})
        _, high, low = Key(Operand("key"), numerals=is_whole).hashes(listed)
        return cls(condition.operand, tuple(sorted(map(_whole, high.tolist(), low.tolist()))))

    def __str__(self) -> str:
        return f"{self.operand} not in ({counted(len(self.hashes), 'value')})"

    def saved(self) -> dict[str, Any]:
        return {"field": str(self.operand), "hashes": [f"{one:032x}" for one in self.hashes]}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "NoneOf":
        return cls(Operand.parse(saved["field"]), tuple(int(one, 16) for one in saved["hashes"]))

    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        rows, high, low = Key(self.operand).hashes(batch)
        kept = np.zeros(len(batch), bool)
        kept[rows] = True
        for one in self.hashes:
            kept[rows[(high == np.uint64(one >> 64)) & (low == np.uint64(one % 2**64))]] = False
        return bool_array(kept)


def _whole(high: int, low: int) -> int:
    return high << 64 | low


def kept_by(filters: Sequence[Filter], batch: pa.RecordBatch, tally: Tally) -> NDArray[np.bool_]:
    """Which records pass all `filters`. The tally counts those that fail each one."""
    kept = np.ones(len(batch), bool)
    failed = tally.setdefault("failed", [0] * len(filters))
    for number, one in enumerate(filters):
        passed = true_flags(one.mask(batch))
        failed[number] += len(batch) - int(np.count_nonzero(passed))
        kept &= passed
    tally["dropped"] = tally.get("dropped", 0) + len(batch) - int(np.count_nonzero(kept))
    return kept


@dataclass(frozen=True)
class _Sift:
    """Finds the rows that `filters` drop."""

    share: Share
    filters: Sequence[Filter]

    @property
    def rows(self) -> int:
        return self.share.rows

    @property
    def key(self) -> str:
        return key_of("sift", self.share.key, self.filters)

    def __call__(self, tally: Tally) -> Iterator[pa.RecordBatch]:
        for first, batch in self.share.read():
            dropped = first + np.flatnonzero(~kept_by(self.filters, batch, tally))
            yield pa.record_batch({SORT_KEY: int_array(dropped)})


@dataclass(frozen=True)
class Sifted:
    """A piece that began at row `first_row`, without the rows in `drops`, which are all its own."""

    piece: Piece
    first_row: int
    drops: Annotations

    @property
    def rows(self) -> int:
        return self.piece.rows - self.drops.rows

    @property
    def key(self) -> str:
        return key_of("sifted", self.piece.key, self.first_row, self.drops.piece.key)

    def only(self, names: Sequence[str]) -> Piece:
        return replace(self, piece=only(self.piece, names))

    def dropped(self) -> Iterator[NDArray[np.int64]]:
        """The rows that are left out, counted from the start of the piece."""
        for batch in self.drops.piece.read():
            yield keys_of(batch).view(np.int64) - self.first_row

    def read(self) -> Iterator[pa.RecordBatch]:
        for batch, places, _ in self.drops.beside(read_pieces([self.piece]), self.first_row):
            kept = np.ones(len(batch), bool)
            kept[places] = False
            yield batch.filter(bool_array(kept)) if len(places) else batch


def sift(
    records: Records, filters: Sequence[Filter], columns: Sequence[str], work: Work, title: str
) -> tuple[list[Sifted], list[Tally]]:
    """Each piece with `columns` and without what `filters` drop, and the tasks' tallies.

    Only the numbers of the dropped rows are spilled, so the records are read once more later.
    """
    drops, tallies = Annotations(work.scratch, keyed(pa.schema([])), []), []
    if filters:
        names = list(dict.fromkeys(top_field(one.operand, records.schema) for one in filters))
        sifts = [_Sift(share.only(names), filters) for share in records.shares()]
        tallies = list(drops.fill(sifts, work, title))
    narrowed = [only(piece, columns) for piece in records.pieces]
    kept = replace(records, pieces=narrowed).mapped(Select(tuple(columns), tuple(columns)))
    pieces = [Sifted(p, row, drops.around(row, row + p.rows)) for row, p in kept.numbered()]
    return pieces, tallies
