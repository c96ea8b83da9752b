"""The formats of manifests. A new one is a file in this folder and a line in `FORMATS`."""

from typing import Protocol

from mlindex.errors import unknown
from mlindex.inputs.base.input import SIDECARS
from mlindex.inputs.base.manifest import Manifest, ScanSetting
from mlindex.inputs.detect.head import Head
from mlindex.inputs.formats.columnar import ArrowFormat, ParquetFormat
from mlindex.inputs.formats.csv import CsvFormat
from mlindex.inputs.formats.json_document import JsonFormat
from mlindex.inputs.formats.json_lines import JsonLinesFormat
from mlindex.inputs.formats.lines import LineFile
from mlindex.inputs.formats.tokens import FlatTokensFormat, MegatronFormat, NumpyFormat


class Format(Protocol):
    """The option `format` takes any of its `names`, and help shows the first.

    `extensions` only choose the manifests in a folder.
    """

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def extensions(self) -> tuple[str, ...]: ...

    def matches(self, head: Head) -> bool:
        """Whether a file has this format, given that it has none of those listed before it."""

    def survey(self, head: Head, setting: ScanSetting) -> Manifest | LineFile:
        """A file's fields and pieces. A file of lines is left to be surveyed in parallel."""


# In the order in which they are tried. Text comes last, since a file that has none is then refused.
FORMATS: tuple[Format, ...] = (
    MegatronFormat(),
    NumpyFormat(),
    FlatTokensFormat(),
    ParquetFormat(),
    ArrowFormat(),
    JsonLinesFormat(),
    JsonFormat(),
    CsvFormat(),
)
TOKEN_FORMATS = (*MegatronFormat.names, *NumpyFormat.names, *FlatTokensFormat.names)
# By extension: files that may be anything beside others, the manifests, and those of them that
# cannot belong to a medium.
TOKEN_KINDS = {*MegatronFormat.extensions, *NumpyFormat.extensions}
MANIFESTS = {extension for format in FORMATS for extension in format.extensions} - TOKEN_KINDS
TABLES = MANIFESTS - set(SIDECARS)
# The scan hands these to the readers of media, so they have no `Format`.
ARCHIVES = ("tar", "zip")
NAMES: tuple[str, ...] = (*sorted(format.names[0] for format in FORMATS), *ARCHIVES)


def format_named(name: str) -> Format:
    known = {known: format for format in FORMATS for known in format.names}
    if name not in known:
        raise unknown("format", name, [*known, *ARCHIVES])
    return known[name]


def format_of(head: Head) -> Format:
    """The format that the options name, or else the first that matches."""
    if head.options.format:
        return format_named(head.options.format)
    return next(format for format in FORMATS if format.matches(head))
