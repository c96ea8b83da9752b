"""Tables and charts. Their labels are ordinary text, so they stay legible at any width."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mlindex.cli.pages.page import COLOURS, Content, Element, Page, folded
from mlindex.cli.pages.text import Row, TextTable
from mlindex.wording import counted

_MOST_ROWS = 5000  # Folded rows in one table.
_UNFOLDED = 12  # Sources that a table shows at first.
_FEW_PARTS = 12


class Column(NamedTuple):
    """One column of a histogram. A `faint` one stands for all that lies beyond the axis."""

    height: float
    title: str
    faint: bool = False


def table(source: TextTable) -> Element:
    def row(tag: str, cells: Sequence[str]) -> Element:
        kinds = (tag if n < source.labels else f"{tag}.number" for n in range(len(cells)))
        return Element("tr", map(Element, kinds, cells))

    rows = [row("th", source.header), *(row("td", cells) for cells in source.rows)]
    return Element("div.scrolling", Element("table", rows))


def sources_table(page: Page, header: Sequence[str], rows: Sequence[Row]) -> Content:
    """A bar and the numbers in `header` for each source. A click on its name unfolds its parts."""
    room = max(_FEW_PARTS, _MOST_ROWS // max(1, sum(bool(row.parts) for row in rows)))
    longest = max((row.size for row in rows), default=0)

    def line(kind: str, label: Content, row: Row, full: float) -> Element:
        bar = Element("td.barred", _bar(row.size, full))
        numbers = (Element("td.number", cell) for cell in row.cells[: len(header)])
        return Element(kind, Element("td.label", label), bar, numbers)

    def group(row: Row) -> Element:
        label: Content = Element("bdi", row.label)
        parts, count = row.parts, row.parts_label
        if len(parts) > room:
            parts = sorted(parts, key=lambda part: -part.size)[:room]
            count += f" (the largest {room:,} are listed)"
        if parts:
            label = folded([label, " ", Element("span.quiet", re.sub(r"(?<=\d) ", "\xa0", count))])
        full = max((part.size for part in parts), default=0)
        inner = (line("tr.part", Element("bdi", part.label), part, full) for part in parts)
        return Element(f"tbody.{page.colour(row.label)}", line("tr", label, row, longest), inner)

    def whole(own: Iterable[Row]) -> Element:
        numbers = (Element("th.number", name) for name in header)
        head = Element("thead", Element("tr", Element("th", "source", colspan=2), numbers))
        return Element("div.scrolling", Element("table", head, map(group, own)))

    if len(rows) <= 2 * _UNFOLDED:
        return whole(rows)
    rows = sorted(rows, key=lambda row: -row.size)
    rest = counted(len(rows) - _UNFOLDED, "smaller source")
    return whole(rows[:_UNFOLDED]), folded(rest, whole(rows[_UNFOLDED:]))


def bars(items: Sequence[tuple[str, float, str]]) -> Element:
    """Each item is a label, a size, and that size in words."""
    longest = max(size for _, size, _ in items)
    rows = (
        (Element("bdi", label, title=label), _bar(size, longest), Element("span.number", text))
        for label, size, text in items
    )
    return Element("div.bars", rows)


def histogram(columns: Sequence[Column], ticks: Sequence[tuple[float, str]]) -> Element:
    """Each tick is a place, counted in columns from the left edge, and its label."""
    tallest = max(column.height for column in columns)

    def drawn(column: Column) -> Element:
        kind, style = "i.faint" if column.faint else "i", f"height:{column.height / tallest:.1%}"
        bar = Element(kind, style=style) if column.height else None
        return Element("div", bar, title=column.title)

    places = [(place / len(columns), label) for place, label in ticks]
    return Element("div", Element("div.columns", map(drawn, columns)), _axis(places))


def shares_over_time(page: Page, spans: Sequence[range], counts: Sequence[Counter[str]]) -> Content:
    """`counts` has each source's steps in each of `spans`."""
    ranked = [name for name, _ in sum(counts, Counter[str]()).most_common()]
    named = ranked[:COLOURS]
    page.tell_apart(ranked)
    kinds = [(name, page.colour(name)) for name in named]
    if ranked[len(named) :]:
        kinds.append((counted(len(ranked) - len(named), "other source"), "rest"))

    def stack(span: range, column: Mapping[str, int]) -> Element:
        steps = [column.get(name, 0) for name in named]
        steps.append(sum(column.values()) - sum(steps))
        parts = (
            Element(
                f"i.{kind}",
                style=f"height:{count / len(span):.2%}",
                title=f"{name}: {count / len(span):.1%} of steps {span[0]:,} to {span[-1]:,}",
            )
            for (name, kind), count in zip(kinds, steps, strict=False)
            if count
        )
        return Element("div", parts, style=f"flex:{len(span)}")

    first, last = spans[0][0], spans[-1][-1]
    ticks = [(0.0, f"step {first:,}"), (1.0, f"step {last:,}")]
    key = (Element("span", Element(f"i.dot.{kind}"), Element("bdi", name)) for name, kind in kinds)
    chart = Element("div.columns.stacked", map(stack, spans, counts))
    return chart, _axis(ticks), Element("p.key", key)


def _bar(size: float, full: float) -> Element:
    return Element("div.bar", style=f"width:{size / full:.1%}") if size else Element("div")


def _axis(ticks: Iterable[tuple[float, str]]) -> Element:
    def tick(place: float, label: str) -> Element:
        kind = "first" if place < 0.06 else "last" if place > 0.94 else ""
        return Element(f"span.{kind}", label, style=f"left:{place:.2%}")

    return Element("div.axis", (tick(*pair) for pair in ticks))
