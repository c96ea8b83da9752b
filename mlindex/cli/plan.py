"""Before a job, show what each source and bucket will give it, and what reading will cost."""

import argparse
import itertools
import json
import math
import sys
import warnings
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mlindex.cli import flags, sampling
from mlindex.cli.pages.page import (
    Element,
    Page,
    figures,
    shares_over_time,
    sources_table,
)
from mlindex.cli.pages.text import Row, share, sources_as_text
from mlindex.errors import MlindexWarning
from mlindex.order.phase import PartitionName, partition_label
from mlindex.order.timeline import ends, first_step
from mlindex.samplers.records.steps import IndexSteps
from mlindex.stream.forecast import Forecast, Intake, forecast, steps_by_partition, steps_by_source
from mlindex.stream.media_cost import Drawn, MediaCost, media_cost
from mlindex.wording import counted, in_bytes, listed, one_line, option

_CHART_COLUMNS = 60
_IN_SECONDS = ("duration", "seconds")  # Fields whose totals are also shown in hours.
_MANY_PASSES = 20
_MOST_NAMED = 3
_MOST_LEFT_OUT = 0.1  # Of any source. Past this, a smaller batch is the better remedy.
_MOST_STEPS = 10**12
_MEMORY_STEP = 1 << 20

USAGE = "INDEX --steps N {--batch-size B | --state FILE | --config FILE} [flags]"
EXAMPLES = {
    "A job of 2,048 steps on 2 ranks, with a fifth of them from art": (
        "mlindex plan index --steps 2048 --batch-size 4 --world-size 2 \\\n"
        "      --prob photos=0.8 --prob art=0.2"
    ),
    "The next 1,000 steps of a saved job, as a page": (
        "mlindex plan index --state state.json --steps 1000 --html plan.html"
    ),
}


class Advice(NamedTuple):
    fault: str
    remedy: str


class _Fit(NamedTuple):
    """Settings with which every step can be filled, and the most that they take from a source."""

    text: str
    most_lost: float
    shrinks: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser)
    flags.add_reports(add)
    add(
        "--count FIELD",
        "a field to add up, such as duration or len(input_ids) (default: that of --share-by or "
        "--budget)",
    )
    sampling.add_job(parser, "how many steps to forecast")


def run(args: argparse.Namespace) -> None:
    # What the sampler would warn of belongs in the report.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MlindexWarning)
        job = sampling.open_job(args)
    steps, span = job.steps, job.span
    expected = forecast(steps.stream, span)
    advice = [Advice(str(warning.message), "") for warning in caught]
    adviser = _Adviser(steps, expected, in_config=bool(args.config), has_state=bool(job.saved))
    advice += adviser.advice()
    facts = _PlanReport(steps, expected, args.count).facts()
    facts["warnings"] = [" ".join(filter(None, one)) for one in advice]
    headline = f"Steps {span[0]:,} to {span[-1]:,} on {counted(steps.ranks.num_replicas, 'rank')}."
    summary = [
        *(
            f"Of {name!r}, min_bucket leaves out {counted(out['records'], 'record')} in "
            f"{counted(out['buckets'], 'bucket')}."
            for name, out in facts.get("left_out", {}).items()
        ),
        f"Each rank will hold about {in_bytes(expected.memory_bytes)} and read about "
        f"{in_bytes(expected.bytes_read)} of blocks in {counted(expected.requests, 'request')}.",
    ]
    if media := _media_cost(steps, expected):
        summary.append(media.told("Fetched through a Loader, the media of all ranks is"))
        size = None if media.has_whole_files else round(media.bytes)
        facts["media"] = {"requests": round(media.requests), "bytes": size}
    header, rows = _rows(facts["sources"], facts.get("counted"))
    if args.html:
        page = Page("A job on", steps.index, flags.storage_options(args))
        _add_overview(page, steps, expected, advice)
        table = sources_table(page, header, rows)
        page.section("What is drawn", table, (Element("p.quiet", line) for line in summary))
        page.write(args.html)
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    print(headline, "", sources_as_text(header, rows), "", sep="\n")
    print(*map(one_line, summary), sep="\n", flush=True)
    for fault, remedy in advice:
        print(f"\nmlindex: warning: {one_line(fault)}", file=sys.stderr)
        if remedy:
            print(f"  {one_line(remedy)}", file=sys.stderr)


def _media_cost(steps: IndexSteps, expected: Forecast) -> MediaCost | None:
    records = {intake.name: intake.drawn for intake in expected.intakes}
    drawn = [
        Drawn(source, partition, records.get((source.name, partition.bucket), 0))
        for source in steps.index.root.sources
        for partition in source.partitions
    ]
    return media_cost(steps.index.folder, drawn, shuffle=steps.stream.timeline.rules.shuffle)


def _add_overview(
    page: Page, steps: IndexSteps, expected: Forecast, advice: Sequence[Advice]
) -> None:
    span = expected.steps
    totals = {
        "step(s)": f"{len(span):,}",
        "rank(s)": f"{steps.ranks.num_replicas:,}",
        "record(s) drawn": f"{sum(intake.drawn for intake in expected.intakes):,}",
        "memory on a rank": in_bytes(expected.memory_bytes),
    }
    page.add(figures(totals))
    edges = sorted({span[0] + len(span) * n // _CHART_COLUMNS for n in range(_CHART_COLUMNS + 1)})
    spans = list(itertools.starmap(range, itertools.pairwise(edges)))
    counts: list[Any] = [Counter(steps_by_source(steps.stream, part)) for part in spans]
    page.section("Shares over time", shares_over_time(page, spans, counts))
    if advice:
        notes = (
            (Element("p", fault), Element("p", Element("b", remedy))) for fault, remedy in advice
        )
        page.section("Warnings", (Element("div.warning", note) for note in notes))


class _PlanReport:
    """The forecast by source and bucket, with the totals of `field` if there is one to count."""

    def __init__(self, steps: IndexSteps, expected: Forecast, field: str | None) -> None:
        self._expected, self._maker = expected, steps.maker
        self._field = field or steps.maker.blend.share_by or steps.maker.batch_sizes.counted
        self._rules = steps.stream.timeline.rules
        self._ends = ends(steps.stream.timeline.phases)
        self._total = self._amounts(expected.intakes)[0] if self._field else 0.0

    def facts(self) -> dict[str, Any]:
        expected = self._expected
        by_source: dict[str, list[Intake]] = {}
        stored = [(s.name, p.bucket) for s in self._maker.sources.values() for p in s.partitions]
        places = {name: place for place, name in enumerate(stored)}
        for intake in sorted(expected.intakes, key=lambda i: (i.source, places.get(i.name, -1))):
            by_source.setdefault(intake.source, []).append(intake)
        sources = {}
        for name, own in by_source.items():
            buckets = {i.bucket: self._totals([i]) for i in own if i.bucket is not None}
            sources[name] = self._totals(own) | {"buckets": buckets}
        left_out = self._maker.left_out(self._rules)
        return {
            "start_step": expected.steps.start,
            "steps": len(expected.steps),
            **({"counted": self._field} if self._field else {}),
            "sources": sources,
            **({"left_out": left_out} if left_out else {}),
            "per_rank": {
                "memory_bytes": expected.memory_bytes,
                "requests": expected.requests,
                "bytes_read": expected.bytes_read,
            },
        }

    def _totals(self, intakes: Sequence[Intake]) -> dict[str, Any]:
        rows, steps = sum(i.rows for i in intakes), sum(i.steps for i in intakes)
        drawn = sum(i.drawn for i in intakes)
        totals: dict[str, Any] = {
            "records": rows,
            "share": steps / len(self._expected.steps),
            "steps": round(steps),
            "drawn": drawn,
            "passes": drawn / max(1, rows),
            "repeats": sum(i.repeats for i in intakes),
        }
        if self._field:
            amount, padded = self._amounts(intakes)
            totals["amount"] = amount
            totals["amount_share"] = amount / self._total if self._total else 0.0
            totals["padding"] = max(0.0, 1 - amount / padded) if padded else 0.0
            if any(word in self._field.lower() for word in _IN_SECONDS):
                totals["hours"] = amount / 3600
        if self._ends:
            last = [self._ends.get(i.name) for i in intakes]
            totals["runs_out_at"] = None if None in last else max(step or 0 for step in last)
        return totals

    def _amounts(self, intakes: Sequence[Intake]) -> tuple[float, float]:
        """The field's total over what is drawn, and that if all were padded to the largest."""
        assert self._field is not None
        amount = padded = 0.0
        for intake in intakes:
            source = self._maker.sources[intake.source]
            measure = self._maker.measures(source, self._field).get(intake.bucket)
            if measure is not None:  # An update may have emptied the bucket.
                total = self._maker.totals(source, self._field)[intake.bucket]
                amount += intake.drawn * total / intake.rows
                padded += intake.drawn * (measure.largest or 0)
        return amount, padded


def _rows(sources: dict[str, Any], field: str | None) -> tuple[list[str], list[Row]]:
    """The headings of the numbers, and a row for each source."""
    columns = {  # Each fact's heading and format.
        "records": ("records", ","),
        "share": ("share", ".1%"),
        "steps": ("steps", ","),
        "drawn": ("drawn", ","),
        "passes": ("passes", ",.2f"),
        "repeats": ("repeats", ","),
    }
    present = {key for source in sources.values() for key in source}
    if field:
        amount = {"hours": ("hours", ",.1f")} if "hours" in present else {"amount": (field, ",.0f")}
        columns |= amount | {"amount_share": ("of all", ".1%"), "padding": ("padding", ".1%")}
    if "runs_out_at" in present:
        columns["runs_out_at"] = ("runs out at", ",")

    def row(label: str, facts: dict[str, Any]) -> Row:
        values = [(facts[key], spec) for key, (_, spec) in columns.items()]
        cells = ["" if value is None else format(value, spec) for value, spec in values]
        parts = [row(*bucket) for bucket in facts.get("buckets", {}).items()]
        return Row(label, facts["steps"], cells, parts, counted(len(parts), "bucket"))

    return [heading for heading, _ in columns.values()], [row(*item) for item in sources.items()]


class _Adviser:
    """One warning for each kind of fault, however many buckets have it, with its remedy.

    With `in_config`, remedies name a config's keys. A state's mix can no longer change.
    """

    def __init__(
        self, steps: IndexSteps, expected: Forecast, *, in_config: bool, has_state: bool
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

    def advice(self) -> list[Advice]:
        found = self.repeated(), self.small(), self.unused(), self.starved(), self.unshuffled()
        return [advice for advice in found if advice]

    def repeated(self) -> Advice | None:
        """By source, since its buckets keep pace with each other unless they are `small`."""
        drawn = _by_source(self._intakes, lambda one: one.drawn)
        passes = {name: drawn[name] / rows for name, rows in self._sizes.items()}
        names = sorted((n for n in passes if passes[n] >= _MANY_PASSES), key=lambda n: -passes[n])
        if not names:
            return None
        fault = f"Source {names[0]!r} is repeated {passes[names[0]]:,.0f} times."
        if names[1:]:
            each = listed([f"{name!r} {passes[name]:,.0f} times" for name in names], _MOST_NAMED)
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
            f"The build of {listed(names, _MOST_NAMED)} did not shuffle, and a sampler mixes so "
            "many records only a few runs at a time. If the input was sorted, batches will be "
            "lopsided.",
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
            subjects.append(f"{counted(len(whole), 'source')} ({listed(whole, _MOST_NAMED)})")
        if buckets:
            each = [f"{count:,} of {name!r}" for name, count in buckets.most_common()]
            where = f"({listed(each, _MOST_NAMED)})" if each[1:] else f"of {next(iter(buckets))!r}"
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
