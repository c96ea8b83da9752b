"""The flags of the stages and of reading, which `build` and `update` share."""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from mlindex.builder.source import Source
from mlindex.cli import UsageError, flags
from mlindex.engine.work import ENGINES
from mlindex.inputs import INPUT_FLAGS
from mlindex.stages.base import Flag
from mlindex.stages.pipeline import FLAGS

_REPEATABLE = {"select", *(name for name, one in FLAGS.items() if one.repeatable)}


class GivenFlag(NamedTuple):
    """A flag as it was given. `scope` is the latest --source, or None before the first."""

    scope: str | None
    name: str
    value: Any


class _Scoped(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        is_shared = self.dest in FLAGS and FLAGS[self.dest].shared
        given = GivenFlag(
            None if is_shared else args.current, self.dest, self.const if value == [] else value
        )
        args.scoped = [*args.scoped, given]


def _group(parser: argparse.ArgumentParser, title: str, about: str) -> flags.Add:
    parser.set_defaults(current=None, scoped=[])
    return partial(flags.group(parser, title, about), action=_Scoped)


def add_reading_flags(parser: argparse.ArgumentParser, about: str) -> None:
    add = _group(parser, "reading", about)
    for name, one in INPUT_FLAGS.items():
        if one.metavar or one.choices:
            add(flag_of(name), one.help, metavar=one.metavar, choices=one.choices, type=one.type)
        else:
            _add_switch(add, name, one.help, one.negation)
    add("--select NAME", "of an input that is an index, only this source", repeatable=True)


def add_stage_flags(parser: argparse.ArgumentParser, given: Iterable[Flag], about: str) -> None:
    add = _group(parser, "stages, in the order in which they run", about)
    for one in given:
        if one.metavar is None:
            _add_switch(add, one.name, one.help, one.negation)
        else:
            kind = flags.pair if re.fullmatch(r"[A-Z]+=[A-Z]+", one.metavar) else str
            add(f"{flag_of(one.name)} {one.metavar}", one.help, one.repeatable, type=kind)


def _add_switch(add: flags.Add, name: str, help: str, negation: str | None) -> None:
    add(flag_of(name), help, nargs=0, const=True)
    if negation:
        add(flag_of(f"no_{name}"), negation, nargs=0, const=False, dest=name)


def add_running_flags(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "running")
    add("-q/--quiet", "show no progress and no summary")
    add("--workers N", "tasks at once (default: by the number of cores)", type=flags.COUNT)
    add("--engine", "where tasks run (default: local)", choices=ENGINES, default="local")
    add("--ray-address ADDRESS", "the Ray cluster to use")


def running_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.ray_address is not None and args.engine != "ray":
        raise UsageError("--ray-address needs --engine ray")
    options = {name: getattr(args, name) for name in ("workers", "engine", "ray_address")}
    return {**options, "progress": not args.quiet}


def options_of(given: Sequence[GivenFlag]) -> dict[str, Any]:
    """The keywords for one source's flags."""
    options: dict[str, Any] = {}
    for _, name, value in _with_joins(given):
        if name in _REPEATABLE:
            options.setdefault(name, []).append(value)
        elif options.setdefault(name, value) != value:
            raise UsageError(
                f"{flag_of(name)} is given twice for the same source. It applies to the --source "
                "before it, or between --join and --on to the joined file."
            )
    return options


def _with_joins(given: Sequence[GivenFlag]) -> Iterator[GivenFlag]:
    """The flags, with those from each --join to its --on folded into that join's file."""
    rest = iter(given)
    for flag in rest:
        if flag.name == "on":
            raise UsageError("--on must follow its --join")
        if flag.name != "join":
            yield flag
            continue
        files, own = [flag.value], list[GivenFlag]()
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


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
