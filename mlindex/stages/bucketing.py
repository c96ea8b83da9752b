"""The ways to sort records into buckets. Every record gets exactly one."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.errors import ArgumentError
from mlindex.index.arrays import is_number
from mlindex.stages.options import Operand, is_quoted
from mlindex.wording import counted, option

NULL_BUCKET = "__null__"
MAX_BUCKETS = 4096

# Record i belongs in the bucket names[codes[i]].
Assignment: TypeAlias = tuple[NDArray[np.integer], Sequence[str]]


class BucketRule(ABC):
    """What one `--bucket` sorts by. `str()` gives the spec, and equal rules give the same one."""

    @abstractmethod
    def assign(self, batch: pa.RecordBatch) -> Assignment: ...

    @abstractmethod
    def rank(self, name: str) -> Any: ...

    def attributes(self, name: str) -> dict[str, Any]:
        return {}

    def upper_edge(self, name: str, operand: Operand) -> float | None:
        return None

    def too_fine(self, names: Set[str], records: int) -> str | None:
        """A warning, if the buckets `names` seem to be more than the user meant to make."""
        return None


def name_of(value: Any) -> str:
    if value is None or value != value:
        return NULL_BUCKET
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")  # Adding zero turns -0.0 into 0.0.
    return str(value).lower() if isinstance(value, bool) else str(value)


_NUMBER = re.compile(r"-?(\d+(\.\d+)?(e[-+]\d+)?|inf)", re.A)


@dataclass(frozen=True)
class ByValue(BucketRule):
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
        return encoded.indices.to_numpy(), [name_of(one) for one in encoded.dictionary.to_pylist()]

    def too_fine(self, names: Set[str], records: int) -> str | None:
        """A warning, if `names` look like the values of a measurement or a key, not of a kind."""
        numeric = all(map(_NUMBER.fullmatch, names))
        measured = numeric and len(names) >= 100 and any("." in name for name in names)
        if not measured and not (len(names) >= 16 and 2 * len(names) > records):
            return None
        if numeric:
            advice = f"For ranges of values, pass {option('bucket', f'{self}:auto')}."
        else:
            lengths = f"{Operand(self.operand.field, length=True)}:auto"
            advice = f"Use a field with fewer values, or its length: {option('bucket', lengths)}."
        return (
            f"has {len(names):,} different values of {self} in {counted(records, 'record')}. Each "
            f"is a bucket, and a batch comes from one bucket. {advice}"
        )

    def rank(self, name: str) -> Any:
        """Numbers by size, and then text, in which `shard2` comes before `shard10`."""
        if _NUMBER.fullmatch(name):
            return 0, float(name), name
        return 1, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


# The edges of `FIELD:auto`, from 0.001 to 10^12. Each is a tenth above the last, as nearly as three
# digits allow. Buckets' names key the sampling order, so these never change.
_DECADE = (
    *(100, 110, 121, 133, 147, 162, 178, 196, 215, 237, 261, 287),
    *(316, 348, 383, 422, 464, 511, 562, 619, 681, 750, 825, 909),
)
AUTO_EDGES = (*(float(f"{digits}e{power}") for power in range(-5, 10) for digits in _DECADE), 1e12)


@dataclass(frozen=True)
class ByRange(BucketRule):
    """A range includes its lower edge. There is one below the first edge and one from the last."""

    operand: Operand
    edges: tuple[float, ...]

    def __str__(self) -> str:
        edges = "auto" if self.edges == AUTO_EDGES else ",".join(map(name_of, self.edges))
        return f"{self.operand}:{edges}"

    @cached_property
    def _names(self) -> list[str]:
        edges = [name_of(edge) for edge in self.edges]
        between = [f"{low}..{high}" for low, high in itertools.pairwise(edges)]
        return [f"<{edges[0]}", *between, f">={edges[-1]}", NULL_BUCKET]

    def assign(self, batch: pa.RecordBatch) -> Assignment:
        values = self.operand.numbers(batch)
        with np.errstate(over="ignore"):
            edges = np.array(self.edges, values.dtype)  # So that a float32 0.7 is on the edge 0.7.
        codes = np.searchsorted(edges, values, side="right")
        codes = np.where(np.isnan(values), len(self._names) - 1, codes)
        return codes, self._names

    def upper_edge(self, name: str, operand: Operand) -> float | None:
        place = self._names.index(name)
        return self.edges[place] if operand == self.operand and place < len(self.edges) else None

    def rank(self, name: str) -> Any:
        return self._names.index(name)


_MAX_SIDE = 65_536


@dataclass(frozen=True)
class ByAspect(BucketRule):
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

    def rank(self, name: str) -> Any:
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


@dataclass(frozen=True)
class Bucketing:
    """A bucket for each combination of the buckets of `parts`, with a name such as `en/2..5`."""

    parts: tuple[BucketRule, ...]

    def __str__(self) -> str:
        return " and ".join(map(str, self.parts))

    @property
    def excess(self) -> str:
        return (
            f"Bucketing by {self} makes more than {MAX_BUCKETS:,} buckets. Use a field with fewer "
            "values, or ranges: FIELD:auto, or your own as in FIELD:2,5,10."
        )

    def assign(self, batch: pa.RecordBatch) -> Assignment:
        if len(self.parts) == 1:
            return self.parts[0].assign(batch)
        codes, paths = np.zeros(batch.num_rows, np.int64), [""]
        for part in self.parts:
            own, names = part.assign(batch)
            pairs, codes = np.unique(codes * len(names) + own, return_inverse=True)
            paths = [
                f"{paths[before]}/{names[last].replace('%', '%25').replace('/', '%2F')}"
                for before, last in (divmod(pair, len(names)) for pair in pairs.tolist())
            ]
        return codes, [path[1:] for path in paths]

    def sort_key(self, name: str) -> Any:
        return [(1,) if own == NULL_BUCKET else (0, part.rank(own)) for part, own in self._in(name)]

    def attributes(self, name: str) -> dict[str, Any]:
        return {
            key: one for part, own in self._in(name) for key, one in part.attributes(own).items()
        }

    def upper_edge(self, name: str, operand: Operand) -> float | None:
        """What `operand` is below in all of the bucket `name`, if some ranges say."""
        edges = (part.upper_edge(own, operand) for part, own in self._in(name))
        return min((edge for edge in edges if edge is not None), default=None)

    def warnings(self, sizes: Mapping[str, int]) -> Iterator[str]:
        """What is amiss with buckets of these sizes, in phrases that follow a source's name."""
        owns = {name: [own for _, own in self._in(name)] for name in sizes}
        if unknown := [name for name in sizes if NULL_BUCKET in owns[name]]:
            yield (
                f"has {counted(sum(sizes[name] for name in unknown), 'record')} without a value to "
                f"bucket by, in the bucket {unknown[0]!r}{' and others' if unknown[1:] else ''}. "
                f"{option('where')} can drop them."
            )
        for place, part in enumerate(self.parts):
            names = {own[place] for own in owns.values()} - {NULL_BUCKET}
            if phrase := part.too_fine(names, sum(sizes.values())):
                yield phrase

    def _in(self, name: str) -> Iterator[tuple[BucketRule, str]]:
        """Each part with its own bucket. Those that `name` does not reach have the null bucket."""
        names = map(unquote, name.split("/")) if self.parts[1:] else [name]
        return zip(self.parts, itertools.chain(names, itertools.repeat(NULL_BUCKET)), strict=False)


def parse_bucketing(specs: object) -> Bucketing:
    """The buckets of one spec, or of all the specs in a list."""
    given = specs if isinstance(specs, list | tuple) and specs else [specs]
    parts = tuple(dict.fromkeys(map(_parse_one, given)))
    if sum(isinstance(part, ByAspect) for part in parts) > 1:
        raise ArgumentError("A source can have only one aspect bucket, as each sets image_size.")
    return Bucketing(parts)


def stored_bucketing(text: str) -> Bucketing:
    """The bucketing whose `str()` is `text`."""
    return parse_bucketing(re.findall(r"""((?>"[^"]*"|'[^']*'|.)+?)(?: and |\Z)""", text, re.S))


def _parse_one(spec: object) -> BucketRule:
    if not isinstance(spec, str) or not spec.strip():
        raise ArgumentError(
            f"bucket must be aspect, FIELD or ranges (FIELD:auto, FIELD:2,5,10), not {spec!r}."
        )
    field, colon, rest = spec.strip().rpartition(":")
    if not colon or is_quoted(spec.strip()):
        field, rest = spec.strip(), ""
    if field == "aspect":
        return ByAspect.parse(rest)
    if field == spec.strip():
        return ByValue(Operand.parse(field))
    if rest.strip() == "auto":
        return ByRange(Operand.parse(field), AUTO_EDGES)
    try:
        edges = tuple(map(float, rest.split(",")))
    except ValueError:
        edges = (math.nan,)
    if not all(map(math.isfinite, edges)) or any(a >= b for a, b in itertools.pairwise(edges)):
        raise ArgumentError(
            f"In the bucket {spec!r}, expected rising numbers, as in {field}:2,5,10, or "
            f"{field}:auto."
        )
    return ByRange(Operand.parse(field), edges)
