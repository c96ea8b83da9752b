"""Measure mlindex at scale: reads over many ranks, shuffle quality, a billion records, long runs.

    python benchmarks/scale.py WORK_FOLDER [--only NAME ...]

Indexes are kept in the folder for the next time. `billion` needs about 7 GB of disk.
"""

import argparse
import itertools
import multiprocessing
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from memory import peak_mb

from mlindex import Index, ReadOptions, build_index

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For the tests' server and trees.

from tests.indexes import commit, write_huge_index
from tests.servers import http_server

PADDING = " a caption that brings a record to about a hundred and fifty bytes," * 2


def records(start: int, stop: int, *, long: bool = False) -> pa.Table:
    ids = pa.array(np.arange(start, stop))
    path = pc.binary_join_element_wise("img/", ids.cast(pa.string()), ".jpg", "")
    table = pa.table({"id": ids, "path": path})
    return table.append_column("caption", pa.repeat(PADDING[:120], len(table))) if long else table


def reader(rows: int, *, long: bool = False) -> pa.RecordBatchReader:
    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, rows, 500_000):
            yield from records(start, min(rows, start + 500_000), long=long).to_batches()

    return pa.RecordBatchReader.from_batches(records(0, 0, long=long).schema, batches())


def built(folder: Path, sources: Callable[[], Any], **options: Any) -> Index:
    exists = (folder / "index.json").exists()
    return Index.open(folder) if exists else build_index(sources(), folder, **options)


def sampler_of(*args: Any, **options: Any) -> Any:
    sys.modules.setdefault("torch", None)  # Its import would hide the memory being measured.
    from mlindex import MultiLevelBatchSamplerMultiSource

    return MultiLevelBatchSamplerMultiSource(*args, **options)


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def epoch_on_eight_ranks(work: Path) -> None:
    built(work / "twenty", lambda: reader(20_000_000))
    times = np.zeros(20_000_000, np.int8)
    with http_server(work / "twenty") as server:
        for rank in range(8):
            options = {"num_replicas": 8, "endless": False, "record_format": "arrow"}
            for batch in sampler_of(server.url, 32, rank, **options):
                np.add.at(times, batch["id"].to_numpy(), 1)
    listings = sum(not (work / "twenty" / request.path).is_file() for request in server.requests)
    ratio = sum(request.sent for request in server.requests) / stored_bytes(work / "twenty")
    print(
        f"20M records on 8 ranks: {(times == 1).mean():.2%} drawn once, {ratio:.3f} times the "
        f"index read in {len(server.requests):,} requests, {listings} listings"
    )


def uneven(work: Path) -> Index:
    """200 sources of 17,000 to 800,000 records."""
    sizes = {f"s{n:03}": max(17_000, 800_000 // (1 + n)) for n in range(200)}
    return built(work / "uneven", lambda: {name: reader(n, long=True) for name, n in sizes.items()})


def even(work: Path) -> Index:
    """120 sources of a million records. They are alike, so they share their files."""
    even = built(work / "even", lambda: reader(1_000_000, long=True))
    folder, root = even.folder, even.root
    return commit(folder, [replace(root.sources[0], name=f"s{n:03}") for n in range(120)])


def one_rank_of_128(url: str) -> str:
    sampler = sampler_of(url, 32, 77, num_replicas=128, endless=False)
    before, most, held = resident_mb(), 0.0, 0
    for step, _ in enumerate(sampler):
        if step % 100 == 0:
            most, held = max(most, resident_mb()), max(held, sampler.stats()["cached_bytes"])
    total = stored_bytes(Path(url) / "leaves") * 120
    return (
        f"Global batch 4,096 on 128 ranks, 120 partitions of 1M, one epoch: "
        f"{sampler.stats()['bytes_read'] * 128 / total:.2f} times the index read; each rank holds "
        f"{held / 1e6:.0f} MB of blocks, {most - before:.0f} MB in all"
    )


def many_ranks(work: Path) -> None:
    print(in_fresh_process(one_rank_of_128, even(work).url))


def shuffle_quality(work: Path) -> None:
    """Classes seen in 100 batches of 256, from 1.28M rows sorted into 1,000 classes."""
    table = pa.table({"label": np.arange(1_280_000) // 1280})

    def classes(index: Index, lanes: int) -> int:
        batches = itertools.islice(sampler_of(index, 256, read=ReadOptions(lanes=lanes)), 100)
        return len({record["label"] for batch in batches for record in batch})

    for name, options in (("sorted", {"shuffle": False}), ("shuffled", {})):
        index = built(work / name, lambda: table, **options)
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


def billion(work: Path) -> None:
    parts = [work / "parts" / f"{number:03}.parquet" for number in range(100)]
    parts[0].parent.mkdir(exist_ok=True)
    for number, part in enumerate(parts):
        if not part.exists():
            encodings = {"id": "DELTA_BINARY_PACKED", "path": "DELTA_BYTE_ARRAY"}
            table = records(number * 10**7, (number + 1) * 10**7)
            pq.write_table(table, part, use_dictionary=False, column_encoding=encodings)
    for count in (1, 10, 100):
        shutil.rmtree(work / "billion", ignore_errors=True)
        print(in_fresh_process(timed_build, parts[:count], work / "billion"), flush=True)
    for step in (0, 10**9):
        print(in_fresh_process(first_batch, str(work / "billion"), step))


def trillion(work: Path) -> None:
    """A synthetic tree, whose branches share their children."""
    url = write_huge_index(work / "trillion", [1, 256, 256, 64], period=256).url
    for step in (0, 10**9):
        print(in_fresh_process(first_batch, url, step))


def long_run(work: Path) -> None:
    in_fresh_process(one_rank_of_8, uneven(work).url)


def one_rank_of_8(url: str, minutes: int = 30) -> None:
    """One rank of 8, with batches of 32 from 200 partitions, at up to 500 steps a second."""
    sampler = sampler_of(url, 32, 3, num_replicas=8, temperature=2)
    batches, began = iter(sampler), time.monotonic()
    for minute in range(1, minutes + 1):
        while time.monotonic() < began + 60 * minute:
            for _ in range(50):
                next(batches)
            time.sleep(0.1)
        stats = sampler.stats()
        print(
            f"minute {minute}: {resident_mb():.0f} MB, {stats['cached_bytes'] / 1e6:.0f} MB of it "
            f"blocks, {stats['requests'] * 1024 / (sampler.step * 32):.2f} requests for each "
            f"1,024 records, step {sampler.step:,}",
            flush=True,
        )


def main() -> None:
    every = (epoch_on_eight_ranks, many_ranks, shuffle_quality, trillion, billion, long_run)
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
