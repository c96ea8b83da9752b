import gc
import gzip
import json
import pickle
import shlex
import subprocess
import sys
import tempfile
import weakref

import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest

from mlindex import (
    ArgumentError,
    Index,
    ManifestError,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    NotFoundError,
    StateError,
    build_index,
)
from mlindex.cli import main
from mlindex.samplers import opening
from mlindex.storage import Location
from tests.scepter.files import lines, multi_level, multi_source, records, take, write

SIZE = {"image_size": [512, 512]}


def in_order(path, **options):
    return records(MultiLevelBatchSampler(path, 100, endless=False, shuffle=False, **options))


@pytest.mark.parametrize("name", ["list.txt", "index.jsonl", "list"])
@pytest.mark.parametrize("delimiter", [",", "#;#"])
def test_a_plain_list_has_scepters_defaults(tmp_path, name, delimiter):
    prompts = ['"Quoted", she said', "a, b, c", "plain", 'an open " quote', " spaced "]
    path = write(tmp_path / name, [f"{n}.jpg{delimiter}{p}" for n, p in enumerate(prompts)])
    expected = [{"img_path": f"{n}.jpg", "prompt": p} | SIZE for n, p in enumerate(prompts)]
    assert in_order(path) == expected


def test_a_compressed_list_and_a_csv_without_a_header_have_the_defaults_too(tmp_path):
    (tmp_path / "list.txt.gz").write_bytes(gzip.compress("\n".join(lines("a", 9)).encode()))
    write(tmp_path / "list.csv", [f'a/{n}.jpg,"a a, number {n}"' for n in range(9)])
    expected = [{"img_path": f"a/{n}.jpg", "prompt": f"a a, number {n}"} | SIZE for n in range(9)]
    assert in_order(tmp_path / "list.txt.gz") == in_order(tmp_path / "list.csv") == expected


def test_a_path_with_spaces_ends_at_the_comma(tmp_path):
    path = write(tmp_path / "list.txt", ["img/a b 0.png,it is", "img/a b 1.png,a cat, it is"])
    assert [record["prompt"] for record in in_order(path)] == ["it is", "a cat, it is"]


def test_a_first_line_that_looks_like_a_header_is_a_record_of_a_plain_list(tmp_path):
    path = write(tmp_path / "list.txt", ["image|text", *lines("a", 30, "|")])
    assert len(in_order(path, fields=["img_path", "prompt"], delimiter="|")) == 31
    assert len(in_order(path, fields=["image", "text"], delimiter="|")) == 30


def test_the_last_field_keeps_further_delimiters(tmp_path):
    path = write(tmp_path / "list.txt", ["a.jpg#;#3#;#x#;#y", "b.jpg#;#4#;#z"])
    found = in_order(path, fields=["p", "n", "t"], delimiter="#;#", image_size=[1, 2])
    assert found[0] == {"p": "a.jpg", "n": 3, "t": "x#;#y", "image_size": [1, 2]}


def test_a_short_line_is_reported_with_its_number(tmp_path):
    path = write(tmp_path / "list.txt", [*lines("a", 4), "lonely.jpg", *lines("b", 4)])
    with pytest.raises(ManifestError, match="line 5"):
        in_order(path, delimiter="#;#")


def test_any_small_manifest_opens_as_it_builds(tmp_path):
    rows = [{"path": f"{n}.jpg", "width": n, "caption": f'a "{n}", b'} for n in range(9)]
    csv = ["path,width,caption", *(f'{n}.jpg,{n},"a ""{n}"", b"' for n in range(9))]
    write(tmp_path / "a.csv", csv)
    write(tmp_path / "a.jsonl", map(json.dumps, rows))
    write(tmp_path / "a.json", [json.dumps(rows)])
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress((tmp_path / "a.csv").read_bytes()))
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for name in ("a.csv", "a.jsonl", "a.json", "a.csv.gz", "a.parquet", "*.parquet"):
        assert in_order(tmp_path / name) == rows
        assert in_order(tmp_path / name, fields=["caption", "path"])[0] == {
            "caption": 'a "0", b',
            "path": "0.jpg",
        }


def test_a_converted_list_is_drawn_once_over_all_ranks(tmp_path):
    path = write(tmp_path / "list.txt", lines("a", 96))
    ranks = [MultiLevelBatchSampler(path, 4, rank, num_replicas=3) for rank in range(3)]
    assert len({r["img_path"] for sampler in ranks for r in records(sampler, 8)}) == 96


def test_a_state_resumes_on_a_new_conversion_but_not_on_a_changed_file(tmp_path):
    path = write(tmp_path / "list.txt", lines("a", 50))
    first, second = MultiLevelBatchSampler(path, 4), MultiLevelBatchSampler(path, 4)
    run = take(first, 20)
    second.load_state_dict(first.state_dict(step=7))
    assert take(second, 13) == run[7:]
    write(tmp_path / "list.txt", lines("b", 50))
    with pytest.raises(StateError, match="other data"):
        MultiLevelBatchSampler(path, 4).load_state_dict(first.state_dict())


def test_a_pickled_sampler_needs_neither_the_file_nor_the_process(tmp_path):
    sampler = MultiLevelBatchSampler(write(tmp_path / "list.txt", lines("a", 50)), 4)
    (tmp_path / "list.txt").unlink()
    code = "import json,pickle,sys; print(json.dumps(next(iter(pickle.load(sys.stdin.buffer)))))"
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps(sampler),
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout) == next(iter(sampler))


def test_conversion_leaves_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    good, bad = write(tmp_path / "a.txt", lines("a", 50)), write(tmp_path / "b.txt", ["a#;#b", "c"])
    before, memory = set(tmp_path.rglob("*")), fsspec.filesystem("memory")
    stored = set(memory.store), set(memory.pseudo_dirs)
    sampler = MultiLevelBatchSampler(good, 4, endless=False)
    assert len(records(sampler)) == 50
    with pytest.raises(ManifestError):
        MultiLevelBatchSampler(bad, 4)
    assert set(tmp_path.rglob("*")) == before
    assert (set(memory.store), set(memory.pseudo_dirs)) == stored
    files = weakref.ref(sampler.index.folder)
    del sampler
    gc.collect()
    assert files() is None


@pytest.mark.parametrize("inline", [False, True])
def test_a_large_list_is_refused_with_a_command_that_converts_it(tmp_path, monkeypatch, inline):
    path = multi_level(tmp_path, 1) if inline else write(tmp_path / "my list.txt", lines("a", 50))
    expected = MultiLevelBatchSampler(path, 4).index.fingerprint
    monkeypatch.setattr(opening, "MAX_CONVERTED_BYTES", 100)
    with pytest.raises(ArgumentError, match="mlindex build") as error:
        MultiLevelBatchSampler(path, 4)
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(str(error.value).partition("instead: mlindex ")[2])) == 0
    assert Index.open("INDEX").fingerprint == expected


def test_indexes_of_one_level_are_converted(tmp_path):
    assert len(in_order(multi_level(tmp_path, level=1, name="index.json"))) == 70
    assert len(in_order(tmp_path)) == 70
    sampler = MultiLevelBatchSamplerMultiSource(multi_source(tmp_path, 1), 10, endless=False)
    assert len({record["img_path"] for record in records(sampler)}) == 140


def test_a_list_opens_from_any_store(store):
    Location.of(f"{store.url}/list.txt", store.options).write("\n".join(lines("a", 9)).encode())
    assert len(in_order(f"{store.url}/list.txt", storage_options=store.options)) == 9


def test_what_is_no_index_file_is_named(tmp_path):
    for missing in (tmp_path, tmp_path / "typo.txt"):
        with pytest.raises(NotFoundError, match="no index at"):
            MultiLevelBatchSampler(missing, 4)
    with pytest.raises(ArgumentError, match="index_file comes first"):
        MultiLevelBatchSampler(4, "list.txt")
    with pytest.raises(ArgumentError, match="Did you mean 'shuffle'"):
        MultiLevelBatchSampler(tmp_path, 4, shufle=True)
    with pytest.raises(ManifestError, match="no records"):
        MultiLevelBatchSampler(write(tmp_path / "empty.txt", []), 4)
    build_index([{"a": 1}], tmp_path / "index")
    with pytest.raises(ArgumentError, match="Open the index's folder"):
        MultiLevelBatchSampler(tmp_path / "index/roots/1.json", 4)
