"""The order inverted: from a row to the steps that draw it, without replaying any."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlindex.order.draws import short_step
from mlindex.order.lanes import slot_offsets
from mlindex.order.phase import Leg, PartitionName, Phase
from mlindex.order.schedule import WINDOW
from mlindex.order.timeline import Timeline

_PASSES_AT_ONCE = 1024


class Use(NamedTuple):
    """A row was record number `place` of the batch that `rank` drew at `step`."""

    step: int
    rank: int
    place: int
    pass_number: int


def locate(
    timeline: Timeline, name: PartitionName, row: int, steps: range, num_replicas: int
) -> list[Use]:
    """Every use of a partition's `row` in `steps`, padding aside, in order."""
    uses = []
    for phase, span in timeline.phases_over(steps):
        numbers = [n for n, track in enumerate(phase.tracks) if track.name == name and track.weight]
        start = span.start
        while numbers and start < span.stop:
            leg = phase.leg_at(start)
            stop = span.stop if leg.length is None else min(span.stop, leg.origin + leg.length)
            search = _Search(phase, leg, numbers[0], range(start, stop), num_replicas)
            uses += [use for use in search.uses(row) if start <= use.step < stop]
            start = stop
    return sorted(uses)


class _Search:
    """One partition in the windows that hold `steps`, which all lie in `leg`."""

    def __init__(self, phase: Phase, leg: Leg, number: int, steps: range, ranks: int) -> None:
        self._phase, self._leg, self._number, self._ranks = phase, leg, number, ranks
        self._track, self._cursor = phase.tracks[number], leg.cursors[number]
        first, last = ((step - leg.origin) // WINDOW for step in (steps[0], steps[-1]))
        self._windows = range(first, last + 1)
        self._turns_before: dict[int, int] = {}

    def uses(self, row: int) -> Iterator[Use]:
        track, cursor = self._track, self._cursor
        turns = range(max(0, self._turns(self._windows.start)), self._turns(self._windows.stop))
        for pass_number, distance in self._distances(row, turns):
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
            stream = {"batch": 0, "rank": rank, "record": slot}[self._phase.rules.mix]
            yield Use(self._step(turn, stream), rank, dealt[rank].tolist().index(slot), pass_number)

    def _distances(self, row: int, turns: range) -> Iterator[tuple[int, int]]:
        """Each pass that `turns` reach, and how many positions after the cursor it has `row`."""
        track, cursor = self._track, self._cursor
        if row < cursor.rows:
            order = self._phase.pass_order(track, cursor)
            (position,) = order.positions_of(np.array([cursor.pass_number]), np.array([row]))
            yield cursor.pass_number, int(position) - cursor.offset
        if row >= track.rows or not self._phase.rules.endless:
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

    def _turns(self, window: int) -> int:
        """The partition's turns in this leg before `window`, which are the same for all streams."""
        if window not in self._turns_before:
            leg, step = self._leg, window * WINDOW
            step = leg.origin + (step if leg.length is None else min(step, leg.length))
            self._turns_before[window] = int(leg.turns_at(step)[self._number])
        return self._turns_before[window]

    def _step(self, turn: int, stream: int) -> int:
        leg = self._leg
        window = self._windows[bisect_right(self._windows, turn, key=self._turns) - 1]
        drawn = leg.schedule.window(window, range(stream, stream + 1)).drawn[0]
        offset = np.flatnonzero(drawn == self._number)[turn - self._turns(window)]
        return leg.origin + window * WINDOW + int(offset)
