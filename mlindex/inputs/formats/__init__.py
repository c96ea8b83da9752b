"""The formats of manifests. A new one is a survey in this folder and a line in `FORMATS`."""

import re
from collections.abc import Callable
from typing import NamedTuple

from mlindex.errors import unknown
from mlindex.inputs.base.input import SIDECARS
from mlindex.inputs.base.manifest import Manifest, ScanSetting
from mlindex.inputs.detect.head import Head
from mlindex.inputs.formats import tokens
from mlindex.inputs.formats.columnar import survey_arrow, survey_parquet
from mlindex.inputs.formats.csv import survey_csv
from mlindex.inputs.formats.json_document import survey_json
from mlindex.inputs.formats.json_lines import survey_json_lines
from mlindex.inputs.formats.lines import LineFile


class Format(NamedTuple):
    """The option `format` takes any of its `names`, and help shows the first.

    `extensions` only choose the manifests in a folder. `matches` says whether a file has this
    format, given that it has none of those listed before it. `survey` gives a file's fields and
    pieces, but leaves a file of lines to be surveyed in parallel.
    """

    names: tuple[str, ...]
    extensions: tuple[str, ...]
    matches: Callable[[Head], bool]
    survey: Callable[[Head, ScanSetting], Manifest | LineFile]


def _begins(pattern: bytes) -> Callable[[Head], bool]:
    return lambda head: re.match(pattern, head.stored, re.S) is not None


def _has_json(form: str | None) -> Callable[[Head], bool]:
    return lambda head: head.json_form == form


_TOKENS = (
    Format(("megatron",), ("idx", "bin"), tokens.is_megatron, tokens.survey_megatron),
    Format(("npy",), ("npy",), tokens.is_numpy, tokens.survey_numpy),
    Format(tokens.FLAT_FORMATS, (), tokens.is_llm_c, tokens.survey_flat),
)
CSV = Format(("csv", "tsv", "text", "txt"), ("csv", "tsv", "txt"), _has_json(None), survey_csv)
# In the order in which they are tried. Text comes last, since a file that has none is then refused.
FORMATS = (
    *_TOKENS,
    Format(
        ("parquet",), ("parquet",), _begins(rb"PAR1\x15|PAR[1E].{0,64}[\0-\x08]"), survey_parquet
    ),
    Format(("arrow", "feather"), ("arrow", "feather"), _begins(rb"ARROW1\0|\xff{4}"), survey_arrow),
    Format(("jsonl", "ndjson"), ("jsonl", "ndjson"), _has_json("lines"), survey_json_lines),
    Format(("json",), ("json",), _has_json("document"), survey_json),
    CSV,
)
TOKEN_FORMATS = {name for format in _TOKENS for name in format.names}
# By extension: files that may be anything beside others, the manifests, and those of them that
# cannot belong to a medium.
TOKEN_KINDS = {extension for format in _TOKENS for extension in format.extensions}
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
