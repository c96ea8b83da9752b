"""The rarely needed settings of a sampler's reading."""

import math
import os
from dataclasses import dataclass
from numbers import Real

from mlindex.errors import ArgumentError, whole_number
from mlindex.storage import RetryPolicy


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How a sampler reads. Of these only `lanes` affects the order.

    Attributes:
        lanes: About how many places of the index, over all ranks, are read at a time. More lanes
            shuffle better and take more memory.
        memory_bytes: The most that a sampler keeps of what it has read. It is a limit: a sampler
            keeps only what its lanes still need.
        concurrency: The most requests in flight to a remote store.
        cache_dir: A local folder in which to keep what is read. Processes may share it.
        cache_bytes: The size limit of `cache_dir`.
        retries: How often a failed request is tried again.
        timeout: The seconds after which a request counts as stalled.
        deadline: The seconds after which a request is not tried again.
    """

    lanes: int = 512
    memory_bytes: int = 1 << 30
    concurrency: int = 64
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 10 << 30
    retries: int = RetryPolicy.retries
    timeout: float = RetryPolicy.timeout
    deadline: float = RetryPolicy.deadline

    def __post_init__(self) -> None:
        for name in ("lanes", "memory_bytes", "concurrency", "cache_bytes", "retries"):
            number = whole_number(name, getattr(self, name), 0 if name == "retries" else 1)
            object.__setattr__(self, name, number)
        for name in ("timeout", "deadline"):
            seconds = getattr(self, name)
            if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
                raise ArgumentError(
                    f"{name} must be a positive number of seconds, not {seconds!r}."
                )
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise ArgumentError(f"cache_dir must be a path, not {self.cache_dir!r}.")

    @property
    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(retries=self.retries, timeout=self.timeout, deadline=self.deadline)
