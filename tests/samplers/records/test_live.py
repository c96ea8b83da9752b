"""Changing the shares of a running sampler."""

import itertools
import json
import pickle
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlindex import ArgumentError, Loader, MlindexWarning, StateError
from mlindex.samplers.records.state import encode_phase
from tests.indexes import write_index
from tests.sampling import (
    assert_whole_passes,
    global_batches,
    on_ranks,
    rows_by_partition,
    take,
    through_json,
)

SIZES = {"a": 1009, "b": 300, "c": 40}
FIRST = {"probabilities": {"a": 1, "b": 1}}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("live"), SIZES, run_rows=64)


def sources(batches):
    return Counter(text.partition("-")[0] for batch in batches for text in batch)


def as_a_loader_saves(sampler):
    return json.loads(Loader(sampler).state_dict()["mlindex"])


shares = st.dictionaries(st.sampled_from("abc"), st.integers(1, 9), min_size=1)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.sampled_from(["batch", "rank", "record"]),
    st.lists(st.tuples(st.integers(0, 60), shares), min_size=1, max_size=4),
)
def test_a_change_equals_a_restart_and_survives_one(index, mix, changes):
    options = {"mix": mix, "window": 32}
    first = {"probabilities": {"a": 10, "b": 11}}
    live, resumed, restarted = (on_ranks(index, 4, 2, **first, **options) for _ in range(3))
    drawn = []
    for steps, probabilities in [*changes, (70, first["probabilities"])]:
        drawn += (batches := global_batches(live, steps))
        assert global_batches(resumed, steps) == global_batches(restarted, steps) == batches
        for sampler in (*live, *resumed):
            sampler.set_probabilities(probabilities)
        resumed = on_ranks(index, 4, 2, resumed[0].state_dict(), **first, **options)
        state = as_a_loader_saves(restarted[0])
        restarted = on_ranks(index, 4, 2, state, probabilities=probabilities, **options)
    if mix != "rank":
        for name, steps in rows_by_partition(drawn).items():
            assert_whole_passes(steps, [SIZES[name]])


def test_a_running_iterator_takes_the_new_shares_and_repays_the_old(index):
    (sampler,) = on_ranks(index, 1, 1, window=1024, **FIRST)
    batches = iter(sampler)
    before = Counter(batch[0]["__source__"] for batch in take(batches, 400))
    assert abs(before["a"] - 200) > 4  # As a shuffled window may be.
    sampler.set_probabilities({"a": 1, "b": 2, "c": 1})
    after = before + Counter(batch[0]["__source__"] for batch in take(batches, 100))
    assert after == pytest.approx({"a": 225, "b": 250, "c": 25}, abs=2)


def test_new_shares_in_the_constructor_replace_the_live_ones(index):
    (sampler,) = on_ranks(index, 2, 1, **FIRST)
    take(sampler, 5)
    sampler.set_probabilities({"c": 1})
    state = sampler.state_dict()
    same = on_ranks(index, 2, 1, state, probabilities={"b": 0.5, "a": 0.5})
    assert sources(global_batches(same, 9)).keys() == {"c"}
    with pytest.warns(MlindexWarning, match="The shares differ"):
        other = on_ranks(index, 2, 1, state, probabilities={"b": 1})
    assert sources(global_batches(other, 9)).keys() == {"b"}
    # A state from before the change knows nothing of it.
    earlier = on_ranks(index, 2, 1, sampler.state_dict(step=2), **FIRST)
    assert sources(global_batches(earlier, 20)).keys() == {"a", "b"}


@pytest.mark.parametrize("mix", ["batch", "record"])
@pytest.mark.parametrize("step", [96, 100])
@pytest.mark.filterwarnings("error")
def test_a_loaders_restart_keeps_a_curriculums_order(index, mix, step):
    options = {"probabilities": {0: {"a": 1, "b": 1}, 96: {"a": 1, "c": 3}}, "mix": mix}
    (sampler,) = on_ranks(index, 2, 1, **options)
    sampler.seek(step)
    (resumed,) = on_ranks(index, 2, 1, as_a_loader_saves(sampler), **options)
    assert take(resumed, 1000) == take(sampler, 1000)


def test_the_other_settings_outlast_a_change(index):
    (sampler,) = on_ranks(index, 4, 1, temperature=2, max_passes={"c": 1})
    sampler.set_probabilities({"a": 1, "c": 9})
    assert sources(global_batches([sampler], 100)) == {"a": 360, "c": 40}


@pytest.mark.parametrize(
    ("options", "probabilities", "message"),
    [
        ({}, {"aa": 1}, "Did you mean 'a'"),
        ({}, {"a": 0}, "No source has both"),
        ({}, None, "must map source names"),
        ({}, {"a": float("nan")}, "finite"),
        ({"select_sources": ["a", "b"]}, {"c": 1}, "not in select_sources"),
        ({"endless": False}, {"a": 1}, "excludes probabilities"),
    ],
)
def test_shares_that_are_refused_change_nothing(index, options, probabilities, message):
    sampler, untouched = (on_ranks(index, 4, 1, **options)[0] for _ in range(2))
    with pytest.raises(ArgumentError, match=message):
        sampler.set_probabilities(probabilities)
    assert (sampler.state_dict(), take(sampler, 5)) == (untouched.state_dict(), take(untouched, 5))


def test_live_shares_for_a_source_that_is_gone_say_what_to_do(index, tmp_path):
    (sampler,) = on_ranks(index, 4, 1, **FIRST)
    sampler.set_probabilities({"c": 1})
    smaller = write_index(tmp_path, {"a": 1009, "b": 300}, run_rows=64)
    with pytest.raises(StateError, match=r"Unknown source 'c'.*Make the sampler with new"):
        on_ranks(smaller, 4, 1, sampler.state_dict(), **FIRST)


def changed_often(index, changes):
    (sampler,) = on_ranks(index, 2, 1, **FIRST)
    for number in range(1, changes + 1):
        sampler.seek(3 * number)
        sampler.set_probabilities({"a": number, "b": 7, "c": number % 3})
        yield sampler


def test_saving_encodes_each_phase_once_and_equals_saving_afresh(index, monkeypatch):
    encoded, target = [], "mlindex.samplers.records.state.encode_phase"
    monkeypatch.setattr(target, lambda phase: encoded.append(phase) or encode_phase(phase))
    for sampler in changed_often(index, 200):
        state = sampler.state_dict()
    assert len(encoded) == 200
    assert pickle.loads(pickle.dumps(sampler)).state_dict() == state
    (resumed,) = on_ranks(index, 2, 1, state, **FIRST)
    assert resumed.state_dict() == through_json(state)
    for each in (sampler, resumed):
        each.seek(570)
    assert take(resumed, 40) == take(sampler, 40)


def test_a_job_that_keeps_changing_forgets_its_oldest_steps(index, monkeypatch):
    *_, remembering = changed_often(index, 100)
    expected = take(remembering, 30)
    monkeypatch.setattr("mlindex.order.timeline.MOST_REMEMBERED", 60)
    sizes = [len(json.dumps((sampler := s).state_dict())) for s in changed_often(index, 100)]
    assert max(sizes[60:]) < 1.2 * max(sizes[:40])
    (resumed,) = on_ranks(index, 2, 1, sampler.state_dict(), **FIRST)
    assert take(resumed, 30) == expected
    resumed.seek(0)
    with pytest.raises(StateError, match="no longer knows its steps before 240"):
        next(iter(resumed))


def test_the_order_after_a_change_is_pinned(index):
    (sampler,) = on_ranks(index, 1, 1, seed=1, window=1024, **FIRST)
    sampler.seek(300)
    sampler.set_probabilities({"a": 1, "b": 1, "c": 2})
    assert " ".join(itertools.chain(*global_batches([sampler], 12))) == (
        "c-1 b-11 b-163 b-84 b-196 b-221 c-4 c-22 c-30 c-6 b-253 c-38"
    )
