"""Files and folders at paths or fsspec URLs."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import shutil
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, BinaryIO, TypeVar

import cachetools

from mlindex.errors import (
    ArgumentError,
    ConflictError,
    CorruptIndexError,
    NotFoundError,
    StorageError,
)
from mlindex.storage import disk, urls
from mlindex.storage.connection import Connection, Traffic
from mlindex.storage.credentials import ScopedOptions, StorageOptions, holds_credentials, redact
from mlindex.storage.pool import Pool, in_thread
from mlindex.storage.retry import RetryPolicy
from mlindex.storage.store import NO_CONDITIONS, Details, Store
from mlindex.storage.urls import filesystem_class

T = TypeVar("T")

_READINGS_BACK = 5
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")

_MOST_ORIGINS = 4096  # A list of web addresses may have millions of hosts.

_THREADS = 16
_RETRIES_AFTER_FAILURE = 2  # The store itself may be what failed.
_SECONDS_AFTER_CTRL_C = 2.0


@dataclass(frozen=True)
class FileInfo:
    """What a store says of a file. `modified` is in seconds since 1970; `etag` may be empty."""

    location: Location
    size: int
    modified: float | None
    etag: str

    @property
    def stamp(self) -> str:
        """Text that changes when the file does."""
        return f"{self.size}:{self.etag or self.modified}"

    def is_older(self, cutoff: float) -> bool:
        """Whether the file is known not to have been written since the time `cutoff`."""
        return self.modified is not None and self.modified <= cutoff


@dataclass(frozen=True)
class Location:
    """A picklable place in a store. Its path is literal everywhere but in `glob`.

    Every request is retried, and `str()` is safe to log or store. A store can hold a file
    with `Content-Encoding: gzip`. Then the `read` methods inflate it, while `open` and
    `FileInfo.size` are of the stored bytes.
    """

    connection: Connection = field(repr=False)
    path: str
    query: str = field(default="", repr=False)
    account: str = field(default="", repr=False)

    @classmethod
    def of(
        cls,
        url: str | os.PathLike[str],
        storage_options: StorageOptions | None = None,
        policy: RetryPolicy | None = None,
    ) -> Location:
        """Parse `url`, without any request. A relative path is made absolute."""
        parts = urls.parse(url)
        scoped = ScopedOptions(storage_options)
        if parts.protocol == "file":
            options = {}
        else:
            text = f"{parts.protocol}://{os.fspath(url).partition('://')[2]}"
            options = scoped.merged(scoped.scopes(text, parts.protocol))
            options = {**filesystem_class(parts.protocol)._get_kwargs_from_urls(text), **options}
        connection = Connection(parts.protocol, options, policy or RetryPolicy())
        return cls(connection, parts.path, parts.query, parts.account)

    def __str__(self) -> str:
        if self.on_disk:
            return self.path
        if urls.SCHEME.match(self.path):
            return redact(self.path.rstrip("/"))
        bucket, slash, key = self.path.removeprefix("/").partition("/")
        account = f"@{self.account}" if self.account else ""
        return redact(f"{self.connection.protocol}://{bucket}{account}{slash}{key}")

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> Location:
        path = f"{self.path.rstrip('/')}/{name}"
        return Location(self.connection, path, self.query, self.account)

    @property
    def identity(self) -> str:
        """A name that differs for different files, even if only their URLs' queries do."""
        return str(self) + urls.query_mark(self.query) if self.query else str(self)

    @property
    def former_identity(self) -> str:
        """The name in a ledger of version 0.1, which has no query and no Azure account."""
        return str(replace(self, account="") if self.account else self)

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return replace(self, path=self.path.rstrip("/").rpartition("/")[0] or "/")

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
        new = replace(old, policy=policy, traffic=traffic, closing=threading.Event())
        return replace(self, connection=new)

    def read(self, limit: int | None = None) -> bytes:
        """The whole file, or at most its first `limit` bytes."""
        return self.read_as(bytes, limit)

    def read_as(self, parse: Callable[[bytes], T], limit: int | None = None) -> T:
        """Parse what `read` gives, and read again if `parse` raises CorruptIndexError."""

        def request() -> T:
            body = b"" if limit == 0 else self._get(0, limit)
            if limit is not None and len(body) > limit:
                raise CorruptIndexError(f"its first {limit:,} bytes came as {len(body):,} bytes.")
            return parse(body)

        return self._attempt("read", request)

    def read_range(
        self, start: int, length: int, intact: Callable[[bytes], bool] | None = None
    ) -> bytes:
        """Exactly `length` bytes from `start`, read again until they are `intact`."""
        if not length:  # S3 answers an empty range with the whole object.
            return b""
        return self._attempt(
            "read", lambda: checked(self._get(start, start + length), start, length, intact)
        )

    def open(self, size: int | None = None, ahead: int = 1 << 20) -> BinaryIO:
        """A seekable reader, which asks a store for at least `ahead` bytes at a time.

        Giving the file's `size` saves a request.
        """
        if self.on_disk:
            return self._attempt("read", lambda: open(self.path, "rb"))
        size = self.info().size if size is None else size
        return io.BufferedReader(_RemoteFile(self, size), buffer_size=max(1, min(ahead, size)))

    def write(self, data: bytes | memoryview) -> None:
        """Replace the file, so that a reader sees the old content or the new."""
        self.check_writable()
        self._attempt("write", lambda: self._store.write(self.path, data))

    def write_unsynced(self, data: bytes | memoryview) -> None:
        """As `write`, for a working file that is checked when read: a power cut may damage it."""
        self.check_writable()
        self._attempt("write", lambda: self._store.write_unsynced(self.path, data))

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists, and say whether it now holds `data`.

        Of writers that race, exactly one succeeds, if each has called `rehearse_create` on its
        connection. A retried request can conflict with itself, so the file is read back to decide.
        They must therefore write different bytes.
        """
        self.check_writable()
        if self.connection.learned.get(NO_CONDITIONS):
            self._create_in_turn(data)
        else:
            try:
                self.read(1)  # Without a rehearsal, the store may ignore the condition.
            except NotFoundError:
                self._create(data)
        # One harmed reading must not turn a commit that landed into one that is made again.
        return any(self.read(len(data) + 1) == data for _ in range(_READINGS_BACK))

    def rehearse_create(self) -> None:
        """Create this working file twice, to learn whether the store itself refuses the second."""
        self.check_writable()
        self._create(b"first")
        if not self.connection.learned.get(NO_CONDITIONS) and self._create(b"second"):
            self.connection.learned[NO_CONDITIONS] = True

    def writer(self, *, overwrite: bool) -> contextlib.AbstractContextManager[BinaryIO]:
        """A stream whose content becomes the file only if the block ends without an error.

        Unless `overwrite`, it raises FileExistsError rather than replace a file.
        """
        self.check_writable()
        return self._store.writer(self.path, self, overwrite=overwrite)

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
            self._attempt("delete", lambda: self._store.delete(self.path))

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
        return self._files(self._store.find(self.path, self))

    def glob(self) -> list[FileInfo]:
        """Every file that this path matches as a pattern, sorted by path."""
        return self._files(self._store.glob(self.path, self))

    @property
    def _store(self) -> Store:
        return self.connection.store

    def _attempt(self, verb: str, request: Callable[[], T]) -> T:
        return self.connection.attempt(request, verb, self)

    def _create(self, data: bytes) -> bool:
        return self._attempt("write", lambda: self._store.create(self.path, data))

    def _create_in_turn(self, data: bytes) -> None:
        """On a store that would replace the file, only a writer whose claim is alone may write it.

        Each writes its claim before it looks for others, so of any two, at least one sees both. A
        claim stays until its writer has written the file or stood back. If that is not known, as
        after a kill, it stays for good.
        """
        claim, began = self.parent / f"{self.name}.{uuid.uuid4().hex}.claim", time.monotonic()
        policy = self.connection.policy
        for attempts in itertools.count(1):
            try:
                claim.write(b"")
                names = {file.location.name for file in self.parent.files()}
                exists = self.exists()
            except BaseException:  # The file is known not to have been written.
                with contextlib.suppress(StorageError):
                    claim.reconnected(replace(policy, retries=_RETRIES_AFTER_FAILURE)).delete()
                raise
            claims = {n for n in names if n.startswith(f"{self.name}.") and n.endswith(".claim")}
            is_alone = claims == {claim.name}
            if is_alone and not exists:
                self._create(data)
            remove_files([claim])
            if is_alone or exists:
                return
            if (pause := policy.pause(attempts, began)) is None:
                others = " and ".join(str(self.parent / n) for n in sorted(claims - {claim.name}))
                raise ConflictError(
                    f"{self} was not written, as another writer has claimed it. If no other build "
                    f"or update is running, that one was killed: delete {others}, and try again."
                    if others
                    else f"{self} was not written: its store can neither refuse to replace a file "
                    "nor list a new one at once. Write to a disk, and copy the result there."
                )
            time.sleep(pause)

    def _details(self) -> Details:
        return self._attempt("find", lambda: self._store.details(self.path + self.query))

    def _files(self, listing: Mapping[str, Details]) -> list[FileInfo]:
        return [
            Location(self.connection, path, self.query, self.account)._describe(details)
            for path, details in sorted(listing.items())
            if details["type"] != "directory"
        ]

    def _describe(self, details: Details) -> FileInfo:
        when = next((details[key] for key in _TIME_KEYS if details.get(key)), None)
        when = datetime.fromisoformat(when) if isinstance(when, str) else when
        seconds = when.timestamp() if isinstance(when, datetime) else when
        etag = details.get("ETag") or details.get("etag") or ""
        size = len(self.read()) if details["size"] is None else details["size"]
        return FileInfo(self, size, seconds, str(etag))

    def _get(self, start: int, end: int | None) -> bytes:
        body = self._store.read(self.path + self.query, start, end)
        self.traffic.bytes_read += len(body)
        return body


def checked(
    body: bytes, start: int, length: int | None, intact: Callable[[bytes], bool] | None
) -> bytes:
    """`body`, if it has `length` bytes and is `intact`. It is never cut to fit."""
    if length is not None and len(body) != length:
        end = start + length
        raise CorruptIndexError(f"bytes {start:,} to {end:,} came as {len(body):,} bytes.")
    if intact is not None and not intact(body):
        raise CorruptIndexError(f"bytes {start:,} to {start + len(body):,} fail their checksum.")
    return body


class SeekableFile(io.RawIOBase):
    """A file of `_size` bytes that holds nothing open. Its subclass reads from `_position`."""

    _size: int
    _position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"A file has no position {position}.")
        self._position = position
        return position


class _RemoteFile(SeekableFile):
    """The stored bytes, with one request for each read."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size = location, size

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._read_to(min(self._position + len(view), self._size))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._read_to(self._size)

    def _read_to(self, end: int) -> bytes:
        location, start = self._location, self._position
        # Asking for a byte past the end shows a file that is longer than its store said.
        asked = end + (end == self._size)

        def request() -> bytes:
            path = location.path + location.query
            body = location.connection.store.read(path, start, asked, stored=True)
            location.traffic.bytes_read += len(body)
            if end == self._size and start + len(body) > end:
                raise CorruptIndexError(f"it has more than the {end:,} bytes that its store gave.")
            return checked(body, start, end - start, None)

        data = location.connection.attempt(request, "read", location) if start < end else b""
        self._position += len(data)
        return data


class SecondHostError(ArgumentError):
    """Credentials that name no host would go to a second one. It is no one file's fault."""


class _HostGuard:
    """Keeps HTTP credentials that name no host to the first one that they are sent to.

    Its copies in forked and spawned workers agree on that host through a link, which only one of
    them can create. The link lasts as long as the original.
    """

    def __init__(self, options: ScopedOptions) -> None:
        self._guarded = tuple(
            f"{protocol}://"
            for protocol in ("http", "https")
            if holds_credentials(options.merged(options.scopes("", protocol)))
        )
        self._first = self._link = ""
        if self._guarded:
            folder, owner = tempfile.mkdtemp(prefix="mlindex-"), os.getpid()
            self._link = f"{folder}/host"

            def remove() -> None:
                if os.getpid() == owner:
                    shutil.rmtree(folder, ignore_errors=True)

            weakref.finalize(self, remove)

    def admit(self, url: str) -> None:
        if not self._guarded or not url.lower().startswith(self._guarded):
            return
        origin = urls.origin_of(url)
        if not self._first:
            with contextlib.suppress(OSError, ValueError):
                os.symlink(origin, self._link)
            try:
                self._first = os.readlink(self._link)
            except OSError:  # This copy has outlived the original, or is on another machine.
                self._first = self._first or origin
        if origin != self._first:
            first, second = redact(self._first), redact(origin)
            raise SecondHostError(
                "storage_options have headers or credentials that name no host, and the paths are "
                f"on both {first} and {second}. Put them under the beginning of the URLs that may "
                'get them, as in {"https://example.com/": {"headers": ...}}. Under "https://" '
                "they go to every host."
            )


class Locator:
    """Like `Location.of`, but the paths in one bucket or on one host share a connection.

    So they know together whether it has ever answered, and read one commit of a repository.
    HTTP credentials that name no host go only to the first. Threads may share a Locator.
    """

    def __init__(
        self, storage_options: StorageOptions | None = None, policy: RetryPolicy | None = None
    ) -> None:
        self._options, self._policy = ScopedOptions(storage_options), policy
        self._guard = _HostGuard(self._options)
        self._connections: cachetools.FIFOCache[tuple[str, ...], Connection]
        self._connections = cachetools.FIFOCache(_MOST_ORIGINS)
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def locate(self, url: str | os.PathLike[str]) -> Location:
        parts = urls.parse(url)
        self.admit(parts.origin)
        scopes = self._options.scopes(os.fspath(url), parts.protocol)
        with self._lock:
            connection = self._connections.get((parts.origin, *scopes))
            if connection is None:
                connection = Location.of(url, self._options.merged(scopes), self._policy).connection
                self._connections[parts.origin, *scopes] = connection
        return Location(connection, parts.path, parts.query, parts.account)

    def admit(self, url: str) -> None:
        """Refuse `url` if credentials that name no host would go to it, as their second host."""
        self._guard.admit(url)


@contextlib.contextmanager
def removed_afterwards(folder: Location) -> Iterator[Location]:
    """Remove `folder` when the block ends. After Ctrl-C, a stalled store is not waited for."""
    try:
        yield folder
    except BaseException as error:
        policy = folder.connection.policy
        folder = folder.reconnected(replace(policy, retries=_RETRIES_AFTER_FAILURE))
        seconds = policy.timeout if isinstance(error, Exception) else _SECONDS_AFTER_CTRL_C
        with contextlib.suppress(TimeoutError):
            in_thread(lambda: _remove_folder(folder)).result(seconds)
        folder.connection.closing.set()
        raise
    _remove_folder(folder)


def remove_files(files: Iterable[Location]) -> None:
    with Pool(_THREADS) as pool, contextlib.suppress(StorageError):
        for _ in pool.in_order(Location.delete, files):
            pass


def _remove_folder(folder: Location) -> None:
    if folder.on_disk:
        shutil.rmtree(folder.path, ignore_errors=True)
        return
    with contextlib.suppress(StorageError):
        remove_files([file.location for file in folder.files()])
