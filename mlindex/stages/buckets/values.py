"""`--bucket FIELD`: a bucket for each value."""

import re
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mlindex.errors import ArgumentError
from mlindex.index.arrays import is_number
from mlindex.stages.buckets.base import NULL_BUCKET, Assignment, Bucketing, name_of
from mlindex.stages.operands import Operand
from mlindex.wording import counted, option

_NUMBER = re.compile(r"-?(\d+(\.\d+)?(e[-+]\d+)?|inf)", re.A)


@dataclass(frozen=True)
class ByValue(Bucketing):
    operand: Operand

    def __str__(self) -> str:
        return str(self.operand)

    def assign(self, batch: pa.RecordBatch) -> Assignment:
        column = self.operand.values(batch)
        kind = column.type
        if pa.types.is_null(kind):
            return np.zeros(len(column), np.int64), [NULL_BUCKET]
        if not (is_number(kind) or pa.types.is_date(kind) or kind in (pa.string(), pa.bool_())):
            raise ArgumentError(
                f"Buckets by value need text, numbers, booleans or dates, but {self} holds {kind}."
            )
        encoded = column.dictionary_encode(null_encoding="encode")
        self.check_count(len(encoded.dictionary))
        return encoded.indices.to_numpy(), [name_of(one) for one in encoded.dictionary.to_pylist()]

    def too_fine(self, names: Set[str], records: int) -> list[str]:
        """A warning, if `names` look like the values of a measurement or a key, not of a kind."""
        numeric = all(map(_NUMBER.fullmatch, names))
        measured = numeric and len(names) >= 100 and any("." in name for name in names)
        if not measured and not (len(names) >= 16 and 2 * len(names) > records):
            return []
        if numeric:
            advice = f"For ranges of values, pass {option('bucket', f'{self}:auto')}."
        else:
            lengths = f"{Operand(self.operand.field, length=True)}:auto"
            advice = f"Use a field with fewer values, or its length: {option('bucket', lengths)}."
        return [
            f"has {len(names):,} different values of {self} in {counted(records, 'record')}. Each "
            f"is a bucket, and a batch comes from one bucket. {advice}"
        ]

    def _rank(self, name: str) -> Any:
        """Numbers by size, and then text, in which `shard2` comes before `shard10`."""
        if _NUMBER.fullmatch(name):
            return 0, float(name), name
        return 1, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name
