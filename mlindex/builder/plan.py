"""One given source's way through a build: from its inputs to its entries in the root."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from mlindex.builder.commit import Transaction
from mlindex.builder.deriving import Derived
from mlindex.builder.family import (
    History,
    check_copied_paths,
    check_forgotten_splits,
    family_of,
    removals_of,
)
from mlindex.builder.known_files import KnownFiles, NewInputs
from mlindex.builder.ledger import Ledger, read_ledgers
from mlindex.builder.replay import Removals, replayed
from mlindex.builder.source import Given, part_name
from mlindex.builder.targets import Labels, Target, unchanged
from mlindex.builder.write import PartitionDraft
from mlindex.engine.records import Records
from mlindex.engine.work import Needs, Work
from mlindex.errors import ArgumentError, ManifestError, StorageError
from mlindex.index.root import SourceMeta
from mlindex.index.statistics import read_statistics
from mlindex.inputs import Input, Origin, find_inputs, is_media, scan
from mlindex.scepter.importing import ScepterLists
from mlindex.stages.base import Context, as_json
from mlindex.stages.bucket import Bucket
from mlindex.stages.copy_media import CopyMedia
from mlindex.stages.holdout import Holdout
from mlindex.stages.join import Join
from mlindex.stages.key_lists import Exclude
from mlindex.stages.options import quoted
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.reading import (
    StoredSource,
    described,
    given_reading,
    reading_flags,
    reading_options,
)
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.source_by import SourceBy
from mlindex.stages.splits import Splits, with_origins
from mlindex.stages.unique import Unique
from mlindex.storage import Pool
from mlindex.wording import counted, option


class SourceBuild:
    """Builds one source, or with `source_by` several: call `read`, `divide` and then `finish`.

    `family` has the sources of its name in the version before. An append adds to them, and has
    their `history`. Any other build takes their place. Either kind may read from other indexes,
    and is then `derived`.
    """

    def __init__(self, given: Given, transaction: Transaction) -> None:
        self.name, self.given = given.name, given
        self._index, self._mode = transaction.folder, transaction.mode
        self.targets, self.notes = list[Target](), list[str]()
        with named_errors(self.name):
            self.family = family_of(self.name, transaction)
            self._before = next(iter(self.family.values()), None)
            self._olds = self.family if self._mode == "append" else {}
            self.history = History(self.name, self._olds, given.stages) if self._olds else None
            self._new = NewInputs(given, self._found(), self._known_before(), bool(self.history))
            self.inputs = self._new.new
            self.notes += self._new.notes()
            if self._mode in ("append", "replace") and not (self.family or given.stored):
                self._check_files_are_new(transaction)
            stored = [one.data for one in self.inputs] if given.stored else []
            self.derived = Derived(stored, given.stages) if stored else None
            self.stages = self._settled_stages().with_stages(CopyMedia.of(self._reading))
            self._given_stages = given.stages.with_stages(self.stages.get(CopyMedia))
            if self._before and self._mode == "replace":
                check_forgotten_splits(self._before.stages, given.stages, self.stages)
            self._labels = self._settled_labels()
            self._files = self._inherited_files()

    @property
    def input_bytes(self) -> int:
        return sum(one.size for one in self.inputs)

    @property
    def needs(self) -> list[Needs]:
        own = Needs([one.location for one in self.inputs])
        return [own, *self._given_stages.needs(self.given.storage_options)]

    def read(self, work: Work, total_bytes: int) -> None:
        """Make the first pass over the inputs, and check the stages against their fields."""
        with named_errors(self.name):
            self._context = context = self._new_context(work)
            self._shown, self._damaged = None, set[str | None]()
            if self.derived:
                records, origins = self.derived.records(self.stages)
                records = records.fitted(self.history.ledger.schema) if self.history else records
            else:
                records, origins = self._scan(context, total_bytes)
            self._new.check_copies({origin.name for origin in origins})
            self._records, self.rows_read = records, records.rows
            context.origins, context.read_fields = origins, records.schema.names
            if self.history:
                self.history.check_lists(context)
                if self.given.stages.get(Join) and not self.given.allow_unmatched:
                    context.awaiting_joins = list(_first_rows(records, origins, context.first_row))
            with self._naming_an_idle_probe():
                first = self.stages.only(lambda stage: stage.sets_fields)
                self.fields = first.check(records.schema, context) or records.schema
                if (schema := self.stages.check(records.schema, context)) is not None:
                    self._labels.check(schema)

    def divide(self) -> list[PartitionDraft]:
        """Run the stages, and return the partitions that get some records."""
        with named_errors(self.name):
            removals = self._earlier_removals()
            records = self._shaped(removals)
            self._labels.check(records.fields)
            ledger, sources = self._ledger(removals), (one.source for one in records.by_place())
            parts = {part_name(self.name, part) if part else self.name: part for part in sources}
            for name in [*self._olds, *sorted(parts.keys() - self._olds.keys())] or [self.name]:
                self.targets.append(self._target(ledger, name, parts.get(name), records))
        return [p for target in self.targets for p in target.partitions if p.pieces]

    def copy(self, work: Work) -> list[PartitionDraft]:
        """After `divide`, copy the partitions that another index has already, and return those."""
        derived, partitions = self.derived, self.targets[0].partitions
        is_same = self.stages[Shuffle].keep_order and not (self._given_stages or self.history)
        return partitions if derived and is_same and derived.copy(partitions, work) else []

    def finish(self) -> list[SourceMeta]:
        """Once the partitions are written, store the ledgers and describe the sources."""
        files = (self._files | self._new.known_afterwards(self._damaged)).store(self._index)
        for target in self.targets:
            target.ledger = replace(target.ledger, files=files)
        if self.derived:
            self.derived.copy_keys(self.targets[0].ledger)
        with Pool(16) as pool:
            return list(pool.map(Target.finish, self.targets))

    def _found(self) -> Sequence[Input]:
        """The inputs. An append reads them with the build's options, unless it is given others."""
        given, is_scepters = self.given, isinstance(self.given.inputs, ScepterLists)
        stored = self.history.ledger.reading if self.history and not is_scepters else {}
        repeated = {name: value for name, value in stored.items() if name not in given.reading}
        self._reading = reading_options({**repeated, **given.reading})
        if flags := reading_flags(repeated):
            self.notes.append(f"read as before, with {' '.join(flags)}")
        if given.stored:
            return [source.input for source in given.stored]
        if is_scepters:
            return list(given.inputs.inputs)
        return find_inputs(given.inputs, given.storage_options, self._reading)

    def _known_before(self) -> KnownFiles:
        try:
            return self._before.known_files() if self._before else KnownFiles()
        except StorageError:
            if self.history:
                raise
            return KnownFiles()  # A build afresh is how a damaged source is mended.

    def _check_files_are_new(self, transaction: Transaction) -> None:
        """A new source would have all their records again, even those that were removed."""
        if self.given.copies == "add" or transaction.base is None:
            return
        own = self._new.known_afterwards(())
        firsts = {one.family or one.name: one for one in reversed(transaction.base.all_sources)}
        for ledger in read_ledgers(self._index, list(firsts.values()), needed=False):
            if shared := ledger.known_files().shared_with(own):
                other = quoted(ledger.name)
                raise ManifestError(
                    f"It would be a new source, but {other} has read {shared} already. To go on "
                    f"with that source, give the inputs its name, as in --source {other}=INPUT. To "
                    "store those records once more, with any that were removed, pass "
                    f"{option('copies', 'add')}."
                )

    def _inherited_files(self) -> KnownFiles:
        """What the input indexes have read. It stops if their records could come twice."""
        known = self._new.kept
        if self.derived is None:
            return KnownFiles(roots=known.roots)
        for old in self._olds.values():  # An input may have been derived from this very source.
            known |= KnownFiles.of_stored(StoredSource(self._index, old.source))
        may_overlap = self.given.copies == "add" or bool(self.stages.get(Unique))
        return self.derived.known_files(known, may_overlap=may_overlap)

    def _settled_stages(self) -> Pipeline:
        """The stages that were given, with what carries over from the index or from the input."""
        given, derived, old = self.given.stages, self.derived, self._before
        if self.history:
            return derived.appended(self.history.stages) if derived else self.history.stages
        if derived:
            return derived.stages()
        holdout, shuffle = given[Holdout].following(()), given[Shuffle]
        if old:
            holdout = holdout.hashing_as(old.stages[Holdout])
        if old and self._mode == "replace":
            shuffle = shuffle.following(old.source.shuffle, old.stages[Shuffle].seed, given.stages)
        return given.with_stages(given[Splits], holdout, shuffle)

    def _settled_labels(self) -> Labels:
        bucket, derived = self.stages.get(Bucket), self.derived
        attributes, by_bucket = self.given.attributes, dict(self.given.bucket_attributes)
        if by_bucket and bucket is None:
            raise ArgumentError("It has bucket_attributes, but no bucket.")
        if self.history:
            attributes = unchanged(self.history.ledger.source.attributes, attributes)
        elif derived:
            attributes = derived.attributes(attributes)
        if derived and bucket and bucket.keep_buckets:
            for name, carried in derived.bucket_attributes().items():
                by_bucket[name] = {**carried, **by_bucket.get(name, {})}
        return Labels(bucket.bucketing if bucket else None, attributes, by_bucket)

    def _new_context(self, work: Work) -> Context:
        olds = {ledger.part: ledger.source for ledger in self._olds.values()}
        inputs = [one.meta for one in self.derived.sources] if self.derived else []
        return Context(
            self.name,
            work,
            "append" if self.history else "build",
            self.given.storage_options,
            reading=self._reading,
            derived=self.derived is not None,
            known_inputs=[str(one.name) for one in self._new.known],
            olds=olds,
            roots=self._files.roots,
            protected=[rule.key for rule in self.stages[Holdout].done if rule.key],
            stages=dict(self.stages.stages),
            notes=self.notes,
            holdouts={name for source in (*olds.values(), *inputs) for name in source.holdouts},
        )

    def _scan(self, context: Context, total_bytes: int) -> tuple[Records, Sequence[Origin]]:
        work, ledger = context.work, self.history and self.history.ledger
        rejects, given = work.rejects(self.name), self.given.inputs
        with work.report.bar(f"Reading {self.name}", self.input_bytes, "B") as progress:
            found = (given.scan if isinstance(given, ScepterLists) else scan)(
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

    def _earlier_removals(self) -> Removals:
        keep = self.given.keep_removals
        if self.history:
            return Removals(self.history.ledger.removals)
        if keep is False:
            return Removals([])
        asks = self._mode == "overwrite" and keep is None
        found = removals_of(self.family, self.given.stages, self._new.moved, of_builds=not asks)
        removals = list(self.derived.not_yet_applied(found) if self.derived else found)
        check_copied_paths(self.family, removals)
        return Removals(removals, asks=asks)

    def _shaped(self, removals: Removals) -> Records:
        """The records after all stages, without those that were removed before."""
        context, keep = self._context, self.given.keep_removals
        filters, routes, later = self.stages.cut_after(Exclude, SourceBy)
        records = with_origins(self._records, context.origins).numbered(context.first_row)
        records = filters.apply(records, context)
        # An overwrite with other files may be another data set altogether.
        must_hold = not self.history and (self._mode == "replace" or keep or self._new.rereads)
        if not self.history:
            new_names = self.stages.new_names
            removals.rename({a: b for a, b in new_names.items() if a not in records.schema.names})
            if must_hold and keep is None and not self.derived:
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

    def _ledger(self, removals: Removals) -> Ledger:
        """What the sources that it makes have in common."""
        given, context, derived, history = self.given, self._context, self.derived, self.history
        stages, carried = Pipeline.of(context.stages.values()), list(removals)
        if derived and given.keep_removals is not False:
            carried += derived.removals(stages)
        if derived and not history and not stages.get(Unique):
            stages = stages.with_stages(derived.unique(stages, context.overwrote))
        recipe = [f"build {described(given.source.inputs)}"]
        recipe += [f"--select {quoted(name)}" for name in given.select]
        recipe += [] if derived else reading_flags(given.reading)
        entry = SourceMeta(
            self.name,
            self._records.schema,
            (),
            self._labels.attributes,
            str(self._labels.bucketing) if self._labels.bucketing else None,
            recipe=(*recipe, *stages.lines()),
            shuffle=stages[Shuffle].choice,
            holdouts=tuple(sorted(context.holdouts)),
            family=self.name if stages.get(SourceBy) else None,
        )
        return Ledger(
            self._index,
            entry,
            self.name,
            self._records.schema,
            self._files,
            self._shown,
            history.ledger.reading if history else given_reading(given.reading),
            stages,
            history.ledger.overwrote if history else context.overwrote,
            list({as_json(one): one for one in carried}.values()),
        )

    def _target(self, common: Ledger, name: str, part: str | None, records: Records) -> Target:
        """The source `name` with its new records, once they have been through its updates."""
        history, old = self.history, self._olds.get(name)
        records = records.in_places(lambda place: place.source == part)
        # The new inputs may have settled the type of a field that was always null or always `[]`.
        settled = history is not None and common.schema != history.ledger.schema
        updates, before = list(history.updates_of(name)) if history else [], records.rows
        records, updates = replayed(records, updates, self._context, even_empty=settled)
        if dropped := before - records.rows:
            self.notes.append(f"dropped {counted(dropped, 'record')} of {name}, as updates did")
        schema = records.fields
        if old:
            schema = _settled(old.source.schema, schema) if settled else old.source.schema
            if records.rows:
                records = records.narrowed(records.fields.names).fitted(schema)
        recipe = (*common.source.recipe, *map(str, updates))
        entry = self._ordered(replace(common.source, name=name, schema=schema, recipe=recipe), part)
        ledger = replace(common, source=entry, updates=updates, digests=old.digests if old else {})
        target = Target(ledger, read_statistics(self._index, old.source) if old else {})
        if old and schema != old.source.schema:
            target.retype(old.source.schema)
            new = ", ".join(f"{f.name} ({f.type})" for f in schema if f not in old.source.schema)
            rows = counted(old.source.rows, "record")
            self.notes.append(f"wrote {rows} again, for the first values of {new}")
        target.add(records, self._labels)
        return target

    def _ordered(self, entry: SourceMeta, part: str | None) -> SourceMeta:
        """`entry`, with the order that its records have."""
        context, shuffle = self._context, self.stages[Shuffle]
        shuffled = part in context.shuffled
        entry = replace(entry, shuffled=shuffled, clumped=context.clumped and shuffled)
        if self.history:
            return self.history.continued(entry)
        if self.derived and (shuffle.keep_order or shuffle.choice is False):
            first = self.derived.sources[0].meta
            entry = replace(entry, family=entry.family or first.family)
            if first.shuffled and not shuffled:
                return replace(entry, shuffled=True, clumped=context.clumped or first.clumped)
        return entry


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
