"""Opening whatever is given as `index_file`, without torch."""

from __future__ import annotations

import os
import shlex
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from mlindex.errors import ArgumentError, NotFoundError
from mlindex.index.index import Index, SourceView, index_folder
from mlindex.index.root import CURRENT_ROOT, ForeignRootError, read_root
from mlindex.inputs import Input, extension, find_inputs
from mlindex.scepter.lists import LineFormat, ScepterIndex, bucket_prefix, list_or_manifest
from mlindex.scepter.records import ScepterOptions
from mlindex.storage import Location, RetryPolicy, StorageOptions

IndexFile: TypeAlias = str | os.PathLike[str] | Index | SourceView

MAX_CONVERTED_BYTES = 256_000_000

_NO_OPTIONS = ScepterOptions()


class Opened(NamedTuple):
    """`data` is a ScepterIndex only if that has several levels, which are never converted here.

    `lines` is set for SCEPTER's files. `command` converts any file for good.
    """

    data: Index | ScepterIndex
    lines: LineFormat | None = None
    oss_prefix: str = ""
    command: str = ""


def open_index_file(
    index_file: IndexFile,
    storage_options: StorageOptions | None = None,
    policy: RetryPolicy | None = None,
    scepter: ScepterOptions = _NO_OPTIONS,
    *,
    as_text: bool = False,
    bucket: str | None = None,
    may_shuffle: bool = False,
) -> Opened:
    """Open our index, one of SCEPTER's, a plain list or a small manifest.

    What has to be converted is built in memory, into buckets if `bucket` is given. With `as_text`,
    the values of delimited files stay as they are written. With `may_shuffle`, large data is
    shuffled, as a build's default is.
    """
    if isinstance(index_file, Index):
        return Opened(index_file)
    if isinstance(index_file, SourceView):
        return Opened(Index(index_file.folder, index_file.root))
    if not isinstance(index_file, str | os.PathLike):
        raise ArgumentError(
            f"index_file comes first, and must be a path, a URL or an Index, not of type "
            f"{type(index_file).__name__}. To make a sampler from a config, use SAMPLERS.build."
        )
    location = Location.of(index_file, storage_options, policy)
    folder = index_folder(location)
    try:
        return Opened(Index(folder, read_root(folder)))
    except ForeignRootError:
        if location.name != CURRENT_ROOT:
            location, index_file = folder / CURRENT_ROOT, f"{os.fspath(index_file)}/{CURRENT_ROOT}"
        if ScepterIndex.read(location, index_file) is None:
            raise
    except NotFoundError:
        is_glob = set(location.name) & set("*?[")
        if not is_glob and (not location.exists() or location.is_folder()):
            raise

    inputs = find_inputs(index_file, storage_options)
    size = sum(one.size for one in inputs)
    # A relative path stays as it is, since the paths inside SCEPTER's indexes may begin with it.
    shown = os.path.expanduser(index_file) if location.on_disk else str(location)
    index, lines = None, None
    options: dict[str, Any]
    if size > MAX_CONVERTED_BYTES and extension(location.name) == "json":  # Too large to look into.
        given = {"fields": scepter.fields, "delimiter": scepter.delimiter}
        options, names = {k: value for k, value in given.items() if value}, tuple[str, ...]()
    elif index := ScepterIndex.read(location, index_file, scepter.oss_prefix):
        lines = index.line_format(scepter.fields, scepter.delimiter)
        options, names = lines.reading_options(), lines.fields
    else:
        _refuse_root(inputs[0])
        lines, options, names = list_or_manifest(inputs[0], scepter.fields, scepter.delimiter)
    options |= {"bucket": bucket} if bucket else {}
    command = _command(shown, options)
    oss_prefix = bucket_prefix(location) if lines else ""
    if index is not None and any(entry.level > 1 for entry in index.entries):
        return Opened(index, lines, oss_prefix, command)
    if size > MAX_CONVERTED_BYTES:
        raise ArgumentError(
            f"{location} has {size:,} bytes, and only up to {MAX_CONVERTED_BYTES:,} are converted "
            f"on opening. Run this once, and open INDEX instead: {command}"
        )
    if as_text:
        numbers = ("width", "height") if bucket else ()
        options["types"] = {name: "str" for name in names if name.lower() not in numbers} or None
    if not may_shuffle:
        options["shuffle"] = False
    converted = _converted(index_file, str(location), storage_options, options)
    return Opened(converted, lines, oss_prefix, command)


def _refuse_root(file: Input) -> None:
    mark = b'{\n "format": "mlindex"'
    if file.location and file.size and not file.media and file.location.read(len(mark)) == mark:
        raise ArgumentError(f"{file.location} is one root of an index. Open the index's folder.")


def _command(path: str, options: Mapping[str, Any]) -> str:
    words = ["mlindex", "build", path]
    for name, value in options.items():
        if name == "header":
            words.append("--no-header")
        elif name != "format":
            words.append(f"--{name}={','.join(value) if name == 'fields' else value}")
    return shlex.join([*words, "-o", "INDEX"])


def _converted(
    inputs: Any, origin: str, storage_options: StorageOptions | None, options: Mapping[str, Any]
) -> Index:
    # Imported here, as most samplers open an index and never need the builder.
    from mlindex.builder.build import build_index
    from mlindex.builder.source import Source

    url = f"memory://mlindex-{uuid.uuid4().hex}"
    folder = Location.of(url)
    try:
        source = Source(inputs, storage_options=storage_options, **options)
        root = build_index(source, url).root
        files = {file.location.path: file.location.read() for file in folder.files()}
    finally:
        for file in folder.files():
            file.location.delete()
    return Index(_Held(folder.connection, folder.path, origin=origin, contents=files), root)


@dataclass(frozen=True, kw_only=True, repr=False)
class _Held(Location):
    """A converted index's folder. It owns its files, so they are pickled and freed with it."""

    origin: str
    contents: Mapping[str, bytes] = field(compare=False)

    def __str__(self) -> str:
        return self.origin

    def __truediv__(self, name: str) -> _Held:
        return replace(self, path=f"{self.path}/{name}")

    def _get(self, start: int, end: int | None) -> bytes:
        if self.path not in self.contents:
            raise FileNotFoundError(self.path)
        body = self.contents[self.path][start:end]
        self.traffic.bytes_read += len(body)
        return body
