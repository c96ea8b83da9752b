"""A file or folder at a path or fsspec URL."""

from __future__ import annotations

import contextlib
import io
import os
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, BinaryIO, TypeVar

from mlindex.errors import ArgumentError, CorruptIndexError, NotFoundError
from mlindex.storage.connection import Connection, StorageOptions, Traffic, filesystem_class
from mlindex.storage.redact import redact
from mlindex.storage.retry import RetryPolicy, causes, http_status

T = TypeVar("T")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")


@dataclass(frozen=True)
class FileInfo:
    """What a store says of a file. `modified` is in seconds since 1970; `etag` may be empty."""

    location: Location
    size: int
    modified: float | None
    etag: str


@dataclass(frozen=True)
class Location:
    """A picklable place in a store. Its path is literal everywhere but in `glob`.

    Every request is retried, and `str()` is safe to log or store.
    """

    connection: Connection = field(repr=False, compare=False)
    path: str
    query: str = field(default="", repr=False)

    @classmethod
    def of(
        cls,
        url: str | os.PathLike[str],
        storage_options: StorageOptions | None = None,
        policy: RetryPolicy | None = None,
    ) -> Location:
        """Parse `url`, without any request. A relative path is made absolute."""
        if not isinstance(url, str | os.PathLike) or not os.fspath(url):
            raise ArgumentError(f"Expected a path or URL, not {url!r}.")
        text, policy = os.fspath(url), policy or RetryPolicy()
        protocol = match[1].lower() if (match := _URL.match(text)) else None
        if protocol is None or protocol in ("file", "local"):
            path = text[match.end() :] if match else text
            return cls(Connection("file", {}, policy), os.path.abspath(os.path.expanduser(path)))
        kind = filesystem_class(protocol)
        options = {**kind._get_kwargs_from_urls(text), **(storage_options or {})}
        connection = Connection(protocol, options, policy)
        if protocol in ("http", "https"):
            path, mark, query = text.partition("?")
            return cls(connection, path.rstrip("/"), mark + query)
        return cls(connection, kind._strip_protocol(text).rstrip("/"))

    def __str__(self) -> str:
        if self.on_disk:
            return self.path
        if _URL.match(self.path):
            return redact(self.path)
        return f"{self.connection.protocol}://{self.path.removeprefix('/')}"

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> Location:
        return Location(self.connection, f"{self.path.rstrip('/')}/{name}", self.query)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    @property
    def on_disk(self) -> bool:
        return self.connection.protocol == "file"

    @property
    def traffic(self) -> Traffic:
        return self.connection.traffic

    def reconnected(
        self, policy: RetryPolicy | None = None, traffic: Traffic | None = None
    ) -> Location:
        """The same place on a connection of its own, to be counted and closed by itself."""
        old = self.connection
        new = Connection(old.protocol, old.options, policy or old.policy, traffic or Traffic())
        return replace(self, connection=new)

    def read(self, limit: int | None = None) -> bytes:
        """The whole file, or at most its first `limit` bytes."""
        return self.read_as(bytes, limit)

    def read_as(self, parse: Callable[[bytes], T], limit: int | None = None) -> T:
        """Parse what `read` gives, and read again if `parse` raises CorruptIndexError."""
        return self._attempt("read", lambda: parse(self._get(0, limit)[:limit]))

    def read_range(
        self, start: int, length: int, intact: Callable[[bytes], bool] = lambda _: True
    ) -> bytes:
        """Exactly `length` bytes from `start`, read again until they are `intact`."""
        end = start + length

        def request() -> bytes:
            body = self._get(start, end)
            # A server that ignores Range sends the whole file, and ossfs one byte too many.
            whole_file = [body[start:end]] if len(body) >= end and start else []
            just_range = [body[:length]] if length <= len(body) <= length + 1 or not start else []
            candidates = [data for data in (*whole_file, *just_range) if len(data) == length]
            for data in candidates:
                if intact(data):
                    return data
            fault = "fail their checksum" if candidates else f"came as {len(body):,} bytes"
            raise CorruptIndexError(f"bytes {start:,} to {end:,} {fault}.")

        # S3 answers an empty range with the whole object.
        return self._attempt("read", request) if length else b""

    def open(self, size: int | None = None) -> BinaryIO:
        """A seekable reader. Giving the file's `size` saves a request."""
        if self.on_disk:
            return self._attempt("read", lambda: open(self.path, "rb"))
        raw = _RangeReader(self, self.info().size if size is None else size)
        return io.BufferedReader(raw, buffer_size=1 << 20)

    def write(self, data: bytes | memoryview) -> None:
        """Replace the file, so that a reader sees the old content or the new."""
        self._attempt("write", lambda: self._put(data, exclusive=False))

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists, and say whether it now holds `data`.

        A retried request can conflict with itself, so the file is read back to decide. Writers
        that race must therefore write different bytes.
        """

        def request() -> None:
            try:
                self._put(data, exclusive=True)
            except Exception as error:
                exists = any(isinstance(cause, FileExistsError) for cause in causes(error))
                if not exists and http_status(error) != 412:
                    raise

        self._attempt("write", request)
        return self.read(len(data) + 1) == data

    def delete(self) -> None:
        """Remove the file, if it is there."""
        with contextlib.suppress(NotFoundError):
            self._attempt("delete", lambda: self.connection.call("rm_file", self.path))

    def info(self) -> FileInfo:
        return self._describe(self._details())

    def exists(self) -> bool:
        try:
            self._details()
        except NotFoundError:
            return False
        return True

    def is_folder(self) -> bool:
        try:
            return bool(self._details()["type"] == "directory")
        except NotFoundError:
            return False

    def files(self) -> list[FileInfo]:
        """Every file below this folder, sorted by path."""
        return self._list("find")

    def glob(self) -> list[FileInfo]:
        """Every file that this path matches as a pattern, sorted by path."""
        return self._list("glob")

    def _attempt(self, verb: str, request: Callable[[], T]) -> T:
        return self.connection.attempt(request, verb, self.__str__)

    def _details(self) -> Any:
        return self._attempt("find", lambda: self.connection.call("info", self.path + self.query))

    def _list(self, method: str) -> list[FileInfo]:
        def request() -> Any:
            # A listing is many requests, so it gets the time of a large transfer.
            return self.connection.call(method, self.path, detail=True, size=1 << 30)

        def files() -> Iterator[FileInfo]:
            for path, details in sorted(self._attempt("list", request).items()):
                found = replace(self, path=path)
                details = found._details() if details.get("islink") else details
                if details["type"] != "directory":
                    yield found._describe(details)

        return list(files())

    def _describe(self, details: Any) -> FileInfo:
        when = next((details[key] for key in _TIME_KEYS if details.get(key)), None)
        when = datetime.fromisoformat(when) if isinstance(when, str) else when
        seconds = when.timestamp() if isinstance(when, datetime) else when
        etag = details.get("ETag") or details.get("etag") or ""
        size = len(self.read()) if details["size"] is None else details["size"]
        return FileInfo(self, size, seconds, str(etag))

    def _get(self, start: int, end: int | None) -> bytes:
        body: bytes
        if self.on_disk:
            with open(self.path, "rb") as file:
                file.seek(start)
                body = file.read(-1 if end is None else end - start)
        else:
            # By keyword, as s3fs's second argument is a version. `start=0` saves it a HEAD.
            span = {} if end is None and _URL.match(self.path) else {"start": start, "end": end}
            size = 0 if end is None else end - start
            try:
                body = self.connection.call("cat_file", self.path + self.query, size=size, **span)
            except Exception as error:
                if http_status(error) != 416:  # The range begins past the end of the file.
                    raise
                body = b""
        self.traffic.bytes_read += len(body)
        return body

    def _put(self, data: bytes | memoryview, *, exclusive: bool) -> None:
        if not self.on_disk:
            mode = {"mode": "create"} if exclusive else {}
            self.connection.call("pipe_file", self.path, bytes(data), size=len(data), **mode)
            return
        os.makedirs(self.parent.path, exist_ok=True)
        temporary = f"{self.path}.{uuid.uuid4().hex}.tmp"
        try:
            with open(temporary, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (os.link if exclusive else os.replace)(temporary, self.path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)


class _RangeReader(io.RawIOBase):
    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._next(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _next(self, most: int) -> bytes:
        length = max(0, min(most, self._size - self._position))
        data = self._location.read_range(self._position, length)
        self._position += length
        return data
