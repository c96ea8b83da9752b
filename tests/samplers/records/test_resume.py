"""One resume test for every sampler that mlindex exports."""

import inspect
import sys

import numpy as np
import pytest

import mlindex as m
from tests.indexes import write_index
from tests.sampling import take, through_json

DATA = range(11)
PLACE = {"rank": 1, "num_replicas": 2}
ENDLESS_STEPS = 8  # What stands for an epoch where there is none.


def multi_source(index, **options):
    return m.MultiLevelBatchSamplerMultiSource(index, 2, **PLACE, **options)


def mixture(index, **options):
    children = [multi_source(index, endless=False), m.DistributedSampler(DATA, **PLACE)]
    return m.MixtureOfSamplers(children, [1, 2], **PLACE, **options)


def by_resolution(index):
    config = {"DATA_FILE": f"{index.url}/sizes.txt", "FIELDS": ["path", "width", "height"]}
    return m.ResolutionBatchSampler(config | {"BATCH_SIZE": 2})


MAKERS = {
    "endless": lambda index: m.MultiLevelBatchSampler(index, 2, **PLACE),
    "epochs": lambda index: m.MultiLevelBatchSampler(index, 2, endless=False, **PLACE),
    "drop_last": lambda index: multi_source(index, endless=False, drop_last=True),
    "row_order": lambda index: multi_source(index, endless=False, shuffle=False, padding=True),
    "curriculum": lambda index: multi_source(index, probabilities={0: {"a": 1}, 9: {"b": 1}}),
    "mix_rank": lambda index: multi_source(index, mix="rank"),
    "mix_record": lambda index: multi_source(index, mix="record"),
    "mixture": mixture,
    "mixture_in_order": lambda index: mixture(index, keep_order=True),
    "resolution": by_resolution,
    "distributed": lambda _: m.DistributedSampler(DATA, **PLACE),
    "multi_fold": lambda _: m.MultiFoldDistributedSampler(DATA, 2, **PLACE),
    "eval": lambda _: m.EvalDistributedSampler(DATA, **PLACE),
    "loop": lambda _: m.LoopSampler(size=11, **PLACE),
    "default": lambda _: m.TorchDefault(DATA, shuffle=True, seed=3),
    "poisson": lambda _: m.UniformWithReplacementSampler(
        num_samples=50, sample_rate=0.2, generator=np.random.default_rng(0)
    ),
    "distributed_poisson": lambda _: m.DistributedUniformWithReplacementSampler(
        total_size=50, sample_rate=0.2, generator=np.random.default_rng(0), **PLACE
    ),
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    (folder / "sizes.txt").write_text("".join(f"{n}.png,{512 << n % 2},768\n" for n in range(9)))
    return write_index(folder, {"a": 17, "b": 6}, run_rows=1)


def train(sampler, length, start, stop):
    """The items of steps `start` to `stop`, drawn as a training loop draws them."""
    items = []
    for epoch in range(start // length, -(-stop // length)):
        sampler.set_epoch(epoch)
        items += take(sampler, min(stop, (epoch + 1) * length) - start - len(items))
    return items


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_three_resumes_from_any_step_equal_the_unbroken_run(index, make):
    length = ENDLESS_STEPS if len(make(index)) == sys.maxsize else len(make(index))
    end = 3 * length
    unbroken = train(make(index), length, 0, end)
    assert len(unbroken) == end
    for first in range(end + 1):
        stops = [first, min(end, first + 1), min(end, first + length), end]
        sampler, items = make(index), []
        for stop in stops:
            items += train(sampler, length, len(items), stop)
            state = sampler.state_dict()
            assert state == through_json(state)
            sampler = make(index)
            sampler.load_state_dict(through_json(state))
            assert sampler.state_dict() == state
        assert items == unbroken


def test_no_exported_sampler_is_left_out(index):
    exported = [getattr(m, name) for name in m.__all__]
    samplers = {kind for kind in exported if inspect.isclass(kind) and hasattr(kind, "state_dict")}
    assert {type(make(index)) for make in MAKERS.values()} == samplers - {m.Loader}
