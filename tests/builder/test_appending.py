"""Appends that repeat a source's stages, and builds that replace sources."""

import itertools

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from mlindex import (
    ArgumentError,
    Index,
    ManifestError,
    MlindexWarning,
    MultiLevelBatchSampler,
    Source,
    StateError,
    build_index,
    gc_index,
    update_index,
    verify_index,
)
from tests.builder.helpers import by_split, ids, records, write_parts

SCORES = [{"n": n, "score": n / 2} for n in range(0, 200, 2)]


def shout(batch):
    return batch.set_column(1, "text", pc.utf8_upper(batch["text"]))


AGAIN = {"join": SCORES, "on": "n", "transform": shout}
STAGES = {
    "rename": {"id": "n"},
    "compute": {"half": "n // 2"},
    "where": "kind != 1",
    "include": {"half": range(90)},
    "exclude": {"text": ["RECORD 3", "RECORD 120"]},
    "holdout": {"val": 0.2},
    "holdout_key": "half",
    "source_by": "kind",
    "bucket": "n:150",
    "columns": "n,text,score",
}


def contents(index):
    return {
        (split, name): list(source)
        for split in index.splits
        for name, source in index.with_split(split).sources.items()
    }


@pytest.mark.parametrize("repeated", [{}, STAGES], ids=["left out", "given again"])
def test_an_append_repeats_every_stage_and_ends_as_one_build_would(out, tmp_path, repeated):
    glob = write_parts(tmp_path / "in", [one for one in records(0, 200) if one["kind"]][:100])
    with pytest.warns(MlindexWarning, match="dropped no record"):
        build_index(glob, out, **STAGES, **AGAIN)
    write_parts(tmp_path / "in", records(100, 200))
    gc_index(out, keep_days=0)
    index = build_index(glob, out, append=True, **repeated, **AGAIN)
    assert contents(index) == contents(build_index(glob, tmp_path / "whole", **STAGES, **AGAIN))
    assert list(index.sources) == ["2", "0"]
    assert build_index(glob, out, append=True, **repeated, **AGAIN).version == 2
    assert verify_index(out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "1 join, which an append must be given again.* --on id=n"),
        ({"join": SCORES, "on": "kind=n"}, "must be given again"),
        ({"join": SCORES, "on": "id=n", "transform": shout}, "built with no `transform`"),
        ({"join": SCORES, "on": "id=n", "rename": {"a": "b"}}, "built with no `rename`"),
        ({"join": SCORES, "on": "id=n", "exclude": {"id": [1, 2]}}, "`mlindex update` first"),
        ({"join": [{"n": 4, "other": 1}], "on": "id=n"}, "new records have the fields"),
        ({"join": [{"n": 4, "score": "high"}], "on": "id=n"}, "'score' holds string"),
    ],
)
def test_an_append_cannot_skip_or_change_a_stage(out, options, message):
    build_index(records(0, 3), out, join=SCORES, on="id=n", exclude={"id": [1]})
    with pytest.raises((ArgumentError, ManifestError), match=message):
        build_index(records(3, 6), out, append=True, **options)
    assert Index.open(out).version == 1


def test_an_append_is_warned_of_a_stale_join_but_not_of_an_idle_filter(out):
    build_index(records(0, 3), out, join=SCORES, on="id=n", where="id > 0")
    with pytest.warns(MlindexWarning, match="matched no record") as caught:
        build_index(records(500, 503), out, append=True, join=SCORES, on="id=n")
    assert len(caught) == 1


def test_a_changed_file_is_refused_though_only_hashes_are_kept(out, tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text('{"id": 1}\n')
    build_index(file, out, rename={"id": "n"})
    file.write_text('{"id": 1}\n{"id": 2}\n')
    with pytest.raises(ManifestError, match=r"a\.jsonl has changed"):
        build_index(file, out, append=True)


def test_an_append_goes_through_the_updates_in_their_order(out):
    build_index(records(0, 6), out, bucket="kind", columns="id,text")
    update_index(out, where="text not in 'record 1','record 7'", rename={"id": "n"})
    update_index(
        out, exclude={"n": [2, 8]}, join=SCORES, on="n", columns="n,score", allow_unmatched=True
    )
    update_index(out, where="n not in 009,5")
    gc_index(out, keep_days=0)
    options = {"exclude": {"n": [8, 2]}, "join": SCORES, "on": "n"}
    index = build_index(records(6, 12), out, append=True, **options)
    assert list(index) == [
        {"n": n, "score": None if n % 2 else n / 2, "__bucket__": str(n % 3)}
        for n in (0, 3, 6, 4, 10, 11)
    ]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_removed_record_does_not_come_back_with_a_new_file(out, tmp_path, suffix):
    build_index(records(0, 3), out)
    update_index(out, exclude={"id": [1]})
    write = pq.write_table if suffix == "parquet" else csv.write_csv
    write(pa.Table.from_pylist(records(1, 4)), tmp_path / f"again.{suffix}")
    assert ids(build_index(tmp_path / f"again.{suffix}", out, append=True)) == [0, 2, 2, 3]


def test_a_removed_picture_is_neither_named_by_the_ledger_nor_appended_again(out, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("kept.jpg", "secret.jpg"):
        (tmp_path / "in" / name).write_bytes(b"x")
    build_index(tmp_path / "in", out)
    update_index(out, exclude={"path": [str(tmp_path / "in/secret.jpg")]})
    gc_index(out, keep_days=0)
    assert not any(b"secret" in file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert build_index(tmp_path / "in", out, append=True).version == 2


def test_a_new_value_gets_the_removals_that_all_its_family_had(out):
    build_index(records(0, 2) + records(3, 5), out, source_by="kind")
    update_index(out, exclude={"id": [0, 8]}, allow_unmatched=True)
    update_index(out, ["1"], exclude={"id": [1, 7, 11]}, allow_unmatched=True)
    index = build_index(records(6, 12), out, append=True)
    assert {name: ids(one) for name, one in index.sources.items()} == {
        "0": [3, 6, 9],
        "1": [4, 10],
        "2": [11],
    }
    with pytest.raises(ArgumentError, match="Append to 'default'"):
        build_index({"1": records(1, 2)}, out, append=True)


def test_replacing_builds_the_named_sources_afresh_and_keeps_the_others(out, capsys):
    sources = {"a": records(0, 3), "b": Source(records(0, 3), source_by="kind"), "c": records(0, 9)}
    old = build_index(sources, out)
    new = {"a": Source([{"word": "x"}]), "b": Source(records(4, 5), source_by="kind"), "d": SCORES}
    index = build_index(new, out, replace=True, progress=True)
    assert list(index.sources) == ["a", "b/1", "c", "d"]
    assert (list(index.sources["a"]), ids(index.sources["b/1"])) == ([{"word": "x"}], [4])
    assert index.root.sources[2] == old.root.sources[-1]
    assert index.root.base_version == 2
    assert "Dropped 2 sources of version 1: b/0 (1 record), b/2" in capsys.readouterr().err


def test_a_state_outlives_the_replacing_of_a_source_that_it_does_not_draw_from(out):
    build_index({"a": records(0, 20), "b": records(0, 20)}, out)

    def sampler(name):
        return MultiLevelBatchSampler(Index.open(out).sources[name], 4, endless=False)

    expected = list(sampler("a"))[2:]
    states = {}
    for name in "ab":
        running = sampler(name)
        list(itertools.islice(running, 2))
        states[name] = running.state_dict()
    build_index({"b": records(5, 25)}, out, replace=True)
    resumed = sampler("a")
    resumed.load_state_dict(states["a"])
    assert list(resumed) == expected
    with pytest.raises(StateError):
        sampler("b").load_state_dict(states["b"])


def test_replacing_mends_a_source_whose_ledger_is_lost(out):
    build_index(records(0, 3), out, rename={"id": "n"})
    next((out / "ledgers").iterdir()).unlink()
    assert ids(build_index(records(0, 2), out, replace=True)) == [0, 1]


def test_an_overwrite_says_what_it_dropped(out, capsys):
    build_index({"a": records(0, 3), "b": records(0, 2)}, out)
    build_index({"a": records(0, 1)}, out, overwrite=True, progress=True)
    assert "Dropped 1 source of version 1: b (2 records). replace=True" in capsys.readouterr().err


def test_no_key_is_in_two_splits_through_appends_updates_derivations_and_gc(tmp_path, small_tasks):
    def clips(start, stop):
        return [{"id": n, "speaker": f"s{n * 7 % 97}", "kind": n % 2} for n in range(start, stop)]

    split_of = {}

    def check(index, key, rows):
        found = by_split(index, key)
        assert sum(map(len, found.values())) == rows
        for split, speakers in found.items():
            assert speakers
            assert {split_of.setdefault(speaker, split) for speaker in speakers} == {split}

    a, b, c = (tmp_path / name for name in "abc")
    holdout = {"holdout": {"val": 0.2, "test": 0.2}, "holdout_key": "speaker"}
    check(build_index({"x": clips(0, 60)}, a, shuffle=True, **holdout), "speaker", 60)
    check(build_index({"x": clips(60, 200)}, a, append=True), "speaker", 200)
    check(build_index({"y": clips(200, 300)}, a, append=True, **holdout), "speaker", 300)
    check(update_index(a, rename={"speaker": "who"}, where="id >= 10"), "who", 290)
    with pytest.raises(ArgumentError, match="two splits"):
        update_index(a, compute={"who": "who[:2]"})
    gc_index(a, keep_days=0)
    check(build_index({"x": clips(300, 400)}, a, append=True), "who", 390)
    check(
        build_index(a, b, rename={"who": "voice"}, source_by="kind", bucket="id:99"), "voice", 390
    )
    more = [{"id": one["id"], "who": one["speaker"], "kind": 2} for one in clips(400, 500)]
    check(build_index({"x": more}, b, append=True), "voice", 490)
    gc_index(b, keep_days=0)
    check(build_index(b, c, exclude={"id": range(400, 410)}), "voice", 480)
    check(
        build_index(
            {"y": clips(0, 500)},
            a,
            replace=True,
            rename={"speaker": "who"},
            where="id>=10",
            **{**holdout, "holdout_key": "who"},
        ),
        "who",
        780,
    )
    assert len(split_of) == 97
