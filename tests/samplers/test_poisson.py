import itertools
import json
import math
import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from mlindex import (
    ArgumentError,
    DistributedUniformWithReplacementSampler,
    StateError,
    UniformWithReplacementSampler,
)
from mlindex.samplers.poisson import subset

LEVEL = 1e-3


def seeded(size, rate, steps=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return UniformWithReplacementSampler(
        num_samples=size, sample_rate=rate, steps=steps, generator=generator
    )


def secret(**options):
    return UniformWithReplacementSampler(**{"num_samples": 2000, "sample_rate": 0.1} | options)


def ranks_of(count, size, rate, **options):
    return [
        DistributedUniformWithReplacementSampler(
            total_size=size,
            sample_rate=rate,
            generator=torch.Generator().manual_seed(0),
            num_replicas=count,
            rank=rank,
            **options,
        )
        for rank in range(count)
    ]


def assert_independent(batches, size, rate):
    """Every subset comes as often as a coin for each item would make it."""
    seen = Counter(tuple(sorted(batch)) for batch in batches)
    subsets = [s for n in range(size + 1) for s in itertools.combinations(range(size), n)]
    expected = [len(batches) * rate ** len(s) * (1 - rate) ** (size - len(s)) for s in subsets]
    assert seen.keys() <= set(subsets)
    assert stats.chisquare([seen[s] for s in subsets], expected).pvalue > LEVEL


@pytest.mark.parametrize("rate", [0.12, 0.125, 0.7])
def test_items_are_independent_at_the_rate(rate):
    assert_independent(list(seeded(3, rate, 8000)), 3, rate)


@pytest.mark.parametrize("rate", [0.12, 0.4])
def test_ranks_with_equal_generators_draw_one_poisson_batch_together(rate):
    samplers = ranks_of(2, 3, rate, steps=3000)
    assert_independent([a + b for a, b in zip(*samplers, strict=True)], 3, rate)


def test_steps_are_independent():
    batches = list(seeded(1, 0.12, 9000))
    triples = [[n for n in range(3) if batches[at + n]] for at in range(0, 9000, 3)]
    assert_independent(triples, 3, 0.12)


@pytest.mark.parametrize(
    ("size", "rate"), [(10**4, 0.1), (10**8, 1e-5), (10**10, 1e-7), (10**12, 1e-9), (2**62, 2**-52)]
)
def test_the_rate_holds_for_vast_datasets_and_tiny_rates(size, rate):
    batches = list(seeded(size, rate, 500))
    sizes, variance = np.array([len(batch) for batch in batches]), size * rate * (1 - rate)
    assert abs(sizes.mean() - size * rate) < 4 * math.sqrt(variance / 500)  # That is 0.6%.
    assert 0.78 < sizes.var() / variance < 1.25
    drawn = np.concatenate(batches)
    assert stats.chisquare(np.bincount(drawn // (size // 16), minlength=16)).pvalue > LEVEL
    assert stats.chisquare(np.bincount(drawn % 16, minlength=16)).pvalue > LEVEL
    assert all(batch == sorted(set(batch)) for batch in batches)


@pytest.mark.parametrize("rate", [1e-9, 1e-5, 1 / 93, 0.3])
def test_a_lone_item_is_chosen_by_the_rates_share_of_all_words(rate):
    def is_chosen(word):
        stream = itertools.chain([word], itertools.repeat(2**63))
        return len(subset(1, rate, lambda n: np.fromiter(stream, np.uint64, n))) == 1

    assert is_chosen(int(rate * (1 - 1e-10) * 2**64))
    assert not is_chosen(int(rate * (1 + 1e-10) * 2**64))
    assert not is_chosen(2**64 - 1)


def test_words_that_would_favour_the_first_items_are_drawn_again():
    # Of two waits only the first is short, so there is one dart.
    stream = iter([0, 2**64 - 1, 2**64 - 1, 3 * 2**62, 7])
    size = 3 * 2**61
    assert subset(size, 1.1 * 2**-63, lambda n: np.fromiter(stream, np.uint64, n)).tolist() == [7]


def test_rate_one_takes_everything_and_shares_cover_each_item_once():
    assert list(seeded(4, 1)) == [[0, 1, 2, 3]]
    assert [list(s) for s in ranks_of(3, 2, 1.0, shuffle=False)] == [[[0]], [[1]], [[]]]
    samplers = ranks_of(3, 20, 1.0)
    epochs = [[batch for sampler in samplers for batch in sampler] for _ in range(2)]
    assert all(sorted(itertools.chain(*shares)) == list(range(20)) for shares in epochs)
    assert epochs[0] != epochs[1]
    assert [sampler.num_samples for sampler in samplers] == [7, 7, 6]


def test_empty_batches_are_yielded_on_every_rank():
    for sampler in [seeded(5, 0.01), *ranks_of(7, 5, 0.01)]:
        batches = list(sampler)
        assert len(batches) == len(sampler) == 100
        assert batches.count([]) > 80


def test_an_epoch_is_one_over_the_rate_rounded_down():
    sizes = [*range(1, 2000), 10**5, 10**9]
    assert [len(secret(sample_rate=1 / n)) for n in sizes] == sizes
    assert [len(secret(sample_rate=rate)) for rate in (1e-5, 0.15, 0.6)] == [10**5, 6, 1]


def test_secret_draws_are_new_after_any_seed_seek_or_restore():
    sampler, batches = secret(), []
    state = sampler.state_dict()
    for again in (lambda: sampler.seek(0), lambda: sampler.load_state_dict(state)) * 2:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        again()
        batches += map(tuple, sampler)
    assert len(set(batches)) == 40


def test_secret_draws_take_every_bit_from_the_operating_system(monkeypatch):
    def run():
        source, asked = random.Random(1), []
        monkeypatch.setattr(os, "urandom", lambda n: asked.append(n) or source.randbytes(n))
        return list(secret()), sum(asked)

    batches, used = run()
    assert run() == (batches, used)
    assert used >= 16 * sum(map(len, batches)) > 0


def test_a_secret_state_holds_only_step_and_epoch():
    state = secret().state_dict(step=27)
    assert state == {"kind": "poisson", "state_version": 3, "step": 27, "epoch": 2}
    resumed = secret()
    resumed.load_state_dict(state)
    assert (len(list(resumed)), len(list(resumed)), resumed.epoch) == (3, 10, 4)


def test_a_secret_run_goes_on_with_other_ranks():
    options = {"total_size": 50, "sample_rate": 0.1, "rank": 1}
    saved = DistributedUniformWithReplacementSampler(num_replicas=4, **options)
    resumed = DistributedUniformWithReplacementSampler(num_replicas=2, **options)
    resumed.load_state_dict(saved.state_dict(step=6))
    assert len(list(resumed)) == 4


def test_a_generator_repeats_and_resumes_a_run():
    batches = list(seeded(500, 0.1))
    assert batches == list(seeded(500, 0.1)) != list(seeded(500, 0.1, seed=1))
    resumed = seeded(500, 0.1)
    resumed.load_state_dict(json.loads(json.dumps(seeded(500, 0.1).state_dict(step=4))))
    assert list(resumed) == batches[4:]
    shared = np.random.default_rng(0)
    assert list(secret(generator=shared)) != list(secret(generator=shared))


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (seeded(9, 0.1), seeded(9, 0.1, seed=1), "another generator"),
        (seeded(9, 0.1), seeded(8, 0.1), "num_samples=9"),
        (seeded(9, 0.1), seeded(9, 0.2), "sample_rate=0.1"),
        (seeded(9, 0.1), secret(), "saved with a generator"),
        (secret(), seeded(9, 0.1), "saved without a generator"),
        (secret(), secret(steps=50), "steps=50"),
        (ranks_of(2, 9, 0.1)[0], ranks_of(3, 9, 0.1)[0], "num_replicas=2"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(saved, other, message):
    with pytest.raises(StateError, match=message):
        other.load_state_dict(saved.state_dict(step=25))


@pytest.mark.parametrize(
    "option",
    [
        *({"sample_rate": rate} for rate in (0, -0.1, 1.5, math.nan, "0.1", True, 1e-300)),
        {"num_samples": 0},
        {"num_samples": 1e8},
        {"num_samples": 2**63},
        {"steps": 0},
        {"generator": 42},
    ],
)
def test_a_bad_argument_is_named(option):
    with pytest.raises(ArgumentError, match=next(iter(option))):
        secret(**option)


def test_overlapping_ranks_do_not_raise_the_rate_silently(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ArgumentError, match="Pass num_replicas"):
        DistributedUniformWithReplacementSampler(total_size=9, sample_rate=0.1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    sampler = secret()
    with pytest.raises(ArgumentError, match=r"would be above sample_rate.*rank and num_replicas"):
        next(iter(sampler))
    own = UniformWithReplacementSampler(num_samples=9, sample_rate=1, rank=1, num_replicas=2)
    assert list(own) == [list(range(9))]
