"""Numbers and tables for people to read."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """The first `labels` columns hold text, and the rest numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1

    def __str__(self) -> str:
        lines = [list(map(one_line, row)) for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if number < self.labels else cell.rjust(width)
                for number, (cell, width) in enumerate(zip(line, widths, strict=True))
            ).rstrip()
            for line in lines
        )


def one_line(text: str) -> str:
    """`text` for a table's cell: line breaks and all that cannot be seen are spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
