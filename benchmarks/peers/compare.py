"""Measure mlindex beside its peers, each in a fresh process, and print the tables as Markdown.

The first run installs the peers and prepares their data in the work folder. It needs Linux, `curl`,
and for the rows from S3, MinIO's `minio` on the PATH. Results are saved after every measurement. A
run with --only replaces its own part of them, and keeps the rest.
"""

import argparse
import compileall
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

import chart
import psutil
import report
from report import Results
from rows import ROWS, Run, sizes
from workspace import CHECKOUT, OFFLINE, MeasurementError, Workspace, say

import mlindex

PEERS = ["scepter", "datasets", "grain", "mosaicml-streaming", "litdata", "webdataset", "duckdb"]


def words_for(name: str) -> set[str]:
    """A name's first word stands for it too, as "build" does for "build-csv"."""
    return {name, name.split("-")[0]}


def picked(names: list[str], words: set[str]) -> list[str]:
    """A word that is itself one of `names` picks that one alone."""
    loose = words - set(names)
    return [name for name in names if not words or name in words or words_for(name) & loose]


ROW_WORDS = {word for row in ROWS for word in words_for(row)}
NAME_WORDS = {word for row in ROWS.values() for name in row.contenders for word in words_for(name)}


def chosen(only: list[str]) -> Iterator[tuple[str, str]]:
    for row in picked(list(ROWS), set(only) & ROW_WORDS):
        for name in picked(list(ROWS[row].contenders), set(only) - ROW_WORDS):
            yield row, name


def in_turns(plan: list[tuple[str, str]], rounds: int) -> Iterator[tuple[str, str]]:
    """Every other round runs backwards, so that a drifting machine favours nobody."""
    repeated = [(row, name) for row, name in plan if ROWS[row].contenders[name].repeated]
    yield from plan
    for number in range(1, rounds):
        yield from reversed(repeated) if number % 2 else repeated


def versions(work: Workspace) -> dict[str, str]:
    paths = [*map(str, work.folder.glob("envs/*/lib/*/site-packages")), *sys.path]
    found = {each.name: each.version for each in distributions(path=paths[::-1])}
    return {"mlindex": mlindex.__version__} | {name: found[name] for name in PEERS if name in found}


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        default=[],
        choices=sorted(ROW_WORDS | NAME_WORDS),
        metavar="NAME",
        help=f"rows ({', '.join(ROWS)}), contenders ({', '.join(sorted(NAME_WORDS))}), or both",
    )
    add(
        "--work",
        type=Path,
        default=CHECKOUT / ".cache/benchmarks",
        metavar="DIR",
        help="for the peers, the data and the results (default: .cache/benchmarks)",
    )
    add("--scale", type=float, default=1, metavar="X", help="of the data's size (default: 1)")
    add("--seconds", type=float, default=3, metavar="S", help="of each timed rate (default: 3)")
    add("--rounds", type=int, default=3, metavar="N", help="for close contenders (default: 3)")
    add("--prepare", action="store_true", help="install and prepare, and measure nothing")
    add("--json", type=Path, metavar="FILE", help="the results (default: DIR/results-SCALE.json)")
    add("--chart", type=Path, metavar="FILE", help="also draw the results, as SVG")
    arguments = parser.parse_args()
    if not (arguments.scale > 0 and arguments.seconds > 0 and arguments.rounds > 0):
        parser.error("--scale, --seconds and --rounds must be above 0")
    if not any(chosen(arguments.only)):
        parser.error("--only names no contender that is in one of its rows")
    return arguments


def opened(saved: Path, run: Run, keep: bool) -> Results:
    """Empty results, with the saved ones' rows if they are to be kept."""
    results = {"machine": machine(), "versions": versions(run.work), "sizes": run.sizes, "rows": {}}
    if keep and saved.exists():
        earlier = json.loads(saved.read_text())
        if any(earlier.get(key) != results[key] for key in ("machine", "sizes")):
            sys.exit(f"{saved} is from another machine or scale. Name a new file with --json.")
        results["rows"] = earlier["rows"]
    return results


def main() -> int:
    arguments = parse()
    os.environ.update(OFFLINE)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    run = Run(Workspace(arguments.work), sizes(arguments.scale), arguments.seconds)
    plan, failures = list(chosen(arguments.only)), {}
    for row, name in plan:
        try:
            ROWS[row].prepare(run, ROWS[row].contenders[name])
        except (MeasurementError, subprocess.CalledProcessError) as error:
            say(f"Could not prepare {row}: {name}: {error}")
            failures[row, name] = str(error)
    if arguments.prepare:
        return int(bool(failures))
    # An installed package, such as DuckDB, is compiled already.
    compileall.compile_dir(Path(mlindex.__file__).parent, quiet=1)
    os.sync()  # So that nobody is measured while the prepared data is written out.

    saved = arguments.json or run.work.folder / f"results-{arguments.scale:g}.json"
    saved.parent.mkdir(parents=True, exist_ok=True)
    results = opened(saved, run, keep=bool(arguments.only))
    began, this_run = time.monotonic(), {"run": time.strftime("%F %T"), "seconds": run.seconds}
    for row, name in plan:
        contender = ROWS[row].contenders[name]
        entry = {"label": contender.label, "setup": contender.setup, **this_run, "rounds": []}
        results["rows"].setdefault(row, {})[name] = entry | {"error": failures.get((row, name))}

    turns, done = list(in_turns(plan, arguments.rounds)), 0
    with contextlib.suppress(KeyboardInterrupt):  # What was measured is still reported.
        for number, (row, name) in enumerate(turns, 1):
            entry, title = results["rows"][row][name], f"[{number}/{len(turns)}] {row}: {name}"
            if not entry["error"]:
                try:
                    turn = replace(run, is_first_round=not entry["rounds"])
                    figures = ROWS[row].measure(turn, ROWS[row].contenders[name])
                    entry["rounds"].append(figures)
                    done += 1
                    shown = ", ".join(f"{key} {value:,.6g}" for key, value in figures.items())
                    say(f"{time.monotonic() - began:4.0f} s {title}: {shown}")
                except MeasurementError as error:
                    entry["error"] = str(error)
                    say(f"{title} failed: {error}")
            saved.with_suffix(".tmp").write_text(json.dumps(results, indent=1) + "\n")
            saved.with_suffix(".tmp").replace(saved)
    shown_rows = {row: results["rows"][row] for row, _ in plan}
    print(report.markdown(results | {"rows": shown_rows}))
    if arguments.chart:
        arguments.chart.write_text(chart.svg(results))
    say(f"Saved {saved}, after {(time.monotonic() - began) / 60:.1f} minutes of measuring")
    return int(done < len(turns))


if __name__ == "__main__":
    sys.exit(main())
