"""The flags that describe a training job, for the commands that look at one."""

import argparse
import sys
from dataclasses import dataclass
from typing import Any

from mlindex.cli import RARE, UsageError, flags
from mlindex.config.blocks import arguments_from
from mlindex.order.schedule import DEFAULT_WINDOW
from mlindex.samplers.records.arguments import (
    BatchSize,
    MultiSourceArguments,
    RecordArguments,
)
from mlindex.samplers.records.budget import Budget
from mlindex.samplers.records.opening import open_index_steps
from mlindex.samplers.records.shares import Blend
from mlindex.samplers.records.state import FIXED, SavedJob
from mlindex.samplers.records.steps import IndexSteps
from mlindex.samplers.steps import load_state
from mlindex.storage import Location
from mlindex.stream.options import ReadOptions
from mlindex.wording import listed

_SHARES = ("prob", "weight", "temperature", "select", "share_by")
_RULES = FIXED[1:]  # All but the seed, which may be given beside a config.
_SIZES = ("batch_size", "budget", "min_bucket", "lanes")


@dataclass(frozen=True)
class Job:
    """`steps` of one rank, and the `span` of them that the flags ask for."""

    steps: IndexSteps
    span: range
    saved: SavedJob | None
    given_world_size: int | None

    def by_world_size(self) -> list[tuple[range, int | None]]:
        """The parts of `span`, each with its number of ranks, or None if nothing tells that."""
        span, size = self.span, self.steps.ranks.num_replicas
        if self.saved is None or self.given_world_size:
            return [(span, size)]
        return self.saved.by_world_size(span)


def add_job(parser: argparse.ArgumentParser, steps_help: str) -> None:
    count, each = flags.COUNT, {"type": _share, "repeatable": True}
    flags.group(parser)("--split NAME", "read this split (default: train)")

    add = flags.group(parser, "steps")
    add("--steps N", steps_help, type=count)
    help = "the first of those steps (default: the state's step, or 0)"
    add("--start-step S", help, type=flags.at_least(0))

    add = flags.group(parser, "the job, from a file")
    add("--state FILE", "a sampler's or loader's state, as JSON or in a checkpoint")
    add("--config FILE", "a sampler's YAML config; INDEX may then be left out")

    add = flags.group(parser, "the job, from flags", "Give these as the sampler has them.")
    add("--batch-size B", "records in each rank's batch", type=count)
    add("--budget FIELD=N", "or as many records as fit in a total, as in duration=300", type=_share)
    add("--world-size W", "the number of ranks (default: the state's, or 1)", type=count)
    add("--seed N", "the seed of the order (default: 8888)", type=int)
    help = "choose a source for each step, each rank or each record (default: batch)"
    add("--mix", help, choices=["batch", "rank", "record"])
    help = "draw for ever, or each record once an epoch (the default for a held-out split)"
    add("--[no-]endless", help)
    add("--[no-]shuffle", "draw in a random order (the default), or in the stored order")

    add = flags.group(parser, "the sources' shares")
    add("--select NAME", "draw only this source", repeatable=True)
    add("--prob NAME=P", "a source's share of the steps", **each)
    add("--weight NAME=W", "or a factor on a source's size", **each)
    add("--temperature T", "or shares that go by size ** (1 / T)", type=float)
    add("--share-by FIELD", "make shares count this field, such as duration, not steps")
    add("--max-passes NAME=N", "stop a source after N passes", **each)

    flags.add_index(parser, nargs="?")
    add = flags.group(parser, RARE)
    add("--max-records N", "the most records in a batch of --budget", type=count)
    add("--min-bucket N", "leave out buckets with fewer records than this", type=count)
    add("--[no-]drop-last", "with --no-endless, drop short batches (default: keep them)")
    add("--mix-tokenizers", "draw sources together although different tokenizers made them")
    help = f"shares are exact over this many steps (default: {DEFAULT_WINDOW})"
    add("--window N", help, type=count)
    help = f"places that are read at once; more shuffle better (default: {ReadOptions.lanes})"
    add("--lanes N", help, type=count)
    help = f"each rank's memory for reading (default: {ReadOptions.memory_bytes})"
    add("--memory-bytes N", help, type=count)


def open_job(
    args: argparse.Namespace, rank: int = 0, *, looks_back: bool = False, **shown: Any
) -> Job:
    """`shown` are the arguments that say what records hold.

    With `looks_back`, a state without --steps stands for all the steps that its job has made.
    """
    if args.steps is None and not (looks_back and args.state):
        raise UsageError(f"give a number of --steps{', or a --state' if looks_back else ''}")
    saved = None
    if args.state:
        saved = SavedJob.read(Location.of(args.state, flags.storage_options(args)))
    world_size = args.world_size or (saved.world_size if saved else 1)
    if rank >= world_size:
        raise UsageError(f"--rank {rank} needs a --world-size above {rank}")
    own = {"rank": rank, "num_replicas": world_size, **shown}
    own["mix_tokenizers"] = args.mix_tokenizers or saved is not None  # A saved job has chosen.
    if args.config:
        steps, note = open_index_steps(_from_config(args, own)), None
    else:
        steps, note = _from_flags(args, own, saved)
    if saved:
        has_shares = args.config or _given(args, *_SHARES)
        load_state(steps, saved.state if has_shares else saved.without_shares())
    steps.padding = True  # Every step is shown, and a repeat has its mark.
    steps.check_start()
    span = _span(args, saved.step if saved else 0, steps)
    steps.checked(span.stop)
    if note and saved and span.stop > saved.step:
        print(f"mlindex: warning: {note}", file=sys.stderr)
    return Job(steps, span, saved, args.world_size)


def _span(args: argparse.Namespace, step: int, steps: IndexSteps) -> range:
    start = args.start_step
    if args.steps:
        start = step if start is None else start
        return range(start, start + args.steps)
    start = steps.stream.timeline.phases[0].start if start is None else start
    if start >= step:
        raise UsageError(
            f"the state stands at step {step:,}, so there is nothing to look back on. For later "
            "steps, give --steps"
        )
    return range(start, step)


def _from_flags(
    args: argparse.Namespace, own: dict[str, Any], saved: SavedJob | None
) -> tuple[IndexSteps, str | None]:
    """The steps, and what had to be assumed of those after the state's."""
    if args.index is None:
        raise UsageError("give an INDEX or a --config")
    batch_size = _batch_size(args)
    if batch_size is None and saved is None:
        raise UsageError("give a --batch-size, a --budget, a --config or a --state")
    index = flags.open_index(args, args.split)
    given = _given(args, "min_bucket", *FIXED)
    shares = Blend(
        select_sources=args.select,
        probabilities=_named(args.prob),
        weights=_named(args.weight),
        temperature=args.temperature,
        share_by=args.share_by,
    )
    max_passes, note, ranks = _named(args.max_passes), None, own["num_replicas"]
    if saved:
        given = {name: getattr(saved.rules, name) for name in FIXED} | given
        given.setdefault("min_bucket", saved.min_bucket)
        max_passes = max_passes or saved.max_passes
        if not _given(args, *_SHARES):
            shares, note = saved.blend(index)
    if batch_size is None:
        assert saved is not None
        for batch in (t.batch for t in saved.tracks if t.batch % ranks):
            raise UsageError(f"{ranks} ranks cannot share the state's batches of {batch}")
        batch_size = saved.batch_size(index, ranks)
    read = ReadOptions(**_given(args, "lanes", "memory_bytes"))
    given |= vars(shares) | own | {"max_passes": max_passes, "read": read}
    steps = open_index_steps(MultiSourceArguments(index, batch_size, **given))
    if saved and not (note or _given(args, *_SHARES, *_SIZES)) and saved.is_unchanged(index):
        steps.keep_drawing(saved.tracks)
    if saved and not _given(args, *_SHARES) and (absent := saved.maybe_new(index)):
        names = listed(list(map(repr, absent)), 3)
        more = (
            f"The steps after the state leave out {names}, which the job had not drawn. To "
            "include a source, give all with --select, or the sampler's shares."
        )
        note = " ".join(filter(None, [note, more]))
    return steps, note


def _from_config(args: argparse.Namespace, own: dict[str, Any]) -> RecordArguments:
    in_config = ("lanes", "memory_bytes", "max_passes", "min_bucket", *_SHARES, *_RULES)
    for name in _given(args, *in_config):
        raise UsageError(f"with --config, --{name.replace('_', '-')} belongs in that file")
    if args.index_version and args.index is None:
        raise UsageError("--index-version needs an INDEX")
    return arguments_from(
        args.config,
        index_file=flags.open_index(args) if args.index_version else args.index,
        batch_size=_batch_size(args),
        split=args.split,
        seed=args.seed,
        record_format="dict",
        storage_options=flags.storage_options(args) or None,
        **{name: value for name, value in own.items() if value is not False},
    )


def _batch_size(args: argparse.Namespace) -> BatchSize | None:
    if args.budget and args.batch_size:
        raise UsageError("give only one of --batch-size and --budget")
    if args.max_records and not args.budget:
        raise UsageError("--max-records needs a --budget")
    size: int | None = args.batch_size
    return Budget(args.budget[0], args.budget[1], args.max_records) if args.budget else size


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _named(shares: list[tuple[str, float]] | None) -> dict[str, float] | None:
    if shares is not None and len(dict(shares)) < len(shares):
        raise UsageError("a flag names one source twice")
    return None if shares is None else dict(shares)


def _share(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, int(value) if value.isdecimal() else float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, not {text!r}")
