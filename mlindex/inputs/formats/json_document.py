"""JSON that is not in lines: an array, an object that holds arrays, or several objects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from mlindex.engine.pieces import Columns
from mlindex.inputs.base.json_cursor import Cursor
from mlindex.inputs.base.manifest import Manifest, TextPiece, values_in
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import Text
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
        with self.text.characters() as stream:
            cursor = Cursor(stream, self.text)
            for value in cursor.records(self.path):
                try:
                    yield shapes.admit(value), len(cursor.last)
                except ValueError as error:
                    faults.add(
                        Fault(cursor.line - cursor.last.count("\n"), str(error), cursor.last)
                    )


def survey_document(
    text: Text, stamp: str, path: str | None, types: Mapping[str, str], faults: Faults
) -> Manifest:
    """Survey a document whose records are under `path`, or else are its top-level values."""
    piece, shapes = JsonPiece(text, stamp, path, types), Shapes(types)
    rows = sum(1 for _ in piece.records(shapes, faults))
    faults.flush()
    description = f"JSON with its records under {path!r}" if path else "a JSON document"
    description = ", ".join([description, *text.traits])
    piece = replace(piece, rows=rows)
    return Manifest(faults.file, description, values_in(shapes), [piece], faults=[faults])
