"""`Piece`: the unit in which records are handed to tasks. Also the key that names one."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Protocol, TypeAlias, TypeVar

import pyarrow as pa

from mlindex import __version__
from mlindex.errors import ManifestError
from mlindex.index.node import file_id
from mlindex.storage import Location

T = TypeVar("T")

BATCH_ROWS = 32_768

Columns: TypeAlias = Sequence[str] | None


class Piece(Protocol):
    """Consecutive records that can be read any number of times, on any machine.

    A piece is a frozen dataclass, so that `key_of` can name it by its fields.
    """

    @property
    def rows(self) -> int:
        """Exactly how many records `read` gives."""

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        """The records in order, in bounded memory. Fields beside `columns` may be left out."""


class Runner(Protocol):
    """Runs picklable tasks and yields their results in order. `holds_gil` marks pure Python."""

    def __call__(
        self, tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False
    ) -> Iterator[T]: ...


def read_pieces(pieces: Iterable[Piece], columns: Columns = None) -> Iterator[pa.RecordBatch]:
    """The pieces' batches, none of them empty."""
    for piece in pieces:
        if not piece.rows:
            continue
        if columns is not None and not columns:  # Only the rows count, so nothing need be read.
            for start in range(0, piece.rows, BATCH_ROWS):
                yield pa.record_batch({"": pa.nulls(min(BATCH_ROWS, piece.rows - start))})
            continue
        rows = 0
        for batch in piece.read(columns):
            rows += batch.num_rows
            if batch.num_rows:
                yield batch
        if rows != piece.rows:
            raise ManifestError(
                f"An input changed during the build: a part with {piece.rows:,} records now has "
                f"{rows:,}. Build again once nothing is writing to it."
            )


def without(columns: Columns, *names: str) -> Columns:
    return None if columns is None else [one for one in columns if one not in names]


def key_of(*parts: object) -> str:
    """A name that is the same in every process for pieces, or tasks, that give the same records.

    It is made of a dataclass's fields. One that does not decide the records, such as a scratch
    folder, is declared with `compare=False`.
    """
    return file_id(repr((__version__, _plain(parts))).encode(errors="surrogatepass")).hex()


def _plain(value: object) -> object:
    if value is None or isinstance(value, str | bytes | int | float | range):
        return value
    if isinstance(value, Location | pa.DataType):
        return str(value)
    if isinstance(value, pa.Schema):
        return value.serialize().to_pybytes()
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        return type(value).__qualname__, [_plain(getattr(value, name)) for name in fields]
    if isinstance(value, Mapping):
        return [(_plain(key), _plain(item)) for key, item in value.items()]
    if isinstance(value, Set):
        return sorted(repr(_plain(item)) for item in value)
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    raise TypeError(f"A {type(value).__name__} cannot be part of a key.")
