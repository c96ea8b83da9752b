"""What users already hold: a stored index, saved states, and the orders of their seeds.

No later release may change a value here, or a file under tests/fixtures. A new format gets a new
folder beside the old ones.
"""

import hashlib
import itertools
import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest

import mlindex as m
from tests import released
from tests.commands import mlindex
from tests.indexes import write_huge_index, write_index
from tests.sampling import assert_whole_passes, global_batches, on_ranks, rows_by_partition, take

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
STATE_1, PICKLES = FORMAT_1.with_name("state-1"), FORMAT_1.with_name("pickles-1")
EVERY_KIND = json.loads((STATE_1 / "samplers.json").read_text())
STATE_2 = FORMAT_1.with_name("state-2-more")
JOBS, LOADERS, OTHERS = (
    json.loads((STATE_2 / f"{name}.json").read_text()) for name in ("jobs", "loaders", "others")
)
STATE_3 = FORMAT_1.with_name("state-3")
SAVED = json.loads((FORMAT_1 / "expected.json").read_text())


def samplers(index):
    def by_shares():
        shares = {"art": 1, "photos": 3}
        return m.MultiLevelBatchSamplerMultiSource(index, 3, probabilities=shares, with_ids=True)

    return {
        "shares": by_shares(),
        "epochs": m.MultiLevelBatchSampler(index, 4, endless=False),
        "mixture": m.MixtureOfSamplers([by_shares(), m.LoopSampler(size=9)], [1, 1]),
        "lazy": m.DistributedSampler(index, 2, 1, lazy=True),
        "folds": m.MultiFoldDistributedSampler(index, 2, 2, 1),
        "eval": m.EvalDistributedSampler(index, 2, 1),
    }


@pytest.mark.parametrize("version", [1, 2])
def test_a_format_1_index_opens_whole(version):
    index = m.Index.open(FORMAT_1 / "index", version=version)
    assert list(index) == SAVED["records"][str(version)]
    assert m.verify_index(FORMAT_1 / "index", version=version).ok


@pytest.mark.parametrize("name", SAVED["states"])
def test_a_format_1_state_goes_on_as_it_would_have(name):
    sampler = samplers(m.Index.open(FORMAT_1 / "index"))[name]
    sampler.load_state_dict(SAVED["states"][name])
    assert take(sampler, 6) == SAVED["next"][name]


def test_a_format_1_index_can_grow_and_its_records_keep_their_fingerprint(tmp_path):
    old = m.Index.open(shutil.copytree(FORMAT_1 / "index", tmp_path / "old"))
    more = [{"path": "new.png", "extra": [1, "x"]}]
    grown = m.build_index({"art": more}, old.url, append=True).sources["art"]
    records = [{"path": r["path"], "extra": r["extra"]} for r in old.sources["art"]] + more
    assert (
        m.build_index(records, tmp_path / "new").sources["default"].fingerprint == grown.fingerprint
    )


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    sizes = {"large": 20_011, "medium": 4500, "small": 10, "shapes": {"tall": 700, "wide": 33}}
    return write_index(tmp_path_factory.mktemp("orders"), sizes, run_rows=512)


@pytest.fixture
def released_window(monkeypatch):
    """The default window was 1,024."""
    for module in ("records.arguments", "mixture"):
        monkeypatch.setattr(f"mlindex.samplers.{module}.DEFAULT_WINDOW", 1024)


PLAIN = ["large", "medium", "small"]
ORDERS = [
    ({}, "807b7e0597a67be0"),
    ({"seed": 0, "temperature": 2.5}, "6c86026e707a8717"),
    ({"weights": {"small": 300, "large": 0.1}, "read": m.ReadOptions(lanes=4)}, "2e7fca9ff3a09dd6"),
    ({"probabilities": {0: {"large": 0.01, "small": 0.99}, 500: {"large": 1}}}, "e1b3ecc343c872f0"),
    ({"mix": "rank"}, "b4cddcf862d1b192"),
    ({"mix": "record", "select_sources": PLAIN}, "b00d3528cb14a5b9"),  # Since version 3.
    ({"endless": False}, "33b1b2a07b670f36"),
    ({"endless": False, "drop_last": True, "select_sources": PLAIN[:2]}, "911f599c608eafb7"),
]


@pytest.mark.parametrize(("options", "pinned"), ORDERS)
@pytest.mark.usefixtures("released_window")
def test_a_seed_keeps_its_order(index, options, pinned):
    assert digest(global_batches(on_ranks(index, 24, 2, **options), 1100)) == pinned


def test_a_seed_keeps_its_order_over_a_trillion_records(tmp_path):
    sampler = m.MultiLevelBatchSampler(
        write_huge_index(tmp_path, [36, 250, 250, 63]), 3, with_ids=True
    )
    sampler.seek(10**9)
    assert [record["__row__"] for record in next(iter(sampler))] == [
        818987718288,
        128214776647,
        454366981764,
    ]


@pytest.mark.usefixtures("released_window")
@pytest.mark.parametrize("name", sorted(released.SAMPLERS.keys() - {"mix record"}))
def test_every_kind_of_sampler_keeps_its_order(name, tmp_path):
    assert digest(released.drawn(released.make(name, tmp_path), 60)) == EVERY_KIND[name]["order"]


@pytest.mark.filterwarnings("ignore::mlindex.MlindexWarning")
@pytest.mark.parametrize("name", released.SAMPLERS)
def test_every_kind_of_state_goes_on_and_is_written_as_version_3(name, tmp_path):
    for saved in EVERY_KIND[name]["states"]:
        sampler, again = released.make(name, tmp_path), released.make(name, tmp_path)
        sampler.load_state_dict(saved["state"])
        again.load_state_dict(state := sampler.state_dict())
        assert (state["state_version"], state["step"]) == (3, saved["state"]["step"])
        assert {digest(released.drawn(one, 25)) for one in (sampler, again)} == {saved["next"]}


def loader_of(sampler):
    has_records = sampler.machine.steps.yields in ("record lists", "columns")
    return m.Loader(sampler, None if has_records else range(2**62))


@pytest.mark.filterwarnings("ignore::mlindex.MlindexWarning")
@pytest.mark.parametrize("name", released.SAMPLERS)
def test_every_kind_of_loaders_state_goes_on(name, tmp_path):
    loader = loader_of(released.make(name, tmp_path))
    loader.load_state_dict(LOADERS[name]["loader"])
    assert digest(released.drawn(loader.sampler, 25)) == LOADERS[name]["next"]


@pytest.mark.parametrize("kind", ["state", "loader"])
@pytest.mark.parametrize("name", ["mixture, live", "mixture in order, live"])
def test_a_mixtures_live_shares_go_on(name, kind):
    loader = loader_of(released.mixture(keep_order="in order" in name))
    loader.load_state_dict(OTHERS[name][kind])
    assert digest(released.drawn(loader.sampler, 25)) == OTHERS[name]["next"]


def test_a_loader_of_positions_goes_on_in_its_epoch():
    sampler = m.DistributedSampler(released.DATA, 2, 1, seed=5)
    loader = m.Loader(sampler, released.DATA, batch_size=4, collate_fn=list)
    loader.load_state_dict(OTHERS["batches of positions"]["loader"])
    assert list(loader) == OTHERS["batches of positions"]["next"]


def test_the_state_of_a_large_manifest_goes_on_in_the_manifests_order(tmp_path):
    file, saved = released.large_manifest(tmp_path), OTHERS["large manifest"]
    first, second = (m.MultiLevelBatchSampler(file, 4) for _ in range(2))
    first.load_state_dict(saved["state"])
    drawn = take(first, 2)
    second.load_state_dict(first.state_dict())
    assert drawn + take(second, 3) == saved["next"]
    assert second.index[7] == {"id": 7, "label": 0}


# How many of the next 40 steps are as that release had them, where a correction changes the rest.
SAME_STEPS = {
    "record, at step 0": 0,
    "record, at a window's end": 0,
    "record, curriculum": 11,
    "record, live": 11,
    "curriculum": 19,
    "max_passes, running": 0,
    "max_passes, spent": 0,
}


def resumed_job(name, state, **changed):
    ranks = released.job(STATE_2 / "index", released.JOBS[name][1] | changed)
    for sampler in ranks:
        m.Loader(sampler).load_state_dict(state)
    return ranks


def passes_of(name, steps):
    """{(source, bucket): (its records, the rows of each step that drew on it)}"""
    index = m.Index.open(STATE_2 / "index", split=released.JOBS[name][1].get("split", "train"))
    labels, sizes = {}, {}
    for source in index.root.sources:
        rows = [(p, row) for p in source.partitions for row in range(p.rows)]
        for number, (partition, row) in enumerate(rows):
            sizes[label := f"{source.name}/{partition.bucket}"] = partition.rows
            labels[f"{source.name}-{number}"] = f"{label}-{row}"
    found = rows_by_partition([labels[record] for record in step] for step in steps)
    return {label: (sizes[label], rows) for label, rows in found.items()}


@pytest.mark.parametrize("kind", ["state", "loader"])
@pytest.mark.parametrize("name", released.JOBS)
def test_a_job_of_the_second_release_goes_on_with_no_repeat_or_gap(name, kind):
    saved, same = JOBS[name], SAME_STEPS.get(name, 40)
    ranks = resumed_job(name, saved[kind])
    drawn = released.global_steps(ranks, 5)
    drawn += released.global_steps(resumed_job(name, ranks[0].state_dict()), 35)
    assert drawn[:same] == saved["next"][:same]
    # Slots and ranks that choose for themselves have drawn whole passes only at a window's end.
    state = saved["state"]
    window = state.get("window", 1024)
    end = {"batch": 0, "record": -(-state["step"] // window) * window, "rank": 64}[state["mix"]]
    ranks = resumed_job(name, saved[kind])
    steps = saved["before"] + released.global_steps(ranks, max(end - state["step"], 0) + 200)
    steps = [[*itertools.chain(*steps[:end])], *(steps[end:] if state["mix"] != "rank" else [])]
    for label, (size, rows) in passes_of(name, steps).items():
        assert_whole_passes(rows, [size])
        if name.startswith("max_passes") and label.startswith("c"):
            assert sum(map(len, rows)) == 2 * size


@pytest.mark.filterwarnings("error:The shares differ")
def test_a_stage_that_an_earlier_state_still_waits_for_is_no_change_of_shares():
    state = dict(JOBS["record, curriculum"]["state"])
    state.pop("shares_digest", None)
    assert resumed_job("record, curriculum", state)[0].step == state["step"] > 10


def test_an_earlier_state_of_mix_record_changes_its_batch_size_at_its_windows_end():
    with pytest.raises(m.StateError, match="cannot change exactly before step 1,024"):
        resumed_job("record", JOBS["record"]["state"], batch_size=5)
    name = "record, at a window's end"
    ranks = resumed_job(name, JOBS[name]["state"], batch_size=5)
    assert len(*released.global_steps(ranks, 1)) == 10


def test_the_commands_follow_an_earlier_state_of_mix_record_into_the_new_rule(tmp_path):
    saved, file = JOBS["record, live"], tmp_path / "state.json"
    file.write_text(json.dumps(saved["state"]))
    steps = saved["before"] + released.global_steps(resumed_job("record, live", saved["state"]), 40)
    job = [STATE_2 / "index", "--state", file, "--start-step", 0, "--steps", len(steps)]
    printed = mlindex("sample", *job, "--with-ids").lines
    assert [f"{r['__source__']}-{r['__row__']}" for r in printed] == [*itertools.chain(*steps)]
    uses = mlindex("locate", *job, "--source", "b", "--row", 7).lines
    expected = [
        (n, slot) for n, step in enumerate(steps) for slot in range(6) if step[slot] == "b-7"
    ]
    assert [(use["step"], 3 * use["rank"] + use["place"]) for use in uses] == expected


@pytest.mark.parametrize("name", released.JOBS_3)
def test_a_job_of_state_version_3_keeps_its_order_and_goes_on(name):
    saved = json.loads((STATE_3 / "jobs.json").read_text())[name]
    step, options, live = released.JOBS_3[name]
    fresh, resumed = (released.job(STATE_3 / "index", options) for _ in range(2))
    assert released.steps_until(fresh, step, live) == saved["before"]
    for sampler in resumed:
        sampler.load_state_dict(saved["state"])
    assert released.global_steps(resumed, 40) == released.global_steps(fresh, 40) == saved["next"]


def test_a_secret_poisson_samplers_state_goes_on():
    sampler = m.UniformWithReplacementSampler(num_samples=200, sample_rate=0.05)
    sampler.load_state_dict(json.loads((STATE_1 / "secret-poisson.json").read_text()))
    assert (sampler.epoch, len(list(sampler))) == (1, 13)


def unpickled(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def test_a_pickled_budget_opens():
    saved = PICKLES.with_name("pickles-2") / "budget.pickle"
    assert pickle.loads(saved.read_bytes()) == m.Budget("duration", 300, 8)


def test_a_pickled_index_opens_whole():
    fsspec.filesystem("memory").put(str(FORMAT_1 / "index"), "/pickled-index", recursive=True)
    index, opened = unpickled("index"), m.Index.open(FORMAT_1 / "index")
    assert list(index) == index[:] == SAVED["records"]["2"]
    assert take(m.MultiLevelBatchSampler(index, 4), 9) == take(
        m.MultiLevelBatchSampler(opened, 4), 9
    )
    assert list(unpickled("source")) == list(opened.sources["art"])
    remote = unpickled("remote-index")
    assert (remote.url, remote.fingerprint) == ("s3://bucket/index", opened.fingerprint)
    assert [record["width"] for record in unpickled("converted-index")] == [3, 4]


def test_pickled_read_options_keep_their_values():
    options = unpickled("read-options")
    assert options == m.ReadOptions(lanes=8, retries=2, cache_dir="cache")
    assert take(
        m.MultiLevelBatchSampler(FORMAT_1 / "index", 4, read=replace(options, cache_dir=None)), 1
    )
