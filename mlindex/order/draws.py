"""What one rank draws in a stretch of steps, worked out for thousands of records at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlindex.order.hashing import Ints
from mlindex.order.lanes import divide, slot_offsets
from mlindex.order.passes import PassOrder
from mlindex.order.phase import Cursor, Phase, Track
from mlindex.order.timeline import Timeline


class Share(NamedTuple):
    """A rank among `num_replicas`."""

    rank: int = 0
    num_replicas: int = 1

    def slots(self, batch: int) -> range:
        size = batch // self.num_replicas
        return range(self.rank * size, (self.rank + 1) * size)


class TrackDraws(NamedTuple):
    """Records of one track, as they are handed out. It has two of these if its order changes."""

    track: Track
    order: PassOrder
    passes: Ints
    positions: Ints


class Draws(NamedTuple):
    """Consecutive steps of one phase, whose records are counted one step after another.

    Step i has `sizes[i]` records, and record j is the next one of `by_track[origins[j]]`. The lone
    record of a step in `padded` repeats another rank's.
    """

    phase: Phase
    sizes: list[int]
    origins: Ints
    by_track: list[TrackDraws]
    padded: set[int]


def draw(timeline: Timeline, start: int, most: int, share: Share) -> Draws:
    """From 1 to `most` steps from `start`. They end early with their window, epoch or phase."""
    phase, phase_end = timeline.phase_at(start)
    schedule = timeline.schedule_at(start)
    steps = range(start, start + most if phase_end is None else min(start + most, phase_end))
    padded: set[int] = set()
    # From here on `drawn`, `turns` and `slots` have an element for each record.
    if phase.rules.mix == "record":
        own = share.slots(phase.tracks[0].batch)
        drawn, turns = (part.T.ravel() for part in schedule.deal(steps, own))
        sizes = [len(own)] * (len(drawn) // len(own))
        slots = np.tile(np.arange(own.start, own.stop), len(sizes))
    else:
        chooser = share.rank if phase.rules.mix == "rank" else 0
        drawn, turns = (part[0] for part in schedule.deal(steps, range(chooser, chooser + 1)))
        dealt = list(_own_slots(phase, schedule.cursors, drawn.tolist(), turns.tolist(), share))
        padded = {step for step, (_, padding) in enumerate(dealt) if padding}
        sizes = [len(step_slots) for step_slots, _ in dealt]
        slots = np.concatenate([step_slots for step_slots, _ in dealt])
        drawn, turns = drawn.repeat(sizes), turns.repeat(sizes)
    by_track: list[TrackDraws] = []
    origins = np.empty_like(drawn)
    for number, records in _grouped(drawn):
        track, cursor = phase.tracks[number], schedule.cursors[number]
        for which, found in _positions(phase, track, cursor, turns[records], slots[records]):
            origins[records[which]] = len(by_track)
            by_track.append(found)
    return Draws(phase, sizes, origins, by_track, padded)


def short_step(batch: int, lanes: int, left: int, num_replicas: int) -> list[Ints]:
    """Each rank's slots in a step that has only `left` records, dealt as evenly as they go."""
    filled = np.flatnonzero(slot_offsets(np.arange(batch), batch, lanes) < left)
    return np.array_split(filled, num_replicas)


def _own_slots(
    phase: Phase, cursors: Sequence[Cursor], drawn: list[int], turns: list[int], share: Share
) -> Iterator[tuple[Ints, bool]]:
    """This rank's slots in each step, and whether they are padding."""
    spans = {number: share.slots(phase.tracks[number].batch) for number in set(drawn)}
    usual = {number: np.arange(span.start, span.stop) for number, span in spans.items()}
    for number, turn in zip(drawn, turns, strict=True):
        batch, cursor = phase.tracks[number].batch, cursors[number]
        left = cursor.rows - cursor.offset - turn * batch
        if phase.rules.endless or left >= batch:
            yield usual[number], False
            continue
        dealt = short_step(batch, cursor.lanes, left, share.num_replicas)
        yield dealt[share.rank % left], share.rank >= left


def _positions(
    phase: Phase, track: Track, cursor: Cursor, turns: Ints, slots: Ints
) -> Iterator[tuple[slice | Ints, TrackDraws]]:
    """Turn one partition's slots into positions, split where its passes change their shape."""
    firsts = cursor.offset + turns * track.batch
    positions = firsts + slot_offsets(slots, track.batch, cursor.lanes)
    current, later = phase.pass_order(track, cursor), phase.pass_order(track)
    if current == later:
        passes, positions = divide(positions, track.rows)
        yield slice(None), TrackDraws(track, current, cursor.pass_number + passes, positions)
        return
    # All slots of a step must be laid over the same lanes, so the step's first position decides.
    laid_anew = firsts + slot_offsets(slots, track.batch, track.lanes)
    positions = np.where(firsts < cursor.rows, positions, laid_anew)
    if len(now := np.flatnonzero(positions < cursor.rows)):
        yield now, TrackDraws(track, current, np.full(len(now), cursor.pass_number), positions[now])
    if len(after := np.flatnonzero(positions >= cursor.rows)):
        passes, positions = divide(positions[after] - cursor.rows, track.rows)
        yield after, TrackDraws(track, later, cursor.pass_number + 1 + passes, positions)


def _grouped(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Each label with the places that have it, ascending."""
    counts = np.bincount(labels)
    places = labels.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    ends = counts.cumsum()
    for label in np.flatnonzero(counts).tolist():
        yield label, places[ends[label] - counts[label] : ends[label]]
