"""Removals outlive a source: one that replaces it, or is derived from it, takes them over."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from mlindex.builder.appending import Existing
from mlindex.builder.known_files import Moves
from mlindex.builder.ledger import Ledger
from mlindex.builder.replay import Update, replayed
from mlindex.engine.records import Records
from mlindex.errors import ArgumentError
from mlindex.stages.base import Context
from mlindex.stages.copy_media import CopyMedia
from mlindex.stages.key_lists import Exclude
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.source_by import SourceBy
from mlindex.stages.where import Condition, Where
from mlindex.wording import counted, option


def of_replaced(
    ledgers: Mapping[str, Ledger], stages: Pipeline, moved: Moves, *, of_builds: bool
) -> Iterator[Update]:
    """The removals of the sources that `stages` make again, from files that have `moved` since.

    `ledgers` are by the sources' values of `source_by`. A list of the old build, or a threshold,
    gives way to one that `stages` have for the same field.
    """
    where, exclude = stages.get(Where), stages.get(Exclude)
    limited = {one.operand for one in where.items} if where else set()
    listed = {one.operand for one in exclude.items} if exclude and not moved else set()

    def stays(removal: Update, item: Any) -> bool:
        if not removal.writer:
            return of_builds and item.operand not in listed
        is_threshold = isinstance(item, Condition) and item.operator[0] in "<>"
        return not (is_threshold and item.operand in limited)

    for removal in _of_family(ledgers, stages.get(SourceBy)):
        removal = removal.with_filters(one for one in removal.filters() if stays(removal, one))
        if removal.stages:
            yield removal.after_moves(moved)


def check_copied_paths(removals: Iterable[Update], family: Iterable[Existing]) -> None:
    """Stop if an update removed records by the paths of copies, which a new build changes."""
    fields = {item.operand.field for one in removals if one.writer for item in one.filters()}
    for source, ledger in family:
        copied = (ledger and ledger.stages.get(CopyMedia)) or CopyMedia.of_recipe(source.recipe)
        if copied:
            for field in fields:
                copied.check_removal(field)


def _of_family(ledgers: Mapping[str, Ledger], source_by: SourceBy | None) -> Iterator[Update]:
    """Each removal once. One that only some sources had stays theirs, if they are made again."""
    removals, owners = dict[str, Update](), defaultdict(list)
    for part, ledger in ledgers.items():
        for removal in ledger.all_removals(as_built=True):
            removals[removal.identity] = removal
            owners[removal.identity].append(part)
    divides_alike = all(one.stages.get(SourceBy) == source_by for one in ledgers.values())
    for identity, removal in removals.items():
        if not divides_alike:
            yield replace(removal, sources=())
        elif len(owners[identity]) < len(ledgers):
            yield replace(removal, sources=tuple(owners[identity]))
        else:
            yield removal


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
        ready, waiting = [], []
        for removal in self._waiting:
            can_apply = placed or not removal.is_limited
            now, later = _divided(removal, records.schema if can_apply else pa.schema([]))
            ready += [now] if now.stages else []
            waiting += [later] if later.stages else []
        self._applied, self._waiting = [*self._applied, *ready], waiting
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


def _divided(removal: Update, schema: pa.Schema) -> tuple[Update, Update]:
    """The part of `removal` whose fields `schema` has, and the rest."""
    known, others = list[Any](), list[Any]()
    for item in removal.filters():
        (known if item.operand.top_field(schema) in schema.names else others).append(item)
    return removal.with_filters(known), removal.with_filters(others)


def _made_by(stages: Iterable[str]) -> str:
    return f"set by {' and '.join(sorted(stages))}" if stages else "as it is read"
