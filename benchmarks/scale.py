"""Measure a large build, the first batch of a huge index, and how the lanes mix sorted records.

    python benchmarks/scale.py WORK_FOLDER [--only NAME ...]

Inputs are kept in the folder for the next time.
"""

import argparse
import itertools
import multiprocessing
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlindex import Index, ReadOptions, build_index

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For the tests' trees.

from tests.indexes import write_huge_index

PARTS, PART_ROWS = 10, 10**7


def peak_mb() -> float:
    """Unlike `ru_maxrss`, it leaves out the memory of the process that started this one."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def records(start: int, stop: int) -> pa.Table:
    ids = pa.array(np.arange(start, stop))
    path = pc.binary_join_element_wise("img/", ids.cast(pa.string()), ".jpg", "")
    return pa.table({"id": ids, "path": path})


def sampler_of(*args: Any, **options: Any) -> Any:
    sys.modules.setdefault("torch", None)  # Its import would hide the memory being measured.
    from mlindex import MultiLevelBatchSamplerMultiSource

    return MultiLevelBatchSamplerMultiSource(*args, **options)


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def shuffle_quality(work: Path) -> None:
    """Classes seen in 100 batches of 256, from 1.28M rows sorted into 1,000 classes."""
    table = pa.table({"label": np.arange(1_280_000) // 1280})

    def classes(index: Index, lanes: int) -> int:
        batches = itertools.islice(sampler_of(index, 256, read=ReadOptions(lanes=lanes)), 100)
        return len({record["label"] for batch in batches for record in batch})

    for name, options in (("sorted", {"shuffle": False}), ("shuffled", {})):
        index = build_index(table, work / name, overwrite=True, **options)
        print(name, {lanes: classes(index, lanes) for lanes in (64, 256, 512, 1024)})


def timed_build(inputs: list[Path], folder: Path) -> str:
    began = time.perf_counter()
    rows = len(build_index(inputs, folder))
    seconds = time.perf_counter() - began
    return (
        f"Built {rows:,} records in {seconds:.1f} s ({rows / seconds / 1e6:.2f}M/s), "
        f"{peak_mb():.0f} MB at most, {stored_bytes(folder) / 1e9:.2f} GB"
    )


def first_batch(url: str, step: int) -> str:
    state = sampler_of(url, 256).state_dict(step=step)
    began = time.perf_counter()
    sampler = sampler_of(url, 256)
    sampler.load_state_dict(state)
    next(iter(sampler))
    seconds = time.perf_counter() - began
    return (
        f"{len(sampler.index):,} records, step {step:,}: first batch in {seconds:.2f} s, "
        f"{peak_mb():.0f} MB at most, imports included"
    )


def large_build(work: Path) -> None:
    parts = [work / "parts" / f"{number:03}.parquet" for number in range(PARTS)]
    parts[0].parent.mkdir(exist_ok=True)
    for number, part in enumerate(parts):
        if not part.exists():
            encodings = {"id": "DELTA_BINARY_PACKED", "path": "DELTA_BYTE_ARRAY"}
            table = records(number * PART_ROWS, (number + 1) * PART_ROWS)
            pq.write_table(table, part, use_dictionary=False, column_encoding=encodings)
    shutil.rmtree(work / "large", ignore_errors=True)
    print(in_fresh_process(timed_build, parts, work / "large"))


def trillion(work: Path) -> None:
    """A synthetic tree, whose branches share their children."""
    url = write_huge_index(work / "trillion", [1, 256, 256, 64], period=256).url
    for step in (0, 10**9):
        print(in_fresh_process(first_batch, url, step))


def main() -> None:
    every = (shuffle_quality, trillion, large_build)
    measures = {measure.__name__: measure for measure in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        measures[name](args.work.resolve())


if __name__ == "__main__":
    main()
