"""`update_index`: a new version with records removed or changed, in which a run keeps its place.

Records keep their order, splits and buckets. A partition that changes is written again in full, so
no file of the new version holds what was removed, and its entry in the lineage tells a sampler how
the old rows are numbered now.
"""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from mlindex.builder.commit import Transaction
from mlindex.builder.fingerprint import Digest
from mlindex.builder.partitions import Partition, Sizes, write_partitions
from mlindex.builder.report import Report
from mlindex.builder.revising import Revising, Revision
from mlindex.builder.running import Running, Work
from mlindex.builder.statistics import statistics_of
from mlindex.builder.stored import stored_pieces
from mlindex.builder.tasks import read_pieces
from mlindex.builder.values import switch
from mlindex.engine.pieces import Piece
from mlindex.errors import ArgumentError, ConflictError, CorruptIndexError
from mlindex.index.drops import DropsWriter
from mlindex.index.index import Index, index_folder
from mlindex.index.root import Change, PartitionMeta, SourceMeta
from mlindex.index.root_file import read_root
from mlindex.index.selection import chosen
from mlindex.index.statistics import Statistics, combined, read_statistics, write_statistics
from mlindex.index.tree_writer import DEFAULT_FANOUT
from mlindex.storage import Location, Pool, StorageOptions
from mlindex.wording import counted, option

_TREES_AT_ONCE = 16
_UNSAFE_TO_REPEAT = {"rename", "compute", "transform"}


def update_index(
    url: str | os.PathLike[str],
    sources: Sequence[str] | None = None,
    *,
    workers: int | None = None,
    engine: str = "local",
    ray_address: str | None = None,
    storage_options: StorageOptions | None = None,
    progress: bool = False,
    **options: Any,
) -> Index:
    """Change the records of the index at `url`, or those of `sources`, and return the new version.

    `options` are the stages `rename`, `join` with `on`, `compute`, `transform`, `where`, `include`,
    `exclude` and `columns`, as for `build_index`. They apply to every split, and later appends
    repeat them. With or without any, a source that lacks statistics gets them.

    States that were saved on earlier versions still load. Those versions keep the removed records
    until `gc_index` collects them. `progress` shows bars and a summary on stderr.
    """
    if isinstance(sources, Mapping) or not isinstance(sources, Iterable | None):
        raise ArgumentError(
            f"sources must be names, not of type {type(sources).__name__}. To add records, call "
            "build_index with append=True."
        )
    revising = Revising(options, storage_options)
    running = Running.of(workers=workers, engine=engine, ray_address=ray_address)
    report = Report(shown=switch("progress", progress))
    folder = index_folder(Location.of(url, storage_options))
    folder.check_writable()
    visible = read_root(folder)
    transaction = Transaction.begin(folder, "update")
    base = transaction.base or visible
    if base.version > visible.version and base.lineage and _UNSAFE_TO_REPEAT & {*revising.options}:
        raise ConflictError(
            f"An earlier update of {folder} was committed as version {base.version}, but readers "
            "could not see it until now. Nothing else was changed, in case this is the same "
            "update. If it is another, run it again."
        )
    by_name = {source.name: source for source in base.all_sources}
    names = list(by_name) if sources is None else chosen("source", sources, list(by_name))
    updates = [_SourceUpdate(folder, by_name[name]) for name in names]
    if not revising.options:
        updates = [update for update in updates if update.unmeasured()]
    if not updates:
        report.close([], f"Nothing to update in {folder}: version {base.version} has statistics.")
        return Index(folder, base)

    with running.work(transaction, report, revising.needs) as work:
        if revising.options:
            _plan(updates, revising, work)
            _check_some_are_left(sum(base.splits.values()), updates, report)
        partitions = [p for update in updates for p in update.rewritten.values() if p.pieces]
        with report.stage("Writing", sum(p.new_rows for p in partitions)) as advance:
            write_partitions(partitions, Sizes(None, None, DEFAULT_FANOUT), work.journal, advance)
        _add_statistics(updates, work)
        lineage = [change for update in updates for change in update.write_lineage()]
        root = transaction.commit([u.finish() for u in updates], work.writer, lineage=lineage)

    lines = [line for update in updates for line in update.summary()]
    outcome = f"Updated {folder}: version {root.version}, "
    outcome += f"{counted(sum(root.splits.values()), 'record')}."
    if any(change.drops for change in lineage):
        lines.append("Earlier versions keep the removed records until `mlindex gc` collects them.")
    report.close(lines, outcome)
    return Index(folder, root)


class _SourceUpdate:
    """One source's way through an update. `rewritten` is keyed by place in `old.partitions`."""

    def __init__(self, folder: Location, old: SourceMeta) -> None:
        self._folder, self.old = folder, old
        self._revision: Revision | None = None
        self.rewritten: dict[int, Partition] = {}
        self._added_statistics = False
        try:
            self._statistics = read_statistics(folder, old)
        except CorruptIndexError:  # They are worked out again, which mends them.
            self._statistics = {}

    @property
    def dropped_rows(self) -> int:
        return sum(self.old.partitions[n].rows - new.new_rows for n, new in self.rewritten.items())

    def plan(self, revision: Revision) -> None:
        self._revision = revision
        for number, old in enumerate(self.old.partitions):
            if revision.changes_values or revision.dropped_rows(old):
                self.rewritten[number] = Partition(
                    revision.schema,
                    old.bucket,
                    old.attributes,
                    revision.pieces(old),
                    None,
                    Digest(),
                    run_rows=old.run_rows,
                    split=old.split,
                )

    def unmeasured(self) -> list[PartitionMeta]:
        """The partitions that stay as they are, and have no statistics."""
        return [
            partition
            for number, partition in enumerate(self.old.partitions)
            if number not in self.rewritten and partition.fingerprint not in self._statistics
        ]

    def add_statistics(self, partition: PartitionMeta, statistics: Statistics) -> None:
        self._statistics[partition.fingerprint] = statistics
        self._added_statistics = True

    def write_lineage(self) -> list[Change]:
        """Once the partitions are written, store the dropped rows and say what has changed."""
        changed = [
            self.old.partitions[number]
            for number, new in self.rewritten.items()
            if new.meta is None or new.meta.fingerprint != self.old.partitions[number].fingerprint
        ]
        with Pool(_TREES_AT_ONCE) as pool:
            return list(pool.in_order(self._write_change, changed))

    def _write_change(self, old: PartitionMeta) -> Change:
        drops = DropsWriter(self._folder, old.rows)
        for rows in self._revision.dropped(old) if self._revision else ():
            drops.add(rows)
        return Change(self.old.name, old.split, old.bucket, old.fingerprint, drops.finish())

    def finish(self) -> SourceMeta:
        """Store the statistics and the ledger, and describe the source."""
        partitions, statistics, digests = [], {}, {}
        for number, old in enumerate(self.old.partitions):
            new = self.rewritten.get(number)
            if new is None:
                partitions.append(old)
                statistics[old.fingerprint] = self._statistics[old.fingerprint]
            elif new.meta is not None:
                partitions.append(new.meta)
                statistics[new.meta.fingerprint] = new.new_statistics
                digests[old.split, old.bucket] = new.digest
        return replace(
            self._revision.finish(digests) if self._revision else self.old,
            partitions=tuple(partitions),
            statistics=write_statistics(self._folder, statistics) if statistics else None,
        )

    def summary(self) -> list[str]:
        notes = list(self._revision.summary()) if self._revision else []
        notes += ["added statistics"] if self._added_statistics else []
        head = f"{self.old.name}: {counted(self.old.rows - self.dropped_rows, 'record')}"
        head += f", after removing {self.dropped_rows:,}" if self.dropped_rows else ""
        return [head, *(f"  {note}" for note in notes)]


def _plan(updates: Sequence[_SourceUpdate], revising: Revising, work: Work) -> None:
    try:
        for update in updates:
            update.plan(revising.run(update.old, work))
    except ArgumentError as error:  # Such as a field that one of the sources lacks.
        if len(updates) > 1:
            flag = option("sources", flag="--source")
            error.args = (f"{error} To update only some sources, name them with {flag}.",)
        raise


def _check_some_are_left(rows: int, updates: Sequence[_SourceUpdate], report: Report) -> None:
    if rows and rows == sum(update.dropped_rows for update in updates):
        raise ArgumentError(
            f"The update would remove all of the index's {counted(rows, 'record')}, so nothing was "
            f"changed. {option('where')} and {option('include')} say which records to keep."
        )
    for update in updates:
        if update.dropped_rows == update.old.rows > 0:
            report.warn(f"Source {update.old.name!r} is empty: the update removed all its records.")


def _add_statistics(updates: Sequence[_SourceUpdate], work: Work) -> None:
    plans = [
        (update, partition, stored_pieces(work.journal.index, update.old.schema, partition))
        for update in updates
        for partition in update.unmeasured()
    ]
    results = work.journal.run(partial(_measure, p) for _, _, pieces in plans for p in pieces)
    with work.report.stage(
        "Measuring", sum(partition.rows for _, partition, _ in plans)
    ) as advance:
        for update, partition, pieces in plans:
            update.add_statistics(
                partition, reduce(combined, itertools.islice(results, len(pieces)))
            )
            advance(partition.rows)


def _measure(piece: Piece) -> Statistics:
    return reduce(combined, map(statistics_of, read_pieces([piece])))
