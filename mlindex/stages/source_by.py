"""`--source-by`: a source for each value of a field."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from mlindex.engine.records import Records
from mlindex.engine.spills import Route
from mlindex.engine.steps import SetField
from mlindex.index.records import SOURCE
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.keys import names_in, too_many_values
from mlindex.stages.options import Operand
from mlindex.wording import counted, option

NULL_SOURCE = "__null__"
MAX_SOURCES = 4096


@dataclass(frozen=True)
class SourceBy(Stage):
    operand: Operand

    name = "source_by"
    flags = (Flag.of_field(name, "make a source for each value of this field"),)

    def routes_by(self) -> Iterable[Operand]:
        return [self.operand]

    def apply(self, records: Records, context: Context) -> Records:
        route = Route("source", MAX_SOURCES, too_many_values("source_by", MAX_SOURCES))
        fields = (self.operand.top_field(records.schema),)
        return records.routed(route, _SourceNames(SOURCE, fields, self.operand))

    def arrange(self, records: Records, context: Context) -> Records:
        if rows := records.in_places(lambda place: place.source == NULL_SOURCE).rows:
            context.warn(
                f"has {counted(rows, 'record')} without a value for {option('source_by')}, in the "
                f"source {NULL_SOURCE!r}. {option('where')} can drop them."
            )
        return records


@dataclass(frozen=True)
class _SourceNames(SetField):
    operand: Operand

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        return names_in(self.operand, batch, "source_by", MAX_SOURCES, NULL_SOURCE)
