"""Parquet files: what their footers tell, and their batches in bounded memory.

A footer gives sizes after dictionary encoding, in which a prompt that every row repeats takes a few
bits. So a batch's length is also bounded by the longest values that its rows could have.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mlindex.engine.pieces import Columns
from mlindex.inputs.base.manifest import Manifest, ScanSetting
from mlindex.inputs.detect.head import Head
from mlindex.inputs.formats.columnar import (
    ColumnarPiece,
    arrow_file,
    explained,
    gathered,
    has_times,
    look_at_times,
    picked,
    time_numbers,
    typed_manifest,
)
from mlindex.inputs.types.plain import BATCH_ROWS, batch_bytes, leaves_of, value_sizes

_WORST_BATCH_BYTES = 16 << 20
_DISTINCT_BYTES = 256  # Values that take this much each when encoded are mostly not repeats.
_NUMBER_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


class ParquetFormat:
    names = extensions = ("parquet",)

    def matches(self, head: Head) -> bool:
        return bool(re.match(rb"PAR1\x15|PAR[1E].{0,64}[\x00-\x08]", head.stored, re.S))

    def survey(self, head: Head, setting: ScanSetting) -> Manifest:
        stamp = head.info().stamp
        with arrow_file(head.location, head.size) as file, explained(head.location, "Parquet"):
            manifest, sizes, unit = _survey(file, head.name)
        for groups, rows in gathered(sizes, setting.piece_bytes):
            manifest.pieces.append(
                ParquetPiece(head.location, head.size, stamp, groups, rows, unit)
            )
        return manifest


@dataclass(frozen=True)
class ParquetPiece(ColumnarPiece):
    format = "Parquet"
    int96_unit: str

    def batches(self, file: Any, columns: Columns) -> Iterator[pa.RecordBatch]:
        reader = _open(file, self.int96_unit)
        names = reader.schema_arrow.names
        places = [] if "." in "".join(names) else picked(names, columns)  # A dot means a member.
        chosen = [names[place] for place in places] or None
        rows = min((_batch_rows(file, reader, group, chosen) for group in self.groups), default=1)
        yield from reader.iter_batches(rows, self.groups, chosen, False)


def _open(file: Any, int96_unit: str, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
        **options,
    )


def _survey(file: Any, name: str) -> tuple[Manifest, list[tuple[int, int]], str]:
    """A manifest without pieces, each row group's rows and bytes, and the unit of INT96 times."""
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
    return manifest, [(group.num_rows, group.total_byte_size) for group in groups], unit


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
