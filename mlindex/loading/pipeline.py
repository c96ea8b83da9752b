"""The way from a sampler's steps to finished batches, in this process or through workers."""

import copy
import gc
import itertools
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from mlindex.errors import MlindexError
from mlindex.index.columns import Columns
from mlindex.loading.collation import collate
from mlindex.loading.dataset import RecordDataset, paths_finder
from mlindex.loading.grouping import Grouping
from mlindex.loading.lookahead import hinted
from mlindex.order.hashing import derive_key
from mlindex.samplers.machine import Machine
from mlindex.samplers.optional_torch import require_torch
from mlindex.samplers.poisson.collate import EmptyBatchCollator
from mlindex.samplers.stepped import SteppedSampler


class Loaded(NamedTuple):
    """A batch, the sampler's step after it, and the records that were skipped in loading it."""

    batch: Any
    after: int
    skipped: int


class Pipeline:
    """Loads batches without moving the sampler, so it may run ahead of the training loop.

    `in_lists` is whether a step is a list of the dataset's keys, and not one key. `options` are a
    DataLoader's. Without any there is no DataLoader, and no need for torch.
    """

    def __init__(
        self,
        sampler: SteppedSampler[Any],
        dataset: Any,
        grouping: Grouping,
        collate_fn: Callable[[Any], Any] | None,
        options: Mapping[str, Any],
        *,
        in_lists: bool,
    ) -> None:
        are_batches = in_lists or sampler.machine.steps.yields == "columns"
        workers = options.get("num_workers", 0)
        self._keys = _Keys(sampler, grouping, dataset if are_batches else None, workers)
        self.finish = Finish(dataset, collate_fn, in_lists=in_lists)
        self._dataset, self._options = dataset, options
        self._starts = 0
        self._loader = self._data_loader()  # Now, so that a wrong option is refused now.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loader": None}

    def collate_with(self, collate_fn: Callable[[Any], Any] | None) -> None:
        self.finish.collate_fn, self._loader = collate_fn, None  # Workers hold the old one.

    def batches(self, step: int, most: int | None) -> Generator[Loaded, None, None]:
        """At most `most` batches from the sampler's `step` on, to the end of its epoch."""
        keys, self._starts = self._keys, self._starts + 1
        keys.prepare(step, most)
        self.finish.forget_skipped()
        try:
            for batch, skipped in self._through_loader(step) if self._options else self._here():
                # JAX and others do not look inside a subclass of dict.
                batch = dict(batch) if isinstance(batch, Columns) else batch
                yield Loaded(batch, keys.afters.popleft(), skipped)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._loader = None  # Persistent workers may have died.
            if self._options:  # Its frames would keep the workers alive.
                traceback.clear_frames(error.__traceback__)
            raise
        if keys.afters:
            raise MlindexError(
                "The dataset or collate_fn raised StopIteration, which would end the epoch early."
            )
        if keys.error:
            raise keys.error

    def _here(self) -> Iterator[tuple[Any, int]]:
        dataset = self._dataset
        together = getattr(dataset, "__getitems__", None)
        for key in self._keys:
            if not self.finish.in_lists:
                yield self.finish(dataset[key])
            else:
                yield self.finish(together(key) if together else [dataset[one] for one in key])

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
        keys = self._keys
        how = (
            {"batch_sampler": keys}
            if self.finish.in_lists
            else {"sampler": keys, "batch_size": None}
        )
        options = {"generator": torch.Generator(), **self._options, **how}
        options["worker_init_fn"] = partial(_start_worker, options.get("worker_init_fn"))
        return torch.utils.data.DataLoader(self._dataset, collate_fn=self.finish, **options)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    # A full collection would write to every object that the fork shares with its parent. With
    # torch imported, that copies tens of megabytes and holds a batch up for 0.1 s or more.
    gc.freeze()
    if worker_init_fn is not None:
        worker_init_fn(worker)


class _Keys:
    """What to ask the dataset for, batch by batch. `afters` has the step that follows each.

    If `dataset` fetches files, each batch has a hint of those that its worker will need next.
    """

    def __init__(
        self, sampler: SteppedSampler[Any], grouping: Grouping, dataset: Any, workers: int
    ) -> None:
        self.sampler, self._grouping = sampler, grouping
        self._dataset, self._workers = dataset, workers
        self.prepare(0, None)

    def prepare(self, step: int, most: int | None) -> None:
        self._step, self._most = step, most
        self.afters = deque[int]()
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        keys, paths_of = self._drawn(), paths_finder(self._dataset)
        return keys if paths_of is None else hinted(keys, paths_of, self._workers)

    def _drawn(self) -> Iterator[Any]:
        # A copy with a place of its own draws ahead, so the sampler stays where the loop is.
        ahead = copy.copy(self.sampler)
        ahead.machine = machine = Machine(self.sampler.machine.steps)
        machine.seek(self._step)
        epoch, after = machine.steps.epoch_at(self._step), self._step
        try:
            for key in itertools.islice(self._grouping.grouped(iter(ahead)), self._most):
                size = self._grouping.size
                after, is_short = after + (size or 1), size and len(key) < size
                # A subclass's `__iter__` may skip steps, or draw its whole epoch at once.
                if epoch is None or machine.step != epoch.stop or is_short:
                    after = machine.step
                self.afters.append(after)
                yield key
        except Exception as error:  # It is raised in its turn, after the batches before it.
            self.error = error


class Finish:
    """Collates a batch wherever it was loaded, and adds how many records that skipped."""

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any] | None, *, in_lists: bool
    ) -> None:
        self._dataset, self.collate_fn, self.in_lists = dataset, collate_fn, in_lists
        self._skipped = 0

    def forget_skipped(self) -> int:
        """How many records this copy of the dataset has skipped since the last call."""
        now = self._dataset.skipped if isinstance(self._dataset, RecordDataset) else 0
        before, self._skipped = self._skipped, now
        return now - before

    def __call__(self, items: Any) -> tuple[Any, int]:
        if self.collate_fn is not None:
            items = self.collate_fn(items)
        elif self.in_lists:
            # Only Poisson sampling gives an empty batch.
            items = collate(items) if items else EmptyBatchCollator(self._dataset[0], collate)([])
            # As Columns, it leaves a worker in a few large pieces.
            items = Columns(items) if type(items) is dict else items
        return items, self.forget_skipped()
