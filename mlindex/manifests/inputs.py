"""From what a user names to the files, or the data in memory, that it stands for."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from mlindex.errors import ArgumentError, ManifestError, NotFoundError
from mlindex.storage import FileInfo, Location, Pool, StorageOptions

_IMAGES = "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif jxl jp2 ppm pgm pbm pnm tga"
_SOUNDS = "wav flac mp3 ogg opus m4a aac aif aiff wma sph au amr oga"
_VIDEOS = "mp4 m4v mkv webm mov avi mpg mpeg wmv flv 3gp ogv mts m2ts"
IMAGES = frozenset(_IMAGES.split())
MEDIA = IMAGES.union(_SOUNDS.split(), _VIDEOS.split())
_TABLES = ("parquet", "arrow", "feather", "jsonl", "ndjson", "csv", "tsv")
_MANIFESTS = (*_TABLES, "json", "txt")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# What Hugging Face's `save_to_disk` and downloaders such as img2dataset leave beside their shards.
_BOOKKEEPING = ("dataset_info.json", "dataset_dict.json", "state.json", "_stats.json")


@dataclass(frozen=True, slots=True)
class Media:
    """What a media file's folder says about it."""

    label: str | None = None
    caption: Location | None = None
    metadata: "Input | None" = None


@dataclass(frozen=True, slots=True)
class Input:
    """A manifest, a media file or data in memory (which has no name).

    `stamp` changes when the file does.
    """

    name: str | None
    size: int
    stamp: str
    location: Location | None = field(default=None, repr=False)
    data: Any = field(default=None, repr=False, compare=False)
    media: Media | None = field(default=None, repr=False)


def find_inputs(inputs: Any, storage_options: StorageOptions | None = None) -> list[Input]:
    """Expand a path, glob, URL, folder, table, stream of batches or dicts, or a list of them."""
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

    def expand(item: Any) -> list[Input]:
        if isinstance(item, str | os.PathLike):
            return _expand(Location.of(item, storage_options))
        if not _is_arrow(item):
            raise ArgumentError(f"Expected a path, a URL or a dict, not {item!r:.80}.")
        return [_in_memory(item)]

    with Pool(16) as pool:
        found = [one for some in pool.map(expand, inputs) for one in some]
    seen = set()
    for one in found:
        if one.location is not None and one.location in seen:
            raise ArgumentError(f"{one.name} is named twice, which would repeat its records.")
        seen.add(one.location)
    return found


def extension(name: str) -> str:
    """A file name's extension in lower case, without that of its compression."""
    stem = name.lower().removesuffix(".gz").removesuffix(".zst").removesuffix(".zstd")
    return stem.rpartition(".")[2] if "." in stem else ""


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


def _expand(location: Location) -> list[Input]:
    if location.is_folder():
        return _folder(location)
    with contextlib.suppress(NotFoundError):
        return _classify([location.info()], None)
    if not set(location.path) & set("*?["):
        raise NotFoundError(f"{location} does not exist.")
    matches = location.glob()
    fixed = Location(location.connection, re.split(r"[*?[]", location.path)[0] + "x").parent
    visible = [file for file in matches if not _hidden(file, fixed)]
    if not matches:
        raise NotFoundError(f"No file matches {location}.")
    return _classify(visible or matches, fixed)


def _folder(folder: Location) -> list[Input]:
    files = [file for file in folder.files() if not _hidden(file, folder)]
    if any(extension(file.location.name) in MEDIA for file in files):
        return _media(files, folder)
    files = [
        file
        for file in files
        if not file.location.name.endswith(_BOOKKEEPING)
        and not file.location.name.upper().startswith(("README", "LICENSE"))
    ]
    kinds = sorted({extension(file.location.name) for file in files}.intersection(_MANIFESTS))
    if not kinds:
        raise ManifestError(f"{folder} holds no media and no manifests. Name its files by a glob.")
    if len(kinds) > 1:
        raise ManifestError(
            f"{folder} holds several kinds of file ({', '.join(kinds)}). "
            f"Say which by a glob, such as '{folder}/*.{kinds[0]}'."
        )
    return [_input(file) for file in files if extension(file.location.name) == kinds[0]]


def _classify(files: list[FileInfo], root: Location | None) -> list[Input]:
    if any(extension(file.location.name) in MEDIA for file in files):
        return _media(files, root or files[0].location.parent)
    return [_input(file) for file in files]


def _hidden(file: FileInfo, root: Location) -> bool:
    """Whether a file is a tool's own: `.DS_Store`, `._a.jpg`, `.git/`, Spark's `_SUCCESS`."""
    parts = file.location.path[len(root.path) :].split("/")
    markers = ("_SUCCESS", "_metadata", "_common_metadata", "_temporary", "__MACOSX")
    return any(part.startswith(".") or part in markers for part in parts)


def _media(files: list[FileInfo], root: Location) -> list[Input]:
    kinds = [extension(f.location.name) for f in files if f.location.name not in _METADATA]
    if sum(kind in _TABLES for kind in kinds) > sum(kind in MEDIA for kind in kinds):
        raise ManifestError(
            f"{root} holds both manifests and media. Say which to read by a glob, such as "
            f"'{root}/*.{next(kind for kind in kinds if kind in _TABLES)}'."
        )
    by_path = {file.location.path: file for file in files}
    tables = {f.location.parent.path: _input(f) for f in files if f.location.name in _METADATA}
    found = []
    for file in files:
        if extension(file.location.name) not in MEDIA:
            continue
        path, folder = file.location.path, file.location.parent.path
        text = by_path.get(path.rpartition(".")[0] + ".txt") or by_path.get(path + ".txt")
        above = folder
        while above not in tables and len(above) > len(root.path):
            above = above.rpartition("/")[0]
        label = folder.rpartition("/")[2] if folder != root.path else None
        media = Media(label, text.location if text else None, tables.get(above))
        stamp = _stamp(file) + (f"+{_stamp(text)}" if text else "")
        found.append(Input(str(file.location), file.size, stamp, file.location, media=media))
    return found


def _input(file: FileInfo) -> Input:
    return Input(str(file.location), file.size, _stamp(file), file.location)


def _stamp(file: FileInfo) -> str:
    return f"{file.size}:{file.etag or file.modified}"
