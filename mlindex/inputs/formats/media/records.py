"""From a group of files to its record. The small files beside a medium become its fields."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

import orjson

from mlindex.inputs.base.kinds import MEDIA
from mlindex.inputs.base.rejects import Fault
from mlindex.inputs.base.text import TOO_LONG, decode_text
from mlindex.inputs.formats.media.grouping import File, FileGroup
from mlindex.inputs.formats.media.metadata import Metadata
from mlindex.inputs.formats.media.probing import probe
from mlindex.inputs.formats.media.shards import needs_copy
from mlindex.inputs.types.shapes import Record

T = TypeVar("T")

_OWN_FIELDS = ("path", "key", "caption", "label")
_LONG_NUMBER = re.compile(rb"[:,\[]\s*-?\d{19}")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class FileData(NamedTuple):
    """What was read of a file. It is the payload of each `File` that is given to `records_of`.

    It has no `path` if it cannot be read where it lies. `data` is the content of what may be a
    sidecar, unless that is too long.
    """

    path: str | None
    data: bytes | None = None
    probed: Record | None = None
    problem: str | None = None

    def with_probe(self, content: IO[bytes], kind: str) -> "FileData":
        try:
            return self._replace(probed=probe(content, kind))
        except ValueError as error:
            return self._replace(problem=str(error))


class BadFileError(Exception):
    """A file that spoils its record. The arguments are its name and the reason."""

    def fault(self, prefix: str = "") -> Fault:
        name, reason = self.args
        return Fault(None, reason, file=prefix + name)


def records_of(
    group: FileGroup, metadata: Metadata, encoding: str | None, archive: str | None = None
) -> Iterator[Record]:
    """A group's record, or one for each of its rows of metadata. It may raise BadFileError."""
    main, files = group.main, {file.suffix: file for file in group.files}
    rows = metadata.take(main.name) if main else []
    for file in group.files:
        if file.payload.problem or files[file.suffix] is not file:
            raise BadFileError(file.name, file.payload.problem or "its record has it twice")
    own: Record = {"path": None} if archive is None else {"path": None, "key": group.key}
    record = dict(own)
    details = _take_sidecars(record, files, main, encoding)
    if main is None and len(files) == 1:
        (main,) = files.values()
    for suffix, file in files.items():
        if file.payload.path is None:
            raise needs_copy(f"In {archive}, {file.name} is compressed or sparse")
        name = f".{suffix}" if suffix in _OWN_FIELDS else suffix
        record["path" if file is main else name] = file.payload.path
    if main is None:
        del record["path"]
    # WebDataset's shards state their labels in JSON, whatever folder their members are in.
    is_stated = archive is not None and "label" in details
    if group.label and not is_stated and not metadata.covers(group.key):
        record.setdefault("label", group.label)
    for name, value in details.items():
        if name not in record:
            record[name] = value
        elif value is not None and value != record[name]:
            record[f"json.{name}"] = value
    probed = (main and main.payload.probed) or {}
    if not rows:
        yield record | probed
    for row in rows:
        kept = {name: record[name] for name in own}
        if "key" in own and row.get("key", group.key) != group.key:
            kept["metadata.key"] = row["key"]
        yield record | row | probed | kept


def _take_sidecars(
    record: Record, files: dict[str, File], main: File | None, encoding: str | None
) -> Record:
    """Move the caption and the class from `files` to `record`, and return the JSON's members."""
    tags = [""]
    if main is not None and "." not in main.suffix:
        tags.append(f"{main.suffix}.")  # As in `a.jpg.txt`.
    elif main is not None and sum(s.rpartition(".")[2] in MEDIA for s in files) == 1:
        tags += [f"{main.suffix}.", f"{main.suffix.rpartition('.')[0]}."]

    def read(file: File, parse: Callable[[bytes, str | None], T]) -> T:
        try:
            if file.payload.data is None:
                raise ValueError(TOO_LONG)
            return parse(file.payload.data, encoding)
        except ValueError as error:
            raise BadFileError(file.name, str(error)) from None

    def sidecar(kind: str) -> File | None:
        for tag in tags:
            if (file := files.get(tag + kind)) and file is not main:
                return file
        return None

    if file := sidecar("txt"):
        record["caption"] = read(files.pop(file.suffix), _caption)
    if file := sidecar("cls"):
        record["label"] = read(files.pop(file.suffix), _label)
    if (file := sidecar("json")) and isinstance(value := read(file, _value), dict):
        del files[file.suffix]  # Any other value stays a part.
        return value
    return {}


def _caption(data: bytes, encoding: str | None) -> str:
    return decode_text(data, encoding).rstrip("\r\n")


def _label(data: bytes, encoding: str | None) -> int | str:
    text = _caption(data, encoding).strip()
    return int(text) if _INTEGER.fullmatch(text) else text


def _value(data: bytes, encoding: str | None) -> Any:
    # orjson is several times faster, but takes only strict UTF-8 JSON, and rounds long integers.
    if encoding is None and not _LONG_NUMBER.search(data):
        try:
            return orjson.loads(data)
        except ValueError:
            pass
    text = _caption(data, encoding)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
