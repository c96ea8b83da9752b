"""What long curricula and many live changes of shares cost, at a size and at ten times that.

    python benchmarks/growth_curriculum.py

Times are CPU seconds of this process, so other work on the machine hardly moves them.
"""

import argparse
import json
import random
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from mlindex import Index, MultiLevelBatchSamplerMultiSource, build_index

T = TypeVar("T")
STAGE_STEPS = 100


def timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def random_shares(index: Index, count: int) -> list[dict[str, float]]:
    generator = random.Random(0)
    return [{name: generator.random() for name in index.sources} for _ in range(count)]


def curriculum(index: Index, stages: int) -> dict[str, Any]:
    shares = {n * STAGE_STEPS: stage for n, stage in enumerate(random_shares(index, stages))}
    make = partial(MultiLevelBatchSamplerMultiSource, index, 8, probabilities=shares)
    sampler, constructing = timed(make)
    saving = [timed(partial(sampler.state_dict, start + 1))[1] for start in shares]
    return {"construct_s": constructing, **saved_and_loaded(sampler, make, stages, saving)}


def live(index: Index, changes: int) -> dict[str, Any]:
    make = partial(MultiLevelBatchSamplerMultiSource, index, 8)
    sampler, changing, saving = make(), [], []
    for number, shares in enumerate(random_shares(index, changes)):
        sampler.seek(number * STAGE_STEPS)
        changing.append(timed(partial(sampler.set_probabilities, shares))[1])
        saving.append(timed(sampler.state_dict)[1])
    return {"change_ms": late_ms(changing), **saved_and_loaded(sampler, make, changes, saving)}


def saved_and_loaded(
    sampler: Any, make: Callable[[], Any], stages: int, saving: list[float]
) -> dict[str, Any]:
    sampler.seek(stages * STAGE_STEPS - 1)
    text, resumed = json.dumps(sampler.state_dict()), make()
    _, again = timed(sampler.state_dict)
    _, loading = timed(lambda: resumed.load_state_dict(json.loads(text)))
    assert next(iter(resumed)) == next(iter(sampler))
    return {
        "save_in_new_stage_ms": late_ms(saving),
        "save_again_ms": again * 1000,
        "load_s": loading,
        "state_mb": len(text) / 1e6,
    }


def late_ms(seconds: list[float]) -> float:
    """The mean of the last five, when the history is longest."""
    return sum(seconds[-5:]) / 5 * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, default=100)
    parser.add_argument("--stages", type=int, nargs="+", default=[100, 1000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        records = [{"id": number} for number in range(1000)]
        index = build_index({f"source-{n}": records for n in range(args.sources)}, folder)
        for case in (curriculum, live):
            for stages in args.stages:
                figures = {name: round(value, 3) for name, value in case(index, stages).items()}
                print(json.dumps({"case": case.__name__, "stages": stages} | figures), flush=True)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")


if __name__ == "__main__":
    main()
