"""Batches in any record format: their rows, and the mark on those that are padding.

A record is padding if it is there only so that its rank makes the step.
"""

import copy
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import take
from mlindex.index.columns import Columns
from mlindex.index.records import PADDING, python_values
from mlindex.samplers.position_steps import PaddingPosition
from mlindex.storage.web_records import mark_of, marked

Whole: TypeAlias = Any  # A batch that is one object and not a list: a RecordBatch, or Columns.


def is_whole(value: object) -> bool:
    return isinstance(value, pa.RecordBatch | Columns)


def count_of(batch: Any) -> int:
    return batch.rows if isinstance(batch, Columns) else len(batch)


def rows_at(batch: Whole, rows: list[int]) -> Whole:
    return batch.take(rows) if isinstance(batch, Columns) else take(batch, rows)


def records_of(batch: Whole, wanted: Sequence[str] | None = None) -> list[dict[str, Any]]:
    """The batch as records. Only the `wanted` fields have their values, unless that is None."""
    names = list(batch) if isinstance(batch, Columns) else batch.schema.names
    records = [dict.fromkeys(names) for _ in range(count_of(batch))]
    for name in names if wanted is None else set(wanted).intersection(names):
        column = batch[name]
        if not isinstance(column, list):
            column = python_values(column) if isinstance(column, pa.Array) else column.tolist()
        for record, value in zip(records, column, strict=True):
            record[name] = value
    prefixes = mark_of(batch)
    return records if prefixes is None else marked(records, prefixes)


def is_padding(record: Any) -> bool:
    """Whether a record, or a position, has the mark."""
    if isinstance(record, Mapping):
        return record.get(PADDING) is True
    if isinstance(record, list):  # One of SCEPTER's ends with the names of its values.
        return bool(record) and isinstance(record[-1], list) and PADDING in record[-1]
    return isinstance(record, PaddingPosition)


def marks_in(batch: Whole) -> list[bool]:
    """The values of a batch's column of marks, if it has one."""
    if isinstance(batch, Columns):
        return list(batch[PADDING].tolist()) if PADDING in batch else []
    return list(batch[PADDING].to_pylist()) if PADDING in batch.schema.names else []


def marks_of(drawn: Any) -> list[bool]:
    """A mark for each record of what a sampler has drawn, or none if it holds no padding."""
    if is_whole(drawn):
        marks = marks_in(drawn)
        return marks if any(marks) else []
    records = drawn if isinstance(drawn, list) else [drawn]
    # A sampler puts its padding last.
    return list(map(is_padding, records)) if records and is_padding(records[-1]) else []


def marked_record(item: Any) -> Any:
    """`item` with the mark, if it is a dict."""
    return _with(item, True) if isinstance(item, MutableMapping) else item


def marked_batch(batch: Any, marks: Sequence[bool]) -> Any:
    """`batch` with a column of `marks`, if it has columns and that one has been dropped."""
    if isinstance(batch, pa.RecordBatch | pa.Table) and PADDING not in batch.schema.names:
        return batch.append_column(PADDING, pa.repeat(any(marks), batch.num_rows))
    if not isinstance(batch, MutableMapping) or PADDING in batch:
        return batch
    torch = sys.modules.get("torch")
    if torch is not None and any(isinstance(column, torch.Tensor) for column in batch.values()):
        return _with(batch, torch.as_tensor(marks, dtype=torch.bool))
    return _with(batch, np.asarray(marks, bool))


def stand_in(spare: Any, lost: Any) -> Any:
    """A batch of `spare` alone, in the format of the `lost` one, marked as a repeat."""
    if isinstance(lost, Columns):
        return (spare if isinstance(spare, Columns) else _like(lost, spare)).marked_as_padding()
    if not is_whole(lost):
        return [{**spare, PADDING: True} if isinstance(spare, Mapping) else spare]
    batch = spare if is_whole(spare) else pa.RecordBatch.from_pylist([spare])
    if PADDING in batch.schema.names:
        return batch.set_column(batch.schema.names.index(PADDING), PADDING, pa.array([True]))
    return batch.append_column(PADDING, pa.array([True]))


def _like(batch: Columns, record: Mapping[str, Any]) -> Columns:
    """A record in the keys and types of `batch`, whose first row gives what the record lacks."""

    def converted(values: Any, model: Any) -> Any:
        if values is None:
            return None
        if isinstance(model, np.ndarray):
            return np.array(values, model.dtype)
        return model.new_tensor(values) if hasattr(model, "new_tensor") else values

    one = batch.take([0])
    for name in one.keys() & record.keys():
        column, value = one[name], record[name]
        is_list = isinstance(column, list)
        one[name] = [converted(value, column[0])] if is_list else converted([value], column)
    return one


def _with(fields: MutableMapping[str, Any], mark: Any) -> MutableMapping[str, Any]:
    fields = copy.copy(fields)  # A transform may return the same object again.
    fields[PADDING] = mark
    return fields
