"""Print the steps of a run that draw a given record, one JSON object a line."""

import argparse
import json
import sys

from mlindex.cli import UsageError, flags, sampling
from mlindex.errors import RowError
from mlindex.order.locate import locate
from mlindex.stream.producer import Feed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the record").add_argument
    add("--source", metavar="NAME", help="its __source__, if the index has several")
    add("--row", type=flags.at_least(0), required=True, metavar="N", help="its __row__")
    sampling.add_run(parser)


def run(args: argparse.Namespace) -> None:
    sampler, steps = sampling.open_run(args)
    sources = sampler.index.sources
    if args.source is None and len(sources) > 1:
        raise UsageError(f"give a --source: {', '.join(map(repr, sources))}")
    source = sources[next(iter(sources)) if args.source is None else args.source]
    if args.row >= len(source):
        raise RowError(
            f"Source {source.name!r} has {len(source):,} records, so no row {args.row:,}."
        )
    feed, uses = sampler.stream, []
    if args.index_version is None and source.buckets and _has_grown(feed, source.name):
        raise UsageError(
            f"source {source.name!r} has been appended to during the run, which renumbers the rows "
            "of its buckets. Give the --index-version that --row counts in"
        )
    for name, partition in feed.partitions.items():
        row = args.row - partition.first_row
        if name[0] == source.name and 0 <= row < partition.meta.rows:
            uses = locate(
                feed.timeline, name, lambda _, row=row: row, steps, sampler.ranks.num_replicas
            )
    for step, rank, place, pass_number in uses:
        print(json.dumps({"step": step, "rank": rank, "place": place, "pass": pass_number}))
    if not uses:
        print(f"No step from {steps[0]:,} to {steps[-1]:,} draws that record.", file=sys.stderr)


def _has_grown(feed: Feed, source: str) -> bool:
    phases = feed.timeline.phases
    sizes = ({t.bucket: t.rows for t in phase.tracks if t.source == source} for phase in phases)
    now = {bucket: p.meta.rows for (name, bucket), p in feed.partitions.items() if name == source}
    return any(then not in ({}, now) for then in sizes)
