"""An index's records in memory, as an Arrow table or a pandas data frame."""

import importlib
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, whole_number
from mlindex.index.records import python_values
from mlindex.index.selection import Selection
from mlindex.wording import counted, in_bytes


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
