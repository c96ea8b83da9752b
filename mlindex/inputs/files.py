"""From a manifest file, through detection, to its reader."""

from dataclasses import replace
from typing import NamedTuple

from mlindex.inputs.base.input import Input
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.options import ReadingOptions
from mlindex.inputs.base.rejects import Faults
from mlindex.inputs.base.text import Text
from mlindex.inputs.detect import Detected, detect_options
from mlindex.inputs.formats.columnar import survey_columnar
from mlindex.inputs.formats.csv import Delimited
from mlindex.inputs.formats.json_document import survey_document
from mlindex.inputs.formats.json_lines import JsonLines
from mlindex.inputs.formats.lines import LineFile, Parser
from mlindex.storage import Location


class Opened(NamedTuple):
    """A file of lines, which is still to be surveyed in spans, or any other file's survey."""

    detected: Detected
    file: LineFile | Manifest


def open_file(
    file: Input,
    options: ReadingOptions,
    expected: tuple[str, ...],
    scratch: Location | None,
    piece_bytes: int,
) -> Opened:
    """`expected` are the fields that the source is known to have. Bad rows go under `scratch`."""
    assert file.location is not None
    location, name, types = file.location, str(file.location), options.types or {}
    found = detect_options(file, options, expected)
    if found.format is None:
        return Opened(found, Manifest(name, "empty"))
    if found.format in ("parquet", "arrow"):
        survey = survey_columnar(location, file.size, file.stamp, found.format, piece_bytes)
        return Opened(found, survey)
    text = Text(location, file.size, found.compression, found.encoding, found.cr_line_ends)
    if found.format == "json":
        survey = survey_document(text, file.stamp, found.records, types, Faults(scratch, name))
        return Opened(found, survey)
    parser: Parser
    if found.table is None:
        lines = JsonLines(types, found.encoding, found.positional)
        parser = replace(lines, holds_gil=lines.needs_python(text.head(8 << 10)[found.start :]))
    else:
        own = {name: kind for name, kind in types.items() if name in found.table.names}
        parser = Delimited(found.table, own, found.encoding)
    return Opened(found, LineFile(text, parser, found.start, found.lines_before, found.warnings))
