"""A source that a build writes: its old partitions, its new records and its entry in the root."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from mlindex.builder.ledger import Ledger, PartitionKey
from mlindex.builder.replay import Update
from mlindex.builder.write import PartitionDraft, store_statistics
from mlindex.engine.pieces import Piece
from mlindex.engine.spills import Place
from mlindex.engine.steps import Cast, Mapped
from mlindex.errors import ArgumentError
from mlindex.index.fingerprint import Digest
from mlindex.index.root import TRAIN, PartitionMeta, SourceMeta
from mlindex.index.statistics import read_statistics
from mlindex.inputs import retyped
from mlindex.stages.bucketing import NULL_BUCKET, Bucketing
from mlindex.stages.reading import stored_pieces
from mlindex.storage import Location
from mlindex.wording import option


@dataclass(frozen=True)
class Labels:
    """What a source's records get beside their fields: a bucket, and attributes."""

    bucketing: Bucketing | None
    attributes: Mapping[str, Any]
    bucket_attributes: Mapping[str, Mapping[str, Any]]

    def of_bucket(self, name: str) -> Mapping[str, Any]:
        own = self.bucketing.attributes(name) if self.bucketing else {}
        return {**own, **self.bucket_attributes.get(name, {})}

    def check(self, schema: pa.Schema) -> None:
        check_attributes(self.attributes, schema)
        if self.bucketing is not None:
            for bucket in self.bucket_attributes:
                check_attributes(self.bucket_attributes[bucket], schema)
            check_attributes(dict.fromkeys(_own_attributes(self.bucketing)), schema)


def _own_attributes(bucketing: Bucketing) -> list[str]:
    return [name for part in bucketing.parts for name in part.attributes(NULL_BUCKET)]


def check_attributes(attributes: Mapping[str, Any], schema: pa.Schema) -> None:
    for name in attributes.keys() & schema.names:
        raise ArgumentError(
            f"The attribute {name!r} would hide the field of that name. Rename one of them, or "
            f"leave the field out with {option('columns')}."
        )


class Target:
    """`entry` is the source so far, without partitions. It has been through `updates`.

    `old` and `digests` are from the version before.
    """

    def __init__(
        self,
        entry: SourceMeta,
        old: SourceMeta | None,
        digests: Mapping[PartitionKey, Digest],
        updates: Sequence[Update],
    ) -> None:
        self.name, self.schema, self.old, self.updates = entry.name, entry.schema, old, updates
        self._entry, self._digests = entry, digests
        self.partitions: list[PartitionDraft] = []

    @property
    def new_rows(self) -> int:
        return sum(partition.new_rows for partition in self.partitions)

    def take(
        self,
        placed: Mapping[Place, Sequence[Piece]],
        labels: Labels,
        index: Location,
    ) -> None:
        """Make the partitions, old and new, in their final order.

        If `schema` has settled a type that was open, the old records are written again.
        """
        schema, self._labels = self.schema, labels
        found = {(place.split, place.bucket): pieces for place, pieces in placed.items()}
        if self.old is not None:
            self._labels = replace(
                labels, attributes=unchanged(self.old.attributes, labels.attributes)
            )
        old = {(p.split, p.bucket or ""): p for p in self.old.partitions} if self.old else {}
        statistics = read_statistics(index, self.old) if self.old else {}
        keys, bucketing = {*old, *found}, labels.bucketing
        if bucketing is not None:
            bucketing.check_count(len({bucket for _, bucket in keys}))

        def rank(key: PartitionKey) -> Any:
            return key[0] != TRAIN, key[0], bucketing and bucketing.sort_key(key[1])

        for key in sorted(keys, key=rank):
            meta, attributes = old.get(key), labels.of_bucket(key[1])
            # A bucket that is new in this split has what it has in the others.
            twin = meta or next((p for (_, bucket), p in old.items() if bucket == key[1]), None)
            partition = PartitionDraft(
                schema,
                key[1] if bucketing else None,
                unchanged(twin.attributes, attributes) if twin else attributes,
                found.get(key, []),
                meta,
                self._digests[key] if meta else Digest(),
                statistics.get(meta.fingerprint) if meta else None,
                split=key[0],
            )
            if meta and self.old and self.old.schema != schema:
                old_records = stored_pieces(index, self.old.schema, meta)
                partition = _afresh(partition, meta, old_records)
            self.partitions.append(partition)

    def finish(self, ledger: Ledger, recipe: Sequence[str], index: Location) -> SourceMeta:
        """Once the partitions are written, store the ledger and the statistics."""
        bucketing = self._labels.bucketing
        source = replace(
            self._entry,
            partitions=tuple(partition.meta for partition in self.partitions if partition.meta),
            attributes=self._labels.attributes,
            bucket_by=str(bucketing) if bucketing else None,
            statistics=store_statistics(index, self.partitions),
            recipe=self.old.recipe if self.old else (*recipe, *map(str, self.updates)),
        )
        digests = {(p.split, p.bucket or ""): p.digest for p in self.partitions}
        return replace(ledger, updates=self.updates, digests=digests).stored_in(index, source)


class _Retype(Cast):
    """Gives stored records the types that an append has settled."""

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return retyped(batch, self.schema)


def _afresh(partition: PartitionDraft, meta: PartitionMeta, old: Sequence[Piece]) -> PartitionDraft:
    """The partition with its `old` records before the new, in the same rows and runs."""
    pieces = [Mapped(piece, _Retype(partition.schema)) for piece in old]
    return replace(
        partition,
        pieces=[*pieces, *partition.pieces],
        meta=None,
        digest=Digest(),
        statistics=None,
        run_rows=meta.run_rows,
        old_rows=meta.rows,
    )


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
