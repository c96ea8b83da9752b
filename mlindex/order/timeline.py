"""A whole run: its phases, one after another."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mlindex.order.phase import Cursor, Epoch, Phase, Rules, Track
from mlindex.order.schedule import window_end

# The tracks that are wanted from each step on. There is always an entry for step 0.
Stages: TypeAlias = Mapping[int, Sequence[Track]]


@dataclass(frozen=True)
class Timeline:
    """The first phase starts at step 0, and the last has no end."""

    phases: tuple[Phase, ...]

    @classmethod
    def of(cls, rules: Rules, stages: Stages) -> "Timeline":
        tracks = tuple(stages[0])
        cursors = tuple(Cursor.beginning(0, track) for track in tracks)
        return cls((Phase(rules, 0, tracks, cursors),))._with(1, stages)

    @property
    def rules(self) -> Rules:
        return self.phases[0].rules

    def continued(self, step: int, stages: Stages) -> "Timeline":
        """This run up to `step`, and from there what `stages` ask for."""
        return self._with(step, stages) if step else Timeline.of(self.rules, stages)

    def before(self, step: int) -> tuple[Phase, ...]:
        """The phases that the steps before `step` belong to, or else the first."""
        return self.phases[: max(1, bisect_left(self.phases, step, key=_start))]

    def phase_at(self, step: int) -> tuple[Phase, int | None]:
        """The phase of `step`, and the step at which the next begins."""
        number = bisect_right(self.phases, step, key=_start)
        return self.phases[number - 1], self.phases[number].start if self.phases[number:] else None

    def phases_over(self, steps: range) -> Iterator[tuple[Phase, range]]:
        """Each phase that `steps` reach, with its part of them."""
        start = steps.start
        while start < steps.stop:
            phase, end = self.phase_at(start)
            stop = steps.stop if end is None else min(end, steps.stop)
            yield phase, range(start, stop)
            start = stop

    def epoch_at(self, step: int) -> Epoch:
        return self.numbered_epoch(self.phase_at(step)[0].epoch_at(step).number)

    def numbered_epoch(self, number: int) -> Epoch:
        # Of the phases that an epoch spans, the last knows where it ends.
        last = bisect_right(self.phases, number, key=lambda phase: phase.epoch) - 1
        return self.phases[last].numbered_epoch(number)

    def _with(self, step: int, stages: Stages) -> "Timeline":
        phases = list(self.before(step))
        # Later stages win where several fall on one step.
        changes = {self._first_chance(max(step, start)): stages[start] for start in sorted(stages)}
        for start, tracks in changes.items():
            if list(tracks) != [track for track in phases[-1].tracks if track.weight]:
                phases.append(phases[-1].followed_by(start, tracks))
        return Timeline(tuple(phases))

    def _first_chance(self, step: int) -> int:
        # Slots that choose for themselves have drawn equally often only at a window's end.
        return step if self.rules.mix == "batch" else window_end(step)


def _start(phase: Phase) -> int:
    return phase.start
