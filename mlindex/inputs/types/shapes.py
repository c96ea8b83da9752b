"""The types of JSON and Python values: the narrowest that holds all of a field exactly.

A shape is the name of a scalar type, an Arrow type, ("list", shape) or ("object", ((key, shape),
...)). Unlike Arrow's types, shapes are cheap to make and to compare. Values that no Arrow type
holds have the shape "json", and are stored as JSON text.
"""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mlindex.inputs.types import cells
from mlindex.wording import option

Shape = Any
Record = dict[str, Any]

MAX_DEPTH = 32
MAX_FIELDS = 10_000
BATCH_CELLS = 2_000_000
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"

_SCALARS = {type(None): "null", bool: "bool", float: "float", bytes: "bytes"}
_TYPES = {**cells.ARROW_TYPES, "null": pa.null(), "long": pa.int64(), "bytes": pa.binary()}
# NumPy's arrays of these types are stored as they are.
_NUMPY = {np.dtype(code): pa.from_numpy_dtype(np.dtype(code)) for code in "bhilBHILfd"}
_GENERAL = {kind: "float" if dtype.kind == "f" else "int" for dtype, kind in _NUMPY.items()}
_WIDER = {frozenset(("int", "long")): "long", frozenset(("int", "float")): "float"}


class Shapes:
    """The fields of the records seen so far, in order of first appearance.

    `values` counts those records' keys.
    """

    def __init__(self, types: Mapping[str, str]) -> None:
        self.fields: dict[str, Shape] = {}
        self.values = 0
        self._types = types

    def admit(self, record: Any) -> Record:
        """Take note of a record and return it with `types` applied, or raise ValueError."""
        if type(record) is not dict:
            if not isinstance(record, Mapping):
                raise ValueError(f"expected an object with fields, found {record!r:.60}")
            record = dict(record)
        if types := self._types:
            record = record | {k: _force(k, record[k], t) for k, t in types.items() if k in record}
        fields = self.fields
        if news := [(k, s) for k, v in record.items() if (s := shape_of(v, 1)) != fields.get(k)]:
            self._learn(news)
        self.values += len(record)
        return record  # type: ignore[no-any-return]

    def _learn(self, news: list[tuple[str, Shape]]) -> None:
        fields = self.fields
        for name, _ in news:
            if name not in fields and (not isinstance(name, str) or shape_of(name, 1) != "str"):
                raise ValueError(f"a field's name must be text, not {name!r:.60}")
        if len(fields) + sum(name not in fields for name, _ in news) > MAX_FIELDS:
            raise ValueError(
                f"the records have more than the limit of {MAX_FIELDS:,} fields. {keys_as_data()}"
            )
        for name, shape in news:
            fields[name] = self._types.get(name) or widen(fields.get(name, "null"), shape)


def keys_as_data() -> str:
    """Advice for records whose keys are not the names of fields."""
    return (
        f"If a file's keys are ids, make each a record with {option('records', '*')}. Otherwise "
        "put those that vary into one field, as an object"
    )


def by_position(value: Any) -> Record:
    """An array or a lone value as a record with the fields f0, f1, ..."""
    if isinstance(value, dict):
        return value
    return {f"f{i}": item for i, item in enumerate(value if isinstance(value, list) else [value])}


def shape_of(value: Any, depth: int) -> Shape:
    kind = type(value)
    if kind is str:
        if not value.isascii():
            _check_unicode(value)
        return "str"
    if kind is int:
        if abs(value) <= cells.EXACT_IN_FLOAT:
            return "int"
        return "long" if -(2**63) <= value < 2**63 else "json"
    if kind in _SCALARS:
        return _SCALARS[kind]
    if depth >= MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if kind is np.ndarray and value.dtype in _NUMPY:
        return ("list", _NUMPY[value.dtype])
    if isinstance(value, list | tuple):
        item = functools.reduce(widen, {shape_of(item, depth + 1) for item in value}, "null")
        return "json" if item == "json" else ("list", item)
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise ValueError(f"an object's keys must be text: {value!r:.60}")
        _check_unicode("".join(value))
        members = tuple([(key, shape_of(item, depth + 1)) for key, item in value.items()])
        plain = members and not any(shape == "json" for _, shape in members)
        return ("object", members) if plain else "json"
    try:
        return pa.scalar(value).type
    except (pa.ArrowException, TypeError):
        raise ValueError(f"a value of type {kind.__name__} cannot be stored") from None


def widen(a: Shape, b: Shape) -> Shape:
    """The shape that holds the values of both."""
    if a == "null" or b == "null" or a == b:
        return b if a == "null" else a
    if isinstance(a, tuple) and isinstance(b, tuple) and a[0] == b[0]:
        if a[0] == "list":
            item = widen(a[1], b[1])
            return "json" if item == "json" else ("list", item)
        others = dict(b[1])
        if others.keys() == dict(a[1]).keys():
            members = tuple((key, widen(shape, others[key])) for key, shape in a[1])
            if not any(shape == "json" for _, shape in members):
                return ("object", members)
    if isinstance(a, pa.Decimal128Type) and isinstance(b, pa.Decimal128Type):
        return pa.decimal128(38, max(a.scale, b.scale))
    a, b = _GENERAL.get(a, a), _GENERAL.get(b, b)
    return a if a == b else _WIDER.get(frozenset((a, b)), "json")


def type_of(shape: Shape) -> pa.DataType:
    if isinstance(shape, pa.DataType):
        return shape
    if isinstance(shape, str):
        return _TYPES[shape]
    if shape[0] == "list":
        return pa.list_(type_of(shape[1]))
    return pa.struct([(key, type_of(member)) for key, member in shape[1]])


def to_batch(records: Sequence[Record], types: Mapping[str, pa.DataType]) -> pa.RecordBatch:
    """Records whose shapes fit `types`. A missing key is null."""
    columns = {}
    for name, to in types.items():
        values = [record.get(name) for record in records]
        columns[name] = to_json(name, values) if to == pa.json_() else pa.array(values, to)
    # Records without any field still count.
    return pa.record_batch(columns or {"": pa.nulls(len(records))})


def to_batches(
    records: Sequence[Record], types: Mapping[str, pa.DataType]
) -> Iterator[pa.RecordBatch]:
    """As `to_batch`, in bounded memory: a short record of many missing keys is a long row."""
    step = max(BATCH_CELLS // max(len(types), 1), 1)
    for start in range(0, len(records), step):
        yield to_batch(records[start : start + step], types)


def to_json(name: str, values: Iterable[Any]) -> pa.Array:
    try:
        texts = [None if value is None else _dump(value) for value in values]
    except TypeError as error:
        raise ValueError(f"the field {name!r} mixes types that JSON cannot hold: {error}") from None
    return pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts, pa.string()))


def builtin(value: Any, depth: int = 0) -> Any:
    """A copy of a value in Python's own types, but for NumPy's rows of numbers, which stay."""
    kind = type(value)
    if kind is str or kind is int or kind in _SCALARS or depth > MAX_DEPTH:
        return value
    if kind is dict or isinstance(value, Mapping):
        return {key: builtin(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [builtin(item, depth + 1) for item in value]
    if kind in (np.ndarray, np.memmap) and value.ndim == 1 and value.dtype in _NUMPY:
        return np.array(value) if len(value) else []
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        return builtin(value.tolist(), depth + 1)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return value.__fspath__() if hasattr(value, "__fspath__") else value


_dump = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=np.ndarray.tolist
).encode


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the text {text[:60]!a} holds half of a surrogate pair") from None


def _force(name: str, value: Any, kind: str) -> Any:
    if value is None or kind == "json":
        return value
    try:
        return cells.parse(value if isinstance(value, str) else _dump(value), kind)
    except (TypeError, RecursionError):
        raise ValueError(f"{name} is {value!r:.60}, which cannot be read as {kind}") from None
    except ValueError as error:
        raise ValueError(f"in the field {name!r}, {error}") from None
