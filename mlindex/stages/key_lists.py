"""`--include` and `--exclude`: lists of keys, which an index stores only as hashes."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.builder.annotations import Annotations
from mlindex.builder.running import Work
from mlindex.builder.spills import SORT_KEY, Spilled, keys_of
from mlindex.builder.tasks import key_of, read_pieces
from mlindex.builder.values import pairs
from mlindex.engine.pieces import Piece
from mlindex.errors import ArgumentError, CorruptIndexError, ManifestError
from mlindex.index.arrays import bool_array, empty_batch, join
from mlindex.index.node import file_id
from mlindex.index.root import key_list_path
from mlindex.inputs import Input, extension
from mlindex.stages.keys import Entries, Key, hash_order
from mlindex.stages.lookup import LOW, Table, divide, look_up
from mlindex.stages.operands import Operand
from mlindex.stages.records import Records, only
from mlindex.stages.tables import FoundInput, Inputs, SideInput
from mlindex.storage import Location, StorageOptions
from mlindex.wording import option

_WITH_NAMES = ("parquet", "arrow", "feather", "jsonl", "ndjson", "json")
_NO_FIELDS = pa.schema([])
_SHORT_LIST = 16_384  # Arrow indexes the texts anew for each batch, which has about as many rows.
_VALUE = "value"
_NO_KEYS = Records(pa.schema({_VALUE: pa.string()}), [])
_ACCESS = ("storage_options", "encoding")  # Any other option says how to read a manifest.


@dataclass(frozen=True)
class Hashed:
    """A list as it is stored: for each cell, the ID of a file of sorted hashes of 16 bytes.

    `digest` is the same for the same `entries`, in any order. `numerals` is as in `Key`.
    A short list has its `texts` at hand while the build that was given it runs.
    """

    entries: int
    digest: str
    numerals: bool
    depth: int
    files: Mapping[str, str]
    texts: pa.Array | None = dataclasses.field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class KeyList:
    """The values of `field` in any of `given`, or in `hashed` once that is known."""

    field: Operand
    label: str
    given: Sequence[SideInput] = ()
    hashed: Hashed | None = None

    def __str__(self) -> str:
        return f"{self.field}={self.label}"

    def saved(self) -> dict[str, Any]:
        hashed = {name: value for name, value in vars(self.hashed).items() if name != "texts"}
        return {"field": str(self.field), "label": self.label, **hashed}

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "KeyList":
        rest = dict(saved)
        return cls(Operand.parse(rest.pop("field")), rest.pop("label"), (), Hashed(**rest))

    def stored(self, numerals: bool, storage_options: StorageOptions | None, work: Work) -> Hashed:
        """Read and hash the list, unless that has been done."""
        if self.hashed is not None:
            return self.hashed
        make = partial(self._store, numerals, storage_options, work)
        return work.once((*self.given, numerals), make)

    def marking(self, records: Records, name: str, work: Work) -> tuple[Records, int]:
        """`records` with a flag `name` for those that are listed, and how many entries matched."""
        assert self.hashed is not None
        files = self.hashed.files.items()
        cells = {bits: _File(work.journal.index, bytes.fromhex(file)) for bits, file in files}
        table = Table(self.hashed.depth, cells, _NO_FIELDS)
        key = Key(self.field, among=self.hashed.texts)
        matches, used = look_up(records, key, table, work, f"Finding {self}")
        pieces = [
            _Marked(piece, row, matches.around(row, row + piece.rows), name)
            for row, piece in records.numbered()
        ]
        schema = records.schema.append(pa.field(name, pa.bool_()))
        return replace(records, schema=schema, pieces=pieces), used

    def _store(self, numerals: bool, storage_options: StorageOptions | None, work: Work) -> Hashed:
        parts = []
        for side in self.given:
            try:
                records, field = _entries(side, self.field, storage_options, work)
                Key(field).hashes(empty_batch(records.schema))
            except (ArgumentError, ManifestError) as error:
                raise type(error)(f"{option(side.flag)} {self}: {error}") from None
            parts.append((records.measured(work), Key(field, numerals)))
        depth, cells = divide(parts, _NO_FIELDS, work, f"Hashing {self.label}")
        tasks = (partial(_write, work.journal.index, piece) for piece in cells.values())
        written = list(work.journal.run(tasks))
        digest = f"{sum(total for _, _, total in written) % 2**64:016x}"
        files = {bits: name for bits, (name, _, _) in zip(cells, written, strict=True)}
        texts = None
        if files and sum(records.rows for records, _ in parts) <= _SHORT_LIST:
            (texts,) = work.journal.run([partial(_texts, parts)])
        return Hashed(sum(count for _, count, _ in written), digest, numerals, depth, files, texts)


def key_lists_in(options: Mapping[str, Any]) -> Sequence[KeyList]:
    return (*options.get("include", ()), *options.get("exclude", ()))


def parse_key_lists(flag: str, given: Any) -> tuple[KeyList, ...]:
    """One list for each field. Several files for one field make one list."""
    by_field: dict[str, list[SideInput]] = {}
    for field, value in pairs(flag, given, distinct=False):
        by_field.setdefault(field, []).append(SideInput.of(flag, _as_inputs(flag, value)))
    return tuple(
        KeyList(Operand.parse(field), ",".join(map(str, sides)), tuple(sides))
        for field, sides in by_field.items()
    )


def _as_inputs(flag: str, value: Any) -> Any:
    """Inputs as they are, and values as a table."""
    if isinstance(value, str | os.PathLike | Inputs | pa.Table | pa.RecordBatch):
        return value
    if isinstance(value, pa.RecordBatchReader) or hasattr(value, "columns"):  # A data frame.
        return value
    if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
        raise ArgumentError(f"{option(flag)} takes a file or a list of values, not {value!r:.80}.")
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return pa.table({_VALUE: value})
    values = value if hasattr(value, "__array__") else list(value)
    if isinstance(values, list) and values and isinstance(values[0], os.PathLike | Mapping):
        return values
    try:
        return pa.table({_VALUE: pa.array(values)})
    except (pa.ArrowException, OverflowError):  # Numbers and text together.
        return pa.table({_VALUE: [one if one is None else str(one) for one in values]})


def _entries(
    side: SideInput, field: Operand, storage_options: StorageOptions | None, work: Work
) -> tuple[Records, Operand]:
    """A list's rows, and which of their fields has the keys."""
    found = side.found(storage_options, work)
    if found.is_files:
        found = replace(found, inputs=[one for one in found.inputs if not _is_blank(one)])
        if not found.inputs:
            return _NO_KEYS, Operand(_VALUE)
    kind = extension(str(found.inputs[0].name))
    is_plain = found.is_files and kind not in _WITH_NAMES and not side.options.keys() - _ACCESS
    defaults: dict[str, Any] = {}
    if is_plain:
        lines = _lines(found, kind, field, work)
        if lines is not None:
            return lines.mapped(_Trim()), Operand(_VALUE)
        defaults = {"header": True}
    records = found.read(work, **defaults)
    if len(records.schema) == 1 and not pa.types.is_struct(records.schema.types[0]):
        field = Operand(records.schema.names[0])
    return found.with_text(records, field.field, work, **defaults), field


def _is_blank(file: Input) -> bool:
    return file.size < 16 and file.location is not None and not file.location.read().strip()


def _lines(found: FoundInput, kind: str, field: Operand, work: Work) -> Records | None:
    """A text file as one value a line, or None if its first line is a header with `field`."""
    as_text = {"format": "csv", "header": False, "types": {"f0": "str"}}
    lines = found.read(work, **as_text, delimiter="none", quoting="none")
    (first,) = work.journal.run([partial(_first_value, lines.pieces[:1])])
    if field.field in (name.strip('" ') for name in re.split(r"[,;|\t]", first)):
        return None if lines.rows > 1 else _NO_KEYS
    if kind in ("csv", "tsv"):
        lines = found.read(work, **as_text, delimiter="," if kind == "csv" else "\t")
        if len(lines.schema) > 1:
            raise ManifestError(
                f"it has {len(lines.schema)} columns, but no header that names {field}."
            )
    return lines


def _first_value(pieces: Sequence[Piece]) -> str:
    return next((batch.column(0)[0].as_py() or "" for batch in read_pieces(pieces)), "")


@dataclass(frozen=True)
class _Trim:
    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch({_VALUE: pc.utf8_trim_whitespace(batch.column(0))})

    def origins(self, names: Sequence[str]) -> None:
        return None


def _texts(parts: Sequence[tuple[Records, Key]]) -> pa.Array:
    batches = ((batch, key) for records, key in parts for batch in read_pieces(records.pieces))
    return pa.concat_arrays([key.text(batch).cast(pa.binary()) for batch, key in batches])


def _write(index: Location, cell: Spilled) -> tuple[str, int, int]:
    """Store a cell's distinct hashes, and return the file's ID, their number and their sum."""
    whole = join(list(cell.read()))
    high, low = keys_of(whole, SORT_KEY), keys_of(whole, LOW)
    order, repeats = hash_order(high, low)
    hashes = np.stack([high[order[~repeats]], low[order[~repeats]]], axis=1)
    data = hashes.astype(">u8").tobytes()
    (index / key_list_path(file_id(data))).write(data)
    return file_id(data).hex(), len(hashes), int(hashes.sum(dtype=np.uint64))


def read_checked(file: Location, name: bytes) -> bytes:
    """The content of a file whose ID is `name`."""

    def checked(data: bytes) -> bytes:
        if file_id(data) != name:
            raise CorruptIndexError("it fails its checksum.")
        return data

    return file.read_as(checked)


@dataclass(frozen=True)
class _File:
    index: Location
    name: bytes

    @property
    def key(self) -> str:
        return self.name.hex()

    def load(self) -> Entries:
        data = read_checked(self.index / key_list_path(self.name), self.name)
        halves = np.frombuffer(data, ">u8").reshape(-1, 2)
        return Entries(*halves.T.astype(np.uint64, order="C"))


@dataclass(frozen=True)
class _Marked:
    """A piece that begins at row `first_row`, with a flag `name` for the rows in `matches`."""

    piece: Piece
    first_row: int
    matches: Annotations
    name: str

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def key(self) -> str:
        return key_of("marked", self.piece.key, self.first_row, self.matches.piece.key, self.name)

    def only(self, names: Sequence[str]) -> Piece:
        rest = only(self.piece, [name for name in names if name != self.name])
        return replace(self, piece=rest) if self.name in names else rest

    def read(self) -> Iterator[pa.RecordBatch]:
        for batch, places, _ in self.matches.beside(read_pieces([self.piece]), self.first_row):
            flags = np.zeros(len(batch), bool)
            flags[places] = True
            yield batch.append_column(self.name, bool_array(flags))
