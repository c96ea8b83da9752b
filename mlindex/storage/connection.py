"""Requests to one store: each is retried, counted and, if it fails for good, explained."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mlindex.errors import CorruptIndexError, MlindexError, NotFoundError, StorageError
from mlindex.storage.credentials import StorageOptions, redact
from mlindex.storage.retry import (
    FaultKind,
    RetryPolicy,
    asked_pause,
    classify,
    error_code,
    is_clock_wrong,
)
from mlindex.storage.store import CLIENTS, Store, store_class

T = TypeVar("T")

_NOTED_PAUSE = 15.0  # Seconds. A longer pause would look like a hang, so it is logged.
_log = logging.getLogger("mlindex")


@dataclass
class Traffic:
    """Running totals of a connection's requests."""

    requests: int = 0
    retries: int = 0
    bytes_read: int = 0


class Failed(NamedTuple):
    """A first attempt that was made elsewhere, and the monotonic time at which it began."""

    error: Exception
    began: float


@dataclass(unsafe_hash=True)
class Connection:
    """The way to a store of `protocol`. It survives pickling and fork, which a client does not.

    `proven` holds the kinds of request that have worked, and `learned` what the store has turned
    out to be, such as the commit of a branch. Setting `closing` ends all retrying.
    """

    protocol: str
    options: StorageOptions = field(repr=False, compare=False)
    policy: RetryPolicy = field(compare=False)
    proven: set[str] = field(default_factory=set, repr=False, compare=False)
    learned: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    traffic: Traffic = field(default_factory=Traffic, compare=False)
    closing: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Not cached_property, whose lock another thread could be holding at a fork.
        self._store: Store | None = None
        self._key = ""

    def __reduce__(self) -> tuple[Any, ...]:
        known = (self.proven.copy(), self.learned.copy())
        return Connection, (self.protocol, self.options, self.policy, *known)

    @property
    def is_local(self) -> bool:
        return self.protocol in ("file", "memory")

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def store(self) -> Store:
        self._store = self._store or store_class(self.protocol)(self)
        return self._store

    @property
    def key(self) -> str:
        """Equal for connections that may share a client."""
        if not self._key:
            from fsspec.utils import tokenize

            self._key = str(tokenize(self.protocol, dict(self.options)))
        return self._key

    def attempt(
        self, request: Callable[[], T], verb: str, name: object, failed: Failed | None = None
    ) -> T:
        """Run `request` under the retry policy. If it fails for good, the error names the file."""
        error, began = failed or (None, time.monotonic())
        attempts = 0
        while True:
            attempts += 1
            self.traffic.requests += 1
            if error is None:
                try:
                    result = request()
                except Exception as caught:
                    error = caught
                else:
                    self.proven.add(verb)
                    return result
            fault = classify(error)
            pause = self._pause(error, fault, verb, attempts, began)
            if pause is not None and pause > _NOTED_PAUSE:
                _log.warning("Waiting %.0f s to %s %s, as its store asks.", pause, verb, name)
            if pause is None or self.closing.wait(pause):
                # Raised outside `except`, so it is not chained to an error that holds a signed URL.
                raise self._failure(error, fault, verb, str(name), attempts)
            if fault in (FaultKind.EXPIRED, FaultKind.DENIED) and not self.is_http:
                CLIENTS.renew(self.key)
            self.traffic.retries += 1
            error = None

    def _pause(
        self, error: Exception, fault: FaultKind, verb: str, attempts: int, began: float
    ) -> float | None:
        # Any answer proves an address, but credentials may allow one kind of request only.
        has_worked = bool(self.proven) if fault is FaultKind.UNREACHABLE else verb in self.proven
        if attempts > self.policy.retries_after(fault, local=self.is_local, has_worked=has_worked):
            return None
        return self.policy.pause(attempts, began, fault, asked_pause(error))

    def _failure(
        self, error: Exception, fault: FaultKind, verb: str, name: str, attempts: int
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
        advice = self.store.advice(fault)
        if not self.is_http and is_clock_wrong(error):
            advice = "This machine's clock is wrong, so the store refuses its signatures. Set it."
        if asked := asked_pause(error):
            advice = f"The store asks for a pause of {asked:,.0f} s."
        return StorageError(f"Could not {verb} {name}{tries}. {cause}. {advice}".rstrip())
