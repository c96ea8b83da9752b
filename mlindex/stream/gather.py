"""Gathering a pick's records from the runs that hold them."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import int_array
from mlindex.index.tree import join
from mlindex.order.draws import Pick
from mlindex.order.hashing import Ints
from mlindex.order.lanes import divide
from mlindex.order.passes import PassOrder
from mlindex.stream.partition import Partition

RUNS_AT_ONCE = 32  # Decoded in one call, or held while their part is copied out.


class Run(NamedTuple):
    """Rows `start` to `stop`, in the order that pass `pass_number` has them, or else as stored.

    A partition that is permuted whole is one such run, as stored.
    """

    start: int
    stop: int
    pass_number: int | None


class Gather:
    """The plan for one pick.

    A run is permuted once, when it arrives. A lane then wants consecutive rows of it, which is a
    slice and costs no copy, and one `take` interleaves all the lanes.
    """

    def __init__(self, partition: Partition, pick: Pick) -> None:
        self.partition, self.track, self.records = partition, pick.track, len(pick.positions)
        self.order: PassOrder = pick.order
        order, passes = pick.order, pick.passes
        self._restore: Ints | None = None
        if order.is_whole:
            self.runs = [Run(0, order.rows, None)]
            self._within = order.rows_at(passes, pick.positions)
            return
        places = order.places(passes, pick.positions)
        if order.key is None:  # All passes are alike, so they share their runs.
            passes = np.zeros_like(passes)
        by_run = np.argsort((passes - passes.min()) * order.rows + places)
        self._restore = np.empty_like(by_run)
        self._restore[by_run] = np.arange(self.records)
        # From here on the records are sorted by run: those of run i are bounds[i] to bounds[i + 1].
        passes = passes[by_run]
        run_places, self._within = divide(places[by_run], order.run_rows)
        firsts = np.flatnonzero(np.diff(run_places, prepend=-1) | np.diff(passes, prepend=-1))
        self._bounds = np.append(firsts, self.records)
        starts = order.runs(passes[firsts], run_places[firsts]) * order.run_rows
        stops = np.minimum(starts + order.run_rows, order.rows)
        numbers = itertools.repeat(None) if order.key is None else passes[firsts].tolist()
        self.runs = list(map(Run, starts.tolist(), stops.tolist(), numbers))

    def arrange(
        self, runs: Sequence[Run], stored: Sequence[pa.RecordBatch]
    ) -> list[pa.RecordBatch]:
        """Give the `stored` rows of `runs` the columns and the order that `collect` expects."""
        maker, first_row = self.partition.maker, self.partition.first_row
        shaped = [maker.shape(b, first_row + r.start) for r, b in zip(runs, stored, strict=True)]
        if runs[0].pass_number is None:
            return shaped
        starts, _, passes = np.array(runs).T
        orders = self.order.run_orders(passes, starts // self.order.run_rows)
        return list(map(pa.RecordBatch.take, shaped, map(int_array, orders)))

    def collect(
        self, load: Callable[[Sequence[Run]], list[pa.RecordBatch]], *, in_bulk: bool
    ) -> pa.RecordBatch:
        """The records, as they are handed out. `load` gives runs as `arrange` left them.

        Only with `in_bulk` may it be asked for all of them at once.
        """
        if self._restore is None:
            return load(self.runs)[0].take(int_array(self._within))
        lows = self._within[self._bounds[:-1]]
        lengths = self._within[self._bounds[1:] - 1] + 1 - lows
        starts = lengths.cumsum() - lengths
        # Where each record is among the joined slices. Rows in between belong to other ranks.
        joined = self._within + np.repeat(starts - lows, np.diff(self._bounds))

        def slices(part: slice) -> pa.RecordBatch:
            runs = load(self.runs[part])
            return join(
                [*map(pa.RecordBatch.slice, runs, lows[part].tolist(), lengths[part].tolist())]
            )

        if in_bulk and lengths.sum() <= 2 * self.records:
            return slices(slice(None)).take(int_array(joined[self._restore]))
        parts = []  # A few runs at a time, so that the copies stay small and runs can be dropped.
        for first in range(0, len(self.runs), RUNS_AT_ONCE):
            stop = min(first + RUNS_AT_ONCE, len(self.runs))
            wanted = joined[self._bounds[first] : self._bounds[stop]] - starts[first]
            parts.append(slices(slice(first, stop)).take(int_array(wanted)))
        return join(parts).take(int_array(self._restore))
