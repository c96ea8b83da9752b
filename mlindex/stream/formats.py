"""From Arrow records to batches of NumPy arrays or torch tensors.

A column is prepared once for a whole chunk. Each batch then copies its own part, so that it is
writable and keeps nothing else alive.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.errors import ArgumentError
from mlindex.index.arrays import as_numpy, offsets_of, true_flags
from mlindex.index.columns import Columns, split
from mlindex.index.packs import PACKED, POSITION_IDS, TOKENS, is_list, positions
from mlindex.index.records import PADDING, RecordMaker, field_values

_Cut: TypeAlias = Callable[[int, int], Any]  # From a start and a stop to those rows' values.
_Mask: TypeAlias = NDArray[np.bool_]


class ColumnCutter:
    """Cuts `records`, as `maker.arrow` gives them, into `Columns`.

    Packs have rows of `length` tokens.
    """

    def __init__(
        self, maker: RecordMaker, records: pa.RecordBatch, length: int, *, may_pad: bool
    ) -> None:
        self._may_pad, tensors = may_pad, maker.record_format == "torch"
        self._wrap: Callable[[Any], Any] = np.asarray
        if tensors:
            import torch

            self._wrap = torch.from_numpy
        kinds = (tensor_schema(maker, records.schema) if tensors else records.schema).types
        self._cuts: dict[str, _Cut] = {}
        for name, column, kind in zip(records.schema.names, records.columns, kinds, strict=True):
            if name == POSITION_IDS and length:
                self._cuts[name] = self._wrapped(positions(column, length))
            else:
                self._cuts[name] = self._values(name, column, kind)

    def cut(self, start: int, stop: int, padded: bool) -> Columns:
        batch = Columns({name: cut(start, stop) for name, cut in self._cuts.items()})
        if self._may_pad:
            batch[PADDING] = self._wrap(np.full(stop - start, padded))
        return batch

    def _wrapped(self, cut: _Cut) -> _Cut:
        wrap = self._wrap
        return lambda start, stop: wrap(cut(start, stop))

    def _values(self, name: str, column: pa.Array, kind: pa.DataType) -> _Cut:
        """`kind` is the type that the values get."""
        if not _is_number(_innermost(kind)):
            return lambda start, stop: field_values(name, column.slice(start, stop - start))
        cutter = self._arrays if _is_dense(kind) else self._lists
        return cutter(name, column, kind)

    def _arrays(self, name: str, column: pa.Array, kind: pa.DataType) -> _Cut:
        values, nulls = dense(column)
        dtype, wrap = np.dtype(_innermost(kind).to_pandas_dtype()), self._wrap

        def cut(start: int, stop: int) -> Any:
            array = values[start:stop].astype(dtype)
            if nulls is not None and nulls[start:stop].any():
                if dtype.kind != "f":
                    raise ArgumentError(
                        f"The field {name!r} has a null in this batch, which an array of {dtype} "
                        "cannot hold. Leave the field out with `columns`, build the index without "
                        "those records, or use record_format='dict'."
                    )
                array[nulls[start:stop]] = np.nan
            return wrap(array)

        return cut

    def _lists(self, name: str, column: pa.Array, kind: pa.DataType) -> _Cut:
        if pa.types.is_fixed_size_list(kind):  # Of lists whose lengths vary.
            column = column.cast(pa.list_(column.type.value_type))
        offsets, nulls = offsets_of(column), _nulls(column)
        lengths = np.diff(offsets)
        items = self._values(name, column.values, kind.value_type)

        def cut(start: int, stop: int) -> list[Any]:
            lists = split(items(offsets[start], offsets[stop]), lengths[start:stop].tolist())
            if nulls is not None:
                for row in np.flatnonzero(nulls[start:stop]):
                    lists[row] = None
            return lists

        return cut


def tensor_schema(maker: RecordMaker, schema: pa.Schema) -> pa.Schema:
    """`schema` with int64 for token ids, and for uint16 and uint32, which torch cannot add."""

    def widened(kind: pa.DataType, tokens: bool) -> pa.DataType:
        if is_list(kind):
            return pa.list_(widened(kind.value_type, tokens), getattr(kind, "list_size", -1))
        wide = pa.types.is_integer(kind) if tokens else kind in (pa.uint16(), pa.uint32())
        return pa.int64() if wide else kind

    return pa.schema(
        (field.name, widened(field.type, maker.roles.get(field.name) in (TOKENS, PACKED)))
        for field in schema
    )


def dense(column: pa.Array) -> tuple[NDArray[Any], _Mask | None]:
    """A view of numbers or of fixed-size lists of them, and which of its elements are null.

    `to_numpy` would import pandas, which can delay the first batch by seconds.
    """
    kind, start, rows, nulls = column.type, column.offset, len(column), _nulls(column)
    if pa.types.is_boolean(kind):
        return true_flags(column), nulls
    if not is_list(kind):
        return as_numpy(column, kind.to_pandas_dtype()), nulls
    items, inner = dense(column.values.slice(start * kind.list_size, rows * kind.list_size))
    values = items.reshape(rows, kind.list_size, *items.shape[1:])
    if nulls is None and inner is None:
        return values, None
    mask = np.zeros(values.shape, bool) if inner is None else inner.reshape(values.shape)
    if nulls is not None:
        mask[nulls] = True
    return values, mask


def _nulls(column: pa.Array) -> _Mask | None:
    return true_flags(column.is_null()) if column.null_count else None


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _is_dense(kind: pa.DataType) -> bool:
    return _is_dense(kind.value_type) if pa.types.is_fixed_size_list(kind) else _is_number(kind)


def _innermost(kind: pa.DataType) -> pa.DataType:
    return _innermost(kind.value_type) if is_list(kind) else kind
