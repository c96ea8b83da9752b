"""What the first pass learns of one input, in the same terms for every format, and of a source."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from mlindex.engine.pieces import Piece
from mlindex.errors import ManifestError
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.base.rejects import Faults
from mlindex.inputs.types.plain import paths_type
from mlindex.inputs.types.shapes import Shape, Shapes, type_of, widen
from mlindex.storage import Location

Types = Mapping[str, pa.DataType]


@dataclass(frozen=True)
class Values:
    """What is known of a field of JSON or Python values.

    `count` is how many records have a field, on average over the fields that were surveyed with it.
    """

    shape: Shape
    count: float = field(default=0, compare=False)

    def __or__(self, other: "Values") -> "Values":
        return Values(widen(self.shape, other.shape), self.count + other.count)

    @property
    def type(self) -> pa.DataType:
        return type_of(self.shape)


Evidence = dict[str, Any]  # Each column's CellSorts, or each one's Values.


def values_in(shapes: Shapes) -> dict[str, Values]:
    count = shapes.values / max(len(shapes.fields), 1)
    return {name: Values(shape, count) for name, shape in shapes.fields.items()}


@dataclass(frozen=True)
class TextPiece:
    """A piece of text, whose fields are parsed as `types` once the source's schema is known."""

    types: Types = field(default_factory=dict, kw_only=True)


@dataclass
class Manifest:
    """One input. Each of its `columns` is CellSorts, Values or an Arrow type.

    `notes` say what was detected, and `warnings` what was skipped or changed. Of the columns with
    Arrow types, the `blank` ones hold only nulls, and `odd_times` says what is odd about others.
    `damaged` has the names of the inputs that were left out whole. For media, `path_field` is the
    field that holds each record's path. `used` names the options that applied to it, among
    those that only some formats take. `constants` are the columns that its folders give, as text.
    """

    name: str
    description: str
    columns: dict[str, Any] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: list[Faults] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    blank: set[str] = field(default_factory=set)
    odd_times: dict[str, str] = field(default_factory=dict)
    damaged: list[str | None] = field(default_factory=list)
    path_field: str | None = None
    used: tuple[str, ...] = ()
    constants: dict[str, str] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def types(self) -> Types:
        """Each column's type, as far as this input shows."""
        return {name: getattr(known, "type", known) for name, known in self.columns.items()}

    @property
    def holding_bytes(self) -> Types:
        return {name: kind for name, kind in self.types.items() if paths_type(kind) is not None}

    def learn(self, columns: Evidence) -> None:
        for name, column in columns.items():
            self.columns[name] = self.columns[name] | column if name in self.columns else column


@contextlib.contextmanager
def unchanged(location: Location, stamp: str) -> Iterator[None]:
    """Check that a file has its `stamp` before it is read and afterwards, also after an error."""

    def check() -> None:
        if location.info().stamp != stamp:
            raise changed(location)

    check()
    try:
        yield
    except Exception:
        check()
        raise
    check()


def changed(name: object) -> ManifestError:
    return ManifestError(f"{name} changed during the build. Build again once nothing writes to it.")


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
    warnings: Sequence[str]
    shown: pa.Schema
    damaged: Sequence[str | None]
    origins: Sequence[Origin]


@dataclass(frozen=True)
class ScanSetting:
    """What a survey needs to know of its scan. It is picklable, so a task can have it.

    `schema` is the source's own on an append, and `expected` are the fields that the source is
    known to have. `scan` is the scan itself, for the metadata files among media.
    """

    options: InputOptions
    scratch: Location
    piece_bytes: int
    schema: pa.Schema | None
    scan: Callable[..., Scan]
    expected: tuple[str, ...] = ()

    def faults(self, name: str) -> Faults:
        """For the bad rows of the input `name`."""
        return Faults(self.scratch if self.options.on_error == "skip" else None, name)
