"""The rules of delimited text, record by record. Every faster path must agree with these.

Rows vote on whether their quotes are CSV quoting or text. That tally is judged first for a sample,
and then for the whole file.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from mlindex.inputs.base.text import MAX_RECORD_BYTES

SCEPTER_DELIMITER = "#;#"

_INSIDE_QUOTES = rb'(?:[^"]++|"")*+'
_PATH_AND_LABEL = re.compile(rb"(.*\.[A-Za-z][A-Za-z0-9]{1,4}) +([^ ]+)")


class TextRow(NamedTuple):
    """`data[start:end]` as cells: none for a blank line, and None if a quote is left open.

    `quoted` counts the quoted cells. `sign` is what the row says of CSV quoting: "needed",
    "needless" (its quotes could as well be text), "against" (no CSV writer would write it),
    "paired" (they hold one delimiter, as two cells of `"` would) or "doubtful" (its lines are
    records by themselves, and it has `swallowed` so many).
    """

    start: int
    end: int
    cells: list[bytes] | None
    quoted: int = 0
    sign: str = ""
    swallowed: int = 0

    def vote(self, tally: Counter[str], width: int) -> None:
        """Add what the row says of quoting to the tally of a file of `width` fields."""
        sign = self.sign
        if sign == "paired":
            sign = "needed" if len(self.cells or ()) == width else "against"
        tally["quoted"] += self.quoted
        tally["quoted rows"] += bool(self.quoted)
        tally["swallowed"] += self.swallowed
        tally[sign] += bool(sign)


@dataclass(frozen=True)
class Dialect:
    """How lines become cells. An empty `delimiter` makes one column.

    Spaces round a `padded` delimiter belong to it. Surplus delimiters stay in the "last" cell, or
    in the "path" of `path label`, as `overflow` says; it needs `width`, and no quoting.
    """

    delimiter: str
    quoting: bool
    padded: bool = False
    overflow: Literal["last", "path"] | None = None
    width: int = 0

    def rows(self, data: bytes, limit: int, final: bool) -> Iterator[TextRow]:
        """The rows that begin before `limit`, up to one that needs more data, unless `final`."""
        start, limit, delimiter = 0, min(limit, len(data)), self.delimiter.encode()
        simple = bool(delimiter) and not (self.padded or self.overflow or delimiter == b" ")
        while start < limit:
            end = data.index(b"\n", start) + 1
            line = data[start:end].rstrip(b"\r\n")
            if not line.strip(b" " if delimiter == b"\t" else b" \t"):
                row = TextRow(start, end, [])
            elif not (self.quoting and b'"' in line):
                row = TextRow(start, end, line.split(delimiter) if simple else self._split(line))
            elif found := self._quoted(data, start, final):
                row = found
            else:
                return
            yield row
            start = row.end

    def fitted(self, row: TextRow, data: bytes) -> list[bytes]:
        """A row's cells made `width`: missing ones are empty, and the last takes any surplus."""
        assert row.cells is not None
        cells, last = row.cells, self.width - 1
        if len(cells) <= self.width:
            return cells + [b""] * (self.width - len(cells))
        if row.quoted:
            return [*cells[:last], self.delimiter.encode().join(cells[last:])]
        return self._split(data[row.start : row.end].rstrip(b"\r\n"), overflow=True)

    def _split(self, line: bytes, *, overflow: bool = False) -> list[bytes]:
        if not self.delimiter:
            return [line]
        separator = _patterns(self.delimiter, self.padded)[0]
        overflow = overflow or self.overflow == "last"
        if self.delimiter == " ":
            line = line.lstrip(b" ") if overflow else line.strip(b" ")
        if overflow:
            return separator.split(line, self.width - 1) if self.width > 1 else [line]
        cells = separator.split(line)
        if self.overflow == "path" and len(cells) > 2 and (m := _PATH_AND_LABEL.fullmatch(line)):
            return [m[1], m[2]]
        return cells

    def _quoted(self, data: bytes, start: int, final: bool) -> TextRow | None:
        _, cell, unclosed = _patterns(self.delimiter, self.padded)
        cells, inside, bare, position = [], [], False, start
        horizon = min(len(data), start + MAX_RECORD_BYTES + 1)
        while match := cell.match(data, position, horizon):
            quoted, plain, more = match.groups()
            if quoted is None:
                cells.append(plain)
                bare = bare or b'"' in plain
            else:
                cells.append(quoted.replace(b'""', b'"'))
                inside.append(quoted)
            position = match.end()
            if more is None:
                row = TextRow(start, position, cells, len(inside))
                return row._replace(sign="against") if bare else self._signed(row, data, inside)
        if not final and horizon == len(data) and unclosed.match(data, position):
            return None
        return TextRow(start, data.index(b"\n", start) + 1, None, sign="against")

    def _signed(self, row: TextRow, data: bytes, quoted: list[bytes]) -> TextRow:
        assert row.cells is not None
        inside, delimiter = b"\0".join(quoted), self.delimiter.encode()
        if b"\n" in inside and b'"' not in inside:
            lines = [line.removesuffix(b"\r") for line in data[row.start : row.end].split(b"\n")]
            fit = [len(self._split(line)) == len(row.cells) for line in lines if line]
            comments = sum(line.startswith(b"# ") for line in lines)
            if are_records(sum(fit), len(fit) - comments):
                return row._replace(sign="doubtful", swallowed=sum(fit) - 1)
        if delimiter and set(quoted) == {delimiter}:
            return row._replace(sign="paired")
        if b"\n" in inside or b'"' in inside or (delimiter and delimiter in inside):
            return row._replace(sign="needed")
        return row._replace(sign="needless" if any(quoted) else "")


def are_records(fitting: Any, lines: Any) -> Any:
    """Whether `lines`, none blank or a comment, are records if so many have a record's width.

    A few may be bad rows. The counts may be arrays.
    """
    return (fitting > 1) & (10 * fitting >= 9 * lines)


@dataclass(frozen=True)
class TextLayout:
    """A file's dialect, names and kinds of row. Its records begin at `start`, on `line`.

    `header` is the header's line, if any. `unnamed` columns are dropped if they prove empty.
    Unless `settled`, the dialect's quoting is a guess that the whole file may overturn, and unless
    `csv_like`, quotes that no value needs are a reason to ask. Unless `literal`, rows of bare
    delimiters and repeats of the header are skipped, and so are comments with the mark
    `comments`, if the file began with some. With `paths_first`, a row that begins with "Total"
    instead of a path is bad. In a `ragged` table a row of any width is good. Otherwise such a row
    is bad, and its error suggests `advised_fields`, if there are any.
    """

    dialect: Dialect
    names: tuple[str, ...]
    header: bytes | None = None
    start: int = 0
    line: int = 1
    unnamed: tuple[str, ...] = ()
    settled: bool = True
    csv_like: bool = True
    literal: bool = False
    comments: bytes = b""
    paths_first: bool = False
    ragged: bool = False
    advised_fields: tuple[str, ...] = ()

    def is_comment(self, data: bytes, row: TextRow) -> bool:
        """Whether a line is marked as a comment, and could not be a record."""
        mark, width = self.comments, len(row.cells or ())
        if mark == b";;" and self.dialect.delimiter == " ":
            return data.startswith(mark, row.start)
        if width != self.dialect.width:
            return data.startswith(mark if width == 1 else mark + b" ", row.start)
        return self.paths_first and data.startswith(mark + b" ", row.start)


@functools.cache
def _patterns(delimiter: str, padded: bool) -> tuple[re.Pattern[bytes], ...]:
    """Patterns for a separator, for a cell with what ends it, and for a quote that never ends."""
    pad = b" *+" if padded else b""
    separator = pad + re.escape(delimiter.encode()) + pad if delimiter else b"(?!)"
    separator = b" ++" if delimiter == " " else separator
    cell = rb'(?:"(%b)"|(?!")([^\n]*?))(?:(%b)|%b\r*\n)' % (_INSIDE_QUOTES, separator, pad)
    return re.compile(separator), re.compile(cell), re.compile(rb'"%b\Z' % _INSIDE_QUOTES)


def quoting_in_doubt(dialect: Dialect, tally: Counter[str]) -> bool:
    """Whether a file that was read with CSV quoting should be tried without."""
    if _swallows(dialect, tally) or 0 < tally["against"] >= _support(tally):
        return True
    never_quoted = dialect.delimiter in (SCEPTER_DELIMITER, " ")
    return never_quoted and bool(tally["quoted"]) and not _support(tally)


def quoting_wins(dialect: Dialect, quoted: Counter[str], plain: Counter[str]) -> bool | None:
    """Judge between a file's two readings. None means that the user must."""
    if not quoting_in_doubt(dialect, quoted):
        return True
    breaks_rows = plain["bad"] > quoted["bad"]
    if _swallows(dialect, quoted) and (breaks_rows or not (quoted["against"] or quoted["bad"])):
        return None
    return breaks_rows or (plain["bad"] == quoted["bad"] > 0 and quoted["needed"] > 0)


def quotes_may_be_text(tally: Counter[str]) -> bool:
    """Whether only some rows had quotes taken off, and no row needed that, as with speech."""
    needed = tally["needed"] or tally["doubtful"]
    return bool(tally["needless"]) and not needed and not _always_quoted(tally)


def _swallows(dialect: Dialect, tally: Counter[str]) -> bool:
    """Whether quotes hide too many records for chance. In one column, any line is like a record."""
    support = _support(tally)
    return tally["swallowed"] > support and bool(dialect.delimiter or not support)


def _support(tally: Counter[str]) -> int:
    """How many signs there are that the writer knew CSV's quoting."""
    return tally["needed"] + (tally["quoted"] - tally["doubtful"] if _always_quoted(tally) else 0)


def _always_quoted(tally: Counter[str]) -> bool:
    """Whether the writer quotes by habit, as R does with all text."""
    quoted, rows = tally["quoted"] - tally["doubtful"], tally["rows"]
    return tally["quoted rows"] >= 0.9 * rows and quoted >= 0.9 * (rows + tally["bad"])
