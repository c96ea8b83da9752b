"""One given source's way through a build: from its inputs to its entries in the root."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa

from mlindex.builder.commit import Transaction
from mlindex.builder.ledger import Ledger, PartitionKey, SeenFiles, store_files
from mlindex.builder.options import OPTIONS
from mlindex.builder.partitions import Partition
from mlindex.builder.running import Needs, Work
from mlindex.builder.source import part_name
from mlindex.builder.sources import summary
from mlindex.builder.sources.appending import History, family_of, updates_of
from mlindex.builder.sources.copying import copy_source
from mlindex.builder.sources.deriving import Derived
from mlindex.builder.sources.expanding import Given
from mlindex.builder.sources.routing import Routing
from mlindex.builder.sources.targets import Labels, Target, unchanged
from mlindex.builder.spills import Place
from mlindex.engine.pieces import Piece
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.root import SourceMeta
from mlindex.inputs import find_inputs, is_media, scan
from mlindex.scepter.importing import ScepterLists
from mlindex.stages.pipeline import Shaping, reshape
from mlindex.stages.records import Records
from mlindex.stages.stages import Stages, needs_of
from mlindex.stages.token_stages import TokenStages
from mlindex.storage import Pool
from mlindex.wording import counted, option

K = TypeVar("K")
_Found = Mapping[PartitionKey, Sequence[Piece]]


class SourceBuild:
    """Finds the source's new inputs. If there are any, call `read`, `divide` and `finish`.

    It writes one source, or with `source_by` several. `family` has those that exist already.
    """

    def __init__(self, given: Given, transaction: Transaction) -> None:
        self.name, self._given, self._settings = given.name, given, given.settings
        self._index = transaction.folder
        self._derived = given.inputs if isinstance(given.inputs, Derived) else None
        self._lists = given.inputs if isinstance(given.inputs, ScepterLists) else None
        with named_errors(self.name):
            known = self._derived or self._lists
            found = (
                known.inputs if known else find_inputs(given.inputs, given.settings.storage_options)
            )
            self.family = family_of(self.name, transaction)
            self._olds = self.family if transaction.mode == "append" else {}
            self._history, self._seen = None, SeenFiles({})
            if self._olds:
                self._history = History.of(self.name, [*self._olds.values()], self._settings.stages)
                self._seen = self._history.ledger.seen(self._index)
            self.inputs = self._seen.unseen(found)
            if self._derived and self.inputs:
                self._derived = self._derived.among(self.inputs)
            self._still_damaged = [one for one in found if self._seen.is_still_damaged(one)]
            self._skipped = len(found) - len(self.inputs) - len(self._still_damaged)
            self.start()

    def start(self) -> None:
        """Forget any earlier attempt."""
        self.targets: list[Target] = []
        self.notes: list[str] = []
        if self._skipped:
            self.notes.append(f"skipped {counted(self._skipped, 'file')} that it already has")
        if damaged := self._still_damaged:
            count, first = counted(len(damaged), "damaged archive"), damaged[0].location
            self.notes.append(f"left out {count} that had not changed, such as {first}")
        self._damaged: set[str | None] = set()
        self.rows_read = self.unsplit = 0
        self._shown: pa.Schema | None = None
        self._plan()

    @property
    def appends(self) -> bool:
        return bool(self._olds)

    @property
    def derives(self) -> bool:
        return self._derived is not None

    @property
    def input_bytes(self) -> int:
        return sum(one.size for one in self.inputs)

    @property
    def needs(self) -> Needs:
        needs = needs_of(self._settings.stages, self._settings.storage_options)
        return needs._replace(places=[*needs.places, *(one.location for one in self.inputs)])

    def read(self, work: Work, total_bytes: int) -> None:
        """Make the first pass over the inputs, and check the options against their fields."""
        with named_errors(self.name):
            if self._derived:
                self._records, places = self._derived.records()
                self._origins = [self.routing.origin(place) for place in places]
                if self._history:
                    self._records = self._records.fitted(self._history.ledger.schema)
            else:
                self._records = self._scan(work, total_bytes)
                self._origins = [Place()] * len(self._records.pieces)
            self.rows_read = self._records.rows
            if self._history:
                self._history.check_lists(
                    self._settings.stages, self._settings.storage_options, work
                )
            with self._naming_an_idle_probe():
                if (schema := self._stages.schema_after(self._records.schema, work)) is not None:
                    self._labels.check(self._shaping.stored_schema(schema))

    def divide(self, work: Work) -> list[Partition]:
        """Run the stages, and return the partitions that get some records."""
        with named_errors(self.name):
            schema, found = self._shaped(work)
            self._labels.check(schema)
            by_name: dict[str, dict[PartitionKey, Sequence[Piece]]] = defaultdict(dict)
            for place, pieces in found.items():
                name = part_name(self.name, place.source) if place.source else self.name
                by_name[name][place.split, place.bucket] = pieces
            for name in [*self._olds, *sorted(by_name.keys() - self._olds.keys())] or [self.name]:
                self.targets.append(self._target(name, schema, by_name[name], work))
        self.notes += [*self._stages.notes, *self._tokens.notes]
        return [p for target in self.targets for p in target.partitions if p.pieces]

    def copy(self, work: Work) -> list[Partition]:
        """After `divide`, copy the partitions that another index has already, and return those."""
        changes = self.options or self.appends or self.seed is not None
        if self._derived is None or changes or len(self._derived.sources) > 1:
            return []
        partitions = self.targets[0].partitions
        return partitions if copy_source(self._derived.sources[0], partitions, work) else []

    def finish(self) -> list[SourceMeta]:
        """Once the partitions are written, store the ledgers and describe the sources."""
        seen = self._seen.extended(self.inputs, self._damaged)
        files = store_files(self._index, seen) if "source_by" in self.options else seen
        options, schema = self._stages.options | self._tokens.options, self._records.schema
        splitting = self.routing.splitting
        ledger = Ledger(self.name, files, schema, options, splitting, (), {}, self._shown)
        recipe = summary.recipe(self._given, options)
        for update in self.targets[-1].updates:
            recipe += summary.update_recipe(update.options)
        with Pool(16) as pool:
            return list(pool.map(lambda one: one.finish(ledger, recipe, self._index), self.targets))

    def _plan(self) -> None:
        """Settle all that does not depend on the records."""
        settings, history = self._settings, self._history
        old = next((one.source for one in self._olds.values()), None)
        self.options = options = history.options if history else settings.stages
        self.routing = routing = Routing.of(options, self._derived, history, old)
        self.seed = settings.seed
        key = routing.splitting.key if routing.splitting and routing.keeps_splits else None
        self._stages = Stages(
            options,
            settings.storage_options,
            protected=key,
            must_matter=["join"] if old else OPTIONS,
        )
        self._first_row = sum(one.source.rows for one in self._olds.values())
        self._tokens = TokenStages(self.name, options, settings, self._first_row)
        self._shaping = Shaping(
            source_by=options.get("source_by"),
            seed=settings.seed,
            columns=options.get("columns"),
            tokenizing=self._tokens.tokenizing,
            documents=self._tokens.documents,
            **routing.to_apply(),
        )
        attributes, by_bucket = settings.attributes, settings.bucket_attributes
        if by_bucket and routing.bucketing is None:
            raise ArgumentError("It has bucket_attributes, but no bucket.")
        self.given_buckets = list(by_bucket)
        if old is not None:
            attributes = unchanged(old.attributes, attributes)
        elif self._derived:
            attributes = self._derived.attributes(attributes)
        if self._derived and routing.keeps_buckets:
            carried = self._derived.bucket_attributes()
            names = {*carried, *by_bucket}
            by_bucket = {n: {**carried.get(n, {}), **by_bucket.get(n, {})} for n in names}
        self._labels = Labels(routing.bucketing, attributes, by_bucket)

    def _scan(self, work: Work, total_bytes: int) -> Records:
        rejects = work.rejects(self.name)
        with work.report.stage(f"Reading {self.name}", self.input_bytes, "B") as progress:
            found = (self._lists.scan if self._lists else scan)(
                self.inputs,
                self._settings.reading,
                run=work.reader(total_bytes),
                scratch=work.subfolder(),
                rejects=rejects,
                schema=self._history.ledger.schema if self._history else None,
                shown=self._history.ledger.shown if self._history else None,
                progress=progress,
            )
        self._shown, self._damaged = found.shown, set(found.damaged)
        self.notes += found.notes
        for warning in found.warnings:
            work.report.warn(f"Source {self.name!r}: {warning}.")
        if found.rejected:
            note = f"rejected {counted(found.rejected, 'bad row')}, listed in {rejects}"
            self.notes.append(note)
            if not work.report.shown:
                work.report.warn(f"Source {self.name!r} {note}.")
        return Records(found.schema, [piece for piece in found.pieces if piece.rows])

    @contextmanager
    def _naming_an_idle_probe(self) -> Iterator[None]:
        """A stage may miss a field because `probe` was given, but had no media to read."""
        reading = self._settings.reading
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

    def _shaped(self, work: Work) -> tuple[pa.Schema, Mapping[Place, Sequence[Piece]]]:
        """The stored fields, and each place's pieces."""
        stages, shaping, title = self._stages, self._shaping, f"Shaping {self.name}"
        records = stages.with_values(self._records, work)
        schema = shaping.stored_schema(records.schema)
        given, records = records.schema, stages.with_flags(records, work)
        # Manifests cost more to parse again than to spill, but an index is cheap to read twice.
        if records.pieces and (
            shaping.needs_spill or records.costly or (stages.filters and not self._derived)
        ):
            found, tallies = reshape(
                records,
                self._origins,
                replace(shaping, filters=tuple(stages.filters)),
                first_row=self._first_row,
                work=work,
                title=title,
            )
            stages.count(tallies, work)
            self.unsplit = sum(tally.get("unsplit", 0) for tally in tallies)
        else:
            found = _grouped(self._origins, stages.sifted(records, schema, work, title))
        return self._tokens.finish(given, schema, found, work)

    def _target(self, name: str, schema: pa.Schema, found: _Found, work: Work) -> Target:
        """The source `name` with its new records, once they have been through its updates."""
        old = self._olds.get(name)
        updates = updates_of(name, self._olds, self._history)
        keys = [key for key, pieces in found.items() for _ in pieces]
        records = Records(schema, [piece for pieces in found.values() for piece in pieces])
        # The new inputs may have settled the type of a field that was always null or always `[]`.
        settled = self._history is not None and self._records.schema != self._history.ledger.schema
        for _, options in updates if keys or settled else ():
            stages = Stages(options, self._settings.storage_options, must_matter=())
            records = stages.run(records, work, f"Shaping {name}")
            keys = [key for key, piece in zip(keys, records.pieces, strict=True) if piece.rows]
            records = replace(records, pieces=[piece for piece in records.pieces if piece.rows])
            if "source_by" not in self.options:
                self._stages.notes += stages.notes
        schema = records.schema
        if old is not None:
            schema = _settled(old.source.schema, schema) if settled else old.source.schema
            records = records.fitted(schema) if keys else Records(schema, [])
            if schema != old.source.schema:
                new = [f"{f.name} ({f.type})" for f in schema if f not in old.source.schema]
                rows = counted(old.source.rows, "record")
                self.notes.append(f"wrote {rows} again, for the first values of {', '.join(new)}")
        digests = old.ledger.digests if old and old.ledger else {}
        target = Target(name, old and old.source, digests, updates)
        target.take(schema, _grouped(keys, records.pieces), self._labels, self._index)
        return target


def _settled(old: pa.Schema, new: pa.Schema) -> pa.Schema:
    types = dict(zip(new.names, new.types, strict=True))
    return pa.schema([field.with_type(types.get(field.name, field.type)) for field in old])


def _grouped(keys: Sequence[K], pieces: Sequence[Piece]) -> dict[K, list[Piece]]:
    found = defaultdict(list)
    for key, piece in zip(keys, pieces, strict=True):
        if piece.rows:
            found[key].append(piece)
    return found


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ManifestError) as error:
        error.args = (f"Source {name!r}: {error}",)
        raise
