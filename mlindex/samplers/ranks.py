"""Which rank of the data-parallel group this process is, and whether the ranks agree."""

import itertools
import json
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlindex.errors import ArgumentError, warn, whole_number
from mlindex.order.draws import Share
from mlindex.order.hashing import derive_key
from mlindex.samplers import guards

# How SLURM, Open MPI, and MPICH or Intel MPI say how many processes they have started together, and
# which one this is. SLURM_NTASKS would count a job's tasks even where only one of them runs.
_TASKS = {
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
}

_WITHOUT_A_STORE = ("mpi", "fake")  # These back ends have one that raises when it is used.
_SAME_SETTINGS = (
    "Give every rank the same index, arguments and state: the sampler shares the records out by "
    "itself."
)
_SAME_STEP = "Load the state on every rank. To look at a batch on one rank, use loader.peek()."
_WAY_OUT = "If that is meant, pass check_ranks=False to the sampler."

_made = Counter[str]()


@dataclass(frozen=True)
class Ranks:
    """A sampler's rank.

    Attributes:
        alone: Whether it is above 0 in a group of unknown size.
        detected, given: Whether it came from the surroundings, or from the arguments. A sampler
            that does not shard has neither.
        checked: Whether the ranks compare their settings at the first batch.
        overlap: Why other processes would draw the same records, which stops the first batch.
    """

    rank: int
    num_replicas: int
    alone: bool = False
    detected: bool = False
    given: bool = False
    checked: bool = False
    overlap: str | None = None

    @property
    def share(self) -> Share:
        """The part of each step to take. A rank that is alone takes all of a stream of its own."""
        return Share() if self.alone else Share(self.rank, self.num_replicas)

    def stream_seed(self, seed: int) -> int:
        return derive_key(seed, "alone", self.rank) if self.alone else seed

    def check(self) -> None:
        """Refuse to draw what other processes draw too, unless the arguments ask for that."""
        if self.detected:
            self._check_unchanged()
        if self.overlap:
            raise ArgumentError(self.overlap)
        if not self.given and (workers := guards.worker_count()) > 1:
            own = "" if self.detected else ", such as DistributedSampler,"
            raise ArgumentError(
                f"Each of {workers} DataLoader workers has a copy of this sampler, so every record "
                f"would come {workers} times. Give the sampler to mlindex.Loader, and not to an "
                f"IterableDataset. Or make a sampler{own} in each worker, with rank=rank * "
                f"{workers} + worker.id and num_replicas=world_size * {workers}. If your dataset "
                "divides the items by itself, pass rank=rank and num_replicas=world_size."
            )

    def _check_unchanged(self) -> None:
        rank, size, origin = _detect()
        rank = self.rank if rank is None else rank
        if size is not None and (rank, size) != (self.rank, self.num_replicas):
            raise ArgumentError(
                f"This sampler was made as rank {self.rank} of {self.num_replicas}, but {origin} "
                f"now says rank {rank} of {size}. Make it after the process group, or pass both "
                "rank and num_replicas."
            )


def find_ranks(
    rank: int | None = None, num_replicas: int | None = None, *, check_ranks: bool = True
) -> Ranks:
    """Arguments win, then torch.distributed, then RANK and WORLD_SIZE, then a lone process."""
    rank = None if rank is None else whole_number("rank", rank)
    size = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
    if size == 1 and rank is None:
        rank = 0
    if rank is not None and size is not None:
        if rank >= size:
            raise ArgumentError(f"rank must be below num_replicas ({size}), not {rank}.")
        return Ranks(rank, size, given=True, checked=bool(check_ranks) and size > 1)
    found_rank, found_size, origin = _detect()
    both = "Pass both rank and num_replicas, as those of the data-parallel group."
    if rank is not None and found_rank not in (None, rank):
        raise ArgumentError(f"rank is {rank}, but {origin} says {found_rank}. {both}")
    if size is not None and found_size not in (None, size):
        raise ArgumentError(f"num_replicas is {size}, but {origin} says {found_size}. {both}")
    is_rank_given, rank = rank is not None, found_rank if rank is None else rank
    size = size or found_size
    if rank is None and size not in (None, 1):
        raise ArgumentError(f"There are {size} ranks, but nothing says which this is. {both}")
    rank = rank or 0
    if size is not None and rank >= size:
        raise ArgumentError(f"The rank is {rank}, but there are only {size} ranks. {both}")
    if size is not None and size > 1:
        return Ranks(rank, size, detected=True, checked=bool(check_ranks))
    if rank == 0:
        return Ranks(0, 1, detected=True, overlap=_other_tasks(is_rank_given))
    if not is_rank_given:
        overlap = (
            f"RANK is {rank}, but WORLD_SIZE is not set, so the ranks would overlap. Set it, or "
            f"pass num_replicas. For an independent stream on each rank, pass rank={rank} alone."
        )
        return Ranks(rank, 1, alone=True, detected=True, overlap=overlap)
    warn(
        f"Rank {rank} has no world size, so it draws an independent stream and ranks may "
        "overlap. Pass num_replicas to share the records out."
    )
    return Ranks(rank, 1, alone=True, detected=True)


def _process_group() -> Any:
    """`torch.distributed` if it has been initialised, or else None. This never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    is_ready = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_ready else None


def _other_tasks(is_rank_given: bool) -> str | None:
    """Why a process that takes itself for the only rank is not alone."""
    for name, own in _TASKS.items():
        count = os.environ.get(name, "")
        # With `rank=` alone, each task has a stream of its own, and the first has rank 0.
        is_first = is_rank_given and os.environ.get(own, "0") == "0"
        if count.isdecimal() and int(count) > 1 and not is_first:
            return (
                f"{name} is {count}, but this sampler sees one rank, so every task would draw the "
                "same records. Start the process group before you make the sampler, or pass "
                f"rank=int(os.environ[{own!r}]) and num_replicas={count}. If the tasks are "
                "separate jobs, pass rank=0 and num_replicas=1."
            )
    return None


def _detect() -> tuple[int | None, int | None, str]:
    if distributed := _process_group():
        return distributed.get_rank(), distributed.get_world_size(), "torch.distributed"
    return _variable("RANK", 0), _variable("WORLD_SIZE", 1), "the environment"


def _variable(name: str, minimum: int) -> int | None:
    text = os.environ.get(name)
    if text is None:
        return None
    if not text.strip().isdecimal() or int(text) < minimum:
        raise ArgumentError(
            f"The environment's {name} is {text!r}, not a whole number of at least {minimum}."
        )
    return int(text)


class Agreement:
    """One sampler's two comparisons with the other ranks. Each is made until it has passed once.

    Each rank leaves its settings in the group's store unless another has, and compares them with
    what is there. Nobody waits for anybody, so a rank that never draws cannot hang the others.
    """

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

    def check_settings(self, ranks: Ranks, step: int, settings_at: Callable[[int], Any]) -> None:
        """Compare with the ranks that start at `step`. One may look at a batch before a resume."""
        if not self._on_settings and (group := _group()):
            self._require_same(group, str(step), settings_at(step), _SAME_SETTINGS)
            rank, process = ranks.rank, group.get_rank()
            if ranks.num_replicas == group.get_world_size():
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
    group = None if guards.worker_count() else _process_group()
    return group if group and group.get_backend() not in _WITHOUT_A_STORE else None
