"""Parquet and Arrow files, which bring their own types."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from mlindex.engine.pieces import Columns, key_of
from mlindex.errors import ManifestError, MlindexError
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.formats.parquet import parquet_batches, survey_parquet
from mlindex.inputs.formats.typed import look_at, typed_manifest
from mlindex.inputs.types.plain import plain_batches, plain_size
from mlindex.storage import Location


@dataclass(frozen=True)
class ColumnarPiece:
    """Some row groups of a Parquet file or batches of an Arrow file, or a whole Arrow stream.

    Only Parquet can be read in part: `selectable` are the columns that can be picked by name.
    """

    location: Location
    size: int
    stamp: str
    format: str
    groups: range
    rows: int
    int96_unit: str = "us"
    selectable: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def key(self) -> str:
        return key_of(self)

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        with _file(self.location, self.size) as file:
            yield from self.read_from(file, columns)

    def read_from(self, file: Any, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        """The records, from an open binary file that has this piece's file's content."""
        with _explained(self.location, self.format):
            batches: Iterable[pa.RecordBatch]
            if self.format == "parquet":
                wanted = self.selectable.intersection(columns or ())
                picked = sorted(wanted) if wanted and wanted != self.selectable else None
                batches = parquet_batches(file, self.groups, self.int96_unit, picked)
            else:
                batches = _arrow_batches(_open_arrow(file), self.groups)
            for batch in batches:
                batch.validate(full=True)
                yield from plain_batches(batch)


ColumnarChunk = ColumnarPiece


def survey_columnar(
    location: Location, size: int, stamp: str, format: str, piece_bytes: int
) -> Manifest:
    name, splittable = str(location), True
    whole = ColumnarPiece(location, size, stamp, format, range(0), 0)
    with _file(location, size) as file, _explained(location, format):
        if format == "parquet":
            manifest, sizes, unit, selectable = survey_parquet(file, name)
            whole = replace(
                whole, int96_unit=unit, selectable=frozenset(manifest.columns if selectable else ())
            )
        else:
            reader = _open_arrow(file)
            splittable = not isinstance(reader, pa.RecordBatchReader)
            manifest, sizes = typed_manifest(name, "Arrow", reader.schema), []
            for batch in _arrow_batches(reader, None):
                batch.validate(full=True)
                look_at(manifest, batch)
                sizes.append((batch.num_rows, plain_size(batch)))
    start, rows, held = 0, 0, 0
    for end, (group_rows, group_bytes) in enumerate(sizes, 1):
        rows, held = rows + group_rows, held + group_bytes
        if end == len(sizes) or (splittable and held >= piece_bytes):
            manifest.pieces.append(replace(whole, groups=range(start, end), rows=rows))
            start, rows, held = end, 0, 0
    keys = re.findall(r"/(\w+)=[^/]*(?=/)", location.path)
    manifest.warnings += [
        f"the folders' {key}=... is not read as a field"
        for key in keys
        if key not in manifest.columns
    ]
    return manifest


def _file(location: Location, size: int) -> Any:
    stream = location.open(size)
    if not location.on_disk:
        return stream
    with stream:
        return pa.OSFile(location.path)  # Arrow reads a file of its own without the GIL.


def _open_arrow(file: Any) -> Any:
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)


def _arrow_batches(reader: Any, which: range | None) -> Iterable[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchReader):
        return (batch for batch in reader)
    return map(reader.get_batch, which or range(reader.num_record_batches))


@contextlib.contextmanager
def _explained(location: Location, format: str) -> Iterator[None]:
    try:
        yield
    except MlindexError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ManifestError(
            f"{location} cannot be read as {format.capitalize()}: {str(error).strip()}"
        ) from error
