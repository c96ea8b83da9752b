"""Print the records that a sampler draws at some steps, as JSON Lines, or show them on a page."""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlindex.cli import UsageError, flags, sampling
from mlindex.cli.pages.page import Page
from mlindex.cli.pages.records import MOST_RECORDS, Batch, add_batches
from mlindex.cli.pages.thumbnails import Previewer
from mlindex.errors import unknown, warn
from mlindex.index.records import json_line
from mlindex.order.draws import Share
from mlindex.wording import counted

_GLANCE = 8  # The records of a step, if no job is described.

USAGE = "INDEX [--batch-size B | --state FILE | --config FILE] [flags]"
EXAMPLES = {
    "A few records": "mlindex sample index",
    "What rank 1 of 2 gets at step 1000": (
        "mlindex sample index --batch-size 8 --world-size 2 --rank 1 --start-step 1000"
    ),
    "What all ranks got at step 50 of the job that saved a state": (
        "mlindex sample index --state state.json --start-step 50"
    ),
    "The steps around it, as a page with thumbnails": (
        "mlindex sample index --state state.json --start-step 49 --steps 3 \\\n"
        "      --html steps.html --fetch path --prefix path=sample_data/"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "records")
    help = "the rank whose batches to show (default: 0, or all ranks with only a --state)"
    add("--rank R", help, type=flags.at_least(0))
    add("--columns A,B", "show only these fields", type=lambda text: text.split(","))
    add("--with-ids", "add __row__, a record's number in its source")
    add("--with-seeds", "add __seed__, for random augmentations")
    add("--with-steps", "add __step__, the step that drew the record")
    add("--seq-len N", "cut packs into rows of this length", type=flags.COUNT)
    flags.add_prefixes(add)

    add = flags.group(parser, "a page")
    add("--html FILE", "also write a page of the records; implies --with-ids")
    help = "on that page, show this field's pictures, video or sound"
    add("--fetch FIELD", help, repeatable=True, default=[])
    sampling.add_job(parser, "how many steps to show (default: 1)")
    parser.set_defaults(steps=1)


def run(args: argparse.Namespace) -> None:
    if args.fetch and not args.html:
        raise UsageError("--fetch needs --html FILE")
    if args.index and not (args.batch_size or args.budget or args.state or args.config):
        _glance(args)
    job = sampling.open_job(
        args,
        # The state's last number of ranks may be too small for a rank of its earlier steps.
        0 if args.state else args.rank or 0,
        columns=args.columns,
        prefixes=dict(args.prefix) or None,
        with_ids=args.with_ids or bool(args.html),
        with_seeds=args.with_seeds,
        seq_len=args.seq_len,
    )
    batches, first = _batches(args, job), list[Batch]()
    if args.html:
        count = 0
        while count < MOST_RECORDS and (batch := next(batches, None)):
            first.append(batch)
            count += len(batch.records)
        _write_page(args, job, first)
    for step, _, records in itertools.chain(first, batches):
        extra = {"__step__": step} if args.with_steps else {}
        sys.stdout.buffer.write(b"".join(json_line(record | extra) for record in records))


def _glance(args: argparse.Namespace) -> None:
    """Fill in the flags of someone who only wants to see records, and has no job to ask about."""
    index = flags.open_index(args, args.split)
    families = {source.family for source in index.root.sources}
    is_one_data_set = len(families) == 1 and None not in families
    args.batch_size, args.mix = _GLANCE, args.mix or ("record" if is_one_data_set else "batch")
    args.select = args.select or (None if args.prob else list(index.sources))


def _batches(args: argparse.Namespace, job: sampling.Job) -> Iterator[Batch]:
    steps = job.steps
    for span, share, whose in _shares(args, job):
        steps.stream = replace(steps.stream, share=share)
        for step, records in zip(span, steps.items(span.start, span.stop), strict=True):
            yield Batch(step, whose, records)


def _shares(args: argparse.Namespace, job: sampling.Job) -> list[tuple[range, Share, str]]:
    """The parts of the job's steps, each with the part of a batch to show, and whose that is."""
    given = (args.rank, args.world_size, args.batch_size, args.budget, args.config)
    if job.saved and job.saved.rules.mix != "rank" and all(value is None for value in given):
        return [(job.span, Share(), "all ranks")]
    rank, parts = args.rank or 0, [(span, size or 1) for span, size in job.by_world_size()]
    for span, size in parts:
        if rank >= size:
            raise UsageError(f"--rank {rank} needs a --world-size above {rank} at step {span[0]:,}")
    return [(span, Share(rank, size), f"rank {rank} of {size}") for span, size in parts]


def _write_page(args: argparse.Namespace, job: sampling.Job, batches: Sequence[Batch]) -> None:
    index, options = job.steps.index, flags.storage_options(args)
    fetch = list(dict.fromkeys(args.fetch))
    known = {name for batch in batches for record in batch.records for name in record}
    known.update(key for found in job.steps.stream.partitions.values() for key in found.maker.keys)
    for field in (field for field in fetch if field not in known):
        if args.columns:
            raise UsageError(f"--fetch {field} needs that field among the --columns")
        raise unknown("field to fetch", field, sorted(known))
    page = Page("Records from", index, options)
    is_cut = len(batches) < len(job.span)
    previewer = Previewer(index.folder, options, dict(args.prefix).values()) if fetch else None
    shown = add_batches(page, batches, is_cut, fetch, previewer)
    page.write(args.html)
    if is_cut or shown.records < sum(len(batch.records) for batch in batches):
        warn(f"The page has room for only the first {shown.records:,} records.")
    if shown.faults:
        faults = ", ".join(f"{count:,} {what}" for what, count in shown.faults.items())
        advice = ""
        if "missing" in shown.faults and not shown.thumbnails and not args.prefix:
            advice = f" Relative paths may need --prefix {fetch[0]}=FOLDER/."
        warn(f"{counted(shown.faults.total(), 'file')} could not be shown: {faults}.{advice}")
