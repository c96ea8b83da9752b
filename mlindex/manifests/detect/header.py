"""Where the records of delimited text begin, and what their fields are called."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from mlindex.errors import ManifestError
from mlindex.manifests.delimited.dialect import SCEPTER_DELIMITER
from mlindex.manifests.delimited.parser import Delimited
from mlindex.manifests.detect import looks
from mlindex.manifests.detect.looks import look, share
from mlindex.manifests.detect.sniffing import (
    Line,
    Sample,
    Trial,
    is_literal,
    is_plain_list,
    names_over_numbers,
    sniff,
)
from mlindex.manifests.manifest import usable_names
from mlindex.manifests.options import ReadingOptions
from mlindex.manifests.readers.lines import LineFile
from mlindex.manifests.text import Text, is_utf8
from mlindex.wording import counted

_MOST_TITLES = 30
_FOLDER = re.compile(r"(?:~|\.\.?|[A-Za-z]:)?[/\\]|.*/$|\.$")
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?\r?\n')


def open_delimited(
    text: Text, sample: Sample, start: int, options: ReadingOptions, expected: Sequence[str]
) -> LineFile:
    """Lay out a file whose `sample` begins at `start`. Its source has the `expected` fields."""
    lines_before = 0
    if hint := _EXCEL_HINT.match(sample.data):
        options = replace(options, delimiter=options.delimiter or hint[1].decode("latin-1"))
        sample = replace(sample, data=sample.data[hint.end() :])
        start, lines_before = start + hint.end(), 1
    trial, fields = sniff(sample, options), options.fields
    if fields and trial.dialect.delimiter and (is_plain_list(options) or _is_scepter(trial)):
        overflowing = replace(trial.dialect, quoting=False, overflow="last", width=len(fields))
        trial = Trial(sample, overflowing)
    titles, header = _Top(trial, sample, options, expected).find()

    width = len(header.cells) if header else trial.dialect.width or trial.width
    if header and not is_utf8(sample.data[header.start : header.end]):
        line = lines_before + sample.data.count(b"\n", 0, header.start) + 1
        raise ManifestError(f"{sample.name}, line {line}: {text.undecodable}.")
    given = [cell.strip() for cell in header.cells] if header else None
    names, notes = usable_names(_names(sample.name, given, fields, trial, width))
    if titles:
        skipped = counted(len(titles), "line")
        notes.append(f"skipped {skipped} above the records, from {titles[0].text[:60]!r}")
    if given and fields and sorted(given) != sorted(fields):
        notes.append(f"--fields replaces the header {', '.join(given):.100}")
    end = header.end if header else titles[-1].end if titles else 0
    if header and not is_literal(options) and (units := _units_row(trial, end)):
        notes.append(f"skipped a row of units under the header, {units.text[:60]!r}")
        end = units.end
    dialect = replace(trial.dialect, width=len(names))
    listed = not dialect.delimiter and not sample.tabular
    unnamed = [new for new, old in zip(names, given or (), strict=False) if not old and not fields]
    parser = Delimited(
        dialect,
        tuple(names),
        {name: kind for name, kind in (options.types or {}).items() if name in names},
        text.undecodable,
        header=header.text.encode() if header else None,
        unnamed=tuple(unnamed),
        settled=bool(options.quoting or dialect.overflow or dialect.delimiter == " " or listed),
        literal=is_literal(options),
        paths_first=_has_paths_first(trial) and not is_literal(options),
    )
    lines_before += sample.data.count(b"\n", 0, end)
    return LineFile(text, parser, start + end, lines_before, tuple(notes))


def _is_scepter(trial: Trial) -> bool:
    return trial.dialect.delimiter == SCEPTER_DELIMITER and not trial.tally["quoted"]


def _units_row(trial: Trial, header_end: int) -> Line | None:
    """The row under a header, if it has a short word over each column of numbers and no more."""
    lines = [line for line in trial.lines if line.start >= header_end][:60]
    if len(lines) < 3 or any(len(line.cells) != trial.width for line in lines):
        return None
    has_paths = False
    for unit, *column in zip(*(line.cells for line in lines), strict=True):
        below = set(map(look, column))
        has_paths |= below == {"file"}
        is_unit = 0 < len(unit) <= 8 and look(unit) != "number"
        if not (is_unit if below == {"number"} else not unit):
            return None
    return lines[0] if has_paths else None


def _has_paths_first(trial: Trial) -> bool:
    records = [line for line in trial.split[1:] if line.cells[0] and look(line.cells[0]) != "text"]
    return 2 * len(records) > len(trial.split) and all(look(x.cells[0]) == "file" for x in records)


def _names(
    file: str, header: list[str] | None, fields: Sequence[str] | None, trial: Trial, width: int
) -> Sequence[str]:
    if not fields:
        return header or [f"f{index}" for index in range(width)]
    if header and sorted(header) == sorted(fields):
        return header
    if header and len(fields) != len(header) and set(fields) < set(header):
        raise ManifestError(
            f"{file} has the fields {', '.join(header)}. --fields names every column in order; "
            "to keep only some, pass --columns."
        )
    if len(fields) != width and (header or all(len(x.cells) != len(fields) for x in trial.lines)):
        delimiter = trial.dialect.delimiter
        how = f"split at {delimiter!r}" if delimiter else "with no delimiter found"
        raise ManifestError(
            f"{file} has {counted(width, 'field')} ({how}), but --fields names {len(fields)}. "
            "Check --fields and --delimiter. With --quoting none, the last field takes the rest "
            "of the line."
        )
    return fields


class _Top:
    """The top of a file: titles and comments, then perhaps a header, then records."""

    def __init__(
        self, trial: Trial, sample: Sample, options: ReadingOptions, expected: Sequence[str]
    ) -> None:
        self._lines, self._width = trial.lines, trial.dialect.width or trial.width
        self._sample, self._options = sample, options
        self._spaced = trial.dialect.delimiter == " "
        self._expected = options.fields or expected

    def find(self) -> tuple[list[Line], Line | None]:
        lines, wanted = self._lines, self._options.header
        if not lines:
            return [], None
        if is_literal(self._options):
            return [], lines[0] if wanted else None
        first = next((i for i in range(min(len(lines), _MOST_TITLES)) if self._is_full(i)), 0)
        if wanted is not False:
            if first and self._omits_first_name(first - 1):
                short = lines[first - 1]
                return lines[: first - 1], replace(short, cells=["", *short.cells])
            for index in self._candidates(first):
                header = self._uncommented(lines[index])
                droppable = not any(self._is_record(above) for above in range(index))
                if droppable and self._verdict(header.cells, max(index, first - 1) + 1):
                    return lines[:index], header
        titles = next((i for i in range(first) if not self._is_title(i)), first)
        top = lines[titles]
        if wanted and not top.cells:
            raise ManifestError(f"{self._sample.name}: the header's quotes are not closed.")
        if wanted:
            return lines[:titles], top
        # Where the fields are named already, a first row that may be a record is one.
        numbered = all(re.fullmatch(r"f\d+", name) for name in self._expected)
        unnamed = not self._options.fields and not (self._expected and numbered)
        if wanted is None and unnamed and self._verdict(top.cells, titles + 1) is None:
            raise ManifestError(
                f"{self._sample.name}: cannot tell whether {top.text[:80]!r} is a header or a "
                "record. Pass --header or --no-header."
            )
        return lines[:titles], None

    def _candidates(self, first: int) -> list[int]:
        """Where a header may be, the likeliest first."""
        lines, places = self._lines, [first]
        if first + 2 < len(lines) and len(lines[first + 1].cells) == self._width:
            upper, lower = (share(map(looks.is_field_name, x.cells)) for x in lines[first:][:2])
            grouping = upper < lower or "" in lines[first].cells[1:]
            if (
                grouping
                and lower > 0.5
                and self._votes(lines[first + 1].cells, first + 2)["header"]
            ):
                places.insert(0, first + 1)  # A spreadsheet's row of groups is above it.
        for index in reversed(range(first)):
            cells = self._uncommented(lines[index]).cells
            if lines[index].text.startswith("#"):
                named = len(cells) == self._width and all(map(looks.could_be_name, cells))
                if named and index == first - 1 and any(map(looks.is_field_name, cells)):
                    places.append(index)
            elif len(cells) > 1 and share(map(looks.is_field_name, cells)) > 0.5:
                places.append(index)  # The rows do not match it, which is for them to report.
        return places

    def _omits_first_name(self, index: int) -> bool:
        """Whether a line names all columns but the first: CelebA's paths, or R's row numbers."""
        line, below = self._lines[index], self._lines[index + 1 :]
        if len(line.cells) != self._width - 1 or any(map(self._is_record, range(index))):
            return False
        spaced = self._spaced and not line.text.startswith("#")
        if spaced and names_over_numbers(line.cells, [x.cells for x in below]):
            return True
        numbered = all(x.text.startswith(f'"{n}"') for n, x in enumerate(below[:3], 1))
        return numbered and line.text[0] == '"' and all(map(looks.could_be_name, line.cells))

    def _uncommented(self, line: Line) -> Line:
        if not line.cells or not re.match(r"#+ *\w", line.cells[0]):
            return line
        return replace(line, cells=[line.cells[0].lstrip("# "), *line.cells[1:]])

    def _is_full(self, index: int) -> bool:
        """Whether a line is as wide as a record, and is no comment or padded title."""
        line = self._lines[index]
        if len(line.cells) != self._width:
            return False
        if line.text.startswith("#") and line.cells[0] != "#":
            return not line.text.startswith(("# ", "##")) and not self._names_below(index)
        if line.text.startswith("# "):
            return False
        if self._width == 1 or any(line.cells[1:]):
            return True
        return not self._names_below(index, 1) and not self._is_heading(index)

    def _is_heading(self, index: int) -> bool:
        """Whether a line is a phrase on its own, above rows that begin with a path or an id."""
        first, *others = self._lines[index].cells or [""]
        if any(others) or " " not in first or look(first) != "text":
            return False
        if len(others) == 1 and any(x.start == self._lines[index].end for x in self._lines):
            return False  # With no gap under it, it may be a record that lacks its one value.
        below = [line.cells[0] for line in self._lines[index + 1 :] if line.cells]
        return share(map(looks.is_key, below)) > 0.9 and not looks.is_key(first.split()[0])

    def _names_below(self, index: int, nearest: int = 0) -> bool:
        """Whether this line (unless `nearest` is 1) or one of the next is a header."""
        places = range(index + nearest, min(index + 4, len(self._lines)))
        cells = {place: self._uncommented(self._lines[place]).cells for place in places}
        return any(
            len(row) == self._width
            and any(map(looks.is_field_name, row))
            and self._verdict(row, i + 1)
            for i, row in cells.items()
        )

    def _is_record(self, index: int) -> bool:
        line = self._lines[index]
        if line.text.startswith("# ") and len(line.cells) != self._width:
            return False
        filled = [cell for cell in line.cells if cell]
        if len(filled) == 1 and " " in filled[0]:
            return False
        votes = self._votes(line.cells, index + 1)
        return bool(votes["file"]) or (
            len(filled) == self._width
            and votes["data"] > votes["header"] + votes["known"]
            and not line.text.startswith("# ")
        )

    def _is_title(self, index: int) -> bool:
        """Whether a line above headerless records is safely not one of them."""
        line = self._lines[index]
        if self._is_record(index):
            return False
        if line.text.startswith("#"):
            votes = self._votes(line.cells, index + 1)
            return len(line.cells) != self._width or votes["data"] <= votes["header"]
        alone = not any(line.cells[1:]) and not looks.is_field_name(line.text)
        return (
            bool(self._options.header and alone)
            or self._is_heading(index)
            or self._is_preamble(index)
        )

    def _is_preamble(self, index: int) -> bool:
        """Whether a line is a count, or the folder that the paths below are in, as in fairseq."""
        line = self._lines[index]
        if index or len(line.cells) != 1 or look(line.text) == "file":
            return False
        paths = [x.cells[0] for x in self._lines[1:] if x.cells]
        if share(map(looks.has_extension, paths)) <= 0.9:
            return False
        relative = not any(_FOLDER.match(path.removeprefix("./")) for path in paths)
        return line.text.isdecimal() or (relative and bool(_FOLDER.match(line.text)))

    def _verdict(self, cells: list[str], below: int) -> bool | None:
        """Whether `cells` name the columns of the lines from `below` on. None if unclear."""
        names = [cell.strip() for cell in cells]
        if sorted(name.lower() for name in names) == sorted(n.lower() for n in self._expected):
            return bool(names)
        votes = self._votes(names, below)
        header, known, data = votes["header"], votes["known"], votes["data"]
        numbers = list(map(str, range(len(names))))
        table = len(names) > 1 or self._sample.tabular
        if table and (names == ["", *numbers[:-1]] or (names == numbers and votes["odd"])):
            return True  # pandas numbers the columns that have no names.
        if votes["file"] or not names:
            return False
        if data:
            if 2 * known > len(names) or min(header, known) >= data or header > 2 * data:
                return True
            if header and known and data == votes["over numbers"]:
                return True  # As in `label,1x1,1x2`.
            return None if header or known > data or (known and len(names) > 2) else False
        if self._options.fields and not header and known < len(names):
            return False
        if known and not table and not header and not self._names_a_list(names[0], below):
            return None
        lettered = len(names) > 1 and names == list(string.ascii_lowercase[: len(names)])
        if header or 2 * known > len(names) or votes["known over sentences"] or lettered:
            return True
        return None if len(names) > 1 or (self._sample.tabular and " " not in names[0]) else False

    def _names_a_list(self, name: str, below: int) -> bool:
        """Whether a familiar word is over phrases. Among words, `video` may be a class."""
        values = [line.text for line in self._lines[below:][:60]]
        return " " not in name and share(" " in x or not x.isascii() for x in values) > 0.5

    def _votes(self, cells: list[str], below: int) -> Counter[str]:
        """What each cell says, by how it compares with the column under it."""
        lines = [x for x in self._lines[below:][:60] if not x.text.startswith(("\ufeff", "# "))]
        rows = [x.cells for x in lines if len(x.cells) >= len(cells)]
        if len(cells) > 1 or any(map(looks.is_field_name, cells)):
            rows = [row for row in rows if row != cells]  # Joined files repeat their header.
        votes = Counter[str]()
        for index, cell in enumerate(cells):
            column = [row[index] for row in rows if look(row[index]) != "empty"]
            votes.update(_cell_votes(cell.strip(), column))
        return votes


def _cell_votes(cell: str, column: list[str]) -> list[str]:
    own, others = look(cell), Counter(map(look, column))
    if own == "empty":
        return []
    if own == "file":
        return ["file"] if others["file"] or not column or " " not in cell else ["data"]
    if own in ("number", "bool"):
        return ["data"] if others[own] or not column else ["data", "odd"]
    known = looks.is_field_name(cell)
    votes = ["known"] * known
    typed = others["number"] + others["bool"] + others["file"]
    if column and typed >= 0.8 * len(column):
        if own == "text" or looks.could_be_name(cell):
            return [*votes, "header"]
        return ["data", "over numbers"] if others["number"] == len(column) else ["data"]
    if cell in column or not looks.could_be_name(cell):
        return ["data"]
    if own == "code" and not known:
        return ["data"] if others["code"] else []
    if column and typed + others["code"] >= 0.8 * len(column):
        # An id of random letters may happen to lack a digit, but it is as long as the others.
        like_ids = len(cell) >= 8 and share(len(value) == len(cell) for value in column) > 0.9
        return [*votes, "header"] if known else ["data"] * like_ids
    sentences = share(value.count(" ") > 1 for value in column) > 0.5
    if sentences and not known and " " in cell:
        return ["data"]
    return [*votes, "known over sentences"] if known and sentences else votes
