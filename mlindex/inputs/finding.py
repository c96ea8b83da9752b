"""From what a user names to the files, or the data in memory, that it stands for."""

import contextlib
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from mlindex.errors import ArgumentError, ManifestError, NotFoundError, StorageError, warn
from mlindex.inputs.base.input import (
    METADATA,
    SIDECARS,
    Input,
    archive_suffix,
    as_input,
    as_media_option,
    extension,
    is_bookkeeping,
    is_copy,
    is_hidden,
    is_medium,
    relative,
    split_kind,
)
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.formats import MANIFESTS, TABLES, TOKEN_FORMATS, TOKEN_KINDS
from mlindex.storage import FileInfo, Location, Locator, Pool, StorageOptions
from mlindex.storage.credentials import redact
from mlindex.wording import counted, option

MAX_BRACE_NAMES = 1_000_000

_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{},]*(?:,[^{},]*)+))\}")


class Listing(NamedTuple):
    """The files to read, and a warning about the others."""

    inputs: list[Input]
    warning: str | None = None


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

    locator, options = Locator(storage_options), options or InputOptions()
    with Pool(16) as pool:
        expanded = pool.map(lambda item: _listings(item, locator, options), inputs)
        listings = [listing for some in expanded for listing in some]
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


def _listings(path: Any, locator: Locator, options: InputOptions) -> list[Listing]:
    """What one item of a list stands for. If a path exists as written, its braces are literal."""
    if _is_arrow(path):
        return [Listing([_in_memory(path)])]
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected a path, a URL or a dict, not {path!r:.80}.")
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
        return _of_folder(location, options)
    with contextlib.suppress(NotFoundError):
        return _of_matches([location.info()], location.parent, options)
    if not set(location.path) & set("*?["):
        raise NotFoundError(f"{location} does not exist.")
    matches = location.glob()
    if not matches:
        raise NotFoundError(f"No file matches {location}.")
    fixed = replace(location, path=re.split(r"[*?[]", location.path)[0] + "x").parent
    return _of_matches(_visible(matches, fixed) or matches, fixed, options)


def _visible(files: Sequence[FileInfo], root: Location) -> list[FileInfo]:
    return [file for file in files if not is_hidden(relative(file, root))]


def _of_folder(folder: Location, options: InputOptions) -> Listing:
    """Its media, or else its manifests, or else its archives."""
    files = _without_copies(_visible(folder.files(), folder))
    if listing := _of_media(files, folder, options):
        return listing
    files = [file for file in files if not is_bookkeeping(file.location.name)]
    tokens = [file for file in files if _kind(file) in TOKEN_KINDS]
    if tokens and (len(tokens) == len(files) or options.format in TOKEN_FORMATS):
        return Listing(list(map(as_input, tokens)))
    kinds = sorted(set(map(_kind, files)).intersection(MANIFESTS))
    manifests, archives = [file for file in files if _kind(file) in kinds], _archives(files)
    read = {file.location.path for file in manifests + archives}
    rest = [file for file in files if file.location.path not in read]
    if not options.earlier_rules or not read:
        _check_rest(list(filter(_kind, rest)), manifests + archives, folder)
    if len(kinds) > 1 or (manifests and archives and not options.earlier_rules):
        some = [[file for file in manifests if _kind(file) == kind] for kind in kinds]
        globs = " or ".join(repr(_glob(same, folder)) for same in (*some, archives) if same)
        raise ManifestError(f"{folder} holds several kinds of file. Say which to read: {globs}.")
    inputs = list(map(as_input, manifests or archives))
    if not rest:
        return Listing(inputs)
    count, example = counted(len(rest), "file"), relative(rest[0], folder)
    return Listing(inputs, f"In {folder}, left out {count} of another kind, such as {example}.")


def _of_matches(files: Sequence[FileInfo], root: Location, options: InputOptions) -> Listing:
    """Files that were named, or that a glob below `root` matched."""
    files = _without_copies(files)
    if listing := _of_media(files, root, options):
        return listing
    archives = _archives(files)
    if archives and len(archives) < len(files):
        raise ManifestError(
            f"The glob matches both archives and other files in {root}. Say which to read, as in "
            f"{_glob(archives, root)!r}."
        )
    return Listing(list(map(as_input, files)))


def _without_copies(files: Sequence[FileInfo]) -> Sequence[FileInfo]:
    """Copies of media may have been put beside their originals, whose records they would repeat."""
    return [file for file in files if not is_copy(file.location.name)] or files


def _check_rest(rest: Sequence[FileInfo], read: Sequence[FileInfo], folder: Location) -> None:
    """Refuse a folder that has data among the `rest` of its files, beside those to be `read`."""
    if any(_kind(file) == "mds" for file in rest):
        raise ManifestError(
            f"{folder} holds MDS shards of MosaicML Streaming, which are not read. Write their "
            "samples to Parquet or tars, or pass them to build_index() as dicts."
        )
    unpacked = {split_kind(file.location.path)[0] for file in read}
    for file in rest:
        stem, kind = split_kind(file.location.path)
        if kind.partition(".")[0] in MANIFESTS and stem not in unpacked:  # As in `csv.xz`.
            raise ManifestError(
                f"{file.location} is compressed, but not by gzip or zstd. Decompress it"
                + (f", or read only {_glob(read, folder)!r}." if read else ".")
            )
    captioned = {split_kind(f.location.path)[0] for f in read if _kind(f) in SIDECARS}
    with_captions = [file for file in rest if split_kind(file.location.path)[0] in captioned]
    if len(rest) > len(read) or len(with_captions) > len(read) / 3:
        kinds = Counter(split_kind(file.location.name)[1] for file in with_captions or rest)
        kind = max(kinds, key=lambda kind: (kinds[kind], kind in TOKEN_KINDS))
        as_tokens = ""
        if kind in ("bin", "idx") and not with_captions:
            formats = ["megatron"] if "idx" in kinds else ["tokens:uint16", "tokens:uint32"]
            choices = " or ".join(option("format", format) for format in formats)
            as_tokens = f"If such files hold token ids, pass {choices}. "
        same = [file for file in rest if split_kind(file.location.name)[1] == kind]
        raise ManifestError(
            f"Most of the data in {folder} would be left out, such as {same[0].location.name}. "
            f"{as_tokens}If each such file is a record's medium, pass {option('media', [kind])}. "
            f"Otherwise name the files to read, as in {_glob(read or same, folder)!r}."
        )
    if not read:
        raise ManifestError(f"{folder} holds no media and no manifests. Name its files by a glob.")


def _of_media(files: Sequence[FileInfo], root: Location, options: InputOptions) -> Listing | None:
    """An input for each record's medium, or None if there are no media."""
    media = [file for file in files if is_medium(file.location.name, options.media)]
    if not media:  # The option may be meant for another source, or name a field.
        return _of_media(files, root, replace(options, media=None)) if options.media else None
    if options.media is None and not options.earlier_rules:
        _check_rivals(files, media, root)
    from mlindex.inputs.media.survey import group_files  # Most builds have no need of it.

    inputs, left_out = group_files(files, root, options)
    is_told = left_out.suffixes and options.media is None
    return Listing(inputs, f"In {root}, {left_out}." if is_told else None)


def _check_rivals(files: Sequence[FileInfo], media: Sequence[FileInfo], root: Location) -> None:
    """Refuse media that may only be a preview of the manifests or archives beside it."""
    keys = {file.location.name.partition(".")[0] for file in media}
    others = [
        file
        for file in files
        if (name := file.location.name) not in METADATA
        and name.partition(".")[0] not in keys
        and not is_bookkeeping(name)
    ]
    tables = [file for file in others if _kind(file) in (*TABLES, "json")]
    is_preview = len(media) <= min(len(tables), 2) or len(media) < len(tables)
    if rivals := _archives(others) or (tables if is_preview else []):
        kinds = {_kind(file) for file in media}
        raise ManifestError(
            f"{root} holds both media and files such as {relative(rivals[0], root)}. To read "
            f"those, name {_glob(rivals, root)!r}. To read the media, pass "
            f"{as_media_option(kinds)}."
        )


def _glob(files: Sequence[FileInfo], root: Location) -> str:
    """A pattern for the files that are of the first one's kind."""
    name = files[0].location.name
    plain = name.lower().rindex(f".{extension(name)}")
    suffix = archive_suffix(name) or name[plain:]
    same = [file.location for file in files if file.location.name.endswith(suffix)]
    if len(same) == 1:
        return str(same[0])
    folders = {location.parent for location in same}
    folder = same[0].parent if len(folders) == 1 else root / "**"
    literal = re.sub(r"[?[{]", r"[\g<0>]", str(folder))
    return f"{literal}/*{suffix}"


def _archives(files: Sequence[FileInfo]) -> list[FileInfo]:
    return [file for file in files if archive_suffix(file.location.name)]


def _kind(file: FileInfo) -> str:
    return extension(file.location.name)
