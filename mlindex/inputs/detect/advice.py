"""Signs that delimited text was not read as its writer meant, and what to suggest instead."""

import re
from collections import Counter
from collections.abc import Sequence

from mlindex.inputs.detect.looks import URL, has_known_extension, look, mark_after_file, share
from mlindex.inputs.detect.sample import Line
from mlindex.inputs.detect.sniffing import are_columns

_MARKS = re.compile(r"<\w+>|\[[A-Z]+\]|(?:[^\w\s]|_)+|  +")
# Marks that belong to sentences, paths and ids, and those that sniffing has already turned down.
_ORDINARY = re.compile(r"""[-./\\_'"()\[\]{}<>!?%&,;|\u2018-\u201e\u3002]*|:[/\\]+""")
_UNUSUAL = re.compile(r"([-!%&;|])\1+|_[!|]_")


def shared_separator(values: Sequence[str], *, whole: bool) -> str | None:
    """A mark that lies inside nearly all the lines `values`, if there is one.

    Lines that are not read `whole` are split at a space, and only a longer mark is a rival to that.
    """
    values = [v.strip() for v in values if not URL.fullmatch(v) and "#bytes=" not in v]
    if len(values) < 2:
        return None
    spaced = whole and are_columns([value.split() for value in values])
    runs = {run[:8] for value in values[:5] for run in _MARKS.findall(value[:1000])}
    marks = {run[i:j] for run in runs for i in range(len(run)) for j in range(i + 1, len(run) + 1)}
    marks = {mark for mark in marks if mark in runs or not re.search(r"[^\W_]", mark)} | {" - "}
    for mark in sorted(marks, key=lambda mark: (-len(mark), mark)):
        ordinary = '"' in mark or (_ORDINARY.fullmatch(mark) and not _UNUSUAL.fullmatch(mark))
        slight = mark.isspace() or (len(mark) == 1 and mark.isascii())
        if (
            (whole or not slight)
            and not ordinary
            and share(map(_inside(mark).search, values)) > 0.9
        ):
            is_word = all(f" {mark} " in value for value in values if mark in value)
            if mark.isspace() or (is_word and spaced):
                return "space"
            return f" {mark} " if is_word else mark
    return "space" if spaced else None


def _inside(mark: str) -> re.Pattern[str]:
    """A pattern for a mark between values. One character is none in a folder's name or a time."""
    if len(mark) > 1:
        return re.compile(f".{re.escape(mark)}.")
    return re.compile(rf"(?!\d:\d\d).{re.escape(mark)}(?!\S*[/\\]).")


def mark_after_paths(values: Sequence[str]) -> str | None:
    """What follows the file's name in some of the lines `values`, if all begin with one."""
    longer = [value for value in map(str.strip, values) if not has_known_extension(value)]
    marks = Counter(filter(None, map(mark_after_file, longer)))
    if not marks or len(longer) - marks.total() >= 0.1 * len(values):
        return None
    return marks.most_common(1)[0][0].replace(" ", "space")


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
