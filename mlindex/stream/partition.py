"""A partition as a sampler sees it."""

from dataclasses import dataclass

from mlindex.index.records import RecordMaker
from mlindex.index.root import PartitionMeta, SourceMeta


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
