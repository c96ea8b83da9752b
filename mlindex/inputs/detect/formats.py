"""Telling a file's format from its content."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from mlindex.errors import ManifestError
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.json_cursor import Cursor
from mlindex.inputs.base.kinds import extension
from mlindex.inputs.base.options import ReadingOptions
from mlindex.inputs.base.text import MAX_RECORD_BYTES, SAMPLE_BYTES, TOO_LONG, Text
from mlindex.inputs.detect.detected import Detected
from mlindex.inputs.detect.documents import find_records
from mlindex.inputs.detect.looks import share
from mlindex.inputs.detect.sample import Sample
from mlindex.inputs.detect.table import detect_table
from mlindex.wording import option

_BOM = b"\xef\xbb\xbf"
_COLUMNAR = {
    rb"PAR1(?:\x15|.{0,64}[\x00-\x08])|PARE.{0,64}[\x00-\x08]": "parquet",
    rb"ARROW1\0|\xff\xff\xff\xff": "arrow",
}
_ARCHIVES = {rb"PK\x03\x04": "zip", rb".{257}ustar[\0 ]": "tar"}
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"BZh\d1AY|\xfd7zXZ|\x04\x22\x4d\x18|7z\xbc\xaf": "compressed, but not by gzip or zstd",
    rb"SQLite format 3\0": "an SQLite database. Export a table as CSV",
    rb"\x80[\x02-\x05]|\x93NUMPY|\x89HDF|%PDF-": "a pickle or other binary file, not a manifest",
    # What a tool for large files, or a download that failed, leaves in place of the file.
    rb"version https://(?:git-lfs|hawser)": "a Git LFS pointer. Fetch the file with `git lfs pull`",
    rb"# xet version \d": "a Xet pointer. Download the file itself, as with `hf download`",
    rb"[./]*(?:git/)?annex/objects/\S+\s*\Z": "a git-annex pointer. Run `git annex get` on it",
    rb"(?:md5: \w+\s+)?outs:\s+- \w+: ": "a DVC pointer. Fetch the file with `dvc pull`",
    rb"(?:[45]\d\d: [A-Z][\w ]+|(?:Entry|Repository) not found|Invalid username or password\."
    rb"|Access to \w+ \S+ is restricted[^\n]*)\s*\Z": "a server's error, from a failed download",
    rb"(?i)\s*<(?:!doctype|html|\?xml)": "HTML or XML, perhaps from a download that failed",
}
_OBJECT = rb'\s*\{\s*(?:"(?:[^"\\\n]|\\.)*"\s*:|\})'
_ARRAY = rb'\s*\[\s*(?:[{\["]|\]\s*\Z|-?\d[\d.]*\s*(?:,|\]\s*\Z))'


def detect_options(file: Input, options: ReadingOptions, expected: Sequence[str] = ()) -> Detected:
    """How to read a manifest, whose source is known to have the `expected` fields.

    Where it can be read in two ways, a ManifestError names the option that decides.
    """
    assert file.location is not None
    location, name = file.location, str(file.location)
    head = Text(location, file.size).head() if file.size else b""
    format = options.format or _match(_COLUMNAR, head)
    if format in ("parquet", "arrow"):
        return Detected(format)
    if not format:
        _refuse_foreign(name, head)
    text = Text.detect(location, file.size, head, options.encoding)
    head = head if text.splittable else text.head()
    start = len(_BOM) if head.startswith(_BOM) else 0
    if not head[start:].strip() and len(head) < SAMPLE_BYTES:
        return Detected(None)
    format = format or _text_format(name, head[start:], options)
    found = Detected(format, text.compression, text.encoding, text.cr_line_ends, start)
    if format == "jsonl":
        return replace(found, positional=head[start:].lstrip().startswith((b"[", b'"')))
    if format == "json":
        with text.characters() as stream:
            cursor = Cursor(stream, text)
            path = None if cursor.peek() == "[" else options.records or find_records(cursor)
        return replace(found, records=path)
    data, complete = _whole_lines(text, head)
    sample = Sample(name, data[start:], complete, extension(location.name) in ("csv", "tsv"))
    return detect_table(found, sample, options, expected)


def _refuse_foreign(name: str, head: bytes) -> None:
    if what := _match(_FOREIGN, head):
        raise ManifestError(f"{name} is {what}.")
    if archive := _match(_ARCHIVES, head):
        workbook = " Save an Excel workbook as CSV." * (archive == "zip")
        raise ManifestError(
            f"{name} is a {archive} archive. If it holds media, pass {option('format', archive)}, "
            f"and otherwise unpack it.{workbook}"
        )


def _match(signatures: dict[bytes, str], head: bytes) -> str | None:
    return next((v for pattern, v in signatures.items() if re.match(pattern, head, re.S)), None)


def _text_format(name: str, head: bytes, options: ReadingOptions) -> str:
    """The format of `head`, which is decompressed and decoded."""
    _refuse_foreign(name, head)
    if columnar := _match(_COLUMNAR, head):
        raise ManifestError(f"{name} is compressed {columnar.capitalize()}. Decompress it.")
    controls = len(head) - len(head.translate(None, bytes([0, *range(2, 8), *range(14, 27)])))
    if controls > max(len(head) / 25, 4):
        raise ManifestError(
            f"{name} is not text, Parquet or Arrow. If it is text, name its encoding, as in "
            f"{option('encoding', 'utf-16')}."
        )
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
