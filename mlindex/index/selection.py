"""Some sources and columns of an index, read from start to end as records or as one table."""

import importlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, unknown, whole_number
from mlindex.index.lookup import Lookup
from mlindex.index.records import Record, RecordMaker, python_values
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.storage import Location
from mlindex.wording import counted, in_bytes


@dataclass(frozen=True)
class Part:
    """A partition of a selection, which begins at `first_row` of its source.

    Each of its `columns` is one of the stored `fields`, or has one value in `constants`.
    """

    source: SourceMeta
    partition: PartitionMeta
    first_row: int
    columns: Sequence[str]
    maker: RecordMaker

    @property
    def fields(self) -> dict[str, pa.Field]:
        return {name: self.source.schema.field(name) for name in self.maker.fields}

    @property
    def constants(self) -> Mapping[str, Any]:
        return self.maker.constants

    def records(self, stored: pa.RecordBatch) -> list[Record]:
        records = self.maker.dicts(stored.select(self.maker.fields))
        if self.columns == self.maker.keys:
            return records
        return [{name: record[name] for name in self.columns} for record in records]

    def table_rows(self, stored: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """The records in the columns of `schema`, with nulls in those that they lack."""
        columns, count = set(self.columns), stored.num_rows

        def column(field: pa.Field) -> pa.Array:
            if field.name not in columns:
                return pa.nulls(count, field.type)
            if field.name not in self.constants:
                values = stored[field.name]
                return pa.nulls(count, field.type) if values.type == pa.null() else values
            value = self.constants[field.name]
            if field.type != pa.json_():
                return pa.repeat(pa.scalar(value, field.type), count)
            text = pa.scalar(None if value is None else json.dumps(value), pa.string())
            return pa.ExtensionArray.from_storage(field.type, pa.repeat(text, count))

        return pa.record_batch(list(map(column, schema)), schema=schema)


class Selection:
    """The records of `sources`, with all their columns or those named. Several get `__source__`.

    `progress` is told the records as they are read.
    """

    def __init__(
        self,
        folder: Location,
        sources: Sequence[SourceMeta],
        columns: Sequence[str] | None = None,
        progress: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._lookup, self._sources, self._progress = Lookup(folder), sources, progress
        self.parts = self._parts(None)
        # With no records at all, the sources still have columns.
        names = [part.columns for part in self.parts]
        names = names or [[*source.schema.names, *source.attributes] for source in sources]
        self.columns = list(dict.fromkeys(itertools.chain(*names)))
        if columns is not None:
            self.columns = chosen("column", columns, self.columns)
            self.parts = self._parts(self.columns)

    @property
    def rows(self) -> int:
        return sum(source.rows for source in self._sources)

    def read(self, part: Part) -> Iterator[tuple[int, pa.RecordBatch]]:
        """A part's stored rows, each batch after its first row in the source."""
        row = part.first_row
        for batch in self._lookup.scan(part.source.schema, part.partition):
            yield row, batch
            row += batch.num_rows
            self._progress(batch.num_rows)

    def schema(self, advice: str) -> pa.Schema:
        """One type for each column. `advice` ends the error for a column that has several."""
        stored: dict[str, set[pa.DataType]] = {name: set() for name in self.columns}
        constants: dict[str, list[Any]] = {name: [] for name in self.columns}
        for part in self.parts:
            fields = part.fields
            for name in part.columns:
                if name in fields:
                    stored[name].add(fields[name].type)
                else:
                    constants[name].append(part.constants[name])
        for source in () if self.parts else self._sources:
            for name in stored.keys() & source.schema.names:
                stored[name].add(source.schema.field(name).type)
            for name in constants.keys() & source.attributes.keys():
                constants[name].append(source.attributes[name])
        found = []
        for name, kinds in stored.items():
            kinds = (kinds | {_exact_type(constants[name])}) - {pa.null()}
            if len(kinds) > 1:
                raise ArgumentError(
                    f"{name!r} is {' and '.join(sorted(map(str, kinds)))}, {advice}"
                )
            found.append((name, kinds.pop() if kinds else pa.null()))
        return pa.schema(found)

    def _parts(self, columns: Sequence[str] | None) -> list[Part]:
        parts, several = [], len(self._sources) > 1
        for source in self._sources:
            row = 0
            for partition in source.partitions:
                maker = RecordMaker(source, partition, columns=columns, with_source=several)
                keys = set(maker.keys)
                names = [name for name in columns or maker.keys if name in keys]
                parts.append(Part(source, partition, row, names, maker))
                row += partition.rows
        return parts


def chosen(kind: str, given: Sequence[str], known: Sequence[str]) -> list[str]:
    """The names `given`, each once. There must be at least one, and all must be `known`."""
    names = list(dict.fromkeys([given] if isinstance(given, str) else given))
    if not names:
        raise ArgumentError(f"Name at least one {kind}.")
    if missing := set(names).difference(known):
        raise unknown(kind, next(name for name in names if name in missing), known)
    return names


def _exact_type(attributes: list[Any]) -> pa.DataType:
    """The type that holds these values unchanged, which is JSON if no other does."""
    if not attributes:
        return pa.null()
    try:
        array = pa.array(attributes)
        exact = json.dumps(array.to_pylist()) == json.dumps(attributes)
    except (pa.ArrowException, OverflowError, UnicodeError):
        exact = False
    # Parquet has no struct without fields.
    return array.type if exact and "struct<>" not in str(array.type) else pa.json_()


def arrow_table(selection: Selection, limit: int | None) -> pa.Table:
    """The first `limit` records, or all. A column that a source lacks is null in its records."""
    rows = selection.rows if limit is None else min(selection.rows, whole_number("limit", limit))
    schema = selection.schema(
        "but a table's column has one type. Convert one of `sources` at a time, or leave it out "
        "with `columns`."
    )
    _check_size(selection, rows)

    def batches(left: int) -> Iterator[pa.RecordBatch]:
        for part in selection.parts:
            for _, stored in selection.read(part) if left else ():
                yield part.table_rows(stored[:left], schema)
                if not (left := max(0, left - stored.num_rows)):
                    break

    return pa.Table.from_batches(batches(rows), schema)


def data_frame(selection: Selection, limit: int | None) -> Any:
    """The same as a data frame, with JSON fields decoded."""
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        raise MissingExtraError(
            "to_pandas() needs pandas, which is not installed. Run `pip install pandas`, or use "
            "to_arrow()."
        ) from None
    table = arrow_table(selection, limit)
    decoded = {
        field.name: [value for chunk in column.chunks for value in python_values(chunk)]
        for field, column in zip(table.schema, table.columns, strict=True)
        if isinstance(field.type, pa.JsonType)
    }
    # Integers with a null among them would become floats, which round a large ID.
    frame = table.to_pandas(integer_object_nulls=True)
    for name, values in decoded.items():
        frame[name] = pandas.Series(values, dtype=object)
    return frame


def _check_size(selection: Selection, rows: int) -> None:
    """Refuse what cannot fit in this machine's memory. Only whole records have a known size."""
    size, left = 0, rows
    for part in selection.parts:
        count = min(left, part.partition.rows)
        whole = len(part.maker.fields) == len(part.source.schema)
        size += part.partition.decoded_bytes * count // part.partition.rows if whole else count
        left -= count
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ArgumentError(
            f"{counted(rows, 'record')} would take at least {in_bytes(size)}, which is more than "
            "this machine's memory. Pass `limit` or fewer `columns`, or write a file with "
            "export_index()."
        )
