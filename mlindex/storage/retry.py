"""What a client's error says about the server's answer, and when the request is tried again."""

import email.utils
import enum
import errno
import random
import re
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mlindex.errors import CorruptIndexError, FormatVersionError, MlindexError

_MOST_SKEW_SECONDS = 900  # What S3, OSS and Azure allow.
_EXPIRY_CODES = {"ExpiredToken", "RequestExpired", "SecurityTokenExpired", "TokenRefreshRequired"}
# With one of these, a 403 is about the credentials themselves, not about what they allow.
_CREDENTIAL_CODES = {
    "AuthenticationFailed",
    "InvalidAccessKeyId",
    "InvalidSecurityToken",
    "InvalidToken",
    "SignatureDoesNotMatch",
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
_LASTING_ERRNOS = {
    errno.EDQUOT,
    errno.EFBIG,
    errno.EILSEQ,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOSPC,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EROFS,
}
_LASTING_TYPES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    TypeError,
    ValueError,
)
# By name, because the clients that raise them are optional.
_LASTING_NAMES = {
    "ClientError",  # oss2's, for a request that it will not send.
    "NoCredentialsError",
    "OfflineModeIsEnabled",
    "PartialCredentialsError",
    "ParamValidationError",
    "ProfileNotFound",
    "SSLCertVerificationError",
    "TooManyRedirects",  # httpx's, under the Hub's client.
}

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 10.0
_BRIEF_PAUSE = 0.1
_FEW_RETRIES = 2
_BYTES_PER_TIMEOUT = 8 << 20
_JITTER = random.SystemRandom()  # Leaves the caller's seeded `random` alone.


class FaultKind(enum.Enum):
    """What a failed request says about the next one."""

    LASTING = enum.auto()
    PASSING = enum.auto()
    BAD_BYTES = enum.auto()  # Harmed on the way, or damaged for good.
    EXPIRED = enum.auto()  # A new client, which loads its credentials again, may succeed.
    DENIED = enum.auto()  # Wrong credentials, or replaced ones if they have worked before.
    FORBIDDEN = enum.auto()  # This one request is not allowed, whatever others are.
    UNREACHABLE = enum.auto()  # A wrong address, or an outage if it has answered before.


class HttpError(OSError):
    """An answer that is not the file. `error_code` is the store's name for the fault."""

    def __init__(
        self, status: int, reason: str, error_code: str | None, headers: Mapping[str, str]
    ) -> None:
        super().__init__(f"{status} {reason}" + (f" ({error_code})" if error_code else ""))
        self.status, self.error_code, self.headers = status, error_code, headers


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
        if isinstance(response, dict):  # botocore's
            found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            found = [getattr(cause, name, None) for name in ("status", "status_code", "code")]
            found.append(getattr(response, "status_code", None))
        for status in found:
            if isinstance(status, int) and status >= 100:
                return status
    return None


def error_code(error: BaseException) -> str | None:
    """The name that the store gave to the fault behind `error`, such as NoSuchBucket."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            code = response.get("Error", {}).get("Code")
        else:
            code = getattr(cause, "error_code", None) or getattr(cause, "code", None)
        if code and isinstance(code, str):
            return str(getattr(code, "value", code))
    return None


def asked_pause(error: BaseException) -> float | None:
    """The seconds for which the response behind `error` asks us to wait, if it does."""
    if http_status(error) not in (429, 503):
        return None
    for headers in _headers(error):
        after = headers.get("retry-after", "").strip()
        if after.isdecimal():
            return float(after)
        if date := email.utils.parsedate_tz(after):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
        # The Hub's header: `r` requests are left for the next `t` seconds.
        if spent := re.search(r";\s*r=0\s*;\s*t=(\d+)", headers.get("ratelimit", "")):
            return float(spent[1])
    return None


def is_clock_wrong(error: BaseException) -> bool:
    """Whether a request was refused for the time of its signature."""
    if error_code(error) == "RequestTimeTooSkewed":
        return True
    # The answer to a HEAD has no code, and Azure's is the same as for a wrong key.
    dates = (email.utils.parsedate_tz(headers.get("date", "")) for headers in _headers(error))
    skews = (abs(email.utils.mktime_tz(date) - time.time()) for date in dates if date)
    return http_status(error) == 403 and any(skew > _MOST_SKEW_SECONDS for skew in skews)


def _headers(error: BaseException) -> Iterator[Mapping[str, str]]:
    """Those of the responses behind `error`, which answer to names in lower case."""
    for cause in causes(error):
        response = getattr(cause, "response", cause)
        if isinstance(response, dict):
            yield response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        else:
            yield getattr(response, "headers", None) or {}


def classify(error: Exception) -> FaultKind:
    """The kind of fault that `error` is."""
    if isinstance(error, MlindexError):
        # One flipped bit makes a root's format version look newer.
        doubtful = isinstance(error, CorruptIndexError | FormatVersionError)
        return FaultKind.BAD_BYTES if doubtful else FaultKind.LASTING
    status, code = http_status(error), error_code(error)
    if code in _EXPIRY_CODES:
        return FaultKind.EXPIRED
    # The answer to a HEAD has no body, so S3's ExpiredToken arrives as a bare 400.
    if status == 401 or code in _CREDENTIAL_CODES or code == "400":
        return FaultKind.DENIED
    if status == 403 or str(error).startswith("Forbidden: "):  # gcsfs drops the status.
        return FaultKind.FORBIDDEN
    if status is not None and status >= 400:
        busy = status in (408, 429) or (status >= 500 and status != 501)
        return FaultKind.PASSING if busy or code in _PASSING_CODES else FaultKind.LASTING
    chain = list(causes(error))
    if any(isinstance(cause, ConnectionRefusedError | socket.gaierror) for cause in chain):
        return FaultKind.UNREACHABLE
    # A network fault is an OSError, or of a client's own class. A KeyError or the like is a bug.
    is_bug = type(error).__module__ == "builtins" and not isinstance(error, OSError | EOFError)
    lasting = (
        is_bug
        or isinstance(error, _LASTING_TYPES)
        or any(type(cause).__name__ in _LASTING_NAMES for cause in chain)
        or getattr(error, "errno", None) in _LASTING_ERRNOS
    )
    return FaultKind.LASTING if lasting else FaultKind.PASSING


@dataclass(frozen=True)
class RetryPolicy:
    """Try again up to `retries` times, with jittered back-off, for at most `deadline` seconds.

    One attempt may take `timeout` seconds for each 8 MB before it counts as stalled. Over HTTP it
    is also cut off after `silence` seconds without a byte. Local paths get two retries, unless
    `on_disks` is set, as it should be for a network file system.
    """

    retries: int = 10
    timeout: float = 30.0
    deadline: float = 180.0
    silence: float | None = None
    on_disks: bool = False

    def seconds_for(self, size: int) -> float:
        """The time that one attempt has to move `size` bytes."""
        return self.timeout * max(1.0, size / _BYTES_PER_TIMEOUT)

    def retries_after(self, fault: FaultKind, *, local: bool, has_worked: bool) -> int:
        """Passing faults get all the retries. What is more likely a mistake is reported sooner."""
        if fault is FaultKind.LASTING:
            return 0
        if (
            (local and not self.on_disks)
            or fault is FaultKind.FORBIDDEN
            or (fault is FaultKind.DENIED and not has_worked)
        ):
            return min(_FEW_RETRIES, self.retries)
        if fault is FaultKind.UNREACHABLE and not has_worked:
            return (self.retries + 1) // 2
        return self.retries

    def pause(
        self,
        attempts: int,
        began: float,
        fault: FaultKind = FaultKind.PASSING,
        asked: float | None = None,
    ) -> float | None:
        """The seconds to wait after `attempts` failures since `began`, or None to give up.

        A pause that the server has `asked` for may end as late as twice the deadline. By default
        that covers the five minutes over which the Hugging Face Hub counts requests.
        """
        # After bad bytes there is nothing to wait for, as the server is answering.
        longest = _BRIEF_PAUSE if fault is FaultKind.BAD_BYTES else _LONGEST_PAUSE
        ceiling = min(_FIRST_PAUSE * 2.0 ** min(attempts - 1, 32), longest)
        pause = _JITTER.uniform(ceiling / 2, ceiling) + (asked or 0)
        late = time.monotonic() + pause > began + self.deadline * (2 if asked else 1)
        return None if late or attempts > self.retries else pause
