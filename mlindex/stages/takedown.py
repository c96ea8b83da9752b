"""Taking documents out of their packs, by a value that `--pack ...,keep=FIELD` kept.

Each piece of a document becomes a record of its value alone, so that it is looked up as any key is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.engine.lookup import Used
from mlindex.engine.pieces import Columns, Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.work import Work
from mlindex.index.arrays import offsets_of, true_flags
from mlindex.index.packs import PackFields, piece_bounds
from mlindex.stages.key_files import LISTED, KeyFiles, flagged
from mlindex.stages.operands import Operand
from mlindex.stages.pack_layout import Packs
from mlindex.stages.packing import Packing
from mlindex.stages.where import Condition


def as_documents(schema: pa.Schema, operand: Operand) -> pa.Schema | None:
    """The schema in which `operand` is one document's value, or None if packs do not keep it."""
    packs = PackFields.of(schema)
    if packs is None or operand.field not in packs.kept:
        return None
    return pa.schema({operand.field: schema.field(operand.field).type.value_type})


def taken_down(
    records: Records,
    operand: Operand,
    lists: Sequence[KeyFiles],
    work: Work,
    title: str,
    listed: bool,
) -> tuple[Records, Used, int]:
    """The packs with only the documents that are in none of `lists`, or that are `listed`.

    Those move up in their packs, and a pack that is left with none is dropped. It also returns the
    keys that were found, and how many pieces were taken out.
    """
    packs = PackFields.of(records.schema)
    assert packs is not None
    packing = replace(Packing.parse(packs.packing), field=packs.tokens)
    records = records.measured(work).rereadable(work)
    counts = work.each(partial(_count_pieces, operand.field), records.pieces)
    values = [
        _KeptValues(piece, operand.field, n)
        for piece, n in zip(records.pieces, counts, strict=True)
    ]
    documents = Records.of(as_documents(records.schema, operand), values)
    marked, used = flagged(documents, operand, lists, work, title)
    gone = list(work.each(partial(_count_unwanted, listed), marked.pieces))
    if not any(gone):
        return records, used, 0
    pieces = [
        _Without(piece, marks, listed, packs, packing) if count else piece
        for piece, marks, count in zip(records.pieces, marked.pieces, gone, strict=True)
    ]
    has_tokens = Condition(Operand(packs.seq_lens, length=True), ">", ("0",))
    left, _ = replace(records, pieces=pieces).sifted([has_tokens], [packs.seq_lens], work, title)
    return left, used, sum(gone)


def _count_pieces(field: str, packs: Piece) -> int:
    return sum(len(batch[field].flatten()) for batch in read_pieces([packs], [field]))


def _count_unwanted(listed: bool, marks: Piece) -> int:
    return sum(int((~flags).sum()) for flags in _wanted(marks, listed))


def _wanted(marks: Piece, listed: bool) -> Iterator[NDArray[np.bool_]]:
    return (true_flags(batch[LISTED]) == listed for batch in read_pieces([marks], [LISTED]))


@dataclass(frozen=True)
class _KeptValues:
    """A record for each of the `rows` pieces in `packs`, with its value of `field`."""

    packs: Piece
    field: str
    rows: int

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        for batch in read_pieces([self.packs], [self.field]):
            yield pa.record_batch({self.field: batch[self.field].flatten()})


@dataclass(frozen=True)
class _Without:
    """`packs` with only the pieces whose `marks` equal `listed`."""

    packs: Piece
    marks: Piece
    listed: bool
    fields: PackFields
    packing: Packing

    @property
    def rows(self) -> int:
        return self.packs.rows

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        seq_lens = self.fields.seq_lens
        columns = None if columns is None else list(dict.fromkeys([*columns, seq_lens]))
        marks, wanted = _wanted(self.marks, self.listed), np.zeros(0, bool)
        for batch in read_pieces([self.packs], columns):
            count = len(batch[seq_lens].flatten())
            while len(wanted) < count:
                wanted = np.concatenate([wanted, next(marks)])
            yield batch if wanted[:count].all() else self._only(batch, wanted[:count])
            wanted = wanted[count:]

    def _only(self, batch: pa.RecordBatch, wanted: NDArray[np.bool_]) -> pa.RecordBatch:
        fields, seq_lens = self.fields, batch[self.fields.seq_lens]
        starts, stops = piece_bounds(seq_lens, fields.length)
        offsets = offsets_of(seq_lens) - offsets_of(seq_lens)[0]
        offsets = np.concatenate([[0], wanted.cumsum()])[offsets]
        layout = Packs(starts[wanted], (stops - starts)[wanted], offsets)
        slots, columns = layout.slots(fields.length), []
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if field.name in fields.lists:
                column = self.packing.filled(self.packing.after_padding(field, column), slots)
            elif field.name in (fields.seq_lens, *fields.kept):
                column = layout.listed(column.flatten().filter(wanted))
            columns.append(column)
        return pa.record_batch(columns, schema=batch.schema)
