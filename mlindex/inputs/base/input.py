"""`Input`: one file, or some data in memory. Also what a file's name says about it."""

import re
from dataclasses import dataclass, field
from typing import Any

from mlindex.inputs.base.options import InputOptions
from mlindex.storage import FileInfo, Location

# In the order in which they are chosen as a record's `path`.
_VIDEOS = "mp4 m4v mkv webm mov avi mpg mpeg wmv flv 3gp ogv mts m2ts"
_SOUNDS = "wav flac mp3 ogg opus m4a aac aif aiff wma sph au amr oga"
_IMAGES = "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif jxl jp2 ppm pgm pbm pnm tga"
RANKS = {kind: rank for rank, kind in enumerate(f"{_VIDEOS} {_SOUNDS} {_IMAGES}".split())}
MEDIA = frozenset(RANKS)
IMAGES = frozenset(_IMAGES.split())
SOUNDS = frozenset(_SOUNDS.split())
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_BOOKKEEPING = (
    # What Hugging Face's `save_to_disk` and downloaders such as img2dataset leave beside shards.
    *("dataset_info.json", "dataset_dict.json", "state.json", "_stats.json"),
    *(".md", ".py", ".sh", ".ipynb", ".yaml", ".yml", ".log", "Thumbs.db"),
)
_HIDDEN = re.compile(
    r"(?:^|/)(?:\.(?!\.?/)|(?:_SUCCESS|_metadata|_common_metadata|_temporary|__MACOSX)(?:/|$))"
)
_ARCHIVE = re.compile(r"(?i)\.(?:zip|tgz|tbz2?|txz|tzst|tar(?:\.(?:gz|bz2|xz|zstd?))?)$")


@dataclass(frozen=True, slots=True)
class Media:
    """What a media file's folder says about it.

    `parts` are the other files of its record, by their suffixes, and `suffix` is its own. `caption`
    is the one of them that is stamped with it.
    """

    suffix: str = ""
    parts: tuple[tuple[str, FileInfo], ...] = ()
    label: str | None = None
    caption: FileInfo | None = None
    metadata: FileInfo | None = None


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
    return name.endswith(_BOOKKEEPING) or name.upper().startswith(("README", "LICENSE"))
