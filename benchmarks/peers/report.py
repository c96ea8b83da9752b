"""Print a benchmark's saved results as Markdown: python report.py RESULTS.json"""

import json
import statistics
import sys
from collections.abc import Callable, Iterable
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
    "build-parquet": ("Building from Parquet", BUILD),
    "copy-csv": ("Building from CSV, in order", BUILD),
    "copy-jsonl": ("Building from JSON Lines, in order", BUILD),
}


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


def lead(ours: Entry, theirs: Entry) -> str:
    """How many times as fast `ours` is.

    Round by round, because the two were measured close together and the machine's speed drifts.
    """
    pairs = zip(values(ours, "rate"), values(theirs, "rate"), strict=False)
    ratios = [our_rate / their_rate for our_rate, their_rate in pairs]
    return ranged(ratios, "{:.2f}".format) if ratios and ours is not theirs else ""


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
    sections = {}
    for row, each in rows.items():
        (title, columns), first = TABLES[row], next(iter(each.values()))
        lines = (
            [one["label"], *(cell(one, key, form) for _, key, form in columns), lead(first, one)]
            for one in each.values()
        )
        sections[title] = table(["", *(name for name, *_ in columns), "The first's lead"], lines)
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
