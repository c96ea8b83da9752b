"""What inputs that bring their own types share: Parquet, Arrow files and tables."""

import abc
import contextlib
import datetime
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from mlindex.engine.pieces import Columns
from mlindex.errors import ManifestError, MlindexError
from mlindex.inputs.base.manifest import Manifest, unchanged
from mlindex.inputs.types.names import usable_names
from mlindex.inputs.types.plain import leaves_of, plain_batches, plain_type
from mlindex.inputs.types.tensors import is_unregistered_tensor, tensor_of
from mlindex.storage import Location

_EPOCH = datetime.date(1970, 1, 1)
_FIRST_DAY, _LAST_DAY = ((day - _EPOCH).days for day in (datetime.date.min, datetime.date.max))
_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}

_TOO_FINE = (
    "times finer than a microsecond. Those are stored, but in a dict they may be cut to "
    "microseconds, which is all that Python's datetime holds"
)
_TOO_FAR = (
    "dates outside the years 1 to 9999. Those are stored, but Python's datetime cannot hold them, "
    "so reading such a record as a dict fails"
)


@dataclass(frozen=True)
class ColumnarPiece(abc.ABC):
    """Some `groups` of a file's rows, which are Parquet's row groups or Arrow's batches."""

    format: ClassVar[str]
    location: Location
    size: int
    stamp: str
    groups: range
    rows: int

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        with arrow_file(self.location, self.size) as file:
            yield from self.read_from(file, columns)

    def read_from(self, file: Any, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        """The records, from an open binary file that has this piece's file's content."""
        with unchanged(self.location, self.stamp), explained(self.location, self.format):
            for batch in self.batches(file, columns):
                batch.validate(full=True)
                yield from plain_batches(batch)

    @abc.abstractmethod
    def batches(self, file: Any, columns: Columns) -> Iterable[pa.RecordBatch]:
        """The records as the file stores them."""


def picked(names: list[str], columns: Columns) -> list[int]:
    """Where the wanted `columns` are among a file's. If there are none, all are to be read."""
    if not columns or usable_names(names)[0] != names:
        return []
    wanted = set(columns)
    return [] if wanted >= set(names) else [i for i, name in enumerate(names) if name in wanted]


def gathered(sizes: list[tuple[int, int]], piece_bytes: float) -> Iterator[tuple[range, int]]:
    """The groups and the rows of each piece, from each group's rows and bytes."""
    start, rows, held = 0, 0, 0
    for end, (group_rows, group_bytes) in enumerate(sizes, 1):
        rows, held = rows + group_rows, held + group_bytes
        if end == len(sizes) or held >= piece_bytes:
            yield range(start, end), rows
            start, rows, held = end, 0, 0


def arrow_file(location: Location, size: int) -> Any:
    stream = location.open(size)
    if not location.on_disk:
        return stream
    with stream:
        return pa.OSFile(location.path)  # Arrow reads a file of its own without the GIL.


@contextlib.contextmanager
def explained(location: Location, format: str) -> Iterator[None]:
    try:
        yield
    except MlindexError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ManifestError(
            f"{location} cannot be read as {format}: {str(error).strip()}"
        ) from error


def typed_manifest(name: str, description: str, schema: pa.Schema) -> Manifest:
    """A manifest, as yet without pieces, for batches that pass through `plain_batches`.

    Every column counts as blank until `look_at` or the caller finds a value in it.
    """
    names, warnings = usable_names(schema.names)
    try:
        columns = dict(zip(names, map(plain_type, schema), strict=True))
    except ValueError as error:
        raise ManifestError(f"{name}: {error}.") from None
    warnings += [
        f"the shape of the tensors in {field.name!r} cannot be read, so they are flat lists"
        for field in schema
        if is_unregistered_tensor(field) and not tensor_of(field)
    ]
    return Manifest(name, description, columns, warnings=warnings, blank=set(names))


def look_at(manifest: Manifest, batch: pa.RecordBatch) -> None:
    """Learn which columns have values, and which have times that Python cannot hold."""
    for (name, kind), column in zip(manifest.columns.items(), batch.columns, strict=True):
        if column.null_count < len(column):
            manifest.blank.discard(name)
        if has_times(kind):
            look_at_times(manifest, name, column)


def has_times(kind: pa.DataType) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_temporal(kind) or any(map(has_times, children))


def look_at_times(manifest: Manifest, name: str, column: pa.Array) -> None:
    for leaf in leaves_of(column):
        leaf = leaf.dictionary if pa.types.is_dictionary(leaf.type) else leaf
        kind = leaf.type
        if not pa.types.is_temporal(kind) or pa.types.is_interval(kind):
            continue
        numbers, unit = time_numbers(leaf), getattr(kind, "unit", "ms")
        days = numbers if kind == pa.date32() else numbers // _PER_DAY[unit]
        if not pa.types.is_duration(kind) and ((days < _FIRST_DAY) | (days > _LAST_DAY)).any():
            manifest.odd_times[name] = _TOO_FAR
        elif unit == "ns" and (numbers % 1000).any():
            manifest.odd_times.setdefault(name, _TOO_FINE)


def time_numbers(times: pa.Array) -> np.ndarray:
    """The counts of units that Arrow stores for the times that are not null."""
    numbers = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    return np.asarray(numbers.drop_null().to_numpy(), np.int64)
