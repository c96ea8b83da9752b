"""What clumps cost in the quality of the order, on shards that are sorted by class.

    python benchmarks/clumps.py [--rows N] [--seeds N]

The model is that of shuffle.py. A `label` shows the build that neighbours are alike, so it moves
single records. Without one it moves clumps, each of one class. The spread is how many of the
data's 500 equal stretches a batch of 64 draws on.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from shuffle import BATCH, CLASSES, accuracy

from mlindex import Index, MultiLevelBatchSampler, build_index

PER_TAR, MEMBER_BYTES, HEADER_BYTES = 10_000, 100_000, 512
STRETCHES, SPREAD_BATCH = 500, 64


def range_path(row: int) -> str:
    start = row % PER_TAR * (MEMBER_BYTES + HEADER_BYTES)
    return f"{row // PER_TAR}.tar#bytes={start}-{start + MEMBER_BYTES - 1}"


def rows_drawn(index: Index, size: int, seed: int) -> Iterator[NDArray[Any]]:
    sampler = MultiLevelBatchSampler(
        index, size, seed=seed, endless=False, record_format="numpy", columns=["key"]
    )
    return (batch["key"] for batch in sampler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_280_000)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = np.arange(args.rows)
    labels = rows * CLASSES // args.rows
    shards = pa.table({"key": rows, "path": list(map(range_path, range(args.rows)))})

    def report(name: str, batches: Any) -> None:
        """`batches(size, seed)` gives the rows of each batch."""
        first = islice(batches(SPREAD_BATCH, 0), 1000)
        spread = mean(len(np.unique(batch * STRETCHES // args.rows)) for batch in first)
        found = (
            accuracy((labels[batch] for batch in batches(BATCH, seed)), args.rows // BATCH, seed)
            for seed in range(args.seeds)
        )
        print(f"{name:28}{spread:6.1f}", *(f"{one:7.2f}%" for one in found), flush=True)

    def shuffled(size: int, seed: int) -> list[NDArray[Any]]:
        return np.array_split(np.random.default_rng(seed).permutation(rows), args.rows // size)

    print(f"{'':28}Spread  Accuracy for each seed")
    report("a true shuffle", shuffled)
    with tempfile.TemporaryDirectory() as folder:
        tables = {"with labels": shards.append_column("label", [labels]), "without": shards}
        for name, table in tables.items():
            index = build_index(table, Path(folder, name))
            moved = "clumps" if index.root.sources[0].clumped else "records"
            report(f"{name}: {moved} move", partial(rows_drawn, index))


if __name__ == "__main__":
    main()
