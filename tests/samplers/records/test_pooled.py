"""`mix="record"`: every step holds the sources by their shares."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlindex import (
    ArgumentError,
    Budget,
    Loader,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    ReadOptions,
    build_index,
)
from mlindex.order.draws import Share, draw
from mlindex.storage import Location
from tests.commands import mlindex
from tests.indexes import commit, without_rows, write_index
from tests.sampling import assert_whole_passes, global_batches, on_ranks, rows_by_partition, take

PLAIN = {"a": 1009, "b": 300, "c": 10}
BUCKETS = {"a": {"x": 700, "y": 309}, "b": {"x": 9, "y": 200, "z": 91}, "c": 10}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("plain"), PLAIN)


@pytest.fixture(scope="module")
def bucketed(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("bucketed"), BUCKETS)


def pooled(index, global_batch, ranks=1, state=None, **options):
    return on_ranks(index, global_batch, ranks, state, mix="record", **options)


def label(text):
    return text.rpartition("-")[0]


def source(text):
    return label(text).partition("/")[0]


def sizes_of(index):
    return {
        "/".join(filter(None, (one.name, partition.bucket))): partition.rows
        for one in index.root.sources
        for partition in one.partitions
    }


def drawn_by_source(sampler, steps):
    """The records of each source in each step, of shape (steps, sources), without reading any."""
    timeline, names = sampler.machine.steps.stream.timeline, list(sampler.index.sources)
    counts = []
    while len(counts) < steps:
        draws = draw(timeline, len(counts), steps - len(counts), Share())
        sources = np.array([names.index(one.track.source) for one in draws.by_track])
        by_step = np.split(sources[draws.origins], np.cumsum(draws.sizes)[:-1])
        counts += [np.bincount(step, minlength=len(names)) for step in by_step]
    return np.array(counts)


LEG = st.tuples(
    st.sampled_from([1, 2, 3, 6]),
    st.sampled_from([6, 12, 42]),
    st.integers(0, 90),
    st.dictionaries(st.sampled_from("abc"), st.integers(1, 5), min_size=1),
    st.sampled_from([1, 8, 512]),
    st.booleans(),
)


def check_chain(index, legs, *, endless, shuffle, max_passes):
    """Each leg restarts with other ranks, batch size and lanes, and new shares, live or not."""
    state, batches = None, []
    for ranks, batch, steps, shares, lanes, is_live in legs:
        options = {"endless": endless, "shuffle": shuffle, "read": ReadOptions(lanes=lanes)}
        options |= {"padding": True, "max_passes": max_passes}
        if not endless:
            options["select_sources"] = list(shares)
        else:
            shares = {"a": 1} | shares  # It has no limit.
            # Live shares outlast a restart with the same arguments, and no leg's are 6 to 1.
            options["probabilities"] = {"a": 6, "b": 1} if is_live else shares
        samplers, alone = (pooled(index, batch, n, state, **options) for n in (ranks, 1))
        for sampler in (*samplers, *alone) if endless and is_live else ():
            sampler.set_probabilities(shares)
        run = global_batches(samplers, steps)
        assert run == global_batches(alone, steps)
        for step in run:
            assert len({label(text).partition("/")[2] for text in step}) == 1
            assert len(step) == batch or max_passes or not endless
            assert {*map(source, step)} <= shares.keys()
        batches += run
        state = samplers[0].state_dict()
        assert all(sampler.state_dict() == state for sampler in samplers)
    sizes = sizes_of(index)
    for name, steps in rows_by_partition(batches).items():
        assert_whole_passes(steps, [sizes[name]])
        limit = (max_passes or {}).get(name.partition("/")[0], np.inf)
        assert sum(map(len, steps)) <= limit * sizes[name]


@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("data", ["plain", "bucketed"])
@pytest.mark.parametrize(
    ("endless", "max_passes"), [(True, None), (True, {"b": 1, "c": 2.5}), (False, None)]
)
def test_through_any_changes_each_record_comes_once_a_pass_on_any_ranks(
    request, data, endless, max_passes, examples
):
    index = request.getfixturevalue(data)

    @settings(max_examples=examples)
    @given(st.lists(LEG, min_size=2, max_size=4), st.sampled_from([True, True, False]))
    def check(legs, shuffle):
        check_chain(index, legs, endless=endless, shuffle=shuffle, max_passes=max_passes)

    check()


@pytest.mark.parametrize("count", [3, 1000])
def test_every_source_is_within_2_records_of_its_share_at_every_step(tmp_path, count):
    (model,) = write_index(tmp_path, {"model": 50}).root.sources
    index = commit(Location.of(tmp_path), [replace(model, name=f"s{n}") for n in range(count)])
    shares = np.random.default_rng(count).random(count) ** 6
    probabilities = dict(zip(index.sources, shares, strict=True))
    (sampler,) = pooled(index, 100, probabilities=probabilities)
    due = np.arange(1, 301)[:, None] * 100 * shares / shares.sum()
    assert np.abs(drawn_by_source(sampler, 300).cumsum(axis=0) - due).max() < 2


def test_shares_stay_exact_when_they_change_at_every_step(plain):
    shares = np.random.default_rng(0).random((200, 3)) ** 4 + 1e-3
    curriculum = {step: dict(zip("abc", row, strict=True)) for step, row in enumerate(shares)}
    (sampler,) = pooled(plain, 5, probabilities=curriculum)
    due = (5 * shares / shares.sum(axis=1, keepdims=True)).cumsum(axis=0)
    assert np.abs(drawn_by_source(sampler, 200).cumsum(axis=0) - due).max() < 2


def test_with_buckets_shares_are_within_a_hundredth_after_1000_steps(bucketed):
    (sampler,) = pooled(bucketed, 24, probabilities={"a": 5, "b": 3, "c": 2})
    drawn = drawn_by_source(sampler, 1000).sum(axis=0)
    assert drawn / drawn.sum() == pytest.approx([0.5, 0.3, 0.2], abs=0.005)


def test_a_stage_and_a_live_change_begin_at_their_very_step(plain):
    (sampler,) = pooled(plain, 4, probabilities={0: {"a": 1}, 300: {"b": 1}})
    sampler.seek(299)
    assert [{*map(source, step)} for step in global_batches([sampler], 2)] == [{"a"}, {"b"}]
    sampler.set_probabilities({"c": 1})
    assert {*map(source, *global_batches([sampler], 1))} == {"c"}


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_ranks_batch_holds_the_mix(plain, shuffle):
    for sampler in pooled(plain, 64, 4, probabilities={"a": 3, "b": 1}, shuffle=shuffle):
        for batch in take(sampler, 30):
            assert 2 <= sum(record["__source__"] == "b" for record in batch) <= 6


def test_a_rank_keeps_to_its_lanes(tmp_path):
    index = write_index(tmp_path, {"a": 16_384, "b": 8192}, run_rows=64)
    samplers = pooled(index, 256, 4, read=ReadOptions(lanes=48))
    runs = [
        {(label(text), int(text.rpartition("-")[2]) // 64) for step in own for text in step}
        for own in (global_batches([sampler], 96) for sampler in samplers)
    ]
    assert sum(map(len, runs)) < 1.35 * len(set().union(*runs))


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_has_each_record_once_and_one_short_step_for_each_bucket(bucketed, drop_last):
    samplers = pooled(bucketed, 8, 2, endless=False, drop_last=drop_last)
    steps = global_batches(samplers)
    drawn = Counter(itertools.chain(*steps))
    rests = [709 % 8, 509 % 8, 91 % 8, 10 % 8]
    assert sorted(len(step) for step in steps if len(step) < 8) == (
        [] if drop_last else sorted(rests)
    )
    assert (len(drawn), drawn.total()) == (1319 - drop_last * sum(rests),) * 2
    assert len(steps) == len(samplers[0])


def test_a_budget_gives_a_pooled_bucket_the_batch_that_fits_every_source(tmp_path):
    sources = {name: [{"length": n}] * 50 for name, n in [("short", 2), ("long", 10)]}
    sampler = MultiLevelBatchSampler(
        build_index(sources, tmp_path), Budget("length", 40), mix="record"
    )
    assert sorted(record["length"] for record in next(iter(sampler))) == [2, 2, 10, 10]


def test_min_bucket_counts_the_pooled_bucket(bucketed):
    (sampler,) = pooled(bucketed, 8, min_bucket=100)
    assert sampler.stats()["left_out"] == {"b": {"buckets": 1, "records": 91}}
    labels = rows_by_partition(global_batches([sampler], 200))
    assert labels.keys() == {"a/x", "a/y", "b/x", "b/y", "c"}


@pytest.mark.parametrize("record_format", ["numpy", "arrow"])
def test_columns_hold_the_same_records_as_dicts(bucketed, record_format):
    (columns,) = pooled(bucketed, 12, record_format=record_format)
    batches = [batch["text"] for batch in take(columns, 150)]
    batches = [batch.to_pylist() for batch in batches] if record_format == "arrow" else batches
    assert batches == global_batches(pooled(bucketed, 12), 150)


def test_seeking_is_exact_and_the_state_stays_small(bucketed):
    (sampler,) = pooled(bucketed, 12)
    drawn = global_batches([sampler], 300)
    sampler.seek(211)
    assert global_batches([sampler], 89) == drawn[211:]
    sampler.seek(10**15)
    assert len(*global_batches([sampler], 1)) == 12
    assert len(json.dumps(sampler.state_dict())) < len(json.dumps(sampler.state_dict(step=1))) + 16


def test_plan_sample_and_locate_agree_with_the_sampler(bucketed):
    job = [bucketed.url, "--batch-size", 4, "--world-size", 3, "--steps", 150, "--mix", "record"]
    job += ["--prob", "a=2", "--prob", "b=2", "--prob", "c=1", "--max-passes", "b=1.5"]
    options = {"probabilities": {"a": 2, "b": 2, "c": 1}, "max_passes": {"b": 1.5}}
    runs = [take(sampler, 150) for sampler in pooled(bucketed, 12, 3, **options)]
    assert mlindex("sample", *job, "--rank", 2).lines == list(itertools.chain(*runs[2]))
    uses = [
        (record["text"], step, rank, place)
        for rank, run in enumerate(runs)
        for step, batch in enumerate(run)
        for place, record in enumerate(batch)
        if "__padding__" not in record
    ]
    planned = json.loads(mlindex("plan", *job, "--json").out)["sources"]
    assert {name: one["drawn"] for name, one in planned.items()} == Counter(
        source(u[0]) for u in uses
    )
    assert planned["b"]["runs_out_at"] == 1 + max(use[1] for use in uses if source(use[0]) == "b")
    for text in ("a/x-5", "b/x-3", "b/z-90", "c-9"):
        found = mlindex("locate", *job, "--where", f"text=={text}").lines
        expected = sorted(use[1:] for use in uses if use[0] == text)
        assert [(use["step"], use["rank"], use["place"]) for use in found] == expected


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    records = [{"id": n, "label": f"class {n % 4}"} for n in range(200)]
    folder = tmp_path_factory.mktemp("classes")
    return build_index(records, folder, source_by="label", holdout={"val": 0.2}, holdout_key="id")


@pytest.mark.parametrize("kind", [MultiLevelBatchSampler, MultiLevelBatchSamplerMultiSource])
def test_sources_made_by_source_by_need_a_choice_of_mix(classes, kind):
    with pytest.raises(ArgumentError, match=r"--source-by.*mix='record'.*mix='batch'"):
        take(kind(classes, 8), 1)
    for mix, labels in [("record", 4), ("batch", 1)]:
        chosen, resumed = kind(classes, 16, mix=mix), kind(classes, 16)
        assert len({record["label"] for record in next(iter(chosen))}) == labels
        resumed.load_state_dict(chosen.state_dict())
        assert take(resumed, 3) == take(chosen, 3)
    assert take(kind(classes.sources["class 1"], 8), 1)
    assert take(kind(classes, 8, split="val"), 1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes = {"web/en": 300, "web/de/a": 60, "web/de/b": 40, "code": 100, "code/old": 100}
    return write_index(tmp_path_factory.mktemp("folders"), sizes)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"probabilities": {"web": 0.6, "code": 0.4}}, [450, 90, 60, 400, 0]),
        ({"probabilities": {"web": 0.5, "web/de": 0.3, "code/": 0.2}}, [500, 180, 120, 0, 200]),
        (
            {"weights": {"web": 2, "web/de/b": 5, "code/old": 0.8, "code": 0}},
            [600, 120, 200, 0, 80],
        ),
        ({"select_sources": "web"}, [750, 150, 100, 0, 0]),
        ({"select_sources": "web", "max_passes": {"web/de": 1}}, [900, 60, 40, 0, 0]),
    ],
)
def test_a_name_may_be_a_folder_of_sources(folders, options, expected):
    (sampler,) = pooled(folders, 1, **options)
    assert drawn_by_source(sampler, 1000).sum(axis=0).tolist() == expected


def test_a_folder_may_get_its_share_live_and_keeps_it(folders):
    (sampler,) = pooled(folders, 10)
    sampler.set_probabilities({"web/de": 1})
    (resumed,) = pooled(folders, 10, state=sampler.state_dict())
    assert Counter(map(label, *global_batches([resumed], 1))) == {"web/de/a": 6, "web/de/b": 4}
    with pytest.raises(ArgumentError, match="Unknown source 'we'"):
        sampler.set_probabilities({"we": 1})


@pytest.mark.parametrize("mix", ["batch", "record"])
@pytest.mark.parametrize(
    "options", [{"endless": False}, {"max_passes": {"b": 0.5}, "share_by": "n"}]
)
def test_consumed_counts_all_ranks_and_restarts(tmp_path, mix, options):
    sizes = {"a": 90, "b": 40}
    sources = {s: [{"text": f"{s}-{n}", "n": 3} for n in range(size)] for s, size in sizes.items()}
    index, state, drawn = build_index(sources, tmp_path), None, Counter()
    for batch, ranks in [(6, 3), (8, 2), (4, 4), (12, 1)]:
        samplers = on_ranks(index, batch, ranks, state, mix=mix, **options)
        for _ in range(2):
            drawn.update(map(source, itertools.chain(*global_batches(samplers, 4))))
            for sampler in samplers:
                sampler.seek(sampler.step)
            found = Loader(samplers[-1]).consumed()
            for name, size in sizes.items():
                expected = {"records": drawn[name], "passes": drawn[name] / size}
                expected |= {"amount": 3 * drawn[name]} if "share_by" in options else {}
                assert found[name] == pytest.approx(expected)
        state = samplers[0].state_dict()


@pytest.mark.parametrize("mix", ["batch", "record"])
def test_consumed_keeps_the_records_that_were_drawn_before_they_were_removed(tmp_path, mix):
    index, state, count = write_index(tmp_path, {"a": 30, "b": 9}), None, Counter()
    for _ in range(3):
        loader = Loader(*on_ranks(index, 4, 1, mix=mix), collate_fn=list)
        if state:
            loader.load_state_dict(state)
        count.update(record["__source__"] for batch in take(loader, 13) for record in batch)
        assert {name: own["records"] for name, own in loader.consumed().items()} == count
        state, index = loader.state_dict(), without_rows(index, {("a", None): [1, 7, 8, 12]})
