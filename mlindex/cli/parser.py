"""An argument parser with examples in its help, and errors of two lines."""

import argparse
import difflib
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from mlindex.cli.pages.text import one_line


class Parser(argparse.ArgumentParser):
    """`examples` maps what a command does to that command."""

    def __init__(
        self, prog: str, usage: str, description: str | None, examples: Mapping[str, str]
    ) -> None:
        super().__init__(prog, f"%(prog)s {usage}", description, allow_abbrev=False)
        self._examples = examples

    def format_help(self) -> str:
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
