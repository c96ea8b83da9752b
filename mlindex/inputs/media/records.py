"""From a group of files to its record. The small files beside a medium become its fields.

So do its rows in a table of metadata.
"""

import json
import pickle
import posixpath
import re
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple, TypeVar

import orjson
import pyarrow as pa

from mlindex.engine.pieces import Runner, read_pieces
from mlindex.errors import ManifestError
from mlindex.inputs.base.input import MEDIA, Input, as_media_option, is_medium
from mlindex.inputs.base.manifest import Manifest, Scan, ScanSetting
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import TOO_LONG, decode_text
from mlindex.inputs.media.grouping import File, FileGroup
from mlindex.inputs.media.probing import probe
from mlindex.inputs.media.shards import needs_copy
from mlindex.inputs.types.shapes import Record
from mlindex.wording import counted, option

T = TypeVar("T")

_OWN_FIELDS = ("path", "key", "caption", "label")
_LONG_NUMBER = re.compile(rb"[:,\[]\s*-?\d{19}")
_INTEGER = re.compile(r"-?[0-9]{1,18}")

_FILE_FIELDS = ("file_name", "filename", "file", "path", "image", "audio", "video")
_LOOKED_AT = 100  # Rows.
_NEAREST_ROWS = """
SELECT row FROM rows WHERE path = ?1 AND depth = (SELECT max(depth) FROM rows WHERE path = ?1)
ORDER BY rowid
"""


class FileData(NamedTuple):
    """What was read of a file. It is the payload of each `File` that is given to `records_of`.

    It has no `path` if it cannot be read where it lies. `data` is the content of what may be a
    sidecar, unless that is too long.
    """

    path: str | None
    data: bytes | None = None
    probed: Record | None = None
    problem: str | None = None

    def with_probe(self, content: IO[bytes], kind: str) -> "FileData":
        try:
            return self._replace(probed=probe(content, kind))
        except ValueError as error:
            return self._replace(problem=str(error))


class _BadFileError(Exception):
    """A file that spoils its record. The arguments are its name and the reason."""


def _in_turn(tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False) -> Iterator[T]:
    """The runner for work that is already in a task."""
    return (task() for task in tasks)


class Metadata:
    """The rows of files such as `metadata.csv`, which describe the media beside and below them.

    They wait in a temporary database on disk, by the path that they name. What there is to say
    about the tables goes to `manifest`.
    """

    def __init__(self, manifest: Manifest, setting: ScanSetting) -> None:
        self._manifest, self._setting = manifest, setting
        self._tables: dict[bytes, str] = {}  # By their folders.
        self._doubts: list[str] = []
        self._described = self._lacking = 0
        self._rows = sqlite3.connect("")
        self._rows.execute("CREATE TABLE rows (path BLOB, depth, row BLOB, used DEFAULT 0)")
        self._rows.execute("CREATE INDEX by_path ON rows (path)")

    def close(self) -> None:
        self._rows.close()

    def add(self, table: Input, name: str, folder: str, run: Runner = _in_turn) -> None:
        """Read a table whose paths start at `folder`. Messages call it `name`."""
        assert table.location is not None
        own, short = table.location.name, name.rpartition("/")[2]
        if other := self._tables.get(_key(folder)):
            self._doubts.append(f"{name} lies beside {other}, and only one is read. Remove one")
            return
        try:
            scan = self._scan(table, name, run)
        except ManifestError as error:
            raise ManifestError(str(error).replace(str(table.location), name)) from None
        if (field := self._file_field(scan)) is None:
            self._doubts.append(
                f"{name} has no field called file_name. Add one, or put its fields in a table with "
                f"each record's path or key, and pass that to {option('join')}"
            )
            return
        self._manifest.notes += [note.replace(own, short) for note in scan.notes]
        self._manifest.warnings += [warning.replace(own, short) for warning in scan.warnings]
        self._tables[_key(folder)] = name
        rows = ((_key(p), len(folder), pickle.dumps(row)) for p, row in _rows(scan, field, folder))
        self._rows.executemany("INSERT INTO rows (path, depth, row) VALUES (?, ?, ?)", rows)

    def check(self, kinds: Iterable[str]) -> None:
        """Stop at a table that cannot be used, unless the user has named the media's `kinds`."""
        options = self._setting.options
        if self._doubts and not (options.media or options.earlier_rules):
            raise ManifestError(
                f"{self._doubts[0]}. To read the media without it, pass {as_media_option(kinds)}."
            )
        self._manifest.warnings += [f"left out a table: {doubt}" for doubt in self._doubts]
        self._doubts.clear()

    def take(self, path: str) -> list[Record]:
        """The rows that describe a file, from the nearest table that has any."""
        if not self._tables:
            return []
        key = (_key(path),)
        rows = [pickle.loads(row) for (row,) in self._rows.execute(_NEAREST_ROWS, key)]
        self._rows.execute("UPDATE rows SET used = 1 WHERE path = ?", key)
        self._described += bool(rows)
        self._lacking += not rows
        return rows

    def covers(self, path: str) -> bool:
        """Whether a table lies beside or above a file."""
        above = _key(path) if self._tables else b""
        while above:
            above = above.rpartition(b"/")[0]
            if above in self._tables:
                return True
        return False

    def finish(self, kinds: Iterable[str]) -> None:
        """Once all files are taken, say where they and the tables do not match."""
        unused = "SELECT count(DISTINCT path), min(path) FROM rows WHERE NOT used"
        count, first = self._rows.execute(unused).fetchone()
        example, warnings = first and first.decode(errors="replace"), self._manifest.warnings
        if count and not self._described:
            table = next(iter(self._tables.values()))
            self._doubts.append(
                f"{table} names none of the media files, but files such as {example}. Correct it"
            )
            self.check(kinds)
            return
        if self._lacking:
            warnings.append(f"no metadata for {counted(self._lacking, 'file')}")
        if count:
            warnings.append(
                f"the metadata names {counted(count, 'file')} not among those read, "
                f"such as {example}"
            )

    def _file_field(self, scan: Scan) -> str | None:
        """The field that names the files: one with a usual name, or the only one that could."""
        options = self._setting.options
        usual = next((field for field in _FILE_FIELDS if field in scan.schema.names), None)
        if usual or options.earlier_rules:
            return usual

        def is_file(value: Any) -> bool:
            return isinstance(value, str) and "://" not in value and is_medium(value, options.media)

        first = next(read_pieces(scan.pieces))[:_LOOKED_AT].to_pydict()
        fields = [field for field, values in first.items() if all(map(is_file, values))]
        return fields[0] if len(fields) == 1 else None

    def _scan(self, table: Input, name: str, run: Runner) -> Scan:
        setting, scratch = self._setting, self._setting.scratch
        given, rejects = setting.options, scratch / f"rejects-{uuid.uuid4().hex}"
        format = None if given.format in ("tar", "zip") else given.format
        reading = replace(given, format=format, types=None, probe=False, dotted_names=None)
        reading = replace(reading, media=None, copy_media=None)
        scan = setting.scan([table], reading, run=run, scratch=scratch, rejects=rejects)
        # Types must be forced on the text, before `007` has been taken for anything.
        if types := {k: t for k, t in (given.types or {}).items() if k in scan.schema.names}:
            reading = replace(reading, types=types)
            scan = setting.scan([table], reading, run=run, scratch=scratch, rejects=rejects)
        for line in rejects.read().splitlines() if scan.rejected else ():
            bad = json.loads(line)
            self._manifest.faults[-1].add(Fault(bad["line"], bad["reason"], bad["text"], file=name))
        return scan


def _rows(scan: Scan, key: str, folder: str) -> Iterator[tuple[str, Record]]:
    encoded = [field.name for field in scan.schema if field.type == pa.json_()]
    for batch in read_pieces(scan.pieces):
        for row in batch.to_pylist():
            row.update({name: json.loads(row[name] or "null") for name in encoded})
            yield posixpath.join(folder, str(row.pop(key)).replace("\\", "/")), row


def _key(path: str) -> bytes:
    """The same for `a/b`, `./a/b` and `/a/b`, and empty for the top."""
    return posixpath.normpath(f"/{path}").lstrip("/").encode("utf-8", "surrogatepass")


def records_of(
    groups: Iterable[FileGroup],
    metadata: Metadata,
    faults: Faults,
    encoding: str | None,
    archive: str | None = None,
) -> Iterator[Record]:
    """The records of loose files, or of an `archive`. Those that a file spoils go to `faults`."""
    for group in groups:
        try:
            yield from _records(group, metadata, encoding, archive)
        except _BadFileError as error:
            name, reason = error.args
            faults.reject(
                Fault(None, reason, file=f"{archive}, member {name}" if archive else name)
            )


def _records(
    group: FileGroup, metadata: Metadata, encoding: str | None, archive: str | None
) -> Iterator[Record]:
    """A group's record, or one for each of its rows of metadata."""
    main, files = group.main, {file.suffix: file for file in group.files}
    rows = metadata.take(main.name) if main else []
    for file in group.files:
        if file.payload.problem or files[file.suffix] is not file:
            raise _BadFileError(file.name, file.payload.problem or "its record has it twice")
    own: Record = {"path": None} if archive is None else {"path": None, "key": group.key}
    record = dict(own)
    details = _take_sidecars(record, files, main, encoding)
    if main is None and len(files) == 1:
        (main,) = files.values()
    for suffix, file in files.items():
        if file.payload.path is None:
            raise needs_copy(f"In {archive}, {file.name} is compressed or sparse")
        name = f".{suffix}" if suffix in _OWN_FIELDS else suffix
        record["path" if file is main else name] = file.payload.path
    if main is None:
        del record["path"]
    # WebDataset's shards state their labels in JSON, whatever folder their members are in.
    is_stated = archive is not None and "label" in details
    if group.label and not is_stated and not metadata.covers(group.key):
        record.setdefault("label", group.label)
    for name, value in details.items():
        if name not in record:
            record[name] = value
        elif value is not None and value != record[name]:
            record[f"json.{name}"] = value
    probed = (main and main.payload.probed) or {}
    if not rows:
        yield record | probed
    for row in rows:
        kept = {name: record[name] for name in own}
        if "key" in own and row.get("key", group.key) != group.key:
            kept["metadata.key"] = row["key"]
        yield record | row | probed | kept


def _take_sidecars(
    record: Record, files: dict[str, File], main: File | None, encoding: str | None
) -> Record:
    """Move the caption and the class from `files` to `record`, and return the JSON's members."""
    tags = [""]
    if main is not None and "." not in main.suffix:
        tags.append(f"{main.suffix}.")  # As in `a.jpg.txt`.
    elif main is not None and sum(s.rpartition(".")[2] in MEDIA for s in files) == 1:
        tags += [f"{main.suffix}.", f"{main.suffix.rpartition('.')[0]}."]

    def read(file: File, parse: Callable[[bytes, str | None], T]) -> T:
        try:
            if file.payload.data is None:
                raise ValueError(TOO_LONG)
            return parse(file.payload.data, encoding)
        except ValueError as error:
            raise _BadFileError(file.name, str(error)) from None

    def sidecar(kind: str) -> File | None:
        for tag in tags:
            if (file := files.get(tag + kind)) and file is not main:
                return file
        return None

    if file := sidecar("txt"):
        record["caption"] = read(files.pop(file.suffix), _caption)
    if file := sidecar("cls"):
        record["label"] = read(files.pop(file.suffix), _label)
    if (file := sidecar("json")) and isinstance(value := read(file, _value), dict):
        del files[file.suffix]  # Any other value stays a part.
        return value
    return {}


def _caption(data: bytes, encoding: str | None) -> str:
    return decode_text(data, encoding).rstrip("\r\n")


def _label(data: bytes, encoding: str | None) -> int | str:
    text = _caption(data, encoding).strip()
    return int(text) if _INTEGER.fullmatch(text) else text


def _value(data: bytes, encoding: str | None) -> Any:
    # orjson is several times faster, but takes only strict UTF-8 JSON, and rounds long integers.
    if encoding is None and not _LONG_NUMBER.search(data):
        try:
            return orjson.loads(data)
        except ValueError:
            pass
    text = _caption(data, encoding)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
