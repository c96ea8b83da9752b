"""The start of a file, from which its format is told."""

import json
import re
from codecs import BOM_UTF8
from functools import cached_property

from mlindex.errors import ManifestError
from mlindex.inputs.base.input import Input, extension
from mlindex.inputs.base.manifest import changed
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.base.text import MAX_RECORD_BYTES, SAMPLE_BYTES, TOO_LONG, Text
from mlindex.inputs.detect.looks import share
from mlindex.inputs.detect.sniffing import Sample
from mlindex.storage import FileInfo
from mlindex.wording import option

_CONTROLS = bytes([0, *range(2, 8), *range(14, 27)])
_OBJECT = rb'\s*\{\s*(?:"(?:[^"\\\n]|\\.)*"\s*:|\})'
_ARRAY = rb'\s*\[\s*(?:[{\["]|\]\s*\Z|-?\d[\d.]*\s*(?:,|\]\s*\Z))'

# What a tool for large files, or a download that failed, leaves in place of the file.
_STAND_INS = {
    rb"version https://(?:git-lfs|hawser)": "a Git LFS pointer. Run `git lfs pull`",
    rb"# xet version \d": "a Xet pointer. Download the file itself, as with `hf download`",
    rb"[./]*(?:git/)?annex/objects/\S+\s*\Z": "a git-annex pointer. Run `git annex get`",
    rb"(?:md5: \w+\s+)?outs:\s+- \w+: ": "a DVC pointer. Fetch the file with `dvc pull`",
    rb"(?i)\s*<(?:!doctype html|html)": "HTML, perhaps from a download that failed",
    rb"(?:[45]\d\d: [A-Z][\w ]+|(?:Entry|Repository) not found|Invalid username or password\."
    rb"|Access to \w+ \S+ is restricted[^\n]*)\s*\Z": "a server's error, from a failed download",
    rb"PAR[1E]\x15|ARROW1\0|\x93NUMPY": "compressed Parquet, Arrow or NumPy. Decompress it",
    rb"BZh\d1AY|\xfd7zXZ|\x04\x22\x4d\x18|7z\xbc\xaf": "compressed, but not by gzip or zstd",
}
# Formats that are not read, with their extensions and a pattern for their first bytes.
_FOREIGN = {
    "XML": ("xml tmx html htm", rb"\s*<(?:\?xml|!DOCTYPE|!--|\w[^<>]*>\s*\n\s*<.*</)"),
    "YAML": ("yaml yml", rb"%YAML "),
    "a file of subtitles": ("srt vtt", rb"WEBVTT\s"),
    "Praat's TextGrid": ("textgrid", rb'File type = "ooTextFile'),
    "ARFF": ("arff", rb"(?i)@relation "),
    "WARC": ("warc wet", rb"WARC/1\.\d\r"),
    "a workbook": ("xls xlsx xlsm ods", rb"\xd0\xcf\x11\xe0|PK\x03\x04.*(?:xl/w|oasis\.opendoc)"),
    "TFRecord": ("tfrecord tfrecords tfrec", rb".{4}\0\0\0\0.{4}\n[^\0]{1,4}\n"),
    "MosaicML's MDS": ("mds", rb'\{\s*"shards":\s*\[\s*\{\s*"column_encodings"'),
    "a pickle or a file of tensors": ("pkl pt pth npz safetensors", rb"\x80[\x02-\x05]"),
    "a database": ("sqlite mdb", rb"SQLite format 3\0"),
    "HDF5 or MAT": ("h5 mat", rb"\x89HDF"),
    "Avro or ORC": ("avro orc", rb"Obj\x01"),
    "a PDF": ("pdf", rb"%PDF-"),
}
_ARCHIVES = {"zip": rb"PK\x03\x04", "tar": rb".{257}ustar[\0 ]"}


class Head:
    """A file, and its first bytes as they are `stored`.

    Asking for its text raises a ManifestError that says what the file is, if it has none.
    """

    def __init__(self, file: Input, options: InputOptions) -> None:
        assert file.location is not None
        self.location, self.size, self.options = file.location, file.size, options
        self.name, self.extension = str(file.location), extension(file.location.name)
        self.stored = Text(self.location, self.size).head() if self.size else b""

    def info(self) -> FileInfo:
        """The file as the store has it now, since a listing may spell its stamp in another way."""
        info = self.location.info()
        if info.size != self.size:
            raise changed(self.name)
        return info

    @cached_property
    def text(self) -> Text:
        return Text.detect(self.location, self.size, self.stored, self.options.encoding)

    @cached_property
    def data(self) -> bytes:
        """The first text as UTF-8, from `start`."""
        if self.options.format:
            return self._marked[self.start :]
        # Token ids may begin as anything does, even as gzip or UTF-16.
        if self.extension == "bin" and "\ufffd" in self.stored.decode(errors="replace")[:-1]:
            raise self._not_text(self.stored)
        self._refuse_foreign(self.stored)
        self._refuse_foreign(data := self._marked[self.start :])
        if len(data) - len(data.translate(None, _CONTROLS)) > max(len(data) / 25, 4):
            raise self._not_text(data)
        return data

    @property
    def start(self) -> int:
        """Where the text begins, after any byte-order mark."""
        return len(BOM_UTF8) if self._marked.startswith(BOM_UTF8) else 0

    @cached_property
    def _marked(self) -> bytes:
        return self.stored if self.text.splittable else self.text.head()

    @property
    def is_blank(self) -> bool:
        return not self.data.strip() and len(self._marked) < SAMPLE_BYTES

    @cached_property
    def json_form(self) -> str | None:
        """Whether the text is JSON in "lines", a JSON "document", or neither."""
        lines = [line.strip() for line in self.data.split(b"\n", 200)[:200] if line.strip()]
        first, named = next(iter(lines), b""), self.extension in ("json", "jsonl", "ndjson")
        by_name = "document" if self.extension == "json" else "lines"
        rest = _after_json(first)
        if re.match(_OBJECT, self.data) or re.match(_ARRAY, self.data):
            if rest and not rest.startswith(("{", "[")) and not named:
                return None  # As in `{"a": 1}<tab>b`.
            if first.startswith(b"{") and (self.options.records or first == b"{"):
                return "document"
            if rest == "" and len(lines) > 1:
                return "lines"
            return by_name if named and first.startswith(b"{") else "document"
        whole = lines[:-1] if len(self._marked) >= SAMPLE_BYTES else lines
        objects = share(re.match(_OBJECT, line) and line.endswith(b"}") for line in whole)
        if objects >= 0.5 or (named and first.startswith(b'"') and rest == ""):
            return "lines"
        # Its parser will say what is wrong with it.
        return by_name if named and any(x.startswith((b"{", b"[")) for x in lines[:3]) else None

    def sample(self) -> Sample:
        """Enough whole lines to judge by."""
        data, size = self._marked, SAMPLE_BYTES
        while len(data) == size and data.count(b"\n") < 20 and size <= MAX_RECORD_BYTES:
            data = self.text.head(size := min(size * 8, MAX_RECORD_BYTES + 1))
        complete = len(data) < size
        data = data.removesuffix(b"\n") + b"\n" if complete else data[: data.rfind(b"\n") + 1]
        if not data:
            raise ManifestError(f"{self.name}, line 1: {TOO_LONG}.")
        return Sample(self.name, data[self.start :], complete, self.extension in ("csv", "tsv"))

    def _refuse_foreign(self, data: bytes) -> None:
        for start, what in _STAND_INS.items():
            if re.match(start, data):
                raise ManifestError(f"{self.name} is {what}.")
        for what, (extensions, start) in _FOREIGN.items():
            if re.match(start, data, re.S) or self.extension.split("-")[0] in extensions.split():
                raise ManifestError(
                    f"{self.name}: {what} is not read. Convert it to CSV, JSON Lines or Parquet."
                )
        for archive, start in _ARCHIVES.items():
            if re.match(start, data, re.S):
                raise ManifestError(
                    f"{self.name} is a {archive} archive. If it holds media, pass "
                    f"{option('format', archive)}, and otherwise unpack it. Save an Excel workbook "
                    "as CSV."
                )

    def _not_text(self, data: bytes) -> ManifestError:
        flat = " or ".join(option("format", f"tokens:uint{bits}") for bits in (16, 32))
        advice = f"If it is a flat file of token ids, pass {flat}."
        wide = json.detect_encoding(data)
        if self.extension == "bin":
            advice += f" If it has Megatron's .idx beside it, pass {option('format', 'megatron')}."
        elif not self.options.encoding and wide != "utf-8" and 4 * data.count(0) > len(data):
            advice = f"If it is text without a byte-order mark, pass {option('encoding', wide)}."
        return ManifestError(f"{self.name} is not text, Parquet or Arrow. {advice}")


def _after_json(line: bytes) -> str | None:
    """What follows the JSON value that begins a line. None if none does."""
    text = line.decode(errors="replace")
    try:
        return text[json.JSONDecoder().raw_decode(text)[1] :].lstrip(" ")
    except (ValueError, RecursionError):
        return None
