"""A chunk: many steps' records, gathered, and how they are cut into batches."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import inverse, join, take
from mlindex.index.records import PADDING, Record
from mlindex.order.hashing import Ints
from mlindex.stream.formats import ColumnCutter, tensor_schema
from mlindex.stream.partition import Partition

# Dicts are made this many at a time: enough to spread the cost of a call, and still well under a
# millisecond of waiting.
_DICTS_AT_ONCE = 512


class Step(NamedTuple):
    """`origin` is the part that all `size` records come from, or else each record's part."""

    size: int
    origin: int | list[int]
    padded: bool


@dataclass(frozen=True)
class Chunk:
    """Records in parts: `parts[i]` holds some of `partitions[i]`, in the order of their use.

    Counted through all `steps`, record j is the next one of `parts[origins[j]]`.
    """

    steps: Sequence[Step]
    origins: Ints
    partitions: Sequence[Partition]
    parts: Sequence[pa.RecordBatch]

    def batches(self, record_format: str, *, mixed: bool, may_pad: bool) -> Iterator[Any]:
        """One batch for each step. With `mixed`, a step may draw on several partitions."""
        if record_format == "dict":
            return self._dicts()
        return self._columns(record_format, mixed, may_pad)

    def _dicts(self) -> Iterator[list[Record]]:
        streams = [
            itertools.chain.from_iterable(_slabs(part, partition.maker.dicts))
            for partition, part in zip(self.partitions, self.parts, strict=True)
        ]
        for size, origin, padded in self.steps:
            if isinstance(origin, int):
                records = list(itertools.islice(streams[origin], size))
            else:
                records = [next(streams[part]) for part in origin]
            if padded:
                records[0][PADDING] = True
            yield records

    def _columns(self, record_format: str, mixed: bool, may_pad: bool) -> Iterator[Any]:
        # Parts that can share a step are put in order together, so that each step is a slice.
        keys = [None if mixed else partition for partition in self.partitions]
        groups = defaultdict[Partition | None, list[int]](list)
        for number, key in enumerate(keys):
            groups[key].append(number)
        cutters: dict[Partition | None, Callable[[int, int, bool], Any]] = {}
        for key, numbers in groups.items():
            maker, records = self.partitions[numbers[0]].maker, self._in_order(numbers)
            if record_format == "arrow":
                cutters[key] = partial(_cut_arrow, records)
            else:
                tensors = record_format == "torch"
                cutters[key] = ColumnCutter(maker, records, tensors=tensors, may_pad=may_pad).cut
        used = dict.fromkeys(groups, 0)
        for size, origin, padded in self.steps:
            key = keys[origin if isinstance(origin, int) else origin[0]]
            used[key] += size
            yield cutters[key](used[key] - size, used[key], padded)

    def _in_order(self, numbers: Sequence[int]) -> pa.RecordBatch:
        """The records of those parts, in the order of their use."""
        parts = [self.partitions[n].maker.arrow(self.parts[n]) for n in numbers]
        if len(parts) == 1:
            return parts[0]
        parts = [part.select(parts[0].schema.names) for part in parts]
        if any(part.schema != parts[0].schema for part in parts):  # Token ids of several widths.
            schema = tensor_schema(self.partitions[numbers[0]].maker, parts[0].schema)
            parts = [part.cast(schema) for part in parts]
        origins = self.origins[np.isin(self.origins, numbers)]
        return take(join(parts), inverse(origins.argsort(kind="stable")))


def steps_of(sizes: Sequence[int], origins: Ints, padded: set[int]) -> list[Step]:
    starts = np.cumsum([0, *sizes[:-1]])
    lowest = np.minimum.reduceat(origins, starts).tolist()
    highest = np.maximum.reduceat(origins, starts).tolist()
    return [
        Step(size, low if low == high else origins[start:][:size].tolist(), n in padded)
        for n, (size, start, low, high) in enumerate(
            zip(sizes, starts.tolist(), lowest, highest, strict=True)
        )
    ]


def _cut_arrow(records: pa.RecordBatch, start: int, stop: int, padded: bool) -> pa.RecordBatch:
    # A copy, as a slice would take all of the chunk along when it is pickled or kept.
    batch = pa.concat_batches([records.slice(start, stop - start)])
    return batch.append_column(PADDING, pa.array([True])) if padded else batch


def _slabs(
    batch: pa.RecordBatch, convert: Callable[[pa.RecordBatch], list[Record]]
) -> Iterator[list[Record]]:
    for start in range(0, batch.num_rows, _DICTS_AT_ONCE):
        yield convert(batch.slice(start, _DICTS_AT_ONCE))
