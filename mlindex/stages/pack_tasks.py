"""Packing more documents than fit in memory, in two rounds of tasks.

The first stores each partition's documents in their final order, in small blocks, and counts their
tokens. That gives every token a position in its partition. The second packs groups, which begin at
multiples of a fixed count of tokens. So the packs do not depend on how the work was divided.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.builder.running import Work
from mlindex.builder.spills import Block, Place, Spilled
from mlindex.builder.tasks import Output, grouped, key_of, read_pieces
from mlindex.engine.pieces import Piece
from mlindex.index.arrays import int_array, join
from mlindex.index.leaf import encode_leaf
from mlindex.index.node import encode_branch
from mlindex.inputs import Fault, Faults
from mlindex.stages import packing as packs
from mlindex.stages.packing import RECORD, Packing
from mlindex.storage import Location


@dataclass
class Counts:
    """The outcome of the first round. Each block is given with its tokens.

    `matches` counts, for each list, the documents in which it is as long as the tokens.
    """

    faults: Faults
    blocks: dict[Place, list[tuple[Block, int]]] = field(default_factory=dict)
    matches: Counter[str] = field(default_factory=Counter)
    documents: int = 0
    tokens: int = 0
    empty: int = 0

    def add(self, place: Place, output: Output) -> None:
        details = output.details
        for number, reason in details["bad"]:
            if self.faults.scratch is None:
                raise packs.bad_document(number, reason)
            self.faults.add(Fault(None, f"record {number} {reason}"))
        blocks = zip(_blocks_of(output), details["tokens"], strict=True)
        self.blocks.setdefault(place, []).extend(blocks)
        self.matches.update(details["matches"])
        self.documents += output.rows
        self.tokens += sum(details["tokens"])
        self.empty += details["empty"]


def count_tokens(
    found: Mapping[Place, Sequence[Piece]],
    packing: Packing,
    lists: pa.Schema,
    faults: Faults,
    work: Work,
    title: str,
) -> Counts:
    """The first round, over documents with the fields `lists` and RECORD."""
    plan = [
        (place, CountTokens(work.scratch, piece, packing, lists))
        for place, pieces in found.items()
        for piece in pieces
    ]
    counts = Counts(faults)
    with work.report.stage(title, sum(task.piece.rows for _, task in plan)) as progress:
        outputs = work.journal.outputs(task for _, task in plan)
        for (place, task), output in zip(plan, outputs, strict=True):
            counts.add(place, output)
            progress(task.piece.rows)
    faults.flush()
    return counts


def pack_groups(
    counts: Counts, packing: Packing, lists: pa.Schema, work: Work, title: str
) -> dict[Place, list[Piece]]:
    """The second round, which gives each place's packs."""
    schema, plan = packing.packed_schema(lists), []
    for place, blocks in counts.blocks.items():
        groups = _groups(blocks, packing.group_tokens, work.scratch, lists)
        for some in grouped(groups, lambda g: sum(b.decoded_bytes for b in g.documents.blocks)):
            plan.append((place, PackGroups(work.scratch, some, packing, schema)))
    found: dict[Place, list[Piece]] = defaultdict(list)
    with work.report.stage(title, counts.tokens, " tokens") as progress:
        outputs = work.journal.outputs(task for _, task in plan)
        for (place, task), output in zip(plan, outputs, strict=True):
            if output.rows:
                found[place].append(Spilled(work.scratch, schema, _blocks_of(output)))
            progress(sum(group.stop - group.start for group in task.groups))
    return dict(found)


@dataclass(frozen=True)
class CountTokens:
    """Stores the documents of one piece, less the empty and the bad ones.

    The output's details are each block's tokens and bytes; the bad documents; how many were empty;
    and for each list, in how many documents it is as long as the tokens.
    """

    folder: Location
    piece: Piece
    packing: Packing
    lists: pa.Schema

    @property
    def key(self) -> str:
        return key_of("count tokens", self.piece.key, self.packing, self.lists.names)

    def __call__(self) -> Output:
        matches = dict.fromkeys(self.lists.names, 0)
        details = {"tokens": [], "bad": [], "empty": 0, "matches": matches}
        return _stored(self.folder, self.lists, self._blocks(details), details)

    def _blocks(self, details: dict[str, Any]) -> Iterator[pa.RecordBatch]:
        for batch in read_pieces([self.piece]):
            faults = self.packing.faults(batch)
            details["bad"] += [(batch[RECORD][at].as_py(), why) for at, why in faults.items()]
            lengths = self.packing.lengths(batch)
            lengths[list(faults)] = 0
            kept = np.flatnonzero(lengths)
            details["empty"] += len(batch) - len(kept) - len(faults)
            documents, lengths = batch.select(self.lists.names), lengths[kept]
            for name in self.lists.names:
                same = self.packing.lengths(batch, name)[kept] == lengths
                details["matches"][name] += int(same.sum())
            numbers = (np.cumsum(lengths) - lengths) // packs.BLOCK_TOKENS
            firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
            for start, stop in itertools.pairwise([*firsts, len(kept)]):
                details["tokens"].append(int(lengths[start:stop].sum()))
                yield documents.take(int_array(kept[start:stop]))


class Group(NamedTuple):
    """Tokens `start` to `stop` of some documents."""

    documents: Spilled
    start: int
    stop: int


def _groups(
    blocks: Sequence[tuple[Block, int]], size: int, folder: Location, schema: pa.Schema
) -> Iterator[Group]:
    """A partition's groups of `size` tokens, each with the blocks that it reaches into."""
    starts = list(itertools.accumulate((tokens for _, tokens in blocks), initial=0))
    for start in range(0, starts[-1], size):
        stop = min(start + size, starts[-1])
        first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop)
        documents = Spilled(folder, schema, [block for block, _ in blocks[first:last]])
        yield Group(documents, start - starts[first], stop - starts[first])


@dataclass(frozen=True)
class PackGroups:
    folder: Location
    groups: Sequence[Group]
    packing: Packing
    schema: pa.Schema

    @property
    def key(self) -> str:
        groups = [(documents.key, start, stop) for documents, start, stop in self.groups]
        return key_of("pack", groups, self.packing, self.schema.serialize().to_pybytes())

    def __call__(self) -> Output:
        return _stored(self.folder, self.schema, self._blocks(), {})

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        names = self.schema.names[:-1]  # The other lists may be far larger than the tokens.
        for documents, start, stop in self.groups:
            joined = join([block.select(names) for block in documents.read()])
            yield from self.packing.packed(joined, start, stop, self.schema)


def _stored(
    folder: Location, schema: pa.Schema, blocks: Iterable[pa.RecordBatch], details: dict[str, Any]
) -> Output:
    """Write `blocks` to one file, and add their decoded bytes to `details`."""
    details["bytes"] = []

    def measured(block: pa.RecordBatch) -> pa.RecordBatch:
        details["bytes"].append(block.nbytes)
        return block

    data, nodes = encode_leaf(schema, map(measured, blocks))
    if nodes:
        (folder / nodes[0].path).write(data)
    return Output(encode_branch(nodes), sum(node.rows for node in nodes), details)


def _blocks_of(output: Output) -> list[Block]:
    return list(map(Block, output.nodes(), output.details["bytes"]))
