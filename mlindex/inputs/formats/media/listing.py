"""Which of the files of a folder or a glob are read, and as what."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mlindex.errors import ManifestError
from mlindex.inputs.base.input import Media
from mlindex.inputs.base.kinds import (
    MANIFESTS,
    MEDIA,
    METADATA,
    TABLES,
    archive_suffix,
    extension,
    is_bookkeeping,
    is_hidden,
)
from mlindex.storage import FileInfo, Location
from mlindex.wording import counted

COPY_NAME = "copy-{digest}-{number:05}.tar"
_COPY = re.compile(r"copy-[0-9a-f]{32}-\d{5,}\.tar")


@dataclass
class Listing:
    """The files to read, each with its `Media` if it is media, and warnings about the others."""

    files: list[tuple[FileInfo, Media | None]]
    warnings: list[str] = field(default_factory=list)


def visible(files: Sequence[FileInfo], root: Location) -> list[FileInfo]:
    return [file for file in files if not is_hidden(_relative(file, root))]


def of_folder(folder: Location) -> Listing:
    """Its media, or else its manifests, or else its archives."""
    files = visible(folder.files(), folder)
    if any(_kind(file) in MEDIA for file in files):
        return _media(files, folder)
    files = [file for file in files if not is_bookkeeping(file.location.name)]
    kinds = sorted(set(map(_kind, files)).intersection(MANIFESTS))
    archives = _archives(files)
    if len(kinds) > 1:
        advice = f", or {_glob(archives, folder)!r} for its archives" if archives else ""
        raise ManifestError(
            f"{folder} holds several kinds of file ({', '.join(kinds)}). "
            f"Say which by a glob, such as '{folder}/*.{kinds[0]}'{advice}."
        )
    if kinds:
        manifests = [file for file in files if _kind(file) == kinds[0]]
        return Listing([(file, None) for file in manifests], _unread(archives, "archive", folder))
    if not archives:
        raise ManifestError(f"{folder} holds no media and no manifests. Name its files by a glob.")
    return _without_copies(archives)


def of_matches(files: Sequence[FileInfo], root: Location) -> Listing:
    """Files that were named, or that a glob below `root` matched."""
    if any(_kind(file) in MEDIA for file in files):
        return _media(files, root)
    archives = _archives(files)
    if archives and len(archives) < len(files):
        raise ManifestError(
            f"The glob matches both archives and other files in {root}. Say which to read, as in "
            f"{_glob(archives, root)!r}."
        )
    return _without_copies(archives) if archives else Listing([(file, None) for file in files])


def _without_copies(archives: Sequence[FileInfo]) -> Listing:
    """Copies of media may have been put beside their originals, whose records they would repeat."""
    originals = [file for file in archives if not _COPY.fullmatch(file.location.name)] or archives
    listing = Listing([(file, None) for file in originals])
    if copies := len(archives) - len(originals):
        listing.warnings.append(
            f"Left out {counted(copies, 'tar')} of copied media (copy-*.tar) that an earlier "
            "build put among the inputs."
        )
    return listing


def _media(files: Sequence[FileInfo], root: Location) -> Listing:
    media = [file for file in files if _kind(file) in MEDIA]
    unread = list(_other_manifests(files, media))
    tables = [f for f in files if _kind(f) in TABLES and f.location.name not in METADATA]
    rivals = [file for file in unread if _kind(file) != "txt"]
    # A picture or two beside the manifests is a preview.
    if len(tables) > len(media) or len(media) <= min(len(rivals), 2):
        raise ManifestError(
            f"{root} holds both manifests and media. Say which to read by a glob, such as "
            f"{_glob(rivals or tables, root)!r} or {_glob(media, root)!r}."
        )
    by_path = {file.location.path: file for file in files}
    metadata = {file.location.parent.path: file for file in files if file.location.name in METADATA}
    listing = Listing([], _unread(unread, "manifest", root))
    listing.warnings += _unread(_archives(files), "archive", root)
    for file in media:
        path, folder = file.location.path, file.location.parent.path
        stem, above = path.rpartition(".")[0], folder
        while above not in metadata and len(above) > len(root.path):
            above = above.rpartition("/")[0]
        details = by_path.get(f"{stem}.json")
        found = Media(
            folder.rpartition("/")[2] if folder != root.path else None,
            by_path.get(f"{stem}.txt") or by_path.get(f"{path}.txt"),
            details.location if details else None,
            metadata.get(above),
        )
        listing.files.append((file, found))
    return listing


def _other_manifests(files: Sequence[FileInfo], media: Sequence[FileInfo]) -> Iterator[FileInfo]:
    """Manifests that do not just describe one media file, or one of img2dataset's folders."""
    described = {file.location.name.partition(".")[0] for file in media}
    folders = {posixpath.dirname(file.location.path) for file in media}
    for file in files:
        name, stem = file.location.name, file.location.path.rpartition(".")[0]
        if _kind(file) not in MANIFESTS or name in METADATA or is_bookkeeping(name):
            continue
        key = name.partition(".")[0]
        if key not in described and not (key.isdecimal() and stem in folders):
            yield file


def _unread(files: Sequence[FileInfo], noun: str, root: Location) -> list[str]:
    if not files:
        return []
    return [
        f"Left out {counted(len(files), noun)} in {root}, such as {_relative(files[0], root)}. "
        f"To read {'it' if len(files) == 1 else 'them'} instead, name {_glob(files, root)!r}."
    ]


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
