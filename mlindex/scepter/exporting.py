"""`export --format scepter`: a plain list, or for a `.json` output an index of lists."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import xxhash

from mlindex.errors import ArgumentError
from mlindex.index.index import scan
from mlindex.index.records import BUCKET, SOURCE
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.manifests.manifest import usable_names
from mlindex.scepter.lists import USUAL_DELIMITER, LineFormat, size_pair
from mlindex.scepter.records import DATA_KEY, as_text
from mlindex.storage import Location

if TYPE_CHECKING:
    from mlindex.maintenance.export import Job

_LIST_ROWS = 10_000  # SCEPTER reads a whole list for each batch.
_IN_ENTRY = (SOURCE, BUCKET, DATA_KEY, "image_size", "image_type")
_ADVICE = "which SCEPTER's lists cannot hold. Leave it out with --columns, or export as jsonl."


def write_scepter(job: Job) -> dict[str, Any]:
    """A multi-level index holds one partition, and a multi-source one has a key for each."""
    is_index = job.output.name.endswith(".json")
    parts = [_Part(job, s, p, is_index) for s in job.sources for p in s.partitions]
    if not parts:
        raise ArgumentError("There are no records, and SCEPTER cannot read an empty index.")
    first = parts[0]
    for part in parts:
        if list(part.columns) != list(first.columns):
            raise ArgumentError(
                f"Source {first.source.name!r} has the fields {', '.join(first.columns)}, and "
                f"{part.source.name!r} has {', '.join(part.columns)}, but SCEPTER has one FIELDS "
                "for all. Export one --source at a time, or choose common --columns."
            )
    with job.file() as file:
        if is_index:
            file.write(json.dumps(_write_lists(job, parts), indent=1).encode())
        else:
            lines = itertools.chain.from_iterable(part.lines() for part in parts)
            file.writelines(_encoded(lines, sum(part.meta.rows for part in parts)))
    names = tuple(usable_names(list(first.columns))[0])
    kinds = ({part.types[column] for part in parts} for column in first.columns)
    types = {n: k.pop() if len(k) == 1 else "str" for n, k in zip(names, kinds, strict=True)}
    return LineFormat(names, USUAL_DELIMITER).reading_options() | {"types": types}


class _Part:
    """One partition's lines. In an index, what its entry holds is left out of them."""

    def __init__(self, job: Job, source: SourceMeta, meta: PartitionMeta, is_index: bool) -> None:
        self._job, self.source, self.meta = job, source, meta
        self.attributes = {**source.attributes, **meta.attributes}
        self.columns = {
            name: value
            for name, value in job.layout(source, meta).items()
            if not (is_index and name in _IN_ENTRY and not isinstance(value, pa.Field))
            and not (is_index and name == source.bucket_by == DATA_KEY)
        }
        if not self.columns:
            raise ArgumentError(f"Source {source.name!r} has none of the columns to export.")
        self.types = {name: self._type(name, value) for name, value in self.columns.items()}

    @property
    def key(self) -> str:
        if self.source.bucket_by == DATA_KEY and self.meta.bucket is not None:
            return self.meta.bucket
        own = "/".join(filter(None, (self.source.name, self.meta.bucket)))
        return own if self.meta.bucket is not None else str(self.attributes.get(DATA_KEY, own))

    def entry(self) -> dict[str, Any]:
        kind = str(self.attributes.get("image_type", "default"))
        entry = {"data_name": self.source.name, "image_type": kind, "total": self.meta.rows}
        if (size := self.attributes.get("image_size")) is None:
            return entry
        if size_pair(size) is None:
            raise ArgumentError(
                f"Source {self.source.name!r} has the image_size {size!r}, and SCEPTER needs "
                "[height, width]."
            )
        return entry | {"image_size": size_pair(size)}

    def lines(self) -> Iterator[tuple[str, str, int]]:
        """Each record's line, with its source and its row there."""
        before = itertools.takewhile(lambda other: other is not self.meta, self.source.partitions)
        rows = itertools.count(sum(other.rows for other in before))
        for batch in scan(self._job.index, self.source, self.meta):
            columns = (
                batch[name].to_pylist() if isinstance(value, pa.Field) else [value] * len(batch)
                for name, value in self.columns.items()
            )
            for values, row in zip(zip(*columns, strict=True), rows, strict=False):
                yield self._line(values, row), self.source.name, row
            self._job.progress(len(batch))

    def _line(self, values: Sequence[Any], row: int) -> str:
        for number, (name, value) in enumerate(zip(self.columns, values, strict=True), 1):
            if value is None:
                fault = "is null"
            elif not isinstance(value, str):
                continue
            elif "\n" in value or "\r" in value or "\0" in value:
                fault = "has a line break or a NUL"
            # A value that ends in "#;" would make a delimiter with the one that follows.
            elif number < len(values) and USUAL_DELIMITER in f"{value}#":
                fault = f"has the delimiter {USUAL_DELIMITER} and is not the last field"
            elif len(values) == 1 and not value.strip():
                fault = "is blank and the only field"
            else:
                continue
            raise ArgumentError(
                f"The field {name!r} in row {row:,} of source {self.source.name!r} {fault}, "
                f"{_ADVICE}"
            )
        return USUAL_DELIMITER.join(map(as_text, values))

    def _type(self, name: str, column: Any) -> str:
        """The name under which a build reads the column back."""
        if not isinstance(column, pa.Field):
            found = kind = type(column).__name__
        elif pa.types.is_integer(found := column.type):
            kind = "str" if found == pa.uint64() else "int"
        else:
            plain = {pa.string(): "str", pa.bool_(): "bool"}
            kind = "float" if pa.types.is_floating(found) else plain.get(found, "")
        if kind not in ("str", "int", "float", "bool"):
            advice = "which only an output named *.json can hold." if name in _IN_ENTRY else _ADVICE
            raise ArgumentError(f"{name!r} of source {self.source.name!r} is {found}, {advice}")
        return kind


def _write_lists(job: Job, parts: Sequence[_Part]) -> dict[str, Any]:
    """Write the lists into a folder beside the output, and return the index of them."""
    entries = {part.key: part.entry() for part in parts}
    if len(entries) < len(parts):
        raise ArgumentError("Two sources have the same data_key. Export one --source at a time.")
    # Named by its content, so that an index that is being replaced keeps its lists. SCEPTER takes
    # a path that begins like the index's folder to be complete, and few folders begin like this.
    content = [[part.meta.fingerprint, str(part.columns)] for part in parts]
    folder = f"_lists-{xxhash.xxh3_64_hexdigest(json.dumps(content).encode())}"
    numbers, written = itertools.count(), list[Location]()
    is_new = not (job.output.parent / f"{folder}/0.txt").exists()
    try:
        for part in parts:
            # SCEPTER chooses among lists uniformly, so they must be equally long.
            count = -(-part.meta.rows // _LIST_ROWS)
            (size, longer), lines, paths = divmod(part.meta.rows, count), part.lines(), []
            for place in range(count):
                rows = size + (place < longer)
                paths.append(f"{folder}/{next(numbers)}.txt")
                written.append(job.output.parent / paths[-1])
                written[-1].write(b"".join(_encoded(itertools.islice(lines, rows), rows)))
            next(lines, None)  # Reports the last batch's progress.
            entries[part.key] |= {"index_level": 2, "list": paths}
    except BaseException:
        for file in written if is_new else ():
            file.delete()
        raise
    only = entries[parts[0].key]
    if len(parts) == 1 and not parts[0].attributes.keys() & set(_IN_ENTRY):
        return {"index_level": 2, "list": only["list"]}
    return entries


def _encoded(lines: Iterable[tuple[str, str, int]], count: int) -> Iterator[bytes]:
    """The `count` lines of one file."""
    for number, (line, source, row) in enumerate(lines, 1):
        begins_badly = number == 1 and (line != line.lstrip() or line.startswith("\ufeff"))
        if begins_badly or (number == count and line != line.rstrip()):
            raise ArgumentError(
                f"Row {row:,} of source {source!r} would {'begin' if begins_badly else 'end'} a "
                "list with white space, which SCEPTER strips. Trim the value, or export as jsonl."
            )
        yield f"{line}\n".encode()
