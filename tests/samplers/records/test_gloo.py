"""Two real processes, joined by gloo on loopback. Each runs this file as a script."""

import itertools
import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mlindex

pytestmark = pytest.mark.frameworks

DATA = range(11)


def resumed_from_rank_0(make):
    """Two items, and then the rest from a new sampler that has loaded rank 0's state."""
    sampler, resumed = make(), make()
    drawn = list(itertools.islice(sampler, 2))
    state = [sampler.state_dict()]
    dist.broadcast_object_list(state, src=0)
    resumed.load_state_dict(state[0])
    return drawn + list(resumed)


def padded_mean():
    sampler = mlindex.EvalDistributedSampler(DATA, padding=True)
    squares = [index**2 for index in sampler][: sampler.num_valid]
    totals = torch.tensor([sum(squares), len(squares)], dtype=torch.float64)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def global_batch_sizes():
    """A rank that skipped an empty batch would leave the other waiting here."""
    sampler = mlindex.DistributedUniformWithReplacementSampler(
        total_size=len(DATA), sample_rate=0.1, steps=40, generator=torch.Generator().manual_seed(0)
    )
    for batch in sampler:
        size = torch.tensor(len(batch))
        dist.all_reduce(size)
        yield len(batch), size.item()


def run_rank(rank, folder):
    store, timeout = (folder / "store").as_uri(), timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    result = {
        "torch": list(torch.utils.data.DistributedSampler(DATA)),
        "ours": resumed_from_rank_0(lambda: mlindex.DistributedSampler(DATA)),
        "folds": resumed_from_rank_0(lambda: mlindex.MultiFoldDistributedSampler(DATA, 2)),
        "eval": resumed_from_rank_0(lambda: mlindex.EvalDistributedSampler(DATA)),
        "loop": list(itertools.islice(mlindex.LoopSampler(size=10), 5)),
        "mean": padded_mean(),
        "poisson": list(global_batch_sizes()),
    }
    dist.destroy_process_group()
    (folder / f"{rank}.json").write_text(json.dumps(result))


def test_two_processes_find_their_ranks_share_the_data_and_resume(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, __file__, r, tmp_path], env=env) for r in "01"]
    try:
        assert [process.wait(240) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    a, b = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert a["ours"] == a["torch"] != b["torch"] == b["ours"]
    assert sorted(a["folds"] + b["folds"]) == sorted([*DATA, *DATA])
    assert a["eval"] + b["eval"] == list(DATA)
    assert sorted(a["loop"] + b["loop"]) == list(range(10))
    assert a["mean"] == b["mean"] == sum(index**2 for index in DATA) / len(DATA)
    steps = [(x, y, total) for (x, total), (y, _) in zip(a["poisson"], b["poisson"], strict=True)]
    assert len(steps) == 40
    assert all(x + y == total for x, y, total in steps)
    assert any(x == 0 < y for x, y, _ in steps)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
