"""Measure mlindex beside its peers, each in a fresh process, and print the tables as Markdown.

The first run installs the peers and prepares their data in the work folder, which takes about
14 GB. It needs Linux, and for the row `s3`, MinIO's `minio` on the PATH.
"""

import argparse
import contextlib
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import psutil
import report
from delay import Server, delaying
from readers import READERS
from workspace import (
    CHECKOUT,
    OFFLINE,
    MeasurementError,
    Workspace,
    files_in,
    say,
    stored_bytes,
    warm,
)
from writers import WRITERS

import mlindex

sys.path.append(str(CHECKOUT))  # For the tests' MinIO.

from tests import servers

Result = dict[str, Any]

BATCH, SMALL_BATCH = 256, 32
COVERAGE_RECORDS = 50_000
LOCAL = list(READERS)
LOADERS = [name for name in LOCAL if name not in ("python", "litdata-full")]
REMOTE = ["mlindex", "scepter-10000", "scepter-1000"]
ROWS = {
    "disk": LOCAL,
    "small": LOADERS,
    "arrow": ["mlindex"],
    "http": REMOTE,
    "s3": ["mlindex"],
    "wait": REMOTE,
    "coverage": LOADERS,
    "build": ["mlindex", "duckdb", "pyarrow", "streaming"],
    "help": ["mlindex"],
}
# What a target rests on is measured in every round, so that a slow minute decides no ratio.
REPEATED = {
    **{row: ["mlindex"] for row in ("small", "arrow", "s3", "wait")},
    "disk": ["mlindex", "scepter-10000", "datasets-streaming", "python"],
    "http": REMOTE,
    "build": ["mlindex", "duckdb"],
}
PACKAGES = ["mlindex", "scepter", "datasets", "grain", "mosaicml-streaming", "litdata", "duckdb"]


class Run:
    """Has a method for each of `ROWS`, which measures one contender."""

    def __init__(self, work: Workspace, records: int, seconds: float) -> None:
        self.work, self.records, self.seconds = work, records, seconds
        self.brief = seconds / 5  # For peers' figures on which no target rests.
        self.few = min(records, COVERAGE_RECORDS)

    def prepare(self, row: str, name: str) -> None:
        if row == "build":
            self.work.csv(self.records)
            self.work.python(WRITERS[name].environment)
        elif row != "help":
            self.work.python(WRITERS[READERS[name].data].environment)
            self.work.data(READERS[name].data, self.few if row == "coverage" else self.records)

    def folder(self, name: str) -> Path:
        folder = self.work.data(READERS[name].data, self.records)
        warm(files_in(folder))
        return folder

    def read(self, measure: str, name: str, url: Path | str, **arguments: Any) -> Result:
        arguments = {"reader": name, "url": str(url), "size": BATCH, **arguments}
        return self.work.measure(READERS[name].data, measure, **arguments)

    def remote_rate(self, name: str, url: str, server: Server, **options: Any) -> Result:
        result = self.read("rate", name, url, seconds=self.seconds, **options)
        return {**result, "requests_per_million": server.requests.value / result["drawn"] * 1e6}

    def disk(self, name: str) -> Result:
        folder = self.folder(name)
        result = self.read("rate", name, folder, seconds=self.seconds)
        return {**result, "bytes_per_record": stored_bytes(folder) / self.records}

    def small(self, name: str) -> Result:
        seconds = self.seconds if name == "mlindex" else self.brief
        return self.read("rate", name, self.folder(name), seconds=seconds, size=SMALL_BATCH)

    def arrow(self, name: str) -> Result:
        options = {"seconds": self.seconds, "record_format": "arrow"}
        return self.read("rate", name, self.folder(name), **options)

    def http(self, name: str) -> Result:
        with delaying(self.folder(name)) as server:
            return self.remote_rate(name, server.url, server)

    def s3(self, name: str) -> Result:
        import s3fs

        if not shutil.which("minio"):
            raise MeasurementError("`minio` is not on the PATH. conda-forge has it: minio-server.")
        with self.work.scratch() as scratch, servers.minio(scratch) as store:
            url = f"{store.url}/index"
            s3fs.S3FileSystem(**store.options).put(str(self.folder(name)), url, recursive=True)
            with delaying(int(store.endpoint.rpartition(":")[2])) as proxy:
                options = {**store.options, "endpoint_url": proxy.url}
                return self.remote_rate(name, url, proxy, storage_options=options)

    def wait(self, name: str) -> Result:
        seconds = self.seconds if name == "mlindex" else self.brief
        with delaying(self.folder(name)) as server:
            return self.read("wait", name, server.url, seconds=seconds)

    def coverage(self, name: str) -> Result:
        folder = self.work.data(READERS[name].data, self.few)
        return self.read("coverage", name, folder, records=self.few)

    def build(self, name: str) -> Result:
        warm([self.work.csv(self.records)])
        options = {"seconds": self.brief} if name == "streaming" else {}
        with self.work.scratch() as scratch:
            result = self.work.write(name, self.records, Path(scratch), **options)
            return {**result, "bytes_per_record": stored_bytes(Path(scratch)) / result["records"]}

    def help(self, name: str) -> Result:
        def once() -> float:
            began = time.perf_counter()
            command = [Path(sys.executable).with_name(name), "--help"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - began

        return {"seconds": statistics.median(once() for _ in range(7))}


def chosen(only: list[str]) -> Iterator[tuple[str, str]]:
    """Rows and contenders. "scepter" stands for both "scepter-1000" and "scepter-10000"."""
    rows, names = {word for word in only if word in ROWS}, set(only) - set(ROWS)
    for row, contenders in ROWS.items():
        for name in contenders:
            if (not rows or row in rows) and (not names or names & {name, name.split("-")[0]}):
                yield row, name


def summary(rounds: list[Result]) -> Result:
    """The median of each figure, and the `rounds` that it comes from."""
    medians = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    return {**medians, "rounds": rounds}


def versions(work: Workspace) -> dict[str, str]:
    paths = [str(path) for path in work.folder.glob("envs/*/lib/*/site-packages")]
    found = {each.name: each.version for each in distributions(path=paths)}
    found["mlindex"] = mlindex.__version__
    return {name: found[name] for name in PACKAGES if name in found}


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
    )


def parse() -> argparse.Namespace:
    names = {name for row in ROWS.values() for name in row}
    names = sorted(names | {name.split("-")[0] for name in names})
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    add = parser.add_argument
    add("--work", type=Path, default=CHECKOUT / ".cache/benchmarks", metavar="DIR")
    add("--records", type=int, default=5_000_000, metavar="N", help="default: 5,000,000")
    add("--seconds", type=float, default=30, metavar="S", help="of each measurement (default: 30)")
    add("--rounds", type=int, default=3, metavar="N", help="for the targets' figures (default: 3)")
    add(
        "--only",
        nargs="+",
        default=[],
        choices=[*ROWS, *names],
        metavar="NAME",
        help=f"rows ({', '.join(ROWS)}), contenders ({', '.join(names)}), or both",
    )
    add("--prepare", action="store_true", help="install and prepare, and measure nothing")
    add("--json", type=Path, metavar="FILE", help="the results (default: DIR/results.json)")
    arguments = parser.parse_args()
    if arguments.records < 10_000 or not (arguments.seconds > 0 and arguments.rounds > 0):
        parser.error("--records must be at least 10,000, and --seconds and --rounds above 0")
    if not any(chosen(arguments.only)):
        parser.error("--only names no contender that is in one of its rows")
    return arguments


def main() -> int:
    arguments = parse()
    os.environ.update(OFFLINE)
    work, plan = Workspace(arguments.work), list(chosen(arguments.only))
    run = Run(work, arguments.records, arguments.seconds)
    try:
        for row, name in plan:
            run.prepare(row, name)
    except (MeasurementError, subprocess.CalledProcessError) as error:
        say(f"Could not prepare {name}: {error}")
        return 1
    if arguments.prepare:
        return 0

    results: dict[str, Any] = {
        "date": time.strftime("%Y-%m-%d"),
        "machine": machine(),
        "versions": versions(work),
        "records": run.records,
        "coverage_records": run.few,
        "seconds": run.seconds,
        "rounds": arguments.rounds,
        "contenders": {name: {"label": r.label, "setup": r.setup} for name, r in READERS.items()},
        "rows": {},
        "failed": [],
    }
    saved = arguments.json or work.folder / "results.json"
    saved.parent.mkdir(parents=True, exist_ok=True)
    plan += [(row, n) for row, n in plan if n in REPEATED.get(row, ())] * (arguments.rounds - 1)
    measured: dict[tuple[str, str], list[Result]] = defaultdict(list)
    with contextlib.suppress(KeyboardInterrupt):  # What was measured is still reported.
        for number, (row, name) in enumerate(plan, 1):
            say(f"[{number}/{len(plan)}] {time.strftime('%X')} {row}: {name}")
            try:
                measured[row, name].append(getattr(run, row)(name))
                results["rows"].setdefault(row, {})[name] = summary(measured[row, name])
            except MeasurementError as error:
                say(f"Failed: {error}")
                results["failed"].append(f"{row}: {name}")
            saved.write_text(json.dumps(results, indent=1) + "\n")
    print(report.markdown(results))
    say(f"Saved {saved}")
    return int(sum(map(len, measured.values())) < len(plan))


if __name__ == "__main__":
    sys.exit(main())
