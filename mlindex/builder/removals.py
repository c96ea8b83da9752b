"""Removals outlive a source: one that replaces it, or is derived from it, takes them over."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mlindex.builder.ledger import Ledger
from mlindex.builder.replay import Update, applicable, replayed
from mlindex.engine.records import Records
from mlindex.errors import ArgumentError
from mlindex.index.node import read_checked
from mlindex.index.root import key_list_path
from mlindex.stages.base import Context
from mlindex.stages.key_lists import Exclude
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.rename import Rename
from mlindex.stages.where import Condition, Where
from mlindex.storage import Location
from mlindex.wording import counted, option


def distinct(removals: Iterable[Update]) -> list[Update]:
    """The sources of a family have been through the same updates."""
    return list({repr(one.saved()): one for one in removals}.values())


def of_replaced(
    ledgers: Sequence[Ledger], stages: Pipeline, moved: Mapping[str, str], *, of_builds: bool
) -> list[Update]:
    """The removals of the sources that `stages` make again, from files that have `moved` since.

    A list of the old build, or a threshold, gives way to one that `stages` have for the same field.
    """
    where, exclude = stages.get(Where), stages.get(Exclude)
    limited = {one.operand for one in where.items} if where else set()
    listed = {one.operand for one in exclude.items} if exclude and not moved else set()

    def is_limit(one: Any) -> bool:
        return isinstance(one, Condition) and one.operator[0] in "<>" and one.operand in limited

    found = []
    for removal in distinct(
        one for ledger in ledgers for one in ledger.all_removals(as_built=True)
    ):
        if removal.writer:
            found.append(removal.with_filters(lambda one: not is_limit(one) and one))
        elif of_builds:
            found.append(removal.with_filters(lambda one: one.operand not in listed and one))
    return [one.after_moves(moved) for one in found if one.stages]


def copy_keys(removals: Iterable[Update], source: Location, index: Location) -> None:
    for text in {name for one in removals for name in one.stages.key_files()}:
        name = bytes.fromhex(text)
        (index / key_list_path(name)).write(read_checked(source / key_list_path(name), name))


class Removals:
    """Applies each removal after a build's own filters, or at its end if only then is it possible.

    `kept` are for the new ledger. With `asks`, a removal that drops a record stops the build.
    """

    def __init__(self, removals: Sequence[Update], stages: Pipeline, *, asks: bool = False) -> None:
        self.kept: list[Update] = []
        self.waiting, self._asks = list(removals), asks
        rename = stages.get(Rename)
        self._new_names = rename.new_names if rename else {}

    def apply(self, records: Records, context: Context, *, placed: bool) -> Records:
        """Only records that are `placed` have their splits."""
        later = [one for one in self.waiting if one.splits and not placed]
        ready = [one for one in self.waiting if placed or not one.splits]
        new = {a: b for a, b in self._new_names.items() if a not in records.schema.names}
        ready = [one.renamed(new) for one in ready] if new else ready
        now = applicable(ready, records.schema, True)
        self.waiting = [*applicable(ready, records.schema, False), *later]
        self.kept += now
        if not now:
            return records
        left, _ = replayed(records, now, context)
        if dropped := records.rows - left.rows:
            if self._asks:
                raise ArgumentError(
                    f"It would bring back {counted(dropped, 'record')} that an update removed. "
                    f"Pass {option('keep_removals', True)} to leave those out, or "
                    f"{option('keep_removals', False)} to have them back."
                )
            context.notes.append(
                f"dropped {counted(dropped, 'record')} that had been removed before"
            )
        return left

    def check_all_applied(self) -> None:
        for one in (one for removal in self.waiting for one in removal.filters()):
            raise ArgumentError(
                f"Records were removed from it by `{one}`, but the new ones have no {one.operand}, "
                f"so those could be back. Give them that field, as with {option('join')} or "
                f"{option('rename')}, or pass {option('keep_removals', False)}."
            )
