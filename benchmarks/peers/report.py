"""Print a benchmark's saved results as Markdown: python report.py RESULTS.json"""

import json
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Entry = dict[str, Any]  # One contender in one row: its label, set-up, rounds, and any error.
Column = tuple[str, str, Callable[[float], str]]  # Title, key and form.


def count(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M")):
        if value >= 0.9995 * unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value / 1e3:.0f}k" if value >= 10_000 else f"{value:,.0f}"


SECONDS, MILLISECONDS, MEGABYTES = "{:.2f} s".format, "{:.2f} ms".format, "{:,.0f} MB".format
WHOLE, BYTES = "{:,.0f}".format, "{:.1f} B".format

FIRST: Column = ("First batch", "first_batch_seconds", SECONDS)
MEMORY: Column = ("Memory", "memory_mb", MEGABYTES)
SPREAD: Column = ("Spread", "spread", WHOLE)
PER_CPU: Column = ("Per CPU second", "cpu_rate", count)
STORED: Column = ("Stored per record", "stored_bytes", BYTES)
PICTURES: list[Column] = [
    ("Pictures/s", "rate", count),
    PER_CPU,
    ("The same, in mid-epoch", "middle_cpu_rate", count),
    FIRST,
    SPREAD,
]
RECORDS: list[Column] = [("Records/s", "rate", count), PER_CPU, FIRST, MEMORY, SPREAD]
REMOTE: list[Column] = [*RECORDS, ("Requests per million records", "requests", WHOLE)]
BUILD: list[Column] = [
    ("Rows/s", "rate", count),
    ("Time", "seconds", SECONDS),
    ("Peak memory", "memory_mb", MEGABYTES),
    STORED,
]
TABLES: dict[str, tuple[str, list[Column]]] = {
    "pictures-s3": (
        "Pictures from S3, 30 ms away",
        [
            *PICTURES,
            ("Resuming", "resume_seconds", SECONDS),
            ("At the batch that was due", "resumes_exactly", lambda yes: "yes" if yes else "no"),
            ("Requests", "requests", WHOLE),
            ("Servers' CPU per picture", "server_ms", MILLISECONDS),
        ],
    ),
    "pictures-disk": ("Pictures from disk", PICTURES),
    "records": ("Records from disk", [*RECORDS, STORED]),
    "records-workers": ("Records through 2 workers", RECORDS),
    "records-http": (
        "Records over HTTP, 30 ms away",
        [
            *REMOTE,
            ("Median wait", "median_ms", MILLISECONDS),
            ("99th percentile", "p99_ms", MILLISECONDS),
        ],
    ),
    "records-s3": ("Records from S3, 30 ms away", REMOTE),
    "coverage": ("Coverage", [("Records reached in an epoch", "coverage", "{:.1%}".format)]),
    "tokens": (
        "Tokens from disk",
        [("Tokens/s", "rate", count), *RECORDS[1:], ("Stored per token", *STORED[1:])],
    ),
    "build-csv": ("Building from CSV", BUILD),
    "build-jsonl": ("Building from JSON Lines", BUILD),
    "build-shuffle": ("Building from CSV, shuffled", BUILD),
}


@dataclass(frozen=True)
class Target:
    """`ours` must reach `least` times the best of `peers`. No `peers` stands for all of them."""

    title: str
    row: str
    least: float
    peers: tuple[str, ...] = ()
    ours: str = "mlindex"
    key: str = "rate"


S3_BY_CPU, S3_BY_CLOCK = "Pictures from S3, per CPU second", "Pictures/s from S3"
TARGETS = [
    Target("Records/s, no workers", "records", 3),
    Target("Records/s, no workers", "records", 3, ("datasets-streaming",)),
    Target("Records/s, no workers", "records", 6, ("scepter-1000", "scepter-10000")),
    Target("Records/s, 2 workers", "records-workers", 2.5, ("dataloader",)),
    Target(S3_BY_CPU, "pictures-s3", 0.9, ("webdataset",), key="cpu_rate"),
    Target(S3_BY_CPU, "pictures-s3", 1, ("litdata",), key="cpu_rate"),
    Target(S3_BY_CPU, "pictures-s3", 1, ("streaming",), key="cpu_rate"),
    Target(S3_BY_CLOCK, "pictures-s3", 1, ("webdataset",)),
    Target(S3_BY_CLOCK, "pictures-s3", 1, ("litdata",)),
    Target(S3_BY_CLOCK, "pictures-s3", 1, ("streaming",)),
    Target("Pictures/s from tars on disk", "pictures-disk", 0.95, ("dataset",), "mlindex-tars"),
    Target("Pictures/s from loose files", "pictures-disk", 0.95, ("dataset",), "mlindex-files"),
    Target("Tokens/s", "tokens", 1, ("litdata",)),
    Target("Tokens/s", "tokens", 1, ("datasets",)),
    Target("Tokens/s", "tokens", 1, ("datasets-positions",)),
    Target("Rows/s built from CSV", "build-csv", 1),
    Target("Rows/s built from JSON Lines", "build-jsonl", 1),
    Target("Rows/s built from CSV, shuffled", "build-shuffle", 1),
]
BUILD_MEGABYTES = 1000


def values(entry: Entry | None, key: str) -> list[float]:
    """A contender that failed in any round has no figures."""
    rounds = entry["rounds"] if entry and not entry["error"] else []
    return [each[key] for each in rounds if key in each]


def median(entry: Entry | None, key: str = "rate") -> float | None:
    return statistics.median(found) if (found := values(entry, key)) else None


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    """Empty if there are no lines."""
    body = [f"| {' | '.join(line)} |" for line in lines]
    head = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    return "\n".join(head + body) if body else ""


def ranged(found: list[float], form: Callable[[float], str]) -> str:
    span = f" ({form(min(found))} to {form(max(found))})" if len(found) > 1 else ""
    return form(statistics.median(found)) + span


def cell(entry: Entry, key: str, form: Callable[[float], str]) -> str:
    if not (found := values(entry, key)):
        return "**failed**" if entry["error"] else "not measured"
    return ranged(found, form) if key in ("rate", "cpu_rate") else form(statistics.median(found))


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def ratio_line(target: Target, entries: dict[str, Entry], everyone: Iterable[str]) -> list[str]:
    """There is no verdict unless every peer that the target names has a figure."""
    peers = target.peers or [name for name in everyone if not name.startswith("mlindex")]
    rates = {name: median(entries.get(name), target.key) for name in (target.ours, *peers)}
    wanted = f"at least {target.least:g}"
    if missing := ", ".join(name for name, rate in rates.items() if rate is None):
        return [target.title, "", "", "", wanted, f"**unknown**: no figure for {missing}"]
    best = max(peers, key=rates.__getitem__)
    # Round by round, because the two were measured close together and the machine's speed drifts.
    pairs = zip(*(values(entries[name], target.key) for name in (target.ours, best)), strict=False)
    ratios = [ours / theirs for ours, theirs in pairs]
    met = statistics.median(ratios) >= target.least
    label = f"{'the best peer: ' * (len(peers) > 2)}{entries[best]['label']}"
    ours, theirs = count(rates[target.ours]), f"{count(rates[best])} ({label})"
    return [target.title, ours, theirs, ranged(ratios, "{:.2f}".format), wanted, verdict(met)]


def target_lines(results: Results) -> Iterator[list[str]]:
    rows = results["rows"]
    for target in TARGETS:
        if target.row in rows:
            yield ratio_line(target, rows[target.row], results["contenders"][target.row])
    builds = [entries.get("mlindex") for row, entries in rows.items() if row.startswith("build")]
    if peaks := [peak for entry in builds for peak in values(entry, "memory_mb")]:
        met = verdict(max(peaks) < BUILD_MEGABYTES)
        yield ["Peak memory of any build", MEGABYTES(max(peaks)), "", "", "under 1 GB", met]


def introduction(results: Results, entries: list[Entry]) -> str:
    sizes, runs = results["sizes"], sorted({entry["run"] for entry in entries})
    seconds = " or ".join(f"{each:g}" for each in sorted({entry["seconds"] for entry in entries}))
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    when = f"in one run on {runs[0][:10]}" if len(runs) == 1 else f"in runs at {', '.join(runs)}"
    return (
        f"Measured {when}: {results['machine']}; {versions}. The data are {sizes['pictures']:,} "
        f"pictures, {sizes['records']:,} records ({sizes['covered']:,} for coverage) and "
        f"{sizes['packs']:,} packs of tokens. Records and tokens are timed for {seconds} s, or "
        "three times that if they are read in large waves. A figure with a range is the median of "
        "its rounds, with the lowest and the highest, and a ratio is taken round by round."
    )


def markdown(results: Results) -> str:
    rows = {row: results["rows"][row] for row in TABLES if row in results["rows"]}
    entries = [(row, entry) for row, each in rows.items() for entry in each.values()]
    header = ["Measure", "mlindex", "Beside", "Ratio", "Target", "Result"]
    sections = {"Targets": table(header, target_lines(results))}
    for row, each in rows.items():
        title, columns = TABLES[row]
        lines = (
            [entry["label"], *(cell(entry, key, form) for _, key, form in columns)]
            for entry in each.values()
        )
        sections[title] = table(["", *(name for name, *_ in columns)], lines)
    setups: dict[tuple[str, str], str] = {}
    for row, entry in entries:
        setups.setdefault((entry["label"], entry["setup"]), TABLES[row][0])
    sections["Set-ups"] = table(
        ["First in", "Contender", "Set-up"], ([title, *key] for key, title in setups.items())
    )
    sections["Failures"] = "\n".join(
        f"- {TABLES[row][0]}, {entry['label']}: `{entry['error'].strip().splitlines()[-1]}`"
        for row, entry in entries
        if entry["error"]
    )
    parts = [f"### {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join([introduction(results, [entry for _, entry in entries]), *parts])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
