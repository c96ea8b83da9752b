"""The types of delimited text: what all of a column's cells allow, and their conversion."""

import enum
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.index.arrays import offsets_of

ARROW_TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
    "bool": pa.bool_(),
    "json": pa.json_(),
}
EXACT_IN_FLOAT = 2**53


class Seen(enum.Flag):
    """The sorts of cell that a column holds, beside empty ones."""

    NOTHING = 0
    INT = enum.auto()
    LONG = enum.auto()  # A whole number that a float would round.
    DECIMAL = enum.auto()
    GROUPED = enum.auto()  # 1.024: a decimal, or in some places a whole number.
    LOCAL = enum.auto()  # 4,25 or 1,024: text, though meant as a number.
    FLOATISH = enum.auto()  # 1e5, nan or inf: a number only in the company of decimals.
    BOOL = enum.auto()
    TEXT = enum.auto()


_WHOLE = r"(?:0|[1-9][0-9]{0,15})"
_POWER = r"(?:[0-2]?[0-9]{1,2}|30[0-7])"
_PATTERNS = {
    Seen.NOTHING: "",
    Seen.INT: r"0|-?[1-9][0-9]{0,14}",
    Seen.GROUPED: r"-?[1-9][0-9]{0,2}\.[0-9]{3}",
    Seen.DECIMAL: rf"-?(?:{_WHOLE}?\.[0-9]+|[0-9](?:\.[0-9]+)?[eE][-+]{_POWER})"
    rf"|-?[0-9]\.[0-9]+[eE]{_POWER}|-?[0-9](?:\.[0-9]+)?[eE]-3[0-2][0-9]"
    r"|-?1(?:\.[0-7][0-9]*)?[eE]\+308",
    Seen.FLOATISH: rf"-0|-?[0-9][eE]{_POWER}|-?{_WHOLE}\.|(?i:nan|-?inf|-?infinity)",
    Seen.BOOL: "true|false|True|False|TRUE|FALSE",
    Seen.LONG: r"-?[1-9][0-9]{15,18}",
    Seen.LOCAL: "-?[0-9][0-9.\xa0]*,[0-9]+|-?[0-9]{1,3}(?:[,\xa0][0-9]{3})+(?:\\.[0-9]+)?",
}
_BOOLS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_FORCED = {
    "int": r"[-+]?[0-9]{1,18}",
    "float": r"[-+]?(?:[0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?",
    "bool": f"(?i:{'|'.join(_BOOLS)})",
}


@dataclass(frozen=True)
class Cells:
    """What is known of a column. `example` is its oddest cell, for a note to show."""

    seen: Seen = Seen.NOTHING
    example: str | None = None

    def __or__(self, other: "Cells") -> "Cells":
        odder, plainer = sorted((self, other), key=lambda c: c.seen.value, reverse=True)
        return Cells(self.seen | other.seen, odder.example or plainer.example)

    @property
    def type(self) -> pa.DataType:
        """The null type stands for a column of empty cells."""
        if not self.seen:
            return pa.null()
        if self.seen in Seen.INT | Seen.LONG:
            return pa.int64()
        decimals = Seen.DECIMAL | Seen.GROUPED
        if self.seen & decimals and self.seen in decimals | Seen.INT | Seen.FLOATISH:
            return pa.float64()
        return pa.bool_() if self.seen == Seen.BOOL else pa.string()


def classify(column: pa.Array) -> Cells:
    """Look at every cell, unless the first few show that this is a column of text."""
    if _plain_ints(column):
        return Cells(Seen.INT)
    if len(column) > 32 and (first := classify(column[:32])).seen == Seen.TEXT:
        return first
    seen, example, left = Seen.NOTHING, None, column
    for sort, pattern in _PATTERNS.items():
        matches = _matching(left, pattern)
        if not matches.true_count:
            continue
        if sort not in Seen.INT | Seen.DECIMAL:
            found = pc.ascii_trim(left.filter(matches), " ")
            sort = _size_of(found) if sort == Seen.LONG else sort
            example = example if sort == Seen.INT else found[0].as_py()
        seen |= sort
        if not matches.false_count:
            return Cells(seen, example)
        left = left.filter(pc.invert(matches))
    if not len(left):
        return Cells()
    # A few numbers among captions call for no explanation.
    odd = 2 * len(left) <= len(column)
    return Cells(seen | Seen.TEXT, left[0].as_py()) if odd and seen else Cells(Seen.TEXT)


def surely_fit(column: pa.Array, kind: str) -> bool:
    """A quick test that `parse` accepts every cell. False means that it may not."""
    if kind in _FORCED:
        return not _matching(column, f"|{_FORCED[kind]}").false_count
    return kind == "str"


def parse(cell: str, kind: str) -> Any:
    """A cell as the type that the user asked for, or ValueError."""
    if kind == "str":
        return cell
    if not (text := cell.strip(" ")):
        return None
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


def convert(column: pa.Array, to: pa.DataType) -> pa.Array:
    """Cells that are known to fit one of ARROW_TYPES, as that type. Empty ones become null."""
    if to == pa.string():
        return column
    if to == pa.null():
        return pa.nulls(len(column))
    if not np.diff(offsets_of(column)).all() or _has_spaces(column):
        column = pc.ascii_trim(column, " ")
        filled = pc.binary_length(column).cast(pa.bool_())
        column = pc.if_else(filled, column, pa.nulls(len(column), pa.string()))
    if to == pa.json_():
        return pa.ExtensionArray.from_storage(to, column)
    try:
        return column.cast(to)
    except pa.ArrowInvalid:  # Spellings that only --types allows, such as +5, 12.0 or yes.
        kind = next(kind for kind, known in ARROW_TYPES.items() if known == to)
        return pa.array([parse(cell or "", kind) for cell in column.to_pylist()], to)


def _matching(column: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(column, f"^ *(?:{pattern}) *$")


def _has_spaces(column: pa.Array) -> bool:
    return bool((np.frombuffer(column.buffers()[2], np.uint8) == ord(" ")).any())


def _plain_ints(column: pa.Array) -> bool:
    """The commonest numeric column, told four times faster than by a pattern."""
    if not len(column) or pc.ascii_is_decimal(column).false_count:
        return False
    offsets = offsets_of(column)
    lengths = np.diff(offsets)
    zero_first = np.frombuffer(column.buffers()[2], np.uint8)[offsets[:-1]] == ord("0")
    return bool(lengths.max() <= 15 and not (zero_first & (lengths > 1)).any())


def _size_of(numbers: pa.Array) -> Seen:
    try:
        extremes = pc.min_max(numbers.cast(pa.int64())).as_py()
    except pa.ArrowInvalid:
        return Seen.TEXT
    return Seen.LONG if max(map(abs, extremes.values())) > EXACT_IN_FLOAT else Seen.INT
