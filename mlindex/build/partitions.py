"""Writing partitions: their leaves in tasks, and the trees over those in the driver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from mlindex.build.fingerprint import Digest
from mlindex.build.leaves import WriteLeaves, record_bytes, run_rows_for
from mlindex.build.tasks import Journal, grouped
from mlindex.index.root import PartitionMeta
from mlindex.index.tree_writer import TreeWriter
from mlindex.manifests import Piece
from mlindex.storage import Location


@dataclass(frozen=True)
class Layout:
    block_rows: int | None
    leaf_rows: int | None
    fanout: int


@dataclass(eq=False)
class Partition:
    """New records for a partition, and what it holds so far, which `write_partitions` advances."""

    schema: pa.Schema
    bucket: str | None
    attributes: Mapping[str, Any]
    pieces: Sequence[Piece]
    meta: PartitionMeta | None
    digest: Digest

    @property
    def new_rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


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
    for partition, plan in zip(partitions, plans, strict=True):
        old = partition.meta
        tree = TreeWriter(folder, layout.fanout, old.top if old else None)
        decoded, stored = (old.decoded_bytes, old.stored_bytes) if old else (0, 0)
        for _ in plan:
            output = next(outputs)
            streams, nbytes = output.details
            partition.digest += Digest(streams)
            decoded += nbytes
            for node in output.nodes():
                tree.add([node])
                stored += node.length
            progress(output.rows)
        partition.meta = PartitionMeta(
            partition.bucket,
            tree.finish(),
            plan[0].run_rows,
            decoded,
            stored,
            partition.digest.fingerprint(partition.schema),
            partition.attributes,
        )


def _plan(folder: Location, partition: Partition, size: float, layout: Layout) -> list[WriteLeaves]:
    old = partition.meta
    row, run_rows = (
        (old.rows, old.run_rows) if old else (0, layout.block_rows or run_rows_for(size))
    )
    plan = []
    for pieces in grouped(partition.pieces, lambda piece: piece.rows * size):
        plan.append(WriteLeaves(folder, partition.schema, pieces, row, run_rows, layout.leaf_rows))
        row += sum(piece.rows for piece in pieces)
    return plan
