"""Which partition each step draws on.

Weights give every partition a whole number of the first n steps, for any n. Steps are cut into
windows, and each window is a permutation of the steps that fall due in it. So shares are exact at
every window's end, the order looks random, and no step depends on an earlier window.
"""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from mlindex.order.hashing import Ints, hashed
from mlindex.order.permutation import tables

WINDOW = 1024

_WEIGHT_BITS = 53


class _Split(NamedTuple):
    weight: int
    below: "int | tuple[_Split, _Split]"  # A partition's number, or two halves.


class Window(NamedTuple):
    """Both of shape (streams, steps): the partition drawn, and how often it was drawn before."""

    drawn: Ints
    turns: Ints


Name: TypeAlias = tuple[str, str]


def integer_weights(shares: Sequence[Fraction]) -> list[int]:
    """Weights in proportion to `shares`, whatever their scale. None above 0 is rounded to 0."""
    total = sum(shares)
    return [max(1, round(share / total * 2**_WEIGHT_BITS)) if share else 0 for share in shares]


def window_end(step: int) -> int:
    """The first boundary between windows at or after `step`."""
    return -(-step // WINDOW) * WINDOW


class Schedule:
    """Deals steps to partitions, given each one's (source, bucket) name and weight.

    The result depends on neither their order nor those of weight 0. A schedule with a `length`
    has that many steps. Each *stream* of a schedule permutes the windows in its own way.
    """

    def __init__(
        self, key: int, names: Sequence[Name], weights: Sequence[int], length: int | None = None
    ) -> None:
        self._key, self._size, self._length = key, len(weights), length
        self._sorted = sorted((n for n, w in enumerate(weights) if w), key=names.__getitem__)
        by_source = itertools.groupby(self._sorted, lambda n: names[n][0])
        self._tree = _balanced(
            [_balanced([_Split(weights[n], n) for n in ns]) for _, ns in by_source]
        )
        self._latest: tuple[int, range, Window] | None = None

    def quotas(self, steps: int) -> Ints:
        """Each partition's part of `steps`. No part ever shrinks as `steps` grows."""
        quotas = np.zeros(self._size, np.int64)
        pending = [(self._tree, steps)]
        while pending:
            (weight, below), count = pending.pop()
            if isinstance(below, int):
                quotas[below] = count
            else:
                left = (2 * count * below[0].weight + weight) // (2 * weight)
                pending += [(below[0], left), (below[1], count - left)]
        return quotas

    def counts(self, step: int, stream: int = 0) -> Ints:
        """How often each partition is drawn before `step`."""
        number, offset = divmod(step, WINDOW)
        counts = self.quotas(step - offset)
        if offset:
            drawn = self.window(number, range(stream, stream + 1)).drawn[0, :offset]
            counts += np.bincount(drawn, minlength=self._size)
        return counts

    def window(self, number: int, streams: range = range(1)) -> Window:
        latest = self._latest
        if latest is None or latest[:2] != (number, streams):
            latest = self._latest = (number, streams, self._window(number, streams))
        return latest[2]

    def _window(self, number: int, streams: range) -> Window:
        start = number * WINDOW
        size = WINDOW if self._length is None else min(WINDOW, self._length - start)
        before = self.quotas(start)
        due = self.quotas(start + size) - before
        keys = hashed(hashed(self._key, number), np.arange(streams.start, streams.stop))
        drawn = np.repeat(self._sorted, due[self._sorted])[tables(size, keys)]
        # Sorted by partition, every stream's steps take the same turns: each partition's in order.
        turns_if_sorted = np.arange(size) + np.repeat(before - (due.cumsum() - due), due)
        by_partition = drawn.astype(np.min_scalar_type(self._size)).argsort(kind="stable")
        turns = np.empty_like(drawn)
        np.put_along_axis(turns, by_partition, turns_if_sorted, axis=1)
        return Window(drawn, turns)


class InTurn:
    """A finite schedule that gives each partition all its `steps` before the next has any."""

    def __init__(self, steps: Sequence[int]) -> None:
        self._steps = np.array(steps, np.int64)
        self._ends = self._steps.cumsum()

    def counts(self, step: int) -> Ints:
        counts: Ints = np.clip(step - (self._ends - self._steps), 0, self._steps)
        return counts

    def window(self, number: int, streams: range = range(1)) -> Window:
        steps = np.arange(number * WINDOW, min((number + 1) * WINDOW, self._ends[-1]))
        drawn = np.searchsorted(self._ends, steps, "right")
        return Window(drawn[None], (steps - (self._ends - self._steps)[drawn])[None])


def _balanced(splits: Sequence[_Split]) -> _Split:
    if len(splits) == 1:
        return splits[0]
    middle = len(splits) // 2
    left, right = _balanced(splits[:middle]), _balanced(splits[middle:])
    return _Split(left.weight + right.weight, (left, right))
