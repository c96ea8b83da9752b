"""What a job will draw, hold and request, worked out without reading a record."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from mlindex.index.lineage import RowMap
from mlindex.order.passes import Numbering
from mlindex.order.phase import Cursor, PartitionName, Phase, Track
from mlindex.stream.gather import PLACE_BYTES
from mlindex.stream.stream import Stream

# Which rows of a track's numbering count as removed.
_RowMaps: TypeAlias = Callable[[Track, Numbering], RowMap | None]

_MOST_LOOKED_UP = 1 << 20  # Of more slots, the empty ones are estimated from their share.
_HEADROOM = 1.25  # A finished run is held until the others of its bundle are finished too.


@dataclass(frozen=True)
class Intake:
    """What all ranks together draw from a partition of `rows` records, `batch` at a step.

    Where sources share a step, each has its part of it. `due` is the steps that the partition's
    weights stand for. Records that an update has removed count neither in `rows` nor as `drawn`.
    """

    source: str
    bucket: str | None
    rows: int
    batch: int
    steps: float
    drawn: int
    due: float

    @property
    def name(self) -> PartitionName:
        return self.source, self.bucket

    @property
    def repeats(self) -> int:
        """The draws of a record that has been drawn before."""
        return max(0, self.drawn - self.rows)


@dataclass(frozen=True)
class Forecast:
    """The estimates are for one rank. `requests` leaves out those for branches.

    `lanes_bytes` is the most that the lanes need, whether or not there is room for it.
    """

    steps: range
    intakes: list[Intake]
    memory_bytes: int
    requests: int
    bytes_read: int
    lanes_bytes: int


class Consumption:
    """Counts what a job has drawn so far. It keeps the sum over the phases that are over."""

    def __init__(self) -> None:
        self._next: Phase | None = None  # The first that is not in the sum.
        self._records = Counter[PartitionName]()

    def at(self, stream: Stream, step: int) -> tuple[Counter[PartitionName], dict[str, float]]:
        """Each partition's records before `step`, and each source's passes."""
        phases = stream.timeline.before(step)
        start = next((phase.start for phase in phases if phase is self._next), None)
        records = self._records
        if start is None:  # If earlier phases are forgotten, their passes count at today's size.
            start, places = phases[0].start, zip(phases[0].tracks, phases[0].cursors, strict=True)
            records = Counter({t.name: c.pass_number * t.rows + c.offset for t, c in places})
        last = phases[-1]
        # A record that was drawn counts, even if an update has removed it since.
        drawn_in = partial(_records_in, stream, stream.renumbering.row_map_until)
        self._next, self._records = last, records + drawn_in(range(start, last.start))
        passed, rows = defaultdict[str, float](float), Counter[str]()
        for track, cursor in zip(last.tracks, last.cursors_at(step), strict=True):
            if track.weight or cursor.pass_number or cursor.offset:
                passed[track.source] += track.rows * (
                    cursor.pass_number + cursor.offset / cursor.rows
                )
                rows[track.source] += track.rows
        passes = {source: passed[source] / count for source, count in rows.items()}
        return self._records + drawn_in(range(last.start, step)), passes


class _TrackSpan(NamedTuple):
    """Track `number` of a phase in some steps. Its `slots` count from its cursor."""

    number: int
    track: Track
    steps: float
    slots: range


def forecast(stream: Stream, steps: range) -> Forecast:
    turns, due = defaultdict[PartitionName, float](float), defaultdict[PartitionName, float](float)
    row_map = stream.renumbering.row_map
    drawn = _records_in(stream, lambda track, numbering: row_map(track.name, numbering), steps)
    tracks: dict[PartitionName, Track] = {}
    most_held = lanes_bytes = requests = bytes_read = 0.0
    for phase, span in stream.timeline.phases_over(steps):
        held, places, total = 0.0, 0.0, sum(phase.weights)
        for number, track, count, slots in _parts(phase, span):
            records = len(slots)
            tracks[track.name] = track
            turns[track.name] += count
            due[track.name] += len(span) * phase.weights[number] / total
            meta = stream.partition_of(track).meta
            runs_held, runs_read, whole = _runs(phase, track, records, stream.share.num_replicas)
            part = min(1.0, track.run_rows / meta.rows)  # Of the partition, in one run.
            held += runs_held * part * meta.decoded_bytes
            places += runs_held * part * meta.rows * PLACE_BYTES
            bytes_read += runs_read * part * meta.stored_bytes
            requests += min(1, runs_read) if whole else runs_read
        most_held = max(most_held, held)
        lanes_bytes = max(lanes_bytes, _HEADROOM * (held + places))
    today = {name: partition.meta.rows for name, partition in stream.partitions.items()}
    intakes = [
        Intake(*name, today.get(name, 0), track.batch, turns[name], drawn[name], due[name])
        for name, track in tracks.items()
    ]
    limits = stream.limits(stream.options.memory_bytes)
    memory = min(stream.options.memory_bytes, most_held + min(limits.chunks, most_held))
    return Forecast(steps, intakes, *map(round, (memory, requests, bytes_read, lanes_bytes)))


def steps_by_partition(stream: Stream, steps: range) -> defaultdict[PartitionName, float]:
    counts = defaultdict[PartitionName, float](float)
    for phase, span in stream.timeline.phases_over(steps):
        for part in _parts(phase, span):
            counts[part.track.name] += part.steps
    return counts


def steps_by_source(stream: Stream, steps: range) -> defaultdict[str, float]:
    counts = defaultdict[str, float](float)
    for (source, _), count in steps_by_partition(stream, steps).items():
        counts[source] += count
    return counts


def _records_in(stream: Stream, maps: _RowMaps, steps: range) -> Counter[PartitionName]:
    records = Counter[PartitionName]()
    for phase, span in stream.timeline.phases_over(steps):
        has_removals = bool(stream.renumbering.removals(phase))
        for part in _parts(phase, span):
            empty = _empty_slots(maps, phase, part) if has_removals else 0
            records[part.track.name] += len(part.slots) - empty
    return records


def _parts(phase: Phase, steps: range) -> Iterator[_TrackSpan]:
    """Those of the drawn tracks."""
    before, after = phase.totals_at(steps.start), phase.totals_at(steps.stop)
    turns = (after.turns - before.turns).tolist()
    slots = list(map(range, before.records.tolist(), after.records.tolist()))
    pooled = Counter[str | None]()
    for track, own in zip(phase.tracks, slots, strict=True) if phase.is_pooled else ():
        pooled[track.bucket] += len(own)
    for number, track in enumerate(phase.tracks):
        if track.weight:
            part = len(slots[number]) / (pooled[track.bucket] or 1) if phase.is_pooled else 1
            yield _TrackSpan(number, track, turns[number] * part, slots[number])


def _runs(phase: Phase, track: Track, records: int, ranks: int) -> tuple[float, float, bool]:
    """The runs that one rank holds and reads, and whether it reads them in one request."""
    all_runs = max(1.0, track.rows / track.run_rows)
    order = phase.pass_order(track)
    if order.is_whole or (order.key is None and all_runs == 1):
        return all_runs, all_runs if records else 0, True
    own_lanes = math.ceil(track.lanes / ranks)
    held = min(own_lanes, all_runs * own_lanes / track.lanes + 1)
    # Each pass opens a run in every lane. Ranks that share a lane each read all of it.
    opened = held * math.ceil(records / track.rows)
    streamed = records / track.lanes * own_lanes / track.run_rows
    return held, opened + (streamed if track.lanes < all_runs else 0), False


def _empty_slots(maps: _RowMaps, phase: Phase, part: _TrackSpan) -> int:
    """Among the slots of `part`, those of records that an update has removed."""
    track, cursor = part.track, phase.cursors[part.number]
    start, stop = cursor.offset + part.slots.start, cursor.offset + part.slots.stop
    # The pass in progress ends at `end`, and each later one has `length` slots.
    end, length = cursor.rows, track.rows
    if phase.rules.drop_last:
        end = cursor.offset + int(phase.totals_in(phase.epoch).records[part.number])
        length = int(phase.totals_in(phase.epoch + 1).records[part.number])
    parts = [(cursor, cursor.rows, range(start, min(stop, end)))]
    later = Cursor.beginning(cursor.pass_number + 1, track)
    parts.append((later, length, range(max(0, start - end), stop - end)))
    empty = 0
    for first, size, slots in parts:
        row_map = maps(track, first.numbering)
        if not (slots and row_map and row_map.drops):
            continue
        if len(slots) > _MOST_LOOKED_UP:  # This is exact for whole passes.
            empty += len(slots) * (row_map.rows - row_map.kept) // row_map.rows
            continue
        passes, positions = np.divmod(np.arange(slots.start, slots.stop), size)
        rows = phase.pass_order(track, first).rows_at(first.pass_number + passes, positions)
        empty += int((row_map.new_rows(rows) < 0).sum())
    return empty
