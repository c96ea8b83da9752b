"""The check that ranks agree, on two processes."""

import json
import os
import subprocess
import sys

import pytest

from tests.indexes import write_index
from tests.servers import free_port

pytestmark = pytest.mark.slow


def outcomes(rank, folder):
    """What each set-up gives this rank. Rank 0 always asks first, so rank 1 is the one to know."""
    import numpy as np
    import torch.distributed as dist

    import mlindex as m
    from tests.sampling import take

    def mixed(index="index", **options):
        return m.MultiLevelBatchSamplerMultiSource(f"{folder}/{index}", 2, **options)

    def restored():
        sampler = mixed()
        sampler.seek(5 * rank)
        return sampler

    def mid_window():
        """Each rank's first item is at another place of a child."""
        sampler = m.MixtureOfSamplers([mixed(), m.LoopSampler()], [1, 1])
        sampler.seek(7)
        return sampler

    def looked_at(batches, move):
        if rank == 0:
            next(iter(batches))
        move(batches)
        return batches

    def resumed_alone():
        loader = m.Loader(mixed())
        next(iter(loader))
        if rank == 0:
            loader.load_state_dict(mixed().state_dict(step=9))
        return loader

    def peeked_at():
        loader = m.Loader(mixed())
        if rank == 0:
            loader.peek()
        return loader

    def other_epoch():
        loader = m.Loader(m.DistributedSampler(range(9)), range(9))
        loader.set_epoch(rank)
        return loader

    def poisson():
        generator = np.random.default_rng(rank)
        return m.DistributedUniformWithReplacementSampler(
            total_size=50, sample_rate=0.5, generator=generator
        )

    def trainer_pads(loader):
        loader.sampler.padding = True

    late = {0: {"a": 1}, 9000: {"a": 1, "b": 1 + rank}}
    setups = {
        "same": lambda: m.Loader(mixed()),
        "seed": lambda: m.Loader(mixed(seed=42 + rank)),
        "opted out": lambda: m.Loader(mixed(seed=42 + rank), check_ranks=False),
        "no Loader": lambda: mixed(seed=42 + rank),
        "no Loader, opted out": lambda: mixed(seed=42 + rank, check_ranks=False),
        "folds": lambda: m.MultiFoldDistributedSampler(range(9), seed=rank),
        "folds, opted out": lambda: m.MultiFoldDistributedSampler(
            range(9), seed=rank, check_ranks=False
        ),
        "eval": lambda: m.EvalDistributedSampler(range(9 + rank)),
        "loop": lambda: m.LoopSampler({"SEED": rank}),
        "secret shares": lambda: m.DistributedUniformWithReplacementSampler(
            total_size=50, sample_rate=0.5, shuffle_seed=rank
        ),
        "mixture": lambda: m.MixtureOfSamplers(["a", "b"], [1, 1], seed=rank),
        "mixture in mid-window": mid_window,
        "a look, then a resume": lambda: looked_at(mixed(), lambda sampler: sampler.seek(9)),
        "a look, then an epoch": lambda: looked_at(
            m.Loader(mixed(endless=False)), lambda loader: loader.set_epoch(1)
        ),
        "a look, then a Loader's resume": lambda: looked_at(
            m.Loader(mixed()), lambda loader: loader.load_state_dict(mixed().state_dict(step=9))
        ),
        "a look, then padding": lambda: looked_at(
            m.Loader(m.DistributedSampler(range(9)), range(9)), trainer_pads
        ),
        "all look, and one resumes": resumed_alone,
        "epoch": other_epoch,
        "a look, and no resume": lambda: looked_at(m.Loader(mixed()), lambda _: None),
        "a peek": peeked_at,
        "index": lambda: m.Loader(mixed(["index", "other"][rank])),
        "shares": lambda: m.Loader(mixed(probabilities=late)),
        "step": lambda: m.Loader(restored()),
        "rank": lambda: m.Loader(mixed(rank=0, num_replicas=2)),
        "child": lambda: m.Loader(m.MixtureOfSamplers([mixed(seed=rank)], [1])),
        "positions": lambda: m.Loader(m.DistributedSampler(range(9), seed=rank), range(9)),
        "uneven shares": lambda: m.Loader(m.EvalDistributedSampler(range(9)), range(9)),
        "own generators": lambda: m.Loader(poisson(), range(50)),
        "unsharded": lambda: m.Loader(mixed(seed=rank, num_replicas=1)),
    }
    dist.init_process_group("gloo", rank=rank, world_size=2)
    found = {}
    if rank == 0:  # A look on one rank alone must neither hang nor confuse what follows.
        next(iter(m.Loader(mixed(seed=1))))
    for name, make in setups.items():
        for turn in range(2):
            try:
                found[name] = found.get(name) or (turn == rank and not take(make(), 2))
            except m.ArgumentError as error:
                found[name] = str(error)
            dist.barrier()
    dist.destroy_process_group()
    return found


def test_ranks_that_disagree_are_told_on_what(tmp_path):
    write_index(tmp_path / "index", {"a": 40, "b": 20})
    write_index(tmp_path / "other", {"a": 41, "b": 20})
    group = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", __name__, tmp_path]
    ranks = [
        subprocess.Popen([*command, rank], env=os.environ | group, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    first, second = (json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks)
    assert not any(first.values())
    causes = {
        "seed": "Ranks 1 and 0 disagree on the sampler's seed: 43 and 42.",
        "no Loader": "seed: 43 and 42.",
        "folds": "seed: 1 and 0",
        "eval": "dataset_length: 10 and 9",
        "loop": "seed: 1 and 0",
        "secret shares": "shuffle_seed: 1 and 0",
        "mixture": "seed: 1 and 0",
        "index": "sampler's index.",
        "shares": "sampler's shares",
        "step": "sampler's step: 5 and 0",
        "all look, and one resumes": "sampler's step: 1 and 9",
        "epoch": "sampler's step: 5 and 0",
        "a look, and no resume": "use loader.peek()",
        "rank": "both draw the records of rank 0",
        "child": "samplers[0] seed: 1 and 0",
        "positions": "seed: 1 and 0",
    }
    assert {name for name, error in second.items() if error} == causes.keys()
    assert [name for name, cause in causes.items() if cause not in second[name]] == []


def test_a_back_end_without_a_store_is_left_unchecked():
    code = (
        "import mlindex, torch.distributed as dist;"
        "from torch.testing._internal.distributed.fake_pg import FakeStore;"
        "dist.init_process_group('fake', rank=1, world_size=4, store=FakeStore());"
        "print(list(mlindex.EvalDistributedSampler(range(8))))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[2, 3]\n"


if __name__ == "__main__":
    print(json.dumps(outcomes(int(sys.argv[2]), sys.argv[1])))
