"""The stages that a build and an update share: from `rename` to `exclude`."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from mlindex.builder.options import OPTIONS, Options
from mlindex.builder.running import Needs, Work
from mlindex.builder.spills import Tally
from mlindex.errors import ArgumentError
from mlindex.index.arrays import empty_batch
from mlindex.stages.compute import computed
from mlindex.stages.filters import Filter, Flagged, Sifted, flag_name, sift
from mlindex.stages.joins import Joining
from mlindex.stages.key_lists import KeyList, key_lists_in
from mlindex.stages.keys import Key, top_field
from mlindex.stages.operands import Operand
from mlindex.stages.records import Records
from mlindex.storage import StorageOptions
from mlindex.wording import counted, option


def needs_of(options: Options, storage_options: StorageOptions | None) -> Needs:
    sides = [join.table for join in options.get("join", ())]
    sides += [side for listed in key_lists_in(options) for side in listed.given]
    # A function may hold a model, which would be sent to another process with every task.
    functions = any(transform.function for transform in options.get("transform", ()))
    return Needs([place for side in sides for place in side.places(storage_options)], functions)


class Stages:
    """One source's way through the stages: `with_values`, `with_flags`, and then `count`.

    `protected` is the key that the records' splits were made by, after any renaming. Only the
    stages in `must_matter` get a warning for changing nothing: an append's few records may well
    pass every filter.
    """

    def __init__(
        self,
        options: Options,
        storage_options: StorageOptions | None,
        *,
        protected: Operand | None = None,
        must_matter: Container[str] = OPTIONS,
    ) -> None:
        self.options = dict(options)  # Lists of keys are replaced as they are hashed.
        self.notes: list[str] = []
        self.filters: list[Filter] = []
        self.filtered_schema = pa.schema([])  # What the filters look at, after `run`.
        self._storage_options, self._protected = storage_options, protected
        self._must_matter = must_matter
        self._joinings: dict[int, Joining] = {}
        self._lists: list[tuple[str, KeyList, int]] = []

    @property
    def changes_values(self) -> bool:
        return any(name in self.options for name in ("rename", "join", "compute", "transform"))

    def schema_after(self, schema: pa.Schema, work: Work) -> pa.Schema | None:
        """Check the stages against `schema`. What a transform gives is not known until it runs."""
        records = self._before_transform(Records(schema, []), work)
        if "transform" in self.options:
            for transform in self.options["transform"]:
                transform.loaded()
            return None
        self._check_filters(records.schema)
        return records.schema

    def with_values(self, records: Records, work: Work) -> Records:
        """The records after the stages that change their fields."""
        records = self._before_transform(records, work)
        for transform in self.options.get("transform", ()):
            key = self._protected and top_field(self._protected, records.schema)
            records = transform.apply(records.measured(work), key, work)
        self._check_filters(records.schema)
        return records

    def with_flags(self, records: Records, work: Work) -> Records:
        """The records with a flag for each list of keys, which `filters` then go by."""
        self.filters = list(self.options.get("where", ()))
        for flag in ("include", "exclude"):
            lists = []
            for given in self.options.get(flag, ()):
                numerals = pa.types.is_integer(given.field.values(empty_batch(records.schema)).type)
                lists.append(
                    replace(given, hashed=given.stored(numerals, self._storage_options, work))
                )
                name = flag_name(len(self._lists))
                records = records.measured(work).rereadable(work, "Transforming")
                records, used = lists[-1].marking(records, name, work)
                self.filters.append(Flagged(Operand(name), flag == "include"))
                self._lists.append((flag, lists[-1], used))
            if lists:
                self.options[flag] = tuple(lists)
        return records

    def sifted(self, records: Records, schema: pa.Schema, work: Work, title: str) -> list[Sifted]:
        """What `filters` leave of each flagged piece, with the fields of `schema`."""
        if self.filters or records.costly:
            records = records.measured(work).rereadable(work, "Transforming")
        pieces, tallies = sift(records, self.filters, schema.names, work, title)
        self.count(tallies, work)
        return pieces

    def run(self, records: Records, work: Work, title: str) -> Records:
        """All the stages and `columns`, as an update has them. Some pieces may be left empty."""
        columns = self.options.get("columns")
        if (checked := self.schema_after(records.schema, work)) is not None and columns:
            Records(checked, []).selected(columns)
        records = self.with_values(records, work)
        self.filtered_schema = records.schema
        schema = records.selected(columns or records.schema.names).schema
        return Records(schema, self.sifted(self.with_flags(records, work), schema, work, title))

    def count(self, tallies: Iterable[Tally], work: Work) -> None:
        """Note what each filter dropped, from the tallies of the tasks that applied them."""
        tallies = [tally for tally in tallies if "failed" in tally]
        failed = [sum(one["failed"][n] for one in tallies) for n in range(len(self.filters))]
        where = self.options.get("where", ())
        for condition, count in zip(where, failed, strict=False):
            self.notes.append(
                f"dropped {counted(count, 'record')}, keeping those where {condition}"
            )
            self._effect(work, "where", option("where", str(condition)), count, "dropped no record")
        for (flag, listed, used), count in zip(self._lists, failed[len(where) :], strict=True):
            assert listed.hashed is not None
            entries = listed.hashed.entries
            self.notes.append(
                f"dropped {counted(count, 'record')} whose {listed.field} is "
                f"{'not ' * (flag == 'include')}in {listed.label}; {entries - used:,} of its "
                f"{counted(entries, 'key')} matched nothing"
            )
            why = "all are listed" if used else f"none of its {counted(entries, 'key')} matched"
            self._effect(work, flag, f"{option(flag)} {listed}", count, f"dropped no record: {why}")
        if len(self.filters) > 1:
            dropped = sum(tally["dropped"] for tally in tallies)
            self.notes.append(f"dropped {counted(dropped, 'record')} in all")

    def _before_transform(self, records: Records, work: Work) -> Records:
        records = records.renamed(self.options.get("rename", ()))
        for number, given in enumerate(self.options.get("join", ())):
            if number not in self._joinings:
                self._joinings[number] = Joining.open(
                    given, records.schema, self._storage_options, work
                )
            joining = self._joinings[number]
            self._protect(joining.fields.names, records.schema, "join")
            if not records.pieces:
                records = replace(records, schema=joining.schema(records.schema))
                continue
            records, matched, note = joining.apply(records.measured(work), work)
            self.notes.append(note)
            self._effect(work, "join", str(given), matched, f"matched no record on {given.on}")
        for name, sql in self.options.get("compute", ()):
            self._protect([name], records.schema, "compute")
            records = computed(records, name, sql)
        return records

    def _check_filters(self, schema: pa.Schema) -> None:
        batch = empty_batch(schema)
        for condition in self.options.get("where", ()):
            condition.mask(batch)
        for listed in key_lists_in(self.options):
            Key(listed.field).hashes(batch)

    def _protect(self, names: Sequence[str], schema: pa.Schema, flag: str) -> None:
        if self._protected and (key := top_field(self._protected, schema)) in names:
            raise ArgumentError(
                f"{option(flag)} would change {key!r}, the key that the splits were made by, so a "
                "key could end up in two splits. Give the new values another name, or build from "
                f"this index with {option('holdout')} to split it again."
            )

    def _effect(self, work: Work, name: str, stage: str, count: int, otherwise: str) -> None:
        if name in self._must_matter:
            work.report.effect(stage, changed=bool(count), otherwise=f"{stage} {otherwise}.")
