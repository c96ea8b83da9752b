"""INDEX/statistics/ID.json: what is known of each field of one source, partition by partition.

The file maps a partition's fingerprint to its fields, so it cannot describe other records than
those it was made from. It holds counts, lengths and numbers, and never a record's text. Records
can be read without it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from mlindex.errors import CorruptIndexError, NotFoundError
from mlindex.index.node import file_id
from mlindex.index.root import SourceMeta, statistics_path
from mlindex.storage import Location


@dataclass(frozen=True)
class FieldStatistics:
    """One field of some records: its numbers, or with `of_lengths` the lengths of its values.

    `count` is of the values that the other members describe. It leaves out nulls, NaN and
    infinities, and is 0 for a type with neither size nor length. `total` is exact, since a sum of
    floats would depend on the order in which they were added.
    """

    nulls: int
    count: int = 0
    minimum: float | None = None
    maximum: float | None = None
    total: int | Fraction = 0
    of_lengths: bool = False

    @property
    def mean(self) -> float | None:
        return float(self.total / self.count) if self.count else None

    def __add__(self, other: "FieldStatistics") -> "FieldStatistics":
        ends = [
            end for one in (self, other) for end in (one.minimum, one.maximum) if end is not None
        ]
        return FieldStatistics(
            self.nulls + other.nulls,
            self.count + other.count,
            min(ends, default=None),
            max(ends, default=None),
            self.total + other.total,
            self.of_lengths or other.of_lengths,
        )


# By the name of a field, or of a struct's member such as `meta.score`. Empty for no records.
Statistics: TypeAlias = Mapping[str, FieldStatistics]


def combined(first: Statistics, second: Statistics) -> Statistics:
    """The statistics of two sets of records with the same fields."""
    if not first or not second:
        return first or second
    return {name: field + second[name] for name, field in first.items() if name in second}


def encode_statistics(statistics: Statistics) -> dict[str, list[Any]]:
    """As JSON values. The total is text: a whole number, or a fraction such as `-7/4`."""
    return {
        name: [one.nulls, one.count, one.minimum, one.maximum, str(one.total), one.of_lengths]
        for name, one in statistics.items()
    }


def decode_statistics(fields: Mapping[str, list[Any]]) -> Statistics:
    decoded = {}
    for name, (nulls, count, minimum, maximum, text, of_lengths, *_) in fields.items():
        total = Fraction(text) if "/" in text else int(text)
        decoded[name] = FieldStatistics(nulls, count, minimum, maximum, total, of_lengths)
    return decoded


def write_statistics(folder: Location, by_fingerprint: Mapping[str, Statistics]) -> bytes:
    """Store the statistics of a source's partitions, and return the file's ID."""
    document = {"partitions": {key: encode_statistics(one) for key, one in by_fingerprint.items()}}
    data = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    (folder / statistics_path(file_id(data))).write(data)
    return file_id(data)


def read_statistics(folder: Location, source: SourceMeta) -> dict[str, Statistics]:
    """Each partition's statistics, by its fingerprint. Some or all partitions may have none."""

    def parse(data: bytes) -> dict[str, Statistics]:
        if file_id(data) != source.statistics:
            raise CorruptIndexError("it fails its checksum.")
        try:
            partitions = json.loads(data)["partitions"]
            return {key: decode_statistics(fields) for key, fields in partitions.items()}
        except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise CorruptIndexError(f"it is malformed ({type(error).__name__}: {error}).") from None

    if source.statistics is None:
        return {}
    try:
        return (folder / statistics_path(source.statistics)).read_as(parse)
    except NotFoundError:  # A copy of an index may have only the files that records need.
        return {}
