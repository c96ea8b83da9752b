"""Dividing and sorting more records than fit in memory.

Tasks write records to spill files, in one block for each cell. A cell is a place and, where
records are sorted, the leading bits of their sort keys. Cells that are too large to hold in memory
are split by further bits, in further rounds. The outcome is each place's records in input order or
in key order, however the work was divided.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.engine import tasks
from mlindex.engine.pieces import Columns, Piece, read_pieces
from mlindex.engine.tasks import Block, Output, Task, grouped
from mlindex.engine.work import Work
from mlindex.errors import ArgumentError
from mlindex.index.arrays import LARGE_BLOCK_POOL, as_numpy, int_array, join, take, true_flags
from mlindex.index.leaf import decode_blocks
from mlindex.index.records import ROW
from mlindex.index.root import TRAIN
from mlindex.index.tree import TreeReader
from mlindex.order.hashing import hashed
from mlindex.storage import Location, Pool

MAX_PLACES = 32_768  # A root has room for about as many partitions.
MARKED = "__marked__"  # A scatter counts the records in which this field is true, and drops it.

_ROUND_BITS = 6  # Finer splits would make spilled blocks too small to be worth a request.
_SPARE_BITS = 2  # But smaller blocks cost less than one more round.
_REQUESTS_AT_ONCE = 8
_CACHED_BYTES = 8 << 20  # Records are moved about fastest while they fit in the processor's cache.
_LIGHT_BYTES = 2 << 30  # So much may never leave the page cache, and is not worth compressing.


class Place(NamedTuple):
    """Where records are stored. `source` is their value of `source_by`; "" stands for none."""

    source: str = ""
    split: str = TRAIN
    bucket: str = ""


class Route(NamedTuple):
    """The field `column` names each record's `member` of its place. `excess` refuses `most` + 1."""

    member: str
    most: int
    excess: str

    @property
    def column(self) -> str:
        return f"__{self.member}__"


@dataclass(frozen=True)
class SortKeys:
    """Sort keys from the field ROW: its values hashed by a `salt`, or else times `scale`.

    Rows that differ only in their last `clump_bits` stay together, and in their order.
    """

    salt: int | None = None
    scale: int = 1
    clump_bits: int = 0

    def of(self, batch: pa.RecordBatch) -> NDArray[np.uint64]:
        rows = as_numpy(batch[ROW], np.uint64)
        if self.salt is None:
            return rows * np.uint64(self.scale)
        if not self.clump_bits:
            return hashed(self.salt, rows)  # It is a bijection, so no two rows have one key.
        bits, within = np.uint64(self.clump_bits), np.uint64((1 << self.clump_bits) - 1)
        return hashed(self.salt, rows >> bits) << bits | rows & within


NOWHERE, AS_STORED = Place(), SortKeys()

Cell: TypeAlias = tuple[Place, str]  # The bits are text, such as "0110".
_Numbered: TypeAlias = tuple[pa.RecordBatch, NDArray[np.uint16]]  # Records, and the cell of each.


def is_light(scratch: Location, size: float) -> bool:
    """Whether a spill of `size` bytes is best left uncompressed."""
    return scratch.on_disk and size <= _LIGHT_BYTES


@dataclass(frozen=True)
class Spilled:
    """A piece made of spilled blocks. To sort them by `keys`, it holds them all in memory."""

    folder: Location = field(compare=False)
    schema: pa.Schema
    blocks: Sequence[Block]
    keys: SortKeys | None = None

    @property
    def rows(self) -> int:
        return sum(block.node.rows for block in self.blocks)

    @property
    def decoded_bytes(self) -> int:
        return _size(self.blocks)

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        nodes = [block.node for block in self.blocks]
        with Pool(_REQUESTS_AT_ONCE) as pool:
            each = map if self.folder.connection.is_local else pool.in_order
            stored = each(TreeReader(self.folder).read, [[node] for node in nodes])
            if self.keys is None:
                for node, data in zip(nodes, stored, strict=True):
                    yield from decode_blocks(self.schema, [node], [data], columns)
                return
            columns = columns and list(dict.fromkeys([*columns, ROW]))
            whole = join(decode_blocks(self.schema, nodes, stored, columns), LARGE_BLOCK_POOL)
        order = np.argsort(self.keys.of(whole))
        for some in np.array_split(order, min(len(order), self.decoded_bytes // _CACHED_BYTES + 1)):
            yield take(whole, some, LARGE_BLOCK_POOL)


class Scattered(NamedTuple):
    """Each block's cell, and how many records were MARKED."""

    cells: list[Cell]
    marked: int


@dataclass(frozen=True)
class Scatter(Task[Scattered]):
    """Spills a piece from `place`, divided by `routes` or by `bits` bits of its `keys`.

    Those are the bits after `prefix`. `select` may drop records first.
    """

    piece: Piece
    place: Place
    keys: SortKeys
    light: bool = field(compare=False)
    routes: Sequence[Route] = ()
    prefix: str = ""
    bits: int = 0
    select: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None

    @property
    def rows(self) -> int:
        return self.piece.rows

    def __call__(self) -> Output[Scattered]:
        numbers: dict[Place, int] = {}
        blocks, cells, marked = list[Block](), list[Cell](), 0

        def numbered() -> Iterator[_Numbered]:
            nonlocal marked
            batches = read_pieces([self.piece])
            for batch in map(self.select, batches) if self.select else batches:
                if MARKED in batch.schema.names:
                    marked += int(np.count_nonzero(true_flags(batch[MARKED])))
                    batch = batch.drop_columns(MARKED)
                if batch.num_rows:
                    yield self._numbered(batch, numbers)

        def by_cell(held: list[_Numbered]) -> Iterator[pa.RecordBatch]:
            places = list(numbers)
            for cell, batch in _by_cell(held):
                place, slot = divmod(cell, 1 << self.bits)
                bits = f"{slot:0{self.bits}b}" if self.bits else ""
                cells.append((places[place], self.prefix + bits))
                yield batch

        for held in grouped(numbered(), lambda item: item[0].nbytes):
            blocks += self.spill(by_cell(held), compress=not self.light)
        return Output(blocks, Scattered(cells, marked))

    def _numbered(self, batch: pa.RecordBatch, numbers: dict[Place, int]) -> _Numbered:
        """The records, with their cells' numbers. Places are added to `numbers` as they appear.

        No task divides both by place and by bits, and places are limited, so 16 bits are enough.
        """
        codes, places = _places_in(batch, self.routes, self.place)
        known = len(numbers)
        firsts = [numbers.setdefault(place, len(numbers)) << self.bits for place in places]
        if len(numbers) > known:
            check_places(numbers, self.routes)
        cells = np.array(firsts, np.uint16)[codes]
        if self.bits:
            slots = self.keys.of(batch) << np.uint64(len(self.prefix)) >> np.uint64(64 - self.bits)
            cells |= slots.astype(np.uint16)
        return batch.drop_columns([route.column for route in self.routes]), cells


def _places_in(
    batch: pa.RecordBatch, routes: Sequence[Route], place: Place
) -> tuple[NDArray[np.integer], list[Place]]:
    """Each record's number among the places that some record has, and those places."""
    if not routes:
        return np.zeros(len(batch), np.uint8), [place]
    encoded = [batch[route.column].dictionary_encode() for route in routes]
    sizes = [len(one.dictionary) for one in encoded]
    mixed = np.ravel_multi_index([as_numpy(one.indices, np.int32) for one in encoded], sizes)
    if math.prod(sizes) <= MAX_PLACES:  # Counting is much faster than sorting.
        occurs = np.bincount(mixed) > 0
        present, codes = np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[mixed]
    else:
        present, codes = np.unique(mixed, return_inverse=True)
    columns = zip(encoded, np.unravel_index(present, sizes), strict=True)
    names = (one.dictionary.take(int_array(some)).to_pylist() for one, some in columns)
    members = [route.member for route in routes]
    return codes, [
        place._replace(**dict(zip(members, one, strict=True))) for one in zip(*names, strict=True)
    ]


def check_places(places: Collection[Place], routes: Sequence[Route]) -> None:
    for route in routes:
        if len({getattr(place, route.member) for place in places}) > route.most:
            raise ArgumentError(route.excess)
    if len(places) > MAX_PLACES:
        raise ArgumentError(
            f"Its sources, splits and buckets make more than {MAX_PLACES:,} combinations."
        )


def _by_cell(held: list[_Numbered]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Empty `held` into a batch for each cell. It is sorted a little at a time, in the cache."""
    groups = deque(grouped(held, lambda item: item[0].nbytes, _CACHED_BYTES))
    held.clear()
    parts = defaultdict(list)
    while groups:
        batches, numbers = zip(*groups.popleft(), strict=True)
        batch, cells = join(batches, LARGE_BLOCK_POOL), np.concatenate(numbers)
        counts = np.bincount(cells)
        present = np.flatnonzero(counts).tolist()
        if len(present) > 1:
            batch = take(batch, np.argsort(cells, kind="stable"), LARGE_BLOCK_POOL)
        ends = itertools.accumulate(counts[present].tolist(), initial=0)
        for cell, (start, stop) in zip(present, itertools.pairwise(ends), strict=True):
            parts[cell].append(batch[start:stop])
    return ((cell, join(parts.pop(cell))) for cell in sorted(parts))


class Cells:
    """Spilled records of one `schema`, by cell. `title` heads the progress bars.

    `size` is about how many bytes there will be, if that is known.
    """

    def __init__(
        self,
        work: Work,
        schema: pa.Schema,
        title: str,
        keys: SortKeys = AS_STORED,
        size: float = math.inf,
    ) -> None:
        self._work, self._schema, self._title, self._keys = work, schema, title, keys
        self._light = is_light(work.scratch, size)
        self.blocks: dict[Cell, list[Block]] = defaultdict(list)
        self.marked = 0

    @property
    def decoded_bytes(self) -> int:
        return sum(map(_size, self.blocks.values()))

    def sorting_bits(self, size: float) -> int:
        """How many bits to divide `size` bytes by at first, if they are to be sorted."""
        bits = one_round(bits_for(size))
        fine = min(int(size / _CACHED_BYTES).bit_length(), _ROUND_BITS + _SPARE_BITS)
        return max(bits, fine) if self._light else bits

    def scatter(self, piece: Piece, place: Place = NOWHERE, **how: Any) -> Scatter:
        """The task that spills `piece` for `fill`. `how` are more of its fields."""
        return Scatter(self._work.scratch, piece, place, self._keys, self._light, **how)

    def fill(self, scatters: Sequence[Scatter], *, holds_gil: bool = False) -> None:
        places = set[Place]()
        for output in self._work.outputs(scatters, self._title, holds_gil=holds_gil):
            self.add(output.result.cells, output.blocks)
            self.marked += output.result.marked
            places.update(place for place, _ in output.result.cells)
            check_places(places, scatters[0].routes)

    def add(self, cells: Iterable[Cell], blocks: Iterable[Block]) -> None:
        for cell, block in zip(cells, blocks, strict=False):
            self.blocks[cell].append(block)

    def split_to(self, depth: int) -> None:
        """Split cells until each has `depth` bits."""
        self._split(lambda bits, _: depth - len(bits))

    def in_input_order(self) -> list[tuple[Place, Spilled]]:
        return [
            (place, self.piece(group))
            for (place, _), blocks in sorted(self.blocks.items())
            for group in grouped(blocks, lambda block: block.decoded_bytes)
        ]

    def in_key_order(self) -> list[tuple[Place, Spilled]]:
        """A piece for each cell, once each fits in a task. No two records may have one key."""

        def wanted(_: str, blocks: Sequence[Block]) -> int:
            large = _size(blocks) > tasks.TASK_BYTES and sum(b.node.rows for b in blocks) > 1
            return bits_for(_size(blocks)) if large else 0

        self._split(wanted)
        return [
            (place, Spilled(self._work.scratch, self._schema, blocks, self._keys))
            for (place, _), blocks in sorted(self.blocks.items())
        ]

    def piece(self, blocks: Sequence[Block]) -> Spilled:
        return Spilled(self._work.scratch, self._schema, blocks)

    def _split(self, wanted: Callable[[str, Sequence[Block]], int]) -> None:
        while True:
            scatters = []
            for (place, prefix), blocks in list(self.blocks.items()):
                if bits := one_round(wanted(prefix, blocks)):
                    del self.blocks[place, prefix]
                    for group in grouped(blocks, lambda block: block.decoded_bytes):
                        piece = self.piece(group)
                        scatters.append(self.scatter(piece, place, prefix=prefix, bits=bits))
            if not scatters:
                return
            self.fill(scatters)


def bits_for(size: float) -> int:
    """How many bits split `size` bytes into cells that fit in a task, with room for chance."""
    return int(1.5 * size / tasks.TASK_BYTES).bit_length()


def one_round(bits: int) -> int:
    """How many of `bits` the next round splits by."""
    return bits if bits <= _ROUND_BITS + _SPARE_BITS else _ROUND_BITS


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.decoded_bytes for block in blocks)
