"""The rarely needed settings of a sampler's reading."""

import math
import os
from dataclasses import dataclass
from numbers import Real

from mlindex.errors import ArgumentError, whole_number
from mlindex.storage import DiskCache, FileReader, Location, RetryPolicy, StorageOptions

_DISK_SETTINGS = ("concurrency", "retries")
_LOCAL_THREADS = 4  # On a local disk, more only contend for the GIL.


class _Default(int):
    """A default, which can be told from the same number given by the user."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How a sampler reads. Of these only `lanes` affects the order.

    Attributes:
        lanes: About how many places of the index, over all ranks, are read at a time. More lanes
            shuffle better and take more memory.
        memory_bytes: The most that a sampler keeps of what it has read. It is a limit: a sampler
            keeps only what its lanes still need.
        concurrency: The most requests in flight. If it is not given, a local path gets 4.
        cache_dir: A local folder in which to keep what is read. Processes may share it.
        cache_bytes: The size limit of `cache_dir`.
        retries: How often a failed request is tried again. If it is not given, a local path gets 2.
        timeout: The seconds after which a request counts as stalled.
        deadline: The seconds after which a request is not tried again.
    """

    lanes: int = 512
    memory_bytes: int = 1 << 30
    concurrency: int = _Default(64)
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 10 << 30
    retries: int = _Default(RetryPolicy.retries)
    timeout: float = RetryPolicy.timeout
    deadline: float = RetryPolicy.deadline

    def __post_init__(self) -> None:
        # A local path may be a network file system, which only the user knows.
        given = [n for n in _DISK_SETTINGS if not isinstance(getattr(self, n), _Default)]
        object.__setattr__(self, "_given", tuple(given))
        for name in ("lanes", "memory_bytes", "concurrency", "cache_bytes", "retries"):
            number = whole_number(name, getattr(self, name), 0 if name == "retries" else 1)
            object.__setattr__(self, name, int(number))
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
        return RetryPolicy(
            self.retries, self.timeout, self.deadline, on_disks=self._is_given("retries")
        )

    def threads(self, folder: Location) -> int:
        """How many threads read the index in `folder`."""
        is_plain_disk = folder.connection.is_local and not self._is_given("concurrency")
        return _LOCAL_THREADS if is_plain_disk else self.concurrency

    def disk_cache(self) -> DiskCache | None:
        return DiskCache(self.cache_dir, self.cache_bytes) if self.cache_dir else None

    def file_reader(self, storage_options: StorageOptions | None = None) -> FileReader:
        """A reader of the files that records name."""
        return FileReader(
            storage_options,
            self.retry_policy,
            self.concurrency,
            self.disk_cache(),
            threads_on_disks=self._is_given("concurrency"),
        )

    def _is_given(self, name: str) -> bool:
        # A pickle of version 0.1 does not say, so there only another number than the default is.
        differs: bool = getattr(self, name) != getattr(ReadOptions, name)
        return differs or name in vars(self).get("_given", ())
