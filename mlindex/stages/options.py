"""What the options of stages are made of: plain values, and operands such as `len(text)`."""

import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.errors import ArgumentError, unknown
from mlindex.index.arrays import is_number, lengths_of
from mlindex.wording import option


class Pair(NamedTuple):
    """What a command line gives as NAME=VALUE."""

    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False, not {value!r}.")
    return value


def texts(name: str, value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"{name} must be text or a list of texts, not {value!r}.")
    return list(items)


def mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ArgumentError(f"{name} must be a mapping whose keys are text, not {value!r:.200}.")
    return value


def pairs(name: str, value: Any, *, distinct: bool = True) -> tuple[Pair, ...]:
    """The items of a mapping, or of a list of pairs, which is how a command line gives them."""
    listed = isinstance(value, list | tuple) and all(
        isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
        for item in value
    )
    found = tuple(Pair(*item) for item in (value if listed else mapping(name, value).items()))
    names = [pair.name for pair in found]
    for one in names:
        if distinct and names.count(one) > 1:
            raise ArgumentError(f"{option(name)} has {one!r} twice.")
    return found


def field_name(name: str, value: Any) -> str:
    """A name that the option `name` gives to a field."""
    if not isinstance(value, str) or not value or is_reserved(value):
        raise ArgumentError(
            f"{option(name)} cannot call a field {value!r}. A name must be text, and those of the "
            "form __name__ are reserved."
        )
    return value


def quoted(text: str) -> str:
    """`text` as one word of a command line. SQL's quotes stay legible."""
    return f'"{text}"' if "'" in text and not set(text) & set('"$`\\!') else shlex.quote(text)


def as_flag(name: str, value: Any) -> str:
    """An option as it is written on a command line."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag} {quoted(str(value))}"


def is_reserved(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_name(name: Any) -> bool:
    """Whether `name` can be that of a source or a split."""
    return isinstance(name, str) and bool(name.strip()) and name.isprintable()


def shared_start(paths: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """The parts that all of `paths` begin with."""
    columns = zip(*paths, strict=False)
    return tuple(parts[0] for parts in itertools.takewhile(lambda p: len(set(p)) == 1, columns))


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

    saved = __str__

    def top_field(self, schema: pa.Schema) -> str:
        """The field of `schema` that holds what this looks at."""
        return self.field if self.field in schema.names else self.field.partition(".")[0]

    def is_in(self, schema: pa.Schema) -> bool:
        return self.top_field(schema) in schema.names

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
