"""Keys are compared by the hashes of their text, so the number 7 equals the text "7".

With 128 bits, the chance that two of a trillion keys share a hash is below 1 in 10^14.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from mlindex.errors import ArgumentError
from mlindex.index.arrays import as_numpy, bool_array, strings, true_flags
from mlindex.order.hashing import hashed
from mlindex.stages.operands import Operand


class Hashes(NamedTuple):
    """The two halves of the hashes of the keys at `rows`. A null has no hash."""

    rows: NDArray[np.int64]
    high: NDArray[np.uint64]
    low: NDArray[np.uint64]


@dataclass(frozen=True)
class Key:
    """A field whose values are hashed.

    With `numerals`, text such as "007" or "7.0" stands for the whole number. `integers` asks for a
    faster hash of whole numbers, which is equal only to itself, and is never stored. If only the
    texts `among` can match, the others are taken for null, which saves hashing them.
    """

    operand: Operand
    numerals: bool = False
    integers: bool = False
    among: pa.Array | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def holds_gil(self) -> bool:
        return not self.integers and self.among is None

    def field(self, schema: pa.Schema) -> str:
        return top_field(self.operand, schema)

    def hashes(self, batch: pa.RecordBatch) -> Hashes:
        column = self.operand.values(batch)
        if self.integers:
            rows, column = _without_nulls(column)
            numbers = as_numpy(column.cast(pa.int64(), safe=False), np.int64)
            negative = (numbers < 0) & pa.types.is_signed_integer(column.type)
            return Hashes(rows, hashed(0, numbers), negative.astype(np.uint64))
        text = self.text(batch).cast(pa.binary())
        if self.among is not None:
            text = pc.if_else(pc.is_in(text, self.among), text, pa.nulls(len(text), pa.binary()))
        rows, text = _without_nulls(text)
        digests = b"".join(map(xxhash.xxh3_128_digest, text.to_pylist()))
        high, low = np.frombuffer(digests, ">u8").reshape(-1, 2).T.astype(np.uint64, order="C")
        return Hashes(rows, high, low)

    def text(self, batch: pa.RecordBatch) -> pa.Array:
        column = self.operand.values(batch)
        text = text_of(column, self.operand)
        if self.numerals and pa.types.is_string(column.type):
            return pc.replace_substring_regex(text, r"^\+?(-?)0*(\d+)(\.0*)?$", r"\1\2")
        return text


class Entries(NamedTuple):
    """One cell of a table in memory, sorted by hash. `values` has the keys' fields, if any."""

    high: NDArray[np.uint64]
    low: NDArray[np.uint64]
    values: pa.RecordBatch | None = None

    def find(self, high: NDArray[np.uint64], low: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Each hash's place among the entries, or -1."""
        found = np.full(len(high), -1)
        asking = np.argsort(high)  # A search in order stays in the processor's cache.
        places = np.searchsorted(self.high, high[asking])
        while len(asking):  # Again only for those whose high half several entries share.
            near = places < len(self.high)
            near[near] = self.high[places[near]] == high[asking[near]]
            asking, places = asking[near], places[near]
            same = self.low[places] == low[asking]
            found[asking[same]] = places[same]
            asking, places = asking[~same], places[~same] + 1
        return found


def hash_order(
    high: NDArray[np.uint64], low: NDArray[np.uint64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The order that sorts hashes, and which of them then equal the one before."""
    order = np.argsort(high)
    ascending = high[order]
    repeats = np.concatenate([[False], ascending[1:] == ascending[:-1]])[: len(order)]
    if repeats.any():
        tied = np.flatnonzero(repeats | np.roll(repeats, -1))
        order[tied] = order[tied][np.lexsort((low[order[tied]], ascending[tied]))]
        repeats[1:] &= low[order[1:]] == low[order[:-1]]
    return order, repeats


def at_most_twice(hashes: Hashes) -> Hashes:
    """So that a key that a table repeats a million times does not overfill its cell."""
    ascending = np.sort(hashes.high)
    if not (ascending[2:] == ascending[:-2]).any():
        return hashes
    order, repeats = hash_order(hashes.high, hashes.low)
    kept = order[~(repeats & np.roll(repeats, 1))]
    return Hashes(hashes.rows[kept], hashes.high[kept], hashes.low[kept])


def top_field(operand: Operand, schema: pa.Schema) -> str:
    """The field of `schema` that holds what `operand` looks at."""
    return operand.field if operand.field in schema.names else operand.field.partition(".")[0]


def text_of(column: pa.Array, name: object) -> pa.Array:
    """The values as text, or as bytes if they are. 7.0 is "7", and NaN is null."""
    kind = column.type
    if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return column.cast(pa.binary())
    if pa.types.is_floating(kind):
        column = column.cast(pa.float32()) if pa.types.is_float16(kind) else column
        numbers = as_numpy(column.cast(pa.float64()), np.float64)
        with np.errstate(invalid="ignore"):
            whole = (numbers == np.trunc(numbers)) & (np.abs(numbers) < 2.0**63)
        integers = column.cast(pa.int64(), safe=False).cast(pa.string())
        text = pc.if_else(bool_array(whole), integers, column.cast(pa.string()))
        return pc.if_else(pc.is_nan(column), pa.nulls(len(column), pa.string()), text)
    if kind == pa.json_():  # A field of both numbers and text.
        values = [json.loads(one or "null") for one in column.storage.to_pylist()]
        texts = [one if isinstance(one, str) else json.dumps(one) for one in values]
        present = bool_array(np.array([one is not None for one in values], bool))
        text = strings([one.encode() for one in texts])
        return pc.if_else(present, text, pa.nulls(len(column), pa.string()))
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        raise ArgumentError(f"{name} holds {kind}, but a key must be text, bytes or a number.")
    return column.cast(pa.string())


def _without_nulls(column: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    if not column.null_count:
        return np.arange(len(column)), column
    return np.flatnonzero(true_flags(column.is_valid())), column.drop_null()
