"""What mixing within each batch costs, and what grows with buckets, steps and updates.

    python benchmarks/mixing.py [reads] [seek] [limits] [updates]

Times are this process's CPU time, in all its threads.
"""

import argparse
import json
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mlindex import Index, MultiLevelBatchSamplerMultiSource, build_index, update_index

# The sources, their records, the ranks, a rank's batch, and the ranks that are measured.
JOBS = [(12, 8_000_000, 8, 64, range(8)), (300, 6_000_000, 256, 4, range(5, 256, 64))]


def table(rows: int) -> pa.Table:
    ids = pa.array(np.arange(rows))
    return pa.table({"id": ids, "path": ids.cast(pa.string())})


@cache
def sources(folder: Path, count: int, rows: int) -> Index:
    """The largest source has five times the records of the smallest."""
    sizes = np.linspace(1, 5, count) / 3 / count * rows
    tables = {f"s{n}": table(int(size)) for n, size in enumerate(sizes)}
    return build_index(tables, folder / str(count), shuffle=False)


def sampler_of(index: Any, batch: int, rank: int = 0, ranks: int = 1, **options: Any) -> Any:
    return MultiLevelBatchSamplerMultiSource(index, batch, rank, num_replicas=ranks, **options)


def seconds(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.process_time()
    work(*arguments, **options)
    return time.process_time() - start


def consume(sampler: Any, steps: int) -> None:
    deque(islice(sampler, steps), 0)


def reads(folder: Path) -> None:
    """A sampler reads ahead, so a pass costs what is read from its start to the next one's."""
    for count, rows, ranks, batch, measured in JOBS:
        index, first, second = sources(folder, count, rows), 0, 0
        for rank in measured:
            sampler = sampler_of(index, batch, rank, ranks, mix="record", record_format="arrow")
            batches, steps = iter(sampler), len(index) // (ranks * batch)
            consume(batches, steps)
            first += (read := sampler.stats()["bytes_read"])
            consume(batches, steps)
            second += sampler.stats()["bytes_read"] - read
        stored = sum(p.stored_bytes for source in index.root.sources for p in source.partitions)
        scale = ranks / len(measured) / stored
        print(
            f"{count} sources, {ranks} x {batch}: a pass reads {second * scale:.2f} times the "
            f"index, and the first with its read-ahead {first * scale:.2f}"
        )


def seek(folder: Path) -> None:
    count, rows, ranks, batch, _ = JOBS[0]
    for step in (10, 10**6, 10**12):
        sampler = sampler_of(sources(folder, count, rows), batch, 1, ranks, mix="record")
        took = seconds(sampler.seek, step) + seconds(consume, sampler, 1)
        size = len(json.dumps(sampler.state_dict()))
        print(f"Step {step:,}: first batch {took * 1000:.0f} ms, state {size:,} bytes")


def limits(folder: Path) -> None:
    for buckets in (30, 300):
        limited = table(300 * buckets)
        kinds = np.sqrt(np.arange(len(limited)) / len(limited)) * buckets
        limited = limited.append_column("kind", pa.array(kinds.astype(int)))
        index = build_index({"a": limited, "b": limited}, folder / f"b{buckets}", bucket="kind")
        took = seconds(sampler_of, index, 8, max_passes={"a": 4})
        print(f"max_passes on {buckets} buckets: making the sampler takes {took:.3f} s")


def updates(folder: Path) -> None:
    rows, url = 300_000, folder / "updated"
    first = sampler_of(build_index(table(rows), url, shuffle=False), 256)
    state, random = first.state_dict(step=1), np.random.default_rng(0)
    for done in range(101):
        if done in (0, 1, 100):
            sampler = sampler_of(url, 256)
            took = seconds(sampler.load_state_dict, state) + seconds(consume, sampler, rows // 257)
            print(f"A pass that began {done} updates ago takes {took:.2f} s")
        if done < 100:
            update_index(url, exclude={"id": random.integers(rows, size=20).tolist()}, workers=1)


def main() -> None:
    parts = {part.__name__: part for part in (reads, seek, limits, updates)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
