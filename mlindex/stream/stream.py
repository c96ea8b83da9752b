"""What one rank reads, in which order, and within which limits."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlindex.errors import StateError
from mlindex.index.lineage import RowMap
from mlindex.index.tree import BRANCH_CACHE_BYTES
from mlindex.order.draws import Share, TrackDraws, Use, draw
from mlindex.order.lanes import widening
from mlindex.order.phase import PartitionName, Track
from mlindex.order.timeline import Timeline
from mlindex.storage import Location
from mlindex.stream.options import ReadOptions
from mlindex.stream.partition import Partition
from mlindex.stream.renumbering import Renumbering
from mlindex.stream.runs import SMALL_RUN_BYTES

CHUNKS_READY = 1
CHUNKS_HELD = CHUNKS_READY + 4  # One is in use, and the one being gathered has three copies.
_CHUNK_BYTES = 10 << 20
_OTHER_RECORDS = "from records that this index does not hold"


@dataclass(frozen=True)
class Stream:
    """All that a rank needs to read its share of `timeline` from the index in `folder`."""

    folder: Location
    partitions: Mapping[PartitionName, Partition]
    timeline: Timeline
    share: Share
    options: ReadOptions
    renumbering: Renumbering

    def limits(self, memory_bytes: int) -> "MemoryLimits":
        columns = max((len(one.maker.fields) for one in self.partitions.values()), default=1)
        branches = min(BRANCH_CACHE_BYTES, memory_bytes // 8)
        chunks = min(int(CHUNKS_HELD * _CHUNK_BYTES * widening(columns)), memory_bytes // 4)
        return MemoryLimits(branches, chunks, memory_bytes - branches - chunks)

    def may_pad(self, step: int) -> bool:
        """Whether a rank can have nothing to draw from `step` on, on this many ranks or on more."""
        rules, (phase, _) = self.timeline.rules, self.timeline.phase_at(step)
        if not (rules.endless or rules.drop_last) or self.timeline.phases[-1].max_passes:
            return True
        return bool(self.renumbering.removals(phase))

    def partition_of(self, track: Track) -> Partition:
        """The partition that `track` draws. This fails only for steps before a restored state's.

        If an update has emptied it, all its slots are empty, and another supplies the padding.
        """
        ranks = self.share.num_replicas
        if track.batch % ranks:
            raise _cannot_repeat(
                track, f"in batches of {track.batch}, which {ranks} ranks cannot share evenly"
            )
        if partition := self.partitions.get(track.name):
            return partition
        if self.renumbering.fate(track.name, track.numbering) == "emptied":
            latest = (t.name for phase in reversed(self.timeline.phases) for t in phase.drawn)
            same_source = (name for name in self.partitions if name[0] == track.source)
            for name in itertools.chain(same_source, latest):
                if name in self.partitions:
                    return self.partitions[name]
        raise _cannot_repeat(track, _OTHER_RECORDS)

    def row_map(self, drawn: TrackDraws) -> RowMap | None:
        """The map to today's rows from those that `drawn` counts, if some have been removed."""
        row_map = self.renumbering.row_map(drawn.track.name, drawn.order.numbering)
        if row_map is None:
            raise _cannot_repeat(drawn.track, _OTHER_RECORDS)
        return row_map if row_map.drops else None

    def place_in_batch(self, use: Use) -> int:
        """Where the record of `use` is in its batch, which leaves out the empty slots."""
        draws = draw(self.timeline, use.step, 1, self.share._replace(rank=use.rank))
        earlier = np.bincount(draws.origins[: use.place], minlength=len(draws.by_track))
        empty = 0
        for drawn, count in zip(draws.by_track, earlier.tolist(), strict=True):
            if count and (row_map := self.row_map(drawn)):
                rows = drawn.order.rows_at(drawn.passes[:count], drawn.positions[:count])
                empty += int((row_map.new_rows(rows) < 0).sum())
        return use.place - empty


def _cannot_repeat(track: Track, how: str) -> StateError:
    return StateError(f"At that step the run drew source {track.source!r} {how}.")


class MemoryLimits(NamedTuple):
    """How a sampler's `memory_bytes` are divided."""

    branches: int
    chunks: int
    runs: int

    @property
    def largest_run(self) -> int:
        """A run of many blocks that takes more than this is read block by block."""
        return max(SMALL_RUN_BYTES, self.runs // 32)
