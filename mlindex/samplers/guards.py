"""Catches the ways in which training frameworks silently lose or repeat a sampler's items.

A framework tells a sampler nothing about how it has been wrapped, so these look at who is calling.
They run once an iteration and import no framework. One whose names have changed is not noticed.
"""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from mlindex.errors import ArgumentError, StateError

_ACCELERATE = "accelerate.data_loader"
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_FIT_LOOP = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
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
    for found in _callers("_FitLoop.setup_data", *_FIT_LOOP):
        if getattr(found["self"], "_combined_loader_states_to_load", None):
            raise StateError(
                "Lightning has left the loader's state in the checkpoint unused, so this sampler "
                "would start over. It does that with a checkpoint from the end of an epoch. Save "
                "with every_n_train_steps instead. To use this checkpoint, call sampler.seek() in "
                "train_dataloader with the batches consumed: self.global_step, unless gradients "
                "are accumulated."
            )


def is_discarded_iteration() -> bool:
    """Whether a StatefulDataLoader is prefetching for an iterator that it will never read.

    It does so when it restores a state that was saved after the end of an epoch.
    """
    callers = _callers("_StatefulMultiProcessingDataLoaderIter.__init__", _TORCHDATA)
    return any((found.get("next_iter_state") or {}).get("_iterator_finished") for found in callers)


def _callers(prefix: str, *modules: str) -> Iterator[Mapping[str, Any]]:
    """The variables of each running function of `modules` whose name begins with `prefix`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name, module = frame.f_code.co_qualname, frame.f_globals.get("__name__")
        if module in modules and name.startswith(prefix):
            yield frame.f_locals
        frame = frame.f_back
