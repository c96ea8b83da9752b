"""Dividing and sorting more records than fit in memory.

Tasks write records to spill files, in one block for each cell. A cell is a place and, where
records have sort keys, the leading bits of those. Cells that are too large to hold in memory are
split by further bits, in further rounds. The outcome is each place's records in input order or in
key order, however the work was divided.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.builder import tasks
from mlindex.builder.running import Work
from mlindex.builder.tasks import Output, grouped, key_of, read_pieces
from mlindex.engine.pieces import Piece
from mlindex.index.arrays import int_array, join, take
from mlindex.index.leaf import decode_blocks, encode_leaf
from mlindex.index.node import Node, encode_branch
from mlindex.index.records import ROW
from mlindex.index.root import TRAIN
from mlindex.index.tree import TreeReader
from mlindex.storage import Location, Pool

SORT_KEY = ROW  # A name that no stored field can have.

_ROUND_BITS = 6  # Finer splits would make spilled blocks too small to be worth a request.
_SPARE_BITS = 2  # But smaller blocks cost less than one more round.
_SORTED_BATCH_ROWS = 16_384
_REQUESTS_AT_ONCE = 8
_CACHED_BYTES = 8 << 20  # Records are moved about fastest while they fit in the processor's cache.
_LIGHT_BYTES = 2 << 30  # So much may never leave the page cache, and is not worth compressing.


class Place(NamedTuple):
    """Where records are stored. `source` is their value of `source_by`; "" stands for none."""

    source: str = ""
    split: str = TRAIN
    bucket: str = ""


class Block(NamedTuple):
    node: Node
    decoded_bytes: int


Cell: TypeAlias = tuple[Place, str]  # The bits are text, such as "0110".
Tally: TypeAlias = dict[str, Any]  # What a task counted, as plain JSON.
# Record i belongs in places[codes[i]]. Without codes, all belong in places[0].
Routed: TypeAlias = tuple[pa.RecordBatch, NDArray[np.integer] | None, Sequence[Place]]
_Numbered: TypeAlias = tuple[pa.RecordBatch, NDArray[np.uint16]]  # Records, and the cell of each.


class Feed(Protocol):
    """The records that one task spills. It reads `rows` records, and may give fewer."""

    @property
    def rows(self) -> int: ...

    @property
    def key(self) -> str: ...

    def __call__(self, tally: Tally) -> Iterator[Routed]: ...


def with_keys(batch: pa.RecordBatch, keys: NDArray[np.uint64]) -> pa.RecordBatch:
    return batch.append_column(SORT_KEY, int_array(keys.view(np.int64)))


def keyed(schema: pa.Schema) -> pa.Schema:
    return schema.append(pa.field(SORT_KEY, pa.int64()))


def keys_of(batch: pa.RecordBatch, name: str = SORT_KEY) -> NDArray[np.uint64]:
    column = batch[name]
    return np.frombuffer(column.buffers()[1] or b"", np.uint64, len(column), 8 * column.offset)


@dataclass(frozen=True)
class Spilled:
    """A piece made of spilled blocks. To `sort` them, it holds them all in memory."""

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
        nodes = [block.node for block in self.blocks]
        if not self.sort:
            for node, data in zip(nodes, self._stored(nodes), strict=True):
                yield from decode_blocks(self.schema, [node], [data])
            return
        whole = join(decode_blocks(self.schema, nodes, self._stored(nodes)))
        order = np.argsort(keys_of(whole))
        for start in range(0, len(order), _SORTED_BATCH_ROWS):
            yield take(whole, order[start : start + _SORTED_BATCH_ROWS])

    def _stored(self, nodes: Sequence[Node]) -> Iterator[bytes]:
        with Pool(_REQUESTS_AT_ONCE) as pool:
            each = map if self.folder.connection.is_local else pool.in_order
            yield from each(TreeReader(self.folder).read, [[node] for node in nodes])


@dataclass(frozen=True)
class Unchanged:
    """The feed of a piece's records as they are."""

    piece: Piece
    place: Place

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def key(self) -> str:
        return key_of(self.piece.key, self.place)

    def __call__(self, tally: Tally) -> Iterator[Routed]:
        return ((batch, None, [self.place]) for batch in read_pieces([self.piece]))


@dataclass(frozen=True)
class Scatter:
    """Spills a feed, divided by place and by the `bits` bits of the keys that follow `prefix`.

    The output's details are the tally, and each block's place, bits and decoded bytes. A
    `light` spill is not compressed, and goes into many small files.
    """

    folder: Location
    feed: Feed
    prefix: str
    bits: int
    light: bool = False

    @property
    def key(self) -> str:
        return key_of("scatter", self.feed.key, self.prefix, self.bits)

    def __call__(self) -> Output:
        tally: Tally = {}
        numbers: dict[Place, int] = {}
        nodes, details = [], []
        for held in grouped(self._numbered(numbers, tally), lambda item: item[0].nbytes):
            places = list(numbers)
            for node, cell, size in self._spill(held):
                place, slot = divmod(cell, 1 << self.bits)
                bits = self.prefix + (f"{slot:0{self.bits}b}" if self.bits else "")
                nodes.append(node)
                details.append((places[place], bits, size))
        return Output(encode_branch(nodes), sum(node.rows for node in nodes), [tally, details])

    def _numbered(self, numbers: dict[Place, int], tally: Tally) -> Iterator[_Numbered]:
        """Records, with their cells' numbers. Places are added to `numbers` as they appear.

        No task divides both by place and by bits, and places are limited, so 16 bits are enough.
        """
        for batch, codes, places in self.feed(tally):
            if not batch.num_rows:
                continue
            firsts = [numbers.setdefault(place, len(numbers)) << self.bits for place in places]
            codes = np.zeros(len(batch), np.uint8) if codes is None else codes
            cells = np.array(firsts, np.uint16)[codes]
            if self.bits:
                slots = keys_of(batch) << np.uint64(len(self.prefix)) >> np.uint64(64 - self.bits)
                cells |= slots.astype(np.uint16)
            yield batch, cells

    def _spill(self, held: list[_Numbered]) -> Iterator[tuple[Node, int, int]]:
        """Write `held`, and give each block's node, cell and decoded bytes."""
        blocks = ((block, cell, block.nbytes) for cell, block in _by_cell(held))
        for file in grouped(blocks, itemgetter(2), _CACHED_BYTES if self.light else math.inf):
            batches, cells, sizes = zip(*file, strict=True)
            data, nodes = encode_leaf(batches[0].schema, batches, compress=not self.light)
            (self.folder / nodes[0].path).write_unsynced(data)
            yield from zip(nodes, cells, sizes, strict=True)


def _by_cell(held: list[_Numbered]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Empty `held` into a batch for each cell. It is sorted a little at a time, in the cache."""
    groups = deque(grouped(held, lambda item: item[0].nbytes, _CACHED_BYTES))
    held.clear()
    parts = defaultdict(list)
    while groups:
        batches, numbers = zip(*groups.popleft(), strict=True)
        batch, cells = join(batches), np.concatenate(numbers)
        counts = np.bincount(cells)
        present = np.flatnonzero(counts).tolist()
        if len(present) > 1:
            batch = take(batch, np.argsort(cells, kind="stable"))
        ends = itertools.accumulate(counts[present].tolist(), initial=0)
        for cell, (start, stop) in zip(present, itertools.pairwise(ends), strict=True):
            parts[cell].append(batch[start:stop])
    return ((cell, join(parts.pop(cell))) for cell in sorted(parts))


class Cells:
    """Spilled records of one `schema`, by cell. `title` heads the progress bars.

    `size` is about how many bytes there will be, if that is known.
    """

    def __init__(self, work: Work, schema: pa.Schema, title: str, size: float = math.inf) -> None:
        self._work, self._schema, self._title, self._size = work, schema, title, size
        self._light = work.scratch.on_disk and size <= _LIGHT_BYTES
        self.blocks: dict[Cell, list[Block]] = defaultdict(list)

    @property
    def decoded_bytes(self) -> int:
        return sum(map(_size, self.blocks.values()))

    @property
    def sorting_bits(self) -> int:
        """How many bits to divide the records by at first, if they are to be sorted."""
        bits = one_round(bits_for(self._size))
        fine = min(int(self._size / _CACHED_BYTES).bit_length(), _ROUND_BITS + _SPARE_BITS)
        return max(bits, fine) if self._light else bits

    def fill(
        self, feeds: Iterable[tuple[Feed, int]], *, holds_gil: bool = False
    ) -> Iterator[Tally]:
        """Spill each feed, divided by so many bits, and yield its tally once its blocks are in."""
        work = [Scatter(self._work.scratch, feed, "", bits, self._light) for feed, bits in feeds]
        return self._run(work, holds_gil)

    def split_to_fit(self) -> None:
        """Split cells until each fits in a task. No two records may have one key."""

        def wanted(_: str, blocks: Sequence[Block]) -> int:
            large = _size(blocks) > tasks.TASK_BYTES and sum(b.node.rows for b in blocks) > 1
            return bits_for(_size(blocks)) if large else 0

        self._split(wanted)

    def split_to(self, depth: int) -> None:
        """Split cells until each has `depth` bits."""
        self._split(lambda bits, _: depth - len(bits))

    def pieces(self, *, sort: bool) -> Mapping[Place, list[Piece]]:
        """Each place's records, in key order or else in input order."""
        found: dict[Place, list[Piece]] = defaultdict(list)
        for (place, _), blocks in sorted(self.blocks.items()):
            groups = [blocks] if sort else grouped(blocks, lambda block: block.decoded_bytes)
            found[place] += (self.piece(group, sort=sort) for group in groups)
        return found

    def piece(self, blocks: Sequence[Block], *, sort: bool = False) -> Spilled:
        return Spilled(self._work.scratch, self._schema, blocks, sort)

    def _split(self, wanted: Callable[[str, Sequence[Block]], int]) -> None:
        while True:
            work = []
            for (place, prefix), blocks in list(self.blocks.items()):
                if bits := one_round(wanted(prefix, blocks)):
                    del self.blocks[place, prefix]
                    for group in grouped(blocks, lambda block: block.decoded_bytes):
                        feed = Unchanged(self.piece(group), place)
                        work.append(Scatter(self._work.scratch, feed, prefix, bits, self._light))
            if not work:
                return
            for _ in self._run(work, holds_gil=False):
                pass

    def _run(self, work: Sequence[Scatter], holds_gil: bool) -> Iterator[Tally]:
        total = sum(task.feed.rows for task in work)
        with self._work.report.stage(self._title, total) as progress:
            outputs = self._work.journal.outputs(work, holds_gil=holds_gil)
            for task, output in zip(work, outputs, strict=True):
                tally, details = output.details
                for node, (place, bits, size) in zip(output.nodes(), details, strict=True):
                    self.blocks[Place(*place), bits].append(Block(node, size))
                progress(task.feed.rows)
                yield tally


def bits_for(size: float) -> int:
    """How many bits split `size` bytes into cells that fit in a task, with room for chance."""
    return int(1.5 * size / tasks.TASK_BYTES).bit_length()


def one_round(bits: int) -> int:
    """How many of `bits` the next round splits by."""
    return bits if bits <= _ROUND_BITS + _SPARE_BITS else _ROUND_BITS


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.decoded_bytes for block in blocks)
