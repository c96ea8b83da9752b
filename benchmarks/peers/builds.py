"""Builds as whole commands, from the start of the interpreter to its end."""

import contextlib
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pyarrow.parquet
import records
from contender import Contender, Stored, expect

OUTPUT = "built"
POLL_SECONDS = 0.05
DUCKDB = """
import sys, duckdb
connection = duckdb.connect(config={"autoinstall_known_extensions": False})
connection.execute(sys.argv[1], sys.argv[2:])
"""


def mlindex_command(file: Path, flags: tuple[str, ...]) -> list[str]:
    return [sys.executable, "-m", "mlindex", "build", str(file), "-o", OUTPUT, *flags]


def duckdb_command(file: Path, query: str) -> list[str]:
    statement = f"copy ({query}) to '{OUTPUT}' (format parquet, compression zstd)"
    return [sys.executable, "-c", DUCKDB, statement, str(file)]


def tree_mb(process: psutil.Process) -> float:
    """Pages that several of the processes share count for each of them."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_info().rss
    return total / 1e6


def head_and_count(output: Path) -> tuple[pyarrow.RecordBatch, int]:
    from mlindex import Index

    if output.is_file():
        file = pyarrow.parquet.ParquetFile(output)
        return next(file.iter_batches(records.BATCH)), file.metadata.num_rows
    index = Index.open(output)
    return pyarrow.RecordBatch.from_pylist([index[n] for n in range(records.BATCH)]), len(index)


def build(contender: Contender, file: Path, total: int, shuffled: bool) -> dict[str, float]:
    """Run a contender's command in the working directory, and check what it wrote."""
    peaks, ended = [0.0], threading.Event()

    def watch() -> None:
        while not ended.wait(POLL_SECONDS):
            peaks.append(tree_mb(process))

    began = time.perf_counter()
    process = psutil.Popen(contender.open(file))
    watcher = threading.Thread(target=watch)
    watcher.start()
    status = process.wait()
    seconds = time.perf_counter() - began
    ended.set()
    watcher.join()
    if status:
        raise subprocess.CalledProcessError(status, process.args)

    output = Path(OUTPUT)
    head, written = head_and_count(output)
    expect(written == total, f"It wrote {written:,} of {total:,} records.")
    order = records.stretches(head)
    expect((order != sorted(order)) == shuffled, "The records are in the wrong order.")
    size = sum(path.stat().st_size for path in [output, *output.rglob("*")] if path.is_file())
    return {
        "rate": total / seconds,
        "seconds": seconds,
        "memory_mb": max(peaks),
        "stored_bytes": size / total,
    }


def pair(data: Stored, query: str, *flags: str) -> dict[str, Contender]:
    ours = " ".join(["mlindex build FILE -o INDEX", *flags])
    theirs = f"`copy ({query}) to FILE (format parquet, compression zstd)`, from Python"
    return {
        "mlindex": Contender("mlindex", f"`{ours}`", data, partial(mlindex_command, flags=flags)),
        "duckdb": Contender("DuckDB", theirs, data, partial(duckdb_command, query=query)),
    }


SHUFFLED = {
    "csv": pair(records.CSV, "from read_csv(?) order by random()"),
    "jsonl": pair(records.JSONL, "from read_json(?) order by random()"),
    "parquet": pair(records.PARQUET, "from read_parquet(?) order by random()"),
}
IN_ORDER = {
    "csv": pair(records.CSV, "from read_csv(?)", "--no-shuffle"),
    "jsonl": pair(records.JSONL, "from read_json(?)", "--no-shuffle"),
}
