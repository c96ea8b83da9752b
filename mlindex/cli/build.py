"""Index manifests, or add to an index. Formats, delimiters, headers and types are detected."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from mlindex.builder.build import build_index
from mlindex.builder.source import COPIES, DEFAULT_SOURCE, LastSource, Source, taken_apart
from mlindex.cli import RARE, UsageError, flags, stage_flags
from mlindex.errors import ArgumentError, unknown
from mlindex.index.tree import DEFAULT_FANOUT
from mlindex.stages.pipeline import FLAGS

USAGE = "[INPUT ...] [--source NAME=INPUT ...] -o INDEX [flags]"
EXAMPLES = {
    "Index one manifest": "mlindex build sample_data/photos.csv -o photos",
    "Two sources, filtered and put in buckets by aspect ratio": (
        "mlindex build -o pictures --where 'width>=480' --bucket aspect \\\n"
        "      --source photos=sample_data/photos.csv --source art=sample_data/art.jsonl"
    ),
    "Add tar shards as another source": (
        "mlindex build -o pictures --append --source 'shards=sample_data/shards/*.tar'"
    ),
}


class _AddSource(argparse.Action):
    """Adds an input to a source, and makes that source the one that later flags apply to."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        name, location = value
        args.source = {**args.source, name: [*args.source.get(name, []), location]}
        args.current = name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "a path, glob, URL or folder of the source 'default', or an index to derive from"
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=help)
    add = flags.group(parser)
    add("-o/--output INDEX", "the index's path or URL", required=True)
    help = "an input of the source NAME; repeatable"
    add("--source NAME=INPUT", help, action=_AddSource, type=flags.pair, default={})

    add = flags.one_of(parser, "if the index exists")
    add("--append", "add sources, or new files of a source")
    add("--replace", "build these sources again, and keep the others")
    add("--overwrite", "keep no source; old versions stay readable")

    scope = "After a --source, these apply to that source; before any, to all."
    stage_flags.add_stage_flags(parser, FLAGS.values(), scope)
    stage_flags.add_reading_flags(parser, scope)
    stage_flags.add_running_flags(parser)

    add = flags.group(parser, RARE)
    flags.add_storage_options(parser)
    help = "a value that every record of a source gets"
    add("--attr SOURCE.KEY=JSON", help, type=flags.pair, repeatable=True, default=[])
    help = "what to do with a copy of another input, or with a file that another source has read"
    add("--copies", help, choices=COPIES)
    help = "whether a source that is built again still leaves out what was removed from it"
    add("--[no-]keep-removals", help)
    add("--allow-unmatched", "append a file even if no record of it has a joined value")
    help = "records in a block (default: up to 1,024, by their size)"
    add("--block-rows N", help, type=flags.COUNT)
    add("--leaf-rows N", "the most records in a leaf (default: by their size)", type=flags.COUNT)
    help = f"the most children of a branch (default: {DEFAULT_FANOUT})"
    add("--fanout N", help, type=flags.at_least(2), default=DEFAULT_FANOUT)


def run(args: argparse.Namespace) -> None:
    inputs = {DEFAULT_SOURCE: list(args.inputs)} if args.inputs else {}
    for name, locations in args.source.items():
        inputs.setdefault(name, []).extend(locations)
    if not inputs:
        raise UsageError("name at least one INPUT or --source NAME=INPUT")
    try:
        options = {
            scope: stage_flags.options_of([flag for flag in args.scoped if flag.scope == scope])
            for scope in (None, *inputs)
        }
        shared = Source(None, storage_options=flags.storage_options(args), **options[None])
        sources = {name: Source(found, **options[name]) for name, found in inputs.items()}
        if not all(
            target.startswith(tuple(f"{name}." for name in inputs)) for target, _ in args.attr
        ):
            sources = taken_apart(sources, shared)  # It may name a source of an index.
        attributes: dict[str, dict[str, Any]] = {}
        for target, text in args.attr:
            name, key = _attribute_target(target, list(sources))
            attributes.setdefault(name, {})[key] = _json(target, text)
        for name, values in attributes.items():
            sources[name] = Source(sources[name].inputs, **sources[name].options, attributes=values)
    except ArgumentError as error:
        raise UsageError(str(error)) from None
    if last := sources.get(args.current):
        sources[args.current] = LastSource(last.inputs, **last.options)
    build_index(
        sources,
        args.output,
        append=args.append,
        overwrite=args.overwrite,
        replace=args.replace,
        block_rows=args.block_rows,
        leaf_rows=args.leaf_rows,
        fanout=args.fanout,
        copies=args.copies,
        keep_removals=args.keep_removals,
        allow_unmatched=args.allow_unmatched,
        **stage_flags.running_options(args),
        **shared.options,
    )


def _attribute_target(target: str, sources: Sequence[str]) -> tuple[str, str]:
    """Split SOURCE.KEY, where either may have dots of its own."""
    if "." not in target:
        raise ArgumentError(f"--attr needs SOURCE.KEY=JSON, as in {sources[0]}.{target}=...")
    name = max((name for name in sources if target.startswith(f"{name}.")), key=len, default=None)
    if name is None:
        raise unknown("source", target.rpartition(".")[0], sources)
    return name, target[len(name) + 1 :]


def _json(target: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ArgumentError(
            f"The value of --attr {target} is not JSON. Text needs quotes: '{target}=\"{text}\"'."
        ) from None
