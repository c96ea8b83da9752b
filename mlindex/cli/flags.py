"""How a command declares its flags, and the flags and value types that several share."""

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from mlindex.cli import RARE
from mlindex.index.index import Index
from mlindex.index.root import TRAIN
from mlindex.storage.credentials import redact

Add: TypeAlias = Callable[..., None]


def group(parser: argparse.ArgumentParser, title: str = "options", about: str | None = None) -> Add:
    """What adds flags under `title` in the help, as in `add("--rank R", help, type=int)`."""
    found = (group for group in parser._action_groups if group.title == title)
    return partial(_add, next(found, None) or parser.add_argument_group(title, about))


def one_of(parser: argparse.ArgumentParser, title: str, *, required: bool = False) -> Add:
    """A new `group`, of which only one flag may be given."""
    container = parser.add_argument_group(title).add_mutually_exclusive_group(required=required)
    return partial(_add, container)


def _add(group: Any, spelling: str, help: str, repeatable: bool = False, **settings: Any) -> None:
    """`spelling` is as in `-o/--output FILE`, or for a switch `--json` or `--[no-]shuffle`."""
    names, _, metavar = spelling.partition(" ")
    if metavar:
        settings["metavar"] = metavar
    elif "[no-]" in names:
        names, settings["action"] = names.replace("[no-]", ""), argparse.BooleanOptionalAction
    elif not settings.get("choices"):
        settings.setdefault("action", "store_true")
    if repeatable:
        settings.setdefault("action", "append")
        help += "; repeatable"
    group.add_argument(*names.split("/"), help=help, **settings)


def pair(text: str) -> tuple[str, str]:
    """NAME=VALUE, split at the first equals sign."""
    name, equals, value = text.partition("=")
    if not (name and equals) or "://" in name:  # A signed URL has an equals sign of its own.
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {redact(text)!r}")
    return name, value


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.removeprefix("-").isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(
                f"expected a whole number of at least {minimum}, not {text!r}"
            )
        return int(text)

    return whole_number


COUNT = at_least(1)


def add_index(
    parser: argparse.ArgumentParser, *, versioned: bool = True, nargs: Any = None
) -> None:
    """The INDEX argument, and the flags that say how to open it."""
    parser.add_argument("index", metavar="INDEX", nargs=nargs, help="an index's path or URL")
    if versioned:
        group(parser, RARE)("--index-version N", "open this earlier version", type=COUNT)
    add_storage_options(parser)


def add_reports(add: Add) -> None:
    add("--json", "print JSON instead of a table")
    add("--html FILE", "also write a page with charts")


def add_prefixes(add: Add) -> None:
    help = "text to put before a field's paths"
    add("--prefix FIELD=TEXT", help, type=pair, repeatable=True, default=[])


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    add, help = group(parser, RARE), "an fsspec option, such as endpoint_url=URL or anon=true"
    add("--storage-option KEY=VALUE", help, type=_storage_option, repeatable=True, default=[])


def storage_options(args: argparse.Namespace) -> dict[str, Any]:
    return dict(args.storage_option)


def open_index(args: argparse.Namespace, split: str | None = None) -> Index:
    return Index.open(args.index, storage_options(args), args.index_version, split=split or TRAIN)


def _storage_option(text: str) -> tuple[str, Any]:
    if "=" not in text:  # Not echoed: it may be a secret that lost its key.
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    key, value = text.split("=", 1) if re.match(r"\w+://[^=?]*=\{", text) else pair(text)
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    if not value.startswith("{"):  # Digits stay text, as a key or password may be all digits.
        return key, value
    try:
        return key, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"the value of {key} is not valid JSON") from None
