"""The formats of manifests. A new one is a file in this folder and a line in `FORMATS`."""

from mlindex.errors import unknown
from mlindex.inputs.detect.head import Head
from mlindex.inputs.formats.arrow import ArrowFormat
from mlindex.inputs.formats.csv import CsvFormat
from mlindex.inputs.formats.format import Format
from mlindex.inputs.formats.json_document import JsonFormat
from mlindex.inputs.formats.json_lines import JsonLinesFormat
from mlindex.inputs.formats.parquet import ParquetFormat
from mlindex.inputs.formats.tokens import FlatTokensFormat, MegatronFormat, NumpyFormat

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
EXTENSIONS: tuple[str, ...] = tuple(
    extension for format in FORMATS for extension in format.extensions
)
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
