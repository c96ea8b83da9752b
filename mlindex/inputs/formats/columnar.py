"""Inputs that bring their own types: Parquet, Arrow's files and streams, and tables."""

from __future__ import annotations

import abc
import contextlib
import datetime
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from mlindex.engine.pieces import Columns
from mlindex.errors import ManifestError, MlindexError
from mlindex.inputs.base.manifest import Manifest, ScanSetting, unchanged
from mlindex.inputs.detect.head import Head
from mlindex.inputs.types.plain import (
    BATCH_ROWS,
    batch_bytes,
    is_unregistered_tensor,
    leaves_of,
    plain_batches,
    plain_size,
    plain_type,
    tensor_of,
    usable_names,
    value_sizes,
)
from mlindex.storage import Location
from mlindex.wording import option

if TYPE_CHECKING:
    import pyarrow.parquet as pq

_EPOCH = datetime.date(1970, 1, 1)
_FIRST_DAY, _LAST_DAY = ((day - _EPOCH).days for day in (datetime.date.min, datetime.date.max))
_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}

_TOO_FINE = (
    "times finer than a microsecond. Those are stored, but in a dict they may be cut to "
    "microseconds, which is all that Python's datetime holds"
)
_TOO_FAR = (
    "dates outside the years 1 to 9999. Those are stored, but Python's datetime cannot hold them, "
    "so reading such a record as a dict fails"
)

_WORST_BATCH_BYTES = 16 << 20
_DISTINCT_BYTES = 256  # Values that take this much each when encoded are mostly not repeats.
_NUMBER_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


@dataclass(frozen=True)
class ColumnarPiece(abc.ABC):
    """Some `groups` of a file's rows, which are Parquet's row groups or Arrow's batches."""

    format: ClassVar[str]
    location: Location
    size: int
    stamp: str
    groups: range
    rows: int

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        with _arrow_file(self.location, self.size) as file:
            yield from self.read_from(file, columns)

    def read_from(self, file: Any, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        """The records, from an open binary file that has this piece's file's content."""
        with unchanged(self.location, self.stamp), _explained(self.location, self.format):
            for batch in self.batches(file, columns):
                batch.validate(full=True)
                yield from plain_batches(batch)

    @abc.abstractmethod
    def batches(self, file: Any, columns: Columns) -> Iterable[pa.RecordBatch]:
        """The records as the file stores them."""


def _picked(names: list[str], columns: Columns) -> list[int]:
    """Where the wanted `columns` are among a file's. If there are none, all are to be read."""
    if not columns or usable_names(names)[0] != names:
        return []
    wanted = set(columns)
    return [] if wanted >= set(names) else [i for i, name in enumerate(names) if name in wanted]


def _gathered(sizes: list[tuple[int, int]], piece_bytes: float) -> Iterator[tuple[range, int]]:
    """The groups and the rows of each piece, from each group's rows and bytes."""
    start, rows, held = 0, 0, 0
    for end, (group_rows, group_bytes) in enumerate(sizes, 1):
        rows, held = rows + group_rows, held + group_bytes
        if end == len(sizes) or held >= piece_bytes:
            yield range(start, end), rows
            start, rows, held = end, 0, 0


def _arrow_file(location: Location, size: int) -> Any:
    stream = location.open(size)
    if not location.on_disk:
        return stream
    with stream:
        return pa.OSFile(location.path)  # Arrow reads a file of its own without the GIL.


@contextlib.contextmanager
def _explained(location: Location, format: str) -> Iterator[None]:
    try:
        yield
    except MlindexError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ManifestError(
            f"{location} cannot be read as {format}: {str(error).strip()}"
        ) from error


def typed_manifest(name: str, description: str, schema: pa.Schema) -> Manifest:
    """A manifest, as yet without pieces, for batches that pass through `plain_batches`.

    Every column counts as blank until `look_at` or the caller finds a value in it.
    """
    names, warnings = usable_names(schema.names)
    try:
        columns = dict(zip(names, map(plain_type, schema), strict=True))
    except ValueError as error:
        raise ManifestError(f"{name}: {error}.") from None
    warnings += [
        f"the shape of the tensors in {field.name!r} cannot be read, so they are flat lists"
        for field in schema
        if is_unregistered_tensor(field) and not tensor_of(field)
    ]
    return Manifest(name, description, columns, warnings=warnings, blank=set(names))


def look_at(manifest: Manifest, batch: pa.RecordBatch) -> None:
    """Learn which columns have values, and which have times that Python cannot hold."""
    for (name, kind), column in zip(manifest.columns.items(), batch.columns, strict=True):
        if column.null_count < len(column):
            manifest.blank.discard(name)
        if _has_times(kind):
            _look_at_times(manifest, name, column)


def _has_times(kind: pa.DataType) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_temporal(kind) or any(map(_has_times, children))


def _look_at_times(manifest: Manifest, name: str, column: pa.Array) -> None:
    for leaf in leaves_of(column):
        leaf = leaf.dictionary if pa.types.is_dictionary(leaf.type) else leaf
        kind = leaf.type
        if not pa.types.is_temporal(kind) or pa.types.is_interval(kind):
            continue
        numbers, unit = _time_numbers(leaf), getattr(kind, "unit", "ms")
        days = numbers if kind == pa.date32() else numbers // _PER_DAY[unit]
        if not pa.types.is_duration(kind) and ((days < _FIRST_DAY) | (days > _LAST_DAY)).any():
            manifest.odd_times[name] = _TOO_FAR
        elif unit == "ns" and (numbers % 1000).any():
            manifest.odd_times.setdefault(name, _TOO_FINE)


def _time_numbers(times: pa.Array) -> np.ndarray:
    """The counts of units that Arrow stores for the times that are not null."""
    numbers = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    return np.asarray(numbers.drop_null().to_numpy(), np.int64)


def survey_arrow(head: Head, setting: ScanSetting) -> Manifest:
    """An IPC file is split by batch, but a stream cannot be split."""
    stamp, sizes = head.info().stamp, []
    with _arrow_file(head.location, head.size) as file, _explained(head.location, "Arrow"):
        reader = _open_arrow(file)
        manifest = typed_manifest(head.name, "Arrow", reader.schema)
        for batch in _arrow_batches(reader, None):
            batch.validate(full=True)
            look_at(manifest, batch)
            sizes.append((batch.num_rows, plain_size(batch)))
    limit = math.inf if isinstance(reader, pa.RecordBatchReader) else setting.piece_bytes
    for groups, rows in _gathered(sizes, limit):
        manifest.pieces.append(ArrowPiece(head.location, head.size, stamp, groups, rows))
    return manifest


@dataclass(frozen=True)
class ArrowPiece(ColumnarPiece):
    format = "Arrow"

    def batches(self, file: Any, columns: Columns) -> Iterable[pa.RecordBatch]:
        reader = _open_arrow(file)
        if places := _picked(reader.schema.names, columns):
            reader = _open_arrow(file, places)
        return _arrow_batches(reader, self.groups)


def _open_arrow(file: Any, places: list[int] | None = None) -> Any:
    file.seek(0)
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=places)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)


def _arrow_batches(reader: Any, which: range | None) -> Iterable[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchReader):
        return (batch for batch in reader)
    return map(reader.get_batch, which or range(reader.num_record_batches))


def survey_parquet(head: Head, setting: ScanSetting) -> Manifest:
    stamp = head.info().stamp
    with _arrow_file(head.location, head.size) as file, _explained(head.location, "Parquet"):
        coarse = _open_parquet(file, "us")
        unit, far = _int96_units(file, coarse, head)
        reader = _open_parquet(file, unit, metadata=coarse.metadata)
        pairs = zip(coarse.schema_arrow, reader.schema_arrow, strict=True)
        schema = pa.schema(us if us.name in far else own for us, own in pairs)
        manifest = typed_manifest(head.name, "Parquet", schema)
        names = dict(zip(schema.names, manifest.columns, strict=True))
        groups = list(map(reader.metadata.row_group, range(reader.num_row_groups)))
        manifest.blank = {
            names[leaf.path]
            for index, leaf in enumerate(reader.schema)
            if leaf.path in names and all(_is_blank(group.column(index)) for group in groups)
        }
        if timed := [old for old, new in names.items() if _has_times(manifest.columns[new])]:
            for batch in _parquet_batches(file, reader, far, BATCH_ROWS, None, timed):
                for old, column in zip(batch.schema.names, batch.columns, strict=True):
                    _look_at_times(manifest, names[old], column)
    sizes = [(group.num_rows, group.total_byte_size) for group in groups]
    for some, rows in _gathered(sizes, setting.piece_bytes):
        manifest.pieces.append(ParquetPiece(head.location, head.size, stamp, some, rows, unit, far))
    return manifest


@dataclass(frozen=True)
class ParquetPiece(ColumnarPiece):
    """Its INT96 times have `int96_unit`, but in the `far` columns they have microseconds."""

    format = "Parquet"
    int96_unit: str
    far: tuple[str, ...]

    def batches(self, file: Any, columns: Columns) -> Iterator[pa.RecordBatch]:
        reader = _open_parquet(file, self.int96_unit)
        names = reader.schema_arrow.names
        places = [] if "." in "".join(names) else _picked(names, columns)  # A dot means a member.
        chosen = [names[place] for place in places] or None
        rows = min((_batch_rows(file, reader, group, chosen) for group in self.groups), default=1)
        return _parquet_batches(file, reader, self.far, rows, self.groups, chosen)


def _open_parquet(file: Any, int96_unit: str, **options: Any) -> pq.ParquetFile:
    from pyarrow.parquet import ParquetFile  # It takes long to import.

    return ParquetFile(
        file,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
        **options,
    )


def _parquet_batches(
    file: Any,
    reader: pq.ParquetFile,
    far: Sequence[str],
    rows: int,
    groups: range | None,
    columns: Columns,
) -> Iterator[pa.RecordBatch]:
    """A reader has one unit for all INT96 times, so the `far` columns come from a second one."""
    batches = reader.iter_batches(rows, groups, columns, False)
    if not (far := [name for name in far if columns is None or name in columns]):
        yield from batches
        return
    coarse = _open_parquet(file, "us", metadata=reader.metadata).iter_batches(
        rows, groups, far, False
    )
    for batch, other in zip(batches, coarse, strict=True):
        for name in far:
            batch = batch.set_column(batch.schema.get_field_index(name), name, other[name])
        yield batch


def _int96_units(file: Any, coarse: pq.ParquetFile, head: Head) -> tuple[str, tuple[str, ...]]:
    """The unit for the INT96 times of Spark and Impala, and the columns that it is too fine for.

    Microseconds hold 9999-12-31, and nanoseconds only the years 1678 to 2261.
    """
    paths = [leaf.path for leaf in coarse.schema if leaf.physical_type == "INT96"]
    readers = (coarse, _open_parquet(file, "ns", metadata=coarse.metadata)) if paths else ()
    fine, far = set[str](), set[str]()
    for us, ns in zip(
        *(one.iter_batches(BATCH_ROWS, None, paths, False) for one in readers), strict=True
    ):
        for name, *columns in zip(us.schema.names, us.columns, ns.columns, strict=True):
            for leaves in zip(*map(leaves_of, columns), strict=True):
                if pa.types.is_timestamp(leaves[0].type):
                    micro, nano = map(_time_numbers, leaves)
                    if (micro * 1000 != nano).any():  # Both wrap alike.
                        fine.add(name)
                    if (abs(micro) >= 2**63 // 1000).any():
                        far.add(name)
    types = head.options.types or {}
    if name := min((fine & far) - types.keys(), default=None):
        raise ManifestError(
            f"{head.name}: the field {name!r} has nanoseconds, and also dates outside the years "
            "1678 to 2261. No type holds both. To store it as a count of microseconds, pass "
            f"{option('types', {**types, name: 'int'})}. Otherwise write the file again without "
            "one or the other."
        )
    return ("ns", tuple(sorted(far))) if fine - far else ("us", ())


def _is_blank(chunk: pq.ColumnChunkMetaData) -> bool:
    return bool(chunk.statistics and chunk.statistics.null_count == chunk.num_values)


def _batch_rows(
    file: Any, reader: pq.ParquetFile, index: int, columns: Sequence[str] | None
) -> int:
    """How many rows of one row group make a batch.

    A footer gives sizes after dictionary encoding, in which a prompt that every row repeats takes a
    few bits. So a batch's length is also bounded by the longest values that its rows could have.
    """
    group = reader.metadata.row_group(index)
    if not group.num_rows:
        return BATCH_ROWS
    chunks = [group.column(number) for number in range(group.num_columns)]
    if columns is not None:
        chunks = [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in columns]
    size = sum(map(_least_bytes, chunks))
    rows = min(max(batch_bytes(len(chunks)) * group.num_rows // max(size, 1), 1), BATCH_ROWS)
    suspects = [chunk for chunk in chunks if _may_swell(chunk, rows / group.num_rows)]
    if not suspects:
        return rows
    # One row that is read as a dictionary brings every value that other rows can refer to.
    encoded = [chunk.path_in_schema for chunk in suspects if chunk.has_dictionary_page]
    probe = _open_parquet(file, "us", metadata=reader.metadata, read_dictionary=encoded)
    worst = 0.0
    for chunk in suspects:
        first = next(probe.iter_batches(1, [index], [chunk.path_in_schema], False))
        leaves = (leaf for column in first.columns for leaf in leaves_of(column))
        values = (getattr(leaf, "dictionary", leaf) for leaf in leaves)
        longest = max((int(value_sizes(some).max(initial=0)) for some in values), default=0)
        worst += longest * chunk.num_values / group.num_rows
    return int(max(min(rows, _WORST_BATCH_BYTES // max(worst, 1)), 1))


def _least_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """What a column of a row group takes at least when decoded."""
    width = _NUMBER_BYTES.get(chunk.physical_type, 8)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))


def _may_swell(chunk: pq.ColumnChunkMetaData, share: float) -> bool:
    """Whether a `share` of a column's values could be too large for a batch when decoded."""
    values, size = chunk.num_values, chunk.total_uncompressed_size
    if "BYTE_ARRAY" not in chunk.physical_type or size >= _DISTINCT_BYTES * values:
        return False
    repeats = chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings
    return bool(repeats and min(share, 1) * values * size > _WORST_BATCH_BYTES)
