"""Stores' clients: one for each process, protocol and set of options."""

import os
import threading
import time
from collections.abc import Callable, Mapping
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
    "hf": ("huggingface_hub", "hf"),
}
REMOTE_PROTOCOLS = frozenset(_EXTRAS)
_RENEWAL_SECONDS = 2.0  # When credentials expire, many threads ask at once for a new client.


class _Clients:
    def __init__(self) -> None:
        self._made: dict[str, tuple[Any, float]] = {}
        self._inherited: list[object] = []
        self._lock = threading.Lock()

    def get(self, key: str, connect: Callable[[], Any]) -> Any:
        """The client for `key`, which `connect` makes if this process has none."""
        made = self._made.get(key)
        if made is None:
            with self._lock:
                if (made := self._made.get(key)) is None:
                    made = self._made[key] = (connect(), time.monotonic())
        return made[0]

    def __contains__(self, key: str) -> bool:
        return key in self._made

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
