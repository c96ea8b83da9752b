"""`export --format scepter`: a plain list, or for a `.json` output an index of lists."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import xxhash

from mlindex.errors import ArgumentError
from mlindex.index.records import BUCKET, SOURCE
from mlindex.index.selection import Part, Selection
from mlindex.inputs import usable_names
from mlindex.scepter.lists import DATA_KEY, USUAL_DELIMITER, LineFormat, size_pair
from mlindex.scepter.records import as_text
from mlindex.storage import Location
from mlindex.wording import option

_LIST_ROWS = 10_000  # SCEPTER reads a whole list for each batch.
_IN_ENTRY = (SOURCE, BUCKET, DATA_KEY, "image_size", "image_type")


def write_scepter(selection: Selection, file: BinaryIO, output: Location) -> dict[str, Any]:
    """Write `file`, which is to become `output`, and return the options that build from it.

    An index of one partition is a multi-level index. A multi-source index has a key for each.
    """
    is_index = output.name.endswith(".json")
    parts = [_Lines(selection, part, is_index) for part in selection.parts]
    if not parts:
        raise ArgumentError("There are no records, and SCEPTER cannot read an empty index.")
    first = parts[0]
    for part in parts:
        if list(part.columns) != list(first.columns):
            raise ArgumentError(
                f"Source {first.source.name!r} has the fields {', '.join(first.columns)}, and "
                f"{part.source.name!r} has {', '.join(part.columns)}, but SCEPTER has one FIELDS "
                f"for all. {_one_at_a_time()}, or choose common {option('columns')}."
            )
    if is_index:
        file.write(json.dumps(_write_lists(output.parent, parts), indent=1).encode())
    else:
        lines = itertools.chain.from_iterable(part.lines() for part in parts)
        file.writelines(_encoded(lines, selection.rows))
    names = tuple(usable_names(list(first.columns))[0])
    kinds = ({part.types[column] for part in parts} for column in first.columns)
    types = {n: k.pop() if len(k) == 1 else "str" for n, k in zip(names, kinds, strict=True)}
    return LineFormat(names, USUAL_DELIMITER).reading_options() | {"types": types}


class _Lines:
    """One partition's lines. In an index, what its entry holds is left out of them.

    `columns` has an Arrow field for each stored column, and the value of any other.
    """

    def __init__(self, selection: Selection, part: Part, is_index: bool) -> None:
        self._selection, self._part = selection, part
        source, fields = part.source, part.fields
        self.source, self.meta = source, part.partition
        self.attributes = {**source.attributes, **self.meta.attributes}
        self.columns = {
            name: fields[name] if name in fields else part.constants[name]
            for name in part.columns
            if not (is_index and name in _IN_ENTRY and name not in fields)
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
        for first, batch in self._selection.read(self._part):
            columns = (
                batch[name].to_pylist() if isinstance(value, pa.Field) else [value] * len(batch)
                for name, value in self.columns.items()
            )
            for row, values in enumerate(zip(*columns, strict=True), first):
                yield self._line(values, row), self.source.name, row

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
                f"{_advice()}"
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
            in_entry = "which only an output named *.json can hold."
            advice = in_entry if name in _IN_ENTRY else _advice()
            raise ArgumentError(f"{name!r} of source {self.source.name!r} is {found}, {advice}")
        return kind


def _write_lists(parent: Location, parts: Sequence[_Lines]) -> dict[str, Any]:
    """Write the lists into a new folder in `parent`, and return the index of them."""
    entries = {part.key: part.entry() for part in parts}
    if len(entries) < len(parts):
        raise ArgumentError(f"Two sources have the same data_key. {_one_at_a_time()}.")
    # The folder is named by its content, so that an index that is being replaced keeps its lists.
    # SCEPTER takes a path for a complete one if it begins with the index's folder, so the name has
    # a beginning that few folders have.
    content = [[part.meta.fingerprint, str(part.columns)] for part in parts]
    folder = f"_lists-{xxhash.xxh3_64_hexdigest(json.dumps(content).encode())}"
    numbers, written = itertools.count(), list[Location]()
    is_new = not (parent / f"{folder}/0.txt").exists()
    try:
        for part in parts:
            # SCEPTER chooses among lists uniformly, so they must be equally long.
            count = -(-part.meta.rows // _LIST_ROWS)
            (size, longer), lines, paths = divmod(part.meta.rows, count), part.lines(), []
            for place in range(count):
                rows = size + (place < longer)
                paths.append(f"{folder}/{next(numbers)}.txt")
                written.append(parent / paths[-1])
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


def _advice() -> str:
    return (
        f"which SCEPTER's lists cannot hold. Leave it out with {option('columns')}, or export as "
        "jsonl."
    )


def _one_at_a_time() -> str:
    return f"Export one source at a time with {option('sources', flag='--source')}"
