"""The part of `inspect`'s page that shows each source's fields and a few of its records."""

import json
from collections.abc import Mapping

from mlindex.cli.pages.fields import field_cards
from mlindex.cli.pages.page import Content, Element, Page, folded
from mlindex.cli.pages.profiles import profile
from mlindex.cli.pages.records import cards
from mlindex.errors import StorageError, warn
from mlindex.index.index import Index
from mlindex.index.root import SourceMeta
from mlindex.index.statistics import Statistics
from mlindex.wording import counted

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
    for number, source in enumerate(sources):
        try:
            content = _source(page, index, source, statistics[source.name], len(sources))
        except StorageError as error:
            warn(f"The page leaves out the fields of source {source.name!r}: {error}")
            content = Element("p.warning", f"Its records cannot be read: {error}")
        size = Element("span.quiet.whole", counted(source.rows, "record"))
        summary: Content = [Element("i.dot"), Element("bdi", source.name), " ", size]
        details = folded(summary, content, is_open=number < _UNFOLDED)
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
