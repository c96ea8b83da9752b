"""`--columns`: the fields that are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mlindex.engine.records import Records
from mlindex.errors import ArgumentError
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.options import texts


@dataclass(frozen=True)
class KeepColumns(Stage):
    names: tuple[str, ...]

    name = "columns"
    flags = (Flag("columns", "A,B", "keep only these fields"),)
    in_updates = True

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        given = options["columns"]
        split = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
        names = texts("columns", split)
        if not names or len(set(names)) < len(names):
            raise ArgumentError(f"columns must name one or more fields, each once, not {given!r}.")
        return cls(tuple(names))

    def given(self) -> list[tuple[str, Any]]:
        return [("columns", ",".join(self.names))]

    def apply(self, records: Records, context: Context) -> Records:
        # With `pack`, these are the fields of the packs, which that stage chooses.
        return records if "pack" in context.stages else records.selected(self.names)
