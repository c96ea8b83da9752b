"""Flags and value types that several commands share."""

import argparse
import json
import re
from collections.abc import Callable
from typing import Any

from mlindex.storage.credentials import redact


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


def add_index(parser: argparse.ArgumentParser, *, versioned: bool = True) -> None:
    """The INDEX argument, and the flags that say how to open it."""
    parser.add_argument("index", metavar="INDEX", help="an index's path or URL")
    if versioned:
        add_opening(parser)
    else:
        add_storage_options(parser)


def add_opening(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--index-version", type=at_least(1), metavar="N", help="open this earlier version"
    )
    add_storage_options(parser)


def add_split(parser: argparse.ArgumentParser) -> None:
    """For a command that reads records. The value is None unless the flag is given."""
    parser.add_argument("--split", metavar="NAME", help="read this split (default: train)")


def add_reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--html", metavar="FILE", help="also write a page with charts")


def add_prefixes(add: Callable[..., object]) -> None:
    add(
        "--prefix",
        type=pair,
        action="append",
        default=[],
        metavar="FIELD=TEXT",
        help="text to put before a field's paths; repeatable",
    )


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        type=_storage_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an fsspec option, such as endpoint_url=URL or anon=true; repeatable",
    )


def storage_options(args: argparse.Namespace) -> dict[str, Any]:
    return dict(args.storage_option)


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
