"""What one rank reads, in which order, and within which limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlindex.errors import StateError
from mlindex.index.lineage import RowMap
from mlindex.index.tree import BRANCH_CACHE_BYTES
from mlindex.order.draws import Share, TrackDraws
from mlindex.order.phase import PartitionName, Track
from mlindex.order.timeline import Timeline
from mlindex.storage import Location
from mlindex.stream.options import ReadOptions
from mlindex.stream.partition import Partition
from mlindex.stream.stored import SMALL_RUN_BYTES

CHUNKS_READY = 1
CHUNKS_HELD = CHUNKS_READY + 4  # One is in use, and the one being gathered has three copies.
_CHUNK_BYTES = 5 << 20


@dataclass(frozen=True)
class Stream:
    """All that a rank needs to read its share of `timeline` from the index in `folder`."""

    folder: Location
    partitions: Mapping[PartitionName, Partition]
    timeline: Timeline
    share: Share
    options: ReadOptions

    @property
    def may_pad(self) -> bool:
        """Whether a rank can have nothing to draw in a step, on this many ranks or on more."""
        rules = self.timeline.rules
        return not (rules.endless or rules.drop_last)

    def row_map(self, drawn: TrackDraws) -> RowMap | None:
        return None

    def partition_of(self, track: Track) -> Partition:
        """The partition that `track` draws. This fails only for steps before a restored state's."""
        partition, ranks = self.partitions.get(track.name), self.share.num_replicas
        if partition is None or track.batch % ranks:
            cause = f"in batches of {track.batch}, which {ranks} ranks cannot share evenly"
            raise StateError(
                f"At that step the run drew source {track.source!r} "
                f"{cause if partition else 'from records that this index does not hold'}."
            )
        return partition


class MemoryLimits(NamedTuple):
    """How a sampler's `memory_bytes` are divided."""

    branches: int
    chunks: int
    runs: int

    @property
    def largest_run(self) -> int:
        """A run of many blocks that takes more than this is read block by block."""
        return max(SMALL_RUN_BYTES, self.runs // 32)

    @classmethod
    def of(cls, memory_bytes: int) -> "MemoryLimits":
        branches = min(BRANCH_CACHE_BYTES, memory_bytes // 8)
        chunks = min(CHUNKS_HELD * _CHUNK_BYTES, memory_bytes // 4)
        return cls(branches, chunks, memory_bytes - branches - chunks)
