"""Arrow's IPC files, which are split by batch, and its streams, which cannot be split."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mlindex.engine.pieces import Columns
from mlindex.inputs.base.manifest import Manifest, ScanSetting
from mlindex.inputs.detect.head import Head
from mlindex.inputs.formats.columnar import (
    ColumnarPiece,
    arrow_file,
    explained,
    gathered,
    look_at,
    picked,
    typed_manifest,
)
from mlindex.inputs.types.plain import plain_size


class ArrowFormat:
    names = extensions = ("arrow", "feather")

    def matches(self, head: Head) -> bool:
        return head.stored.startswith((b"ARROW1\0", b"\xff\xff\xff\xff"))

    def survey(self, head: Head, setting: ScanSetting) -> Manifest:
        stamp, sizes = head.info().stamp, []
        with arrow_file(head.location, head.size) as file, explained(head.location, "Arrow"):
            reader = _open(file)
            manifest = typed_manifest(head.name, "Arrow", reader.schema)
            for batch in _batches(reader, None):
                batch.validate(full=True)
                look_at(manifest, batch)
                sizes.append((batch.num_rows, plain_size(batch)))
        limit = math.inf if isinstance(reader, pa.RecordBatchReader) else setting.piece_bytes
        for groups, rows in gathered(sizes, limit):
            manifest.pieces.append(ArrowPiece(head.location, head.size, stamp, groups, rows))
        return manifest


@dataclass(frozen=True)
class ArrowPiece(ColumnarPiece):
    format = "Arrow"

    def batches(self, file: Any, columns: Columns) -> Iterable[pa.RecordBatch]:
        reader = _open(file)
        if places := picked(reader.schema.names, columns):
            reader = _open(file, places)
        return _batches(reader, self.groups)


def _open(file: Any, places: list[int] | None = None) -> Any:
    file.seek(0)
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=places)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)


def _batches(reader: Any, which: range | None) -> Iterable[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchReader):
        return (batch for batch in reader)
    return map(reader.get_batch, which or range(reader.num_record_batches))
