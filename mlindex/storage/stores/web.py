"""Reading over HTTP: from a web server, and as the cheap path that most stores' reads take.

A store's own client spends a millisecond or more of CPU on building and parsing each request. For
a read, a URL and a few headers are enough.
"""

import contextlib
import email.utils
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote, urljoin

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from mlindex.errors import CorruptIndexError
from mlindex.storage.credentials import PRIVATE_OPTIONS, without_credentials
from mlindex.storage.retry import HttpError, RetryPolicy
from mlindex.storage.store import PAST_THE_END, Answer, AsyncStore, Details, TimeLimit, wait
from mlindex.storage.urls import origin_of

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)")
_ERROR_CODE = re.compile(rb"<Code>(\w{1,64})</Code>")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_UNQUOTED = "!#$%&'()*+,/:;=?@[]~"
_REST_SECONDS = 60
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


def sessions(**options: Any) -> Any:
    """An fsspec client, whose `set_session` gives an aiohttp session and closes it at exit."""

    async def session(**given: Any) -> aiohttp.ClientSession:
        if "connector" not in given:  # Callers limit their own concurrency.
            given["connector"] = aiohttp.TCPConnector(limit=0)
        return aiohttp.ClientSession(**given)

    return HTTPFileSystem(**{"get_client": session, "skip_instance_cache": True, **options})


def proxy_for(url: URL, proxies: Mapping[str, str] | None = None) -> str | None:
    """The proxy that `proxies`, or else the environment, names for `url`."""
    if proxies is None:
        bypassed = urllib.request.proxy_bypass(f"{url.host}:{url.port}")
        proxies = {} if bypassed else urllib.request.getproxies()
    proxy = proxies.get(url.scheme)
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def range_header(start: int, end: int | None) -> dict[str, str]:
    if not start and end is None:
        return {}
    return {"Range": f"bytes={start}-{'' if end is None else end - 1}"}


@contextlib.asynccontextmanager
async def responding(
    session: aiohttp.ClientSession, url: URL, policy: RetryPolicy, **options: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    """The response to a GET, unless it is an error. The block has the time to read its body."""
    # Offsets count stored bytes, so nothing may be compressed or decompressed on the way.
    options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
    silence = aiohttp.ClientTimeout(sock_connect=policy.silence, sock_read=policy.silence)
    options = {"method": "GET", "timeout": silence, **options, "auto_decompress": False}
    async with (
        TimeLimit(policy.seconds_for) as limit,
        await _followed(session, url, options) as response,
    ):
        if response.status >= 400 and response.status != PAST_THE_END:
            raise await _error(response)
        limit.allow(response.content_length or 0)
        yield response


async def _followed(
    session: aiohttp.ClientSession, url: URL, options: dict[str, Any]
) -> aiohttp.ClientResponse:
    """aiohttp would send all headers but `Authorization` on to another origin."""
    follows = options.pop("allow_redirects", True)
    for _ in range(_MOST_REDIRECTS):
        response = await session.request(url=url, allow_redirects=False, **options)
        target = response.headers.get("Location")
        if not follows or response.status not in _REDIRECTS or not target:
            return response
        response.release()
        moved = url.join(URL(quoted(target), encoded=True))
        if moved.scheme not in ("http", "https"):
            raise ValueError("it is redirected to what is not a web address")
        if moved.origin() != url.origin():
            options = without_credentials(options)
        url, options = moved, {**options, "params": None}
    raise ValueError(f"it is redirected {_MOST_REDIRECTS} times or more")


def quoted(text: str) -> str:
    """Part of a URL with only what cannot be sent quoted. aiohttp would also undo escapes.

    That would break a signature, which covers the bytes as they are.
    """
    return quote(_LONE_PERCENT.sub("%25", text), _UNQUOTED, errors="surrogateescape")


async def body(response: aiohttp.ClientResponse, start: int, end: int | None) -> bytes:
    """The file's bytes from `start` to `end`, or as many of them as it has.

    A server may ignore the range and send the whole file, or a larger part. Bytes are only left
    out where its answer says which ones they are.
    """
    if response.status == PAST_THE_END:
        return b""
    if response.status not in (200, 203, 206):
        raise await _error(response)
    sent = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
    if sent:
        first, stop = int(sent[1]), int(sent[2]) + 1
        if first > start or response.content_length not in (None, stop - first):
            raise CorruptIndexError(f"bytes {start:,} on came with headers that do not fit them.")
        is_exact = first == start and (end is None or stop <= end)
    else:
        first = start if response.status == 206 else 0
        is_exact = response.status == 206 or (not start and end is None)
    if is_exact:
        return await response.content.read()
    parts, position = [], first
    while (end is None or position < end) and (part := await response.content.readany()):
        parts.append(part[max(0, start - position) : None if end is None else end - position])
        position += len(part)
    return b"".join(part for part in parts if part)


async def read(
    session: aiohttp.ClientSession,
    url: URL,
    start: int,
    end: int | None,
    policy: RetryPolicy,
    headers: Mapping[str, str],
    **options: Any,
) -> Answer:
    headers = {**headers, **range_header(start, end)}
    async with responding(session, url, policy, headers=headers, **options) as response:
        return Answer.of(await body(response, start, end), response.headers)


class Shortcut:
    """Chooses between the cheap path and a store's ordinary client.

    What the cheap path cannot get, the client is asked for. If the client then succeeds, something
    such as a proxy or a bucket's policy stands in the way, and the client is used for a while.
    """

    def __init__(self) -> None:
        self._has_worked, self._resting_until = False, 0.0

    async def read(
        self, cheap: Callable[[], Awaitable[Answer]], ordinary: Callable[[], Awaitable[Answer]]
    ) -> Answer:
        if time.monotonic() < self._resting_until:
            return await ordinary()
        try:
            data = await cheap()
        except Exception as error:
            if not self._may_be_ours(error):
                raise
        else:
            self._has_worked = True
            return data
        data = await ordinary()
        self._has_worked, self._resting_until = False, time.monotonic() + _REST_SECONDS
        return data

    def _may_be_ours(self, error: Exception) -> bool:
        """Whether `error` may come from the cheap path itself, and not from the file or store."""
        if isinstance(error, HttpError):
            return error.status in (400, 401, 403, 405, 407, 501) or error.status < 400
        return not self._has_worked and not isinstance(error, FileNotFoundError | CorruptIndexError)


async def _error(response: aiohttp.ClientResponse) -> Exception:
    # Only the fault's name is taken from the body, which may repeat a signature.
    found = _ERROR_CODE.search(await response.content.read(4096))
    code = found[1].decode() if found else response.headers.get("X-Error-Code")
    error = HttpError(response.status, response.reason or "", code, response.headers)
    if response.status not in (404, 410):
        return error
    missing = FileNotFoundError()
    missing.__cause__ = error
    return missing


class Http(AsyncStore):
    """Files on a web server, through the session of fsspec's client.

    The client's own methods would hold all of a file that a server sends in place of a range, call
    any fault of a HEAD "not found", and log signed URLs.
    """

    def connect(self, **options: Any) -> Any:
        # aiohttp looks proxies up in another thread for each request, so it is told to only if
        # there are any.
        has_proxies = bool({"http", "https"} & urllib.request.getproxies().keys())
        given = {"trust_env": has_proxies, **(options.get("client_kwargs") or {})}
        # What a session holds would follow every redirect, so each request is given it instead.
        options["headers"] = {
            **(given.pop("headers", None) or {}),
            **(options.get("headers") or {}),
        }
        options = {name: given.pop(name) for name in PRIVATE_OPTIONS if name in given} | options
        return sessions(**{**options, "client_kwargs": given})

    async def get(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        session = await client.set_session()
        return await read(session, _exact(path), start, end, self.policy, **_options(client))

    def details(self, path: str) -> Details:
        return wait(self._details(self.client, path))

    async def _details(self, client: Any, path: str) -> Details:
        """It asks for one byte, as a signed URL may refuse a HEAD."""
        options = _options(client)
        options["headers"] |= range_header(0, 1)
        session = await client.set_session()
        async with responding(session, _exact(path), self.policy, **options) as response:
            headers = response.headers
            total = headers.get("Content-Range", "").rpartition("/")[2]
            size = {200: response.content_length, PAST_THE_END: 0}.get(response.status)
            if response.status != 200:
                await body(response, 0, 1)  # A finished answer frees its connection for reuse.
            when = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
            return {
                "type": "file",
                "size": int(total) if total.isdecimal() else size,
                "mtime": when and email.utils.mktime_tz(when),
                "ETag": headers.get("ETag"),
            }


def _options(client: Any) -> dict[str, Any]:
    """The user's options for a request. Their headers may not ask for compression."""
    given = client.kwargs["headers"]
    headers = {name: value for name, value in given.items() if name.lower() != "accept-encoding"}
    return {**client.kwargs, "headers": headers}


def _exact(url: str) -> URL:
    """`url` as a browser would send it."""
    origin = origin_of(url)
    path, mark, query = url[len(origin) :].partition("?")
    if "/." in path:
        path = urljoin("http://host", f"/.{path}").removeprefix("http://host")
    return URL(str(URL(origin)) + quoted(path + mark + query), encoded=True)
