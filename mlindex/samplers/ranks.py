"""Which rank of the data-parallel group this process is."""

import os
import sys
from dataclasses import dataclass

from mlindex.errors import ArgumentError, warn, whole_number
from mlindex.order.draws import Share
from mlindex.order.hashing import derive_key

# How SLURM, Open MPI, and MPICH or Intel MPI say how many processes they have started.
_TASK_COUNTS = ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass(frozen=True)
class Ranks:
    """A sampler's rank. It is `alone` if it is above 0 in a group of unknown size.

    It is `detected` if it came from the surroundings, and `given` if it came from the arguments.
    A sampler that does not shard has neither.
    """

    rank: int
    num_replicas: int
    alone: bool = False
    detected: bool = False
    given: bool = False

    @property
    def share(self) -> Share:
        """The part of each step to take. A rank that is alone takes all of a stream of its own."""
        return Share() if self.alone else Share(self.rank, self.num_replicas)

    def stream_seed(self, seed: int) -> int:
        return derive_key(seed, "alone", self.rank) if self.alone else seed

    def check_unchanged(self) -> None:
        """Refuse to draw if a process group has appeared or changed since the sampler was made."""
        if not self.detected:
            return
        rank, size, origin = _detect()
        rank = self.rank if rank is None else rank
        if size is not None and (rank, size) != (self.rank, self.num_replicas):
            raise ArgumentError(
                f"This sampler was made as rank {self.rank} of {self.num_replicas}, but {origin} "
                f"now says rank {rank} of {size}. Make it after the process group, or pass both "
                "rank and num_replicas."
            )


def find_ranks(rank: int | None = None, num_replicas: int | None = None) -> Ranks:
    """Arguments win, then torch.distributed, then RANK and WORLD_SIZE, then a lone process."""
    rank = None if rank is None else whole_number("rank", rank)
    size = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
    if size == 1 and rank is None:
        rank = 0
    if rank is not None and size is not None:
        if rank >= size:
            raise ArgumentError(f"rank must be below num_replicas ({size}), not {rank}.")
        return Ranks(rank, size, given=True)
    found_rank, found_size, origin = _detect()
    both = "Pass both rank and num_replicas, as those of the data-parallel group."
    if rank is not None and found_rank not in (None, rank):
        raise ArgumentError(f"rank is {rank}, but {origin} says {found_rank}. {both}")
    if size is not None and found_size not in (None, size):
        raise ArgumentError(f"num_replicas is {size}, but {origin} says {found_size}. {both}")
    rank = found_rank if rank is None else rank
    size = size or found_size
    if rank is None and size not in (None, 1):
        raise ArgumentError(f"There are {size} ranks, but nothing says which this is. {both}")
    rank = rank or 0
    if size is not None and rank >= size:
        raise ArgumentError(f"The rank is {rank}, but there are only {size} ranks. {both}")
    alone = size is None and rank > 0
    if alone:
        warn(
            f"Rank {rank} has no world size, so it draws an independent stream and ranks may "
            "overlap. Pass num_replicas to share the records out."
        )
    elif size in (None, 1):
        _warn_of_other_tasks()
    return Ranks(rank, size or 1, alone, detected=True)


def _warn_of_other_tasks() -> None:
    for name in _TASK_COUNTS:
        count = os.environ.get(name, "")
        if count.isdecimal() and int(count) > 1:
            warn(
                f"{name} is {count}, but this sampler sees one rank, so every task would draw the "
                "same records. Start the process group before you make the sampler, set RANK and "
                "WORLD_SIZE, or pass rank and num_replicas (0 and 1 if the tasks are separate)."
            )
            return


def _detect() -> tuple[int | None, int | None, str]:
    # A process that has not imported torch.distributed cannot have initialised it.
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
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
