"""Reading SCEPTER's JSON indexes and its plain lists, and drawing from an index as it is."""

import json
import math
import os
import posixpath
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import cachetools
import numpy as np

from mlindex.errors import ManifestError, NotFoundError
from mlindex.index.records import SOURCE, Record
from mlindex.inputs import (
    Input,
    InputOptions,
    decode_text,
    detect_layout,
    extension,
    first_line,
    is_media,
)
from mlindex.order.hashing import derive_key
from mlindex.order.permutation import permute
from mlindex.storage import Location, Pool

DATA_KEY = "data_key"
DEFAULT_FIELDS = ("img_path", "prompt")
DEFAULT_DELIMITER = ","
USUAL_DELIMITER = "#;#"

_MOST_LEVELS = 32
_PEEK_BYTES = 64 << 10
# One word, or a file's name with spaces in it. Detection may take either line for `path caption`.
_PATH_THEN_COMMA = re.compile(r"[^\s|;]*,|(?:(?!\.\w+\s)[^,\t|;])*\.\w+,")

_CACHED_CHARACTERS = 32 << 20


class LineFormat(NamedTuple):
    """How a line becomes a record. The last field keeps any further delimiters."""

    fields: tuple[str, ...]
    delimiter: str

    @classmethod
    def of(cls, line: str, fields: Sequence[str] | None, delimiter: str | None) -> "LineFormat":
        """SCEPTER's defaults for what is not given, unless `line` shows that they are wrong."""
        if delimiter is None and USUAL_DELIMITER in line:
            delimiter, width = USUAL_DELIMITER, line.count(USUAL_DELIMITER) + 1
            if fields is None and width > len(DEFAULT_FIELDS):
                fields = [f"f{number}" for number in range(width)]
        return cls(tuple(fields or DEFAULT_FIELDS), delimiter or DEFAULT_DELIMITER)

    def reading_options(self) -> dict[str, Any]:
        """What makes a build read lines in this way, and detect nothing but types."""
        return {"format": "csv", "header": False, "quoting": "none", **self._asdict()}


@dataclass(frozen=True)
class Entry:
    """One tree of lists. Only those of a multi-source index have a key and attributes."""

    source: str
    key: str | None
    total: float
    level: int
    items: Sequence[str] = field(repr=False)
    attributes: dict[str, Any]


@dataclass(frozen=True)
class ScepterIndex:
    """The JSON file at `location`. `folders` are the ways in which a path may spell its folder."""

    location: Location
    entries: Sequence[Entry]
    folders: Sequence[str]
    oss_prefix: str

    @classmethod
    def read(
        cls, location: Location, given: str | os.PathLike[str], oss_prefix: str = ""
    ) -> "ScepterIndex | None":
        """The index at the path `given`, or None if that is some other file."""
        if not location.name.endswith(".json") or not _mentions_levels(location):
            return None
        try:
            document = json.loads(location.read())
        except (ValueError, RecursionError):
            return None
        if not isinstance(document, dict):
            return None
        if "index_level" in document:
            entries = [_entry(str(location), None, document)]
        elif any(isinstance(one, dict) and "index_level" in one for one in document.values()):
            entries = [_entry(f"{location}, key {k!r},", k, one) for k, one in document.items()]
        else:
            return None
        folders = (str(location.parent), posixpath.dirname(os.fspath(given)))
        return cls(location, entries, folders, oss_prefix or bucket_prefix(location))

    def child(self, path: str) -> Location:
        """Where a list is. Whatever the index says, that is inside the index's folder."""
        path = under(self.oss_prefix, path)
        parts = path.split("/")[-2:]
        for folder in self.folders:
            if path.startswith(f"{folder}/") if folder else not ("://" in path or path[:1] == "/"):
                parts = path[len(folder) :].split("/")
                break
        if ".." in parts:
            raise ManifestError(f"{self.location} names {path!r}, which is outside its folder.")
        return self.location.parent / "/".join(part for part in parts if part not in ("", "."))

    def lines(self, file: Location) -> list[str]:
        """The lines of a list, without blank ones."""
        try:
            data = file.read()
        except NotFoundError as error:
            raise NotFoundError(f"{self.location} names a list that is missing: {error}") from None
        try:
            text = decode_text(data)
        except ValueError:
            raise ManifestError(f"{file} is not UTF-8. Save it in that encoding.") from None
        lines = [line.removesuffix("\r") for line in text.split("\n") if line.strip()]
        if not lines:
            raise ManifestError(f"{file}, a list of {self.location}, is empty.")
        return lines

    def leaves(self, entry: Entry) -> list[Location]:
        """The files that hold the records of an entry above level 1, each once."""
        files = list(dict.fromkeys(map(self.child, entry.items)))
        with Pool(16) as pool:
            for _ in range(entry.level - 2):
                paths = (path for lines in pool.map(self.lines, files) for path in lines)
                files = list(dict.fromkeys(map(self.child, paths)))
        return files

    def line_format(self, fields: Sequence[str] | None, delimiter: str | None) -> LineFormat:
        items = self.entries[0].items
        if delimiter is None:
            for _ in range(self.entries[0].level - 1):
                items = self.lines(self.child(items[0]))
        return LineFormat.of(items[0], fields, delimiter)


class Reading(NamedTuple):
    """The options that build a file. `lines` is set for a plain list, and `names` for any text."""

    lines: LineFormat | None
    options: dict[str, Any]
    names: tuple[str, ...] = ()


def list_or_manifest(file: Input, fields: Sequence[str] | None, delimiter: str | None) -> Reading:
    """How to read a file that a sampler was given: as SCEPTER's plain list, or as any manifest."""
    detect_all = Reading(None, {})
    if file.location is None or is_media(file, InputOptions()):
        return detect_all
    line = first_line(file.location, file.size)
    lines = LineFormat.of(line, fields, delimiter)
    plain = Reading(lines, lines.reading_options(), lines.fields)
    tabular = extension(file.location.name) in ("csv", "tsv")
    try:
        table = detect_layout(file, InputOptions(delimiter=delimiter))
    except ManifestError:
        # Free captions can defeat detection. Anything else is for the build to explain.
        fits = lines.delimiter in line or len(lines.fields) == 1
        is_list = fits and line[:1] not in "{[<" and "\0" not in line
        return plain if is_list and (fields or not tabular) else detect_all
    if table is None:
        return detect_all

    options: dict[str, Any] = {"delimiter": delimiter} if delimiter else {}
    if table.header is not None:
        # A list has no header, so the file's name or the fields must confirm one.
        if set(fields or ()) <= set(table.names) and (fields or tabular or not delimiter):
            return Reading(None, options, table.names)
        if tabular and fields:
            return Reading(None, options | {"fields": fields}, tuple(fields))
    detected = table.dialect.delimiter
    if tabular and detected == "," and not (fields or delimiter):
        if len(table.names) == len(lines.fields):
            return Reading(lines, {"fields": lines.fields}, lines.fields)
        return Reading(None, {}, table.names)
    if delimiter or detected == lines.delimiter or lines.delimiter == USUAL_DELIMITER:
        return plain
    if (fields and len(fields) == 1) or _PATH_THEN_COMMA.match(line):
        return plain
    return Reading(None, {"fields": fields} if fields else {}, tuple(fields or table.names))


def under(prefix: str, path: str) -> str:
    """`path` with `prefix` joined to it, unless it has that already or is absolute."""
    return path if path.startswith(prefix) else posixpath.join(prefix, path)


def bucket_prefix(location: Location) -> str:
    """What OSS_PREFIX is by default: the paths in a file on OSS are keys of its bucket."""
    return "/".join(str(location).split("/")[:3]) if location.connection.protocol == "oss" else ""


def size_pair(value: Any) -> list[int] | None:
    """`[height, width]` from one side or both, or None if `value` is neither."""
    sides = list(value) if isinstance(value, list | tuple) else [value, value]
    return sides if len(sides) == 2 and all(type(n) is int and n > 0 for n in sides) else None


def _mentions_levels(location: Location) -> bool:
    """Whether `index_level` is near either end, to spare parsing other large files."""
    if not location.exists() or location.is_folder():
        return False
    size = location.info().size
    length = min(size, _PEEK_BYTES)
    return any(b'"index_level"' in location.read_range(at, length) for at in {0, size - length})


def _entry(name: str, key: str | None, given: Any) -> Entry:
    def member(member: str, expected: str, fits: Any) -> Any:
        value = given.get(member) if isinstance(given, dict) else None
        if not fits(value):
            found = "none" if value is None else f"{value!r:.60}"
            raise ManifestError(f"{name} needs {expected} as {member!r}, but has {found}.")
        return value

    level = member(
        "index_level",
        f"a whole number from 1 to {_MOST_LEVELS}",
        lambda n: type(n) is int and 1 <= n <= _MOST_LEVELS,
    )
    items = member(
        "list",
        "a list of one or more texts",
        lambda items: isinstance(items, list) and items and all(type(x) is str for x in items),
    )
    if key is None:
        return Entry("default", None, 1, level, items, {})
    source = member("data_name", "a name", lambda text: isinstance(text, str) and text)
    total = member("total", "a count", lambda n: type(n) in (int, float) and 0 <= n < math.inf)
    attributes = {"image_type": given["image_type"]} if "image_type" in given else {}
    if "image_size" in given:
        attributes["image_size"] = size_pair(member("image_size", "[height, width]", size_pair))
    return Entry(source, key, total, level, items, attributes)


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
