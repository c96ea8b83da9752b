"""Opening whatever is given as `index_file`, without torch."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from mlindex.errors import ArgumentError, ManifestError, NotFoundError
from mlindex.index.index import Index, SourceView, index_folder
from mlindex.index.root import CURRENT_ROOT, ForeignRootError, read_root
from mlindex.manifests import Input, ReadingOptions, find_inputs
from mlindex.manifests.delimited.parser import Delimited
from mlindex.manifests.detect.formats import open_file
from mlindex.manifests.inputs import extension
from mlindex.manifests.readers.lines import LineFile
from mlindex.manifests.text import SAMPLE_BYTES, Text
from mlindex.scepter.lists import USUAL_DELIMITER, LineFormat, ScepterIndex, bucket_prefix
from mlindex.scepter.records import ScepterOptions
from mlindex.storage import Location, RetryPolicy, StorageOptions

IndexFile: TypeAlias = str | os.PathLike[str] | Index | SourceView

MAX_CONVERTED_BYTES = 256_000_000

_NO_OPTIONS = ScepterOptions()
# One word, or a file's name with spaces in it. Detection may take either line for `path caption`.
_PATH_THEN_COMMA = re.compile(r"[^\s|;]*,|(?:(?!\.\w+\s)[^,\t|;])*\.\w+,")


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
) -> Opened:
    """Open our index, one of SCEPTER's, a plain list or a small manifest.

    What has to be converted is built in memory, into buckets if `bucket` is given. With `as_text`,
    the values of delimited files stay as they are written.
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
        lines, options, names = _reading(inputs[0], scepter)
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
    converted = _converted(index_file, str(location), storage_options, options)
    return Opened(converted, lines, oss_prefix, command)


def _reading(
    file: Input, scepter: ScepterOptions
) -> tuple[LineFormat | None, dict[str, Any], tuple[str, ...]]:
    """Tell a plain list from a manifest. Also returns build options, and a text file's columns."""
    fields, delimiter = scepter.fields, scepter.delimiter
    if file.location is None or file.media:
        return None, {}, ()
    line = _first_line(file.location, file.size)
    lines = LineFormat.of(line, fields, delimiter)
    plain = lines, lines.reading_options(), lines.fields
    tabular = extension(file.location.name) in ("csv", "tsv")
    try:
        found = open_file(file, ReadingOptions(delimiter=delimiter), (), None, MAX_CONVERTED_BYTES)
    except ManifestError:
        # Free captions can defeat detection. Anything else is for the build to explain.
        is_list = lines.delimiter in line and line[:1] not in "{[<" and "\0" not in line
        return plain if is_list and (fields or not tabular) else (None, {}, ())
    if not isinstance(found, LineFile) or not isinstance(parser := found.parser, Delimited):
        return None, {}, ()

    options: dict[str, Any] = {"delimiter": delimiter} if delimiter else {}
    if parser.header is not None:
        # A list has no header, so the file's name or the fields must confirm one.
        if set(fields or ()) <= set(parser.names) and (fields or tabular or not delimiter):
            return None, options, parser.names
        if tabular and fields:
            return None, options | {"fields": fields}, tuple(fields)
    detected = parser.dialect.delimiter
    if tabular and detected == "," and not (fields or delimiter):
        is_pair = len(parser.names) == len(lines.fields)
        return (
            (lines, {"fields": lines.fields}, lines.fields) if is_pair else (None, {}, parser.names)
        )
    if delimiter or detected == lines.delimiter or lines.delimiter == USUAL_DELIMITER:
        return plain
    if (fields and len(fields) == 1) or _PATH_THEN_COMMA.match(line):
        return plain
    return None, {"fields": fields} if fields else {}, tuple(fields or parser.names)


def _first_line(file: Location, size: int) -> str:
    """The first line of a text file, which may be compressed. For any other file, some noise."""
    head = file.read(SAMPLE_BYTES) if size else b""
    if head.startswith(b'{\n "format": "mlindex"'):
        raise ArgumentError(f"{file} is one root of an index. Open the index's folder.")
    with contextlib.suppress(ManifestError):
        text = Text.detect(file, size, head, None)
        head = head if text.splittable else text.head()
    return head.decode("utf-8-sig", "replace").lstrip().partition("\n")[0]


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
