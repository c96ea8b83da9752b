"""Which lines at the top of delimited text are titles, and which one is its header."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlindex.errors import ManifestError
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.detect import looks
from mlindex.inputs.detect.looks import look, share
from mlindex.inputs.detect.sniffing import Line, Sample, Trial, is_literal, names_over_numbers
from mlindex.wording import spelled

_MOST_TITLES = 30
_RELATIVE = re.compile(r"\S+[./\\]\w\S*")
_ROOTED = re.compile(r"(?:~|\.\.?|[A-Za-z]:|\w+:/)?[/\\]")


def find_header(
    trial: Trial, sample: Sample, options: InputOptions, expected: Sequence[str]
) -> tuple[list[Line], Line | None]:
    """The lines to skip, and the header under them if there is one."""
    lines, width = trial.lines, trial.dialect.width or trial.width
    if not lines or is_literal(options):
        return [], lines[0] if lines and options.header else None
    preamble = lines[:1] if _is_preamble(lines, width, options) else []
    lines = lines[len(preamble) :]
    lines[:_MOST_TITLES] = [_aligned(line, lines, width) for line in lines[:_MOST_TITLES]]
    lines = _with_percent_as_text(lines, width)
    spaced = trial.dialect.delimiter == " "
    titles, header = _Top(lines, width, spaced, sample, options, options.fields or expected).find()
    return [*preamble, *titles], header


def _is_preamble(lines: Sequence[Line], width: int, options: InputOptions) -> bool:
    """Whether the first line is a count, or the folder that the paths below are in (fairseq)."""
    first, paths = lines[0].text.strip(), [line.cells[0] for line in lines[1:] if line.cells]
    if len(lines[0].cells) != 1 or looks.has_known_extension(first):
        return False
    of_files = share(map(looks.has_extension, paths)) > 0.9
    if first.isdecimal():  # pandas calls a lone column without a name `0`.
        return of_files and (width > 1 or (first != "0" and not options.header))
    if any(_ROOTED.match(path.removeprefix("./")) for path in paths):
        return False
    if _ROOTED.match(first) or first == "." or (of_files and first.endswith(("/", "\\"))):
        return of_files or share(map(_RELATIVE.fullmatch, paths)) > 0.9
    # A relative folder, unless it is like the paths below and has only lost its extension.
    top, slash, _ = first.partition("/")
    is_path = of_files and bool(slash) and " " not in first and not looks.has_extension(first)
    return is_path and not options.header and not any(p.startswith(f"{top}/") for p in paths)


def _with_percent_as_text(lines: list[Line], width: int) -> list[Line]:
    """Among words or phrases, `% of people` and the token `%` are records, and not comments."""
    firsts = [line.cells[0] for line in lines if line.cells and not line.mark]
    # Over a lone column of numbers, it may be their name.
    keys = (looks.is_key(cell) and (width > 1 or look(cell) != "number") for cell in firsts)
    if share(keys) > 0.5 or any(map(looks.is_field_name, firsts[:1])):
        return lines
    return [replace(x, mark="") if (x.mark, len(x.cells)) == ("%", width) else x for x in lines]


def _aligned(line: Line, lines: Sequence[Line], width: int) -> Line:
    """A line of names with the rows' width, if only trailing delimiters set it apart."""
    count = len(line.cells)
    if count > width and not any(line.cells[width:]):
        firsts = (other.cells[0] for other in lines if len(other.cells) == count and other != line)
        # If some records are as wide, the rows are ragged, and the header is right as it is.
        return line if any(map(looks.is_key, firsts)) else replace(line, cells=line.cells[:width])
    if 1 < count < width and all(map(looks.could_be_name, line.cells)):
        unused = not any(cell.strip() for other in lines for cell in other.cells[count:])
        return replace(line, cells=line.cells + [""] * (width - count)) if unused else line
    return line


@dataclass(frozen=True)
class _Top:
    """The top of a file: titles and comments, then perhaps a header, then records."""

    lines: list[Line]
    width: int
    spaced: bool
    sample: Sample
    options: InputOptions
    expected: Sequence[str]

    def find(self) -> tuple[list[Line], Line | None]:
        lines, wanted = self.lines, self.options.header
        first = next((i for i in range(min(len(lines), _MOST_TITLES)) if self._is_full(i)), 0)
        if wanted is not False:
            if self.width > 1 and any(line.is_rule for line in lines[first + 1 : first + 2]):
                return lines[:first], lines[first]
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
            raise ManifestError(f"{self.sample.name}: the header's quotes are not closed.")
        if wanted:
            return lines[:titles], top
        # Where the fields are named already, a first row that may be a record is one.
        numbered = all(re.fullmatch(r"f\d+", name) for name in self.expected)
        unnamed = not self.options.fields and not (self.expected and numbered)
        verdict = self._verdict(top.cells, titles + 1) if wanted is None and unnamed else False
        uneven = len(top.cells) != self.width
        if verdict and uneven and self.options.ragged:
            return lines[:titles], top
        if verdict is None or (verdict and uneven and self.options.on_error == "fail"):
            ragged = any(len(line.cells) != len(top.cells) for line in lines[titles:])
            also = {"ragged": True} if ragged and not self.options.ragged else {}
            raise ManifestError(
                f"{self.sample.name}: cannot tell whether {top.text[:80]!r} is a header or a "
                f"record. Pass {spelled(header=True, **also)} or {spelled(header=False, **also)}."
            )
        return lines[:titles], None

    def _candidates(self, first: int) -> list[int]:
        """Where a header may be, the likeliest first."""
        lines, places = self.lines, [first]
        if first + 2 < len(lines) and len(lines[first + 1].cells) == self.width:
            upper, lower = (share(map(looks.is_field_name, x.cells)) for x in lines[first:][:2])
            grouping = upper < lower or "" in lines[first].cells[1:]
            votes = self._votes(lines[first + 1].cells, first + 2)
            if grouping and lower > 0.5 and votes["header"]:
                places.insert(0, first + 1)  # A spreadsheet's row of groups is above it.
        for index in reversed(range(first)):
            cells = self._uncommented(lines[index]).cells
            if lines[index].mark:
                named = len(cells) == self.width and all(map(looks.could_be_name, cells))
                if named and index == first - 1 and any(map(looks.is_field_name, cells)):
                    places.append(index)
            elif len(cells) > 1 and share(map(looks.is_field_name, cells)) > 0.5:
                places.append(index)  # If the rows have another width, they will be bad rows.
        return places

    def _omits_first_name(self, index: int) -> bool:
        """Whether a line names all columns but the first: CelebA's paths, or R's row numbers."""
        line, below = self.lines[index], self.lines[index + 1 :]
        if len(line.cells) != self.width - 1 or any(map(self._is_record, range(index))):
            return False
        spaced = self.spaced and not line.mark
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
        line = self.lines[index]
        if len(line.cells) != self.width or line.is_comment:
            return False
        if line.mark and line.cells[0] != line.mark:
            return not line.text.startswith(2 * line.mark) and not self._names_below(index)
        if self.width == 1 or any(line.cells[1:]):
            return True
        return not self._names_below(index, 1) and not self._is_heading(index)

    def _is_heading(self, index: int) -> bool:
        """Whether a line is a phrase on its own, above rows that begin with a path or an id."""
        first, *others = self.lines[index].cells or [""]
        if any(others) or " " not in first or look(first) != "text":
            return False
        if len(others) == 1 and any(x.start == self.lines[index].end for x in self.lines):
            return False  # With no gap under it, it may be a record that lacks its one value.
        below = [line.cells[0] for line in self.lines[index + 1 :] if line.cells]
        return share(map(looks.is_key, below)) > 0.9 and not looks.is_key(first.split()[0])

    def _names_below(self, index: int, nearest: int = 0) -> bool:
        """Whether this line (unless `nearest` is 1) or one of the next is a header."""
        places = range(index + nearest, min(index + 4, len(self.lines)))
        cells = {place: self._uncommented(self.lines[place]).cells for place in places}
        return any(
            len(row) == self.width
            and any(map(looks.is_field_name, row))
            and self._verdict(row, i + 1)
            for i, row in cells.items()
        )

    def _is_record(self, index: int) -> bool:
        line = self.lines[index]
        filled = [cell for cell in line.cells if cell]
        if len(filled) == 1 and " " in filled[0]:
            return False
        votes = self._votes(line.cells, index + 1)
        if line.is_comment:
            return len(line.cells) == self.width and bool(votes["file"])
        like_data = len(filled) == self.width and votes["data"] > votes["header"] + votes["known"]
        return like_data or bool(votes["file"])

    def _is_title(self, index: int) -> bool:
        """Whether a line above headerless records is safely not one of them."""
        line = self.lines[index]
        if self._is_record(index):
            return False
        if line.mark:
            votes = self._votes(line.cells, index + 1)
            unlike = len(line.cells) != self.width or votes["data"] <= votes["header"]
            # Names begin with neither of the other marks, so the votes say nothing of those.
            return unlike or (line.mark != "#" and (self.spaced or self.width == 1))
        alone = not any(line.cells[1:]) and not looks.is_field_name(line.text)
        return bool(self.options.header and alone) or self._is_heading(index)

    def _verdict(self, cells: list[str], below: int) -> bool | None:
        """Whether `cells` name the columns of the lines from `below` on. None if unclear."""
        names = [cell.strip() for cell in cells]
        if sorted(name.lower() for name in names) == sorted(n.lower() for n in self.expected):
            return bool(names)
        votes = self._votes(names, below)
        header, known, data = votes["header"], votes["known"], votes["data"]
        numbers = list(map(str, range(len(names))))
        table = len(names) > 1 or self.sample.tabular
        if table and (names == ["", *numbers[:-1]] or (names == numbers and votes["odd"])):
            return True  # pandas numbers the columns that have no names.
        if votes["file"] or not names:
            return False
        if data:
            # Beside real names, `1x1` over numbers is one too.
            against = data - votes["over numbers"] if header and known else data
            if 2 * known > len(names) or min(header, known) >= against or header > 2 * data:
                return True
            return None if header or known > data or (known and len(names) > 2) else False
        if self.options.fields and not header and known < len(names):
            return False
        if known and not table and not header and not self._names_a_list(names[0], below):
            return None
        lettered = len(names) > 1 and names == list(string.ascii_lowercase[: len(names)])
        if header or 2 * known > len(names) or votes["known over sentences"] or lettered:
            return True
        if len(names) > 1:
            return None
        # A lone word may be a name that is not familiar, if all that follows is phrases.
        phrases = [" " in line.text for line in self.lines[below:][:60]]
        unlike = self.sample.tabular or (len(phrases) >= 5 and all(phrases))
        return None if unlike and " " not in names[0] else False

    def _names_a_list(self, name: str, below: int) -> bool:
        """Whether a familiar word is over phrases. Among words, `video` may be a class."""
        values = [line.text for line in self.lines[below:][:60]]
        return " " not in name and share(" " in x or not x.isascii() for x in values) > 0.5

    def _votes(self, cells: list[str], below: int) -> Counter[str]:
        """What each cell says, by how it compares with the column under it."""
        lines = [x for x in self.lines[below:][:60] if not x.is_comment and x.text[:1] != "\ufeff"]
        rows = [x.cells for x in lines if len(x.cells) >= len(cells)]
        if len(cells) > 1 or any(map(looks.is_field_name, cells)):
            rows = [row for row in rows if row != cells]  # Joined files repeat their header.
        votes = Counter[str]()
        for index, cell in enumerate(cells):
            column = [row[index] for row in rows if look(row[index]) != "empty"]
            votes.update(_cell_votes(cell.strip(), column))
        return votes


def _cell_votes(cell: str, column: list[str]) -> list[str]:
    """What a cell suggests, above the cells of `column`.

    "header": it is a name, and they are numbers, files or ids. "data": it is like them, or no name.
    "file": it is a path, which no header has. "known": it is a familiar name. The other votes
    qualify these.
    """
    own, others = look(cell), Counter(map(look, column))
    if own == "empty":
        return []
    if own == "file":
        return ["file"] if others["file"] or not column or " " not in cell else ["data"]
    if own in ("number", "bool"):
        return ["data"] if others[own] or not column else ["data", "odd"]
    if others["file"] and looks.mark_after_file(cell.partition(" ")[0] + " "):
        return ["data"]  # A path, followed by what the others lack.
    known = looks.is_field_name(cell)
    votes = ["known"] if known else []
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
        return [*votes, "header"] if known else ["data"] if like_ids else []
    sentences = share(value.count(" ") > 1 for value in column) > 0.5
    if sentences and not known and " " in cell:
        return ["data"]
    return [*votes, "known over sentences"] if known and sentences else votes
