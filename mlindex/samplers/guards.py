"""Catches the ways in which training frameworks silently lose or repeat a sampler's items.

A framework tells a sampler nothing about how it has been wrapped, so these look at who is calling.
They run once an iteration and import no framework. One whose names have changed is not noticed.
They raise or warn. Only `is_discarded_iteration` changes what is yielded, for versions it knows.
"""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from mlindex.errors import ArgumentError, StateError, warn
from mlindex.samplers.ranks import Ranks

_ACCELERATE = "accelerate.data_loader"
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_KNOWN_TORCHDATA = ("0.11.",)
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FIT_LOOP = [f"{name}.loops.fit_loop" for name in _TRAINERS]
_CONNECTOR = [f"{name}.trainer.connectors.data_connector" for name in _TRAINERS]
_LIGHTNING = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")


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


def check_trainers_epoch(epoch: int, *, may_replay: bool) -> None:
    """Object if workers begin `epoch` for a Lightning that has yet to announce a later one."""
    for found in _callers("_FitLoop.setup_data", *_FIT_LOOP):
        if (due := found["self"].epoch_progress.current.processed) > epoch:
            message = (
                f"Lightning is at epoch {due}, but starts the loader's workers before it says so, "
                f"and they replay epoch {epoch}. Call sampler.set_epoch(self.current_epoch) in "
                "train_dataloader, or use mlindex.integrations.lightning.DataModule."
            )
            if not may_replay:
                raise StateError(f"{message} Repeated batches would falsify privacy accounting.")
            warn(message)


def warn_of_copies_in_workers(ranks: Ranks) -> None:
    """Warn if each of several DataLoader workers is about to draw the same items."""
    data = sys.modules.get("torch.utils.data")
    worker = None if data is None or ranks.given else data.get_worker_info()
    if worker is not None and worker.num_workers > 1:
        warn(
            f"Each of {worker.num_workers} DataLoader workers has a copy of this sampler, so every "
            f"record comes {worker.num_workers} times. Give the sampler to mlindex.Loader, and not "
            "to an IterableDataset. Or pass each copy a rank and num_replicas of its own."
        )


def feeds_workers() -> bool:
    """Whether a DataLoader with workers is asking, which draws ahead of the training loop."""
    plain = _callers("_MultiProcessingDataLoaderIter.", "torch.utils.data.dataloader")
    return any(plain) or any(_callers("_StatefulMultiProcessingDataLoaderIter.", _TORCHDATA))


def warn_of_prefetched_steps() -> None:
    warn(
        "A new iterator of this endless sampler starts after the batches that the last one's "
        "workers had prefetched. Those are never trained on, and counting the batches consumed no "
        "longer gives the step. Use mlindex.Loader, keep one iterator, or call "
        "sampler.seek(consumed) first."
    )


def is_discarded_iteration() -> bool:
    """Whether a StatefulDataLoader is prefetching for an iterator that it will never read.

    It does so when it restores a state that was saved after the end of an epoch.
    """
    callers = _callers("_StatefulMultiProcessingDataLoaderIter.__init__", _TORCHDATA)
    if not any((found.get("next_iter_state") or {}).get("_iterator_finished") for found in callers):
        return False
    version = str(getattr(sys.modules["torchdata"], "__version__", "of unknown version"))
    if not version.startswith(_KNOWN_TORCHDATA):
        warn(
            f"torchdata {version} is restoring a finished epoch. If it throws its first iterator "
            "away, as 0.11 does, an epoch may be repeated or skipped. Call set_epoch before each "
            "epoch, or use mlindex.Loader."
        )
    return version.startswith(_KNOWN_TORCHDATA)


def _callers(prefix: str, *modules: str) -> Iterator[Mapping[str, Any]]:
    """The variables of each running function of `modules` whose name begins with `prefix`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name, module = frame.f_code.co_qualname, frame.f_globals.get("__name__")
        if module in modules and name.startswith(prefix):
            yield frame.f_locals
        frame = frame.f_back
