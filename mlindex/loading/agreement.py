"""The check that all ranks of a process group draw from one order.

Each rank leaves its settings in the group's store unless another has, and compares them with what
is there. Nobody waits for anybody, so a rank that never loads cannot hang the others.
"""

import itertools
import json
import os
import sys
import traceback
from collections import Counter
from typing import Any

from mlindex.errors import ArgumentError
from mlindex.order.hashing import derive_key
from mlindex.samplers.mixture.sampler import MixtureOfSamplers
from mlindex.samplers.stepped import SteppedSampler, counted_by_owner

_LATE_STEP = 1 << 36  # A state at this step holds every stage of a curriculum.
_SHOWN = ("kind", "seed", "shuffle_seed", "dataset_length", "mix", "shuffle", "endless", "step")

_checks = Counter[str]()


def calling_lines() -> str:
    """The innermost running lines outside this package. They tell a program's loaders apart."""
    lines = (
        f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] != "mlindex"
    )
    return ",".join(itertools.islice(lines, 3))


def check_ranks_agree(sampler: SteppedSampler[Any], made_at: str) -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return
    if not (ours := _settings(sampler)):
        return
    _checks[made_at] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # A restart may keep the store.
    key, process = f"mlindex/{attempt}/{made_at}/{_checks[made_at]}", distributed.get_rank()
    store = distributed.distributed_c10d._get_default_store()
    first, theirs = json.loads(store.compare_set(key, "", json.dumps([process, ours])))
    way_out = "If that is meant, pass check_ranks=False to Loader."
    for name, value in ours.items():
        if theirs.get(name) != value:
            values = f": {value!r} and {theirs.get(name)!r}" if name.endswith(_SHOWN) else ""
            raise ArgumentError(
                f"Ranks {process} and {first} disagree on the sampler's {name}{values}. They would "
                "repeat some records and miss others. Give every rank the same index, arguments "
                f"and state: the sampler shares the records out by itself. {way_out}"
            )
    if sampler.num_replicas == distributed.get_world_size():
        holder = int(store.compare_set(f"{key}/{sampler.rank}", "", str(process)))
        if holder != process:
            raise ArgumentError(
                f"Processes {process} and {holder} both draw the records of rank {sampler.rank}. "
                f"Leave `rank` out, or give each its own. {way_out}"
            )


def _settings(sampler: Any) -> dict[str, Any]:
    """What the ranks must share, the likeliest causes first. It is empty without other ranks."""
    if not isinstance(sampler, SteppedSampler) or sampler.num_replicas == 1:
        return {}
    state, steps = sampler.state_dict(), sampler.machine.steps
    if steps.epoch_at(0) is None:
        with counted_by_owner():
            state = sampler.state_dict(step=max(_LATE_STEP, sampler.step)) | {"step": sampler.step}
    if steps.yields == "position lists":
        state.pop("seed", None)  # Each rank of a Poisson sampler may have its own generator.
    found = {name: state[name] for name in _SHOWN if name in state}
    if hasattr(sampler, "index"):
        found["index"] = sampler.index.fingerprint
    if isinstance(sampler, MixtureOfSamplers):
        del state["samplers"]
        for number, child in enumerate(sampler.samplers):
            own = {name: value for name, value in _settings(child).items() if name[-4:] != "step"}
            found |= {f"samplers[{number}] {name}": value for name, value in own.items()}
    rest = {name: value for name, value in state.items() if name not in ("step", "epoch")}
    return found | {"shares, batch size or other settings": derive_key(json.dumps(rest))}
