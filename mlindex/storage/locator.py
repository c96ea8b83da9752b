"""Locations for many paths that share their options."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import cachetools
import fsspec

from mlindex.storage import urls
from mlindex.storage.clients import StorageOptions
from mlindex.storage.connection import Connection
from mlindex.storage.location import Location, checked_options
from mlindex.storage.retry import RetryPolicy

_MOST_ORIGINS = 4096  # A list of web addresses may have millions of hosts.


class Locator:
    """Like `Location.of`, but the paths in one bucket or on one host share a connection.

    So they know together whether it has ever answered, and read one commit of a repository.
    `storage_options` are fsspec's, or `{protocol: options}`. Threads may share a Locator.
    """

    def __init__(
        self, storage_options: StorageOptions | None = None, policy: RetryPolicy | None = None
    ) -> None:
        self._options, self._policy = dict(checked_options(storage_options)), policy
        protocols = {*fsspec.available_protocols(), *fsspec.registry}
        self._by_protocol = all(
            key in protocols and isinstance(value, Mapping) for key, value in self._options.items()
        )
        self._connections: cachetools.FIFOCache[str, Connection]
        self._connections = cachetools.FIFOCache(_MOST_ORIGINS)
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def locate(self, url: str | os.PathLike[str]) -> Location:
        parts = urls.parse(url)
        with self._lock:
            connection = self._connections.get(parts.origin)
            if connection is None:
                options = self._options
                options = options.get(parts.protocol, {}) if self._by_protocol else options
                connection = Location.of(url, options, self._policy).connection
                self._connections[parts.origin] = connection
        return Location(connection, parts.path, parts.query, parts.account)
