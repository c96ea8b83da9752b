import itertools
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlindex.order.quotas import integer_weights
from mlindex.order.schedule import WINDOW, Schedule

weight_lists = st.lists(st.integers(0, 10**6), min_size=1, max_size=40).filter(any)


def schedule(weights, **options):
    return Schedule(1, [(f"s{n % 5}", str(n)) for n in range(len(weights))], weights, **options)


@given(weight_lists, st.integers(0, 10**15))
def test_quotas_are_near_their_shares_and_never_shrink(weights, steps):
    quotas, following = (schedule(weights).quotas.at(steps + n).tolist() for n in (0, 1))
    assert sum(quotas) == steps
    assert sorted(np.subtract(following, quotas))[-2:] in ([1], [0, 1])
    for quota, weight in zip(quotas, weights, strict=True):
        assert abs(quota - Fraction(steps * weight, sum(weights))) <= (3 if weight else 0)


@given(weight_lists, st.integers(0, 10**12), st.sampled_from([4, 16, 100, 600, WINDOW]))
def test_a_step_knows_how_often_its_partition_came_before(weights, step, window):
    mixing = schedule(weights, window=window)
    drawn, turns = (part[1, 0] for part in mixing.deal(range(step, step + 1), range(3, 6)))
    before, after = (mixing.counts(step + n, chooser=4) for n in (0, 1))
    assert before[drawn] == turns
    assert np.flatnonzero(after - before).tolist() == [drawn]


@given(weight_lists, st.integers(16, WINDOW))
def test_every_chooser_has_the_quotas_at_each_windows_end(weights, window):
    mixing = schedule(weights, window=window, origin=7)
    drawn = mixing.deal(range(7, 7 + WINDOW), range(2)).drawn
    for end in range(window, WINDOW + 1, window):
        for own in drawn:
            assert np.bincount(own[:end], minlength=len(weights)).tolist() == [
                *mixing.quotas.at(end)
            ]


def test_equal_shares_do_not_alternate():
    drawn = schedule([1, 1]).deal(range(WINDOW)).drawn[0]
    streaks = len(list(itertools.groupby(drawn)))
    assert 450 < streaks < 575  # A fair coin has 513, give or take 16.


def test_many_choosers_are_dealt_a_few_steps_at_a_time_with_the_same_result(monkeypatch):
    whole = schedule([3, 1, 2]).deal(range(WINDOW), range(300))
    monkeypatch.setattr("mlindex.order.schedule._MOST_KEPT", 300 * 100)
    part = schedule([3, 1, 2]).deal(range(250, WINDOW), range(300))
    assert part.drawn.shape == (300, 50)
    for ours, theirs in zip(part, whole, strict=True):
        assert (ours == theirs[:, 250:300]).all()


@given(st.lists(st.fractions(0, 100), min_size=1).filter(any))
def test_weights_are_the_shares_rounded(shares):
    exact = [share / sum(shares) * 2**53 for share in shares]
    assert integer_weights(shares) == [max(1, round(part)) if part else 0 for part in exact]


def test_a_tiny_share_is_not_rounded_away():
    assert integer_weights([Fraction(1, 10**30), Fraction(1), Fraction(0)]) == [1, 2**53, 0]
