"""Filtering, bucketing and shuffling more records than fit in memory.

Tasks write the records that they keep to spill files, in one block for each cell. A cell is a
bucket and, in a shuffle, the leading bits of its records' keys. Cells that are too large to sort
in memory are split by further bits, in further rounds. The outcome is each bucket's records in
input order or in key order, however the work was divided.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.builder import tasks
from mlindex.builder.leaves import record_bytes
from mlindex.builder.shaping.pipeline import SHUFFLE_KEY, Shaping, keys_of
from mlindex.builder.tasks import Journal, Output, grouped, key_of, read_pieces
from mlindex.index.arrays import int_array, join
from mlindex.index.leaf import decode_blocks, encode_leaf
from mlindex.index.node import Node, encode_branch
from mlindex.index.tree import TreeReader
from mlindex.manifests import Piece
from mlindex.storage import Location, Pool

Cell: TypeAlias = tuple[str, str]  # A bucket, and bits such as "0110".
# Records with their cells' numbers. No task splits both by bucket and by bits, so those are small.
_Routed: TypeAlias = tuple[pa.RecordBatch, NDArray[np.uint16]]

_ROUND_BITS = 6  # Finer splits would make spilled blocks too small to be worth a request.
_SORTED_BATCH_ROWS = 16_384
_REQUESTS_AT_ONCE = 8


class Block(NamedTuple):
    node: Node
    decoded_bytes: int


@dataclass(frozen=True)
class Spilled:
    """A piece made of spilled blocks, which are few enough to hold in memory together."""

    folder: Location
    schema: pa.Schema
    blocks: Sequence[Block]
    sort: bool = False

    @property
    def rows(self) -> int:
        return sum(block.node.rows for block in self.blocks)

    @property
    def key(self) -> str:
        return key_of(self.blocks, self.sort)

    def read(self) -> Iterator[pa.RecordBatch]:
        if not self.sort:
            yield from self._batches()
            return
        whole = join(list(self._batches()))
        order = np.argsort(keys_of(whole))
        for start in range(0, len(order), _SORTED_BATCH_ROWS):
            yield whole.take(int_array(order[start : start + _SORTED_BATCH_ROWS]))

    def _batches(self) -> Iterator[pa.RecordBatch]:
        nodes = [[block.node] for block in self.blocks]
        with Pool(_REQUESTS_AT_ONCE) as pool:
            each = map if self.folder.connection.is_local else pool.map
            for node, data in zip(nodes, each(TreeReader(self.folder).read, nodes), strict=True):
                yield from decode_blocks(self.schema, node, [data])


@dataclass(frozen=True)
class Scatter:
    """Spills consecutive pieces, split by bucket and by `bits` key bits after the first `skip`.

    The output's details are each block's bucket, bits and decoded bytes.
    """

    folder: Location
    pieces: Sequence[Piece]
    shaping: Shaping
    first_row: int
    skip: int
    bits: int

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def key(self) -> str:
        keys = [piece.key for piece in self.pieces]
        return key_of("scatter", keys, self.shaping, self.first_row, self.skip, self.bits)

    def __call__(self) -> Output:
        buckets: dict[str, int] = {}
        nodes, details = [], []
        for held in grouped(self._shaped(buckets), lambda item: item[0].nbytes):
            names = list(buckets)
            for node, cell, size in self._spill(held):
                bucket, slot = divmod(cell, 1 << self.bits)
                nodes.append(node)
                details.append((names[bucket], f"{slot:0{self.bits}b}" if self.bits else "", size))
        return Output(encode_branch(nodes), sum(node.rows for node in nodes), details)

    def _spill(self, held: list[_Routed]) -> list[tuple[Node, int, int]]:
        """Empty `held` into one file, and return each block's node, cell and decoded bytes."""
        batch, cells = join([b for b, _ in held]), np.concatenate([c for _, c in held])
        held.clear()
        counts = np.bincount(cells)
        present = np.flatnonzero(counts).tolist()
        if len(present) > 1:
            batch = batch.take(int_array(np.argsort(cells, kind="stable")))
        ends = itertools.accumulate(counts[present].tolist(), initial=0)
        blocks = [batch[start:stop] for start, stop in itertools.pairwise(ends)]
        data, nodes = encode_leaf(batch.schema, blocks)
        (self.folder / nodes[0].path).write(data)
        return list(zip(nodes, present, (block.nbytes for block in blocks), strict=True))

    def _shaped(self, buckets: dict[str, int]) -> Iterator[_Routed]:
        """The records to keep. `buckets` are numbered as they appear."""
        row = self.first_row
        for whole in read_pieces(self.pieces):
            batch, (codes, names) = self.shaping.apply(whole, row)
            row += whole.num_rows
            if not batch.num_rows:
                continue
            numbers = [buckets.setdefault(name, len(buckets)) for name in names]
            if self.shaping.bucket is not None:
                self.shaping.bucket.check_count(len(buckets))
            cells = (np.array(numbers) << self.bits).astype(np.uint16)[codes]
            if self.bits:
                slots = keys_of(batch) << np.uint64(self.skip) >> np.uint64(64 - self.bits)
                cells |= slots.astype(np.uint16)
            yield batch, cells


def reshape(
    pieces: Sequence[Piece],
    shaping: Shaping,
    read_schema: pa.Schema,
    *,
    first_row: int,
    scratch: Location,
    journal: Journal,
    stage: Callable[[int], AbstractContextManager[Callable[[int], None]]],
) -> dict[str, list[Piece]]:
    """Each bucket's pieces, in order; without buckets, those of "".

    `stage(records)` gives the progress bar of one round.
    """
    schema = shaping.stored_schema(read_schema)
    shuffled = shaping.seed is not None
    if shuffled:
        schema = schema.append(pa.field(SHUFFLE_KEY, pa.int64()))
    (size,) = journal.run([partial(record_bytes, pieces, read_schema.names)])
    # Buckets' sizes are not known yet, so their keys are left to later rounds.
    bits = _bits(size * sum(p.rows for p in pieces)) if shuffled and not shaping.bucket else 0
    work: list[tuple[Cell, Scatter]] = []
    for group in grouped(pieces, lambda piece: piece.rows * size):
        work.append((("", ""), Scatter(scratch, group, shaping, first_row, 0, bits)))
        first_row += work[-1][1].rows

    cells: dict[Cell, list[Block]] = defaultdict(list)
    while work:
        with stage(sum(task.rows for _, task in work)) as progress:
            outputs = journal.outputs(task for _, task in work)
            for (parent, task), output in zip(work, outputs, strict=True):
                for cell, block in _filed(parent, output):
                    cells[cell].append(block)
                if task.shaping.bucket is not None:  # In this round, a cell is a whole bucket.
                    task.shaping.bucket.check_count(len(cells))
                progress(task.rows)
        work = list(_next_round(cells, scratch, schema)) if shuffled else []

    found: dict[str, list[Piece]] = defaultdict(list)
    for (bucket, _), blocks in sorted(cells.items()):
        groups = [blocks] if shuffled else grouped(blocks, lambda block: block.decoded_bytes)
        found[bucket] += (Spilled(scratch, schema, group, shuffled) for group in groups)
    return found


def _filed(parent: Cell, output: Output) -> Iterator[tuple[Cell, Block]]:
    """A task's blocks, each after the part of `parent` that it belongs to."""
    for node, (bucket, bits, size) in zip(output.nodes(), output.details, strict=True):
        yield (parent[0] or bucket, parent[1] + bits), Block(node, size)


def _next_round(
    cells: dict[Cell, list[Block]], scratch: Location, schema: pa.Schema
) -> Iterator[tuple[Cell, Scatter]]:
    """Take out the cells that are too large to sort, and give the tasks that split them."""
    for cell, blocks in list(cells.items()):
        size = sum(block.decoded_bytes for block in blocks)
        if size > tasks.TASK_BYTES and sum(block.node.rows for block in blocks) > 1:
            del cells[cell]
            skip = len(cell[1])
            for group in grouped(blocks, lambda block: block.decoded_bytes):
                piece = Spilled(scratch, schema, group)
                yield cell, Scatter(scratch, [piece], Shaping(), 0, skip, _bits(size))


def _bits(size: float) -> int:
    """How many bits split `size` bytes into cells that fit in a task, with room for chance."""
    return min(_ROUND_BITS, int(1.5 * size / tasks.TASK_BYTES).bit_length())
