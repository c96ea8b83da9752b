"""Constructors that say what the caller will have meant by an argument that they lack."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from mlindex.errors import ArgumentError, unknown

F = TypeVar("F", bound=Callable[..., None])
P = ParamSpec("P")
S = TypeVar("S")
A = TypeVar("A")

_MIXING = ("probabilities", "weights", "temperature", "select_sources", "share_by", "max_passes")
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


def takes(
    specification: Callable[P, A],
) -> Callable[[Callable[[S, A], None]], Callable[Concatenate[S, P], None]]:
    """For a constructor that is called with the fields of a dataclass, and gets an instance."""

    def decorate(constructor: Callable[[S, A], None]) -> Callable[Concatenate[S, P], None]:
        @functools.wraps(constructor)
        def spelled_out(self: S, /, *args: P.args, **kwargs: P.kwargs) -> None:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:  # Python's own message would name the dataclass.
                raise TypeError(f"{type(self).__name__}(): {error}") from None
            constructor(self, specification(*args, **kwargs))

        signature = inspect.signature(specification)
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [own, *signature.parameters.values()]
        vars(spelled_out)["__signature__"] = signature.replace(parameters=parameters)
        return explains_unknown_arguments(spelled_out)

    return decorate


def _advice(name: str, known: list[str]) -> str:
    if _OTHER_NAMES.get(name) in known:
        return f"Unknown argument {name!r}. It is called {_OTHER_NAMES[name]} here."
    if name in _MIXING and "index_file" in known:
        return f"To mix sources with {name}, use MultiLevelBatchSamplerMultiSource."
    return str(unknown("argument", name, known))
