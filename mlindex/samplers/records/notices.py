"""Warnings of a job that will run, but not as its arguments suggest."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from mlindex.errors import ArgumentError, warn
from mlindex.order.phase import Phase, Rules, Track, partition_label
from mlindex.order.schedule import SMALLEST_WINDOW, WINDOW
from mlindex.order.timeline import Stages, Wanted, first_chance
from mlindex.samplers.records.shares import Blend
from mlindex.wording import counted, option


def weights_by_source(tracks: Iterable[Track]) -> Counter[str]:
    weights = Counter[str]()
    for track in tracks:
        weights[track.source] += track.weight
    return weights


def warn_of_late_stages(rules: Rules, stages: Stages) -> None:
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


def warn_of_other_shares(last: Phase, step: int, wanted: Wanted, blend: Blend) -> None:
    """Warn if the steps just before a restored `step` had other shares than `wanted` gives them."""
    begun = [start for start in wanted.stages if first_chance(last.rules, start) < max(1, step)]
    ours = wanted.stages[max(begun)]
    rows = {track.name: track.rows for track in last.tracks}
    sources = {track.source for track in last.tracks}
    resized = any(t.source in sources and rows.get(t.name) != t.rows for t in ours)
    if resized and (blend.probabilities is None or blend.share_by):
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


def check_dropped(tracks: Sequence[Track]) -> None:
    small = [track for track in tracks if track.rows < track.batch]
    if not small:
        return
    name = "/".join(filter(None, small[0].name))
    cause = f"{name!r} has {small[0].rows:,} records, and a step takes {small[0].batch:,}"
    if len(small) == len(tracks):
        raise ArgumentError(f"drop_last would leave no steps: {cause}.")
    warn(
        f"drop_last leaves out {len(small)} of {len(tracks)} partitions altogether: {cause}. "
        f"To draw them, use {option('drop_last', False)}."
    )


def warn_of_repeats(rules: Rules, stages: Stages, num_replicas: int) -> None:
    small = {}  # Each track, by name, with the records that a step takes from it.
    for tracks in stages.values():
        total = sum(track.weight for track in tracks)
        for track in tracks:
            taken = track.batch
            if rules.mix != "batch":  # It gets its share of the slots, or at least a rank's batch.
                least = track.batch // num_replicas if rules.mix == "rank" else 0
                taken = max(least, track.batch * track.weight // total)
            if track.rows < taken:
                small[track.name] = track, taken
    if not small:
        return
    worst, taken = min(small.values(), key=lambda found: found[0].rows / found[1])
    advice = f"Lower {option('batch_size')}, or use {option('endless', False)}."
    if worst.bucket is not None:
        fewest = max(track.rows + 1 for track, _ in small.values() if track.bucket is not None)
        advice = f"{option('min_bucket', fewest)} leaves such buckets out."
    others = f", as do those of {len(small) - 1:,} more" if len(small) > 1 else ""
    warn(
        f"{partition_label(worst.name)} has {counted(worst.rows, 'record')} and a step takes "
        f"{taken:,}, so every such step repeats records{others}. {advice}"
    )


def _fractions(tracks: Sequence[Track]) -> dict[str, float]:
    weights = weights_by_source(tracks)
    total = weights.total()
    return {name: weight / total for name, weight in weights.items()}
