"""`--pack`: documents of any length become records of one length, in two rounds of tasks.

The first stores each partition's documents in their final order, in small blocks, and counts their
tokens. That gives every token a position in its partition. The second packs groups, which begin at
multiples of a fixed count of tokens. So the packs do not depend on how the work was divided.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.spills import Place, Spilled
from mlindex.engine.steps import Step
from mlindex.engine.tasks import Block, Output, Task, grouped
from mlindex.errors import ArgumentError
from mlindex.index.arrays import int_array, join
from mlindex.index.records import ROW
from mlindex.inputs import Fault, Faults, write_rejects
from mlindex.stages import packing as packs
from mlindex.stages.base import INPUT_ROW, Context, Flag, Stage
from mlindex.stages.bucket import Bucket
from mlindex.stages.columns import KeepColumns
from mlindex.stages.packing import PIECES, Packing
from mlindex.storage import Location
from mlindex.wording import counted, listed, option


@dataclass(frozen=True)
class Pack(Stage):
    packing: Packing
    given_fields: tuple[str, ...] = ()

    name = "pack"
    flags = (
        Flag(
            "pack",
            "FIELD:LENGTH",
            "join lists of tokens into records of this length; then optionally ,whole and ,pad=N",
        ),
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        return cls(Packing.parse(options["pack"]))

    def given(self) -> list[tuple[str, Any]]:
        return [("pack", str(self.packing))]

    def saved(self) -> Any:
        return self.packing.saved()

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls(Packing.load(saved))

    def apply(self, records: Records, context: Context) -> Records:
        """Keep only the lists, before the records are spilled."""
        packing = self._checked(context)
        context.settle(Pack(packing, tuple(records.fields.names)))
        lists = packing.list_fields(records.fields)
        records = records.selected(lists)
        # A bad document is reported before the rest is tokenized.
        return (
            records
            if context.skips_bad_rows
            else records.mapped(_Check(packing, context.first_row))
        )

    def arrange(self, records: Records, context: Context) -> Records:
        packing, lists = self.packing, records.fields
        counts = _count_tokens(records, packing, context)
        if packing.alike is None and counts.documents:
            # A list that fits most documents was meant to fit all, so the others are bad rows.
            alike = [name for name in lists.names if 2 * counts.matches[name] > counts.documents]
            packing = replace(packing, alike=tuple(alike))
            context.settle(Pack(packing))
            if any(counts.matches[name] < counts.documents for name in alike):
                counts = _count_tokens(records, packing, context)
        packed = _pack_groups(counts, packing, lists, context)
        if packed.rows:
            context.notes.append(
                f"packed {counted(counts.documents, 'document')}, of "
                f"{counted(counts.tokens, 'token')}, into {counted(packed.rows, 'record')} of "
                f"{packing.length:,}, {counts.tokens / (packed.rows * packing.length):.1%} full"
            )
        if dropped := [name for name in self.given_fields if name not in packed.schema.names]:
            context.notes.append(_dropped(dropped))
        if counts.empty:
            context.notes.append(f"{counted(counts.empty, 'document')} had no tokens")
        if counts.faults.count:
            file = context.work.rejects(f"packs-{context.name}")
            write_rejects([counts.faults], file)
            count = counted(counts.faults.count, "bad row")
            context.tell(f"rejected {count} in packing, listed in {file}")
        return packed.numbered(context.first_row)

    def _checked(self, context: Context) -> Packing:
        """`packing`, checked against `bucket`, and with the lists that `columns` names."""
        packing = self.packing
        bucket, columns = (context.stages.get(kind.name) for kind in (Bucket, KeepColumns))
        for operand in bucket.routes_by() if bucket else ():
            if operand.field in (packing.field, PIECES):
                raise ArgumentError(
                    f"All packs have the same length, so {option('bucket')} by {operand} cannot go "
                    f"with {option('pack')}. Use one of the two for this source."
                )
        if not isinstance(columns, KeepColumns):
            return packing
        if packing.field not in columns.names:
            raise ArgumentError(f"{option('columns')} leaves out {packing.field}, which is packed.")
        return replace(packing, alike=tuple(name for name in columns.names if name != PIECES))


def _dropped(names: Sequence[str]) -> str:
    fields = "field" if len(names) == 1 else "fields"
    return f"dropped the {fields} {listed(names)}, as packs keep only lists of their tokens"


def _record_number(batch: pa.RecordBatch, at: int, first_row: int) -> int:
    return int(batch[ROW][at].as_py() & INPUT_ROW) - first_row + 1


@dataclass(frozen=True)
class _Check(Step):
    packing: Packing
    first_row: int

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for at, reason in self.packing.faults(batch).items():
            raise packs.bad_document(_record_number(batch, at, self.first_row), reason)
        return batch


@dataclass
class _Counts:
    """The outcome of the first round. Each block is given with its tokens."""

    faults: Faults
    blocks: dict[Place, list[tuple[Block, int]]] = field(default_factory=dict)
    matches: Counter[str] = field(default_factory=Counter)
    documents: int = 0
    tokens: int = 0
    empty: int = 0


@dataclass
class TokenCounts:
    """Each block's tokens, and each bad document's number with what is wrong.

    `matches` counts, for each list, the documents in which it is as long as the tokens.
    """

    tokens: list[int]
    bad: list[tuple[int, str]]
    matches: dict[str, int]
    empty: int = 0


def _count_tokens(records: Records, packing: Packing, context: Context) -> _Counts:
    work, names = context.work, tuple(records.fields.names)
    plan = [
        (place, _CountTokens(work.scratch, piece, packing, names, context.first_row))
        for place, pieces in records.by_place().items()
        for piece in pieces
    ]
    counts = _Counts(Faults(work.subfolder() if context.skips_bad_rows else None, context.name))
    outputs = work.outputs([task for _, task in plan], f"Packing {context.name}")
    for (place, _), output in zip(plan, outputs, strict=True):
        found = output.result
        for number, reason in found.bad:
            if not context.skips_bad_rows:
                raise packs.bad_document(number, reason)
            counts.faults.add(Fault(None, f"record {number} {reason}"))
        counts.blocks.setdefault(place, []).extend(zip(output.blocks, found.tokens, strict=True))
        counts.matches.update(found.matches)
        counts.documents += sum(block.node.rows for block in output.blocks)
        counts.tokens += sum(found.tokens)
        counts.empty += found.empty
    counts.faults.flush()
    return counts


@dataclass(frozen=True)
class _CountTokens(Task[TokenCounts]):
    """Stores the `lists` of one piece's documents, less the empty and the bad ones."""

    piece: Piece
    packing: Packing
    lists: tuple[str, ...]
    first_row: int

    @property
    def rows(self) -> int:
        return self.piece.rows

    def __call__(self) -> Output[TokenCounts]:
        counts = TokenCounts([], [], dict.fromkeys(self.lists, 0))
        return Output(self.spill(self._blocks(counts)), counts)

    def _blocks(self, counts: TokenCounts) -> Iterator[pa.RecordBatch]:
        for batch in read_pieces([self.piece]):
            faults = self.packing.faults(batch)
            counts.bad += [(_record_number(batch, at, self.first_row), faults[at]) for at in faults]
            lengths = self.packing.lengths(batch)
            lengths[list(faults)] = 0
            kept = np.flatnonzero(lengths)
            counts.empty += len(batch) - len(kept) - len(faults)
            documents, lengths = batch.select(self.lists), lengths[kept]
            for name in self.lists:
                counts.matches[name] += int(
                    (self.packing.lengths(batch, name)[kept] == lengths).sum()
                )
            numbers = (np.cumsum(lengths) - lengths) // packs.BLOCK_TOKENS
            firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
            for start, stop in itertools.pairwise([*firsts, len(kept)]):
                counts.tokens.append(int(lengths[start:stop].sum()))
                yield documents.take(int_array(kept[start:stop]))


def _pack_groups(counts: _Counts, packing: Packing, lists: pa.Schema, context: Context) -> Records:
    """The second round, which gives each place's packs."""
    schema, work, plan = packing.packed_schema(lists), context.work, []
    for place, blocks in counts.blocks.items():
        groups = _groups(blocks, packing.group_tokens, work.scratch, lists)
        for some in grouped(groups, lambda group: group.documents.decoded_bytes):
            plan.append((place, _PackGroups(work.scratch, some, packing, schema)))
    outputs = work.outputs([task for _, task in plan], f"Packing {context.name}")
    return Records.of(schema).with_pieces(
        (place, Spilled(work.scratch, schema, output.blocks))
        for (place, _), output in zip(plan, outputs, strict=True)
    )


class _Group(NamedTuple):
    """Tokens `start` to `stop` of some documents."""

    documents: Spilled
    start: int
    stop: int


def _groups(
    blocks: Sequence[tuple[Block, int]], size: int, folder: Location, schema: pa.Schema
) -> Iterator[_Group]:
    """A partition's groups of `size` tokens, each with the blocks that it reaches into."""
    starts = list(itertools.accumulate((tokens for _, tokens in blocks), initial=0))
    for start in range(0, starts[-1], size):
        stop = min(start + size, starts[-1])
        first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop)
        documents = Spilled(folder, schema, [block for block, _ in blocks[first:last]])
        yield _Group(documents, start - starts[first], stop - starts[first])


@dataclass(frozen=True)
class _PackGroups(Task[None]):
    groups: Sequence[_Group]
    packing: Packing
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return sum(group.documents.rows for group in self.groups)

    def __call__(self) -> Output[None]:
        return Output(self.spill(self._blocks()), None)

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        names = self.schema.names[:-1]  # The other lists may be far larger than the tokens.
        for documents, start, stop in self.groups:
            joined = join([block.select(names) for block in documents.read(names)])
            yield from self.packing.packed(joined, start, stop, self.schema)
