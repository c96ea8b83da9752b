"""How a partition's rows in an earlier version are numbered today.

An append only adds rows at the end. An update begins a new `base_version`, whose root says which
partitions it rewrote and which rows it dropped. So the way back from today's version leads through
the roots of the base versions, and the version just before each.

The dropped rows lie under INDEX/drops/, in a tree like that of a partition, whose nodes count the
partition's old rows. So the block that covers a row is found by the usual descent, however many
rows were dropped. A block is one record: how many rows were dropped before it, and the gaps between
its own.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from cachetools import LRUCache, cachedmethod
from numpy.typing import ArrayLike, NDArray

from mlindex.errors import CorruptIndexError, NotFoundError, StateError
from mlindex.index.arrays import as_numpy, int_array
from mlindex.index.leaf import decode_blocks, encode_leaf
from mlindex.index.node import Node
from mlindex.index.root import Change, PartitionMeta, Root, read_root
from mlindex.index.tree import TreeReader, TreeWriter
from mlindex.storage import Location

Rows: TypeAlias = NDArray[np.int64]

DROPS = "drops"

_SCHEMA = pa.schema({"before": pa.int64(), "gaps": pa.large_list(pa.int64())})
_BLOCK_DROPS = 4096
_LEAF_BLOCKS = 512
_CACHE_BYTES = 16 << 20
_NO_ROWS = np.zeros(0, np.int64)

_Name: TypeAlias = tuple[str, str | None]  # A source and a bucket.

_MOST_HELD_OF_ONE, _MOST_HELD = 1 << 16, 1 << 21  # Removed rows: of an update, and of a partition.


class DropsBlock(NamedTuple):
    """`before` rows were dropped ahead of this block, and `rows` in it, counted from its start."""

    before: int
    rows: Rows


class DropsReader:
    """Reads the blocks under the index's drops/, and keeps the latest. Threads may share one."""

    def __init__(self, index: Location) -> None:
        self._index = index
        self.tree = TreeReader(index / DROPS, _CACHE_BYTES)
        self._blocks = LRUCache[Node, DropsBlock](_CACHE_BYTES, lambda b: b.rows.nbytes + 256)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return DropsReader, (self._index,)

    @cachedmethod(attrgetter("_blocks"), key=lambda _, node: node, lock=attrgetter("_lock"))
    def block(self, node: Node) -> DropsBlock:
        return decode_block(self.tree.folder, node, self.tree.read([node]))


def decode_block(folder: Location, node: Node, data: bytes | memoryview) -> DropsBlock:
    """The block whose checked bytes are `data`. `folder` is drops/, for messages."""
    (batch,) = decode_blocks(_SCHEMA, [node._replace(rows=1)], [data])
    before, gaps = batch["before"][0].as_py(), batch["gaps"].flatten()
    if before is not None and 0 < len(gaps) <= _BLOCK_DROPS and not gaps.null_count:
        rows = np.cumsum(as_numpy(gaps, np.int64))
        if before >= 0 and rows[0] >= 0 and rows[-1] < node.rows and (rows[1:] > rows[:-1]).all():
            return DropsBlock(before, rows)
    raise CorruptIndexError(
        f"{folder / node.path} is damaged: a block's rows are out of order or out of range."
    )


class Drops:
    """What one update removed from a partition. Rows are numbered as they were before it."""

    def __init__(self, reader: DropsReader, top: Node) -> None:
        self._reader, self.top = reader, top

    def before(self, row: int) -> int:
        """How many rows below `row` were dropped."""
        first, node = self._reader.tree.block_of(self.top, min(row, self.top.rows - 1))
        block = self._reader.block(node)
        return block.before + int(block.rows.searchsorted(row - first))

    def within(self, start: int, stop: int) -> Rows:
        """The dropped rows from `start` to `stop`, in order."""
        found = [_NO_ROWS]
        for first, node in self._reader.tree.blocks(self.top, start, stop) if start < stop else ():
            found.append(HeldDrops(first + self._reader.block(node).rows).within(start, stop))
        return np.concatenate(found)

    def renumber(self, rows: Rows) -> Rows:
        """Each row's number after the update. A dropped row gets -1, and -1 stays."""
        result, kept = np.full(len(rows), -1, np.int64), np.flatnonzero(rows >= 0)
        for node, places, within in self._reader.tree.find(self.top, rows[kept]):
            block, at = self._reader.block(node), kept[places]
            own = HeldDrops(block.rows).renumber(within)
            result[at] = np.where(own < 0, -1, rows[at] - within + own - block.before)
        return result


class HeldDrops:
    """What one or more updates removed, as `Drops` has it, but with all the `rows` in memory."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def followed_by(self, later: Rows) -> "HeldDrops":
        """With the rows that a `later` update removed, which it numbered without these."""
        kept_before = self.rows - np.arange(len(self.rows))
        places = kept_before.searchsorted(later, "right")
        return HeldDrops(np.insert(self.rows, places, later + places))

    def before(self, row: int) -> int:
        return int(self.rows.searchsorted(row))

    def within(self, start: int, stop: int) -> Rows:
        return self.rows[self.before(start) : self.before(stop)]

    def renumber(self, rows: Rows) -> Rows:
        below = self.rows.searchsorted(rows)
        return np.where(self.rows.searchsorted(rows, "right") > below, -1, rows - below)


class DropsWriter:
    """Stores the rows dropped from a partition of `rows` rows. They must arrive in order."""

    def __init__(self, index: Location, rows: int) -> None:
        self._folder, self._rows = index / DROPS, rows
        self._tree = TreeWriter(self._folder)
        self._waiting = _NO_ROWS
        self._blocks: list[tuple[pa.RecordBatch, int]] = []  # Each with the rows that it covers.
        self._first = self._before = 0  # Of the next block.

    def add(self, dropped: ArrayLike) -> None:
        waiting = np.concatenate([self._waiting, np.asarray(dropped, np.int64)])
        while len(waiting) > _BLOCK_DROPS:
            self._add_block(waiting[:_BLOCK_DROPS], stop=int(waiting[_BLOCK_DROPS]))
            waiting = waiting[_BLOCK_DROPS:]
        self._waiting = waiting

    def finish(self) -> Node | None:
        """The top of the tree, or None if no row was dropped."""
        if not len(self._waiting):
            return None
        self._add_block(self._waiting, stop=self._rows)
        if self._blocks:
            self._write_leaf()
        return self._tree.finish()

    def _add_block(self, dropped: Rows, stop: int) -> None:
        gaps = int_array(np.diff(dropped, prepend=self._first))
        lists = pa.LargeListArray.from_arrays(int_array([0, len(gaps)]), gaps)
        block = pa.RecordBatch.from_arrays([int_array([self._before]), lists], schema=_SCHEMA)
        self._blocks.append((block, stop - self._first))
        self._first, self._before = stop, self._before + len(dropped)
        if len(self._blocks) == _LEAF_BLOCKS:
            self._write_leaf()

    def _write_leaf(self) -> None:
        blocks, covered = zip(*self._blocks, strict=True)
        data, nodes = encode_leaf(_SCHEMA, blocks)
        (self._folder / nodes[0].path).write(data)
        self._tree.add(node._replace(rows=rows) for node, rows in zip(nodes, covered, strict=True))
        self._blocks = []


@dataclass(frozen=True)
class RowMap:
    """Maps the `rows` rows that a partition once had, its old rows, to those that it has today.

    `drops` holds what each update since then removed, the earliest first. If one of them `emptied`
    the partition, no old row is left, and a partition of that name today is a new one.
    """

    rows: int
    run_rows: int
    drops: tuple[Drops, ...] = ()
    emptied: bool = False

    @property
    def kept(self) -> int:
        """How many old rows are left. They are today's first rows."""
        return self.rows - self.dropped_before(self.rows)

    def dropped_before(self, row: int) -> int:
        """How many old rows below `row` are gone. If it is kept, its number falls by as many."""
        now = row
        for drops in self._merged:
            now -= drops.before(now)
        return row - now

    def dropped_within(self, start: int, stop: int) -> Rows:
        """The old rows from `start` to `stop` that are gone, in order."""
        # `left` are the old rows that the updates so far have kept, which are now consecutive.
        left, first = np.arange(start, stop), start
        gone = [left[:0]]
        for drops in self._merged:
            places = drops.within(first, first + len(left)) - first
            gone.append(left[places])
            left, first = np.delete(left, places), first - drops.before(first)
        return np.sort(np.concatenate(gone))

    def new_rows(self, rows: ArrayLike) -> Rows:
        """Today's number of each old row, or -1 if it is gone."""
        old = np.asarray(rows, np.int64)
        now = old.ravel()
        for drops in self._merged:
            now = drops.renumber(now)
        return now.reshape(old.shape)

    def old_row(self, row: int) -> int | None:
        """The old number of today's `row`, or None if it was appended later."""
        old = bisect_left(
            range(self.rows), row + 1, key=lambda r: r + 1 - self.dropped_before(r + 1)
        )
        return old if old < self.rows else None

    def check(self) -> None:
        """Raise StateError unless each update's dropped rows can be read."""
        try:
            for drops in self._merged:
                drops.before(0)
        except (NotFoundError, CorruptIndexError) as error:
            raise StateError(
                f"The index was updated after the state was saved, and the list of the rows that "
                f"were removed cannot be read: {error} Restore the index's drops/ folder, or start "
                "without the state."
            ) from None

    @cached_property
    def _merged(self) -> list[Drops | HeldDrops]:
        """`drops`, with small ones in a row joined, so that many updates cost a run as one does."""
        merged: list[Drops | HeldDrops] = []
        room = _MOST_HELD
        for drops in self.drops:
            count = drops.before(drops.top.rows)
            if count > min(room, _MOST_HELD_OF_ONE):
                merged.append(drops)
                continue
            rows, room = drops.within(0, drops.top.rows), room - count
            if merged and isinstance(last := merged[-1], HeldDrops):
                merged[-1] = last.followed_by(rows)
            else:
                merged.append(HeldDrops(rows))
        return merged


class Lineage:
    """The earlier versions of the split that `root` was opened for. It reads each root once."""

    def __init__(self, folder: Location, root: Root) -> None:
        self._folder, self._latest, self._split = folder, root.version, root.split
        self._reader = DropsReader(folder)
        self._versions = {root.version: _SplitVersion(root, root.split)}

    def since(self, source: str, bucket: str | None, rows: int, fingerprint: str) -> RowMap | None:
        """The map from when the partition had these records, or None if it never had them.

        It is also None if the partition has been built afresh with other records since.
        """
        name, last = (source, bucket), self._latest
        drops: list[Drops] = []
        emptied = False
        while True:
            then = self._first_with(name, rows, last)
            if then and (then.rows, then.fingerprint) == (rows, fingerprint):
                return RowMap(rows, then.run_rows, tuple(reversed(drops)), emptied)
            base = self._version(last).base
            if base == 1:
                return None
            try:
                after, before = self._version(base), self._version(base - 1).partitions.get(name)
            except NotFoundError:  # A copy of the index may lack its earlier roots.
                return None
            change, now = after.changes.get(name), after.partitions.get(name)
            if change and before and change.fingerprint == before.fingerprint:
                emptied |= now is None
                drops += [Drops(self._reader, change.drops)] if change.drops else []
            elif _identity(before) != _identity(now):
                return None
            last = base - 1

    def _first_with(self, name: _Name, rows: int, last: int) -> PartitionMeta | None:
        """The partition when it first had `rows` rows, among the appends up to version `last`."""

        def rows_in(version: int) -> int:
            partition = self._version(version).partitions.get(name)
            return partition.rows if partition else 0

        if rows_in(last) > rows:
            base = self._version(last).base
            last = base + bisect_left(range(base, last), rows, key=rows_in)
        return self._version(last).partitions.get(name)

    def _version(self, number: int) -> "_SplitVersion":
        if number not in self._versions:
            self._versions[number] = _SplitVersion(read_root(self._folder, number), self._split)
        return self._versions[number]


def needed_drops(folder: Location, root: Root, seen: set[int]) -> Iterator[Node]:
    """The tops of the trees in drops/ that a state may need in order to resume on `root`.

    The way back ends at a version that kept nothing of the one before it, or at a base version
    that is in `seen`, which those that are passed join.
    """

    def records(version: Root) -> set[tuple[str, str]]:
        return {(s.name, p.fingerprint) for s in version.all_sources for p in s.partitions}

    while root.base_version > 1 and root.base_version not in seen:
        seen.add(root.base_version)
        try:
            base = read_root(folder, root.base_version)
            yield from (change.drops for change in base.lineage if change.drops)
            root = read_root(folder, base.version - 1)
        except NotFoundError:  # Then `Lineage` finds no way back either.
            return
        if not base.lineage and records(base).isdisjoint(records(root)):
            return


class _SplitVersion:
    """One split of a root, by source and bucket."""

    def __init__(self, root: Root, split: str) -> None:
        self.base = root.base_version
        self.partitions: dict[_Name, PartitionMeta] = {
            (source.name, p.bucket): p
            for source in root.all_sources
            for p in source.partitions
            if p.split == split
        }
        self.changes: dict[_Name, Change] = {
            (change.source, change.bucket): change
            for change in root.lineage
            if change.split == split
        }


def _identity(partition: PartitionMeta | None) -> tuple[str, int] | None:
    return None if partition is None else (partition.fingerprint, partition.run_rows)
