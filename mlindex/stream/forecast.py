"""What a job will draw, hold and request, worked out without reading a record."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from mlindex.order.phase import Cursor, PartitionName, Phase, Track
from mlindex.stream.stream import MemoryLimits, Stream

_MOST_LOOKED_UP = 1 << 20  # Of more slots, the empty ones are estimated from their share.


@dataclass(frozen=True)
class Intake:
    """What all ranks together draw from a partition of `rows` records, `batch` at a step.

    `due` is the steps that its weights stand for. Records that an update has removed count
    neither in `rows` nor as `drawn`.
    """

    source: str
    bucket: str | None
    rows: int
    batch: int
    steps: int
    drawn: int
    due: float

    @property
    def name(self) -> PartitionName:
        return self.source, self.bucket

    @property
    def passes(self) -> float:
        return self.drawn / max(1, self.rows)

    @property
    def repeats(self) -> int:
        """The draws of a record that has been drawn before."""
        return max(0, self.drawn - self.rows)


@dataclass(frozen=True)
class Forecast:
    """The estimates are for one rank. `requests` leaves out those for branches.

    `lanes_bytes` is what the lanes need, whether or not there is room for it.
    """

    steps: range
    intakes: list[Intake]
    memory_bytes: int
    requests: int
    bytes_read: int
    lanes_bytes: int


def forecast(stream: Stream, steps: range) -> Forecast:
    turns, drawn = Counter[PartitionName](), Counter[PartitionName]()
    due = defaultdict[PartitionName, float](float)
    tracks: dict[PartitionName, Track] = {}
    lanes_bytes = requests = bytes_read = 0.0
    for phase, span in stream.timeline.phases_over(steps):
        held, total = 0.0, sum(track.weight for track in phase.tracks)
        has_removals = bool(stream.renumbering.removals(phase))
        for track, before, count in _turns(phase, span):
            records = _records(phase, track, before + count) - _records(phase, track, before)
            tracks[track.name] = track
            turns[track.name] += count
            own = range(before, before + count)
            drawn[track.name] += records - (
                _empty_slots(stream, phase, track, own) if has_removals else 0
            )
            due[track.name] += len(span) * track.weight / total
            meta = stream.partition_of(track).meta
            runs_held, runs_read, whole = _runs(phase, track, records, stream.share.num_replicas)
            part = min(1.0, track.run_rows / meta.rows)  # Of the partition, in one run.
            held += runs_held * part * meta.decoded_bytes
            bytes_read += runs_read * part * meta.stored_bytes
            requests += min(1, runs_read) if whole else runs_read
        lanes_bytes = max(lanes_bytes, held)
    if (first := stream.timeline.phases[0]).start == 0:
        # A bucket has no weight from the start if its max_passes do not fill one batch.
        sources = {source for source, _ in tracks}
        tracks = {t.name: t for t in first.tracks if not t.weight and t.source in sources} | tracks
    today = {name: partition.meta.rows for name, partition in stream.partitions.items()}
    intakes = [
        Intake(*name, today.get(name, 0), track.batch, turns[name], drawn[name], due[name])
        for name, track in tracks.items()
    ]
    limits = MemoryLimits.of(stream.options.memory_bytes)
    memory = min(stream.options.memory_bytes, lanes_bytes + min(limits.chunks, lanes_bytes))
    return Forecast(steps, intakes, *map(round, (memory, requests, bytes_read, lanes_bytes)))


def steps_by_partition(stream: Stream, steps: range) -> Counter[PartitionName]:
    counts = Counter[PartitionName]()
    for phase, span in stream.timeline.phases_over(steps):
        for track, _, count in _turns(phase, span):
            counts[track.name] += count
    return counts


def steps_by_source(stream: Stream, steps: range) -> Counter[str]:
    counts = Counter[str]()
    for (source, _), count in steps_by_partition(stream, steps).items():
        counts[source] += count
    return counts


def _turns(phase: Phase, steps: range) -> list[tuple[Track, int, int]]:
    """Each drawn track, with its turns in this phase before `steps` and in them."""
    before = phase.turns_at(steps.start)
    counts = (phase.turns_at(steps.stop) - before).tolist()
    turns = zip(phase.tracks, before.tolist(), counts, strict=True)
    return [turn for turn in turns if turn[0].weight]


def _records(phase: Phase, track: Track, turns: int) -> int:
    """The records in a track's first `turns` turns of the phase."""
    if phase.rules.endless or phase.rules.drop_last:
        return turns * track.batch
    cursor = phase.cursors[phase.tracks.index(track)]
    first, left = phase.steps_left(track, cursor), cursor.rows - cursor.offset
    if turns < first:
        return turns * track.batch
    passes, rest = divmod(turns - first, -(-track.rows // track.batch))
    return left + passes * track.rows + rest * track.batch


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


def _empty_slots(stream: Stream, phase: Phase, track: Track, turns: range) -> int:
    """In these `turns` of `track`, the slots of records that an update has removed."""
    cursor, rules = phase.cursors[phase.tracks.index(track)], phase.rules
    start, stop = (cursor.offset + _records(phase, track, n) for n in (turns.start, turns.stop))
    # The pass in progress ends at `end`, and each later one has `length` slots.
    end, length = cursor.rows, track.rows
    if rules.drop_last:
        end = cursor.offset + phase.steps_left(track, cursor) * track.batch
        length -= length % track.batch
    parts = [(cursor, cursor.rows, range(start, min(stop, end)))]
    later = Cursor.beginning(cursor.pass_number + 1, track)
    parts.append((later, length, range(max(0, start - end), stop - end)))
    empty = 0
    for first, size, slots in parts:
        row_map = stream.renumbering.row_map(track.name, first.numbering)
        if not (slots and row_map and row_map.drops):
            continue
        if len(slots) > _MOST_LOOKED_UP:  # This is exact for whole passes.
            empty += len(slots) * (row_map.rows - row_map.kept) // row_map.rows
            continue
        passes, positions = np.divmod(np.arange(slots.start, slots.stop), size)
        rows = phase.pass_order(track, first).rows_at(first.pass_number + passes, positions)
        empty += int((row_map.new_rows(rows) < 0).sum())
    return empty
