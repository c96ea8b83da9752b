import json
import pickle
import shlex
from collections import Counter

import pytest

from mlindex import (
    ArgumentError,
    Index,
    ManifestError,
    MlindexWarning,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    NotFoundError,
    StateError,
)
from mlindex.cli import main
from tests.scepter.files import lines, multi_level, multi_source, records, take, write


def walking(*args, kind=MultiLevelBatchSampler, **options):
    with pytest.warns(MlindexWarning, match="with replacement") as caught:
        sampler = kind(*args, **options)
    assert len(caught) == 1
    return sampler


@pytest.mark.parametrize("level", [2, 3, 4])
def test_batches_are_full_and_reach_every_record(tmp_path, level):
    batches = take(walking(multi_level(tmp_path, level), 32), 60)
    assert {len(batch) for batch in batches} == {32}
    drawn = {f"{r['img_path']}#;#{r['prompt']}" for batch in batches for r in batch}
    assert drawn == set(lines("cat", 70))


def test_the_warning_gives_a_command_that_converts_the_index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(MlindexWarning) as caught:
        MultiLevelBatchSampler(multi_level(tmp_path), 4, fields=["path", "text"])
    assert main(shlex.split(str(caught[0].message).partition("run: mlindex ")[2])) == 0
    assert [f"{r['path']}#;#{r['text']}" for r in Index.open("INDEX")] == lines("cat", 70)


def test_a_batch_reads_one_path_through_the_tree(tmp_path, http):
    multi_level(tmp_path, count=700)
    sampler = walking(f"{http.url}/scepter.json", 4, delimiter="#;#")
    before = sampler.stats()["requests"]
    take(sampler, 1)
    assert sampler.stats()["requests"] - before == 2


def test_a_walk_resumes_and_pickles(tmp_path):
    path = multi_level(tmp_path)
    first, second = walking(path, 4), walking(path, 4)
    run = take(first, 20)
    second.load_state_dict(json.loads(json.dumps(first.state_dict(step=9))))
    assert take(pickle.loads(pickle.dumps(second)), 11) == run[9:]
    with pytest.raises(StateError, match="seed"):
        walking(path, 4, seed=1).load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="other data"):
        MultiLevelBatchSampler(multi_level(tmp_path, 1), 4).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, {"wide": 0.5, "tall": 0.25, "dog": 0.25}),
        ({"weights": {"dogs": 3}}, {"wide": 1 / 3, "tall": 1 / 6, "dog": 0.5}),
        ({"probabilities": {"cats": 3, "dogs": 7}}, {"wide": 0.2, "tall": 0.1, "dog": 0.7}),
        ({"select_sources": ["cats"]}, {"wide": 2 / 3, "tall": 1 / 3}),
    ],
)
def test_a_keys_share_is_its_total_times_its_weight(tmp_path, options, shares):
    sampler = walking(multi_source(tmp_path), 1, kind=MultiLevelBatchSamplerMultiSource, **options)
    counts = Counter(record["data_key"] for record in records(sampler, 2000))
    assert {key: n / 2000 for key, n in counts.items()} == pytest.approx(shares, abs=0.04)


def test_ranks_draw_the_same_key_but_other_records(tmp_path):
    path, kind = multi_source(tmp_path), MultiLevelBatchSamplerMultiSource
    a, b = (records(walking(path, 2, rank, num_replicas=2, kind=kind), 30) for rank in (0, 1))
    assert [record["data_key"] for record in a] == [record["data_key"] for record in b]
    assert a != b


@pytest.mark.parametrize("option", [{"endless": False}, {"shuffle": False}, {"with_ids": True}])
def test_what_needs_counts_is_refused_with_the_command(tmp_path, option):
    with pytest.raises(ArgumentError, match="mlindex build"):
        MultiLevelBatchSampler(multi_level(tmp_path), 4, **option)


@pytest.mark.parametrize("child", ["data/a/b/0.txt", "{folder}/a/b/0.txt", "s3://old/x/b/0.txt"])
def test_lists_are_found_as_scepter_finds_them(tmp_path, monkeypatch, child):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / ("data/b/0.txt" if "://" in child else "data/a/b/0.txt"), ["a.jpg,x"])
    document = {"index_level": 2, "list": [child.format(folder=tmp_path / "data")]}
    write(tmp_path / "data/i.json", [json.dumps(document)])
    assert records(walking("data/i.json", 1), 1)[0]["img_path"] == "a.jpg"
    with pytest.raises(ArgumentError) as error:
        MultiLevelBatchSampler("data/i.json", 1, endless=False)
    assert main(shlex.split(str(error.value).partition("instead: mlindex ")[2])) == 0


@pytest.mark.parametrize(
    ("document", "error", "cause"),
    [
        ({"index_level": 0, "list": ["a"]}, ManifestError, "'index_level', but has 0"),
        ({"index_level": 2, "list": []}, ManifestError, "as 'list'"),
        ({"k": {"index_level": 2, "list": ["a"]}}, ManifestError, "key 'k', needs a name"),
        ({"index_level": 2, "list": ["../a.txt"]}, ManifestError, "outside its folder"),
        ({"index_level": 2, "list": ["gone.txt"]}, NotFoundError, "list that is missing"),
        ({"index_level": 2, "list": ["empty.txt"]}, ManifestError, "is empty"),
    ],
)
def test_a_broken_index_names_its_fault(tmp_path, document, error, cause):
    write(tmp_path / "empty.txt", [])
    with pytest.raises(error, match=cause):
        MultiLevelBatchSampler(write(tmp_path / "i.json", [json.dumps(document)]), 4)


def test_a_short_line_is_an_error(tmp_path):
    sampler = walking(multi_level(tmp_path), 4, fields=["a", "b", "c"], delimiter="#;#")
    with pytest.raises(ManifestError, match="2 of the 3 fields"):
        take(sampler, 1)
