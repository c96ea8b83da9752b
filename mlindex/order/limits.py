"""`max_passes`: the step at which a partition has had its last whole batch."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from mlindex.order.phase import Cursor, PartitionName, Phase, Track

MaxPasses: TypeAlias = Mapping[str, Fraction]  # By source.

_MOST_RECORDS = 2**62  # That a job can draw.


def turns_left(track: Track, cursor: Cursor, passes: Fraction) -> int:
    """The whole batches from `cursor` to the end of `passes` passes, which may end inside one."""
    ahead = passes - cursor.pass_number
    current = min(ahead, Fraction(1))
    records = math.floor(current * cursor.rows + (ahead - current) * track.rows)
    return max(0, records - cursor.offset) // track.batch


def within_limits(phase: Phase, max_passes: MaxPasses) -> Phase:
    """`phase` with weight 0 for the tracks that have run out by its start."""
    spent = {number for number, left in _turns_left(phase, max_passes).items() if not left}
    if not spent:
        return phase
    tracks = (t._replace(weight=0) if n in spent else t for n, t in enumerate(phase.tracks))
    return replace(phase, tracks=tuple(tracks))


def runs_out_at(phase: Phase, max_passes: MaxPasses) -> int | None:
    """The first step after some track of `phase` has had its last batch, if a job can reach it."""
    left = _turns_left(phase, max_passes)
    if not left:
        return None
    numbers = list(left)
    allowed = np.array([min(turns, _MOST_RECORDS) for turns in left.values()])
    schedule = phase.schedule_at(phase.start)

    def has_run_out(step: int) -> bool:
        return bool((schedule.turns_at(step)[numbers] >= allowed).any())

    # The distance doubles first, since a source's buckets run out soon after each other.
    steps = range(phase.start, phase.start + 1)
    while not has_run_out(steps.stop):
        if steps.stop > _MOST_RECORDS // 4:
            return None
        steps = range(steps.stop, steps.stop + 2 * len(steps))
    return steps.start + bisect_left(steps, True, key=has_run_out)


def ends(phases: Iterable[Phase], max_passes: MaxPasses) -> dict[PartitionName, int | None]:
    """For each partition that has a limit, the first step after its last batch, or None."""
    found: dict[PartitionName, int | None] = {}
    for phase in phases if max_passes else ():
        for track, cursor in zip(phase.tracks, phase.cursors, strict=True):
            if track.source not in max_passes:
                continue
            if track.weight or turns_left(track, cursor, max_passes[track.source]):
                found[track.name] = None
            elif found.get(track.name) is None:
                found[track.name] = phase.start
    return found


def _turns_left(phase: Phase, max_passes: MaxPasses) -> dict[int, int]:
    return {
        number: turns_left(track, phase.cursors[number], max_passes[track.source])
        for number, track in enumerate(phase.tracks if max_passes else ())
        if track.weight and track.source in max_passes
    }
