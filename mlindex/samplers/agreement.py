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
from mlindex.samplers.guards import worker_count
from mlindex.samplers.ranks import process_group
from mlindex.samplers.steps import Steps

_WITHOUT_A_STORE = ("mpi", "fake")  # These back ends have one that raises when it is used.
_SAME_SETTINGS = (
    "Give every rank the same index, arguments and state: the sampler shares the records out by "
    "itself."
)
_SAME_STEP = "Load the state on every rank. To look at a batch on one rank, use loader.peek()."
_WAY_OUT = "If that is meant, pass check_ranks=False to the sampler."

_made = Counter[str]()


class Agreement:
    """One sampler's two comparisons with the other ranks. Each is made until it has passed once."""

    def __init__(self) -> None:
        # Its counterparts on the other ranks are made by the same lines, and so get the same key.
        lines = (
            f"{os.path.basename(frame.f_code.co_filename)}:{line}"
            for frame, line in traceback.walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").partition(".")[0] != "mlindex"
        )
        made_at = ",".join(itertools.islice(lines, 3))
        _made[made_at] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # A restart may keep the store.
        self._key = f"mlindex/{attempt}/{made_at}/{_made[made_at]}"
        self._on_settings = self._on_step = False

    def check_settings(self, steps: Steps[Any], step: int) -> None:
        """Compare with the ranks that start at `step`. One may look at a batch before a resume."""
        if not self._on_settings and (group := _group()):
            settings = {"kind": steps.kind} | steps.shared_settings(step)
            self._require_same(group, str(step), settings, _SAME_SETTINGS)
            rank, process = steps.ranks.rank, group.get_rank()
            if steps.ranks.num_replicas == group.get_world_size():
                holder, _ = self._first(group, f"rank/{rank}", None)
                if holder != process:
                    raise ArgumentError(
                        f"Processes {process} and {holder} both draw the records of rank {rank}. "
                        f"Leave `rank` out, or give each its own. {_WAY_OUT}"
                    )
        self._on_settings = True

    def check_step(self, step: int) -> None:
        """Compare the step from which the job goes on. A look at one batch must not call this."""
        if not self._on_step and (group := _group()):
            self._require_same(group, "start", {"step": step}, _SAME_STEP)
        self._on_step = True

    def _require_same(self, group: Any, topic: str, ours: dict[str, Any], fix: str) -> None:
        first, theirs = self._first(group, topic, ours)
        for name, value in ours.items():
            if theirs.get(name) != value:
                # Text is a digest, which would tell the reader nothing.
                values = "" if isinstance(value, str) else f": {value!r} and {theirs.get(name)!r}"
                raise ArgumentError(
                    f"Ranks {group.get_rank()} and {first} disagree on the sampler's {name}"
                    f"{values}. They would repeat some records and miss others. {fix} {_WAY_OUT}"
                )

    def _first(self, group: Any, topic: str, ours: Any) -> Any:
        """The process that got to `topic` first, and what it left there."""
        store, left = group.distributed_c10d._get_default_store(), [group.get_rank(), ours]
        return json.loads(store.compare_set(f"{self._key}/{topic}", "", json.dumps(left)))


def _group() -> Any:
    """The process group, if its store can be used. A worker must leave its parent's alone."""
    group = None if worker_count() else process_group()
    return group if group and group.get_backend() not in _WITHOUT_A_STORE else None
