"""`install`: mlindex's samplers in SCEPTER's own trainer."""

import functools
from typing import Any

from mlindex.config.registry import SAMPLERS
from mlindex.errors import ArgumentError
from mlindex.samplers.base import SteppedSampler
from mlindex.scepter.config import Config, as_config

_DATA_KEYS = ("SAMPLER", "BATCH_SIZE", "NUM_FOLDS", "MODE")


def install() -> None:
    """Make SCEPTER's `DataObject` build each data block's sampler with `mlindex.SAMPLERS`.

    Call it once, before the solver is built. A block that names a sampler which only SCEPTER's
    registry has, even inside a mixture, is left to SCEPTER.
    """
    from scepter.modules.data.dataset.registry import DataObject
    from scepter.modules.utils.distribute import we

    theirs = getattr(DataObject.registry_sampler, "__wrapped__", DataObject.registry_sampler)

    @functools.wraps(theirs)
    def registry_sampler(data: Any, dataset: Any) -> None:
        # By key, as SCEPTER's registry has emptied what the block's `get_dict` returns.
        block = as_config({key: data.cfg.get(key) for key in _DATA_KEYS} | {"SEED": we.seed})
        names = _names(block.get("SAMPLER"))
        if not all(name in SAMPLERS for name in names):
            theirs(data, dataset)
            return
        keys = {key for name in names for key in getattr(SAMPLERS.get(name), "para_dict", ())}
        # The registry refuses an override that no sampler takes.
        overrides = {"rank": we.rank, "num_replicas": we.world_size}
        overrides |= {"dataset": dataset} if "DATASET" in keys or not names else {}
        overrides |= {"record_format": "scepter"} if "RECORD_FORMAT" in keys else {}
        sampler = SAMPLERS.build(block, data.logger, **overrides)
        if not names:
            _check_default(sampler)
        if isinstance(sampler, SteppedSampler):
            in_batches = sampler.machine.steps.yields != "positions"
        else:
            in_batches = type(sampler).__name__.endswith("BatchSampler")  # SCEPTER's rule.
        data.sampler, data.batch_sampler = (None, sampler) if in_batches else (sampler, None)
        data.shuffle = data.drop_last = False

    DataObject.registry_sampler = registry_sampler


def _check_default(sampler: Any) -> None:
    """Stop now, and not at the first evaluation, where a block has no SAMPLER to hold a choice."""
    try:
        sampler.machine.steps.check_start()
    except ArgumentError as error:
        raise ArgumentError(
            f"{error} In the data block, write SAMPLER: {{NAME: {type(sampler).__name__}, "
            "SHUFFLE: false, PADDING: true}, which is what SCEPTER does, or PADDING: false."
        ) from None


def _names(block: Any) -> list[str]:
    if not isinstance(block, Config) or block.get("NAME") is None:
        return []
    return [block.NAME, *(name for sub in block.get("SUB_SAMPLERS") or () for name in _names(sub))]
