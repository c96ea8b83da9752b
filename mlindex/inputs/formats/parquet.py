"""Parquet files: what their footers tell, and their batches in bounded memory.

A footer gives sizes after dictionary encoding, in which a prompt that every row repeats takes a few
bits. So a batch's length is also bounded by the longest values that its rows could have.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.formats.typed import has_times, look_at_times, time_numbers, typed_manifest
from mlindex.inputs.types.plain import BATCH_ROWS, batch_bytes, leaves_of, value_sizes

_WORST_BATCH_BYTES = 16 << 20
_DISTINCT_BYTES = 256  # Values that take this much each when encoded are mostly not repeats.
_NUMBER_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


class ParquetSurvey(NamedTuple):
    """A manifest without chunks, each row group's rows and bytes, and how to read the file."""

    manifest: Manifest
    sizes: list[tuple[int, int]]
    int96_unit: str
    selectable: bool


def _open(file: Any, int96_unit: str, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
        **options,
    )


def survey_parquet(file: Any, name: str) -> ParquetSurvey:
    reader = _open(file, "us")
    has_nanoseconds, overflows = _int96_needs(file, reader)
    unit = "ns" if has_nanoseconds and not overflows else "us"
    reader = _open(file, unit, metadata=reader.metadata)
    schema = reader.schema_arrow
    manifest = typed_manifest(name, "Parquet", schema)
    if has_nanoseconds and overflows:
        manifest.warnings.append(
            "its INT96 times are cut to microseconds, as some lie outside the years 1678 to 2261"
        )
    groups = list(map(reader.metadata.row_group, range(reader.num_row_groups)))
    names = dict(zip(schema.names, manifest.columns, strict=True))
    paths = (reader.schema.column(index).path for index in range(reader.metadata.num_columns))
    manifest.blank = {
        names[path]
        for index, path in enumerate(paths)
        if path in names and all(_is_blank(group.column(index)) for group in groups)
    }
    if timed := [old for old, new in names.items() if has_times(manifest.columns[new])]:
        for batch in reader.iter_batches(BATCH_ROWS, columns=timed, use_threads=False):
            for old, column in zip(batch.schema.names, batch.columns, strict=True):
                look_at_times(manifest, names[old], column)
    sizes = [(group.num_rows, group.total_byte_size) for group in groups]
    selectable = schema.names == list(manifest.columns) and "." not in "".join(schema.names)
    return ParquetSurvey(manifest, sizes, unit, selectable)


def parquet_batches(
    file: Any, groups: range, int96_unit: str, columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    reader = _open(file, int96_unit)
    rows = min((_batch_rows(file, reader, group, columns) for group in groups), default=1)
    batches: Iterator[pa.RecordBatch] = reader.iter_batches(rows, groups, columns, False)
    return batches


def _is_blank(chunk: pq.ColumnChunkMetaData) -> bool:
    return bool(chunk.statistics and chunk.statistics.null_count == chunk.num_values)


def _int96_needs(file: Any, reader: pq.ParquetFile) -> tuple[bool, bool]:
    """Whether the INT96 times of Spark and Impala need nanoseconds, and whether some overflow."""
    leaves = map(reader.schema.column, range(reader.metadata.num_columns))
    paths = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
    has_nanoseconds = overflows = False
    if paths:
        readers = (reader, _open(file, "ns", metadata=reader.metadata))
        batches = (one.iter_batches(BATCH_ROWS, None, paths, False) for one in readers)
        for pair in zip(*batches, strict=True):
            times = ([leaf for c in batch.columns for leaf in leaves_of(c)] for batch in pair)
            for coarse, fine in zip(*times, strict=True):
                if pa.types.is_timestamp(coarse.type):
                    micro, nano = time_numbers(coarse), time_numbers(fine)
                    has_nanoseconds |= bool((micro * 1000 != nano).any())  # Both wrap alike.
                    overflows |= bool((abs(micro) >= 2**63 // 1000).any())
    return has_nanoseconds, overflows


def _batch_rows(
    file: Any, reader: pq.ParquetFile, index: int, columns: Sequence[str] | None
) -> int:
    """How many rows of one row group make a batch."""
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
    probe = _open(file, "us", metadata=reader.metadata, read_dictionary=encoded)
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
