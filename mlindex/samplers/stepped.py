"""What all our samplers share: a step that counts on across epochs, and can be saved and set."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from mlindex.errors import ArgumentError, FormatVersionError, StateError, whole_number
from mlindex.order.phase import Epoch
from mlindex.samplers import guards
from mlindex.samplers.ranks import Ranks

STATE_VERSION = 1
T = TypeVar("T")

_LAST_STEP = 2**62


class SteppedSampler(ABC, Generic[T]):
    """A sampler whose items are a function of the step, so that to resume is to set a number.

    A fresh start, a seek and a restore all take the same path: `_items_from(step)`.
    """

    _state_kind: ClassVar[str]  # A sampler loads only states of its own kind.

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._step = 0
        self._placed = False  # Whether the next iteration starts at `_step`, even in mid-epoch.
        self._asked: int | None = None  # What `set_epoch` chose for the next iteration.
        self._moves = 0  # Tells a live iterator that someone else has moved the step.

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def num_replicas(self) -> int:
        return self._ranks.num_replicas

    @property
    def step(self) -> int:
        """The next step to hand out. A loader's prefetching keeps it ahead of the training loop."""
        return self._step

    def __iter__(self) -> Iterator[T]:
        """This has no effect until the first `next()`, as a DataLoader may call it twice."""
        guards.refuse_second_sharding(self.num_replicas)
        if self._step == 0:
            guards.refuse_dropped_state()
        return _Iteration(self)

    def __len__(self) -> int:
        epoch = self._epoch_at(self._step)
        return sys.maxsize if epoch is None else epoch.stop - epoch.start

    def seek(self, step: int) -> None:
        """Make `step` the next one, at a cost that does not depend on it."""
        self._move(self._checked_step(step), placed=True)
        self._asked = None

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next iteration, but keep a restored position inside that epoch.

        A position restored at the very end of that epoch leaves the next iteration empty. An
        endless sampler has no epochs, and ignores this.
        """
        number, current = whole_number("epoch", epoch), self._epoch_at(self._step)
        if current is None:
            return
        if current.number != number:
            if self._placed:
                guards.refuse_stale_epoch(number, current.number)
            if not self._placed_at_end_of(number):
                self._move(self._epoch_start(number), placed=False)
        self._asked = number

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Plain JSON, the same on every rank, from which the run goes on at `step`.

        Behind a DataLoader with workers, pass the number of steps consumed since the run began.
        """
        step = self._step if step is None else self._checked_step(step)
        header = {"kind": self._state_kind, "state_version": STATE_VERSION, "step": step}
        return header | self._state(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, or raise StateError and change nothing if that cannot be exact."""
        if not isinstance(state, Mapping) or not {"kind", "state_version", "step"} <= state.keys():
            raise StateError("This is not an mlindex sampler's state. Pass what state_dict() gave.")
        try:
            if whole_number("state_version", state["state_version"], 1) > STATE_VERSION:
                raise FormatVersionError(
                    f"The state has format version {state['state_version']}, and this mlindex "
                    f"reads up to {STATE_VERSION}. Upgrade mlindex."
                )
            require_same(state, kind=self._state_kind)
            step = self._checked_step(state["step"])
            self._restore(state, step)
        except (KeyError, TypeError, ArgumentError) as error:
            raise StateError(f"The state is damaged ({type(error).__name__}: {error}).") from error
        self._move(step, placed=True)

    @abstractmethod
    def _items_from(self, step: int, stop: int | None) -> Generator[T, None, None]:
        """The items from `step` up to `stop`, which is its epoch's end. It is closed when done."""

    @abstractmethod
    def _state(self, step: int) -> dict[str, Any]:
        """What a state holds besides the step. It must be cheap, and share nothing mutable."""

    @abstractmethod
    def _restore(self, state: Mapping[str, Any], step: int) -> None:
        """Check `state`, and then adopt what it holds besides the step."""

    def _epoch_at(self, step: int) -> Epoch | None:
        """The epoch that holds `step`, or None if the sampler is endless."""
        return None

    def _epoch_start(self, number: int) -> int:
        return number * len(self)

    def _placed_at_end_of(self, number: int) -> bool:
        return self._placed and self._step == self._epoch_start(number + 1)

    def _checked_step(self, step: int) -> int:
        number = whole_number("step", step)
        if number > _LAST_STEP // self._largest_step():
            raise ArgumentError(f"Step {number:,} is too far: a run can draw 2^62 records.")
        return number

    def _largest_step(self) -> int:
        """The most records that one step draws over all ranks."""
        return self.num_replicas

    def _move(self, step: int, *, placed: bool) -> None:
        self._step, self._placed = step, placed
        self._moves += 1


def require_same(state: Mapping[str, Any], **ours: Any) -> None:
    """Refuse a state that differs in any of these settings."""
    for name, value in ours.items():
        if state[name] != value:
            raise StateError(
                f"The state was saved with {name}={state[name]!r}, and this sampler has "
                f"{name}={value!r}, so the run cannot go on exactly."
            )


class _Iteration(Generic[T]):
    """One epoch, or endless steps.

    It is not a generator, because one that has raised would look like a finished epoch when it is
    asked again. This goes on from the step that failed.
    """

    def __init__(self, sampler: SteppedSampler[T]) -> None:
        self._sampler = sampler
        self._items: Generator[T, None, None] | None = None
        self._moves = -1
        self._stop: int | None = None
        self._finished = False

    def __iter__(self) -> "_Iteration[T]":
        return self

    def __next__(self) -> T:
        sampler = self._sampler
        if self._items is None and not self._finished:
            self._finished = not self._begins()
        if self._finished:
            raise StopIteration
        if self._items is None or self._moves != sampler._moves:
            self._items = self._open()
        try:
            item = next(self._items)
        except StopIteration:  # The epoch has no items for this rank.
            self._finished = True
            raise
        except BaseException:
            sampler._move(sampler._step, placed=True)
            raise
        # Before the item is handed out: some trainers never ask again after an epoch's last.
        sampler._step += 1
        if sampler._step == self._stop:
            self._finished = True
            self._items.close()
        return item

    def _begins(self) -> bool:
        """Whether this iteration yields anything. The first one after a restore may not."""
        sampler = self._sampler
        if sampler._placed and guards.is_discarded_iteration():
            return False
        asked, sampler._asked = sampler._asked, None
        if asked is not None and sampler._placed_at_end_of(asked):
            sampler._placed = False
            return False
        if sampler._placed:
            epoch = sampler._epoch_at(sampler._step)
            guards.refuse_second_skip(sampler._step - (epoch.start if epoch else 0))
        return True

    def _open(self) -> Generator[T, None, None]:
        sampler = self._sampler
        sampler._ranks.check_unchanged()
        epoch = sampler._epoch_at(sampler._step)
        restarts = self._items is None and not sampler._placed
        sampler._move(epoch.start if epoch and restarts else sampler._step, placed=False)
        self._moves, self._stop = sampler._moves, epoch.stop if epoch else None
        return sampler._items_from(sampler._step, self._stop)
