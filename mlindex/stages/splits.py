"""`--holdout`, `--split-field` and `--source-by`: each record's split and source."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from mlindex.builder.spills import Tally
from mlindex.builder.values import Pair, is_name, pairs
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import as_numpy, true_flags
from mlindex.index.root import TRAIN
from mlindex.stages.buckets import Assignment
from mlindex.stages.keys import text_of, top_field
from mlindex.stages.operands import Operand
from mlindex.wording import option

NULL_SOURCE = "__null__"
MAX_SPLITS = 64
MAX_SOURCES = 4096


def parse_holdout(given: Any) -> tuple[Pair, ...]:
    shares = []
    if isinstance(given, list):  # One flag may have several, as in val=0.01,test=0.01.
        texts = (text for pair in pairs("holdout", given) for text in str(pair).split(","))
        given = [text.partition("=")[::2] for text in texts]
    for name, value in pairs("holdout", given):
        if not is_name(name) or name == TRAIN:
            raise ArgumentError(
                f"{option('holdout')} cannot name a split {name!r}. What is not held out is "
                f"{TRAIN!r}."
            )
        try:
            share = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            share = math.nan
        if not 0 < share < 1:
            raise ArgumentError(
                f"The share of {name!r} must be a fraction between 0 and 1, such as 0.01 for 1%, "
                f"not {value!r}."
            )
        shares.append(Pair(name, share))
    if math.fsum(share for _, share in shares) >= 1 or len(shares) >= MAX_SPLITS:
        raise ArgumentError(
            f"{option('holdout')} must leave a share for {TRAIN!r}, and make at most "
            f"{MAX_SPLITS} splits."
        )
    return tuple(shares)


@dataclass(frozen=True)
class Splitting:
    """By the hash of `field` if there are `shares`, and otherwise by its value.

    `field` is None for splits that came from an index, which no longer has what they were made by.
    """

    field: Operand | None
    shares: tuple[Pair, ...] = ()

    @property
    def key(self) -> Operand | None:
        """The field whose equal values must stay in one split."""
        return self.field if self.shares else None

    def assign(self, batch: pa.RecordBatch, tally: Tally) -> Assignment:
        """Each record's split. One without a value is in train, and the tally counts those."""
        assert self.field is not None
        text = text_of(self.field.values(batch), self.field)
        tally["unsplit"] = tally.get("unsplit", 0) + text.null_count
        if not self.shares:
            return _by_value(text, TRAIN, "split_field", MAX_SPLITS)
        keys = text.drop_null().cast(pa.binary()).to_pylist()
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64, len(keys))
        # The splits take up the hashes from 0 in the order given, so one more moves no other.
        ends = itertools.accumulate(int(share * 2.0**64) for _, share in self.shares)
        codes = np.full(len(batch), len(self.shares))
        edges = np.array([min(end, 2**64 - 1) for end in ends], np.uint64)
        codes[true_flags(text.is_valid())] = np.searchsorted(edges, hashes, side="right")
        return codes, [*(name for name, _ in self.shares), TRAIN]

    def renamed(self, renames: Sequence[Pair]) -> "Splitting":
        if self.field is None:
            return self
        new, name = dict(renames), self.field.field
        first, dot, rest = (name, "", "") if name in new else name.partition(".")
        return replace(self, field=replace(self.field, field=new.get(first, first) + dot + rest))

    def within(self, schema: pa.Schema) -> "Splitting":
        """This rule, for records that have only the fields of `schema`."""
        kept = self.field is not None and top_field(self.field, schema) in schema.names
        return self if kept else replace(self, field=None)

    def saved(self) -> dict[str, Any]:
        return {"field": self.field and str(self.field), "shares": self.shares}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "Splitting":
        field = saved["field"] and Operand.parse(saved["field"])
        return cls(field, tuple(Pair(*share) for share in saved["shares"]))


def sources_by(field: Operand, batch: pa.RecordBatch) -> Assignment:
    return _by_value(text_of(field.values(batch), field), NULL_SOURCE, "source_by", MAX_SOURCES)


def check_count(name: str, count: int, most: int) -> None:
    if count > most:
        raise ArgumentError(
            f"The field of {option(name)} has more than {most:,} values. Use one with fewer, or "
            f"make one with {option('compute')}."
        )


def _by_value(text: pa.Array, otherwise: str, flag: str, most: int) -> Assignment:
    """Each value is a name. A null or blank one stands for `otherwise`."""
    if not pa.types.is_string(text.type):
        raise ArgumentError(f"{option(flag)} needs text or numbers, not bytes.")
    encoded = text.dictionary_encode(null_encoding="encode")
    check_count(flag, len(encoded.dictionary), most)
    names = [(one or "").strip() or otherwise for one in encoded.dictionary.to_pylist()]
    for name in itertools.filterfalse(is_name, names):
        raise ManifestError(f"{option(flag)} found {name!r:.200}, but a name must be printable.")
    return as_numpy(encoded.indices, np.int32), names
