"""`Input`: one file, or some data in memory. Also what a file's name says about it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from mlindex.inputs.base.options import InputOptions
from mlindex.storage import FileInfo, Location
from mlindex.wording import option

# In the order in which they are chosen as a record's `path`.
_VIDEOS = "mp4 m4v mkv webm mov avi mpg mpeg wmv flv 3gp ogv mts m2ts"
_SOUNDS = "wav flac mp3 ogg opus m4a aac aif aiff wma sph au amr oga"
_IMAGES = "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif jxl jp2 ppm pgm pbm pnm tga"
RANKS = {kind: rank for rank, kind in enumerate(f"{_VIDEOS} {_SOUNDS} {_IMAGES}".split())}
MEDIA = frozenset(RANKS)
IMAGES = frozenset(_IMAGES.split())
SOUNDS = frozenset(_SOUNDS.split())
SIDECARS = ("txt", "cls", "json")
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_BOOKKEEPING = (
    # What Hugging Face's `save_to_disk` and downloaders such as img2dataset leave beside shards.
    *("dataset_info.json", "dataset_dict.json", "state.json", "_stats.json"),
    *(".md", ".py", ".sh", ".ipynb", ".yaml", ".yml", ".log", "Thumbs.db"),
)
_ABOUT = re.compile(r"README|LICENSE|(?i:readme|license)(?:\.|$)")  # Not `license_plates.csv`.
_HIDDEN = re.compile(
    r"(?:^|/)(?:\.(?!\.?/)|(?:_SUCCESS|_metadata|_common_metadata|_temporary|__MACOSX)(?:/|$))"
)
_COMPRESSIONS = ("gz", "bz2", "xz", "zst", "zstd")
_COPY = re.compile(r"copy-[0-9a-f]{32}-\d{5,}\.tar(?:\.[0-9a-f]{32}\.tmp)?")
_ARCHIVE = re.compile(r"(?i)\.(?:zip|tgz|tbz2?|txz|tzst|tar(?:\.(?:gz|bz2|xz|zstd?))?)$")


@dataclass(frozen=True, slots=True)
class Media:
    """What a media file's folder says about it.

    `parts` are the other files of its record, by their suffixes, and `suffix` is its own. `caption`
    is the one of them that is stamped with it. `metadata` are the nearest tables above it.
    """

    suffix: str = ""
    parts: tuple[tuple[str, FileInfo], ...] = ()
    label: str | None = None
    caption: FileInfo | None = None
    metadata: tuple[FileInfo, ...] = ()


@dataclass(frozen=True, slots=True)
class Input:
    """A manifest, a media file, an archive or data in memory (which has no name).

    `stamp` changes when the file does.
    """

    name: str | None
    size: int
    stamp: str
    location: Location | None = field(default=None, repr=False)
    data: Any = field(default=None, repr=False, compare=False)
    media: Media | None = field(default=None, repr=False)


def as_input(file: FileInfo, media: Media | None = None) -> Input:
    stamp = file.stamp + (f"+{media.caption.stamp}" if media and media.caption else "")
    name = str(file.location) if media else file.location.identity
    return Input(name, file.size, stamp, file.location, media=media)


def is_media(one: Input, options: InputOptions) -> bool:
    """Whether an input is a media file or an archive, and not a manifest."""
    if one.location is None or one.media is not None:
        return one.media is not None
    if options.format is not None:
        return options.format in ("tar", "zip")
    return archive_suffix(one.location.name) is not None


def relative(file: FileInfo, root: Location) -> str:
    return file.location.path[len(root.path) :].lstrip("/")


def extension(name: str) -> str:
    """A file name's extension in lower case, without that of its compression."""
    stem = name.lower().removesuffix(".gz").removesuffix(".zst").removesuffix(".zstd")
    return stem.rpartition(".")[2] if "." in stem else ""


def archive_suffix(name: str) -> str | None:
    """The end of a name that marks a tar or a zip, such as `.tar.gz`."""
    found = _ARCHIVE.search(name)
    return found[0] if found else None


def is_hidden(path: str) -> bool:
    """Whether a relative path is a tool's own: `.DS_Store`, `._a.jpg`, Spark's `_SUCCESS`."""
    return _HIDDEN.search(path) is not None


def is_bookkeeping(name: str) -> bool:
    """Whether a file that is not media is about a data set, and not a part of it."""
    return name.endswith(_BOOKKEEPING) or _ABOUT.match(name) is not None


def split_kind(name: str) -> tuple[str, str]:
    """A name's stem, and its extension in lower case. That may be two, as in `jpg.txt`."""
    base = name.rfind("/") + 1
    dot = name.rfind(".", base)
    if dot < 0:
        return name, ""
    last = name[dot + 1 :].lower()
    before = -1 if last in MEDIA else name.rfind(".", base, dot)
    if before >= 0 and (last in _COMPRESSIONS or name[before + 1 : dot].lower() in MEDIA):
        dot = before
    return name[:dot], name[dot + 1 :].lower()


@lru_cache(4096)
def rank(suffix: str, chosen: Sequence[str] | None) -> tuple[bool, int, str] | None:
    """The file with the lowest rank is a record's medium. One with None is not media."""
    last = suffix.rpartition(".")[2]
    if chosen is None:
        return (last != suffix, RANKS[last], suffix) if last in RANKS else None
    names = [name.lower().removeprefix(".") for name in chosen]
    found = next((name for name in names if f".{suffix}".endswith(f".{name}")), None)
    found = suffix if suffix in names else found
    return None if found is None else (found != suffix, names.index(found), suffix)


def is_medium(name: str, chosen: Sequence[str] | None) -> bool:
    """Whether a file of this name may be a record's medium."""
    return rank(name[name.rfind("/") + 1 :].partition(".")[2].lower(), chosen) is not None


def is_copy(name: str) -> bool:
    """Whether a file is one of the tars of `copy_media`, whole or half written."""
    return _COPY.fullmatch(name) is not None


def as_media_option(kinds: Iterable[str]) -> str:
    """The option that reads these extensions, in an order that keeps a video before its poster."""
    return option("media", sorted(kinds, key=lambda kind: (RANKS.get(kind, len(RANKS)), kind)))
