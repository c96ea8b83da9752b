"""The types of delimited text: what all of a column's cells allow, and their conversion."""

import contextlib
import enum
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.index.arrays import bool_array, offsets_of

ARROW_TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
    "bool": pa.bool_(),
    "json": pa.json_(),
}
EXACT_IN_FLOAT = 2**53
# A year, a month and a number, which has had five digits since 2015.
ARXIV_ID = r"1[0-4](?:0[1-9]|1[0-2])\.[0-9]{4}|(?:1[5-9]|[23][0-9])(?:0[1-9]|1[0-2])\.[0-9]{5}"


class Seen(enum.Flag):
    """The sorts of cell that a column holds, beside empty ones. The oddest come last."""

    NOTHING = 0
    INT = enum.auto()
    MISSING = enum.auto()  # NA or null: no value among numbers, and otherwise text.
    LONG = enum.auto()  # A whole number that a float would round.
    ARXIV = enum.auto()  # 2101.10000: a paper's id, or among other numbers a decimal.
    DECIMAL = enum.auto()
    ROUND = enum.auto()  # 12.000: as the next, but whole either way.
    POINT_GROUP = enum.auto()  # 1.024: a decimal, or in some places thousands.
    COMMA_GROUP = enum.auto()  # 1,024: the same, the other way round.
    COMMA_DECIMAL = enum.auto()  # 0,5 or 1.024,5
    THOUSANDS = enum.auto()  # 1,024.5 or 1,048,576
    GROUPS = enum.auto()  # 1.048.576, or 1 024 with a space that does not break.
    FLOATISH = enum.auto()  # 1e5 or inf: a number only in the company of decimals.
    BOOL = enum.auto()
    TEXT = enum.auto()


_POINT_GROUPS = Seen.ROUND | Seen.POINT_GROUP
_SURE_DECIMALS = Seen.ARXIV | Seen.DECIMAL
_DECIMALS = _SURE_DECIMALS | _POINT_GROUPS
_COMMAS = Seen.COMMA_GROUP | Seen.COMMA_DECIMAL
_BESIDE_DECIMALS = Seen.INT | Seen.FLOATISH | Seen.MISSING
_SIGNS_OF_THOUSANDS = {",": _SURE_DECIMALS | Seen.THOUSANDS, ".": Seen.COMMA_DECIMAL | Seen.GROUPS}
NUMBERS = Seen.INT | _DECIMALS | _COMMAS | Seen.THOUSANDS | Seen.GROUPS

_WHOLE = r"(?:0|[1-9][0-9]{0,15})"
_LEAD = r"-?[1-9][0-9]{0,2}"
_POWER = r"(?:[0-2]?[0-9]{1,2}|30[0-7])"
_MISSING = r"(?i:na|n/a|#n/a|<na>|-?nan|null|none)|\\N"
_PATTERNS = {
    Seen.NOTHING: "",
    Seen.INT: r"0|-?[1-9][0-9]{0,14}",
    Seen.ROUND: rf"{_LEAD}\.000",
    Seen.POINT_GROUP: rf"{_LEAD}\.[0-9]{{3}}",
    Seen.ARXIV: ARXIV_ID,
    Seen.DECIMAL: rf"-?(?:{_WHOLE}?\.[0-9]+|[0-9](?:\.[0-9]+)?[eE][-+]{_POWER})"
    rf"|-?[0-9]\.[0-9]+[eE]{_POWER}|-?[0-9](?:\.[0-9]+)?[eE]-3[0-2][0-9]"
    r"|-?1(?:\.[0-7][0-9]*)?[eE]\+308",
    Seen.MISSING: _MISSING,
    Seen.FLOATISH: rf"-0|-?[0-9][eE]{_POWER}|-?{_WHOLE}\.|(?i:-?inf|-?infinity)",
    Seen.BOOL: "true|false|True|False|TRUE|FALSE",
    Seen.LONG: r"-?[1-9][0-9]{15,18}",
    Seen.COMMA_GROUP: rf"{_LEAD},[0-9]{{3}}",
    Seen.COMMA_DECIMAL: rf"-?{_WHOLE},[0-9]+(?:[eE][-+]{_POWER})?"
    rf"|{_LEAD}(?:\.[0-9]{{3}}){{1,4}},[0-9]+|{_LEAD}(?:[\xa0\x{{202f}}][0-9]{{3}}){{1,4}},[0-9]+",
    Seen.THOUSANDS: rf"{_LEAD}(?:,[0-9]{{3}})+(?:\.[0-9]+)?",
    Seen.GROUPS: rf"{_LEAD}(?:[\xa0\x{{202f}}][0-9]{{3}})+|{_LEAD}(?:\.[0-9]{{3}})+",
}
_USUAL = "|".join(_PATTERNS[sort] for sort in (Seen.NOTHING, Seen.INT, Seen.DECIMAL))
_BOOLS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_FORCED = {
    "int": r"[-+]?[0-9]{1,18}",
    "float": r"[-+]?(?:[0-9]{1,20}(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?",
    "bool": f"(?i:{'|'.join(_BOOLS)})",
}
_GROUPED = re.compile(
    r"[-+]?[1-9][0-9]{0,2}(?P<mark>[.,' \xa0\u202f])[0-9]{3}"
    r"(?P<more>(?:(?P=mark)[0-9]{3})*(?:(?!(?P=mark))[.,][0-9]+)?)"
)


@dataclass(frozen=True)
class CellSorts:
    """What is known of a column. `example` is its oddest cell, for a message to show.

    `places` are the lengths of its decimals' fractions, and `padded` says that one ends in a zero
    which it does not need. `small` says that one is below 1.
    """

    seen: Seen = Seen.NOTHING
    example: str | None = None
    places: frozenset[int] = frozenset()
    padded: bool = False
    small: bool = False

    def __or__(self, other: "CellSorts") -> "CellSorts":
        odder, plainer = sorted((self, other), key=lambda c: c.seen.value, reverse=True)
        return CellSorts(
            self.seen | other.seen,
            odder.example or plainer.example,
            self.places | other.places,
            self.padded or other.padded,
            self.small or other.small,
        )

    @property
    def type(self) -> pa.DataType:
        """The null type stands for a column of empty cells."""
        present = self.seen & ~Seen.MISSING
        if not present:
            return pa.string() if self.seen else pa.null()
        if present in Seen.INT | Seen.LONG:
            return pa.int64()
        if present & _DECIMALS and present in _DECIMALS | _BESIDE_DECIMALS:
            return pa.float64()
        return pa.bool_() if present == Seen.BOOL else pa.string()

    def between_semicolons(self) -> "CellSorts | None":
        """The column as numbers, if it is so only where commas mark decimals."""
        local = _COMMAS | Seen.GROUPS
        if not self.seen & local or self.seen not in local | _POINT_GROUPS | _BESIDE_DECIMALS:
            return None
        return CellSorts(Seen.DECIMAL if self.seen & (_COMMAS | Seen.FLOATISH) else Seen.INT)

    def thousands_mark(self, kind: str | None, usual: str | None) -> str | None:
        """Whether "." or "," marks thousands in a column of numbers. None if that is in doubt.

        It is "" if it makes no difference. `kind` is the type that the user set, and `usual` is
        the mark of the column's file, if that has one.
        """
        seen = self.seen
        shown = {mark for mark, signs in _SIGNS_OF_THOUSANDS.items() if seen & signs}
        has_point, has_comma = bool(seen & _POINT_GROUPS), Seen.COMMA_GROUP in seen
        if len(shown) == 1:
            return shown.pop()
        if not has_point and not has_comma:
            return ""
        if shown or (has_point and has_comma):
            return None if shown else usual
        if kind == "int":
            return "." if has_point and seen & (Seen.POINT_GROUP | Seen.INT) else ","
        if has_comma:
            return usual
        # A writer of decimals would give 512 its three places too.
        return "," if kind or not (Seen.INT in seen or usual) else None


def classify(column: pa.Array, known: CellSorts) -> CellSorts:
    """`known`, with what more cells show. The first few may show that they are text or decimals."""
    if _plain_ints(column):
        return known | CellSorts(Seen.INT)
    is_unsure = len(column) > 32 and Seen.DECIMAL not in known.seen
    first = _sorts(column[:32]) if is_unsure else CellSorts()
    if first.seen == Seen.TEXT:
        return known | first
    if Seen.DECIMAL in known.seen | first.seen:
        fractions, plain = _fractions(column)
        if not _matching(column.filter(bool_array(~plain)), _USUAL).false_count:
            return known | first | fractions
    found = known | _sorts(column)
    return found | _fractions(column)[0] if found.type == pa.float64() else found


def _sorts(column: pa.Array) -> CellSorts:
    seen, example, left = Seen.NOTHING, None, column
    for sort, pattern in _PATTERNS.items():
        matches = _matching(left, pattern)
        if not matches.true_count:
            continue
        if sort not in Seen.INT | _SURE_DECIMALS | Seen.MISSING:
            found = pc.ascii_trim(left.filter(matches), " ")
            sort = _size_of(found) if sort == Seen.LONG else sort
            example = example if sort == Seen.INT else found[0].as_py()
        seen |= sort
        if not matches.false_count:
            return CellSorts(seen, example)
        left = left.filter(pc.invert(matches))
    if not len(left):
        return CellSorts()
    # A few numbers among captions call for no explanation.
    odd = 2 * len(left) <= len(column)
    return (
        CellSorts(seen | Seen.TEXT, left[0].as_py() if odd else None)
        if seen
        else CellSorts(Seen.TEXT)
    )


def _fractions(column: pa.Array) -> tuple[CellSorts, np.ndarray]:
    """The lengths of the cells' fractions, in which an exponent or a space counts too.

    Also which cells are as plain as 0.25, and need no slow pattern to be known as decimals.
    """
    data, offsets = _bytes(column)
    marks = np.flatnonzero(data - ord("0") > 9)  # Lower bytes wrap round.
    owners = np.repeat(np.arange(len(column)), counts := np.diff(marks.searchsorted(offsets)))
    is_point = data[marks] == ord(".")
    points, owners = marks[is_point], owners[is_point]
    starts, ends = offsets[owners], offsets[owners + 1]
    digits, places = points - starts, ends - points - 1
    whole = (digits <= 1) | ((digits <= 15) & (data[starts] != ord("0")))
    plain = np.zeros(len(column), bool)
    plain[owners] = whole & (places > 0) & (counts[owners] == 1)
    padded = bool(((data[ends - 1] <= ord("0")) & (places > 1)).any())
    small = bool((data[starts] - ord("-") <= ord("0") - ord("-")).any())  # As -1.5, .5 and 0.5 are.
    lengths = frozenset(np.bincount(places).nonzero()[0].tolist())
    return CellSorts(places=lengths, padded=padded, small=small), plain


def surely_fit(column: pa.Array, kind: str) -> bool:
    """A quick test that `check` accepts every cell. False means that it may not."""
    if kind in _FORCED:
        return not _matching(column, f"|{_MISSING}|{_FORCED[kind]}").false_count
    return kind == "str"


def check(cell: str, kind: str) -> None:
    """Raise ValueError unless `parse` accepts the cell with one mark of thousands or the other."""
    try:
        parse(cell, kind, ",")
    except ValueError:
        parse(cell, kind, ".")


def parse(cell: str, kind: str, thousands: str = "") -> Any:
    """A cell as the type that the user asked for, or ValueError.

    `thousands` says how to read 1,024 and 1.024. Without it, only the first is thousands.
    """
    if kind == "str":
        return cell
    text = cell.strip(" ")
    if not text or (kind != "json" and re.fullmatch(_MISSING, text)):
        return None
    if kind in ("int", "float"):
        text = _with_point(text.replace("\u2212", "-"), kind, thousands)
    try:
        if kind == "json":
            return json.loads(text)
        if kind == "bool":
            return _BOOLS[text.lower()]
        if kind == "int" and -(2**63) <= (whole := int(re.sub(r"\.0*$", "", text))) < 2**63:
            return whole
        if kind == "float" and (math.isfinite(number := float(text)) or text[-1].isalpha()):
            return number
    except (KeyError, ValueError, RecursionError):
        pass
    raise ValueError(f"{cell[:60]!r} cannot be read as {kind}")


def _with_point(text: str, kind: str, thousands: str) -> str:
    """A number without marks of thousands, and with a point before its decimals."""
    if grouped := _GROUPED.fullmatch(text):
        mark = grouped["mark"]
        if mark == "," and not grouped["more"] and not thousands and kind == "float":
            raise ValueError(f"{text!r} may be a decimal or thousands; as an int it is thousands")
        if grouped["more"] or mark not in ".," or mark == (thousands or ","):
            text = text.replace(mark, "")
    return text.replace(",", ".")


def convert(column: pa.Array, to: pa.DataType, thousands: str = "") -> pa.Array:
    """Cells that fit one of ARROW_TYPES, as that type. Empty and missing ones become null."""
    if to == pa.string():
        return column
    if to == pa.null():
        return pa.nulls(len(column))
    if not _bare_numbers(column):
        absent = _matching(column, "" if to == pa.json_() else f"|{_MISSING}")
        column = pc.if_else(absent, pa.nulls(len(column), pa.string()), pc.ascii_trim(column, " "))
    if to == pa.json_():
        return pa.ExtensionArray.from_storage(to, column)
    with contextlib.suppress(pa.ArrowInvalid):
        if thousands != ".":
            return column.cast(to)
        if not pc.match_substring(column, ".").true_count:
            return pc.replace_substring(column, ",", ".").cast(to)
    # Spellings that Arrow lacks, such as 1.024,5 or +5 or yes.
    return pa.array(parsed(column, to, thousands), to)


def parsed(column: pa.Array, to: pa.DataType, thousands: str = "") -> list[Any]:
    """What `parse` makes of each cell, for one of ARROW_TYPES."""
    kind = next(kind for kind, known in ARROW_TYPES.items() if known == to)
    return [parse(cell or "", kind, thousands) for cell in column.to_pylist()]


def _matching(column: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(column, f"^ *(?:{pattern}) *$")


def _bytes(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The cells' bytes, and the offsets of the cells in them."""
    offsets = offsets_of(column)
    data = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    return data[offsets[0] : offsets[-1]], offsets - offsets[0]


def _bare_numbers(column: pa.Array) -> bool:
    """Whether no cell is empty or missing, or has spaces round it."""
    data, offsets = _bytes(column)
    if not np.diff(offsets).all():
        return False
    return bool(((data[offsets[:-1]] > ord(" ")) & (data[offsets[1:] - 1] - ord("0") <= 9)).all())


def _plain_ints(column: pa.Array) -> bool:
    """The commonest numeric column, told four times faster than by a pattern."""
    if not len(column) or pc.ascii_is_decimal(column).false_count:
        return False
    data, offsets = _bytes(column)
    lengths, zero_first = np.diff(offsets), data[offsets[:-1]] == ord("0")
    return bool(lengths.max() <= 15 and not (zero_first & (lengths > 1)).any())


def _size_of(numbers: pa.Array) -> Seen:
    try:
        extremes = pc.min_max(numbers.cast(pa.int64())).as_py()
    except pa.ArrowInvalid:
        return Seen.TEXT
    return Seen.LONG if max(map(abs, extremes.values())) > EXACT_IN_FLOAT else Seen.INT
