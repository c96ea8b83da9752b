"""`--where`: conditions of the form FIELD OP VALUE, which are parsed and never run as code."""

import math
import re
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.errors import ArgumentError
from mlindex.index.arrays import is_number, text_scalar
from mlindex.stages.operands import Operand, is_quoted
from mlindex.wording import option

_KERNELS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "in": "equal",
    "not in": "not_equal",
}
_QUOTED = r""""[^"]*"|'[^']*'"""
_FIELD = rf"{_QUOTED}|len\((?:{_QUOTED})\)|[^<>=!]+?"
_FORMS = (
    re.compile(rf"({_FIELD})\s*(==?|!=|<=?|>=?)\s*(.+)", re.S),
    re.compile(rf"({_FIELD})\s+(not in|in)\s+(.+)", re.S),
)
_ITEM = re.compile(rf"\s*({_QUOTED}|[^,]*?)\s*,")
# Without quotes, these are more likely a second condition or a slip than a value.
_SUSPECT = re.compile(r"""^$|^['"(\[]|[<>=]|\s(and|or|&&?|\|\|?)\s""", re.I)


@dataclass(frozen=True)
class Condition:
    """`values` are as written, with their quotes. A null meets no condition but `== null`."""

    operand: Operand
    operator: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: object) -> "Condition":
        matches = (form.fullmatch(text.strip()) for form in _FORMS if isinstance(text, str))
        match = min(filter(None, matches), key=lambda found: found.start(2), default=None)
        if match is None:
            raise ArgumentError(
                f"Cannot read the condition {text!r}. Expected FIELD OP VALUE, as in width>=512, "
                f"where OP is one of {', '.join(_KERNELS)}."
            )
        field, operator, value = match.groups()
        values = _ITEM.findall(value + ",") if operator.endswith("in") else [value]
        if any(not is_quoted(one) and _SUSPECT.search(one) for one in values):
            raise ArgumentError(
                f"Cannot read the value in the condition {text!r}. Give {option('where')} one "
                "condition at a time, write a list as `in a,b`, and put text like this in quotes."
            )
        if "null" in values and operator[0] in "<>":
            raise ArgumentError(f"In {text!r}, null can only follow ==, !=, in or not in.")
        return cls(Operand.parse(field), "==" if operator == "=" else operator, tuple(values))

    def __str__(self) -> str:
        return f"{self.operand} {self.operator} {','.join(self.values)}"

    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        """True for the records that meet the condition, and false or null for the rest."""
        column = self.operand.values(batch)
        either = pc.or_kleene if self.operator == "in" else pc.and_kleene
        return reduce(either, (self._compare(column, value) for value in self.values))

    def _compare(self, column: pa.Array, value: str) -> pa.Array:
        kernel = _KERNELS[self.operator]
        if value == "null":
            return column.is_null() if kernel == "equal" else column.is_valid()
        if pa.types.is_null(column.type):
            return column.is_valid()
        text = value[1:-1] if is_quoted(value) else value
        if pa.types.is_string(column.type) and self.operator[0] in "<>" and _is_finite(value):
            raise ArgumentError(
                f"In the condition `{self}`, {self.operand} holds text, in which '9' comes after "
                f"'10'. Pass {option('types', {self.operand.field: 'float'})}, or quote the value."
            )
        if pa.types.is_float16(column.type):
            column = column.cast(pa.float32())
        try:
            return pc.call_function(kernel, [column, text_scalar(text).cast(column.type)])
        except pa.ArrowException:
            if is_number(column.type) and _is_finite(text):  # Such as 0.5 for whole numbers.
                wanted = text_scalar(repr(float(text))).cast(pa.float64())
                return pc.call_function(kernel, [column.cast(pa.float64(), safe=False), wanted])
            raise ArgumentError(
                f"In the condition `{self}`, {self.operand} holds {column.type}, which cannot be "
                f"compared with {text!r}."
            ) from None


def _is_finite(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
