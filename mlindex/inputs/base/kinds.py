"""What a file's name says about it."""

import re
from collections.abc import Iterable

# In the order in which they are chosen as a record's `path`.
_VIDEOS = "mp4 m4v mkv webm mov avi mpg mpeg wmv flv 3gp ogv mts m2ts"
_SOUNDS = "wav flac mp3 ogg opus m4a aac aif aiff wma sph au amr oga"
_IMAGES = "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif jxl jp2 ppm pgm pbm pnm tga"
RANKS = {kind: rank for rank, kind in enumerate(f"{_VIDEOS} {_SOUNDS} {_IMAGES}".split())}
MEDIA = frozenset(RANKS)
IMAGES = frozenset(_IMAGES.split())
SOUNDS = frozenset(_SOUNDS.split())
TABLES = ("parquet", "arrow", "feather", "jsonl", "ndjson", "csv", "tsv")
MANIFESTS = (*TABLES, "json", "txt")
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

# What Hugging Face's `save_to_disk` and downloaders such as img2dataset leave beside their shards.
_BOOKKEEPING = ("dataset_info.json", "dataset_dict.json", "state.json", "_stats.json")
_HIDDEN = re.compile(
    r"(?:^|/)(?:\.(?!\.?/)|(?:_SUCCESS|_metadata|_common_metadata|_temporary|__MACOSX)(?:/|$))"
)
_ARCHIVE = re.compile(r"(?i)\.(?:zip|tgz|tbz2?|txz|tzst|tar(?:\.(?:gz|bz2|xz|zstd?))?)$")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_CONTAINERS = {"images", "imgs", "img", "jpegimages", "audio", "wavs", "clips", "videos", "data"}
_WORD = re.compile(r"[a-z]+")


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
    return name.endswith(_BOOKKEEPING) or name.upper().startswith(("README", "LICENSE"))


def splits_in(path: str) -> Iterable[str]:
    """The splits that a path's words name, as `train-00000.parquet` and `val2017/` do."""
    return (_SPLITS[word] for word in _WORD.findall(path.lower()) if word in _SPLITS)


def is_doubtful_label(folder: str) -> bool:
    """Whether a folder's name is more likely a split, or the place of all files, than a class."""
    word = folder.lower().rstrip("0123456789_-")
    return word in _SPLITS or word in _CONTAINERS
