"""Keys as an index stores them: files of sorted hashes in INDEX/keys/, and never their text."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from mlindex.engine.lookup import (
    HASH_BYTES,
    Entries,
    Table,
    TableCell,
    Used,
    hashed_batch,
    look_up,
    table_of,
)
from mlindex.engine.pieces import read_pieces
from mlindex.engine.records import Records
from mlindex.engine.tasks import grouped
from mlindex.engine.work import Work
from mlindex.index.arrays import bool_array
from mlindex.index.node import file_id, read_checked
from mlindex.index.root import key_list_path
from mlindex.stages.keys import Key
from mlindex.stages.operands import Operand
from mlindex.stages.where import Condition
from mlindex.storage import Location, Pool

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

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "KeyFiles":
        return cls(**saved)

    def cell(self, index: Location, bits: str) -> Entries:
        return Entries.of(_KeyCell(index, (self.files[bits],)))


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
    used, wanted = Used(), Condition(Operand(LISTED), "!=" if listed else "==", ("null",))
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
        def content(name: bytes) -> bytes:
            return read_checked(self.index / key_list_path(name), name)

        with Pool(16) as pool:
            data = b"".join(pool.in_order(content, map(bytes.fromhex, self.names)))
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
    data = hashes.astype(">u8").tobytes()
    (index / key_list_path(file_id(data))).write(data)
    return file_id(data).hex(), len(hashes), int(hashes.sum(dtype=np.uint64))
