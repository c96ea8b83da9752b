"""A source that is derived without any change has its files copied, and no record is decoded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mlindex.builder.ledger import Ledger
from mlindex.builder.partitions import Partition
from mlindex.builder.running import Work
from mlindex.builder.stored import StoredSource
from mlindex.index.node import Node
from mlindex.index.statistics import read_statistics
from mlindex.index.tree import TreeReader
from mlindex.stages.key_lists import read_checked
from mlindex.storage import Location


def copy_source(source: StoredSource, partitions: Sequence[Partition], work: Work) -> bool:
    """Fill `partitions`, which are to have the records of those of `source`, and say if it did.

    It does not if `source` lacks the digests or the statistics, which only writing works out.
    """
    ledger = Ledger.read(source.folder, source.meta)
    statistics = read_statistics(source.folder, source.meta)
    stored = {(p.split, p.bucket): p for p in source.meta.partitions}
    if ledger is None or any(p.fingerprint not in statistics for p in stored.values()):
        return False
    nodes = TreeReader(source.folder).walk([p.top for p in stored.values()], set[Node]())
    files = {node.path: node.file for node in nodes}
    index = work.journal.index
    tasks = (
        partial(_copy, source.folder / path, name, index / path) for path, name in files.items()
    )
    with work.report.stage(f"Copying {source.meta.name}", len(files), " files") as progress:
        for _ in work.journal.run(tasks):
            progress(1)
    for partition in partitions:
        old = stored[partition.split, partition.bucket]
        partition.meta = replace(old, attributes=partition.attributes, unknown=())
        partition.digest = ledger.digests[old.split, old.bucket or ""]
        partition.statistics = partition.new_statistics = statistics[old.fingerprint]
    return True


def _copy(file: Location, name: bytes, to: Location) -> None:
    to.write(read_checked(file, name))
