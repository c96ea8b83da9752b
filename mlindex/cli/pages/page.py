"""A page is a tree of elements. Text is escaped and cleared of credentials in one place.

The labels of its tables and charts are ordinary text, so they stay legible at any width.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias

from mlindex.cli.pages.text import Row, TextTable
from mlindex.index.index import Index
from mlindex.storage import Location
from mlindex.storage.credentials import redact
from mlindex.wording import counted, printable

Content: TypeAlias = "Element | str | Iterable[Content] | None"

COLOURS = 8  # The classes c0 to c7 of style.css.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_VOID = ("img", "meta", "wbr")
_MOST_CLEARED = 20_000  # Characters. Looking for credentials takes more than linear time.

_MOST_ROWS = 5000  # Folded rows in one table.
_UNFOLDED = 12  # Sources that a table shows at first.
_FEW_PARTS = 12


class Element:
    """`Element("td.number", "12", colspan=2)` is `<td class="number" colspan="2">12</td>`.

    Content that is None, and attributes that are None or False, are left out.
    """

    def __init__(self, selector: str, *content: Content, **attributes: Any) -> None:
        self.tag, *classes = selector.split(".")
        self.content = list(_flat(content))
        given = {"class": " ".join(filter(None, classes)) or None, **attributes}
        self.attributes = {k: v for k, v in given.items() if v is not None and v is not False}

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        parts = [*self.content, *map(str, self.attributes.values())]
        sizes = (p.size if isinstance(p, Element) else len(_escaped(p)) for p in parts)
        return 2 * len(self.tag) + 10 * len(self.attributes) + 5 + sum(sizes)


class Page:
    """A report on `index`. Each source keeps one colour throughout."""

    def __init__(self, title: str, index: Index, storage_options: Mapping[str, Any]) -> None:
        self.index, self.storage_options = index, storage_options
        self._title = f"{title} {index.folder.name}"
        self._secrets = {"given": storage_options, "index": index.folder.connection.options}
        self._colours = {name: f"c{n % COLOURS}" for n, name in enumerate(index.sources)}
        where = Element("p.quiet", f"{index.url}, version {index.version}")
        self._parts = [Element("header", Element("h1", self._title), where)]

    def colour(self, source: str) -> str:
        """The class that gives an element the colour of `source`."""
        return self._colours.get(source, "")

    def tell_apart(self, sources: Sequence[str]) -> None:
        """If there are more sources than colours, give the first of these one each."""
        if len(self._colours) > COLOURS:
            self._colours = {s: f"c{n}" if n < COLOURS else "rest" for n, s in enumerate(sources)}

    def add(self, *content: Content) -> None:
        self._parts.append(Element("section", content))

    def section(self, heading: str, *content: Content) -> None:
        self.add(Element("h2", heading), content)

    def shortened(self, text: str, most: int) -> str:
        """Credentials go first, since a cut could leave a part that no longer looks like one."""
        text = redact(text[:_MOST_CLEARED], self._secrets)
        return text if len(text) <= most else f"{text[:most]}…"

    def write(self, url: str) -> None:
        head = [
            Element("meta", charset="utf-8"),
            Element("meta", name="viewport", content_="width=device-width, initial-scale=1"),
            Element("meta", http_equiv="Content-Security-Policy", content_=_POLICY),
            Element("title", self._title),
        ]
        style = (files(__package__) / "style.css").read_bytes()
        parts = [b'<!doctype html>\n<html lang="en">', *self._encoded(head)]
        parts += [b"<style>\n", style, b"</style>\n", *self._encoded(self._parts), b"</html>\n"]
        Location.of(url, self.storage_options).write(b"".join(parts))

    def _encoded(self, content: Iterable[Element | str]) -> Iterator[bytes]:
        for part in content:
            if isinstance(part, str):
                yield _escaped(redact(part, self._secrets))
                continue
            yield f"<{part.tag}".encode()
            for name, value in part.attributes.items():
                text = redact(value, self._secrets) if name == "title" else str(value)
                yield b' %s="%s"' % (name.strip("_").replace("_", "-").encode(), _escaped(text))
            yield b">"
            if part.tag not in _VOID:
                yield from self._encoded(part.content)
                yield f"</{part.tag}>".encode()


def folded(summary: Content, *content: Content, is_open: bool = False) -> Element:
    return Element("details", Element("summary", summary), content, open=is_open and "")


def figures(facts: Mapping[str, str]) -> Element:
    """A row of large numbers, each over its label, in which `(s)` marks a plural."""
    pairs = (
        (Element("b", value), Element("span", label.replace("(s)", "" if value == "1" else "s")))
        for label, value in facts.items()
    )
    return Element("div.figures", (Element("div", pair) for pair in pairs))


def _flat(content: Content) -> Iterator[Element | str]:
    if isinstance(content, Element | str):
        yield content
    elif content is not None:
        for part in content:
            yield from _flat(part)


def _escaped(text: str) -> bytes:
    return escape(printable(text)).encode(errors="backslashreplace")


class Column(NamedTuple):
    """One column of a histogram. A `faint` one stands for all that lies beyond the axis."""

    height: float
    title: str
    faint: bool = False


def html_table(source: TextTable) -> Element:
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
