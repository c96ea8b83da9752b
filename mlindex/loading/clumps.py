"""One request for neighbours in a file, even if they are in different batches.

The Loader's process sees the batches well before its workers do. When a batch needs a range, it
has that batch's worker also read the ranges that follow it in the file and that later batches
need. The worker leaves those in a *spool*, from which the later batches' workers take them.
Nothing depends on the spool: whatever does not arrive whole is read from the store.
"""

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import xxhash

from mlindex.storage import FileReader, Read, Result, RetryPolicy
from mlindex.storage.pool import in_thread
from mlindex.storage.ranges import Range
from mlindex.storage.reader import Finished, can_join, neighbours

Stretch: TypeAlias = tuple[str, int, int]  # A URL, a first byte and a length.

_SPOOL_BYTES = 1 << 60
_CLOSE_ON_EXEC = 1
_MARK_BYTES = 8
_NOT_YET, _NEVER = bytes(_MARK_BYTES), b"\xff" * _MARK_BYTES
_POLL_SECONDS = 0.002

_PATIENCE = 10.0  # Seconds for which a batch waits for what an earlier one is to leave.
_REACH = 1.8
_START = attrgetter("part.start")


def room_for(length: int) -> int:
    """Whole pages, since no less can be freed."""
    return -(-(_MARK_BYTES + length) // mmap.PAGESIZE) * mmap.PAGESIZE


class SpoolAddress(NamedTuple):
    """How any process of this user on this machine finds a spool."""

    path: str
    identity: tuple[int, int]


class Spool:
    """One process's way into a spool. Any fault ends the spool for all, so that nobody waits.

    It is a sparse file without a name, so it takes nothing of /dev/shm, and is gone with the last
    process that has it open. Each range has a place of its own, which is never used again. That
    holds a mark, and then the data. The mark is 0 until the data is there, and is then a checksum
    of the data and its path.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._process = descriptor, os.getpid()

    @classmethod
    def create(cls) -> "Spool":
        """A new spool, which the caller must `close`. Only on Linux is it ever open."""
        if (descriptor := _memory_file()) < 0:
            return cls(os.open(os.devnull, os.O_RDONLY))
        spool = cls(descriptor)
        with contextlib.suppress(OSError):  # As under a limit on the size of files.
            os.ftruncate(spool._descriptor, _SPOOL_BYTES)
        return spool

    @classmethod
    @contextlib.contextmanager
    def opened(cls, address: SpoolAddress) -> Iterator["Spool | None"]:
        """None if it has ended, or cannot be reached."""
        with contextlib.ExitStack() as stack:
            spool = None
            with contextlib.suppress(OSError):
                # By now its creator may have another file open under that number.
                handle = os.open(address.path, os.O_PATH)
                stack.callback(os.close, handle)
                if _identity(handle) == address.identity:
                    spool = cls(os.open(f"/proc/self/fd/{handle}", os.O_RDWR))
                    stack.callback(os.close, spool._descriptor)
            yield spool if spool and spool.is_open else None

    @property
    def address(self) -> SpoolAddress:
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        return SpoolAddress(path, _identity(self._descriptor))

    @property
    def is_open(self) -> bool:
        return os.fstat(self._descriptor).st_size == _SPOOL_BYTES

    def leave(self, part: Stretch, place: int, data: bytes | None) -> None:
        """Put `part` at `place`. None says that it could not be read."""
        try:
            if data is not None:
                os.pwrite(self._descriptor, data, place + _MARK_BYTES)
            os.pwrite(self._descriptor, _NEVER if data is None else _mark(part, data), place)
        except OSError:
            self._empty()

    def take(self, part: Stretch, place: int, deadline: float) -> bytes | None:
        """What is left at `place`, if it comes whole before the monotonic time `deadline`."""
        while (mark := os.pread(self._descriptor, _MARK_BYTES, place)) == _NOT_YET:
            if time.monotonic() > deadline or not self.is_open:
                return None
            time.sleep(_POLL_SECONDS)
        data = os.pread(self._descriptor, part[2], place + _MARK_BYTES)
        return data if mark == _mark(part, data) else None

    def free(self, start: int, end: int) -> None:
        try:
            with mmap.mmap(self._descriptor, end - start, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)
        except (OSError, ValueError):
            self._empty()

    def close(self) -> None:
        """End it for all, unless this is only a forked copy of it."""
        if os.getpid() == self._process:
            self._empty()
        os.close(self._descriptor)
        self._descriptor = -1

    def _empty(self) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, 0)


def _memory_file() -> int:
    """A descriptor, or -1. conda's Python has no `os.memfd_create`, so the C library is asked."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    return int(create(b"mlindex", _CLOSE_ON_EXEC)) if create else -1


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _mark(part: Stretch, data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(data, xxhash.xxh3_64_intdigest(ascii(part).encode()))


class Handover(NamedTuple):
    """What one batch reads for later ones and takes from earlier ones, with places in the spool."""

    spool: SpoolAddress
    leave: list[tuple[Range, int]]
    take: dict[Stretch, int]


@dataclass(slots=True)
class _Need:
    """A range that a batch needs. It `is_left` if an earlier batch reads it."""

    part: Range
    place: int
    is_left: bool = False

    def span(self) -> tuple[str, int, int]:
        return self.part.url, self.part.start, self.part.end


class ClumpPlanner:
    """Decides which batch reads what. Each batch is added, planned and released, all in order.

    What waits for the batches that are not yet planned never takes more than `memory_bytes`: reads
    get shorter instead.
    """

    def __init__(self, spool: Spool, memory_bytes: int) -> None:
        self._spool, self._address, self._room = spool, spool.address, memory_bytes
        # In each file, the needs that no batch has been told to read, by their first bytes. A small
        # source repeats, and then the earliest need comes first.
        self._files = defaultdict[str, list[_Need]](list)
        self._unplanned, self._planned = deque[list[_Need]](), deque[list[_Need]]()
        self._next_place = 0
        # Of the bytes that are needed soon, about half wait at any time. Keeping all reads within
        # this reach takes far fewer requests than long reads until the room is used up.
        self._reach = memory_bytes * _REACH

    def add(self, parts: Sequence[Range]) -> None:
        needs = []
        for part in {part[:3]: part for part in parts}.values():  # Each stretch once.
            needs.append(_Need(part, self._next_place))
            bisect.insort(self._files[part.url], needs[-1], key=_START)
            self._next_place += room_for(part.length)
        self._unplanned.append(needs)

    def plan(self) -> Handover | None:
        """None if the batch has only its own to read."""
        needs = self._unplanned.popleft()
        self._planned.append(needs)
        own = [need for need in needs if not need.is_left]
        self._room += sum(room_for(need.part.length) for need in needs if need.is_left)
        for need in own:
            file = self._files[need.part.url]
            del file[bisect.bisect_left(file, need.part.start, key=_START)]
        leave: list[tuple[Range, int]] = []
        if own and self._spool.is_open:
            for start, end, (first, *_) in neighbours(own, _Need.span):
                leave += self._claim(self._files[first.part.url], start, end, own[-1].place)
        for url in {need.part.url for need in own}:
            if not self._files[url]:
                del self._files[url]
        take = {need.part[:3]: need.place for need in needs if need.is_left}
        return Handover(self._address, leave, take) if leave or take else None

    def release(self) -> None:
        """The earliest planned batch has been loaded."""
        if left := [need for need in self._planned.popleft() if need.is_left]:
            self._spool.free(left[0].place, left[-1].place + room_for(left[-1].part.length))

    def _claim(
        self, file: list[_Need], start: int, end: int, place: int
    ) -> Iterator[tuple[Range, int]]:
        """The needs that a request from `start` to `end` is extended for, as of `place`."""
        while (number := bisect.bisect_left(file, end, key=_START)) < len(file):
            need = file[number]
            room = room_for(need.part.length)
            is_near = need.place - place <= self._reach and can_join(start, end, *need.span()[1:])
            if room > self._room or not is_near:
                return
            del file[number]
            need.is_left, end, self._room = True, need.part.end, self._room - room
            yield need.part, need.place


class SharedReading(contextlib.ExitStack):
    """A worker's part: reads under a handover. Closing it drops those that are unfinished."""

    def __init__(self, reader: FileReader) -> None:
        super().__init__()
        self._reader = reader
        self._leaving: Future[None] | None = None

    def begin(
        self,
        reads: Sequence[Read | str],
        policy: RetryPolicy | None,
        handover: Handover | None = None,
    ) -> list[Result]:
        """Their results, as the reader would give them."""
        spool = self.enter_context(Spool.opened(handover.spool)) if handover else None
        if handover is None or spool is None:
            return self.enter_context(self._reader.reading(reads, policy))
        awaited = {
            number: read
            for number, read in enumerate(reads)
            if isinstance(read, Read) and read[:3] in handover.take
        }
        own = [read for number, read in enumerate(reads) if number not in awaited]
        begun = self.begin(own + [Read.of(part) for part, _ in handover.leave], policy)
        if handover.leave:
            self._leaving = in_thread(functools.partial(_leave, handover, begun[len(own) :]))

        @functools.cache
        def arrivals() -> dict[int, Result]:
            found = _taken(spool, awaited, handover.take)
            missing = {number: read for number, read in awaited.items() if number not in found}
            return found | dict(zip(missing, self.begin([*missing.values()], policy), strict=True))

        rest = iter(begun)
        return [
            _Arrival(arrivals, number) if number in awaited else next(rest)
            for number in range(len(reads))
        ]

    def finish(self) -> None:
        """Wait for the reads that are for later batches."""
        if self._leaving:
            self._leaving.result()


class _Arrival(NamedTuple):
    """The result of a read that an earlier batch makes."""

    arrivals: Callable[[], Mapping[int, Result]]
    number: int

    def result(self) -> bytes:
        return self.arrivals()[self.number].result()

    def done(self) -> bool:
        return False


def _leave(handover: Handover, results: Sequence[Result]) -> None:
    with Spool.opened(handover.spool) as spool:  # Its batch may close its own at any time.
        if spool is None:
            return
        for (part, place), result in zip(handover.leave, results, strict=True):
            data = None
            with contextlib.suppress(Exception):  # The batch that needs it reads it again.
                data = result.result()
            spool.leave(part[:3], place, data)


def _taken(
    spool: Spool, awaited: Mapping[int, Read], places: Mapping[Stretch, int]
) -> dict[int, Result]:
    found: dict[int, Result] = {}
    deadline = time.monotonic() + _PATIENCE
    for number, read in awaited.items():
        stretch = read.path, read.start, read.length or 0
        data = spool.take(stretch, places[stretch], deadline)
        if data is not None and (read.intact is None or read.intact(data)):
            found[number] = Finished(data)
    return found
