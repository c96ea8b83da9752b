"""Measure how a build's speed grows with workers and Ray nodes, and which part of it is serial.

    python benchmarks/build_scaling.py WORK_FOLDER [--rows N] [--rounds N] [--engines local ray]

Each build is a whole `mlindex build` of the peers' records as CSV, in a fresh process. Tasks run
in the phases Reading, Shuffling and Writing, and all the other time is counted as serial. Ray's
nodes have one core each, and share this machine with each other and with Ray's own processes.
"""

import argparse
import compileall
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PARALLEL = ("Reading", "Shuffling", "Writing")
PHASES = ("Imports", "Start", *PARALLEL, "Driver", "Exit")
UNITS = {"local": "worker", "ray": "Ray node"}


def marked_build(arguments: list[str]) -> None:
    """Run the command, and print when each of its phases began."""
    import mlindex.cli.build
    from mlindex.engine.report import Report

    marks, stage = [("Start", time.time())], Report.bar

    @contextlib.contextmanager
    def marking(report: Report, title: str, *rest: Any) -> Iterator[Any]:
        marks.append((title.split()[0], time.time()))
        with stage(report, title, *rest) as progress:
            yield progress
        marks.append(("Driver", time.time()))

    Report.bar = marking
    status = mlindex.cli.main(["build", "--quiet", *arguments])
    print(json.dumps([*marks, ("Exit", time.time())]))
    sys.exit(status)


def phases_of(arguments: list[str], output: Path) -> Counter[str]:
    """The seconds that one build spends in each phase."""
    shutil.rmtree(output, ignore_errors=True)
    command = [sys.executable, __file__, "--marked", *arguments, "--output", str(output)]
    began = time.time()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    marks = [("Imports", began), *json.loads(printed.splitlines()[-1])]
    ends = [*(at for _, at in marks[1:]), time.time()]
    seconds = Counter[str]()
    for (phase, start), end in zip(marks, ends, strict=True):
        seconds[phase] += end - start
    return seconds


@contextlib.contextmanager
def engine_flags(engine: str, count: int, work: Path) -> Iterator[list[str]]:
    if engine == "local":
        yield ["--workers", str(count)]
        return
    from tests.engine.cluster import ray_cluster

    (work / "home").mkdir(exist_ok=True)
    with ray_cluster(work / "home", nodes=count) as address:
        yield ["--engine", "ray", "--ray-address", address]


def measure(engine: str, csv: Path, rows: int, rounds: int) -> Iterator[list[str]]:
    """A row of the table on one and on two: that of the round with the median time."""
    totals = []
    for count in (1, 2):
        with engine_flags(engine, count, csv.parent) as flags:
            runs = [phases_of([str(csv), *flags], csv.parent / "index") for _ in range(rounds)]
        totals.append(total := statistics.median_low(run.total() for run in runs))
        seconds = next(run for run in runs if run.total() == total)
        yield [
            f"{count} {UNITS[engine]}{'s' if count > 1 else ''}",
            f"{rows / total / 1e3:.0f}k",
            f"{totals[0] / total:.2f}",
            *(f"{seconds[phase]:.2f} s" for phase in PHASES),
            f"{1 - sum(seconds[phase] for phase in PARALLEL) / total:.0%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=UNITS, default=list(UNITS))
    args = parser.parse_args()

    sys.path += [str(ROOT), str(ROOT / "benchmarks/peers")]  # For the cluster and the records.
    from records import CSV_FILE, write_csv

    args.work.mkdir(parents=True, exist_ok=True)
    write_csv(args.rows, args.work)
    os.sync()  # Or the first build would wait for that file to reach the disk.
    csv = args.work.resolve() / CSV_FILE
    compileall.compile_dir(ROOT / "mlindex", quiet=1)  # As installing it does.
    heads = ["On", "Rows/s", "Speed-up", *PHASES, "Serial"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for engine in args.engines:
        for row in measure(engine, csv, args.rows, args.rounds):
            print(f"| {' | '.join(row)} |", flush=True)
    shutil.rmtree(csv.parent / "index")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--marked"]:
        marked_build(sys.argv[2:])
    else:
        main()
