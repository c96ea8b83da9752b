"""`--pack`: documents of any length become records of one length, in two rounds of tasks.

The first stores each partition's documents in their final order, in small blocks, and counts their
tokens. That gives every token a position in its partition. The second packs groups, which begin at
multiples of a fixed count of tokens. So the packs do not depend on how the work was divided.
"""

import itertools
import re
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.spills import Place, Spilled
from mlindex.engine.steps import Step
from mlindex.engine.tasks import Block, Output, Task, grouped
from mlindex.errors import ArgumentError, unknown
from mlindex.index.arrays import (
    bool_array,
    filtered,
    int_array,
    join,
    take,
    true_flags,
    with_column,
)
from mlindex.index.packs import (
    ATTENTION_MASK,
    KEPT,
    LABELS,
    PACKED,
    PACKING,
    ROLE,
    SEQ_LENS,
    is_list,
    labels_name,
)
from mlindex.stages.base import BadRecord, BadRecords, Context, Flag, Stage
from mlindex.stages.bucket import Bucket
from mlindex.stages.columns import KeepColumns
from mlindex.storage import Location
from mlindex.wording import counted, listed, option

Ints = NDArray[np.int64]


class Packs(NamedTuple):
    """Pieces of documents in the order that they are stored.

    Piece i is `lengths[i]` tokens from place `starts[i]` of the documents, laid end to end. Pack k
    holds the pieces from `offsets[k]` to `offsets[k + 1]`.
    """

    starts: Ints
    lengths: Ints
    offsets: Ints

    def split(self, count: int) -> Iterator["Packs"]:
        """The same packs, `count` at a time."""
        for first in range(0, len(self.offsets) - 1, count):
            offsets = self.offsets[first : first + count + 1]
            pieces = slice(offsets[0], offsets[-1])
            yield Packs(self.starts[pieces], self.lengths[pieces], offsets - offsets[0])

    def slots(self, length: int) -> pa.Array:
        """For each slot of the packs in turn, its token's place plus 1, or 0 for padding."""
        before = np.concatenate([[0], np.cumsum(self.lengths)])
        places = np.repeat(self.starts - before[:-1], self.lengths)
        places += np.arange(1, len(places) + 1)
        filled = np.arange(length) < np.diff(before[self.offsets])[:, None]
        slots = np.zeros(filled.shape, np.int64)
        slots[filled] = places
        return int_array(slots.ravel())

    def listed(self, values: pa.Array) -> pa.Array:
        """A value for each piece, as a list for each pack."""
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), values)


def _cut(lengths: Ints, start: int, stop: int, length: int) -> Packs:
    """Tokens `start` to `stop`, cut every `length`. Only the last pack may have room left."""
    ends = np.cumsum(lengths)
    edges = np.append(np.arange(start, stop, length), stop)
    cuts = np.union1d(edges, ends[(start < ends) & (ends < stop)])
    return Packs(cuts[:-1], np.diff(cuts), np.searchsorted(cuts, edges))


def _fit(lengths: Ints, start: int, stop: int, length: int) -> Packs:
    """The documents that begin from token `start` to `stop`, whole, by best fit decreasing."""
    starts = np.cumsum(lengths) - lengths
    chosen = (start <= starts) & (starts < stop)
    starts, lengths = starts[chosen], lengths[chosen]
    longest_first = np.argsort(-lengths, kind="stable")
    # A pack goes by the number of the document that opened it. Stored in that order, packs are as
    # well mixed as the documents were, and not sorted by their longest.
    packs = np.empty(len(lengths), np.int64)
    packs[longest_first] = _best_fit(longest_first.tolist(), lengths.tolist(), length)
    order = np.argsort(packs, kind="stable")
    firsts = np.flatnonzero(np.diff(packs[order], prepend=-1))
    return Packs(starts[order], lengths[order], np.append(firsts, len(order)))


def _best_fit(documents: list[int], lengths: list[int], length: int) -> list[int]:
    """For each document in turn, the pack with the least room that holds it, or a new one."""
    rooms: list[tuple[int, int]] = []  # (tokens free, pack), ascending.
    chosen = []
    for document in documents:
        size = lengths[document]
        place = bisect_left(rooms, (size, 0))
        room, pack = rooms.pop(place) if place < len(rooms) else (length, document)
        if room > size:
            insort(rooms, (room - size, pack))
        chosen.append(pack)
    return chosen


PIECES = "seq_lens"
MAX_LENGTH = 1 << 20
BLOCK_TOKENS = 1 << 19  # In one spilled block of documents or of packs.

# Documents are packed in groups of about this many tokens, but of no fewer and no more packs than
# these. Changing either would change which documents share a pack.
_GROUP_TOKENS = 1 << 22
_GROUP_PACKS = (32, 32_768)
_SPEC = re.compile(r"(.+?):\s*([0-9]{1,18})\s*(,.*)?")
_FLAG = re.compile(r"whole|truncate|pad=-?[0-9]{1,18}|keep=.+")


@dataclass(frozen=True)
class Packing:
    """`alike` are the lists that are packed, once a build has settled which those are."""

    field: str
    length: int
    whole: bool = False
    truncate: bool = False
    pad: int = 0
    keep: tuple[str, ...] = ()
    alike: tuple[str, ...] | None = None

    @classmethod
    def parse(cls, text: object) -> "Packing":
        """`FIELD:LENGTH[,whole[,truncate]][,pad=N][,keep=FIELD]...`"""
        spec = _SPEC.fullmatch(text.strip()) if isinstance(text, str) else None
        flags = [flag.strip() for flag in (spec[3] or "").split(",")[1:]] if spec else []
        pads = [
            int(flag[4:]) for flag in flags if flag.startswith("pad=") and _FLAG.fullmatch(flag)
        ]
        if not (spec and all(map(_FLAG.fullmatch, flags))) or len(pads) > 1:
            raise ArgumentError(
                f"Expected {option('pack', 'input_ids:2048')}, or in full "
                f"{option('pack', 'input_ids:2048,whole,truncate,pad=0,keep=id')}, not {text!r}."
            )
        field, length = spec[1], int(spec[2])
        if not 0 < length <= MAX_LENGTH:
            raise ArgumentError(f"A pack holds 1 to {MAX_LENGTH:,} tokens, not {length:,}.")
        if "truncate" in flags and "whole" not in flags:
            raise ArgumentError(
                "Without `whole`, a long document goes on in the next pack. Leave `truncate` out, "
                f"or pass {option('pack', f'{field}:{length},whole,truncate')}."
            )
        keep = dict.fromkeys(flag[5:] for flag in flags if flag.startswith("keep="))
        return cls(field, length, "whole" in flags, "truncate" in flags, sum(pads), tuple(keep))

    def __str__(self) -> str:
        flags = {"whole": self.whole, "truncate": self.truncate, f"pad={self.pad}": self.pad}
        given = [flag for flag, is_set in flags.items() if is_set]
        return ",".join([f"{self.field}:{self.length}", *given, *(f"keep={n}" for n in self.keep)])

    @property
    def group_tokens(self) -> int:
        least, most = _GROUP_PACKS
        return self.length * min(max(least, _GROUP_TOKENS // self.length), most)

    def list_fields(self, schema: pa.Schema) -> list[str]:
        """The fields that may be packed, once `schema` is seen to hold documents."""
        if self.field not in schema.names:
            hint = f" Text needs {option('tokenize')} first." if self.field == "input_ids" else ""
            raise ArgumentError(f"{unknown('field', self.field, schema.names)}{hint}")
        kind = schema.field(self.field).type
        if not (is_list(kind) and pa.types.is_integer(kind.value_type)):
            raise ArgumentError(
                f"Only lists of whole numbers can be packed, but {self.field} holds {kind}. Text "
                f"needs {option('tokenize', {self.field: 'gpt2'})}, which makes input_ids."
            )
        if PIECES in schema.names:
            raise ArgumentError(
                f"It has the field {PIECES}, so it seems to be packed already, and its padding "
                "would become tokens. Pack the documents that it was made from, or if these are "
                f"documents, pass {option('rename', {PIECES: 'lengths'})}."
            )
        for name in self.keep:
            if name not in schema.names:
                raise unknown("field to keep:", name, schema.names)
            if pa.types.is_nested(kept := schema.field(name).type):
                raise ArgumentError(f"keep={name} needs text or a number, but it holds {kept}.")
        self._padding(schema.field(self.field))
        lists = _lists_in(schema)
        for name in self.alike or ():
            if name not in lists:
                raise ArgumentError(f"Packs keep only lists. {unknown('list', name, lists)}")
        return list(self.alike or lists)

    def needed_fields(self, schema: pa.Schema) -> list[str]:
        """The lists, the values to keep, and a mask that tells of padding even if it is dropped."""
        mask = [ATTENTION_MASK] if ATTENTION_MASK in _lists_in(schema) else []
        return list(dict.fromkeys([*self.list_fields(schema), *mask, *self.keep]))

    def lengths(self, documents: pa.RecordBatch, name: str | None = None) -> Ints:
        """The lengths of the documents, or of their lists `name`. That of a null is 0."""
        lengths = pc.list_value_length(documents[name or self.field])
        return np.array(lengths.fill_null(0), np.int64)

    def faults(self, documents: pa.RecordBatch, first_row: int) -> dict[int, BadRecord]:
        """The documents that cannot be packed, by their place in the batch."""
        lengths, found = self.lengths(documents), dict[int, tuple[str, str]]()
        for name in self.alike or filter(self.is_labels, _lists_in(documents.schema)):
            own = self.lengths(documents, name)
            for at in np.flatnonzero((own != lengths) & (lengths > 0)).tolist():
                advice = f"To pack without {name}, name the other lists in {option('columns')}."
                if own[at] + 1 == lengths[at]:
                    advice = f"If tokenizing added an end-of-text token, write eos=none. {advice}"
                found[at] = f"has {own[at]:,} {name} for {lengths[at]:,} {self.field}", advice
        if (ids := documents[self.field].flatten()).null_count:
            nulls = np.flatnonzero(true_flags(ids.is_null()))
            for at in np.searchsorted(np.cumsum(lengths), nulls, side="right").tolist():
                found[at] = f"has a null among its {self.field}", ""
        for at in np.flatnonzero(true_flags(documents[self.field].is_null())).tolist():
            advice = (
                "If its text is under another key, join the two, as in "
                f"{option('compute', {'text': 'coalesce(text, content)'})}."
            )
            found[at] = f"has no {self.field}", advice
        if self.whole and not self.truncate and (lengths > self.length).any():
            lengths = self.lengths(self.unpadded(documents))
            for at in np.flatnonzero(lengths > self.length).tolist():
                reason = (
                    f"has {lengths[at]:,} tokens, more than the {self.length:,} of a whole pack"
                )
                cutting = option("pack", str(replace(self, truncate=True)))
                found[at] = reason, f"To cut such documents short, pass {cutting}."
        return {at: BadRecord.at(documents, at, first_row, *found[at]) for at in sorted(found)}

    def unpadded(self, documents: pa.RecordBatch) -> pa.RecordBatch:
        """The documents without the tokens for which their `attention_mask` is 0."""
        if ATTENTION_MASK not in _lists_in(documents.schema):
            return documents
        mask = true_flags(documents[ATTENTION_MASK].flatten().cast(pa.bool_()))
        if mask.all():
            return documents
        lengths, masks = self.lengths(documents), self.lengths(documents, ATTENTION_MASK)
        for name in _lists_in(documents.schema):
            own = self.lengths(documents, name)
            fits = (own == lengths) & (masks == lengths)
            flags = np.ones(own.sum(), bool)
            flags[fits.repeat(own)] = mask[fits.repeat(masks)]
            offsets = np.concatenate([[0], flags.cumsum()])[np.concatenate([[0], own.cumsum()])]
            values = filtered(documents[name].flatten(), bool_array(flags))
            lists = pa.ListArray.from_arrays(offsets.astype(np.int32), values)
            documents = with_column(documents, name, lists)
        return documents

    def truncated(self, documents: pa.RecordBatch) -> pa.RecordBatch:
        for name in _lists_in(documents.schema):
            documents = with_column(documents, name, pc.list_slice(documents[name], 0, self.length))
        return documents

    def is_labels(self, name: str) -> bool:
        return name in (LABELS, labels_name(self.field))

    def packed_schema(self, documents: pa.Schema) -> pa.Schema:
        fields = []
        for one in map(documents.field, self.alike or [self.field]):
            marks = {PACKING: str(self)} if one.name == self.field else {}
            metadata = {**(one.metadata or {}), ROLE: PACKED, **marks}
            fields.append(
                pa.field(one.name, pa.list_(one.type.value_type, self.length), metadata=metadata)
            )
        fields.append(pa.field(PIECES, pa.list_(pa.int32()), metadata={ROLE: SEQ_LENS}))
        for one in map(documents.field, self.keep):
            fields.append(pa.field(one.name, pa.list_(one.type), metadata={ROLE: KEPT}))
        return pa.schema(fields)

    def packed(
        self, documents: pa.RecordBatch, start: int, stop: int, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """The packs of one group, which is tokens `start` to `stop` of `documents`, in blocks."""
        lengths = self.lengths(documents)
        arrange = _fit if self.whole else _cut
        group, ends = arrange(lengths, start, stop, self.length), lengths.cumsum()
        values = [
            self.after_padding(schema.field(name), documents[name])
            for name in self.alike or [self.field]
        ]
        for packs in group.split(max(1, BLOCK_TOKENS // self.length)):
            slots, owners = packs.slots(self.length), ends.searchsorted(packs.starts, side="right")
            columns = [self.filled(one, slots) for one in values]
            columns.append(packs.listed(int_array(packs.lengths).cast(pa.int32())))
            columns += [packs.listed(take(documents[name], owners)) for name in self.keep]
            yield pa.record_batch(columns, schema=schema)

    def after_padding(self, field: pa.Field, lists: pa.Array) -> pa.Array:
        """The values of `lists`, after one of padding. So slot 0 is padding."""
        return pa.concat_arrays([self._padding(field), lists.flatten()])

    def filled(self, values: pa.Array, slots: pa.Array) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(values.take(slots), self.length)

    def _padding(self, field: pa.Field) -> pa.Array:
        """One value. Only tokens are padded with `pad`: in a mask it would mean "true"."""
        kind = field.type.value_type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
            return pa.nulls(1, kind)
        try:
            return int_array([self.pad if field.name in (self.field, LABELS) else 0]).cast(kind)
        except pa.ArrowInvalid:
            raise ArgumentError(
                f"pad={self.pad} does not fit {field.name}, whose values are {kind}."
            ) from None


def with_any_lengths(schema: pa.Schema) -> pa.Schema:
    """`schema` with lists of any length in place of those of a fixed one, as they may be cut."""
    return pa.schema(
        field.with_type(pa.list_(field.type.value_type)) if is_list(field.type) else field
        for field in schema
    )


def _lists_in(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if is_list(field.type)]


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
            parse=Packing.parse,
        ),
    )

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
            numbers = (np.cumsum(lengths) - lengths) // BLOCK_TOKENS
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
        documents, lengths = take(documents, kept), lengths[kept]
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
