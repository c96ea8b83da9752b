"""What a condition or a bucket looks at: a field, a member of one, or a length."""

import json
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.errors import ArgumentError, unknown
from mlindex.index.arrays import offsets_of
from mlindex.wording import option


def is_quoted(text: str) -> bool:
    return len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]


def is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def lengths_of(column: pa.Array) -> pa.Array | None:
    """Each value's number of characters or items, or None for a type that has no length."""
    kind = column.type
    if pa.types.is_string(kind):
        return pc.binary_length(column) if _is_ascii(column) else pc.utf8_length(column)
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pc.list_value_length(column)
    if isinstance(kind, pa.JsonType):
        return pa.array(map(_json_length, column.storage.to_pylist()), pa.int32())
    return None


def _is_ascii(texts: pa.Array) -> bool:
    if not len(texts):
        return True
    start, stop = offsets_of(texts)[[0, -1]]
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    return bool(data[start:stop].max(initial=0) < 128)


def _json_length(text: str | None) -> int | None:
    try:
        return len(json.loads(text or "null"))
    except (TypeError, ValueError, RecursionError):  # Null, a number, or not JSON after all.
        return None


@dataclass(frozen=True)
class Operand:
    """`width`, `meta.score`, `len(caption)`, or any field's name in quotes."""

    field: str
    length: bool = False

    @classmethod
    def parse(cls, text: str) -> "Operand":
        call = re.fullmatch(r"len\((.+)\)", text.strip())
        name = (call[1] if call else text).strip()
        return cls(name[1:-1] if is_quoted(name) else name, bool(call))

    def __str__(self) -> str:
        plain = re.fullmatch(r"[\w.-]+", self.field) and self.field != "aspect"
        quote = "" if plain else "'" if '"' in self.field else '"'
        name = f"{quote}{self.field}{quote}"
        return f"len({name})" if self.length else name

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        column = self._column(batch)
        if not self.length or pa.types.is_null(column.type):
            return column
        if (lengths := lengths_of(column)) is None:
            raise ArgumentError(f"{self} needs text or lists, but the field holds {column.type}.")
        return lengths

    def numbers(self, batch: pa.RecordBatch) -> NDArray[np.floating]:
        """The values as floats, with NaN for null. A field of floats keeps its own precision."""
        column = self.values(batch)
        if not (is_number(column.type) or pa.types.is_null(column.type)):
            raise ArgumentError(
                f"Buckets need numbers, but {self} holds {column.type}. Pass "
                f"{option('types', {self.field: 'float'})}, or use len({self.field}) for its "
                "length."
            )
        if not pa.types.is_floating(column.type):
            column = column.cast(pa.float64(), safe=False)
        floats: NDArray[np.floating] = column.to_numpy(zero_copy_only=False)
        return floats

    def _column(self, batch: pa.RecordBatch) -> pa.Array:
        names = batch.schema.names
        if self.field in names:
            return batch[self.field]
        first, *members = self.field.split(".")
        if first not in names:
            raise unknown("field", self.field, names)
        column = batch[first]
        for member in members:
            known = column.type.names if pa.types.is_struct(column.type) else []
            if member not in known:
                raise unknown(f"member of {first!r}:", member, known)
            column = column.flatten()[known.index(member)]
        return column
