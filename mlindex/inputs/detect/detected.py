"""The outcome of detection."""

from dataclasses import dataclass

from mlindex.inputs.base.dialect import Table


@dataclass(frozen=True)
class Detected:
    """How to read one file: the user's options, and guesses for the rest.

    `format` is None for a file that holds nothing. The records of a file of lines begin at `start`,
    after `lines_before` lines. `table` is set for delimited text. `records` is the path to a JSON
    document's records, and `positional` says that lines of JSON are arrays or strings. `warnings`
    say what will be skipped or changed.
    """

    format: str | None
    compression: str | None = None
    encoding: str = "utf-8"
    cr_line_ends: bool = False
    start: int = 0
    lines_before: int = 0
    table: Table | None = None
    records: str | None = None
    positional: bool = False
    warnings: tuple[str, ...] = ()
