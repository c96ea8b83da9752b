"""`--bucket`: the ways to sort records into buckets. Every record gets exactly one."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.builder.shaping.operands import Operand, is_number, is_quoted
from mlindex.errors import ArgumentError

NULL_BUCKET = "__null__"
MAX_BUCKETS = 4096

# Record i belongs in the bucket names[codes[i]].
Assignment: TypeAlias = tuple[NDArray[np.integer], Sequence[str]]

_MAX_SIDE = 65_536


class Bucketing(ABC):
    """`str()` gives the spec, and equal bucketings give the same one."""

    @abstractmethod
    def assign(self, batch: pa.RecordBatch) -> Assignment: ...

    @abstractmethod
    def _rank(self, name: str) -> Any: ...

    def ordered(self, names: Sequence[str]) -> list[str]:
        ranked = sorted((name for name in names if name != NULL_BUCKET), key=self._rank)
        return ranked + [NULL_BUCKET] * (NULL_BUCKET in names)

    def attributes(self, name: str) -> dict[str, Any]:
        return {}

    def check_count(self, count: int) -> None:
        if count > MAX_BUCKETS:
            raise ArgumentError(
                f"--bucket {self} makes more than {MAX_BUCKETS:,} buckets. Use a field with fewer "
                "values, or ranges such as FIELD:2,5,10."
            )


def parse_bucketing(spec: object) -> Bucketing:
    if not isinstance(spec, str) or not spec.strip():
        raise ArgumentError(f"bucket must be aspect, FIELD or FIELD:2,5,10, not {spec!r}.")
    field, colon, rest = spec.strip().rpartition(":")
    if not colon or is_quoted(spec.strip()):
        field, rest = spec.strip(), ""
    if field == "aspect":
        return ByAspect.parse(rest)
    if field == spec.strip():
        return ByValue(Operand.parse(field))
    try:
        edges = tuple(map(float, rest.split(",")))
    except ValueError:
        edges = (math.nan,)
    if not all(map(math.isfinite, edges)) or any(a >= b for a, b in itertools.pairwise(edges)):
        raise ArgumentError(
            f"In the bucket {spec!r}, expected rising numbers, as in {field}:2,5,10."
        )
    return ByRange(Operand.parse(field), edges)


@dataclass(frozen=True)
class ByValue(Bucketing):
    operand: Operand

    def __str__(self) -> str:
        return str(self.operand)

    def assign(self, batch: pa.RecordBatch) -> Assignment:
        column = self.operand.values(batch)
        kind = column.type
        if pa.types.is_null(kind):
            return np.zeros(len(column), np.int64), [NULL_BUCKET]
        if not (is_number(kind) or pa.types.is_date(kind) or kind in (pa.string(), pa.bool_())):
            raise ArgumentError(
                f"Buckets by value need text, numbers, booleans or dates, but {self} holds {kind}."
            )
        encoded = column.dictionary_encode(null_encoding="encode")
        self.check_count(len(encoded.dictionary))
        return encoded.indices.to_numpy(), [_name(one) for one in encoded.dictionary.to_pylist()]

    def _rank(self, name: str) -> Any:
        """Numbers by size, and then text, in which `shard2` comes before `shard10`."""
        if re.fullmatch(r"-?(\d+(\.\d+)?(e[-+]\d+)?|inf)", name, re.A):
            return 0, float(name), name
        return 1, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def _name(value: Any) -> str:
    if value is None or value != value:
        return NULL_BUCKET
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")  # Adding zero turns -0.0 into 0.0.
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class ByRange(Bucketing):
    """A range includes its lower edge. There is one below the first edge and one from the last."""

    operand: Operand
    edges: tuple[float, ...]

    def __str__(self) -> str:
        return f"{self.operand}:{','.join(map(_name, self.edges))}"

    @cached_property
    def _names(self) -> list[str]:
        edges = [_name(edge) for edge in self.edges]
        between = [f"{low}..{high}" for low, high in itertools.pairwise(edges)]
        return [f"<{edges[0]}", *between, f">={edges[-1]}", NULL_BUCKET]

    def assign(self, batch: pa.RecordBatch) -> Assignment:
        values = self.operand.numbers(batch)
        with np.errstate(over="ignore"):
            edges = np.array(self.edges, values.dtype)  # So that a float32 0.7 is on the edge 0.7.
        codes = np.searchsorted(edges, values, side="right")
        return np.where(np.isnan(values), len(self._names) - 1, codes), self._names

    def _rank(self, name: str) -> Any:
        return self._names.index(name)


@dataclass(frozen=True)
class ByAspect(Bucketing):
    """Image sizes with about the area of `target`, and sides in steps from `low` to `high`.

    A record goes to the size whose aspect ratio is the smallest factor away from its own.
    """

    target: tuple[int, int]
    low: int
    high: int
    step: int
    width: str
    height: str

    @classmethod
    def parse(cls, text: str) -> "ByAspect":
        """`[SIDE | AxB][,min=N][,max=N][,step=N][,width=FIELD][,height=FIELD]`"""
        error = ArgumentError(
            f"Cannot read the bucket 'aspect:{text}'. Expected aspect:512, or in full "
            f"aspect:512x512,min=256,max=1024,step=64,width=FIELD,height=FIELD, with sizes from 1 "
            f"to {_MAX_SIDE:,} and step <= min <= max."
        )
        items = [item.strip().rpartition("=") for item in text.split(",") if text]
        given = {key: value for key, _, value in items}
        if len(given) < len(items) or given.keys() - {"", "min", "max", "step", "width", "height"}:
            raise error
        try:
            sides = [int(side) for side in given.get("", "1024").split("x", 1)]
            side = math.isqrt(sides[0] * sides[-1])
            step = int(given.get("step", min(64, 1 << max(0, side.bit_length() - 4))))
            low = int(given.get("min", max(step, side // 2 // step * step)))
            high = int(given.get("max", 2 * side))
        except (ValueError, ZeroDivisionError):
            raise error from None
        if not (0 < step <= low <= high <= _MAX_SIDE and step <= min(sides)):
            raise error
        fields = given.get("width", "width"), given.get("height", "height")
        return cls((sides[0], sides[-1]), low, high, step, *fields)

    def __str__(self) -> str:
        a, b = self.target
        fields = {"width": self.width, "height": self.height}
        renamed = "".join(f",{key}={name}" for key, name in fields.items() if key != name)
        size = a if a == b else f"{a}x{b}"
        return f"aspect:{size},min={self.low},max={self.high},step={self.step}{renamed}"

    @cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        """(height, width), from the tallest to the widest."""
        step = self.step
        cells = (self.target[0] // step) * (self.target[1] // step)
        square = min(max(math.isqrt(cells) * step, self.low), self.high)
        sizes = {(square, square)}
        for side in range(self.low, self.high + 1, step):
            other = min(self.high, cells // (side // step) * step)
            if other >= self.low:
                sizes |= {(side, other), (other, side)}
        by_ratio = {Fraction(width, height): (height, width) for height, width in sorted(sizes)}
        return [by_ratio[ratio] for ratio in sorted(by_ratio)]

    def assign(self, batch: pa.RecordBatch) -> Assignment:
        width, height = (_side(batch, name) for name in (self.width, self.height))
        ratios = np.array([w / h for h, w in self._sizes])
        known = np.isfinite(width) & np.isfinite(height) & (width > 0) & (height > 0)
        # Products, quotients and roots round alike on every platform, which logarithms do not.
        with np.errstate(all="ignore"):
            codes = np.searchsorted(np.sqrt(ratios[:-1] * ratios[1:]), width / height)
        names = [f"{h}x{w}" for h, w in self._sizes]
        return np.where(known, codes, len(names)), [*names, NULL_BUCKET]

    def attributes(self, name: str) -> dict[str, Any]:
        return {"image_size": None if name == NULL_BUCKET else list(map(int, name.split("x")))}

    def _rank(self, name: str) -> Any:
        height, width = map(int, name.split("x"))
        return Fraction(width, height)


def _side(batch: pa.RecordBatch, name: str) -> NDArray[np.float64]:
    names = batch.schema.names
    matches = [name] if name in names else [one for one in names if one.lower() == name]
    if len(matches) != 1 and "." not in name:
        raise ArgumentError(
            f"Aspect buckets need the field {name!r}, but the fields are {', '.join(names)}. Name "
            "others as in aspect:width=W,height=H, or read them from the images with --probe."
        )
    return Operand(matches[0] if matches else name).numbers(batch).astype(np.float64)
