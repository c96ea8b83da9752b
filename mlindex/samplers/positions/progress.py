"""How far into which epoch a step is, in a job whose number of ranks may have changed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mlindex.errors import ArgumentError, whole_number


class EpochPlace(NamedTuple):
    """Before `step`, the ranks have taken `taken` items of `epoch`. It goes on with `ranks`."""

    step: int
    epoch: int
    taken: int
    ranks: int


@dataclass(frozen=True)
class EpochProgress:
    """A step gives each rank one item.

    `starts` are the job's beginning and each change of ranks. `steps_left(taken, ranks)` is how
    many more steps an epoch lasts.
    """

    starts: tuple[EpochPlace, ...]
    steps_left: Callable[[int, int], int]

    @classmethod
    def of(cls, ranks: int, steps_left: Callable[[int, int], int]) -> "EpochProgress":
        return cls((EpochPlace(0, 0, 0, ranks),), steps_left)

    def place(self, step: int) -> EpochPlace:
        start = next(start for start in reversed(self.starts) if start.step <= step)
        second_epoch = self.stop(start)
        if step < second_epoch:
            return start._replace(step=step, taken=start.taken + (step - start.step) * start.ranks)
        epochs, steps = divmod(step - second_epoch, self._epoch_steps(start.ranks))
        return EpochPlace(step, start.epoch + 1 + epochs, steps * start.ranks, start.ranks)

    def stop(self, place: EpochPlace) -> int:
        """The step at which the epoch of `place` ends."""
        if place.taken == 0:
            return place.step + self._epoch_steps(place.ranks)
        return place.step + self.steps_left(place.taken, place.ranks)

    def epoch_start(self, epoch: int) -> int:
        start = next(s for s in reversed(self.starts) if (s.epoch, s.taken) <= (epoch, 0))
        if epoch == start.epoch:
            return start.step
        return self.stop(start) + (epoch - start.epoch - 1) * self._epoch_steps(start.ranks)

    def going_on(self, step: int, ranks: int) -> "EpochProgress":
        """This job up to `step`, and from there on `ranks` ranks."""
        place = self.place(step)
        if place.ranks == ranks:
            return EpochProgress(tuple(s for s in self.starts if s.step <= step), self.steps_left)
        earlier = (start for start in self.starts if start.step < step)
        return EpochProgress((*earlier, place._replace(ranks=ranks)), self.steps_left)

    def saved(self, step: int) -> list[list[int]]:
        return [list(start) for start in self.starts if start.step <= step]

    def loaded(self, saved: Iterable[Iterable[int]]) -> "EpochProgress":
        starts = tuple(EpochPlace(*(whole_number("starts", n) for n in start)) for start in saved)
        if not starts or any(starts[0][:3]) or not all(start.ranks for start in starts):
            raise ArgumentError(f"starts cannot be {saved!r}")
        return EpochProgress(starts, self.steps_left)

    def _epoch_steps(self, ranks: int) -> int:
        # An empty epoch takes a step, which every rank sits out, so that epochs can be told apart.
        return max(1, self.steps_left(0, ranks))
