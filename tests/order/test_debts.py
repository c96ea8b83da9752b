from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlindex.order.quotas import integer_weights
from mlindex.order.schedule import Mixing


def errors(changes, *, window=1024, one_chooser=True, keep_debts=True):
    """After each (shares, steps), how far each source is from its due, and if debts are repaid."""
    names = [(f"s{n}", "") for n in range(len(changes[0][0]))]
    step, mixing, error = 0, None, np.zeros(len(names))
    for shares, steps in changes:
        weights = integer_weights([Fraction(share) for share in shares])
        earlier, mixing = mixing, Mixing(5, names, weights, step, window, one_chooser)
        if earlier and keep_debts:
            mixing = mixing._replace(debts=mixing.debts_after(earlier))
        schedule, begins, step = mixing.schedule(), step, step + steps
        error = error + schedule.counts(step) - schedule.counts(begins)
        error -= steps * np.array(shares) / sum(shares)
        yield np.abs(error).max(), bool(mixing.debts and mixing.debts.repaying)


def test_a_share_that_keeps_falling_gets_its_due():
    changes = [((1, 100 * t), 1024) for t in range(1, 400)]
    assert max(error for error, _ in errors(changes)) < 4
    assert max(error for error, _ in errors(changes, keep_debts=False)) > 20


@settings(max_examples=40)
@given(
    st.integers(2, 9).flatmap(
        lambda sources: st.lists(
            st.tuples(
                st.lists(st.sampled_from([1, 1, 3, 50, 10**4]), min_size=sources, max_size=sources),
                st.sampled_from([1, 2, 3, 17, 1024]),
            ),
            min_size=2,
            max_size=30,
        )
    )
)
def test_once_debts_are_repaid_every_source_stays_within_a_few_steps(changes):
    # Two changes in the middle of a window begin the repaying, and 100 steps settle it.
    even = [1] * len(changes[0][0])
    found = list(errors([(even, 500), ([2, *even[1:]], 300), (even, 100), *changes]))
    assert all(repaying and error < 5 for error, repaying in found[2:])


@pytest.mark.parametrize("seed", range(2))
def test_changes_at_every_step_with_pauses_do_not_add_up(seed):
    random = np.random.default_rng(seed)
    shares = random.random((300, 6)) ** 4 * (random.random((300, 6)) < 0.6) + [0.01, *[0] * 5]
    assert max(error for error, _ in errors([(tuple(row), 1) for row in shares])) < 5


def test_choosers_that_change_at_the_ends_of_windows_get_their_due():
    changes = [((1, 40 + t), 16) for t in range(500)]
    assert max(error for error, _ in errors(changes, window=16, one_chooser=False)) < 3


def test_small_debts_leave_the_order_alone():
    assert [repaying for _, repaying in errors([((1, 1), 1024), ((1, 3), 2048)])] == [False, False]
