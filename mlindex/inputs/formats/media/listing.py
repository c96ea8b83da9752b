"""Which of the files of a folder or a glob are read, and as what."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlindex.errors import ManifestError
from mlindex.inputs.base.input import Input, Media, as_input
from mlindex.inputs.base.kinds import (
    METADATA,
    archive_suffix,
    extension,
    is_bookkeeping,
    is_hidden,
)
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.formats import EXTENSIONS
from mlindex.inputs.formats.media.grouping import SIDECARS, FileGrouper, is_medium, split_kind
from mlindex.inputs.formats.media.members import name_as_text
from mlindex.inputs.formats.media.shards import is_copy
from mlindex.storage import FileInfo, Location
from mlindex.wording import option

_TOKEN_KINDS = {"idx", "bin", "npy"}  # Beside other files, these may be anything.
MANIFESTS = set(EXTENSIONS) - _TOKEN_KINDS
TABLES = MANIFESTS - set(SIDECARS)


class Listing(NamedTuple):
    """The files to read, and a warning about the others."""

    inputs: list[Input]
    warning: str | None = None


def visible(files: Sequence[FileInfo], root: Location) -> list[FileInfo]:
    return [file for file in files if not is_hidden(_relative(file, root))]


def of_folder(folder: Location, options: InputOptions) -> Listing:
    """Its media, or else its manifests, or else its archives."""
    files = _without_copies(visible(folder.files(), folder))
    if listing := _of_media(files, folder, options):
        return listing
    files = [file for file in files if not is_bookkeeping(file.location.name)]
    kinds = sorted(set(map(_kind, files)).intersection(MANIFESTS))
    manifests, archives = [file for file in files if _kind(file) in kinds], _archives(files)
    if files and set(map(_kind, files)) <= _TOKEN_KINDS:
        return Listing(list(map(as_input, files)))
    if not options.earlier_rules or not (manifests or archives):
        _check_rest(files, manifests + archives, folder)
    if len(kinds) > 1 or (manifests and archives and not options.earlier_rules):
        some = [[file for file in manifests if _kind(file) == kind] for kind in kinds]
        globs = " or ".join(repr(_glob(same, folder)) for same in (*some, archives) if same)
        raise ManifestError(f"{folder} holds several kinds of file. Say which to read: {globs}.")
    return Listing(list(map(as_input, manifests or archives)))


def of_matches(files: Sequence[FileInfo], root: Location, options: InputOptions) -> Listing:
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


def _check_rest(files: Sequence[FileInfo], read: Sequence[FileInfo], folder: Location) -> None:
    """Refuse a folder whose data is in files of other kinds than those that would be `read`."""
    names = {file.location.path for file in read}
    rest = [file for file in files if file.location.path not in names and _kind(file)]
    if any(_kind(file) == "mds" for file in rest):
        raise ManifestError(
            f"{folder} holds MDS shards of MosaicML Streaming, which are not read. Write their "
            "samples to Parquet or tars, or pass them to build_index() as dicts."
        )
    captioned = {split_kind(f.location.path)[0] for f in read if _kind(f) in SIDECARS}
    with_captions = [file for file in rest if split_kind(file.location.path)[0] in captioned]
    if len(rest) > len(read) or len(with_captions) > len(read) / 3:
        kinds = Counter(split_kind(file.location.name)[1] for file in with_captions or rest)
        ((kind, _),) = kinds.most_common(1)
        same = [file for file in rest if split_kind(file.location.name)[1] == kind]
        raise ManifestError(
            f"Most of the data in {folder} would be left out, such as {same[0].location.name}. If "
            f"each such file is a record's medium, pass {option('media', [kind])}. Otherwise name "
            f"the files to read, as in {_glob(read or same, folder)!r}."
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
    with contextlib.closing(FileGrouper(str(root), options, is_folder=True)) as grouper:
        grouper.add(
            (name_as_text(_relative(file, root)), number)
            for number, file in enumerate(files)
            if file.location.name not in METADATA
        )
        inputs = sorted(_inputs(grouper, files, root, options), key=lambda one: str(one.name))
    is_told = grouper.left_out.suffixes and options.media is None
    return Listing(inputs, f"In {root}, {grouper.left_out}." if is_told else None)


def _inputs(
    grouper: FileGrouper, files: Sequence[FileInfo], root: Location, options: InputOptions
) -> Iterator[Input]:
    tables = {file.location.parent.path: file for file in files if file.location.name in METADATA}
    for _, main, group, label in grouper.groups(files.__getitem__):
        assert main is not None
        file = main.payload
        parts = [(other.suffix, other.payload) for other in group if other is not main]
        if options.earlier_rules:
            parts = [part for part in parts if part[0] in ("txt", f"{main.suffix}.txt", "json")]
        above = path = file.location.path
        while tables and above not in tables and len(above) > len(root.path):
            above = above.rpartition("/")[0]
        by_path = {info.location.path: info for _, info in parts}
        caption = by_path.get(f"{path.rpartition('.')[0]}.txt") or by_path.get(f"{path}.txt")
        yield as_input(file, Media(main.suffix, tuple(parts), label, caption, tables.get(above)))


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
        kinds = sorted({_kind(file) for file in media})
        raise ManifestError(
            f"{root} holds both media and files such as {_relative(rivals[0], root)}. To read "
            f"those, name {_glob(rivals, root)!r}. To read the media, pass "
            f"{option('media', kinds)}."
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


def _relative(file: FileInfo, root: Location) -> str:
    return file.location.path[len(root.path) :].lstrip("/")
