"""A file or folder at a path or fsspec URL."""

from __future__ import annotations

import contextlib
import io
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, BinaryIO, TypeVar

from mlindex.errors import ArgumentError, CorruptIndexError, NotFoundError, StorageError
from mlindex.storage import disk, http
from mlindex.storage.clients import StorageOptions, filesystem_class
from mlindex.storage.connection import Connection, Traffic
from mlindex.storage.redact import redact
from mlindex.storage.retry import RetryPolicy, causes, http_status

T = TypeVar("T")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_CHAINED_URL = re.compile(r"\w+(://.*?)?::(\w+::)*\w+://")
_BUCKET_STORES = ("s3", "s3a", "gs", "gcs", "oss")
_READINGS_BACK = 5
_CREATING = threading.Lock()  # memory:// looks and then writes, in two steps.
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")


@dataclass(frozen=True)
class FileInfo:
    """What a store says of a file. `modified` is in seconds since 1970; `etag` may be empty."""

    location: Location
    size: int
    modified: float | None
    etag: str

    def is_older(self, cutoff: float) -> bool:
        """Whether the file is known not to have been written since the time `cutoff`."""
        return self.modified is not None and self.modified <= cutoff


@dataclass(frozen=True)
class Location:
    """A picklable place in a store. Its path is literal everywhere but in `glob`.

    Every request is retried, and `str()` is safe to log or store.
    """

    connection: Connection = field(repr=False)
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
        text = os.fspath(url) if isinstance(url, str | os.PathLike) else None
        if not text or not isinstance(text, str):
            raise ArgumentError(f"Expected a path or URL, not {redact(repr(url)):.80}.")
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise ArgumentError(f"storage_options must be a dict, not of type {kind}.")
        if _CHAINED_URL.match(text):
            raise ArgumentError(
                f"{redact(text)} is a chained URL, which is not supported. Give the store's own "
                "URL; a sampler's cache_dir keeps a local copy of what it reads."
            )
        policy = policy or RetryPolicy()
        match = _URL.match(text)
        if match is None or (protocol := match[1].lower()) in ("file", "local"):
            path = text[match.end() :] if match else text
            return cls(Connection("file", {}, policy), os.path.abspath(os.path.expanduser(path)))
        text = f"{protocol}://{text[match.end() :]}"
        if protocol in _BUCKET_STORES and re.match(r"\w+://[^/]*:[^@]*@", text):
            raise ArgumentError(
                f"Give the keys for {redact(text)} in storage_options, not its URL."
            )
        client = filesystem_class(protocol)
        options = {**client._get_kwargs_from_urls(text), **(storage_options or {})}
        connection = Connection(protocol, options, policy)
        if connection.is_http:
            path, mark, query = text.partition("#")[0].partition("?")
            return cls(connection, path.rstrip("/"), mark + query)
        return cls(connection, client._strip_protocol(text).rstrip("/"))

    def __str__(self) -> str:
        if self.on_disk:
            return self.path
        if _URL.match(self.path):
            return redact(self.path)
        return redact(f"{self.connection.protocol}://{self.path.removeprefix('/')}")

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
        policy, traffic = policy or old.policy, traffic or Traffic()
        new = Connection(old.protocol, old.options, policy, old.proven, traffic)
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
            # A server that ignores Range sends the whole file.
            data = body if len(body) == length else body[start:end]
            if len(data) != length:
                raise CorruptIndexError(f"bytes {start:,} to {end:,} came as {len(body):,} bytes.")
            if not intact(data):
                raise CorruptIndexError(f"bytes {start:,} to {end:,} fail their checksum.")
            return data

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
        self.check_writable()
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

        self.check_writable()
        try:
            self.read(1)  # Some stores ignore the condition. There, only a close race is missed.
        except NotFoundError:
            self._attempt("write", request)
        # One harmed reading must not turn a commit that landed into one that is made again.
        return any(self.read(len(data) + 1) == data for _ in range(_READINGS_BACK))

    @contextlib.contextmanager
    def writer(self, *, overwrite: bool) -> Iterator[BinaryIO]:
        """A stream whose content becomes the file only if the block ends without an error.

        Unless `overwrite`, it raises FileExistsError rather than replace a file. For another store
        than the disk, the content waits in a temporary file, so that its upload can be retried.
        """
        self.check_writable()
        if self.on_disk:
            with disk.writing(self.path, exclusive=not overwrite) as file:
                yield file
            return
        with tempfile.TemporaryDirectory(prefix="mlindex-") as folder:
            spool = os.path.join(folder, "upload")
            with open(spool, "wb") as file:
                yield file
            if not overwrite and self.exists():
                raise FileExistsError(str(self))
            call, size = self.connection.call, os.path.getsize(spool)
            self._attempt("write", lambda: call("put_file", spool, self.path, size=size))

    def check_writable(self) -> None:
        """Refuse a store that can only be read."""
        if self.connection.is_http:
            raise StorageError(
                f"Could not write to {self}: HTTP is read-only. Write to a disk or a bucket, and "
                "serve the files from there."
            )

    def delete(self) -> None:
        """Remove the file, if it is there."""
        self.check_writable()
        with contextlib.suppress(NotFoundError):
            self._attempt("delete", lambda: self.connection.call("rm_file", self.path))

    def delete_if_older(self, cutoff: float) -> bool:
        """Remove the file unless it was written since `cutoff`, and say whether it was removed.

        On a disk no write is ever lost. Other stores have no such condition, so one that lands
        between the look and the deletion is.
        """
        try:
            if self.on_disk:
                return self._attempt("delete", lambda: disk.delete_if_older(self.path, cutoff))
            if not self.info().is_older(cutoff):
                return False
        except NotFoundError:
            return False
        self.delete()
        return True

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
        wait, url = self.connection.wait, self.path + self.query
        if self.connection.is_http:
            return self._attempt("find", lambda: wait(lambda fs: http.details(fs, url)))
        return self._attempt("find", lambda: self.connection.call("info", self.path))

    def _list(self, method: str) -> list[FileInfo]:
        def request() -> Any:
            # A listing is many requests, so it gets the time of a large transfer.
            return self.connection.call(method, self.path, detail=True, size=1 << 30)

        def files() -> Iterator[FileInfo]:
            for path, details in sorted(self._attempt("list", request).items()):
                found = replace(self, path=path)
                if details.get("islink"):  # One that leads nowhere stays, to fail when it is read.
                    with contextlib.suppress(NotFoundError):
                        details = found._details()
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
        connection, size = self.connection, 0 if end is None else end - start
        if self.on_disk:
            body = disk.read(self.path, start, end)
        elif connection.is_http:
            url = self.path + self.query
            body = connection.wait(lambda fs: http.read(fs, url, start, end), size)
        else:
            try:
                # By keyword, as s3fs's second argument is a version. `start=0` saves it a HEAD.
                body = connection.call("cat_file", self.path, start=start, end=end, size=size)
            except Exception as error:
                if http_status(error) != 416:  # The range begins past the end of the file.
                    raise
                body = b""
            if connection.protocol == "oss" and len(body) == size + 1 and end is not None:
                body = body[:size]  # ossfs sends one byte too many.
        connection.traffic.bytes_read += len(body)
        return body

    def _put(self, data: bytes | memoryview, *, exclusive: bool) -> None:
        if self.on_disk:
            with disk.writing(self.path, exclusive=exclusive) as file:
                file.write(data)
            return
        protocol = self.connection.protocol
        mode = {"mode": "create"} if exclusive and protocol != "oss" else {}  # ossfs has none.
        with _CREATING if mode and protocol == "memory" else contextlib.nullcontext():
            self.connection.call("pipe_file", self.path, bytes(data), size=len(data), **mode)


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
