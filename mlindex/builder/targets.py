"""A source of the next version: its old partitions, its new records and its entry in the root."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from mlindex.builder.ledger import Ledger
from mlindex.builder.write import PartitionDraft, store_statistics
from mlindex.engine.pieces import Piece
from mlindex.engine.records import Records
from mlindex.engine.steps import Cast, Mapped
from mlindex.errors import ArgumentError
from mlindex.index.fingerprint import Digest
from mlindex.index.root import TRAIN, SourceMeta
from mlindex.index.statistics import Statistics
from mlindex.inputs import retyped
from mlindex.stages.bucketing import MAX_BUCKETS, NULL_BUCKET, Bucketing
from mlindex.stages.reading import stored_pieces
from mlindex.wording import option


class Labels(NamedTuple):
    """What a source's records get beside their fields: a bucket, and attributes."""

    bucketing: Bucketing | None
    attributes: Mapping[str, Any]
    by_bucket: Mapping[str, Mapping[str, Any]]

    def of_bucket(self, name: str) -> Mapping[str, Any]:
        own = self.bucketing.attributes(name) if self.bucketing else {}
        return {**own, **self.by_bucket.get(name, {})}

    def check(self, schema: pa.Schema) -> None:
        every = [self.attributes, self.of_bucket(NULL_BUCKET), *self.by_bucket.values()]
        check_attributes(every, schema)


class Target:
    """Its `partitions` begin as those of the ledger's source. Builds and updates both end here."""

    def __init__(self, ledger: Ledger, statistics: Mapping[str, Statistics]) -> None:
        self.ledger = ledger
        self.partitions = [
            PartitionDraft(
                ledger.source.schema,
                old.bucket,
                old.attributes,
                [],
                old,
                Digest() if ledger.is_blank else ledger.digests[old.split, old.bucket or ""],
                statistics.get(old.fingerprint),
                split=old.split,
            )
            for old in ledger.source.partitions
        ]

    @property
    def new_rows(self) -> int:
        return sum(partition.new_rows for partition in self.partitions)

    def add(self, records: Records, labels: Labels) -> None:
        """Put new records in their partitions, and those in their final order."""
        bucketing, schema = labels.bucketing, self.ledger.source.schema
        found = {(p.split, p.bucket or ""): p for p in self.partitions}
        # A bucket that is new in one split has the attributes that it has in the others.
        had = {
            name: unchanged(p.attributes, labels.of_bucket(name)) for (_, name), p in found.items()
        }
        for (_, split, name), pieces in records.by_place().items():
            bucket, attributes = name if bucketing else None, had.get(name, labels.of_bucket(name))
            new = PartitionDraft(schema, bucket, attributes, [], None, Digest(), split=split)
            partition = found.setdefault((split, name), new)
            partition.pieces = [*partition.pieces, *pieces]
        if bucketing and len({name for _, name in found}) > MAX_BUCKETS:
            raise ArgumentError(bucketing.excess)

        def rank(key: tuple[str, str]) -> Any:
            return key[0] != TRAIN, key[0], bucketing and bucketing.sort_key(key[1])

        self.partitions = [found[key] for key in sorted(found, key=rank)]

    def retype(self, old_schema: pa.Schema) -> None:
        """Have the old records written again, with the types that an append has settled."""
        step = _Retype(self.ledger.source.schema)
        for number, old in enumerate(self.ledger.source.partitions):
            pieces = stored_pieces(self.ledger.index, old_schema, old)
            self.rewrite(number, [Mapped(piece, step) for piece in pieces], old.rows)

    def rewrite(self, number: int, pieces: Sequence[Piece], old_rows: int = 0) -> None:
        """Have an old partition written again from `pieces`, in runs of the same length."""
        source = self.ledger.source
        self.partitions[number] = replace(
            self.partitions[number],
            schema=source.schema,
            pieces=pieces,
            meta=None,
            digest=Digest(),
            statistics=None,
            run_rows=source.partitions[number].run_rows,
            old_rows=old_rows,
        )

    def finish(self) -> SourceMeta:
        """Once the partitions are written, store the statistics and the ledger."""
        source = replace(
            self.ledger.source,
            partitions=tuple(one.meta for one in self.partitions if one.meta),
            statistics=store_statistics(self.ledger.index, self.partitions),
        )
        digests = {(p.split, p.bucket or ""): p.digest for p in self.partitions if p.meta}
        return replace(self.ledger, source=source, digests=digests).store()


class _Retype(Cast):
    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return retyped(batch, self.schema)


def unchanged(old: Mapping[str, Any], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The old attributes, which an append may repeat but not change: old records have them too."""
    for name, value in given.items():
        if name not in old or old[name] != value:
            was = json.dumps(old[name]) if name in old else "not set"
            raise ArgumentError(
                f"The attribute {name!r} is {was}, and an append cannot make it "
                f"{json.dumps(value)}. Add a new source, or build this one again with "
                f"{option('replace', True)}."
            )
    return old


def check_attributes(every: Iterable[Mapping[str, Any]], schema: pa.Schema) -> None:
    for name in {name for attributes in every for name in attributes} & set(schema.names):
        raise ArgumentError(
            f"The attribute {name!r} would hide the field of that name. Rename one of them, or "
            f"leave the field out with {option('columns')}."
        )
