"""`--bucket`: the ways to sort records into buckets. Every record gets exactly one."""

import itertools
import math
import re

from mlindex.errors import ArgumentError
from mlindex.stages.buckets.aspect import ByAspect
from mlindex.stages.buckets.base import MAX_BUCKETS, NULL_BUCKET, Assignment, Bucketing
from mlindex.stages.buckets.ranges import AUTO_EDGES, ByRange
from mlindex.stages.buckets.several import BySeveral
from mlindex.stages.buckets.values import ByValue
from mlindex.stages.operands import Operand, is_quoted

__all__ = [
    "MAX_BUCKETS",
    "NULL_BUCKET",
    "Assignment",
    "Bucketing",
    "ByAspect",
    "ByRange",
    "ByValue",
    "parse_bucketing",
    "stored_bucketing",
]


def parse_bucketing(specs: object) -> Bucketing:
    """The buckets of one spec, or of all the specs in a list."""
    parts = tuple(map(_parse_one, specs if isinstance(specs, list | tuple) and specs else [specs]))
    parts = tuple(dict.fromkeys(parts))
    if sum(isinstance(part, ByAspect) for part in parts) > 1:
        raise ArgumentError("A source can have only one aspect bucket, as each sets image_size.")
    return parts[0] if len(parts) == 1 else BySeveral(parts)


def stored_bucketing(text: str) -> Bucketing:
    """The bucketing whose `str()` is `text`."""
    return parse_bucketing(re.findall(r"""((?>"[^"]*"|'[^']*'|.)+?)(?: and |\Z)""", text, re.S))


def _parse_one(spec: object) -> Bucketing:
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
