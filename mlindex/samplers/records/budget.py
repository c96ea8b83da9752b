"""`Budget`. Checkpoints hold pickles of it among their settings, and those name this module."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from mlindex.errors import ArgumentError, whole_number
from mlindex.order.phase import PartitionName, partition_label
from mlindex.samplers.arguments import exact_share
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
