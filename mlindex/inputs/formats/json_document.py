"""JSON that is not in lines: an array, an object that holds arrays, or several objects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from mlindex.engine.pieces import Columns
from mlindex.inputs.base.json_cursor import JsonCursor
from mlindex.inputs.base.manifest import Manifest, TextPiece, unchanged, values_in
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import Text
from mlindex.inputs.detect.documents import find_records
from mlindex.inputs.detect.head import Head
from mlindex.inputs.formats.format import ScanSetting
from mlindex.inputs.types.shapes import Record, Shapes, to_batches

_BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class JsonPiece(TextPiece):
    """A whole document. `path` leads to its records; None means the top-level values."""

    text: Text
    stamp: str
    path: str | None
    forced: Mapping[str, str]
    rows: int = 0

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        batch, size = [], 0
        for record, length in self.records(Shapes(self.forced), Faults(None)):
            batch.append(record)
            if (size := size + length) > _BATCH_CHARACTERS:
                yield from to_batches(batch, self.types)
                batch, size = [], 0
        yield from to_batches(batch, self.types)

    def records(self, shapes: Shapes, faults: Faults) -> Iterator[tuple[Record, int]]:
        """Each good record, and its length."""
        with unchanged(self.text.location, self.stamp), self.text.characters() as stream:
            cursor = JsonCursor(stream, self.text)
            for value in cursor.records(self.path):
                try:
                    yield shapes.admit(value), len(cursor.last)
                except ValueError as error:
                    faults.add(
                        Fault(cursor.line - cursor.last.count("\n"), str(error), cursor.last)
                    )


class JsonFormat:
    names = extensions = ("json",)

    def matches(self, head: Head) -> bool:
        return head.json_form == "document"

    def survey(self, head: Head, setting: ScanSetting) -> Manifest:
        if head.is_blank:
            return Manifest(head.name, "empty")
        text, stamp, types = head.text, head.info().stamp, head.options.types or {}
        with text.characters() as stream:
            cursor = JsonCursor(stream, text)
            path = None if cursor.peek() == "[" else head.options.records or find_records(cursor)
        piece, shapes = JsonPiece(text, stamp, path, types), Shapes(types)
        faults = Faults(setting.skipped, head.name)
        rows = sum(1 for _ in piece.records(shapes, faults))
        faults.flush()
        description = f"JSON with its records under {path!r}" if path else "a JSON document"
        manifest = Manifest(head.name, ", ".join([description, *text.traits]), values_in(shapes))
        manifest.pieces.append(replace(piece, rows=rows))
        manifest.faults.append(faults)
        manifest.used = ("records",) if path else ()
        return manifest
