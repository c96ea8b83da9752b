"""The flags that describe a run, for the commands that look at one."""

import argparse
import json
from collections import Counter
from typing import Any

from mlindex.cli import UsageError, flags
from mlindex.config.building import index_steps_from
from mlindex.errors import StateError, whole_number
from mlindex.index.index import Index
from mlindex.order.phase import Rules, Track
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.records.budget import BatchSize
from mlindex.samplers.records.layout import RecordOptions
from mlindex.samplers.records.shares import Blend
from mlindex.samplers.records.state import saved_tracks
from mlindex.samplers.records.steps import IndexSteps
from mlindex.samplers.steps import load_state
from mlindex.storage import Location
from mlindex.stream.options import ReadOptions

_SHARES = ("prob", "weight", "temperature", "select")
_RULES = ("mix", "shuffle", "endless", "drop_last")


def add_run(parser: argparse.ArgumentParser, *, default_steps: int | None = None) -> None:
    parser.add_argument("index", metavar="INDEX", nargs="?", help="an index's path or URL")
    flags.add_opening(parser)
    count = flags.at_least(1)
    add = parser.add_argument_group("steps").add_argument
    add("--steps", type=count, default=default_steps, required=not default_steps, metavar="N")
    add("--start-step", type=flags.at_least(0), metavar="S", help="default: the state's, or 0")
    add = parser.add_argument_group("the run, from files").add_argument
    add("--config", metavar="FILE", help="a sampler's YAML config; INDEX may then be left out")
    add("--state", metavar="FILE", help="a sampler's state as JSON, with all its earlier mixes")
    add = parser.add_argument_group("the run, from flags").add_argument
    add("--batch-size", type=count, metavar="B", help="records for each rank")
    add("--world-size", type=count, metavar="W", help="the number of ranks (default: 1)")
    add("--seed", type=int, metavar="N", help="default: 8888")
    add("--prob", type=_share, action="append", metavar="NAME=P", help="a source's share of steps")
    add("--weight", type=_share, action="append", metavar="NAME=W", help="a factor on its size")
    add("--temperature", type=float, metavar="T", help="shares go by size ** (1 / T)")
    add("--select", action="append", metavar="NAME", help="draw only these sources")
    add("--mix", choices=["batch", "rank", "record"])
    add("--shuffle", action=argparse.BooleanOptionalAction)
    add("--endless", action=argparse.BooleanOptionalAction, help="--no-endless draws epochs")
    add("--drop-last", action=argparse.BooleanOptionalAction)
    add("--lanes", type=count, metavar="N", help=f"default: {ReadOptions.lanes}")
    add("--memory-bytes", type=count, metavar="N", help=f"default: {ReadOptions.memory_bytes}")


def open_run(
    args: argparse.Namespace,
    rank: int = 0,
    columns: list[str] | None = None,
    with_ids: bool = False,
) -> tuple[IndexSteps, range]:
    """What the flags describe, and the steps of it that they ask for."""
    state = _read_state(args) if args.state else None
    world_size = args.world_size or whole_number(
        "num_replicas", (state or {}).get("num_replicas", 1), 1
    )
    if rank >= world_size:
        raise UsageError(f"--rank {rank} needs a --world-size above {rank}")
    ranks = find_ranks(rank, world_size)
    if args.config:
        sampler = _from_config(args, ranks, columns, with_ids)
    else:
        layout = RecordOptions(columns, with_source=True, with_ids=with_ids)
        sampler = _from_flags(
            args, ranks, layout, saved_tracks(state) if state else [], state or {}
        )
    start = 0
    if state:
        if not (args.config or _given(args, "batch_size", "lanes", *_SHARES)):
            sampler.keep_drawing(saved_tracks(state))
        start = load_state(sampler, state)
    start = start if args.start_step is None else args.start_step
    sampler.checked(start + args.steps)
    return sampler, range(start, start + args.steps)


def _from_flags(
    args: argparse.Namespace,
    ranks: Ranks,
    layout: RecordOptions,
    saved: list[Track],
    state: dict[str, Any],
) -> IndexSteps:
    if args.index is None:
        raise UsageError("give an INDEX or a --config")
    if args.batch_size is None and not saved:
        raise UsageError("give a --batch-size, a --config or a --state")
    rules = Rules(8888)._replace(**{name: state[name] for name in Rules._fields if name in state})
    rules = rules._replace(**_given(args, "seed", *_RULES))
    blend = Blend(args.select, _named(args.prob), _named(args.weight), args.temperature)
    if saved and not _given(args, *_SHARES):
        weights = Counter[str]()
        for track in saved:
            weights[track.source] += track.weight
        blend = Blend(probabilities=dict(weights)) if rules.endless else Blend(list(weights))
    index = Index.open(args.index, flags.storage_options(args), args.index_version)
    read = ReadOptions(**_given(args, "lanes", "memory_bytes"))
    batch_size = args.batch_size or _saved_batch_size(saved, ranks.num_replicas)
    return IndexSteps(index, batch_size, ranks, rules, blend, layout, read)


def _from_config(
    args: argparse.Namespace, ranks: Ranks, columns: list[str] | None, with_ids: bool
) -> IndexSteps:
    for name in _given(args, "lanes", "memory_bytes", *_SHARES, *_RULES):
        raise UsageError(f"with --config, --{name.replace('_', '-')} belongs in that file")
    options, index = flags.storage_options(args), args.index
    if args.index_version is not None:
        if index is None:
            raise UsageError("--index-version needs an INDEX")
        index = Index.open(index, options, args.index_version)
    return index_steps_from(
        args.config,
        index_file=index,
        batch_size=args.batch_size,
        seed=args.seed,
        rank=ranks.rank,
        num_replicas=ranks.num_replicas,
        columns=columns,
        with_ids=with_ids or None,
        record_format="dict",
        storage_options=options or None,
    )


def _saved_batch_size(tracks: list[Track], world_size: int) -> BatchSize:
    for track in tracks:
        if track.batch % world_size:
            raise UsageError(
                f"{world_size} ranks cannot share the state's batches of {track.batch}"
            )
    sizes = {track.source: track.batch // world_size for track in tracks}
    if len({track.batch for track in tracks}) == 1:
        return tracks[0].batch // world_size
    return {**sizes, **{track.name: track.batch // world_size for track in tracks if track.bucket}}


def _read_state(args: argparse.Namespace) -> dict[str, Any]:
    file = Location.of(args.state, flags.storage_options(args))
    try:
        state = json.loads(file.read())
    except ValueError:
        raise StateError(
            f"{file} is not JSON. Write `sampler.state_dict()` with json.dump."
        ) from None
    if not isinstance(state, dict) or state.get("kind") != "index":
        raise StateError(
            f"{file} is not the state of a sampler of an index. A mixture's state has one for each "
            "child, under 'samplers'."
        )
    return state


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _named(shares: list[tuple[str, float]] | None) -> dict[str, float] | None:
    if shares is not None and len(dict(shares)) < len(shares):
        raise UsageError("a source is given a share twice")
    return None if shares is None else dict(shares)


def _share(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, not {text!r}")
