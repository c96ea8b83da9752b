"""The flags of the stages and of reading, which `build` and `update` share."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mlindex.builder.options import OPTIONS, UPDATE_OPTIONS, parse_options
from mlindex.builder.running import ENGINES
from mlindex.builder.source import Source
from mlindex.cli import UsageError, flags
from mlindex.errors import ArgumentError
from mlindex.inputs import FORMATS, QUOTINGS, TYPES

_REPEATABLE = {"select", "on", *(name for name, one in OPTIONS.items() if one.repeatable)}


class Flag(NamedTuple):
    """A flag as it was given. `scope` is the latest --source, or None before the first."""

    scope: str | None
    name: str
    value: Any


class _Scoped(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        given = Flag(args.current, self.dest, self.const if value == [] else value)
        args.scoped = [*args.scoped, given]


def _group(parser: argparse.ArgumentParser, title: str, description: str) -> Callable[..., None]:
    parser.set_defaults(current=None, scoped=[])
    group = parser.add_argument_group(title, description)

    def add(flag: str, help: str, **settings: Any) -> None:
        group.add_argument(flag, action=_Scoped, help=help, **settings)

    return add


def add_reading_flags(parser: argparse.ArgumentParser, description: str) -> None:
    add = _group(parser, "reading", description)
    on: dict[str, Any] = {"nargs": 0, "const": True}
    add("--format", f"one of {', '.join(FORMATS)}", metavar="FORMAT")
    add("--fields", "the names of a delimited file's columns", metavar="A,B")
    add("--delimiter", "any text, or tab, space or none", metavar="D")
    add("--header", "the first row names the columns", **on)
    add("--no-header", "the first row is a record", nargs=0, const=False, dest="header")
    add("--encoding", "the text's encoding, such as cp1252", metavar="E")
    add("--quoting", "whether quotes are CSV's, or text", choices=QUOTINGS)
    add("--ragged", "fill short rows; a long row's last field takes the rest", **on)
    add("--types", f"fields' types, among {', '.join(TYPES)}", metavar="A=int,B=str")
    add("--records", "the key of a JSON object's array of records", metavar="KEY")
    add("--probe", "add media's width, height, frames and duration", **on)
    add("--media", "the fields that hold media, or an archive's extensions", metavar="A,B")
    add("--copy-media", "copy the media into plain tars in this folder", metavar="URL")
    add("--dotted-names", "in an archive, a.1.jpg and a.2.jpg are two records", **on)
    add("--select", "of an input that is an index, only this source; repeatable", metavar="NAME")
    add("--on-error", "stop at a bad row, or list it and go on", choices=("fail", "skip"))


def add_stage_flags(
    parser: argparse.ArgumentParser, names: Iterable[str], description: str
) -> None:
    add = _group(parser, "stages, in the order in which they run", description)
    for option in map(OPTIONS.__getitem__, names):
        kind = flags.pair if "=" in option.metavar else str
        help = option.help + "; repeatable" * option.repeatable
        add(option.flag, help, metavar=option.metavar, type=kind)
        if option.name == "join":
            add("--on", "the key of the --join before it", metavar="KEY[=THEIRS]")


def add_update_flags(parser: argparse.ArgumentParser) -> None:
    add_stage_flags(parser, UPDATE_OPTIONS, "They apply to every split.")
    add_reading_flags(parser, "These go between --join and --on, and say how to read its file.")


def add_running_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    count: dict[str, Any] = {"type": flags.at_least(1), "metavar": "N"}
    add("--workers", **count, help="tasks at once (default: by the number of cores)")
    add("--engine", choices=ENGINES, default="local", help="where tasks run (default: local)")
    add("--ray-address", metavar="ADDRESS", help="the Ray cluster to use")


def update_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `update_index`."""
    try:
        options = options_of(args.scoped)
        for name in options.keys() - {*UPDATE_OPTIONS, "on"}:
            raise UsageError(f"{_flag(name)} must come between --join and --on")
        parse_options(options)
    except ArgumentError as error:
        raise UsageError(str(error)) from None
    return options


def options_of(given: Sequence[Flag]) -> dict[str, Any]:
    """The keywords for one source's flags."""
    options: dict[str, Any] = {}
    for _, name, value in _with_joins(given):
        if name in _REPEATABLE:
            options.setdefault(name, []).append(value)
        elif options.setdefault(name, value) != value:
            raise UsageError(
                f"{_flag(name)} is given twice for the same source. It applies to the --source "
                "before it, or between --join and --on to the joined file."
            )
    return options


def _with_joins(given: Sequence[Flag]) -> Iterator[Flag]:
    """The flags, with those from each --join to its --on folded into that join's file."""
    rest = iter(given)
    for flag in rest:
        if flag.name == "on":
            raise UsageError("--on must follow its --join")
        if flag.name != "join":
            yield flag
            continue
        files, own = [flag.value], list[Flag]()
        for inner in rest:
            if inner.name == "on":
                yield flag._replace(value=Source(files, **options_of(own)))
                yield inner
                break
            if inner.name == "join":
                files.append(inner.value)
            else:
                own.append(inner)
        else:
            raise UsageError("--join needs --on KEY after it")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
