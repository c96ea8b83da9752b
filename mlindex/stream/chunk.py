"""A chunk: many steps' records, put together from their pieces and then cut into batches."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import int_array, inverse, join, take
from mlindex.index.packs import as_rows, with_positions
from mlindex.index.records import PADDING, SEED, Record
from mlindex.order.hashing import Ints, derive_key, hashed
from mlindex.order.lanes import ascending
from mlindex.stream.blocks import BlockCache
from mlindex.stream.formats import ColumnCutter, tensor_schema
from mlindex.stream.gather import Pieces, Plan
from mlindex.stream.partition import Partition
from mlindex.stream.runs import EMPTY, PRESENT

# Dicts are made this many at a time: enough to spread the cost of a call, and still well under a
# millisecond of waiting.
_DICTS_AT_ONCE = 512
_TOKENS_AT_ONCE = 1 << 14


class ChunkStep(NamedTuple):
    """`origin` is the part of its first record. If it is `mixed`, others come from other parts."""

    size: int
    origin: int
    mixed: bool
    padded: bool


@dataclass(frozen=True)
class Chunk:
    """Records in parts: `parts[i]` holds some of `partitions[i]`, in the order of their use.

    Counted through all `steps`, record j is the next one of `parts[origins[j]]`.
    """

    steps: Sequence[ChunkStep]
    origins: Ints
    partitions: Sequence[Partition]
    parts: Sequence[pa.RecordBatch]
    seq_len: int | None = None  # The length of the rows that packs have been cut into.

    def batches(
        self, record_format: str, seq_len: int | None, *, mixed: bool, may_pad: bool
    ) -> Iterator[Any]:
        """One batch for each step. With `mixed`, a step may draw on several partitions."""
        rows = self._in_rows(seq_len)
        if record_format == "dict":
            return rows._dicts()
        return rows._columns(record_format, mixed, may_pad)

    def _in_rows(self, seq_len: int | None) -> "Chunk":
        """This chunk with a record for each row of a pack."""
        fields = [partition.maker.packs for partition in self.partitions]
        parts = [
            as_rows(part, packs, seq_len or packs.length) if packs else part
            for part, packs in zip(self.parts, fields, strict=True)
        ]
        if seq_len is None:
            return replace(self, parts=parts)
        by_part = np.array([packs.length // seq_len if packs else 1 for packs in fields])
        rows_each = by_part[self.origins]
        sizes = np.add.reduceat(rows_each, np.cumsum([0, *(s.size for s in self.steps[:-1])]))
        origins = self.origins.repeat(rows_each)
        steps = steps_of(sizes.tolist(), origins, {n for n, s in enumerate(self.steps) if s.padded})
        return Chunk(steps, origins, self.partitions, parts, seq_len)

    def _length(self, number: int) -> int:
        """The tokens in a row of that part, or 0 if it does not hold packs."""
        packs = self.partitions[number].maker.packs
        return (self.seq_len or packs.length) if packs else 0

    def _dicts(self) -> Iterator[list[Record]]:
        streams = [itertools.chain.from_iterable(self._slabs(n)) for n in range(len(self.parts))]
        start = 0
        for size, origin, mixed, padded in self.steps:
            if mixed:
                records = [
                    next(streams[part]) for part in self.origins[start : start + size].tolist()
                ]
            else:
                records = list(itertools.islice(streams[origin], size))
            start += size
            for record in records if padded else ():
                record[PADDING] = True
            yield records

    def _slabs(self, number: int) -> Iterator[list[Record]]:
        part, maker = self.parts[number], self.partitions[number].maker
        length = self._length(number)
        count = max(1, _TOKENS_AT_ONCE // length) if length else _DICTS_AT_ONCE
        for start in range(0, part.num_rows, count):
            yield maker.dicts(with_positions(part.slice(start, count), length))

    def _columns(self, record_format: str, mixed: bool, may_pad: bool) -> Iterator[Any]:
        # Parts that can share a step are put in order together, so that each step is a slice.
        keys: list[object] = [
            partition.meta.bucket if mixed else partition for partition in self.partitions
        ]
        groups = defaultdict[object, list[int]](list)
        for number, key in enumerate(keys):
            groups[key].append(number)
        cutters: dict[object, Callable[[int, int, bool], Any]] = {}
        for key, numbers in groups.items():
            maker, length = self.partitions[numbers[0]].maker, self._length(numbers[0])
            records = self._in_order(numbers)
            if record_format == "arrow":
                cutters[key] = partial(_cut_arrow, records, length)
            else:
                cutters[key] = ColumnCutter(maker, records, length, may_pad=may_pad).cut
        used = dict.fromkeys(groups, 0)
        for size, origin, _, padded in self.steps:
            key = keys[origin]
            used[key] += size
            yield cutters[key](used[key] - size, used[key], padded)

    def _in_order(self, numbers: Sequence[int]) -> pa.RecordBatch:
        """The records of those parts, in the order of their use."""
        parts = [self.partitions[number].maker.arrow(self.parts[number]) for number in numbers]
        if len(parts) == 1:
            return parts[0]
        parts = [part.select(parts[0].schema.names) for part in parts]
        if any(part.schema != parts[0].schema for part in parts):  # Token ids of several widths.
            schema = tensor_schema(self.partitions[numbers[0]].maker, parts[0].schema)
            parts = [part.cast(schema) for part in parts]
        origins = self.origins
        if len(numbers) < len(self.parts):
            origins = origins[np.isin(origins, numbers)]
        return take(join(parts), inverse(ascending(origins)))


def steps_of(sizes: Sequence[int], origins: Ints, padded: set[int]) -> list[ChunkStep]:
    starts = np.cumsum([0, *sizes[:-1]])
    mixed = np.minimum.reduceat(origins, starts) != np.maximum.reduceat(origins, starts)
    are_padded = map(padded.__contains__, range(len(sizes)))
    return list(map(ChunkStep, sizes, origins[starts].tolist(), mixed.tolist(), are_padded))


def _cut_arrow(
    records: pa.RecordBatch, length: int, start: int, stop: int, padded: bool
) -> pa.RecordBatch:
    # A copy, as a slice would take all of the chunk along when it is pickled or kept.
    batch = with_positions(pa.concat_batches([records.slice(start, stop - start)]), length)
    return batch.append_column(PADDING, pa.array([True] * len(batch))) if padded else batch


class _FilledSlots(NamedTuple):
    """For each slot of some steps: its gather's number, its hole, and its seed if one is wanted."""

    origins: Ints
    holes: Ints
    seeds: Ints | None

    def at(self, which: slice | Ints) -> "_FilledSlots":
        seeds = None if self.seeds is None else self.seeds[which]
        return _FilledSlots(self.origins[which], self.holes[which], seeds)


def full_chunk(plan: Plan, pieces: Sequence[Pieces]) -> Chunk:
    """The chunk of a plan whose `pieces` have no holes."""
    parts = [each.copied() for each in pieces]
    if seeds := _seeds(plan):
        parts = list(map(_with_seeds, parts, seeds))
    draws, partitions = plan.draws, [gather.partition for gather in plan.gathers]
    steps = steps_of(draws.sizes, draws.origins, draws.padded)
    return Chunk(steps, draws.origins, partitions, parts)


def mended_chunks(
    plan: Plan, pieces: Sequence[Pieces], blocks: BlockCache, chunk_bytes: int
) -> Iterator[Chunk]:
    """The plan's steps without their empty slots, and with the records that were yet to be read.

    Those records are large, so the steps come in as many chunks as keep each near `chunk_bytes`.
    """
    partitions, present = [g.partition for g in plan.gathers], [p.copied() for p in pieces]
    slots, sizes, padded = _filled_slots(plan, pieces)
    bounds = np.concatenate([[0], sizes.cumsum()])
    nbytes, unread = np.zeros_like(slots.holes), slots.holes != PRESENT
    for number in np.unique(slots.origins[unread]):
        own = unread & (slots.origins == number)
        nbytes[own] = blocks.sizes(partitions[number], slots.holes[own])
    for first, stop in _stretches(np.add.reduceat(nbytes, bounds[:-1]), chunk_bytes):
        some = slots.at(slice(bounds[first], bounds[stop]))
        # Each gather gives up to two parts: the records that are present, and those read now.
        labels, origins = np.unique(2 * some.origins + (some.holes != PRESENT), return_inverse=True)
        by_part = np.split(ascending(origins), np.bincount(origins).cumsum()[:-1])
        parts = []
        for label, own in zip(labels.tolist(), by_part, strict=True):
            number, is_unread = divmod(label, 2)
            if is_unread:
                part = blocks.records(partitions[number], some.holes[own])
            else:
                part, present[number] = present[number][: len(own)], present[number][len(own) :]
            parts.append(part if some.seeds is None else _with_seeds(part, some.seeds[own]))
        steps = steps_of(sizes[first:stop].tolist(), origins, {step - first for step in padded})
        yield Chunk(steps, origins, [partitions[label // 2] for label in labels], parts)


def _filled_slots(plan: Plan, pieces: Sequence[Pieces]) -> tuple[_FilledSlots, Ints, set[int]]:
    """The slots that are not empty, each step's number of them, and the steps that are padding."""
    draws, seeds = plan.draws, _seeds(plan)
    in_order = inverse(ascending(draws.origins))
    by_gather = [
        np.full(gather.slots, PRESENT) if each.holes is None else each.holes
        for gather, each in zip(plan.gathers, pieces, strict=True)
    ]
    holes = np.concatenate(by_gather)[in_order]
    starts = np.cumsum([0, *draws.sizes[:-1]])
    sizes = np.add.reduceat(holes != EMPTY, starts, dtype=np.int64)
    bare = np.flatnonzero(sizes == 0).tolist()
    for step in bare:
        # Its first slot repeats a record of the partition's first run, which is one read for all.
        meta = plan.gathers[draws.origins[starts[step]]].partition.meta
        holes[starts[step]] = (plan.start + step) % min(meta.rows, meta.run_rows)
        sizes[step] = 1
    slots = _FilledSlots(draws.origins, holes, np.concatenate(seeds)[in_order] if seeds else None)
    return slots.at(np.flatnonzero(holes != EMPTY)), sizes, {*draws.padded, *bare}


def _stretches(step_bytes: Ints, most: int) -> Iterator[tuple[int, int]]:
    """Steps from a first to a stop, which begin within `most` bytes of each other."""
    numbers = (step_bytes.cumsum() - step_bytes) // max(1, most)
    return itertools.pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)])


def _seeds(plan: Plan) -> list[Ints] | None:
    """The `__seed__` of each gather's slots, if the records have one.

    It follows from the row as its pass counts it, so an update changes no seed of that pass. It has
    32 bits, which is the most that `numpy.random.seed` takes.
    """
    if not plan.gathers[0].partition.maker.with_seed:
        return None
    seeds = []
    for drawn in plan.draws.by_track:
        key = derive_key(plan.draws.phase.rules.seed, "seeds", *drawn.track.name)
        rows = drawn.order.rows_at(drawn.passes, drawn.positions)
        seeds.append((hashed(hashed(key, drawn.passes), rows) >> np.uint64(32)).astype(np.int64))
    return seeds


def _with_seeds(records: pa.RecordBatch, seeds: Ints) -> pa.RecordBatch:
    return records.append_column(SEED, int_array(seeds))
