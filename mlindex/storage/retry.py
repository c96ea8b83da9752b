"""The one retry policy: which faults pass, and how long to keep trying."""

import enum
import errno
import random
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

from mlindex.errors import CorruptIndexError, FormatVersionError, MlindexError

EXPIRY_MARKS = ("ExpiredToken", "token has expired", "TokenRefreshRequired", "RequestExpired")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 10.0
_LASTING_ERRNOS = {errno.ENOSPC, errno.EROFS, errno.EDQUOT, errno.ENAMETOOLONG, errno.ELOOP}
_LASTING_TYPES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    NotImplementedError,
    ImportError,
    MemoryError,
    TypeError,
    ValueError,
)
# By name, because the clients that raise them are optional.
_LASTING_NAMES = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "ParamValidationError",
    "ProfileNotFound",
    "SSLCertVerificationError",
    "TooManyRedirects",
}
# S3 gives these a status of 400 or 409: an upload that was harmed on its way, or met another.
_PASSING_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
}
_JITTER = random.SystemRandom()  # Leaves the caller's seeded `random` alone.


class Fault(enum.Enum):
    """What a failed request says about the next one."""

    LASTING = enum.auto()
    PASSING = enum.auto()
    BAD_BYTES = enum.auto()  # Harmed on the way, or damaged for good.
    EXPIRED = enum.auto()  # A new client, which loads its credentials again, may succeed.
    DENIED = enum.auto()  # Wrong credentials, or expired ones if they have worked before.
    UNREACHABLE = enum.auto()  # A wrong address, or an outage if it has answered before.


@dataclass(frozen=True)
class RetryPolicy:
    """Try again up to `retries` times, with jittered back-off, for at most `deadline` seconds.

    One attempt may take `timeout` seconds before it counts as stalled.
    """

    retries: int = 10
    timeout: float = 30.0
    deadline: float = 180.0

    def pause(self, attempts: int, began: float, longest: float = _LONGEST_PAUSE) -> float | None:
        """The seconds to wait after `attempts` failures since `began`, or None to give up."""
        ceiling = min(_FIRST_PAUSE * 2.0 ** min(attempts - 1, 32), longest)
        pause = _JITTER.uniform(ceiling / 2, ceiling)
        late = time.monotonic() + pause > began + self.deadline
        return None if late or attempts > self.retries else pause


def causes(error: BaseException) -> Iterator[BaseException]:
    """`error` and the chain behind it, where file systems keep the server's real answer."""
    link: BaseException | None = error
    for _ in range(10):
        if link is None:
            return
        yield link
        link = link.__cause__ or link.__context__


def http_status(error: BaseException) -> int | None:
    """The status of the response behind `error`, if there was one."""
    if any(type(cause).__module__ == "aiohttp.http_exceptions" for cause in causes(error)):
        return None  # aiohttp makes up a 400 for an answer that is cut short or garbled.
    for cause in causes(error):
        response = getattr(cause, "response", None)
        found = [getattr(cause, name, None) for name in ("status", "status_code", "code")]
        if isinstance(response, dict):
            found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        for status in found:
            if isinstance(status, int) and status >= 100:
                return status
    return None


def error_code(error: BaseException) -> str | None:
    """The name that S3 or Azure gave to the fault behind `error`, such as NoSuchBucket."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        code = getattr(cause, "error_code", None)
        if isinstance(response, dict):
            code = response.get("Error", {}).get("Code")
        if isinstance(code, str):
            return str(getattr(code, "value", code))
    return None


def passes_with_time(status: int) -> bool:
    """Whether an HTTP status tells of a busy or failing server."""
    return status in (408, 429) or (status >= 500 and status != 501)


def classify(error: Exception) -> Fault:
    """The kind of fault that `error` is. An unknown one is given the chance to pass."""
    if isinstance(error, MlindexError):
        # One flipped bit makes a root's format version look newer.
        doubtful = isinstance(error, CorruptIndexError | FormatVersionError)
        return Fault.BAD_BYTES if doubtful else Fault.LASTING
    chain, status, code = list(causes(error)), http_status(error), error_code(error)
    if code in EXPIRY_MARKS or any(mark in str(cause) for cause in chain for mark in EXPIRY_MARKS):
        return Fault.EXPIRED
    # The answer to a HEAD has no body, so S3's ExpiredToken arrives as a bare 400.
    # gcsfs drops the status of a 403.
    if status in (401, 403) or code == "400" or str(error).startswith("Forbidden: "):
        return Fault.DENIED
    if status is not None and status >= 400:
        passing = code in _PASSING_CODES or passes_with_time(status)
        return Fault.PASSING if passing else Fault.LASTING
    if any(isinstance(cause, ConnectionRefusedError | socket.gaierror) for cause in chain):
        return Fault.UNREACHABLE
    lasting = (
        isinstance(error, _LASTING_TYPES)
        or any(type(cause).__name__ in _LASTING_NAMES for cause in chain)
        or getattr(error, "errno", None) in _LASTING_ERRNOS
    )
    return Fault.LASTING if lasting else Fault.PASSING
