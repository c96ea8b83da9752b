"""JSON that is not in lines: an array, an object that holds arrays, or several objects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from mlindex.inputs.base.json_cursor import Cursor
from mlindex.inputs.base.manifest import Manifest, Types, digest, values_in
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import Text
from mlindex.inputs.types.shapes import Record, Shapes, to_batches

_BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class JsonChunk:
    """A whole document. `path` leads to its records; None means the top-level values."""

    text: Text
    stamp: str
    path: str | None
    types: Mapping[str, str]
    rows: int = 0

    @property
    def key(self) -> str:
        return digest(self)

    def read(self, types: Types) -> Iterator[pa.RecordBatch]:
        batch, size = [], 0
        for record, length in self.records(Shapes(self.types), Faults(None)):
            batch.append(record)
            if (size := size + length) > _BATCH_CHARACTERS:
                yield from to_batches(batch, types)
                batch, size = [], 0
        yield from to_batches(batch, types)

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
    chunk, shapes = JsonChunk(text, stamp, path, types), Shapes(types)
    rows = sum(1 for _ in chunk.records(shapes, faults))
    faults.flush()
    description = f"JSON with its records under {path!r}" if path else "a JSON document"
    description = ", ".join([description, *text.traits])
    chunk = replace(chunk, rows=rows)
    return Manifest(faults.file, description, values_in(shapes), [chunk], faults=[faults])
