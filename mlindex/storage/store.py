"""A store through fsspec's common interface, which the particular stores refine."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import re
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa

from mlindex.errors import ArgumentError, CorruptIndexError, NotFoundError
from mlindex.storage import ranges
from mlindex.storage.retry import FaultKind, causes, error_code, http_status
from mlindex.storage.urls import filesystem_class

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from mlindex.storage.connection import Connection

T = TypeVar("T")

Details: TypeAlias = Mapping[str, Any]  # As fsspec's `info` gives them.

PAST_THE_END = 416
NO_CONDITIONS = "no conditions"  # Learned of a store that cannot refuse to replace a file.
_RENEWAL_SECONDS = 2.0  # When credentials expire, many threads ask at once for a new client.
_INFLATING_STEP = 8 << 20
_LISTING_BYTES = 1 << 30  # fsspec's listing is many requests, so it has a large transfer's time.
_CREATING = threading.Lock()  # memory:// looks and then writes, in two steps.
_WILDCARD = re.compile(r"[*?[]")
_ADVICE = {
    FaultKind.DENIED: "Check the credentials, and what they are allowed to do.",
    FaultKind.FORBIDDEN: "Check the credentials, and what they are allowed to do.",
    FaultKind.EXPIRED: "The credentials have expired.",
    FaultKind.UNREACHABLE: "Check the address and the network.",
}
# By the module of fsspec's class, so that a class which the user has registered is left alone.
_STORES = {
    "fsspec.implementations.local": "disk:Disk",
    "fsspec.implementations.http": "stores.web:Http",
    "s3fs.core": "stores.s3:S3",
    "gcsfs.core": "stores.gcs:Gcs",
    "gcsfs.extended_gcsfs": "stores.gcs:Gcs",
    "adlfs.spec": "stores.azure:Azure",
    "ossfs.core": "stores.oss:Oss",
    "huggingface_hub.hf_file_system": "stores.hub:Hub",
}


class _Clients:
    """One client for each process, protocol and set of options."""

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


class Answer(NamedTuple):
    """Some bytes of a file. `version` changes when the file does, or is empty if none is given."""

    body: bytes
    version: str = ""
    encoding: str = ""

    @classmethod
    def of(cls, body: bytes, headers: Mapping[str, str]) -> Answer:
        version = headers.get("etag") or headers.get("last-modified", "")
        return cls(body, version, headers.get("content-encoding", ""))


class Store:
    """The requests of one connection.

    A method that is given the file's `name` makes several requests, and retries each. The others
    make one attempt, and raise the client's own errors.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection, self.policy = connection, connection.policy

    @property
    def client(self) -> Any:
        """What `connect` made for this process."""
        return CLIENTS.get(self.connection.key, self._connect)

    @property
    def fs(self) -> Any:
        return self.client

    def advice(self, fault: FaultKind) -> str:
        """What to do about a request that has failed for good."""
        return _ADVICE.get(fault, "")

    def connect(self, **options: Any) -> Any:
        return filesystem_class(self.connection.protocol)(**options)

    def read(self, path: str, start: int, end: int | None, *, stored: bool = False) -> bytes:
        """The file's bytes from `start` to `end`, or as many of them as it has.

        With `stored`, a file that the store holds compressed is not inflated.
        """
        size = 0 if end is None else end - start
        try:
            body: bytes = self.call("cat_file", path, start=start, end=end, size=size)
        except Exception as error:
            if http_status(error) != PAST_THE_END:
                raise
            return b""
        return body

    def answer(self, path: str, start: int, end: int | None) -> Answer:
        """What `read` gives, with the file's version."""
        return Answer(self.read(path, start, end))

    def details(self, path: str) -> Details:
        details: Details = self.call("info", path)
        return details

    def find(self, path: str, name: object) -> Mapping[str, Details]:
        """All that is below the folder `path`, by its path."""
        return self._list("find", path, name)

    def glob(self, pattern: str, name: object) -> Mapping[str, Details]:
        return self._list("glob", pattern, name)

    def write(self, path: str, data: bytes | memoryview) -> None:
        self.call("pipe_file", path, bytes(data), size=len(data))

    def write_unsynced(self, path: str, data: bytes | memoryview) -> None:
        """Write, without waiting for a disk."""
        self.write(path, data)

    def write_new(self, path: str, data: bytes) -> None:
        """Write on the condition that there is no such file."""
        with _CREATING if self.connection.protocol == "memory" else contextlib.nullcontext():
            self.call("pipe_file", path, data, size=len(data), mode="create")

    def create(self, path: str, data: bytes) -> bool:
        """Write, and say False if the store refused because the file exists.

        A store without conditional writes replaces the file.
        """
        if not self.connection.learned.get(NO_CONDITIONS):
            try:
                self.write_new(path, data)
                return True
            except Exception as error:
                status, code = http_status(error), error_code(error)
                exists = any(isinstance(cause, FileExistsError) for cause in causes(error))
                if exists or status == 412 or code == "FileAlreadyExists":
                    return False
                # Backblaze B2 answers 501, as does the S3 interface of OSS. A file system that
                # is older than `mode` raises TypeError.
                is_unknown = isinstance(error, NotImplementedError | TypeError)
                if not is_unknown and status != 501 and code != "NotImplemented":
                    raise
            self.connection.learned[NO_CONDITIONS] = True
        self.write(path, data)
        return True

    @contextlib.contextmanager
    def writer(self, path: str, name: object, *, overwrite: bool) -> Iterator[BinaryIO]:
        """The content waits in a temporary file, so that its upload can be retried."""
        with tempfile.TemporaryDirectory(prefix="mlindex-") as folder:
            spool = os.path.join(folder, "upload")
            with open(spool, "wb") as file:
                yield file
            if not overwrite:
                with contextlib.suppress(NotFoundError):
                    self.connection.attempt(lambda: self.details(path), "find", name)
                    raise FileExistsError(str(name))
            self.upload(spool, path, name)

    def upload(self, source: str, path: str, name: object) -> None:
        size = os.path.getsize(source)
        self.connection.attempt(
            lambda: self.call("put_file", source, path, size=size), "write", name
        )

    def delete(self, path: str) -> None:
        self.call("rm_file", path)

    def check_commits(self, path: str, name: object) -> None:
        """Refuse a place that takes single files, but in which no index can be built."""

    def call(self, method: str, *args: Any, size: int = 0, **kwargs: Any) -> Any:
        """Call the file system. One that is asynchronous has the time to move `size` bytes."""
        fs = self.fs
        if not fs.async_impl:
            return getattr(fs, method)(*args, **kwargs)

        async def request() -> Any:
            async with TimeLimit(self.policy.seconds_for, size):
                return await getattr(fs, f"_{method}")(*args, **kwargs)

        return wait(request(), fs.loop)

    def _connect(self) -> Any:
        # A cached listing gives false "not found" errors and truncated reads.
        uncached = {"use_listings_cache": False, "skip_instance_cache": True}
        return self.connect(**{**self.connection.options, **uncached})

    def _list(self, method: str, path: str, name: object) -> Mapping[str, Details]:
        def request() -> Any:
            return self.call(method, path, detail=True, size=_LISTING_BYTES)

        listing: Mapping[str, Details] = self.connection.attempt(request, "list", name)
        return listing


class ListingPage(NamedTuple):
    """Part of a listing, by path. `token` asks for the next part, if there is one."""

    entries: Mapping[str, Details]
    token: str | None = None


class PagedStore(Store):
    """A store that is listed through `page`.

    Clients start a whole listing again after a fault, or leave out the folder that failed.
    """

    def page(self, folder: str, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        """What is in `folder`, or with `deep` anywhere below it.

        It may leave out the names that do not begin with `prefix`.
        """
        raise NotImplementedError

    def find(self, path: str, name: object) -> Mapping[str, Details]:
        return dict(self._entries(path, "", name, deep=True))

    def glob(self, pattern: str, name: object) -> Mapping[str, Details]:
        if any("**" in part and part != "**" for part in pattern.split("/")):
            raise ArgumentError(f"In {name}, ** must stand alone between slashes, as in **/*.csv.")
        wildcard = _WILDCARD.search(pattern)
        folder = pattern[: wildcard.start() if wildcard else None].rpartition("/")[0]
        if not folder.strip("/"):  # The pattern is of buckets' names.
            return super().glob(pattern, name)
        return dict(self._matches(folder, pattern[len(folder) + 1 :], name))

    def _matches(self, folder: str, pattern: str, name: object) -> Iterator[tuple[str, Details]]:
        """It lists only the folders that match, as the others may hold millions of files."""
        from fsspec.utils import glob_translate

        first, _, rest = pattern.partition("/")
        deep = "**" in first
        wanted = re.compile(glob_translate(pattern if deep else first))
        for path, details in self._entries(folder, _WILDCARD.split(first)[0], name, deep=deep):
            if not wanted.match(path[len(folder) + 1 :].rstrip("/")):
                continue
            if deep or not rest:
                if details["type"] != "directory":
                    yield path, details
            elif details["type"] == "directory":
                yield from self._matches(path.rstrip("/"), rest, name)

    def _entries(
        self, folder: str, prefix: str, name: object, *, deep: bool
    ) -> Iterator[tuple[str, Details]]:
        token = None
        while True:
            request = partial(self.page, folder, prefix, token, deep=deep)
            try:
                entries, next_token = self.connection.attempt(request, "list", name)
            except NotFoundError:
                if token is None:
                    return
                raise
            yield from entries.items()
            if not (token := next_token):
                return


class AsyncStore(Store):
    """A store that reads on fsspec's event loop, so that a whole batch needs no further thread."""

    @property
    def is_ready(self) -> bool:
        """Whether there is a client. Making one may block, so the event loop must not."""
        return self.connection.key in CLIENTS

    def read(self, path: str, start: int, end: int | None, *, stored: bool = False) -> bytes:
        if stored:
            return wait(self._stored(self.client, path, start, end)).body
        return self.answer(path, start, end).body

    def answer(self, path: str, start: int, end: int | None) -> Answer:
        return wait(self.fetch(path, start, end))

    def fetch(self, path: str, start: int, end: int | None) -> Coroutine[Any, Any, Answer]:
        """`answer`, for a caller on the event loop."""
        return self._content(self.client, path, start, end)

    async def get(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        """A range of the stored bytes."""
        raise NotImplementedError

    async def _stored(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        """As `get`, but a range past the file's end is empty, and tells nothing of the file."""
        try:
            return await self.get(client, path, start, end)
        except Exception as error:
            if http_status(error) != PAST_THE_END:
                raise
            return Answer(b"")

    async def _content(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        """A file may be stored with `Content-Encoding: gzip`, as `gsutil cp -z` writes it.

        Some clients would inflate what they receive, even a range, and others nothing. So `get`
        always asks for the stored bytes, and they are inflated here.
        """
        answer = described = await self._stored(client, path, start, end)
        if start and not answer.body:  # The range may yet lie within the inflated content.
            described = await self._stored(client, path, 0, 1)
        if "gzip" not in described.encoding.lower():  # S3 may also list aws-chunked.
            return answer
        if start or len(answer.body) == end:
            answer = await self._stored(client, path, 0, None)
        return Answer(_inflated(answer.body, start, end), answer.version)


class TimeLimit:
    """Cuts its block off with a TimeoutError after `seconds_for(size)`."""

    def __init__(self, seconds_for: Callable[[int], float], size: int = 0) -> None:
        import asyncio

        self._seconds_for, self._seconds = seconds_for, seconds_for(size)
        self._timeout = asyncio.timeout(self._seconds)

    def allow(self, size: int) -> None:
        """Give the time for `size` bytes, if that is longer, now that their number is known."""
        if (seconds := self._seconds_for(size)) > self._seconds:
            self._timeout.reschedule((self._timeout.when() or 0) + seconds - self._seconds)
            self._seconds = seconds

    async def __aenter__(self) -> TimeLimit:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        try:
            await self._timeout.__aexit__(*exception)
        except TimeoutError:
            raise TimeoutError(f"no whole answer came in {self._seconds:g} s") from None


def store_class(protocol: str) -> type[Store]:
    """The class for `protocol`. It is imported only now, as its client is optional."""
    client = "fsspec.implementations.local"
    if protocol != "file":
        client = filesystem_class(protocol).__module__
    if client not in _STORES:
        return Store
    found: type[Store] = pkgutil.resolve_name(f"mlindex.storage.{_STORES[client]}")
    return found


def _inflated(body: bytes, start: int, end: int | None) -> bytes:
    """It goes no further than `end`, as the content may be a thousand times the size of `body`."""

    def parts() -> Iterator[bytes]:
        position = 0
        with pa.CompressedInputStream(pa.BufferReader(body), "gzip") as stream:
            while (end is None or position < end) and (part := stream.read(_INFLATING_STEP)):
                yield part[max(0, start - position) : None if end is None else end - position]
                position += len(part)

    try:
        content = ranges.joined_within_limit(parts)
    except OSError as error:
        raise CorruptIndexError(f"its Content-Encoding is gzip, but it is not: {error}") from None
    if content is None:
        raise ValueError(f"its Content-Encoding inflates to more than {ranges.LIMIT}")
    return content


def begin(request: Coroutine[Any, Any, T], loop: AbstractEventLoop | None = None) -> Future[T]:
    """Run `request` on fsspec's event loop."""
    import asyncio

    import fsspec.asyn

    return asyncio.run_coroutine_threadsafe(request, loop or fsspec.asyn.get_loop())


def wait(request: Coroutine[Any, Any, T], loop: AbstractEventLoop | None = None) -> T:
    future = begin(request, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C.
