"""One measurement, in a fresh process of the contender's environment.

python measure.py NAME ARGUMENTS_AS_JSON RESULT_FILE
"""

import importlib
import itertools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import workload
from readers import READERS, Batches
from writers import WRITERS

STEP_SECONDS = 0.050
SAMPLED_BATCHES = 8


def status_mb(name: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{name}:")[2].split()[0]) * 1024 / 1e6


def workers_mb() -> float:
    """What child processes hold that they share with nobody."""
    children = psutil.Process().children(recursive=True)
    return sum(child.memory_full_info().uss for child in children) / 1e6


def started(reader: str, url: str, size: int, options: dict[str, Any]) -> Batches:
    """The batches after the first one, which is checked."""
    batches = READERS[reader].batches(url, size, **options)
    paths = workload.paths_of(next(batches))
    if len(paths) != size or not all(path.endswith(".jpg") for path in paths):
        raise ValueError(f"{reader} gave {len(paths)} records, not {size}, or wrong ones")
    return batches


def rate(reader: str, url: str, size: int, seconds: float, **options: Any) -> dict[str, float]:
    READERS[reader].load(url)
    resident, private, opened = status_mb("VmRSS"), status_mb("RssAnon"), time.perf_counter()
    batches = started(reader, url, size, options)
    began, records = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        records += len(next(batches))
    workers = workers_mb()
    sample = itertools.islice(batches, SAMPLED_BATCHES)
    return {
        "drawn": records + size * (1 + SAMPLED_BATCHES),
        "records_per_second": records / elapsed,
        "first_batch_seconds": began - opened,
        "memory_mb": status_mb("VmHWM") - resident + workers,
        "private_mb": status_mb("RssAnon") - private + workers,
        "folders_per_batch": statistics.mean(map(workload.folders_in, sample)),
    }


def wait(reader: str, url: str, size: int, seconds: float) -> dict[str, float]:
    READERS[reader].load(url)
    batches, waits = started(reader, url, size, {}), []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        time.sleep(STEP_SECONDS)
        began = time.perf_counter()
        batch = next(batches)
        waits.append((time.perf_counter() - began) * 1000)
        del batch  # Freeing it is no part of the wait.
    median, p99 = np.percentile(waits, [50, 99])
    return {"batches": len(waits), "median_ms": median, "p99_ms": p99, "longest_ms": max(waits)}


def coverage(reader: str, url: str, size: int, records: int) -> dict[str, float]:
    """The share of the records that as many draws reach."""
    paths: list[str] = []
    batches = READERS[reader].batches(url, size)
    while len(paths) < records:
        paths += workload.paths_of(next(batches))
    return {"coverage": len(set(paths[:records])) / records}


def write(writer: str, csv: str, folder: str, records: int, **options: Any) -> dict[str, float]:
    for module in WRITERS[writer].imports:
        importlib.import_module(module)
    began = time.perf_counter()
    records = WRITERS[writer].write(Path(csv), Path(folder), **options) or records
    return {
        "records": records,
        "records_per_second": records / (time.perf_counter() - began),
        "memory_mb": status_mb("VmHWM") + workers_mb(),
    }


if __name__ == "__main__":
    name, arguments, result = sys.argv[1:]
    measure = {function.__name__: function for function in (rate, wait, coverage, write)}[name]
    Path(result).write_text(json.dumps(measure(**json.loads(arguments))))
