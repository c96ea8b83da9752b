"""Indexes as a build's inputs: their records, and what else carries over."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mlindex.builder.known_files import KnownFiles
from mlindex.builder.ledger import Ledger
from mlindex.builder.replay import Update
from mlindex.builder.write import PartitionDraft
from mlindex.engine.records import Records, concatenated
from mlindex.engine.work import Work
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.node import Node, read_checked
from mlindex.index.root import TRAIN
from mlindex.index.statistics import read_statistics
from mlindex.index.tree import TreeReader
from mlindex.inputs import Origin
from mlindex.stages.base import Overwrote
from mlindex.stages.bucket import Bucket
from mlindex.stages.holdout import Holdout, HoldoutRule
from mlindex.stages.keys import read_keys, write_keys
from mlindex.stages.pack import Pack
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.reading import StoredSource
from mlindex.stages.repeat import Repeat
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.splits import Splits
from mlindex.stages.unique import Unique
from mlindex.storage import Location
from mlindex.wording import option

T = TypeVar("T")


class Derived:
    """The stored `sources` that one source is made of, in order, by the `given` stages."""

    def __init__(self, sources: Sequence[StoredSource], given: Pipeline) -> None:
        self.sources, self._given, self._splits_anew = sources, given, given[Splits].is_anew
        self._ledgers = [Ledger.read(one.folder, one.meta) for one in sources]

    def known_files(self, before: KnownFiles, *, may_overlap: bool) -> KnownFiles:
        """The files that the sources were built from. None may be among those read `before`.

        Unless they `may_overlap`, it stops wherever a record could come more often than is meant.
        """
        known = KnownFiles()
        for source, ledger in zip(self.sources, self._ledgers, strict=True):
            own = ledger.known_files() | KnownFiles.of_stored(source)
            shared = known.shared_with(own) or before.shared_with(own)
            if shared and source.meta.rows and not may_overlap:
                raise ManifestError(
                    f"It has records from {shared} already, and so has {source}, so they could "
                    f"come twice. Pass {option('unique', 'FIELD')} to keep each once, or "
                    f"{option('copies', 'add')} if they are other records, or are meant to."
                )
            if self._given.get(Repeat) and ledger.stages.get(Repeat) and not may_overlap:
                raise ManifestError(
                    f"{source} has repeated records already. Pass {option('unique', 'FIELD')} to "
                    f"weigh each anew, or {option('copies', 'add')} to multiply the weights."
                )
            known |= own
        return known

    def records(self, stages: Pipeline) -> tuple[Records, Sequence[Origin]]:
        """The records of every split, in the splits and buckets that `stages` let them keep."""
        parts = [(source, source.records()) for source in self.sources]
        records = concatenated([(str(source), part) for source, part in parts])
        cleared = {} if _keeps_buckets(stages) else {"bucket": ""}
        cleared |= {"split": TRAIN} if self._splits_anew else {}
        origins = [Origin(str(one.folder)) for one, part in parts for _ in part.pieces]
        return replace(records, places=[one._replace(**cleared) for one in records.places]), origins

    def stages(self) -> Pipeline:
        """The given stages, with the splits, buckets and order that carry over."""
        given, splits, bucket = self._given, self._given[Splits], self._given.get(Bucket)
        if not self._splits_anew:
            splits = splits.after(self._splits(given))
        is_exempt = all(ledger.stages[Holdout].shares == () for ledger in self._ledgers)
        holdout = given.get(Holdout) or Holdout(() if is_exempt else None)
        # Buckets are mostly of lengths, which packs do not keep.
        if bucket is None and not given.get(Pack) and (spec := self._bucket_by()):
            bucket = replace(Bucket.load(spec), keep_buckets=True)
        holdout = holdout.following(self._holdout_rules(given, holdout.following(()).rules))
        stages = given.with_stages(splits, holdout, bucket)
        return stages.with_stages(self._shuffle(stages))

    def appended(self, stages: Pipeline) -> Pipeline:
        """The stored `stages` of a source that these are added to, less what they have had."""
        holdout, bucket, splits = stages[Holdout], stages.get(Bucket), stages.get(Splits)
        theirs = self._holdout_rules(stages, ())
        for rule in set(theirs) - set(holdout.rules):
            raise ArgumentError(
                f"The index that is to be appended was split by {rule}, and the source was not, so "
                "a key could end up in two splits. Add that index as a new source, or pool its "
                f"splits with {option('splits', False)}."
            )
        if bucket and str(bucket.bucketing) == self._bucket_by() and not stages.get(Pack):
            bucket = replace(bucket, keep_buckets=True)
        if splits and self._splits(stages).done:
            splits = replace(splits, done=True)
        return stages.with_stages(replace(holdout, done=tuple(theirs)), bucket, splits)

    def attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The sources' attributes, with those `given` in place of theirs."""
        every = [source.meta.attributes for source in self.sources]
        for name in {name for some in every for name in some} - given.keys():
            values = [json.dumps(some.get(name), sort_keys=True) for some in every]
            advice = f"Give them the same with {option('attributes', flag='--attr')}"
            self._agreed(values, f"differ in the attribute {name!r}", advice)
        return {**every[0], **given}

    def bucket_attributes(self) -> dict[str, Mapping[str, Any]]:
        partitions = (p for source in reversed(self.sources) for p in source.meta.partitions)
        return {p.bucket: p.attributes for p in partitions if p.bucket is not None}

    def removals(self, stages: Pipeline) -> Iterator[Update]:
        """What later appends must leave out too."""
        for ledger in self._ledgers:
            for removal in ledger.all_removals(as_built=False):
                if not removal.sources or ledger.part in removal.sources:
                    yield replace(removal, sources=()).renamed(stages.new_names)

    def unique(self, stages: Pipeline, overwrote: Overwrote) -> Unique | None:
        """The `unique` that all the sources had, for later appends."""
        every = list[Unique]()
        for ledger in self._ledgers:
            own = ledger.unique()
            own = own and own.carried(stages.new_names, overwrote, ledger.source.schema)
            if own is None or (every and own.operand != every[0].operand):
                return None
            every.append(own)
        held_out = tuple(keys for own in every for keys in own.held_out)
        training = tuple(keys for own in every for keys in own.training)
        if self._splits_anew or self._given[Holdout].shares:  # Any key may be held out now.
            return Unique(every[0].operand, (*held_out, *training))
        return Unique(every[0].operand, held_out, training)

    def copy_keys(self, new: Ledger) -> None:
        """Copy the lists of keys that `new` has taken over."""
        for ledger in self._ledgers:
            for name in set(ledger.key_files()) & set(new.key_files()):
                write_keys(new.index, read_keys(ledger.index, name))

    def not_yet_applied(self, removals: Iterable[Update]) -> Iterator[Update]:
        """Those of `removals` that some of these sources have not been through."""

        def mark(removal: Update) -> tuple[str, ...]:
            return (removal.writer,) if removal.writer else tuple(removal.stages.key_files())

        each = (ledger.all_removals(as_built=False) for ledger in self._ledgers)
        applied = set.intersection(*(set(map(mark, some)) for some in each))
        return (one for one in removals if mark(one) not in applied)

    def copy(self, partitions: Sequence[PartitionDraft], work: Work) -> bool:
        """Fill `partitions` with the files of the one source, if they are to have just its records.

        It does not if the source lacks the digests or the statistics, which only writing works out.
        """
        (source, *others), ledger = self.sources, self._ledgers[0]
        statistics = read_statistics(source.folder, source.meta)
        stored = {(p.split, p.bucket): p for p in source.meta.partitions}
        sizes = {(p.split, p.bucket): p.new_rows for p in partitions}
        if others or not ledger.digests or sizes != {key: p.rows for key, p in stored.items()}:
            return False
        if any(p.fingerprint not in statistics for p in stored.values()):
            return False
        nodes = TreeReader(source.folder).walk([p.top for p in stored.values()], set[Node]())
        files = {node.path: node.file for node in nodes}
        with work.report.bar(f"Copying {source.meta.name}", len(files), " files") as progress:
            for _ in work.each(partial(_copy, source.folder, work.index), files.items()):
                progress(1)
        for partition in partitions:
            old = stored[partition.split, partition.bucket]
            partition.meta = replace(old, attributes=partition.attributes, unknown=())
            partition.digest = ledger.digests[old.split, old.bucket or ""]
            partition.statistics = partition.new_statistics = statistics[old.fingerprint]
        return True

    def _holdout_rules(self, stages: Pipeline, own: Sequence[HoldoutRule]) -> list[HoldoutRule]:
        """The rules of the splits that carry over, for the fields as `stages` rename them."""
        every = [ledger.holdout_rules() for ledger in self._ledgers]
        if self._splits_anew:
            return []
        if [] in every and all(rules in ([], list(own)) for rules in every):
            return []  # The others get the same rule now, which takes no record twice.
        advice = f"Split them anew with {option('splits', False)} and {option('holdout')}"
        differ = "were split in different ways, so a key could be in two splits"
        rules = self._agreed(every, differ, advice)
        return [
            replace(rule, key=rule.key and rule.key.renamed(stages.new_names)) for rule in rules
        ]

    def _bucket_by(self) -> str | None:
        specs = [source.meta.bucket_by for source in self.sources]
        advice = f"Give them the same with {option('bucket')}"
        return self._agreed(specs, "have different buckets", advice)

    def _splits(self, stages: Pipeline) -> Splits:
        """What the sources' names made of their splits. If they made none, they are judged anew."""
        every = []
        for ledger in self._ledgers:
            stage = ledger.stages[Splits]
            field = ledger.today(stage.field)
            found = "splits" if stage.field else None if stage.found == "unknown" else stage.found
            every.append(
                replace(stage, field=field and field.renamed(stages.new_names), found=found)
            )
        advice = f"Pool them with {option('splits', False)}"
        self._agreed([one.found == "held out" for one in every], "are not both held out", advice)
        return next((replace(one, done=True) for one in every if one.found), every[0])

    def _shuffle(self, stages: Pipeline) -> Shuffle:
        """The order is kept unless partitions are pooled, which would then follow one another."""
        own, (first, *others) = stages[Shuffle], (source.meta for source in self.sources)
        if others:
            return own.after(Shuffle(all(one.shuffle for one in (first, *others)) or None))
        pools = self._splits_anew and len({p.split for p in first.partitions}) > 1
        pools |= not _keeps_buckets(stages) and len({p.bucket for p in first.partitions}) > 1
        keep_order = not (pools or own.choice or own.seed is not None)
        own = own.following(first.shuffle, self._ledgers[0].stages[Shuffle].seed, stages.stages)
        return replace(own, keep_order=keep_order)

    def _agreed(self, values: Sequence[T], differ: str, advice: str) -> T:
        for source, value in zip(self.sources, values, strict=True):
            if value != values[0]:
                raise ArgumentError(
                    f"It is made of {self.sources[0]} and {source}, which {differ}. {advice}, or "
                    "keep them as two sources."
                )
        return values[0]


def _keeps_buckets(stages: Pipeline) -> bool:
    bucket = stages.get(Bucket)
    return bucket is not None and bucket.keep_buckets


def _copy(source: Location, index: Location, file: tuple[str, bytes]) -> None:
    path, name = file
    (index / path).write(read_checked(source / path, name))
