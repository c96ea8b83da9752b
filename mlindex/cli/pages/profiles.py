"""What a source's fields hold, from all its records or from blocks spread evenly over it."""

import itertools
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.index.arrays import is_number, lengths_of, take
from mlindex.index.leaf import decode_blocks
from mlindex.index.node import Node
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.index.tree import TreeReader
from mlindex.storage import Location, Pool

Floats: TypeAlias = NDArray[np.float64]

_BLOCK_BYTES = 256 << 10  # What a build aims at.
_BLOCK_ROWS = 1024
_MOST_VALUES = 4_000_000  # Records times fields that are kept of one source.
_MOST_DISTINCT = 1000
_LONGEST_LABEL = 200
_AT_ONCE = 16


@dataclass
class FieldProfile:
    """One field, or a member such as `meta.score`. Counts are scaled up to the whole source.

    `measure` says what the numbers are: "value", "length", "bytes" or "time" in seconds. `labels`
    counts the values of text and booleans, and is None once they are too many or too long.
    """

    kind: pa.DataType
    measure: str = "value"
    nulls: float = 0
    not_finite: float = 0
    labels: defaultdict[str, float] | None = field(default_factory=lambda: defaultdict(float))
    _numbers: list[tuple[Floats, float]] = field(default_factory=list)

    def add(self, column: pa.Array, weight: float) -> None:
        """Each value stands for `weight` records."""
        self.nulls += weight * column.null_count
        column = column.drop_null()
        self._count_labels(column, weight)
        self.measure, numbers = _numbers(column)
        finite = numbers[np.isfinite(numbers)]
        self.not_finite += weight * (len(numbers) - len(finite))
        self._numbers.append((finite, weight))

    def sorted_numbers(self) -> tuple[Floats, Floats]:
        """The finite numbers in order, and how many records each stands for."""
        numbers = np.concatenate([found for found, _ in self._numbers])
        weights = np.concatenate([np.full(len(found), weight) for found, weight in self._numbers])
        order = numbers.argsort()
        return numbers[order], weights[order]

    def _count_labels(self, column: pa.Array, weight: float) -> None:
        if self.labels is None or self.kind not in (pa.string(), pa.bool_()):
            self.labels = None
            return
        values, counts = pc.value_counts(column).flatten()
        for value, count in zip(
            values.cast(pa.string()).to_pylist(), counts.to_pylist(), strict=True
        ):
            self.labels[value] += weight * count
            if len(self.labels) > _MOST_DISTINCT or len(value) > _LONGEST_LABEL:
                self.labels = None
                return


class Profile(NamedTuple):
    """It comes from `read` of the source's `rows` records. `left_out` counts further fields."""

    rows: int
    read: int
    is_exact: bool
    fields: dict[str, FieldProfile]
    left_out: int


def profile(folder: Location, source: SourceMeta, blocks: int, most_fields: int) -> Profile:
    """Read about `blocks` blocks of `source`, in all its splits. A small source is read whole."""
    tree, partitions = TreeReader(folder), source.partitions
    fields: dict[str, FieldProfile] = {}
    width = min(most_fields, len(source.schema)) or 1
    is_small = (
        sum(-(-p.rows // p.run_rows) for p in partitions) <= 2 * blocks
        and sum(p.decoded_bytes for p in partitions) <= 2 * blocks * _BLOCK_BYTES
        and source.rows <= min(2 * blocks * _BLOCK_ROWS, _MOST_VALUES // width)
    )
    read = left_out = 0
    with Pool(_AT_ONCE) as pool:
        chosen = (
            _all_blocks(tree, partitions, pool)
            if is_small
            else _spread(tree, partitions, blocks, pool)
        )
        stored = pool.in_order(lambda node: tree.read([node]), chosen)
        for (node, records), data in zip(chosen.items(), stored, strict=True):
            (batch,) = decode_blocks(source.schema, [node], [data])
            if not is_small and len(batch) > (most := _MOST_VALUES // width // blocks + 1):
                rows = np.random.default_rng(read).choice(len(batch), most, replace=False)
                batch = take(batch, rows)
            # Equal blocks are stored once.
            read += round(records) if is_small else len(batch)
            columns = dict(_flattened(batch.schema.names, batch.columns))
            left_out = max(0, len(columns) - most_fields)
            for name, column in itertools.islice(columns.items(), most_fields):
                own = fields.setdefault(name, FieldProfile(column.type))
                own.add(column, records / len(batch))
    return Profile(source.rows, read, is_small, fields, left_out)


def _all_blocks(
    tree: TreeReader, partitions: Sequence[PartitionMeta], pool: Pool
) -> dict[Node, float]:
    found = pool.in_order(lambda p: [node for _, node in tree.blocks(p.top, 0, p.rows)], partitions)
    return {node: times * node.rows for node, times in Counter(itertools.chain(*found)).items()}


def _spread(
    tree: TreeReader, partitions: Sequence[PartitionMeta], count: int, pool: Pool
) -> dict[Node, float]:
    """A block from each of `count` equal stretches of rows, with the records that it stands for.

    It is the block of a random row, so that data that repeats in step with the stretches is not
    seen from one side, and a short block is chosen as rarely as it is short.
    """
    starts = list(itertools.accumulate((p.rows for p in partitions), initial=0))
    total, chance = starts[-1], random.Random(0)
    rows = [(number * total + chance.randrange(total)) // count for number in range(count)]

    def block_of(row: int) -> Node:
        number = bisect_right(starts, row) - 1
        row -= starts[number]
        return next(tree.blocks(partitions[number].top, row, row + 1))[1]

    hits = Counter(pool.in_order(block_of, rows))
    return {node: times * total / count for node, times in hits.items()}


def _flattened(names: Sequence[str], columns: Sequence[pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(names, columns, strict=True):
        if pa.types.is_struct(column.type) and column.type.num_fields:
            yield from _flattened([f"{name}.{key}" for key in column.type.names], column.flatten())
        else:
            yield name, column


def _numbers(column: pa.Array) -> tuple[str, Floats]:
    """What can be measured of a column without nulls."""
    kind, measure, numbers = column.type, "value", column
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        seconds = column.to_numpy(zero_copy_only=False).astype("datetime64[s]")
        return "time", seconds.astype(np.int64).astype(np.float64)
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        measure, numbers = "bytes", pc.binary_length(column)
    elif not is_number(kind):
        measure, numbers = "length", lengths_of(column)
    if numbers is None:
        return "value", np.zeros(0)
    return measure, numbers.drop_null().cast(pa.float64(), safe=False).to_numpy()
