"""Show an index's sources, fields and buckets. Only --html reads more than the root."""

import argparse
import json
from typing import Any

import pyarrow as pa

from mlindex.cli import flags
from mlindex.cli.page import Page
from mlindex.cli.text import Table, printable
from mlindex.index.index import Index, internals
from mlindex.index.root import SourceMeta
from mlindex.storage import Location
from mlindex.wording import counted, in_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_index(parser)
    flags.add_reports(parser)


def run(args: argparse.Namespace) -> None:
    index = Index.open(args.index, flags.storage_options(args), args.index_version)
    facts = _facts(index)
    headline = (
        f"Version {index.version}, built {facts['created']}: {counted(len(index), 'record')} in "
        f"{counted(len(index.sources), 'source')}, {in_bytes(facts['stored_bytes'])}."
    )
    sizes, fields = _sizes(facts["sources"]), _fields(facts["sources"])
    if args.html:
        page = Page(index.url, index)
        page.paragraph(headline)
        page.table("Sources", sizes)
        page.table("Fields", fields)
        page.contents(index.sources)
        Location.of(args.html, flags.storage_options(args)).write(page.encode())
    if args.json:
        print(json.dumps(facts, indent=2))
    else:
        print(printable(index.url), printable(headline), "", sizes, "", fields, sep="\n")


def _facts(index: Index) -> dict[str, Any]:
    _, root = internals(index)
    sources = {s.name: _source_facts(s, index.sources[s.name].fingerprint) for s in root.sources}
    return {
        "url": index.url,
        "format_version": root.format_version,
        "version": root.version,
        "created": root.created,
        "records": len(index),
        "stored_bytes": sum(source["stored_bytes"] for source in sources.values()),
        "fingerprint": index.fingerprint,
        "sources": sources,
    }


def _source_facts(source: SourceMeta, fingerprint: str) -> dict[str, Any]:
    return {
        "records": source.rows,
        "stored_bytes": sum(partition.stored_bytes for partition in source.partitions),
        "fingerprint": fingerprint,
        "fields": {
            field.name: "json" if isinstance(field.type, pa.JsonType) else str(field.type)
            for field in source.schema
        },
        "attributes": dict(source.attributes),
        "bucket_by": source.bucket_by,
        "partitions": [
            {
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
        rows += [
            row(f"{name} / {p['bucket']}", p, p["depth"]) for p in partitions if source["bucket_by"]
        ]
    return Table(["source", "records", "share", "size", "depth"], rows)


def _fields(sources: dict[str, Any]) -> Table:
    rows = []
    for name, source in sources.items():
        rows += [[name, field, kind] for field, kind in source["fields"].items()]
        rows += [
            [name, key, f"always {json.dumps(value, ensure_ascii=False)}"]
            for key, value in source["attributes"].items()
        ]
        by_bucket = dict.fromkeys(key for p in source["partitions"] for key in p["attributes"])
        rows += [[name, key, "set by the bucket"] for key in by_bucket]
    return Table(["source", "field", "type"], rows, labels=3)
