"""Time and memory of the position and Poisson samplers, beside torch's and Opacus's.

    python benchmarks/position_samplers.py

Each case runs in a new process, after its imports. Time is CPU time, and memory is the growth of
the peak resident size. It needs torch and opacus, about a minute, and 1.5 GB of memory.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

from opacus.utils.uniform_sampler import UniformWithReplacementSampler as OpacusSampler
from torch.utils.data import DistributedSampler as TorchSampler

from mlindex import (
    DistributedSampler,
    DistributedUniformWithReplacementSampler,
    MultiFoldDistributedSampler,
    UniformWithReplacementSampler,
)

Make = Callable[[], Iterable[object]]


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(make: Make, items: int) -> tuple[float, float]:
    memory, start = peak_megabytes(), time.process_time()
    for _ in islice(make(), items):
        pass
    return time.process_time() - start, peak_megabytes() - memory


def report(label: str, make: Make, items: int, *, per: int = 1) -> None:
    # A forked process starts with its peak at the present size, and with the imports done.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        seconds, megabytes = pool.submit(measure, make, items).result()
    print(f"  {label:<44}{seconds / per * 1e3:>12,.3f} ms{megabytes:>9,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--torch-size", type=float, default=2e7, help="items for torch's order (1e8 needs 6 GB)"
    )
    size = int(parser.parse_args().torch_size)
    small, vast, ranks = range(size), range(5 * 10**9), {"num_replicas": 8, "rank": 0}

    print("The first 1,000 indices, on one rank of 8")
    report(f"torch, {size:.0e} items", partial(TorchSampler, small, **ranks), 1000)
    report(f"mlindex, {size:.0e} items", partial(DistributedSampler, small, **ranks), 1000)
    lazy = partial(DistributedSampler, vast, lazy=True, **ranks)
    report("mlindex, lazy=True, 5e9 items", lazy, 1000)
    folds = partial(MultiFoldDistributedSampler, vast, 4, **ranks)
    report("mlindex, 4 folds, 5e9 items", folds, 1000)
    print("The first 1,000,000 indices")
    report("mlindex, lazy=True, 5e9 items", lazy, 10**6)

    print("One Poisson step, of 1,000 items on average")
    ours = UniformWithReplacementSampler
    for label, sampler, items, rate, steps in [
        ("Opacus", OpacusSampler, 10**8, 1e-5, 5),
        ("mlindex", ours, 10**8, 1e-5, 2000),
        ("mlindex", ours, 10**10, 1e-7, 2000),
        ("mlindex", ours, 10**12, 1e-9, 2000),
    ]:
        make = partial(sampler, num_samples=items, sample_rate=rate)
        report(f"{label}, {items:.0e} items, rate {rate}", make, steps, per=steps)
    shared = DistributedUniformWithReplacementSampler
    make = partial(shared, total_size=10**10, sample_rate=8e-7, **ranks)
    report("mlindex, one rank of 8, 1e10 items", make, 500, per=500)


if __name__ == "__main__":
    main()
