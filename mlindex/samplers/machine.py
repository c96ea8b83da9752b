"""The one state machine of all our samplers and the Loader: a place in some `Steps`."""

import copy
import itertools
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from mlindex.errors import StateError
from mlindex.samplers import guards
from mlindex.samplers.ranks import Agreement
from mlindex.samplers.steps import Figures, Steps

T = TypeVar("T")
# From a step and its epoch's stop to the items between them, each with the step that follows it.
Feed: TypeAlias = Callable[[int, int | None], Iterator[tuple[T, int]]]


class Untaken(NamedTuple):
    """For each source, the sums over all the steps before `stop` that `set_epoch` has skipped."""

    stop: int
    figures: dict[str, dict[str, int | float]]


class Machine(Generic[T]):
    """A fresh start, a seek and a restore all take the same path: `steps.items(step, stop)`.

    Attributes:
        step: The next step to hand out.
        placed: Whether the next iteration starts at `step`, even in mid-epoch.
        moves: Counts seeks, restores and changes of epoch, so that an iterator can notice one.
        restored, reached: The first and last step that a loop can be at. `reached` is None until
            something has been handed out.
        untaken: One for each epoch that was left for a later one. A state holds only the last.
        prefetch: What the last iteration has given to a DataLoader's workers, if it had any.
        agreement: The check of ranks, unless it is turned off or a mixture makes it.
        is_child: Whether a mixture keeps this place, and so counts its steps.
    """

    def __init__(self, steps: Steps[T]) -> None:
        self.steps = steps
        self.step = self.moves = self.restored = 0
        self.reached: int | None = None
        self.placed = self.is_child = False
        self.untaken: tuple[Untaken, ...] = ()
        self.prefetch: guards.Prefetch | None = None
        self._asked: int | None = None  # What `set_epoch` chose for the next iteration.
        self._begun: int | None = None  # The last iteration's epoch, unless the step was moved.
        self._resumed: int | None = None  # Where that iteration was placed, until its epoch ends.
        self._announced: int | None = None  # The trainer's last number for an epoch.
        self._loop: weakref.ref[Loop[Any]] | None = None
        self._taken = 0  # The batches that a Loader's last loop took.
        self._no_skipping: str | None = None  # Why its next may not skip the rest of a left epoch.
        self._times_left = 0  # How often the sampler's own iterators have left this epoch early.
        self._origin = 0  # The step of the last move, or where endless steps last began.
        self.agreement = Agreement() if steps.ranks.checked else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no iterators, and no counterpart on the other ranks."""
        return vars(self) | dict.fromkeys(["prefetch", "_loop", "agreement"]) | {"_taken": 0}

    @property
    def next_epoch(self) -> int:
        """The epoch that the next iteration belongs to."""
        if self._asked is not None and not self.placed:
            return self._asked
        if self._begun is not None and self.steps.repeats_epoch:
            return self._begun
        current = self.steps.epoch_at(self.step)
        return 0 if current is None else current.number

    @property
    def loop(self) -> "Loop[Any] | None":
        """The Loader's iterator that is running."""
        loop = self._loop() if self._loop else None
        return None if loop is None or loop.is_finished else loop

    def iteration(self) -> "Iteration[T]":
        """The sampler's own iterator. While a Loader's loop runs, it leaves the place to that."""
        machine = self if self.loop is None else copy.copy(self)
        return Iteration(machine, machine._numbered_items)

    def new_loop(
        self, feed: Feed[Any], has_ended: Callable[[], bool], *, has_limit: bool
    ) -> "Loop[Any]":
        """A Loader's iterator, which replaces the last one. `step` is at once where it starts."""
        self._no_skipping, self._times_left = None, 0
        if self.steps.ranks.num_replicas > 1:
            self._no_skipping = "the other ranks may not have"
        elif has_limit:
            self._no_skipping = "max_steps would count the rest of it as taken"
        if self.loop is not None:
            self.loop.replace()
        if not has_ended():
            self._rewind()
        loop = Loop(self, feed, has_ended)
        self._loop = weakref.ref(loop)
        return loop

    def seek(self, step: int) -> None:
        self._move(step, placed=True)
        self._asked = None

    def restore(self, step: int) -> None:
        self._move(step, placed=True)
        self.restored, self.reached, self.untaken = step, None, ()

    def consumed(self) -> Figures:
        """What all ranks have taken of each source."""
        drawn = self.steps.consumed(self.step)
        return _less(drawn, self.untaken[-1].figures) if self.untaken else drawn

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
                if number < current.number:
                    self.steps.draw_anew()
                elif self.step:  # A job that begins with a later epoch has resumed by its number.
                    self._leave(self.steps.epoch_start(number))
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

    def begin(self) -> int | None:
        """Start an iteration at `step`, and return its stop."""
        self.steps.ranks.check()
        self.steps.check_start()
        if (due := guards.trainers_epoch()) > self.next_epoch:
            self.announce_epoch(due)
        if self.placed or self._asked is not None or self._announced is not None:
            self._times_left = 0
        elif self._times_left > 1:  # Once may have been a trial before the training.
            guards.refuse_same_start(self.next_epoch)
        self._rewind()
        if self._was_left_early():
            left = self.next_epoch
            raise StateError(
                f"The last loop left epoch {left} early, and {self._no_skipping}. Call "
                f"loader.set_epoch({left + 1}) on every rank to go on with the next epoch, or "
                f"loader.set_epoch({left}) to start this one again."
            )
        waiting, epoch = guards.running_prefetch(), self.steps.epoch_at(self.step)
        if epoch is None:
            if self.prefetch is not None and self.prefetch.waiting is not waiting:
                self._stand_at(self.prefetch.step_after(self.step))
            self._origin = self.step
        elif self.placed and guards.is_finished_iteration():
            # The loader had finished its epoch. What is left of it is what `drop_last` dropped.
            self._move(epoch.start if self.step == epoch.start else epoch.stop, placed=True)
            return self.step
        elif self._asked is not None and self._placed_at_end_of(self._asked):
            self.placed, self._asked = False, None
            return self.step
        if self.placed:
            guards.refuse_second_skip(self.step - (epoch.start if epoch else 0))
            self._resumed = self.step if epoch else None
        if self.agreement is not None:
            self.agreement.check_settings(self.steps.ranks, self.step, self._shared_settings)
        self.placed, self._asked, self._begun = False, None, epoch.number if epoch else None
        self._taken = 0
        if not self.is_child:
            self.prefetch = None if waiting is None else guards.Prefetch(waiting, self.step)
        return epoch.stop if epoch else None

    def advance(self, step: int, stop: int | None) -> None:
        """Note that all before `step` has been handed out, in an iteration that ends at `stop`."""
        if step <= self.step:  # Another iterator has gone further.
            self.steps.draw_anew()
        self.step, self.placed = step, False
        if self.reached is None or step > self.reached:
            self.reached = step
        if step == stop:
            self._resumed, self._times_left = None, 0

    def check_same_step(self) -> None:
        if self.agreement is not None:
            self.agreement.check_step(self._origin)

    def count_batch(self) -> None:
        self._taken += 1

    def count_left_epoch(self) -> None:
        self._times_left += self.steps.repeats_when_left

    def fail_at(self, step: int) -> None:
        """Make a new iterator go on from the step that failed."""
        self._stand_at(step)
        self.placed = True

    def _shared_settings(self, step: int) -> dict[str, Any]:
        return {"kind": self.steps.kind} | self.steps.shared_settings(step)

    def _numbered_items(self, step: int, stop: int | None) -> Iterator[tuple[T, int]]:
        items = zip(self.steps.items(step, stop), itertools.count(step + 1))
        may_sit_out = self.steps.padding is False
        return (pair for pair in items if pair[0] is not None) if may_sit_out else items

    def _rewind(self) -> None:
        """Stand where a new iteration starts, unless only the caller can know where that is."""
        if self.placed or self.steps.epoch_at(self.step) is None:
            return
        if not self._was_left_early():
            resumed = self._resumed
            start = self.steps.epoch_start(self.next_epoch) if resumed is None else resumed
            if start < self.step:
                self.steps.draw_anew()
            self._stand_at(start)
            self._taken = 0
        elif self._no_skipping is None:
            self.set_epoch(self.next_epoch + 1)

    def _was_left_early(self) -> bool:
        """Whether a Loader has trained on a part of this epoch, and no other has been chosen."""
        if self._taken < 2 or self.placed or self._asked is not None or self.steps.evaluates:
            return False
        current = self.steps.epoch_at(self.step)
        return current is not None and current.number == self._begun

    def _leave(self, stop: int) -> None:
        """Note that the steps up to `stop` are never taken."""
        if taken := self.consumed():
            self.untaken += (Untaken(stop, _less(self.steps.consumed(stop), taken)),)

    def _stand_at(self, step: int) -> None:
        """Change the step without disturbing an epoch's running iterator."""
        self.steps.stand_at(step)
        self.step, self.restored = step, min(step, self.restored)
        self.untaken = self.untaken[: bisect_right(self.untaken, step, key=lambda one: one.stop)]
        if self.reached is not None:
            self.reached = max(self.reached, step)

    def _move(self, step: int, *, placed: bool) -> None:
        self._stand_at(step)
        self.placed, self._origin = placed, step
        self.prefetch = self._begun = self._resumed = None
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

    def __init__(self, machine: Machine[Any], feed: Feed[T]) -> None:
        self._machine, self._feed = machine, feed
        self._items: Iterator[tuple[T, int]] | None = None  # Dropping it ends its threads.
        self._step = -1  # Until it has begun.
        self._stop: int | None = None
        self._moves = 0
        self._look_ends = 0  # Up to this step, somebody may only have looked at some batches.

    def __del__(self) -> None:
        is_left = self._stop is not None and self._look_ends < self._step < self._stop
        if is_left and self._moves == self._machine.moves:
            self._machine.count_left_epoch()

    def __iter__(self) -> "Iteration[T]":
        return self

    def __next__(self) -> T:
        machine = self._machine
        if self._step < 0 or self._must_follow():
            self._items = None
            self._stop = machine.begin()
            self._step, self._moves = machine.step, machine.moves
            are_positions = machine.steps.yields == "positions"
            self._look_ends = machine.step + guards.steps_of_a_look(are_positions=are_positions)
        if self._step == self._stop:
            raise StopIteration
        try:
            if self._items is None:
                self._items = self._feed(self._step, self._stop)
            item, after = next(self._items)
        except StopIteration:  # This rank sits the rest of the epoch out.
            if self._stop is not None:
                self._advance(self._stop)
            raise
        except BaseException:
            self._items = None
            if self._moves == machine.moves:
                machine.fail_at(self._step)
            raise
        # Before the item is handed out: some trainers never ask again after an epoch's last.
        self._advance(after)
        return item

    def _must_follow(self) -> bool:
        machine = self._machine
        moved = self._moves != machine.moves
        if self._stop is None:
            return moved or self._step != machine.step
        is_sought = moved and machine.placed and not machine.steps.resumes_by_epoch
        return is_sought and self._step != self._stop

    def _advance(self, step: int) -> None:
        self._step = step
        if self._moves == self._machine.moves:
            self._machine.advance(step, self._stop)
        if step == self._stop:
            self._items = None


class Loop(Iteration[T]):
    """The iteration of a Loader. Nothing lies between it and the training loop.

    So it follows every move at once, and its machine can count its batches. It ends early when
    `has_ended` says so.
    """

    def __init__(self, machine: Machine[Any], feed: Feed[T], has_ended: Callable[[], bool]) -> None:
        super().__init__(machine, feed)
        self._has_ended = has_ended
        self.is_finished = self._is_replaced = False

    def __del__(self) -> None:
        """Its machine knows from the count of its batches whether it was left."""

    def __next__(self) -> T:
        if self._is_replaced and self._step != self._stop:
            raise StateError(
                "This iterator ended when a newer one was made of a Loader with the same sampler. "
                "To look at a batch while a loop runs, use loader.peek(). Give each Loader a "
                "sampler of its own."
            )
        try:
            if self.is_finished or self._is_replaced or self._has_ended():
                raise StopIteration
            if self._step not in (-1, self._stop):  # A second batch is more than a look.
                self._machine.check_same_step()
            batch = super().__next__()
        except StopIteration:
            self.is_finished, self._items = True, None
            raise
        self._machine.count_batch()
        return batch

    def replace(self) -> None:
        self._is_replaced, self._items = True, None

    def _must_follow(self) -> bool:
        # After its last batch, only a rollback is followed. Another epoch needs a new loop.
        machine = self._machine
        return self._moves != machine.moves and (self._step != self._stop or machine.placed)


def _less(figures: Figures, part: Figures) -> Figures:
    return {
        source: {name: figure - part.get(source, {}).get(name, 0) for name, figure in own.items()}
        for source, own in figures.items()
    }
