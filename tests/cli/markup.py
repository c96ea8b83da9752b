"""Reading the pages that --html writes."""

from html.parser import HTMLParser

from tests.commands import mlindex


class Node:
    def __init__(self, tag, attributes=()):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    @property
    def text(self):
        return "".join(c if isinstance(c, str) else c.text for c in self.children)

    def all(self, name=None):
        """The elements below this one that have `name` as their tag or among their classes."""
        found = []
        for child in (child for child in self.children if isinstance(child, Node)):
            is_named = name in (None, child.tag, *child.attributes.get("class", "").split())
            found += [child, *child.all(name)] if is_named else child.all(name)
        return found


class _Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("")]

    def handle_starttag(self, tag, attrs):
        self.open[-1].children.append(node := Node(tag, attrs))
        if tag not in ("meta", "img", "wbr"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def page_of(folder, *words):
    """The page that a command writes, with its `source` text and the command's `outcome`."""
    outcome = mlindex(*words, "--html", folder / "page.html")
    assert outcome.status == 0, outcome.err
    source, reader = (folder / "page.html").read_text(), _Reader()
    reader.feed(source)
    (page,) = reader.open
    page.source, page.outcome = source, outcome
    return page
