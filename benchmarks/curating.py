"""Measure deriving, updating and a large join.

    python benchmarks/curating.py WORK_FOLDER deriving [--rows 10000000]
    python benchmarks/curating.py WORK_FOLDER join [--rows 100000000]

Each command runs in a process of its own. CPU and memory are summed over it and its workers. The
join of 100 million rows needs about 15 GB of disk, and everything is removed afterwards.
"""

import argparse
import contextlib
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlindex import Index

FILE_ROWS = 1_000_000
WORDS = pa.array([f"{np.base_repr(n * 7919, 36).lower()}" for n in range(1, 5001)])


def joined(*parts: object) -> pa.Array:
    texts = [pa.array(p).cast(pa.string()) if isinstance(p, np.ndarray) else p for p in parts]
    return pc.binary_join_element_wise(*texts, "")


def pictures(ids: np.ndarray) -> pa.Table:
    """Records like those of an image and text data set, of about 130 bytes."""
    random = np.random.default_rng(int(ids[0]))
    words = [WORDS.take(random.zipf(1.3, len(ids)) % len(WORDS)) for _ in range(12)]
    return pa.table(
        {
            "id": ids,
            "url": joined("https://example.org/", random.integers(1 << 60, size=len(ids)), ".jpg"),
            "caption": pc.binary_join_element_wise(*words, " "),
            "width": random.integers(64, 2048, len(ids)),
            "height": random.integers(64, 2048, len(ids)),
            "score": random.random(len(ids), np.float32),
        }
    )


def write(folder: Path, rows: int, make: Callable[[np.ndarray], pa.Table]) -> Path:
    folder.mkdir()
    for start in range(0, rows, FILE_ROWS):
        table = make(np.arange(start, min(rows, start + FILE_ROWS)))
        pq.write_table(table, folder / f"{start:012}.parquet", row_group_size=250_000)
    return folder


def measure(title: str, *words: object) -> None:
    before, start, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-m", "mlindex", *map(str, words), "-q"])
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(one.memory_info().rss for one in tree))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    seconds, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{title:<40}{seconds:8.1f} s{cpu:8.1f} s of CPU{peak / 1e6:8,.0f} MB", flush=True)


def deriving(work: Path, rows: int) -> None:
    inputs, index, other = write(work / "in", rows, pictures), work / "index", work / "other"
    takedown = work / "takedown.txt"
    takedown.write_text("".join(f"{n}\n" for n in range(0, rows, rows // 500)))
    stages = {"": [], ", renamed": ["--rename", "url=path"], ", filtered": ["--where", "score>0.3"]}
    stages[", without 500 keys"] = ["--exclude", f"id={takedown}"]
    for name, flags in stages.items():
        measure(
            f"build from Parquet{name}", "build", inputs, "-o", other if flags else index, *flags
        )
        shutil.rmtree(other, ignore_errors=True)
        measure(f"derive{name}", "build", index, "-o", other, *flags)
        shutil.rmtree(other)
        if flags:
            measure(f"update{name}", "update", shutil.copytree(index, other), *flags)
            shutil.rmtree(other)


def join(work: Path, rows: int) -> None:
    """Both sides have text keys, in unrelated orders. One record in ten has no match."""

    def records(ids: np.ndarray) -> pa.Table:
        return pa.table({"path": joined("images/", ids, ".jpg"), "id": ids})

    def scores(places: np.ndarray) -> pa.Table:
        ids = places * 7_654_321 % rows + rows // 10  # A permutation, as the factor is coprime.
        return pa.table({"path": joined("images/", ids, ".jpg"), "score": ids / 2})

    ours, theirs = write(work / "ours", rows, records), write(work / "theirs", rows, scores)
    words = ["build", ours, "--join", theirs, "--on", "path", "-o", work / "index"]
    measure(f"join {rows:,} by {rows:,}", *words)
    index = Index.open(work / "index")
    picks = np.random.default_rng(0).integers(rows, size=1000).tolist()
    expected = [(n, n / 2 if n >= rows // 10 else None) for n in picks]
    assert len(index) == rows
    assert [(record["id"], record["score"]) for record in index.take(picks)] == expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", choices=["deriving", "join"])
    parser.add_argument("--rows", type=int)
    args = parser.parse_args()
    run, rows = (deriving, 10_000_000) if args.case == "deriving" else (join, 100_000_000)
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as work:
        run(Path(work), args.rows or rows)


if __name__ == "__main__":
    main()
