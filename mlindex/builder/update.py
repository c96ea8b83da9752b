"""`update_index`: a new version with records removed or changed, in which a run keeps its place.

Records keep their order, splits and buckets. A partition that changes is written again in full, so
no file of the new version holds what was removed, and its entry in the lineage tells a sampler how
the old rows are numbered now.
"""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlindex.builder.commit import Transaction
from mlindex.builder.ledger import Ledger
from mlindex.builder.plan import named_errors
from mlindex.builder.replay import Update
from mlindex.builder.statistics import statistics_of
from mlindex.builder.targets import Target, check_attributes
from mlindex.builder.write import PartitionDraft, Sizes, write_partitions
from mlindex.engine.pieces import BATCH_ROWS, Piece, read_pieces
from mlindex.engine.report import Report
from mlindex.engine.work import Engine, Work
from mlindex.errors import ArgumentError, ConflictError, CorruptIndexError, unknown
from mlindex.index.arrays import as_numpy
from mlindex.index.index import Index, index_folder
from mlindex.index.lineage import DropsWriter
from mlindex.index.records import ROW
from mlindex.index.root import Change, PartitionMeta, Root, SourceMeta, read_root
from mlindex.index.selection import chosen
from mlindex.index.statistics import Statistics, combined, read_statistics
from mlindex.index.tree import DEFAULT_FANOUT
from mlindex.stages.base import Context
from mlindex.stages.join import Join
from mlindex.stages.key_lists import Exclude, KeyList, Unmatched
from mlindex.stages.options import switch, texts
from mlindex.stages.pipeline import UPDATE_FLAGS, Pipeline
from mlindex.stages.reading import StoredSource, place_of, stored_pieces
from mlindex.storage import Location, Pool, StorageOptions
from mlindex.wording import counted, option

_TREES_AT_ONCE = 16


def update_index(
    url: str | os.PathLike[str],
    sources: Sequence[str] | None = None,
    *,
    split: str | Sequence[str] | None = None,
    allow_unmatched: bool = False,
    workers: int | None = None,
    engine: str = "local",
    ray_address: str | None = None,
    storage_options: StorageOptions | None = None,
    progress: bool = False,
    **options: Any,
) -> Index:
    """Change the records of the index at `url`, or those of `sources`, and return the new version.

    `options` are the stages `rename`, `join` with `on`, `compute`, `transform`, `where`, `include`,
    `exclude`, `unique` and `columns`, as for `build_index`. They apply to every split, or to those
    in `split`, and later appends repeat them. With or without any, a source that lacks statistics
    gets them. Unless `allow_unmatched`, it raises if `where` would drop a record only for want of a
    joined value, and if no key of a list to exclude is found, once that list is stored.

    States that were saved on earlier versions still load. Those versions keep the removed records
    until `gc_index` collects them. `progress` shows bars and a summary on stderr.
    """
    if isinstance(sources, Mapping) or not isinstance(sources, Iterable | None):
        raise ArgumentError(
            f"sources must be names, not of type {type(sources).__name__}. To add records, call "
            "build_index with append=True."
        )
    for name in options.keys() - UPDATE_FLAGS.keys():
        raise unknown("option of an update:", name, UPDATE_FLAGS)
    stages = Pipeline.parse({name: value for name, value in options.items() if value is not None})
    runner = Engine.of(engine, workers, ray_address)
    report = Report(shown=switch("progress", progress))
    folder = index_folder(Location.of(url, storage_options))
    folder.check_writable()
    visible = read_root(folder)
    transaction = Transaction.begin(folder, "update")
    base = transaction.base or visible
    if base.version > visible.version and base.lineage and not all(s.idempotent for s in stages):
        raise ConflictError(
            f"An earlier update of {folder} was committed as version {base.version}, but readers "
            "could not see it until now. Nothing else was changed, in case this is the same "
            "update. If it is another, run it again."
        )
    by_name = {source.name: source for source in base.all_sources}
    names = list(by_name) if sources is None else chosen("source", sources, list(by_name))
    splits = tuple(texts("split", () if split is None else split))
    for name in splits:
        base.for_split(name)
    allowed = switch("allow_unmatched", allow_unmatched)
    updates = [_SourceUpdate(folder, by_name[name], stages, allowed) for name in names]
    if not stages:
        updates = [update for update in updates if update.unmeasured()]
    if not updates:
        report.close([], f"Nothing to update in {folder}: version {base.version} has statistics.")
        return Index(folder, base)

    needs, unmatched = stages.needs(storage_options), []
    with transaction.writing() as scratch, runner.work(folder, scratch, report, needs) as work:
        if stages:
            _plan(updates, Update(work.writer, stages, splits), work, storage_options)
            _check_what_is_left(base, updates, splits)
            _check_emptied(updates, bool(stages.get(Join)) and sources is None, report)
            unmatched = [] if allowed else list(_unmatched(updates))
        _add_statistics(updates, work)
        partitions = [p for update in updates for p in update.target.partitions if p.pieces]
        write_partitions(partitions, Sizes(None, None, DEFAULT_FANOUT), work)
        lineage = [change for update in updates for change in update.write_lineage()]
        made = [update.target.finish() for update in updates]
        root = transaction.commit(made, work.writer, lineage=lineage)

    lines = [line for update in updates for line in update.summary()]
    outcome = f"Updated {folder}: version {root.version}, "
    outcome += f"{counted(sum(root.splits.values()), 'record')}."
    if any(change.drops for change in lineage):
        lines.append("Earlier versions keep the removed records until `mlindex gc` collects them.")
    failures = list(_judged(unmatched, report))
    report.close(lines, outcome)
    if failures:
        raise ArgumentError(
            f"{failures[0]} The update is committed as version {root.version}, and later appends "
            f"apply the list. If that is all it is for, pass {option('allow_unmatched', True)}."
        )
    return Index(folder, root)


class _SourceUpdate:
    """One source's way through an update. Without `stages`, its ledger stays as it is."""

    def __init__(
        self, folder: Location, old: SourceMeta, stages: Pipeline, allow_unmatched: bool
    ) -> None:
        self.old, self.notes = old, list[str]()
        self._awaits_joins = bool(stages.get(Join)) and not allow_unmatched
        self.dropped = Counter[str]()  # The records that it removes, by split.
        with named_errors(old.name):
            self.ledger = Ledger.read(folder, old) if stages else Ledger.blank(folder, old)
        try:
            self.target = Target(self.ledger, read_statistics(folder, old))
        except CorruptIndexError:  # They are worked out again, which mends them.
            self.target = Target(self.ledger, {})

    def plan(self, update: Update, work: Work, storage_options: StorageOptions | None) -> None:
        old, ledger, new_names = self.old, self.ledger, update.stages.new_names
        self.context = context = Context(
            old.name,
            work,
            "update",
            storage_options,
            awaiting_joins=[(0, old.name)] if self._awaits_joins else [],
            read_fields=[new_names.get(name, name) for name in old.schema.names],
            protected=[rule.key.renamed(new_names) for rule in ledger.holdout_rules() if rule.key],
            notes=self.notes,
            holdouts=set(old.holdouts),
        )
        update.stages.check(old.schema, context)
        records = update.apply(StoredSource(work.index, old).records().numbered(), context)
        records = records.rereadable(work)
        check_attributes([old.attributes, *(p.attributes for p in old.partitions)], records.fields)
        stages = Pipeline.of(context.stages.values())
        update = replace(update, stages=stages, overwrote=context.overwrote)
        new = replace(old, schema=records.fields, recipe=(*old.recipe, str(update)))
        self.target.ledger = replace(ledger, source=new, updates=[*ledger.updates, update])
        found = records.by_place()
        for number, partition in enumerate(old.partitions):
            pieces = found.get(place_of(partition), [])
            changes = context.changes_values and update.covers(place_of(partition))
            drops = partition.rows - sum(piece.rows for piece in pieces)
            self.dropped[partition.split] += drops
            if changes or drops or new.schema != old.schema:
                self.target.rewrite(number, pieces)

    def unmeasured(self) -> list[tuple[PartitionDraft, PartitionMeta]]:
        """The partitions that stay as they are, and have no statistics."""
        return [(p, p.meta) for p in self.target.partitions if p.meta and p.statistics is None]

    def write_lineage(self) -> list[Change]:
        """Once the partitions are written, store the dropped rows and say what has changed."""
        with Pool(_TREES_AT_ONCE) as pool:
            return list(filter(None, pool.in_order(self._change, range(len(self.old.partitions)))))

    def _change(self, number: int) -> Change | None:
        old, new = self.old.partitions[number], self.target.partitions[number]
        if new.meta and new.meta.fingerprint == old.fingerprint:
            return None
        drops = DropsWriter(self.ledger.index, old.rows)
        if new.new_rows < old.rows:
            first = sum(partition.rows for partition in self.old.partitions[:number])
            for rows in _missing_rows(new.pieces, first, first + old.rows):
                drops.add(rows - first)
        return Change(self.old.name, old.split, old.bucket, old.fingerprint, drops.finish())

    def summary(self) -> list[str]:
        head = f"{self.old.name}: {counted(self.old.rows - self.dropped.total(), 'record')}"
        head += f", after removing {self.dropped.total():,}" if self.dropped.total() else ""
        return [head, *(f"  {note}" for note in self.notes)]


def _missing_rows(pieces: Sequence[Piece], start: int, stop: int) -> Iterator[NDArray[np.int64]]:
    """The numbers from `start` to `stop` that no record has as its ROW, in batches."""
    batches = (as_numpy(batch[ROW], np.int64) for batch in read_pieces(pieces, [ROW]))
    for kept in itertools.chain(batches, [np.array([stop])]):
        for first in range(start, int(kept[-1]), BATCH_ROWS):
            rows = np.arange(first, min(first + BATCH_ROWS, kept[-1]))
            if len(missing := rows[kept[np.searchsorted(kept, rows)] != rows]):
                yield missing
        start = int(kept[-1]) + 1


def _plan(
    updates: Sequence[_SourceUpdate], update: Update, work: Work, storage: StorageOptions | None
) -> None:
    try:
        for one in updates:
            with named_errors(one.old.name):
                one.plan(update, work, storage)
    except ArgumentError as error:  # Such as a field that one of the sources lacks.
        if len(updates) > 1:
            flag = option("sources", flag="--source")
            error.args = (f"{error} To update only some sources, name them with {flag}.",)
        raise


def _check_what_is_left(
    root: Root, updates: Sequence[_SourceUpdate], splits: Sequence[str]
) -> None:
    rows = sum(root.splits.values())
    if rows and rows == sum(update.dropped.total() for update in updates):
        raise ArgumentError(
            f"The update would remove all of the index's {counted(rows, 'record')}, so nothing was "
            f"changed. {option('where')} and {option('include')} say which records to keep."
        )
    emptied, dropped = dict[str, str](), Counter[str]()
    for update in updates:
        had = Counter[str]()
        for partition in update.old.partitions:
            had[partition.split] += partition.rows
        dropped += update.dropped
        if update.dropped != had:
            lost = (name for name in had if update.dropped[name] == had[name])
            emptied |= dict.fromkeys(lost, f" of {update.old.name!r}")
    emptied |= {name: "" for name, had in root.splits.items() if had and dropped[name] == had}
    for name, where in emptied.items() if not splits else ():
        others = [one for one in root.splits if one not in emptied]
        raise ArgumentError(
            f"The update would empty the split {name!r}{where}, so nothing was changed. To leave "
            f"that split alone, pass {option('split', others)}. To empty it, pass "
            f"{option('split', list(root.splits))}."
        )


def _check_emptied(updates: Sequence[_SourceUpdate], asks: bool, report: Report) -> None:
    """A join's file may well have been meant for some of the sources only, so that `asks`."""
    for old in (one.old for one in updates if one.dropped.total() == one.old.rows > 0):
        if asks:
            raise ArgumentError(
                f"The update would remove all records of {old.name!r}, so nothing was changed. "
                f"Name the sources that it is meant for with {option('sources', flag='--source')}."
            )
        report.warn(f"Source {old.name!r} is empty: the update removed all its records.")


def _unmatched(updates: Sequence[_SourceUpdate]) -> Iterator[tuple[KeyList, Unmatched]]:
    """For each list to exclude, the keys that no source has, and that were not excluded before."""
    searches, earlier = defaultdict(list), defaultdict(dict)  # type: ignore[var-annotated]
    for update in updates:
        # A list is hashed in two ways if its field has numbers in one source, and text in another.
        for listed, used in update.context.used:
            searches[listed.operand, listed.stored.digest].append((listed, used))
        for removal in update.ledger.all_removals(as_built=False):
            for old in removal.stages[Exclude].items:
                earlier[old.operand][repr(old.stored)] = old.stored
    found = defaultdict(list)
    for (operand, _), same in searches.items():
        (listed, *_), used = zip(*same, strict=True)
        left = listed.unmatched(used, [*earlier[operand].values()], updates[0].context)
        found[operand].append((listed, left))
    return (min(both, key=lambda one: one[1].keys) for both in found.values())


def _judged(unmatched: Iterable[tuple[KeyList, Unmatched]], report: Report) -> Iterator[str]:
    """Warn of the lists that matched in part, and give a message for each that matched nothing."""
    for listed, (count, examples) in unmatched:
        entries = listed.stored.entries if listed.stored else 0
        message = (
            f"{option('exclude')} {listed}: no record has {count:,} of its "
            f"{counted(entries, 'key')}, such as {', '.join(f'{one!r:.200}' for one in examples)}."
        )
        if 0 < count < entries:
            report.warn(message)
        elif count:
            yield message


def _add_statistics(updates: Sequence[_SourceUpdate], work: Work) -> None:
    plans = []
    for update in (one for one in updates if one.unmeasured()):
        update.notes.append("added statistics")
        plans += [(p, stored_pieces(work.index, p.schema, old)) for p, old in update.unmeasured()]
    pieces = [piece for _, some in plans for piece in some]
    results = work.each(_measure, pieces)
    with work.report.bar("Measuring", sum(piece.rows for piece in pieces)) as advance:
        for partition, some in plans:
            partition.statistics = reduce(combined, itertools.islice(results, len(some)))
            advance(sum(piece.rows for piece in some))


def _measure(piece: Piece) -> Statistics:
    return reduce(combined, map(statistics_of, read_pieces([piece])))
