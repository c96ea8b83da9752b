"""How messages and reports spell numbers, options and users' text."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_NO_VALUE: Any = object()
# C0 and C1 controls, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_as_flags = False  # For the whole process, since its threads also write messages.


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def in_bytes(size: int) -> str:
    power = min(4, (len(str(size)) - 1) // 3)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{size} B"


def printable(text: str) -> str:
    """`text` with escapes for the characters that a terminal would obey, tab and LF aside."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """`text` as one line: line breaks and all that cannot be seen are spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def option(name: str, value: Any = _NO_VALUE, *, flag: str | None = None) -> str:
    """An option as this user would type it: `on_error='skip'`, or `--on-error skip` in a command.

    `flag` is its spelling on the command line, if that is not its name with hyphens.
    """
    if not _as_flags:
        return f"`{name}`" if value is _NO_VALUE else f"{name}={value!r}"
    flag = flag or f"--{name.replace('_', '-')}"
    if value is _NO_VALUE or value is True:
        return flag
    if value is False:
        return f"--no-{flag.removeprefix('--')}"
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return f"{flag}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}"


def spelled(**options: Any) -> str:
    """Several options, as this user would type them together."""
    return (" " if _as_flags else ", ").join(option(*item) for item in options.items())


@contextlib.contextmanager
def options_as_flags() -> Iterator[None]:
    """Within this block, messages name the command line's flags."""
    global _as_flags
    before, _as_flags = _as_flags, True
    try:
        yield
    finally:
        _as_flags = before


def spelled_as_here(task: Callable[[], T]) -> Callable[[], T]:
    """`task` for another process, where it names options as this process does."""
    return partial(_with_flags, task) if _as_flags else task


def _with_flags(task: Callable[[], T]) -> T:
    with options_as_flags():
        return task()
