"""Reading the files of a Loader's next batch while the present one is transformed.

A DataLoader gives a worker one batch at a time, so each would begin with a wait for the store. It
deals the batches out in turn, though. So the Loader knows which one a worker gets next, and sends
that one's paths along. They are only a hint: reads are used for no other paths than their own.
If the paths are ranges of remote files, the Loader also looks further ahead, for their clumps.
"""

import contextlib
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from mlindex.loading.clumps import ClumpPlanner, Handover
from mlindex.loading.spool import Spool
from mlindex.storage.ranges import Range
from mlindex.storage.reader import CLUMP_RECORDS

# A clump's records come from one of max(1,024, 4 G) lanes, which take turns.
_RECORDS_AHEAD, _BATCHES_AHEAD = CLUMP_RECORDS * 1024, CLUMP_RECORDS * 4
_DRAWN_AT_ONCE = 16  # Batches. No step waits for all the records ahead.


class Begun(Protocol):
    """A batch's reads in flight. Closing `stack` drops the unfinished ones."""

    paths: list[Any]
    handover: Handover | None
    stack: contextlib.ExitStack


class Lookahead:
    """Holds what one process has begun to read for one Loader's next batch."""

    def __init__(self) -> None:
        self._begun: dict[int, Begun] = {}  # By process, as a forked child must not touch any.

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_this_worker, ()

    def hold(self, begun: Begun) -> None:
        self.close()
        self._begun[os.getpid()] = begun

    def take(self, paths: list[Any], handover: Handover | None) -> Any:
        """What is held, if it reads just these paths. Anything else is dropped."""
        begun = self._begun.get(os.getpid())
        if begun is not None and (begun.paths, begun.handover) == (paths, handover):
            return self._begun.pop(os.getpid())
        self.close()
        return None

    def close(self) -> None:
        if begun := self._begun.pop(os.getpid(), None):
            begun.stack.close()


@functools.cache
def _of_this_worker() -> Lookahead:
    """A worker serves one Loader, so all the batches that are sent to it share one."""
    return Lookahead()


class Hint(NamedTuple):
    """`upcoming` has the paths of the next batch that this process will load, if they are known."""

    lookahead: Lookahead
    handover: Handover | None
    upcoming: list[Any] | None
    upcoming_handover: Handover | None


class Hinted(NamedTuple):
    """What a Loader asks a RecordDataset for, in place of the bare `records`."""

    records: Any
    hint: Hint


class Foresight(NamedTuple):
    """What a dataset will read for a batch, and how much of that may wait in memory."""

    paths_of: Callable[[Any], list[Any]]
    remote_ranges: Callable[[list[Any]], list[Range]]
    memory_bytes: int


def hinted(
    batches: Iterator[Any], foresight: Foresight, spool: Spool, workers: int, in_flight: int
) -> Iterator[Hinted]:
    """Each batch, with the paths of the one that its worker gets after it.

    At most `in_flight` batches are being loaded at a time, including the one that is asked for.
    """
    turn = max(1, workers)
    drawn = deque[tuple[Any, list[Any] | None]]()  # Batches with their paths.
    handovers = deque[Handover | None]()  # Those of the first batches in `drawn`.
    with contextlib.closing(Lookahead()) as lookahead:
        planner, wanted = ClumpPlanner(spool, foresight.memory_bytes), turn + 1
        for number in itertools.count():
            if number >= in_flight:
                planner.release()
            lacking = max(0, wanted - len(drawn))
            for batch in itertools.islice(batches, min(lacking, turn + _DRAWN_AT_ONCE)):
                paths = None
                with contextlib.suppress(Exception):  # It is raised again in that batch's turn.
                    paths = foresight.paths_of(batch)
                drawn.append((batch, paths))
                parts = foresight.remote_ranges(paths) if paths else []
                planner.add(parts)
                if paths and parts and spool.is_open:
                    wanted = turn + max(_BATCHES_AHEAD, _RECORDS_AHEAD // len(paths))
            if not drawn:
                return
            while len(handovers) < min(len(drawn), turn + 1):
                handovers.append(planner.plan())
            upcoming = (drawn[turn][1], handovers[turn]) if len(drawn) > turn else (None, None)
            yield Hinted(drawn.popleft()[0], Hint(lookahead, handovers.popleft(), *upcoming))
