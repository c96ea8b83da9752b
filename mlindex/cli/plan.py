"""Before a job, show what each source and bucket will give it, and what reading will cost."""

import argparse
import itertools
import json
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mlindex.cli import flags, sampling
from mlindex.cli.advice import Advice, advice_on
from mlindex.cli.pages import charts
from mlindex.cli.pages.page import Element, Page, figures
from mlindex.cli.pages.text import Row, one_line, sources_as_text
from mlindex.errors import MlindexWarning
from mlindex.order.limits import ends
from mlindex.samplers.records.steps import IndexSteps
from mlindex.stream.forecast import Forecast, Intake, forecast, steps_by_source
from mlindex.stream.media_cost import Drawn, MediaCost, media_cost
from mlindex.wording import counted, in_bytes

_CHART_COLUMNS = 60
_IN_SECONDS = ("duration", "seconds")  # Fields whose totals are also shown in hours.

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--count",
        metavar="FIELD",
        help="a field to add up, such as duration or len(input_ids) (default: that of "
        "--share-by or --budget)",
    )
    flags.add_reports(parser)
    sampling.add_job(parser, "how many steps to forecast")


def run(args: argparse.Namespace) -> None:
    # What the sampler would warn of belongs in the report.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MlindexWarning)
        job = sampling.open_job(args)
    steps, span = job.steps, job.span
    expected = forecast(steps.stream, span)
    advice = [Advice(str(warning.message), "") for warning in caught]
    advice += advice_on(steps, expected, in_config=bool(args.config), has_state=bool(job.saved))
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
        table = charts.sources_table(page, header, rows)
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
    page.section("Shares over time", charts.shares_over_time(page, spans, counts))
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
