"""Reading the files of a Loader's next batch while the present one is transformed.

A DataLoader gives a worker one batch at a time, so each would begin with a wait for the store. It
deals the batches out in turn, though. So the Loader knows which one a worker gets next, and sends
that one's paths along. They are only a hint: reads are used for no other paths than their own.
"""

import contextlib
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol


class Begun(Protocol):
    """A batch's reads in flight. Closing `stack` drops the unfinished ones."""

    paths: list[Any]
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

    def take(self, paths: list[Any]) -> Any:
        """What is held, if it reads just these paths. Anything else is dropped."""
        begun = self._begun.get(os.getpid())
        if begun is not None and begun.paths == paths:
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
    upcoming: list[Any] | None


class Hinted(NamedTuple):
    """What a Loader asks a RecordDataset for, in place of the bare `records`."""

    records: Any
    hint: Hint


def hinted(
    batches: Iterator[Any], paths_of: Callable[[Any], list[Any]], workers: int
) -> Iterator[Hinted]:
    """Each batch, with the paths of the one that its worker gets after it."""
    waiting = deque(itertools.islice(batches, max(1, workers)))
    with contextlib.closing(Lookahead()) as lookahead:
        while waiting:
            upcoming = None
            for batch in itertools.islice(batches, 1):
                waiting.append(batch)
                with contextlib.suppress(Exception):  # It is raised again in that batch's turn.
                    upcoming = paths_of(batch)
            yield Hinted(waiting.popleft(), Hint(lookahead, upcoming))
