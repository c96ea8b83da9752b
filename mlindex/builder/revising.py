"""An update's stages, run over the stored records of some sources."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlindex.builder.fingerprint import Digest
from mlindex.builder.ledger import Ledger, Update
from mlindex.builder.options import UPDATE_OPTIONS, Options, parse_options
from mlindex.builder.running import Needs, Work
from mlindex.builder.sources.building import named_errors
from mlindex.builder.sources.summary import update_recipe
from mlindex.builder.sources.targets import check_attributes
from mlindex.builder.stored import StoredSource
from mlindex.engine.pieces import Piece
from mlindex.errors import unknown
from mlindex.index.arrays import empty_batch
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.stages.filters import NoneOf, Sifted
from mlindex.stages.stages import Stages, needs_of
from mlindex.stages.tables import records_of
from mlindex.storage import StorageOptions


class Revising:
    """An update's checked options."""

    def __init__(self, options: Mapping[str, Any], storage_options: StorageOptions | None) -> None:
        for name in options.keys() - {*UPDATE_OPTIONS, "on"}:
            raise unknown("option of an update:", name, (*UPDATE_OPTIONS, "on"))
        self.options = parse_options({k: v for k, v in options.items() if v is not None})
        self._storage_options = storage_options

    @property
    def needs(self) -> Needs:
        return needs_of(self.options, self._storage_options)

    def run(self, source: SourceMeta, work: Work) -> "Revision":
        with named_errors(source.name):
            return Revision(source, self.options, self._storage_options, work)


class Revision:
    """What the stages make of `source`: records of `schema`, in their old order and partitions."""

    def __init__(
        self, source: SourceMeta, options: Options, storage: StorageOptions | None, work: Work
    ) -> None:
        self.source, self._index, self._writer = source, work.journal.index, work.writer
        self._ledger = Ledger.read(self._index, source)
        splitting = self._ledger and self._ledger.stored_splitting(source.schema)
        key = splitting.renamed(options.get("rename", ())).key if splitting else None
        self._stages = Stages(options, storage, protected=key)
        stored = StoredSource(self._index, source)
        records = self._stages.run(records_of(stored), work, f"Shaping {source.name}")
        self.schema = records.schema
        for attributes in (source.attributes, *(p.attributes for p in source.partitions)):
            check_attributes(attributes, self.schema)
        self._pieces: dict[tuple[str, str | None], list[Sifted]] = defaultdict(list)
        for (partition, _), piece in zip(stored.pieces(), records.pieces, strict=True):
            assert isinstance(piece, Sifted)
            self._pieces[partition.split, partition.bucket].append(piece)

    @property
    def changes_values(self) -> bool:
        """Whether a partition must be written again even if it loses no record."""
        return self._stages.changes_values or self.schema != self.source.schema

    def pieces(self, partition: PartitionMeta) -> list[Piece]:
        """The records that are left of one of the source's partitions."""
        return [piece for piece in self._of(partition) if piece.rows]

    def dropped_rows(self, partition: PartitionMeta) -> int:
        return partition.rows - sum(piece.rows for piece in self._of(partition))

    def dropped(self, partition: PartitionMeta) -> Iterator[NDArray[np.int64]]:
        """The partition's rows that are removed, ascending, some thousands at a time."""
        pieces = self._of(partition)
        starts = itertools.accumulate((piece.piece.rows for piece in pieces), initial=0)
        for start, piece in zip(starts, pieces, strict=False):
            yield from (start + rows for rows in piece.dropped())

    def summary(self) -> Sequence[str]:
        return self._stages.notes

    def finish(self, digests: Mapping[tuple[str, str | None], Digest]) -> SourceMeta:
        """Store the ledger, given the rewritten partitions' digests, and return the new entry.

        The caller fills in its partitions and statistics.
        """
        options = dict(self._stages.options)
        if "where" in options:  # No file may keep the text of a record that was removed.
            batch = empty_batch(self._stages.filtered_schema)
            options["where"] = tuple(NoneOf.instead_of(one, batch) for one in options["where"])
        recipe = (*self.source.recipe, *update_recipe(options))
        source = replace(self.source, schema=self.schema, recipe=recipe)
        if self._ledger is None:
            return source
        new = {(split, bucket or ""): digest for (split, bucket), digest in digests.items()}
        left = [(p.split, p.bucket or "") for p in self.source.partitions if self.pieces(p)]
        return replace(
            self._ledger,
            updates=[*self._ledger.updates, Update(self._writer, options)],
            digests={key: new.get(key) or self._ledger.digests[key] for key in left},
        ).stored_in(self._index, source)

    def _of(self, partition: PartitionMeta) -> Sequence[Sifted]:
        return self._pieces[partition.split, partition.bucket]
