"""Keys are compared by the hashes of their text, so the number 7 equals the text "7".

With 128 bits, the chance that two of a trillion keys share a hash is below 1 in 10^14. An index
stores keys as files of sorted hashes in INDEX/keys/, and never their text.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from mlindex.engine.lookup import (
    HASH_BYTES,
    Entries,
    Hashes,
    Table,
    TableCell,
    Used,
    hashed_batch,
    look_up,
    table_of,
)
from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.tasks import grouped
from mlindex.engine.work import Work
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import as_numpy, bool_array, empty_batch, named, strings, true_flags
from mlindex.index.node import file_id, read_checked
from mlindex.index.root import key_list_path
from mlindex.order.hashing import hashed
from mlindex.stages.options import Operand
from mlindex.storage import Location, Pool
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


def key_type(operand: Operand, schema: pa.Schema) -> pa.DataType:
    """The type of `operand` in records of `schema`. It raises if that cannot be a key."""
    values = operand.values(empty_batch(schema))
    text_of(values, operand)
    return values.type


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


LISTED = "__listed__"

_SHORT_LIST = 16_384  # Arrow indexes the texts anew for each batch, which has about as many rows.


@dataclass(frozen=True)
class KeyFiles:
    """For each cell of a table of `depth`, the ID of its file.

    `digest` is the same for the same `entries`, in any order. `numerals` and `plain_paths` are as
    in `Key`. A short list has its `texts` at hand while the build that was given it runs.
    """

    entries: int
    digest: str
    numerals: bool
    depth: int
    files: Mapping[str, str]
    plain_paths: bool = False
    texts: pa.Array | None = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def store(cls, parts: Sequence[tuple[Records, Key]], work: Work, title: str) -> "KeyFiles":
        table, key = table_of(parts, pa.schema([]), work, title), parts[0][1]
        written = list(work.each(partial(_write, work.index), table.cells.values()))
        texts = None
        if written and sum(records.rows for records, _ in parts) <= _SHORT_LIST:
            (texts,) = work.each(_texts, [parts])
        return cls(
            sum(count for _, count, _ in written),
            f"{sum(total for _, _, total in written) % 2**64:016x}",
            key.numerals,
            table.depth,
            {bits: name for bits, (name, _, _) in zip(table.cells, written, strict=True)},
            key.plain_paths,
            texts,
        )

    def saved(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "texts"}

    def cell(self, index: Location, bits: str) -> Entries:
        return Entries.of(_KeyCell(index, (self.files[bits],)))


@dataclass(frozen=True)
class Having:
    """A filter for the records that have a value in `field`, or if not `wanted`, for the others."""

    field: str
    wanted: bool

    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        return batch[self.field].is_valid() if self.wanted else batch[self.field].is_null()


def flagged(
    records: Records, operand: Operand, lists: Sequence[KeyFiles], work: Work, title: str
) -> tuple[Records, Used]:
    """`records` with LISTED, which is true if `lists` have the key. Those must be of one kind."""
    first, cells = lists[0], dict.fromkeys(bits for one in lists for bits in one.files)
    pieces = {
        bits: _KeyCell(work.index, tuple(one.files[bits] for one in lists if bits in one.files))
        for bits in cells
    }
    table = Table(first.depth, pieces, pa.schema({LISTED: pa.bool_()}))
    key = Key(operand, plain_paths=first.plain_paths, among=None if lists[1:] else first.texts)
    records = records.measured(work).rereadable(work)
    matches, used = look_up(records, key, table, work, title)
    return records.annotated(matches, records.schema.append(table.schema.field(0))), used


def unlisted(
    records: Records,
    operand: Operand,
    lists: Sequence[KeyFiles],
    work: Work,
    title: str,
    *,
    listed: bool = False,
) -> tuple[Records, Used]:
    """The records whose key is in none of `lists`, or is `listed`, and what the last matched."""
    used, wanted = Used(), Having(LISTED, listed)
    for some in searched_together(lists):
        marked, used = flagged(records, operand, some, work, title)
        kept, _ = marked.sifted([wanted], [LISTED], work, title)
        if kept.rows < records.rows or records.costly:
            records = kept.narrowed(records.schema.names)
    return records, used


def searched_together(lists: Sequence[KeyFiles]) -> Iterator[list[KeyFiles]]:
    """Lists of one kind are searched at once, so a thousand removals are no thousand passes."""
    kind = attrgetter("depth", "plain_paths")
    for _, alike in itertools.groupby(sorted(lists, key=kind), kind):
        yield from grouped(alike, lambda one: HASH_BYTES * one.entries / 2**one.depth)


@dataclass(frozen=True)
class _KeyCell:
    """The files of one cell, as a table has it."""

    index: Location = dataclasses.field(compare=False)
    names: tuple[str, ...]

    def read(self) -> Iterator[pa.RecordBatch]:
        with Pool(16) as pool:
            data = b"".join(pool.in_order(partial(read_keys, self.index), self.names))
        high, low = np.frombuffer(data, ">u8").reshape(-1, 2).T.astype(np.uint64, order="C")
        yield hashed_batch({LISTED: bool_array(np.ones(len(high), bool))}, high, low)


def _texts(parts: Sequence[tuple[Records, Key]]) -> pa.Array:
    batches = (
        (batch, key)
        for records, key in parts
        for batch in read_pieces(records.pieces, [key.field(records.schema)])
    )
    return pa.concat_arrays([key.text(batch).cast(pa.binary()) for batch, key in batches])


def _write(index: Location, cell: TableCell) -> tuple[str, int, int]:
    """Store a cell's distinct hashes, and return the file's ID, their number and their sum."""
    entries = Entries.of(cell)
    hashes = np.stack([entries.high, entries.low], axis=1)
    name = write_keys(index, hashes.astype(">u8").tobytes())
    return name, len(hashes), int(hashes.sum(dtype=np.uint64))


def write_keys(index: Location, data: bytes) -> str:
    """Store a file in INDEX/keys/, and return its ID."""
    (index / key_list_path(file_id(data))).write(data)
    return file_id(data).hex()


def read_keys(index: Location, name: str) -> bytes:
    return read_checked(index / key_list_path(bytes.fromhex(name)), bytes.fromhex(name))
