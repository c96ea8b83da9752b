"""The one retry policy: which faults pass, and how long to keep trying."""

import errno
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

from mlindex.errors import CorruptIndexError, MlindexError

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
    TypeError,
    ValueError,
)
# By name, because the clients that raise them are optional.
_LASTING_NAMES = {"NoCredentialsError", "PartialCredentialsError", "ParamValidationError"}
_JITTER = random.SystemRandom()  # Leaves the caller's seeded `random` alone.


@dataclass(frozen=True)
class RetryPolicy:
    """Try again up to `retries` times, with jittered back-off, for at most `deadline` seconds.

    One attempt may take `timeout` seconds before it counts as stalled.
    """

    retries: int = 10
    timeout: float = 30.0
    deadline: float = 180.0

    def pauses(self) -> Iterator[float]:
        """The seconds to wait before each further attempt. The deadline counts from this call."""
        end = time.monotonic() + self.deadline

        def until_deadline() -> Iterator[float]:
            ceiling = _FIRST_PAUSE
            for _ in range(self.retries):
                pause = _JITTER.uniform(ceiling / 2, ceiling)
                if time.monotonic() + pause > end:
                    return
                yield pause
                ceiling = min(2 * ceiling, _LONGEST_PAUSE)

        return until_deadline()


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
    for cause in causes(error):
        status = getattr(cause, "status", None) or getattr(cause, "status_code", None)
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status, int):
            return status
    return None


def credentials_expired(error: BaseException) -> bool:
    """Whether a new client, which loads its credentials again, may succeed."""
    marks = ("ExpiredToken", "token has expired", "TokenRefreshRequired", "RequestExpired")
    return any(mark in str(cause) for cause in causes(error) for mark in marks)


def may_pass(error: Exception) -> bool:
    """Whether the same request may succeed later. Unknown faults are given that chance."""
    if isinstance(error, MlindexError):
        return isinstance(error, CorruptIndexError)
    if credentials_expired(error):
        return True
    status = http_status(error)
    if status is not None and status >= 400:
        return status in (408, 429) or (status >= 500 and status != 501)
    return not (
        isinstance(error, _LASTING_TYPES)
        or type(error).__name__ in _LASTING_NAMES
        or getattr(error, "errno", None) in _LASTING_ERRNOS
    )
