"""What a scan hands back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from mlindex.engine.pieces import Piece


class Origin(NamedTuple):
    """Where a piece's records are from.

    `name` is the input's path or URL, and None for data in memory. For media, `field` holds the
    rest of each record's path.
    """

    name: str | None
    field: str | None = None


@dataclass(frozen=True)
class Scan:
    """A source after its first pass.

    `notes` say what was detected, for the summary. `warnings` say what was skipped or changed.
    Neither ends in a full stop. `shown` is `schema` with the null type wherever no value has shown
    a type. The scan of an append takes it, and may then settle those types. `damaged` has the
    names of the inputs that were left out whole. `origins` has one entry for each piece.
    """

    schema: pa.Schema
    pieces: Sequence[Piece]
    notes: Sequence[str]
    rejected: int
    warnings: Sequence[str] = ()
    shown: pa.Schema | None = None
    damaged: Sequence[str | None] = ()
    origins: Sequence[Origin] = ()
