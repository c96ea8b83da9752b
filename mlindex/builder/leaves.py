"""The tasks that turn a partition's pieces into leaves."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa

from mlindex.builder.fingerprint import Digest
from mlindex.builder.statistics import statistics_of
from mlindex.builder.tasks import Output, key_of, read_pieces
from mlindex.engine.pieces import Piece
from mlindex.index.arrays import join
from mlindex.index.leaf import encode_leaf
from mlindex.index.node import encode_branch
from mlindex.index.statistics import Statistics, combined, encode_statistics
from mlindex.storage import Location

# The sampling order depends on these five, through `run_rows`.
_RUN_ROWS = 1024
_RUN_BYTES = 256 << 10
_SAMPLE_ROWS = (16, 256, 4096)
_SAMPLE_BYTES = 4 << 20
_MISJUDGED_RUN_BYTES = 4 << 20

_BLOCK_BYTES = 2 * _RUN_BYTES  # A run that is larger becomes several blocks.
_BLOCK_COLUMNS = 256  # With more columns, blocks grow in proportion.
_HELD_BYTES = 8 << 20  # The most of an unfinished run that is kept before it is written.
# Small batches are joined until they reach either of these: for each column, or in all.
_COLUMN_BYTES, _JOINED_BYTES = 8 << 10, 32 << 20
_LEAF_BYTES = 128 << 20  # Decoded; text shrinks to about a third.

_Sized: TypeAlias = tuple[pa.RecordBatch, int]  # A block and its decoded bytes.


def record_bytes(pieces: Sequence[Piece], columns: Sequence[str]) -> float:
    """The mean size of the first few thousand records, or of fewer if they are large.

    It depends on those records alone, and not on the batches that they come in.
    """
    digest, rows = Digest(), 0
    for whole in read_pieces(pieces):
        batch = whole.select(columns)
        while batch.num_rows:
            stop = next(count for count in _SAMPLE_ROWS if count > rows)
            head, batch = batch[: stop - rows], batch[stop - rows :]
            digest, rows = digest.extended(head), rows + len(head)
            if rows == _SAMPLE_ROWS[-1] or (rows == stop and digest.nbytes >= _SAMPLE_BYTES):
                return digest.nbytes / rows
    return digest.nbytes / rows


def run_rows_for(record_size: float) -> int:
    """The largest power of two whose run is within the limits."""
    rows = _RUN_ROWS
    while rows > 1 and rows * record_size > _RUN_BYTES:
        rows //= 2
    return rows


def corrected_run_rows(run_rows: int, record_size: float) -> int:
    """`run_rows`, unless the records turned out far larger than the first ones, on average.

    The blocks need not be written again: large records are in small blocks already, so reading a
    run wastes about one block at most.
    """
    return run_rows_for(record_size) if run_rows * record_size > _MISJUDGED_RUN_BYTES else run_rows


def block_rows_for(run_rows: int, record_size: float, columns: int) -> int:
    """A run, so that reading one wastes nothing, or several if there are hundreds of columns."""
    if _widening(columns) == 1:
        return run_rows
    return run_rows * max(1, run_rows_for(record_size / _widening(columns)) // run_rows)


def _widening(columns: int) -> float:
    """How much larger a block must be for its columns' values to cost more than their headers."""
    return max(1, columns / _BLOCK_COLUMNS)


@dataclass(frozen=True)
class WriteLeaves:
    """Writes consecutive pieces, whose first record is row `first_row` of its partition.

    Blocks end at multiples of `block_rows` in the partition's numbering, as runs do. The output's
    details are the digest's streams, the decoded bytes and the statistics.
    """

    folder: Location
    schema: pa.Schema
    pieces: Sequence[Piece]
    first_row: int
    block_rows: int
    leaf_rows: int | None

    @property
    def key(self) -> str:
        layout = (self.first_row, self.block_rows, self.leaf_rows)
        keys = [piece.key for piece in self.pieces]
        return key_of("leaves and statistics", keys, self.schema.serialize().to_pybytes(), layout)

    def __call__(self) -> Output:
        digest, decoded, row = Digest(), 0, self.first_row
        statistics: Statistics = {}

        def batches() -> Iterator[pa.RecordBatch]:
            nonlocal digest, statistics
            names = self.schema.names
            for batch in _joined(whole.select(names) for whole in read_pieces(self.pieces)):
                digest = digest.extended(batch)
                statistics = combined(statistics, statistics_of(batch))
                yield batch

        def one_leaf(blocks: Iterator[_Sized]) -> Iterator[pa.RecordBatch]:
            nonlocal decoded, row
            full = decoded + _LEAF_BYTES
            for block, size in blocks:
                yield block
                decoded, row = decoded + size, row + len(block)
                if decoded >= full or row % self._leaf_period == 0:
                    return

        packed = []
        blocks = self._blocks(batches())
        for first in blocks:
            data, nodes = encode_leaf(self.schema, one_leaf(itertools.chain([first], blocks)))
            (self.folder / nodes[0].path).write(data)
            packed.append(encode_branch(nodes))
            del data  # Or it would stay beside the next leaf.
        details = [digest.streams, decoded, encode_statistics(statistics)]
        return Output(b"".join(packed), row - self.first_row, details)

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
    if size <= _BLOCK_BYTES * _widening(block.num_columns) or len(block) == 1:
        yield block, size
        return
    shift = (start ^ (stop - 1)).bit_length() - 1
    cut = (stop - 1) >> shift << shift
    yield from _split(block[: cut - start], cut)
    yield from _split(block[cut - start :], stop)
