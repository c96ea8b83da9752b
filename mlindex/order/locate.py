"""The order inverted: from a row to the steps that draw it, without replaying any."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from mlindex.order.draws import Share, lanes_of_turn, pooled_records, short_step
from mlindex.order.lanes import slot_offsets
from mlindex.order.passes import Numbering
from mlindex.order.phase import PartitionName, Phase, PhaseSchedule
from mlindex.order.schedule import window_end
from mlindex.order.timeline import Timeline

# A record's row in each numbering of its partition, or None in one that does not have it.
RowIn: TypeAlias = Callable[[Numbering], int | None]

_PASSES_AT_ONCE = 1024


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
        lanes = lanes_of_turn(track, self._cursor, turn)
        offsets = slot_offsets(np.arange(track.batch), track.batch, lanes)
        slot = int(np.flatnonzero(offsets == offset)[0])
        dealt = short_step(track.batch, lanes, left, self._ranks)
        rank = next(rank for rank, slots in enumerate(dealt) if slot in slots)
        chooser = {"job": 0, "rank": rank, "slot": slot}[self._phase.chooser]
        step = self._schedule.step_of(self._number, turn, chooser)
        return (step, rank, dealt[rank].tolist().index(slot)) if step in self._steps else None

    def _in_pool(self, distance: int) -> tuple[int, int, int]:
        schedule, number = self._schedule, self._number
        turn = schedule.turns_for(number, distance + 1) - 1
        pool, turns = schedule.pools[schedule.places[number][0]], range(turn, turn + 1)
        *_, tracks, distances = pooled_records(self._phase, schedule, pool, turns, Share())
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
