import itertools
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlindex.order.schedule import WINDOW, Schedule, integer_weights

weight_lists = st.lists(st.integers(0, 10**6), min_size=1, max_size=40).filter(any)


def schedule(weights):
    return Schedule(1, [(f"s{n % 5}", str(n)) for n in range(len(weights))], weights)


@given(weight_lists, st.integers(0, 10**15))
def test_quotas_are_near_their_shares_and_never_shrink(weights, steps):
    quotas, following = (schedule(weights).quotas(steps + n).tolist() for n in (0, 1))
    assert sum(quotas) == steps
    assert sorted(np.subtract(following, quotas))[-2:] in ([1], [0, 1])
    for quota, weight in zip(quotas, weights, strict=True):
        assert abs(quota - Fraction(steps * weight, sum(weights))) <= (3 if weight else 0)


@given(weight_lists, st.integers(0, 10**9), st.integers(0, WINDOW - 1))
def test_a_step_knows_how_often_its_partition_came_before(weights, number, offset):
    mixing = schedule(weights)
    drawn, turns = (part[1, offset] for part in mixing.window(number, range(3, 6)))
    before, after = (mixing.counts(number * WINDOW + offset + n, chooser=4) for n in (0, 1))
    assert before[drawn] == turns
    assert np.flatnonzero(after - before).tolist() == [drawn]


def test_equal_shares_do_not_alternate():
    drawn = schedule([1, 1]).window(0).drawn[0]
    streaks = len(list(itertools.groupby(drawn)))
    assert 450 < streaks < 575  # A fair coin has 513, give or take 16.


def test_a_tiny_share_is_not_rounded_away():
    assert integer_weights([Fraction(1, 10**30), Fraction(1), Fraction(0)]) == [1, 2**53, 0]
