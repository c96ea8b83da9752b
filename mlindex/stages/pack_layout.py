"""Which tokens go where in packs: arithmetic on the lengths of documents, and nothing else."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.index.arrays import int_array

Ints = NDArray[np.int64]


class Packs(NamedTuple):
    """Pieces of documents in the order that they are stored.

    Piece i is `lengths[i]` tokens from place `starts[i]` of the documents, laid end to end. Pack k
    holds the pieces from `offsets[k]` to `offsets[k + 1]`.
    """

    starts: Ints
    lengths: Ints
    offsets: Ints

    def split(self, count: int) -> Iterator["Packs"]:
        """The same packs, `count` at a time."""
        for first in range(0, len(self.offsets) - 1, count):
            offsets = self.offsets[first : first + count + 1]
            pieces = slice(offsets[0], offsets[-1])
            yield Packs(self.starts[pieces], self.lengths[pieces], offsets - offsets[0])

    def slots(self, length: int) -> pa.Array:
        """For each slot of the packs in turn, its token's place plus 1, or 0 for padding."""
        before = np.concatenate([[0], np.cumsum(self.lengths)])
        places = np.repeat(self.starts - before[:-1], self.lengths)
        places += np.arange(1, len(places) + 1)
        filled = np.arange(length) < np.diff(before[self.offsets])[:, None]
        slots = np.zeros(filled.shape, np.int64)
        slots[filled] = places
        return int_array(slots.ravel())

    def listed(self, values: pa.Array) -> pa.Array:
        """A value for each piece, as a list for each pack."""
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), values)


def cut(lengths: Ints, start: int, stop: int, length: int) -> Packs:
    """Tokens `start` to `stop`, cut every `length`. Only the last pack may have room left."""
    ends = np.cumsum(lengths)
    edges = np.append(np.arange(start, stop, length), stop)
    cuts = np.union1d(edges, ends[(start < ends) & (ends < stop)])
    return Packs(cuts[:-1], np.diff(cuts), np.searchsorted(cuts, edges))


def fit(lengths: Ints, start: int, stop: int, length: int) -> Packs:
    """The documents that begin from token `start` to `stop`, whole, by best fit decreasing."""
    starts = np.cumsum(lengths) - lengths
    chosen = (start <= starts) & (starts < stop)
    starts, lengths = starts[chosen], lengths[chosen]
    longest_first = np.argsort(-lengths, kind="stable")
    # A pack goes by the number of the document that opened it. Stored in that order, packs are as
    # well mixed as the documents were, and not sorted by their longest.
    packs = np.empty(len(lengths), np.int64)
    packs[longest_first] = _best_fit(longest_first.tolist(), lengths.tolist(), length)
    order = np.argsort(packs, kind="stable")
    firsts = np.flatnonzero(np.diff(packs[order], prepend=-1))
    return Packs(starts[order], lengths[order], np.append(firsts, len(order)))


def _best_fit(documents: list[int], lengths: list[int], length: int) -> list[int]:
    """For each document in turn, the pack with the least room that holds it, or a new one."""
    rooms: list[tuple[int, int]] = []  # (tokens free, pack), ascending.
    chosen = []
    for document in documents:
        size = lengths[document]
        place = bisect_left(rooms, (size, 0))
        room, pack = rooms.pop(place) if place < len(rooms) else (length, document)
        if room > size:
            insort(rooms, (room - size, pack))
        chosen.append(pack)
    return chosen
