"""Runs: which one lies at each place of a pass, and what the index holds of it today."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.index.arrays import join
from mlindex.index.lineage import RowMap
from mlindex.index.tree import Span, TreeReader, blocks_of, decode_spans
from mlindex.order.hashing import Ints
from mlindex.order.lanes import divide
from mlindex.order.passes import PassOrder
from mlindex.stream.partition import Partition

# What an array of *holes* says about each slot. Any other value is a row of the partition: the
# slot's record is in a run too large to hold, and has yet to be read from that row.
PRESENT = -1  # The slot's record is at hand.
EMPTY = -2  # An update removed it.

# A run is held if it is this small, or at most a few times as large as the partition's mean says.
SMALL_RUN_BYTES = 4 << 20
_TIMES_THE_MEAN = 4
# The builder cuts a run of large records into many blocks. A few also meet where its tasks did.
_FEW_BLOCKS = 2
_RUNS_AHEAD = 4


class Run(NamedTuple):
    """Rows `start` to `stop`, in the order that pass `pass_number` has them, or else as stored.

    A partition that is permuted whole is one such run, as stored. If an update has removed rows
    since the pass began, `fingerprint` is that of the version which `start` and `stop` count in.
    """

    start: int
    stop: int
    pass_number: int | None
    fingerprint: str | None


class RunFinder:
    """Finds one partition's runs.

    A permutation costs about as much for one place as for a thousand. So the runs that follow in
    each lane are worked out too, and kept.
    """

    def __init__(self) -> None:
        self._scope: tuple[PassOrder, int] | None = None
        self._known: dict[int, Run] = {}

    def find(
        self, order: PassOrder, first_pass: int, places: Ints, fingerprint: str | None
    ) -> list[Run]:
        """`places` count runs, from the start of `first_pass` and on through later passes."""
        wanted = places.tolist()
        if self._scope != (order, first_pass) or not all(map(self._known.__contains__, wanted)):
            near = (places[:, None] + np.arange(_RUNS_AHEAD + 1)).ravel()
            passes, run_places = divide(near, order.run_count)
            passes += first_pass
            starts = order.runs(passes, run_places) * order.run_rows
            stops = np.minimum(starts + order.run_rows, order.rows)
            numbers = itertools.repeat(None) if order.key is None else passes.tolist()
            runs = map(Run, starts.tolist(), stops.tolist(), numbers, itertools.repeat(fingerprint))
            self._scope = order, first_pass
            self._known = dict(zip(near.tolist(), runs, strict=True))
        return [self._known[place] for place in wanted]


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


def holes_of(run: Fetched, *, held: bool) -> Ints:
    """The run's holes in stored order."""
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
