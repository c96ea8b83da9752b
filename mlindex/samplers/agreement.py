"""The check that all ranks of a process group draw from one order.

Each rank leaves its settings in the group's store unless another has, and compares them with what
is there. Nobody waits for anybody, so a rank that never draws cannot hang the others.
"""

import itertools
import json
import os
import sys
import traceback
from collections import Counter
from typing import Any

from mlindex.errors import ArgumentError
from mlindex.samplers.ranks import process_group
from mlindex.samplers.steps import Steps

_WITHOUT_A_STORE = ("mpi", "fake")  # These back ends have one that raises when it is used.
_WAY_OUT = "If that is meant, pass check_ranks=False to the sampler."

_made = Counter[str]()


def sampler_key() -> str:
    """A name for the sampler that is being made, which its counterparts on other ranks get too."""
    lines = (
        f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] != "mlindex"
    )
    made_at = ",".join(itertools.islice(lines, 3))
    _made[made_at] += 1
    return f"{made_at}/{_made[made_at]}"


def check_ranks_agree(steps: Steps[Any], step: int, key: str, resumed_at: int | None) -> None:
    """Compare the settings with those of the ranks that start at the same step.

    Steps may differ, since one rank alone may look at a batch before all of them move on. But a
    Loader has `peek` for that, so it also compares `resumed_at`, which is 0 for a fresh job.
    """
    distributed = process_group()
    if distributed is None or distributed.get_backend() in _WITHOUT_A_STORE:
        return
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # A restart may keep the store.
    key, process = f"mlindex/{attempt}/{key}", distributed.get_rank()
    store = distributed.distributed_c10d._get_default_store()
    if resumed_at is not None:
        _require_same(store, f"{key}/resumed", process, {"step": resumed_at})
    settings = {"kind": steps.kind} | steps.shared_settings(step)
    _require_same(store, f"{key}/step/{step}", process, settings)
    rank = steps.ranks.rank
    if steps.ranks.num_replicas == distributed.get_world_size():
        holder = int(store.compare_set(f"{key}/rank/{rank}", "", str(process)))
        if holder != process:
            raise ArgumentError(
                f"Processes {process} and {holder} both draw the records of rank {rank}. "
                f"Leave `rank` out, or give each its own. {_WAY_OUT}"
            )


def _require_same(store: Any, key: str, process: int, ours: dict[str, Any]) -> None:
    first, theirs = json.loads(store.compare_set(key, "", json.dumps([process, ours])))
    for name, value in ours.items():
        if theirs.get(name) != value:
            # Text is a digest, which would tell the reader nothing.
            values = "" if isinstance(value, str) else f": {value!r} and {theirs.get(name)!r}"
            raise ArgumentError(
                f"Ranks {process} and {first} disagree on the sampler's {name}{values}. They would "
                "repeat some records and miss others. Give every rank the same index, arguments "
                f"and state: the sampler shares the records out by itself. {_WAY_OUT}"
            )
