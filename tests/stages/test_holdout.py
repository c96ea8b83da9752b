import shlex
import shutil

import pytest

from mlindex import ArgumentError, Index, MlindexWarning, Source, build_index
from tests.builder.helpers import by_split, media, records
from tests.commands import mlindex

HOLDOUT = {"holdout": {"val": 0.2}, "holdout_key": "id"}


def test_a_holdout_after_the_last_source_stops_until_the_others_have_it_or_none(out, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(
            "id,of\n" + "".join(f"{n},{name}\n" for n in range(50))
        )
    a, b = (["--source", f"{name}={tmp_path}/{name}.csv"] for name in "ab")
    flags = ["--holdout", "val=0.2", "--holdout-key", "id"]
    done = mlindex("build", "-o", out, *a, *b, *flags)
    assert (done.status, out.exists()) == (1, False)
    assert "Give 'a' --holdout val=0.2 and --holdout-key id too, or" in done.err
    assert mlindex("build", "-o", out, *flags, *a, *b).status == 0
    assert not set(by_split(Index.open(out))["val"]) & set(by_split(Index.open(out))["train"])
    assert (
        mlindex("build", "-o", out, "--overwrite", *a, "--holdout", "none", *b, *flags).status == 0
    )


def test_a_new_source_must_agree_with_those_that_are_stored(out):
    build_index({"a": records(0, 50)}, out, **HOLDOUT)
    build_index(
        {"other": [{"word": "x"}], "exempt": Source(records(0, 9), holdout={})}, out, append=True
    )
    build_index({"alike": records(0, 50)}, out, append=True, **HOLDOUT)
    for options in ({}, {**HOLDOUT, "holdout": {"val": 0.1}}):
        with pytest.raises(ArgumentError, match="holds out by id, which"):
            build_index({"b": records(0, 50)}, out, append=True, **options)
    assert build_index({"exempt": records(9, 12)}, out, append=True).version == 4


def test_the_advice_for_a_stored_source_without_the_holdout_works(out):
    build_index({"old": records(0, 50)}, out)
    with pytest.raises(ArgumentError, match="As it is stored") as caught:
        build_index({"new": records(0, 50)}, out, append=True, **HOLDOUT)
    command = shlex.split(str(caught.value).split("`")[1])[1:]
    assert mlindex(*command, "--holdout", "val=0.2", "--holdout-key", "id").status == 0
    found = by_split(build_index({"new": records(0, 50)}, out, append=True, **HOLDOUT))
    assert not set(found["val"]) & set(found["train"])


@pytest.mark.parametrize("key", ["id", "text"])
def test_a_holdout_takes_only_from_train(tmp_path, key):
    first = build_index(records(0, 2000), tmp_path / "a", holdout={"test": 0.1}, holdout_key="id")
    options = {"holdout": {"val": 0.05}, "holdout_key": key}
    found = by_split(build_index(first.url, tmp_path / "b", **options))
    assert found["test"] == by_split(first)["test"]
    assert len(found["val"]) == pytest.approx(95, abs=25)
    assert by_split(build_index(tmp_path / "b", tmp_path / "c", **options)) == found
    again = by_split(build_index(records(0, 2000), tmp_path / "b", append=True))
    assert again == {split: ids * 2 for split, ids in found.items()}
    pooled = build_index(first.url, tmp_path / "d", splits=False, **options)
    assert list(pooled.splits) == ["train", "val"]


def test_a_holdout_leaves_the_splits_that_the_data_names(out):
    rows = [{"id": n, "split": "train" if n % 2 else "test"} for n in range(100)]
    found = by_split(build_index(rows, out, **HOLDOUT))
    assert (found["test"], {n % 2 for n in found["val"]}) == (list(range(0, 100, 2)), {1})


@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_a_path_that_the_build_made_keeps_its_split_after_a_move(tmp_path, kind):
    given = media(tmp_path / "here", kind, *(f"c{n % 10}/{n // 10}.jpg" for n in range(100)))
    options = {"holdout": {"val": 0.3}, "holdout_key": "path"}

    def held_out(inputs, name):
        paths = by_split(build_index(inputs, tmp_path / name, **options), "path")["val"]
        return [path.partition("here")[2] for path in paths]

    before = held_out(given, "a")
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert held_out(str(given).replace("here", "there"), "b") == before
    assert 18 < len(before) < 42


def test_a_blank_key_is_missing(out):
    rows = [{"id": n, "key": f"k{n}" if n % 2 else " " * (n % 4 // 2)} for n in range(200)]
    with pytest.warns(MlindexWarning, match="100 records without key"):
        index = build_index(rows, out, holdout={"val": 0.9}, holdout_key="key")
    assert {n % 2 for n in by_split(index)["val"]} == {1}


@pytest.mark.parametrize("change", [{"columns": "text"}, {"rename": {"id": "key"}}])
def test_a_replacement_needs_the_holdout_even_if_its_key_has_gone(out, change):
    given = [{"id": n, "text": f"text {n}"} for n in range(40)]
    build_index(given, out, holdout={"val": 0.25}, holdout_key="id")
    for options in (change, {}):
        build_index(out, out, overwrite=True, **options)
    with pytest.raises(ArgumentError, match=r"held-out records would be trained on.*holdout="):
        build_index(given, out, replace=True)
    assert len(build_index(given, out, replace=True, splits=False)) == 40


@pytest.mark.parametrize("way", [HOLDOUT, {"split_field": "part"}])
def test_a_replacement_from_an_index_needs_the_way_to_split_too(out, tmp_path, way):
    rows = [{"id": n, "part": ("train", "val")[n % 2]} for n in range(40)]
    whole = build_index(rows, tmp_path / "whole").url
    splits = build_index(whole, out, **way).splits
    assert build_index(out, out, replace=True, rename={"part": "fold"}).splits == splits
    for inputs in (whole, rows):
        with pytest.raises(ArgumentError, match="held-out records would be trained on"):
            build_index(inputs, out, replace=True)
    assert build_index(whole, out, replace=True, **way).splits == splits


def test_a_replacement_whose_data_names_its_splits_gives_up_a_holdout_only_if_told(out):
    rows = [{"id": n, "split": ("train", "test")[n % 2]} for n in range(40)]
    build_index(rows, out, splits=True, **HOLDOUT)
    with pytest.raises(ArgumentError, match="name the splits, pass holdout='none'"):
        build_index(rows, out, replace=True, splits=True)
    assert build_index(rows, out, replace=True, holdout="none").splits == {"train": 20, "test": 20}
