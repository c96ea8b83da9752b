"""The way from a sampler's steps to finished batches, in this process or through workers."""

import contextlib
import gc
import itertools
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from mlindex.errors import ArgumentError, MlindexError
from mlindex.index.columns import Columns
from mlindex.loading.batches import is_padding, marked_batch, marks_of
from mlindex.loading.clumps import Spool
from mlindex.loading.collation import EmptyBatchCollator, collate
from mlindex.loading.dataset import RecordDataset, SkipCounts, fetcher_of
from mlindex.order.hashing import derive_key
from mlindex.samplers.base import SteppedSampler
from mlindex.samplers.optional_torch import require_torch
from mlindex.samplers.steps import Steps

# A batch, what was skipped in loading it, and its marks if it has a stand-in.
_Collated: TypeAlias = tuple[Any, SkipCounts, list[bool]]


@dataclass
class Grouping:
    """Makes batches of `size` steps. If that is None, a step is a batch already.

    Batches are numbered as if they always had this size, plus `shift`, which keeps the numbers
    counting on after a resume with another size or on other ranks.
    """

    steps: Steps[Any]
    size: int | None = None
    drop_last: bool = False
    shift: int = 0
    resumed: tuple[int, int] | None = None  # The epoch of a resume, and its batches in all.

    def grouped(self, items: Iterator[Any]) -> Iterator[Any]:
        if self.size is None:
            return items
        batches = iter(lambda: list(itertools.islice(items, self.size)), [])
        return (batch for batch in batches if len(batch) == self.size or not self.drop_last)

    def count(self, steps: int) -> int:
        """The batches that `steps` steps make."""
        size = self.size or 1
        return steps // size if self.drop_last else -(-steps // size)

    def in_epoch(self, number: int) -> int:
        """The batches of an epoch, on a rank with the longest share."""
        return self.count(self.steps.epoch_start(number + 1) - self.steps.epoch_start(number))

    def left_at(self, step: int) -> int:
        """The batches from `step` to the end of its epoch."""
        epoch = self.steps.epoch_at(step)
        return 0 if epoch is None else self.count(epoch.stop - step)

    def number_at(self, step: int) -> int:
        """The number of the batch that begins at the sampler's `step`."""
        if self.size is None:
            return step
        epoch = self.steps.epoch_at(step)
        if epoch is None:
            return self.shift + step // self.size
        # From the epoch's end, as a resume may have left `step` anywhere inside a batch.
        through = (epoch.number + 1) * self.in_epoch(epoch.number + 1)
        return self.shift + through - self.left_at(step)

    def step_of(self, number: int, near: int) -> int:
        """The sampler's step at which batch `number` begins, given that one begins at `near`."""
        if self.size is None:
            return number
        step = near + (number - self.number_at(near)) * self.size
        epoch = self.steps.epoch_at(near)
        if epoch is not None and not epoch.start <= step <= epoch.stop - self._least:
            epochs, batches = divmod(number - self.shift, self.in_epoch(epoch.number + 1) or 1)
            step = self.steps.epoch_start(epochs) + batches * self.size if epochs >= 0 else -1
        if step < 0:
            raise ArgumentError(f"Step {number:,} had another batch size. Load its state instead.")
        return step

    def length_at(self, step: int, own_steps: int) -> int:
        """The batches of the epoch that holds `step`. This rank has `own_steps` in a whole one."""
        epoch = self.steps.epoch_at(step)
        if self.resumed and epoch and self.resumed[0] == epoch.number:
            return self.resumed[1]
        return self.count(own_steps)

    def saved(self, step: int) -> dict[str, int]:
        epoch, done = self.steps.epoch_at(step), 0
        if epoch is not None:
            done = self.length_at(step, epoch.stop - epoch.start) - self.left_at(step)
        return {"step": self.number_at(step), "in_epoch": done}

    def restore(self, step: int, counts: Sequence[int] | None) -> None:
        """Count on from the values of `saved`, whatever size the batches had then."""
        self.shift, self.resumed = 0, None
        if counts is None or self.size is None:
            return
        (number, done), epoch = counts, self.steps.epoch_at(step)
        self.shift = number - self.number_at(step)
        if epoch is not None:
            length = done + self.left_at(step)
            if length != self.in_epoch(epoch.number + 1):
                self.resumed = epoch.number, length

    def settled(self, step: int, stop: int | None) -> int:
        """`step`, or the epoch's `stop` if no batch lies between them."""
        return stop if stop is not None and stop - step < self._least else step

    @property
    def _least(self) -> int:
        return self.size if self.size and self.drop_last else 1


class Loaded(NamedTuple):
    """A batch, the sampler's step after it, and how many of its records are padding."""

    batch: Any
    after: int
    counts: SkipCounts
    padding: int


class BatchPipeline:
    """Loads batches without moving the sampler, so it may run ahead of the training loop.

    `options` are a DataLoader's. Without any there is no DataLoader, and no need for torch.
    """

    def __init__(
        self,
        sampler: SteppedSampler[Any],
        grouping: Grouping,
        collation: "Collation",
        options: Mapping[str, Any],
    ) -> None:
        self._sampler, self._grouping = sampler, grouping
        self.collation, self._options = collation, options
        self._starts, self._keys = 0, _Keys()
        self._loader = self._data_loader()  # Now, so that a wrong option is refused now.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loader": None, "_keys": _Keys()}

    def collate_with(self, collate_fn: Callable[[Any], Any] | None) -> None:
        self.collation.collate_fn, self._loader = collate_fn, None  # Workers hold the old one.

    def batches(self, step: int, most: int | None) -> Generator[Loaded, None, None]:
        """At most `most` batches from the sampler's `step` on, to the end of its epoch."""
        self._starts += 1
        self.collation.take_counts()
        pending = _Pending()
        try:
            # The spool ends before the workers do, so that none waits for one that has gone.
            with contextlib.closing(Spool.create()) as spool:
                keys = self._hinted(
                    _drawn(self._sampler, self._grouping, step, most, pending), spool
                )
                finished = self._through_loader(keys, step) if self._options else self._here(keys)
                for batch, counts, stand_ins in finished:
                    if counts.records and "num_workers" in self._options:
                        # Each worker judges only its own part, and may live for one short epoch.
                        self.collation.dataset.failures.judge(counts)
                    after, repeats = pending.popleft()
                    # JAX and others do not look inside a subclass of dict.
                    batch = dict(batch) if isinstance(batch, Columns) else batch
                    marks = list(stand_ins or repeats)
                    batch = marked_batch(batch, marks) if marks else batch
                    yield Loaded(batch, after, counts, sum(marks))
        except GeneratorExit:
            raise
        except BaseException as error:
            self._loader, finished = None, iter(())  # Persistent workers may have died.
            if self._options:  # Its frames would keep the workers alive.
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self._keys.coming = keys = iter(())  # That ends the follower's threads.
        if pending:
            raise MlindexError(
                "The dataset or collate_fn raised StopIteration, which would end the epoch early."
            )
        if pending.error:
            raise pending.error

    def _hinted(self, keys: Iterator[Any], spool: Spool) -> Iterator[Any]:
        """If the dataset fetches files, each batch gets a hint of those that come next."""
        are_batches = self.collation.in_lists or self._grouping.steps.yields == "columns"
        if not (fetcher := fetcher_of(self.collation.dataset)) or not are_batches:
            return keys
        workers = self._options.get("num_workers", 0)
        in_flight = max(1, workers * self._options.get("prefetch_factor", 2))
        return fetcher.hinted(keys, spool, workers, in_flight)

    def _here(self, keys: Iterator[Any]) -> Iterator[_Collated]:
        collation, dataset = self.collation, self.collation.dataset
        together = getattr(dataset, "__getitems__", None)
        for key in keys:
            if not collation.in_lists:
                yield collation(dataset[key])
            else:
                yield collation(together(key) if together else [dataset[one] for one in key])

    def _through_loader(self, keys: Iterator[Any], step: int) -> Any:
        loader = self._loader = self._loader if self._loader is not None else self._data_loader()
        if "generator" not in self._options:
            # Workers are seeded without a draw from the global generator, which would give a
            # resumed job other dropout masks than the unbroken one.
            seed = require_torch("Workers").initial_seed()
            loader.generator.manual_seed(derive_key(seed, self._sampler.rank, step, self._starts))
        self._keys.coming = keys
        return iter(loader)

    def _data_loader(self) -> Any:
        if not self._options:
            return None
        torch = require_torch(f"Loader's {next(iter(self._options))}")
        keys, collation = self._keys, self.collation
        how = (
            {"batch_sampler": keys} if collation.in_lists else {"sampler": keys, "batch_size": None}
        )
        options = {"generator": torch.Generator(), **self._options, **how}
        options["worker_init_fn"] = partial(_start_worker, options.get("worker_init_fn"))
        return torch.utils.data.DataLoader(collation.dataset, collate_fn=collation, **options)


class _Keys:
    """The DataLoader's sampler. Persistent workers keep it, while each start brings other keys."""

    coming: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.coming


class _Pending(deque[tuple[int, list[bool]]]):
    """For each batch that is being loaded, the step that follows it and its marks of padding."""

    error: Exception | None = None  # It is raised in its turn, after the batches before it.


def _drawn(
    sampler: SteppedSampler[Any], grouping: Grouping, step: int, most: int | None, pending: _Pending
) -> Iterator[Any]:
    """What to ask the dataset for, batch by batch."""
    ahead = sampler.follower()  # So that the sampler stays where the loop is.
    machine, size = ahead.machine, grouping.size
    machine.seek(step)
    epoch = machine.steps.epoch_at(step)
    # A subclass's `__iter__` may draw its whole epoch at once, so its step tells nothing.
    may_be_eager = type(ahead).__iter__ is not SteppedSampler.__iter__
    try:
        for key in itertools.islice(grouping.grouped(iter(ahead)), most):
            step, is_short = step + (size or 1), size and len(key) < size
            if not may_be_eager or epoch is None or machine.step != epoch.stop or is_short:
                step = machine.step
            pending.append((step, marks_of(key)))
            yield key
    except Exception as error:
        pending.error = error


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    # A full collection would write to every object that the fork shares with its parent. With
    # torch imported, that copies tens of megabytes and holds a batch up for 0.1 s or more.
    gc.freeze()
    if worker_init_fn is not None:
        worker_init_fn(worker)


@dataclass
class Collation:
    """Collates a batch wherever it was loaded.

    `in_lists` is whether a step is a list of the dataset's keys, and not one key.
    """

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    in_lists: bool

    def take_counts(self) -> SkipCounts:
        is_ours = isinstance(self.dataset, RecordDataset)
        return self.dataset.failures.take_counts() if is_ours else SkipCounts()

    def __call__(self, items: Any) -> _Collated:
        counts = self.take_counts()
        marks = [True] * counts.stand_ins
        if marks and self.in_lists and any(map(is_padding, items)):
            marks = list(map(is_padding, items))  # A subclass may have loaded them one by one.
        if self.collate_fn is not None:
            items = self.collate_fn(items)
        elif self.in_lists:
            # Only Poisson sampling gives an empty batch.
            items = collate(items) if items else EmptyBatchCollator(self.dataset[0], collate)([])
            # As Columns, it leaves a worker in a few large pieces.
            items = Columns(items) if type(items) is dict else items
        return items, counts, marks
