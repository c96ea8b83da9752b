"""Print the records that a sampler draws at some steps, one JSON object a line."""

import argparse
import sys
from dataclasses import replace

from mlindex.cli import UsageError, flags, sampling
from mlindex.index.jsonlines import json_line
from mlindex.order.draws import Share
from mlindex.samplers.records.layout import RecordOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sampling.add_job(parser, "how many, from the state's step or from 0 (default: 1)")
    parser.set_defaults(steps=1)
    add = parser.add_argument_group("records").add_argument
    add("--rank", type=flags.at_least(0), metavar="R", help="whose batches (default: 0)")
    add("--columns", type=lambda text: text.split(","), metavar="A,B", help="only these fields")
    add("--with-ids", action="store_true", help="add each record's __row__")
    add("--with-seeds", action="store_true", help="add each record's __seed__")
    add("--with-steps", action="store_true", help="add each record's __step__")


def run(args: argparse.Namespace) -> None:
    options = RecordOptions(args.columns, with_ids=args.with_ids, with_seeds=args.with_seeds)
    # The state's last number of ranks may be too small for a rank of its earlier steps.
    job = sampling.open_job(args, options, 0 if args.state else args.rank or 0)
    steps = job.steps
    for span, share in _shares(args, job):
        steps.stream = replace(steps.stream, share=share)
        for step, batch in zip(span, steps.items(span.start, span.stop), strict=True):
            extra = {"__step__": step} if args.with_steps else {}
            sys.stdout.buffer.write(b"".join(json_line(record | extra) for record in batch))


def _shares(args: argparse.Namespace, job: sampling.Job) -> list[tuple[range, Share]]:
    """The parts of the job's steps, each with the part of a batch that is to be printed."""
    given = (args.rank, args.world_size, args.batch_size, args.budget, args.config)
    if job.saved and job.saved.rules.mix != "rank" and all(value is None for value in given):
        return [(job.span, Share())]  # Whole global batches.
    rank, parts = args.rank or 0, job.by_world_size()
    for span, size in parts:
        if rank >= (size or 1):
            raise UsageError(f"--rank {rank} needs a --world-size above {rank} at step {span[0]:,}")
    return [(span, Share(rank, size or 1)) for span, size in parts]
