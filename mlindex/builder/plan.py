"""One given source's way through a build: from its inputs to its entries in the root."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from mlindex.builder import removals
from mlindex.builder.appending import History, family_of
from mlindex.builder.commit import Transaction
from mlindex.builder.deriving import Derived
from mlindex.builder.expanding import Given
from mlindex.builder.known_files import KnownFiles, check_copies
from mlindex.builder.ledger import Ledger, StoredFiles
from mlindex.builder.removals import Removals
from mlindex.builder.replay import replayed
from mlindex.builder.source import part_name
from mlindex.builder.targets import Labels, Target, unchanged
from mlindex.builder.write import PartitionDraft
from mlindex.engine.records import Records
from mlindex.engine.work import Needs, Work
from mlindex.errors import ArgumentError, ManifestError, StorageError
from mlindex.index.root import SourceMeta
from mlindex.inputs import Input, Origin, find_inputs, is_media, scan
from mlindex.scepter.importing import ScepterLists
from mlindex.stages.base import Context
from mlindex.stages.bucket import Bucket
from mlindex.stages.copy_media import CopyMedia
from mlindex.stages.holdout import Holdout
from mlindex.stages.join import Join
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.side_inputs import described, given_reading, reading_flags, reading_options
from mlindex.stages.source_by import SourceBy
from mlindex.stages.split_names import with_origins
from mlindex.stages.splits import Splits
from mlindex.stages.values import quoted, shared_start
from mlindex.storage import Location, Pool
from mlindex.wording import counted, option


class SourceBuild:
    """Finds the source's new inputs. If there are any, call `read`, `divide` and `finish`.

    It writes one source, or with `source_by` several. `family` has those of its name that the
    version before has: an append adds to them, and any other build takes their place.
    """

    def __init__(self, given: Given, transaction: Transaction) -> None:
        self.name, self.given, self._settings = given.name, given, given.settings
        self._index, self._mode = transaction.folder, transaction.mode
        self._derived = given.inputs if isinstance(given.inputs, Derived) else None
        self._lists = given.inputs if isinstance(given.inputs, ScepterLists) else None
        self.targets: list[Target] = []
        self.notes: list[str] = []
        with named_errors(self.name):
            self.family = family_of(self.name, transaction)
            self._history = None
            if self.family and self._mode == "append":
                self._history = History.of(self.name, self.family, self._settings.stages)
            self._ledgers = [one.ledger for one in self.family.values() if one.ledger]
            self._find_inputs()
            self.stages = self._settled_stages().with_stages(CopyMedia.of(self._reading))
            self._labels = self._settled_labels()

    @property
    def appends(self) -> bool:
        return self._history is not None

    @property
    def derives(self) -> bool:
        return self._derived is not None

    @property
    def input_bytes(self) -> int:
        return sum(one.size for one in self.inputs)

    @property
    def needs(self) -> list[Needs]:
        own = Needs([one.location for one in self.inputs])
        stages = self._settings.stages.with_stages(self.stages.get(CopyMedia))
        return [own, *stages.needs(self._settings.storage_options)]

    def read(self, work: Work, total_bytes: int) -> None:
        """Make the first pass over the inputs, and check the stages against their fields."""
        with named_errors(self.name):
            self._context = context = self._new_context(work)
            self._shown, self._damaged = None, set[str | None]()
            if self._derived:
                records, origins = self._derived.records(self.stages, self._settings.stages)
                records = records.fitted(self._history.ledger.schema) if self._history else records
            else:
                records, origins = self._scan(context, total_bytes)
            check_copies(self._files, {origin.name for origin in origins})
            self._records, self.rows_read = records, records.rows
            starts = zip(
                (row for row, _ in records.starts(context.first_row)), origins, strict=True
            )
            runs = itertools.groupby(starts, lambda start: start[1].name or "the data in memory")
            context.first_rows = [(next(run)[0], name) for name, run in runs]
            context.origins, context.read_fields = origins, records.schema.names
            if self._history:
                self._history.check_lists(self._settings.stages, context)
            with self._naming_an_idle_probe():
                first = self.stages.only(lambda stage: stage.sets_fields)
                self.fields = first.check(records.schema, context) or records.schema
                if (schema := self.stages.check(records.schema, context)) is not None:
                    self._labels.check(schema)

    def divide(self) -> list[PartitionDraft]:
        """Run the stages, and return the partitions that get some records."""
        context, stages = self._context, self.stages
        with named_errors(self.name):
            self._removals = self._removals_to_apply()
            records = with_origins(self._records, context.origins).numbered(context.first_row)
            first = stages.only(lambda stage: stage.sets_fields or stage.removes)
            records = first.apply(records, context)
            records = self._removals.apply(records, context, placed=False)
            records = stages.only(lambda stage: stage.name not in first.stages).apply(
                records, context
            )
            records = stages.arrange(records, context)
            records = self._removals.apply(records, context, placed=True)
            if self._mode == "replace" or self._settings.keep_removals:
                self._removals.check_all_applied()
            self._labels.check(records.fields)
            found = {place.source: self._name_of(place.source) for place in records.by_place()}
            parts = {name: part for part, name in found.items()}
            olds = self.family if self._history else {}
            for name in [*olds, *sorted(parts.keys() - olds.keys())] or [self.name]:
                self.targets.append(self._target(name, parts.get(name), records))
        return [p for target in self.targets for p in target.partitions if p.pieces]

    def copy(self, work: Work) -> list[PartitionDraft]:
        """After `divide`, copy the partitions that another index has already, and return those."""
        shuffle, partitions = self.stages.get(Shuffle), self.targets[0].partitions
        stages = self._settings.stages.with_stages(self.stages.get(CopyMedia))
        changes = stages or self.appends or not (shuffle and shuffle.keep_order)
        return (
            partitions
            if self._derived and not changes and self._derived.copy(partitions, work)
            else []
        )

    def finish(self) -> list[SourceMeta]:
        """Once the partitions are written, store the ledgers and describe the sources."""
        stages = Pipeline.of(self._context.stages.values())
        carried = [*self._removals.kept, *self._removals.waiting]
        files = self._known.extended(self._files, self._damaged)
        if self._derived:
            files = self._derived.known_files() | files
            if self._settings.keep_removals is not False:
                carried += self._derived.removals(stages, self._index)
        ledger = Ledger(
            self.name,
            StoredFiles.of(self._index, files),
            self._records.schema,
            self._shown,
            self._history.ledger.reading
            if self._history
            else given_reading(self._settings.reading),
            stages,
            removals.distinct(carried),
        )
        recipe = self._recipe(stages)
        with Pool(16) as pool:
            return list(pool.map(lambda one: one.finish(ledger, recipe, self._index), self.targets))

    def _find_inputs(self) -> None:
        """Sort the inputs into those that the source has, and the new `inputs`."""
        settings, history = self._settings, self._history
        stored = history.ledger.reading if history and not self._lists else {}
        if repeated := reading_flags(
            {k: v for k, v in stored.items() if k not in settings.reading}
        ):
            self.notes.append(f"read as before, with {' '.join(repeated)}")
        self._reading = reading_options({**stored, **settings.reading})
        listed = self._derived or self._lists
        storage = settings.storage_options
        found = listed.inputs if listed else find_inputs(self.given.inputs, storage, self._reading)
        before = self._known_before()
        self._known = before if history else KnownFiles(roots=before.roots)
        self._files = self._known.compare(found, settings.copies, storage)
        self._moved = {} if history else before.moves(found, self._files.contents, storage)
        self.inputs = self._files.new
        if self._derived and self.inputs:
            self._derived = self._derived.among(self.inputs)
        self._known = self._known.with_root(_media_root(self.given.inputs, found))
        if self._files.known:
            self.notes.append(
                f"skipped {counted(len(self._files.known), 'file')} that it already has"
            )
        if damaged := self._files.still_damaged:
            count, first = counted(len(damaged), "damaged archive"), damaged[0].location
            self.notes.append(f"left out {count} that had not changed, such as {first}")

    def _known_before(self) -> KnownFiles:
        try:
            return self._ledgers[0].known_files(self._index) if self._ledgers else KnownFiles()
        except StorageError:
            if self._history:
                raise
            return KnownFiles()  # A build afresh is how a damaged source is mended.

    def _settled_stages(self) -> Pipeline:
        """The stages that were given, with what carries over from the index or from the input."""
        given, derived = self._settings.stages, self._derived
        if self._history:
            stages = self._history.stages
            return derived.appended(stages, given) if derived and self.inputs else stages
        if derived:
            return derived.stages(given)
        holdout, shuffle = given.get(Holdout) or Holdout(), given.get(Shuffle) or Shuffle()
        holdout = holdout.following(())
        for old, ledger in itertools.islice(self.family.values(), 1):
            stored = ledger.stages if ledger else Pipeline()
            holdout = holdout.hashing_as(stored.get(Holdout))
            if self._mode == "replace":
                seed = (stored.get(Shuffle) or Shuffle()).seed
                shuffle = shuffle.following(old.shuffle, seed, given.stages)
        return given.with_stages(given.get(Splits) or Splits(), holdout, shuffle)

    def _settled_labels(self) -> Labels:
        bucket, settings = self.stages.get(Bucket), self._settings
        attributes, by_bucket = settings.attributes, settings.bucket_attributes
        if by_bucket and bucket is None:
            raise ArgumentError("It has bucket_attributes, but no bucket.")
        if self._history:
            attributes = unchanged(next(iter(self.family.values())).source.attributes, attributes)
        elif self._derived:
            attributes = self._derived.attributes(attributes)
        if self._derived and bucket and bucket.keep_buckets:
            carried = self._derived.bucket_attributes()
            names = {*carried, *by_bucket}
            by_bucket = {n: {**carried.get(n, {}), **by_bucket.get(n, {})} for n in names}
        return Labels(bucket.bucketing if bucket else None, attributes, by_bucket)

    def _new_context(self, work: Work) -> Context:
        settings, holdout = self._settings, self.stages.get(Holdout) or Holdout()
        olds = [one.source for one in self.family.values()] if self._history else []
        inputs = [one.meta for one in self._derived.sources] if self._derived else []
        prefix = part_name(self.name, "")
        return Context(
            self.name,
            work,
            "append" if self._history else "build",
            settings.storage_options,
            reading=self._reading,
            awaits_joins=bool(olds and settings.stages.get(Join) and not settings.allow_unmatched),
            derived=self._derived is not None,
            known_inputs=[str(one.name) for one in self._files.known],
            olds={
                one.name.removeprefix(prefix) if self.stages.get(SourceBy) else "": one
                for one in olds
            },
            roots=(self._derived.known_files() if self._derived else self._known).roots,
            protected=[rule.key for rule in holdout.done or () if rule.key],
            notes=self.notes,
            holdouts={name for source in (*olds, *inputs) for name in source.holdouts},
        )

    def _scan(self, context: Context, total_bytes: int) -> tuple[Records, Sequence[Origin]]:
        work, ledger = context.work, self._history and self._history.ledger
        rejects = work.rejects(self.name)
        with work.report.bar(f"Reading {self.name}", self.input_bytes, "B") as progress:
            found = (self._lists.scan if self._lists else scan)(
                self.inputs,
                self._reading,
                run=work.reader(total_bytes),
                scratch=work.subfolder(),
                rejects=rejects,
                schema=ledger.schema if ledger else None,
                shown=ledger.shown if ledger else None,
                progress=progress,
            )
        self._shown, self._damaged = found.shown, set(found.damaged)
        self.notes += found.notes
        for warning in found.warnings:
            work.report.warn(f"Source {self.name!r}: {warning}.")
        if found.rejected:
            context.tell(f"rejected {counted(found.rejected, 'bad row')}, listed in {rejects}")
        filled = [pair for pair in zip(found.pieces, found.origins, strict=True) if pair[0].rows]
        return Records.of(found.schema, [piece for piece, _ in filled]), [one for _, one in filled]

    @contextmanager
    def _naming_an_idle_probe(self) -> Iterator[None]:
        """A stage may miss a field because `probe` was given, but had no media to read."""
        reading = self._reading
        try:
            yield
        except ArgumentError as error:
            has_media = reading.media or any(is_media(one, reading) for one in self.inputs)
            if reading.probe and not has_media:
                error.args = (
                    f"{error} Here {option('probe')} added no fields, since it does not follow "
                    "the paths in a manifest. Build an index of the media's folder with it, and "
                    f"pass that index to {option('join')}.",
                )
            raise

    def _removals_to_apply(self) -> Removals:
        keep, given = self._settings.keep_removals, self._settings.stages
        if self._history:
            return Removals(self._history.ledger.removals, Pipeline())
        # The records of the very sources that are replaced have been through their removals.
        inputs = [one.meta for one in self._derived.sources] if self._derived else []
        ledgers = [ledger for old, ledger in self.family.values() if ledger and old not in inputs]
        asks = self._mode == "overwrite" and keep is None
        found = removals.of_replaced(ledgers, given, self._moved, of_builds=not asks)
        copies = (ledger.stages.get(CopyMedia) for ledger in ledgers if keep is not False)
        for copied in filter(None, copies):
            for one in (one for removal in found if removal.writer for one in removal.filters()):
                copied.check_removal(one.operand.field)
        return Removals([] if keep is False else found, given, asks=asks)

    def _name_of(self, part: str) -> str:
        return part_name(self.name, part) if part else self.name

    def _target(self, name: str, part: str | None, records: Records) -> Target:
        """The source `name` with its new records, once they have been through its updates."""
        history, context = self._history, self._context
        old = self.family.get(name) if history else None
        records = records.in_places(lambda place: place.source == part)
        # The new inputs may have settled the type of a field that was always null or always `[]`.
        settled = history is not None and self._records.schema != history.ledger.schema
        updates, before = history.updates_of(name) if history else [], records.rows
        records, updates = replayed(records, updates, context, even_empty=settled)
        if dropped := before - records.rows:
            self.notes.append(f"dropped {counted(dropped, 'record')} of {name}, as updates did")
        schema = records.fields
        if old is not None:
            schema = _settled(old.source.schema, schema) if settled else old.source.schema
            if records.rows:
                records = records.narrowed(records.fields.names).fitted(schema)
            if schema != old.source.schema:
                new = [f"{f.name} ({f.type})" for f in schema if f not in old.source.schema]
                rows = counted(old.source.rows, "record")
                self.notes.append(f"wrote {rows} again, for the first values of {', '.join(new)}")
        digests = old.ledger.digests if old and old.ledger else {}
        target = Target(self._described(name, part, schema), old and old.source, digests, updates)
        target.take(records.by_place(), self._labels, self._index)
        return target

    def _described(self, name: str, part: str | None, schema: pa.Schema) -> SourceMeta:
        """The source's entry, without its partitions and files."""
        context, shuffle = self._context, self.stages.get(Shuffle) or Shuffle()
        choice, shuffled = shuffle.choice, part in context.shuffled
        clumped = context.clumped and shuffled
        family = self.name if self.stages.get(SourceBy) else None
        if self._history:
            first = next(iter(self.family.values())).source
            old, family = self.family[name].source if name in self.family else None, first.family
            # A choice for one append neither overrules the build's, nor undoes an earlier shuffle.
            if first.shuffle is not None or (old and old.shuffled and not choice):
                choice = first.shuffle
            shuffled = old.shuffled if old and (old.shuffled or old.is_large) else shuffled
            clumped = old.clumped if old else clumped  # A running job has its lanes by that.
        elif self._derived and (shuffle.keep_order or choice is False):
            first = self._derived.sources[0].meta
            shuffled, family = shuffled or first.shuffled, family or first.family
            if part not in context.shuffled:
                clumped = shuffled and (context.clumped or first.clumped)
        holdouts = tuple(sorted(context.holdouts))
        return SourceMeta(
            name,
            schema,
            (),
            shuffle=choice,
            shuffled=shuffled,
            holdouts=holdouts,
            family=family,
            clumped=clumped,
        )

    def _recipe(self, stages: Pipeline) -> list[str]:
        """The build as the parts of a command line."""
        lines = [f"build {described(self.given.source.inputs)}"]
        lines += [f"--select {quoted(name)}" for name in self._settings.select]
        lines += [] if self._derived else reading_flags(self._settings.reading)
        return [*lines, *stages.lines()]


def _media_root(given: Any, found: Sequence[Input]) -> str | None:
    """The folder that the user named, below which all the loose media lies."""
    folders = {str(one.name).rpartition("/")[0] for one in found if one.media}
    if not folders:
        return None
    if isinstance(given, str | os.PathLike | list | tuple):
        paths = given if isinstance(given, list | tuple) else [given]
        folders |= {re.sub(r"/[^/]*[*?[{].*", "", str(Location.of(one))) for one in paths[:1]}
    return "/".join(shared_start([folder.rstrip("/").split("/") for folder in folders]))


def _settled(old: pa.Schema, new: pa.Schema) -> pa.Schema:
    types = dict(zip(new.names, new.types, strict=True))
    return pa.schema([field.with_type(types.get(field.name, field.type)) for field in old])


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ManifestError) as error:
        error.args = (f"Source {name!r}: {error}",)
        raise
