"""What a job will draw, hold and request, worked out without reading a record."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from mlindex.order.phase import PartitionName, Phase, Track
from mlindex.stream.stream import MemoryLimits, Stream
from mlindex.wording import option

_MANY_PASSES = 20


@dataclass(frozen=True)
class Intake:
    """What all ranks together draw from a partition of `rows` records.

    `due` is the steps that its weights stand for.
    """

    source: str
    bucket: str | None
    rows: int
    steps: int
    drawn: int
    due: float

    @property
    def passes(self) -> float:
        return self.drawn / self.rows

    @property
    def repeats(self) -> int:
        """The draws of a record that has been drawn before."""
        return max(0, self.drawn - self.rows)


@dataclass(frozen=True)
class Forecast:
    """The estimates are for one rank. `requests` leaves out those for branches."""

    steps: range
    intakes: list[Intake]
    memory_bytes: int
    requests: int
    bytes_read: int
    warnings: list[str]


def forecast(stream: Stream, steps: range) -> Forecast:
    turns, drawn = Counter[PartitionName](), Counter[PartitionName]()
    due = defaultdict[PartitionName, float](float)
    tracks: dict[PartitionName, Track] = {}
    lanes_bytes = requests = bytes_read = 0.0
    phases = list(stream.timeline.phases_over(steps))
    for phase, span in phases:
        held, total = 0.0, sum(track.weight for track in phase.tracks)
        for track, before, count in _turns(phase, span):
            records = _records(phase, track, before + count) - _records(phase, track, before)
            tracks[track.name] = track
            turns[track.name] += count
            drawn[track.name] += records
            due[track.name] += len(span) * track.weight / total
            meta = stream.partition_of(track).meta
            runs_held, runs_read, whole = _runs(phase, track, records, stream.share.num_replicas)
            part = min(1.0, track.run_rows / meta.rows)  # Of the partition, in one run.
            held += runs_held * part * meta.decoded_bytes
            bytes_read += runs_read * part * meta.stored_bytes
            requests += min(1, runs_read) if whole else runs_read
        lanes_bytes = max(lanes_bytes, held)
    intakes = [Intake(*n, t.rows, turns[n], drawn[n], due[n]) for n, t in tracks.items()]
    warnings = [note for i in intakes for note in _warnings(i, tracks[i.source, i.bucket], steps)]
    rules = stream.timeline.rules
    if rules.endless and len(phases) > 1:
        warnings += _drift_warnings(intakes, rules.window)
    if rules.endless and len(steps) < rules.window and any(i.bucket for i in intakes):
        warnings.append(
            f"These steps are fewer than a window of {rules.window:,}, so they draw the buckets "
            f"unevenly. For whole epochs, use {option('endless', False)}."
        )
    limits = MemoryLimits.of(stream.options.memory_bytes)
    if lanes_bytes > limits.runs:
        warnings.append(
            f"The lanes need {lanes_bytes / 1e6:,.0f} MB on each rank, and memory_bytes leaves "
            f"them {limits.runs / 1e6:,.0f} MB. Raise it, or blocks will be read many times over."
        )
    memory = min(stream.options.memory_bytes, lanes_bytes + min(limits.chunks, lanes_bytes))
    return Forecast(steps, intakes, round(memory), round(requests), round(bytes_read), warnings)


def steps_by_source(stream: Stream, steps: range) -> Counter[str]:
    counts = Counter[str]()
    for phase, span in stream.timeline.phases_over(steps):
        for track, _, count in _turns(phase, span):
            counts[track.source] += count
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


def _warnings(intake: Intake, track: Track, steps: range) -> list[str]:
    name = f"Source {intake.source!r}"
    if intake.bucket is not None:
        name = f"Bucket {intake.bucket!r} of {intake.source!r}"
    notes = []
    if intake.passes >= _MANY_PASSES:
        notes.append(f"{name} is repeated {intake.passes:,.0f} times.")
    if intake.rows < track.batch:
        notes.append(
            f"{name} is smaller than a batch: it has {intake.rows:,} records, and a step takes "
            f"{track.batch:,}."
        )
    if not intake.steps:
        notes.append(f"{name} is never drawn in these {len(steps):,} steps.")
    return notes


def _drift_warnings(intakes: list[Intake], window: int) -> list[str]:
    """The sources that are further from their due than a window's shuffle would put them."""
    steps, due = Counter[str](), defaultdict[str, float](float)
    for intake in intakes:
        steps[intake.source] += intake.steps
        due[intake.source] += intake.due
    return [
        f"Source {name!r} gets {count:,} steps where its shares add up to {due[name]:,.0f}, as "
        "each stage rounds by itself. Use fewer stages, or change shares with set_probabilities."
        for name, count in steps.items()
        if abs(count - due[name]) > 5 + 3 * math.sqrt(min(due[name], window / 4))
    ]
