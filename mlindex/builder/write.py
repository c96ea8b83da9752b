"""Writing partitions: their leaves in tasks, and the trees over those in the driver."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mlindex.builder.leaves import (
    LeafFacts,
    WriteLeaves,
    block_rows_for,
    corrected_run_rows,
    run_rows_for,
)
from mlindex.engine import tasks
from mlindex.engine.pieces import Piece
from mlindex.engine.records import record_bytes
from mlindex.engine.steps import Chain
from mlindex.engine.tasks import Output, grouped
from mlindex.engine.work import Work
from mlindex.index.fingerprint import Digest
from mlindex.index.root import TRAIN, PartitionMeta
from mlindex.index.statistics import Statistics, combined, decode_statistics, write_statistics
from mlindex.index.tree import TreeWriter
from mlindex.storage import Location, Pool

_ENOUGH_TASKS = 32
_TREES_AT_ONCE = 16  # With a thousand buckets, the requests for their branches add up.


@dataclass(frozen=True)
class Sizes:
    """How many records go in a block and in a leaf (None: by their size), and a tree's fanout."""

    block_rows: int | None
    leaf_rows: int | None
    fanout: int


@dataclass(eq=False)
class PartitionDraft:
    """A partition's new records.

    `meta`, `digest` and `statistics` are of its old records until it is written, and then of all.
    `statistics` stays None if the old records have none. `run_rows` fixes the length of a run for
    a partition that is written afresh, where the first `old_rows` of `pieces` may not be new.
    """

    schema: pa.Schema
    bucket: str | None
    attributes: Mapping[str, Any]
    pieces: Sequence[Piece]
    meta: PartitionMeta | None
    digest: Digest
    statistics: Statistics | None = None
    run_rows: int | None = None
    split: str = TRAIN
    old_rows: int = 0

    def __post_init__(self) -> None:
        self.new_statistics: Statistics = {}
        self._decoded_bytes = self.meta.decoded_bytes if self.meta else 0
        self._stored_bytes = self.meta.stored_bytes if self.meta else 0

    @property
    def new_rows(self) -> int:
        return sum(piece.rows for piece in self.pieces) - self.old_rows

    def add(self, output: Output[LeafFacts], tree: TreeWriter) -> None:
        digest, statistics = output.result
        self.new_statistics = combined(self.new_statistics, decode_statistics(statistics))
        self.digest += digest
        for node, decoded_bytes in output.blocks:
            tree.add([node])
            self._decoded_bytes += decoded_bytes
            self._stored_bytes += node.length

    def fixed_run_rows(self, sizes: Sizes) -> int | None:
        """The length of a run, unless it is to follow from the size of the records."""
        return self.meta.run_rows if self.meta else self.run_rows or sizes.block_rows

    def finish(self, tree: TreeWriter, run_rows: int) -> None:
        if self.meta is None or self.statistics is not None:
            self.statistics = combined(self.statistics or {}, self.new_statistics)
        self.meta = PartitionMeta(
            self.bucket,
            tree.finish(),
            run_rows,
            self._decoded_bytes,
            self._stored_bytes,
            self.digest.fingerprint(self.schema),
            self.attributes,
            split=self.split,
        )


def write_partitions(partitions: Sequence[PartitionDraft], sizes: Sizes, work: Work) -> None:
    folder = work.index
    means = list(
        work.each(record_bytes, (Chain(p.pieces).only(p.schema.names) for p in partitions))
    )
    measured = list(zip(partitions, means, strict=True))
    each = _task_bytes(sum(piece.rows * mean for p, mean in measured for piece in p.pieces))
    plans = [_plan(folder, p, mean, sizes, each) for p, mean in measured]
    # One stream of tasks for all partitions, so that small ones do not leave cores idle.
    outputs = work.outputs([task for plan in plans for task in plan], "Writing")
    with Pool(_TREES_AT_ONCE) as pool:
        finishing = []
        for partition, mean, plan in zip(partitions, means, plans, strict=True):
            tree = TreeWriter(folder, sizes.fanout, partition.meta.top if partition.meta else None)
            for output in itertools.islice(outputs, len(plan)):
                partition.add(output, tree)
            run_rows = partition.fixed_run_rows(sizes) or corrected_run_rows(
                run_rows_for(mean, len(partition.schema)),
                partition.digest.nbytes / (partition.old_rows + partition.new_rows),
                len(partition.schema),
            )
            finishing.append(pool.submit(partition.finish, tree, run_rows))
        outputs.close()  # Which ends the progress bar.
        for future in finishing:
            future.result()


def store_statistics(folder: Location, partitions: Iterable[PartitionDraft]) -> bytes | None:
    """Write the statistics of a source's partitions, old and new, and return the file's ID."""
    known = {p.meta.fingerprint: p.statistics for p in partitions if p.meta and p.statistics}
    return write_statistics(folder, known) if known else None


def _task_bytes(total: float) -> float:
    """These tasks stream their records, so they can take more, and their leaves are the larger.

    A small build gets smaller ones, or cores would stand idle while the last are finished.
    """
    return min(max(total / _ENOUGH_TASKS, tasks.TASK_BYTES / 4), 1.5 * tasks.TASK_BYTES)


def _plan(
    folder: Location, partition: PartitionDraft, mean: float, sizes: Sizes, task_bytes: float
) -> list[WriteLeaves]:
    """The tasks for a partition whose first records have `mean` bytes each."""
    row = partition.meta.rows if partition.meta else 0
    run_rows = partition.fixed_run_rows(sizes) or run_rows_for(mean, len(partition.schema))
    schema, plan = partition.schema, []
    rows = run_rows if sizes.block_rows else block_rows_for(run_rows, mean, len(schema))
    for pieces in grouped(partition.pieces, lambda piece: piece.rows * mean, task_bytes):
        plan.append(WriteLeaves(folder, schema, pieces, row, rows, sizes.leaf_rows))
        row += sum(piece.rows for piece in pieces)
    return plan
