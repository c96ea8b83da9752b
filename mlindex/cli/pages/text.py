"""Numbers and tables for people to read."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlindex.wording import one_line

_MOST_PARTS = 50


class TextTable(NamedTuple):
    """The first `labels` columns hold text, and the rest numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1

    def __str__(self) -> str:
        lines = [list(map(one_line, row)) for row in [self.header, *self.rows]]
        widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                cell + " " * (width - _width(cell)) if number < self.labels else cell.rjust(width)
                for number, (cell, width) in enumerate(zip(line, widths, strict=True))
            ).rstrip()
            for line in lines
        )


class Row(NamedTuple):
    """A source, with its splits or buckets as `parts`. On a page, its bar is as long as `size`."""

    label: str
    size: float
    cells: Sequence[str]
    parts: Sequence["Row"] = ()
    parts_label: str = ""


def _width(text: str) -> int:
    """The columns that `text` takes in a terminal, where Chinese characters take two."""
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text if c > "\x7f")


def sources_as_text(header: Sequence[str], rows: Sequence[Row]) -> str:
    """Each source with its parts below it, unless those would push the sources off the screen."""
    is_folded = sum(len(row.parts) for row in rows) > _MOST_PARTS
    lines = []
    for row in rows:
        label = f"{row.label} ({row.parts_label})" if is_folded and row.parts else row.label
        lines.append([label, *row.cells])
        lines += [[f"{row.label} / {p.label}", *p.cells] for p in row.parts if not is_folded]
    note = "\n--html FILE and --json also have each bucket and split." if is_folded else ""
    return f"{TextTable(['source', *header], lines)}{note}"


def number(value: float, digits: int = 4) -> str:
    """With at least `digits` digits, and with all of those before the point."""
    is_whole = isinstance(value, int) or 10 ** (digits - 1) <= abs(value) < 1e15
    return f"{round(value):,}" if is_whole else f"{value + 0.0:,.{digits}g}"


def share(fraction: float) -> str:
    """A percentage that never rounds some to none, or most to all."""
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= fraction < 1 - 1e-12 else f"{fraction:.1%}"


def type_name(kind: Any) -> str:
    """An Arrow type, with JSON spelled as --types has it."""
    return "json" if getattr(kind, "extension_name", None) == "arrow.json" else str(kind)
