"""Time the first batch after a state is restored through an update of a billion rows.

    python benchmarks/restore_update.py [--rounds N]

The update's list of removed rows is real, and written by the update's own code. The two versions'
trees repeat a few blocks, so they have the depth of a billion rows without the gigabytes. Each
round has a fresh process, and is timed from opening the index to the first batch.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from mlindex import Index
from mlindex.index.lineage import DropsWriter
from mlindex.index.root import TRAIN, Change, PartitionMeta, SourceMeta
from mlindex.index.tree import TreeWriter
from mlindex.storage import Location

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For the tests' server and trees.

from tests.indexes import SCHEMA, commit, commit_next, numbered, write_blocks

ROWS, RUN_ROWS, BATCH, STEP = 10**9, 1024, 256, 1_000_000
REMOVED = (500, 10_000_000, 100_000_000)
LATER_STEPS = 4000


def partition(folder: Location, rows: int) -> PartitionMeta:
    full, rest = divmod(rows, RUN_ROWS)
    block, last = write_blocks(folder, [numbered(0, RUN_ROWS, "a"), numbered(0, rest or 1, "a")])
    tree = TreeWriter(folder)
    tree.add([block] * full + [last] * (rest > 0))
    return PartitionMeta(None, tree.finish(), RUN_ROWS, rows * 21, rows * 5, f"{rows:032x}")


def updated(index: Index, count: int) -> Index:
    """Without `count` rows: one at a random place in each of as many equal stretches."""
    (source,) = index.root.sources
    drops, random, gap = DropsWriter(index.folder, ROWS), np.random.default_rng(0), ROWS // count
    for first in range(0, count, 1_000_000):
        stretches = np.arange(first, min(count, first + 1_000_000))
        drops.add(stretches * gap + random.integers(0, gap, len(stretches)))
    change = Change(source.name, TRAIN, None, source.partitions[0].fingerprint, drops.finish())
    source = replace(source, partitions=(partition(index.folder, ROWS - count),))
    return commit_next(index, [source], [change])


def one_round(url: str, state: str) -> None:
    """Print seconds to the first batch, CPU seconds for that, and CPU for each later record."""
    from mlindex import MultiLevelBatchSampler

    Index.open(url)  # It imports the store's client, which is not what is measured.
    began, cpu = time.perf_counter(), time.process_time()
    sampler = MultiLevelBatchSampler(url, BATCH)
    sampler.load_state_dict(json.loads(state))
    batches = iter(sampler)
    next(batches)
    first, after_first = time.perf_counter() - began, time.process_time()
    records = sum(map(len, islice(batches, LATER_STEPS)))
    print(json.dumps([first, after_first - cpu, (time.process_time() - after_first) / records]))


def report(name: str, folder: Path, state: str, rounds: int) -> None:
    from tests.servers import http_server

    with http_server(folder) as server:
        for store, url in (("disk", str(folder)), ("HTTP", server.url)):
            command = [sys.executable, __file__, "--round", url, state]
            results = [json.loads(subprocess.check_output(command)) for _ in range(rounds)]
            first, cpu, later = map(statistics.median, zip(*results, strict=True))
            print(
                f"{name:>22}, {store}: first batch in {first:.2f} s ({cpu:.2f} s of CPU), "
                f"then {later * 1e9:,.0f} ns of CPU a record",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--round", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    sys.modules["torch"] = None  # type: ignore[assignment]  # Its import takes seconds.
    if args.round:
        return one_round(*args.round)
    from mlindex import MultiLevelBatchSampler

    for count in REMOVED:
        with tempfile.TemporaryDirectory() as work:
            folder = Location.of(work)
            index = commit(folder, [SourceMeta("a", SCHEMA, (partition(folder, ROWS),))])
            sampler = MultiLevelBatchSampler(index, BATCH)
            sampler.seek(STEP)
            state = json.dumps(sampler.state_dict())
            if count == REMOVED[0]:
                report("no update", Path(work), state, args.rounds)
            updated(index, count)
            report(f"{count:,} removed", Path(work), state, args.rounds)
    return None


if __name__ == "__main__":
    main()
