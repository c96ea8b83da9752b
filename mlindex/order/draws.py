"""What one rank draws in a stretch of steps, worked out for thousands of records at once.

Also the inverse: from a row to the steps that draw it, without replaying any.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from mlindex.order.hashing import Ints, derive_key
from mlindex.order.lanes import ascending, divide, slot_offsets
from mlindex.order.passes import Numbering, PassOrder
from mlindex.order.phase import Cursor, PartitionName, Phase, PhaseSchedule, Track
from mlindex.order.pooling import PooledBucket, Spots, Stretches, mixed_records
from mlindex.order.schedule import window_end
from mlindex.order.timeline import Timeline

# A record's row in each numbering of its partition, or None in one that does not have it.
RowIn: TypeAlias = Callable[[Numbering], int | None]

_PASSES_AT_ONCE = 1024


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


class _Slots(NamedTuple):
    """As in `Draws`, but each record has its track's number, and a count from its cursor."""

    sizes: list[int]
    padded: set[int]
    tracks: Ints
    distances: Ints


def draw(timeline: Timeline, start: int, most: int, share: Share) -> Draws:
    """From 1 to `most` steps from `start`. They end early with their window, epoch or phase."""
    phase, phase_end = timeline.phase_at(start)
    schedule = timeline.schedule_at(start)
    steps = range(start, start + most if phase_end is None else min(start + most, phase_end))
    slots = (_of_pools if phase.is_pooled else _of_tracks)(phase, schedule, steps, share)
    by_track: list[TrackDraws] = []
    origins = np.empty_like(slots.tracks)
    for number, records in _grouped(slots.tracks):
        track, cursor = phase.tracks[number], schedule.cursors[number]
        for which, found in _in_passes(phase, track, cursor, slots.distances[records]):
            origins[records[which]] = len(by_track)
            by_track.append(found)
    return Draws(phase, slots.sizes, origins, by_track, slots.padded)


def _short_step(batch: int, lanes: int, left: int, num_replicas: int) -> list[Ints]:
    """Each rank's slots in a step that has only `left` records, dealt as evenly as they go."""
    filled = np.flatnonzero(slot_offsets(np.arange(batch), batch, lanes) < left)
    return np.array_split(filled, num_replicas)


def _lanes_of_turn(track: Track, cursor: Cursor, turn: int) -> int:
    """All slots of a step are laid over the same lanes, so the step's first position decides."""
    return cursor.lanes if cursor.offset + turn * track.batch < cursor.rows else track.lanes


def _pooled_records(
    phase: Phase, schedule: PhaseSchedule, pool: PooledBucket, turns: range, share: Share
) -> tuple[Ints, Ints, Ints, Ints]:
    """In some `turns` of `pool`: the records of each on all ranks, and this rank's among them.

    Then, for each of this rank's records, its track's number and its count from the cursor.
    """
    taken = pool.taken_along(turns)
    filled = np.diff(taken.sum(axis=1))
    wanted = Stretches.of(filled, *share)
    if phase.rules.shuffle:
        spots = _spots(phase, schedule, pool.numbers, taken[:-1])
    else:
        spots = Spots.in_order(np.diff(taken, axis=0))
    places, distances = mixed_records(taken, pool.batch, spots, wanted)
    return filled, wanted.sizes, np.array(pool.numbers)[places], distances


def _spots(phase: Phase, schedule: PhaseSchedule, numbers: list[int], distances: Ints) -> Spots:
    """Of steps that begin at `distances` from the cursors, which are of shape (steps, tracks)."""
    tracks, cursors = [phase.tracks[n] for n in numbers], [schedule.cursors[n] for n in numbers]
    offsets = [derive_key(phase.rules.seed, "lanes", *track.name) for track in tracks]
    positions = distances + [cursor.offset for cursor in cursors]
    beyond = positions - [cursor.rows for cursor in cursors]
    positions -= [cursor.recuts[-1].offset if cursor.recuts else 0 for cursor in cursors]
    return Spots.of_lanes(
        np.where(beyond < 0, positions, beyond % [track.rows for track in tracks]),
        np.where(beyond < 0, [c.lanes for c in cursors], [track.lanes for track in tracks]),
        np.array(offsets, np.uint64),
    )


def _of_pools(phase: Phase, schedule: PhaseSchedule, steps: range, share: Share) -> _Slots:
    drawn, turns = (part[0] for part in schedule.deal(steps))
    filled, sizes, parts = np.empty_like(drawn), np.empty_like(drawn), []
    for number, own in _grouped(drawn):
        span = range(turns[own[0]], turns[own[-1]] + 1)
        pool = schedule.pools[number]
        filled[own], sizes[own], *records = _pooled_records(phase, schedule, pool, span, share)
        parts.append([own.repeat(sizes[own]), *records])
    in_step, tracks, distances = map(np.concatenate, zip(*parts, strict=True))
    by_step = in_step.argsort(kind="stable")
    padded = set(np.flatnonzero(filled <= share.rank).tolist())
    return _Slots(sizes.tolist(), padded, tracks[by_step], distances[by_step])


def _of_tracks(phase: Phase, schedule: PhaseSchedule, steps: range, share: Share) -> _Slots:
    padded: set[int] = set()
    # From here on `drawn`, `turns` and `slots` have an element for each record.
    if phase.chooser == "slot":
        own = share.slots(phase.tracks[0].batch)
        drawn, turns = (part.T.ravel() for part in schedule.deal(steps, own))
        sizes = [len(own)] * (len(drawn) // len(own))
        slots = np.tile(np.arange(own.start, own.stop), len(sizes))
    else:
        chooser = share.rank if phase.chooser == "rank" else 0
        drawn, turns = (part[0] for part in schedule.deal(steps, range(chooser, chooser + 1)))
        dealt = list(_own_slots(schedule, drawn.tolist(), turns.tolist(), share))
        padded = {step for step, (_, padding) in enumerate(dealt) if padding}
        sizes = [len(step_slots) for step_slots, _ in dealt]
        slots = np.concatenate([step_slots for step_slots, _ in dealt])
        drawn, turns = drawn.repeat(sizes), turns.repeat(sizes)
    distances = np.empty_like(turns)
    for number, records in _grouped(drawn):
        track, cursor = phase.tracks[number], schedule.cursors[number]
        firsts = turns[records] * track.batch
        offsets = slot_offsets(slots[records], track.batch, cursor.lanes)
        if cursor.lanes != track.lanes:  # This is `_lanes_of_turn`, for all records at once.
            later = slot_offsets(slots[records], track.batch, track.lanes)
            offsets = np.where(cursor.offset + firsts < cursor.rows, offsets, later)
        distances[records] = firsts + offsets
    return _Slots(sizes, padded, drawn, distances)


def _own_slots(
    schedule: PhaseSchedule, drawn: list[int], turns: list[int], share: Share
) -> Iterator[tuple[Ints, bool]]:
    """This rank's slots in each step, and whether they are padding."""
    spans = {number: share.slots(schedule.tracks[number].batch) for number in set(drawn)}
    usual = {number: np.arange(span.start, span.stop) for number, span in spans.items()}
    for number, turn in zip(drawn, turns, strict=True):
        track = schedule.tracks[number]
        left = schedule.left[number] - turn * track.batch
        if left >= track.batch:
            yield usual[number], False
            continue
        lanes = _lanes_of_turn(track, schedule.cursors[number], turn)
        dealt = _short_step(track.batch, lanes, left, share.num_replicas)
        yield dealt[share.rank % left], share.rank >= left


def _in_passes(
    phase: Phase, track: Track, cursor: Cursor, distances: Ints
) -> Iterator[tuple[slice | Ints, TrackDraws]]:
    """Turn one partition's distances into positions, split where its passes change their shape."""
    positions = cursor.offset + distances
    current, later = phase.pass_order(track, cursor), phase.pass_order(track)
    if current == later:
        passes, positions = divide(positions, track.rows)
        yield slice(None), TrackDraws(track, current, cursor.pass_number + passes, positions)
        return
    if len(now := np.flatnonzero(positions < cursor.rows)):
        yield now, TrackDraws(track, current, np.full(len(now), cursor.pass_number), positions[now])
    if len(after := np.flatnonzero(positions >= cursor.rows)):
        passes, positions = divide(positions[after] - cursor.rows, track.rows)
        yield after, TrackDraws(track, later, cursor.pass_number + 1 + passes, positions)


def _grouped(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Each label with the places that have it, ascending."""
    counts = np.bincount(labels)
    places = ascending(labels)
    ends = counts.cumsum()
    for label in np.flatnonzero(counts).tolist():
        yield label, places[ends[label] - counts[label] : ends[label]]


class Use(NamedTuple):
    """A row was record number `place` of the batch that `rank` drew at `step`."""

    step: int
    rank: int
    place: int
    pass_number: int


def locate(
    timeline: Timeline, name: PartitionName, row_in: RowIn, steps: range, num_replicas: int
) -> list[Use]:
    """Every use of one record of a partition in `steps`, padding aside, in order."""
    uses: list[Use] = []
    for phase, span in timeline.phases_over(steps):
        numbers = [n for n, t in enumerate(phase.tracks) if t.name == name and phase.weights[n]]
        start = span.start
        while numbers and start < span.stop:
            schedule = phase.schedule_at(start)
            stop = span.stop if schedule.stop is None else min(span.stop, schedule.stop)
            search = _RowSearch(phase, schedule, numbers[0], range(start, stop), num_replicas)
            uses += search.uses(row_in)
            start = stop
    return sorted(uses)


class _RowSearch:
    """One track in `steps`, which all follow `schedule`."""

    def __init__(
        self, phase: Phase, schedule: PhaseSchedule, number: int, steps: range, ranks: int
    ) -> None:
        self._phase, self._schedule, self._number, self._ranks = phase, schedule, number, ranks
        self._track, self._cursor = phase.tracks[number], schedule.cursors[number]
        self._steps = steps

    def uses(self, row_in: RowIn) -> Iterator[Use]:
        reach = self._reach()
        find = self._in_pool if self._phase.is_pooled else self._in_track
        for pass_number, distance in self._distances(row_in, reach):
            if distance in reach and (found := find(distance)):
                yield Use(*found, pass_number)

    def _reach(self) -> range:
        """The distances from the cursor that the steps can have, for any chooser."""
        schedule, ends = self._schedule, (self._steps.start, self._steps.stop)
        if self._phase.chooser != "job":  # They agree only between windows.
            window = self._phase.rules.window
            ends = ends[0] // window * window, window_end(ends[1], window)
        return range(*(int(schedule.taken_at(step)[self._number]) for step in ends))

    def _in_track(self, distance: int) -> tuple[int, int, int] | None:
        """The step, rank and place of a distance, unless it falls outside the steps."""
        track, (turn, offset) = self._track, divmod(distance, self._track.batch)
        left = self._schedule.left[self._number] - turn * track.batch
        lanes = _lanes_of_turn(track, self._cursor, turn)
        offsets = slot_offsets(np.arange(track.batch), track.batch, lanes)
        slot = int(np.flatnonzero(offsets == offset)[0])
        dealt = _short_step(track.batch, lanes, left, self._ranks)
        rank = next(rank for rank, slots in enumerate(dealt) if slot in slots)
        chooser = {"job": 0, "rank": rank, "slot": slot}[self._phase.chooser]
        step = self._schedule.step_of(self._number, turn, chooser)
        return (step, rank, dealt[rank].tolist().index(slot)) if step in self._steps else None

    def _in_pool(self, distance: int) -> tuple[int, int, int]:
        schedule, number = self._schedule, self._number
        turn = schedule.turns_for(number, distance + 1) - 1
        pool, turns = schedule.pools[schedule.places[number][0]], range(turn, turn + 1)
        *_, tracks, distances = _pooled_records(self._phase, schedule, pool, turns, Share())
        dealt = np.array_split((tracks == number) & (distances == distance), self._ranks)
        rank = next(rank for rank, is_it in enumerate(dealt) if is_it.any())
        return schedule.step_of(number, turn), rank, int(dealt[rank].argmax())

    def _distances(self, row_in: RowIn, reach: range) -> Iterator[tuple[int, int]]:
        """Each pass within `reach`, and how many positions after the cursor it has the row."""
        track, cursor = self._track, self._cursor
        row = row_in(cursor.numbering)
        if row is not None and row < cursor.rows:
            order = self._phase.pass_order(track, cursor)
            (position,) = order.positions_of(np.array([cursor.pass_number]), np.array([row]))
            yield cursor.pass_number, int(position) - cursor.offset
        row = row_in(track.numbering)
        if row is None or row >= track.rows or not self._phase.rules.endless:
            return
        left = cursor.rows - cursor.offset
        first, last = ((end - left) // track.rows for end in (reach.start, reach.stop))
        for start in range(max(0, first), last + 1, _PASSES_AT_ONCE):
            later = np.arange(start, min(last + 1, start + _PASSES_AT_ONCE))
            passes = cursor.pass_number + 1 + later
            positions = self._phase.pass_order(track).positions_of(passes, np.full(len(later), row))
            distances = left + later * track.rows + positions
            yield from zip(passes.tolist(), distances.tolist(), strict=True)
