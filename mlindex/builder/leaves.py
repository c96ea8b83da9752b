"""The tasks that turn a partition's pieces into leaves."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from mlindex.builder.statistics import statistics_of
from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.tasks import Block, Output, Task
from mlindex.index.arrays import join
from mlindex.index.fingerprint import Digest
from mlindex.index.leaf import encode_leaf
from mlindex.index.statistics import Statistics, combined, encode_statistics
from mlindex.order.lanes import widening

# The sampling order depends on these three and on `widening`, through `run_rows`.
_RUN_ROWS = 1024
_RUN_BYTES = 256 << 10
_MISJUDGED_RUN_BYTES = 4 << 20

_BLOCK_BYTES = 2 * _RUN_BYTES  # A run that is larger becomes several blocks.
_HELD_BYTES = 8 << 20  # The most of an unfinished run that is kept before it is written.
# Small batches are joined until they reach either of these: for each column, or in all.
_COLUMN_BYTES, _JOINED_BYTES = 8 << 10, 32 << 20
_LEAF_BYTES = 128 << 20  # Decoded; text shrinks to about a third.

_Sized: TypeAlias = tuple[pa.RecordBatch, int]  # A block and its decoded bytes.


def run_rows_for(record_size: float, columns: int) -> int:
    """The largest power of two whose run is within the limits."""
    rows = _RUN_ROWS
    while rows > 1 and rows * record_size > _RUN_BYTES * widening(columns):
        rows //= 2
    return rows


def corrected_run_rows(run_rows: int, record_size: float, columns: int) -> int:
    """`run_rows`, unless the records turned out far larger than the first ones, on average.

    The blocks need not be written again: large records are in small blocks already, so reading a
    run wastes about one block at most.
    """
    is_misjudged = run_rows * record_size > _MISJUDGED_RUN_BYTES * widening(columns)
    return run_rows_for(record_size, columns) if is_misjudged else run_rows


def block_rows_for(run_rows: int, record_size: float, columns: int) -> int:
    """A run, so that reading one wastes nothing. Several short runs of many columns share one."""
    if widening(columns) == 1:
        return run_rows
    return run_rows * max(1, run_rows_for(record_size, columns) // run_rows)


class LeafFacts(NamedTuple):
    """What is known of the records that a task wrote. `statistics` are as their file has them."""

    digest: Digest
    statistics: dict[str, list[Any]]


@dataclass(frozen=True)
class WriteLeaves(Task[LeafFacts]):
    """Writes consecutive pieces, whose first record is row `first_row` of its partition.

    Blocks end at multiples of `block_rows` in the partition's numbering, as runs do.
    """

    schema: pa.Schema
    pieces: Sequence[Piece]
    first_row: int
    block_rows: int
    leaf_rows: int | None

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def __call__(self) -> Output[LeafFacts]:
        digest, row = Digest(), self.first_row
        statistics: Statistics = {}

        def batches() -> Iterator[pa.RecordBatch]:
            nonlocal digest, statistics
            names = self.schema.names
            for batch in _joined(whole.select(names) for whole in read_pieces(self.pieces, names)):
                digest = digest.extended(batch)
                statistics = combined(statistics, statistics_of(batch))
                yield batch

        def one_leaf(blocks: Iterator[_Sized], sizes: list[int]) -> Iterator[pa.RecordBatch]:
            nonlocal row
            decoded = 0
            for block, size in blocks:
                yield block
                sizes.append(size)
                decoded, row = decoded + size, row + len(block)
                if decoded >= _LEAF_BYTES or row % self._leaf_period == 0:
                    return

        written, blocks = list[Block](), self._blocks(batches())
        for first in blocks:
            sizes: list[int] = []
            data, nodes = encode_leaf(
                self.schema, one_leaf(itertools.chain([first], blocks), sizes)
            )
            (self.folder / nodes[0].path).write(data)
            written += map(Block, nodes, sizes)
            del data  # Or it would stay beside the next leaf.
        return Output(written, LeafFacts(digest, encode_statistics(statistics)))

    @property
    def _leaf_period(self) -> int:
        """Leaves end at multiples of this: `leaf_rows`, in whole blocks if it can be."""
        rows = self.leaf_rows or 1 << 62
        return rows - rows % self.block_rows or rows

    def _blocks(self, batches: Iterator[pa.RecordBatch]) -> Iterator[_Sized]:
        row, period = self.first_row, self._leaf_period
        held: list[pa.RecordBatch] = []
        size = 0
        for batch in batches:
            start = 0
            while start < len(batch):
                room = min(self.block_rows - row % self.block_rows, period - row % period)
                part = batch.slice(start, room)
                held.append(part)
                start, row = start + len(part), row + len(part)
                if len(part) == room or (size := size + part.nbytes) > _HELD_BYTES:
                    yield from _split(join(held), row)
                    held, size = [], 0
        if held:
            yield from _split(join(held), row)


def _joined(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The same records, in batches that are worth the calls that each column costs."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= min(_COLUMN_BYTES * batch.num_columns, _JOINED_BYTES):
            yield join(held)
            held, size = [], 0
    if held:
        yield join(held)


def _split(block: pa.RecordBatch, stop: int) -> Iterator[_Sized]:
    """The block that ends before row `stop`, in parts if it is too large.

    It is cut at the multiple of the highest power of two, where shorter runs would end too.
    """
    size, start = block.nbytes, stop - len(block)
    if size <= _BLOCK_BYTES * widening(block.num_columns) or len(block) == 1:
        yield block, size
        return
    shift = (start ^ (stop - 1)).bit_length() - 1
    cut = (stop - 1) >> shift << shift
    yield from _split(block[: cut - start], cut)
    yield from _split(block[cut - start :], stop)
