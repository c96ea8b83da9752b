import json
import shlex
from pathlib import Path

import pytest

from mlindex import ArgumentError, Index, Source, build_index, export_index, verify_index
from mlindex.cli import main
from mlindex.scepter import exporting as scepter_export
from tests.scepter.files import lines, multi_level, multi_source, tree, write


@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_build_keeps_every_record_in_order(tmp_path, level):
    index = build_index(multi_level(tmp_path, level), tmp_path / "index")
    assert [f"{r['img_path']}#;#{r['prompt']}" for r in index] == lines("cat", 70)


@pytest.mark.parametrize("level", [1, 2])
def test_a_build_keeps_sources_keys_and_image_sizes(tmp_path, level):
    index = build_index(multi_source(tmp_path, level), tmp_path / "index")
    assert index.sources["cats"].buckets == {"tall": 35, "wide": 70}
    found = {(r["img_path"].split("/")[0], r["data_key"], str(r.get("image_size"))) for r in index}
    assert found == {
        ("wide", "wide", "[512, 768]"),
        ("tall", "tall", "[768, 512]"),
        ("dog", "dog", "None"),
    }
    verify_index(index.url)


def test_keys_may_share_lists_and_an_append_adds_new_ones(tmp_path):
    entry = {"data_name": "cats", "total": 9} | tree(tmp_path, "a", lines("a", 9), 2)
    document = {"small": entry | {"image_size": 256}, "large": entry | {"image_size": 1024}}
    path = write(tmp_path / "i.json", [json.dumps(document)])
    assert len(build_index(path, tmp_path / "index")) == 18
    document["large"]["list"] = [*entry["list"], write(tmp_path / "b/0.txt", lines("b", 2))]
    write(tmp_path / "i.json", [json.dumps(document)])
    index = build_index(path, tmp_path / "index", append=True)
    assert index.sources["cats"].buckets == {"large": 11, "small": 9}


def test_a_named_index_keeps_its_name_and_cannot_take_anothers(tmp_path):
    path, other = multi_source(tmp_path), multi_level(tmp_path)
    index = build_index({"old": path, "more": other}, tmp_path / "a")
    assert set(index.sources) == {"old/cats", "old/dogs", "more"}
    with pytest.raises(ArgumentError, match="Two sources are called 'cats'"):
        build_index({"default": path, "cats": other}, tmp_path / "b")
    with pytest.raises(ArgumentError, match="`bucket` cannot apply"):
        build_index(path, tmp_path / "c", bucket="prompt")


ROWS = [
    {"id": f"{n:03}", "n": n, "x": n / 4, "ok": n > 3, "text": f'"a", #;# \u2028é {n}'}
    for n in range(25)
]


@pytest.mark.parametrize("name", ["list.txt", "index.json"])
def test_an_export_builds_back_with_the_flags_that_it_prints(tmp_path, capsys, name):
    index, out = build_index(ROWS, tmp_path / "a"), str(tmp_path / "out" / name)
    assert main(["export", index.url, "-o", out, "--format", "scepter"]) == 0
    flags = shlex.split(capsys.readouterr().err.partition("pass: ")[2])
    assert main(["build", out, "-o", str(tmp_path / "b"), *flags]) == 0
    assert list(Index.open(tmp_path / "b")) == ROWS


def test_a_multi_source_index_survives_a_round_trip(tmp_path):
    index = build_index(multi_source(tmp_path), tmp_path / "a")
    done = export_index(index, tmp_path / "out/i.json", format="scepter")
    again = build_index(tmp_path / "out/i.json", tmp_path / "b", **done.build_options)
    assert list(again) == list(index)


def test_exported_lists_are_equally_long(tmp_path, monkeypatch):
    monkeypatch.setattr(scepter_export, "_LIST_ROWS", 12)
    export_index(build_index(ROWS, tmp_path / "a"), tmp_path / "i.json", format="scepter")
    paths = json.loads((tmp_path / "i.json").read_text())["list"]
    assert [(tmp_path / path).read_bytes().count(b"\n") for path in paths] == [9, 8, 8]


@pytest.mark.parametrize("name", ["list.txt", "index.json"])
@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"a": "x\ny", "b": "z"}, "'a' in row 20 .* line break"),
        ({"a": "x#;#y", "b": "z"}, "delimiter"),
        ({"a": "x#;", "b": "z"}, "delimiter"),
        ({"a": "x", "b": None}, "is null"),
        ({"a": "x", "b": "z "}, "white space"),
        ({"a": "x", "b": "z", "c": [1]}, "list"),
    ],
)
def test_a_value_that_lists_cannot_hold_is_refused(tmp_path, monkeypatch, name, last, cause):
    monkeypatch.setattr(scepter_export, "_LIST_ROWS", 5)
    index = build_index([{"a": "x", "b": "y"}] * 20 + [last], tmp_path / "a")
    with pytest.raises(ArgumentError, match=cause):
        export_index(index, tmp_path / "out" / name, format="scepter")
    assert not any(map(Path.is_file, (tmp_path / "out").rglob("*")))


def test_sources_with_other_fields_are_refused(tmp_path):
    index = build_index({"a": Source([{"x": 1}]), "b": Source([{"y": 1}])}, tmp_path / "a")
    with pytest.raises(ArgumentError, match="one FIELDS"):
        export_index(index, tmp_path / "i.json", format="scepter")
