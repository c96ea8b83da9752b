"""Print a benchmark's saved results as Markdown: python report.py RESULTS.json"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

Results = dict[str, Any]

RATE = "records_per_second"
BUILDERS = {
    "mlindex": ("mlindex", "`build_index` with its defaults"),
    "duckdb": ("DuckDB", "`read_csv(...).write_parquet(compression='zstd')`"),
    "pyarrow": ("pyarrow", "`open_csv` in blocks of 8 MB into a zstd `ParquetWriter`"),
    "streaming": ("MDSWriter", "one process, uncompressed; as many rows as its time allows"),
}


def count(value: float) -> str:
    if value >= 999_500:
        return f"{value / 1e6:.2f}M"
    return f"{value / 1e3:.{0 if value >= 10_000 else 1}f}k"


SECONDS, MILLISECONDS, MEGABYTES = "{:.3f} s".format, "{:.2f} ms".format, "{:,.0f} MB".format
WHOLE, BYTES = "{:,.0f}".format, "{:.1f} B".format

# Title, row, key and form. A table has a line for each contender that has one of its figures.
Column = tuple[str, str, str, Callable[[float], str]]
DISK: list[Column] = [
    ("Records/s", "disk", RATE, count),
    ("In batches of 32", "small", RATE, count),
    ("First batch", "disk", "first_batch_seconds", SECONDS),
    ("Memory", "disk", "memory_mb", MEGABYTES),
    ("Without mapped files", "disk", "private_mb", MEGABYTES),
    ("Stored per record", "disk", "bytes_per_record", BYTES),
    ("Coverage", "coverage", "coverage", "{:.1%}".format),
    ("Spread", "disk", "folders_per_batch", WHOLE),
]
HTTP: list[Column] = [
    ("Records/s", "http", RATE, count),
    ("First batch", "http", "first_batch_seconds", SECONDS),
    ("Memory", "http", "memory_mb", MEGABYTES),
    ("Requests per million records", "http", "requests_per_million", WHOLE),
    ("Median wait", "wait", "median_ms", MILLISECONDS),
    ("99th percentile", "wait", "p99_ms", MILLISECONDS),
]
S3: list[Column] = [(title, "s3", key, form) for title, row, key, form in HTTP if row == "http"]
BUILD: list[Column] = [
    ("Rows/s", "build", RATE, count),
    ("Peak memory", "build", "memory_mb", MEGABYTES),
    ("Stored per record", "build", "bytes_per_record", BYTES),
]


def figure(results: Results, row: str, name: str, key: str = RATE) -> float | None:
    return results["rows"].get(row, {}).get(name, {}).get(key)


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    """Empty if there are no lines."""
    body = [f"| {' | '.join(line)} |" for line in lines]
    head = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    return "\n".join(head + body) if body else ""


def figures(results: Results, labels: dict[str, str], columns: list[Column]) -> str:
    def cells(name: str) -> Iterator[str]:
        for _, row, key, form in columns:
            value = figure(results, row, name, key)
            yield "" if value is None else form(value)

    lines = ([label, *cells(name)] for name, label in labels.items())
    return table(["", *(title for title, *_ in columns)], (line for line in lines if any(line[1:])))


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def ratio_targets(results: Results, labels: dict[str, str]) -> Iterator[list[str]]:
    peers = [name for name in results["rows"].get("disk", {}) if name not in ("mlindex", "python")]
    best = ""  # Known only if every peer ran.
    if {*peers, "python"} == {name for name in labels if not name.startswith("mlindex")}:
        best = max(peers, key=lambda name: figure(results, "disk", name) or 0)
    scepters = ["scepter-10000", "scepter-1000"]
    targets = [
        ("Records/s from disk", "disk", "disk", scepters[0], labels[scepters[0]], 20),
        ("Records/s from disk", "disk", "disk", best, f"best peer: {labels.get(best)}", 6),
        ("Records/s from disk", "disk", "disk", "python", labels["python"], 0.5),
        ("In batches of 32", "small", "disk", "mlindex", "batches of 256", 0.7),
        ('With `record_format="arrow"`', "arrow", "disk", "mlindex", "dicts", 2),
        *(("Records/s over HTTP", "http", "http", name, labels[name], 50) for name in scepters),
        ("Records/s over HTTP", "http", "disk", "mlindex", "from disk", 0.6),
        *(("Records/s from S3", "s3", "http", n, f"{labels[n]}, HTTP", 30) for n in scepters),
        ("Rows/s built from CSV", "build", "build", "duckdb", "DuckDB", 1),
    ]
    for title, row, their_row, name, label, least in targets:
        ours, theirs = figure(results, row, "mlindex"), figure(results, their_row, name)
        if ours and theirs:
            ratio = ours / theirs
            cells = [count(ours), f"{count(theirs)} ({label})", f"{ratio:.2f}"]
            yield [title, *cells, f"at least {least} times", verdict(ratio >= least)]

    ours, *parquets = (
        figure(results, "build", name, "bytes_per_record")
        for name in ("mlindex", "duckdb", "pyarrow")
    )
    if ours and (theirs := min(filter(None, parquets), default=None)):
        cells = [BYTES(ours), f"{BYTES(theirs)} (the smaller zstd Parquet)", f"{ours / theirs:.2f}"]
        yield ["Index size per record", *cells, "at most 1.1 times", verdict(ours / theirs <= 1.1)]


def limit_targets(results: Results) -> Iterator[list[str]]:
    targets = [
        ("Wait in `next()`, 99th percentile", "wait", "p99_ms", MILLISECONDS, 2, "2 ms"),
        ("First batch from disk", "disk", "first_batch_seconds", SECONDS, 0.2, "0.2 s"),
        ("First batch over HTTP", "http", "first_batch_seconds", SECONDS, 1, "1 s"),
        ("First batch from S3", "s3", "first_batch_seconds", SECONDS, 1, "1 s"),
        ("Memory, from disk", "disk", "memory_mb", MEGABYTES, 200, "200 MB"),
        ("Memory, over HTTP", "http", "memory_mb", MEGABYTES, 200, "200 MB"),
        ("Memory, from S3", "s3", "memory_mb", MEGABYTES, 200, "200 MB"),
        ("Peak memory of a build", "build", "memory_mb", MEGABYTES, 1000, "1 GB"),
        ("`mlindex --help`", "help", "seconds", SECONDS, 0.3, "0.3 s"),
    ]
    for title, row, key, form, limit, words in targets:
        if (ours := figure(results, row, "mlindex", key)) is not None:
            yield [title, form(ours), "", "", f"under {words}", verdict(ours < limit)]


def ranges(results: Results, labels: dict[str, str]) -> Iterator[list[str]]:
    """The lowest and the highest of each rate that was measured more than once."""
    for row, contenders in results["rows"].items():
        for name, result in contenders.items():
            rates = [each[RATE] for each in result["rounds"] if RATE in each]
            if len(rates) > 1:
                yield [f"{row}: {labels.get(name, name)}", count(min(rates)), count(max(rates))]


def markdown(results: Results) -> str:
    contenders = results["contenders"]
    labels = {name: contender["label"] for name, contender in contenders.items()}
    builders = {name: label for name, (label, _) in BUILDERS.items()}
    readers = {name for row, names in results["rows"].items() if row != "build" for name in names}
    setups = [
        [each["label"], each["setup"]] for name, each in contenders.items() if name in readers
    ]
    for name in results["rows"].get("build", {}):
        setups.append([f"{builders[name]}, building", BUILDERS[name][1]])

    header = ["Measure", "mlindex", "Beside", "Ratio", "Target", "Result"]
    sections = [
        ("Targets", table(header, [*ratio_targets(results, labels), *limit_targets(results)]), ""),
        (
            "From disk",
            figures(results, labels, DISK),
            "Files are in the page cache. Rates leave out the first batch, and its time leaves out "
            "imports. Memory is the peak above the imports, loader workers included. Coverage is "
            f"the share of {results['coverage_records']:,} records that as many draws reach. "
            "Spread is how many of the data's 500 equal stretches a batch draws on; a true shuffle "
            "gives about 200.",
        ),
        (
            "Over HTTP with 30 ms of delay",
            figures(results, labels, HTTP),
            "Waits are in `next()`, with a pause of 50 ms after each batch.",
        ),
        ("From S3: MinIO behind that delay", figures(results, labels, S3), ""),
        ("Building from CSV", figures(results, builders, BUILD), "Memory includes the imports."),
        (
            "Between rounds",
            table(["Records/s", "Lowest", "Highest"], ranges(results, builders | labels)),
            "",
        ),
        ("Set-ups", table(["", "Set-up"], setups), ""),
    ]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"{results['records']:,} records, shuffled, in batches of 256. Each rate was measured for "
        f"{results['seconds']:g} s in a fresh process; peers' batches of 32, their waits and "
        "MDSWriter got a fifth of that. A figure that a target rests on is the median of "
        f"{results['rounds']} rounds. Run on {results['date']}: {results['machine']}; {versions}."
    ]
    for title, body, note in sections:
        parts += [f"## {title}", body, note] if body else []
    if results["failed"]:
        parts.append(f"Not measured, because it failed: {'; '.join(results['failed'])}.")
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
