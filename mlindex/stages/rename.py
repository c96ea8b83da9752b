"""`--rename`: other names for some fields."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from mlindex.engine.records import Records
from mlindex.engine.steps import Select
from mlindex.errors import ArgumentError, unknown
from mlindex.stages.base import Context, Flag, ListStage
from mlindex.stages.options import Pair, field_name, pairs
from mlindex.wording import option


@dataclass(frozen=True)
class Rename(ListStage[Pair]):
    """All happen at once, so two fields can swap names."""

    name = "rename"
    flags = (Flag("rename", "OLD=NEW", "give a field another name", repeatable=True),)
    sets_fields = True
    idempotent = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        given = pairs("rename", options["rename"])
        return cls(tuple(Pair(old, field_name("rename", new)) for old, new in given))

    def after(self, shared: Self) -> Self:
        both = dict(shared.items) | dict(self.items)
        return replace(self, items=tuple(map(Pair._make, both.items())))

    def apply(self, records: Records, context: Context) -> Records:
        new, known = dict(self.items), records.fields.names
        for name in new.keys() - set(known):
            raise unknown(f"field in {option('rename')}:", name, known)
        names = [new.get(name, name) for name in records.schema.names]
        for name in new.values():
            if names.count(name) > 1:
                raise ArgumentError(
                    f"After {option('rename')}, two fields would be called {name!r}. Rename the "
                    "other one too."
                )
        return records.mapped(Select(tuple(records.schema.names), tuple(names)))
