"""Gathering a pick's records from the runs that hold them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.errors import ArgumentError
from mlindex.index.arrays import join, take
from mlindex.order.draws import Pick
from mlindex.order.hashing import Ints
from mlindex.order.lanes import divide
from mlindex.order.passes import PassOrder
from mlindex.stream.partition import Partition
from mlindex.stream.runs import Run, RunFinder

RUNS_AT_ONCE = 32  # Held while their part is copied out.


class Pieces(NamedTuple):
    """Records of `source` that are yet to be copied out: `rows` of `batches`, once joined."""

    source: str
    batches: Sequence[pa.RecordBatch]
    rows: Ints | None  # None for all.

    def copied(self) -> pa.RecordBatch:
        try:
            joined = join(self.batches)
            return joined if self.rows is None else take(joined, self.rows)
        except (pa.ArrowCapacityError, pa.ArrowInvalid) as error:
            raise ArgumentError(
                f"A batch of {self.source!r} cannot be put together ({error}). One field's values "
                "in a batch may take 2 GiB at most, so lower batch_size."
            ) from error


class Gather:
    """The plan for one pick.

    A run is permuted once, when it arrives. A lane then wants consecutive rows of it, which is a
    slice and costs no copy, and one `take` interleaves all the lanes.
    """

    def __init__(self, partition: Partition, pick: Pick, finder: RunFinder) -> None:
        self.partition, self.track, self.records = partition, pick.track, len(pick.positions)
        self.pick = pick
        self.order: PassOrder = pick.order
        order, passes = pick.order, pick.passes
        self._restore: Ints | None = None
        if order.is_whole:
            self.runs = [Run(0, order.rows, None)]
            self._within = order.rows_at(passes, pick.positions)
            return
        places = order.places(passes, pick.positions)
        first_pass = int(passes.min())
        if order.key is not None and passes.max() > first_pass:  # Unshuffled ones share their runs.
            places = places + (passes - first_pass) * (order.run_count * order.run_rows)
        by_run = places.argsort(kind="stable")  # The fastest kind for long ascending stretches.
        self._restore = np.empty_like(by_run)
        self._restore[by_run] = np.arange(self.records)
        # From here on the records are sorted by run: those of run i are bounds[i] to bounds[i + 1].
        run_places, self._within = divide(places[by_run], order.run_rows)
        changes = np.flatnonzero(run_places[1:] != run_places[:-1]) + 1
        self._bounds = np.concatenate([[0], changes, [self.records]])
        self.runs = finder.find(order, first_pass, run_places[self._bounds[:-1]])

    def arrange(
        self, runs: Sequence[Run], stored: Sequence[pa.RecordBatch]
    ) -> list[pa.RecordBatch]:
        """Give the `stored` rows of `runs` the columns and the order that `collect` expects."""
        maker, first_row = self.partition.maker, self.partition.first_row
        shaped = [
            maker.shape(batch, np.arange(first_row + run.start, first_row + run.stop))
            for run, batch in zip(runs, stored, strict=True)
        ]
        if runs[0].pass_number is None:
            return shaped
        starts, _, passes = np.array(runs).T
        orders = self.order.run_orders(passes, starts // self.order.run_rows)
        return list(map(take, shaped, orders))

    def collect(
        self, load: Callable[[Sequence[Run]], list[pa.RecordBatch]], *, in_bulk: bool
    ) -> Pieces:
        """Find the records in their runs, which `load` gives as `arrange` left them.

        Only with `in_bulk` may it be asked for all of them at once.
        """
        source = self.track.source
        if self._restore is None:
            # Copied at once, or a chunk would keep every partition that it draws on in memory.
            picked = Pieces(source, load(self.runs), self._within).copied()
            return Pieces(source, [picked], None)
        lows = self._within[self._bounds[:-1]]
        lengths = self._within[self._bounds[1:] - 1] + 1 - lows
        starts = lengths.cumsum() - lengths
        # Where each record is among the joined slices. Rows in between belong to other ranks.
        joined = self._within + np.repeat(starts - lows, np.diff(self._bounds))

        def slices(part: slice) -> list[pa.RecordBatch]:
            runs = load(self.runs[part])
            return [*map(pa.RecordBatch.slice, runs, lows[part].tolist(), lengths[part].tolist())]

        if in_bulk and lengths.sum() <= 2 * self.records:
            return Pieces(source, slices(slice(None)), joined[self._restore])
        parts = []  # A few runs at a time, so that the copies stay small and runs can be dropped.
        for first in range(0, len(self.runs), RUNS_AT_ONCE):
            stop = min(first + RUNS_AT_ONCE, len(self.runs))
            wanted = joined[self._bounds[first] : self._bounds[stop]] - starts[first]
            parts.append(Pieces(source, slices(slice(first, stop)), wanted).copied())
        return Pieces(source, parts, self._restore)
