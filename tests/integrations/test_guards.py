"""A set-up that would lose or repeat records is refused with its fix, and no other is."""

import json
from pathlib import Path

import pytest

from mlindex import MultiLevelBatchSampler
from tests.indexes import write_index
from tests.integrations.launching import output_of
from tests.sampling import take

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

SHARDS_TWICE = {
    "prepared": "Leave the loader out of accelerator.prepare()",
    "prepared with workers": "Leave the loader out of accelerator.prepare()",
    "prepared mixture": "Leave the loader out of accelerator.prepare()",
    "prepared stream": "Leave the loader out of accelerator.prepare()",
    "dispatched": "Leave the loader out of accelerator.prepare()",
    "Lightning's default": "use_distributed_sampler=False",
    "Lightning's default, sized": "use_distributed_sampler=False",
}
RIGHT = ["plain", "prepared for one process", "Trainer", "Lightning"]


class Run:
    """The outcome of every set-up in setups.py on each of `processes` ranks."""

    def __init__(self, folder, processes):
        self.index, self.processes = write_index(folder / "index", {"a": 40}), processes
        script = Path(__file__).with_name("setups.py")
        output_of(script, folder, processes=processes if processes > 1 else None)
        self.ranks = [json.loads((folder / f"{n}.json").read_text()) for n in range(processes)]

    def __getitem__(self, setup):
        return [outcomes[setup] for outcomes in self.ranks]

    def batches(self, start, stop):
        ranks = range(self.processes)
        samplers = (
            MultiLevelBatchSampler(self.index, 2, n, num_replicas=len(ranks)) for n in ranks
        )
        return [[[r["id"] for r in batch] for batch in take(s, stop)[start:]] for s in samplers]

    def refuses(self, setup, fix):
        return all(isinstance(outcome, str) and fix in outcome for outcome in self[setup])


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("one"), 1)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("two"), 2)


@pytest.fixture(params=["one", "two"])
def run(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("setup", RIGHT)
def test_a_right_setup_draws_each_ranks_batches(run, setup):
    assert run[setup] == run.batches(0, 3)


@pytest.mark.parametrize(("setup", "fix"), SHARDS_TWICE.items(), ids=list(SHARDS_TWICE))
def test_a_second_sharding_is_refused_but_only_on_several_processes(one, two, setup, fix):
    assert two.refuses(setup, fix), two[setup]
    assert one[setup] == one.batches(0, 3)


@pytest.mark.parametrize(
    ("setup", "fix"),
    [
        ("Trainer's loader, our sampler", "return your own loader from get_train_dataloader"),
        ("Lightning's default, wrapped", "use_distributed_sampler=False"),
    ],
)
def test_so_is_that_of_a_sampler_of_single_items(one, two, setup, fix):
    assert two.refuses(setup, fix), two[setup]
    assert [set(batch) for batch in one[setup][0]] == [{0}] * 3


def test_accelerate_may_shard_a_sampler_that_does_not(one, two):
    [whole] = one.batches(0, 6)
    assert two["sharded by Accelerate alone"] == [whole[0::2], whole[1::2]]


def test_the_trainers_own_loader_is_refused_for_want_of_a_sampler(run):
    assert run.refuses("Trainer's loader", "return your own loader from get_train_dataloader")


def test_a_run_may_be_restored_or_replayed_but_not_both(run):
    assert run["restored"] == run["replayed"] == run.batches(2, 5)
    assert run["Trainer restored"] == run["Trainer replayed"] == run.batches(2, 3)
    assert run.refuses("restored and replayed", "Drop skip_first_batches()")
    assert run.refuses("Trainer restored and replayed", "ignore_data_skip=True")


def test_a_prepared_loader_may_not_move_a_restored_sampler_to_another_epoch(run):
    assert run.refuses("second epoch, prepared", "loader.set_epoch(1)")
    assert all(isinstance(batches, list) for batches in run["second epoch"])
    assert run["second epoch, prepared and set"] == run["second epoch"]
