"""A partition as a sampler sees it."""

from dataclasses import dataclass

import pyarrow as pa

from mlindex.index.records import RecordMaker
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.order.hashing import Ints


@dataclass(frozen=True, eq=False)
class Partition:
    """Where its rows are stored, and how they become records. `first_row` counts in the source."""

    source: SourceMeta
    meta: PartitionMeta
    first_row: int
    maker: RecordMaker

    @property
    def row_bytes(self) -> float:
        """The memory that an average record takes."""
        return max(1.0, self.meta.decoded_bytes / self.meta.rows)

    def shape(self, stored: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
        """The columns that records have, given `rows` of this partition as they are `stored`."""
        return self.maker.shape(stored, self.first_row + rows)
