"""Reading a batch of files or ranges at once, for little CPU.

Starting a thread for a file costs more than reading it. So remote files share one event loop, and
local ones are read by the caller. Threads take what is left: retries, clients that are not
asynchronous, and disks that turn out to be slow.
"""

import asyncio
import contextlib
import copy
import io
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import fsspec.asyn

from mlindex.storage import disk
from mlindex.storage.clients import StorageOptions
from mlindex.storage.connection import Connection, Failed
from mlindex.storage.disk_cache import DiskCache
from mlindex.storage.location import Location, checked
from mlindex.storage.locator import Locator
from mlindex.storage.pool import Pool
from mlindex.storage.retry import RetryPolicy
from mlindex.storage.store import AsyncStore

# A disk is slow if two reads in a row take this many seconds. One may just have lost the processor.
_SLOW_READ = 0.0005


class Read(NamedTuple):
    """`length` bytes of a file from `start`, or all the rest. They must be `intact`."""

    path: str
    start: int = 0
    length: int | None = None
    intact: Callable[[bytes], bool] | None = None

    @property
    def end(self) -> int | None:
        return None if self.length is None else self.start + self.length


class Result(Protocol):
    """The part of a Future that a read has."""

    def result(self) -> bytes: ...

    def done(self) -> bool: ...


class FileReader:
    """Reads what records name. It keeps no thread between batches, so it can be forked or pickled.

    Args:
        storage_options: fsspec's options, or `{protocol: options}`.
        concurrency: The most reads in flight.
        cache: Where remote reads are kept. They are not compared with the store again.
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
        self._process = os.getpid()

    def locate(self, path: str | os.PathLike[str]) -> Location:
        """Where `path` is, with this reader's options."""
        self._leave_parent()
        return self._locator.locate(path)

    @contextlib.contextmanager
    def reading(
        self, reads: Sequence[Read | str], policy: RetryPolicy | None = None
    ) -> Iterator[list[Result]]:
        """Begin all `reads`, with one request each. Leaving the block drops the unfinished ones.

        A path stands for its whole file. `policy` replaces the reader's own.
        """
        results: list[Any] = [None] * len(reads)
        if not self._threads_on_disks:
            _read_local_files(reads, results)
        if None not in results:
            yield results
            return
        self._leave_parent()
        with contextlib.closing(_Batch(self._concurrency, policy, self._cache)) as batch:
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


class _Done:
    __slots__ = ("_data",)

    def __init__(self, data: bytes) -> None:
        self._data = data

    def result(self) -> bytes:
        return self._data

    def done(self) -> bool:
        return True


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
                with io.FileIO(path) as file:
                    data = file.readall()
            results[number] = _Done(data)
        except (OSError, ValueError, OverflowError):
            pass
        now = time.perf_counter()
        is_slow = now - before > _SLOW_READ
        if is_slow and was_slow:
            return
        was_slow, before = is_slow, now


class _Pending:
    """A read in flight. It is cached by the thread that takes it, to keep the event loop free."""

    def __init__(self, read: Read, location: Location, cache: DiskCache | None) -> None:
        self.read, self.location, self._cache = read, location, cache
        self.future: Future[bytes] = Future()

    def cached(self) -> bytes | None:
        data = self._cache.load(self._key()) if self._cache else None
        intact = self.read.intact
        return data if data is None or intact is None or intact(data) else None

    def result(self) -> bytes:
        data = self.future.result()
        if self._cache:
            self._cache.save(self._key(), data)
            self._cache = None
        return data

    def done(self) -> bool:
        return self.future.done()

    def checked(self, body: bytes) -> bytes:
        self.location.traffic.bytes_read += len(body)
        return checked(body, self.read.start, self.read.length, self.read.intact)

    def _key(self) -> bytes:
        location, read = self.location, self.read
        parts = (location.connection.key, location.path + location.query, read.start, read.length)
        return repr(parts).encode()


class _Batch:
    """The reads of one batch that have to wait for a store."""

    def __init__(
        self, concurrency: int, policy: RetryPolicy | None, cache: DiskCache | None
    ) -> None:
        self._policy, self._cache = policy, cache
        self._threads, self._closing = Pool(concurrency), threading.Event()
        self._connections: dict[int, tuple[Connection, Connection]] = {}
        self._pending: list[_Pending] = []
        self._running: Future[None] | None = None

    def add(self, read: Read, locator: Locator) -> Result:
        try:
            location = self._on_own_connection(locator.locate(read.path))
        except Exception as error:
            failed: Future[bytes] = Future()
            failed.set_exception(error)
            return failed
        if read.length == 0:  # S3 answers an empty range with the whole object.
            return _Done(b"")
        is_cached = not location.connection.is_local
        pending = _Pending(read, location, self._cache if is_cached else None)
        if (data := pending.cached()) is not None:
            return _Done(data)
        self._pending.append(pending)
        return pending

    def start(self) -> None:
        stores = {id(own): _async_store(own) for _, own in self._connections.values()}
        if not any(stores.values()):
            for pending in self._pending:
                self._threads.submit(self._finish, pending, None)
        elif self._pending:
            loop = fsspec.asyn.get_loop()
            self._running = asyncio.run_coroutine_threadsafe(self._run(stores), loop)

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

    async def _run(self, stores: Mapping[int, AsyncStore | None]) -> None:
        waiting = iter(self._pending)

        async def work() -> None:
            for pending in waiting:
                try:
                    await self._fetch(pending, stores[id(pending.location.connection)])
                except RuntimeError as error:  # No thread could be started.
                    pending.future.set_exception(error)

        await asyncio.gather(*(work() for _ in range(min(self._threads.size, len(self._pending)))))

    async def _fetch(self, pending: _Pending, store: AsyncStore | None) -> None:
        """Make the first attempt on the event loop, and leave any others to a thread."""
        location, read, failed = pending.location, pending.read, None
        connection, began = location.connection, time.monotonic()
        if store and store.is_ready:
            try:
                body = await store.fetch(location.path + location.query, read.start, read.end)
                pending.future.set_result(pending.checked(body))
            except Exception as error:
                failed = Failed(error, began)
            else:
                connection.traffic.requests += 1
                connection.proven.add("read")
                return
        await asyncio.wrap_future(self._threads.submit(self._finish, pending, failed))

    def _finish(self, pending: _Pending, failed: Failed | None) -> None:
        """Read in this thread, with retries."""
        location, read = pending.location, pending.read

        def request() -> bytes:
            path = location.path + location.query
            return pending.checked(location.connection.store.read(path, read.start, read.end))

        try:
            data = location.connection.attempt(request, "read", location, failed)
        except BaseException as error:
            pending.future.set_exception(error)
        else:
            pending.future.set_result(data)


def _async_store(connection: Connection) -> AsyncStore | None:
    """The store, if the event loop can read from it. Its client is made here, as that may block."""
    with contextlib.suppress(Exception):  # The threads meet the error again, and explain it.
        if isinstance(store := connection.store, AsyncStore) and store.client is not None:
            return store
    return None
