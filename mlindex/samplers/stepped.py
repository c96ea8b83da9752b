"""The one state machine of all our samplers: a step that counts on, and can be saved and set."""

import contextlib
import sys
from collections.abc import Generator, Iterator, Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, ClassVar, Generic, TypeVar

from mlindex.errors import warn, whole_number
from mlindex.order.phase import Epoch
from mlindex.samplers import guards
from mlindex.samplers.base import BaseSampler
from mlindex.samplers.steps import Steps, Yields, load_state, save_state

T = TypeVar("T")

_counted_by_owner = ContextVar("counted_by_owner", default=False)


@contextlib.contextmanager
def counted_by_owner() -> Iterator[None]:
    """Within this block, `state_dict(step)` takes any step without a warning."""
    token = _counted_by_owner.set(True)
    try:
        yield
    finally:
        _counted_by_owner.reset(token)


def described_shares(weights: Mapping[Any, float]) -> str:
    """The largest shares, for a `repr`."""
    total, ranked = sum(weights.values()), sorted(weights.items(), key=lambda item: -item[1])
    parts = [f"{name!r} {weight / total:.1%}" for name, weight in ranked if weight]
    return ", ".join(parts[:8] + ([f"{len(parts) - 8:,} more"] if parts[8:] else []))


class Setting:
    """An attribute of a sampler that its steps hold, and that assigning changes."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, sampler: Any, owner: type | None = None) -> Any:
        return self if sampler is None else getattr(sampler._steps, self._name)

    def __set__(self, sampler: Any, value: Any) -> None:
        if "_steps" in vars(sampler):  # A subclass may assign before it calls our constructor.
            setattr(sampler._steps, self._name, value)


class NextEpoch:
    """`sampler.epoch`: the epoch that the next iteration belongs to. Assigning it sets that."""

    def __get__(self, sampler: Any, owner: type | None = None) -> Any:
        return self if sampler is None else sampler._next_epoch()

    def __set__(self, sampler: Any, epoch: int) -> None:
        sampler.set_epoch(epoch)


class _EpochTarget:
    """`batch_sampler.sampler`, the only place where Lightning announces an epoch to one."""

    def __get__(self, sampler: Any, owner: type | None = None) -> Any:
        return self if sampler is None else SimpleNamespace(set_epoch=sampler._trainer_begins)


class SteppedSampler(BaseSampler[T]):
    """Keeps a place in its `Steps`, so that to resume is to set a number.

    A fresh start, a seek and a restore all take the same path: `steps.items(step, stop)`.
    """

    # Arguments that are read once. A program that assigns one later expects what will not happen.
    _read_once: ClassVar[tuple[str, ...]] = ()

    sampler = _EpochTarget()

    def __init__(self, steps: Steps[T], **arguments: Any) -> None:
        """`arguments` become attributes."""
        vars(self).update(arguments)
        self._steps = steps
        self._step = 0
        self._placed = False  # Whether the next iteration starts at `_step`, even in mid-epoch.
        self._asked: int | None = None  # What `set_epoch` chose for the next iteration.
        self._begun: int | None = None  # The last iteration's epoch, unless the step was moved.
        self._announced: int | None = None  # The trainer's last number for an epoch.
        self._moves = 0  # Tells a running iterator that someone else has moved the step.
        self._restored = 0  # With `_reached`, the steps that a loop can have consumed.
        self._reached: int | None = None
        self._prefetched = False  # Whether the last iteration fed a DataLoader's workers.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._read_once and "_steps" in vars(self) and vars(self).get(name) is not value:
            live = "Call set_probabilities, or make" if name == "probabilities" else "Make"
            warn(
                f"Assigning sampler.{name} does not change what is drawn. {live} a new sampler "
                "and load this one's state into it."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.num_replicas}, step {self.step:,}"
        return f"<{type(self).__name__}: {', '.join([place, *self._described()])}>"

    @property
    def rank(self) -> int:
        return self._steps.ranks.rank

    @property
    def num_replicas(self) -> int:
        return self._steps.ranks.num_replicas

    @property
    def step(self) -> int:
        """The next step to hand out. A loader's prefetching keeps it ahead of the training loop."""
        return self._step

    @property
    def yields(self) -> Yields:
        """What a step is, which decides how a DataLoader must take this sampler."""
        return self._steps.yields

    @property
    def repeats_epoch(self) -> bool:
        """Whether a finished epoch comes again, until `set_epoch` picks another."""
        return self._steps.repeats_epoch

    def __iter__(self) -> Iterator[T]:
        """This has no effect until the first `next()`, as a DataLoader may call it twice."""
        guards.refuse_second_sharding(self.num_replicas)
        if self._step == 0 and not self._steps.resumes_by_epoch:
            guards.refuse_dropped_state()
        return _Iteration(self)

    def __len__(self) -> int:
        epoch = self._steps.epoch_at(self._step)
        return sys.maxsize if epoch is None else epoch.stop - epoch.start

    def epoch_at(self, step: int) -> Epoch | None:
        """The `number`, `start` and `stop` of the epoch that holds `step`. None if endless."""
        return self._steps.epoch_at(self._steps.checked(step))

    def seek(self, step: int) -> None:
        """Make `step` the next one, at a cost that does not depend on it."""
        self._move(self._steps.checked(step), placed=True)
        self._asked = None

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next iteration, but keep a restored position inside that epoch.

        A position restored at the very end of that epoch leaves the next iteration empty. An
        endless sampler has no epochs, and ignores this.
        """
        number, current = whole_number("epoch", epoch), self._steps.epoch_at(self._step)
        if current is None:
            return
        if current.number != number:
            if self._placed:
                guards.refuse_stale_epoch(number, current.number)
            if not self._placed_at_end_of(number):
                self._move(self._steps.epoch_start(number), placed=False)
        self._asked = number

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Plain JSON, the same on every rank, from which the job goes on at `step`.

        Behind a DataLoader with workers, pass the number of steps consumed since the job began.
        `Loader` does that counting for you.
        """
        if step is None:
            return save_state(self._steps, self._step)
        step = self._steps.checked(step)
        if not _counted_by_owner.get():
            self._warn_if_never_consumed(step)
        return save_state(self._steps, step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, or raise StateError and change nothing if that cannot be exact."""
        self._move(load_state(self._steps, state), placed=True)
        self._restored, self._reached = self._step, None

    def _described(self) -> list[str]:
        """What `repr` shows after the rank and the step."""
        return []

    def _move(self, step: int, *, placed: bool) -> None:
        self._stand_at(step)
        self._placed, self._begun, self._prefetched = placed, None, False
        self._moves += 1

    def _stand_at(self, step: int) -> None:
        self._steps.stand_at(step)
        self._step, self._restored = step, min(step, self._restored)
        if self._reached is not None:
            self._reached = max(self._reached, step)

    def _placed_at_end_of(self, number: int) -> bool:
        return self._placed and self._step == self._steps.epoch_start(number + 1)

    def _next_epoch(self) -> int:
        """The epoch that the next iteration belongs to."""
        if self._asked is not None and not self._placed:
            return self._asked
        if self._begun is not None and self.repeats_epoch:
            return self._begun
        current = self._steps.epoch_at(self._step)
        return 0 if current is None else current.number

    def _trainer_begins(self, epoch: int) -> None:
        """Move on from an epoch that a trainer has cut short.

        Its numbers need not be ours, so this never goes back and never undoes a restore.
        """
        is_new, self._announced = self._announced not in (None, epoch), epoch
        if self._placed or self._steps.epoch_at(self._step) is None:
            return
        wanted = max(epoch, self._begun + 1 if is_new and self._begun is not None else 0)
        if wanted > self._next_epoch():
            self.set_epoch(wanted)

    def _begin(self) -> tuple[int, int | None]:
        """Stand at the first step of a new iteration, and return that step and its stop."""
        steps = self._steps
        steps.ranks.check_unchanged()
        guards.warn_of_copies_in_workers(steps.ranks)
        epoch = steps.epoch_at(self._step)
        if epoch is None:
            if self._prefetched:
                guards.warn_of_prefetched_steps()
            self._prefetched = guards.feeds_workers()
        elif self._placed and guards.is_discarded_iteration():
            # The loader had finished its epoch. What is left of it is what `drop_last` dropped.
            self._move(epoch.start if self._step == epoch.start else epoch.stop, placed=True)
            return self._step, self._step
        elif self._asked is not None and self._placed_at_end_of(self._asked):
            self._placed, self._asked = False, None
            return self._step, self._step
        elif not self._placed:
            self._stand_at(steps.epoch_start(self._next_epoch()))
            guards.check_trainers_epoch(self._next_epoch(), may_replay=steps.may_replay)
            epoch = steps.epoch_at(self._step)
        if self._placed:
            guards.refuse_second_skip(self._step - (epoch.start if epoch else 0))
        self._placed, self._asked, self._begun = False, None, epoch.number if epoch else None
        return self._step, epoch.stop if epoch else None

    def _warn_if_never_consumed(self, step: int) -> None:
        if step < self._restored:
            fault = "lies before this sampler's restored step, so records would repeat"
        elif self._reached is not None and step > self._reached:
            fault = "lies past all that this sampler has handed out, so records would be skipped"
        else:
            return
        unit = "positions, not batches," if self.yields == "positions" else "batches"
        warn(
            f"The step given to state_dict {fault}. Count this rank's {unit} since the job began, "
            "across epochs and restarts, or let mlindex.Loader count."
        )


class _Iteration(Generic[T]):
    """One epoch, or endless steps.

    An epoch's iterator is disturbed neither by `set_epoch` nor by another iterator: Lightning
    calls `set_epoch` after workers have begun to prefetch, and people look at a batch in mid-epoch.
    Endless iterators share the sampler's step.

    It is not a generator, because one that has raised would look finished when it is asked again.
    This goes on from the step that failed.
    """

    def __init__(self, sampler: SteppedSampler[T]) -> None:
        self._sampler = sampler
        self._items: Generator[T, None, None] | None = None
        self._step = -1  # Until it has begun.
        self._stop: int | None = None
        self._moves = 0

    def __iter__(self) -> "_Iteration[T]":
        return self

    def __next__(self) -> T:
        sampler = self._sampler
        if self._step < 0:
            self._begin()
        elif self._step != self._stop and self._must_follow():
            self._close()
            sampler._prefetched = False  # This iterator has lost nothing.
            self._begin()
        if self._step == self._stop:
            raise StopIteration
        try:
            if self._items is None:
                self._items = sampler._steps.items(self._step, self._stop)
            item = next(self._items)
        except StopIteration:  # This rank sits the epoch's last step out.
            assert self._stop is not None
            self._advance(self._stop)
            raise
        except BaseException:
            self._items = None
            if self._moves == sampler._moves:  # A new iterator goes on from here, too.
                sampler._move(self._step, placed=True)
                self._moves = sampler._moves
            raise
        # Before the item is handed out: some trainers never ask again after an epoch's last.
        self._advance(self._step + 1)
        return item

    def _begin(self) -> None:
        self._step, self._stop = self._sampler._begin()
        self._moves = self._sampler._moves

    def _must_follow(self) -> bool:
        sampler = self._sampler
        moved = self._moves != sampler._moves
        if self._stop is None:
            return moved or self._step != sampler._step
        return moved and sampler._placed and sampler._steps.follows_seek

    def _advance(self, step: int) -> None:
        self._step, sampler = step, self._sampler
        if self._moves == sampler._moves:
            # Straight into its dict, as `__setattr__` would double the cost of a position.
            place = vars(sampler)
            place["_step"], place["_placed"] = step, False
            place["_reached"] = max(step, sampler._reached or 0)
        if step == self._stop:
            self._close()

    def _close(self) -> None:
        if self._items is not None:
            self._items.close()
            self._items = None
