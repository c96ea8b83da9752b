"""Arguments that a sampler does not have, and what the caller will have meant."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mlindex.errors import ArgumentError, unknown

F = TypeVar("F", bound=Callable[..., None])

_MIXING = ("probabilities", "weights", "temperature", "select_sources", "mix", "share_by")
_OTHER_NAMES = {"world_size": "num_replicas", "global_rank": "rank"}


class _UnknownArgumentError(ArgumentError, TypeError):
    """Python's own error for this is a TypeError."""


def explains_unknown_arguments(constructor: F) -> F:
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(*args: Any, **kwargs: Any) -> None:
        for name in kwargs:
            if name not in known:
                raise _UnknownArgumentError(_advice(name, known))
        constructor(*args, **kwargs)

    return cast(F, checked)


def _advice(name: str, known: list[str]) -> str:
    if _OTHER_NAMES.get(name) in known:
        return f"Unknown argument {name!r}. It is called {_OTHER_NAMES[name]} here."
    if name in (*_MIXING, "max_passes") and "index_file" in known:
        return f"To mix sources with {name}, use MultiLevelBatchSamplerMultiSource."
    return str(unknown("argument", name, known))
