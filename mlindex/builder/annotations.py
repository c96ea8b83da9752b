"""Spilled facts about some of a source's rows, in row order: what a join found, or which rows go.

A later task reads them beside the records themselves, which therefore never have to be moved.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.builder.running import Work
from mlindex.builder.spills import Block, Spilled, Tally, keys_of
from mlindex.builder.tasks import Output, grouped, key_of
from mlindex.index.leaf import encode_leaf
from mlindex.index.node import encode_branch
from mlindex.storage import Location


class Annotator(Protocol):
    """Reads `rows` records, and gives batches whose sort keys are row numbers, ascending."""

    @property
    def rows(self) -> int: ...

    @property
    def key(self) -> str: ...

    def __call__(self, tally: Tally) -> Iterator[pa.RecordBatch]: ...


class _Range(NamedTuple):
    """A block, with the numbers of its first and last rows."""

    first: int
    last: int
    block: Block


@dataclass(frozen=True)
class _Write:
    """Spills each batch as a block. The details are the tally, and each block's rows and size."""

    folder: Location
    annotator: Annotator

    @property
    def key(self) -> str:
        return key_of("annotate", self.annotator.key)

    def __call__(self) -> Output:
        tally: Tally = {}
        nodes, details = [], []
        batches = (batch for batch in self.annotator(tally) if batch.num_rows)
        for held in grouped(batches, lambda batch: batch.nbytes):
            data, written = encode_leaf(held[0].schema, held)
            (self.folder / written[0].path).write(data)
            nodes += written
            details += [(*keys_of(batch)[[0, -1]].tolist(), batch.nbytes) for batch in held]
            held.clear()
        return Output(encode_branch(nodes), sum(node.rows for node in nodes), [tally, details])


@dataclass(frozen=True)
class Annotations:
    """Batches of `schema`, whose sort keys are the numbers of the rows that they are about."""

    folder: Location
    schema: pa.Schema
    ranges: list[_Range]

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def piece(self) -> Spilled:
        return Spilled(self.folder, self.schema, [one.block for one in self.ranges])

    def fill(
        self, annotators: Sequence[Annotator], work: Work, title: str, *, holds_gil: bool = False
    ) -> Iterator[Tally]:
        """Add what `annotators` give, which must be in row order, and yield each one's tally."""
        tasks = (_Write(self.folder, annotator) for annotator in annotators)
        with work.report.stage(title, sum(one.rows for one in annotators)) as progress:
            outputs = work.journal.outputs(tasks, holds_gil=holds_gil)
            for annotator, output in zip(annotators, outputs, strict=True):
                tally, details = output.details
                for node, (first, last, size) in zip(output.nodes(), details, strict=True):
                    self.ranges.append(_Range(first, last, Block(node, size)))
                progress(annotator.rows)
                yield tally

    def around(self, start: int, stop: int) -> "Annotations":
        """The blocks that may be about rows `start` to `stop`."""
        low = bisect_left(self.ranges, start, key=lambda one: one.last)
        high = bisect_left(self.ranges, stop, key=lambda one: one.first)
        return Annotations(self.folder, self.schema, self.ranges[low:high])

    def beside(
        self, batches: Iterable[pa.RecordBatch], first_row: int
    ) -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64], pa.RecordBatch]]:
        """Slices of `batches`, each with the places in it that are annotated, and with what.

        A slice ends where a block does, so what comes with it is never larger than a block.
        """
        blocks, row = self.piece.read(), first_row
        nothing = pa.record_batch([pa.nulls(0, f.type) for f in self.schema], schema=self.schema)
        block, rows = nothing, np.zeros(0, np.int64)
        for batch in batches:
            while batch.num_rows:
                while not len(rows) or rows[-1] < row:
                    block = next(blocks, nothing)
                    rows = keys_of(block).view(np.int64)
                    if block is nothing:
                        break
                count = min(len(batch), int(rows[-1]) + 1 - row) if len(rows) else len(batch)
                low, high = np.searchsorted(rows, [row, row + count]).tolist()
                yield batch[:count], rows[low:high] - row, block[low:high]
                batch, row = batch[count:], row + count
