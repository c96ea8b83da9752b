"""The `mlindex` command.

Each subcommand is the module of its name, with `add_arguments(parser)` and `run(args)`, which may
return an exit status. Only the one that is called is imported, which keeps `--help` instant.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from mlindex import __version__
from mlindex.errors import MlindexError
from mlindex.wording import options_as_flags, printable

COMMANDS = {
    "build": "index manifests, or add to an index",
    "update": "remove or change an index's records, so that saved states still load",
    "inspect": "show an index's sources, splits, fields and versions",
    "sample": "print the records that a sampler draws, as JSON Lines",
    "plan": "forecast a run's shares, passes, memory and requests",
    "locate": "find the steps of a run that draw a given record",
    "export": "write an index's records as JSON Lines, CSV, Parquet or SCEPTER's files",
    "verify": "check every count and checksum of an index",
    "gc": "remove the files that no recent version of an index uses",
}


class UsageError(MlindexError):
    """Flags that cannot be used as given. The command exits with 2, as for an unknown flag."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may quote a flag's value, or a source's name.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 if it failed, or 2 if it was called wrongly."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(
        prog="mlindex", description="Index training manifests, and look at what samplers draw."
    )
    parser.add_argument("--version", action="version", version=f"mlindex {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(words[:1]).command
    module = import_module(f"mlindex.cli.{name}")
    parser = _Parser(prog=f"mlindex {name}", description=module.__doc__, allow_abbrev=False)
    module.add_arguments(parser)
    args = parser.parse_args(words[1:])
    try:
        with warnings.catch_warnings(), options_as_flags():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            status: int = module.run(args) or 0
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


def _say(message: str) -> None:
    print(f"mlindex: {printable(message)}", file=sys.stderr)
