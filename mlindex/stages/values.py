"""Checking the plain values that options are made of."""

import itertools
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mlindex.errors import ArgumentError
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


def is_reserved(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_name(name: Any) -> bool:
    """Whether `name` can be that of a source or a split."""
    return isinstance(name, str) and bool(name.strip()) and name.isprintable()


def shared_start(paths: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """The parts that all of `paths` begin with."""
    columns = zip(*paths, strict=False)
    return tuple(parts[0] for parts in itertools.takewhile(lambda p: len(set(p)) == 1, columns))
