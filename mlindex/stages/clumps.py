"""Whether the default shuffle may move clumps: records whose media one request can fetch.

That needs neighbours to lie side by side in a file. And since a clump stays together, it needs them
to be no more alike than any two records, or the order would train a worse model.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.work import Work
from mlindex.index.arrays import as_numpy, bool_array, filtered, join, true_flags
from mlindex.index.records import ROW
from mlindex.order.hashing import hashed
from mlindex.storage.ranges import MARK
from mlindex.storage.reader import CLUMP_RECORDS, GAP_BYTES

_MOST_BITS = CLUMP_RECORDS.bit_length() - 1
_CLUMP_BYTES = 2 << 20  # A clump has about so much media at most.
_CONTIGUOUS = 0.75  # The share of neighbours that must lie side by side.
_ALIKE = 0.1  # By so much more often than random pairs, neighbours must not share a value.
_SAMPLE_ROWS = 4096
_PLACE_FIELDS = ("path", "key", "archive")
_RANGE = rf"^(?P<url>.+){MARK}(?P<first>\d{{1,18}})-(?P<last>\d{{1,18}})(?:&[^/]*)?$"


@dataclass
class _Neighbours:
    """Of a piece: its pairs of neighbours, and how many are `contiguous`, or `equal` in a field."""

    pairs: int
    contiguous: int
    media_bytes: int
    equal: Counter[str]
    sample: list[pa.RecordBatch]


def clump_bits(records: Records, work: Work) -> int:
    """Clumps of 2^bits of these placed records may be moved. With 0 bits, there are none."""
    found = records.by_place()
    (media,) = work.each(_fields_of_ranges, [next(iter(found.values()))[0]])
    if not media:
        return 0
    fields = [one.name for one in records.fields if one.name not in (*media, *_PLACE_FIELDS)]
    pairs = contiguous = media_bytes = 0
    excess = Counter[str]()
    for pieces in found.values():
        rate = _SAMPLE_ROWS / sum(piece.rows for piece in pieces)
        counts = list(work.each(partial(_neighbours, media, fields, rate), pieces))
        own_pairs = sum(one.pairs for one in counts)
        pairs, contiguous = pairs + own_pairs, contiguous + sum(one.contiguous for one in counts)
        media_bytes += sum(one.media_bytes for one in counts)
        sample = join([batch for one in counts for batch in one.sample])
        order = np.argsort(hashed(1, as_numpy(sample[ROW], np.int64)))
        for name, equal in _equal_neighbours(sample.take(order).drop_columns(ROW)).items():
            excess[name] -= round(own_pairs * equal / max(1, len(sample) - 1))
        for one in counts:
            excess.update(one.equal)
    if contiguous < _CONTIGUOUS * pairs or max(excess.values(), default=0) >= _ALIKE * pairs:
        return 0
    return min(
        _MOST_BITS, max(0, round(np.log2(_CLUMP_BYTES * records.rows / max(1, media_bytes))))
    )


def _fields_of_ranges(piece: Piece) -> list[str]:
    """The fields in which some of the first records have a range path."""
    head = next(read_pieces([piece]))[:64]
    texts = (one.name for one in head.schema if pa.types.is_string(one.type))
    return [n for n in texts if pc.extract_regex(head[n], _RANGE).null_count < len(head)]


def _neighbours(
    media: Sequence[str], fields: Sequence[str], rate: float, piece: Piece
) -> _Neighbours:
    found = _Neighbours(0, 0, 0, Counter(), [])
    for batch in read_pieces([piece]):
        parts = [pc.extract_regex(batch[name], _RANGE).flatten() for name in media]
        url = pc.coalesce(*(part[0] for part in parts))
        first, last = (
            as_numpy(
                pc.fill_null(pick(*(part[at].cast(pa.int64()) for part in parts)), 0), np.int64
            )
            for at, pick in ((1, pc.min_element_wise), (2, pc.max_element_wise))
        )
        gaps = first[1:] - last[:-1]
        is_near = true_flags(pc.equal(url[1:], url[:-1])) & (gaps > 0) & (gaps <= GAP_BYTES)
        found.pairs += len(batch) - 1
        found.contiguous += int(np.count_nonzero(is_near))
        found.media_bytes += int((last - first).sum())
        found.equal.update(_equal_neighbours(batch.select(fields)))
        chosen = hashed(0, as_numpy(batch[ROW], np.int64)) / 2.0**64 < rate
        found.sample.append(filtered(batch.select([*fields, ROW]), bool_array(chosen)))
    return found


def _equal_neighbours(batch: pa.RecordBatch) -> dict[str, int]:
    """For each field, and each member of one, how many records have the value of the one before."""
    table = pa.table(batch)
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    counts = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
            values = column.to_pylist()
            counts[name] = sum(a == b for a, b in zip(values[1:], values, strict=False))
        elif len(column) > 1 and not pa.types.is_null(column.type):
            column = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
            counts[name] = pc.sum(pc.equal(column[1:], column[:-1])).as_py() or 0
    return counts
