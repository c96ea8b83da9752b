"""`export_index`: an index's records as one file, with no value changed.

Each format's writer returns the options with which `build_index` reads the same values back.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from mlindex.errors import (
    ArgumentError,
    IndexExistsError,
    MlindexError,
    StorageError,
    unknown,
    warn,
)
from mlindex.index.index import Index
from mlindex.index.records import json_line
from mlindex.index.root import CURRENT_ROOT, FOLDERS, TRAIN, SourceMeta
from mlindex.index.selection import Selection, chosen
from mlindex.inputs import usable_names
from mlindex.scepter.exporting import write_scepter
from mlindex.storage import Location, StorageOptions
from mlindex.wording import option

FORMATS = ("jsonl", "csv", "parquet", "scepter")
ALL_SPLITS = "all"

# An export may go to these, which hold no part of any version.
_WORKING_FOLDERS = ("tasks", "scratch", "rejects")

_ROW_GROUP_BYTES = 32 << 20
_FORMULA = r"^\s*[=+\-@]"  # A spreadsheet may evaluate a cell that begins so, quoted or not.


@dataclass(frozen=True)
class Export:
    """What was written. With `build_options`, `build_index` reads the same values from it.

    `formulas` counts a CSV file's cells that a spreadsheet would evaluate unless they are escaped.
    """

    records: int
    build_options: dict[str, Any]
    formulas: int = 0


def export_index(
    index: str | os.PathLike[str] | Index,
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    sources: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    escape_formulas: bool | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> Export:
    """Write the records of `index`, as it gives them and in its order, to the file `output`.

    `format` is one of FORMATS, by default the one that `output` ends with. Records of several
    `sources` get `__source__`. If they are in several splits, `split` must name one, or be "all",
    which adds a column. `progress` is told records as they are done.

    A value that the format cannot hold is an error, and then nothing is written. No value is
    changed, unless `escape_formulas` puts an apostrophe before CSV cells such as `=1+1`. If
    that is None, the first such cell is an error.
    """
    target = Location.of(output, storage_options)
    format = _format(format, target)
    if escape_formulas and format != "csv":
        raise ArgumentError(f"{option('escape_formulas')} is for CSV, and this export is {format}.")
    target.check_writable()
    opened = index if isinstance(index, Index) else Index.open(index, storage_options)
    parts = {CURRENT_ROOT, *FOLDERS}.difference(_WORKING_FOLDERS)
    if any(f"{target}/".startswith(f"{opened.folder / part}/") for part in parts):
        raise ArgumentError(f"{target} would be a part of the index. Choose another output.")
    exported = exported_sources(opened, sources, split)
    split_column = None
    if split == ALL_SPLITS and split not in opened.splits:
        if format == "scepter":
            raise ArgumentError(
                "SCEPTER's files have no splits, so it would train on all. Export one at a time, "
                f"as with {option('split', TRAIN)}."
            )
        exported, split_column = _with_split_column(exported)
        if columns is not None:
            columns = [*([columns] if isinstance(columns, str) else columns), split_column]
    selection = Selection(opened.folder, exported, columns, progress)
    formulas = Formulas(escape=escape_formulas)
    with _whole_file(target, overwrite) as file:
        if format == "jsonl":
            build_options = write_jsonl(selection, file)
        elif format == "csv":
            build_options = write_csv(selection, file, formulas)
        elif format == "parquet":
            build_options = write_parquet(selection, file)
        else:
            build_options = write_scepter(selection, file, target)
    if split_column is not None:
        build_options["split_field"] = split_column
    _warn_of_random_order(exported)
    return Export(selection.rows, build_options, formulas.count)


def exported_sources(
    index: Index, names: Sequence[str] | None, split: str | None
) -> list[SourceMeta]:
    """The sources called `names`, or all, with their partitions of `split`."""
    by_name = {source.name: source for source in index.root.all_sources}
    names = list(by_name) if names is None else chosen("source", names, list(by_name))
    sources = [by_name[name] for name in names]
    if split is None and index.split != TRAIN:
        split = index.split
    if split is None:
        found = {partition.split for source in sources for partition in source.partitions}
        if len(found) > 1:
            splits = [name for name in index.splits if name in found]
            raise ArgumentError(
                f"The records are in the splits {', '.join(splits)}. Pass one, such as "
                f"{option('split', splits[0])}, or {option('split', ALL_SPLITS)} for all of them, "
                "with a column that names each record's split."
            )
    elif split in index.splits:
        by_name = {source.name: source for source in index.root.for_split(split).sources}
        return [by_name[name] for name in names]
    elif split != ALL_SPLITS:
        raise unknown("split", split, [*index.splits, ALL_SPLITS])
    return sources


def _with_split_column(sources: Sequence[SourceMeta]) -> tuple[list[SourceMeta], str]:
    """`sources` with each partition's split as an attribute, and the name of that.

    It is `split` if that is free, since a build then finds the splits again by itself.
    """
    taken = {name for source in sources for name in (*source.schema.names, *source.attributes)}
    column = "split"
    while column in taken:
        column = f"index_{column}"

    def labelled(source: SourceMeta) -> SourceMeta:
        partitions = (
            replace(partition, attributes={**partition.attributes, column: partition.split})
            for partition in source.partitions
        )
        return replace(source, partitions=tuple(partitions))

    return list(map(labelled, sources)), column


def _warn_of_random_order(sources: Sequence[SourceMeta]) -> None:
    shuffled = [
        repr(source.name)
        for source in sources
        if any(source.is_shuffled_by_default(partition.split) for partition in source.partitions)
    ]
    if shuffled:
        warn(
            f"The records of {', '.join(shuffled)} were exported in a random order, as a large "
            "source is shuffled when it is built. For the order of its input, build it with "
            f"{option('shuffle', False)}."
        )


def _format(name: str | None, output: Location) -> str:
    extension = output.name.rpartition(".")[2].lower()
    if extension in ("gz", "zst"):
        raise ArgumentError(f"{output} would not be compressed. Leave out .{extension}.")
    if name is None and extension not in FORMATS:
        raise ArgumentError(f"Say which format {output} is to have: {', '.join(FORMATS)}.")
    if name is not None and name not in FORMATS:
        raise unknown("format", name, FORMATS)
    return name or extension


@contextmanager
def _whole_file(output: Location, overwrite: bool) -> Iterator[BinaryIO]:
    """The output, which appears only once it is whole."""
    if output.on_disk and os.path.exists(output.path) and not os.path.isfile(output.path):
        raise ArgumentError(f"{output} is a folder or a device. Name a file to write.")
    taken = IndexExistsError(
        f"{output} already exists. Pass {option('overwrite', True)} to replace it."
    )
    if not overwrite and output.exists():
        raise taken
    try:
        with output.writer(overwrite=overwrite) as file:
            yield file
    except FileExistsError:
        raise taken from None
    except MlindexError:
        raise
    except OSError as error:  # The system's own, such as that of a full disk, names no file.
        spool = f" It waits for its upload in {tempfile.gettempdir()}, which TMPDIR can change."
        raise StorageError(
            f"Could not write {output}: {error.strerror or error}.{'' if output.on_disk else spool}"
        ) from error


def write_jsonl(selection: Selection, file: BinaryIO) -> dict[str, Any]:
    fields = [(part.source, field) for part in selection.parts for field in part.fields.values()]
    for source, field in fields:
        _check_plain(field, f"source {source.name!r}", "JSON Lines")
    for part in selection.parts:
        for _, stored in selection.read(part):
            file.write(b"".join(map(json_line, part.records(stored))))
    # Otherwise a JSON field that holds only 1 and 2.5 would come back as floats.
    types = {field.name: "json" for _, field in fields if field.type == pa.json_()}
    return {"types": types} if types else {}


class Formulas:
    """Counts the cells that a spreadsheet would take for formulas.

    It escapes them or keeps them, as `escape` says. If that is None, it stops at the first.
    """

    def __init__(self, *, escape: bool | None) -> None:
        self._escape = escape
        self.count = 0

    def checked(self, text: pa.Array, where: str) -> pa.Array:
        are_formulas = pc.match_substring_regex(text, _FORMULA)
        if not are_formulas.true_count:
            return text
        if self._escape is None:
            raise ArgumentError(
                f"{where} has {text.filter(are_formulas)[0].as_py()!r:.60}, which a spreadsheet "
                f"may run as a formula. Pass {option('escape_formulas', True)} to put ' before "
                f"such text, or {option('escape_formulas', False)} to keep it as it is. jsonl and "
                "parquet keep it too, and nothing runs it there."
            )
        self.count += are_formulas.true_count
        if self._escape:
            return pc.replace_substring_regex(text, f"({_FORMULA})", r"'\1", max_replacements=1)
        return text


def write_csv(selection: Selection, file: BinaryIO, formulas: Formulas) -> dict[str, Any]:
    schema = _one_schema(selection, "CSV")
    for field in schema:
        _check_plain(field, "the index", "CSV")
        if field.name != field.name.strip():
            raise ArgumentError(
                f"The name {field.name!r} would lose its outer spaces in a CSV header. Export as "
                f"jsonl or parquet, or leave it out with {option('columns')}."
            )
    header = formulas.checked(pa.array(schema.names, pa.string()), "The header")
    file.write(_csv_lines([_quoted(header[n : n + 1]) for n in range(len(header))]))
    for part in selection.parts:
        for row, stored in selection.read(part):
            cells = []
            for field, column in zip(schema, part.table_rows(stored, schema).columns, strict=True):
                if field.type == pa.string() and column.null_count:
                    first = row + pc.index(column.is_null(), True).as_py()
                    raise ArgumentError(
                        f"The field {field.name!r} is null in row {first:,} of source "
                        f"{part.source.name!r}, which CSV cannot tell from empty text. Export as "
                        f"jsonl or parquet, or leave it out with {option('columns')}."
                    )
                if field.type == pa.string():
                    where = f"The field {field.name!r} of source {part.source.name!r}"
                    cells.append(_quoted(formulas.checked(column, where)))
                else:
                    cells.append(_csv_cells(column))
            file.write(_csv_lines(cells))
    names = usable_names(header.to_pylist())[0]  # A build reads `__source__` as `source`.
    types = dict(zip(names, map(_csv_type, schema.types), strict=True))
    return {"delimiter": ",", "header": True, "quoting": "csv", "types": types}


def write_parquet(selection: Selection, file: BinaryIO) -> dict[str, Any]:
    schema = _one_schema(selection, "Parquet")
    for field in schema:
        try:
            pyarrow.parquet.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
        except pa.ArrowException:
            raise ArgumentError(
                f"The field {field.name!r} is {field.type}, which Parquet cannot hold. Leave it "
                f"out with {option('columns')}."
            ) from None
    options = {"compression": "zstd", "write_page_checksum": True}
    with pyarrow.parquet.ParquetWriter(file, schema, **options) as writer:
        group, size = [], 0
        for part in selection.parts:
            for _, stored in selection.read(part):
                group.append(part.table_rows(stored, schema))
                size += group[-1].nbytes
                if size >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))
    return {}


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
            f"Export as parquet, or leave it out with {option('columns')}."
        )


def _one_schema(selection: Selection, format: str) -> pa.Schema:
    """The columns that all the records have, for a format whose rows must be alike."""
    advice = (
        f"and all rows of a {format} file must be alike. Export one source at a time with "
        f"{option('sources', flag='--source')}, choose common {option('columns')}, or export as "
        "jsonl."
    )
    schema = selection.schema(advice)
    for part in selection.parts:
        if lacking := set(schema.names).difference(part.columns):
            name = next(name for name in schema.names if name in lacking)
            raise ArgumentError(f"Records of source {part.source.name!r} lack {name!r}, {advice}")
    return schema


def _csv_type(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return "int"
    if pa.types.is_floating(kind):
        return "float"
    return {pa.string(): "str", pa.bool_(): "bool"}.get(kind, "json")


def _csv_cells(column: pa.Array) -> pa.Array:
    """The cells of a column that is not text."""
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
