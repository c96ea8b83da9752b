"""`--bucket`: a partition for each shape of record, so that a batch can have one."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from mlindex.engine.records import Records
from mlindex.engine.spills import Route
from mlindex.engine.steps import SetField
from mlindex.index.arrays import named
from mlindex.index.records import BUCKET
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.bucketing import (
    MAX_BUCKETS,
    Bucketing,
    ByRange,
    ByValue,
    parse_bucketing,
    stored_bucketing,
)
from mlindex.stages.options import Operand

_HELP = "aspect, aspect:SIDE, FIELD (by value), FIELD:auto or FIELD:2,5,10"


@dataclass(frozen=True)
class Bucket(Stage):
    """Records that `keep_buckets` are from an index that has sorted them by `bucketing`."""

    bucketing: Bucketing
    keep_buckets: bool = False

    name = "bucket"
    flags = (Flag(name, "SPEC", _HELP, repeatable=True, parse=parse_bucketing),)

    def given(self) -> list[tuple[str, Any]]:
        return [] if self.keep_buckets else [("bucket", str(one)) for one in self.bucketing.parts]

    def saved(self) -> Any:
        return str(self.bucketing)

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls(stored_bucketing(saved))

    def routes_by(self) -> Iterable[Operand]:
        return [one.operand for one in self.bucketing.parts if isinstance(one, ByRange | ByValue)]

    def apply(self, records: Records, context: Context) -> Records:
        if self.keep_buckets:
            return records
        step = _BucketNames(BUCKET, tuple(records.fields.names), self.bucketing)
        return records.routed(Route("bucket", MAX_BUCKETS, self.bucketing.excess), step)

    def arrange(self, records: Records, context: Context) -> Records:
        sizes = Counter[str]()
        for place, pieces in records.by_place().items():
            sizes[place.bucket] += sum(piece.rows for piece in pieces)
        for phrase in () if self.keep_buckets else self.bucketing.warnings(sizes):
            context.warn(phrase)
        return records


@dataclass(frozen=True)
class _BucketNames(SetField):
    bucketing: Bucketing

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        return named(*self.bucketing.assign(batch))
