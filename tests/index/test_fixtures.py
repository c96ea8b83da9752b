"""An index with splits and an updated one, as they were first written.

No later release may change a file under tests/fixtures, or what is read from it.
"""

import json
import shutil
from pathlib import Path

import pytest

import mlindex as m
from mlindex.index.statistics import read_statistics
from tests.sampling import take

SPLITS = Path(__file__).parents[1] / "fixtures" / "format-2"
UPDATED = SPLITS.with_name("format-1-updated")
FORMAT_3 = SPLITS.with_name("format-3")


def expected(fixture):
    return json.loads((fixture / "expected.json").read_text())


def photos(*ids):
    kinds = ("tall", "wide")
    return [{"id": n, "path": f"{n}.png", "kind": kinds[n % 2], "score": n / 4} for n in ids]


def photo_ids(index):
    return {
        split: sorted(record["id"] for record in index.with_split(split).sources["photos"])
        for split in index.splits
    }


@pytest.mark.parametrize(("fixture", "version"), [(SPLITS, 2), (UPDATED, 1)])
def test_it_is_whole_and_has_its_statistics(fixture, version):
    index = m.Index.open(fixture / "index")
    assert json.loads((fixture / "index/index.json").read_text())["format_version"] == version
    assert m.verify_index(index.url).problems == {}
    for source in index.root.sources:
        statistics = read_statistics(index.folder, source)
        total = sum(statistics[p.fingerprint]["id"].total for p in source.partitions)
        assert total == sum(record["id"] for record in index.sources[source.name])


def test_each_split_keeps_its_records():
    index = m.Index.open(SPLITS / "index")
    found = {split: list(index.with_split(split)) for split in index.splits}
    assert found == expected(SPLITS)["records"]


def test_an_append_puts_each_key_in_the_split_that_it_had(tmp_path):
    old = m.Index.open(shutil.copytree(SPLITS / "index", tmp_path / "index"))
    grown = m.build_index({"photos": photos(*range(40), 41)}, old.url, append=True)
    # 7 and 41 were excluded by the build.
    assert photo_ids(grown) == {split: sorted(ids * 2) for split, ids in photo_ids(old).items()}


def test_a_state_from_before_two_updates_goes_on_as_it_did():
    saved, index = expected(UPDATED), m.Index.open(UPDATED / "index")
    assert list(index) == saved["records"]
    shares = {"art": 1, "photos": 2}
    sampler = m.MultiLevelBatchSamplerMultiSource(index, 3, probabilities=shares, with_ids=True)
    sampler.load_state_dict(saved["state"])
    assert take(sampler, len(saved["next"])) == saved["next"]


def test_an_append_repeats_both_updates(tmp_path):
    old = m.Index.open(shutil.copytree(UPDATED / "index", tmp_path / "index"))
    grown = m.build_index({"photos": photos(2, 44, 50, 51)}, old.url, append=True)
    assert photo_ids(grown)["train"] == [*photo_ids(old)["train"], 51]
    assert grown.sources["photos"][-1]["quality"] == 51 / 4


def test_format_3_keeps_its_records_and_all_that_an_append_needs(tmp_path):
    old = m.Index.open(shutil.copytree(FORMAT_3 / "index", tmp_path / "index"))
    assert {name: list(old.with_split(name)) for name in old.splits} == expected(FORMAT_3)[
        "records"
    ]
    assert m.verify_index(old.url).problems == {}
    (source,) = old.root.sources
    assert (source.shuffle, source.shuffled, source.is_held_out("check")) == (True, True, True)

    # A known file that has moved; then three ids that were removed, a known key and a new one.
    rows = "".join(f'{n},k{n % 30},"{n % 2}"\n' for n in range(40))
    (tmp_path / "train.csv").write_text(f"id,key,kind\n{rows}")
    (tmp_path / "train-2.csv").write_text(
        'id,key,kind\n1,a,"1"\n2,b,"1"\n3,c,"1"\n4,k4,"1"\n5,d,"1"\n'
    )
    grown = m.build_index({"a": tmp_path / "train*.csv"}, old.url, append=True)
    assert sum(grown.splits.values()) == sum(old.splits.values()) + 1
    assert {"id": 5, "key": "d", "kind": '"1"'} in [*grown, *grown.with_split("check")]
