"""Compare updating an index with building it from Parquet, and time finding dropped rows.

    python benchmarks/updating.py WORK_FOLDER [--rows N] [--rounds N] [--only updates|drops]

Every command runs in a fresh process, on its own copy of the index, and the median round is shown.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlindex.index.lineage import Drops, DropsReader, DropsWriter, RowMap
from mlindex.storage import Location

FILE_ROWS = 1_000_000
BILLION = 10**9
LANES, RUN_ROWS = 512, 1024


def records(start: int, stop: int) -> pa.Table:
    """Paths, captions of twelve words out of 5,000, sizes and scores: about 140 bytes each."""
    random, count = np.random.default_rng(start), stop - start
    ids = pa.array(np.arange(start, stop))
    vocabulary = pa.array([f"{n * 7919:x}" for n in range(5000)])
    words = [vocabulary.take(random.zipf(1.2, count) % 5000) for _ in range(12)]
    return pa.table(
        {
            "id": ids,
            "path": pc.binary_join_element_wise(
                "s3://data/img/", ids.cast(pa.string()), ".jpg", ""
            ),
            "caption": pc.binary_join_element_wise(*words, " "),
            "width": random.integers(200, 2000, count),
            "height": random.integers(200, 2000, count),
            "score": random.random(count),
        }
    )


def timed(*words: object) -> tuple[float, float, float]:
    """A command's seconds, the CPU seconds of all its processes, and the largest one's peak MB."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "mlindex", *map(str, words), "--quiet"])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"mlindex {words[0]} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def write_inputs(work: Path, rows: int) -> None:
    for start in range(0, rows, FILE_ROWS):
        pq.write_table(records(start, min(rows, start + FILE_ROWS)), work / f"{start:012}.parquet")
    gone = np.random.default_rng(0).choice(rows, 500, replace=False)
    (work / "takedown.txt").write_text("".join(f"s3://data/img/{n}.jpg\n" for n in gone))


def updates(work: Path, rows: int, rounds: int) -> None:
    # In another process, as Linux would count this one's peak memory towards every command's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_inputs, work, rows).result()
    cases = {
        "500 paths": ["--exclude", f"path={work}/takedown.txt"],
        "half, by score": ["--where", "score>=0.5"],
        "a new field": ["--compute", "side=least(width, height)"],
    }
    glob, index, copy = work / "*.parquet", work / "index", work / "copy"
    found: dict[str, list[tuple[float, float, float]]] = {}

    def measure(name: str, *words: object) -> None:
        found.setdefault(name, []).append(timed(*words))
        print(name, *(f"{value:.1f}" for value in found[name][-1]), file=sys.stderr)

    for _ in range(rounds):
        measure("build", "build", glob, "-o", index)
        for name, flags in cases.items():
            measure(f"build: {name}", "build", glob, "-o", copy, *flags)
            shutil.rmtree(copy)
            shutil.copytree(index, copy, copy_function=os.link)  # No file is changed in place.
            measure(f"update: {name}", "update", copy, *flags)
            shutil.rmtree(copy)
        shutil.rmtree(index)
    print(f"{rows:,} records\n{'':24}seconds  CPU seconds  peak MB")
    for name, results in found.items():
        wall, cpu, peak = map(statistics.median, zip(*results, strict=True))
        print(f"{name:24}{wall:7.1f}{cpu:13.1f}{peak:9.0f}")


def drops(work: Path) -> None:
    """What a first batch asks after an update of a billion rows: the drops in each lane's run."""
    print(f"{'dropped':>12}  stored MB  write seconds  seconds for {LANES} runs")
    for share in (5e-7, 0.01, 0.5):
        folder, random = Location.of(work / str(share)), np.random.default_rng(0)
        writer, count, writing, step = DropsWriter(folder, BILLION), 0, 0.0, 10_000_000
        for start in range(0, BILLION, step):
            rows = start + np.flatnonzero(random.random(step, np.float32) < share)
            began = time.perf_counter()
            writer.add(rows)
            count, writing = count + len(rows), writing + time.perf_counter() - began
        top = writer.finish()
        if top is None:
            sys.exit("no row was dropped")
        began = time.perf_counter()
        row_map = RowMap(BILLION, RUN_ROWS, (Drops(DropsReader(folder), top),))
        for start in (random.integers(0, BILLION // RUN_ROWS, LANES) * RUN_ROWS).tolist():
            row_map.dropped_before(start)
            row_map.dropped_within(start, start + RUN_ROWS)
        seconds, size = time.perf_counter() - began, sum(file.size for file in folder.files())
        print(f"{count:12,}{size / 1e6:11.2f}{writing:15.1f}{seconds:22.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["updates", "drops"])
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        if args.only != "drops":
            updates(Path(folder).resolve(), args.rows, args.rounds)
        if args.only != "updates":
            drops(Path(folder))


if __name__ == "__main__":
    main()
