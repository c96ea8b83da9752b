"""Show an index's sources, splits, buckets, fields and versions. Only --html reads records."""

import argparse
import itertools
import json
from functools import partial, reduce
from typing import Any

from mlindex.cli import flags
from mlindex.cli.pages.fields import add_fields
from mlindex.cli.pages.page import (
    Page,
    figures,
    folded,
    html_table,
    sources_table,
)
from mlindex.cli.pages.text import Row, TextTable, number, share, sources_as_text, type_name
from mlindex.errors import StorageError, warn
from mlindex.index.index import Index
from mlindex.index.root import TRAIN, Root, SourceMeta, read_root
from mlindex.index.statistics import Statistics, combined, read_statistics
from mlindex.storage import Location, Pool
from mlindex.wording import counted, in_bytes, listed, one_line

_SIZES = ("records", "share", "size", "depth")
_HISTORY = ("How each source was made", "Versions")
_MOST_SPLITS = 5

USAGE = "INDEX [flags]"
EXAMPLES = {
    "Print the sources and fields": "mlindex inspect index",
    "Also write a page with charts": "mlindex inspect index --html index.html",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser)
    flags.add_reports(add)
    add("--versions N", "list the last N versions (default: 10)", type=flags.COUNT, default=10)
    flags.add_index(parser)


def run(args: argparse.Namespace) -> None:
    index = flags.open_index(args)
    with Pool(16) as pool:
        found = pool.in_order(partial(_statistics, index.folder), index.root.all_sources)
        statistics = dict(zip(index.sources, found, strict=True))
    facts = _facts(index, statistics, args.versions)
    splits = ", ".join(f"{rows:,} in {name}" for name, rows in index.splits.items())
    headline = (
        f"Version {index.version}, built {facts['created']}: {counted(facts['records'], 'record')}"
        f" in {counted(len(index.sources), 'source')}, {in_bytes(facts['stored_bytes'])}."
    ) + (f" Splits: {splits}." if len(index.splits) > 1 else "")
    sizes = _sizes(facts)
    tables = {
        "Fields": _fields(facts["sources"]),
        "How each source was made": _recipes(facts["sources"]),
        "Versions": _versions(facts["versions"]),
    }
    tables = {heading: table for heading, table in tables.items() if table.rows}
    if args.html:
        page = Page("Contents of", index, flags.storage_options(args))
        page.add(figures(_totals(facts)))
        page.section("Sources", sources_table(page, _SIZES[:-1], sizes))
        add_fields(page, index, statistics)
        past = [(heading, tables[heading]) for heading in _HISTORY if heading in tables]
        page.section("History", (folded(name, html_table(table)) for name, table in past))
        page.write(args.html)
    if args.json:
        print(json.dumps(facts, indent=2).replace("\x7f", "\\u007f"))  # The one that JSON leaves.
    else:
        top = f"{one_line(index.url)}\n{one_line(headline)}"
        print(top, sources_as_text(_SIZES, sizes), *tables.values(), sep="\n\n")


def _facts(index: Index, statistics: dict[str, Statistics], versions: int) -> dict[str, Any]:
    root = index.root
    sources = {s.name: _source_facts(index, s, statistics[s.name]) for s in root.all_sources}
    return {
        "url": index.url,
        "format_version": root.format_version,
        "version": root.version,
        "created": root.created,
        "records": sum(index.splits.values()),
        "splits": index.splits,
        "stored_bytes": sum(source["stored_bytes"] for source in sources.values()),
        "fingerprint": index.fingerprint,
        "sources": sources,
        "versions": _history(index.folder, root, versions),
    }


def _source_facts(index: Index, source: SourceMeta, statistics: Statistics) -> dict[str, Any]:
    view = index.sources[source.name]
    return {
        "records": source.rows,
        "splits": view.splits,
        "stored_bytes": sum(partition.stored_bytes for partition in source.partitions),
        "fingerprint": view.fingerprint,
        "fields": {field.name: type_name(field.type) for field in source.schema},
        "statistics": {
            name: {
                "nulls": field.nulls,
                "minimum": field.minimum,
                "mean": field.mean,
                "maximum": field.maximum,
                "of_lengths": field.of_lengths,
            }
            for name, field in statistics.items()
        },
        "attributes": dict(source.attributes),
        "bucket_by": source.bucket_by,
        "recipe": list(source.recipe),
        "partitions": [
            {
                "split": partition.split,
                "bucket": partition.bucket,
                "records": partition.rows,
                "stored_bytes": partition.stored_bytes,
                "depth": partition.top.height,
                "run_rows": partition.run_rows,
                "attributes": dict(partition.attributes),
            }
            for partition in source.partitions
        ],
    }


def _statistics(folder: Location, source: SourceMeta) -> Statistics:
    """Those of the whole source. There are none unless every partition has its own."""
    try:
        known = read_statistics(folder, source)
    except StorageError as error:
        warn(f"The statistics of source {source.name!r} are left out: {error}")
        return {}
    parts = [known.get(partition.fingerprint, {}) for partition in source.partitions]
    return reduce(combined, parts) if parts and all(parts) else {}


def _history(folder: Location, root: Root, count: int) -> list[dict[str, Any]]:
    """The `count` versions that end with `root`, without those whose roots cannot be read."""

    def read(version: int) -> Root | None:
        try:
            return read_root(folder, version) if version else None
        except StorageError:  # Readers need no earlier root, and `verify` says what is wrong.
            return None

    with Pool(16) as pool:
        roots = [*pool.in_order(read, range(max(0, root.version - count), root.version)), root]
    return [_version_facts(one, before) for before, one in itertools.pairwise(roots) if one]


def _version_facts(root: Root, before: Root | None) -> dict[str, Any]:
    """`sources` are those that it added, changed or dropped, and `records` count every split."""

    def contents(version: Root) -> dict[str, object]:
        return {
            s.name: (s.schema, [(p.split, p.bucket, p.fingerprint) for p in s.partitions])
            for s in version.all_sources
        }

    now, then = contents(root), contents(before) if before else {}
    records = sum(root.splits.values())
    difference = records - sum(before.splits.values()) if before else None
    if root.base_version == root.version:
        kind = "updated" if root.lineage else "built"
    else:  # An update that changes no record keeps the base version, as an append does.
        kind = "updated" if difference == 0 and now.keys() == then.keys() else "appended"
    changed = [name for name in now | then if now.get(name) != then.get(name)]
    return {
        "number": root.version,
        "created": root.created,
        "kind": kind,
        "sources": changed if before or kind == "built" else [],
        "records": records,
        "difference": records if root.version == 1 else difference,
    }


def _sizes(facts: dict[str, Any]) -> list[Row]:
    """Their cells are those of `_SIZES`."""

    def row(label: str, own: dict[str, Any], depth: int) -> Row:
        records, size = own["records"], in_bytes(own["stored_bytes"])
        cells = [f"{records:,}", share(records / max(1, facts["records"])), size, str(depth)]
        return Row(label, records, cells)

    rows = []
    for name, source in facts["sources"].items():
        buckets = len({p["bucket"] for p in source["partitions"]} - {None})
        label = [counted(buckets, "bucket")] if buckets else []
        if len(source["splits"]) > 1:
            label.append(counted(len(source["splits"]), "split"))
        parts = [row(text, part, part["depth"]) for text, part in _parts(source)]
        whole = row(name, source, max((p["depth"] for p in source["partitions"]), default=0))
        rows.append(whole._replace(parts=parts, parts_label=", ".join(label)))
    return rows


def _parts(source: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """A source's partitions, each after its split and bucket, if it has either."""
    keys = ["bucket"] if source["bucket_by"] else []
    if any(partition["split"] != TRAIN for partition in source["partitions"]):
        keys.insert(0, "split")
    return [(" / ".join(str(p[key]) for key in keys), p) for p in source["partitions"] if keys]


def _totals(facts: dict[str, Any]) -> dict[str, str]:
    splits = list(facts["splits"].items())[:_MOST_SPLITS] if len(facts["splits"]) > 1 else []
    return {
        "record(s)": f"{facts['records']:,}",
        "source(s)": f"{len(facts['sources']):,}",
        **{f"in {name}": f"{rows:,}" for name, rows in splits},
        "stored": in_bytes(facts["stored_bytes"]),
        "built": facts["created"][:10],
    }


def _fields(sources: dict[str, Any]) -> TextTable:
    rows = []
    for name, source in sources.items():
        rows += [
            [name, field, kind, _values(source["statistics"].get(field))]
            for field, kind in source["fields"].items()
        ]
        rows += [
            [name, key, f"always {json.dumps(value, ensure_ascii=False)}", ""]
            for key, value in source["attributes"].items()
        ]
        by_bucket = dict.fromkeys(key for p in source["partitions"] for key in p["attributes"])
        rows += [[name, key, "set by the bucket", ""] for key in by_bucket]
    header = ["source", "field", "type"] + (["values"] if any(row[3] for row in rows) else [])
    return TextTable(header, [row[: len(header)] for row in rows], labels=len(header))


def _values(statistics: dict[str, Any] | None) -> str:
    if statistics is None:
        return ""
    parts = []
    if statistics["mean"] is not None:
        low, mean, high = (number(statistics[key]) for key in ("minimum", "mean", "maximum"))
        span = f"{low} to {high}, mean {mean}"
        parts.append(f"length {span}" if statistics["of_lengths"] else span)
    if statistics["nulls"]:
        parts.append(counted(statistics["nulls"], "null"))
    return "; ".join(parts)


def _recipes(sources: dict[str, Any]) -> TextTable:
    rows = [[name, stage] for name, source in sources.items() for stage in source["recipe"]]
    return TextTable(["source", "made with"], rows, labels=2)


def _versions(versions: list[dict[str, Any]]) -> TextTable:
    rows = [
        [
            str(version["number"]),
            version["created"],
            version["kind"],
            listed(version["sources"], 3),
            f"{version['records']:,}",
            "" if version["difference"] is None else f"{version['difference']:+,}",
        ]
        for version in versions
    ]
    return TextTable(["version", "created", "how", "sources", "records", "change"], rows, labels=4)
