"""What a condition or a bucket looks at: a field, a member of one, or a length."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.errors import ArgumentError, unknown
from mlindex.index.arrays import is_number, lengths_of
from mlindex.stages.values import is_reserved
from mlindex.wording import option


def is_quoted(text: str) -> bool:
    return len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]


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

    @classmethod
    def of_option(cls, name: str, given: object) -> "Operand":
        if not isinstance(given, str) or not given.strip():
            raise ArgumentError(f"{option(name)} must name a field, not {given!r}.")
        return cls.parse(given)

    def __str__(self) -> str:
        plain = re.fullmatch(r"[\w.-]+", self.field) and self.field != "aspect"
        quote = "" if plain else "'" if '"' in self.field else '"'
        name = f"{quote}{self.field}{quote}"
        return f"len({name})" if self.length else name

    def top_field(self, schema: pa.Schema) -> str:
        """The field of `schema` that holds what this looks at."""
        return self.field if self.field in schema.names else self.field.partition(".")[0]

    def renamed(self, new: Mapping[str, str]) -> "Operand":
        first, dot, rest = (self.field, "", "") if self.field in new else self.field.partition(".")
        return replace(self, field=new.get(first, first) + dot + rest)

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
            raise unknown("field", self.field, itertools.filterfalse(is_reserved, names))
        column = batch[first]
        for member in members:
            known = column.type.names if pa.types.is_struct(column.type) else []
            if member not in known:
                raise unknown(f"member of {first!r}:", member, known)
            column = column.flatten()[known.index(member)]
        return column
