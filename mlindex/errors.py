"""Every error that mlindex raises. Each is also the built-in that a caller would catch."""

import difflib
import operator
import sys
import warnings
from collections.abc import Iterable
from typing import Any


class MlindexError(Exception):
    """The base of all our errors. Its message is complete without a traceback."""


class ArgumentError(MlindexError, ValueError):
    """An argument, flag or config key that cannot be honoured."""


class ManifestError(MlindexError, ValueError):
    """An input that cannot be read as records without guessing."""


class StateError(MlindexError, ValueError):
    """A sampler state that cannot be saved, or cannot be resumed exactly."""


class RowError(MlindexError, IndexError):
    """A row that an index does not have."""


class UnknownSourceError(MlindexError, KeyError):
    """A name that `Index.sources` does not have."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


class FormatVersionError(MlindexError, ValueError):
    """An index or state that a newer mlindex wrote."""


class StorageError(MlindexError, OSError):
    """A read or write that failed for good."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file or index that does not exist."""


class IndexExistsError(StorageError, FileExistsError):
    """A build that would replace something it was not told to replace."""


class ConflictError(StorageError):
    """A commit that another writer got to first."""


class CorruptIndexError(StorageError):
    """Bytes that fail their checksum, or that are not what the format says."""


class MissingExtraError(MlindexError, ImportError):
    """An optional dependency that is not installed."""

    @classmethod
    def of(cls, purpose: str, package: str, extra: str) -> "MissingExtraError":
        return cls(
            f"{purpose} needs {package}, which is not installed. Run `pip install {package}`, "
            f"or install mlindex with its '{extra}' extra."
        )


class MlindexWarning(UserWarning):
    """Something that works, but probably not as the caller hopes."""


def warn(message: str) -> None:
    """Issue an MlindexWarning that points at the caller's line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "mlindex":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MlindexWarning, stacklevel=level)


def unknown(kind: str, name: object, known: Iterable[str]) -> ArgumentError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = list(known)
    close = difflib.get_close_matches(str(name).lower(), [n.lower() for n in names], n=1)
    hint = "".join(f" Did you mean {n!r}?" for n in names if n.lower() in close)
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return ArgumentError(f"Unknown {kind} {name!r}.{hint} Known: {listed or 'none'}.")


def whole_number(name: str, value: Any, minimum: int | None = 0) -> int:
    """Return the argument `value` as an int, or say why it is not one of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(f"{name} must be a whole number, not {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {number}.")
    return number
