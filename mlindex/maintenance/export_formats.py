"""Writing a selection as JSON Lines, CSV or Parquet, with no value changed.

Each writer returns the options with which `build_index` reads the same values back.
"""

import json
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from mlindex.errors import ArgumentError
from mlindex.index.jsonlines import json_line
from mlindex.index.selection import Selection
from mlindex.inputs import usable_names
from mlindex.wording import option

_ROW_GROUP_BYTES = 32 << 20
_FORMULA = r"^\s*[=+\-@]"  # A spreadsheet may evaluate a cell that begins so, quoted or not.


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
