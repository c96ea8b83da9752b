"""Blocks of regular delimited text, checked and cut into cells without a loop over rows.

Arrow's CSV parser forgives broken quoting and takes a lone CR for a line end, so it only sees
blocks that have passed here. A survey needs no more than the cells that are found here.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.index.arrays import Ints, every, offsets_of, positions, substrings
from mlindex.inputs.base.dialect import Dialect, are_records

_LF, _CR, _QUOTE = b'\n\r"'


class Grid(NamedTuple):
    """The first `size` bytes of a block. A `clean` one is for Arrow's parser to read.

    `initials` gives the first byte of each row's first cell. `surely_ints` says of a column,
    without copying it, that it holds small whole numbers.
    """

    size: int
    tally: Counter[str]
    row_lengths: Ints
    initials: Callable[[], Ints]
    column: Callable[[int], pa.Array]
    surely_ints: Callable[[int], bool]
    clean: bool


def find_grid(data: bytes, dialect: Dialect) -> Grid | None:
    """None if a row is blank, bad or otherwise needs `Dialect.rows`."""
    if dialect.padded or b"\0" in data or data.startswith(b"\xef\xbb\xbf"):
        return None
    if b"\r" in data:
        text = np.frombuffer(data, np.uint8)
        if (text[positions(text, b"\r") + 1] != _LF).any():
            return None
    quotes = dialect.quoting and b'"' in data
    one_byte = len(dialect.delimiter.encode()) == 1 and dialect.delimiter != " "
    if one_byte and dialect.width > 1 and not dialect.overflow:
        return _csv(data, ord(dialect.delimiter), dialect.width, quotes)
    return None if quotes else _split(data, dialect)


def _csv(data: bytes, delimiter: int, width: int, quotes: bool) -> Grid | None:
    text = np.frombuffer(data, np.uint8)
    marks = positions(text, bytes([delimiter, _LF, _QUOTE] if quotes else [delimiter, _LF]))
    kinds = text.take(marks)
    ends, end_kinds = marks, kinds
    if quotes:
        is_quote = kinds == _QUOTE
        enclosed = np.logical_xor.accumulate(is_quote)
        outside = np.flatnonzero(~(enclosed | is_quote))
        ends, end_kinds = marks.take(outside), kinds.take(outside)
    row_ends = np.flatnonzero(end_kinds == _LF)
    rows = len(row_ends)
    if not rows or (row_ends != np.arange(width - 1, rows * width, width)).any():
        return None
    ends = ends[: rows * width].reshape(rows, width)  # Where each cell's delimiter is.
    line_starts, line_ends = _line_bounds(text, ends[:, -1])
    if (line_ends - line_starts < width).any():
        return None
    size = int(ends[-1, -1]) + 1
    tally = Counter(rows=rows, lines=rows)
    if quotes:
        outside = outside[: rows * width]
        inner = (np.diff(outside, prepend=-1) - 1).reshape(rows, width)  # The marks in each cell.
        marks, is_quote, enclosed = (one[: outside[-1]] for one in (marks, is_quote, enclosed))
        places, held = marks.compress(is_quote), marks.compress(enclosed & ~is_quote)
        in_rows = np.diff(outside[width - 1 :: width], prepend=-1) - width
        if not _tally_quotes(text, delimiter, ends, in_rows, places, held, tally):
            return None

    def bounds(index: int) -> tuple[Ints, Ints]:
        starts = ends[:, index - 1] + 1 if index else line_starts
        stops = ends[:, index] if index < width - 1 else line_ends
        if quotes and (quoted := inner[:, index] > 0).any():
            return starts + quoted, stops - quoted
        return starts, stops

    def column(index: int) -> pa.Array:
        cells = substrings(data, *bounds(index))
        doubled = quotes and len(places) > 2 * tally["quoted"] and inner[:, index].max() > 2
        return pc.replace_substring(cells, '""', '"') if doubled else cells

    return Grid(
        size,
        tally,
        line_ends - line_starts,
        lambda: text.take(bounds(0)[0]),
        column,
        lambda index: _small_ints(text, *bounds(index)),
        clean=True,
    )


def _small_ints(text: Ints, starts: Ints, stops: Ints) -> bool:
    """Whether every cell is a few digits without a leading zero, as sizes and labels are."""
    lengths = stops - starts
    if lengths.min() < 1 or (longest := lengths.max()) > 6:
        return False
    if ((text.take(starts) == ord("0")) & (lengths > 1)).any():
        return False
    last = stops - 1
    digits = (text.take(np.minimum(starts + place, last)) for place in range(longest))
    return all((digit - ord("0")).max() <= 9 for digit in digits)  # Lower bytes wrap round.


def _tally_quotes(
    text: Ints,
    delimiter: int,
    ends: Ints,
    marks: Ints,
    quotes: Ints,
    held: Ints,
    tally: Counter[str],
) -> bool:
    """Count as `Dialect.rows` does. `held` are the delimiters and line breaks inside quotes,
    and `marks` counts those and the quotes in each row.

    False if a quote is anywhere but round a cell or doubled within one.
    """
    rows, width = ends.shape
    opening, closing = quotes[0::2], quotes[1::2]
    # Index -1 is the block's last line end.
    before, after = text.take(opening - 1), text.take(closing + 1)
    if (before.tobytes() + after.tobytes()).translate(None, bytes([delimiter, _LF, _CR, _QUOTE])):
        return False
    row_ends = np.ascontiguousarray(ends[:, -1])

    def per_row(places: Ints) -> Ints:
        return np.bincount(np.searchsorted(row_ends, places), minlength=rows)

    is_break, is_doubled = text[held] == _LF, before == _QUOTE
    breaks, delimiters = per_row(held[is_break]), per_row(held[~is_break])
    doubled = per_row(opening[is_doubled]) > 0
    swallowed = _swallowed(text, delimiter, row_ends, width) if breaks.any() else breaks
    doubtful = (swallowed > 0) & ~doubled
    needed = ~doubtful & (doubled | (breaks > 0) | (delimiters > 0))
    tally["quoted rows"] = int(np.count_nonzero(marks))
    tally["lines"] += int(breaks.sum())
    tally["quoted"] = len(opening) - int(is_doubled.sum())
    tally["needed"] = int(needed.sum())
    tally["doubtful"] = int(doubtful.sum())
    tally["swallowed"] = int(swallowed[doubtful].sum())
    filled = marks > breaks + delimiters + 2 * per_row(opening[closing == opening + 1])
    tally["needless"] = int((filled & (breaks == 0) & ~needed).sum())
    return True


def _swallowed(text: Ints, delimiter: int, row_ends: Ints, width: int) -> Ints:
    """How many lines each row has beside its first, if they are records by themselves."""
    text = text[: row_ends[-1] + 1]
    line_feeds = positions(text, b"\n")
    starts, ends = _line_bounds(text, line_feeds)
    delimiters = np.diff(positions(text, bytes([delimiter])).searchsorted(line_feeds), prepend=0)
    firsts = np.concatenate(([0], line_feeds.searchsorted(row_ends[:-1]) + 1))
    comments = (text[starts] == ord("#")) & (text.take(starts + 1, mode="clip") == ord(" "))
    lines = np.add.reduceat((ends > starts) & ~comments, firsts)
    fitting = np.add.reduceat(delimiters == width - 1, firsts)
    return np.where(are_records(fitting, lines), fitting - 1, 0)


def _split(data: bytes, dialect: Dialect) -> Grid | None:
    """Lines without quoting, by Arrow's string kernels: any delimiter, and overflow."""
    text, width, delimiter = np.frombuffer(data, np.uint8), dialect.width, dialect.delimiter
    starts, ends = _line_bounds(text, positions(text, b"\n"))
    if (ends - starts <= (width - 1) * len(delimiter.encode())).any() or (text[starts] <= 32).any():
        return None
    cells = substrings(data, starts, ends)
    if delimiter and not (dialect.overflow == "last" and width == 1):
        most = width - 1 if dialect.overflow == "last" else None
        lists = pc.split_pattern(cells, delimiter, max_splits=most)
        if (np.diff(offsets_of(lists)) != width).any():
            return None
        cells = lists.values
        if delimiter == " " and not (
            np.diff(offsets_of(cells)).all() and not pc.starts_with(cells, " ").true_count
        ):
            return None
    tally = Counter(rows=len(starts), lines=len(starts))
    return Grid(
        len(data),
        tally,
        ends - starts,
        lambda: text.take(starts),
        lambda index: every(cells, index, width),
        lambda _: False,
        clean=False,
    )


def _line_bounds(text: Ints, line_feeds: Ints) -> tuple[Ints, Ints]:
    starts = np.concatenate(([0], line_feeds[:-1] + 1))
    return starts, line_feeds - (text.take(line_feeds - 1) == _CR)
