import shutil

import pytest

from mlindex import build_index, update_index
from tests.commands import mlindex


def rows(start, stop):
    return [{"id": n, "text": None if n == 2 else "x" * n} for n in range(start, stop)]


@pytest.fixture
def url(tmp_path):
    build_index({"a": rows(0, 6)}, tmp_path, where="id!=1")
    build_index({"a": rows(6, 8), "b": rows(0, 2)}, tmp_path, append=True)
    update_index(tmp_path, ["a"], where="id<7")
    return tmp_path


def test_it_lists_what_each_version_did(url):
    versions = mlindex("inspect", url, "--json").json["versions"]
    assert [
        (v["number"], v["kind"], v["sources"], v["records"], v["difference"]) for v in versions
    ] == [
        (1, "built", ["a"], 5, 5),
        (2, "appended", ["a", "b"], 9, 4),
        (3, "updated", ["a"], 8, -1),
    ]
    assert mlindex("inspect", url, "--json", "--versions", 1).json["versions"] == versions[2:]
    assert mlindex("inspect", url, "--json", "--index-version", 2).json["versions"] == versions[:2]
    assert mlindex("inspect", url).out.split()[-4:] == ["updated", "a", "8", "-1"]


def test_it_shows_how_a_source_was_made_and_the_range_of_its_values(url):
    out = mlindex("inspect", url).out
    assert out.index("build") < out.index("--where") < out.index("update --where")
    assert "0 to 6, mean 3.333" in out
    assert "length 0 to 6, mean 3.6; 1 null" in out


def test_it_needs_nothing_but_the_root(url):
    for folder in ("roots", "statistics", "leaves"):
        shutil.rmtree(url / folder)
    facts = mlindex("inspect", url, "--json").json
    assert [(v["number"], v["kind"], v["difference"]) for v in facts["versions"]] == [
        (3, "updated", None)
    ]
    assert facts["sources"]["a"]["statistics"] == {}


@pytest.mark.filterwarnings("default::mlindex.MlindexWarning")
def test_damaged_statistics_get_a_warning(url):
    for file in (url / "statistics").iterdir():
        file.write_text("{}")
    outcome = mlindex("inspect", url)
    assert (outcome.status, outcome.err.count("statistics of source")) == (0, 2)


def test_it_covers_every_split(tmp_path):
    build_index([{"part": part} for part in ("train", "val", "val")], tmp_path, split_field="part")
    facts = mlindex("inspect", tmp_path, "--json").json
    assert (facts["format_version"], facts["records"]) == (3, 3)
    assert facts["splits"] == facts["sources"]["default"]["splits"] == {"train": 1, "val": 2}
    lines = [line.split()[:5] for line in mlindex("inspect", tmp_path).out.splitlines()]
    assert ["default", "/", "val", "2", "66.7%"] in lines
