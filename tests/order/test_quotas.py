import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlindex.order.quotas import ONE, Quotas, integer_weights

SHARES = st.lists(st.sampled_from([1, 1, 2, 7, 100, 10**4, 10**9]), min_size=1, max_size=40)


def both_trees(shares, owed):
    weights, numbers = integer_weights(shares), range(len(shares))
    names = [(str(n % 3), str(n)) for n in numbers]
    return Quotas.by_weight(weights, owed, numbers), Quotas.by_name(names, weights, owed)


@given(SHARES, st.sampled_from([0, 10**6, 2**61]))
def test_no_quota_of_records_is_off_by_2(shares, start):
    quotas, weights = both_trees(shares, [0] * len(shares))[0], integer_weights(shares)
    for count in range(start, start + 300, 7):
        for quota, weight in zip(quotas.at(count).tolist(), weights, strict=True):
            assert abs(quota * sum(weights) - count * weight) < 2 * sum(weights)


@given(SHARES, st.sampled_from([0, 999, 2**50]), st.randoms())
def test_every_way_to_read_quotas_agrees(shares, start, random):
    owed = [random.randint(-3 * ONE, 3 * ONE) for _ in shares]
    for quotas in both_trees(shares, owed):
        along = quotas.along(np.arange(start, start + 41))
        assert (along == [quotas.at(count) for count in range(start, start + 41)]).all()
        takers = quotas.takers(start, 40).tolist()
        assert (np.diff(along, axis=0) == np.eye(len(shares))[takers]).all()
        for count, taker in enumerate(takers, 1):
            assert quotas.count_for(taker, int(along[count, taker])) == start + count
