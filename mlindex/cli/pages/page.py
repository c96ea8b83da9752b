"""A page is a tree of elements. Text is escaped and cleared of credentials in one place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any, TypeAlias

from mlindex.index.index import Index
from mlindex.storage import Location
from mlindex.storage.credentials import redact
from mlindex.wording import printable

Content: TypeAlias = "Element | str | Iterable[Content] | None"

COLOURS = 8  # The classes c0 to c7 of style.css.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_VOID = ("img", "meta", "wbr")
_MOST_CLEARED = 20_000  # Characters. Looking for credentials takes more than linear time.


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
