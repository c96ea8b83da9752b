"""The flags that describe a training job, for the commands that look at one."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mlindex.cli import UsageError, flags
from mlindex.cli.text import some
from mlindex.config.building import index_steps_from
from mlindex.index.index import Index
from mlindex.index.root import TRAIN
from mlindex.order.phase import Rules
from mlindex.order.schedule import WINDOW
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.records.budget import BatchSize, Budget
from mlindex.samplers.records.layout import RecordOptions
from mlindex.samplers.records.shares import Blend
from mlindex.samplers.records.state_file import SavedJob
from mlindex.samplers.records.steps import IndexSteps
from mlindex.samplers.steps import load_state
from mlindex.storage import Location
from mlindex.stream.options import ReadOptions

_SHARES = ("prob", "weight", "temperature", "select", "share_by")
_RULES = ("mix", "shuffle", "endless", "drop_last", "window")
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
    parser.add_argument("index", metavar="INDEX", nargs="?", help="an index's path or URL")
    flags.add_opening(parser)
    flags.add_split(parser)
    count: dict[str, Any] = {"type": flags.at_least(1), "metavar": "N"}
    each: dict[str, Any] = {"type": _share, "action": "append"}
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

    def group(title: str, description: str | None = None) -> Callable[..., object]:
        found = parser.add_argument_group(title, description)
        return lambda flag, help, **settings: found.add_argument(flag, help=help, **settings)

    add = group("steps")
    add("--steps", steps_help, **count)
    first = "the first of those steps (default: the state's step, or 0)"
    add("--start-step", first, type=flags.at_least(0), metavar="S")

    add = group("the job, from a file")
    add("--state", "a sampler's or loader's state, as JSON or in a checkpoint", metavar="FILE")
    add("--config", "a sampler's YAML config; INDEX may then be left out", metavar="FILE")

    add = group("the job, from flags", "Give these as the sampler has them.")
    add("--batch-size", "records in each rank's batch", **count | {"metavar": "B"})
    budget = "or as many records as fit in a total, as in duration=300"
    add("--budget", budget, type=_share, metavar="FIELD=N")
    add("--max-records", "the most records in a batch of --budget", **count)
    ranks = "the number of ranks (default: the state's, or 1)"
    add("--world-size", ranks, **count | {"metavar": "W"})
    add("--seed", "the seed of the order (default: 8888)", type=int, metavar="N")
    add("--prob", "a source's share of the steps; repeatable", **each, metavar="NAME=P")
    add("--weight", "or a factor on a source's size; repeatable", **each, metavar="NAME=W")
    add("--temperature", "or shares that go by size ** (1 / T)", type=float, metavar="T")
    add("--share-by", "make shares count this field, such as duration, not steps", metavar="FIELD")
    add("--max-passes", "stop a source after N passes; repeatable", **each, metavar="NAME=N")
    add("--select", "draw only this source; repeatable", action="append", metavar="NAME")
    add("--min-bucket", "leave out buckets with fewer records than this", **count)
    mix = "choose a source for each step, each rank or each record (default: batch)"
    add("--mix", mix, choices=["batch", "rank", "record"])
    add("--window", f"shares are exact over this many steps (default: {WINDOW})", **count)
    add("--shuffle", "draw in a random order (the default), or in the stored order", **switch)
    add("--endless", "draw for ever (the default), or each record once an epoch", **switch)
    add("--drop-last", "with --no-endless, drop short batches (default: keep them)", **switch)
    lanes = f"places that are read at once; more shuffle better (default: {ReadOptions.lanes})"
    add("--lanes", lanes, **count)
    memory = f"each rank's memory for reading (default: {ReadOptions.memory_bytes})"
    add("--memory-bytes", memory, **count)


def open_job(
    args: argparse.Namespace,
    options: RecordOptions | None = None,
    rank: int = 0,
    *,
    looks_back: bool = False,
) -> Job:
    """With `looks_back`, the steps before a state's are included."""
    if args.steps is None and not (looks_back and args.state):
        raise UsageError("give a number of --steps" + ", or a --state" * looks_back)
    saved = None
    if args.state:
        saved = SavedJob.read(Location.of(args.state, flags.storage_options(args)))
    world_size = args.world_size or (saved.world_size if saved else 1)
    if rank >= world_size:
        raise UsageError(f"--rank {rank} needs a --world-size above {rank}")
    ranks, options = find_ranks(rank, world_size), options or RecordOptions()
    note = None
    if args.config:
        steps = _from_config(args, ranks, options)
    else:
        steps, note = _from_flags(args, ranks, replace(options, with_source=True), saved)
    if saved:
        has_shares = args.config or _given(args, *_SHARES)
        load_state(steps, saved.state if has_shares else saved.without_shares())
    span = _span(args, saved.step if saved else 0, steps, looks_back=looks_back and bool(saved))
    steps.checked(span.stop)
    if note and saved and span.stop > saved.step:
        print(f"mlindex: warning: {note}", file=sys.stderr)
    return Job(steps, span, saved, args.world_size)


def _span(args: argparse.Namespace, step: int, steps: IndexSteps, *, looks_back: bool) -> range:
    start, count = args.start_step, args.steps
    if count and (start is not None or not looks_back):
        start = step if start is None else start
        return range(start, start + count)
    start = steps.stream.timeline.phases[0].start if start is None else start
    step += count or 0
    if start >= step:
        raise UsageError(
            f"the state stands at step {step:,}, so there is nothing to look back on. For later "
            "steps, give --steps"
        )
    return range(start, step)


def _from_flags(
    args: argparse.Namespace, ranks: Ranks, options: RecordOptions, saved: SavedJob | None
) -> tuple[IndexSteps, str | None]:
    """The steps, and what had to be assumed of those after the state's."""
    if args.index is None:
        raise UsageError("give an INDEX or a --config")
    batch_size = _batch_size(args)
    if batch_size is None and saved is None:
        raise UsageError("give a --batch-size, a --budget, a --config or a --state")
    storage = flags.storage_options(args)
    index = Index.open(args.index, storage, args.index_version, split=args.split or TRAIN)
    rules = (saved.rules if saved else Rules(8888))._replace(**_given(args, "seed", *_RULES))
    shares = (args.select, _named(args.prob), _named(args.weight), args.temperature, args.share_by)
    blend, note = Blend(*shares), None
    if saved and not _given(args, *_SHARES):
        blend, note = saved.blend(index)
    max_passes = _named(args.max_passes) or (saved.max_passes if saved else None)
    min_bucket = args.min_bucket or (saved.min_bucket if saved else None)
    blend = replace(blend, max_passes=max_passes, min_bucket=min_bucket)
    if batch_size is None:
        assert saved is not None
        for batch in (t.batch for t in saved.tracks if t.batch % ranks.num_replicas):
            raise UsageError(
                f"{ranks.num_replicas} ranks cannot share the state's batches of {batch}"
            )
        batch_size = saved.batch_size(index, ranks.num_replicas)
    read = ReadOptions(**_given(args, "lanes", "memory_bytes"))
    steps = IndexSteps(index, batch_size, ranks, rules, blend, options, read)
    if saved and not (note or _given(args, *_SHARES, *_SIZES)) and saved.is_unchanged(index):
        steps.keep_drawing(saved.tracks)
    if saved and not _given(args, *_SHARES) and (absent := saved.maybe_new(index)):
        more = (
            f"The steps after the state leave out {some(list(map(repr, absent)))}, which the job "
            "had not drawn. To include a source, give all with --select, or the sampler's shares."
        )
        note = " ".join(filter(None, [note, more]))
    return steps, note


def _from_config(args: argparse.Namespace, ranks: Ranks, options: RecordOptions) -> IndexSteps:
    in_config = ("lanes", "memory_bytes", "max_passes", "min_bucket", *_SHARES, *_RULES)
    for name in _given(args, *in_config):
        raise UsageError(f"with --config, --{name.replace('_', '-')} belongs in that file")
    storage, index = flags.storage_options(args), args.index
    if args.index_version is not None:
        if index is None:
            raise UsageError("--index-version needs an INDEX")
        index = Index.open(index, storage, args.index_version)
    return index_steps_from(
        args.config,
        index_file=index,
        batch_size=_batch_size(args),
        split=args.split,
        seed=args.seed,
        rank=ranks.rank,
        num_replicas=ranks.num_replicas,
        columns=options.columns,
        prefixes=options.prefixes,
        with_ids=options.with_ids or None,
        with_seeds=options.with_seeds or None,
        record_format="dict",
        storage_options=storage or None,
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
