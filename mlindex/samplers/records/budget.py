"""`batch_size`: a number, a `Budget`, or either for each source or bucket."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeAlias

from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.index.root import SourceMeta
from mlindex.order.phase import PartitionName, partition_label
from mlindex.samplers.records.shares import exact_share
from mlindex.wording import counted, option

if TYPE_CHECKING:
    from mlindex.builder.statistics import Measure


@dataclass(frozen=True)
class Budget:
    """A `batch_size` in tokens or seconds: as many records as fit in `limit` once they are padded.

    Each bucket's batch is `limit` divided by the bucket's upper edge, or by its largest value if it
    has no edge. So the count times the longest record never exceeds `limit`.

    Args:
        field: What is counted, such as "duration" or "len(input_ids)".
        limit: The most for one rank's batch.
        max_records: The most records in one rank's batch, however short they are.
    """

    field: str
    limit: float
    max_records: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise ArgumentError(
                f"A Budget begins with a field, as in Budget('duration', 300), not {self.field!r}."
            )
        if not exact_share("A Budget's limit", self.limit):
            raise ArgumentError("A Budget's limit must be above 0.")
        if self.max_records is not None:
            whole_number("max_records", self.max_records, 1)

    def records(self, name: PartitionName, measure: "Measure") -> int:
        """The batch size of the partition `name`, in which `field` has this `measure`."""
        limit, label = exact_share("limit", self.limit), partition_label(name)
        largest = measure.largest
        if measure.missing or largest is None:
            raise ArgumentError(
                f"{label} has {counted(measure.missing, 'record')} without {self.field}, which no "
                f"budget can fit. Remove them with `mlindex update INDEX --where "
                f"'{self.field} != null'`."
            )
        if largest > limit:
            raise ArgumentError(
                f"{label} has a record whose {self.field} is {largest:,}, over the budget of "
                f"{self.limit:,}. Raise the budget, or remove such records with `mlindex update "
                f"INDEX --where '{self.field} <= {self.limit}'`."
            )
        longest = Fraction(largest)
        if measure.edge is not None:  # An update can raise values past their bucket's edge.
            longest = max(longest, Fraction(str(measure.edge)))
        if longest > 0:
            return min(max(1, math.floor(limit / longest)), self.max_records or 2**62)
        if self.max_records is None:
            raise ArgumentError(
                f"{label} has no {self.field} above 0, so any number of records would fit the "
                f"budget. Give {option('max_records')}."
            )
        return self.max_records


BatchSize: TypeAlias = int | Budget | Mapping[Any, int | Budget]
# A field's measure in each bucket of a source.
Measures: TypeAlias = Callable[[SourceMeta, str], Mapping[str | None, "Measure"]]


class BatchSizes:
    """One rank's batch size for each partition."""

    def __init__(self, batch_size: BatchSize, sources: Mapping[str, SourceMeta]) -> None:
        self._sizes: dict[PartitionName, int | Budget] = {}
        self._default = None
        if not isinstance(batch_size, Mapping):
            self._default = _checked("batch_size", batch_size)
            return
        for key, size in batch_size.items():
            name, bucket = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
            if not isinstance(name, str) or name not in sources:
                raise unknown("source", name, sources)
            buckets = [p.bucket for p in sources[name].partitions if p.bucket is not None]
            if bucket is not None and bucket not in buckets:
                raise unknown(f"bucket of {name!r}:", bucket, buckets)
            self._sizes[name, bucket] = _checked(f"batch_size[{key!r}]", size)

    @property
    def counted(self) -> str | None:
        """The field that every batch size counts, if all are budgets of one."""
        sizes = self._sizes.values() or [self._default]
        fields = {size.field if isinstance(size, Budget) else None for size in sizes}
        return fields.pop() if len(fields) == 1 else None

    def of(self, source: SourceMeta, bucket: str | None, measures: Measures) -> int:
        name = source.name, bucket
        size = self._sizes.get(name, self._sizes.get((source.name, None), self._default))
        if size is None:
            key = repr(source.name) if bucket is None else f"{source.name!r} or {name!r}"
            raise ArgumentError(f"batch_size has no entry for {key}.")
        if isinstance(size, Budget):
            return size.records(name, measures(source, size.field)[bucket])
        return size


def _checked(name: str, size: Any) -> int | Budget:
    return size if isinstance(size, Budget) else whole_number(name, size, 1)
