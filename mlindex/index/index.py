"""`Index`: one version of an index, as a map-style dataset of dicts."""

from __future__ import annotations

import itertools
import operator
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsIndex, overload

import pyarrow as pa
import xxhash

from mlindex.errors import RowError, UnknownSourceError, unknown, whole_number
from mlindex.index.lookup import Lookup
from mlindex.index.records import Record, RecordMaker
from mlindex.index.root import CURRENT_ROOT, TRAIN, Root, read_root
from mlindex.index.selection import Selection, arrow_table, data_frame
from mlindex.storage import Location, StorageOptions
from mlindex.storage.web_records import is_on_the_web, marked


class _Rows:
    """The records of some sources, numbered from 0 by source and then by bucket."""

    def __init__(self, lookup: Lookup, root: Root) -> None:
        self._lookup, self._root = lookup, root
        self._partitions = [(s, partition) for s in root.sources for partition in s.partitions]
        self._starts = list(itertools.accumulate((p.rows for _, p in self._partitions), initial=0))

    @property
    def folder(self) -> Location:
        """Where the index is stored. The root's files are relative to it."""
        return self._lookup.folder

    @property
    def root(self) -> Root:
        """The stored description of these records. A source's root lists that source alone."""
        return self._root

    @property
    def split(self) -> str:
        return self._root.split

    @property
    def splits(self) -> dict[str, int]:
        """Each split's number of records. `train` holds those that were not held out."""
        return self._root.splits

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, row: SupportsIndex) -> Record: ...
    @overload
    def __getitem__(self, row: slice) -> list[Record]: ...
    def __getitem__(self, row: SupportsIndex | slice) -> Record | list[Record]:
        if isinstance(row, slice):
            return self.take(range(len(self))[row])
        return self.take([row])[0]

    def __getitems__(self, rows: Iterable[SupportsIndex]) -> list[Record]:
        """How a DataLoader asks for a whole batch."""
        return self.take(rows)

    def __iter__(self) -> Iterator[Record]:
        for source, partition in self._partitions:
            maker = RecordMaker(source, partition, record_format="dict")
            for batch in self._lookup.scan(source.schema, partition):
                yield from self._marked(maker.records(batch))

    def take(self, rows: Iterable[SupportsIndex]) -> list[Record]:
        """The records at `rows`, in that order. Their blocks are read concurrently."""
        # Each partition's places in the result, and its own rows.
        wanted = defaultdict[int, tuple[list[int], list[int]]](lambda: ([], []))
        for place, row in enumerate(map(self._checked, rows)):
            number = bisect_right(self._starts, row) - 1
            wanted[number][0].append(place)
            wanted[number][1].append(row - self._starts[number])
        found: dict[int, Record] = {}
        for number, (places, own_rows) in wanted.items():
            source, partition = self._partitions[number]
            maker = RecordMaker(source, partition, record_format="dict")
            for which, batch in self._lookup.take(source.schema, partition, own_rows):
                records = maker.records(batch)
                found.update(zip((places[n] for n in which), records, strict=True))
        return self._marked([found[place] for place in range(len(found))])

    def to_arrow(
        self, columns: Sequence[str] | None = None, *, limit: int | None = None
    ) -> pa.Table:
        """All the records, or the first `limit`, as a table in memory.

        Those of several sources also have `__source__`, and nulls in the columns that they lack.
        """
        return arrow_table(Selection(self.folder, self._root.sources, columns), limit)

    def to_pandas(self, columns: Sequence[str] | None = None, *, limit: int | None = None) -> Any:
        """What `to_arrow` gives, as a `pandas.DataFrame`."""
        return data_frame(Selection(self.folder, self._root.sources, columns), limit)

    def _marked(self, records: list[Record]) -> list[Record]:
        return marked(records) if is_on_the_web(self.folder) else records

    def _checked(self, row: SupportsIndex) -> int:
        number = operator.index(row)
        if not -len(self) <= number < len(self):
            raise RowError(f"Row {number:,} is out of range: there are {len(self):,} records.")
        return number % len(self)


class SourceView(_Rows):
    """One source of an index, with the same ways to read records."""

    def __init__(self, lookup: Lookup, root: Root) -> None:
        super().__init__(lookup, root)
        (self._meta,) = root.sources

    def __repr__(self) -> str:
        return f"<source {self.name!r}: {len(self):,} records>"

    @property
    def name(self) -> str:
        return self._meta.name

    @property
    def schema(self) -> pa.Schema:
        return self._meta.schema

    @property
    def fields(self) -> list[str]:
        return list(self.schema.names)

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(self._meta.attributes)

    @property
    def buckets(self) -> dict[str, int]:
        """Each bucket's number of records, in row order. Empty for a source without buckets."""
        return {p.bucket: p.rows for p in self._meta.partitions if p.bucket is not None}

    @property
    def fingerprint(self) -> str:
        """A digest of the records, in order, which does not depend on how they are stored."""
        return _digest((p.bucket, p.fingerprint) for p in self._meta.partitions)


class _Sources(dict[str, SourceView]):
    def __missing__(self, name: str) -> SourceView:
        raise UnknownSourceError(str(unknown("source", name, self)))


class Index(_Rows):
    """One version of an index. It never changes, whatever is built at its URL later.

    It can be pickled and forked, and reads nothing but the root until a record is asked for.
    """

    def __init__(self, folder: Location, root: Root) -> None:
        """Use `Index.open`."""
        super().__init__(Lookup(folder), root)
        self._sources = _Sources(
            (source.name, SourceView(self._lookup, replace(root, all_sources=(source,))))
            for source in root.all_sources
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"_folder": self.folder, "_root": self._root}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Every release's pickle has these two, and the rest follows from them.
        Index.__init__(self, state["_folder"], state["_root"])

    @classmethod
    def open(
        cls,
        url: str | os.PathLike[str],
        storage_options: StorageOptions | None = None,
        version: int | None = None,
        *,
        split: str = TRAIN,
    ) -> Index:
        """Open the index whose folder or index.json is at `url`, as it is now or at `version`.

        It holds the records of `split`, which by default are those that were not held out.
        """
        folder = index_folder(Location.of(url, storage_options))
        version = None if version is None else whole_number("version", version, 1)
        return cls(folder, read_root(folder, version).for_split(split))

    def with_split(self, split: str) -> Index:
        """Another split of the same version."""
        return Index(self.folder, self._root.for_split(split))

    def __repr__(self) -> str:
        split = f", split {self.split!r}" if len(self.splits) > 1 else ""
        return f"<Index {self.url!r}, version {self.version}{split}: {len(self):,} records>"

    @property
    def url(self) -> str:
        """Where the index is, without credentials."""
        return str(self.folder)

    @property
    def version(self) -> int:
        return self._root.version

    @property
    def sources(self) -> Mapping[str, SourceView]:
        return self._sources

    @property
    def fingerprint(self) -> str:
        """A digest of all sources' names and records."""
        return _digest(sorted((name, view.fingerprint) for name, view in self._sources.items()))


def index_folder(location: Location) -> Location:
    """An index's folder, given that folder or its index.json."""
    return location.parent if location.name == CURRENT_ROOT else location


def _digest(parts: Iterable[tuple[str | None, str]]) -> str:
    digest = xxhash.xxh3_128()
    for name, fingerprint in parts:
        encoded = (name or "").encode()
        digest.update(b"%d:%s%s" % (len(encoded), encoded, fingerprint.encode()))
    return digest.hexdigest()
