"""`max_passes`: the steps at which partitions and sources run out.

A source's buckets share its steps by what they have left, so they run out together. A new phase is
therefore needed only when a source has ended, or when a spent bucket would come up again.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mlindex.order.phase import PartitionName, Phase

_LAST_STEP = 2**60


def within_limits(phase: Phase) -> Phase:
    """`phase` with weight 0 for the sources that have run out by its start."""
    if not phase.max_passes:
        return phase
    going = {t.source for t, weight in zip(phase.tracks, phase.weights, strict=True) if weight}
    tracks = (
        track if track.source in going else track._replace(weight=0) for track in phase.tracks
    )
    return replace(phase, tracks=tuple(tracks))


def runs_out_at(phase: Phase) -> int | None:
    """The step at which the limits end `phase`, if a job can reach it."""
    if not (numbers := _limited(phase)):
        return None
    schedule = phase.schedule_at(phase.start)
    needed = np.array([min(schedule.turns_for(n, phase.left[n]), 2 * _LAST_STEP) for n in numbers])
    _, sources = np.unique([phase.tracks[n].source for n in numbers], return_inverse=True)

    def has_ended(step: int) -> bool:
        unfinished = np.bincount(sources, schedule.turns_at(step)[numbers] < needed)
        return not unfinished.all() or bool((schedule.turns_at(step + 1)[numbers] > needed).any())

    return first_step(has_ended, phase.start + 1, _LAST_STEP)


def first_step(is_reached: Callable[[int], bool], earliest: int, about_last: int) -> int | None:
    """The first step from `earliest` on that `is_reached`, which must hold for all later ones."""
    steps = range(earliest, earliest + 1)
    while not is_reached(steps[-1]):
        if steps.stop > about_last:
            return None
        steps = range(steps.stop, steps.stop + 2 * len(steps))
    return steps.start + bisect_left(steps, True, key=is_reached)


def ends(phases: Sequence[Phase]) -> dict[PartitionName, int | None]:
    """For each partition that has a limit, the first step after its last batch, or None."""
    found: dict[PartitionName, int | None] = {}
    for phase, following in zip(phases, [*phases[1:], None], strict=True):
        for track, left in zip(phase.tracks, phase.left, strict=True) if phase.max_passes else ():
            if track.source in phase.max_passes and (left or found.get(track.name) is None):
                found[track.name] = None if left else phase.start
        if following is not None and (numbers := _limited(phase)):
            schedule = phase.schedule_at(phase.start)
            taken = schedule.taken_at(following.start)
            for number in (n for n in numbers if taken[n] == phase.left[n]):
                turn = schedule.turns_for(number, phase.left[number]) - 1
                found[phase.tracks[number].name] = schedule.step_of(number, turn) + 1
    return found


def _limited(phase: Phase) -> list[int]:
    """The tracks that are drawn, and have a limit."""
    tracks = enumerate(phase.tracks if phase.max_passes else ())
    return [n for n, track in tracks if track.source in phase.max_passes and phase.weights[n]]
