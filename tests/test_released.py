"""What users already hold: a stored index, saved states, and the orders of their seeds.

No later release may change a value here, or a file under tests/fixtures. A new format gets a new
folder beside the old ones.
"""

import hashlib
import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest

import mlindex as m
from tests import released
from tests.indexes import write_huge_index, write_index
from tests.sampling import global_batches, on_ranks, take

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
STATE_1, PICKLES = FORMAT_1.with_name("state-1"), FORMAT_1.with_name("pickles-1")
EVERY_KIND = json.loads((STATE_1 / "samplers.json").read_text())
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


PLAIN = ["large", "medium", "small"]
ORDERS = [
    ({}, "807b7e0597a67be0"),
    ({"seed": 0, "temperature": 2.5}, "6c86026e707a8717"),
    ({"weights": {"small": 300, "large": 0.1}, "read": m.ReadOptions(lanes=4)}, "2e7fca9ff3a09dd6"),
    ({"probabilities": {0: {"large": 0.01, "small": 0.99}, 500: {"large": 1}}}, "e1b3ecc343c872f0"),
    ({"mix": "rank"}, "b4cddcf862d1b192"),
    ({"mix": "record", "select_sources": PLAIN}, "f259e5a5cb9349f0"),
    ({"endless": False}, "33b1b2a07b670f36"),
    ({"endless": False, "drop_last": True, "select_sources": PLAIN[:2]}, "911f599c608eafb7"),
]


@pytest.mark.parametrize(("options", "pinned"), ORDERS)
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


@pytest.mark.parametrize("name", released.SAMPLERS)
def test_every_kind_of_sampler_keeps_its_order(name, tmp_path):
    assert digest(released.drawn(released.make(name, tmp_path), 60)) == EVERY_KIND[name]["order"]


@pytest.mark.filterwarnings("ignore::mlindex.MlindexWarning")
@pytest.mark.parametrize("name", released.SAMPLERS)
def test_every_kind_of_state_goes_on_and_is_still_written_as_version_1(name, tmp_path):
    for saved in EVERY_KIND[name]["states"]:
        sampler = released.make(name, tmp_path)
        sampler.load_state_dict(saved["state"])
        assert without_history(sampler.state_dict()) == without_history(saved["state"])
        assert digest(released.drawn(sampler, 25)) == saved["next"]


def without_history(state):
    """Compressed bytes may differ from one zlib to another."""
    children = [without_history(child) for child in state.get("samplers", [])]
    return state | {"history": bool(state.get("history")), "samplers": children}


def test_a_secret_poisson_samplers_state_goes_on():
    sampler = m.UniformWithReplacementSampler(num_samples=200, sample_rate=0.05)
    sampler.load_state_dict(json.loads((STATE_1 / "secret-poisson.json").read_text()))
    assert (sampler.epoch, len(list(sampler))) == (1, 13)


def unpickled(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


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
