import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlindex.order.lanes import choose_lanes, slot_offsets
from mlindex.order.passes import PassOrder, Recut

AWKWARD = [1, 2, 3, 13, 127, 128, 129, 1023, 1025, 4095, 4097, 7919, 65_537]


def one_pass(order, number=0):
    return order.rows_at(np.full(order.rows, number), np.arange(order.rows))


@given(
    rows=st.sampled_from(AWKWARD) | st.integers(1, 5000),
    run_rows=st.sampled_from([1, 2, 7, 64, 1024]),
    lanes=st.integers(1, 600),
    number=st.integers(0, 2**40),
)
def test_a_pass_holds_every_row_once_and_can_be_inverted(rows, run_rows, lanes, number):
    order = PassOrder(5, rows, run_rows, lanes)
    drawn = one_pass(order, number)
    assert np.array_equal(np.sort(drawn), np.arange(rows))
    assert np.array_equal(order.positions_of(np.full(rows, number), drawn), np.arange(rows))


@given(
    rows=st.integers(100, 3000),
    cuts=st.lists(st.tuples(st.floats(0, 1), st.integers(1, 200)), min_size=1, max_size=4),
)
def test_a_recut_pass_goes_on_with_just_the_rows_that_are_left(rows, cuts):
    order, start, left = PassOrder(5, rows, 4, 7), 0, set(range(rows))
    for part, lanes in cuts:
        stop = start + int(part * (rows - 1 - start))
        left -= set(order.rows_at(np.zeros(stop - start, int), np.arange(start, stop)).tolist())
        order = PassOrder(5, rows, 4, lanes, (*order.recuts, Recut(stop, order.lanes)))
        start = stop
    rest = order.rows_at(np.zeros(rows - start, int), np.arange(start, rows))
    assert sorted(rest) == sorted(left)
    expected = np.full(rows, -1)
    expected[rest] = np.arange(start, rows)
    assert np.array_equal(order.positions_of(np.zeros(rows, int), np.arange(rows)), expected)


def test_passes_end_on_different_rows():
    order = PassOrder(5, 10_003, 64, 1)
    last_runs = {one_pass(order, number)[-1] // 64 for number in range(20)}
    assert len(last_runs) > 15


@pytest.mark.parametrize(
    ("target", "batch", "runs", "lanes"),
    [
        (512, 256, 10**6, 512),
        (512, 144, 10**6, 576),
        (300, 144, 10**6, 288),
        (4, 4096, 10**6, 128),  # No fewer than one for 32 slots.
        (512, 32, 20, 32),  # No more than a step spans, when runs are few.
        (2, 257, 10**6, 9),  # A prime has no divisor to offer.
    ],
)
def test_lanes_fit_the_global_batch(target, batch, runs, lanes):
    assert choose_lanes(target, 1, 1, batch, runs) == lanes


@pytest.mark.parametrize(
    ("batch", "lanes", "ranks"), [(144, 288, 6), (4096, 128, 128), (48, 12, 4)]
)
def test_ranks_keep_to_their_own_lanes(batch, lanes, ranks):
    offsets = slot_offsets(np.arange(batch), batch, lanes)
    assert sorted(offsets) == list(range(batch))
    positions = 17 + np.arange(50)[:, None] * batch + offsets  # (steps, slots)
    used = [set((own % lanes).flat) for own in np.split(positions, ranks, axis=1)]
    assert sum(map(len, used)) == lanes
