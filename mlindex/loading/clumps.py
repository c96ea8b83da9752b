"""One request for neighbours in a file, even if they are in different batches.

The Loader's process sees the batches well before its workers do. When a batch needs a range, it
has that batch's worker also read the ranges that follow it in the file and that later batches
need. The worker leaves those in a spool, from which the later batches' workers take them.
"""

import bisect
import contextlib
import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from mlindex.loading.spool import Spool, SpoolAddress, Stretch, room_for
from mlindex.storage import FileReader, Read, Result, RetryPolicy
from mlindex.storage.pool import in_thread
from mlindex.storage.ranges import Range
from mlindex.storage.reader import Finished, can_join, neighbours

_PATIENCE = 10.0  # Seconds for which a batch waits for what an earlier one is to leave.
_REACH = 1.8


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


class _FileNeeds:
    """The needs in one file that no batch has been told to read, by their first bytes."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._needs: dict[int, list[_Need]] = {}  # A small source repeats. The earliest is first.

    def __bool__(self) -> bool:
        return bool(self._starts)

    def add(self, need: _Need) -> None:
        if need.part.start not in self._needs:
            bisect.insort(self._starts, need.part.start)
        self._needs.setdefault(need.part.start, []).append(need)

    def remove_earliest(self, start: int) -> None:
        del self._needs[start][0]
        if not self._needs[start]:
            del self._needs[start], self._starts[bisect.bisect_left(self._starts, start)]

    def first_from(self, start: int) -> _Need | None:
        number = bisect.bisect_left(self._starts, start)
        return self._needs[self._starts[number]][0] if number < len(self._starts) else None


class ClumpPlanner:
    """Decides which batch reads what. Each batch is added, planned and released, all in order.

    What waits for the batches that are not yet planned never takes more than `memory_bytes`: reads
    get shorter instead.
    """

    def __init__(self, spool: Spool, memory_bytes: int) -> None:
        self._spool, self._address, self._room = spool, spool.address, memory_bytes
        self._files = defaultdict[str, _FileNeeds](_FileNeeds)
        self._unplanned, self._planned = deque[list[_Need]](), deque[list[_Need]]()
        self._next_place = 0
        # Of the bytes that are needed soon, about half wait at any time. Keeping all reads within
        # this reach takes far fewer requests than long reads until the room is used up.
        self._reach = memory_bytes * _REACH

    def add(self, parts: Sequence[Range]) -> None:
        needs = []
        for part in {part[:3]: part for part in parts}.values():  # Each stretch once.
            needs.append(_Need(part, self._next_place))
            self._files[part.url].add(needs[-1])
            self._next_place += room_for(part.length)
        self._unplanned.append(needs)

    def plan(self) -> Handover | None:
        """None if the batch has only its own to read."""
        needs = self._unplanned.popleft()
        self._planned.append(needs)
        own = [need for need in needs if not need.is_left]
        self._room += sum(room_for(need.part.length) for need in needs if need.is_left)
        for need in own:
            self._files[need.part.url].remove_earliest(need.part.start)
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
        self, file: _FileNeeds, start: int, end: int, place: int
    ) -> Iterator[tuple[Range, int]]:
        """The needs that a request from `start` to `end` is extended for, as of `place`."""
        while (need := file.first_from(end)) and can_join(start, end, *need.span()[1:]):
            room = room_for(need.part.length)
            if room > self._room or need.place - place > self._reach:
                return
            file.remove_earliest(need.part.start)
            need.is_left, end, self._room = True, need.part.end, self._room - room
            yield need.part, need.place


class SharedReading:
    """A worker's part: the `results` of `reads`, as `reader` would give them, under a handover.

    The reads end with `stack`. Before that, `finish` waits for those that are for later batches.
    """

    def __init__(
        self,
        reads: Sequence[Read | str],
        handover: Handover | None,
        reader: FileReader,
        policy: RetryPolicy | None,
        stack: contextlib.ExitStack,
    ) -> None:
        def begin(some: Sequence[Read | str]) -> list[Result]:
            return stack.enter_context(reader.reading(some, policy))

        self._leaving: Future[None] | None = None
        spool = stack.enter_context(Spool.opened(handover.spool)) if handover else None
        if handover is None or spool is None:
            self.results = begin(reads)
            return
        awaited = {
            number: read
            for number, read in enumerate(reads)
            if isinstance(read, Read) and read[:3] in handover.take
        }
        own = [read for number, read in enumerate(reads) if number not in awaited]
        begun = begin(own + [Read.of(part) for part, _ in handover.leave])
        if handover.leave:
            self._leaving = in_thread(functools.partial(_leave, handover, begun[len(own) :]))

        @functools.cache
        def arrivals() -> dict[int, Result]:
            found = _taken(spool, awaited, handover.take)
            missing = [number for number in awaited if number not in found]
            return found | dict(zip(missing, begin([awaited[n] for n in missing]), strict=True))

        rest = iter(begun)
        self.results = [
            _Arrival(arrivals, number) if number in awaited else next(rest)
            for number in range(len(reads))
        ]

    def finish(self) -> None:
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
