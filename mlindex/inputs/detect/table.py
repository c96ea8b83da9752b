"""The dialect, header and names of delimited text, put together."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mlindex.errors import ManifestError
from mlindex.inputs.base.dialect import SCEPTER_DELIMITER, TextLayout
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.base.text import is_utf8, undecodable
from mlindex.inputs.detect.head import Head
from mlindex.inputs.detect.header import find_header
from mlindex.inputs.detect.looks import (
    URL,
    has_known_extension,
    is_field_name,
    look,
    mark_after_file,
    share,
)
from mlindex.inputs.detect.sniffing import (
    Line,
    Trial,
    are_columns,
    is_literal,
    is_plain_list,
    sniff,
)
from mlindex.inputs.types.plain import renaming, usable_names
from mlindex.wording import counted, option, spelled

_EXCEL_HINT = re.compile(rb'"?sep=(.)"?\r?\n')
_MOST_ADVISED_FIELDS = 20

_MARKS = re.compile(r"<\w+>|\[[A-Z]+\]|(?:[^\w\s]|_)+|  +")
# Marks that belong to sentences, paths and ids, and those that sniffing has already turned down.
_ORDINARY = re.compile(r"""[-./\\_'"()\[\]{}<>!?%&,;|\u2018-\u201e\u3002]*|:[/\\]+""")
_UNUSUAL = re.compile(r"([-!%&;|])\1+|_[!|]_")


class Detected(NamedTuple):
    """`warnings` say what is skipped or renamed. A `doubt` is one that only the user can settle."""

    layout: TextLayout
    warnings: list[str]
    doubt: str | None


def detect_table(head: Head, expected: Sequence[str] = ()) -> Detected:
    """How to read delimited text, whose source is known to have the `expected` fields."""
    sample, options, start, lines_before = head.sample(), head.options, head.start, 0
    if hint := _EXCEL_HINT.match(sample.data):
        options = replace(options, delimiter=options.delimiter or chr(hint[1][0]))
        sample = replace(sample, data=sample.data[hint.end() :])
        start, lines_before = start + hint.end(), 1
    trial, fields, literal = sniff(sample, options), options.fields, is_literal(options)
    is_scepter = trial.dialect.delimiter == SCEPTER_DELIMITER and not trial.tally["quoted"]
    if fields and trial.dialect.delimiter and (is_plain_list(options) or is_scepter):
        overflowing = replace(trial.dialect, quoting=False, overflow="last", width=len(fields))
        trial = Trial(sample, overflowing)
    titles, header = find_header(trial, sample, options, expected)
    if header and not is_utf8(sample.data[header.start : header.end]):
        line = lines_before + sample.data.count(b"\n", 0, header.start) + 1
        raise ManifestError(f"{sample.name}, line {line}: {undecodable(head.text.encoding)}.")

    warnings = []
    end = header.end if header else titles[-1].end if titles else 0
    if titles:
        skipped = counted(len(titles), "line")
        warnings.append(f"skipped {skipped} above the records, from {titles[0].text[:60]!r}")
    if header and not literal and (under := _rule_or_units(trial, end)):
        what = "a rule" if under.is_rule else "a row of units"
        warnings.append(f"skipped {what} under the header, {under.text[:60]!r}")
        end = under.end
    records = [line for line in trial.lines if line.start >= end]
    given = [cell.strip() for cell in header.cells] if header else []
    doubt = None
    if header and fields and options.header is None and not _is_surely(given, fields, records):
        doubt = (
            f"cannot tell whether {header.text[:80]!r} is a header, which {option('fields')} "
            f"replaces, or a record. Pass {option('header', True)} or {option('header', False)}"
        )
    elif options.delimiter is None and len(fields or ()) != 1:
        doubt = _missed_separator(trial, [header, *records] if header else records)
    wanted = _names(sample.name, given, options, trial)
    names = usable_names(wanted)[0]
    changes = [(old, new, i) for i, (old, new) in enumerate(zip(wanted, names, strict=True))]
    warnings += [renaming(old, new, i) for old, new, i in changes if old not in ("", new)]

    dialect = replace(trial.dialect, width=len(names))
    listed = not dialect.delimiter and not sample.tabular
    advised = 0 if header or fields else ragged_width(records, len(names))
    spaced = dialect.delimiter == " " and not dialect.quoting
    firsts = (line.cells[0] for line in records if line.cells)
    paths_first = not literal and share(look(cell) == "file" for cell in firsts) > 0.5
    mark = next((line.mark for line in titles if line.mark), "")
    layout = TextLayout(
        dialect,
        tuple(names),
        header=header.text.encode() if header else None,
        start=start + end,
        line=lines_before + sample.data.count(b"\n", 0, end) + 1,
        unnamed=tuple(new for old, new, _ in changes if not old),
        settled=bool(options.quoting or dialect.overflow or spaced or listed),
        csv_like=_is_by_csv_writer(header, trial),
        literal=literal,
        comments=mark.encode() if len(names) > 1 or paths_first else b"",
        paths_first=paths_first,
        ragged=bool(options.ragged),
        advised_fields=_numbered(advised) if advised <= _MOST_ADVISED_FIELDS else (),
    )
    return Detected(layout, warnings, doubt)


def _is_surely(header: list[str], fields: Sequence[str], records: Sequence[Line]) -> bool:
    """Whether a row has the `fields`, or familiar names above anything but more single words."""
    all_words = all(cell.isalpha() for line in records for cell in line.cells)
    familiar = share(map(is_field_name, header)) > 0.5
    return sorted(header) == sorted(fields) or (familiar and not all_words)


def _is_by_csv_writer(header: Line | None, trial: Trial) -> bool:
    """Whether the header has quotes, or a lone column has them round all values with commas."""
    commas = [x.text[0] == '"' for x in trial.lines if "," in x.text and trial.width == 1]
    return bool(header and '"' in header.text) or share(commas) == 1


def _rule_or_units(trial: Trial, header_end: int) -> Line | None:
    """The row under a header, if it is a rule, or just a short word over each column of numbers."""
    lines = [line for line in trial.lines if line.start >= header_end][:60]
    if lines and lines[0].is_rule and trial.width > 1:
        return lines[0]
    if len(lines) < 3 or any(len(line.cells) != trial.width for line in lines):
        return None
    below = [set(map(look, cells)) for cells in zip(*(x.cells for x in lines[1:]), strict=True)]
    fits = all(
        0 < len(unit) <= 8 and look(unit) != "number" if looks == {"number"} else not unit
        for unit, looks in zip(lines[0].cells, below, strict=True)
    )
    return lines[0] if fits and {"file"} in below else None


def _missed_separator(trial: Trial, records: Sequence[Line]) -> str | None:
    """What to ask if lines that are left whole, or split once at a space, seem to hold more."""
    delimiter, texts = trial.dialect.delimiter, [line.text for line in records]
    if delimiter and (delimiter, trial.dialect.overflow) != (" ", "last"):
        return None
    if mark := shared_separator(texts, whole=not delimiter):
        sign = "they have columns between spaces" if mark == "space" else f"they all have {mark!r}"
        other = option("delimiter", mark)
    elif not delimiter and (mark := mark_after_paths(texts)):
        sign = "some have more after the file's name"
        other = spelled(delimiter=mark, ragged=True, fields=list(_numbered(2)))
    else:
        return None
    how, same = ("split only at a space", "space") if delimiter else ("keep them whole", "none")
    return (
        f"cannot tell where lines are split, as {sign}. Pass {other} to split them there, or "
        f"{option('delimiter', same)} to {how}"
    )


def _numbered(width: int) -> tuple[str, ...]:
    return tuple(f"f{index}" for index in range(width))


def _names(file: str, header: list[str], options: InputOptions, trial: Trial) -> Sequence[str]:
    fields, row_width = options.fields, trial.dialect.width or trial.width
    if not fields:
        return header or _numbered(row_width)
    if header and sorted(header) == sorted(fields):
        return header
    width = len(header) if header else row_width
    delimiter = trial.dialect.delimiter
    fits_rows = (options.ragged and delimiter) or (options.header and len(fields) == row_width)
    fits_some = not header and any(len(line.cells) == len(fields) for line in trial.lines)
    if len(fields) == width or fits_rows or fits_some:
        return fields
    if header and set(fields) < set(header):
        raise ManifestError(
            f"{file} has the fields {', '.join(header)}, and {option('fields')} must name every "
            f"column in order. To keep only some, pass {option('columns', list(fields))} instead."
        )
    how, advice = "with no delimiter found", f"Name the delimiter with {option('delimiter')}"
    if delimiter:
        how = f"split at {delimiter!r}"
        advice = f"If that is the delimiter, fit the rows to them with {option('ragged', True)}"
    raise ManifestError(
        f"{file} has {counted(width, 'field')} ({how}), but {option('fields')} names "
        f"{len(fields)}. {advice}."
    )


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
