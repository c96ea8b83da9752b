"""Writing partitions: their leaves in tasks, and the trees over those in the driver."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from mlindex.builder.fingerprint import Digest
from mlindex.builder.leaves import WriteLeaves, record_bytes, run_rows_for
from mlindex.builder.tasks import Journal, Output, grouped
from mlindex.index.root import PartitionMeta
from mlindex.index.tree_writer import TreeWriter
from mlindex.manifests import Piece
from mlindex.storage import Location, Pool

_TREES_AT_ONCE = 16  # With a thousand buckets, the requests for their branches add up.


@dataclass(frozen=True)
class Layout:
    block_rows: int | None
    leaf_rows: int | None
    fanout: int


@dataclass(eq=False)
class Partition:
    """A partition's new records. `meta` and `digest` are of its old ones, until it is written."""

    schema: pa.Schema
    bucket: str | None
    attributes: Mapping[str, Any]
    pieces: Sequence[Piece]
    meta: PartitionMeta | None
    digest: Digest

    def __post_init__(self) -> None:
        self._decoded_bytes = self.meta.decoded_bytes if self.meta else 0
        self._stored_bytes = self.meta.stored_bytes if self.meta else 0

    @property
    def new_rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def add(self, output: Output, tree: TreeWriter) -> None:
        streams, decoded_bytes = output.details
        self.digest += Digest(streams)
        self._decoded_bytes += decoded_bytes
        for node in output.nodes():
            tree.add([node])
            self._stored_bytes += node.length

    def finish(self, tree: TreeWriter, run_rows: int) -> None:
        self.meta = PartitionMeta(
            self.bucket,
            tree.finish(),
            run_rows,
            self._decoded_bytes,
            self._stored_bytes,
            self.digest.fingerprint(self.schema),
            self.attributes,
        )


def write_partitions(
    partitions: Sequence[Partition],
    layout: Layout,
    journal: Journal,
    progress: Callable[[int], None],
) -> None:
    folder = journal.index
    sizes = journal.run(partial(record_bytes, p.pieces, p.schema.names) for p in partitions)
    plans = [_plan(folder, p, size, layout) for p, size in zip(partitions, sizes, strict=True)]
    # One stream of tasks for all partitions, so that small ones do not leave cores idle.
    outputs = journal.outputs(task for plan in plans for task in plan)
    with Pool(_TREES_AT_ONCE) as pool:
        finishing = []
        for partition, plan in zip(partitions, plans, strict=True):
            tree = TreeWriter(folder, layout.fanout, partition.meta.top if partition.meta else None)
            for output in itertools.islice(outputs, len(plan)):
                partition.add(output, tree)
                progress(output.rows)
            finishing.append(pool.submit(partition.finish, tree, plan[0].run_rows))
        for future in finishing:
            future.result()


def _plan(folder: Location, partition: Partition, size: float, layout: Layout) -> list[WriteLeaves]:
    old = partition.meta
    row, run_rows = (
        (old.rows, old.run_rows) if old else (0, layout.block_rows or run_rows_for(size))
    )
    plan = []
    # These tasks stream their records, so they can take more, and their leaves are the larger.
    for pieces in grouped(partition.pieces, lambda piece: piece.rows * size / 1.5):
        plan.append(WriteLeaves(folder, partition.schema, pieces, row, run_rows, layout.leaf_rows))
        row += sum(piece.rows for piece in pieces)
    return plan
