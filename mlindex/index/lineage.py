"""How a partition's rows in an earlier version are numbered today.

An append only adds rows at the end. An update begins a new `base_version`, whose root says which
partitions it rewrote and which rows it dropped. So the way back from today's version leads through
the roots of the base versions, and the version just before each.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mlindex.errors import CorruptIndexError, NotFoundError, StateError
from mlindex.index.drops import Drops, DropsReader, HeldDrops, Rows
from mlindex.index.node import Node
from mlindex.index.root import Change, PartitionMeta, Root
from mlindex.index.root_file import read_root
from mlindex.storage import Location

_Name: TypeAlias = tuple[str, str | None]  # A source and a bucket.

_MOST_HELD_OF_ONE, _MOST_HELD = 1 << 16, 1 << 21  # Removed rows: of an update, and of a partition.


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
