"""From stored packs to what a causal model takes: rows of `seq_len`, positions and labels.

Until a batch is cut, its `position_ids` hold the lengths of each pack's pieces.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.index.arrays import (
    Ints,
    bool_array,
    int_array,
    offsets_of,
    take,
    true_flags,
    with_column,
)
from mlindex.index.packs import (
    IGNORED,
    LABELS,
    PackFields,
    labels_name,
    piece_bounds,
    piece_lengths,
    sums,
)
from mlindex.index.records import POSITION_IDS, Record, RecordMaker

_Ints: TypeAlias = NDArray[np.int64]


def as_rows(records: pa.RecordBatch, packs: PackFields, length: int) -> pa.RecordBatch:
    """The packs in rows of `length` tokens, with labels that are right for those rows."""
    if length < packs.length:
        records = _cut(records, packs, length)
    for name in {LABELS, labels_name(packs.tokens)} & {*packs.lists} & {*records.schema.names}:
        records = with_column(records, name, _labels(records, name, packs, length))
    return records


def _cut(records: pa.RecordBatch, packs: PackFields, length: int) -> pa.RecordBatch:
    rows_each, names = packs.length // length, records.schema.names
    starts, stops = piece_bounds(records[POSITION_IDS], packs.length)
    # A piece becomes one for each row that it reaches into. `owners` are the old pieces' numbers.
    counts = (stops - 1) // length - starts // length + 1
    owners = np.repeat(np.arange(len(starts)), counts)
    rows = starts[owners] // length + np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    lengths = np.minimum(stops[owners], (rows + 1) * length)
    lengths -= np.maximum(starts[owners], rows * length)
    firsts = rows.searchsorted(np.arange(len(records) * rows_each + 1))
    offsets = int_array(firsts).cast(pa.int32())
    seq_lens = pa.ListArray.from_arrays(offsets, int_array(lengths).cast(pa.int32()))
    columns = {POSITION_IDS: seq_lens, packs.seq_lens: seq_lens}
    for name in set(names) - set(columns):
        column = records[name]
        if name in packs.kept:
            values = column.flatten().take(int_array(owners))
            columns[name] = pa.ListArray.from_arrays(offsets, values)
        elif name in packs.lists and column.type != pa.null():  # Lent tokens are null.
            columns[name] = pa.FixedSizeListArray.from_arrays(column.flatten(), length)
        else:
            columns[name] = take(column, np.arange(len(records)).repeat(rows_each))
    return pa.RecordBatch.from_arrays([columns[name] for name in names], names)


def _labels(records: pa.RecordBatch, name: str, packs: PackFields, length: int) -> pa.Array:
    """Nothing is predicted in the padding, nor a piece's first token from the piece before it.

    A first label that differs from its token stays: such labels have been shifted, or are classes.
    """
    labels, seq_lens = records[name].flatten(), records[POSITION_IDS]
    if not pa.types.is_integer(labels.type):
        return records[name]
    if pa.types.is_unsigned_integer(labels.type):
        labels = labels.cast(pa.int64())
    ignored = (np.arange(length) >= sums(seq_lens, piece_lengths(seq_lens))[:, None]).ravel()
    starts, _ = piece_bounds(seq_lens, length)
    tokens = records[packs.tokens].flatten() if packs.tokens in records.schema.names else labels
    ignored[starts] = true_flags(pc.equal(take(labels, starts), take(tokens, starts)))
    mended = pc.if_else(bool_array(ignored), int_array([IGNORED]).cast(labels.type)[0], labels)
    return pa.FixedSizeListArray.from_arrays(mended, length)


def positions(seq_lens: pa.Array, length: int) -> Callable[[int, int], _Ints]:
    """For rows from a start to a stop, each token's position in its piece or in the padding."""
    offsets, lengths = offsets_of(seq_lens), piece_lengths(seq_lens)
    offsets = offsets - offsets[0]
    lengths = np.insert(lengths, offsets[1:], length - sums(seq_lens, lengths))
    # Row i now has pieces firsts[i] to firsts[i + 1], and `starts` count in their row.
    firsts = (offsets + np.arange(len(offsets))).tolist()
    narrow = np.min_scalar_type(length)  # It is widened last, so that less memory is touched.
    starts = ((lengths.cumsum() - lengths) % length).astype(narrow)
    places = np.arange(length, dtype=narrow)

    def cut(start: int, stop: int) -> _Ints:
        pieces = slice(firsts[start], firsts[stop])
        found: Ints = starts[pieces].repeat(lengths[pieces]).reshape(stop - start, length)
        np.subtract(places, found, out=found)
        return found.astype(np.int64)

    return cut


def with_positions(records: pa.RecordBatch, length: int) -> pa.RecordBatch:
    """Rows of `length` tokens with their `position_ids`. A length of 0 says that they have none."""
    if not length:
        return records
    values = int_array(positions(records[POSITION_IDS], length)(0, len(records)).ravel())
    return with_column(records, POSITION_IDS, pa.FixedSizeListArray.from_arrays(values, length))


def as_records(maker: RecordMaker, stored: pa.RecordBatch) -> list[Record]:
    """Stored rows as dicts. Packs among them are as a sampler gives them."""
    if maker.packs is None:
        return maker.dicts(stored)
    length = maker.packs.length
    return maker.dicts(
        with_positions(as_rows(maker.shape(stored, []), maker.packs, length), length)
    )
