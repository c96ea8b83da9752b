"""Keys are compared by the hashes of their text, so the number 7 equals the text "7".

With 128 bits, the chance that two of a trillion keys share a hash is below 1 in 10^14.
"""

import dataclasses
import itertools
import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from mlindex.engine.lookup import Entries, Hashes
from mlindex.engine.pieces import Piece, read_pieces
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import as_numpy, bool_array, named, strings, true_flags
from mlindex.order.hashing import hashed
from mlindex.stages.operands import Operand
from mlindex.wording import option

_NUMERAL = r"^\+?(-?)0*(\d+)(?:(\.\d*[1-9])0*|\.0*)?$"


@dataclass(frozen=True)
class Key:
    """A field whose values are hashed.

    With `numerals`, text such as "007" or "7.0" stands for the number. With `plain_paths`, "./a"
    stands for "a". `integers` asks for a faster hash of whole numbers, which is equal only to
    itself, and is never stored. If only the texts `among` can match, the others are taken for null,
    which saves hashing them.
    """

    operand: Operand
    numerals: bool = False
    plain_paths: bool = False
    integers: bool = False
    among: pa.Array | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def holds_gil(self) -> bool:
        return not self.integers and self.among is None

    def field(self, schema: pa.Schema) -> str:
        return self.operand.top_field(schema)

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
            return pc.replace_substring_regex(text, _NUMERAL, r"\1\2\3")
        if self.plain_paths and pa.types.is_string(column.type):
            return pc.replace_substring_regex(text, r"^(\./)+", "")
        return text

    def texts_of(self, wanted: Entries, piece: Piece) -> list[object]:
        """The keys in `piece` whose hashes are `wanted`."""
        found = []
        for batch in read_pieces([piece]):
            rows, high, low = self.hashes(batch)
            values = self.operand.values(batch)
            found += [
                values[row].as_py() for row in rows[wanted.find(high, low) >= 0][:10].tolist()
            ]
        return found


def text_unless_blank(operand: Operand, batch: pa.RecordBatch) -> pa.Array:
    """The keys' text. A blank one is missing, since CSV has no other way to say so."""
    text = text_of(operand.values(batch), operand)
    trimmed = pc.utf8_trim_whitespace(text) if pa.types.is_string(text.type) else text
    has_text = pc.binary_length(trimmed).cast(pa.bool_())
    return pc.if_else(has_text, text, pa.nulls(len(text), text.type))


def names_in(operand: Operand, batch: pa.RecordBatch, flag: str, most: int, blank: str) -> pa.Array:
    """The values as the names of sources or splits, with `blank` for one that is missing."""
    text = text_of(operand.values(batch), operand)
    if not pa.types.is_string(text.type):
        raise ArgumentError(f"{option(flag)} needs text or numbers, not bytes.")
    encoded = text.dictionary_encode(null_encoding="encode")
    if len(encoded.dictionary) > most:
        raise ArgumentError(too_many_values(flag, most))
    names = [(one or "").strip() for one in encoded.dictionary.to_pylist()]
    for name in itertools.filterfalse(str.isprintable, names):
        raise ManifestError(f"{option(flag)} found {name!r:.200}, but a name must be printable.")
    return named(as_numpy(encoded.indices, np.int32), [name or blank for name in names])


def too_many_values(flag: str, most: int) -> str:
    return (
        f"The field of {option(flag)} has more than {most:,} values. Use one with fewer, or make "
        f"one with {option('compute')}."
    )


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
