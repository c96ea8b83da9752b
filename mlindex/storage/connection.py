"""Requests to one store: each is timed, retried, counted and, if it fails for good, explained."""

import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import fsspec.asyn
import fsspec.utils

from mlindex.errors import CorruptIndexError, MlindexError, NotFoundError, StorageError
from mlindex.storage.clients import CLIENTS, StorageOptions
from mlindex.storage.redact import redact
from mlindex.storage.retry import Fault, RetryPolicy, classify, error_code

T = TypeVar("T")

_BYTES_PER_TIMEOUT = 8 << 20
_FEW_RETRIES = 2
_BRIEF_PAUSE = 0.1
_ADVICE = {
    Fault.DENIED: " Check the credentials, and what they are allowed to do.",
    Fault.EXPIRED: " The credentials have expired.",
    Fault.UNREACHABLE: " Check the address and the network.",
}


@dataclass
class Traffic:
    """Running totals of a connection's requests."""

    requests: int = 0
    retries: int = 0
    bytes_read: int = 0


@dataclass(unsafe_hash=True)
class Connection:
    """The way to a store of `protocol`. It survives pickling and fork, which a client does not.

    `proven` holds the kinds of request that have worked. Setting `closing` ends all retrying.
    """

    protocol: str
    options: StorageOptions = field(repr=False, compare=False)
    policy: RetryPolicy = field(compare=False)
    proven: set[str] = field(default_factory=set, repr=False, compare=False)
    traffic: Traffic = field(default_factory=Traffic, compare=False)
    closing: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.protocol, self.options, self.policy, self.proven.copy())

    @property
    def is_local(self) -> bool:
        return self.protocol in ("file", "memory")

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def fs(self) -> Any:
        return CLIENTS.get(self._key, self.protocol, self.options)

    def call(self, method: str, *args: Any, size: int = 0, **kwargs: Any) -> Any:
        """Call the file system once. Where it can be cut off, a stall raises TimeoutError."""
        fs = self.fs
        if not fs.async_impl:
            return getattr(fs, method)(*args, **kwargs)
        return self.wait(lambda fs: getattr(fs, f"_{method}")(*args, **kwargs), size)

    def wait(self, request: Callable[[Any], Awaitable[T]], size: int = 0) -> T:
        """Run `request(fs)` on the client's loop, with time to move `size` bytes."""
        fs = self.fs
        timeout = self.policy.timeout * max(1.0, size / _BYTES_PER_TIMEOUT)
        try:
            result: T = fsspec.asyn.sync(fs.loop, request, fs, timeout=timeout)
        except fsspec.FSTimeoutError:
            raise TimeoutError(f"no whole answer came in {timeout:g} s") from None
        return result

    def attempt(self, request: Callable[[], T], verb: str, name: Callable[[], str]) -> T:
        """Run `request` under the retry policy. The error of a lost cause names the file."""
        began, attempts = time.monotonic(), 0
        while True:
            attempts += 1
            self.traffic.requests += 1
            try:
                result = request()
            except Exception as error:
                fault = classify(error)
                pause = self._pause(fault, verb, attempts, began)
                if pause is None or self.closing.wait(pause):
                    failure = self._failure(error, fault, verb, name(), attempts)
                    break
            else:
                self.proven.add(verb)
                return result
            if fault in (Fault.EXPIRED, Fault.DENIED) and not self.is_http:
                CLIENTS.renew(self._key)
            self.traffic.retries += 1
        raise failure  # Out here, it is not chained to an error that may hold a signed URL.

    @cached_property
    def _key(self) -> str:
        return str(fsspec.utils.tokenize(self.protocol, dict(self.options)))

    def _pause(self, fault: Fault, verb: str, attempts: int, began: float) -> float | None:
        # What is likely a mistake, or damage, is reported soon. What is likely weather is sat out.
        retries = self.policy.retries
        if fault is Fault.LASTING:
            retries = 0
        elif self.is_local or (fault is Fault.DENIED and verb not in self.proven):
            retries = _FEW_RETRIES
        elif fault is Fault.UNREACHABLE and not self.proven:
            retries = (retries + 1) // 2
        if attempts > retries:
            return None
        if fault is Fault.BAD_BYTES:  # The server is answering, so there is nothing to wait for.
            return self.policy.pause(attempts, began, _BRIEF_PAUSE)
        return self.policy.pause(attempts, began)

    def _failure(
        self, error: Exception, fault: Fault, verb: str, name: str, attempts: int
    ) -> MlindexError:
        if isinstance(error, CorruptIndexError):
            return CorruptIndexError(f"{name} is damaged: {error}")
        if isinstance(error, MlindexError):
            return error
        if error_code(error) in ("NoSuchBucket", "ContainerNotFound"):
            if verb != "write":
                return NotFoundError(f"{name} does not exist, and nor does its bucket.")
            return StorageError(f"Could not write {name}: its bucket does not exist.")
        if isinstance(error, FileNotFoundError | NotADirectoryError) and verb != "write":
            return NotFoundError(f"{name} does not exist.")
        cause = redact(f"{type(error).__name__}: {error}", self.options).rstrip(":. \n")
        tries = f" in {attempts} attempts" if attempts > 1 else ""
        return StorageError(f"Could not {verb} {name}{tries}. {cause}.{_ADVICE.get(fault, '')}")
