"""How well the default order trains a small model on input that is sorted by class.

    python benchmarks/shuffle.py [--rows N] [--seeds N]

A linear classifier makes one epoch in batches of 256, over points that lie around the centres of
1,000 classes. Only the order differs between runs. The second table counts the classes in a rank's
batch of 32.
"""

import argparse
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from mlindex import Index, MultiLevelBatchSampler, build_index

CLASSES, WIDTH, NOISE, BATCH, RATE = 1000, 32, 1.05, 256, 1.0
RANKS, RANK_BATCH = (1, 8, 64, 256), 32


def accuracy(batches: Iterable[NDArray[Any]], steps: int, seed: int) -> float:
    """Each batch gives the labels of its records. Their points are drawn as they come."""
    torch.manual_seed(0)
    centres = torch.randn(CLASSES, WIDTH)
    test = torch.arange(50 * CLASSES) % CLASSES
    test_points = centres[test] + NOISE * torch.randn(len(test), WIDTH)
    torch.manual_seed(seed + 1)
    model = torch.nn.Linear(WIDTH, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    for labels in map(torch.from_numpy, batches):
        points = centres[labels] + NOISE * torch.randn(len(labels), WIDTH)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), labels).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        decay.step()
    return 100 * float((model(test_points).argmax(1) == test).float().mean())


def labels_drawn(index: Index, size: int, **options: Any) -> Iterable[NDArray[Any]]:
    sampler = MultiLevelBatchSampler(index, size, record_format="numpy", **options)
    return (batch["label"] for batch in sampler)


def classes_in(batches: Iterable[NDArray[Any]]) -> float:
    return mean(len(np.unique(batch)) for batch in islice(batches, 100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_280_000)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    labels = np.arange(args.rows) * CLASSES // args.rows
    steps, seeds = args.rows // BATCH, range(args.seeds)

    def shuffled(size: int, seed: int) -> Iterable[NDArray[Any]]:
        return np.array_split(np.random.default_rng(seed).permutation(labels), args.rows // size)

    with tempfile.TemporaryDirectory() as folder:
        table = pa.table({"label": labels})
        indexes = {
            "default flags": build_index(table, Path(folder, "default")),
            "--no-shuffle": build_index(table, Path(folder, "sorted"), shuffle=False),
        }
        print("Accuracy for each seed")
        found = (accuracy(shuffled(BATCH, seed), steps, seed) for seed in seeds)
        print(f"{'a true shuffle':16}", *(f"{one:6.2f}%" for one in found), flush=True)
        for name, index in indexes.items():
            orders = (labels_drawn(index, BATCH, seed=seed, endless=False) for seed in seeds)
            found = (accuracy(order, steps, seed) for seed, order in enumerate(orders))
            print(f"{name:16}", *(f"{one:6.2f}%" for one in found), flush=True)

        print(f"\nClasses in a rank's batch of {RANK_BATCH}, on", *RANKS, "ranks")
        print(f"{'a true shuffle':16} {classes_in(shuffled(RANK_BATCH, 0)):6.1f}")
        for name, index in indexes.items():
            runs = (labels_drawn(index, RANK_BATCH, rank=n // 2, num_replicas=n) for n in RANKS)
            print(f"{name:16}", *(f"{classes_in(run):6.1f}" for run in runs))


if __name__ == "__main__":
    main()
