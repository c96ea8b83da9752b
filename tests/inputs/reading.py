"""Reading a source to its end, checking on the way what every scan promises."""

import json
import pickle
import uuid
from dataclasses import dataclass

import pyarrow as pa

from mlindex.engine.pieces import key_of
from mlindex.inputs import InputOptions, Scan, find_inputs, scan
from mlindex.storage import Location


def run(tasks, holds_gil=False):
    """Runs tasks as a process would: they and their results are copied."""
    return (copied(copied(task)()) for task in tasks)


def copied(value):
    return pickle.loads(pickle.dumps(value))


@dataclass
class Result:
    scan: Scan
    records: list
    rejects: list

    @property
    def rows(self):
        return [tuple(record.values()) for record in self.records]

    @property
    def names(self):
        return self.scan.schema.names

    @property
    def notes(self):
        return "\n".join(self.scan.notes)

    @property
    def warnings(self):
        return "\n".join(self.scan.warnings)


class Reader:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def text(self, content, name="list.txt", **options):
        return self(self.write(name, content), **options)

    def __call__(
        self, inputs, *, schema=None, shown=None, piece_bytes=1 << 20, storage=None, **options
    ):
        scratch = Location.of(self.folder / f".scratch-{uuid.uuid4().hex}")
        found, done = find_inputs(inputs, storage, InputOptions(**options)), []
        result = scan(
            found,
            InputOptions(**options),
            run=run,
            scratch=scratch,
            rejects=scratch / "rejects.jsonl",
            schema=schema,
            shown=shown,
            piece_bytes=piece_bytes,
            progress=done.append,
        )
        assert sum(done) == sum(one.size for one in found)
        assert len(result.origins) == len(result.pieces)
        records = []
        for piece in result.pieces:
            assert key_of(copied(piece)) == key_of(piece)
            batches = list(copied(piece).read())
            assert sum(map(len, batches)) == piece.rows
            for batch in batches:
                batch.validate(full=True)
                assert batch.schema.equals(result.schema, check_metadata=True)
                records += batch.to_pylist()
        for field in result.schema:
            if field.type == pa.json_():
                for record in records:
                    record[field.name] = json.loads(record[field.name] or "null")
        lines = (scratch / "rejects.jsonl").read().splitlines() if result.rejected else []
        assert len(lines) == result.rejected
        return Result(result, records, [json.loads(line) for line in lines])
