"""Cutting a rank's steps into chunks, and finding the runs that each needs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mlindex.order.draws import Draws, draw
from mlindex.order.phase import PartitionName, Phase
from mlindex.stream.gather import Gather
from mlindex.stream.runs import RunFinder
from mlindex.stream.stream import Stream

# A chunk is large enough that its slice of each run is worth the call.
_CHUNK_RUNS = 40  # As many records as that many runs have.
_CHUNK_GROWTH = 4  # From one step, so that the first batch waits for nothing else.


class Plan(NamedTuple):
    """Chunk `number` holds `draws` from step `start` on. `gathers` match their `by_track`."""

    number: int
    start: int
    draws: Draws
    gathers: list[Gather]


def plans(stream: Stream, step: int, stop: int | None, chunk_bytes: int) -> Iterator[Plan]:
    most, phase, limit = 1, None, 1
    finders = defaultdict[PartitionName, RunFinder](RunFinder)
    for number in itertools.count():
        if step == stop:
            return
        current, _ = stream.timeline.phase_at(step)
        if current is not phase:
            phase, limit = current, _steps_per_chunk(stream, current, chunk_bytes)
        most = min(most, limit, limit if stop is None else stop - step)
        draws = draw(stream.timeline, step, most, stream.share)
        # The limit is for average steps, and these may all fall on a source of large records.
        while len(draws.sizes) > 1 and _bytes_of(stream, draws) > 2 * chunk_bytes:
            draws = draw(stream.timeline, step, len(draws.sizes) // 2, stream.share)
        gathers = [
            Gather(p, stream.partition_of(p.track), stream.row_map(p), finders[p.track.name])
            for p in draws.by_track
        ]
        yield Plan(number, step, draws, gathers)
        step += len(draws.sizes)
        most *= _CHUNK_GROWTH


def _bytes_of(stream: Stream, draws: Draws) -> float:
    return sum(len(p.positions) * stream.partition_of(p.track).row_bytes for p in draws.by_track)


def _steps_per_chunk(stream: Stream, phase: Phase, chunk_bytes: int) -> int:
    tracks = [track for track in phase.tracks if track.weight]
    total = sum(track.weight for track in tracks)
    runs = nbytes = 0.0  # What an average step takes.
    for track in tracks:
        records = track.weight / total * track.batch / stream.share.num_replicas
        runs += records / track.run_rows
        nbytes += records * stream.partition_of(track).row_bytes
    return max(1, int(min(_CHUNK_RUNS / runs, chunk_bytes / nbytes)))
