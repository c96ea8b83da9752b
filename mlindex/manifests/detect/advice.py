"""What to suggest when delimited text may not have been read as its writer meant.

Nothing here changes a result.
"""

import re
from collections import Counter
from collections.abc import Sequence

from mlindex.manifests.detect.looks import URL, look, share
from mlindex.manifests.detect.sample import Line

_MARKS = re.compile(r"<\w+>|\[[A-Z]+\]|(?:[^\w\s]|_)+|  +")
# Marks that belong to sentences, paths and ids, and those that sniffing has already turned down.
_ORDINARY = re.compile(r"""[-./\\_'"()\[\]{}!?%&,;|\u2018-\u201e\u3002]*|:[/\\]*[/\\]|[#$]""")
_DOUBLED = re.compile(r"([-!%&;|])\1+")


def shared_separator(values: Sequence[str], *, spaces: bool) -> str | None:
    """A mark that lies inside nearly all `values`, if there is one. With `spaces`, those count."""
    values = [value.strip() for value in values if not URL.fullmatch(value)]
    if len(values) < 2:
        return None
    runs = {run[:8] for value in values[:5] for run in _MARKS.findall(value[:1000])}
    marks = {run[i:j] for run in runs for i in range(len(run)) for j in range(i + 1, len(run) + 1)}
    marks = {mark for mark in marks if mark in runs or not re.search(r"[^\W_]", mark)} | {" - "}
    for mark in sorted(marks, key=lambda mark: (-len(mark), mark)):
        ordinary = _ORDINARY.fullmatch(mark) and not _DOUBLED.fullmatch(mark)
        if ordinary or '"' in mark or (mark.isspace() and not (spaces and mark == "  ")):
            continue
        # In a time or a pair of numbers, a colon is no separator.
        inside = re.compile(r"[^\d:]:.|.:[^\d:]" if mark == ":" else f".{re.escape(mark)}.")
        if share(map(inside.search, values)) > 0.9:
            if mark.isspace():
                return "space"
            return f" {mark} " if all(f" {mark} " in v for v in values if mark in v) else mark
    return "space" if spaces and _has_column_of_numbers([v.split() for v in values]) else None


def _has_column_of_numbers(rows: list[list[str]]) -> bool:
    """Whether rows are like `apple 12`: as many words in each, and a number at one end."""
    if len(rows) < 3 or len(set(map(len, rows))) > 1 or len(rows[0]) < 2:
        return False
    return any(all(look(row[end]) == "number" for row in rows) for end in (0, -1))


def ragged_width(lines: Sequence[Line], usual: int) -> int:
    """How many fields to advise for rows without a header, of which some lack the `usual` width."""
    rows = [line.cells for line in lines if len(line.cells) > 1]
    widths = Counter(map(len, rows))
    if not rows or widths[usual] > 0.9 * len(rows):
        return usual
    # Rows end in a list of labels, boxes or clauses. It begins where the cells start to look alike.
    width = min(widths)
    items = {look(cell) for row in rows for cell in row[width - 1 :]}
    while width > 2 and "text" not in items and {look(row[width - 2]) for row in rows} <= items:
        width -= 1
    return width
