"""Sampling that could cost far more than its size, at one and ten times the size.

    python benchmarks/growth_stream.py [CASE ...]

Each measurement has a process of its own, which ends when it passes the cap on memory. The status
is 1 if one did, or if ten times the size took more than twenty times the CPU.

The large records follow 4,096 tiny ones, in runs of 1,024 rows and blocks of about 8 MB. That is
what version 0.1 builds from them, and what an append gives.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mlindex import Index, ReadOptions
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.index.tree import TreeWriter
from mlindex.storage import Location

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For the tests' trees.

from tests.indexes import SCHEMA, commit, numbered, write_blocks, write_index

CAP_MB = 500
MOST_GROWTH = 20


def write_skewed(work: str, count: int, record_bytes: int) -> None:
    folder, rows = Location.of(work), 1 << ((8 << 20) // record_bytes).bit_length() - 1
    tree, nbytes = TreeWriter(folder), count * record_bytes
    tree.add(write_blocks(folder, [numbered(n, n + 1024, "a") for n in range(0, 4096, 1024)]))
    for first in range(0, count, rows):
        ids = range(first, min(count, first + rows))
        texts = [(f"{n} " * record_bytes)[:record_bytes] for n in ids]
        tree.add(write_blocks(folder, [pa.record_batch([np.array(ids), texts], schema=SCHEMA)]))
    partition = PartitionMeta(None, tree.finish(), 1024, nbytes, nbytes // 1000, "skewed")
    commit(folder, [SourceMeta("a", SCHEMA, (partition,))])


def sampler_of(work: str, batch_size: int, megabytes: int, **options: Any) -> Any:
    from mlindex import MultiLevelBatchSamplerMultiSource

    read = ReadOptions(memory_bytes=megabytes << 20)
    return MultiLevelBatchSamplerMultiSource(work, batch_size, read=read, **options)


def epoch(work: str, _: int) -> None:
    assert sum(map(len, sampler_of(work, 16, 64, endless=False))) == len(Index.open(work))


def whole_index(work: str, _: int) -> None:
    from mlindex import export_index, verify_index

    index = Index.open(work)
    assert sum(1 for _ in index) == len(index)
    assert len(index.take(range(0, len(index), 100))) > 40
    assert verify_index(work).ok
    export_index(work, f"{work}/export.parquet")


def large_batches(work: str, size: int) -> None:
    batches = sampler_of(work, size, 256, mix="record", record_format="arrow")
    assert sum(map(len, islice(batches, 40))) == 40 * size


def write_sources(work: str, _: int) -> None:
    write_index(work, {"a": 1_500_000, "b": 500_000}, run_rows=1024)


class Case(NamedTuple):
    size: int
    write: Callable[[str, int], None]
    read: Callable[[str, int], None]


CASES = {
    "epoch-1.1MB": Case(205, lambda work, n: write_skewed(work, n, 1_100_000), epoch),
    "epoch-250KB": Case(205, lambda work, n: write_skewed(work, n, 250_000), epoch),
    "scan-1.1MB": Case(205, lambda work, n: write_skewed(work, n, 1_100_000), whole_index),
    "mix-record": Case(6554, write_sources, large_batches),
}


def peak_mb() -> float:
    with open("/proc/self/status") as status:  # Unlike ru_maxrss, it leaves out the parent's.
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000


def measure(name: str, work: str, size: str) -> None:
    def watch() -> None:
        while peak_mb() < CAP_MB:
            time.sleep(0.05)
        os._exit(1)

    sys.modules["torch"] = None  # type: ignore[assignment]  # Its import would hide the memory.
    threading.Thread(target=watch, daemon=True).start()
    began, imported = time.process_time(), peak_mb()
    CASES[name].read(work, int(size))
    print(json.dumps([time.process_time() - began, peak_mb(), imported]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(*args.measure)
        return 0
    failed = False
    for name in args.cases or CASES:
        seconds = []
        for size in (CASES[name].size, 10 * CASES[name].size):
            with tempfile.TemporaryDirectory() as work:
                CASES[name].write(work, size)
                command = [sys.executable, "-Wignore", __file__, "--measure", name, work, str(size)]
                done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
            if done.returncode:
                print(f"{name:12} {size:>7,}: failed, or passed {CAP_MB} MB")
                failed = True
                continue
            cpu, peak, imported = json.loads(done.stdout)
            seconds.append(cpu)
            memory = f"{peak:4.0f} MB, of which imports take {imported:.0f}"
            print(f"{name:12} {size:>7,}: {cpu:5.1f} s of CPU, {memory}", flush=True)
        failed |= len(seconds) == 2 and seconds[1] > MOST_GROWTH * seconds[0]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
