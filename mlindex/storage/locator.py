"""Locations for many paths that share their options."""

import os
import threading
from typing import Any

import cachetools

from mlindex.errors import ArgumentError
from mlindex.storage import urls
from mlindex.storage.clients import StorageOptions
from mlindex.storage.connection import Connection
from mlindex.storage.location import Location
from mlindex.storage.redact import redact
from mlindex.storage.retry import RetryPolicy
from mlindex.storage.scopes import ScopedOptions, holds_credentials

_MOST_ORIGINS = 4096  # A list of web addresses may have millions of hosts.


class SecondHostError(ArgumentError):
    """Credentials that name no host would go to a second one. It is no one file's fault."""


class Locator:
    """Like `Location.of`, but the paths in one bucket or on one host share a connection.

    So they know together whether it has ever answered, and read one commit of a repository.
    HTTP credentials that name no host go only to the first. Threads may share a Locator.
    """

    def __init__(
        self, storage_options: StorageOptions | None = None, policy: RetryPolicy | None = None
    ) -> None:
        self._options, self._policy = ScopedOptions(storage_options), policy
        self._guarded = tuple(
            f"{protocol}://"
            for protocol in ("http", "https")
            if holds_credentials(self._options.merged(self._options.scopes("", protocol)))
        )
        self._trusted_origin: str | None = None
        self._connections: cachetools.FIFOCache[tuple[str, ...], Connection]
        self._connections = cachetools.FIFOCache(_MOST_ORIGINS)
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def locate(self, url: str | os.PathLike[str]) -> Location:
        parts = urls.parse(url)
        self.admit(parts.origin)
        scopes = self._options.scopes(os.fspath(url), parts.protocol)
        with self._lock:
            connection = self._connections.get((parts.origin, *scopes))
            if connection is None:
                connection = Location.of(url, self._options.merged(scopes), self._policy).connection
                self._connections[parts.origin, *scopes] = connection
        return Location(connection, parts.path, parts.query, parts.account)

    def admit(self, url: str) -> None:
        """Refuse `url` if credentials that name no host would go to it, as their second host."""
        if not self._guarded or not url.lower().startswith(self._guarded):
            return
        origin = urls.origin_of(url)
        with self._lock:
            self._trusted_origin = self._trusted_origin or origin
        if origin != self._trusted_origin:
            first, second = redact(self._trusted_origin), redact(origin)
            raise SecondHostError(
                "storage_options have headers or credentials that name no host, and the paths are "
                f"on both {first} and {second}. Put them under the beginning of the URLs that may "
                'get them, as in {"https://example.com/": {"headers": ...}}. Under "https://" '
                "they go to every host."
            )
