"""SCEPTER's JSON indexes as a build's sources.

Each `data_name` becomes a source. Its keys, if it has several, become its buckets, so that a batch
still has one image size.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import xxhash

from mlindex.engine.steps import Constant, Mapped
from mlindex.errors import ArgumentError, ManifestError
from mlindex.inputs import Input, InputOptions, Origin, Scan, scan
from mlindex.scepter.lists import DATA_KEY, Entry, LineFormat, ScepterIndex
from mlindex.storage import Location, Pool, StorageOptions


def scepter_index_in(
    inputs: Any, reading: InputOptions, storage_options: StorageOptions | None
) -> ScepterIndex | None:
    """The index that a source's `inputs` are, if they are one of SCEPTER's."""
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    if not given or not isinstance(given[0], str | os.PathLike):
        return None
    if reading.records or reading.format not in (None, "csv"):
        return None
    index = ScepterIndex.read(Location.of(given[0], storage_options), given[0])
    if index is not None and len(given) > 1:
        raise ArgumentError(
            f"{index.location} is a SCEPTER index, so it needs a source of its own."
        )
    return index


def imported_sources(index: ScepterIndex, reading: InputOptions) -> Iterator["ScepterLists"]:
    lines = index.line_format(reading.fields, reading.delimiter)
    groups = defaultdict(list)
    for entry in index.entries:
        groups[entry.source].append(entry)
    return (ScepterLists(index, entries, lines) for entries in groups.values())


class ScepterLists:
    """One `data_name`'s lists of records: `inputs`, and the `scan` that reads them.

    An index without keys is one source, without a `name`. `bucket` is the field whose values are
    its buckets, if it has several keys.
    """

    def __init__(self, index: ScepterIndex, entries: Sequence[Entry], lines: LineFormat) -> None:
        first = entries[0]
        self.name = None if first.key is None else first.source
        self.reading = lines.reading_options()
        self.bucket = DATA_KEY if len(entries) > 1 else None
        self.attributes, self.bucket_attributes = dict[str, Any](), dict[str, Any]()
        if self.bucket:
            self.bucket_attributes = {str(entry.key): entry.attributes for entry in entries}
        elif first.key is not None:
            self.attributes = first.attributes | {DATA_KEY: first.key}
        self._keys: dict[str | None, str] = {}
        self.inputs: list[Input] = []
        for entry in entries:
            # Two keys may share a list, so a name includes its key.
            suffix = "" if entry.key is None else f"#{entry.key}"
            if entry.level == 1:
                found = [_inline(index, entry, suffix)]
            else:
                with Pool(16) as pool:
                    found = list(pool.map(partial(_listed, suffix), index.leaves(entry)))
            self.inputs += found
            self._keys.update((one.name, entry.key or "") for one in found)

    def scan(
        self,
        inputs: Sequence[Input],
        options: InputOptions,
        *,
        scratch: Location,
        schema: pa.Schema | None,
        progress: Callable[[int], None],
        **others: Any,
    ) -> Scan:
        """As `inputs.scan`, but if there are several keys, records gain `data_key`."""
        files = [_as_file(one, scratch / f"list-{n}.txt") for n, one in enumerate(inputs)]
        distinct = {str(file.location): file for file in files}  # Two keys may share a list.
        progress(sum(file.size for file in files) - sum(file.size for file in distinct.values()))
        if self.bucket and schema is not None and DATA_KEY in schema.names:
            schema = schema.remove(schema.get_field_index(DATA_KEY))
        found = scan(
            list(distinct.values()),
            options,
            scratch=scratch,
            schema=schema,
            progress=progress,
            **others,
        )
        pieces, schema = found.pieces, found.schema
        if self.bucket:
            by_file = defaultdict(list)
            for piece, origin in zip(pieces, found.origins, strict=True):
                by_file[origin.name].append(piece)
            pieces = [
                Mapped(piece, Constant(DATA_KEY, (), self._keys[file.name]))
                for file in files
                for piece in by_file[str(file.location)]
            ]
            schema = schema.append(pa.field(DATA_KEY, pa.string()))
        return replace(found, schema=schema, pieces=pieces, origins=[Origin(None)] * len(pieces))


def _listed(suffix: str, file: Location) -> Input:
    info = file.info()
    return Input(f"{file}{suffix}", info.size, f"{info.size}:{info.etag or info.modified}", file)


def _inline(index: ScepterIndex, entry: Entry, suffix: str) -> Input:
    name = f"{index.location}{suffix}"
    for number, line in enumerate(entry.items, 1):
        if "\n" in line.rstrip("\r\n"):
            raise ManifestError(f"{name}: record {number:,} has a line break, so it is not a line.")
    data = "\n".join(line.rstrip("\r\n") for line in entry.items).encode(errors="surrogatepass")
    return Input(name, len(data), xxhash.xxh3_128_hexdigest(data), data=data)


def _as_file(one: Input, spill: Location) -> Input:
    if one.location is not None:
        return one
    spill.write(one.data)
    return replace(one, location=spill, data=None)
