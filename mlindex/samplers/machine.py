"""The one state machine of all our samplers: a place in some `Steps`, and how it moves."""

from collections.abc import Generator
from typing import Generic, TypeVar

from mlindex.samplers import guards
from mlindex.samplers.steps import Steps

T = TypeVar("T")


class Machine(Generic[T]):
    """A fresh start, a seek and a restore all take the same path: `steps.items(step, stop)`.

    Attributes:
        step: The next step to hand out.
        placed: Whether the next iteration starts at `step`, even in mid-epoch.
        moves: Counts seeks, restores and changes of epoch, so that an iterator can notice one.
        restored, reached: The first and last step that a loop can be at. `reached` is None until
            something has been handed out.
        prefetched: Whether the last endless iteration fed a DataLoader's workers.
    """

    def __init__(self, steps: Steps[T]) -> None:
        self.steps = steps
        self.step = self.moves = self.restored = 0
        self.reached: int | None = None
        self.placed = self.prefetched = False
        self._asked: int | None = None  # What `set_epoch` chose for the next iteration.
        self._begun: int | None = None  # The last iteration's epoch, unless the step was moved.
        self._announced: int | None = None  # The trainer's last number for an epoch.

    @property
    def next_epoch(self) -> int:
        """The epoch that the next iteration belongs to."""
        if self._asked is not None and not self.placed:
            return self._asked
        if self._begun is not None and self.steps.repeats_epoch:
            return self._begun
        current = self.steps.epoch_at(self.step)
        return 0 if current is None else current.number

    def seek(self, step: int) -> None:
        self._move(step, placed=True)
        self._asked = None

    def restore(self, step: int) -> None:
        self._move(step, placed=True)
        self.restored, self.reached = step, None

    def refresh(self) -> None:
        """Make running iterators drop what they have read ahead, as the steps have changed."""
        self.moves += 1

    def set_epoch(self, number: int) -> None:
        current = self.steps.epoch_at(self.step)
        if current is None:
            return
        if current.number != number:
            if self.placed:
                guards.refuse_stale_epoch(number, current.number)
            if not self._placed_at_end_of(number):
                self._move(self.steps.epoch_start(number), placed=False)
        self._asked = number

    def announce_epoch(self, number: int) -> None:
        """Hear that a trainer begins an epoch, and move on if it has cut the last one short.

        Its numbers need not be ours, so this never goes back and never undoes a restore.
        """
        is_new, self._announced = self._announced not in (None, number), number
        wanted = max(number, self._begun + 1 if is_new and self._begun is not None else 0)
        if not self.placed and wanted > self.next_epoch:
            self.set_epoch(wanted)

    def rewind(self) -> None:
        """Stand where a new iteration starts."""
        if not self.placed and self.steps.epoch_at(self.step) is not None:
            self.stand_at(self.steps.epoch_start(self.next_epoch))

    def begin(self) -> int | None:
        """Start an iteration at `step`, and return its stop."""
        self.steps.ranks.check_unchanged()
        guards.warn_of_copies_in_workers(self.steps.ranks)
        self.rewind()
        epoch = self.steps.epoch_at(self.step)
        if epoch is None:
            if self.prefetched:
                guards.warn_of_prefetched_steps()
            self.prefetched = guards.feeds_workers()
        elif not self.placed:
            guards.check_trainers_epoch(epoch.number, may_replay=self.steps.may_replay)
        elif guards.is_discarded_iteration():
            # The loader had finished its epoch. What is left of it is what `drop_last` dropped.
            self._move(epoch.start if self.step == epoch.start else epoch.stop, placed=True)
            return self.step
        elif self._asked is not None and self._placed_at_end_of(self._asked):
            self.placed, self._asked = False, None
            return self.step
        if self.placed:
            guards.refuse_second_skip(self.step - (epoch.start if epoch else 0))
        self.placed, self._asked, self._begun = False, None, epoch.number if epoch else None
        return epoch.stop if epoch else None

    def advance(self, step: int) -> None:
        """Note that all before `step` has been handed out."""
        self.step, self.placed = step, False
        if self.reached is None or step > self.reached:
            self.reached = step

    def stand_at(self, step: int) -> None:
        """Change the step without disturbing an epoch's running iterator."""
        self.steps.stand_at(step)
        self.step, self.restored = step, min(step, self.restored)
        if self.reached is not None:
            self.reached = max(self.reached, step)

    def _move(self, step: int, *, placed: bool) -> None:
        self.stand_at(step)
        self.placed, self.prefetched, self._begun = placed, False, None
        self.moves += 1

    def _placed_at_end_of(self, number: int) -> bool:
        return self.placed and self.step == self.steps.epoch_start(number + 1)


class Iteration(Generic[T]):
    """One epoch, or endless steps. It has no effect until the first `next()`.

    An epoch's iterator is disturbed neither by `set_epoch` nor by another iterator: Lightning
    calls `set_epoch` after workers have begun to prefetch, and people look at a batch in mid-epoch.
    Endless iterators share the machine's step.

    It is not a generator, because one that has raised would look finished when it is asked again.
    This goes on from the step that failed.
    """

    def __init__(self, machine: Machine[T]) -> None:
        self._machine = machine
        self._items: Generator[T, None, None] | None = None
        self._step = -1  # Until it has begun.
        self._stop: int | None = None
        self._moves = 0

    def __iter__(self) -> "Iteration[T]":
        return self

    def __next__(self) -> T:
        machine = self._machine
        if self._step < 0:
            self._begin()
        elif self._step != self._stop and self._must_follow():
            self._close()
            machine.prefetched = False  # This iterator's workers lose nothing.
            self._begin()
        if self._step == self._stop:
            raise StopIteration
        try:
            if self._items is None:
                self._items = machine.steps.items(self._step, self._stop)
            item = next(self._items)
        except StopIteration:  # This rank sits the epoch's last step out.
            assert self._stop is not None
            self._advance(self._stop)
            raise
        except BaseException:
            self._items = None
            if self._moves == machine.moves:  # A new iterator goes on from here, too.
                machine.stand_at(self._step)
                machine.placed = True
            raise
        # Before the item is handed out: some trainers never ask again after an epoch's last.
        self._advance(self._step + 1)
        return item

    def _begin(self) -> None:
        self._stop = self._machine.begin()
        self._step, self._moves = self._machine.step, self._machine.moves

    def _must_follow(self) -> bool:
        machine = self._machine
        moved = self._moves != machine.moves
        if self._stop is None:
            return moved or self._step != machine.step
        return moved and machine.placed and machine.steps.follows_seek

    def _advance(self, step: int) -> None:
        self._step = step
        if self._moves == self._machine.moves:
            self._machine.advance(step)
        if step == self._stop:
            self._close()

    def _close(self) -> None:
        if self._items is not None:
            self._items.close()
            self._items = None
