"""What was removed stays removed, and nothing is removed by accident."""

import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc
import pytest

from mlindex import ArgumentError, Index, MlindexWarning, build_index, gc_index, update_index
from mlindex.builder.commit import Transaction
from mlindex.builder.ledger import Ledger
from mlindex.stages.where import Where
from tests.builder.helpers import by_split, ids, records, write_parts
from tests.commands import mlindex

HOLDOUT = {"holdout": {"val": 0.3}, "holdout_key": "id"}


@pytest.fixture
def cleaned(out):
    build_index(records(0, 9), out, exclude={"id": [0]})
    update_index(out, exclude={"id": [1]}, rename={"text": "caption"})
    update_index(out, where=["caption != 'record 2'", "id < 8"])
    return out


def test_a_replacement_keeps_the_removals_unless_it_is_told_not_to(cleaned):
    for _ in range(2):
        assert ids(build_index(records(0, 9), cleaned, replace=True)) == [3, 4, 5, 6, 7]
        gc_index(cleaned, keep_days=0)
    assert ids(build_index(records(0, 4), cleaned, append=True))[5:] == [3]
    assert ids(build_index(records(0, 10), cleaned, replace=True, where="id < 9"))[-1] == 8
    assert len(build_index(records(0, 9), cleaned, replace=True, keep_removals=False)) == 9


def test_a_replacement_without_the_field_of_a_removal_stops(cleaned):
    with pytest.raises(ArgumentError, match=r"have no text.*keep_removals=False"):
        build_index([{"id": 2}], cleaned, replace=True)


def shout(batch):
    return batch.set_column(1, "text", pc.utf8_upper(batch["text"]))


@pytest.mark.parametrize(
    "stage",
    [
        {"compute": {"text": "upper(text)"}},
        {"transform": shout},
        {"join": [{"id": 1, "text": "RECORD 1"}], "on": "id"},
    ],
)
@pytest.mark.parametrize("in_build", [False, True])
def test_a_replacement_stops_if_a_removal_saw_other_values_of_its_field(out, stage, in_build):
    build_index(records(0, 3), out, **(stage if in_build else {}))
    update_index(out, **({} if in_build else stage))
    update_index(out, rename={"text": "caption"}, exclude={"caption": ["RECORD 1"]})
    for _ in range(2):
        with pytest.raises(ArgumentError, match=r"with text set by --.*have it as it is read"):
            build_index(records(0, 3), out, replace=True)
        assert ids(build_index(records(0, 3), out, replace=True, **stage)) == [0, 2]
    assert len(build_index(records(0, 3), out, replace=True, keep_removals=True)) == 3


def test_a_replacement_stops_if_it_changes_the_field_of_a_removal(cleaned):
    with pytest.raises(ArgumentError, match=r"with id as it is read.*set by --compute"):
        build_index(records(0, 9), cleaned, replace=True, compute={"id": "id + 100"})


def test_a_removal_from_one_source_of_a_family_stays_with_that_source(out, tmp_path):
    def kept(index):
        return {name: ids(source) for name, source in index.sources.items()}

    build_index(records(0, 6), out, source_by="kind")
    before = kept(update_index(out, ["1"], where="id > 2"))
    assert before == {"0": [0, 3], "1": [4], "2": [2, 5]}
    for _ in range(2):
        index = build_index(records(0, 6), out, replace=True, source_by="kind", columns="id")
        assert kept(index) == before
    assert kept(build_index(records(0, 3), out, append=True)) == {
        **before,
        "0": [0, 3, 0],
        "2": [2, 5, 2],
    }
    build_index(out, new := tmp_path / "new")
    again = kept(build_index({"0": [{"id": 1}], "1": [{"id": 1}]}, new, append=True))
    assert (again["0"][-1], again["1"]) == (1, [4])
    with pytest.raises(ArgumentError, match="Append to each by its name"):
        build_index(records(0, 6), new, append=True)


@pytest.mark.parametrize("last", [{"columns": "id"}, {"bucket": "kind"}])
def test_a_removal_from_one_split_comes_before_the_last_stages(out, last):
    build_index(records(0, 30), out, **HOLDOUT)
    before = by_split(update_index(out, split="train", where="kind != 1"))
    after = by_split(build_index(records(0, 30), out, replace=True, **HOLDOUT, **last))
    assert {split: sorted(found) for split, found in after.items()} == before


def test_an_overwrite_with_the_same_files_stops_without_the_field_of_a_removal(out, tmp_path):
    files = write_parts(tmp_path / "in", records(0, 3))
    build_index(files, out)
    update_index(out, compute={"double": "id * 2"}, where="double > 0")
    with pytest.raises(ArgumentError, match="have no double"):
        build_index(files, out, overwrite=True)
    assert len(build_index(files, out, overwrite=True, keep_removals=False)) == 3


@pytest.mark.parametrize("way", [HOLDOUT, {"split_field": "part"}])
def test_a_replacement_that_forgets_how_the_source_was_split_stops(out, way):
    rows = [{"id": n, "part": ("train", "val")[n % 2]} for n in range(20)]
    splits = build_index(rows, out, **way).splits
    with pytest.raises(ArgumentError, match=r"would be trained on.*again, or splits=False"):
        build_index(rows, out, replace=True)
    assert build_index(rows, out, replace=True, **way).splits == splits
    assert build_index(rows, out, replace=True, splits=False).splits == {"train": 20}


def test_an_overwrite_asks_only_if_it_would_bring_a_record_back(cleaned):
    with pytest.raises(ArgumentError, match="would bring back 3 records"):
        build_index(records(0, 9), cleaned, overwrite=True)
    assert len(build_index(records(0, 9), cleaned, overwrite=True, keep_removals=True)) == 5
    assert len(build_index([{"word": "x"}], cleaned, overwrite=True)) == 1


@pytest.mark.parametrize("mode", ["replace", "overwrite", "elsewhere"])
def test_deriving_carries_the_removals_over(cleaned, tmp_path, mode):
    out, options = (tmp_path / "new", {}) if mode == "elsewhere" else (cleaned, {mode: True})
    build_index(cleaned, out, rename={"id": "n"}, **options)
    if out != cleaned:
        shutil.rmtree(cleaned)
    gc_index(out, keep_days=0)
    again = [{"id": one["id"], "caption": one["text"], "kind": 0} for one in records(0, 4)]
    assert [record["n"] for record in build_index(again, out, append=True)] == [3, 4, 5, 6, 7, 3]


@pytest.mark.parametrize("mode", ["replace", "overwrite"])
def test_an_index_is_derived_again_after_its_input_has_lost_a_removals_field(
    cleaned, tmp_path, mode
):
    update_index(cleaned, columns="kind")
    for _ in range(2):
        assert len(build_index(cleaned, tmp_path / "new", **{mode: True})) == 5


def test_an_append_goes_through_hundreds_of_updates(out):
    build_index(records(0, 3), out)
    update_index(out, compute={"kind": "kind + 1"})
    index = update_index(out, exclude={"id": [1]}, where="id != 2")
    (source,), transaction = index.root.sources, Transaction.begin(index.folder, "append")
    ledger = Ledger.read(index.folder, source)
    computing, removing = ledger.updates
    many = [
        replace(one, writer=str(n)) for n, one in enumerate([computing] * 40 + [removing] * 600)
    ]
    transaction.commit([replace(ledger, updates=many).store()], "test")
    assert list(build_index(records(1, 4), out, append=True))[1:] == [
        {**records(3, 4)[0], "kind": 40}
    ]


@pytest.mark.parametrize("in_update", [False, True])
def test_an_unscored_file_stops_an_append_that_would_drop_it(out, tmp_path, in_update):
    for n in range(3):
        (tmp_path / f"{n}.csv").write_text(f"id,x\n{n},a\n{n + 10},a\n")
    scores = {"join": [{"id": n, "score": n} for n in (0, 10, 1)], "on": "id"}
    stages = {**scores, "where": "score >= 3"}
    build_index(tmp_path / "0.csv", out, **({} if in_update else stages))
    if in_update:
        update_index(out, **stages)
    with pytest.raises(ArgumentError, match=r"No record of .*2\.csv has a joined score"):
        build_index(tmp_path / "*.csv", out, append=True, **scores)
    assert ids(
        build_index(tmp_path / "*.csv", out, append=True, allow_unmatched=True, **scores)
    ) == [10]


def test_an_update_that_would_empty_a_split_stops_until_the_splits_are_named(out):
    before = by_split(build_index(records(0, 30), out, **HOLDOUT))
    scores = [{"id": n, "score": n} for n in before["train"]]
    options = {"join": scores, "on": "id", "where": "score >= 9", "allow_unmatched": True}
    with pytest.raises(ArgumentError, match=r"empty the split 'val'.*split=\['train'\]"):
        update_index(out, **options)
    assert Index.open(out).version == 1
    index = update_index(out, split="train", rename={"text": "caption"}, **options)
    assert by_split(index) == {**before, "train": [n for n in before["train"] if n >= 9]}
    assert index.with_split("val")[0].keys() == index[0].keys()
    grown = build_index(records(0, 30), out, append=True, join=scores, on="id")
    assert by_split(grown) == {split: found * 2 for split, found in by_split(index).items()}
    assert mlindex("update", out, "--where", "score>0", "--split", "train,val").status == 0
    assert list(Index.open(out).splits) == ["train"]


def test_an_update_stops_if_its_join_would_empty_a_source_that_it_does_not_name(out):
    build_index({"a": records(0, 3), "b": records(3, 6)}, out)
    options = {"join": [{"id": n, "score": n} for n in range(3)], "on": "id", "where": "score > 0"}
    options["allow_unmatched"] = True
    with pytest.raises(ArgumentError, match="remove all records of 'b'"):
        update_index(out, **options)
    assert ids(update_index(out, ["a"], **options)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ({"where": "score > 0 or null"}, [1, 2, 3]),
        ({"where": ["score > 0", "score != null"]}, [1]),
        ({"where": "score > 0", "allow_unmatched": True}, [1]),
    ],
)
def test_an_update_asks_before_it_removes_the_records_that_got_no_score(out, answer, kept):
    build_index(records(0, 4), out)
    scores = {"join": [{"id": n, "score": n} for n in range(2)], "on": "id"}
    with pytest.raises(ArgumentError, match=r"would drop 2 records without score too.*or null"):
        update_index(out, where="score > 0", **scores)
    assert ids(update_index(out, **scores, **answer)) == kept


def test_a_list_that_matches_nothing_is_kept_and_then_fails(out):
    build_index({"a": records(0, 3), "b": records(3, 6)}, out)
    with pytest.raises(ArgumentError, match=r"no record has 1 of its 1 key, such as 7.*version 2"):
        update_index(out, exclude={"id": [7]})
    assert ids(build_index({"b": records(6, 8)}, out, append=True)) == [0, 1, 2, 3, 4, 5, 6]
    with pytest.warns(MlindexWarning, match="no record has 1 of its 4 keys, such as 99"):
        update_index(out, exclude={"id": [0, 3, 7, 99]})
    update_index(out, exclude={"id": [0, 3]})
    update_index(out, exclude={"id": [100]}, allow_unmatched=True)


@pytest.mark.parametrize(
    ("values", "listed"),
    [
        ("7.0,8.5", "7.0"),
        ("7.5,8.0", "7.50"),
        ("a.jpg,b.jpg", "./a.jpg"),
        ("./a.jpg,./b.jpg", "a.jpg"),
    ],
)
def test_a_listed_key_matches_however_it_is_spelt(out, tmp_path, values, listed):
    (tmp_path / "in.csv").write_text("key,x\n" + "".join(f"{one},a\n" for one in values.split(",")))
    (tmp_path / "list.txt").write_text(f"{listed}\n")
    build_index(tmp_path / "in.csv", out, types={"key": "str" if "jpg" in values else "float"})
    assert len(update_index(out, exclude={"key": tmp_path / "list.txt"})) == 1


USERS = [{"id": n, "user": user} for n, user in enumerate(["ann", "bob", None])]


@pytest.mark.parametrize("condition", ["user != bob", "user not in bob,cy"])
def test_a_negative_condition_asks_about_nulls(out, condition):
    build_index(USERS, out)
    with pytest.raises(ArgumentError, match="would drop 1 record without user too"):
        update_index(out, where=condition)
    assert ids(build_index(out, out / "a", where=[condition, "user != null"])) == [0]
    assert ids(build_index(out, out / "b", where=[condition, "id < 2"])) == [0]
    assert ids(update_index(out, where=f"{condition} or null")) == [0, 2]
    assert ids(build_index(USERS, out, append=True)) == [0, 2, 0, 2]


@pytest.mark.parametrize(
    ("answer", "kept"), [("user != bob or null", [0, 2]), ("user != null", [0])]
)
def test_an_append_that_brings_the_first_null_is_asked_and_can_answer(out, answer, kept):
    build_index(USERS[:2], out, where="user != bob")
    with pytest.raises(ArgumentError, match="without user too"):
        build_index(USERS, out, append=True)
    build_index(USERS, out, append=True, where=answer)
    assert ids(build_index(USERS, out, append=True)) == [0, *kept, *kept]


def test_a_condition_that_an_earlier_format_stored_still_drops_nulls():
    assert [one.nulls for one in Where.load(["user != bob"]).items] == ["drop"]


def test_an_exclude_at_the_end_of_a_command_must_say_which_sources_it_means(out, tmp_path):
    for name, text in {
        "a.csv": "id,x\n1,a\n2,a\n",
        "b.csv": "id,x\n1,b\n3,b\n",
        "l.txt": "1\n",
    }.items():
        Path(tmp_path, name).write_text(text)
    a, b = (["--source", f"{name}={tmp_path}/{name}.csv"] for name in "ab")
    exclude = ["--exclude", f"id={tmp_path}/l.txt"]
    assert "put it before the first --source" in mlindex("build", "-o", out, *a, *b, *exclude).err
    for n, (flags, left) in enumerate(
        [
            (exclude + a + b, [2, 3]),
            (b + exclude + a, [3, 1, 2]),
            (a + exclude + b + exclude, [2, 3]),
        ]
    ):
        assert mlindex("build", "-o", out / str(n), *flags).status == 0
        assert ids(Index.open(out / str(n))) == left


@pytest.mark.parametrize("flag", ["--exclude", "--source"])
@pytest.mark.parametrize("query", ["?X-Amz-Signature=SECRET", "?SECRET"])
def test_a_signed_url_without_a_name_keeps_its_secret(out, flag, query):
    done = mlindex("build", "a.csv", "-o", out, flag, f"https://127.0.0.1/list.txt{query}")
    assert "expected NAME=VALUE" in done.err
    assert "SECRET" not in done.err


def test_the_error_for_an_index_that_exists_names_every_way_on(cleaned):
    with pytest.raises(FileExistsError, match=r"append=True.*replace=True.*overwrite=True"):
        build_index(records(0, 1), cleaned)


def test_a_document_that_was_taken_out_of_its_pack_stays_out_of_a_replacement(out):
    documents = [{"id": n, "input_ids": [n + 1] * 2} for n in range(4)]
    build_index(documents, out, pack="input_ids:4,keep=id")
    with pytest.raises(ArgumentError, match=r"each document of a pack.*exclude="):
        update_index(out, where="id != 1")
    update_index(out, exclude={"id": [1]})
    (pack,) = build_index(documents, out, replace=True, pack="input_ids:6")
    assert sorted(pack["input_ids"]) == [1, 1, 3, 3, 4, 4]
