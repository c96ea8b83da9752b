"""`plan`'s warnings: one for each kind of fault, however many buckets have it, with its remedy."""

import json
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mlindex.cli.pages.text import share, some
from mlindex.order.limits import first_step
from mlindex.order.phase import PartitionName, partition_label
from mlindex.samplers.records.steps import IndexSteps
from mlindex.stream.forecast import Forecast, Intake, steps_by_partition
from mlindex.wording import counted, in_bytes, option

_MANY_PASSES = 20
_MOST_NAMED = 3
_MOST_LEFT_OUT = 0.1  # Of any source. Past this, a smaller batch is the better remedy.
_MOST_STEPS = 10**12
_MEMORY_STEP = 1 << 20


class Advice(NamedTuple):
    fault: str
    remedy: str


class _Fit(NamedTuple):
    """Settings with which every step can be filled, and the most that they take from a source."""

    text: str
    most_lost: float
    shrinks: bool


def advice_on(
    steps: IndexSteps, expected: Forecast, *, in_config: bool, has_state: bool
) -> list[Advice]:
    """With `in_config`, remedies name a config's keys. A state's mix can no longer change."""
    job = _Adviser(steps, expected, in_config, has_state)
    found = job.repeated(), job.small(), job.unused(), job.starved(), job.unshuffled()
    return [advice for advice in found if advice]


class _Adviser:
    def __init__(
        self, steps: IndexSteps, expected: Forecast, in_config: bool, has_state: bool
    ) -> None:
        self._steps, self._expected, self._span = steps, expected, expected.steps
        self._in_config, self._has_state = in_config, has_state
        self._timeline, self._rules = steps.stream.timeline, steps.stream.timeline.rules
        self._intakes = [intake for intake in expected.intakes if intake.rows]
        self._sizes = _by_source(self._intakes, lambda one: one.rows)
        self._rows = self._sizes.total()
        self._ranks = steps.ranks.num_replicas
        self._is_pooled = self._rules.mix == "record"
        self._due, self._pooled_rows = defaultdict[str | None, float](float), Counter[str | None]()
        for one in self._intakes:
            self._due[one.bucket] += one.due
            self._pooled_rows[one.bucket] += one.rows

    def repeated(self) -> Advice | None:
        """By source, since its buckets keep pace with each other unless they are `small`."""
        drawn = _by_source(self._intakes, lambda one: one.drawn)
        passes = {name: drawn[name] / rows for name, rows in self._sizes.items()}
        names = sorted((n for n in passes if passes[n] >= _MANY_PASSES), key=lambda n: -passes[n])
        if not names:
            return None
        fault = f"Source {names[0]!r} is repeated {passes[names[0]]:,.0f} times."
        if names[1:]:
            each = some([f"{name!r} {passes[name]:,.0f} times" for name in names])
            fault = f"{len(names):,} sources are repeated {_MANY_PASSES} times or more: {each}."

        def is_too_long(count: int) -> bool:
            turns = self._turns(count)
            slots = _by_source(self._intakes, lambda one: round(turns[one.name] * one.batch))
            return any(slots[name] >= _MANY_PASSES * self._sizes[name] for name in names)

        count = bisect_left(range(len(self._span)), True, key=is_too_long) - 1
        shorter = f"use --steps {count} to stay under {_MANY_PASSES} passes"
        shorter = shorter if count else "lower the batch size"
        if not self._others_can_take_over(names):
            return Advice(fault, f"Add records, or {shorter}.")
        limits = {name: float(most) for name, most in self._steps.maker.blend.max_passes.items()}
        setting = self._setting("max_passes", limits | dict.fromkeys(names, _MANY_PASSES - 1))
        return Advice(fault, f"Use {setting} to leave those steps to the others, or {shorter}.")

    def small(self) -> Advice | None:
        found = [one for one in self._intakes if self._is_small(one)]
        if not found:
            return None
        worst = min(found, key=lambda one: one.rows / self._taken(one))
        fault = (
            f"{partition_label(worst.name)} is smaller than a batch: it has "
            f"{counted(worst.rows, 'record')}, and a step takes {self._taken(worst):,}."
        )
        fault = self._grouped(found, "are smaller than a batch, so a step repeats records", fault)
        remedy = self._fitting(found)
        if remedy is None:
            selecting = "SELECT_SOURCES" if self._in_config else "--select"
            remedy = f"Add records, or choose other sources with {selecting}."
        return Advice(fault, remedy)

    def unused(self) -> Advice | None:
        # The sampler itself warns of what drop_last leaves out.
        idle = [one for one in self._intakes if not one.steps and not self._is_small(one)]
        found = [one for one in idle if one.rows >= one.batch or not self._rules.drop_last]
        if not found:
            return None
        never = f"never drawn in these {counted(len(self._span), 'step')}"
        worst = max(found, key=lambda one: one.rows)
        fault = f"{partition_label(worst.name)} has {counted(worst.rows, 'record')} and is {never}."
        fault = self._grouped(found, f"are {never}", fault)

        def draws_all(count: int) -> bool:
            turns = self._turns(count)
            return all(turns[one.name] for one in found)

        if count := first_step(draws_all, len(self._span), _MOST_STEPS):
            return Advice(fault, f"Use --steps {count}, by when each has had a turn.")
        if not all(one.due for one in found):
            return Advice(fault, f"Raise {option('max_passes')}, which leaves it no record.")
        return Advice(fault, "Raise the share, or keep it for more steps of the curriculum.")

    def starved(self) -> Advice | None:
        needed, given = self._expected.lanes_bytes, self._steps.stream.options.memory_bytes
        limits = self._steps.stream.limits
        if needed <= (room := limits(given).runs):
            return None
        sizes = range(0, 2 * needed + 2 * _MEMORY_STEP, _MEMORY_STEP)
        enough = sizes[bisect_left(sizes, needed + 1, key=lambda n: limits(n).runs)]
        setting = f"MEMORY_BYTES: {enough} in the config's READ"
        return Advice(
            f"The lanes need {in_bytes(needed)} on each rank, and memory_bytes leaves them "
            f"{in_bytes(room)}, so blocks will be read many times over.",
            f"Use {setting if self._in_config else option('memory_bytes', enough)}.",
        )

    def unshuffled(self) -> Advice | None:
        sources = (self._steps.maker.sources[name] for name in self._sizes)
        names = [repr(source.name) for source in sources if source.is_large and not source.shuffled]
        if not names or not self._rules.shuffle or self._steps.held_out:
            return None
        return Advice(
            f"The build of {some(names)} did not shuffle, and a sampler mixes so many records only "
            "a few runs at a time. If the input was sorted, batches will be lopsided.",
            "Build a shuffled copy with `mlindex build INDEX -o NEW --shuffle`.",
        )

    def _taken(self, one: Intake) -> int:
        """The records of a step that draws it. Where sources share a step, it has its share."""
        if self._rules.mix == "batch":
            return one.batch
        if self._is_pooled:
            return max(1, round(one.batch * one.due / (self._due[one.bucket] or 1)))
        return max(one.batch // self._ranks, int(one.batch * one.due / len(self._span)))

    def _is_small(self, one: Intake) -> bool:
        """In an epoch it would only give a short batch."""
        return self._rules.endless and one.rows < self._taken(one)

    def _counted_rows(self, one: Intake) -> int:
        """What min_bucket counts."""
        return self._pooled_rows[one.bucket] if self._is_pooled else one.rows

    def _turns(self, count: int) -> Mapping[PartitionName, float]:
        start = self._span.start
        return steps_by_partition(self._steps.stream, range(start, start + count))

    def _grouped(self, found: Sequence[Intake], fault: str, worst: str) -> str:
        """`worst` alone, or after the number of those that have the `fault`."""
        if len(found) == 1:
            return worst
        buckets = Counter(one.source for one in found if one.bucket is not None)
        whole = [repr(one.source) for one in found if one.bucket is None]
        subjects = []
        if whole:
            subjects.append(f"{counted(len(whole), 'source')} ({some(whole)})")
        if buckets:
            where = some([f"{count:,} of {name!r}" for name, count in buckets.most_common()])
            where = f"({where})" if len(buckets) > 1 else f"of {next(iter(buckets))!r}"
            subjects.append(f"{counted(buckets.total(), 'bucket')} {where}")
        held = share(sum(one.rows for one in found) / self._rows)
        worst = f"{worst[0].lower()}{worst[1:]}"
        return (
            f"{' and '.join(subjects)} {fault}. They hold {held} of the records. At worst, {worst}"
        )

    def _fitting(self, small: Sequence[Intake]) -> str | None:
        """Leave out the smallest buckets while that costs little, and fit the batch to the rest."""
        limits = sorted({0, *(self._counted_rows(one) + 1 for one in small if one.bucket)})
        fits = [fit for fit in map(self._fit, limits) if fit]
        if not fits:
            return None
        best = [fits[0], *(fit for fit in fits if fit.most_lost <= _MOST_LEFT_OUT)][-1]
        if not best.shrinks or any(one.bucket is None for one in small):
            return f"Use {best.text}."
        other = "" if fits[-1].shrinks else f", or use {fits[-1].text}"
        return f"Use {best.text}. To keep the batches large, build with fewer buckets{other}."

    def _fit(self, fewest: int) -> _Fit | None:
        """None if this min_bucket would take a whole source, or no batch would fit the rest."""
        kept = [one for one in self._intakes if not one.bucket or self._counted_rows(one) >= fewest]
        out = list({*self._intakes} - {*kept})
        lost = _by_source(out, lambda one: one.rows)
        most_lost = max(lost[name] / rows for name, rows in self._sizes.items())
        if most_lost == 1:
            return None
        settings = [self._setting("min_bucket", fewest)] if out else []
        if shrinks := any(map(self._is_small, kept)):
            size = min(one.rows * one.batch // self._taken(one) for one in kept) // self._ranks
            if not size or (self._has_state and self._rules.mix == "rank"):
                return None
            settings.append(self._batch_of(size))
        text = (" and " if self._in_config else " ").join(settings)
        if out:
            text += f", which leaves out {share(lost.total() / self._rows)} of the records"
        return _Fit(text, most_lost, shrinks)

    def _batch_of(self, size: int) -> str:
        if not self._steps.maker.batch_sizes.counted:
            return self._setting("batch_size", size)
        if self._in_config:
            return f"MAX_RECORDS: {size} in the config's BATCH_SIZE"
        return option("max_records", size)

    def _others_can_take_over(self, names: Sequence[str]) -> bool:
        """Whether limiting the sources `names` would neither end the job nor wear out the rest."""
        limited = {*names, *self._steps.maker.blend.max_passes}
        stages = (phase.drawn for phase, _ in self._timeline.phases_over(self._span))
        if self._rules.mix == "rank" or not self._rules.endless or len(names) > _MOST_NAMED:
            return False
        if any(limited.issuperset(track.source for track in tracks) for tracks in stages):
            return False
        others = [one for one in self._intakes if one.source not in limited]
        spare = sum(
            max(0, one.steps - (_MANY_PASSES - 1) * one.rows // one.batch)
            for one in self._intakes
            if one.source in names
        )
        growth = 1 + spare / max(1, sum(one.steps for one in others))
        slots = _by_source(others, lambda one: math.ceil(one.due * growth) * one.batch)
        return all(count < _MANY_PASSES * self._sizes[name] for name, count in slots.items())

    def _setting(self, name: str, value: Any) -> str:
        if self._in_config:
            return f"{name.upper()}: {json.dumps(value, ensure_ascii=False)} in the config"
        if isinstance(value, Mapping):
            return " ".join(option(name, f"{key}={item:g}") for key, item in value.items())
        return option(name, value)


def _by_source(intakes: Sequence[Intake], count: Callable[[Intake], int]) -> Counter[str]:
    totals = Counter[str]()
    for one in intakes:
        totals[one.source] += count(one)
    return totals
