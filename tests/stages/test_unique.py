import random
import shutil

import pyarrow as pa
import pytest

from mlindex import ArgumentError, build_index, gc_index, update_index
from mlindex.engine import lookup
from tests.builder.helpers import by_split, ids, write_parts


def rows(keys, start=0, **fields):
    return [{"id": n, "key": key, **fields} for n, key in enumerate(keys, start)]


@pytest.mark.parametrize("count", [9, 3000])
def test_the_first_record_of_each_key_is_kept(out, tmp_path, small_tasks, monkeypatch, count):
    held, find = [], lookup.Entries.find
    monkeypatch.setattr(
        lookup.Entries, "find", lambda s, *a: held.append(len(s.high)) or find(s, *a)
    )
    draw = random.Random(0)
    keys = [f"k{draw.randrange(count // 2) * draw.randrange(2)}" for _ in range(count)]
    glob = write_parts(tmp_path / "in", rows(keys), range(4, count, 500))
    assert ids(build_index(glob, out, unique="key")) == sorted(map(keys.index, set(keys)))
    assert max(held) < 400


def test_a_missing_key_is_no_key_and_filters_come_first(out):
    given = rows(["a", None, "", "a", " ", None, "a", ""])
    assert ids(build_index(given, out, unique="key", where="id > 0")) == [1, 2, 3, 4, 5, 7]


def test_a_held_out_record_wins_over_a_training_one(out):
    given = [*rows("abc", split="train"), *rows("cdd", 3, split="test")]
    assert by_split(build_index(given, out, unique="key")) == {"train": [0, 1], "test": [3, 4]}


def test_an_append_knows_the_keys_even_if_they_are_not_stored(out):
    build_index(rows("ab"), out, unique="key", columns="id")
    build_index(rows("bcc", 2), out, append=True)
    gc_index(out, keep_days=0)
    assert ids(build_index(rows("acd", 5), out, append=True)) == [0, 1, 3, 7]


def test_an_append_cannot_take_a_key_out_of_train(out):
    build_index([*rows("a", split="train"), *rows("b", 1, split="test")], out, unique="key")
    index = build_index(
        [*rows("bc", 2, split="train"), *rows("c", 4, split="test")], out, append=True
    )
    assert by_split(index) == {"train": [0], "test": [1, 4]}
    with pytest.raises(ArgumentError, match=r"of a training record.*replace=True"):
        build_index(rows("a", 5, split="test"), out, append=True)


def test_an_update_removes_repeats_and_later_appends_do_too(out):
    build_index(
        pa.Table.from_pylist([*rows("aab", split="train"), *rows("b", 3, split="val")]), out
    )
    assert by_split(update_index(out, unique="key")) == {"train": [0], "val": [3]}
    build_index(rows("abc", 4, split="train"), out, append=True)
    assert ids(build_index(rows("cd", 7, split="train"), out, append=True)) == [0, 6, 8]


@pytest.mark.parametrize("by_update", [False, True])
def test_a_derived_index_knows_the_keys_and_keeps_its_copies(out, tmp_path, by_update):
    first, given = tmp_path / "first", [*rows("aa", split="train"), *rows("b", 2, split="test")]
    build_index(given, first, unique=None if by_update else "key")
    if by_update:
        update_index(first, unique="key")
    build_index(first, tmp_path / "second", repeat="2")
    assert ids(build_index(tmp_path / "second", out, rename={"key": "word"})) == [0, 0]
    shutil.rmtree(first)
    shutil.rmtree(tmp_path / "second")
    index = build_index(rows("abc", 3, split="train"), out, append=True)
    assert by_split(index) == {"train": [0, 0, 5], "test": [2]}


def test_keys_that_a_derivation_makes_anew_are_not_the_known_ones(out, tmp_path):
    build_index(rows("ab"), tmp_path / "first", unique="key")
    build_index(tmp_path / "first", out, compute={"key": "chr(ascii(key) + 1)"})
    assert ids(build_index(rows("a", 2), out, append=True)) == [0, 1, 2]


def test_a_field_called_as_in_webdataset_keeps_its_values(out):
    rows = [{"id": 1, "__key__": "a"}, {"id": 1, "__key__": "b"}]
    assert list(build_index(rows, out, unique="id")) == rows[:1]


def test_a_key_that_a_derivation_holds_out_may_be_appended_again(out, tmp_path):
    build_index(rows("abcdefgh"), tmp_path / "first", unique="key")
    before = build_index(tmp_path / "first", out, holdout={"val": 0.5}, holdout_key="key").splits
    assert build_index(rows("abcdefgh", 8), out, append=True).splits == before


def test_the_keys_of_documents_do_not_apply_to_their_packs(out, tmp_path):
    documents, options = rows("aab", input_ids=[1, 2]), {"pack": "input_ids:4,keep=key"}
    build_index(build_index(documents, tmp_path / "a", unique="key", **options).url, out)
    more = build_index(rows("cd", input_ids=[3, 4]), tmp_path / "b", **options)
    assert [pack["key"] for pack in build_index(more.url, out, append=True)] == [
        ["a", "b"],
        ["c", "d"],
    ]
