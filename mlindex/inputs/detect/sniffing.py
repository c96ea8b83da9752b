"""Telling the dialect of delimited text from its first lines."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, replace

from mlindex.errors import ManifestError
from mlindex.inputs.base.dialect import SCEPTER_DELIMITER, Dialect, quoting_in_doubt, quoting_wins
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.detect import looks
from mlindex.inputs.detect.looks import share
from mlindex.wording import option

_MOST_ROWS = 300
# NIST's formats and CMUdict have the semicolons, and MATLAB and lists of edges the percent sign.
_COMMENT = re.compile(r"(?:#|%|;;;?)(?: |$)")
# Under a header, as in Markdown's `|---|:-:|` or `---- ---`. A lone dash may be a value.
_RULE = re.compile(r"(?=\|.*-|[ :]*---+[ :|]+-)[-|: ]+")

_RARE_IN_TEXT = (SCEPTER_DELIMITER, "\t", "\x01", "\x1f")
_CANDIDATES = (*_RARE_IN_TEXT, "|||", "|", ";", ",", "::")
_OPEN_BRACKET = re.compile(r"(?:[(\[{]|<\w)[^)\]}>]*$")


@dataclass(frozen=True)
class Line:
    """A row of the sample that is not blank. Broken quoting leaves it without cells.

    `mark` is what it begins with, if that may make it a comment.
    """

    start: int
    end: int
    text: str
    cells: list[str]
    mark: str

    @property
    def is_comment(self) -> bool:
        return bool(self.mark and _COMMENT.match(self.text))

    @property
    def is_rule(self) -> bool:
        return bool(_RULE.fullmatch(self.text))


@dataclass(frozen=True)
class Sample:
    """The whole lines that begin a file. `tabular` says that it is named .csv or .tsv."""

    name: str
    data: bytes
    complete: bool
    tabular: bool


class Trial:
    """The sample as one dialect reads it. `body` is its `lines` without comments and rules."""

    def __init__(self, sample: Sample, dialect: Dialect) -> None:
        self.dialect, self.tally, self.lines = dialect, Counter[str](), list[Line]()
        rows = dialect.rows(sample.data, len(sample.data), sample.complete)
        taken = list(itertools.islice((row for row in rows if row.cells != []), _MOST_ROWS))
        for row in taken:
            if row.cells is None or row.quoted or any(row.cells):
                text = sample.data[row.start : row.end].decode(errors="replace").rstrip("\r\n")
                cells = [cell.decode(errors="replace") for cell in row.cells or ()]
                self.lines.append(
                    Line(row.start, row.end, text, cells, _mark(text, cells, dialect))
                )
        body = list(itertools.dropwhile(lambda line: line.mark, self.lines))
        if len(body) < len(self.lines):
            body = [line for line in body if not line.is_comment]
        self.body = [line for line in body if not line.is_rule] or self.lines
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


def _mark(text: str, cells: list[str], dialect: Dialect) -> str:
    if text.startswith("%"):  # `% correct,path` is a header.
        return "%" if len(cells) == 1 or dialect.delimiter == " " else ""
    return "#" if text.startswith("#") else ";;" if _COMMENT.match(text) else ""


def sniff(sample: Sample, options: InputOptions) -> Trial:
    """Choose the dialect. Its `width` is set only where overflow needs it."""
    if options.delimiter == " ":
        return _spaced(sample, options)
    if options.delimiter is not None:
        return _trial(sample, "" if options.delimiter == "none" else options.delimiter, options)
    trials = [_trial(sample, d, options) for d in _CANDIDATES if d.encode() in sample.data]
    trials = [trial for trial in trials if _delimits(trial, sample)]
    trials = [trial for trial in trials if not any(_is_part(trial, other) for other in trials)]
    trials.sort(key=_merit, reverse=True)
    best = trials[0] if trials else None
    if _keys_then_spaces(sample, options, best):
        return _spaced(sample, options)
    if best is None:
        return _trial(sample, "", options)
    if len(trials) > 1 and _merit(best) == _merit(trials[1]):
        first, second = (trial.dialect.delimiter for trial in trials[:2])
        doubt = f"both {first!r} and {second!r} could be the delimiter"
        raise _ambiguous(sample, doubt, first, second)
    return best


def _trial(sample: Sample, delimiter: str, options: InputOptions) -> Trial:
    """The best reading with one delimiter: with or without quoting, padded or not."""
    trial = _quoting(sample, Dialect(delimiter, quoting=True), options)
    spaced = f"{delimiter} "
    if delimiter.strip() in ("", SCEPTER_DELIMITER) or spaced.encode() not in sample.data:
        return trial
    if is_plain_list(options) or is_literal(options):
        return trial
    begins_so = any(cell.startswith(" ") for line in trial.split[:1] for cell in line.cells[1:])
    if not begins_so and not re.search(re.escape(spaced.encode()) + b' *"', sample.data):
        return trial
    padded = _quoting(sample, Dialect(delimiter, quoting=True, padded=True), options)
    quotes_after_spaces = (
        padded.dialect.quoting
        and padded.tally["quoted"] > trial.tally["quoted"]
        and not padded.tally["against"]
        and padded.tally["bad"] <= trial.tally["bad"]
    )
    tight = [sum(cell[:1] not in " " for cell in line.cells[1:]) for line in trial.split]
    always = begins_so and sum(tight) <= trial.tally["quoted"]
    return padded if quotes_after_spaces or always else trial


def is_plain_list(options: InputOptions) -> bool:
    """Whether the last field takes the rest of the line."""
    return options.quoting == "none" and options.fields is not None


def is_literal(options: InputOptions) -> bool:
    """Whether the user has left nothing to detect, so that every row is a record."""
    return None not in (options.delimiter, options.header, options.quoting)


def _quoting(sample: Sample, dialect: Dialect, options: InputOptions) -> Trial:
    if options.quoting:
        return Trial(sample, replace(dialect, quoting=options.quoting == "csv"))
    quoted = Trial(sample, dialect)
    if not dialect.delimiter and not sample.tabular and not quoted.tally["needed"]:
        return Trial(sample, replace(dialect, quoting=False))  # A list has nothing to quote.
    if quoted.lines and not quoting_in_doubt(dialect, quoted.tally):
        return quoted
    plain = Trial(sample, replace(dialect, quoting=False))
    if quoted.lines and (quoted.width > 1 or plain.width == 1 or quoted.tally["needed"]):
        return plain if quoting_wins(dialect, quoted.tally, plain.tally) is False else quoted
    return plain


def _delimits(trial: Trial, sample: Sample) -> bool:
    """Whether a character separates fields, rather than occurring in them."""
    delimiter, split = trial.dialect.delimiter, trial.split
    if not split:
        return False
    if delimiter == "|||" and "|" in trial.body[0].text.replace(delimiter, ""):
        return False  # Empty cells between bars.
    if trial.named and (split[0] is trial.body[0] or trial.width > 1):
        return True
    if 2 * len(split) < len(trial.body):
        return trial.paths_first and delimiter in _RARE_IN_TEXT
    if delimiter in _RARE_IN_TEXT or trial.paths_first:
        return True
    if share(_OPEN_BRACKET.search(line.cells[0]) for line in split) > 0.9:
        return False  # As in the prompt `a {red|blue} car`.
    if not any(cell.strip() for line in split for cell in line.cells[1:]):
        return sample.tabular  # Kaldi's commands end with a bar.
    if all(looks.URL.fullmatch(line.text) for line in split):
        return _delimits_urls(trial, sample)
    regular = len(split) > 0.9 * len(trial.body) and trial.regular
    if trial.tally["needed"] or share(looks.is_key(line.cells[0]) for line in split) > 0.9:
        whole_paths = all(looks.has_extension(line.text) for line in trial.body[1:])
        return regular or not whole_paths or len(split) == len(trial.body)
    if delimiter != "|" and share(f"{delimiter} " in line.text for line in split) > 0.9:
        # Punctuation, unless it is too regular or some column is not made of words.
        typed = share(any(map(looks.is_key, line.cells[1:])) for line in split) > 0.9
        phrases = share(" " in line.cells[0] for line in split) > 0.5
        return typed or (regular and (sample.tabular or not phrases))
    return delimiter != "::" or regular


def _is_part(short: Trial, long: Trial) -> bool:
    """Whether a delimiter is only seen as part of another: `;` of `#;#`, or `|` of `|||`."""
    part, whole = short.dialect.delimiter, long.dialect.delimiter
    inside = part != whole and part in whole and not short.named
    return inside and share(part not in line.cells[0] for line in long.split) > 0.5


def _delimits_urls(trial: Trial, sample: Sample) -> bool:
    """Lines that are each one valid URL, and whose first cell is not a whole file name."""
    later = [cell for line in trial.split for cell in line.cells[1:]]
    if share(any(map(looks.URL.fullmatch, line.cells[1:])) for line in trial.split) == 1:
        return trial.regular
    goes_on = any(re.search(r"[/&=]", cell) or looks.has_extension(cell) for cell in later)
    if goes_on or len(trial.split) < len(trial.body) or trial.regularity < 0.9:
        return False
    if not sample.tabular:
        delimiter = trial.dialect.delimiter
        raise _ambiguous(sample, f"{delimiter!r} could be a delimiter or part of a URL", delimiter)
    return True


def _merit(trial: Trial) -> tuple[object, ...]:
    """The signs that a delimiter is the right one, the strongest first."""
    delimiter, split = trial.dialect.delimiter, trial.split
    others = set("|;,\t") - set(delimiter)

    def is_value(cell: str) -> bool:
        decimal = delimiter == ";" and looks.look(cell) == "number"
        return decimal or (looks.is_key(cell) and others.isdisjoint(cell))

    return (
        trial.named,
        bool(trial.tally["quoted"]) and not trial.tally["against"] and trial.regularity == 1,
        delimiter in _RARE_IN_TEXT and trial.regular and len(split) > 2,
        round(len(split) / len(trial.body) + trial.regularity, 2),
        -trial.tally["against"],
        round(share(is_value(line.cells[0]) for line in split), 1),
        round(share(is_value(cell) for line in split for cell in line.cells[1:]), 1),
        not any(f"{delimiter} " in line.text for line in split),
        delimiter in _RARE_IN_TEXT,
    )


def _keys_then_spaces(sample: Sample, options: InputOptions, rival: Trial | None) -> bool:
    """Whether lines are a path or an id, a space and more."""
    if rival and (rival.named or rival.dialect.delimiter in _RARE_IN_TEXT):
        return False
    trial = _words(sample, options)
    header, rows = _under_header(trial)
    split = [row for row in rows if len(row) > 1]
    if not split or 2 * len(split) < len(rows) or len(header) == 1:
        return False
    if rival:
        delimiter = rival.dialect.delimiter
        touches = any(row[0].endswith(delimiter) or row[1].startswith(delimiter) for row in split)
        if touches or share(delimiter in row[0] for row in split) > 0.5:
            return False
    if share(looks.look(row[0]) == "file" for row in split) > 0.9:
        return True
    if rival and rival.regular and (sample.tabular or not rival.dialect.padded):
        return False
    if _paths_and_labels(split):
        return True
    if share(looks.is_key(row[0]) for row in rows) <= 0.9:
        return False
    if share(looks.has_extension(row[-1]) for row in rows) <= 0.9:
        if _counts_and_words(rows):
            raise _ambiguous(sample, "each line's number could be a field or part of it", "space")
        return not (rival and rival.regular and rival.paths_first)
    # Either `id path`, or paths with spaces in them.
    if any("/" in row[0] or "\\" in row[0] for row in rows) or len(split) < len(rows):
        return False
    if all("/" in row[1] or looks.look(row[0]) == "number" for row in split):
        return True
    if any(len(row) > 2 for row in split) and trial.regularity < 1:
        return False
    raise _ambiguous(sample, "a space could be the delimiter or part of a file's name", "space")


def _under_header(trial: Trial) -> tuple[list[str], list[list[str]]]:
    """A row of names near the top, if there is one, and the rows after it."""
    rows = [line.cells for line in trial.body]
    for index, row in enumerate(rows[:-1][:3]):
        below, familiar = rows[index + 1 :], all(map(looks.is_field_name, row))
        if names := row if familiar else names_over_numbers(row, below):
            return names, below
    return [], rows


def names_over_numbers(row: list[str], below: list[list[str]]) -> list[str]:
    """`row` as the header of rows of a path and numbers, or []. The path may have no name."""
    if len(row) < 2 or not below or not {"number", "file"}.isdisjoint(map(looks.look, row)):
        return []
    names = ["", *row] if len(below[0]) == len(row) + 1 else row
    expected = ["file", *["number"] * (len(names) - 1)]
    fits = share(list(map(looks.look, cells)) == expected for cells in below[:20])
    return names if fits > 0.9 else []


def _counts_and_words(rows: list[list[str]]) -> bool:
    """Whether rows are like `3 dogs on a beach`: small numbers, not in order, before phrases."""
    if not all(re.fullmatch(r"[1-9]\d?", row[0]) for row in rows):
        return False
    numbers = [int(row[0]) for row in rows]
    phrases = share(len(row) > 2 and not any(map(looks.is_key, row[1:])) for row in rows)
    return phrases > 0.9 and numbers != sorted(set(numbers))


def _paths_and_labels(rows: list[list[str]]) -> bool:
    """Whether rows of words are `path label`, where a path may have spaces."""

    def fits(row: list[str]) -> bool:
        paths = [looks.has_extension(word) for word in row[:-1]]
        return paths[-1:] == [True] and sum(paths) == 1

    whole_numbers = share(re.fullmatch(r"-?\d+", row[-1]) for row in rows) > 0.9
    spaced_paths = any(len(row) > 2 and fits(row) and row[-1].isalnum() for row in rows)
    leading_ids = all(len(row) > 2 and looks.is_key(row[0]) and "/" not in row[0] for row in rows)
    return share(map(fits, rows)) > 0.9 and (whole_numbers or spaced_paths) and not leading_ids


def _words(sample: Sample, options: InputOptions) -> Trial:
    """Lines split at every space. Quotes enclose values only if that makes all rows alike."""
    trial = _quoting(sample, Dialect(" ", quoting=True), options)
    consistent = trial.tally["quoted"] and not trial.tally["against"] and trial.regularity == 1
    return trial if options.quoting or consistent else Trial(sample, Dialect(" ", quoting=False))


def _spaced(sample: Sample, options: InputOptions) -> Trial:
    """Lines split at spaces: a table, `path label` or `key the rest of the line`."""
    trial = _words(sample, options)
    if trial.dialect.quoting:
        return trial
    header, rows = _under_header(trial)
    width = len(options.fields or header) or None
    if width in (None, 2) and not is_plain_list(options) and _paths_and_labels(rows):
        return Trial(sample, replace(trial.dialect, overflow="path", width=2))
    regular = [row for row in rows if len(row) == trial.width]
    wordy = [share(map(looks.is_key, column)) < 0.9 for column in zip(*regular, strict=True)]
    typed = len(regular) > 0.9 * len(rows) and 2 * sum(wordy[1:]) < trial.width
    tabular = trial.width > 2 and (typed or (wordy[:1] == [True] and are_columns(rows)))
    if tabular and width in (None, trial.width) and not is_plain_list(options):
        return trial
    return Trial(sample, replace(trial.dialect, overflow="last", width=width or 2))


def are_columns(rows: list[list[str]]) -> bool:
    """Whether rows of words are like `apple 12`: as many in each, and some are numbers or tags."""
    regular = [row for row in rows if len(row) == len(rows[-1])]
    if len(regular) < 2 or sum(map(len, regular)) < 6 or len(regular) <= 0.9 * len(rows):
        return False
    columns = list(zip(*regular, strict=True))[1:]
    return any(all(looks.look(x) == "number" or x.isupper() for x in some) for some in columns)


def _ambiguous(sample: Sample, doubt: str, *delimiters: str) -> ManifestError:
    choices = " or ".join(option("delimiter", "tab" if d == "\t" else d) for d in delimiters)
    return ManifestError(
        f"{sample.name}: {doubt}. Pass {choices}, or {option('delimiter', 'none')} to read each "
        "line as one value."
    )
