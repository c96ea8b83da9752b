"""Before a run, show what each source and bucket will give it, and what reading will cost."""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any

from mlindex.cli import flags, sampling
from mlindex.cli.page import Page
from mlindex.cli.text import Table, printable
from mlindex.storage import Location
from mlindex.stream.forecast import Forecast, Intake, forecast, steps_by_source
from mlindex.wording import counted, in_bytes

_CHART_COLUMNS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sampling.add_run(parser)
    flags.add_reports(parser)


def run(args: argparse.Namespace) -> None:
    sampler, steps = sampling.open_run(args)
    feed = sampler.stream
    expected = forecast(feed, steps)
    facts = _facts(expected)
    headline = (
        f"Steps {steps[0]:,} to {steps[-1]:,} on {counted(sampler.ranks.num_replicas, 'rank')}."
    )
    cost = (
        f"Each rank will hold about {in_bytes(expected.memory_bytes)} and read about "
        f"{in_bytes(expected.bytes_read)} of blocks in {counted(expected.requests, 'request')}."
    )
    table = _table(facts["sources"])
    if args.html:
        page = Page(f"A run over {sampler.index.url}", sampler.index)
        page.paragraph(f"{headline} {cost}")
        page.warnings(expected.warnings)
        page.table("What is drawn", table)
        edges = sorted(
            {steps[0] + len(steps) * n // _CHART_COLUMNS for n in range(_CHART_COLUMNS + 1)}
        )
        page.shares(edges, [steps_by_source(feed, range(*e)) for e in itertools.pairwise(edges)])
        page.contents(facts["sources"])
        Location.of(args.html, flags.storage_options(args)).write(page.encode())
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    print(headline, "", table, "", cost, sep="\n", flush=True)
    for note in expected.warnings:
        print(f"mlindex: warning: {printable(note)}", file=sys.stderr)


def _facts(expected: Forecast) -> dict[str, Any]:
    def totals(intakes: Sequence[Intake]) -> dict[str, Any]:
        rows, steps = sum(i.rows for i in intakes), sum(i.steps for i in intakes)
        drawn = sum(i.drawn for i in intakes)
        return {
            "records": rows,
            "share": steps / len(expected.steps),
            "steps": steps,
            "drawn": drawn,
            "passes": drawn / rows,
            "repeats": sum(i.repeats for i in intakes),
        }

    by_source: dict[str, list[Intake]] = {}
    for intake in expected.intakes:
        by_source.setdefault(intake.source, []).append(intake)
    return {
        "start_step": expected.steps.start,
        "steps": len(expected.steps),
        "sources": {
            name: totals(own)
            | {"buckets": {i.bucket: totals([i]) for i in own if i.bucket is not None}}
            for name, own in by_source.items()
        },
        "per_rank": {
            "memory_bytes": expected.memory_bytes,
            "requests": expected.requests,
            "bytes_read": expected.bytes_read,
        },
        "warnings": expected.warnings,
    }


def _table(sources: dict[str, Any]) -> Table:
    formats = {
        "records": ",",
        "share": ".1%",
        "steps": ",",
        "drawn": ",",
        "passes": ",.2f",
        "repeats": ",",
    }
    rows = []
    for name, source in sources.items():
        parts = {name: source} | {f"{name} / {b}": facts for b, facts in source["buckets"].items()}
        rows += [
            [label, *(format(facts[key], spec) for key, spec in formats.items())]
            for label, facts in parts.items()
        ]
    return Table(["source", *formats], rows)
