"""`export_index`: an index's records as one file, with no value changed."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from mlindex.errors import ArgumentError, IndexExistsError, unknown
from mlindex.index.index import Index, internals, scan
from mlindex.index.jsonlines import json_line
from mlindex.index.records import BUCKET, SOURCE, python_values
from mlindex.index.root import CURRENT_ROOT, PartitionMeta, SourceMeta
from mlindex.manifests.manifest import usable_names
from mlindex.scepter.exporting import write_scepter
from mlindex.storage import Location, StorageOptions

_ROW_GROUP_BYTES = 32 << 20
_INDEX_PARTS = (CURRENT_ROOT, "roots", "branches", "leaves", "inputs")


@dataclass(frozen=True)
class Export:
    """What was written. With `build_options`, `build_index` reads the same values from it."""

    records: int
    build_options: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What a format is asked to write. `columns` is None for all."""

    index: Index
    sources: Sequence[SourceMeta]
    columns: Sequence[str] | None
    output: Location
    overwrite: bool
    progress: Callable[[int], object]

    def layout(self, source: SourceMeta, partition: PartitionMeta | None) -> dict[str, Any]:
        """A partition's columns: an Arrow field for a stored one, and the value of any other."""
        found: dict[str, Any] = {field.name: field for field in source.schema}
        found |= source.attributes
        if partition is not None:
            found |= partition.attributes
            found |= {} if partition.bucket is None else {BUCKET: partition.bucket}
        if len(self.sources) > 1:
            found[SOURCE] = source.name
        return {name: found[name] for name in self.columns or found if name in found}

    def layouts(self) -> Iterator[tuple[SourceMeta, dict[str, Any]]]:
        """Each partition's layout, or each source's if there are no records at all."""
        for source in self.sources:
            for partition in source.partitions:
                yield source, self.layout(source, partition)
            if not any(other.partitions for other in self.sources):
                yield source, self.layout(source, None)

    def batches(self) -> Iterator[tuple[SourceMeta, int, dict[str, Any], pa.RecordBatch]]:
        """Stored rows in order, each batch after its source, its first row there and its layout."""
        for source in self.sources:
            row = 0
            for partition in source.partitions:
                layout = self.layout(source, partition)
                for batch in scan(self.index, source, partition):
                    yield source, row, layout, batch
                    row += batch.num_rows
                    self.progress(batch.num_rows)

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        """The output, which appears only once it is whole."""
        output = self.output
        if output.on_disk and os.path.exists(output.path) and not os.path.isfile(output.path):
            raise ArgumentError(f"{output} is a folder or a device. Name a file to write.")
        taken = IndexExistsError(f"{output} already exists. Pass --overwrite to replace it.")
        if not self.overwrite and output.exists():
            raise taken
        try:
            with output.writer(overwrite=self.overwrite) as file:
                yield file
        except FileExistsError:
            raise taken from None


def export_index(
    index: str | os.PathLike[str] | Index,
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    sources: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> Export:
    """Write the records of `index`, as it gives them and in its order, to the file `output`.

    `format` is one of FORMATS, by default the one that `output` ends with. Records of several
    `sources` get `__source__`. A value that the format cannot hold is an error, and then nothing
    is written. `progress` is told records as they are done.
    """
    target = Location.of(output, storage_options)
    write = FORMATS[_format(format, target)]
    target.check_writable()
    opened = index if isinstance(index, Index) else Index.open(index, storage_options)
    folder, root = internals(opened)
    if any(f"{target}/".startswith(f"{folder / part}/") for part in _INDEX_PARTS):
        raise ArgumentError(f"{target} would be a part of the index. Choose another output.")
    by_name = {source.name: source for source in root.sources}
    chosen = [by_name[name] for name in _names("source", sources, list(by_name))]
    job = Job(opened, chosen, None, target, overwrite, progress)
    if columns is not None:
        known = list({name: None for _, layout in job.layouts() for name in layout})
        job = Job(opened, chosen, _names("column", columns, known), target, overwrite, progress)
    return Export(sum(source.rows for source in chosen), write(job))


def _format(name: str | None, output: Location) -> str:
    extension = output.name.rpartition(".")[2].lower()
    if extension in ("gz", "zst"):
        raise ArgumentError(f"{output} would not be compressed. Leave out .{extension}.")
    if name is None and extension not in FORMATS:
        raise ArgumentError(f"Say which format {output} is to have: {', '.join(FORMATS)}.")
    if name is not None and name not in FORMATS:
        raise unknown("format", name, FORMATS)
    return name or extension


def _names(kind: str, given: Sequence[str] | None, known: list[str]) -> list[str]:
    names = known if given is None else [given] if isinstance(given, str) else list(given)
    if not names:
        raise ArgumentError(f"Name at least one {kind} to export.")
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)
    return list(dict.fromkeys(names))


def _write_jsonl(job: Job) -> dict[str, Any]:
    fields = [(s, f) for s, layout in job.layouts() for f in layout.values() if _is_stored(f)]
    for source, field in fields:
        _check_plain(field, f"source {source.name!r}", "JSON Lines")
    with job.file() as file:
        for _, _, layout, batch in job.batches():
            records = [layout.copy() for _ in range(batch.num_rows)]
            for name in (name for name, value in layout.items() if _is_stored(value)):
                for record, value in zip(records, python_values(batch[name]), strict=True):
                    record[name] = value
            file.write(b"".join(map(json_line, records)))
    # Otherwise a JSON field that holds only 1 and 2.5 would come back as floats.
    types = {field.name: "json" for _, field in fields if field.type == pa.json_()}
    return {"types": types} if types else {}


def _write_csv(job: Job) -> dict[str, Any]:
    schema = _one_schema(job, "CSV")
    for field in schema:
        _check_plain(field, "the index", "CSV")
        if field.name != field.name.strip():
            raise ArgumentError(
                f"The name {field.name!r} would lose its outer spaces in a CSV header. Export as "
                "jsonl or parquet, or leave it out with --columns."
            )
    with job.file() as file:
        file.write(_csv_lines([_quoted(pa.array([name])) for name in schema.names]))
        for source, row, layout, batch in job.batches():
            table = _filled(batch, layout, schema)
            for field, column in zip(schema, table.columns, strict=True):
                if field.type == pa.string() and column.null_count:
                    first = row + pc.index(column.is_null(), True).as_py()
                    raise ArgumentError(
                        f"The field {field.name!r} is null in row {first:,} of source "
                        f"{source.name!r}, which CSV cannot tell from empty text. Export as jsonl "
                        "or parquet, or leave it out with --columns."
                    )
            file.write(_csv_lines(list(map(_csv_cells, table.columns))))
    names = usable_names(schema.names)[0]  # A build reads `__source__` as `source`.
    types = dict(zip(names, map(_csv_type, schema.types), strict=True))
    return {"delimiter": ",", "header": True, "quoting": "csv", "types": types}


def _write_parquet(job: Job) -> dict[str, Any]:
    schema = _one_schema(job, "Parquet")
    for field in schema:
        try:
            pyarrow.parquet.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
        except pa.ArrowException:
            raise ArgumentError(
                f"The field {field.name!r} is {field.type}, which Parquet cannot hold. Leave it "
                "out with --columns."
            ) from None
    options = {"compression": "zstd", "write_page_checksum": True}
    with job.file() as file, pyarrow.parquet.ParquetWriter(file, schema, **options) as writer:
        group, size = [], 0
        for _, _, layout, batch in job.batches():
            group.append(_filled(batch, layout, schema))
            size += group[-1].nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))
    return {}


# Each writes a job, and returns the options with which `build_index` reads the result.
FORMATS: dict[str, Callable[[Job], dict[str, Any]]] = {
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "parquet": _write_parquet,
    "scepter": write_scepter,
}


def _is_stored(column: Any) -> bool:
    return isinstance(column, pa.Field)


def _check_plain(field: pa.Field, owner: str, format: str) -> None:
    def plain(kind: pa.DataType) -> bool:
        if pa.types.is_nested(kind):
            parts = (kind.field(number).type for number in range(kind.num_fields))
            return not pa.types.is_map(kind) and all(map(plain, parts))
        number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        return number or kind in (pa.string(), pa.bool_(), pa.null(), pa.json_())

    if not plain(field.type):
        raise ArgumentError(
            f"The field {field.name!r} of {owner} is {field.type}, which {format} cannot hold. "
            "Export as parquet, or leave it out with --columns."
        )


def _one_schema(job: Job, format: str) -> pa.Schema:
    """The columns that all the records have, for a format whose rows must be alike."""
    layouts = list(job.layouts())
    advice = (
        f"and all rows of a {format} file must be alike. Export one --source at a time, choose "
        "common --columns, or export as jsonl."
    )
    fields = []
    for name in {name: None for _, layout in layouts for name in layout}:
        for source, layout in layouts:
            if name not in layout:
                raise ArgumentError(f"Records of source {source.name!r} lack {name!r}, {advice}")
        columns = [layout[name] for _, layout in layouts]
        kinds = {column.type for column in columns if _is_stored(column)}
        if constants := [column for column in columns if not _is_stored(column)]:
            kinds.add(_exact_type(constants))
        if len(kinds) > 1:
            raise ArgumentError(f"{name!r} is {' and '.join(sorted(map(str, kinds)))}, {advice}")
        fields.append((name, kinds.pop()))
    return pa.schema(fields)


def _exact_type(attributes: list[Any]) -> pa.DataType:
    try:
        array = pa.array(attributes)
        exact = json.dumps(array.to_pylist()) == json.dumps(attributes)
    except (pa.ArrowException, OverflowError, UnicodeError):
        exact = False
    # Parquet has no struct without fields.
    return array.type if exact and "struct<>" not in str(array.type) else pa.json_()


def _filled(batch: pa.RecordBatch, layout: dict[str, Any], schema: pa.Schema) -> pa.RecordBatch:
    def column(field: pa.Field) -> pa.Array:
        value = layout[field.name]
        if _is_stored(value):
            return batch[field.name]
        if field.type != pa.json_():
            return pa.repeat(pa.scalar(value, field.type), batch.num_rows)
        text = pa.scalar(None if value is None else json.dumps(value), pa.string())
        return pa.ExtensionArray.from_storage(field.type, pa.repeat(text, batch.num_rows))

    return pa.record_batch(list(map(column, schema)), schema=schema)


def _csv_type(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return "int"
    if pa.types.is_floating(kind):
        return "float"
    return {pa.string(): "str", pa.bool_(): "bool"}.get(kind, "json")


def _csv_cells(column: pa.Array) -> pa.Array:
    if column.type == pa.string():
        return _quoted(column)
    if column.type == pa.json_():
        return _quoted(column.storage)
    if pa.types.is_nested(column.type):
        values = column.to_pylist()
        texts = [None if v is None else json.dumps(v, ensure_ascii=False) for v in values]
        return _quoted(pa.array(texts, pa.string()))
    if pa.types.is_floating(column.type):  # Arrow writes 1.0 as 1, which would be read as an int.
        digits = column.cast(pa.float64()).cast(pa.string())
        return pc.replace_substring_regex(digits, "^(-?[0-9]+)$", r"\1.0")
    return column.cast(pa.string())


def _quoted(text: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")


def _csv_lines(cells: list[pa.Array]) -> bytes:
    empty = "" if len(cells) > 1 else '""'  # A blank line would not be a record.
    lines = pc.binary_join_element_wise(*(column.fill_null(empty) for column in cells), ",")
    return "\n".join([*lines.to_pylist(), ""]).encode()
