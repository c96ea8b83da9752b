"""Resuming with other ranks, shares, sources and batch sizes."""

import itertools
import json
import shutil
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlindex import FormatVersionError, ReadOptions, StateError, build_index
from tests.indexes import write_index
from tests.sampling import assert_whole_passes, global_batches, on_ranks, rows_by_partition

SIZES = {"a": 1009, "b": 300, "c": 10}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("changes"), SIZES)


def chain(*legs):
    """The global batches of legs (index, global batch, ranks, steps, options), each resumed."""
    state, runs = None, []
    for index, global_batch, ranks, steps, options in legs:
        samplers = on_ranks(index, global_batch, ranks, state, **options)
        runs.append(global_batches(samplers, steps))
        state = samplers[0].state_dict()
        assert all(sampler.state_dict() == state for sampler in samplers)
    return runs


def assert_no_repeat_or_gap(runs, sizes=SIZES):
    for name, steps in rows_by_partition(itertools.chain(*runs)).items():
        assert_whole_passes(steps, [sizes[name]])


def step_counts(batches):
    return {name: len(steps) for name, steps in rows_by_partition(batches).items()}


@pytest.mark.parametrize("options", [{}, {"mix": "record", "temperature": 2}, {"endless": False}])
def test_8_then_4_then_6_ranks_equal_one_rank(index, options):
    runs = chain(*[(index, 48, ranks, 9, options) for ranks in (8, 4, 6)])
    assert list(itertools.chain(*runs)) == global_batches(on_ranks(index, 48, 1, **options), 27)


def test_new_shares_and_a_new_source_on_other_ranks(index):
    runs = chain(
        (index, 12, 2, 100, {"probabilities": {"a": 1, "b": 1}}),
        (index, 12, 3, 924 + 2048, {"probabilities": {"a": 2, "b": 1, "c": 1}}),
    )
    assert_no_repeat_or_gap(runs)
    assert step_counts(runs[1][924:]) == {"a": 1024, "b": 512, "c": 512}


leg_strategy = st.tuples(
    st.sampled_from([1, 2, 3]),
    st.sampled_from([1, 4, 7]),
    st.integers(0, 150),
    st.dictionaries(st.sampled_from("abc"), st.integers(1, 5), min_size=1),
    st.sampled_from([1, 8, 512]),
)


@settings(max_examples=50)
@given(st.lists(leg_strategy, min_size=2, max_size=5))
@pytest.mark.slow
def test_everything_may_change_at_every_restart(index, legs):
    runs = chain(
        *(
            (index, ranks * local, ranks, n, {"probabilities": p, "read": ReadOptions(lanes=lanes)})
            for ranks, local, n, p, lanes in legs
        )
    )
    assert_no_repeat_or_gap(runs)
    for run, (_, _, _, shares, _) in zip(runs, legs, strict=True):
        assert step_counts(run).keys() <= shares.keys()


@settings(max_examples=50)
@given(st.lists(leg_strategy, min_size=2, max_size=5))
@pytest.mark.slow
def test_epochs_stay_whole_when_batches_and_sources_change(index, legs):
    runs = chain(
        *(
            (index, ranks * local, ranks, n, {"select_sources": list(p), "endless": False})
            for ranks, local, n, p, _ in legs
        )
    )
    assert_no_repeat_or_gap(runs)


def test_an_epoch_is_finished_with_another_batch_size(index):
    first, rest, following = chain(
        (index, 12, 2, 40, {"endless": False}),
        (index, 35, 5, None, {"endless": False}),
        (index, 35, 5, None, {"endless": False}),
    )
    everything = Counter(record["text"] for record in index)
    assert Counter(itertools.chain(*first, *rest)) == everything
    assert Counter(itertools.chain(*following)) == everything


def test_a_curriculum_equals_restarts_with_its_shares(index):
    stages = {0: {"a": 1}, 30: {"b": 1, "c": 2}, 70: {"a": 3, "b": 1}}
    planned = global_batches(on_ranks(index, 6, 2, probabilities=stages), 120)
    legs = zip((30, 40, 50), stages.values(), strict=True)
    restarted = chain(*((index, 6, 1, n, {"probabilities": shares}) for n, shares in legs))
    resumed = chain(*((index, 6, 3, n, {"probabilities": stages}) for n in (30, 15, 75)))
    assert planned == list(itertools.chain(*restarted)) == list(itertools.chain(*resumed))
    assert step_counts(planned[30:70]).keys() == {"b", "c"}


def test_frequent_restarts_do_not_starve_a_small_source(index):
    legs = [(index, 1, 1, 32, {"probabilities": {"a": 990 + n % 2, "c": 10}}) for n in range(64)]
    assert 15 <= step_counts(itertools.chain(*chain(*legs)))["c"] <= 25


def test_ranks_that_choose_alone_take_new_shares_at_the_windows_end(index):
    rules = {"mix": "rank", "window": 1024}
    old, new = (rules | {"probabilities": p} for p in ({"a": 1, "b": 1}, {"b": 1, "c": 1}))
    batches = list(
        itertools.chain(
            *chain((index, 4, 2, 100, old), (index, 4, 2, 9, new), (index, 4, 2, 1939, new))
        )
    )
    assert batches[:1024] == global_batches(on_ranks(index, 4, 2, **old), 1024)
    assert step_counts(batches[1024:]).keys() == {"b", "c"}
    times = Counter(itertools.chain(*rows_by_partition(batches)["b"]))
    assert (len(times), times.total(), max(times.values()) - min(times.values())) == (300, 4096, 1)


def test_earlier_steps_can_be_drawn_again_after_the_mix_changed(index):
    (before,) = on_ranks(index, 6, 1, probabilities={"a": 1, "b": 1})
    drawn = global_batches([before], 50)
    (after,) = on_ranks(index, 8, 1, before.state_dict(), probabilities={"c": 1})
    drawn += global_batches([after], 10)
    (again,) = on_ranks(index, 2, 1, after.state_dict())
    again.seek(0)
    assert global_batches([again], 60) == drawn


def records(label, start, stop):
    return [{"text": f"{label}-{n}"} for n in range(start, stop)]


@pytest.mark.parametrize("endless", [True, False])
def test_appended_rows_join_at_the_next_pass(tmp_path, endless):
    old = build_index({"a": records("a", 0, 200)}, tmp_path, block_rows=4)
    build_index({"a": records("a", 200, 231)}, tmp_path, append=True)
    new = build_index({"a": records("a", 231, 333), "b": records("b", 0, 9)}, tmp_path, append=True)
    options = {"endless": endless}
    runs = chain((old, 6, 2, 10, options), *[(new, 8, 4, 60, options)] * 3)
    drawn = rows_by_partition(itertools.chain(*runs))
    assert sum(map(len, drawn["a"])) > 200 + 333
    assert_whole_passes(drawn["a"], [200, 333])
    assert_whole_passes(drawn["b"], [9])


def test_a_copy_is_the_same_index_and_so_are_reordered_sources(index, tmp_path):
    copy = shutil.copytree(index.url, tmp_path / "copy")
    reordered = write_index(tmp_path / "reordered", dict(reversed(SIZES.items())), block_rows=[3])
    runs = chain((index, 6, 2, 20, {}), (copy, 6, 2, 20, {}), (reordered, 6, 2, 20, {}))
    assert list(itertools.chain(*runs)) == global_batches(on_ranks(index, 6, 1), 60)


@pytest.mark.parametrize(
    ("rebuilt", "options", "message"),
    [
        (records("x", 0, 50), {}, "source 'a' holds other records"),
        (records("x", 0, 60), {}, "source 'a' holds other records"),
        (records("a", 0, 40), {}, "40 with fingerprint .* the state has 50"),
        (records("a", 0, 50), {"block_rows": 8}, "built with blocks of 8 rows"),
    ],
)
def test_other_data_is_refused_unless_it_is_no_longer_drawn(tmp_path, rebuilt, options, message):
    old = build_index({"a": records("a", 0, 50), "b": records("b", 0, 5)}, tmp_path)
    state = on_ranks(old, 4, 1)[0].state_dict(step=3)
    new = build_index({"a": rebuilt, "b": records("b", 0, 5)}, tmp_path, overwrite=True, **options)
    with pytest.raises(StateError, match=message):
        on_ranks(new, 4, 1, state)
    if not options:
        (sampler,) = on_ranks(new, 4, 1, state, select_sources="b")
        assert step_counts(global_batches([sampler], 3)) == {"b": 3}
        sampler.seek(0)
        with pytest.raises(StateError, match="records that this index does not hold"):
            next(iter(sampler))


def test_an_unrelated_index_is_refused(index, tmp_path):
    state = on_ranks(index, 4, 1)[0].state_dict()
    with pytest.raises(StateError, match="source 'a' is not in the index"):
        on_ranks(write_index(tmp_path, {"z": 5}), 4, 1, state)


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ((4, 2, {}), (4, 2, {"seed": 1}), "seed=8888, and this sampler has seed=1"),
        ((4, 2, {}), (4, 2, {"mix": "rank"}), "mix='batch'"),
        ((4, 2, {}), (4, 2, {"shuffle": False}), "shuffle=True"),
        ((4, 2, {}), (4, 2, {"endless": False}), "endless=True"),
        ((4, 2, {"mix": "rank"}), (4, 4, {"mix": "rank"}), "num_replicas=2"),
        ((4, 2, {"mix": "rank"}), (8, 2, {"mix": "rank"}), "global batch of 4"),
    ],
)
def test_a_change_that_cannot_be_exact_is_refused(index, saved, loaded, message):
    state = on_ranks(index, *saved[:2], **saved[2])[0].state_dict(step=5)
    sampler = on_ranks(index, *loaded[:2], **loaded[2])[0]
    untouched = sampler.state_dict()
    with pytest.raises(StateError, match=message):
        sampler.load_state_dict(state)
    assert sampler.state_dict() == untouched


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda state: state.clear(), StateError, "not an mlindex sampler's state"),
        (lambda state: state.pop("phase"), StateError, "damaged"),
        (lambda state: state.update(step=-1), StateError, "damaged"),
        (lambda state: state.update(history="?"), StateError, "history"),
        (lambda state: state["phase"]["partitions"][0].__setitem__(9, 1), StateError, "checksum"),
        (lambda state: state.update(state_version=99), FormatVersionError, "Upgrade"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(index, damage, error, message):
    (sampler,) = on_ranks(index, 4, 1)
    state = sampler.state_dict(step=5)
    damage(state)
    with pytest.raises(error, match=message):
        sampler.load_state_dict(state)
    sampler.load_state_dict(sampler.state_dict(step=5))  # The damage was done to a copy.


def test_a_state_is_small_at_any_step(index):
    (sampler,) = on_ranks(index, 4, 1, on_ranks(index, 8, 1)[0].state_dict(step=10**15))
    assert len(json.dumps(sampler.state_dict(step=10**16))) < 1200
    assert len(global_batches([sampler], 1)[0]) == 4
