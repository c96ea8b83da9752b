import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.accountants import RDPAccountant
from opacus.utils import uniform_sampler
from scipy import stats

from mlindex import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
    build_index,
)

SCRIPT = Path(__file__).parents[2] / "examples" / "train_opacus.py"

pytestmark = [
    pytest.mark.filterwarnings("ignore:Secure RNG turned off"),
    pytest.mark.filterwarnings("ignore:Full backward hook is firing"),
]


def generator():
    return torch.Generator().manual_seed(0)


def assert_same_distribution(ours, theirs):
    ours, theirs = list(ours), [np.asarray(batch, int) for batch in theirs]
    assert stats.ks_2samp(*([len(b) for b in batches] for batches in (ours, theirs))).pvalue > 1e-3
    hits = [np.bincount(np.concatenate(batches).astype(int)) for batches in (ours, theirs)]
    assert np.flatnonzero(hits[0]).tolist() == np.flatnonzero(hits[1]).tolist()
    assert stats.chi2_contingency([count[count > 0] for count in hits]).pvalue > 1e-3


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_batches_are_distributed_as_opacuss(rate):
    options = {"num_samples": 200, "sample_rate": rate, "steps": 3000}
    assert_same_distribution(
        UniformWithReplacementSampler(generator=generator(), **options),
        uniform_sampler.UniformWithReplacementSampler(generator=generator(), **options),
    )


def test_a_ranks_batches_are_distributed_as_opacuss(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 3)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    options = {"total_size": 601, "sample_rate": 0.1, "steps": 2000, "shuffle": False}
    assert_same_distribution(
        DistributedUniformWithReplacementSampler(
            generator=generator(), num_replicas=3, rank=1, **options
        ),
        uniform_sampler.DistributedUniformWithReplacementSampler(generator=generator(), **options),
    )


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    sizes = [(640, 480), (300, 500)] * 50
    records = [{"width": w, "height": h, "caption": f"{w} by {h}"} for w, h in sizes]
    return build_index(iter(records), tmp_path_factory.mktemp("private") / "index", workers=1)


def train(index, rate, steps, noise, secure=False):
    torch.manual_seed(0)
    sampler = UniformWithReplacementSampler(
        num_samples=len(index), sample_rate=rate, steps=steps, generator=generator()
    )
    engine = PrivacyEngine(accountant="rdp")
    if secure:  # torchcsprng has no build for this torch, so another generator takes its place.
        engine.secure_mode, engine.secure_rng = True, generator()
    model = runpy.run_path(str(SCRIPT))["train"](index, sampler, 2, noise, engine)
    return model, engine, sampler


@pytest.mark.parametrize("secure", [False, True])
def test_the_recipe_accounts_for_every_step_at_the_true_rate(index, secure):
    model, engine, sampler = train(index, 0.007, 20, 1.5, secure)
    assert engine.accountant.history == [(1.5, 0.007, 40)]
    assert all(weights.isfinite().all() for weights in model.parameters())
    assert sampler.step == 40
    sampler.seek(0)
    assert [] in list(sampler)


def test_the_recipe_learns(index):
    model, _, _ = train(index, 0.3, 20, 1.0)
    sizes = torch.tensor([[900, 400], [400, 900]]).log()
    assert model(sizes).softmax(1)[[0, 1], [1, 0]].min() > 0.9


def test_the_script_prints_the_true_epsilon(index, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train", index.url, "--steps", "5", "--sample-rate", "0.1"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    accountant = RDPAccountant()
    accountant.history = [(1.5, 0.1, 15)]
    expected = f"15 steps at rate 0.1: epsilon {accountant.get_epsilon(1e-5):.3f} "
    assert capsys.readouterr().out.startswith(expected)
