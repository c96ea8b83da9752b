"""Indexes as a build's inputs: their records, and what else carries over."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

from mlindex.builder.known_files import STORED, KnownFiles
from mlindex.builder.ledger import Ledger
from mlindex.builder.replay import Update
from mlindex.builder.write import PartitionDraft
from mlindex.engine.records import Records, concatenated
from mlindex.engine.work import Work
from mlindex.errors import ArgumentError
from mlindex.index.node import Node, read_checked
from mlindex.index.root import TRAIN, key_list_path
from mlindex.index.statistics import read_statistics
from mlindex.index.tree import TreeReader
from mlindex.inputs import Input, Origin
from mlindex.stages.base import Overwrote
from mlindex.stages.bucket import Bucket
from mlindex.stages.holdout import Holdout, HoldoutRule
from mlindex.stages.pack import Pack
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.reading import StoredSource
from mlindex.stages.rename import Rename
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.splits import Splits
from mlindex.stages.unique import Unique
from mlindex.storage import Location
from mlindex.wording import option


class Derived:
    """The stored sources that one new source is made of, in order."""

    def __init__(self, sources: Sequence[StoredSource]) -> None:
        self.sources = sources

    @cached_property
    def _ledgers(self) -> list[Ledger]:
        return [Ledger.read(one.folder, one.meta) or Ledger.blank(one.meta) for one in self.sources]

    @property
    def inputs(self) -> list[Input]:
        return [replace(source.input, data=STORED) for source in self.sources]

    def among(self, inputs: Iterable[Input]) -> "Derived":
        names = {one.name for one in inputs}
        return Derived([source for source in self.sources if source.input.name in names])

    def records(self, stages: Pipeline, given: Pipeline) -> tuple[Records, Sequence[Origin]]:
        """The records of every split, in the splits and buckets that `stages` let them keep."""
        parts = [(str(one), one.records()) for one in self.sources]
        records, bucket = concatenated(parts), stages.get(Bucket)
        cleared = {} if bucket and bucket.keep_buckets else {"bucket": ""}
        cleared |= {"split": TRAIN} if _splits_anew(given) else {}
        origins = [
            Origin(str(source.folder))
            for source, (_, part) in zip(self.sources, parts, strict=True)
            for _ in part.pieces
        ]
        return replace(records, places=[one._replace(**cleared) for one in records.places]), origins

    def stages(self, given: Pipeline) -> Pipeline:
        """The `given` stages, with the splits, buckets and order that carry over."""
        splits, bucket = given.get(Splits) or Splits(), given.get(Bucket)
        if not _splits_anew(given):
            splits = splits.after(self._splits(given))
        holdout = given.get(Holdout) or self._holdout_exemption()
        # Buckets are mostly of lengths, which packs do not keep.
        if bucket is None and not given.get(Pack) and (spec := self.bucket_by()):
            bucket = replace(Bucket.load(spec), keep_buckets=True)
        holdout = holdout.following(self.holdout_rules(given))
        return given.with_stages(splits, holdout, bucket, self._shuffle(given, bucket))

    def appended(self, stages: Pipeline, given: Pipeline) -> Pipeline:
        """The stored `stages` of a source that these are added to, less what they have had."""
        holdout = stages.get(Holdout) or Holdout()
        bucket, splits = stages.get(Bucket), stages.get(Splits)
        theirs = self.holdout_rules(
            given if _splits_anew(given) else Pipeline.of([stages.get(Rename)])
        )
        for rule in set(theirs) - set(holdout.rules or ()):
            raise ArgumentError(
                f"The index that is to be appended was split by {rule}, and the source was not, so "
                "a key could end up in two splits. Add that index as a new source, or pool its "
                f"splits with {option('splits', False)}."
            )
        if bucket and str(bucket.bucketing) == self.bucket_by() and not stages.get(Pack):
            bucket = replace(bucket, keep_buckets=True)
        if splits and self._splits(stages).done:
            splits = replace(splits, done=True)
        return stages.with_stages(replace(holdout, done=tuple(theirs)), bucket, splits)

    def holdout_rules(self, given: Pipeline) -> list[HoldoutRule]:
        """The rules of the splits that carry over, for the fields as `given` renames them."""
        if _splits_anew(given):
            return []
        pairs = zip(self.sources, self._ledgers, strict=True)
        every = [ledger.holdout_rules(one.meta.schema) for one, ledger in pairs]
        holdout = given.get(Holdout)
        own = list(holdout.following(()).rules or ()) if holdout else []
        if [] in every and all(rules in ([], own) for rules in every):
            return []  # The others get the same rule now, which takes no record twice.
        advice = f"Split them anew with {option('splits', False)} and {option('holdout')}"
        rules = self._agreed(
            every, "were split in different ways, so a key could be in two splits", advice
        )
        return [replace(rule, key=rule.key and rule.key.renamed(given.new_names)) for rule in rules]

    def bucket_by(self) -> str | None:
        specs = [source.meta.bucket_by for source in self.sources]
        advice = f"Give them the same with {option('bucket')}"
        spec: str | None = self._agreed(specs, "have different buckets", advice)
        return spec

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

    def known_files(self) -> KnownFiles:
        pairs = zip(self.sources, self._ledgers, strict=True)
        return reduce(or_, (ledger.known_files(one.folder) for one, ledger in pairs), KnownFiles())

    def removals(self, stages: Pipeline, index: Location) -> Iterator[Update]:
        """What later appends must leave out too. The lists of keys are copied to `index`."""
        for source, ledger in zip(self.sources, self._ledgers, strict=True):
            for removal in ledger.all_removals(as_built=False):
                if removal.sources and ledger.part_of(source.meta) not in removal.sources:
                    continue
                _copy_keys(source.folder, index, removal.stages.key_files())
                yield replace(removal, sources=()).renamed(stages.new_names)

    def unique(self, stages: Pipeline, overwrote: Overwrote, index: Location) -> Unique | None:
        """The `unique` that all the sources had, for later appends. Its keys are copied too."""
        every = list[Unique]()
        for source, ledger in zip(self.sources, self._ledgers, strict=True):
            own = ledger.unique(source.meta.schema)
            own = own and own.carried(stages.new_names, overwrote, source.meta.schema)
            if own is None or (every and own.operand != every[0].operand):
                return None
            every.append(own)
        for source, own in zip(self.sources, every, strict=True):
            _copy_keys(source.folder, index, own.key_files())
        held_out = tuple(keys for own in every for keys in own.held_out)
        training = tuple(keys for own in every for keys in own.training)
        return Unique(every[0].operand, held_out, training)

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

    def _splits(self, given: Pipeline) -> Splits:
        """What the sources' names made of their splits. If they made none, they are judged anew."""
        every = []
        for source, ledger in zip(self.sources, self._ledgers, strict=True):
            stage = ledger.stages.get(Splits) or Splits()
            field = ledger.today(stage.field, source.meta.schema)
            found = "splits" if stage.field else None if stage.found == "unknown" else stage.found
            every.append(
                replace(stage, field=field and field.renamed(given.new_names), found=found)
            )
        advice = f"Pool them with {option('splits', False)}"
        self._agreed([one.found == "held out" for one in every], "are not both held out", advice)
        first = next((one for one in every if one.found), every[0])
        return replace(first, done=True) if first.found else first

    def _holdout_exemption(self) -> Holdout:
        stages = (ledger.stages.get(Holdout) for ledger in self._ledgers)
        return Holdout(()) if all(one and one.shares == () for one in stages) else Holdout()

    def _shuffle(self, given: Pipeline, bucket: Bucket | None) -> Shuffle:
        """The order is kept unless partitions are pooled, which would then follow one another."""
        own = given.get(Shuffle) or Shuffle()
        (first, *others), ledger = self.sources, self._ledgers[0]
        if others:
            return own.after(Shuffle(all(one.meta.shuffle for one in self.sources) or None))
        stored = ledger.stages.get(Shuffle) or Shuffle()
        partitions = first.meta.partitions
        pools = _splits_anew(given) and len({p.split for p in partitions}) > 1
        pools |= not (bucket and bucket.keep_buckets) and len({p.bucket for p in partitions}) > 1
        keep_order = not (pools or own.choice or own.seed is not None)
        return replace(
            own.following(first.meta.shuffle, stored.seed, given.stages), keep_order=keep_order
        )

    def _agreed(self, values: Sequence[Any], differ: str, advice: str) -> Any:
        for source, value in zip(self.sources, values, strict=True):
            if value != values[0]:
                raise ArgumentError(
                    f"It is made of {self.sources[0]} and {source}, which {differ}. {advice}, or "
                    "keep them as two sources."
                )
        return values[0]


def _splits_anew(given: Pipeline) -> bool:
    splits = given.get(Splits)
    return splits is not None and (splits.choice is False or splits.field is not None)


def _copy_keys(source: Location, index: Location, files: Iterable[str]) -> None:
    for name in map(bytes.fromhex, files):
        _copy(source, index, (key_list_path(name), name))


def _copy(source: Location, index: Location, file: tuple[str, bytes]) -> None:
    path, name = file
    (index / path).write(read_checked(source / path, name))
