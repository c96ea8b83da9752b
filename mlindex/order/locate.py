"""The order inverted: from a row to the steps that draw it, without replaying any."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from mlindex.order.draws import short_step
from mlindex.order.lanes import slot_offsets
from mlindex.order.passes import Numbering
from mlindex.order.phase import PartitionName, Phase, PhaseSchedule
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
    uses = []
    for phase, span in timeline.phases_over(steps):
        numbers = [n for n, track in enumerate(phase.tracks) if track.name == name and track.weight]
        start = span.start
        while numbers and start < span.stop:
            schedule = phase.schedule_at(start)
            stop = span.stop if schedule.stop is None else min(span.stop, schedule.stop)
            search = _Search(phase, schedule, numbers[0], range(start, stop), num_replicas)
            uses += [use for use in search.uses(row_in) if start <= use.step < stop]
            start = stop
    return sorted(uses)


class _Search:
    """One track in the windows that hold `steps`, which all follow `schedule`."""

    def __init__(
        self, phase: Phase, schedule: PhaseSchedule, number: int, steps: range, ranks: int
    ) -> None:
        self._phase, self._schedule, self._number, self._ranks = phase, schedule, number, ranks
        self._track, self._cursor = phase.tracks[number], schedule.cursors[number]
        self._windows = schedule.schedule.windows_over(steps)
        self._turns = lru_cache(maxsize=4096)(self._turns_before)

    def uses(self, row_in: RowIn) -> Iterator[Use]:
        track, cursor = self._track, self._cursor
        end = self._windows[-1] + self._windows.step
        turns = range(max(0, self._turns(self._windows.start)), self._turns(end))
        for pass_number, distance in self._distances(row_in, turns):
            turn, offset = divmod(distance, track.batch)
            if turn not in turns:
                continue
            left = cursor.rows - cursor.offset - turn * track.batch
            lanes = cursor.lanes if left > 0 else track.lanes
            offsets = slot_offsets(np.arange(track.batch), track.batch, lanes)
            slot = int(np.flatnonzero(offsets == offset)[0])
            if self._phase.rules.endless or left >= track.batch:
                dealt = np.array_split(np.arange(track.batch), self._ranks)
            else:
                dealt = short_step(track.batch, lanes, left, self._ranks)
            rank = next(rank for rank, slots in enumerate(dealt) if slot in slots)
            chooser = {"batch": 0, "rank": rank, "record": slot}[self._phase.rules.mix]
            place = dealt[rank].tolist().index(slot)
            yield Use(self._step(turn, chooser), rank, place, pass_number)

    def _distances(self, row_in: RowIn, turns: range) -> Iterator[tuple[int, int]]:
        """Each pass that `turns` reach, and how many positions after the cursor it has the row."""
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
        first, last = (
            (turn * track.batch - left) // track.rows for turn in (turns.start, turns.stop)
        )
        for start in range(max(0, first), last + 1, _PASSES_AT_ONCE):
            later = np.arange(start, min(last + 1, start + _PASSES_AT_ONCE))
            passes = cursor.pass_number + 1 + later
            positions = self._phase.pass_order(track).positions_of(passes, np.full(len(later), row))
            distances = left + later * track.rows + positions
            yield from zip(passes.tolist(), distances.tolist(), strict=True)

    def _turns_before(self, boundary: int) -> int:
        """The track's turns before a boundary between windows, where all choosers agree."""
        stop = self._schedule.stop
        return int(self._schedule.turns_at(min(boundary, stop or boundary))[self._number])

    def _step(self, turn: int, chooser: int) -> int:
        start = self._windows[bisect_right(self._windows, turn, key=self._turns) - 1]
        window = range(start, start + self._windows.step)
        drawn = self._schedule.deal(window, range(chooser, chooser + 1)).drawn[0]
        return start + int(np.flatnonzero(drawn == self._number)[turn - self._turns(start)])
