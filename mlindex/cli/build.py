"""Index manifests, or add to an index. Formats, delimiters, headers and types are detected."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from mlindex.builder.build import ENGINES, build_index
from mlindex.builder.source import DEFAULT_SOURCE, Source
from mlindex.cli import UsageError, flags
from mlindex.errors import ArgumentError, unknown
from mlindex.index.tree_writer import DEFAULT_FANOUT
from mlindex.manifests.options import FORMATS, QUOTINGS, TYPES


class _AddSource(argparse.Action):
    """Adds an input to a source, and makes that source the one that later flags apply to."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        name, location = value
        args.source = {**args.source, name: [*args.source.get(name, []), location]}
        args.current = name


class _Scoped(argparse.Action):
    """Files a flag's value under the latest --source, or under None before the first."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        args.scoped = [
            *args.scoped,
            (args.current, self.dest, self.const if value == [] else value),
        ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [INPUT ...] [--source NAME=INPUT ...] -o INDEX [flags]"
    parser.set_defaults(current=None, scoped=[])
    add = parser.add_argument
    add(
        "inputs", nargs="*", metavar="INPUT", help="a path, glob, URL or folder of source 'default'"
    )
    add(
        "--source",
        action=_AddSource,
        type=flags.pair,
        default={},
        metavar="NAME=INPUT",
        help="an input of the source NAME; repeatable",
    )
    add("-o", "--output", required=True, metavar="INDEX", help="the index's path or URL")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--append", action="store_true", help="add sources, or new files of a source")
    mode("--overwrite", action="store_true", help="replace the index; old versions stay readable")
    add("--shuffle", action="store_true", help="store every source's records in a random order")
    add("--seed", type=int, metavar="N", help="the seed of --shuffle (default: 8888)")
    add(
        "--attr",
        action="append",
        type=flags.pair,
        default=[],
        metavar="SOURCE.KEY=JSON",
        help="a value that every record of a source gets; repeatable",
    )
    flags.add_storage_options(parser)
    add("-q", "--quiet", action="store_true", help="show no progress and no summary")
    _add_source_flags(parser)

    add = parser.add_argument_group("running").add_argument
    count: dict[str, Any] = {"type": flags.at_least(1), "metavar": "N"}
    add("--workers", **count, help="tasks at once (default: by the number of cores)")
    add("--engine", choices=ENGINES, default="local", help="where tasks run (default: local)")
    add("--ray-address", metavar="ADDRESS", help="the Ray cluster to use")
    add = parser.add_argument_group("layout").add_argument
    add("--block-rows", **count, help="records in a block (default: up to 1,024, by their size)")
    add("--leaf-rows", **count, help="the most records in a leaf (default: by their size)")
    add(
        "--fanout",
        type=flags.at_least(2),
        default=DEFAULT_FANOUT,
        metavar="N",
        help="the most children of a branch (default: %(default)s)",
    )


def _add_source_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading and shaping", "After a --source, these apply to that source; before any, to all."
    )

    def add(flag: str, help: str, **settings: Any) -> None:
        group.add_argument(flag, action=_Scoped, help=help, **settings)

    add("--format", f"one of {', '.join(FORMATS)}", metavar="FORMAT")
    add("--fields", "the names of a delimited file's columns", metavar="A,B")
    add("--delimiter", "any text, or tab, space or none", metavar="D")
    add("--header", "the first row names the columns", nargs=0, const=True)
    add("--no-header", "the first row is a record", nargs=0, const=False, dest="header")
    add("--encoding", "the text's encoding, such as cp1252", metavar="E")
    add("--quoting", "whether quotes are CSV's, or text", choices=QUOTINGS)
    add("--types", f"fields' types, among {', '.join(TYPES)}", metavar="A=int,B=str")
    add("--records", "the key of a JSON object's array of records", metavar="KEY")
    add("--probe", "add images' width and height, from their headers", nargs=0, const=True)
    add("--on-error", "stop at a bad row, or list it and go on", choices=("fail", "skip"))
    add("--where", "keep the records that meet it; repeatable", metavar="'FIELD OP VALUE'")
    add("--columns", "keep only these fields", metavar="A,B")
    add("--bucket", "aspect, aspect:SIDE, FIELD (by value) or FIELD:2,5,10", metavar="SPEC")


def run(args: argparse.Namespace) -> None:
    inputs = {DEFAULT_SOURCE: list(args.inputs)} if args.inputs else {}
    for name, locations in args.source.items():
        inputs.setdefault(name, []).extend(locations)
    if not inputs:
        raise UsageError("name at least one INPUT or --source NAME=INPUT")
    if args.seed is not None and not args.shuffle:
        raise UsageError("--seed needs --shuffle")
    if args.ray_address is not None and args.engine != "ray":
        raise UsageError("--ray-address needs --engine ray")
    options: dict[str | None, dict[str, Any]] = {scope: {} for scope in (None, *inputs)}
    for scope, option, value in args.scoped:
        if option == "where":
            options[scope].setdefault(option, []).append(value)
        elif options[scope].setdefault(option, value) != value:
            raise UsageError(
                f"--{option.replace('_', '-')} is given twice for the same source. "
                "It applies to the --source before it."
            )
    try:
        for target, text in args.attr:
            name, key = _attribute_target(target, list(inputs))
            options[name].setdefault("attributes", {})[key] = _json(target, text)
        shared = Source(None, **options[None]).options
        sources = {name: Source(found, **options[name]) for name, found in inputs.items()}
    except ArgumentError as error:
        raise UsageError(str(error)) from None
    build_index(
        sources,
        args.output,
        append=args.append,
        overwrite=args.overwrite,
        workers=args.workers,
        engine=args.engine,
        ray_address=args.ray_address,
        storage_options=flags.storage_options(args),
        block_rows=args.block_rows,
        leaf_rows=args.leaf_rows,
        fanout=args.fanout,
        progress=not args.quiet,
        shuffle=args.shuffle,
        seed=args.seed,
        **shared,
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
