"""The `mlindex` command.

Each subcommand is the module of its name. It has `USAGE`, `EXAMPLES`, `add_arguments(parser)` and
`run(args)`, which may return an exit status. Only the one that is called is imported, which keeps
`--help` instant.
"""

import argparse
import contextlib
import difflib
import gc as collector  # `gc` is also one of this package's modules.
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import NoReturn

from mlindex import __version__
from mlindex.errors import MlindexError
from mlindex.wording import one_line, options_as_flags, printable

COMMANDS = {
    "build": "index manifests, or add to an index",
    "update": "remove or change an index's records, so that saved states still load",
    "inspect": "show an index's sources, splits, fields and versions",
    "sample": "show the records of some steps, as JSON Lines or a page with thumbnails",
    "plan": "forecast a job's shares, passes, memory and requests",
    "locate": "find the steps of a job that draw a given record",
    "export": "write an index's records as JSON Lines, CSV, Parquet or SCEPTER's files",
    "verify": "check every count and checksum of an index",
    "gc": "remove the files that no recent version of an index uses",
}
EXAMPLES = {
    "Index a manifest": "mlindex build sample_data/photos.csv -o photos",
    "See what it holds": "mlindex inspect photos",
    "Read about one command": "mlindex build --help",
}
RARE = "rarely needed"  # The last group of flags in a command's help.


class UsageError(MlindexError):
    """Flags that cannot be used as given. The command exits with 2, as for an unknown flag."""


class Parser(argparse.ArgumentParser):
    """Its errors have two lines. Its help ends with `examples`, each after what it does."""

    def __init__(
        self, prog: str, usage: str, description: str | None, examples: Mapping[str, str]
    ) -> None:
        super().__init__(prog, f"%(prog)s {usage}", description, allow_abbrev=False)
        self._examples = examples

    def format_help(self) -> str:
        self._action_groups.sort(key=lambda group: group.title == RARE)
        shown = (f"  # {what}\n  {command}\n" for what, command in self._examples.items())
        return f"{super().format_help()}\nexamples:\n" + "\n".join(shown)

    def parse_flags(self, words: Sequence[str]) -> argparse.Namespace:
        """Like `parse_args`, but suggests a flag, and echoes no value, since it may be a secret."""
        args, rest = self.parse_known_args(words)
        for flag in (word.partition("=")[0] for word in rest if word.startswith("-")):
            known = [name for action in self._actions for name in action.option_strings]
            close = difflib.get_close_matches(flag, known, n=1)
            self.error(f"unknown flag {flag}" + "".join(f". Did you mean {c}?" for c in close))
        if rest:
            first = re.sub(r"(?s)(=|://).+", r"\1...", rest[0])
            self.error(
                f"{first!r} belongs to no flag. Quote a value that has spaces, and repeat a flag "
                "for each of its values."
            )
        return args

    def error(self, message: str) -> NoReturn:
        # The message may quote a flag's value, or a source's name.
        advice = f"Run `{self.prog} --help` for the flags and examples."
        self.exit(2, f"{self.prog}: error: {one_line(message)}\n{advice}\n")


def parser_of(name: str) -> Parser:
    """The parser of the command `name`."""
    module = import_module(f"mlindex.cli.{name}")
    parser = Parser(f"mlindex {name}", module.USAGE, module.__doc__, module.EXAMPLES)
    module.add_arguments(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 if it failed, or 2 if it was called wrongly."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = _command(words[:1] or ["--help"])
    with _uncollected() if argv is None else contextlib.nullcontext():
        parser = parser_of(name)
    args = parser.parse_flags(words[1:])
    try:
        with warnings.catch_warnings(), options_as_flags():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            status: int = import_module(f"mlindex.cli.{name}").run(args) or 0
        sys.stdout.flush()
    except UsageError as error:
        parser.error(str(error))
    except BrokenPipeError:
        # The reader has what it wants, as with `| head`. Keep the last flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (MlindexError, OSError) as error:
        _say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    return status


def _command(words: Sequence[str]) -> str:
    summary = "Index training manifests, and look at what samplers draw."
    parser = Parser("mlindex", "COMMAND [flags]", summary, EXAMPLES)
    parser.allow_abbrev = True
    parser.add_argument("--version", action="version", version=f"mlindex {__version__}")
    commands = parser.add_subparsers(
        title="commands",
        dest="command",
        required=True,
        metavar="COMMAND",
        parser_class=argparse.ArgumentParser,
    )
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command: str = parser.parse_args(words).command
    return command


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """What imports make is never garbage, so the collector need not walk it, even at exit."""
    collector.disable()
    yield
    collector.freeze()
    collector.enable()


def _say(message: str) -> None:
    print(f"mlindex: {printable(message)}", file=sys.stderr)
