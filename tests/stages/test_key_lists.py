import gzip
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from mlindex import (
    ArgumentError,
    CorruptIndexError,
    ManifestError,
    MlindexWarning,
    Source,
    build_index,
    verify_index,
)
from mlindex.engine import lookup
from mlindex.stages import keys
from tests.builder.helpers import ids, records, write_parts

NAMES = ["a, b", 'say "hi"', "007", "7", "é", "url"]


@pytest.mark.parametrize(
    ("name", "content", "listed"),
    [
        ("t.txt", 'a, b\nsay "hi"\n007\n', NAMES[:3]),
        ("t.txt", "\ufeff007 \r\n\r\n  é\r\n007".encode(), ["007", "é"]),
        ("t.txt", "é\n7\n".encode("utf-16"), ["7", "é"]),
        ("t.txt.gz", gzip.compress(b"7\n", mtime=0), ["7"]),
        ("takedown", "url\n", ["url"]),
        ("t.txt", "name\n007\n", ["007"]),
        ("t.csv", '"a, b"\n7\n', ["a, b", "7"]),
        ("t.csv", "another header\n7\n", ["7"]),
        ("t.csv", 'why,name\nspam,"a, b"\nspam,007\n', ["a, b", "007"]),
        ("t.tsv", "name\twhy\n7\t1\n", ["7"]),
        ("t.jsonl", '{"name": "é", "why": 1}\n{"why": 2}\n', ["é"]),
        ("t.jsonl", '{"NAME": 7}\n', ["7"]),
        ("t.json", '["é", "007"]', ["007", "é"]),
    ],
)
def test_a_file_is_a_list_of_values_or_a_manifest(tmp_path, name, content, listed):
    file = tmp_path / name
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = [{"name": one} for one in [*NAMES, None]]
    sources = {flag: Source(rows, **{flag: {"name": file}}) for flag in ("include", "exclude")}
    index = build_index(sources, tmp_path / "index")
    assert list(index.sources["include"]) == [one for one in rows if one["name"] in listed]
    assert list(index.sources["exclude"]) == [one for one in rows if one["name"] not in listed]


@pytest.mark.parametrize(
    "values",
    [
        lambda: [1, 3],
        lambda: {"1", "003"},
        lambda: (1, "3", None),
        lambda: range(1, 5, 2),
        lambda: iter([1.0, 3.0]),
        lambda: np.array([1, 3], np.uint8),
        lambda: pa.chunked_array([[1], [3]]),
        lambda: pa.table({"id": [1, 3], "why": ["a", "b"]}),
        lambda: [{"id": 1}, {"id": 3}],
    ],
)
def test_python_takes_the_values_for_every_source(out, values):
    index = build_index({"a": records(0, 3), "b": records(3, 5)}, out, exclude={"id": values()})
    assert ids(index) == [0, 2, 4]


def test_an_index_is_a_list_of_its_values_in_every_split(out, tmp_path):
    rows = [{"id": n, "part": part} for n, part in enumerate(["train", "val"])]
    seen = build_index(rows, tmp_path / "seen", split_field="part")
    assert ids(build_index(records(0, 4), out, exclude={"id": seen.url})) == [2, 3]


def test_shared_and_own_lists_both_apply_and_one_fields_files_are_one_list(out, tmp_path):
    files = [tmp_path / "a.txt", tmp_path / "b.txt"]
    files[0].write_text("1\n2\n")
    files[1].write_text("2\n3\n4\n")
    source = Source(records(0, 6), include={"id": files}, exclude={"id": [2]})
    assert ids(build_index(source, out, exclude={"id": [4]})) == [1, 3]


def test_a_list_larger_than_memory_is_applied_counted_and_repeated(
    out, tmp_path, small_tasks, monkeypatch, capsys
):
    monkeypatch.setattr(keys, "_SHORT_LIST", 100)
    listed = random.Random(0).choices(range(4000), k=3000)
    table = [{"text": f"record {n}"} for n in listed]
    held, find = [], lookup.Entries.find
    monkeypatch.setattr(
        lookup.Entries, "find", lambda s, *a: held.append(len(s.high)) or find(s, *a)
    )
    glob = write_parts(tmp_path / "in", records(0, 1500), [400, 800])
    exclude = {"text": write_parts(tmp_path / "list", table, [1000])}
    build_index(glob, out, exclude=exclude, progress=True)
    unused = len({n for n in listed if n >= 1500})
    assert f"{unused:,} of its {len(set(listed)):,} keys matched nothing" in capsys.readouterr().err
    index = build_index(records(1500, 2000), out, append=True)
    assert ids(index) == sorted(set(range(2000)) - set(listed))
    assert max(held) < 500
    assert verify_index(out)


def test_a_key_that_is_listed_very_often_takes_no_more_room(out, monkeypatch):
    held, write = [], keys._write
    monkeypatch.setattr(keys, "_write", lambda *a: held.append(a[1].rows) or write(*a))
    assert ids(build_index(records(0, 4), out, exclude={"id": [1, 2] * 5000 + [3]})) == [0]
    assert held == [5]


def test_no_file_of_the_index_holds_a_listed_key(out):
    build_index(records(0, 3), out, exclude={"text": ["record 1", "secret"]})
    stored = b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert b"secret" not in stored
    assert b"record 1" not in stored


def test_a_damaged_list_stops_an_append(out):
    index = build_index(records(0, 3), out, exclude={"id": [1, 4]})
    file = out / f"keys/{index.root.sources[0].key_lists[-1].hex()}.bin"
    file.write_bytes(file.read_bytes()[:16])
    with pytest.raises(CorruptIndexError, match=file.name):
        build_index(records(3, 6), out, append=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "id >= 0"}, "where='id >= 0' dropped no record"),
        ({"exclude": {"id": [7, 8]}}, "dropped no record: none of its 2 keys matched"),
        ({"exclude": {"id": []}}, "none of its 0 keys"),
        ({"exclude": {"id": "empty.txt"}}, "none of its 0 keys"),
        ({"exclude": {"id": "header.csv"}}, "none of its 0 keys"),
        ({"include": {"id": range(9)}}, "dropped no record: all are listed"),
    ],
)
def test_a_filter_that_changes_nothing_gets_a_warning(out, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").write_text("\n")
    Path("header.csv").write_text("id,why\n")
    with pytest.warns(MlindexWarning, match=message):
        assert len(build_index(records(0, 3), out, **options)) == 3


def test_a_shared_filter_need_change_only_one_source(out):
    sources = {"a": records(0, 3), "b": records(3, 6), "c": records(6, 9)}
    assert len(build_index(sources, out, exclude={"id": [4]}, where="id != 3")) == 7


@pytest.mark.parametrize(("operator", "flag"), [("not in", "exclude"), ("in", "include")])
def test_a_file_in_a_condition_is_refused_with_the_option_that_reads_it(out, operator, flag):
    with pytest.raises(ArgumentError, match=f"Use {flag}=.'text': 'takedown.txt'"):
        build_index(records(0, 3), out, where=f"text {operator} @takedown.txt")


def test_a_value_may_still_begin_with_an_at_sign(out):
    rows = [{"user": name} for name in ("@ann", "@a.txt", "bob")]
    assert (
        list(build_index(rows, out, where=["user not in @ann", "user not in '@a.txt'"])) == rows[2:]
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "key,why\n1,spam\n", "2 columns, but no header that names id"),
        ("t.jsonl", '{"key": 1, "why": "spam"}\n', "Unknown field 'id'"),
    ],
)
def test_a_manifest_without_the_field_is_refused(out, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises((ManifestError, ArgumentError), match=f"`exclude` id=.*{message}"):
        build_index(records(0, 3), out, exclude={"id": tmp_path / name})
