"""One given source's way through a build: from its inputs to its entries in the root."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from mlindex.builder.appending import History, family_of
from mlindex.builder.commit import Transaction
from mlindex.builder.deriving import Derived
from mlindex.builder.expanding import Given
from mlindex.builder.known_files import check_copies
from mlindex.builder.ledger import Ledger, StoredFiles
from mlindex.builder.new_inputs import NewInputs
from mlindex.builder.removals import Removals, check_copied_paths, of_replaced
from mlindex.builder.replay import replayed
from mlindex.builder.source import part_name
from mlindex.builder.targets import Labels, Target, unchanged
from mlindex.builder.write import PartitionDraft
from mlindex.engine.records import Records
from mlindex.engine.work import Needs, Work
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.root import SourceMeta
from mlindex.inputs import Origin, is_media, scan
from mlindex.scepter.importing import ScepterLists
from mlindex.stages.base import Context
from mlindex.stages.bucket import Bucket
from mlindex.stages.copy_media import CopyMedia
from mlindex.stages.holdout import Holdout
from mlindex.stages.join import Join
from mlindex.stages.key_lists import Exclude
from mlindex.stages.options import quoted
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.reading import described, reading_flags
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.source_by import SourceBy
from mlindex.stages.splits import Splits, with_origins
from mlindex.stages.unique import Unique
from mlindex.storage import Pool
from mlindex.wording import counted, option


class SourceBuild:
    """Builds one source, or with `source_by` several: call `read`, `divide` and then `finish`.

    `family` has the sources of its name in the version before. An append adds to them, and has
    their `History`. Any other build takes their place. Either kind may read from other indexes,
    and then has a `Derived`.
    """

    def __init__(self, given: Given, transaction: Transaction) -> None:
        self.name, self.given, self._settings = given.name, given, given.settings
        self._index, self._mode = transaction.folder, transaction.mode
        self.targets: list[Target] = []
        with named_errors(self.name):
            self.family = family_of(self.name, transaction)
            self._history = None
            if self.family and self._mode == "append":
                self._history = History.of(self.name, self.family, self._settings.stages)
            ledger = next((one.ledger for one in self.family.values() if one.ledger), None)
            self._new = NewInputs(given, ledger, self._index, self.appends)
            self.inputs, self.notes = self._new.files.new, list(self._new.notes())
            self._derived = given.inputs if isinstance(given.inputs, Derived) else None
            if self._derived and self.inputs:
                self._derived = self._derived.among(self.inputs)
            self.stages = self._settled_stages().with_stages(CopyMedia.of(self._new.reading))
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
        return [own, *self._given_stages.needs(self._settings.storage_options)]

    @property
    def _given_stages(self) -> Pipeline:
        return self._settings.stages.with_stages(self.stages.get(CopyMedia))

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
            check_copies(self._new.files, {origin.name for origin in origins})
            self._records, self.rows_read = records, records.rows
            context.origins, context.read_fields = origins, records.schema.names
            context.first_rows = list(_first_rows(records, origins, context.first_row))
            if self._history:
                self._history.check_lists(self._settings.stages, context)
            with self._naming_an_idle_probe():
                first = self.stages.only(lambda stage: stage.sets_fields)
                self.fields = first.check(records.schema, context) or records.schema
                if (schema := self.stages.check(records.schema, context)) is not None:
                    self._labels.check(schema)

    def divide(self) -> list[PartitionDraft]:
        """Run the stages, and return the partitions that get some records."""
        with named_errors(self.name):
            self._removals = self._earlier_removals()
            records = self._shaped()
            self._labels.check(records.fields)
            parts = {self._name_of(place.source): place.source for place in records.by_place()}
            olds = self.family if self._history else {}
            for name in [*olds, *sorted(parts.keys() - olds.keys())] or [self.name]:
                self.targets.append(self._target(name, parts.get(name), records))
        return [p for target in self.targets for p in target.partitions if p.pieces]

    def copy(self, work: Work) -> list[PartitionDraft]:
        """After `divide`, copy the partitions that another index has already, and return those."""
        shuffle, partitions = self.stages.get(Shuffle) or Shuffle(), self.targets[0].partitions
        if not self._derived or self._given_stages or self.appends or not shuffle.keep_order:
            return []
        return partitions if self._derived.copy(partitions, work) else []

    def finish(self) -> list[SourceMeta]:
        """Once the partitions are written, store the ledgers and describe the sources."""
        stages, carried = Pipeline.of(self._context.stages.values()), list(self._removals)
        files = self._new.known_afterwards(self._damaged)
        if self._derived:
            files = self._derived.known_files() | files
            if self._settings.keep_removals is not False:
                carried += self._derived.removals(stages, self._index)
            if not self._history and not stages.get(Unique):
                unique = self._derived.unique(stages, self._context.overwrote, self._index)
                stages = stages.with_stages(unique)
        ledger = Ledger(
            self.name,
            StoredFiles.of(self._index, files),
            self._records.schema,
            self._shown,
            self._new.stored_reading,
            stages,
            self._history.ledger.overwrote if self._history else self._context.overwrote,
            list({one.identity: one for one in carried}.values()),
        )
        recipe = self._recipe(stages)
        with Pool(16) as pool:
            return list(pool.map(lambda one: one.finish(ledger, recipe, self._index), self.targets))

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
        if self.family:
            old, ledger = next(iter(self.family.values()))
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

    @property
    def _input_sources(self) -> list[SourceMeta]:
        return [one.meta for one in self._derived.sources] if self._derived else []

    def _new_context(self, work: Work) -> Context:
        settings, holdout = self._settings, self.stages.get(Holdout) or Holdout()
        olds = list(self.family.values()) if self._history else []
        earlier = [*(old.source for old in olds), *self._input_sources]
        return Context(
            self.name,
            work,
            "append" if self._history else "build",
            settings.storage_options,
            reading=self._new.reading,
            awaits_joins=bool(olds and settings.stages.get(Join) and not settings.allow_unmatched),
            derived=self._derived is not None,
            known_inputs=[str(one.name) for one in self._new.files.known],
            olds={ledger.part_of(old): old for old, ledger in olds if ledger},
            roots=(self._derived.known_files() if self._derived else self._new).roots,
            protected=[rule.key for rule in holdout.done or () if rule.key],
            stages=dict(self.stages.stages),
            notes=self.notes,
            holdouts={name for source in earlier for name in source.holdouts},
        )

    def _scan(self, context: Context, total_bytes: int) -> tuple[Records, Sequence[Origin]]:
        work, ledger = context.work, self._history and self._history.ledger
        rejects, given = work.rejects(self.name), self.given.inputs
        with work.report.bar(f"Reading {self.name}", self.input_bytes, "B") as progress:
            found = (given.scan if isinstance(given, ScepterLists) else scan)(
                self.inputs,
                self._new.reading,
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
        reading = self._new.reading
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

    def _earlier_removals(self) -> Removals:
        keep = self._settings.keep_removals
        if self._history:
            return Removals(self._history.ledger.removals)
        if keep is False:
            return Removals([])
        ledgers = {ledger.part_of(old): ledger for old, ledger in self.family.values() if ledger}
        asks = self._mode == "overwrite" and keep is None
        found = of_replaced(ledgers, self._settings.stages, self._new.moved, of_builds=not asks)
        removals = list(self._derived.not_yet_applied(found) if self._derived else found)
        check_copied_paths(removals, self.family.values())
        return Removals(removals, asks=asks)

    def _shaped(self) -> Records:
        """The records after all stages, without those that were removed before."""
        context, removals, keep = self._context, self._removals, self._settings.keep_removals
        filters, later = self.stages.cut_after(Exclude)
        routes, later = later.cut_after(SourceBy)
        records = with_origins(self._records, context.origins).numbered(context.first_row)
        records = filters.apply(records, context)
        # An overwrite with other files may be another data set altogether.
        must_hold = not self.appends and (self._mode == "replace" or keep or self._new.rereads)
        if not self.appends:
            new_names = self.stages.new_names
            removals.rename({a: b for a, b in new_names.items() if a not in records.schema.names})
            if must_hold and keep is None and not self._derived:
                read = [new_names.get(name, name) for name in context.read_fields]
                removals.check_same_values(read, context.overwrote)
        records = routes.apply(removals.apply(records, context, placed=False), context)
        if removals.need_places:  # Before `columns` or `pack` can take their fields away.
            records = records.placed(context.work, context.title)
            records = removals.apply(records, context, placed=True)
        records = self.stages.arrange(later.apply(records, context), context)
        records = removals.apply(records, context, placed=True)
        if must_hold:
            removals.check_all_applied()
        return records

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
        shuffled = part in context.shuffled
        entry = SourceMeta(
            name,
            schema,
            (),
            shuffle=shuffle.choice,
            shuffled=shuffled,
            holdouts=tuple(sorted(context.holdouts)),
            family=self.name if self.stages.get(SourceBy) else None,
            clumped=context.clumped and shuffled,
        )
        if self._history:
            return self._history.continued(entry)
        if self._derived and (shuffle.keep_order or shuffle.choice is False):
            first = self._input_sources[0]
            entry = replace(entry, family=entry.family or first.family)
            if first.shuffled and not shuffled:
                return replace(entry, shuffled=True, clumped=context.clumped or first.clumped)
        return entry

    def _recipe(self, stages: Pipeline) -> list[str]:
        """The build as the parts of a command line."""
        lines = [f"build {described(self.given.source.inputs)}"]
        lines += [f"--select {quoted(name)}" for name in self._settings.select]
        lines += [] if self._derived else reading_flags(self._settings.reading)
        return [*lines, *stages.lines()]


def _first_rows(
    records: Records, origins: Sequence[Origin], first_row: int
) -> Iterator[tuple[int, str]]:
    starts = zip(records.starts(first_row), origins, strict=True)
    for name, run in itertools.groupby(starts, lambda start: start[1].name):
        (row, _), _ = next(run)
        yield row, name or "the data in memory"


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
