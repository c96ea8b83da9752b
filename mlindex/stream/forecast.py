"""What a job will draw, hold and request, worked out without reading a record."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from mlindex.order.phase import PartitionName, Phase, Track, partition_label
from mlindex.stream.stream import MemoryLimits, Stream
from mlindex.wording import counted, option

_MANY_PASSES = 20
_MOST_NAMED = 3  # Partitions with one fault that each get a warning of their own.


@dataclass(frozen=True)
class Intake:
    """What all ranks together draw from a partition of `rows` records, `batch` at a step.

    `due` is the steps that its weights stand for.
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
    intakes = [Intake(*n, t.rows, t.batch, turns[n], drawn[n], due[n]) for n, t in tracks.items()]
    warnings = _partition_warnings(intakes, steps)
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


def _partition_warnings(intakes: list[Intake], steps: range) -> list[str]:
    total = sum(intake.rows for intake in intakes)

    def notes(found: list[Intake], fault: Callable[[Intake], str], advice: str = "") -> list[str]:
        """A note for each of `found`, or if they are many, one for the first."""
        if len(found) <= _MOST_NAMED:
            return [f"{partition_label(one.name)} {fault(one)}.{advice}" for one in found]
        return [
            f"{partition_label(found[0].name)} {fault(found[0])}. The same goes for "
            f"{len(found) - 1:,} more. Together they hold "
            f"{sum(one.rows for one in found) / total:.1%} of the records.{advice}"
        ]

    def too_small(one: Intake) -> str:
        sizes = f"it has {counted(one.rows, 'record')}, and a step takes {one.batch:,}"
        return f"is smaller than a batch: {sizes}"

    repeated = sorted((i for i in intakes if i.passes >= _MANY_PASSES), key=lambda i: -i.passes)
    small = sorted((i for i in intakes if i.rows < i.batch), key=lambda i: i.rows / i.batch)
    unused = sorted((i for i in intakes if not i.steps), key=lambda i: -i.rows)
    fewest = max((i.rows + 1 for i in small if i.bucket is not None), default=None)
    advice = f" {option('min_bucket', fewest)} leaves such buckets out." if fewest else ""
    return [
        *notes(repeated, lambda one: f"is repeated {one.passes:,.0f} times"),
        *notes(small, too_small, advice),
        *notes(unused, lambda _: f"is never drawn in these {len(steps):,} steps"),
    ]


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
