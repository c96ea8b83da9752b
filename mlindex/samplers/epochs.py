"""Iteration as users of torch's samplers expect it: one epoch, which nothing disturbs."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, TypeVar

from mlindex.order.phase import Epoch
from mlindex.samplers import guards
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.stepped import SteppedSampler

T = TypeVar("T")


class EpochSampler(SteppedSampler[T]):
    """A finite sampler whose running iterators ignore `set_epoch`, `seek` and one another.

    Lightning calls `set_epoch` after a loader's workers have begun to prefetch, and people peek at
    a loader in mid-epoch. Neither may restart the epoch that is being trained on.
    """

    _repeats_epoch: ClassVar[bool] = False  # Whether a finished epoch stays the current one.

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._begun: int | None = None  # The last iteration's epoch, unless the step was moved.

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration belongs to."""
        if self._asked is not None and not self._placed:
            return self._asked
        if self._begun is not None and self._repeats_epoch:
            return self._begun
        return self._epoch_at(self._step).number

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def __iter__(self) -> Iterator[T]:
        guards.refuse_second_sharding(self.num_replicas)
        self._ranks.check_unchanged()
        step, stop = self._begin()
        moves = self._moves
        for item in self._items_from(step, stop):
            # Before the item is handed out: some trainers never ask again after an epoch's last.
            step += 1
            if moves == self._moves:
                self._step = step
            yield item
        if step < stop and moves == self._moves:  # This rank sits the last step out.
            self._step = stop

    @abstractmethod
    def _epoch_at(self, step: int) -> Epoch: ...

    def _begin(self) -> tuple[int, int]:
        """The first step of a new iteration, and its stop."""
        if self._placed and guards.is_discarded_iteration():
            # The loader had finished its epoch. What is left of it is what `drop_last` dropped.
            epoch = self._epoch_at(self._step)
            self._move(epoch.start if self._step == epoch.start else epoch.stop, placed=True)
            return self._step, self._step
        if self._asked is not None and self._placed_at_end_of(self._asked):
            self._placed, self._asked = False, None
            return self._step, self._step
        if not self._placed:
            self._stand_at(self._epoch_start(self.epoch))
        epoch = self._epoch_at(self._step)
        guards.refuse_second_skip(self._step - epoch.start)
        self._placed, self._asked, self._begun = False, None, epoch.number
        return self._step, epoch.stop

    def _move(self, step: int, *, placed: bool) -> None:
        self._stand_at(step)
        super()._move(step, placed=placed)
        self._begun = None

    def _stand_at(self, step: int) -> None:
        self._step = step
