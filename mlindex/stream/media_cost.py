"""What fetching the records' remote media will cost, estimated from a few blocks of the index."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from mlindex.errors import ArgumentError
from mlindex.index.lookup import Lookup
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.inputs.base.input import MEDIA, extension
from mlindex.storage import Location
from mlindex.storage.ranges import MARK, Range
from mlindex.storage.reader import CLUMP_RECORDS, neighbours
from mlindex.storage.urls import is_remote
from mlindex.wording import counted, in_bytes, option

_PLACES, _ROWS = 8, 256  # So many stretches of so many rows are looked at.
_LARGE_MEDIA_BYTES = 1 << 20  # Such a record takes longer to transfer than to ask for.


class Drawn(NamedTuple):
    """So many `records` are drawn from a partition."""

    source: SourceMeta
    partition: PartitionMeta
    records: int


@dataclass
class MediaCost:
    """`bytes` are those of ranges. An index does not have the sizes of whole files.

    `avoidable` are the requests that copying the media would save, if it is told of `fields`.
    """

    requests: float = 0
    bytes: float = 0
    has_whole_files: bool = False
    avoidable: float = 0
    fields: tuple[str, ...] = ()

    def __str__(self) -> str:
        requests = counted(round(self.requests), "request")
        if self.has_whole_files:
            return f"about {requests}"
        return f"about {in_bytes(round(self.bytes))} in {requests}"

    def told(self, subject: str) -> str:
        return " ".join(filter(None, (f"{subject} {self}.", self.advice)))

    @property
    def advice(self) -> str | None:
        if self.avoidable <= self.requests / 2:
            return None
        how = option("copy_media", "FOLDER")
        if self.fields:
            how += f" and {option('media', list(self.fields))}"
        return f"A build with {how} would take about {round(self.requests - self.avoidable):,}."


def media_cost(folder: Location, drawn: Sequence[Drawn], *, shuffle: bool) -> MediaCost | None:
    """For a `Loader` that fetches every field of media. None if there is none in a remote store."""
    drawn = [one for one in drawn if one.records and _text_fields(one.source.schema)]
    starts = list(itertools.accumulate((one.records for one in drawn), initial=0))
    cost, lookup = MediaCost(), Lookup(folder)
    for place in range(_PLACES if drawn else 0):
        position = starts[-1] * (2 * place + 1) // (2 * _PLACES)
        number = bisect.bisect_right(starts, position) - 1
        source, partition, records = drawn[number]
        row = (position - starts[number]) * partition.rows // records
        row -= row % _ROWS
        rows = range(row, min(row + _ROWS, partition.rows))
        stored: dict[int, dict[str, Any]] = {}
        for places, batch in lookup.take(source.schema, partition, rows):
            texts = batch.select(_text_fields(source.schema)).to_pylist()
            stored.update(zip(places, texts, strict=True))
        is_clumped = source.clumped and not source.is_held_out(partition.split)
        together = len(rows) if not shuffle else CLUMP_RECORDS if is_clumped else 1
        weight = starts[-1] / _PLACES / len(rows)
        _add(cost, [stored[n] for n in range(len(rows))], together, weight, source.is_large)
    return cost if cost.requests else None


def _add(
    cost: MediaCost, records: list[dict[str, Any]], together: int, weight: float, is_large: bool
) -> None:
    """Up to `together` of these neighbouring `records` may share a request."""
    files, parts, fields = 0, list[tuple[int, Range]](), set[str]()
    for row, record in enumerate(records):
        for name, path in _remote_paths(record):
            try:
                part = Range.parse(path)
            except ArgumentError:
                continue
            if part:
                parts.append((row, part))
            elif extension(path.partition("?")[0]) in MEDIA:
                files += 1
                fields.add(name)
    requests, size = files, 0
    for start, end, group in neighbours(parts, lambda one: (one[1].url, one[1].start, one[1].end)):
        count = math.ceil(len({row for row, _ in group}) / together)
        requests += count
        size += end - start if count == 1 or together > 1 else sum(p.length for _, p in group)
    cost.requests += weight * requests
    cost.bytes += weight * size
    cost.has_whole_files |= files > 0
    if is_large and size < _LARGE_MEDIA_BYTES * len(records):
        fewest = max(len(records) / CLUMP_RECORDS, size / (2 * _LARGE_MEDIA_BYTES))
        cost.avoidable += weight * max(0, requests - fewest)
        cost.fields = tuple(sorted({*cost.fields, *fields}))


def _text_fields(schema: pa.Schema) -> list[str]:
    return [one.name for one in schema if one.type in (pa.string(), pa.list_(pa.string()))]


def _remote_paths(record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Beside a range path or a `path`, a web address only says where the media came from."""
    texts = [
        (name, text)
        for name, value in record.items()
        for text in (value if isinstance(value, list) else [value])
        if text
    ]
    own = [(name, text) for name, text in texts if name == "path" or MARK in text]
    for name, text in texts:
        if is_remote(text) and (not own or (name, text) in own or not text.startswith("http")):
            yield name, text
