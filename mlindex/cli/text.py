"""The former home of `mlindex.cli.pages.text`."""

from mlindex.cli.pages.text import (
    Row,
    TextTable,
    number,
    one_line,
    share,
    some,
    sources_as_text,
    type_name,
)

__all__ = [
    "Row",
    "TextTable",
    "number",
    "one_line",
    "share",
    "some",
    "sources_as_text",
    "type_name",
]
