"""The mark of a record that is there only so that its rank makes the step."""

import copy
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mlindex.index.columns import Columns
from mlindex.index.records import PADDING
from mlindex.samplers.positions.sampler import PaddingPosition


def is_padding(record: Any) -> bool:
    """Whether a record, or a position, has the mark."""
    if isinstance(record, Mapping):
        return record.get(PADDING) is True
    if isinstance(record, list):  # One of SCEPTER's ends with the names of its values.
        return bool(record) and isinstance(record[-1], list) and PADDING in record[-1]
    return isinstance(record, PaddingPosition)


def marks_in(batch: Columns | pa.RecordBatch) -> list[bool]:
    """The values of a batch's column of marks, if it has one."""
    if isinstance(batch, Columns):
        return list(batch[PADDING].tolist()) if PADDING in batch else []
    return list(batch[PADDING].to_pylist()) if PADDING in batch.schema.names else []


def marks_of(drawn: Any) -> list[bool]:
    """A mark for each record of what a sampler has drawn, or none if it holds no padding."""
    if isinstance(drawn, Columns | pa.RecordBatch):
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


def _with(fields: MutableMapping[str, Any], mark: Any) -> MutableMapping[str, Any]:
    fields = copy.copy(fields)  # A transform may return the same object again.
    fields[PADDING] = mark
    return fields
