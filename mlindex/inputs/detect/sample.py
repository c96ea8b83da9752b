"""The first lines of delimited text, and how one dialect reads them."""

import itertools
from collections import Counter
from dataclasses import dataclass

from mlindex.inputs.base.dialect import Dialect
from mlindex.inputs.detect import looks
from mlindex.inputs.detect.looks import share

_MOST_ROWS = 300
_COMMENTS = ("# ", ";; ", ";;; ")  # NIST's formats and CMUdict have the semicolons.


@dataclass(frozen=True)
class Line:
    """A row of the sample that is not blank. Broken quoting leaves it without cells."""

    start: int
    end: int
    text: str
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return f"{self.text} ".startswith(_COMMENTS)

    @property
    def may_be_comment(self) -> bool:
        return self.is_comment or self.text.startswith("#")


@dataclass(frozen=True)
class Sample:
    """The whole lines that begin a file. `tabular` says that it is named .csv or .tsv."""

    name: str
    data: bytes
    complete: bool
    tabular: bool


class Trial:
    """The sample as one dialect reads it. `body` is its `lines` without comments."""

    def __init__(self, sample: Sample, dialect: Dialect) -> None:
        self.dialect, self.tally, self.lines = dialect, Counter[str](), list[Line]()
        rows = dialect.rows(sample.data, len(sample.data), sample.complete)
        taken = list(itertools.islice((row for row in rows if row.cells != []), _MOST_ROWS))
        for row in taken:
            if row.cells is None or row.quoted or any(row.cells):
                text = sample.data[row.start : row.end].decode(errors="replace").rstrip("\r\n")
                cells = [cell.decode(errors="replace") for cell in row.cells or ()]
                self.lines.append(Line(row.start, row.end, text, cells))
        body = list(itertools.dropwhile(lambda line: line.may_be_comment, self.lines))
        if len(body) < len(self.lines):
            body = [line for line in body if not line.is_comment]
        self.body = body or self.lines
        widths = Counter(len(line.cells) for line in self.body if line.cells)
        self.width = max(widths, key=lambda width: (widths[width], width > 1), default=1)
        for row in taken:
            row.vote(self.tally, self.width)
        self.tally.update(rows=widths[self.width], bad=len(self.body) - widths[self.width])
        self.regularity = widths[self.width] / max(len(self.body), 1)
        self.split = [line for line in self.body if len(line.cells) > 1]
        self.regular = self.regularity > 0.9

    @property
    def named(self) -> bool:
        """Whether one of the first rows is made of familiar field names."""
        return any(share(map(looks.is_field_name, line.cells)) > 0.5 for line in self.split[:3])

    @property
    def paths_first(self) -> bool:
        return share(looks.has_extension(line.cells[0]) for line in self.split) > 0.9
