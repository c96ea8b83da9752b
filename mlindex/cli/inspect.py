"""Show an index's sources, splits, buckets, fields and versions. Only --html reads records."""

import argparse
import json
from functools import partial, reduce
from typing import Any

import pyarrow as pa

from mlindex.cli import flags
from mlindex.cli.page import Page
from mlindex.cli.text import Table, one_line
from mlindex.errors import StorageError, warn
from mlindex.index.index import Index
from mlindex.index.root import TRAIN, SourceMeta
from mlindex.index.statistics import Statistics, combined, read_statistics
from mlindex.maintenance.history import history
from mlindex.storage import Location, Pool
from mlindex.wording import counted, in_bytes

USAGE = "INDEX [flags]"
EXAMPLES = {
    "Print the sources and fields": "mlindex inspect index",
    "Also write a page with charts": "mlindex inspect index --html index.html",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_index(parser)
    parser.add_argument(
        "--versions",
        type=flags.at_least(1),
        default=10,
        metavar="N",
        help="list the last N versions (default: 10)",
    )
    flags.add_reports(parser)


def run(args: argparse.Namespace) -> None:
    index = Index.open(args.index, flags.storage_options(args), args.index_version)
    facts = _facts(index, args.versions)
    splits = ", ".join(f"{rows:,} in {name}" for name, rows in index.splits.items())
    headline = (
        f"Version {index.version}, built {facts['created']}: {counted(facts['records'], 'record')}"
        f" in {counted(len(index.sources), 'source')}, {in_bytes(facts['stored_bytes'])}."
    ) + (f" Splits: {splits}." if len(index.splits) > 1 else "")
    tables = {
        "Sources": _sizes(facts["sources"]),
        "Fields": _fields(facts["sources"]),
        "How each source was made": _recipes(facts["sources"]),
        "Versions": _versions(facts["versions"]),
    }
    tables = {heading: table for heading, table in tables.items() if table.rows}
    if args.html:
        page = Page(index.url, index)
        page.paragraph(headline)
        for heading, table in tables.items():
            page.table(heading, table)
        page.contents(index.sources)
        Location.of(args.html, flags.storage_options(args)).write(page.encode())
    if args.json:
        print(json.dumps(facts, indent=2).replace("\x7f", "\\u007f"))  # The one that JSON leaves.
    else:
        print(f"{one_line(index.url)}\n{one_line(headline)}", *tables.values(), sep="\n\n")


def _facts(index: Index, versions: int) -> dict[str, Any]:
    root = index.root
    with Pool(16) as pool:
        found = pool.in_order(partial(_source_facts, index), root.all_sources)
        sources = dict(zip(index.sources, found, strict=True))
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
        "versions": list(map(vars, history(index.folder, root, versions))),
    }


def _source_facts(index: Index, source: SourceMeta) -> dict[str, Any]:
    view = index.sources[source.name]
    return {
        "records": source.rows,
        "splits": view.splits,
        "stored_bytes": sum(partition.stored_bytes for partition in source.partitions),
        "fingerprint": view.fingerprint,
        "fields": {
            field.name: "json" if isinstance(field.type, pa.JsonType) else str(field.type)
            for field in source.schema
        },
        "statistics": {
            name: {
                "nulls": field.nulls,
                "minimum": field.minimum,
                "mean": field.mean,
                "maximum": field.maximum,
                "of_lengths": field.of_lengths,
            }
            for name, field in _statistics(index.folder, source).items()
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


def _sizes(sources: dict[str, Any]) -> Table:
    total = max(1, sum(source["records"] for source in sources.values()))

    def row(label: str, facts: dict[str, Any], depth: int) -> list[str]:
        records = facts["records"]
        return [
            label,
            f"{records:,}",
            f"{records / total:.1%}",
            in_bytes(facts["stored_bytes"]),
            str(depth),
        ]

    rows = []
    for name, source in sources.items():
        partitions = source["partitions"]
        rows.append(row(name, source, max((p["depth"] for p in partitions), default=0)))
        has_splits = any(partition["split"] != TRAIN for partition in partitions)
        for partition in partitions if has_splits or source["bucket_by"] else ():
            split = [partition["split"]] if has_splits else []
            bucket = [] if partition["bucket"] is None else [partition["bucket"]]
            rows.append(row(" / ".join([name, *split, *bucket]), partition, partition["depth"]))
    return Table(["source", "records", "share", "size", "depth"], rows)


def _fields(sources: dict[str, Any]) -> Table:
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
    header = ["source", "field", "type", "values"][: 3 + any(row[3] for row in rows)]
    return Table(header, [row[: len(header)] for row in rows], labels=len(header))


def _values(statistics: dict[str, Any] | None) -> str:
    if statistics is None:
        return ""
    parts = []
    if statistics["mean"] is not None:
        low, mean, high = (_number(statistics[key]) for key in ("minimum", "mean", "maximum"))
        parts.append(f"{'length ' * statistics['of_lengths']}{low} to {high}, mean {mean}")
    if statistics["nulls"]:
        parts.append(counted(statistics["nulls"], "null"))
    return "; ".join(parts)


def _number(value: float) -> str:
    whole = isinstance(value, int) or 1000 <= abs(value) < 1e15
    return f"{round(value):,}" if whole else f"{value:.4g}"


def _recipes(sources: dict[str, Any]) -> Table:
    rows = [[name, stage] for name, source in sources.items() for stage in source["recipe"]]
    return Table(["source", "made with"], rows, labels=2)


def _versions(versions: list[dict[str, Any]]) -> Table:
    rows = [
        [
            str(version["number"]),
            version["created"],
            version["kind"],
            _some(version["sources"]),
            f"{version['records']:,}",
            "" if version["difference"] is None else f"{version['difference']:+,}",
        ]
        for version in versions
    ]
    return Table(["version", "created", "how", "sources", "records", "change"], rows, labels=4)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
