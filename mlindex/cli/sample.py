"""Print the records that a sampler draws at some steps, one JSON object a line."""

import argparse
import sys
from dataclasses import replace

from mlindex.cli import UsageError, flags, sampling
from mlindex.index.jsonlines import json_line
from mlindex.order.draws import Share
from mlindex.samplers.records.layout import RecordOptions

USAGE = "INDEX {--batch-size B | --state FILE | --config FILE} [flags]"
EXAMPLES = {
    "What rank 1 of 2 gets at step 1000": (
        "mlindex sample index --batch-size 8 --world-size 2 --rank 1 --start-step 1000"
    ),
    "What all ranks got at step 50 of the job that saved a state": (
        "mlindex sample index --state state.json --start-step 50"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sampling.add_job(parser, "how many steps to show (default: 1)")
    parser.set_defaults(steps=1)
    add = parser.add_argument_group("records").add_argument
    add(
        "--rank",
        type=flags.at_least(0),
        metavar="R",
        help="the rank whose batches to show (default: 0, or all ranks with only a --state)",
    )
    add(
        "--columns", type=lambda text: text.split(","), metavar="A,B", help="show only these fields"
    )
    add("--with-ids", action="store_true", help="add __row__, a record's number in its source")
    add("--with-seeds", action="store_true", help="add __seed__, for random augmentations")
    add("--with-steps", action="store_true", help="add __step__, the step that drew the record")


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
