"""`Loader`: a sampler's batches, counted where the training loop takes them."""

import json
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from mlindex.errors import ArgumentError, StateError, whole_number
from mlindex.index.index import Index, SourceView
from mlindex.loading.dataset import RecordDataset, SkipCounts
from mlindex.loading.pipeline import BatchPipeline, Collation, Grouping, Loaded
from mlindex.samplers import guards
from mlindex.samplers.base import SteppedSampler
from mlindex.samplers.machine import Untaken
from mlindex.samplers.mixture import MixtureOfSamplers
from mlindex.samplers.steps import damaged

STATE_KEY = "mlindex"

_REFUSED = {
    "in_order": "batches that overtake each other cannot be counted",
    "shuffle": "the sampler decides the order",
    "batch_sampler": "the sampler is its first argument",
}
# A DataLoader's options that ask for nothing when they are 0, False or None.
_OFF_BY_DEFAULT = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn", "timeout"),
    *("multiprocessing_context", "generator", "pin_memory", "pin_memory_device"),
)


class Loader:
    """Loads a sampler's batches, and keeps the sampler at the step that the loop will get next.

    Whatever workers have prefetched, `state_dict()` therefore resumes with no repeat and no gap.

    Args:
        sampler: Any of mlindex's samplers.
        dataset: What turns the sampler's records or positions into items. By default it is
            `RecordDataset()`, which passes records on as they are.
        max_steps: The step at which to stop. An endless loader then has that length.
        check_ranks: If false, it is as if the sampler had been made with `check_ranks=False`.
        options: A DataLoader's, such as `num_workers`, `collate_fn` and `pin_memory`. Only a
            sampler of positions takes `batch_size` and `drop_last`.

    Attributes:
        padding: How many records of the loop's last batch are repeats or stand-ins, which are there
            only so that this rank makes the step. They come last in the batch.
    """

    batch_sampler = None  # Trainers look for one, to wrap it or to set its epoch.
    padding = 0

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
        self._machine = sampler.machine
        if not check_ranks:
            self._machine.agreement = None
        self.grouping, in_lists = _grouping(sampler, options)
        collation = Collation(self.dataset, options.pop("collate_fn", None), in_lists)
        self._pipeline = BatchPipeline(sampler, self.grouping, collation, _checked(options))
        self._batches_given = self._skipped = 0
        self._ahead: _Ahead | None = None

    def __repr__(self) -> str:
        end = "" if self._max_steps is None else f" of {self._max_steps:,}"
        return f"<Loader at step {self.step:,}{end}: {self.sampler!r}>"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("sampler", "dataset", "batch_size") and "_pipeline" in vars(self):
            raise ArgumentError(
                f"Assigning loader.{name} would not change what is loaded. Make a new Loader and "
                "load this one's state into it."
            )
        super().__setattr__(name, value)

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
    def max_steps(self) -> int | None:
        return self._max_steps

    @property
    def endless(self) -> bool:
        return self._machine.steps.epoch_at(self._machine.step) is None

    @property
    def collate_fn(self) -> Callable[[Any], Any] | None:
        """None stands for the default."""
        return self._pipeline.collation.collate_fn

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
        """Go on if endless. Otherwise start an epoch, from a restored step if it has one."""
        guards.refuse_second_sharding(self.sampler.num_replicas)
        if self._machine.step == 0 and not self._machine.placed:
            guards.refuse_dropped_state()
        has_limit = self._max_steps is not None
        return self._machine.new_loop(self._batches, self._has_ended, has_limit=has_limit)

    def peek(self) -> Any:
        """The batch of `step`. It is kept for the loop, and nothing moves."""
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
        if not (self._has_ended() and whole_number("epoch", epoch) >= self.epoch):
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
        state = self.sampler.state_dict()
        state["loader"] = self.grouping.saved(self._machine.step)
        if untaken := self._machine.untaken:
            state["untaken"] = untaken[-1]
        return {STATE_KEY: json.dumps(state, separators=(",", ":"))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a Loader's state or a sampler's, or raise StateError and change nothing."""
        counts = untaken = None
        if isinstance(state, Mapping) and STATE_KEY in state:
            try:
                state = json.loads(state[STATE_KEY])
                counts = [whole_number(key, state["loader"][key]) for key in ("step", "in_epoch")]
                untaken = msgspec.convert(state.pop("untaken", None), Untaken | None)
            except (ValueError, TypeError, KeyError) as error:
                raise damaged(f"{type(error).__name__}: {error}") from None
        self.sampler.load_state_dict(state)
        self.grouping.restore(self._machine.step, counts)
        self._machine.untaken = (untaken,) if untaken else ()

    def stats(self) -> dict[str, Any]:
        """The `batches` that this rank's loop has got, and the records `skipped` in them.

        A sampler of records adds its own `stats()`, which include what was prefetched.
        """
        own = {"batches": self._batches_given, "skipped": self._skipped}
        return (self.sampler.stats() if hasattr(self.sampler, "stats") else {}) | own

    def consumed(self) -> dict[str, dict[str, Any]]:
        """What the whole job has taken of each source before `step`, on all ranks and restarts."""
        if not (found := self._machine.consumed()):
            raise ArgumentError(
                "Only a sampler of an index, or a mixture of such samplers, knows its sources."
            )
        return found

    def _has_ended(self) -> bool:
        return self._max_steps is not None and self.step >= self._max_steps

    def _batches(self, step: int, stop: int | None) -> Generator[tuple[Any, int], None, None]:
        """The loop's feed. Its machine stands at `step`, and moves past each batch it is given."""
        counts, epoch = SkipCounts(), self._machine.steps.epoch_at(step)
        is_all = epoch is not None and step == epoch.start and self.sampler.num_replicas == 1
        try:
            while (loaded := self._look()) is not None:
                assert self._ahead is not None
                step = self.grouping.settled(loaded.after, stop)
                counts.add(loaded.counts)
                if step == stop:  # The loop may never ask again after this batch.
                    self._judge(counts, is_all=is_all)
                    self.grouping.resumed = None
                self._ahead.held, self._ahead.place = None, (step, self._machine.moves)
                self.padding = loaded.padding
                self._batches_given += 1
                self._skipped += loaded.counts.skipped
                yield loaded.batch, step
            self._judge(counts, is_all=False)  # This rank sits the rest of the epoch out.
        finally:
            if self._ahead is not None and self._ahead.held is None:  # Nobody has peeked.
                self._drop_ahead()

    def _judge(self, epoch: SkipCounts, *, is_all: bool) -> None:
        if epoch.skipped:
            self.dataset.failures.judge_epoch(epoch, is_all=is_all)

    def _look(self) -> Loaded | None:
        """What comes next, or None at the end of an epoch or at `max_steps`."""
        machine = self._machine
        if self._ahead is None or self._ahead.place != (machine.step, machine.moves):
            self._drop_ahead()
            batches = self._pipeline.batches(machine.step, self._batches_left())
            self._ahead = _Ahead(batches, (machine.step, machine.moves))
        try:
            self._ahead.held = self._ahead.held or next(self._ahead.batches, None)
        except BaseException:
            self._ahead = None
            raise
        return self._ahead.held

    def _batches_left(self) -> int | None:
        if self._max_steps is None:
            return None
        if self._machine.steps.held_out and not self.endless:
            raise ArgumentError(
                "max_steps counts across loops, so every evaluation after the first "
                f"{self._max_steps:,} batches would be empty. Leave it out, and for that many "
                f"batches each time, loop over itertools.islice(loader, {self._max_steps}). To "
                "train on a held-out split, make a MultiLevelBatchSampler with endless=True."
            )
        return max(0, self._max_steps - self.step)

    def _drop_ahead(self) -> None:
        if self._ahead is not None:
            ahead, self._ahead = self._ahead, None
            ahead.batches.close()


@dataclass
class _Ahead:
    """The batches from `place` on, which is a step and the machine's moves. `held` is the first."""

    batches: Generator[Loaded, None, None]
    place: tuple[int, int]
    held: Loaded | None = None


def require_whole_rounds(loader: Loader) -> None:
    """Refuse a loader for evaluation that would not give the same records each time."""
    if loader.endless:
        raise ArgumentError(
            "This loader for evaluation is endless, so each evaluation would get other records. "
            "Make its sampler with endless=False."
        )
    if loader.max_steps is not None:
        raise ArgumentError(
            "This loader for evaluation has max_steps, which counts across evaluations, so later "
            "ones would be empty. Leave it out."
        )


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
    return {name: value for name, value in options.items() if value or name not in _OFF_BY_DEFAULT}
