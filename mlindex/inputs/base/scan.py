"""What a scan needs from a build, and what it hands back."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from mlindex.engine.pieces import Piece
from mlindex.errors import ManifestError


class WrongGuessError(ManifestError):
    """Text is not as its head suggested. Its source must be scanned again, without guessing."""


class InputChangedError(ManifestError):
    """An input is no longer what the first pass read. No guess is to blame for that."""


@dataclass
class Guessing:
    """Lets scans skim text and guess the rest, and notes whether any has.

    Once one has `guessed`, its findings and any error hold only if all its pieces can be read.
    """

    guessed: bool = False


@dataclass(frozen=True)
class Scan:
    """A source after its first pass.

    `notes` say what was detected, for the summary. `warnings` say what was skipped or changed.
    Neither ends in a full stop. `shown` is `schema` with the null type wherever no value has shown
    a type. The scan of an append takes it, and may then settle those types. `damaged` has the
    names of the inputs that were left out whole.
    """

    schema: pa.Schema
    pieces: Sequence[Piece]
    notes: Sequence[str]
    rejected: int
    warnings: Sequence[str] = ()
    shown: pa.Schema | None = None
    damaged: Sequence[str | None] = ()
