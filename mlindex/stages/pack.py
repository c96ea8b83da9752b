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
from mlindex.stages import packing as packs
from mlindex.stages.bad_records import BadRecord, BadRecords
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.bucket import Bucket
from mlindex.stages.columns import KeepColumns
from mlindex.stages.packing import PIECES, Packing, with_any_lengths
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
            "join lists of tokens into records of this length; then optionally ,whole and "
            ",truncate and ,pad=N and ,keep=FIELD",
        ),
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        return cls(Packing.parse(options["pack"]))

    def given(self) -> list[tuple[str, Any]]:
        return [("pack", str(self.packing))]

    def saved(self) -> Any:
        return [str(self.packing), self.packing.alike]

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls(replace(Packing.parse(saved[0]), alike=saved[1] and tuple(saved[1])))

    def apply(self, records: Records, context: Context) -> Records:
        """Keep only what packs are made of, before the records are spilled."""
        packing = self._checked(context)
        context.settle(Pack(packing, tuple(records.fields.names)))
        records = records.selected(packing.needed_fields(records.fields))
        records = records.fitted(with_any_lengths(records.schema))
        # A bad document is reported before the rest is tokenized.
        check = _Check(packing, context.first_row)
        return records if context.skips_bad_rows else records.mapped(check)

    def arrange(self, records: Records, context: Context) -> Records:
        packing, documents = self.packing, records.fields
        counts = _count_tokens(records, packing, context)
        if packing.alike is None and counts.documents:
            # A list that fits most documents was meant to fit all, so the others are bad rows.
            alike = [
                name
                for name in packing.list_fields(documents)
                if 2 * counts.near_fits[name] > counts.documents or packing.is_labels(name)
            ]
            packing = replace(packing, alike=tuple(alike))
            context.settle(Pack(packing))
            if any(counts.fits[name] < counts.documents for name in alike):
                counts = _count_tokens(records, packing, context)
        packed = _pack_groups(counts, packing, documents, context)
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
        if counts.truncated:
            context.tell(
                f"cut {counted(counts.truncated, 'document')} short at {packing.length:,} tokens"
            )
        counts.bad.report()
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
        return replace(
            packing, alike=tuple(n for n in columns.names if n not in (PIECES, *packing.keep))
        )


def _dropped(names: Sequence[str]) -> str:
    fields = "field" if len(names) == 1 else "fields"
    return f"dropped the {fields} {listed(names)}, as packs keep only lists of their tokens"


@dataclass(frozen=True)
class _Check(Step):
    packing: Packing
    first_row: int

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for bad in self.packing.faults(batch, self.first_row).values():
            raise bad.error()
        return batch


@dataclass
class _Counts:
    """The outcome of the first round. Each block is given with its tokens."""

    bad: BadRecords
    blocks: dict[Place, list[tuple[Block, int]]] = field(default_factory=dict)
    fits: Counter[str] = field(default_factory=Counter)
    near_fits: Counter[str] = field(default_factory=Counter)
    documents: int = 0
    tokens: int = 0
    empty: int = 0
    truncated: int = 0


@dataclass
class TokenCounts:
    """Each block's tokens, and the documents that are left out or cut short.

    `fits` counts, for each list, the documents in which it is as long as the tokens. In `near_fits`
    it may also be one short, as it is if only the tokens got an end-of-text token.
    """

    tokens: list[int]
    bad: list[BadRecord]
    fits: dict[str, int]
    near_fits: dict[str, int]
    empty: int = 0
    truncated: int = 0


def _count_tokens(records: Records, packing: Packing, context: Context) -> _Counts:
    work = context.work
    plan = [
        (place, _CountTokens(work.scratch, piece, packing, records.fields, context.first_row))
        for place, pieces in records.by_place().items()
        for piece in pieces
    ]
    counts = _Counts(BadRecords(context, "packing"))
    outputs = work.outputs([task for _, task in plan], f"Packing {context.name}")
    for (place, _), output in zip(plan, outputs, strict=True):
        found = output.result
        counts.bad.add(found.bad)
        counts.blocks.setdefault(place, []).extend(zip(output.blocks, found.tokens, strict=True))
        counts.fits.update(found.fits)
        counts.near_fits.update(found.near_fits)
        counts.documents += sum(block.node.rows for block in output.blocks)
        counts.tokens += sum(found.tokens)
        counts.empty += found.empty
        counts.truncated += found.truncated
    return counts


@dataclass(frozen=True)
class _CountTokens(Task[TokenCounts]):
    """Stores the `fields` of one piece's documents, less the empty and the bad ones."""

    piece: Piece
    packing: Packing
    fields: pa.Schema
    first_row: int

    @property
    def rows(self) -> int:
        return self.piece.rows

    def __call__(self) -> Output[TokenCounts]:
        lists = self.packing.list_fields(self.fields)
        counts = TokenCounts([], [], dict.fromkeys(lists, 0), dict.fromkeys(lists, 0))
        return Output(self.spill(self._blocks(counts)), counts)

    def _blocks(self, counts: TokenCounts) -> Iterator[pa.RecordBatch]:
        for batch in read_pieces([self.piece]):
            documents = self._documents(batch, counts)
            lengths = self.packing.lengths(documents)
            numbers = (np.cumsum(lengths) - lengths) // packs.BLOCK_TOKENS
            firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
            for start, stop in itertools.pairwise([*firsts, len(documents)]):
                counts.tokens.append(int(lengths[start:stop].sum()))
                yield documents[start:stop]

    def _documents(self, batch: pa.RecordBatch, counts: TokenCounts) -> pa.RecordBatch:
        """Those of `batch` that go into packs, with the tokens that do."""
        packing, faults = self.packing, self.packing.faults(batch, self.first_row)
        counts.bad += faults.values()
        documents = packing.unpadded(batch.select(self.fields.names))
        lengths = packing.lengths(documents)
        lengths[list(faults)] = 0
        kept = np.flatnonzero(lengths)
        counts.empty += len(batch) - len(kept) - len(faults)
        documents, lengths = documents.take(int_array(kept)), lengths[kept]
        for name in counts.fits:
            own = packing.lengths(documents, name)
            counts.fits[name] += int((own == lengths).sum())
            counts.near_fits[name] += int((np.isin(lengths - own, (0, 1)) & (own > 0)).sum())
        too_long = int((lengths > packing.length).sum()) if packing.truncate else 0
        counts.truncated += too_long
        return packing.truncated(documents) if too_long else documents


def _pack_groups(
    counts: _Counts, packing: Packing, documents: pa.Schema, context: Context
) -> Records:
    """The second round, which gives each place's packs."""
    schema, work, plan = packing.packed_schema(documents), context.work, []
    for place, blocks in counts.blocks.items():
        groups = _groups(blocks, packing.group_tokens, work.scratch, documents)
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
        # The lists that are dropped may be far larger than the tokens.
        names = [name for name in self.schema.names if name != PIECES]
        for documents, start, stop in self.groups:
            joined = join([block.select(names) for block in documents.read(names)])
            yield from self.packing.packed(joined, start, stop, self.schema)
