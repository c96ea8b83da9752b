"""The CPU time to build and to sample ten times the columns.

    python benchmarks/columns.py [--rows N]

The columns hold 64-bit integers. Sampling is one epoch of NumPy batches of 256, with no options.
"""

import argparse
import tempfile
import time
from collections import deque

import numpy as np
import pyarrow as pa

from mlindex import MultiLevelBatchSampler, build_index


def seconds(rows: int, columns: int) -> tuple[float, float]:
    random = np.random.default_rng(0)
    table = pa.table({f"c{n}": random.integers(1000, size=rows) for n in range(columns)})
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        index = build_index(table, folder, workers=1)
        built = time.process_time()
        deque(MultiLevelBatchSampler(index, 256, endless=False, record_format="numpy"), 0)
        return built - start, time.process_time() - built


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    rows = parser.parse_args().rows
    seconds(100, 10)  # The imports.
    few, many = seconds(rows, 200), seconds(rows, 2000)
    for name, less, more in zip(
        ("build", "sample", "both"), (*few, sum(few)), (*many, sum(many)), strict=True
    ):
        print(f"{name:7} 200: {less:6.2f} s, 2,000: {more:6.2f} s, {more / less:.1f} times")


if __name__ == "__main__":
    main()
