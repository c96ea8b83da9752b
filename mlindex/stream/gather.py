"""Gathering one partition's part of a chunk from the runs that hold it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.errors import ArgumentError
from mlindex.index.arrays import empty_batch, inverse, join, take
from mlindex.index.lineage import RowMap
from mlindex.index.packs import LABELS
from mlindex.order.draws import TrackDraws
from mlindex.order.hashing import Ints
from mlindex.order.lanes import divide
from mlindex.stream.formats import Lent, dense
from mlindex.stream.partition import Partition
from mlindex.stream.runs import PRESENT, HeldPacks, HeldRun, Run, RunFinder
from mlindex.stream.stored import Fetched, holes_of

# Runs are decoded, and copied from, this many at a time: enough for all that a chunk opens.
_RUNS_AT_ONCE = 32
_BYTES_AT_ONCE = 8 << 20


class Pieces(NamedTuple):
    """Records of `source` that are yet to be copied out: `rows` of `batches`, once joined.

    They fill the slots that `holes` marks as present, or all slots if it is None. If the tokens
    of packs are `lent`, `batches` have nulls for them.
    """

    source: str
    batches: Sequence[pa.RecordBatch]
    rows: Ints | None = None  # None for all.
    holes: Ints | None = None
    lent: Lent | None = None

    def at(self, slots: Ints) -> "Pieces":
        """Only `slots`, in that order. These pieces must have all rows of their batches."""
        if self.holes is None:
            return self._replace(rows=slots)
        present = self.holes == PRESENT
        rows = present.cumsum()[slots[present[slots]]] - 1
        return self._replace(rows=rows, holes=self.holes[slots])

    def copied(self) -> pa.RecordBatch:
        try:
            joined = join(self.batches)
            return joined if self.rows is None else take(joined, self.rows)
        except (pa.ArrowCapacityError, pa.ArrowInvalid) as error:
            raise ArgumentError(
                f"A batch of {self.source!r} cannot be put together ({error}). One field's values "
                "in a batch may take 2 GiB at most, so lower batch_size."
            ) from error

    def whole(self) -> pa.RecordBatch:
        """Like `copied`, with any lent tokens copied too."""
        return self.lent.put_in(self.copied()) if self.lent else self.copied()


class Gather:
    """Where the records of `drawn` lie. `row_map` is given if some of its rows have been removed.

    A run is permuted once, when it arrives. A lane then wants consecutive rows of it, which is a
    slice and costs no copy, and one `take` interleaves all the lanes. Packs are too large for that,
    so they stay where they are, and lend their tokens to the chunk.
    """

    def __init__(
        self, drawn: TrackDraws, partition: Partition, row_map: RowMap | None, finder: RunFinder
    ) -> None:
        self.drawn, self.partition, self.row_map = drawn, partition, row_map
        self.track, self.order, self.slots = drawn.track, drawn.order, len(drawn.positions)
        order, passes = drawn.order, drawn.passes
        run_bytes = order.run_rows * partition.row_bytes
        self.runs_at_once = max(1, min(_RUNS_AT_ONCE, int(_BYTES_AT_ONCE / run_bytes)))
        fingerprint = order.numbering.fingerprint if row_map else None
        self._field_to_lend = None if row_map else _field_to_lend(partition)
        self._restore: Ints | None = None
        if order.is_whole:
            self.runs = [Run(0, order.rows, None, fingerprint)]
            self._within = order.rows_at(passes, drawn.positions)
            return
        places = order.places(passes, drawn.positions)
        first_pass = int(passes.min())
        if order.key is not None and passes.max() > first_pass:  # Unshuffled ones share their runs.
            places = places + (passes - first_pass) * (order.run_count * order.run_rows)
        by_run = _ascending(places)
        self._restore = inverse(by_run)
        # From here on the slots are sorted by run: those of run i are bounds[i] to bounds[i + 1].
        run_places, self._within = divide(places[by_run], order.run_rows)
        changes = np.flatnonzero(run_places[1:] != run_places[:-1]) + 1
        self._bounds = np.concatenate([[0], changes, [self.slots]])
        self.runs = finder.find(order, first_pass, run_places[self._bounds[:-1]], fingerprint)

    def arrange(
        self,
        runs: Sequence[Run],
        fetched: Sequence[Fetched],
        stored: Sequence[pa.RecordBatch | None],
    ) -> list[HeldRun]:
        """Give the `stored` rows of `runs` the columns and the order that `collect` expects."""
        if runs[0].pass_number is None:
            return list(map(self._arranged, fetched, stored))
        starts, passes = np.array([(run.start, run.pass_number) for run in runs]).T
        orders = self.order.run_orders(passes, starts // self.order.run_rows)
        field, held = self._field_to_lend, [one for one in stored if one is not None]
        if field and len(held) == len(runs):
            tokens = [dense(one[field]) for one in held]
            if all(nulls is None for _, nulls in tokens):
                records, firsts = self._without_tokens(field, runs, held)
                return [
                    HeldPacks(records, first, order, field, values)
                    for first, order, (values, _) in zip(firsts, orders, tokens, strict=False)
                ]
        return list(map(self._arranged, fetched, stored, orders))

    def collect(self, load: Callable[[Sequence[Run]], list[HeldRun]], *, in_bulk: bool) -> Pieces:
        """Find the records in their runs, which `load` gives as `arrange` left them.

        Only with `in_bulk` may it be asked for all of them at once.
        """
        source = self.track.source
        if self._restore is None:
            (run,) = load(self.runs)
            picked = Pieces(source, [run.records], holes=run.holes).at(self._within)
            # Copied at once, or a chunk would keep every partition that it draws on in memory.
            return Pieces(source, [picked.copied()], holes=picked.holes)
        lows = self._within[self._bounds[:-1]]
        lengths = self._within[self._bounds[1:] - 1] + 1 - lows
        starts = lengths.cumsum() - lengths
        # Where each slot is among the joined slices. Rows in between belong to other ranks.
        joined = self._within + np.repeat(starts - lows, np.diff(self._bounds))

        def slices(runs: Sequence[HeldRun], part: slice) -> Pieces:
            cuts = list(zip(runs, lows[part].tolist(), lengths[part].tolist(), strict=True))
            holes = None
            if any(run.holes is not None for run in runs):
                holes = np.concatenate([run.holes_in(low, length) for run, low, length in cuts])
            batches = [run.records_in(low, length) for run, low, length in cuts]
            return Pieces(source, batches, holes=holes)

        if in_bulk and lengths.sum() <= 2 * self.slots:
            runs = load(self.runs)
            packs = [run for run in runs if isinstance(run, HeldPacks)]
            if len(packs) == len(runs):
                return self._lent(packs)
            return slices(runs, slice(None)).at(joined[self._restore])
        # A few runs at a time, so that the copies stay small and runs can be dropped.
        parts, holes = [], None
        for first in range(0, len(self.runs), self.runs_at_once):
            stop = min(first + self.runs_at_once, len(self.runs))
            slots = slice(self._bounds[first], self._bounds[stop])
            part = slices(load(self.runs[first:stop]), slice(first, stop))
            part = part.at(joined[slots] - starts[first])
            parts.append(part.copied())
            if part.holes is not None:
                holes = np.full(self.slots, PRESENT) if holes is None else holes
                holes[slots] = part.holes
            del part
        return Pieces(source, parts, holes=holes).at(self._restore)

    def _without_tokens(
        self, field: str, runs: Sequence[Run], stored: Sequence[pa.RecordBatch]
    ) -> tuple[pa.RecordBatch, Iterable[int]]:
        """The runs' records as one batch, and where each run begins in it."""
        at = stored[0].schema.get_field_index(field)
        others = join([one.remove_column(at) for one in stored])
        rows = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        records = self.partition.shape(others.append_column(field, pa.nulls(len(rows))), rows)
        return records, itertools.accumulate(map(len, stored), initial=0)

    def _lent(self, runs: Sequence[HeldPacks]) -> Pieces:
        batches = {id(run.records): run.records for run in runs}
        counts = itertools.accumulate(map(len, batches.values()), initial=0)
        starts = dict(zip(batches, counts, strict=False))
        firsts = np.array([starts[id(run.records)] + run.first for run in runs])
        orders = [run.order for run in runs]
        before = np.cumsum([0, *map(len, orders)])
        # For each slot, its run's number and its row among the run's stored packs.
        numbers = np.repeat(np.arange(len(runs)), np.diff(self._bounds))[self._restore]
        rows = np.concatenate(orders)[before[numbers] + self._within[self._restore]]
        places = zip(numbers.tolist(), rows.tolist(), strict=True)
        lent = Lent(runs[0].field, [runs[number].tokens[row] for number, row in places])
        return Pieces(self.track.source, [*batches.values()], firsts[numbers] + rows, None, lent)

    def _arranged(
        self, fetched: Fetched, stored: pa.RecordBatch | None, order: Ints | None = None
    ) -> HeldRun:
        holes = holes_of(fetched, held=stored is not None)
        if stored is None:
            stored = empty_batch(self.partition.source.schema)
        rows = np.arange(fetched.rows.start, fetched.rows.start + stored.num_rows)
        records = self.partition.shape(stored, rows)
        if order is None:
            return HeldRun(records, holes)
        permuted = Pieces(self.track.source, [records], holes=holes).at(order)
        return HeldRun(permuted.copied(), permuted.holes)


def _ascending(places: Ints) -> Ints:
    """`places.argsort()`. If each fits in a word with its number, a plain sort is much faster."""
    bits = len(places).bit_length()
    if int(places.max()) >> (63 - bits):
        return places.argsort()
    tagged: Ints = places << bits | np.arange(len(places))
    tagged.sort()
    tagged &= 2**bits - 1
    return tagged


def _field_to_lend(partition: Partition) -> str | None:
    """The tokens, if they are the only packed list that is wanted, and are wanted as arrays."""
    maker, packs = partition.maker, partition.maker.packs
    if packs is None or maker.record_format not in ("numpy", "torch"):
        return None
    is_alone = [name for name in maker.fields if name in packs.lists] == [packs.tokens]
    kind = partition.source.schema.field(packs.tokens).type.value_type
    return (
        packs.tokens if is_alone and packs.tokens != LABELS and pa.types.is_integer(kind) else None
    )
