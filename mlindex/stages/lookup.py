"""Finding records' keys in a table, where neither need fit in memory.

A table is divided into cells by the leading bits of its keys' hashes. If it has one cell, each task
holds that while it reads its records. Otherwise the records' hashes and row numbers are divided
likewise, each cell's are looked up together, and what was found is sorted back into row order.
Either way the records stay where they are.
"""

import base64
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.builder.annotations import Annotations
from mlindex.builder.running import Work
from mlindex.builder.spills import (
    SORT_KEY,
    Cells,
    Place,
    Routed,
    Spilled,
    Tally,
    bits_for,
    keyed,
    keys_of,
    one_round,
    with_keys,
)
from mlindex.builder.tasks import grouped, key_of
from mlindex.index.arrays import int_array
from mlindex.stages.keys import Entries, Hashes, Key, at_most_twice
from mlindex.stages.records import Records, Share

# Beside the sort key, which is a hash's high half. No stored field can have these names.
LOW = "__source__"
_NUMBER = "__bucket__"

_BATCH_BYTES = 4 << 20
_HASH_BYTES = 16
_NOWHERE = [Place()]


class TableCell(Protocol):
    @property
    def key(self) -> str: ...

    def load(self) -> Entries: ...


@dataclass(frozen=True)
class Table:
    """`cells` by their `depth` leading bits. `schema` has the fields that a key brings."""

    depth: int
    cells: Mapping[str, TableCell]
    schema: pa.Schema


class Found(NamedTuple):
    """The rows whose keys a table has, with its fields, and how many entries some row matched."""

    matches: Annotations
    used: int


@dataclass(frozen=True)
class _Hashed:
    """The hashes of a share's keys, with the records' `fields`, or else with their row numbers."""

    share: Share
    of: Key
    fields: tuple[str, ...] | None

    @property
    def rows(self) -> int:
        return self.share.rows

    @property
    def key(self) -> str:
        return key_of("hashed", self.share.key, self.of, self.fields)

    def hashes(self) -> Iterator[Hashes]:
        for first, batch in self.share.read():
            rows, high, low = self.of.hashes(batch)
            yield Hashes(first + rows, high, low)

    def __call__(self, tally: Tally) -> Iterator[Routed]:
        for first, batch in self.share.read():
            rows, high, low = self.of.hashes(batch)
            if self.fields is None:
                kept = pa.record_batch({_NUMBER: int_array(first + rows)})
            else:
                rows, high, low = at_most_twice(Hashes(rows, high, low))
                kept = batch.select(self.fields)
                kept = kept if len(rows) == len(batch) else kept.take(int_array(rows))
            columns = [*kept.columns, int_array(low.view(np.int64)), int_array(high.view(np.int64))]
            yield pa.record_batch(columns, schema=_hashed_schema(kept.schema)), None, _NOWHERE


def _hashed_schema(schema: pa.Schema) -> pa.Schema:
    return keyed(schema.append(pa.field(LOW, pa.int64())))


def divide(
    parts: Sequence[tuple[Records, Key]], schema: pa.Schema, work: Work, title: str
) -> tuple[int, dict[str, Spilled]]:
    """Spill the hashes of `parts`, with the fields of `schema`, as a table's depth and cells."""
    size = sum(records.rows * (records.size + _HASH_BYTES) for records, _ in parts)
    bits = one_round(bits_for(size))
    feeds = [
        (
            _Hashed(share.only([key.field(records.schema), *schema.names]), key, (*schema.names,)),
            bits,
        )
        for records, key in parts
        for share in records.shares()
    ]
    cells = Cells(work, _hashed_schema(schema), title)
    for _ in cells.fill(feeds, holds_gil=any(r.many and k.holds_gil for r, k in parts)):
        pass
    depth = bits_for(cells.decoded_bytes)  # The size was a guess, so cells are split or merged.
    cells.split_to(max(depth, bits))
    merged = itertools.groupby(sorted(cells.blocks.items()), lambda item: item[0][1][:depth])
    return depth, {
        prefix: cells.piece([block for _, blocks in group for block in blocks])
        for prefix, group in merged
    }


@dataclass(frozen=True)
class _Search:
    """Looks up hashes in one cell, and gives its fields with each found row's number as the key.

    The tally has a bit for each entry, which is set if it was found.
    """

    cell: TableCell
    asked: _Hashed | Spilled

    @property
    def rows(self) -> int:
        return self.asked.rows

    @property
    def key(self) -> str:
        return key_of("search", self.cell.key, self.asked.key)

    def __call__(self, tally: Tally) -> Iterator[pa.RecordBatch]:
        entries = self.cell.load()
        used = np.zeros(len(entries.high), bool)
        step = _rows_at_once(entries.values)
        for rows, high, low in self._hashes():
            places = entries.find(high, low)
            rows, places = rows[places >= 0], places[places >= 0]
            used[places] = True
            for start in range(0, len(rows), step):
                some = slice(start, start + step)
                if entries.values is None:
                    yield pa.record_batch({SORT_KEY: int_array(rows[some])})
                else:
                    values = entries.values.take(int_array(places[some]))
                    yield values.append_column(SORT_KEY, int_array(rows[some]))
        tally["used"] = base64.b64encode(zlib.compress(np.packbits(used).tobytes(), 1)).decode()

    def _hashes(self) -> Iterator[Hashes]:
        if isinstance(self.asked, _Hashed):
            return self.asked.hashes()
        return (
            Hashes(keys_of(batch, _NUMBER).view(np.int64), keys_of(batch), keys_of(batch, LOW))
            for batch in self.asked.read()
        )


def _rows_at_once(values: pa.RecordBatch | None) -> int:
    """How many entries make a batch, even if every record asks for the longest text."""
    widest = 8.0
    for column in values.columns if values is not None and len(values) else ():
        if column.type in (pa.string(), pa.binary()):
            widest += pc.max(pc.binary_length(column)).as_py() or 0
        else:
            widest += column.nbytes / len(column)
    return max(1, int(_BATCH_BYTES / widest))


@dataclass(frozen=True)
class _Spread:
    """A search whose row numbers are multiplied by `scale`, so that they fill all 64 bits."""

    search: _Search
    scale: int

    @property
    def rows(self) -> int:
        return self.search.rows

    @property
    def key(self) -> str:
        return key_of(self.search.key, self.scale)

    def __call__(self, tally: Tally) -> Iterator[Routed]:
        for batch in self.search(tally):
            keys = keys_of(batch) * np.uint64(self.scale)
            yield with_keys(batch.drop_columns(SORT_KEY), keys), None, _NOWHERE


@dataclass(frozen=True)
class _Sorted:
    """A cell of what was spread, in row order and with plain row numbers again."""

    cell: Spilled
    scale: int

    @property
    def rows(self) -> int:
        return self.cell.rows

    @property
    def key(self) -> str:
        return key_of("sorted", self.cell.key, self.scale)

    def __call__(self, tally: Tally) -> Iterator[pa.RecordBatch]:
        for batch in self.cell.read():
            yield with_keys(batch.drop_columns(SORT_KEY), keys_of(batch) // np.uint64(self.scale))


def look_up(records: Records, key: Key, table: Table, work: Work, title: str) -> Found:
    matches = Annotations(work.scratch, keyed(table.schema), [])
    if not table.cells:
        return Found(matches, 0)
    field, holds_gil = key.field(records.schema), records.many and key.holds_gil
    asked = [_Hashed(share.only([field]), key, None) for share in records.shares()]
    if not table.depth:
        searches = [_Search(table.cells[""], one) for one in asked]
        tallies = matches.fill(searches, work, title, holds_gil=holds_gil)
        return Found(matches, _count_used(searches, tallies))

    hashes = Cells(work, _hashed_schema(pa.schema({_NUMBER: pa.int64()})), title)
    for _ in hashes.fill(((one, one_round(table.depth)) for one in asked), holds_gil=holds_gil):
        pass
    hashes.split_to(table.depth)
    searches = [
        # These stream their hashes, so they can take more, and load their cell less often.
        _Search(table.cells[prefix], hashes.piece(group))
        for (_, prefix), blocks in sorted(hashes.blocks.items())
        if prefix in table.cells
        for group in grouped(blocks, lambda block: block.decoded_bytes / 4)
    ]
    found, scale = Cells(work, matches.schema, title), (2**64 - 1) // max(1, records.rows)
    bits = one_round(table.depth) if len(table.schema) else one_round(bits_for(8 * records.rows))
    used = _count_used(searches, found.fill((_Spread(one, scale), bits) for one in searches))
    found.split_to_fit()
    cells = [found.piece(blocks, sort=True) for _, blocks in sorted(found.blocks.items())]
    for _ in matches.fill([_Sorted(cell, scale) for cell in cells], work, title):
        pass
    return Found(matches, used)


def _count_used(searches: Sequence[_Search], tallies: Iterable[Tally]) -> int:
    """How many entries were found. The searches of one cell follow each other."""
    count = 0
    pairs = zip(searches, tallies, strict=True)
    for _, group in itertools.groupby(pairs, lambda pair: id(pair[0].cell)):
        used = 0
        for _, tally in group:
            used |= int.from_bytes(zlib.decompress(base64.b64decode(tally["used"])))
        count += used.bit_count()
    return count
