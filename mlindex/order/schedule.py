"""Which partition each step draws on.

Weights give every partition a whole number of the first n steps, for any n. Steps are cut into
windows, and each window is a permutation of the steps that fall due in it. So shares are exact at
every window's end, the order looks random, and no step depends on an earlier window.

A *chooser* is whatever picks partitions by itself: the whole job, one rank or one slot. Each
permutes the windows in its own way. A partition's *turns* count the steps that have drawn on it.
With `mix="record"`, a pooled bucket takes the place of a partition.

A schedule rounds, and inside a window it is as uneven as chance. Phases that each start from
nothing let those errors add up, until a share that keeps falling is never drawn. So a phase notes
each partition's *debt* at its start, and its schedule repays that.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlindex.order.hashing import Ints, derive_key, hashed
from mlindex.order.permutation import tables
from mlindex.order.quotas import ONE, Name, Quotas

WINDOW = 1024  # The largest, and the default for epochs.
DEFAULT_WINDOW = SMALLEST_WINDOW = 16

# These bound the memory of a schedule with tens of thousands of choosers.
_CHOOSERS_AT_ONCE = 128
_MOST_KEPT = 1 << 23  # Choosers times steps.

_TOLERATED = 2 * ONE
# Any step may bring the next change, so a repaying schedule shuffles only so many steps together.
_REPAYING_WINDOW = 4


class Dealt(NamedTuple):
    """Both of shape (choosers, steps): the partition drawn, and how often it was drawn before."""

    drawn: Ints
    turns: Ints


class _Worked(NamedTuple):
    """The latest steps that were worked out, in narrow types. Turns count from `before`."""

    steps: range
    choosers: range
    before: Ints
    drawn: NDArray[np.unsignedinteger]
    turns: NDArray[np.uint16]


def window_end(step: int, window: int = WINDOW) -> int:
    """The first boundary between windows at or after `step`."""
    return -(-step // window) * window


class Schedule:
    """Deals the steps from `origin` on to partitions, given each one's (source, bucket) and weight.

    The result depends on neither their order nor those of weight 0. A schedule with a `length`
    has that many steps. Partitions that are `owed` steps get them first.
    """

    def __init__(
        self,
        key: int,
        names: Sequence[Name],
        weights: Sequence[int],
        length: int | None = None,
        *,
        origin: int = 0,
        window: int = WINDOW,
        owed: Sequence[int] = (),
    ) -> None:
        self._key, self._size, self._length = key, len(weights), length
        self._origin, self._window = origin, window
        self._at_once = WINDOW // window * window  # Small windows are worked out together.
        self._sorted = sorted((n for n, w in enumerate(weights) if w), key=names.__getitem__)
        self.quotas = Quotas.by_name(names, weights, owed)
        self._kept: _Worked | None = None

    def counts(self, step: int, chooser: int = 0) -> Ints:
        """How often each partition is drawn before `step`."""
        into = (step - self._origin) % self._window
        start, choosers = step - self._origin - into, range(chooser, chooser + 1)
        if not into or not self._sorted:
            return self.quotas.at(step - self._origin)
        kept = self._kept
        if kept is None or step - 1 not in kept.steps or kept.choosers != choosers:
            kept = self._kept = self._work_out(start, self._window, slice(0, WINDOW), choosers)
        drawn = kept.drawn[0, : step - kept.steps.start]
        return kept.before + np.bincount(drawn, minlength=self._size)

    def deal(self, steps: range, choosers: range = range(1)) -> Dealt:
        """The first of `steps`, and as many of the others as come at no more cost."""
        kept = self._kept
        if kept is None or steps.start not in kept.steps or kept.choosers != choosers:
            kept = self._kept = None  # Frees the old arrays first.
            number, into = divmod(steps.start - self._origin, self._at_once)
            width = max(1, _MOST_KEPT // len(choosers))
            columns = slice(into - into % width, into - into % width + width)
            kept = self._work_out(number * self._at_once, self._at_once, columns, choosers)
            self._kept = kept
        columns = slice(steps.start - kept.steps.start, steps.stop - kept.steps.start)
        drawn = kept.drawn[:, columns].astype(np.int64)
        return Dealt(drawn, kept.before[drawn] + kept.turns[:, columns])

    def step_of(self, number: int, turn: int, chooser: int = 0) -> int:
        """The step that draws partition `number` when it has been drawn `turn` times."""
        start = (self.quotas.count_for(number, turn + 1) - 1) // self._window * self._window
        window = self._work_out(start, self._window, slice(0, WINDOW), range(chooser, chooser + 1))
        places = np.flatnonzero(window.drawn[0] == number)
        return window.steps[int(places[turn - window.before[number]])]

    def _work_out(self, start: int, most: int, columns: slice, choosers: range) -> _Worked:
        """Of the whole windows in `most` steps from `start`, the steps that `columns` picks."""
        size = most if self._length is None else min(most, self._length - start)
        steps = range(self._origin + start, self._origin + start + size)[columns]
        before = self.quotas.at(start)
        due = self._due(start, size, before).astype(np.min_scalar_type(self._size))
        # Sorted by partition, all choosers' steps take the same turns: each partition's in order.
        counts = np.bincount(due, minlength=self._size)
        turns_if_sorted = np.arange(size) - np.repeat(counts.cumsum() - counts, counts)
        shape = len(choosers), len(steps)
        drawn, turns = np.empty(shape, due.dtype), np.empty(shape, np.uint16)
        for top in range(0, len(choosers), _CHOOSERS_AT_ONCE):
            rows = slice(top, top + _CHOOSERS_AT_ONCE)
            shuffled = due[self._shuffles(start, size, choosers[rows])]
            counted = np.empty(shuffled.shape, np.uint16)
            np.put_along_axis(counted, shuffled.argsort(kind="stable"), turns_if_sorted, axis=1)
            drawn[rows], turns[rows] = shuffled[:, columns], counted[:, columns]
        return _Worked(steps, choosers, before, drawn, turns)

    def _due(self, start: int, size: int, before: Ints) -> Ints:
        """The partitions of `size` steps from `start`, sorted by name within each window."""
        if size <= self._window:
            return np.repeat(self._sorted, (self.quotas.at(start + size) - before)[self._sorted])
        # Each step goes down the tree, which costs less than the quotas of every small window.
        due = self.quotas.takers(start, size)
        places = np.empty(self._size, np.int64)  # Of each partition among the sorted ones.
        places[self._sorted] = np.arange(len(self._sorted))
        return due[np.lexsort((places[due], np.arange(size) // self._window))]

    def _shuffles(self, start: int, size: int, choosers: range) -> Ints:
        """For each chooser, a permutation of `size` steps that keeps each step in its window."""
        window = self._window
        full, rest = divmod(size, window)
        numbers = start // window + np.arange(full + 1)
        keys = hashed(hashed(self._key, numbers), np.array(choosers)[:, None])  # Choosers, windows
        orders = tables(window, keys[:, :full]).reshape(len(choosers), full * window)
        if full > 1:
            orders += np.arange(full * window) // window * window
        return np.hstack([orders, full * window + tables(rest, keys[:, full])]) if rest else orders


class InTurn:
    """A finite schedule that gives each partition all its `steps` before the next has any."""

    def __init__(self, steps: Sequence[int], origin: int) -> None:
        self._steps = np.array(steps, np.int64)
        self._ends = origin + self._steps.cumsum()

    def counts(self, step: int) -> Ints:
        counts: Ints = np.clip(step - (self._ends - self._steps), 0, self._steps)
        return counts

    def deal(self, steps: range, choosers: range = range(1)) -> Dealt:
        dealt = np.arange(steps.start, min(steps.stop, steps.start + WINDOW, self._ends[-1]))
        drawn = np.searchsorted(self._ends, dealt, "right")
        return Dealt(drawn[None], (dealt - (self._ends - self._steps)[drawn])[None])

    def step_of(self, number: int, turn: int, chooser: int = 0) -> int:
        return int(self._ends[number] - self._steps[number]) + turn


class Debts(NamedTuple):
    """What each partition is `owed`, in parts of ONE step. Overdrawn ones have less than 0.

    Small debts are only noted. From the first that is not small, all phases are `repaying`.
    """

    owed: tuple[int, ...]
    repaying: bool


class Mixing(NamedTuple):
    """How an endless phase deals its steps, from `start` on.

    With `one_chooser`, the whole job draws the same partition at each step. Otherwise `start` is
    the end of a window.
    """

    key: int
    names: Sequence[Name]
    weights: Sequence[int]
    start: int
    window: int
    one_chooser: bool
    debts: Debts | None = None

    def schedule(self) -> Schedule:
        if self.debts is None or not self.debts.repaying:
            # Windows count from the job's step 0, not the phase's. If every change of weights
            # began the count again, a small source would never fall due.
            return Schedule(self.key, self.names, self.weights, window=self.window)
        return Schedule(
            derive_key(self.key, self.start),
            self.names,
            self.weights,
            origin=self.start,
            window=_REPAYING_WINDOW if self.one_chooser else self.window,
            owed=self.debts.owed,
        )

    def owed_at(self, step: int) -> list[int]:
        schedule = self.schedule()
        turns = (schedule.counts(step) - schedule.counts(self.start)).tolist()
        owed = self.debts.owed if self.debts else [0] * len(turns)
        due, total = (step - self.start) * ONE, sum(self.weights) or 1
        return [
            before + due * weight // total - count * ONE
            for before, weight, count in zip(owed, self.weights, turns, strict=True)
        ]

    def debts_after(self, earlier: "Mixing") -> Debts:
        """The debts that these steps take over from the `earlier` ones, which end at `start`."""
        by_name = dict(zip(earlier.names, earlier.owed_at(self.start), strict=True))
        noted = Debts(tuple(by_name.get(name, 0) for name in self.names), repaying=False)
        if earlier.debts is not None and earlier.debts.repaying:
            return noted._replace(repaying=True)
        if self._drawn == earlier._drawn:  # The same schedule goes on, and settles by itself.
            return noted
        unpaid = self._replace(debts=noted).owed_at(window_end(self.start, self.window))
        return noted._replace(repaying=max(map(self._largest, (noted.owed, unpaid))) > _TOLERATED)

    @property
    def _drawn(self) -> dict[Name, int]:
        return {name: w for name, w in zip(self.names, self.weights, strict=True) if w}

    def _largest(self, owed: Sequence[int]) -> int:
        """The largest debt or credit of a partition or a source."""
        by_source = Counter[str]()
        for (source, _), amount in zip(self.names, owed, strict=True):
            by_source[source] += amount
        return max(map(abs, [*owed, *by_source.values()]))
