"""One file system client, made on first use in each process, and the requests sent through it."""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import fsspec

from mlindex.errors import (
    ArgumentError,
    CorruptIndexError,
    MissingExtraError,
    MlindexError,
    NotFoundError,
    StorageError,
)
from mlindex.storage.redact import redact
from mlindex.storage.retry import RetryPolicy, credentials_expired, may_pass

StorageOptions: TypeAlias = Mapping[str, Any]
T = TypeVar("T")

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
    "oss": ("ossfs", "oss"),
}
_S3_CONNECTIONS = 128  # s3fs's own pool of 10 would cap the read-ahead.
_LOCAL_RETRIES = 2  # Enough for a network mount's hiccup; a damaged file will not heal.


@dataclass
class Traffic:
    """Running totals of a connection's requests."""

    requests: int = 0
    retries: int = 0
    bytes_read: int = 0


def filesystem_class(protocol: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise MissingExtraError.of(f"A {protocol}:// URL", *_EXTRAS[protocol]) from error
        raise MissingExtraError(f"A {protocol}:// URL cannot be opened: {error}") from error
    except ValueError:
        raise ArgumentError(f"fsspec knows no {protocol}:// file system.") from None


@dataclass(eq=False)
class Connection:
    """A client for `protocol`. It survives pickling and fork, which its file system does not."""

    protocol: str
    options: StorageOptions = field(repr=False)
    policy: RetryPolicy
    traffic: Traffic = field(default_factory=Traffic)
    closing: threading.Event = field(default_factory=threading.Event)
    _client: tuple[int, Any] | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.protocol, self.options, self.policy)

    @property
    def is_local(self) -> bool:
        return self.protocol in ("file", "memory")

    @property
    def fs(self) -> Any:
        client = self._client
        if client is None or client[0] != os.getpid():
            client = self._client = (os.getpid(), self._connect())
        return client[1]

    def call(self, method: str, *args: Any, size: int = 0, **kwargs: Any) -> Any:
        """Call the file system once. Where it can be cut off, a stall raises TimeoutError."""
        fs = self.fs
        if not fs.async_impl:
            return getattr(fs, method)(*args, **kwargs)
        timeout = self.policy.timeout * max(1.0, size / 2**23)
        coroutine = getattr(fs, f"_{method}")
        return fsspec.asyn.sync(fs.loop, coroutine, *args, timeout=timeout, **kwargs)

    def attempt(self, request: Callable[[], T], verb: str, name: Callable[[], str]) -> T:
        """Run `request` under the retry policy. The error of a lost cause names the file."""
        pauses = self.policy.pauses()
        attempts = 0
        while True:
            attempts += 1
            self.traffic.requests += 1
            try:
                return request()
            except Exception as error:
                hopeful = may_pass(error) and not (self.is_local and attempts > _LOCAL_RETRIES)
                pause = next(pauses, None) if hopeful else None
                if pause is None or self.closing.wait(pause):
                    # Not chained: the client's own message may hold a signed URL.
                    raise self._failure(error, verb, name(), attempts) from None
                if credentials_expired(error):
                    self._client = (os.getpid(), self._connect(skip_instance_cache=True))
            self.traffic.retries += 1

    def _failure(self, error: Exception, verb: str, name: str, attempts: int) -> MlindexError:
        if isinstance(error, CorruptIndexError):
            return CorruptIndexError(f"{name} is damaged: {error}")
        if isinstance(error, MlindexError):
            return error
        if isinstance(error, FileNotFoundError | NotADirectoryError) and verb != "write":
            return NotFoundError(f"{name} does not exist.")
        cause = redact(f"{type(error).__name__}: {error}".rstrip(": "), self.options)
        tries = f" in {attempts} attempts" if attempts > 1 else ""
        return StorageError(f"Could not {verb} {name}{tries}. {cause}")

    def _connect(self, **extra: Any) -> Any:
        # A cached listing gives false "not found" errors and truncated reads.
        options = {**self.options, "use_listings_cache": False, **extra}
        is_s3 = self.protocol in ("s3", "s3a")
        if is_s3:
            # The client's retries are off because they would multiply with ours.
            options["config_kwargs"] = {
                "max_pool_connections": _S3_CONNECTIONS,
                "retries": {"total_max_attempts": 1},
                **options.get("config_kwargs", {}),
            }
        fs = filesystem_class(self.protocol)(**options)
        if is_s3:
            fs.retries = 1
        return fs
