"""Reading a batch of files or ranges at once, for little CPU.

Starting a thread for a file costs more than reading it. So remote files share one event loop, and
local ones are read by the caller. Threads take what is left: retries, clients that are not
asynchronous, and disks that turn out to be slow. Ranges that lie side by side in one file are one
request, but each is checked, cached and, if it is bad, read again by itself.
"""

import contextlib
import copy
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import xxhash

from mlindex.errors import CorruptIndexError
from mlindex.storage import disk
from mlindex.storage.connection import Connection, Failed
from mlindex.storage.credentials import StorageOptions
from mlindex.storage.disk_cache import CacheEntry, DiskCache
from mlindex.storage.location import Location, Locator, SecondHostError, SeekableFile, checked
from mlindex.storage.pool import Pool
from mlindex.storage.ranges import Range
from mlindex.storage.retry import RetryPolicy
from mlindex.storage.store import Answer, AsyncStore, begin

T = TypeVar("T")

CLUMP_RECORDS = 16  # The most records that a shuffle keeps together for one request.
GAP_BYTES = 16 << 10  # It spans a tar's headers and a caption or two.
REQUEST_BYTES = 4 << 20  # Beyond this, several requests at once are faster than one.
# A disk is slow if two reads in a row take this many seconds. One may just have lost the processor.
_SLOW_READ = 0.0005

_BLOCK_BYTES = 64 << 10  # Reads are whole blocks, so that the cache can serve them again.
_FIRST_BLOCKS, _MOST_BLOCKS = 2, 64


class Read(NamedTuple):
    """`length` bytes of a file from `start`, or all the rest. They must be `intact`, if given."""

    path: str
    start: int = 0
    length: int | None = None
    intact: Callable[[bytes], bool] | None = None

    @classmethod
    def of(cls, part: Range) -> "Read":
        intact = None if part.checksum is None else part.intact
        return cls(part.url, part.start, part.length, intact)

    @property
    def end(self) -> int | None:
        return None if self.length is None else self.start + self.length


class Result(Protocol):
    """The part of a Future that a read has."""

    def result(self) -> bytes: ...

    def done(self) -> bool: ...


class Finished:
    """The result of a read that needed no waiting."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes) -> None:
        self._data = data

    def result(self) -> bytes:
        return self._data

    def done(self) -> bool:
        return True


def can_join(start: int, end: int, next_start: int, next_end: int) -> bool:
    """Whether a request for the bytes from `start` to `end` should also bring the next ones."""
    return next_start <= end + GAP_BYTES and next_end <= max(end, start + REQUEST_BYTES)


def neighbours(
    items: Iterable[T], place: Callable[[T], tuple[Any, int, int]]
) -> Iterator[tuple[int, int, list[T]]]:
    """The start, the end and the items of each request. `place` gives a file, start and end."""
    file, start, end, group = None, 0, 0, list[T]()
    for item in sorted(items, key=place):
        its_file, its_start, its_end = place(item)
        if group and its_file == file and can_join(start, end, its_start, its_end):
            group.append(item)
            end = max(end, its_end)
            continue
        if group:
            yield start, end, group
        file, start, end, group = its_file, its_start, its_end, [item]
    if group:
        yield start, end, group


class FileReader:
    """Reads what records name. It keeps no thread between batches, so it can be forked or pickled.

    Args:
        storage_options: fsspec's options, perhaps under protocols or the beginnings of URLs.
        concurrency: The most reads in flight.
        cache: Where remote reads are kept. One without `intact` is compared with the store, unless
            some process has done that since this reader was made.
        threads_on_disks: Read local files concurrently even if the disk is fast.
    """

    def __init__(
        self,
        storage_options: StorageOptions | None = None,
        policy: RetryPolicy | None = None,
        concurrency: int = 64,
        cache: DiskCache | None = None,
        *,
        threads_on_disks: bool = False,
    ) -> None:
        self._locator, self._cache = Locator(storage_options, policy), cache
        self._concurrency, self._threads_on_disks = concurrency, threads_on_disks
        self._process, self._made = os.getpid(), time.time_ns()

    def locate(self, path: str | os.PathLike[str]) -> Location:
        """Where `path` is, with this reader's options."""
        self._leave_parent()
        return self._locator.locate(path)

    def admit(self, url: str) -> None:
        """See `Locator.admit`."""
        self._leave_parent()
        self._locator.admit(url)

    @contextlib.contextmanager
    def reading(
        self, reads: Sequence[Read | str], policy: RetryPolicy | None = None
    ) -> Iterator[list[Result]]:
        """Begin all `reads`. Leaving the block drops the unfinished ones.

        A path stands for its whole file. `policy` replaces the reader's own.
        """
        results: list[Any] = [None] * len(reads)
        if not self._threads_on_disks:
            _read_local_files(reads, results)
        if None not in results:
            yield results
            return
        self._leave_parent()
        batch = _RequestBatch(self._concurrency, policy, self._cache, self._made)
        with contextlib.closing(batch):
            for number, read in enumerate(reads):
                if results[number] is None:
                    wanted = read if isinstance(read, Read) else Read(read)
                    results[number] = batch.add(wanted, self._locator)
            batch.start()
            yield results

    def _leave_parent(self) -> None:
        """After a fork, take copies whose locks no thread of the parent can be holding."""
        if self._process != os.getpid():
            self._locator, self._cache = copy.copy(self._locator), copy.copy(self._cache)
            self._process = os.getpid()


def _read_local_files(reads: Sequence[Read | str], results: list[Any]) -> None:
    """Fill in the results of plain paths while the disk is fast. A fault is left to the threads."""
    was_slow, before = False, time.perf_counter()
    for number, read in enumerate(reads):
        path = read.path if isinstance(read, Read) else read
        if not isinstance(path, str) or "://" in path:
            continue
        try:
            if isinstance(read, Read):
                data = disk.read(path, read.start, read.end)
                checked(data, read.start, read.length, read.intact)
            else:
                data = disk.read(path, 0, None)
            results[number] = Finished(data)
        except (OSError, ValueError, OverflowError):
            pass
        now = time.perf_counter()
        is_slow = now - before > _SLOW_READ
        if is_slow and was_slow:
            return
        was_slow, before = is_slow, now


class _PendingRead:
    """A read in flight. It is cached by the thread that takes it, to keep the event loop free.

    `cached` is what the cache has for it, which may be out of date.
    """

    def __init__(self, read: Read, location: Location, cache: DiskCache | None) -> None:
        self.read, self.location, self._cache = read, location, cache
        self.cached = cache.load(self._key()) if cache else None
        self.future: Future[CacheEntry] = Future()

    def result(self) -> bytes:
        entry = self.future.result()
        if self._cache and entry is self.cached:
            self._cache.confirm(self._key())
        elif self._cache:
            self._cache.save(self._key(), entry.data, entry.version)
        self._cache = None
        return entry.data

    def done(self) -> bool:
        return self.future.done()

    def place(self) -> tuple[str, int, int]:
        return os.fspath(self.read.path), self.read.start, self.read.end or 0

    def _key(self) -> bytes:
        location, read = self.location, self.read
        parts = (location.connection.key, location.path + location.query, read.start, read.length)
        return repr(parts).encode()


class _Request:
    """One request to a store, which brings the `parts` that lie from `start` to `end`."""

    def __init__(self, start: int, end: int | None, parts: list[_PendingRead]) -> None:
        self.start, self.end, self.parts = start, end, parts
        self.location = parts[0].location
        self.path = self.location.path + self.location.query
        # If the cache has all the parts of one version of the file, one byte can confirm them.
        versions = {part.cached.version if part.cached else 0 for part in parts}
        self.cached_version = versions.pop() if len(versions) == 1 else 0

    @classmethod
    def of(cls, part: _PendingRead) -> "_Request":
        return cls(part.read.start, part.read.end, [part])

    def make(self) -> list[_PendingRead]:
        """One attempt in this thread. It returns what `deliver` does."""
        store = self.location.connection.store
        if self.cached_version and self.cached_version == _version(store.answer(self.path, 0, 1)):
            for part in self.parts:
                assert part.cached is not None
                part.future.set_result(part.cached)
            return []
        return self.deliver(store.answer(self.path, self.start, self.end))

    def deliver(self, answer: Answer) -> list[_PendingRead]:
        """Give each part its bytes, and return those that are bad. A lone one raises instead."""
        self.location.traffic.bytes_read += len(answer.body)
        version, is_alone, bad = _version(answer), len(self.parts) == 1, []
        for part in self.parts:
            _, start, length, intact = part.read
            first = start - self.start
            data = answer.body if is_alone else answer.body[first : first + (length or 0)]
            try:
                checked(data, start, length, intact)
            except CorruptIndexError:
                if is_alone:
                    raise
                bad.append(part)
            else:
                part.future.set_result(CacheEntry(data, version, 0))
        return bad

    def fail(self, error: BaseException) -> None:
        for part in self.parts:
            if not part.done():
                part.future.set_exception(error)


def _version(answer: Answer) -> int:
    """0 if the store names none."""
    return xxhash.xxh3_64_intdigest(ascii(answer.version).encode()) if answer.version else 0


class _RequestBatch:
    """The reads of one batch that have to wait for a store."""

    def __init__(
        self, concurrency: int, policy: RetryPolicy | None, cache: DiskCache | None, since: int
    ) -> None:
        self._policy, self._cache, self._since = policy, cache, since
        self._threads, self._closing = Pool(concurrency), threading.Event()
        self._connections: dict[int, tuple[Connection, Connection]] = {}
        self._pending: list[_PendingRead] = []
        self._running: Future[None] | None = None

    def add(self, read: Read, locator: Locator) -> Result:
        try:
            location = self._on_own_connection(locator.locate(read.path))
        except SecondHostError:
            raise
        except Exception as error:
            failed: Future[bytes] = Future()
            failed.set_exception(error)
            return failed
        if read.length == 0:  # S3 answers an empty range with the whole object.
            return Finished(b"")
        pending = _PendingRead(
            read, location, None if location.connection.is_local else self._cache
        )
        if entry := pending.cached:
            if read.intact(entry.data) if read.intact else entry.confirmed >= self._since:
                return Finished(entry.data)
            if read.intact:
                pending.cached = None
        self._pending.append(pending)
        return pending

    def start(self) -> None:
        ranges = [pending for pending in self._pending if pending.read.length]
        requests = [_Request.of(pending) for pending in self._pending if not pending.read.length]
        requests += (_Request(*request) for request in neighbours(ranges, _PendingRead.place))
        stores = {id(own): _async_store(own) for _, own in self._connections.values()}
        if not any(stores.values()):
            for request in requests:
                self._threads.submit(self._finish, request, None)
        elif requests:
            self._running = begin(self._run(requests, stores))

    def close(self) -> None:
        self._closing.set()  # Nobody wants what is still being retried.
        self._threads.shutdown()
        cancelled = [pending.future.cancel() for pending in self._pending]
        if self._running and any(cancelled):
            self._running.cancel()

    def _on_own_connection(self, location: Location) -> Location:
        """`location`, on a connection that has this batch's policy and closes with it."""
        shared = location.connection
        if id(shared) not in self._connections:
            own = replace(shared, policy=self._policy or shared.policy, closing=self._closing)
            self._connections[id(shared)] = (shared, own)  # Holding it keeps its id unique.
        own = self._connections[id(shared)][1]
        return Location(own, location.path, location.query, location.account)

    async def _run(self, requests: list[_Request], stores: Mapping[int, AsyncStore | None]) -> None:
        import asyncio

        waiting = iter(requests)

        async def work() -> None:
            for request in waiting:
                try:
                    if rest := await self._fetch(request, stores[id(request.location.connection)]):
                        await asyncio.wrap_future(rest)
                except RuntimeError as error:  # No thread could be started.
                    request.fail(error)

        await asyncio.gather(*(work() for _ in range(min(self._threads.size, len(requests)))))

    async def _fetch(self, request: _Request, store: AsyncStore | None) -> Future[None] | None:
        """Make the first attempt on the event loop. Any others go on in the future returned."""
        connection, began, failed = request.location.connection, time.monotonic(), None
        if store and store.is_ready and not request.cached_version:
            try:
                bad = request.deliver(await store.fetch(request.path, request.start, request.end))
            except Exception as error:
                failed = Failed(error, began)
            else:
                connection.traffic.requests += 1
                connection.proven.add("read")
                self._read_alone(bad)
                return None
        return self._threads.submit(self._finish, request, failed)

    def _finish(self, request: _Request, failed: Failed | None) -> None:
        """Read in this thread, with retries."""
        location = request.location
        try:
            self._read_alone(location.connection.attempt(request.make, "read", location, failed))
        except BaseException as error:
            request.fail(error)

    def _read_alone(self, parts: list[_PendingRead]) -> None:
        for part in parts:
            self._threads.submit(self._finish, _Request.of(part), None)


def _async_store(connection: Connection) -> AsyncStore | None:
    """The store, if the event loop can read from it. Its client is made here, as that may block."""
    with contextlib.suppress(Exception):  # The threads meet the error again, and explain it.
        if isinstance(store := connection.store, AsyncStore) and store.client is not None:
            return store
    return None


class LazyFile(SeekableFile):
    """The file at `path`, or the range `part` of it. It holds nothing open, and can be pickled.

    While it is read in order, each request is twice as long as the last. A range's checksum is
    checked only if all of it is read at once.
    """

    def __init__(self, reader: FileReader, path: str, part: Range | None) -> None:
        self._reader, self._path, self._part = reader, path, part
        self._start = part.start if part else 0
        self._size = part.length if part else reader.locate(path).info().size
        if not self._size and not part:  # A pipe or a device has no size either, and is refused.
            self._size = len(reader.locate(path).read())
        self._held, self._held_at, self._blocks = b"", 0, _FIRST_BLOCKS

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyFile, (self._reader, self._path, self._part), {"_position": self._position}

    def readinto(self, buffer: Any) -> int:
        """It fills `buffer` unless the file ends, as decoders take a short read for the end."""
        view, count = memoryview(buffer).cast("B"), 0
        while count < len(view) and self._position < self._size:
            if not self._held_at <= self._position < self._held_at + len(self._held):
                self._hold(len(view) - count)
            first = self._position - self._held_at
            data = memoryview(self._held)[first : first + len(view) - count]
            view[count : count + len(data)] = data
            count, self._position = count + len(data), self._position + len(data)
        return count

    def readall(self) -> bytes:
        if self._position or self._part is None:
            return self.read(max(0, self._size - self._position)) or b""
        data = self._joined([Read.of(self._part)])
        self._position = len(data)
        return data

    def _hold(self, wanted: int) -> None:
        is_in_order = bool(self._held) and self._position == self._held_at + len(self._held)
        self._blocks = min(2 * self._blocks, _MOST_BLOCKS) if is_in_order else _FIRST_BLOCKS
        first = self._position - self._position % _BLOCK_BYTES
        stop = max(first + self._blocks * _BLOCK_BYTES, self._position + wanted)
        reads = [
            Read(self._path, self._start + at, min(_BLOCK_BYTES, self._size - at))
            for at in range(first, min(stop, self._size), _BLOCK_BYTES)
        ]
        if self._part is None and first + len(reads) * _BLOCK_BYTES >= self._size:
            reads[-1] = reads[-1]._replace(length=None)  # To notice a file that goes on.
        held = self._joined(reads)
        if reads[-1].length is None and first + len(held) != self._size:
            raise CorruptIndexError(
                f"{self._reader.locate(self._path)} does not have the {self._size:,} bytes that "
                "its store gave. It has changed, or it is stored with a Content-Encoding and can "
                "be fetched only as bytes."
            )
        self._held, self._held_at = held, first

    def _joined(self, reads: list[Read]) -> bytes:
        with self._reader.reading(reads) as results:
            return b"".join(result.result() for result in results)
