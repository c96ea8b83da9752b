"""The part of `inspect`'s page that shows each source's fields and a few of its records.

A field's card has its range, nulls, histogram and percentiles, for choosing a threshold. They come
from all the source's records, or from blocks spread evenly over it.
"""

import itertools
import json
import math
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.cli.pages.page import Column, Content, Element, Page, bars, folded, histogram
from mlindex.cli.pages.records import cards
from mlindex.cli.pages.text import number, share, type_name
from mlindex.errors import StorageError, warn
from mlindex.index.arrays import is_number, lengths_of, take
from mlindex.index.index import Index
from mlindex.index.leaf import decode_blocks
from mlindex.index.node import Node
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.index.statistics import FieldStatistics, Statistics
from mlindex.index.tree import TreeReader
from mlindex.stages.options import Operand
from mlindex.storage import Location, Pool
from mlindex.wording import counted, in_bytes

Floats: TypeAlias = NDArray[np.float64]

_BLOCK_BYTES = 256 << 10  # What a build aims at.
_BLOCK_ROWS = 1024
_MOST_VALUES = 4_000_000  # Records times fields that are kept of one source.
_MOST_DISTINCT = 1000
_LONGEST_LABEL = 200
_AT_ONCE = 16

_MOST_SOURCES = 64
_MOST_CARDS = 1500
_MOST_FIELDS = 100
_BLOCKS_OF_ONE, _BLOCKS_OF_ALL = 256, 2048
_RECORDS_SHOWN = 4
_UNFOLDED = 3
_LEGEND = (
    "Under each histogram are its percentiles. Point at a column to see what a threshold there "
    "would keep. A pale column holds all the values beyond the axis."
)

_MOST_BINS = 40
_PERCENTILES = (1, 10, 25, 50, 75, 90, 99)
_MOST_LABELS = 6
_AXIS_CHARACTERS = 34  # So many fit under a histogram.
_ROUND = ("1.00", "2.00", "2.50", "5.00")  # How the distance between ticks may begin.
_HUGE = 1e300  # Differences of larger numbers may overflow.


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
        return tree.block_of(partitions[number].top, row - starts[number])[1]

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


def add_fields(page: Page, index: Index, statistics: Mapping[str, Statistics]) -> None:
    """`statistics` are what each source's build has counted, if it has."""
    sources = [source for source in index.root.all_sources if source.rows]
    if not sources:
        return
    legend = _LEGEND
    if len(sources) > _MOST_SOURCES:
        legend += f" These are the largest {_MOST_SOURCES} of {len(sources):,} sources."
        sources = sorted(sources, key=lambda source: -source.rows)[:_MOST_SOURCES]
    parts = []
    for place, source in enumerate(sources):
        try:
            content = _source(page, index, source, statistics[source.name], len(sources))
        except StorageError as error:
            warn(f"The page leaves out the fields of source {source.name!r}: {error}")
            content = Element("p.warning", f"Its records cannot be read: {error}")
        size = Element("span.quiet.whole", counted(source.rows, "record"))
        summary: Content = [Element("i.dot"), Element("bdi", source.name), " ", size]
        details = folded(summary, content, is_open=place < _UNFOLDED)
        parts.append(Element(f"div.source.{page.colour(source.name)}", details))
    page.section("Fields", Element("p.quiet", legend), parts)


def _source(page: Page, index: Index, source: SourceMeta, known: Statistics, among: int) -> Content:
    blocks = min(_BLOCKS_OF_ONE, _BLOCKS_OF_ALL // among)
    found = profile(index.folder, source, blocks, min(_MOST_FIELDS, _MOST_CARDS // among))
    basis = "Exact: every record was read."
    if not found.is_exact:
        basis = (
            f"Sampled: histograms, percentiles and figures with ≈ come from {found.read:,} "
            f"records, taken at {blocks} places spread evenly over the source. The rest is exact."
        )
    if found.left_out:
        basis += f" The page has no room for its last {counted(found.left_out, 'field')}."
    attributes = (
        Element(
            "p.quiet",
            page.shortened(f"{key} is always {json.dumps(value, ensure_ascii=False)}", 300),
        )
        for key, value in source.attributes.items()
    )
    view = index.with_split(source.partitions[0].split).sources[source.name]
    rows = sorted({len(view) * n // _RECORDS_SHOWN for n in range(_RECORDS_SHOWN)})
    return (
        Element("p.quiet", basis),
        field_cards(page, found, known),
        attributes,
        folded("Some records", cards(page, view.take(rows))),
    )


class _Bins(NamedTuple):
    """Bin n holds the values from `(first + n) * width` to just under the next edge."""

    first: int
    size: int
    width: float

    @classmethod
    def over(cls, low: float, high: float, *, whole: bool) -> "_Bins":
        """Their width is 1, 2 or 5 times a power of ten, so every edge is a round number."""
        low, high = (min(max(end, -_HUGE), _HUGE) for end in (low, high))
        least = max((high - low) / _MOST_BINS, 1e-12 * max(-low, high), 1 if whole else 1 / _HUGE)
        power = 10.0 ** math.floor(math.log10(least))
        width = next(times * power for times in (1, 2, 5, 10, 20) if times * power >= least)
        first = math.floor(low / width + 1e-6)
        return cls(first, math.floor(high / width + 1e-6) + 1 - first, width)

    @property
    def edges(self) -> list[float]:
        """As they would be typed: 0.3, where three times 0.1 is a little more."""
        return [float(f"{(self.first + n) * self.width:.14g}") for n in range(self.size + 1)]


def field_cards(page: Page, source: Profile, known: Statistics) -> Element:
    """What is `known` is exact. The rest is marked with ≈ unless all of `source` was read."""
    made = [_card(page, name, source, known.get(name)) for name in source.fields]
    # Those without a chart are short, and share the last rows.
    made.sort(key=lambda card: len(card.content) < 3)
    return Element("div.cards", made)


def _card(page: Page, name: str, source: Profile, known: FieldStatistics | None) -> Element:
    """A heading, a line of facts and, if the values differ, a chart."""
    found, about = source.fields[name], "" if source.is_exact else "≈ "
    numbers, weights = found.sorted_numbers()
    facts: list[Content] = []
    chart: Content = None
    if _has_few_labels(found, source):
        assert found.labels
        values = counted(len(found.labels), "value")
        facts.append(_fact(f"{values} seen" if about else values))
        chart = _label_bars(page, found.labels, source.rows, about)
    else:
        name = str(Operand(name, length=True)) if found.measure == "length" else name
        show = _formatter(found.measure, numbers)
        if known and known.minimum is not None and known.maximum is not None:
            facts += _range(show, known.minimum, known.maximum, known.mean or 0, "")
        elif len(numbers):
            mean = float((numbers * (weights / weights.sum())).sum())
            facts += _range(show, numbers[0], numbers[-1], mean, about)
        if len(numbers) and numbers[0] < numbers[-1]:
            chart = _distribution(found, numbers, weights, show, about)
    facts.append(
        _missing(
            "null",
            found.nulls if known is None else known.nulls,
            source.rows,
            "" if known else about,
        )
    )
    not_finite = found.not_finite
    if known and pa.types.is_floating(found.kind):
        not_finite, about = source.rows - known.nulls - known.count, ""
    if not_finite:
        facts.append(_missing("NaN or infinite", not_finite, source.rows, about))
    kind = Element("span.quiet", page.shortened(type_name(found.kind), 60))
    heading = Element("h3", Element("bdi", page.shortened(name, 80)), " ", kind)
    return Element("div.card", heading, Element("p", facts), chart)


def _fact(text: str, kind: str = "") -> Content:
    return Element(f"span.whole.{kind}", text), " "


def _range(
    show: Callable[[float], str], low: float, high: float, mean: float, about: str
) -> list[Content]:
    if low == high:
        return [_fact(f"{about}always {show(low)}")]
    return [_fact(f"{about}{show(low)} to {show(high)}"), _fact(f"mean {about}{show(mean)}")]


def _missing(what: str, count: float, rows: int, about: str) -> Content:
    if not count:
        return _fact(f"no {what}s seen" if about else f"no {what}s", "quiet")
    return _fact(f"{about}{math.ceil(count - 1e-6):,} {what} ({share(count / rows)})", "alert")


def _has_few_labels(found: FieldProfile, source: Profile) -> bool:
    """Whether the values are classes. Of ids and captions, the lengths say more."""
    if not found.labels:
        return False
    return found.kind == pa.bool_() or 3 * len(found.labels) <= source.read


def _label_bars(page: Page, labels: Mapping[str, float], rows: int, about: str) -> Element:
    ranked = sorted(labels.items(), key=lambda item: (-item[1], item[0]))
    shown = [(page.shortened(text, 200) or "(empty)", n) for text, n in ranked[:_MOST_LABELS]]
    if rest := ranked[_MOST_LABELS:]:
        shown.append((f"({len(rest):,} more)", sum(count for _, count in rest)))
    return bars([(label, count, about + share(count / rows)) for label, count in shown])


def _formatter(measure: str, numbers: Floats) -> Callable[[float], str]:
    low, high = (float(numbers[0]), float(numbers[-1])) if len(numbers) else (0.0, 0.0)
    if measure == "time":
        is_long = high - low > 40 * 86_400
        return lambda s: str(np.datetime64(int(s), "s").astype(f"M8[{'D' if is_long else 's'}]"))
    if measure == "bytes":
        return lambda size: in_bytes(round(size))
    # Values that lie close together need more digits to tell them apart.
    closeness = max(-low, high) / (high - low) if high > low else 1
    digits = min(15, 4 + int(math.log10(max(1, closeness))))
    return lambda value: number(value, digits)


def _distribution(
    found: FieldProfile, numbers: Floats, weights: Floats, show: Callable[[float], str], about: str
) -> Content:
    below = np.concatenate([[0], weights.cumsum()])  # The records before each of `numbers`.
    total = float(below[-1])

    def percentile(percent: float) -> float:
        return float(numbers[below[1:].searchsorted(total * percent / 100)])

    # A few far values would squeeze all others into one column.
    low, high, inner_low, inner_high = map(percentile, (0, 100 - 1e-9, 1, 99))
    is_whole = bool((numbers == np.floor(numbers)).all())
    if (reach := inner_high - inner_low) and not (is_whole and high - low <= _MOST_BINS):
        low = inner_low if inner_low - low > reach else low
        high = inner_high if high - inner_high > reach else high
    bins = _Bins.over(low, high, whole=is_whole)
    is_single = is_whole and bins.width == 1
    edges = bins.edges
    with np.errstate(over="ignore"):  # A condition compares in the field's own precision.
        kind = np.float32 if found.kind == pa.float32() else np.float64
        before = below[numbers.searchsorted(np.array(edges, kind))].tolist()

    def column(label: str, start: float, stop: float, edge: float | None = None) -> Column:
        title = f"{label}: {about}{counted(round(stop - start), 'record')}"
        if edge is not None:
            title += f". {about}{share(1 - start / total)} are at least {show(edge)}."
        return Column(stop - start, title, faint=edge is None)

    columns = [
        column(show(edge) if is_single else f"{show(edge)} to under {show(end)}", start, stop, edge)
        for edge, end, start, stop in zip(edges, edges[1:], before, before[1:], strict=False)
    ]
    first = [column(f"Under {show(edges[0])}", 0, before[0])] if before[0] else []
    last = [column(f"{show(edges[-1])} or more", before[-1], total)] if before[-1] < total else []
    labels = list(map(show, edges[:-1] if is_single else edges))
    room = max(1, _AXIS_CHARACTERS // (max(map(len, labels)) + 3))
    steps = (n for n in range(1, 101) if f"{n * bins.width:.2e}"[:4] in _ROUND)
    every = next(n for n in steps if len(labels) <= n * room)
    marked = [n for n in range(len(labels)) if not (bins.first + n) % every]
    marked = marked if len(marked) > 1 else [0, len(labels) - 1]
    ticks = [(len(first) + n + is_single / 2, labels[n]) for n in marked]
    marks = (
        Element("div", Element("span", f"{percent}%"), show(percentile(percent)))
        for percent in _PERCENTILES
    )
    selector = "div.percentiles" if room > 1 else "div.percentiles.long"
    percentiles = Element(selector, Element("b", "Percentiles"), marks)
    return histogram([*first, *columns, *last], ticks), percentiles
