"""Telling a file's format from its content."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from mlindex.errors import ManifestError
from mlindex.manifests.detect.header import open_delimited
from mlindex.manifests.detect.looks import share
from mlindex.manifests.detect.sniffing import Sample
from mlindex.manifests.inputs import Input, extension
from mlindex.manifests.manifest import Manifest
from mlindex.manifests.options import ReadingOptions
from mlindex.manifests.readers.columnar import survey_columnar
from mlindex.manifests.readers.json_document import survey_document
from mlindex.manifests.readers.json_lines import JsonLines
from mlindex.manifests.readers.lines import LineFile
from mlindex.manifests.rejects import Faults
from mlindex.manifests.text import MAX_RECORD_BYTES, SAMPLE_BYTES, TOO_LONG, Text
from mlindex.manifests.types.shapes import Shapes
from mlindex.storage import Location

_BOM = b"\xef\xbb\xbf"
_COLUMNAR = {
    rb"PAR1(?:\x15|.{0,64}[\x00-\x08])|PARE.{0,64}[\x00-\x08]": "parquet",
    rb"ARROW1\0|\xff\xff\xff\xff": "arrow",
}
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"BZh\d1AY|\xfd7zXZ|\x04\x22\x4d\x18|7z\xbc\xaf": "compressed, but not by gzip or zstd",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"SQLite format 3\0": "an SQLite database. Export a table as CSV",
    rb"\x80[\x02-\x05]|\x93NUMPY|\x89HDF|%PDF-": "a pickle or other binary file, not a manifest",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
    rb"(?i)\s*<(?:!doctype|html|\?xml)": "HTML or XML, perhaps from a download that failed",
}
_OBJECT = rb'\s*\{\s*(?:"(?:[^"\\\n]|\\.)*"\s*:|\})'
_ARRAY = rb'\s*\[\s*(?:[{\["]|\]\s*\Z|-?\d[\d.]*\s*(?:,|\]\s*\Z))'


def open_file(
    file: Input,
    options: ReadingOptions,
    expected: Sequence[str],
    scratch: Location | None,
    piece_bytes: int,
) -> LineFile | Manifest:
    """Lay out a file of lines for surveying in spans, or survey any other file whole.

    `expected` are the fields that the source is known to have. Bad rows go under `scratch`.
    """
    assert file.location is not None
    location, name = file.location, str(file.location)
    head = location.read(SAMPLE_BYTES) if file.size else b""
    format = options.format or _match(_COLUMNAR, head)
    if format in ("parquet", "arrow"):
        return survey_columnar(location, file.size, file.stamp, format, piece_bytes)
    if not options.format and (what := _match(_FOREIGN, head)):
        raise ManifestError(f"{name} is {what}.")
    text = Text.detect(location, file.size, head, options.encoding)
    head = head if text.splittable else text.head()
    start = len(_BOM) if head.startswith(_BOM) else 0
    if not head[start:].strip() and len(head) < SAMPLE_BYTES:
        return Manifest(name, "empty")
    format = format or _text_format(name, head[start:], options)
    types = options.types or {}
    if format == "json":
        return survey_document(text, file.stamp, options.records, types, Faults(scratch, name))
    if format == "jsonl":
        positional = head[start:].lstrip().startswith((b"[", b'"'))
        parser, shapes = JsonLines(types, text.undecodable, positional), Shapes(types)
        parser.parse(head[start : start + 8192], shapes)
        holds_gil = positional or "json" in shapes.fields.values()
        return LineFile(text, replace(parser, holds_gil=holds_gil), start)
    data, complete = _whole_lines(text, head)
    sample = Sample(name, data[start:], complete, extension(location.name) in ("csv", "tsv"))
    return open_delimited(text, sample, start, options, expected)


def _match(signatures: dict[bytes, str], head: bytes) -> str | None:
    return next((v for pattern, v in signatures.items() if re.match(pattern, head, re.S)), None)


def _text_format(name: str, head: bytes, options: ReadingOptions) -> str:
    what = _match(_FOREIGN, head)
    if columnar := _match(_COLUMNAR, head):
        what = f"compressed {columnar.capitalize()}. Decompress it"
    controls = len(head) - len(head.translate(None, bytes([0, *range(2, 8), *range(14, 27)])))
    if not what and controls > max(len(head) / 25, 4):
        what = "not text, Parquet or Arrow. If it is text, name its encoding with --encoding"
    if what:
        raise ManifestError(f"{name} is {what}.")
    kind = extension(name)
    lines = [line.strip() for line in head.split(b"\n", 200)[:200] if line.strip()] or [b""]
    whole = lines[:-1] if len(head) >= SAMPLE_BYTES - len(_BOM) else lines
    objects = share(re.match(_OBJECT, line) and line.endswith(b"}") for line in whole)
    if re.match(_ARRAY, head):
        if kind not in ("json", "jsonl") and _more_on_line(lines[0]):
            return "csv"
        return "jsonl" if len(lines) > 1 and _is_json(lines[0]) else "json"
    if re.match(_OBJECT, head):
        if kind not in ("json", "jsonl", "ndjson") and _more_on_line(lines[0]):
            return "csv"
        if options.records or lines[0] == b"{":
            return "json"
        if kind in ("jsonl", "ndjson"):
            return "jsonl"
        return "jsonl" if len(lines) > 1 and _is_json(lines[0]) else "json"
    strings = kind in ("json", "jsonl", "ndjson") and lines[0][:1] == b'"' and _is_json(lines[0])
    if objects >= 0.5 or strings:
        return "jsonl"
    if kind in ("json", "jsonl") and any(line[:1] in (b"{", b"[") for line in lines[:3]):
        return kind  # Its parser will say what is wrong with it.
    return "csv"


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True


def _more_on_line(line: bytes) -> bool:
    """Whether a line is no JSON, but only begins like it: `["a"] b` or `{"a": 1}<tab>b`."""
    text = line.decode(errors="replace")
    try:
        rest = text[json.JSONDecoder().raw_decode(text)[1] :].lstrip(" ")
    except (ValueError, RecursionError):
        return False
    return bool(rest) and rest[0] not in "{["


def _whole_lines(text: Text, head: bytes) -> tuple[bytes, bool]:
    """Enough lines to judge by, and whether they are the whole file."""
    size = SAMPLE_BYTES
    while len(head) == size and head.count(b"\n") < 20 and size <= MAX_RECORD_BYTES:
        with text.open() as stream:
            head = stream.read(size := min(size * 8, MAX_RECORD_BYTES + 1))
    if len(head) < size:
        return head if head.endswith(b"\n") else head + b"\n", True
    if b"\n" not in head:
        raise ManifestError(f"{text.location}, line 1: {TOO_LONG}.")
    return head[: head.rindex(b"\n") + 1], False
