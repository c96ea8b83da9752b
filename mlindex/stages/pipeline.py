"""The stages that only a build has, from the filters on: where each record goes, and in what form.

A record is filtered, gets its split and its source, is tokenized, and then gets its bucket and its
stored columns. A shuffle's key comes from its place in the input.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mlindex.builder.running import Work
from mlindex.builder.spills import (
    Cells,
    Place,
    Routed,
    Tally,
    keyed,
    with_keys,
)
from mlindex.builder.tasks import key_of
from mlindex.engine.pieces import Piece
from mlindex.errors import ArgumentError, unknown
from mlindex.index.arrays import bool_array, empty_batch
from mlindex.order.hashing import derive_key, hashed
from mlindex.stages import splits
from mlindex.stages.buckets import Assignment, Bucketing
from mlindex.stages.filters import Filter, kept_by, without_flags
from mlindex.stages.operands import Operand
from mlindex.stages.packing import Documents
from mlindex.stages.records import Records, Share
from mlindex.stages.splits import Splitting
from mlindex.stages.tokenizing import Tokenizing

MAX_PLACES = 32_768  # A root has room for about as many partitions.


@dataclass(frozen=True)
class Shaping:
    """`seed` is None unless the records are shuffled.

    Without `splitting` or `bucket`, records stay in the split or the bucket that they come from.
    """

    filters: tuple[Filter, ...] = ()
    splitting: Splitting | None = None
    source_by: Operand | None = None
    seed: int | None = None
    bucket: Bucketing | None = None
    columns: tuple[str, ...] | None = None
    tokenizing: Tokenizing | None = None
    documents: Documents | None = None  # In place of `columns`, for records that are to be packed.

    @property
    def divides(self) -> bool:
        """Whether records that come from one place can go to several."""
        return any(one is not None for one in (self.splitting, self.source_by, self.bucket))

    @property
    def needs_spill(self) -> bool:
        """Whether the records must be written out before they are stored, even if all are kept."""
        return self.divides or self.seed is not None or bool(self.tokenizing or self.documents)

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        """The fields that are stored, once `schema` is seen to have all that is needed."""
        return replace(self, seed=None).apply(empty_batch(schema), 0, Place(), {})[0].schema

    def apply(self, batch: pa.RecordBatch, first: int, place: Place, tally: Tally) -> Routed:
        """The records to keep and their places. `first` numbers the batch's first record."""
        rows = np.arange(first, first + len(batch))
        if self.filters:
            kept = kept_by(self.filters, batch, tally)
            batch, rows = batch.filter(bool_array(kept)), rows[kept]
        parts: dict[str, Assignment] = {}
        if self.splitting is not None:
            parts["split"] = self.splitting.assign(batch, tally)
        if self.source_by is not None:
            parts["source"] = splits.sources_by(self.source_by, batch)
        if self.tokenizing is not None:
            batch = self.tokenizing.apply(batch)
        if self.bucket is not None:
            parts["bucket"] = self.bucket.assign(batch)
        if self.documents is not None:
            batch = self.documents(batch, rows)
        else:
            batch = batch.select(self._columns(batch.schema))
        if self.seed is not None:
            # The hash is a bijection, so no two records have one key.
            batch = with_keys(batch, hashed(derive_key("shuffle", self.seed), rows))
        return batch, *_combined(parts, place)

    def check_counts(self, places: Sequence[Place]) -> None:
        sources, names, buckets = (len({place[at] for place in places}) for at in range(3))
        splits.check_count("source_by", sources, splits.MAX_SOURCES)
        splits.check_count("split_field", names, splits.MAX_SPLITS)
        if self.bucket is not None:
            self.bucket.check_count(buckets)
        if len(places) > MAX_PLACES:
            raise ArgumentError(
                f"Its sources, splits and buckets make more than {MAX_PLACES:,} combinations."
            )

    def _columns(self, schema: pa.Schema) -> Sequence[str]:
        names = without_flags(schema).names
        for name in self.columns or ():
            if name not in names:
                raise unknown("column", name, names)
        return self.columns or names


def _combined(
    parts: Mapping[str, Assignment], place: Place
) -> tuple[np.ndarray | None, Sequence[Place]]:
    """The places that some record has, and each record's number among those."""
    if not parts:
        return None, [place]
    sizes = [max(1, len(names)) for _, names in parts.values()]
    mixed = np.ravel_multi_index([codes for codes, _ in parts.values()], sizes)
    if np.prod(sizes) <= MAX_PLACES:  # Counting is much faster than sorting.
        occurs = np.bincount(mixed) > 0
        present, codes = np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[mixed]
    else:
        present, codes = np.unique(mixed, return_inverse=True)
    columns = zip(parts.values(), np.unravel_index(present, sizes), strict=True)
    named = zip(*([names[n] for n in some.tolist()] for (_, names), some in columns), strict=True)
    return codes, [place._replace(**dict(zip(parts, one, strict=True))) for one in named]


@dataclass(frozen=True)
class _Shaped:
    """The feed of a share of the records that come from `place`."""

    share: Share
    shaping: Shaping
    place: Place

    @property
    def rows(self) -> int:
        return self.share.rows

    @property
    def key(self) -> str:
        return key_of("shaped", self.share.key, self.shaping, self.place)

    def __call__(self, tally: Tally) -> Iterator[Routed]:
        seen: set[Place] = set()
        for first, whole in self.share.read():
            batch, codes, places = self.shaping.apply(whole, first, self.place, tally)
            if not seen.issuperset(places):
                seen.update(places)
                self.shaping.check_counts(list(seen))
            yield batch, codes, places


def reshape(
    records: Records,
    origins: Sequence[Place],
    shaping: Shaping,
    *,
    first_row: int,
    work: Work,
    title: str,
) -> tuple[Mapping[Place, list[Piece]], list[Tally]]:
    """Each place's pieces, in order, and the tasks' tallies. Piece i comes from `origins[i]`."""
    records, shuffled = records.measured(work), shaping.seed is not None
    feeds = []
    for place, group in itertools.groupby(
        zip(origins, records.pieces, strict=True), lambda p: p[0]
    ):
        part = replace(records, pieces=[piece for _, piece in group])
        feeds += [_Shaped(share, shaping, place) for share in part.shares(first_row)]
        first_row += part.rows
    schema, size = shaping.stored_schema(records.schema), records.size * records.rows
    cells, tallies = Cells(work, keyed(schema) if shuffled else schema, title, size), []
    # Where the places' sizes are not known yet, their keys are left to later rounds.
    at_once = shuffled and not shaping.divides and len(set(origins)) == 1
    bits = cells.sorting_bits if at_once else 0
    holds_gil = records.many and bool(
        records.costly or (shaping.splitting and shaping.splitting.key)
    )
    for tally in cells.fill(((feed, bits) for feed in feeds), holds_gil=holds_gil):
        tallies.append(tally)
        if shaping.divides:
            shaping.check_counts([place for place, _ in cells.blocks])
    if shuffled:
        cells.split_to_fit()
    return cells.pieces(sort=shuffled), tallies
