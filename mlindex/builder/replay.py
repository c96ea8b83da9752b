"""`Update`: the stages of one update, for the stored records and for those of later builds."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from mlindex.engine.records import Records
from mlindex.engine.steps import Cast, SetField
from mlindex.stages.base import Context, ListStage
from mlindex.stages.operands import Operand
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.rename import Rename
from mlindex.storage.ranges import MARK

_MOST_UNSPILLED = 8  # Each update wraps the pieces again, and a read goes down through them all.


@dataclass(frozen=True)
class Update:
    """The `stages` that `writer` applied to `splits`, or to all.

    `moved` has the URL that an archive or a folder of media had then, by the one that it has now.
    """

    writer: str
    stages: Pipeline
    splits: tuple[str, ...] = ()
    moved: Mapping[str, str] = field(default_factory=dict)

    def saved(self) -> dict[str, Any]:
        return vars(self) | {"stages": self.stages.saved()}

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "Update":
        splits, moved = tuple(saved.get("splits", ())), saved.get("moved", {})
        return cls(saved["writer"], Pipeline.load(saved["stages"]), splits, moved)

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

    def with_filters(self, change: Callable[[Any], Any]) -> "Update":
        """For one that `only_removes`. A filter that `change` turns into None is left out."""
        lists = (stage for stage in self.stages if isinstance(stage, ListStage))
        stages = (replace(one, items=tuple(filter(None, map(change, one.items)))) for one in lists)
        return replace(self, stages=Pipeline.of(stage for stage in stages if stage.items))

    def renamed(self, new_names: Mapping[str, str]) -> "Update":
        return self.with_filters(lambda one: replace(one, operand=one.operand.renamed(new_names)))

    def after_moves(self, moved: Mapping[str, str]) -> "Update":
        then = {new: former_path(old, self.moved) for new, old in moved.items()}
        return replace(self, moved={**self.moved, **then})

    def apply(self, records: Records, context: Context) -> Records:
        """The records of other splits get only what keeps their fields alike."""
        if self.moved:
            return self._apply_to_former_paths(records, context)
        if not self.splits:
            return self.stages.apply(records, context)
        chosen = records.in_places(lambda place: place.split in self.splits)
        chosen = self.stages.apply(chosen, context)
        others = records.in_places(lambda place: place.split not in self.splits)
        if rename := self.stages.get(Rename):
            others = rename.apply(others, context)
        if others.schema != chosen.schema:
            others = others.mapped(Cast(chosen.schema))
        pairs = (zip(one.places, one.pieces, strict=True) for one in (chosen, others))
        return chosen.with_pieces(itertools.chain(*pairs))

    def _apply_to_former_paths(self, records: Records, context: Context) -> Records:
        texts = {one.name for one in records.schema if pa.types.is_string(one.type)}
        former = {
            n: f"__former_{n}__" for n in texts & {one.operand.field for one in self.filters()}
        }
        extended = records
        for name, stand_in in sorted(former.items()):
            extended = extended.mapped(_FormerPaths(stand_in, (name,), self.moved))
        kept = replace(self.renamed(former), moved={}).apply(extended, context)
        return kept.narrowed(records.schema.names)


def former_path(path: str, moved: Mapping[str, str]) -> str:
    head = path.partition(MARK)[0]
    while head and head not in moved:
        head = head.rpartition("/")[0]
    return moved[head] + path[len(head) :] if head else path


@dataclass(frozen=True)
class _FormerPaths(SetField):
    moved: Mapping[str, str]

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        paths = batch[self.fields[0]].to_pylist()
        return pa.array([path and former_path(path, self.moved) for path in paths], pa.string())


def replayed(
    records: Records, updates: Sequence[Update], context: Context, *, even_empty: bool = False
) -> tuple[Records, list[Update]]:
    """New records after `updates`, and those as they stand afterwards."""
    settled, wrapped = [], 0
    for group in _groups(updates):
        if not (records.rows or even_empty):
            settled += group
            continue
        before, own = records.pieces, replace(context, mode="replay", stages={}, notes=[])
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
        return (update.splits, update.moved) if update.only_removes else object()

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


def applicable(removals: Iterable[Update], schema: pa.Schema, wanted: bool) -> list[Update]:
    """The parts of `removals` whose fields `schema` has, or if not `wanted`, the other parts."""

    def fits(operand: Operand) -> bool:
        return (operand.top_field(schema) in schema.names) == wanted

    parts = (one.with_filters(lambda item: fits(item.operand) and item) for one in removals)
    return [part for part in parts if part.stages]
