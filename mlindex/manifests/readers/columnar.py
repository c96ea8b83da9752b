"""Parquet and Arrow files, which bring their own types."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from mlindex.errors import ManifestError, MlindexError
from mlindex.manifests.manifest import Chunk, Manifest, Types, digest, usable_names
from mlindex.manifests.types.shapes import MAX_DEPTH, TOO_DEEP
from mlindex.storage import Location

BATCH_BYTES = 4 << 20
_BATCH_ROWS = 32_768


@dataclass(frozen=True)
class ColumnarChunk:
    """Some row groups of a Parquet file or batches of an Arrow file, or a whole Arrow stream."""

    location: Location
    size: int
    format: str
    groups: range
    rows: int
    key: str

    def read(self, types: Types) -> Iterator[pa.RecordBatch]:
        with _file(self.location, self.size) as file:
            yield from self.read_from(file)

    def read_from(self, file: Any) -> Iterator[pa.RecordBatch]:
        """The records, from an open binary file that has this chunk's file's content."""
        with _explained(self.location, self.format):
            reader = _reader(file, self.format)
            if self.format == "parquet":
                groups = [reader.metadata.row_group(index) for index in self.groups]
                size = sum(group.total_byte_size for group in groups)
                rows = min(max(BATCH_BYTES * self.rows // max(size, 1), 1), _BATCH_ROWS)
                batches = reader.iter_batches(rows, self.groups, use_threads=False)
            else:
                batches = _batches(reader, self.groups)
            for batch in batches:
                batch.validate(full=True)
                yield from plain_batches(batch)


def survey_columnar(
    location: Location, size: int, stamp: str, format: str, piece_bytes: int
) -> Manifest:
    with _file(location, size) as file, _explained(location, format):
        reader = _reader(file, format)
        if format == "parquet":
            schema = reader.schema_arrow
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        else:
            schema = reader.schema
            sizes = [(batch.num_rows, batch.nbytes) for batch in _batches(reader, None)]
        splittable = not isinstance(reader, pa.RecordBatchReader)
    chunks, start, rows, held = list[Chunk](), 0, 0, 0
    for end, (group_rows, group_bytes) in enumerate(sizes, 1):
        rows, held = rows + group_rows, held + group_bytes
        if end == len(sizes) or (splittable and held >= piece_bytes):
            key = digest(str(location), stamp, start, end)
            chunks.append(ColumnarChunk(location, size, format, range(start, end), rows, key))
            start, rows, held = end, 0, 0
    manifest = typed_manifest(str(location), format.capitalize(), schema)
    manifest.chunks = chunks
    keys = [
        key for key in re.findall(r"/(\w+)=[^/]*(?=/)", location.path) if key not in schema.names
    ]
    manifest.notes += [f"the folders' {key}=... is not read as a field" for key in keys]
    return manifest


def typed_manifest(name: str, description: str, schema: pa.Schema) -> Manifest:
    """A manifest, as yet without chunks, for batches that pass through `plain_batches`."""
    names, notes = usable_names(schema.names)
    try:
        types = [_plain_type(field.type, 1) for field in schema]
    except ValueError as error:
        raise ManifestError(f"{name}: {error}.") from None
    return Manifest(name, description, dict(zip(names, types, strict=True)), notes=notes)


def plain_batches(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """A batch in slices of bounded size, with usable names and the plainest types."""
    names = usable_names(batch.schema.names)[0]
    step = min(max(BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1), 1), _BATCH_ROWS)
    for start in range(0, batch.num_rows, step):
        yield pa.record_batch([_plain(c) for c in batch.slice(start, step).columns], names)


def _plain_type(kind: pa.DataType, depth: int) -> pa.DataType:
    """The type without dictionaries, views, run ends, large offsets, extensions or metadata."""
    types = pa.types
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(kind, pa.JsonType) and depth == 1:
        return pa.json_()
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type, depth)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _plain_type(kind.value_type, depth)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type, depth + 1)) for field in kind])
    if types.is_map(kind):
        return pa.map_(*(_plain_type(t, depth + 1) for t in (kind.key_type, kind.item_type)))
    if types.is_union(kind):
        raise ValueError(f"the type {kind} is not supported")
    if types.is_nested(kind):
        size = kind.list_size if types.is_fixed_size_list(kind) else -1
        return pa.list_(_plain_type(kind.value_type, depth + 1), size)
    return kind


def _plain(array: pa.Array) -> pa.Array:
    to = _plain_type(array.type, 1)
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    if isinstance(array, pa.ExtensionArray) and array.type != to:
        array = array.storage
    if "list_view" not in str(array.type):  # Arrow's cast of these makes invalid offsets.
        with contextlib.suppress(pa.ArrowNotImplementedError):
            return array.cast(to)
    return pa.array(array.to_pylist(), to)


def _batches(reader: Any, which: range | None) -> Iterable[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchReader):
        return (batch for batch in reader)
    return map(reader.get_batch, which or range(reader.num_record_batches))


def _file(location: Location, size: int) -> Any:
    stream = location.open(size)
    if not location.on_disk:
        return stream
    with stream:
        return pa.OSFile(location.path)  # Arrow reads a file of its own without the GIL.


def _reader(file: Any, format: str) -> Any:
    if format == "parquet":
        return pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)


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
