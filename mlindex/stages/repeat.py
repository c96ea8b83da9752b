"""`--repeat`: a weight for each training record, as the number of times that it is stored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.engine.pieces import Columns, Piece, read_pieces
from mlindex.engine.records import SPLIT, Records
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import as_numpy, int_array, is_number, take, true_flags, with_column
from mlindex.index.records import ROW
from mlindex.order.hashing import derive_key, hashed
from mlindex.stages.base import INPUT_BITS, Context, Flag, Stage
from mlindex.stages.compute import computed
from mlindex.stages.shuffle import seed_of
from mlindex.stages.splits import is_among, with_splits
from mlindex.wording import option

MAX_COPIES = 1_000_000

_WEIGHT = "__weight__"
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Repeat(Stage):
    sql: str

    name = "repeat"
    flags = (
        Flag("repeat", "SQL", "store each training record this often; a fraction is a chance"),
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        sql = options["repeat"]
        if isinstance(sql, bool) or not isinstance(sql, str | int | float) or not str(sql).strip():
            raise ArgumentError(f"{option('repeat')} needs SQL as text, not {sql!r}.")
        return cls(str(sql))

    def apply(self, records: Records, context: Context) -> Records:
        work, shown = context.work, option("repeat", self.sql)
        records = with_splits(records).measured(work).rereadable(work)
        weighted = computed(records, _WEIGHT, self.sql, shown)
        if not is_number(kind := weighted.schema.field(_WEIGHT).type):
            raise ArgumentError(f"{shown} must give numbers, not {kind}.")
        held_out = tuple(sorted(context.held_out_names))
        salt = derive_key("repeat", seed_of(context))
        pieces = [_Repeated(piece, shown, held_out, salt, 0) for piece in weighted.pieces]
        counts = work.each(_Repeated.count, pieces)
        pieces = [replace(piece, rows=rows) for piece, rows in zip(pieces, counts, strict=True)]
        repeated = replace(weighted, pieces=pieces).narrowed(records.schema.names)
        context.notes.append(f"stored {repeated.rows:,} copies of {records.rows:,} records")
        context.wants_shuffle = True  # Or a record's copies would lie side by side.
        return repeated


@dataclass(frozen=True)
class _Repeated:
    piece: Piece
    shown: str
    held_out: tuple[str, ...]
    salt: int
    rows: int

    def count(self) -> int:
        return sum(int(copies.sum()) for _, copies in self._copies([]))

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        for batch, copies in self._copies(columns):
            yield from _repeated(batch, copies)

    def _copies(self, columns: Columns) -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64]]]:
        needed = None if columns is None else list(dict.fromkeys([*columns, _WEIGHT, SPLIT, ROW]))
        for batch in read_pieces([self.piece], needed):
            column = batch[_WEIGHT].cast(pa.float64(), safe=False)
            weights = np.where(
                true_flags(pc.is_valid(column)), as_numpy(column, np.float64), np.nan
            )
            weights[true_flags(is_among(batch[SPLIT], self.held_out))] = 1
            for at in np.flatnonzero(~((weights >= 0) & (weights <= MAX_COPIES))).tolist():
                raise ManifestError(
                    f"{self.shown} gives {column[at].as_py()} for a record, but must give 0 to "
                    f"{MAX_COPIES:,}. coalesce(..., 1) stands in for a null."
                )
            chances = (hashed(self.salt, as_numpy(batch[ROW], np.int64)) >> np.uint64(11)) / 2.0**53
            yield batch, weights.astype(np.int64) + (chances < weights % 1)


def _repeated(batch: pa.RecordBatch, copies: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
    """Each record so many times, in batches of bounded size even if one is far the largest."""
    if len(batch) > 1 and batch.nbytes * int(copies.max()) > _BATCH_BYTES:
        half = len(batch) // 2
        yield from _repeated(batch[:half], copies[:half])
        yield from _repeated(batch[half:], copies[half:])
        return
    rows = np.repeat(np.arange(len(batch)), copies)
    numbers = (np.arange(len(rows)) - (np.cumsum(copies) - copies)[rows]) << INPUT_BITS
    step = max(1, len(batch) * _BATCH_BYTES // batch.nbytes)
    for start in range(0, len(rows), step):
        some = take(batch, rows[start : start + step])
        numbered = as_numpy(some[ROW], np.int64) | numbers[start : start + step]
        yield with_column(some, ROW, int_array(numbered))
