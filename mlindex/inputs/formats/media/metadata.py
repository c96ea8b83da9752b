"""Files such as `metadata.csv`, whose rows describe the media files beside and below them."""

import json
import pickle
import posixpath
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.rejects import Fault
from mlindex.inputs.base.scan import Scan
from mlindex.inputs.formats.media.context import MediaContext
from mlindex.inputs.types.shapes import Record
from mlindex.wording import counted, option

T = TypeVar("T")

_FILE_FIELDS = ("file_name", "filename", "file", "path", "image", "audio", "video")


def in_turn(tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False) -> Iterator[T]:
    """The runner for work that is already in a task."""
    return (task() for task in tasks)


class Metadata:
    """The tables' rows by the path that they name, in a temporary database on disk.

    What there is to say about the tables goes to `manifest`.
    """

    def __init__(self, manifest: Manifest, context: MediaContext) -> None:
        self._manifest, self._context = manifest, context
        self._folders: set[bytes] = set()
        self._described = self._lacking = 0
        self._first = ""
        self._rows = sqlite3.connect("")
        self._rows.execute("CREATE TABLE rows (path BLOB, row BLOB, used INTEGER DEFAULT 0)")
        self._rows.execute("CREATE INDEX by_path ON rows (path)")

    def close(self) -> None:
        self._rows.close()

    def add(self, table: Input, name: str, folder: str, run: Runner = in_turn) -> None:
        """Read a table whose paths start at `folder`. Messages call it `name`."""
        try:
            scan = self._scan(table, name, run)
        except ManifestError as error:
            raise ManifestError(str(error).replace(str(table.location), name)) from None
        key = next((field for field in _FILE_FIELDS if field in scan.schema.names), None)
        assert table.location is not None
        own, short = table.location.name, name.rpartition("/")[2]
        if key is None:
            self._manifest.warnings.append(
                f"left out {short}, which has no field called file_name. To add its fields to the "
                f"records, put them in a table with each record's path or key, and pass that to "
                f"{option('join')}"
            )
            return
        self._manifest.notes += [note.replace(own, short) for note in scan.notes]
        self._manifest.warnings += [warning.replace(own, short) for warning in scan.warnings]
        self._folders.add(_key(folder))
        self._first = self._first or name
        rows = ((_key(path), pickle.dumps(row)) for path, row in _rows(scan, key, folder))
        self._rows.executemany("INSERT INTO rows (path, row) VALUES (?, ?)", rows)

    def take(self, path: str) -> list[Record]:
        """The rows that describe a file, in their order."""
        if not self._folders:
            return []
        key = (_key(path),)
        found = self._rows.execute("SELECT row FROM rows WHERE path = ? ORDER BY rowid", key)
        rows = [pickle.loads(row) for (row,) in found]
        self._rows.execute("UPDATE rows SET used = 1 WHERE path = ?", key)
        self._described += bool(rows)
        self._lacking += not rows
        return rows

    def covers(self, path: str) -> bool:
        """Whether a table lies beside or above a file."""
        above = _key(path) if self._folders else b""
        while above:
            above = above.rpartition(b"/")[0]
            if above in self._folders:
                return True
        return False

    def finish(self) -> None:
        """Once all files are taken, say where they and the tables do not match."""
        options, warnings = self._context.options, self._manifest.warnings
        unused = "SELECT count(DISTINCT path), min(path) FROM rows WHERE NOT used"
        count, first = self._rows.execute(unused).fetchone()
        if count and not (self._described or options.media or options.earlier_rules):
            raise ManifestError(
                f"{self._first} names none of the media files, but files such as "
                f"{first.decode(errors='replace')}. Correct it, or name the media's extensions "
                f"with {option('media')} to read them without it."
            )
        if self._lacking:
            warnings.append(f"no metadata for {counted(self._lacking, 'file')}")
        if count:
            warnings.append(
                f"the metadata names {counted(count, 'file')} not among those read, "
                f"such as {first.decode(errors='replace')}"
            )

    def _scan(self, table: Input, name: str, run: Runner) -> Scan:
        context, scratch = self._context, self._context.scratch
        given, rejects = context.options, scratch / f"rejects-{uuid.uuid4().hex}"
        format = None if given.format in ("tar", "zip") else given.format
        reading = replace(given, format=format, types=None, probe=False, dotted_names=None)
        reading = replace(reading, media=None, copy_media=None)
        scan = context.scan([table], reading, run=run, scratch=scratch, rejects=rejects)
        # Types must be forced on the text, before `007` has been taken for anything.
        if types := {k: t for k, t in (given.types or {}).items() if k in scan.schema.names}:
            reading = replace(reading, types=types)
            scan = context.scan([table], reading, run=run, scratch=scratch, rejects=rejects)
        for line in rejects.read().splitlines() if scan.rejected else ():
            bad = json.loads(line)
            self._manifest.faults[-1].add(Fault(bad["line"], bad["reason"], bad["text"], file=name))
        return scan


def _rows(scan: Scan, key: str, folder: str) -> Iterator[tuple[str, Record]]:
    encoded = [field.name for field in scan.schema if field.type == pa.json_()]
    for piece in scan.pieces:
        for batch in piece.read():
            for row in batch.to_pylist():
                row.update({name: json.loads(row[name] or "null") for name in encoded})
                relative = str(row.pop(key)).replace("\\", "/")
                yield posixpath.join(folder, relative), row


def _key(path: str) -> bytes:
    """The same for `a/b`, `./a/b` and `/a/b`, and empty for the top."""
    return posixpath.normpath(f"/{path}").lstrip("/").encode("utf-8", "surrogatepass")
