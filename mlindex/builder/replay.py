"""`Update`: the stages of one update, for the stored records and for those of later builds."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from mlindex.builder.known_files import Moves
from mlindex.engine.records import Records
from mlindex.engine.spills import Place
from mlindex.engine.steps import Cast, SetField
from mlindex.stages.base import Context, ListStage, Overwrote
from mlindex.stages.key_lists import Exclude
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.rename import Rename
from mlindex.stages.where import NoneOf
from mlindex.storage.ranges import MARK

_MOST_UNSPILLED = 8  # Each update wraps the pieces again, and a read goes down through them all.


@dataclass(frozen=True)
class Update:
    """The `stages` that `writer` applied to `splits`, or to all. A build's list has no `writer`.

    The rest is for a removal that another source takes over.

    Attributes:
        sources: The values of `source_by` that it is limited to, if any.
        moved: The URLs by which its lists may know archives or folders of media.
        overwrote: As in `Context`, or None if an earlier release made it.
    """

    writer: str
    stages: Pipeline
    splits: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    moved: Moves = field(default_factory=dict)
    overwrote: Overwrote | None = None

    def saved(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)} | {
            "stages": self.stages.saved()
        }

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "Update":
        limits = {name: tuple(saved.get(name, ())) for name in ("splits", "sources")}
        return cls(**{**saved, **limits, "stages": Pipeline.load(saved["stages"])})

    @cached_property
    def identity(self) -> str:
        return repr(self.saved())

    def __str__(self) -> str:
        splits = (f"--split {name}" for name in self.splits)
        return " ".join(["update", *splits, *self.stages.lines()])

    @property
    def only_removes(self) -> bool:
        return all(stage.removes for stage in self.stages)

    def filters(self) -> Iterator[Any]:
        """Its conditions and lists of keys, each of which has an `operand`."""
        stages = (one for one in self.stages if one.removes and isinstance(one, ListStage))
        return (item for stage in stages for item in stage.items)

    @property
    def is_limited(self) -> bool:
        return bool(self.splits or self.sources)

    def with_filters(self, wanted: Iterable[Any]) -> "Update":
        """This removal with only some of its `filters`."""
        kept = set(map(id, wanted))
        return self._with_items(lambda items: (one for one in items if id(one) in kept))

    def renamed(self, new_names: Mapping[str, str]) -> "Update":
        """This removal, for fields that have other names."""
        overwrote = self.overwrote and renamed_keys(self.overwrote, new_names)
        return replace(self, overwrote=overwrote)._with_items(
            lambda items: (replace(one, operand=one.operand.renamed(new_names)) for one in items)
        )

    def _with_items(self, change: Callable[[Sequence[Any]], Iterable[Any]]) -> "Update":
        lists = (stage for stage in self.stages if isinstance(stage, ListStage))
        stages = (replace(one, items=tuple(change(one.items))) for one in lists)
        return replace(self, stages=Pipeline.of(stage for stage in stages if stage.items))

    def after_moves(self, moved: Moves) -> "Update":
        then = {
            new: list(
                dict.fromkeys(url for old in olds for url in (*_former(old, self.moved), old))
            )
            for new, olds in moved.items()
        }
        return replace(self, moved={**self.moved, **then})

    def covers(self, place: Place) -> bool:
        in_splits = not self.splits or place.split in self.splits
        return in_splits and (not self.sources or place.source in self.sources)

    def apply(self, records: Records, context: Context) -> Records:
        """The records that it does not cover get only what keeps their fields alike."""
        if self.moved:
            return self._apply_to_former_paths(records, context)
        if not self.is_limited:
            return self.stages.apply(records, context)
        chosen = self.stages.apply(records.in_places(self.covers), context)
        others = records.in_places(lambda place: not self.covers(place))
        if rename := self.stages.get(Rename):
            others = rename.apply(others, context)
        if others.schema != chosen.schema:
            others = others.mapped(Cast(chosen.schema))
        pairs = (zip(one.places, one.pieces, strict=True) for one in (chosen, others))
        return chosen.with_pieces(itertools.chain(*pairs))

    def _apply_to_former_paths(self, records: Records, context: Context) -> Records:
        """A takedown may name any path that a file has had. Other filters see its first."""
        plain, names = replace(self, moved={}), records.schema.names
        listed = (self.stages.get(Exclude) or Exclude(())).items
        takedown = plain.with_filters([*listed, *(f for f in self.filters() if type(f) is NoneOf)])
        texts = {one.name for one in records.schema if pa.types.is_string(one.type)}
        paths = sorted(texts & {one.operand.field for one in self.filters()})
        former = {name: f"__former_{name}__" for name in paths}
        for number in range(max(map(len, self.moved.values()))):
            for name in paths:
                records = records.mapped(_FormerPaths(former[name], (name,), self.moved, number))
            removal = takedown if number else plain
            records = removal.renamed(former).apply(records, context).narrowed(names)
        return takedown.apply(records, context)


def renamed_keys(overwrote: Overwrote, new_names: Mapping[str, str]) -> Overwrote:
    return {new_names.get(name, name): stages for name, stages in overwrote.items()}


def _former(path: str, moved: Moves) -> list[str]:
    """What `path` was before its file, or a folder above that, was moved."""
    head = path.partition(MARK)[0]
    while head and head not in moved:
        head = head.rpartition("/")[0]
    return [old + path[len(head) :] for old in moved[head]] if head else []


@dataclass(frozen=True)
class _FormerPaths(SetField):
    """Each path as it was in the place with this `number`, if it has been in so many."""

    moved: Moves
    number: int

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        paths = batch[self.fields[0]].to_pylist()
        former = (path and [*_former(path, self.moved)[self.number :], path][0] for path in paths)
        return pa.array(former, pa.string())


def replayed(
    records: Records, updates: Sequence[Update], context: Context, *, even_empty: bool = False
) -> tuple[Records, list[Update]]:
    """New records after `updates`, and those as they stand afterwards."""
    settled, wrapped = [], 0
    for group in _groups(updates):
        if not (records.rows or even_empty):
            settled += group
            continue
        before, own = (
            records.pieces,
            replace(context, mode="replay", stages={}, notes=[], overwrote={}),
        )
        records = _joined(group).apply(records, own)
        changes = not group[0].only_removes
        settled += (
            [replace(group[0], stages=Pipeline.of(own.stages.values()))] if changes else group
        )
        wrapped += any(a is not b for a, b in zip(before, records.pieces, strict=True))
        if wrapped >= _MOST_UNSPILLED:
            records, wrapped = replace(records, costly=True).rereadable(context.work), 0
    return records.rereadable(context.work), settled


def _groups(updates: Iterable[Update]) -> Iterator[list[Update]]:
    """Each update alone, but consecutive removals together, since their order does not matter."""

    def kind(update: Update) -> object:
        return (update.splits, update.sources, update.moved) if update.only_removes else object()

    return (list(group) for _, group in itertools.groupby(updates, kind))


def _joined(group: Sequence[Update]) -> Update:
    if len(group) == 1:
        return group[0]
    kinds: dict[type[ListStage[Any]], list[Any]] = {}
    for stage in (stage for update in group for stage in update.stages):
        assert isinstance(stage, ListStage)
        kinds.setdefault(type(stage), []).extend(stage.items)
    return replace(
        group[0], stages=Pipeline.of(kind(tuple(items)) for kind, items in kinds.items())
    )
