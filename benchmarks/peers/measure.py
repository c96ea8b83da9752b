"""The clocks round a contender. Each function runs in a fresh process, and checks what it gets."""

import contextlib
import itertools
import pickle
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pictures
import psutil
import records
from contender import STRETCHES, Contender, expect

Figures = dict[str, float]

WARM_UP = 0.25  # Of the measured time.
SAMPLED_BATCHES = 8
STEP_SECONDS = 0.050


def children_cpu_seconds() -> float:
    """Of the processes under this one that are still running, with those that they waited for."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def cpu_seconds() -> float:
    """Of this process and all that it started, running or ended. Servers are not among them."""
    return sum(psutil.Process().cpu_times()[:4]) + children_cpu_seconds()


def status_mb(name: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{name}:")[2].split()[0]) * 1024 / 1e6


def workers_mb() -> float:
    """What child processes hold that they share with nobody."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_full_info().uss
    return total / 1e6


def window(
    contender: Contender,
    url: str,
    size: int,
    seconds: float,
    count: Callable[[Any], int],
    stretches: Callable[[Any], list[int]],
) -> Figures:
    """The rate of an endless reader, once it has used up what it read before its first batch.

    `count` gives a batch's records or tokens. `stretches` checks it and says where its rows lie.
    """
    contender.load()
    resident, opened = status_mb("VmRSS"), time.perf_counter()
    batches = contender.open(url, size)
    first = next(batches)
    first_batch = time.perf_counter() - opened
    expect(len(stretches(first)) == size, f"The first batch does not have {size} rows.")

    def draw(seconds: float) -> tuple[int, float]:
        began, drawn = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            drawn += count(next(batches))
        return drawn, elapsed

    warming, _ = draw(seconds * WARM_UP)
    cpu = cpu_seconds()
    drawn, elapsed = draw(seconds)
    cpu = cpu_seconds() - cpu
    memory = status_mb("VmHWM") - resident + workers_mb()
    sample = [stretches(batch) for batch in itertools.islice(batches, SAMPLED_BATCHES)]
    expect(max(map(len, sample)) == size, f"Later batches do not have {size} rows.")
    return {
        "rate": drawn / elapsed,
        "cpu_rate": drawn / cpu,
        "first_batch_seconds": first_batch,
        "memory_mb": memory,
        "spread": statistics.mean(len(set(each)) for each in sample),
        "drawn": count(first) * (1 + SAMPLED_BATCHES) + warming + drawn,
    }


def wait(contender: Contender, url: str, size: int, seconds: float) -> Figures:
    """The time that a loop with a step of 50 ms spends in `next()`."""
    contender.load()
    batches, waits = contender.open(url, size), []
    expect(len(records.stretches(next(batches))) == size, f"A batch does not have {size} rows.")
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        time.sleep(STEP_SECONDS)
        began = time.perf_counter()
        batch = next(batches)
        waits.append((time.perf_counter() - began) * 1000)
        del batch  # Freeing it is no part of the wait.
    median, p99 = np.percentile(waits, [50, 99])
    return {"median_ms": median, "p99_ms": p99}


def coverage(contender: Contender, url: str, size: int, total: int) -> Figures:
    """The share of the records that as many draws reach."""
    paths: list[str] = []
    batches = contender.open(url, size)
    while len(paths) < total:
        paths += records.paths_of(next(batches))
    return {"coverage": len(set(paths[:total])) / total}


def epoch(contender: Contender, url: str, total: int, checkpoint: Path | None = None) -> Figures:
    """One whole epoch of pictures, from the opening on, so that no read goes uncounted.

    The state in the middle goes to `checkpoint`, with the labels of the batch after it.
    """
    contender.load()
    middle, state = total // pictures.BATCH // 2, None
    cpu, opened = cpu_seconds(), time.perf_counter()
    loader = contender.open(url)
    labels, times, quarters = [], [], []
    for batch in loader:
        times.append(time.perf_counter() - opened)
        labels.append(pictures.labels_of(batch))
        if len(labels) in (middle // 2, middle // 2 + middle):
            quarters.append(cpu_seconds())
        if checkpoint and len(labels) == middle:
            state = pictures.state_of(loader, middle)
    cpu = cpu_seconds() - cpu
    came = list(itertools.chain.from_iterable(labels))
    expect(
        sorted(came) == list(range(total)),
        f"An epoch of {total:,} pictures gave {len(came):,}, of which {len(set(came)):,} differ.",
    )
    expect(came != sorted(came), "The pictures were not shuffled.")
    if checkpoint:
        checkpoint.write_bytes(pickle.dumps((state, labels[middle])))
    spreads = (len({label * STRETCHES // total for label in each}) for each in labels)
    return {
        "rate": total / times[-1],
        "cpu_rate": total / cpu,
        "middle_cpu_rate": middle * pictures.BATCH / (quarters[1] - quarters[0]),
        "first_batch_seconds": times[0],
        "spread": statistics.mean(spreads),
    }


def resume(contender: Contender, url: str, checkpoint: Path) -> Figures:
    """The time from `epoch`'s state to a batch, and whether that is the batch that was due."""
    contender.load()
    state, due = pickle.loads(checkpoint.read_bytes())
    opened = time.perf_counter()
    batches = iter(contender.open(url, state))
    batch = next(batches)
    seconds = time.perf_counter() - opened
    return {"resume_seconds": seconds, "resumes_exactly": float(pictures.labels_of(batch) == due)}
