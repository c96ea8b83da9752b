"""The rarely needed settings of a sampler's reading."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

from mlindex.errors import ArgumentError, whole_number
from mlindex.storage import DiskCache, FileReader, Location, RetryPolicy, StorageOptions

_THREADS = 64
_LOCAL_THREADS = 4  # On a local disk, more only contend for the GIL.
# A local path may be a network file system, so there the same numbers count if they are given.
_BY_STORE = {"concurrency": _THREADS, "retries": RetryPolicy.retries}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How a sampler reads. Of these only `lanes` affects the order.

    Attributes:
        lanes: About how many places of the index, over all ranks, are read at a time. More lanes
            shuffle better and take more memory.
        memory_bytes: The most that a sampler keeps of what it has read. It is a limit: a sampler
            keeps only what its lanes still need.
        concurrency: The most requests in flight. By default 64, or 4 for a local path.
        cache_dir: A local folder in which to keep what is read. Processes may share it.
        cache_bytes: The size limit of `cache_dir`.
        retries: How often a failed request is tried again. By default 10, or 2 for a local path.
        timeout: The seconds after which a request counts as stalled.
        deadline: The seconds after which a request is not tried again.
    """

    lanes: int = 512
    memory_bytes: int = 1 << 30
    concurrency: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 10 << 30
    retries: int | None = None
    timeout: float = RetryPolicy.timeout
    deadline: float = RetryPolicy.deadline

    def __post_init__(self) -> None:
        for name in ("lanes", "memory_bytes", "concurrency", "cache_bytes", "retries"):
            if getattr(self, name) is not None or name not in _BY_STORE:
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_given": tuple(_BY_STORE)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases stored the default's number, and listed those that the user had given.
        given = state.pop("_given", ())
        unset = [name for name in _BY_STORE if name not in given and state[name] == _BY_STORE[name]]
        vars(self).update(state, **dict.fromkeys(unset))

    @property
    def retry_policy(self) -> RetryPolicy:
        retries = RetryPolicy.retries if self.retries is None else self.retries
        return RetryPolicy(retries, self.timeout, self.deadline, on_disks=self.retries is not None)

    def threads(self, folder: Location) -> int:
        """How many threads read the index in `folder`."""
        return self.concurrency or (_LOCAL_THREADS if folder.connection.is_local else _THREADS)

    def disk_cache(self) -> DiskCache | None:
        return DiskCache(self.cache_dir, self.cache_bytes) if self.cache_dir else None

    def file_reader(self, storage_options: StorageOptions | None = None) -> FileReader:
        """A reader of the files that records name."""
        return FileReader(
            storage_options,
            self.retry_policy,
            self.concurrency or _THREADS,
            self.disk_cache(),
            threads_on_disks=self.concurrency is not None,
        )
