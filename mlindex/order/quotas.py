"""Dividing any number of steps, or of records, among takers in proportion to their weights.

The takers are the leaves of a tree, and each node divides its count between its two halves. So a
taker's *quota* of the first n needs no earlier one, and never shrinks as n grows.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from mlindex.order.hashing import Ints

ONE = 2**32  # What a taker is owed counts in such parts of a step or record.

_WEIGHT_BITS = 53

Name: TypeAlias = tuple[str, str]


class _Split(NamedTuple):
    """A taker, or two halves that divide a count by their weights."""

    weight: int
    owed: int
    below: "int | tuple[_Split, _Split]"
    rounding: int = 0

    @classmethod
    def between(cls, left: "_Split", right: "_Split") -> "_Split":
        weight, owed = left.weight + right.weight, left.owed + right.owed
        # A half, and what the left side is owed beyond its part of what both are.
        rounding = weight + 2 * (left.owed * weight - owed * left.weight) // ONE
        return cls(weight, owed, (left, right), rounding)

    @classmethod
    def over(cls, splits: Sequence["_Split"]) -> "_Split":
        if len(splits) == 1:
            return splits[0]
        middle = len(splits) // 2
        return cls.between(cls.over(splits[:middle]), cls.over(splits[middle:]))

    def part(self, left: "_Split", count: int) -> int:
        """How many of the first `count` go to the left half."""
        due = (2 * count * left.weight + self.rounding) // (2 * self.weight)
        return 0 if due < 0 else count if due > count else due

    def parts(self, left: "_Split", counts: Ints) -> Ints:
        """`part` of many ascending counts, whose products with a weight do not fit in 64 bits.

        Floats give a guess. What it leaves over is small, so products that wrap around give that
        exactly.
        """
        first, more, whole = int(counts[0]), counts - counts[0], 2 * self.weight
        before, rest = divmod(2 * first * left.weight + self.rounding, whole)
        guess = (more * (left.weight / self.weight)).astype(np.int64)
        due = before + guess + (more * (2 * left.weight) - guess * whole + rest) // whole
        parts: Ints = np.minimum(np.maximum(due, 0), counts)
        return parts

    def count_for(self, half: "_Split", part: int) -> int:
        """The smallest count of which `half` gets `part`, which is at least 1."""
        assert not isinstance(self.below, int)
        if half is self.below[0]:
            count = -((self.rounding - 2 * part * self.weight) // (2 * half.weight))
        else:
            count = (self.rounding + 2 * (part - 1) * self.weight) // (2 * half.weight) + 1
        return max(part, count)


class Quotas:
    """The quotas of `size` takers. Those of weight 0 get nothing, and those `owed` come first."""

    def __init__(self, size: int, tree: _Split | None) -> None:
        self._size, self._tree = size, tree

    @classmethod
    def by_name(
        cls, names: Sequence[Name], weights: Sequence[int], owed: Sequence[int]
    ) -> "Quotas":
        """A balanced tree of sources, each with a balanced tree of its buckets."""
        numbers = sorted((n for n, weight in enumerate(weights) if weight), key=names.__getitem__)
        sources = [
            _Split.over([_Split(weights[n], owed[n] if owed else 0, n) for n in own])
            for _, own in itertools.groupby(numbers, lambda n: names[n][0])
        ]
        return cls(len(weights), _Split.over(sources) if sources else None)

    @classmethod
    def by_weight(
        cls, weights: Sequence[int], owed: Sequence[int], ties: Sequence[int]
    ) -> "Quotas":
        """Huffman's tree, in which distinct `ties` order equal weights. None may be 0.

        A node's rounding reaches a taker only in proportion to the taker's part of the node. That
        part falls fast on the way up this tree, so no quota is ever off by 2.
        """
        heap = [(w, ties[n], _Split(w, owed[n], n)) for n, w in enumerate(weights)]
        heapq.heapify(heap)
        while len(heap) > 1:
            (_, tie, left), (_, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (left.weight + right.weight, tie, _Split.between(left, right)))
        return cls(len(weights), heap[0][2] if heap else None)

    def at(self, count: int) -> Ints:
        """Each taker's part of the first `count`."""
        quotas = [0] * self._size
        pending = [(self._tree, count)] if self._tree else []
        while pending:
            split, count = pending.pop()
            if isinstance(split.below, int):
                quotas[split.below] = count
            elif count:
                left, right = split.below
                part = split.part(left, count)
                pending += [(left, part), (right, count - part)]
        return np.array(quotas, np.int64)

    def along(self, counts: Ints) -> Ints:
        """The quotas `at` each of `counts`, of shape (counts, takers)."""
        quotas = np.zeros((len(counts), self._size), np.int64)
        pending = [(self._tree, counts)] if self._tree else []
        while pending:
            split, counts = pending.pop()
            if isinstance(split.below, int):
                quotas[:, split.below] = counts
            else:
                left, right = split.below
                parts = split.parts(left, counts)
                pending += [(left, parts), (right, counts - parts)]
        return quotas

    def takers(self, start: int, size: int) -> Ints:
        """Who gets each of the `size` that follow the first `start`."""
        takers = [0] * size
        pending = [(self._tree, start, list(range(size)))] if self._tree else []
        while pending:
            split, count, places = pending.pop()
            if isinstance(split.below, int):
                for place in places:
                    takers[place] = split.below
            elif places:
                left, right = split.below
                parts = [split.part(left, count + n) for n in range(len(places) + 1)]
                halves: tuple[list[int], list[int]] = [], []
                for place, (part, following) in zip(places, itertools.pairwise(parts), strict=True):
                    halves[part == following].append(place)
                pending += [(left, parts[0], halves[0]), (right, count - parts[0], halves[1])]
        return np.array(takers, np.int64)

    def count_for(self, taker: int, quota: int) -> int:
        """The smallest count of which `taker` gets `quota`, which is at least 1."""
        for split, half in self._paths[taker]:
            quota = split.count_for(half, quota)
        return quota

    @cached_property
    def _paths(self) -> dict[int, list[tuple[_Split, _Split]]]:
        """From each taker up to the root, each split with the half that the taker is in."""
        paths = {}
        pending = [(self._tree, list[tuple[_Split, _Split]]())] if self._tree else []
        while pending:
            split, path = pending.pop()
            if isinstance(split.below, int):
                paths[split.below] = path
            else:
                pending += [(half, [(split, half), *path]) for half in split.below]
        return paths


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
