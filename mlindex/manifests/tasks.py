"""What a scan needs from a build, and what it hands back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import pyarrow as pa

from mlindex.errors import ManifestError

T = TypeVar("T")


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


class Runner(Protocol):
    """Runs picklable tasks and yields their results in order. `holds_gil` marks pure Python."""

    def __call__(
        self, tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False
    ) -> Iterator[T]: ...


class Piece(Protocol):
    """A picklable share of a source's records, which can be read any number of times."""

    @property
    def rows(self) -> int:
        """Exactly how many records `read` gives."""

    @property
    def key(self) -> str:
        """The same for the same input bytes, options and schema."""

    def read(self) -> Iterator[pa.RecordBatch]:
        """The records in input order, in bounded memory, with the scan's schema."""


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
