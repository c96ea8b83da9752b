"""What someone gets who passes no options: the right result, or a stop that says what to pass."""

import inspect
import itertools
import pickle
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from mlindex import (
    ArgumentError,
    Loader,
    MlindexWarning,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    ReadOptions,
    StateError,
    build_index,
)
from mlindex.storage import Location
from tests import released
from tests.commands import mlindex
from tests.indexes import without_rows, write_index
from tests.sampling import global_batches, on_ranks, take, texts

SMALL_BUCKETS = {"en": {"x": 900, "y": 300}, "mt": {f"b{n}": 1 + 3 * n for n in range(12)}}


def everything(index):
    return Counter(record["text"] for record in index)


def test_an_epochs_worth_of_endless_steps_misses_almost_nothing(tmp_path):
    index = write_index(tmp_path, {f"s{n}": 400 for n in range(8)})
    drawn = global_batches(on_ranks(index, 32, 1), 100)
    assert len({*itertools.chain(*drawn)}) >= 0.96 * 3200


def test_a_state_keeps_its_window_unless_another_is_given(tmp_path):
    index = write_index(tmp_path, {"a": 50, "b": 70})
    (first,) = on_ranks(index, 2, 1, window=100)
    take(first, 7)
    assert take(*on_ranks(index, 2, 1, first.state_dict()), 99) == take(first, 99)
    with pytest.raises(StateError, match="window=100"):
        on_ranks(index, 2, 1, first.state_dict(), window=16)


@pytest.mark.parametrize("mix", ["batch", "rank"])
def test_a_curriculum_repays_the_steps_that_it_owes(tmp_path, mix):
    stages = {16 * n: {"a": 1, "b": 40 + n} for n in range(100)}
    index = write_index(tmp_path, {"a": 50, "b": 70})
    drawn = global_batches(on_ranks(index, 1, 1, probabilities=stages, mix=mix), 1600)
    due = sum(16 / (41 + n) for n in range(100))
    assert sum(step[0].startswith("a") for step in drawn) == pytest.approx(due, abs=3)


def test_a_sampler_and_a_loader_go_on_alike_with_new_shares(tmp_path):
    index = write_index(tmp_path, {"a": 50, "b": 70})
    (first,) = on_ranks(index, 2, 1, window=1024)
    take(first, 300)
    shares = {"probabilities": {"a": 9, "b": 1}}
    (bare,) = on_ranks(index, 2, 1, first.state_dict(), **shares)
    loader = Loader(*on_ranks(index, 2, 1, **shares), collate_fn=list)
    loader.load_state_dict(Loader(first).state_dict())
    assert take(loader, 400) == take(bare, 400)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    rows = [
        {"text": f"r-{n}", "kind": f"k{min(n % 40, 9)}", "part": "val" if n < 83 else "train"}
        for n in range(200)
    ]
    return build_index(rows, tmp_path_factory.mktemp("held"), split_field="part", bucket="kind")


def test_a_held_out_split_ends_after_each_record_has_come_once(held_out):
    sampler = MultiLevelBatchSampler(held_out, 8, split="val")
    for _ in range(2):
        assert Counter(itertools.chain(*map(texts, sampler))) == everything(sampler.index)
    endless = MultiLevelBatchSampler(held_out, 8, split="val", endless=True)
    assert len(take(endless, 100)) == 100
    sampler.load_state_dict(endless.state_dict())
    assert take(sampler, 100) == take(endless, 100)


def test_shares_of_a_held_out_split_need_a_choice_or_a_state(held_out):
    options = {"split": "val", "probabilities": {"default": 1}}
    with pytest.raises(ArgumentError, match=r"held out.*excludes probabilities.*endless=True"):
        take(*on_ranks(held_out, 8, 1, **options), 1)
    (endless,) = on_ranks(held_out, 8, 1, endless=True, **options)
    assert take(*on_ranks(held_out, 8, 1, endless.state_dict(), **options), 50) == take(endless, 50)


@pytest.mark.parametrize("mix", ["batch", "record"])
@pytest.mark.parametrize("options", [{"split": "val"}, {"endless": False, "shuffle": False}])
def test_evaluation_that_needs_padding_must_choose(held_out, options, mix):
    options = options | {"mix": mix}
    for sampler in on_ranks(held_out, 16, 8, **options):
        with pytest.raises(ArgumentError, match=r"padding=True.*padding=False"):
            take(sampler, 1)
    padded = [list(sampler) for sampler in on_ranks(held_out, 16, 8, padding=True, **options)]
    assert len({*map(len, padded)}) == 1
    samplers = on_ranks(held_out, 16, 8, padding=False, **options)
    lengths, runs = list(map(len, samplers)), list(map(list, samplers))
    assert lengths == list(map(len, runs))
    assert len({*lengths}) > 1
    assert runs == [[batch for batch in run if texts(batch)] for run in padded]
    drawn = Counter(record["text"] for run in runs for batch in run for record in batch)
    assert drawn == everything(samplers[0].index)
    assert all(sampler.state_dict() == samplers[0].state_dict() for sampler in samplers)


def test_only_evaluation_that_would_repeat_a_record_must_choose(held_out):
    assert global_batches(on_ranks(held_out, 16, 8, endless=False))
    assert global_batches(on_ranks(held_out, 16, 2, split="val"))
    with pytest.raises(ArgumentError, match=r"padding=False .* needs endless=False"):
        on_ranks(held_out, 16, 8, padding=False)


@pytest.mark.parametrize("mix", ["batch", "record"])
@pytest.mark.parametrize("passes", [1, 4])
def test_max_passes_gives_every_record_its_whole_passes(tmp_path, passes, mix):
    index = write_index(tmp_path, SMALL_BUCKETS)
    options = {"max_passes": {"mt": passes}, "probabilities": {"en": 1, "mt": 1}, "mix": mix}
    drawn = Counter(itertools.chain(*global_batches(on_ranks(index, 32, 4, **options), 120)))
    limited = {text: count for text, count in drawn.items() if text.startswith("mt")}
    assert limited == dict.fromkeys(everything(index.sources["mt"]), passes)


@pytest.mark.parametrize("mix", ["batch", "record"])
def test_a_job_with_limits_resumes_at_any_step(tmp_path, mix):
    index = write_index(tmp_path, SMALL_BUCKETS)
    options = {"max_passes": {"mt": 1.5}, "probabilities": {"en": 1, "mt": 3}, "mix": mix}
    (whole,), state, resumed = on_ranks(index, 16, 1, **options), None, []
    for _ in range(50):
        samplers = on_ranks(index, 16, 1, state, **options)
        resumed += global_batches(samplers, 1)
        state = samplers[0].state_dict()
    assert resumed == global_batches([whole], 50)


@pytest.mark.parametrize(("mix", "most"), [("batch", 12), ("record", 40)])
def test_a_limit_on_many_buckets_takes_few_phases(tmp_path, mix, most):
    sizes = {"en": 100, "mt": {f"b{n}": 5 + n % 37 for n in range(150)}}
    (sampler,) = on_ranks(write_index(tmp_path, sizes), 8, 1, max_passes={"mt": 3}, mix=mix)
    assert len(sampler.machine.steps.stream.timeline.phases) <= most


def test_drop_last_stops_if_it_would_never_draw_over_a_twentieth(tmp_path):
    index = write_index(tmp_path, SMALL_BUCKETS)
    options = {"endless": False, "drop_last": True}
    with pytest.raises(ArgumentError, match=r"never draws 176 of 1,410 records.*min_bucket=32"):
        on_ranks(index, 32, 1, **options)
    assert len(*on_ranks(index, 32, 1, min_bucket=32, **options)) == 28 + 9 + 1
    with pytest.warns(MlindexWarning, match="never draws 35 of 1,410"):
        on_ranks(index, 16, 1, **options)


@pytest.mark.parametrize("folder", ["", "coco/"])
def test_sources_called_train_and_test_must_be_chosen(tmp_path, folder):
    train, test = f"{folder}train", f"{folder}test"
    index = write_index(tmp_path, {train: 50, test: 20, "more": 9})
    with pytest.raises(ArgumentError, match=f"'{train}' and '{test}'.*select_sources"):
        MultiLevelBatchSampler(index, 2)
    for options in ({"temperature": 2}, {"weights": {"more": 2}}):
        with pytest.raises(ArgumentError, match="would draw both"):
            on_ranks(index, 2, 1, **options)
    for options in (
        {"select_sources": train},
        {"select_sources": [train, test]},
        {"probabilities": {train: 9, test: 1}},
        {"weights": {test: 0}},
    ):
        assert take(*on_ranks(index, 2, 1, **options), 1)
    assert take(MultiLevelBatchSampler(index.sources[test], 2), 1)


def test_an_epoch_of_the_source_test_beside_train_is_an_evaluation(tmp_path):
    index = write_index(tmp_path, {"train": 50, "test": 17, "docs/dev": 17})
    with pytest.raises(ArgumentError, match="needs 3 repeated records"):
        take(on_ranks(index, 8, 4, select_sources="test", endless=False)[0], 1)
    assert take(on_ranks(index, 8, 4, select_sources="docs/dev", endless=False)[0], 1)


def test_a_state_of_mix_rank_does_not_get_a_limit_past_its_stop(tmp_path):
    index = write_index(tmp_path, {"a": 50, "b": 20})
    state = on_ranks(index, 4, 2, mix="rank")[0].state_dict(step=3)
    with pytest.raises(StateError, match=r"saved with mix='rank'.*max_passes"):
        on_ranks(index, 4, 2, state, max_passes={"b": 1})


def test_a_missing_argument_names_the_sampler():
    with pytest.raises(TypeError, match=r"MultiLevelBatchSampler\(\).*batch_size"):
        MultiLevelBatchSampler("index")


def test_a_job_goes_on_when_an_update_empties_a_source_that_has_a_share(tmp_path):
    index = write_index(tmp_path, {"a": 30, "b": 9})
    shares = {"probabilities": {"a": 1, "b": 1}}
    samplers = on_ranks(index, 2, 1, **shares)
    drawn = global_batches(samplers, 5)
    without_rows(index, {("b", None): range(9)})
    for _ in range(2):
        with pytest.warns(MlindexWarning, match="has emptied 'b'. The job goes on"):
            samplers = on_ranks(tmp_path, 2, 1, samplers[0].state_dict(), **shares)
        samplers[0].set_probabilities({"a": 2, "b": 1})
        drawn += global_batches(samplers, 10)
    assert all(text.startswith("a") for step in drawn[5:] for text in step)
    assert len({*[text for step in drawn for text in step if text.startswith("a")][:30]}) == 30
    with pytest.raises(ArgumentError, match="'b' is empty"):
        take(*on_ranks(tmp_path, 2, 1, **shares), 1)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return released.large_manifest(tmp_path_factory.mktemp("large"))


def test_reading_in_order_stops_on_a_source_that_was_shuffled_by_default(large, tmp_path):
    with pytest.raises(ArgumentError, match=r"--no-shuffle.*--shuffle.*shuffle=True"):
        MultiLevelBatchSampler(build_index(large, tmp_path / "default"), 2, shuffle=False)
    for shuffle in (True, False):
        index = build_index(large, tmp_path / str(shuffle), shuffle=shuffle)
        assert take(MultiLevelBatchSampler(index, 2, shuffle=False), 1) == [index[:2]]


def test_a_manifest_is_shuffled_only_if_its_sampler_shuffles(large):
    in_order = MultiLevelBatchSampler(large, 3, shuffle=False)
    assert [record["id"] for record in next(iter(in_order))] == [0, 1, 2]
    assert MultiLevelBatchSampler(large, 3).index[:3] != in_order.index[:3]


def test_a_state_that_a_rebuild_has_made_unfit_names_no_shuffle(large, tmp_path):
    state = MultiLevelBatchSampler(
        build_index(large, tmp_path / "a", shuffle=False), 2
    ).state_dict()
    with pytest.raises(StateError, match="build it again with --no-shuffle"):
        MultiLevelBatchSampler(build_index(large, tmp_path / "b"), 2).load_state_dict(state)


@pytest.mark.parametrize("shuffle", [None, False])
def test_plan_tells_of_a_large_source_that_was_not_shuffled(large, tmp_path, shuffle):
    index = build_index(large, tmp_path / "index", shuffle=shuffle)
    told = "did not shuffle" in mlindex("plan", index.url, "--batch-size", 8, "--steps", 9).err
    assert told == (shuffle is False)
    assert mlindex("build", index.url, "-o", tmp_path / "new", "--shuffle").status == 0
    assert not mlindex("plan", tmp_path / "new", "--batch-size", 8, "--steps", 9).err


def test_replacing_one_read_option_leaves_the_others_unset(tmp_path):
    disk = Location.of(tmp_path)
    for options in (replace(ReadOptions(), lanes=8), pickle.loads(pickle.dumps(ReadOptions()))):
        assert (options.threads(disk), options.retry_policy) == (4, ReadOptions().retry_policy)
    given = pickle.loads(pickle.dumps(replace(ReadOptions(concurrency=64, retries=10), lanes=8)))
    assert (given.threads(disk), given.retry_policy.on_disks) == (64, True)


@pytest.mark.slow
def test_a_program_that_keeps_an_iterator_ends_in_silence(tmp_path):
    # `os` is emptied after the modules of mlindex are.
    program = (
        "import os, sys, mlindex\n"
        "os.kept = iter(mlindex.MultiLevelBatchSampler(sys.argv[1], 2))\n"
        "next(os.kept)"
    )
    index = write_index(tmp_path, {"a": 50})
    done = subprocess.run(
        [sys.executable, "-c", program, index.url], capture_output=True, check=True
    )
    assert done.stderr == b""


def test_help_shows_each_argument():
    single = inspect.signature(MultiLevelBatchSampler).parameters
    assert list(single)[:5] == ["index_file", "batch_size", "rank", "seed", "num_replicas"]
    more = inspect.signature(MultiLevelBatchSamplerMultiSource).parameters.keys() - single
    assert {"probabilities", "max_passes"} < more
