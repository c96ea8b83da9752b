"""Finding records' keys in a table, where neither need fit in memory.

A table is divided into cells by the leading bits of its keys' hashes. If it has one cell, each task
holds that while it reads its records. Otherwise the records' hashes and row numbers are divided
likewise, each cell's are looked up together, and what was found is sorted back into row order.
Either way the records stay where they are.
"""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.engine.annotations import Annotations, RowSpan, spill_annotations, with_rows
from mlindex.engine.pieces import Piece
from mlindex.engine.records import Records
from mlindex.engine.spills import NOWHERE, Cells, SortKeys, Spilled, bits_for, one_round
from mlindex.engine.tasks import Output, Task, grouped
from mlindex.engine.work import Work
from mlindex.index.arrays import as_numpy, int_array, join, take
from mlindex.index.records import ROW

# In a table's cells, ROW holds a hash's high half, by which they are divided.
LOW = "__low__"
_ASKER = "__asker__"  # The number of the row that a hash is from.

HASH_BYTES = 16
_BATCH_BYTES = 4 << 20

Used: TypeAlias = dict[str, NDArray[np.bool_]]  # For each cell, which entries some row matched.


class Hashes(NamedTuple):
    """The two halves of the hashes of the keys at `rows`. A null has no hash."""

    rows: NDArray[np.int64]
    high: NDArray[np.uint64]
    low: NDArray[np.uint64]


class Hasher(Protocol):
    @property
    def holds_gil(self) -> bool: ...

    def field(self, schema: pa.Schema) -> str:
        """The field that holds the keys."""

    def hashes(self, batch: pa.RecordBatch) -> Hashes: ...


class TableCell(Protocol):
    def read(self) -> Iterator[pa.RecordBatch]:
        """Batches that `hashed_batch` has made."""


class Entries(NamedTuple):
    """Hashes in ascending order, with the fields that their keys bring."""

    high: NDArray[np.uint64]
    low: NDArray[np.uint64]
    values: pa.RecordBatch
    repeats: NDArray[np.int64]

    @classmethod
    def of(cls, cell: TableCell) -> "Entries":
        """A cell in memory. Of a repeated hash it keeps the first, whose place is in `repeats`."""
        whole = join(list(cell.read()))
        high, low = as_numpy(whole[ROW], np.uint64), as_numpy(whole[LOW], np.uint64)
        order, repeats = _hash_order(high, low)
        places, order = (np.cumsum(~repeats) - 1)[repeats], order[~repeats]
        values = take(whole, order).drop_columns([ROW, LOW])
        return cls(high[order], low[order], values, places)

    def at(self, places: NDArray[np.int64]) -> "Entries":
        """Only the hashes at `places`, which ascend."""
        return Entries(self.high[places], self.low[places], pa.record_batch({}), places[:0])

    def find(self, high: NDArray[np.uint64], low: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Each hash's place among the entries, or -1."""
        found = np.full(len(high), -1)
        asking = np.argsort(high)  # A search in order stays in the processor's cache.
        places = np.searchsorted(self.high, high[asking])
        while len(asking):  # Again only for those whose high half several entries share.
            near = places < len(self.high)
            near[near] = self.high[places[near]] == high[asking[near]]
            asking, places = asking[near], places[near]
            same = self.low[places] == low[asking]
            found[asking[same]] = places[same]
            asking, places = asking[~same], places[~same] + 1
        return found


def _hash_order(
    high: NDArray[np.uint64], low: NDArray[np.uint64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The stable order that sorts hashes, and which of them then equal the one before."""
    order = np.argsort(high)
    ascending = high[order]
    repeats = np.concatenate([[False], ascending[1:] == ascending[:-1]])[: len(order)]
    if repeats.any():
        tied = np.flatnonzero(repeats | np.roll(repeats, -1))
        order[tied] = order[tied][np.lexsort((order[tied], low[order[tied]], ascending[tied]))]
        repeats[1:] &= low[order[1:]] == low[order[:-1]]
    return order, repeats


def hashed_batch(
    fields: Mapping[str, pa.Array], high: NDArray[np.uint64], low: NDArray[np.uint64]
) -> pa.RecordBatch:
    """Rows of a table's cell."""
    halves = {LOW: int_array(low.view(np.int64)), ROW: int_array(high.view(np.int64))}
    return pa.record_batch({**fields, **halves})


def _hashed_schema(schema: pa.Schema) -> pa.Schema:
    return with_rows(schema.append(pa.field(LOW, pa.int64())))


@dataclass(frozen=True)
class Table:
    """`cells` by their `depth` leading bits. `schema` has the fields that a key brings."""

    depth: int
    cells: Mapping[str, TableCell]
    schema: pa.Schema


@dataclass(frozen=True)
class _TableRows:
    """The hashes of a batch's keys, with its `fields`.

    A key comes at most twice, so that one which is repeated a million times overfills no cell.
    """

    key: Hasher
    fields: tuple[str, ...]

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        rows, high, low = self.key.hashes(batch)
        ascending = np.sort(high)
        if (ascending[2:] == ascending[:-2]).any():
            order, repeats = _hash_order(high, low)
            kept = np.sort(order[~(repeats & np.roll(repeats, 1))])
            rows, high, low = rows[kept], high[kept], low[kept]
        values = batch.select(self.fields)
        if self.fields and len(rows) < len(batch):
            values = take(values, rows)
        return hashed_batch(dict(zip(self.fields, values.columns, strict=True)), high, low)


@dataclass(frozen=True)
class _Questions:
    """The hashes of a batch's keys, with their rows' numbers."""

    key: Hasher

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        rows, high, low = self.key.hashes(batch)
        return hashed_batch({_ASKER: int_array(as_numpy(batch[ROW], np.int64)[rows])}, high, low)


def table_of(
    parts: Sequence[tuple[Records, Hasher]], schema: pa.Schema, work: Work, title: str
) -> Table:
    """Spill the hashes of `parts` in their order, with the fields of `schema`."""
    parts = [(records.measured(work), key) for records, key in parts]
    size = sum(records.rows * (records.size + HASH_BYTES) for records, _ in parts)
    bits, cells = one_round(bits_for(size)), Cells(work, _hashed_schema(schema), title)
    scatters = [
        cells.scatter(
            share.only([key.field(records.schema), *schema.names]),
            bits=bits,
            select=_TableRows(key, tuple(schema.names)),
        )
        for records, key in parts
        for share in records.shares(work)
    ]
    cells.fill(scatters, holds_gil=any(records.many and key.holds_gil for records, key in parts))
    depth = bits_for(cells.decoded_bytes)  # The size was a guess, so cells are split or merged.
    cells.split_to(max(depth, bits))
    merged = itertools.groupby(sorted(cells.blocks.items()), lambda item: item[0][1][:depth])
    pieces = {
        prefix: cells.piece([block for _, blocks in group for block in blocks])
        for prefix, group in merged
    }
    return Table(depth, pieces, schema)


class Answers(NamedTuple):
    """Each block's rows, and a compressed byte for each entry, which is 1 if it was found."""

    spans: list[RowSpan]
    used: bytes


@dataclass(frozen=True)
class _SearchCell(Task[Answers]):
    """Looks up hashes in one cell, and spills its fields with the number of each row that asked.

    `asked` are records if there is a `key`, and otherwise their `_Questions`.
    """

    cell: TableCell
    asked: Piece
    key: Hasher | None

    @property
    def rows(self) -> int:
        return self.asked.rows

    def __call__(self) -> Output[Answers]:
        entries = Entries.of(self.cell)
        used, step = np.zeros(len(entries.high), bool), _rows_at_once(entries.values)

        def found() -> Iterator[pa.RecordBatch]:
            batches = self.asked.read()
            for batch in map(_Questions(self.key), batches) if self.key else batches:
                places = entries.find(*(as_numpy(batch[half], np.uint64) for half in (ROW, LOW)))
                rows, places = as_numpy(batch[_ASKER], np.int64)[places >= 0], places[places >= 0]
                used[places] = True
                for start in range(0, len(rows), step):
                    values = take(entries.values, places[start : start + step])
                    yield values.append_column(ROW, int_array(rows[start : start + step]))

        blocks, spans = spill_annotations(self, found())
        return Output(blocks, Answers(spans, zlib.compress(used.tobytes(), 1)))


def _rows_at_once(values: pa.RecordBatch) -> int:
    """How many entries make a batch, even if every record asks for the longest text."""
    widest = 8.0
    for column in values.columns:
        if column.type in (pa.string(), pa.binary()):
            widest += pc.max(pc.binary_length(column)).as_py() or 0
        else:
            widest += column.nbytes / len(column)
    return max(1, int(_BATCH_BYTES / widest))


@dataclass(frozen=True)
class _Annotate(Task[list[RowSpan]]):
    piece: Spilled

    @property
    def rows(self) -> int:
        return self.piece.rows

    def __call__(self) -> Output[list[RowSpan]]:
        return Output(*spill_annotations(self, self.piece.read()))


def look_up(
    records: Records, key: Hasher, table: Table, work: Work, title: str
) -> tuple[Annotations, Used]:
    """The rows whose keys `table` has, with its fields, of which it must have some."""
    matches, used = Annotations(work.scratch, with_rows(table.schema)), Used()
    if not (table.cells and records.rows):
        return matches, used
    asked = [share.only([key.field(records.schema)]) for share in records.shares(work)]
    holds_gil = records.many and key.holds_gil
    if table.depth:
        hashes = Cells(work, _hashed_schema(pa.schema({_ASKER: pa.int64()})), title)
        how = {"bits": one_round(table.depth), "select": _Questions(key)}
        hashes.fill([hashes.scatter(one, NOWHERE, **how) for one in asked], holds_gil=holds_gil)
        hashes.split_to(table.depth)
        searches = [
            (prefix, _SearchCell(work.scratch, table.cells[prefix], hashes.piece(group), None))
            for (_, prefix), blocks in sorted(hashes.blocks.items())
            if prefix in table.cells
            # These stream their hashes, so they can take more, and load their cell less often.
            for group in grouped(blocks, lambda block: block.decoded_bytes / 4)
        ]
    else:
        searches = [("", _SearchCell(work.scratch, table.cells[""], one, key)) for one in asked]
    outputs = work.outputs([task for _, task in searches], title, holds_gil=holds_gil)
    for (prefix, _), output in zip(searches, outputs, strict=True):
        matches.add(output.blocks, output.result.spans)
        flags = np.frombuffer(zlib.decompress(output.result.used), bool)
        used[prefix] = used[prefix] | flags if prefix in used else flags
    return _in_row_order(matches, records.rows, work, title) if table.depth else matches, used


def _in_row_order(found: Annotations, rows: int, work: Work, title: str) -> Annotations:
    # The numbers are scaled to fill all 64 bits, so that leading bits divide them evenly.
    cells = Cells(work, found.schema, title, SortKeys(scale=(2**64 - 1) // rows))
    cells.add(itertools.repeat((NOWHERE, "")), found.blocks)
    ordered = Annotations(work.scratch, found.schema)
    tasks = [_Annotate(work.scratch, piece) for _, piece in cells.in_key_order()]
    for output in work.outputs(tasks, title):
        ordered.add(output.blocks, output.result)
    return ordered
