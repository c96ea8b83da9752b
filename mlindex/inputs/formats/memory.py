"""Data in memory: tables stay where they are, and what can be read only once is spilled."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from mlindex.engine.pieces import Columns, Piece
from mlindex.engine.tasks import grouped
from mlindex.errors import CorruptIndexError, ManifestError
from mlindex.inputs.base.manifest import Manifest, ScanSetting, values_in
from mlindex.inputs.base.rejects import Fault
from mlindex.inputs.base.text import MAX_RECORD_BYTES, TOO_LONG
from mlindex.inputs.formats.columnar import look_at, typed_manifest
from mlindex.inputs.types.plain import plain_batches, plain_size
from mlindex.inputs.types.shapes import BATCH_CELLS, Record, Shapes, builtin, to_batch, type_of
from mlindex.storage import Location

NAME = "the data in memory"
_SPILL_BYTES = 8 << 20


@dataclass(frozen=True)
class _TablePiece:
    table: pa.Table = field(compare=False)
    rows: int
    digest: str

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        for batch in self.table.to_batches():
            yield from plain_batches(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a slice would copy the whole table behind it.
        return _restore, (_serialise(self.table), self.rows, self.digest)


@dataclass(frozen=True)
class SpilledPiece:
    """Spilled records, with the types that they had among themselves."""

    location: Location = field(compare=False)
    rows: int
    digest: str

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        yield from pa.ipc.open_stream(self.location.read_as(self._checked))

    def _checked(self, data: bytes) -> bytes:
        if xxhash.xxh3_128_hexdigest(data) != self.digest:
            raise CorruptIndexError("it fails its checksum.")
        return data


def survey_memory(data: Any, setting: ScanSetting) -> Manifest:
    if isinstance(data, pa.Table | pa.RecordBatch):
        table = data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
        manifest = typed_manifest(NAME, "an Arrow table", table.schema)
        for batch in table.to_batches():
            look_at(manifest, batch)
        step = max(setting.piece_bytes * table.num_rows // max(plain_size(table), 1), 1)
        for start in range(0, table.num_rows, step):
            part = table.slice(start, step)
            digest = xxhash.xxh3_128_hexdigest(_serialise(part))
            manifest.pieces.append(_TablePiece(part, part.num_rows, digest))
    elif hasattr(data, "__arrow_c_stream__"):
        is_reader = isinstance(data, pa.RecordBatchReader)
        reader = data if is_reader else pa.RecordBatchReader.from_stream(data)
        manifest = typed_manifest(NAME, "an Arrow stream", reader.schema)
        manifest.pieces += spill_batches(_looked_at(manifest, reader), setting)
    else:
        manifest = Manifest(NAME, "Python dicts", faults=[setting.faults(NAME)])
        spill_records(manifest, data, setting)
    return manifest


def _looked_at(manifest: Manifest, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    for batch in reader:
        for part in plain_batches(batch):
            look_at(manifest, part)
            yield part


def spill_batches(batches: Iterable[pa.RecordBatch], setting: ScanSetting) -> Iterator[Piece]:
    """Batches of plain types as pieces, whose files are under scratch."""
    limit = min(setting.piece_bytes, 4 * _SPILL_BYTES)
    for _, alike in itertools.groupby(batches, lambda batch: batch.schema):
        for some in grouped(filter(len, alike), lambda batch: batch.nbytes, limit):
            yield _spill(plain_batches(pa.concat_batches(some)), setting.scratch)


def spill_records(manifest: Manifest, records: Iterable[Any], setting: ScanSetting) -> None:
    """Add `records` to a manifest, and the bad ones to its last Faults."""
    types, limit = setting.options.types or {}, min(setting.piece_bytes, _SPILL_BYTES)
    faults, shapes, held, size = manifest.faults[-1], Shapes(types), list[Record](), 0

    def flush() -> None:
        try:
            batch = to_batch(held, {name: type_of(s) for name, s in shapes.fields.items()})
        except (ValueError, pa.ArrowException) as error:
            raise ManifestError(f"{manifest.name}: {error}.") from None
        manifest.pieces.append(_spill([batch], setting.scratch))
        manifest.learn(values_in(shapes))

    for number, record in enumerate(records, 1):
        try:
            plain = builtin(record)  # Also a copy, since a generator may reuse its dict.
            if (length := _size(plain)) > MAX_RECORD_BYTES:
                raise ValueError(TOO_LONG)
            held.append(shapes.admit(plain))
        except (ValueError, RecursionError) as error:
            faults.reject(Fault(None, f"record {number}: {error}", f"{record!r:.10000}"))
            continue
        size += length
        if size >= limit or len(held) * len(shapes.fields) >= BATCH_CELLS:
            flush()
            shapes, held, size = Shapes(types), [], 0
    if held:
        flush()
    faults.flush()


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value) + 8
    if isinstance(value, np.ndarray):
        return value.nbytes + 8
    if isinstance(value, dict | list):
        return 8 + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 8


def _spill(batches: Iterable[pa.RecordBatch], scratch: Location) -> SpilledPiece:
    table = pa.Table.from_batches(batches)
    data, location = _serialise(table), scratch / f"records-{uuid.uuid4().hex}.arrows"
    location.write_unsynced(memoryview(data))
    return SpilledPiece(location, table.num_rows, xxhash.xxh3_128_hexdigest(data))


def _serialise(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _restore(data: pa.Buffer, rows: int, digest: str) -> _TablePiece:
    return _TablePiece(pa.ipc.open_stream(data).read_all(), rows, digest)
