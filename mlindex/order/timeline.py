"""A whole job: its phases, one after another, and where `max_passes` ends them.

A source's buckets share its steps by what they have left, so they run out together. A new phase is
therefore needed only when a source has ended, or when a spent bucket would come up again.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from mlindex.errors import StateError
from mlindex.order.passes import Numbering
from mlindex.order.phase import (
    Epoch,
    Fate,
    MaxPasses,
    PartitionName,
    Phase,
    PhaseSchedule,
    Rules,
    Track,
)
from mlindex.order.schedule import window_end

# The tracks that are wanted from each step on. There is always an entry for step 0.
Curriculum: TypeAlias = Mapping[int, Sequence[Track]]

# Past phases times partitions. With more, the oldest phases are forgotten, so that a job that keeps
# changing its shares needs no more memory, and its states stay small enough to load.
MOST_REMEMBERED = 500_000

_LAST_STEP = 2**60


def _only_appended(name: PartitionName, numbering: Numbering) -> Literal["same"]:
    return "same"


@dataclass(frozen=True)
class Wanted:
    """What a sampler asks for."""

    stages: Curriculum
    max_passes: MaxPasses = field(default_factory=dict)


class Timeline:
    """The first phase starts at step 0, unless earlier ones were forgotten. The last has no end."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases, self.rules = tuple(phases), phases[0].rules
        self._latest: tuple[Phase, PhaseSchedule] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Timeline, (self.phases,)

    @classmethod
    def of(cls, rules: Rules, wanted: Wanted) -> "Timeline":
        first = _within_limits(Phase.first(rules, wanted.stages[0], wanted.max_passes))
        return cls(_extended([first], 0, wanted, _only_appended))

    def continued(self, step: int, wanted: Wanted, fate: Fate = _only_appended) -> "Timeline":
        """This job up to `step`, and from there what is `wanted`."""
        if not step:
            return Timeline.of(self.rules, wanted)
        return Timeline(_extended(list(self.before(step)), step, wanted, fate))

    def before(self, step: int) -> tuple[Phase, ...]:
        """The phases that the steps before `step` belong to, or else the first."""
        self._require_remembered(step >= self.phases[0].start)
        count = max(1, bisect_left(self.phases, step, key=_start))
        # Half are forgotten at once, so that the first stays the same for many changes.
        half = max(1, MOST_REMEMBERED // len(self.phases[count - 1].tracks) // 2)
        return self.phases[max(0, (count - 1) // half - 1) * half : count]

    def since(self, step: int) -> tuple[Phase, ...]:
        """The phases that `step` and the later ones belong to."""
        return self.phases[self._number_at(step) :]

    def phase_at(self, step: int) -> tuple[Phase, int | None]:
        """The phase of `step`, and the step at which the next begins."""
        number = self._number_at(step)
        is_last = number + 1 == len(self.phases)
        return self.phases[number], None if is_last else self.phases[number + 1].start

    def schedule_at(self, step: int) -> PhaseSchedule:
        """The schedule of `step`. Only the latest is kept, as one can hold many megabytes."""
        phase, latest = self.phase_at(step)[0], self._latest
        if latest and latest[0] is phase:
            schedule = latest[1]
            if schedule.stop is None or schedule.start <= step < schedule.stop:
                return schedule
        latest = self._latest = phase, phase.schedule_at(step)
        return latest[1]

    def phases_over(self, steps: range) -> Iterator[tuple[Phase, range]]:
        """Each phase that `steps` reach, with its part of them."""
        start = steps.start
        while start < steps.stop:
            phase, end = self.phase_at(start)
            stop = steps.stop if end is None else min(end, steps.stop)
            yield phase, range(start, stop)
            start = stop

    def empty_from(self, step: int) -> int | None:
        """The first step from `step` on at which every source has run out, if there is one."""
        empty = (p for p in self.since(step) if not any(track.weight for track in p.tracks))
        return next((max(step, phase.start) for phase in empty), None)

    def epoch_at(self, step: int) -> Epoch:
        return self.numbered_epoch(self.phase_at(step)[0].epoch_at(step).number)

    def numbered_epoch(self, number: int) -> Epoch:
        # Of the phases that an epoch spans, the last knows where it ends.
        last = bisect_right(self.phases, number, key=lambda phase: phase.epoch) - 1
        self._require_remembered(last >= 0)
        return self.phases[last].numbered_epoch(number)

    def _number_at(self, step: int) -> int:
        self._require_remembered(step >= self.phases[0].start)
        return bisect_right(self.phases, step, key=_start) - 1

    def _require_remembered(self, is_remembered: bool) -> None:
        if not is_remembered:
            raise StateError(
                f"The job has changed so often that it no longer knows its steps before "
                f"{self.phases[0].start:,}. Load a state that was saved earlier."
            )


def first_chance(rules: Rules, step: int) -> int:
    """When a change that is wanted at `step` takes effect."""
    # Ranks that choose for themselves have drawn equally often only at a window's end.
    return window_end(step, rules.window) if rules.mix == "rank" else step


def changes_at(last: Phase, step: int) -> int:
    """The first step from `step` on at which another phase can follow `last`."""
    return step if last.chooser == "job" else window_end(step, last.rules.window)


def _extended(phases: list[Phase], step: int, wanted: Wanted, fate: Fate) -> list[Phase]:
    rules, stages, step = phases[0].rules, wanted.stages, changes_at(phases[-1], step)
    # Later stages win where several fall on one step.
    changes = {first_chance(rules, max(step, start)): stages[start] for start in sorted(stages)}
    for first, stop in itertools.zip_longest(changes, list(changes)[1:]):
        tracks, last = changes[first], phases[-1]
        if last.chooser == "slot" or _differs(last, tracks, wanted.max_passes):
            phases.append(_following(last, first, tracks, wanted.max_passes, fate))
        while (end := _runs_out_at(phases[-1])) is not None and (stop is None or end < stop):
            phases.append(_following(phases[-1], end, tracks, wanted.max_passes, fate))
    return phases


def _differs(last: Phase, tracks: Sequence[Track], max_passes: MaxPasses) -> bool:
    """Whether `tracks` are other than `last` draws, apart from sources that have run out."""
    if last.max_passes != max_passes:
        return True
    pairs = zip(last.tracks, last.left, strict=True) if max_passes else ()
    spent = {track for track, left in pairs if not left and not track.weight}
    if spent:
        tracks = [track for track in tracks if track._replace(weight=0) not in spent]
    return list(tracks) != last.drawn


def _following(
    last: Phase, start: int, tracks: Sequence[Track], max_passes: MaxPasses, fate: Fate
) -> Phase:
    phase = _within_limits(replace(last.followed_by(start, tracks, fate), max_passes=max_passes))
    if not phase.rules.endless:
        return phase
    return replace(phase, debts=phase.mixing.debts_after(last.mixing))


def _start(phase: Phase) -> int:
    return phase.start


def _within_limits(phase: Phase) -> Phase:
    """`phase` with weight 0 for the sources that have run out by its start."""
    if not phase.max_passes:
        return phase
    going = {t.source for t, weight in zip(phase.tracks, phase.weights, strict=True) if weight}
    tracks = (
        track if track.source in going else track._replace(weight=0) for track in phase.tracks
    )
    return replace(phase, tracks=tuple(tracks))


def _runs_out_at(phase: Phase) -> int | None:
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
