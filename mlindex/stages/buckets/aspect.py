"""`--bucket aspect`: a bucket for each size of image."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.errors import ArgumentError
from mlindex.stages.buckets.base import NULL_BUCKET, Assignment, Bucketing
from mlindex.stages.operands import Operand
from mlindex.wording import option

_MAX_SIDE = 65_536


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
            "others as in aspect:width=W,height=H, or read them from the images with "
            f"{option('probe', True)}."
        )
    return Operand(matches[0] if matches else name).numbers(batch).astype(np.float64)
