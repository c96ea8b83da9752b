"""`Update`: the stages of one update, for the stored records and for those of later builds.

Removals outlive a source: one that replaces it, or is derived from it, takes them over.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from mlindex.builder.known_files import Moves
from mlindex.engine.records import Records
from mlindex.engine.spills import Place
from mlindex.engine.steps import Cast, SetField
from mlindex.errors import ArgumentError
from mlindex.stages.base import Context, ListStage, Overwrote
from mlindex.stages.key_lists import Exclude, Include
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.rename import Rename
from mlindex.stages.where import NoneOf, Where
from mlindex.storage.ranges import MARK
from mlindex.wording import counted, option

_MOST_UNSPILLED = 8  # Each update wraps the pieces again, and a read goes down through them all.
_FILTERS: tuple[type[ListStage[Any]], ...] = (Where, Include, Exclude)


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

    def saved(self) -> Any:
        return vars(self)

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "Update":
        limits = {name: tuple(saved.get(name, ())) for name in ("splits", "sources")}
        return cls(**{**saved, **limits, "stages": Pipeline.load(saved["stages"])})

    def __str__(self) -> str:
        splits = (f"--split {name}" for name in self.splits)
        return " ".join(["update", *splits, *self.stages.lines()])

    @property
    def only_removes(self) -> bool:
        return all(stage.removes for stage in self.stages)

    @property
    def is_limited(self) -> bool:
        return bool(self.splits or self.sources)

    def filters(self) -> Iterator[Any]:
        """Its conditions and lists of keys, each of which has an `operand`."""
        return (one for kind in _FILTERS for one in self.stages[kind].items)

    def only(self, wanted: Callable[[Any], bool]) -> "Update":
        """The removal that has only some of its `filters`."""
        return self._with_filters(partial(filter, wanted))

    def renamed(self, new_names: Mapping[str, str]) -> "Update":
        """This removal, for fields that have other names."""
        overwrote = self.overwrote and renamed_keys(self.overwrote, new_names)
        return replace(self, overwrote=overwrote)._with_filters(
            lambda items: (replace(one, operand=one.operand.renamed(new_names)) for one in items)
        )

    def _with_filters(self, change: Callable[[Sequence[Any]], Iterable[Any]]) -> "Update":
        stages = (kind(tuple(change(self.stages[kind].items))) for kind in _FILTERS)
        return replace(self, stages=Pipeline.of(stages))

    def after_moves(self, moved: Moves) -> "Update":
        every = dict(self.moved)
        for new, olds in moved.items():
            urls = (url for old in olds for url in (*_former(old, self.moved), old))
            every[new] = list(dict.fromkeys(urls))
        return replace(self, moved=every)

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
        takedown = plain.only(lambda one: type(one) is NoneOf or one in self.stages[Exclude].items)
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

    def kind(update: Update) -> object:
        """Consecutive removals run as one, since their order does not matter."""
        return (update.splits, update.sources, update.moved) if update.only_removes else object()

    settled, wrapped = [], 0
    for group in (list(some) for _, some in itertools.groupby(updates, kind)):
        if records.rows or even_empty:
            own = replace(context, mode="replay", stages={}, notes=[], overwrote={})
            first, before = group[0], records.pieces
            records = (_joined(group) if first.only_removes else first).apply(records, own)
            if not first.only_removes:
                group = [replace(first, stages=Pipeline.of(own.stages.values()))]
            wrapped += any(a is not b for a, b in zip(before, records.pieces, strict=True))
        if wrapped >= _MOST_UNSPILLED:
            records, wrapped = replace(records, costly=True).rereadable(context.work), 0
        settled += group
    return records.rereadable(context.work), settled


def _joined(removals: Sequence[Update]) -> Update:
    stages = (
        kind(tuple(one for removal in removals for one in removal.stages[kind].items))
        for kind in _FILTERS
    )
    return replace(removals[0], stages=Pipeline.of(stages))


class Removals:
    """Applies each removal as soon as a build's records have its field and, if need be, a place.

    With `asks`, a removal that drops a record stops the build.
    """

    def __init__(self, removals: Iterable[Update], *, asks: bool = False) -> None:
        self._waiting, self._applied, self._asks = list(removals), list[Update](), asks

    def __iter__(self) -> Iterator[Update]:
        return iter([*self._applied, *self._waiting])

    @property
    def need_places(self) -> bool:
        return any(one.is_limited for one in self._waiting)

    def rename(self, new_names: Mapping[str, str]) -> None:
        self._waiting = [one.renamed(new_names) for one in self._waiting]

    def apply(self, records: Records, context: Context, *, placed: bool) -> Records:
        def has_field(one: Any) -> bool:
            return bool(one.operand.is_in(records.schema))

        ready, waiting = [], []
        for removal in self._waiting:
            if placed or not removal.is_limited:
                ready.append(removal.only(has_field))
                removal = removal.only(lambda one: not has_field(one))
            waiting.append(removal)
        ready, self._waiting = ([one for one in some if one.stages] for some in (ready, waiting))
        self._applied += ready
        left = replayed(records, ready, context)[0] if ready else records
        if left.rows < records.rows:
            dropped = counted(records.rows - left.rows, "record")
            if self._asks:
                raise ArgumentError(
                    f"It would bring back {dropped} that an update removed. Pass "
                    f"{option('keep_removals', True)} to leave those out, or "
                    f"{option('keep_removals', False)} to have them back."
                )
            context.notes.append(f"dropped {dropped} that had been removed before")
        return left

    def check_same_values(self, read: Sequence[str], overwrote: Mapping[str, list[str]]) -> None:
        """Stop if a field that is `read` from the inputs is not changed as it was for a removal."""
        for removal in (one for one in self if one.overwrote is not None):
            for item in removal.filters():
                field = item.operand.top_field(pa.schema(dict.fromkeys(read, pa.null())))
                then, now = (
                    set((one or {}).get(field, ())) for one in (removal.overwrote, overwrote)
                )
                if field in read and then != now:
                    raise ArgumentError(
                        f"Records were removed from it by `{item}`, with {field} {_made_by(then)}. "
                        f"The new ones have it {_made_by(now)}, so those could be back. Make it as "
                        f"it was, or pass {option('keep_removals', True)} to go by the new values, "
                        f"or {option('keep_removals', False)} to forget the removals."
                    )

    def check_all_applied(self) -> None:
        for one in (one for removal in self._waiting for one in removal.filters()):
            raise ArgumentError(
                f"Records were removed from it by `{one}`, but the new ones have no {one.operand}, "
                f"so those could be back. Give them that field, as with {option('join')} or "
                f"{option('rename')}, or pass {option('keep_removals', False)}."
            )


def _made_by(stages: Iterable[str]) -> str:
    return f"set by {' and '.join(sorted(stages))}" if stages else "as it is read"
