"""Which partition each step draws on.

Weights give every partition a whole number of the first n steps, for any n. Steps are cut into
windows, and each window is a permutation of the steps that fall due in it. So shares are exact at
every window's end, the order looks random, and no step depends on an earlier window.

A *chooser* is whatever picks partitions by itself: the whole job, one rank or one slot. Each
permutes the windows in its own way. A partition's *turns* count the steps that have drawn on it.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mlindex.order.hashing import Ints, hashed
from mlindex.order.permutation import tables

WINDOW = 1024  # The default, and the largest.
SMALLEST_WINDOW = 16
ONE_STEP = 2**32  # What a partition is owed counts in such parts of a step.

_WEIGHT_BITS = 53
# These bound the memory of a schedule with tens of thousands of choosers.
_CHOOSERS_AT_ONCE = 128
_MOST_KEPT = 1 << 23  # Choosers times steps.

Name: TypeAlias = tuple[str, str]


class Dealt(NamedTuple):
    """Both of shape (choosers, steps): the partition drawn, and how often it was drawn before."""

    drawn: Ints
    turns: Ints


class _Node(NamedTuple):
    """A partition, or two halves that divide the node's steps by their weights."""

    weight: int
    owed: int
    below: "int | tuple[_Node, _Node]"
    rounding: int = 0

    @classmethod
    def over(cls, nodes: Sequence["_Node"]) -> "_Node":
        if len(nodes) == 1:
            return nodes[0]
        middle = len(nodes) // 2
        left, right = cls.over(nodes[:middle]), cls.over(nodes[middle:])
        weight, owed = left.weight + right.weight, left.owed + right.owed
        # Half a step, and what the left half is owed beyond its part of what both are.
        rounding = weight + 2 * (left.owed * weight - owed * left.weight) // ONE_STEP
        return cls(weight, owed, (left, right), rounding)

    def part(self, left: "_Node", steps: int) -> int:
        """How many of this node's first `steps` steps go to its left half."""
        due = (2 * steps * left.weight + self.rounding) // (2 * self.weight)
        return 0 if due < 0 else steps if due > steps else due


class _Kept(NamedTuple):
    """The latest steps that were worked out, in narrow types. Turns count from `before`."""

    steps: range
    choosers: range
    before: Ints
    drawn: NDArray[np.unsignedinteger]
    turns: NDArray[np.uint16]


def integer_weights(shares: Sequence[Fraction] | Sequence[int]) -> list[int]:
    """Weights in proportion to `shares`, whatever their scale. None above 0 is rounded to 0."""
    parts = whole_parts(shares)
    total, weights = sum(parts), []
    for part in parts:
        weight, rest = divmod(part << _WEIGHT_BITS, total or 1)
        weight += 2 * rest + weight % 2 > total  # Ties go to the even number.
        weights.append(max(1, weight) if part else 0)
    return weights


def whole_parts(shares: Sequence[Fraction] | Sequence[int]) -> list[int]:
    """`shares` over a common denominator, as sums of whole numbers are much faster."""
    common = math.lcm(*{share.denominator for share in shares})
    return [share.numerator * (common // share.denominator) for share in shares]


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
        sources = [
            _Node.over([_Node(weights[n], owed[n] if owed else 0, n) for n in numbers])
            for _, numbers in itertools.groupby(self._sorted, lambda n: names[n][0])
        ]
        self._tree = _Node.over(sources) if sources else None
        self._kept: _Kept | None = None

    def quotas(self, steps: int) -> Ints:
        """Each partition's part of the first `steps`. No part ever shrinks as `steps` grows."""
        quotas = [0] * self._size
        pending = [(self._tree, steps)] if self._tree else []
        while pending:
            node, count = pending.pop()
            if isinstance(node.below, int):
                quotas[node.below] = count
            elif count:
                left, right = node.below
                part = node.part(left, count)
                pending += [(left, part), (right, count - part)]
        return np.array(quotas, np.int64)

    def counts(self, step: int, chooser: int = 0) -> Ints:
        """How often each partition is drawn before `step`."""
        into = (step - self._origin) % self._window
        start, choosers = step - self._origin - into, range(chooser, chooser + 1)
        if not into or self._tree is None:
            return self.quotas(step - self._origin)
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

    def windows_over(self, steps: range) -> range:
        """The first steps of the windows that hold `steps`."""
        first = steps.start - (steps.start - self._origin) % self._window
        return range(first, steps.stop, self._window)

    def _work_out(self, start: int, most: int, columns: slice, choosers: range) -> _Kept:
        """Of the whole windows in `most` steps from `start`, the steps that `columns` picks."""
        size = most if self._length is None else min(most, self._length - start)
        steps = range(self._origin + start, self._origin + start + size)[columns]
        before = self.quotas(start)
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
        return _Kept(steps, choosers, before, drawn, turns)

    def _due(self, start: int, size: int, before: Ints) -> Ints:
        """The partitions of `size` steps from `start`, sorted by name within each window."""
        if size <= self._window:
            return np.repeat(self._sorted, (self.quotas(start + size) - before)[self._sorted])
        # Each step goes down the tree, which costs less than the quotas of every small window.
        due = [0] * size
        pending = [(self._tree, start, list(range(size)))] if self._tree else []
        while pending:
            node, count, steps = pending.pop()
            if isinstance(node.below, int):
                for step in steps:
                    due[step] = node.below
            elif steps:
                left, right = node.below
                parts = [node.part(left, count + n) for n in range(len(steps) + 1)]
                halves: tuple[list[int], list[int]] = [], []
                for step, (part, following) in zip(steps, itertools.pairwise(parts), strict=True):
                    halves[part == following].append(step)
                pending += [(left, parts[0], halves[0]), (right, count - parts[0], halves[1])]
        places = np.empty(self._size, np.int64)  # Of each partition among the sorted ones.
        places[self._sorted] = np.arange(len(self._sorted))
        return np.array(due)[np.lexsort((places[due], np.arange(size) // self._window))]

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

    def windows_over(self, steps: range) -> range:
        """Nothing is shuffled here, so any stretch of steps serves as a window."""
        return range(steps.start, steps.stop, WINDOW)
