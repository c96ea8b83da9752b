"""Planning a rank's chunks, and gathering each partition's part of one from its bundles.

A bundle's records are put in the order of their use once, while they are fresh in the processor's
cache. A chunk then wants a slice of each bundle, and one `take` interleaves those.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.errors import ArgumentError
from mlindex.index.arrays import empty_batch, inverse, join, take
from mlindex.index.lineage import RowMap
from mlindex.order.draws import Draws, TrackDraws, draw
from mlindex.order.hashing import Ints
from mlindex.order.lanes import ascending, divide
from mlindex.order.phase import PartitionName, Phase
from mlindex.stream.partition import Partition
from mlindex.stream.runs import PRESENT, Fetched, Run, RunFinder, decode_runs, holes_of
from mlindex.stream.stream import Stream

# Each chunk and each bundle costs some hundreds of calls, in which threads wait for the GIL.
_CHUNK_RUNS = 64  # Both have at most as many records as that many runs.
_CHUNK_GROWTH = 4  # From one step, so that the first batch waits for nothing else.
_PARTS_OF_RUN = 8  # A bundle's runs are all in the same one.
PLACE_BYTES = 4  # The most that a bundle takes to find a record.


class Pieces(NamedTuple):
    """Records of `source` that are yet to be copied out: `rows` of `batches`, once joined.

    They fill the slots that `holes` marks as present, or all slots if it is None.
    """

    source: str
    batches: Sequence[pa.RecordBatch]
    rows: Ints | None = None  # None for all.
    holes: Ints | None = None

    def at(self, slots: Ints) -> "Pieces":
        """Only `slots`, in that order."""
        rows, holes = slots, None
        if self.holes is not None:
            present = self.holes == PRESENT
            rows, holes = present.cumsum()[slots[present[slots]]] - 1, self.holes[slots]
        return self._replace(rows=rows if self.rows is None else self.rows[rows], holes=holes)

    def copied(self) -> pa.RecordBatch:
        try:
            joined = join(self.batches)
            return joined if self.rows is None else take(joined, self.rows)
        except (pa.ArrowCapacityError, pa.ArrowInvalid) as error:
            raise ArgumentError(
                f"A batch of {self.source!r} cannot be put together ({error}). One field's values "
                "in a batch may take 2 GiB at most, so lower batch_size."
            ) from error


class HeldBundle(NamedTuple):
    """A bundle's records. Counted through its runs, slot i is slot `places[i]` of `records`."""

    records: Pieces
    places: Ints | None  # None where the runs are as they are stored.

    @property
    def nbytes(self) -> int:
        arrays = (one for one in (self.records.holes, self.places) if one is not None)
        return int(self.records.batches[0].get_total_buffer_size() + sum(a.nbytes for a in arrays))

    def at(self, slots: Ints, *, copy: bool) -> tuple[pa.RecordBatch, Ints, Ints | None]:
        """A batch that has the records of `slots` and few others, their rows in it, and the holes.

        Unless it is a `copy`, the batch may keep the whole bundle in memory.
        """
        part = self.records.at(slots if self.places is None else self.places[slots])
        rows = np.asarray(part.rows, np.int64)
        if len(rows) and not copy:
            low, high = int(rows.min()), int(rows.max()) + 1
            if high - low <= 2 * len(rows):
                return part.batches[0][low:high], rows - low, part.holes
        return part.copied(), np.arange(len(rows)), part.holes


class Gather:
    """Where the records of `drawn` lie. `row_map` is given if some of its rows have been removed.

    Slot i holds the record at `_within[i]` of `runs[_run_numbers[i]]`.
    """

    def __init__(
        self, drawn: TrackDraws, partition: Partition, row_map: RowMap | None, finder: RunFinder
    ) -> None:
        self.partition, self.row_map = partition, row_map
        self.track, self.order, self.slots = drawn.track, drawn.order, len(drawn.positions)
        order, passes = drawn.order, drawn.passes
        fingerprint = order.numbering.fingerprint if row_map else None
        if order.is_whole:
            self.runs = [Run(0, order.rows, None, fingerprint)]
            self._run_numbers = np.zeros(self.slots, np.int64)
            self._within = order.rows_at(passes, drawn.positions)
            return
        places = order.places(passes, drawn.positions)
        first_pass = int(passes.min())
        if order.key is not None and passes.max() > first_pass:  # Unshuffled ones share their runs.
            places = places + (passes - first_pass) * (order.run_count * order.run_rows)
        run_places, self._within = divide(places, order.run_rows)
        run_places, self._run_numbers = np.unique(run_places, return_inverse=True)
        self.runs = finder.find(order, first_pass, run_places, fingerprint)

    @cached_property
    def _last_slots(self) -> Ints:
        """The last slot that uses each run."""
        last = np.empty(len(self.runs), np.int64)
        last[self._run_numbers] = np.arange(self.slots)
        return last

    @cached_property
    def _reached(self) -> dict[Run, int]:
        """The last place in each run that these slots use."""
        return dict(zip(self.runs, self._within[self._last_slots].tolist(), strict=True))

    def finished_by(self, turn: int) -> list[int]:
        """For each run, after how many slots it is finished, unless later slots use it.

        It is when its last place is used, or when the lanes have had two turns without it. A turn
        of all lanes takes `turn` slots.
        """
        goes_on = self.order.is_whole | (self._within[self._last_slots] + 1 < self.order.run_rows)
        counts: list[int] = (self._last_slots + 1 + 2 * turn * goes_on).tolist()
        return counts

    def bundled(self, runs: Iterable[Run], most_bytes: int) -> Iterator[list[Run]]:
        """Some of `self.runs`, in bundles.

        A bundle is held until all its runs are used up, so they must be about equally far along.
        """

        def progress(run: Run) -> tuple[int, int]:
            return run.pass_number or 0, self._reached[run] * _PARTS_OF_RUN // self.order.run_rows

        run_bytes = self.order.run_rows * self.partition.row_bytes
        most = max(1, min(_CHUNK_RUNS, int(most_bytes / run_bytes)))
        for _, group in itertools.groupby(sorted(runs, key=progress), progress):
            alike = list(group)
            yield from (alike[first : first + most] for first in range(0, len(alike), most))

    def decode(self, runs: Sequence[Run], fetched: Sequence[Fetched]) -> HeldBundle:
        stored = self._stored(fetched)
        if runs[0].pass_number is None:
            return HeldBundle(stored, None)
        starts, passes = np.array([(run.start, run.pass_number) for run in runs]).T
        orders = self.order.run_orders(passes, starts // self.order.run_rows)
        sizes = np.array([len(order) for order in orders])
        firsts = sizes.cumsum() - sizes
        # Lanes take turns, so all runs are equally many turns past the places that they reached.
        reached = firsts + [self._reached[run] for run in runs]
        turns = np.arange(sizes.sum()) - np.repeat(reached, sizes)
        by_turn = ascending(turns - turns.min())
        in_turns = stored.at((np.concatenate(orders) + np.repeat(firsts, sizes))[by_turn])
        records = Pieces(stored.source, [in_turns.copied()], holes=in_turns.holes)
        return HeldBundle(records, inverse(by_turn).astype(np.min_scalar_type(len(by_turn) - 1)))

    def collect(
        self,
        numbers: Sequence[int],
        firsts: Sequence[int],
        bundles: Iterable[tuple[HeldBundle, bool]],
    ) -> Pieces:
        """Find the records. Run i begins at slot `firsts[i]` of bundle `numbers[i]`.

        Each of `bundles` comes with whether it is dropped before the next is asked for.
        """
        origins = np.array(numbers)[self._run_numbers]
        by_bundle = ascending(origins)
        slots = (np.array(firsts)[self._run_numbers] + self._within)[by_bundle]
        bounds = itertools.pairwise([0, *np.bincount(origins).cumsum().tolist()])
        batches, rows, holes, count = [], [], None, 0
        for (bundle, dropped), (start, stop) in zip(bundles, bounds, strict=True):
            batch, own_rows, own_holes = bundle.at(slots[start:stop], copy=dropped)
            batches.append(batch)
            rows.append(own_rows + count)
            count += len(batch)
            if own_holes is not None:
                holes = np.full(self.slots, PRESENT) if holes is None else holes
                holes[start:stop] = own_holes
        pieces = Pieces(self.track.source, batches, np.concatenate(rows), holes)
        return pieces.at(inverse(by_bundle))

    def _stored(self, fetched: Sequence[Fetched]) -> Pieces:
        """The records of some runs in their stored order, with the columns that records have."""
        source = self.partition.source
        decoded = list(zip(fetched, decode_runs(source.schema, fetched), strict=True))
        held = [(run.rows, stored) for run, stored in decoded if stored is not None]
        holes = None
        if any(stored is None or run.removed is not None for run, stored in decoded):
            holes = np.concatenate([holes_of(run, held=one is not None) for run, one in decoded])
        batches = [stored for _, stored in held] or [empty_batch(source.schema)]
        rows = [np.arange(some.start, some.stop) for some, _ in held] or [np.arange(0)]
        records = self.partition.shape(Pieces(source.name, batches).copied(), np.concatenate(rows))
        return Pieces(source.name, [records], holes=holes)


class Plan(NamedTuple):
    """Chunk `number` holds `draws` from step `start` on. `gathers` match their `by_track`."""

    number: int
    start: int
    draws: Draws
    gathers: list[Gather]


def plans(stream: Stream, step: int, stop: int | None, chunk_bytes: int) -> Iterator[Plan]:
    most, phase, limit = 1, None, 1
    finders = defaultdict[PartitionName, RunFinder](RunFinder)
    for number in itertools.count():
        if step == stop:
            return
        current, _ = stream.timeline.phase_at(step)
        if current is not phase:
            phase, limit = current, _steps_per_chunk(stream, current, chunk_bytes)
        most = min(most, limit, limit if stop is None else stop - step)
        draws = draw(stream.timeline, step, most, stream.share)
        # The limit is for average steps, and these may all fall on a source of large records.
        while len(draws.sizes) > 1 and _bytes_of(stream, draws) > 2 * chunk_bytes:
            draws = draw(stream.timeline, step, len(draws.sizes) // 2, stream.share)
        gathers = [
            Gather(p, stream.partition_of(p.track), stream.row_map(p), finders[p.track.name])
            for p in draws.by_track
        ]
        yield Plan(number, step, draws, gathers)
        step += len(draws.sizes)
        most *= _CHUNK_GROWTH


def _bytes_of(stream: Stream, draws: Draws) -> float:
    return sum(len(p.positions) * stream.partition_of(p.track).row_bytes for p in draws.by_track)


def _steps_per_chunk(stream: Stream, phase: Phase, chunk_bytes: int) -> int:
    tracks = [track for track in phase.tracks if track.weight]
    total = sum(track.weight for track in tracks)
    runs = nbytes = 0.0  # What an average step takes.
    for track in tracks:
        records = track.weight / total * track.batch / stream.share.num_replicas
        runs += records / track.run_rows
        nbytes += records * stream.partition_of(track).row_bytes
    return max(1, int(min(_CHUNK_RUNS / runs, chunk_bytes / nbytes)))
