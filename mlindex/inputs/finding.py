"""From what a user names to the files, or the data in memory, that it stands for."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from mlindex.errors import ArgumentError, ManifestError, NotFoundError, StorageError, warn
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.formats.media.listing import Listing, of_folder, of_matches, visible
from mlindex.storage import Location, Locator, Pool, StorageOptions
from mlindex.storage.credentials import redact

MAX_BRACE_NAMES = 1_000_000

_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{},]*(?:,[^{},]*)+))\}")


def find_inputs(
    inputs: Any, storage_options: StorageOptions | None = None, options: InputOptions | None = None
) -> list[Input]:
    """Expand a path, glob, URL, folder, table, stream of batches or dicts, or a list of them.

    `options` say which of a folder's files are media, and which are records.
    """
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    elif _is_arrow(inputs):
        return [_in_memory(inputs)]
    elif isinstance(inputs, Iterable) and not isinstance(inputs, list | tuple | Mapping | bytes):
        inputs = _peeked(inputs)
    if not isinstance(inputs, list | tuple) or (inputs and isinstance(inputs[0], Mapping)):
        return [_in_memory(inputs)]
    if not inputs:
        raise ManifestError("The source is empty: it has no inputs and no records.")

    locator = Locator(storage_options)

    def expand(item: Any) -> list[Listing]:
        if isinstance(item, str | os.PathLike):
            return _listings(item, locator, options or InputOptions())
        if not _is_arrow(item):
            raise ArgumentError(f"Expected a path, a URL or a dict, not {item!r:.80}.")
        return [Listing([_in_memory(item)])]

    with Pool(16) as pool:
        listings = [listing for some in pool.map(expand, inputs) for listing in some]
    found, seen = [one for listing in listings for one in listing.inputs], set()
    for one in found:
        if one.location is not None and one.location in seen:
            raise ArgumentError(f"{one.name} is named twice, which would repeat its records.")
        seen.add(one.location)
    for listing in listings:
        if listing.warning:
            warn(listing.warning)
    return found


def _is_arrow(data: Any) -> bool:
    return isinstance(data, pa.RecordBatch) or hasattr(data, "__arrow_c_stream__")


def _peeked(items: Iterable[Any]) -> Any:
    """A list if `items` are paths, as from `Path.glob`, or else the same items, still lazy."""
    rest = iter(items)
    first = list(itertools.islice(rest, 1))
    if first and not isinstance(first[0], str | os.PathLike):
        return itertools.chain(first, rest)
    paths = [*first, *rest]
    return sorted(paths, key=str) if isinstance(items, set | frozenset) else paths


def _in_memory(data: Any) -> Input:
    if not _is_arrow(data) and (
        isinstance(data, Mapping | bytes) or not isinstance(data, Iterable)
    ):
        raise ArgumentError(
            "A source is a path, a glob, a URL, a list of those, an Arrow table or stream, or an "
            f"iterable of dicts, not {type(data).__name__}."
        )
    return Input(None, 0, "", data=data)


def _listings(
    path: str | os.PathLike[str], locator: Locator, options: InputOptions
) -> list[Listing]:
    """What one path stands for. If it exists as it is written, its braces are literal."""
    location = locator.locate(path)
    if not _BRACES.search(location.path):
        return [_listing(location, options)]
    names = _without_braces(os.fspath(path))
    # A store that may not be listed refuses a name that does not exist.
    with contextlib.suppress(StorageError):
        return [_listing(location, options)]
    with Pool(16) as pool:
        return list(pool.in_order(lambda name: _listing(locator.locate(name), options), names))


def _without_braces(pattern: str) -> Iterable[str]:
    """The names that a shell would make of `{000..123}` and `{a,b}`."""
    choices, formats = list[Sequence[Any]](), []
    for first, last, words in _BRACES.findall(pattern):
        if words:
            choices.append(words.split(","))
            formats.append("")
            continue
        step = 1 if int(first) <= int(last) else -1
        choices.append(range(int(first), int(last) + step, step))
        padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        formats.append(f"0{max(len(first), len(last))}" if padded else "")
    if math.prod(map(len, choices)) > MAX_BRACE_NAMES:
        raise ArgumentError(
            f"{redact(pattern)} stands for more than the limit of {MAX_BRACE_NAMES:,} names."
        )

    def name(chosen: Sequence[Any]) -> str:
        texts = map(format, chosen, formats)
        return _BRACES.sub(lambda _: next(texts), pattern)

    return map(name, itertools.product(*choices))


def _listing(location: Location, options: InputOptions) -> Listing:
    if location.is_folder():
        return of_folder(location, options)
    with contextlib.suppress(NotFoundError):
        return of_matches([location.info()], location.parent, options)
    if not set(location.path) & set("*?["):
        raise NotFoundError(f"{location} does not exist.")
    matches = location.glob()
    if not matches:
        raise NotFoundError(f"No file matches {location}.")
    fixed = replace(location, path=re.split(r"[*?[]", location.path)[0] + "x").parent
    return of_matches(visible(matches, fixed) or matches, fixed, options)
