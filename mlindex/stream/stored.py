"""From a run, as its pass counts rows, to the records that the index holds today."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import join
from mlindex.index.lineage import RowMap
from mlindex.index.tree import Span, TreeReader, blocks_of, decode_spans
from mlindex.order.hashing import Ints
from mlindex.stream.partition import Partition
from mlindex.stream.runs import EMPTY, PRESENT, Run

# A run is held if it is this small, or at most a few times as large as the partition's mean says.
SMALL_RUN_BYTES = 4 << 20
_TIMES_THE_MEAN = 4
# The builder cuts a run of large records into many blocks. A few also meet where its tasks did.
_FEW_BLOCKS = 2


class Fetched(NamedTuple):
    """A run's `rows` in today's numbering, and the places in the run of those that were removed.

    There is no `span` if there are no rows, or if they are too large. If they may yet prove too
    large, `limit` is the most that they may decode to.
    """

    rows: range
    removed: Ints | None
    span: Span | None = None
    limit: float | None = None


def fetch_run(
    tree: TreeReader, partition: Partition, row_map: RowMap | None, run: Run, most_bytes: int
) -> Fetched:
    """Read what is left of `run`, unless it is plain that it takes over `most_bytes`."""
    rows, removed = range(run.start, run.stop), None
    if row_map:
        gone = row_map.dropped_within(run.start, run.stop) - run.start
        start = run.start - row_map.dropped_before(run.start)
        rows, removed = range(start, start + len(rows) - len(gone)), gone if len(gone) else None
    if not rows:
        return Fetched(rows, removed)
    blocks, limit = list(tree.blocks(partition.meta.top, rows.start, rows.stop)), None
    if len(blocks) > _FEW_BLOCKS:
        expected = len(rows) * partition.row_bytes
        limit = min(most_bytes, max(SMALL_RUN_BYTES, _TIMES_THE_MEAN * expected))
        if partition.meta.decoded_bytes <= limit:
            limit = None
        elif max(expected, sum(node.length for _, node in blocks)) > limit:
            return Fetched(rows, removed)
    return Fetched(rows, removed, tree.span(blocks, rows.start, rows.stop), limit)


def decode_runs(schema: pa.Schema, runs: Sequence[Fetched]) -> list[pa.RecordBatch | None]:
    """Each run's stored rows, or None if it has none or they are too large to hold."""
    usual = iter(decode_spans(schema, [r.span for r in runs if r.span and r.limit is None]))
    return [
        span and (next(usual) if limit is None else _decoded_within(schema, span, limit))
        for _, _, span, limit in runs
    ]


def holes_of(run: Fetched, *, held: bool) -> Ints | None:
    """The run's holes in stored order."""
    if held and run.removed is None:
        return None
    holes = np.full(len(run.rows), PRESENT) if held else np.arange(run.rows.start, run.rows.stop)
    if run.removed is None:
        return holes
    return np.insert(holes, run.removed - np.arange(len(run.removed)), EMPTY)


def _decoded_within(schema: pa.Schema, span: Span, limit: float) -> pa.RecordBatch | None:
    blocks = []
    for block in blocks_of(schema, span):
        blocks.append(block)
        if (limit := limit - block.get_total_buffer_size()) < 0:
            return None
    return join(blocks).slice(span.skip, span.rows)
