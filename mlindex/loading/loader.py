"""`Loader`: a sampler's batches, counted where the training loop takes them."""

import json
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from mlindex.errors import ArgumentError, StateError, warn, whole_number
from mlindex.index.index import Index, SourceView
from mlindex.loading.agreement import calling_lines, check_ranks_agree
from mlindex.loading.dataset import RecordDataset
from mlindex.loading.grouping import Grouping
from mlindex.loading.pipeline import Loaded, Pipeline
from mlindex.samplers import guards
from mlindex.samplers.mixture.sampler import MixtureOfSamplers
from mlindex.samplers.stepped import SteppedSampler

STATE_KEY = "mlindex"

_REFUSED = {
    "in_order": "batches that overtake each other cannot be counted",
    "shuffle": "the sampler decides the order",
    "batch_sampler": "the sampler is its first argument",
}


class Loader:
    """Loads a sampler's batches, and keeps the sampler at the step that the loop will get next.

    Whatever workers have prefetched, `state_dict()` therefore resumes with no repeat and no gap.

    Args:
        sampler: Any of mlindex's samplers.
        dataset: What turns the sampler's records or positions into items. By default it is
            `RecordDataset()`, which passes records on as they are.
        max_steps: The step at which to stop. An endless loader then has that length.
        check_ranks: Whether to check at the first batch that the ranks of a process group agree
            on the index, the seed, the shares and the step.
        options: A DataLoader's, such as `num_workers`, `collate_fn` and `pin_memory`. Only a
            sampler of positions takes `batch_size` and `drop_last`.
    """

    batch_sampler = None  # Trainers look for one, to wrap it or to set its epoch.

    def __init__(
        self,
        sampler: SteppedSampler[Any],
        dataset: Any = None,
        *,
        max_steps: int | None = None,
        check_ranks: bool = True,
        **options: Any,
    ) -> None:
        self.sampler = _checked_sampler(sampler)
        self.dataset = _checked_dataset(sampler, RecordDataset() if dataset is None else dataset)
        self._max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        self._unchecked = calling_lines() if check_ranks else None
        self._machine = sampler.machine
        self.grouping, in_lists = _grouping(sampler, options)
        collate_fn = options.pop("collate_fn", None)
        self._pipeline = Pipeline(
            sampler, self.dataset, self.grouping, collate_fn, _checked(options), in_lists=in_lists
        )
        self._iterators = self._batches_given = self._skipped = 0
        self._restored: tuple[int, int] | None = None  # A step and the machine's moves by then.
        self._ahead: _Ahead | None = None

    def __repr__(self) -> str:
        end = "" if self._max_steps is None else f" of {self._max_steps:,}"
        return f"<Loader at step {self.step:,}{end}: {self.sampler!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": None}

    @property
    def step(self) -> int:
        """The next step that the loop will get. It counts batches, across epochs and restarts."""
        return self.grouping.number_at(self._machine.step)

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration belongs to. An endless loader's is 0."""
        return self._machine.next_epoch

    @property
    def endless(self) -> bool:
        return self._machine.steps.epoch_at(self._machine.step) is None

    @property
    def collate_fn(self) -> Callable[[Any], Any] | None:
        """None stands for the default."""
        return self._pipeline.finish.collate_fn

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any] | None) -> None:
        self._drop_ahead()
        self._pipeline.collate_with(collate_fn)

    def __len__(self) -> int:
        """The batches of an epoch. An endless loader has `max_steps`, or else `sys.maxsize`."""
        if self.endless:
            return sys.maxsize if self._max_steps is None else self._max_steps
        return self.grouping.length_at(self._machine.step, len(self.sampler))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Go on if endless, or else start the epoch again, from a restored step if it has one."""
        guards.refuse_second_sharding(self.sampler.num_replicas)
        machine = self._machine
        if machine.step == 0 and not machine.placed:
            guards.refuse_dropped_state()
        reached = self.step
        if self._has_ended:
            machine.placed = True
        elif self._restored and self._restored[1] == machine.moves and not machine.placed:
            machine.stand_at(self._restored[0])
            machine.placed = True
        machine.rewind()
        if reached - self.step > 1 and not machine.steps.may_replay:
            warn(
                "This epoch starts again with the same Poisson batches, which falsifies privacy "
                "accounting. Call set_epoch if you cut epochs short."
            )
        self._release(self._iterators)
        self._iterators += 1
        return _Iterator(self, self._iterators)

    def peek(self) -> Any:
        """The batch of `step`. It is kept for the loop, and nothing moves."""
        self._machine.steps.ranks.check_unchanged()
        loaded = self._look()
        if loaded is None:
            raise StateError(
                f"There is no batch to peek at: the loader ends at step {self.step:,}."
            )
        return loaded.batch

    def seek(self, step: int) -> None:
        """Make `step` the next one. A running loop goes on from there."""
        machine = self._machine
        wanted = self.grouping.step_of(whole_number("step", step), machine.step)
        machine.seek(machine.steps.checked(wanted))

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch, but keep a restored step inside it. An endless loader ignores this."""
        if not (self._has_ended and whole_number("epoch", epoch) >= self.epoch):
            self.sampler.set_epoch(epoch)

    def set_probabilities(self, probabilities: Any) -> None:
        """Mix by these shares from `step` on. Call it at the same step on every rank."""
        if not hasattr(self.sampler, "set_probabilities"):
            raise ArgumentError(
                f"A {type(self.sampler).__name__} has no shares. Mix sources with "
                "MultiLevelBatchSamplerMultiSource, or samplers with MixtureOfSamplers."
            )
        self.sampler.set_probabilities(probabilities)

    def state_dict(self) -> dict[str, str]:
        """The same on every rank. It is one text, so that any checkpoint format keeps it whole."""
        state = self.sampler.state_dict() | self._machine.steps.loader_state()
        state["loader"] = self.grouping.saved(self._machine.step)
        return {STATE_KEY: json.dumps(state, separators=(",", ":"))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a Loader's state or a sampler's, or raise StateError and change nothing."""
        counts = None
        if isinstance(state, Mapping) and STATE_KEY in state:
            try:
                state = json.loads(state[STATE_KEY])
                counts = [whole_number(key, state["loader"][key]) for key in ("step", "in_epoch")]
            except (ValueError, TypeError, KeyError) as error:
                raise StateError(
                    f"The state is damaged ({type(error).__name__}: {error}). Load an earlier "
                    "checkpoint."
                ) from None
        self.sampler.load_state_dict(state)
        self.grouping.restore(self._machine.step, counts)

    def stats(self) -> dict[str, Any]:
        """The `batches` that this rank's loop has got, and the records `skipped` in them.

        A sampler of records adds its own `stats()`, which include what was prefetched.
        """
        own = {"batches": self._batches_given, "skipped": self._skipped}
        return (self.sampler.stats() if hasattr(self.sampler, "stats") else {}) | own

    @property
    def _has_ended(self) -> bool:
        return self._max_steps is not None and self.step >= self._max_steps

    def _begin(self) -> int | None:
        """Start an iteration, and return the sampler's step at which it stops."""
        machine = self._machine
        placed, stop = machine.placed, machine.begin()
        is_restored = placed and stop not in (None, machine.step)
        self._restored = (machine.step, machine.moves) if is_restored else None
        if self._unchecked is not None:
            made_at, self._unchecked = self._unchecked, None
            check_ranks_agree(self.sampler, made_at)
        return stop

    def _look(self) -> Loaded | None:
        """What comes next, or None at the end of an epoch or at `max_steps`."""
        machine = self._machine
        if self._ahead is None or self._ahead.place != (machine.step, machine.moves):
            self._drop_ahead()
            most = None if self._max_steps is None else max(0, self._max_steps - self.step)
            if most == 0:
                return None
            batches = self._pipeline.batches(machine.step, most)
            self._ahead = _Ahead(batches, (machine.step, machine.moves))
        try:
            self._ahead.held = self._ahead.held or next(self._ahead.batches, None)
        except BaseException:
            self._ahead = None
            raise
        return self._ahead.held

    def _take(self, stop: int | None) -> Loaded | None:
        """Hand over what comes next, and move past it."""
        machine = self._machine
        try:
            loaded = self._look()
        except BaseException:
            machine.placed = True  # A new iterator goes on from the failed step, too.
            raise
        if loaded is not None:
            assert self._ahead is not None
            machine.advance(self.grouping.settled(loaded.after, stop))
            self._ahead.held, self._ahead.place = None, (machine.step, machine.moves)
            self._batches_given += 1
            self._skipped += loaded.skipped
        elif stop is not None and not self._has_ended:
            machine.advance(stop)  # This rank has no batch in the rest of the epoch.
        if machine.step == stop:
            self._restored = self.grouping.resumed = None
        if loaded is None or machine.step == stop:
            self._drop_ahead()
        return loaded

    def _release(self, iterator: int) -> None:
        """Stop the workers of an iterator that has ended, unless they hold a peeked batch."""
        if iterator == self._iterators and self._ahead and self._ahead.held is None:
            self._drop_ahead()

    def _drop_ahead(self) -> None:
        if self._ahead is not None:
            ahead, self._ahead = self._ahead, None
            ahead.batches.close()


class _Ahead:
    """The batches from `place` on, which is a step and the machine's moves. `held` is the first."""

    def __init__(self, batches: Generator[Loaded, None, None], place: tuple[int, int]) -> None:
        self.batches, self.place = batches, place
        self.held: Loaded | None = None


class _Iterator:
    """It begins at the first `next()`, and again wherever a seek or a restore points."""

    def __init__(self, loader: Loader, number: int) -> None:
        self._loader, self._number = loader, number
        self._moves: int | None = None
        self._step = 0
        self._stop: int | None = None
        self._finished = False

    def __del__(self) -> None:
        self._loader._release(self._number)

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        loader, machine = self._loader, self._loader._machine
        if self._finished:
            raise StopIteration
        is_current = self._number == loader._iterators
        moved = is_current and self._moves != machine.moves
        if self._step == self._stop and not (moved and machine.placed):
            self._finished = True
            raise StopIteration
        if not is_current:
            raise StateError(
                "This iterator ended when a newer one was made of the same Loader. To look at a "
                "batch while a loop runs, use loader.peek()."
            )
        if moved:
            self._stop, self._moves = loader._begin(), machine.moves
        elif machine.step != self._step:  # Someone has iterated the sampler itself meanwhile.
            machine.stand_at(self._step)
        self._step = machine.step
        loaded = None if self._step == self._stop else loader._take(self._stop)
        self._step, self._finished = machine.step, loaded is None
        if loaded is None:
            raise StopIteration
        return loaded.batch


def _checked_sampler(sampler: Any) -> SteppedSampler[Any]:
    if not isinstance(sampler, SteppedSampler):
        raise ArgumentError(
            f"Loader takes one of mlindex's samplers first and the dataset second, but got a "
            f"{type(sampler).__name__} first. Other samplers have no step to go back to, so give "
            "them to a DataLoader."
        )
    if isinstance(sampler, MixtureOfSamplers):
        sampler.state_dict()  # It raises if a child cannot seek, and names that child.
    return sampler


def _checked_dataset(sampler: SteppedSampler[Any], dataset: Any) -> Any:
    name, yields = type(sampler).__name__, sampler.machine.steps.yields
    passes_on = getattr(type(dataset), "__getitem__", None) is RecordDataset.__getitem__
    if passes_on and yields in ("positions", "position lists"):
        raise ArgumentError(
            f"A {name} yields positions, and RecordDataset takes records. Pass the dataset that "
            "the positions are in, as in Loader(sampler, index), or use MultiLevelBatchSampler."
        )
    if isinstance(dataset, Index | SourceView) and yields in ("record lists", "columns"):
        raise ArgumentError(
            f"A {name} reads its index by itself, and yields records. Leave the dataset out, or "
            "pass a RecordDataset."
        )
    if callable(dataset) and not hasattr(dataset, "__getitem__"):
        raise ArgumentError("The dataset is a function. Pass RecordDataset(function).")
    return dataset


def _grouping(sampler: SteppedSampler[Any], options: dict[str, Any]) -> tuple[Grouping, bool]:
    """Take the options for batches out of `options`. Also say whether a step is a list of keys."""
    steps = sampler.machine.steps
    if steps.yields == "positions" or (steps.yields == "anything" and "batch_size" in options):
        size, drop_last = options.pop("batch_size", 1), bool(options.pop("drop_last", False))
        size = None if size is None else whole_number("batch_size", size, 1)
        return Grouping(steps, size, drop_last), size is not None
    for name in ("batch_size", "drop_last"):
        if options.pop(name, None):
            raise ArgumentError(
                f"A {type(sampler).__name__} makes its own batches, so Loader takes no {name}. "
                "Set that on the sampler."
            )
    return Grouping(steps), steps.yields != "columns"


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """The options that need a DataLoader."""
    for name, reason in _REFUSED.items():
        harmless = name == "in_order"
        if bool(value := options.pop(name, harmless)) != harmless:
            raise ArgumentError(f"Loader cannot take {name}={value!r}: {reason}.")
    return {name: value for name, value in options.items() if value not in (None, False)}
