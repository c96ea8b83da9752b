"""Data in memory: tables stay where they are, and what can be read only once is spilled."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from mlindex.engine.pieces import Columns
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
    scratch, piece_bytes = setting.scratch, setting.piece_bytes
    if isinstance(data, pa.Table | pa.RecordBatch):
        table = data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
        manifest = typed_manifest(NAME, "an Arrow table", table.schema)
        for batch in table.to_batches():
            look_at(manifest, batch)
        step = max(piece_bytes * table.num_rows // max(plain_size(table), 1), 1)
        for start in range(0, table.num_rows, step):
            part = table.slice(start, step)
            digest = xxhash.xxh3_128_hexdigest(_serialise(part))
            manifest.pieces.append(_TablePiece(part, part.num_rows, digest))
        return manifest
    if hasattr(data, "__arrow_c_stream__"):
        reader = data if isinstance(data, pa.RecordBatchReader) else None
        return _spill_batches(
            reader or pa.RecordBatchReader.from_stream(data), scratch, piece_bytes
        )
    manifest = Manifest(NAME, "Python dicts", faults=[setting.faults(NAME)])
    spill_records(manifest, data, setting.options.types or {}, scratch, piece_bytes)
    return manifest


def spill_records(
    manifest: Manifest,
    records: Iterable[Any],
    types: Mapping[str, str],
    scratch: Location,
    piece_bytes: int,
) -> None:
    """Add `records` to a manifest, and the bad ones to its last Faults."""
    faults, shapes, held, size = manifest.faults[-1], Shapes(types), list[Record](), 0

    def flush() -> None:
        try:
            batch = to_batch(held, {name: type_of(s) for name, s in shapes.fields.items()})
        except (ValueError, pa.ArrowException) as error:
            raise ManifestError(f"{manifest.name}: {error}.") from None
        manifest.pieces.append(spill([batch], scratch))
        manifest.learn(values_in(shapes))

    for number, record in enumerate(records, 1):
        try:
            plain = builtin(record)  # Also a copy, since a generator may reuse its dict.
            if (length := _size(plain)) > MAX_RECORD_BYTES:
                raise ValueError(TOO_LONG)
            held.append(shapes.admit(plain))
        except (ValueError, RecursionError) as error:
            faults.add(Fault(None, f"record {number}: {error}", f"{record!r:.10000}"))
            faults.check()
            continue
        size += length
        if size >= min(piece_bytes, _SPILL_BYTES) or len(held) * len(shapes.fields) >= BATCH_CELLS:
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


def _spill_batches(reader: pa.RecordBatchReader, scratch: Location, piece_bytes: int) -> Manifest:
    manifest = typed_manifest(NAME, "an Arrow stream", reader.schema)
    held, size = list[pa.RecordBatch](), 0

    def flush() -> None:
        manifest.pieces.append(spill(list(plain_batches(pa.concat_batches(held))), scratch))

    for batch in reader:
        for part in plain_batches(batch):
            look_at(manifest, part)
            held.append(part)
            if (size := size + part.nbytes) >= min(piece_bytes, 4 * _SPILL_BYTES):
                flush()
                held, size = [], 0
    if held:
        flush()
    return manifest


def spill(batches: list[pa.RecordBatch], scratch: Location) -> SpilledPiece:
    """Batches of one schema as a piece, whose file is under `scratch`."""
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
