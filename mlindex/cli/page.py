"""A self-contained HTML report: no script, no link, and all text escaped."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from mlindex.cli.text import Table, one_line
from mlindex.index.index import Index, SourceView
from mlindex.index.jsonlines import json_line

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c6d31", "#7f7f7f")
_MOST_BARS = 40
_RECORDS_SHOWN = 4
_LONGEST_VALUE = 300
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1, p, td, li { overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin-top: 2rem; }
table { border-collapse: collapse; width: 100%; }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #8884; text-align: left; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.bars td { border: 0; } .bars td:first-child { width: 22%; } .bars .number { width: 12%; }
.bar { height: 1rem; min-width: 2px; border-radius: 2px; }
.key { display: inline-block; width: .8rem; height: .8rem; margin: 0 .3rem 0 1rem; }
.warnings { background: #e69f0026; border-left: 4px solid #e69f00; padding: .6rem 2rem; }
svg { width: 100%; } svg text { font-size: 13px; fill: currentColor; }
"""


class Page:
    """A report on `index`, added to part by part. Each source keeps one colour throughout."""

    def __init__(self, title: str, index: Index) -> None:
        self._title, self._index = _text(title), index
        self._colours = {name: _COLOURS[n % len(_COLOURS)] for n, name in enumerate(index.sources)}
        self._parts = [f"<h1>{self._title}</h1>"]

    def encode(self) -> bytes:
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
            f"<title>{self._title}</title><style>{_STYLE}</style>\n"
            + "\n".join(self._parts)
            + "\n</html>\n"
        ).encode()

    def paragraph(self, text: str) -> None:
        self._parts.append(f"<p>{_text(text)}</p>")

    def warnings(self, notes: Sequence[str]) -> None:
        if notes:
            items = "".join(f"<li>{_text(note)}</li>" for note in notes)
            self._parts.append(f'<ul class="warnings">{items}</ul>')

    def table(self, heading: str, table: Table) -> None:
        def row(tag: str, cells: Iterable[str]) -> str:
            classes = [""] * table.labels + [' class="number"'] * (len(table.header) - table.labels)
            pairs = zip(classes, cells, strict=True)
            return (
                f"<tr>{''.join(f'<{tag}{kind}>{_text(cell)}</{tag}>' for kind, cell in pairs)}</tr>"
            )

        body = "".join(row("td", cells) for cells in table.rows)
        self._section(heading, f"<table>{row('th', table.header)}{body}</table>")

    def shares(self, edges: Sequence[int], counts: Sequence[Mapping[str, int]]) -> None:
        """Columns: `counts[i]` has each source's steps from `edges[i]` to `edges[i + 1]`."""
        left, top, width, height = 48, 10, 900, 220
        names = [name for name in self._colours if any(column.get(name) for column in counts)]
        scale, shapes = width / (edges[-1] - edges[0]), []
        for start, stop, column in zip(edges, edges[1:], counts, strict=False):
            x, y = left + (start - edges[0]) * scale, float(top + height)
            for name in names:
                share = column.get(name, 0) / (stop - start)
                y -= share * height
                shapes.append(
                    f'<rect x="{x:.1f}" y="{y:.1f}" width="{(stop - start) * scale + 0.6:.1f}" '
                    f'height="{share * height:.1f}" fill="{self._colours[name]}"><title>'
                    f"{_text(name)}: {share:.1%} of steps {start:,} to {stop - 1:,}</title></rect>"
                )
        for part, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
            step = edges[0] + round(part * (edges[-1] - edges[0]))
            shapes += [
                f'<text x="{left - 6}" y="{top + 5 + (1 - part) * height}" text-anchor="end">'
                f"{part:.0%}</text>",
                f'<text x="{left + part * width}" y="{top + height + 20}" text-anchor="{anchor}">'
                f"step {step:,}</text>",
            ]
        key = "".join(
            f'<span class="key" style="background:{self._colours[name]}"></span>{_text(name)}'
            for name in names
        )
        chart = f'<svg viewBox="0 0 960 260" role="img">{"".join(shapes)}</svg>'
        self._section("Shares over time", f"{chart}<p>{key}</p>")

    def contents(self, names: Iterable[str]) -> None:
        """The sizes, the buckets and a few records of the sources `names`."""
        sources = [self._index.sources[name] for name in names]
        self._bars("Records in each source", [(s.name, s.name, len(s)) for s in sources])
        for source in sources:
            if source.buckets:
                bars = [(source.name, bucket, rows) for bucket, rows in source.buckets.items()]
                self._bars(f"Records in each bucket of {source.name}", bars)
        for source in sources[:_MOST_BARS]:
            if len(source):
                self.table(f"Some records of {source.name}", _some_records(source))

    def _bars(self, heading: str, bars: Sequence[tuple[str, str, int]]) -> None:
        """Each bar is a source, a label and a count."""
        if len(bars) > _MOST_BARS:
            heading += f" (the largest {_MOST_BARS} of {len(bars):,})"
            bars = sorted(bars, key=lambda bar: -bar[2])[:_MOST_BARS]
        longest = max(1, *(count for _, _, count in bars))
        rows = "".join(
            f'<tr><td>{_text(label)}</td><td><div class="bar" style="width:{count / longest:.2%};'
            f'background:{self._colours[source]}"></div></td><td class="number">{count:,}</td></tr>'
            for source, label, count in bars
        )
        self._section(heading, f'<table class="bars">{rows}</table>')

    def _section(self, heading: str, markup: str) -> None:
        self._parts.append(f"<h2>{_text(heading)}</h2>{markup}")


def _some_records(source: SourceView) -> Table:
    rows = sorted({len(source) * n // _RECORDS_SHOWN for n in range(_RECORDS_SHOWN)})
    records = [json.loads(json_line(record)) for record in source.take(rows)]
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = [[_shortened(record.get(name)) for name in names] for record in records]
    return Table(names, cells, len(names))


def _shortened(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "…"


def _text(text: str) -> str:
    return escape(one_line(text))
