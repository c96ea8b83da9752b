"""Catches the ways in which training frameworks silently lose or repeat a sampler's items.

A framework tells a sampler nothing about how it has been wrapped, so these look at who is calling.
They run once an iteration and import no framework. One whose names have changed is not noticed.
The stops that several kinds of sampler share are here too.
"""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from mlindex.errors import ArgumentError, StateError
from mlindex.index.root import Root
from mlindex.wording import counted

_ACCELERATE = "accelerate.data_loader"
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FIT_LOOP = [f"{name}.loops.fit_loop" for name in _TRAINERS]
_CONNECTOR = [f"{name}.trainer.connectors.data_connector" for name in _TRAINERS]
_LIGHTNING = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")

_FEW_BATCHES = 10
_LARGE_BATCH = 256


class Prefetch(NamedTuple):
    """A DataLoader's iterator with workers, which began at the sampler's step `start`.

    `waiting` is that iterator's own dict. Its keys number the batches that the workers have been
    given and the training loop has not.
    """

    waiting: Mapping[int, Any]
    start: int

    def refuse_unconsumed_state(self) -> None:
        # A StatefulDataLoader saves a state with each batch, and picks the right one later.
        if self.waiting and not any(_callers("", _TORCHDATA)):
            raise StateError(
                "A DataLoader's workers have drawn batches that the loop has not taken, and a job "
                "that resumed from here would skip them. Use mlindex.Loader and save its state, or "
                "call state_dict(step=consumed) with this rank's count since the job began. With a "
                "StatefulDataLoader, save that loader's state."
            )

    def step_after(self, step: int) -> int:
        """Where a new iterator of endless steps starts, given that this one drew up to `step`."""
        if not self.waiting:
            return step
        taken, drawn = min(self.waiting), max(self.waiting) + 1
        if taken > 1:
            raise StateError(
                f"A new iterator of this endless sampler would skip the {len(self.waiting):,} "
                "batches that the last one's workers had prefetched. Use mlindex.Loader, keep one "
                "iterator, or first call sampler.seek(consumed) with this rank's count since the "
                "job began."
            )
        return self.start + (step - self.start) * taken // drawn  # That was only a look.


def running_prefetch() -> Mapping[int, Any] | None:
    """What `Prefetch.waiting` describes, if a DataLoader with workers is asking."""
    return getattr(_iterator_with_workers(), "_task_info", None)


def steps_of_a_look(*, are_positions: bool) -> int:
    """The most steps that whoever is asking draws if somebody only looks at a few batches."""
    loader = _iterator_with_workers()
    ahead = getattr(loader, "_prefetch_factor", 0) * getattr(loader, "_num_workers", 0)
    batchers = (
        *_callers("BatchSampler.", "torch.utils.data.sampler"),
        *_callers("_BatchSamplerIterator.", "torchdata.stateful_dataloader.sampler"),
    )
    unseen = _LARGE_BATCH if are_positions else 1  # A batch sampler of the user's may be asking.
    return int((_FEW_BATCHES + ahead) * (batchers[0]["self"].batch_size if batchers else unseen))


def worker_count() -> int:
    """The workers of the DataLoader in one of which this runs, or else 0."""
    data = sys.modules.get("torch.utils.data")
    worker = None if data is None else data.get_worker_info()
    return 0 if worker is None else int(worker.num_workers)


def refuse_unchosen_padding(repeats: int, num_replicas: int) -> None:
    raise ArgumentError(
        f"To keep {num_replicas:,} ranks in step, this evaluation needs "
        f"{counted(repeats, 'repeated record')}, which would count in its metrics. Pass "
        "padding=True, and leave out what `__padding__` or loader.padding marks. Or pass "
        "padding=False, which lets the ranks make unequal numbers of steps, and so suits only a "
        "loop with no collective in each step."
    )


def refuse_lost_order(root: Root, shuffling: str = "pass shuffle=True") -> None:
    """Refuse to read in order what a build has shuffled without being asked."""
    for source in root.sources:
        if source.is_shuffled_by_default(root.split):
            raise ArgumentError(
                f"Source {source.name!r} was shuffled when it was built, because it is large, so "
                "its records would not come in the order of its input. For that order, build it "
                "again with --no-shuffle. If any order will do, build it with --shuffle, or "
                f"{shuffling}."
            )


def refuse_same_start(epoch: int) -> None:
    raise StateError(
        f"Several loops have left epoch {epoch} early, and another would get the same records. "
        f"Call sampler.set_epoch({epoch + 1}) on every rank to go on with the next epoch, or "
        f"sampler.set_epoch({epoch}) to start this one again."
    )


def refuse_second_sharding(num_replicas: int) -> None:
    """Refuse to let a framework share out items that are already one rank's share."""
    if num_replicas == 1:
        return
    shards = _callers("BatchSamplerShard.", _ACCELERATE)
    iterables = _callers("IterableDatasetShard.", _ACCELERATE)
    dispatchers = _callers("DataLoaderDispatcher.", _ACCELERATE)
    splitters = [found["self"] for found in (*shards, *iterables)]
    splitters += [found["self"].state for found in dispatchers]
    cause = f"This sampler already yields one rank's share of {num_replicas}, and"
    if any(splitter.num_processes > 1 for splitter in splitters):
        raise ArgumentError(
            f"{cause} Accelerate is sharding it again, which would drop records. Leave the loader "
            "out of accelerator.prepare(). In a Transformers Trainer, return your own loader from "
            "get_train_dataloader."
        )
    if any(_callers("_DatasetSamplerWrapper.", *_LIGHTNING)):
        raise ArgumentError(
            f"{cause} Lightning is sharding it again, which would drop records. Pass "
            "use_distributed_sampler=False."
        )


def refuse_second_skip(restored_steps: int) -> None:
    """Refuse to let Accelerate skip the very steps that a restored sampler has gone past."""
    for found in _callers("SkipBatchSampler.__iter__", _ACCELERATE):
        if "index" not in found and 0 < restored_steps == found["self"].skip_batches:
            raise StateError(
                f"This sampler was restored {restored_steps:,} steps in, and Accelerate is about "
                "to skip as many again. Drop skip_first_batches(). In a Transformers Trainer, "
                "pass ignore_data_skip=True."
            )


def refuse_stale_epoch(asked: int, restored: int) -> None:
    """Refuse to let a prepared loader, which counts its own epochs, undo a restore."""
    if any(_callers("DataLoaderShard.__iter__", _ACCELERATE)):
        raise StateError(
            f"This sampler was restored in epoch {restored}, and Accelerate's loader is about to "
            f"move it to epoch {asked}. Call loader.set_epoch({restored}) first, or leave the "
            "loader out of accelerator.prepare()."
        )


def refuse_dropped_state() -> None:
    """Refuse to start over where Lightning has a loader's state and has chosen not to load it."""
    if any(_callers("_check_dataloader_iterable", *_CONNECTOR)):  # It loads the state after this.
        return
    for found in _callers("_FitLoop.setup_data", *_FIT_LOOP):
        if getattr(found["self"], "_combined_loader_states_to_load", None):
            raise StateError(
                "Lightning has left the loader's state in the checkpoint unused, so this sampler "
                "would start over. It does that with a checkpoint from the end of an epoch. Save "
                "with every_n_train_steps instead, or hold the loader in "
                "mlindex.integrations.lightning.DataModule. To use this checkpoint, call seek() in "
                "train_dataloader with the batches consumed: self.global_step, unless gradients "
                "are accumulated."
            )


def trainers_epoch() -> int:
    """The epoch for which Lightning starts a loader's workers before it announces it, or 0."""
    for found in _callers("_FitLoop.setup_data", *_FIT_LOOP):
        return int(found["self"].epoch_progress.current.processed)
    return 0


def is_finished_iteration() -> bool:
    """Whether a StatefulDataLoader is prefetching for an iterator that it restores as finished.

    It throws that iterator away, and with it whatever was drawn.
    """
    callers = _callers("_StatefulMultiProcessingDataLoaderIter.__init__", _TORCHDATA)
    return any((found.get("next_iter_state") or {}).get("_iterator_finished") for found in callers)


def _iterator_with_workers() -> Any:
    """That of the DataLoader which is asking, or None."""
    plain = _callers("_MultiProcessingDataLoaderIter.", "torch.utils.data.dataloader")
    stateful = _callers("_StatefulMultiProcessingDataLoaderIter.", _TORCHDATA)
    return next((found["self"] for found in (*plain, *stateful)), None)


def _callers(prefix: str, *modules: str) -> Iterator[Mapping[str, Any]]:
    """The variables of each running function of `modules` whose name begins with `prefix`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name, module = frame.f_code.co_qualname, frame.f_globals.get("__name__")
        if module in modules and name.startswith(prefix):
            yield frame.f_locals
        frame = frame.f_back
