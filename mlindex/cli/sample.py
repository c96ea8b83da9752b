"""Print the records that a sampler draws at some steps, one JSON object a line."""

import argparse
import sys

from mlindex.cli import flags, sampling
from mlindex.index.jsonlines import json_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sampling.add_run(parser, default_steps=1)
    add = parser.add_argument_group("records").add_argument
    add("--rank", type=flags.at_least(0), default=0, metavar="R", help="whose batches (default: 0)")
    add("--columns", type=lambda text: text.split(","), metavar="A,B", help="only these fields")
    add("--with-ids", action="store_true", help="add each record's __row__")
    add("--with-steps", action="store_true", help="add each record's __step__")


def run(args: argparse.Namespace) -> None:
    sampler, steps = sampling.open_run(args, args.rank, args.columns, args.with_ids)
    for step, batch in zip(steps, sampler.items(steps.start, steps.stop), strict=True):
        extra = {"__step__": step} if args.with_steps else {}
        sys.stdout.buffer.write(b"".join(json_line(record | extra) for record in batch))
