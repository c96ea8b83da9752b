import numpy as np
import pytest
from scipy import stats

from mlindex.order.hashing import derive_key, hashed
from mlindex.order.permutation import permute, unpermute

SIZES = sorted({1, 2, 3, 97, 65_537, *(2**k + d for k in range(1, 18) for d in (-1, 0, 1))})


@pytest.mark.parametrize("n", SIZES)
def test_every_size_is_permuted_and_can_be_undone(n):
    places = np.arange(n)
    values = permute(places, n, derive_key(n))
    assert np.array_equal(np.sort(values), places)
    assert np.array_equal(unpermute(values, n, derive_key(n)), places)


@pytest.mark.parametrize("n", [2**32 - 1, 2**32 + 1, 10**12, 2**62])
def test_sizes_past_two_to_the_32_use_their_whole_range(n):
    places = np.concatenate([np.arange(2000), n - 1 - np.arange(2000)])
    values = permute(places, n, 1)
    assert np.array_equal(unpermute(values, n, 1), places)
    assert values.min() >= 0
    assert values.max() < n
    assert stats.kstest(values / n, "uniform").pvalue > 0.001


def test_all_orders_of_four_items_are_equally_likely():
    keys = hashed(0, np.arange(24_000)).repeat(4)
    orders = permute(np.tile(np.arange(4), 24_000), 4, keys).reshape(-1, 4)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("n", [4097, 8192, 100_003])
def test_neighbouring_places_get_independent_values(n):
    keys = hashed(7, np.arange(50_000))
    first, second = (permute(np.full(len(keys), place), n, keys) for place in (0, 1))
    cells = first * 16 // n * 16 + second * 16 // n
    assert stats.chisquare(np.bincount(cells, minlength=256)).pvalue > 0.001


def test_keys_are_not_sums_of_their_parts():
    assert len({derive_key(0, 1), derive_key(1, 0), derive_key("0", 1), derive_key(1)}) == 4


def test_the_hash_is_splitmix64():
    # The published first outputs of SplitMix64 for the seed 1234567.
    assert hashed(1234567, [1, 2]).tolist() == [6457827717110365317, 3203168211198807973]
