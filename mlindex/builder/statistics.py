"""Taking the statistics of records, and answering from them how large a bucket's records are."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.errors import ArgumentError
from mlindex.index.arrays import as_numpy, empty_batch, is_number, lengths_of
from mlindex.index.packs import token_counts
from mlindex.index.root import SourceMeta
from mlindex.index.statistics import FieldStatistics, Statistics, read_statistics
from mlindex.stages.bucketing import stored_bucketing
from mlindex.stages.options import Operand
from mlindex.storage import Location

_MANTISSA_BITS = 53
_HALF_BITS = 27
_SUMMED_AT_ONCE = 1 << 20  # So many halves of a mantissa add up exactly in a float.


@dataclass(frozen=True)
class Measure:
    """A field's numbers or lengths in one partition.

    `missing` records have no value, and count as 0 in `mean`. `largest` is None if that is all of
    them. `edge` is what the bucket keeps every value below, if it is a range of this field.
    """

    mean: float
    total: float
    largest: float | None
    missing: int
    edge: float | None


def measures(folder: Location, source: SourceMeta, field: str) -> dict[str | None, Measure]:
    """`field`, such as `duration` or `len(input_ids)`, in each bucket of `source`."""
    operand = Operand.parse(field)
    empty = empty_batch(source.schema)
    try:
        kind = operand.values(empty).type
    except ArgumentError as error:
        raise ArgumentError(f"Source {source.name!r}: {error}") from None
    if not (is_number(kind) or pa.types.is_null(kind)):
        has_length = lengths_of(operand.values(empty)) is not None
        advice = (
            f" For its length, write {Operand(operand.field, length=True)}." if has_length else ""
        )
        raise ArgumentError(f"Source {source.name!r}: {operand} holds {kind}, not numbers.{advice}")
    stored = read_statistics(folder, source)
    bucketing = stored_bucketing(source.bucket_by) if source.bucket_by else None
    found = {}
    for partition in source.partitions:
        if partition.fingerprint not in stored:
            raise ArgumentError(
                f"Source {source.name!r} has no statistics, so {operand} cannot be counted. "
                f"`mlindex update {folder}` adds them, and saved states still load."
            )
        one, bucket = stored[partition.fingerprint][operand.field], partition.bucket
        edge = bucketing.upper_edge(bucket, operand) if bucketing and bucket is not None else None
        if edge is not None and one.maximum is not None and one.maximum > edge:
            edge = None  # An update has changed the values, and records keep their buckets.
        found[bucket] = Measure(
            float(one.total / partition.rows),
            float(one.total),
            one.maximum,
            partition.rows - one.count,
            edge,
        )
    return found


def statistics_of(batch: pa.RecordBatch) -> Statistics:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    members = {path: member for item in columns.items() for path, member in _members(*item)}
    members |= token_counts(batch)
    # A field whose own name is `meta.score` hides that member, as it does in a condition.
    return {name: _field_statistics(column) for name, column in (members | columns).items()}


def _members(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if pa.types.is_struct(column.type):
        for key, member in zip(column.type.names, column.flatten(), strict=True):
            yield f"{name}.{key}", member
            yield from _members(f"{name}.{key}", member)


def _field_statistics(column: pa.Array) -> FieldStatistics:
    of_lengths = not is_number(column.type)
    numbers = lengths_of(column) if of_lengths else column
    if numbers is None:
        return FieldStatistics(column.null_count)
    if numbers.null_count:
        numbers = numbers.drop_null()
    if not pa.types.is_integer(numbers.type):
        numbers = numbers.cast(pa.float64(), safe=False)
    values = as_numpy(numbers, np.dtype(str(numbers.type)).type)
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)] + 0.0  # That turns -0.0 into 0.0.
    if not len(values):
        return FieldStatistics(column.null_count, of_lengths=of_lengths)
    least, most = values.min().item(), values.max().item()
    total: int | Fraction
    if values.dtype.kind == "f":
        starts = range(0, len(values), _SUMMED_AT_ONCE)
        total = sum(_exact_sum(values[start : start + _SUMMED_AT_ONCE]) for start in starts)
    elif max(-least, most) * len(values) < 2**63:
        total = int(values.sum(dtype=np.int64))
    else:
        total = (int((values >> 32).sum()) << 32) + int((values & 0xFFFFFFFF).sum())
    return FieldStatistics(column.null_count, len(values), least, most, total, of_lengths)


def _exact_sum(values: NDArray[Any]) -> Fraction:
    """Each float is a whole number times a power of two, and those of one power add up exactly."""
    fractions, powers = np.frexp(values)
    whole = (fractions * 2.0**_MANTISSA_BITS).astype(np.int64)
    lowest = int(powers.min())
    high, low = (
        np.bincount(powers - lowest, half).tolist()
        for half in (whole >> _HALF_BITS, whole & ((1 << _HALF_BITS) - 1))
    )
    total = sum(
        ((int(upper) << _HALF_BITS) + int(lower)) << power
        for power, (upper, lower) in enumerate(zip(high, low, strict=True))
    )
    return total * Fraction(2) ** (lowest - _MANTISSA_BITS)
