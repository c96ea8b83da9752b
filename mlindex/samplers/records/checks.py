"""Stops for a job that would give a wrong result, and warnings for one that may surprise."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlindex.errors import ArgumentError, warn
from mlindex.index.root import HELD_OUT_NAMES, TRAIN, Root, SourceMeta
from mlindex.order.phase import (
    PartitionName,
    Phase,
    Rules,
    Track,
    partition_label,
    weights_by_source,
)
from mlindex.order.schedule import SMALLEST_WINDOW, WINDOW
from mlindex.order.timeline import Curriculum, Timeline, Wanted, changes_at, first_chance
from mlindex.samplers import guards
from mlindex.samplers.records.shares import CheckedBlend
from mlindex.wording import counted, option

_MOST_NEVER_DRAWN = 0.05


def check_sources(
    drawn: Sequence[SourceMeta], blend: CheckedBlend, root: Root, rules: Rules
) -> None:
    if not rules.shuffle:
        guards.refuse_lost_order(replace(root, all_sources=tuple(drawn)))
    names = {source.name for source in drawn}
    for name in (source.name for source in drawn):
        if (training := training_beside(name)) in names and not blend.names(name):
            selecting = option("select_sources", [training], flag="--select")
            raise ArgumentError(
                f"The index has the sources {training!r} and {name!r}, and this job would draw "
                f"both. Choose with {selecting}, or select both. Of the samplers, "
                "MultiLevelBatchSamplerMultiSource selects."
            )


def training_beside(name: str) -> str | None:
    """For a source called "test", "val" or the like, the name of the "train" in its folder."""
    folder, slash, last = name.rpartition("/")
    return f"{folder}{slash}{TRAIN}" if last in HELD_OUT_NAMES else None


def refuse_empty(names: Sequence[str]) -> None:
    if names:
        raise ArgumentError(f"Source {names[0]!r} is empty, but has been given a share.")


def warn_of_emptied(names: Sequence[str]) -> None:
    warn(
        f"An update has emptied {', '.join(map(repr, names))}. The job goes on, and the other "
        "sources share those steps."
    )


def refuse_unchosen_end(argument: str) -> None:
    raise ArgumentError(
        f"This split is held out, so by default an iteration draws each record once, which "
        f"excludes {argument}. To evaluate on every record, leave that out. To keep it and draw "
        f"without end, pass {option('endless', True)}."
    )


def refuse_unchosen_mix(sources: Mapping[str, SourceMeta], timeline: Timeline) -> None:
    """Sources that are one data set's classes or languages may or may not belong in one batch."""
    if not any(source.family for source in sources.values()):
        return
    drawn = {track.source for phase in timeline.phases for track in phase.drawn}
    for family, count in Counter(sources[name].family for name in drawn & sources.keys()).items():
        if family is not None and count > 1:
            raise ArgumentError(
                f"{count:,} of these sources were split off from one data set by --source-by. For "
                f"batches that hold all of them by their shares, as classes need, pass "
                f"{option('mix', 'record')}. For batches of a single source, pass "
                f"{option('mix', 'batch')}."
            )


def refuse_unchosen_padding(phase: Phase, num_replicas: int) -> None:
    short = phase.short_steps(phase.epoch + 1).values() if num_replicas > 1 else ()
    if repeats := sum(max(0, num_replicas - records) for records in short):
        guards.refuse_unchosen_padding(repeats, num_replicas)


def warn_of_late_stages(rules: Rules, stages: Curriculum) -> None:
    late = [start for start in sorted(stages) if first_chance(rules, start) != start]
    if not late:
        return
    start, real = late[0], first_chance(rules, late[0])
    is_skipped = any(start < other <= real for other in stages)
    outcome = f"would begin at step {real:,}, where a later one replaces it"
    others = f" Also late: {counted(len(late) - 1, 'other stage')}." if late[1:] else ""
    common = math.gcd(*stages)
    window = next((n for n in range(WINDOW, SMALLEST_WINDOW - 1, -1) if not common % n), None)
    advice = option("window", window) if window else f"multiples of {option('window')}"
    warn(
        f"With {option('mix', rules.mix)}, shares change only at the end of a window of "
        f"{rules.window:,} steps. So the stage for step {start:,} "
        f"{outcome if is_skipped else f'begins at step {real:,}'}.{others} "
        f"To begin on time, use {advice} or {option('mix', 'batch')}."
    )


def nothing_left(step: int) -> str:
    return (
        f"At step {step:,}, every source that is to be drawn has reached its "
        f"{option('max_passes')}. Stop before that step, raise a limit, or add a source with none."
    )


def warn_of_other_shares(last: Phase, step: int, wanted: Wanted, blend: CheckedBlend) -> None:
    """Warn if the steps just before a restored `step` had other shares than `wanted` gives them."""
    begun = [start for start in wanted.stages if changes_at(last, start) < max(1, step)]
    ours = wanted.stages[max(begun)]
    rows = {track.name: track.rows for track in last.tracks}
    sources = {track.source for track in last.tracks}
    resized = any(t.source in sources and rows.get(t.name) != t.rows for t in ours)
    if resized and (not blend.curriculum or blend.share_by):
        return  # These shares follow the sources' sizes.
    spent = {t.name for t in last.tracks if not t.weight and t.source in wanted.max_passes}
    before = _fractions(last.drawn)
    after = _fractions([track for track in ours if track.name not in spent])
    moved = {name: abs(before.get(name, 0) - after.get(name, 0)) for name in {**before, **after}}
    name = max(moved, key=moved.__getitem__, default=None)
    if before and name is not None and moved[name] > 1e-9:
        warn(
            f"The shares differ from those in the state: {name!r} had {before.get(name, 0):.2%} of "
            f"the steps, and now gets {after.get(name, 0):.2%}. If that is not meant, make the "
            "sampler with the sources and shares that it had."
        )


def check_dropped(rules: Rules, tracks: Sequence[Track]) -> None:
    """A partition or pooled bucket that cannot fill one step is never drawn with drop_last."""
    sizes = _rows_to_fill_a_step(rules, tracks)
    small = [track for track in tracks if sizes[track] < track.batch]
    if not small:
        return
    worst = max(small, key=sizes.__getitem__)
    lost, total = (sum(track.rows for track in some) for some in (small, tracks))
    name = "/".join(filter(None, _taker(rules, worst))) or worst.source
    cause = f"{name!r} has {sizes[worst]:,} records, and a step takes {worst.batch:,}"
    if len(small) == len(tracks):
        raise ArgumentError(f"drop_last would leave no steps: {cause}.")
    message = (
        f"drop_last never draws {lost:,} of {total:,} records, whose partitions cannot "
        f"fill a step: {cause}. To draw them, use {option('drop_last', False)}."
    )
    if lost <= _MOST_NEVER_DRAWN * total:
        warn(message)
        return
    remedies = []
    if buckets := [sizes[track] for track in small if track.bucket is not None]:
        remedies.append(option("min_bucket", max(buckets) + 1))
    if len(buckets) < len(small):
        remedies.append(option("select_sources", flag="--select"))
    raise ArgumentError(f"{message} To leave them out, use {' and '.join(remedies)}.")


def _taken_in_a_step(rules: Rules, tracks: Sequence[Track], num_replicas: int) -> list[int]:
    """The records that a step which draws on each track takes from it."""
    if rules.mix == "batch":
        return [track.batch for track in tracks]
    # It gets its share of the steps of its pooled bucket, or of the ranks.
    sharing = [track.bucket if rules.mix == "record" else None for track in tracks]
    totals = Counter[str | None]()
    for track, key in zip(tracks, sharing, strict=True):
        totals[key] += track.weight
    return [
        max(
            t.batch // num_replicas if rules.mix == "rank" else 1, t.batch * t.weight // totals[key]
        )
        for t, key in zip(tracks, sharing, strict=True)
    ]


def warn_of_repeats(rules: Rules, stages: Curriculum, num_replicas: int) -> None:
    small = {}  # Each track, by name, with the records that a step takes from it.
    fewest = 0  # The min_bucket that leaves them all out.
    for tracks in stages.values():
        sizes = _rows_to_fill_a_step(rules, tracks)
        for track, taken in zip(tracks, _taken_in_a_step(rules, tracks, num_replicas), strict=True):
            if track.rows < taken:
                small[track.name] = track, taken
                fewest = max(fewest, sizes[track] + 1 if track.bucket else 0)
    if not small:
        return
    worst, taken = min(small.values(), key=lambda found: found[0].rows / found[1])
    advice = f"Lower {option('batch_size')}, or use {option('endless', False)}."
    if worst.bucket is not None:
        advice = f"{option('min_bucket', fewest)} leaves such buckets out."
    others = f", as do those of {len(small) - 1:,} more" if len(small) > 1 else ""
    warn(
        f"{partition_label(worst.name)} has {counted(worst.rows, 'record')} and a step takes "
        f"{taken:,}, so every such step repeats records{others}. {advice}"
    )


def _taker(rules: Rules, track: Track) -> PartitionName:
    """What fills the steps that draw on `track`."""
    return ("", track.bucket) if rules.mix == "record" else track.name


def _rows_to_fill_a_step(rules: Rules, tracks: Sequence[Track]) -> dict[Track, int]:
    """Each track's records, or those of its pooled bucket."""
    rows = Counter[PartitionName]()
    for track in tracks:
        rows[_taker(rules, track)] += track.rows
    return {track: rows[_taker(rules, track)] for track in tracks}


def _fractions(tracks: Sequence[Track]) -> dict[str, float]:
    weights = weights_by_source(tracks)
    total = weights.total()
    return {name: weight / total for name, weight in weights.items()}
