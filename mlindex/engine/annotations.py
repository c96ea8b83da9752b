"""Spilled facts about some of a source's rows, in row order: what a join found, or which rows go.

A later task reads them beside the records themselves, which therefore never have to be moved.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.engine.pieces import Columns, Piece, read_pieces, without
from mlindex.engine.spills import Spilled
from mlindex.engine.steps import cast
from mlindex.engine.tasks import Block, Task
from mlindex.index.arrays import as_numpy, bool_array, empty_batch, filtered, int_array, with_column
from mlindex.index.records import ROW
from mlindex.storage import Location

T = TypeVar("T")


class RowSpan(NamedTuple):
    """The numbers of a block's first and last rows."""

    first: int
    last: int


def spill_annotations(
    task: Task[T], batches: Iterable[pa.RecordBatch]
) -> tuple[list[Block], list[RowSpan]]:
    """Write batches whose field ROW ascends."""
    spans = []

    def noted(batch: pa.RecordBatch) -> pa.RecordBatch:
        spans.append(RowSpan(*as_numpy(batch[ROW], np.int64)[[0, -1]].tolist()))
        return batch

    return task.spill(noted(batch) for batch in batches if batch.num_rows), spans


def with_rows(schema: pa.Schema) -> pa.Schema:
    return schema.append(pa.field(ROW, pa.int64()))


@dataclass(frozen=True)
class Annotations:
    """Blocks of `schema`, whose field ROW has the numbers of the rows that they are about."""

    folder: Location = field(compare=False)
    schema: pa.Schema
    blocks: list[Block] = field(default_factory=list)
    spans: list[RowSpan] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(block.node.rows for block in self.blocks)

    def add(self, blocks: Sequence[Block], spans: Sequence[RowSpan]) -> None:
        self.blocks.extend(blocks)
        self.spans.extend(spans)

    def around(self, start: int, stop: int) -> "Annotations":
        """The blocks that may be about rows `start` to `stop`."""
        low = bisect_left(self.spans, start, key=lambda span: span.last)
        high = bisect_left(self.spans, stop, key=lambda span: span.first)
        return replace(self, blocks=self.blocks[low:high], spans=self.spans[low:high])

    def beside(
        self, batches: Iterable[pa.RecordBatch], first_row: int
    ) -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64], pa.RecordBatch]]:
        """Slices of `batches`, each with the places in it that are annotated, and with what.

        A slice ends where a block does, so what comes with it is never larger than a block.
        """
        blocks, row = Spilled(self.folder, self.schema, self.blocks).read(), first_row
        block = nothing = empty_batch(self.schema)
        rows = np.zeros(0, np.int64)
        for batch in batches:
            while batch.num_rows:
                while not len(rows) or rows[-1] < row:
                    block = next(blocks, nothing)
                    rows = as_numpy(block[ROW], np.int64)
                    if block is nothing:
                        break
                count = min(len(batch), int(rows[-1]) + 1 - row) if len(rows) else len(batch)
                low, high = np.searchsorted(rows, [row, row + count]).tolist()
                yield batch[:count], rows[low:high] - row, block[low:high]
                batch, row = batch[count:], row + count


@dataclass(frozen=True)
class Annotated:
    """A piece that begins at row `first_row`, with `fields` from `matches`.

    A record that has no match gets null, or keeps its value of a field that is among `replaced`.
    """

    piece: Piece
    first_row: int
    matches: Annotations
    fields: pa.Schema
    replaced: tuple[str, ...]

    @property
    def rows(self) -> int:
        return self.piece.rows

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        wanted = [field for field in self.fields if columns is None or field.name in columns]
        added = (name for name in self.fields.names if name not in self.replaced)
        batches = read_pieces([self.piece], without(columns, *added))
        if not wanted:
            yield from batches
            return
        for batch, places, found in self.matches.beside(batches, self.first_row):
            # Each record's place in what was found, followed by what the records had.
            picks = np.arange(len(batch)) + len(found)
            picks[places] = np.arange(len(found))
            for one in wanted:
                column = cast(found[one.name], one)
                if len(found) < len(batch):
                    had = batch[one.name] if one.name in self.replaced else pa.nulls(len(batch))
                    had = pa.nulls(len(had), one.type) if had.null_count == len(had) else had
                    column = pa.concat_arrays([column, cast(had, one)]).take(int_array(picks))
                batch = with_column(batch, one.name, column)
            yield batch


@dataclass(frozen=True)
class Sifted:
    """A piece that began at row `first_row`, without the rows in `drops`, which are all its own."""

    piece: Piece
    first_row: int
    drops: Annotations

    @property
    def rows(self) -> int:
        return self.piece.rows - self.drops.rows

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        batches = read_pieces([self.piece], columns)
        for batch, places, _ in self.drops.beside(batches, self.first_row):
            kept = np.ones(len(batch), bool)
            kept[places] = False
            yield filtered(batch, bool_array(kept)) if len(places) else batch
