"""The flags that describe a training job, for the commands that look at one."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlindex.cli import UsageError, flags
from mlindex.cli.pages.text import some
from mlindex.config.building import arguments_from
from mlindex.index.index import Index
from mlindex.index.root import TRAIN
from mlindex.order.schedule import DEFAULT_WINDOW
from mlindex.samplers.records.arguments import MultiSourceArguments, RecordArguments
from mlindex.samplers.records.assembly import open_index_steps
from mlindex.samplers.records.budget import BatchSize, Budget
from mlindex.samplers.records.shares import Blend
from mlindex.samplers.records.state import FIXED, SavedJob
from mlindex.samplers.records.steps import IndexSteps
from mlindex.samplers.steps import load_state
from mlindex.storage import Location
from mlindex.stream.options import ReadOptions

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
    parser.add_argument("index", metavar="INDEX", nargs="?", help="an index's path or URL")
    flags.add_split(parser)
    flags.add_opening(parser)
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
    ranks = "the number of ranks (default: the state's, or 1)"
    add("--world-size", ranks, **count | {"metavar": "W"})
    add("--seed", "the seed of the order (default: 8888)", type=int, metavar="N")
    mix = "choose a source for each step, each rank or each record (default: batch)"
    add("--mix", mix, choices=["batch", "rank", "record"])
    endless = "draw for ever, or each record once an epoch (the default for a held-out split)"
    add("--endless", endless, **switch)
    add("--shuffle", "draw in a random order (the default), or in the stored order", **switch)

    add = group("the sources' shares")
    add("--select", "draw only this source; repeatable", action="append", metavar="NAME")
    add("--prob", "a source's share of the steps; repeatable", **each, metavar="NAME=P")
    add("--weight", "or a factor on a source's size; repeatable", **each, metavar="NAME=W")
    add("--temperature", "or shares that go by size ** (1 / T)", type=float, metavar="T")
    add("--share-by", "make shares count this field, such as duration, not steps", metavar="FIELD")
    add("--max-passes", "stop a source after N passes; repeatable", **each, metavar="NAME=N")

    add = group("rarely needed")
    add("--max-records", "the most records in a batch of --budget", **count)
    add("--min-bucket", "leave out buckets with fewer records than this", **count)
    add("--drop-last", "with --no-endless, drop short batches (default: keep them)", **switch)
    tokenizers = "draw sources together although different tokenizers made them"
    add("--mix-tokenizers", tokenizers, action="store_true")
    add("--window", f"shares are exact over this many steps (default: {DEFAULT_WINDOW})", **count)
    lanes = f"places that are read at once; more shuffle better (default: {ReadOptions.lanes})"
    add("--lanes", lanes, **count)
    memory = f"each rank's memory for reading (default: {ReadOptions.memory_bytes})"
    add("--memory-bytes", memory, **count)


def open_job(
    args: argparse.Namespace,
    rank: int = 0,
    *,
    looks_back: bool = False,
    **shown: Any,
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
    storage = flags.storage_options(args)
    index = Index.open(args.index, storage, args.index_version, split=args.split or TRAIN)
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
        more = (
            f"The steps after the state leave out {some(list(map(repr, absent)))}, which the job "
            "had not drawn. To include a source, give all with --select, or the sampler's shares."
        )
        note = " ".join(filter(None, [note, more]))
    return steps, note


def _from_config(args: argparse.Namespace, own: dict[str, Any]) -> RecordArguments:
    in_config = ("lanes", "memory_bytes", "max_passes", "min_bucket", *_SHARES, *_RULES)
    for name in _given(args, *in_config):
        raise UsageError(f"with --config, --{name.replace('_', '-')} belongs in that file")
    storage, index = flags.storage_options(args), args.index
    if args.index_version is not None:
        if index is None:
            raise UsageError("--index-version needs an INDEX")
        index = Index.open(index, storage, args.index_version)
    return arguments_from(
        args.config,
        index_file=index,
        batch_size=_batch_size(args),
        split=args.split,
        seed=args.seed,
        record_format="dict",
        storage_options=storage or None,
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
