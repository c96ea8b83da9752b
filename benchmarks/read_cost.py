"""The CPU time of fetching a 100 KB file through RecordDataset, beside the plainest other way.

    python benchmarks/read_cost.py

It starts `minio`, which must be on the PATH, on loopback. The time is that of this process, in all
its threads, so the server's is left out. Each figure is the median of interleaved rounds.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import s3fs

from mlindex import RecordDataset

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import servers

FILES = 256

Reader = Callable[[list[str]], list[bytes]]


def through(dataset: RecordDataset) -> Reader:
    def read(paths: list[str]) -> list[bytes]:
        return [item["__bytes__"] for item in dataset.__getitems__([{"path": p} for p in paths])]

    return read


def plainly(paths: list[str]) -> list[bytes]:
    contents = []
    for path in paths:
        with open(path, "rb") as file:
            contents.append(file.read())
    return contents


def compare(
    readers: Mapping[str, Reader], files: Mapping[str, bytes], batch: int, rounds: int
) -> None:
    """Print each reader's time for a file, and its ratio to the first's."""
    paths = list(files)
    batches = [paths[start : start + batch] for start in range(0, len(paths), batch)]
    times: dict[str, list[float]] = {name: [] for name in readers}
    for name, read in readers.items():
        if [data for some in batches for data in read(some)] != list(files.values()):
            sys.exit(f"{name} read the wrong bytes.")
    for _ in range(rounds):
        for name, read in readers.items():
            start = time.process_time()
            for some in batches:
                read(some)
            times[name].append((time.process_time() - start) / len(paths))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        ratio = seconds / next(iter(medians.values()))
        print(f"  {name:<36}{seconds * 1e6:>9,.1f} us{ratio:>7.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bytes", type=int, default=100_000, help="the size of a file")
    parser.add_argument("--batch", type=int, default=64, help="the files that are read at once")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    contents = [random.Random(n).randbytes(args.bytes) for n in range(FILES)]

    with tempfile.TemporaryDirectory() as folder:
        print("From a local disk, in the page cache")
        files = {f"{folder}/{n}.jpg": data for n, data in enumerate(contents)}
        for path, data in files.items():
            Path(path).write_bytes(data)
        readers = {"open().read()": plainly, "RecordDataset": through(RecordDataset(fetch="path"))}
        compare(readers, files, args.batch, 10 * args.rounds)

        print("From MinIO")
        with servers.minio(folder) as server:
            fs = s3fs.S3FileSystem(**server.options, config_kwargs={"max_pool_connections": 64})
            files = {f"{server.url}/{n}.jpg": data for n, data in enumerate(contents)}
            fs.pipe(files)
            dataset = RecordDataset(fetch="path", storage_options=server.options)
            readers = {
                # Its cheapest way: one GET for each file, all on its event loop. `cat` adds a HEAD.
                "s3fs, cat_ranges": lambda paths: fs.cat_ranges(paths, 0, None),
                "RecordDataset": through(dataset),
            }
            compare(readers, files, args.batch, args.rounds)


if __name__ == "__main__":
    main()
