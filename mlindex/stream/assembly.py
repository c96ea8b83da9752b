"""Putting a planned chunk together from its gathered pieces."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import int_array, inverse
from mlindex.index.records import SEED
from mlindex.order.hashing import Ints, derive_key, hashed
from mlindex.stream.blocks import BlockCache
from mlindex.stream.chunk import Chunk, steps_of
from mlindex.stream.gather import Pieces
from mlindex.stream.plans import Plan
from mlindex.stream.runs import EMPTY, PRESENT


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
        by_part = np.split(origins.argsort(kind="stable"), np.bincount(origins).cumsum()[:-1])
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
    in_order = inverse(draws.origins.argsort(kind="stable"))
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
