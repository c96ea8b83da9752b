"""A chunk: many steps' records, gathered, and how they are cut into batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import join, take
from mlindex.index.records import PADDING, Record
from mlindex.order.draws import Draws
from mlindex.stream.partition import Partition

# Dicts are made this many at a time: enough to spread the cost of a call, and still well under a
# millisecond of waiting.
_DICTS_AT_ONCE = 512


class Step(NamedTuple):
    """`origin` is the pick that all `size` records come from, or else each record's pick."""

    size: int
    origin: int | list[int]
    padded: bool


@dataclass(frozen=True)
class Chunk:
    """`batches[i]` holds the records of pick i, which are from `partitions[i]`."""

    steps: Sequence[Step]
    partitions: Sequence[Partition]
    batches: Sequence[pa.RecordBatch]

    def dicts(self) -> Iterator[list[Record]]:
        streams = [
            itertools.chain.from_iterable(_slabs(batch, partition.maker.dicts))
            for partition, batch in zip(self.partitions, self.batches, strict=True)
        ]
        for size, origin, padded in self.steps:
            if isinstance(origin, int):
                records = list(itertools.islice(streams[origin], size))
            else:
                records = [next(streams[pick]) for pick in origin]
            if padded:
                records[0][PADDING] = True
            yield records

    def arrow(self) -> Iterator[pa.RecordBatch]:
        whole = [
            p.maker.arrow(batch) for p, batch in zip(self.partitions, self.batches, strict=True)
        ]
        used = [0] * len(whole)

        def following(pick: int, size: int) -> pa.RecordBatch:
            used[pick] += size
            return whole[pick].slice(used[pick] - size, size)

        for size, origin, padded in self.steps:
            if isinstance(origin, int):
                # A copy, as a slice would take all of the chunk along when it is pickled or kept.
                batch = pa.concat_batches([following(origin, size)])
            else:
                picks, sizes = np.unique(origin, return_counts=True)
                by_pick = join(list(map(following, picks.tolist(), sizes.tolist())))
                batch = take(by_pick, np.argsort(origin, kind="stable").argsort())
            yield batch.append_column(PADDING, pa.array([True])) if padded else batch


def steps_of(draws: Draws) -> list[Step]:
    starts = np.cumsum([0, *draws.sizes[:-1]])
    lowest = np.minimum.reduceat(draws.origins, starts).tolist()
    highest = np.maximum.reduceat(draws.origins, starts).tolist()
    return [
        Step(size, low if low == high else draws.origins[start:][:size].tolist(), n in draws.padded)
        for n, (size, start, low, high) in enumerate(
            zip(draws.sizes, starts.tolist(), lowest, highest, strict=True)
        )
    ]


def _slabs(
    batch: pa.RecordBatch, convert: Callable[[pa.RecordBatch], list[Record]]
) -> Iterator[list[Record]]:
    for start in range(0, batch.num_rows, _DICTS_AT_ONCE):
        yield convert(batch.slice(start, _DICTS_AT_ONCE))
