"""What becomes of each record between reading and storing: filter, bucket and shuffle key."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.builder.shaping.buckets import Assignment, Bucketing
from mlindex.builder.shaping.where import Condition
from mlindex.errors import unknown
from mlindex.index.arrays import int_array
from mlindex.index.records import ROW
from mlindex.order.hashing import derive_key, hashed

SHUFFLE_KEY = ROW  # A name that no stored field can have.


@dataclass(frozen=True)
class Shaping:
    """`seed` is None unless the records are shuffled."""

    where: tuple[Condition, ...] = ()
    columns: tuple[str, ...] | None = None
    bucket: Bucketing | None = None
    seed: int | None = None

    @property
    def moves_rows(self) -> bool:
        """Whether a record's row cannot be told from its place in the input."""
        return bool(self.where) or self.bucket is not None or self.seed is not None

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        """The fields that are kept of `schema`, once it is seen to have all that is needed."""
        for name in self.columns or ():
            if name not in schema.names:
                raise unknown("column", name, schema.names)
        self.apply(pa.record_batch([pa.nulls(0, f.type) for f in schema], schema=schema), 0)
        return pa.schema(map(schema.field, self.columns or schema.names))

    def apply(self, batch: pa.RecordBatch, first: int) -> tuple[pa.RecordBatch, Assignment]:
        """The records to keep, and their buckets. `first` numbers the batch's first record.

        For a shuffle, a last column holds the keys that the records are to be sorted by.
        """
        kept = batch.select(self.columns) if self.columns else batch
        if self.seed is not None:
            # The hash is a bijection, so no two records have one key.
            keys = hashed(derive_key("shuffle", self.seed), np.arange(first, first + len(batch)))
            kept = kept.append_column(SHUFFLE_KEY, int_array(keys.view(np.int64)))
        if self.where:
            mask = reduce(pc.and_, (condition.mask(batch) for condition in self.where))
            # Dropped records must not count towards the limit on buckets.
            batch, kept = batch.filter(mask) if self.bucket else batch, kept.filter(mask)
        if self.bucket is None:
            return kept, (np.zeros(kept.num_rows, np.int64), [""])
        return kept, self.bucket.assign(batch)


def keys_of(batch: pa.RecordBatch) -> NDArray[np.uint64]:
    keys: NDArray[np.uint64] = batch[SHUFFLE_KEY].to_numpy().view(np.uint64)
    return keys
