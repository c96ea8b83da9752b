"""Drawing from a multi-level index as it is."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import cachetools
import numpy as np

from mlindex.errors import ManifestError
from mlindex.index.records import SOURCE, Record
from mlindex.order.hashing import derive_key
from mlindex.order.permutation import permute
from mlindex.scepter.lists import Entry, LineFormat, ScepterIndex
from mlindex.scepter.records import DATA_KEY
from mlindex.storage import Location

_CACHED_CHARACTERS = 32 << 20


class Walker:
    """Makes a batch from one list, found by a uniform choice at each level, as SCEPTER does.

    The index holds no counts, so draws are with replacement, and a short list's records come more
    often. Entries are chosen by their integer `weights`. A batch depends only on its keys.
    """

    def __init__(self, index: ScepterIndex, lines: LineFormat, weights: Sequence[int]) -> None:
        self._index, self._lines, self._ends = index, lines, list(accumulate(weights))
        self._cache = _list_cache()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": _list_cache()}

    def entry(self, key: int) -> Entry:
        return self._index.entries[bisect_right(self._ends, key * self._ends[-1] >> 64)]

    def batch(self, entry: Entry, size: int, key: int) -> list[Record]:
        records: list[Record] = []
        while len(records) < size:
            items, file = entry.items, self._index.location
            for level in range(1, entry.level):
                file = self._index.child(items[derive_key(key, len(records), level) % len(items)])
                items = self._read(file)
            places = np.arange(min(size - len(records), len(items)))
            rows = permute(places, len(items), derive_key(key, len(records))).tolist()
            records += [self._record(entry, items[row], file) for row in rows]
        return records

    def _record(self, entry: Entry, line: str, file: Location) -> Record:
        fields, delimiter = self._lines
        values = line.split(delimiter, len(fields) - 1)
        if len(values) < len(fields):
            raise ManifestError(
                f"{file}: the line {line!r:.100} has {len(values)} of the {len(fields)} fields "
                f"{', '.join(fields)}, when split at {delimiter!r}. Check FIELDS and DELIMITER."
            )
        record: Record = dict(zip(fields, values, strict=True)) | entry.attributes
        return (
            record | ({} if entry.key is None else {DATA_KEY: entry.key}) | {SOURCE: entry.source}
        )

    def _read(self, file: Location) -> list[str]:
        lines = self._cache.get(file)
        if lines is None:
            lines = self._cache[file] = self._index.lines(file)
        return lines


def _list_cache() -> "cachetools.LRUCache[Location, list[str]]":
    return cachetools.LRUCache(_CACHED_CHARACTERS, _characters)


def _characters(lines: list[str]) -> int:
    """A list that is larger than the cache takes all of it, and so is kept alone."""
    return min(_CACHED_CHARACTERS, sum(map(len, lines)))
