"""The way from a sampler's steps to finished batches, in this process or through workers."""

import contextlib
import gc
import itertools
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from mlindex.errors import MlindexError
from mlindex.index.columns import Columns
from mlindex.loading.collation import collate
from mlindex.loading.dataset import RecordDataset, SkipCounts, foresight_of
from mlindex.loading.grouping import Grouping
from mlindex.loading.lookahead import hinted
from mlindex.loading.padding import is_padding, marked_batch, marks_of
from mlindex.loading.spool import Spool
from mlindex.order.hashing import derive_key
from mlindex.samplers.optional_torch import require_torch
from mlindex.samplers.poisson.collate import EmptyBatchCollator
from mlindex.samplers.stepped import SteppedSampler


class Loaded(NamedTuple):
    """A batch, the sampler's step after it, and how many records were skipped and are padding."""

    batch: Any
    after: int
    skipped: int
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
        are_batches = collation.in_lists or sampler.machine.steps.yields == "columns"
        self._keys = Requests(
            sampler, grouping, collation.dataset if are_batches else None, options
        )
        self.collation, self._options = collation, options
        self._starts = 0
        self._loader = self._data_loader()  # Now, so that a wrong option is refused now.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loader": None}

    def collate_with(self, collate_fn: Callable[[Any], Any] | None) -> None:
        self.collation.collate_fn, self._loader = collate_fn, None  # Workers hold the old one.

    def batches(self, step: int, most: int | None) -> Generator[Loaded, None, None]:
        """At most `most` batches from the sampler's `step` on, to the end of its epoch."""
        keys, self._starts = self._keys, self._starts + 1
        self.collation.take_counts()
        try:
            # The spool ends before the workers do, so that none waits for one that has gone.
            with contextlib.closing(Spool.create()) as spool:
                keys.prepare(step, most, spool)
                finished = iter(self._through_loader(step)) if self._options else self._here()
                for batch, counts, stand_ins in finished:
                    if counts.records and "num_workers" in self._options:
                        # Each worker judges only its own part, and may live for one short epoch.
                        self.collation.dataset.failures.judge(
                            counts.records, counts.skipped, counts.latest
                        )
                    after, repeats = keys.pending.popleft()
                    # JAX and others do not look inside a subclass of dict.
                    batch = dict(batch) if isinstance(batch, Columns) else batch
                    marks = list(stand_ins or repeats)
                    batch = marked_batch(batch, marks) if marks else batch
                    yield Loaded(batch, after, counts.skipped, sum(marks))
        except GeneratorExit:
            raise
        except BaseException as error:
            self._loader, finished = None, iter(())  # Persistent workers may have died.
            if self._options:  # Its frames would keep the workers alive.
                traceback.clear_frames(error.__traceback__)
            raise
        if keys.pending:
            raise MlindexError(
                "The dataset or collate_fn raised StopIteration, which would end the epoch early."
            )
        if keys.error:
            raise keys.error

    def _here(self) -> Iterator[tuple[Any, SkipCounts, list[bool]]]:
        collation, dataset = self.collation, self.collation.dataset
        together = getattr(dataset, "__getitems__", None)
        for key in self._keys:
            if not collation.in_lists:
                yield collation(dataset[key])
            else:
                yield collation(together(key) if together else [dataset[one] for one in key])

    def _through_loader(self, step: int) -> Any:
        loader = self._loader = self._loader if self._loader is not None else self._data_loader()
        if "generator" not in self._options:
            # Workers are seeded without a draw from the global generator, which would give a
            # resumed job other dropout masks than the unbroken one.
            seed = require_torch("Workers").initial_seed()
            rank = self._keys.sampler.rank
            loader.generator.manual_seed(derive_key(seed, rank, step, self._starts))
        return loader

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


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    # A full collection would write to every object that the fork shares with its parent. With
    # torch imported, that copies tens of megabytes and holds a batch up for 0.1 s or more.
    gc.freeze()
    if worker_init_fn is not None:
        worker_init_fn(worker)


class Requests:
    """What to ask the dataset for, batch by batch.

    `pending` has, for each, the step that follows it and its marks of padding.
    If `dataset` fetches files, each batch has a hint of those that its worker will need next.
    """

    def __init__(
        self,
        sampler: SteppedSampler[Any],
        grouping: Grouping,
        dataset: Any,
        options: Mapping[str, Any],
    ) -> None:
        self.sampler, self._grouping = sampler, grouping
        self._dataset, self._workers = dataset, options.get("num_workers", 0)
        self._in_flight = max(1, self._workers * options.get("prefetch_factor", 2))
        self.prepare(0, None, None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spool": None}

    def prepare(self, step: int, most: int | None, spool: Spool | None) -> None:
        self._step, self._most, self._spool = step, most, spool
        self.pending = deque[tuple[int, list[bool]]]()
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        keys, foresight = self._drawn(), foresight_of(self._dataset)
        if foresight is None or self._spool is None:
            return keys
        return hinted(keys, foresight, self._spool, self._workers, self._in_flight)

    def _drawn(self) -> Iterator[Any]:
        ahead = self.sampler.follower()  # So that the sampler stays where the loop is.
        machine = ahead.machine
        machine.seek(self._step)
        epoch, after = machine.steps.epoch_at(self._step), self._step
        # A subclass's `__iter__` may draw its whole epoch at once, so its step tells nothing.
        may_be_eager = type(ahead).__iter__ is not SteppedSampler.__iter__
        try:
            for key in itertools.islice(self._grouping.grouped(iter(ahead)), self._most):
                size = self._grouping.size
                after, is_short = after + (size or 1), size and len(key) < size
                if not may_be_eager or epoch is None or machine.step != epoch.stop or is_short:
                    after = machine.step
                self.pending.append((after, marks_of(key)))
                yield key
        except Exception as error:  # It is raised in its turn, after the batches before it.
            self.error = error


@dataclass
class Collation:
    """Collates a batch wherever it was loaded.

    It adds what was skipped in loading it, and its marks if it has a stand-in.
    `in_lists` is whether a step is a list of the dataset's keys, and not one key.
    """

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    in_lists: bool

    def take_counts(self) -> SkipCounts:
        is_ours = isinstance(self.dataset, RecordDataset)
        return self.dataset.failures.take_counts() if is_ours else SkipCounts()

    def __call__(self, items: Any) -> tuple[Any, SkipCounts, list[bool]]:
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
