"""fsspec clients: one for each process, protocol and set of options."""

import os
import threading
import time
from collections.abc import Mapping
from typing import Any, TypeAlias

import fsspec

from mlindex.errors import ArgumentError, MissingExtraError

StorageOptions: TypeAlias = Mapping[str, Any]

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
    "oss": ("ossfs", "oss"),
}
_S3_CONNECTIONS = 128  # s3fs's own pool of 10 would cap the read-ahead.
_RENEWAL_SECONDS = 2.0  # Many threads meet one expiry, and one new client serves them all.


class _Clients:
    def __init__(self) -> None:
        self._made: dict[str, tuple[Any, float]] = {}
        self._inherited: list[object] = []
        self._lock = threading.Lock()

    def get(self, key: str, protocol: str, options: StorageOptions) -> Any:
        """The client for `key`, which stands for the other arguments."""
        made = self._made.get(key)
        if made is None:
            with self._lock:
                if (made := self._made.get(key)) is None:
                    made = self._made[key] = (_connect(protocol, options), time.monotonic())
        return made[0]

    def renew(self, key: str) -> None:
        """Have the next request make a new client, which loads its credentials again."""
        made = self._made.get(key)
        if made is not None and time.monotonic() - made[1] > _RENEWAL_SECONDS:
            self._made.pop(key, None)

    def after_fork(self) -> None:
        # A parent's client cannot be used, nor dropped: its finalizer would take the parent's
        # sockets out of the selector that the two processes share.
        self._inherited.append(self._made)
        self._made, self._lock = {}, threading.Lock()


CLIENTS = _Clients()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CLIENTS.after_fork)


def filesystem_class(protocol: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise MissingExtraError.of(f"A {protocol}:// URL", *_EXTRAS[protocol]) from error
        raise MissingExtraError(f"A {protocol}:// URL cannot be opened: {error}") from error
    except ValueError:
        raise ArgumentError(f"fsspec knows no {protocol}:// file system.") from None


def _connect(protocol: str, given: StorageOptions) -> Any:
    # A cached listing gives false "not found" errors and truncated reads.
    options = {**given, "use_listings_cache": False, "skip_instance_cache": True}
    kind = filesystem_class(protocol)
    if kind.__module__ != "s3fs.core":
        return kind(**options)
    from mlindex.storage.s3 import PresigningS3

    # The client's retries are off because they would multiply with ours.
    options["config_kwargs"] = {
        "max_pool_connections": _S3_CONNECTIONS,
        "retries": {"total_max_attempts": 1},
        **options.get("config_kwargs", {}),
    }
    fs = PresigningS3(**options)
    fs.retries = 1
    return fs
