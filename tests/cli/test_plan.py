"""`plan`, `sample` and `locate` with budgets, shares by amount and limits."""

import json
from collections import Counter
from itertools import chain

import pytest

from mlindex import Budget, Loader, MultiLevelBatchSamplerMultiSource, build_index
from tests.commands import mlindex
from tests.indexes import with_rows, without_rows, write_index
from tests.sampling import on_ranks, take, texts

FLAGS = "--budget duration=40 --max-records 16 --share-by duration --prob en=3 --prob cy=1"
FLAGS += " --max-passes cy=2 --min-bucket 20 --window 32"
OPTIONS = {"share_by": "duration", "probabilities": {"en": 3, "cy": 1}, "max_passes": {"cy": 2}}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    durations = {"en": [1.0, 2.0, 4.0, 8.0] * 200 + [30.0] * 3, "cy": [2.0, 6.0] * 60}
    records = {
        name: [{"id": f"{name}{n}", "duration": d} for n, d in enumerate(own)]
        for name, own in durations.items()
    }
    return build_index(records, tmp_path_factory.mktemp("plan"), bucket="duration:2.5,10")


def sampler_of(index):
    budget = Budget("duration", 40, max_records=16)
    return MultiLevelBatchSamplerMultiSource(index, budget, min_bucket=20, window=32, **OPTIONS)


def test_plan_counts_hours_padding_and_the_step_at_which_a_source_runs_out(index):
    batches, seconds = take(sampler_of(index), 400), Counter()
    for batch in batches:
        seconds[batch[0]["__source__"]] += sum(record["duration"] for record in batch)
    facts = mlindex("plan", index.url, *FLAGS.split(), "--steps", 400, "--json").json
    en, cy = facts["sources"]["en"], facts["sources"]["cy"]
    assert cy["hours"] * 3600 == pytest.approx(seconds["cy"])
    assert en["amount"] == pytest.approx(seconds["en"], rel=0.01)
    assert (en["padding"], cy["padding"]) == pytest.approx((0.25, 0))
    last = max(step for step, batch in enumerate(batches) if batch[0]["__source__"] == "cy")
    assert (en["runs_out_at"], cy["runs_out_at"]) == (None, last + 1)
    assert facts["left_out"] == {"en": {"buckets": 1, "records": 3}}
    text = mlindex("plan", index.url, *FLAGS.split(), "--steps", 400).out
    assert text.splitlines()[2].split()[-7:] == [
        "hours",
        "of",
        "all",
        "padding",
        "runs",
        "out",
        "at",
    ]
    assert "leaves out 3 records in 1 bucket" in text


def test_flags_a_config_and_a_state_give_what_the_sampler_draws(index, tmp_path):
    sampler = sampler_of(index)
    (tmp_path / "state").write_text(json.dumps(sampler.state_dict()))
    (tmp_path / "job.yaml").write_text(
        "NAME: MultiLevelBatchSamplerMultiSource\nMIN_BUCKET: 20\nWINDOW: 32\n"
        "BATCH_SIZE: {FIELD: duration, LIMIT: 40, MAX_RECORDS: 16}\n"
        + "".join(f"{key.upper()}: {json.dumps(value)}\n" for key, value in OPTIONS.items())
    )
    batches = take(sampler, 250)
    steps = [step for step, batch in enumerate(batches) for r in batch if r["id"] == "cy7"]
    assert len(steps) == 2
    files = (["--config", tmp_path / "job.yaml"], ["--state", tmp_path / "state"])
    for flags in (FLAGS.split(), *files):
        job = [index.url, *flags, "--start-step", 0, "--steps", 250]
        assert mlindex("sample", *job).lines == [record for batch in batches for record in batch]
        assert [u["step"] for u in mlindex("locate", *job, "--where", "id==cy7").lines] == steps


def warnings_of(tmp_path, steps, **keys):
    index = build_index({name: [{"n": n} for n in range(99)] for name in "ab"}, tmp_path / "index")
    config = {"NAME": "MultiLevelBatchSamplerMultiSource", "BATCH_SIZE": 1} | keys
    (tmp_path / "job.json").write_text(json.dumps(config))
    job = [index.url, "--config", tmp_path / "job.json", "--steps", steps, "--json"]
    return " ".join(mlindex("plan", *job).json["warnings"])


def test_plan_reports_a_late_stage(tmp_path):
    stages = {0: {"a": 1, "b": 1}, 700: {"a": 1, "b": 3}}
    notes = warnings_of(tmp_path, 1500, PROBABILITIES=stages, MIX="rank")
    assert "step 700 begins at step 704. To begin on time, use --window 700" in notes


def test_many_buckets_keep_their_order_and_share_their_warnings(tmp_path):
    index = build_index([{"n": n} for n in range(12) for _ in range(n + 1)], tmp_path, bucket="n")
    facts = mlindex("plan", tmp_path, "--batch-size", 10, "--steps", 1024, "--json").json
    assert list(facts["sources"]["default"]["buckets"]) == list(index.sources["default"].buckets)
    repeated, small = facts["warnings"]
    assert repeated.startswith("Source 'default' is repeated 131 times.")
    assert small.startswith("9 buckets of 'default' are smaller than a batch")
    assert "57.7% of the records. At worst, bucket '0' of 'default'" in small


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--budget duration=40 --batch-size 2", "only one of"),
        ("--batch-size 2 --max-records 2", "needs a --budget"),
        ("--budget duration=20", "is 30.0, over the budget of 20"),
        ("--batch-size 2 --count id", "write len(id)"),
        ("--batch-size 2 --max-passes cy=1 --mix rank", "--max-passes needs --mix batch"),
    ],
)
def test_a_mistake_gets_one_clear_message(index, words, message):
    outcome = mlindex("plan", index.url, "--steps", 9, *words.split())
    assert outcome.status
    assert message in outcome.err


@pytest.mark.parametrize(
    "options",
    [{}, {"endless": False}, {"endless": False, "drop_last": True}, {"shuffle": False}],
)
@pytest.mark.parametrize(("start", "steps"), [(7, 9), (20, 15), (7, 200)])
def test_plan_does_not_count_the_slots_of_removed_records(tmp_path, options, start, steps):
    index = write_index(tmp_path, {"a": 403, "b": {"x": 95, "y": 60}})
    state = on_ranks(index, 10, 1, **options)[0].state_dict(step=7)
    (tmp_path / "state").write_text(json.dumps(state))
    without_rows(index, {("a", None): range(0, 403, 3), ("b", "x"): range(50)})
    job = [tmp_path, "--state", tmp_path / "state", "--start-step", start, "--steps", steps]
    records = [r for r in mlindex("sample", *job).lines if "__padding__" not in r]
    sources = mlindex("plan", *job, "--json").json["sources"]
    assert Counter({name: source["drawn"] for name, source in sources.items()}) == Counter(
        record["__source__"] for record in records
    )
    assert len(records) < 10 * steps
    assert sources["a"]["records"] == 268


def test_plan_estimates_the_empty_slots_of_a_long_stretch(tmp_path, monkeypatch):
    monkeypatch.setattr("mlindex.stream.forecast._MOST_LOOKED_UP", 100)
    index = write_index(tmp_path, {"a": 4000})
    (tmp_path / "state").write_text(json.dumps(on_ranks(index, 10, 1)[0].state_dict(step=7)))
    without_rows(index, {("a", None): range(0, 4000, 4)})
    job = [tmp_path, "--state", tmp_path / "state", "--steps", 300]
    drawn = mlindex("plan", *job, "--json").json["sources"]["a"]["drawn"]
    assert drawn == pytest.approx(len(mlindex("sample", *job).lines), rel=0.02)


@pytest.mark.parametrize("options", [{}, {"endless": False}])
@pytest.mark.parametrize("name", [("b", None), ("c", "y")])
def test_a_state_draws_again_what_was_emptied_and_refilled(tmp_path, name, options):
    index = write_index(tmp_path, {"a": 60, "b": 40, "c": {"x": 40, "y": 40}})
    state = on_ranks(index, 4, 1, **options)[0].state_dict(step=5)
    emptied = without_rows(index, {name: range(40)})
    state = on_ranks(emptied, 4, 1, state, **options)[0].state_dict(step=9)
    (tmp_path / "state").write_text(json.dumps(state))
    (sampler,) = on_ranks(with_rows(emptied, {name: 80}), 4, 1, state, **options)
    expected = [text for batch in take(chain(sampler, sampler), 70) for text in texts(batch)]
    outcome = mlindex("sample", tmp_path, "--state", tmp_path / "state", "--steps", 70)
    assert texts(outcome.lines) == expected
    assert "v3-3000000" in " ".join(expected)
    assert ("with 'b' (emptied, and then refilled)" in outcome.err) == (name[0] == "b")


@pytest.mark.filterwarnings("ignore:The shares differ")
@pytest.mark.parametrize(
    "options",
    [{}, {"endless": False}, {"select_sources": ["a", "b"]}, {"probabilities": {"a": 7, "b": 3}}],
)
def test_a_state_says_when_it_may_leave_out_a_new_source(tmp_path, options):
    def loader():
        sampler = MultiLevelBatchSamplerMultiSource(tmp_path / "index", 4, **options)
        return Loader(sampler, collate_fn=list)

    def sample(*flags):
        return mlindex("sample", tmp_path / "index", "--state", tmp_path / "state", *flags)

    sources = {name: [{"id": f"{name}{n}"} for n in range(40)] for name in "abc"}
    build_index({name: sources[name] for name in "ab"}, tmp_path / "index")
    before = loader()
    take(before, 5)
    (tmp_path / "state").write_text(json.dumps(before.state_dict()))
    assert not sample().err
    build_index({"c": sources["c"]}, tmp_path / "index", append=True)
    assert not sample("--start-step", 0, "--steps", 5).err

    resumed = loader()
    resumed.load_state_dict(before.state_dict())
    expected = [record["id"] for batch in take(resumed, 12) for record in batch]
    takes_all = any(name.startswith("c") for name in expected)
    assert takes_all == (options.keys() <= {"endless"})
    assert ("leave out 'c'" in sample("--steps", 12).err) == takes_all
    advised = [f"--select={name}" for name in "abc"] * takes_all
    assert [line["id"] for line in sample("--steps", 12, *advised).lines] == expected


@pytest.mark.parametrize("command", [["inspect"], ["plan", "--batch-size", 1, "--steps", 1024]])
def test_a_terminal_gets_the_sources_and_not_a_screenful_of_buckets(tmp_path, command):
    write_index(tmp_path, {"a": {str(n): 1 for n in range(51)}, "b": 5})
    out = mlindex(command[0], tmp_path, *command[1:]).out
    assert ["a", "(51", "buckets)", "51"] in [line.split()[:4] for line in out.splitlines()]
    assert "a / " not in out
    assert "--json also have each bucket" in out
