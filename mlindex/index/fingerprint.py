"""A digest of records that does not depend on how they were batched, split or stored.

Every column is taken apart into byte streams (null flags, lengths, values), each of which simply
continues from one record to the next. A stream's CRC-32 can be put together from those of its
parts, so tasks digest their own rows, and an append goes on from the digest of the old ones.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32  # Four times as fast as the standard library's.

from mlindex.errors import ManifestError
from mlindex.index.arrays import filtered, take

# Polynomials are reflected, as in zlib: the top bit is x^0.
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31


@dataclass(frozen=True)
class Digest:
    """The CRC-32 and the length of each stream. `Digest()` is that of no records."""

    streams: Sequence[Sequence[int]] = ()

    def extended(self, batch: pa.RecordBatch) -> "Digest":
        parts = [part for column in batch.columns for part in _streams(column)]
        before = self.streams or [(0, 0)] * len(parts)
        return Digest(
            [
                (crc32(part.data, crc), length + part.nbytes)
                for part, (crc, length) in zip(parts, before, strict=True)
            ]
        )

    def __add__(self, later: "Digest") -> "Digest":
        if not self.streams:
            return later
        return Digest(
            [
                (_multiply(crc, _shift(more)) ^ next_crc, length + more)
                for (crc, length), (next_crc, more) in zip(self.streams, later.streams, strict=True)
            ]
        )

    @property
    def nbytes(self) -> int:
        """The records' size. Unlike Arrow's own figure, it depends only on their values."""
        return sum(length for _, length in self.streams)

    def fingerprint(self, schema: pa.Schema) -> str:
        fields = [(field.name, _describe(field.type)) for field in schema]
        return xxhash.xxh3_128_hexdigest(json.dumps([fields, self.streams]).encode())


def _streams(array: pa.Array) -> Iterator[NDArray[Any]]:
    """The same number of streams for every array of one type."""
    if isinstance(array.type, pa.BaseExtensionType):
        yield from _streams(array.storage)
    elif array.null_count:
        yield _values(array.is_null().cast(pa.uint8()), np.uint8)
        # What lies under a null is arbitrary.
        yield from _value_streams(filtered(array, array.is_valid()))
    else:
        yield np.zeros(len(array), np.uint8)
        yield from _value_streams(array)


def _value_streams(array: pa.Array) -> Iterator[NDArray[Any]]:
    kind = array.type
    if pa.types.is_null(kind):
        return
    if pa.types.is_boolean(kind):
        yield _values(array.cast(pa.uint8()), np.uint8)
    elif kind in (pa.string(), pa.binary()) or pa.types.is_list(kind) or pa.types.is_map(kind):
        offsets = _values(array, np.int32, extra=1) if len(array) else np.zeros(1, np.int32)
        start, stop = int(offsets[0]), int(offsets[-1])
        yield np.diff(offsets)
        if kind.num_fields:
            yield from _streams(array.values[start:stop])
        else:
            yield np.frombuffer(array.buffers()[2] or b"", np.uint8)[start:stop]
    elif pa.types.is_fixed_size_list(kind):
        yield from _streams(array.flatten())
    elif pa.types.is_struct(kind):
        for child in array.flatten():
            yield from _streams(child)
    elif pa.types.is_union(kind):
        codes = _values(array, np.int8)
        yield codes
        for number, code in enumerate(kind.type_codes):
            rows = np.flatnonzero(codes == code)
            places = _values(array, np.int32, buffer=2)[rows] if kind.mode == "dense" else rows
            yield from _streams(take(array.field(number), places))
    else:
        try:
            width = kind.byte_width
        except ValueError:
            raise ManifestError(f"An index cannot store values of type {kind}.") from None
        data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
        yield data[array.offset * width :][: len(array) * width]


def _values(array: pa.Array, dtype: Any, *, buffer: int = 1, extra: int = 0) -> NDArray[Any]:
    if not len(array):
        return np.zeros(0, dtype)
    count = array.offset + len(array) + extra
    return np.frombuffer(array.buffers()[buffer], dtype, count)[array.offset :]


def _describe(kind: pa.DataType) -> Any:
    """A type, without the names that file formats make up for a list's items."""
    if isinstance(kind, pa.BaseExtensionType):
        return [kind.extension_name, _describe(kind.storage_type)]
    if pa.types.is_map(kind):
        return ["map", _describe(kind.key_type), _describe(kind.item_type)]
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return ["list", getattr(kind, "list_size", None), _describe(kind.value_type)]
    if pa.types.is_struct(kind) or pa.types.is_union(kind):
        return [getattr(kind, "mode", "struct"), [(f.name, _describe(f.type)) for f in kind]]
    return str(kind)


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = (a << 1) & 0xFFFFFFFF
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@lru_cache(maxsize=4096)
def _shift(length: int) -> int:
    """x^(8 * length): what `length` further bytes multiply a CRC by."""
    if length < 2:
        return _ONE >> (8 * length)
    half = _shift(length // 2)
    return _multiply(_multiply(half, half), _shift(length % 2))
