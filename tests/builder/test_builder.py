import datetime
import decimal
import json
import os
import subprocess
import sys
import textwrap
from functools import partial

import pyarrow as pa
import pytest

from mlindex import (
    ArgumentError,
    Index,
    IndexExistsError,
    ManifestError,
    MlindexError,
    MlindexWarning,
    NotFoundError,
    Source,
    StorageError,
    build_index,
    verify_index,
)
from mlindex.engine.local import local_engine
from tests.builder.helpers import files, records, write_parts


def test_records_come_back_in_order_from_every_store(store, tmp_path, small_tasks):
    rows = records(0, 3000)
    sources = {"a": write_parts(tmp_path / "in", rows, [1, 700, 2000]), "b": iter(rows[:5])}
    built = build_index(sources, store.url, storage_options=store.options)
    opened = Index.open(store.url, store.options)
    assert list(built) == list(opened) == rows + rows[:5]
    assert list(opened.sources) == ["a", "b"]
    assert verify_index(store.url, store.options)


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        pa.Table.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_reader(7),
        Source,
    ],
)
def test_a_lone_source_in_memory_is_called_default(out, make):
    assert list(build_index(make(records(0, 50)), out).sources["default"]) == records(0, 50)


def test_values_of_every_type_survive_a_shuffle(out):
    row = {
        "bytes": b"\0\xff",
        "day": datetime.date(2020, 2, 29),
        "price": decimal.Decimal("1.50"),
        "flag": True,
        "boxes": [{"xy": [1.5, None], "label": "é"}],
        "nothing": None,
    }
    rows = [{"id": n, **(row if n % 2 else dict.fromkeys(row))} for n in range(40)]
    index = build_index(pa.Table.from_pylist(rows), out, shuffle=True)
    assert sorted(index, key=lambda record: record["id"]) == rows


def test_a_sources_options_win_and_attributes_add_up(out):
    sources = {
        "a": Source(records(0, 9), columns=["text"], where="id<2", attributes={"size": (1, 2)}),
        "b": records(0, 2),
    }
    index = build_index(sources, out, columns="id", where="id>0", attributes={"set": "train"})
    assert list(index) == [
        {"text": "record 1", "set": "train", "size": [1, 2]},
        {"id": 1, "set": "train"},
    ]


def test_a_build_is_quiet_and_leaves_no_working_files(out, capsys):
    build_index(iter(records(0, 100)), out, shuffle=True)
    assert capsys.readouterr() == ("", "")
    kinds = {path.split("/")[0] for path in files(out)}
    assert kinds == {"index.json", "roots", "branches", "leaves", "ledgers", "keys", "statistics"}


def test_two_sources_may_hold_the_same_file(out, tmp_path, capsys):
    glob = write_parts(tmp_path / "in", records(0, 10))
    index = build_index({"a": glob, "b": glob}, out, workers=1, progress=True)
    assert list(index) == 2 * records(0, 10)
    assert "Reused" not in capsys.readouterr().err


def test_an_existing_index_is_refused_before_any_input_is_read(out):
    build_index(records(0, 3), out)
    before, rows = files(out), iter(records(0, 9))
    with pytest.raises(IndexExistsError, match="overwrite=True"):
        build_index(rows, out)
    assert files(out) == before
    assert len(list(rows)) == 9


def test_overwrite_keeps_the_old_version_readable(out):
    old = build_index({"a": records(0, 3)}, out)
    new = build_index({"b": records(5, 7)}, out / "index.json", overwrite=True)
    assert (new.version, list(Index.open(out).sources)) == (2, ["b"])
    assert list(old) == list(Index.open(out, version=1)) == records(0, 3)


@pytest.mark.parametrize("content", ['{"index_level": 1, "list": []}', "<html>", ""])
@pytest.mark.parametrize("mode", [{}, {"overwrite": True}, {"append": True}])
def test_another_programs_index_json_is_never_replaced(out, content, mode):
    out.mkdir()
    (out / "index.json").write_text(content)
    with pytest.raises(IndexExistsError, match="not the root of an mlindex index"):
        build_index(records(0, 3), out, **mode)
    assert (out / "index.json").read_text() == content


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_a_failed_build_leaves_the_old_index_whole(out, mode):
    def failing():
        yield from records(0, 10)
        raise RuntimeError("the database went away")

    build_index(records(0, 3), out)
    before = files(out)
    with pytest.raises(RuntimeError, match="database"):
        build_index({"good": iter(records(0, 5)), "bad": failing()}, out, **{mode: True})
    assert files(out) == before


def test_an_empty_source_is_kept_with_a_warning(out):
    empty = pa.Table.from_pylist(records(0, 1))[:0]
    sources = {"none": empty, "gone": Source(records(0, 4), where="id>9"), "some": records(0, 2)}
    with pytest.warns(MlindexWarning) as caught:
        index = build_index(sources, out)
    assert [str(warning.message) for warning in caught] == [
        "Source 'none' is empty: it has no records.",
        "Source 'gone' is empty: `where` dropped all of its 4 records.",
    ]
    assert caught[0].filename == __file__
    assert [len(source) for source in index.sources.values()] == [0, 0, 2]
    grown = build_index({"none": records(7, 9)}, out, append=True)
    assert list(grown.sources["none"]) == records(7, 9)


def test_a_build_without_any_record_is_an_error(out):
    with pytest.raises(ManifestError, match=r"no records to index.*dropped all of its 4"):
        build_index(records(0, 4), out, where="id>9")
    with pytest.raises(NotFoundError):
        Index.open(out)


def test_skipped_rows_are_listed_and_warned_of(out, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n{"id": \n{"id": 3}\n')
    with pytest.warns(MlindexWarning, match="rejected 1 bad row, listed in"):
        index = build_index({"../a": tmp_path / "a.jsonl"}, out, on_error="skip")
    assert list(index) == [{"id": 1}, {"id": 3}]
    (rejects,) = (out / "rejects").iterdir()
    assert json.loads(rejects.read_text())["line"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimeter": ","}, "Did you mean 'delimiter'"),
        ({"append": True, "overwrite": True}, "not both"),
        ({"overwrite": "no"}, "True or False"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"block_rows": 4097}, "at most 4,096"),
        ({"leaf_rows": 1.5}, "whole number"),
        ({"fanout": 1}, "at least 2"),
        ({"engine": "spark"}, "Unknown engine"),
        ({"ray_address": "auto"}, "needs engine='ray'"),
        ({"columns": ["id", "txt"]}, "Source 'default'.*Did you mean 'text'"),
        ({"columns": "id,id"}, "each once"),
        ({"attributes": {"text": 1}}, "would hide the field"),
        ({"attributes": {"__source__": 1}}, "reserved"),
        ({"attributes": {"a": float("nan")}}, "not a JSON value"),
        ({"bucket_attributes": {"0": {"a": 1}}}, "no bucket"),
        ({"bucket": "kind", "bucket_attributes": {"0": {"id": 1}}}, "would hide the field"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(out, options, message):
    with pytest.raises(ArgumentError, match=message):
        build_index(records(0, 3), out, **options)
    assert not files(out)


@pytest.mark.parametrize("sources", [{}, {"": "a.csv"}, {1: "a.csv"}, {"a\nb": "a.csv"}])
def test_sources_need_names(out, sources):
    with pytest.raises(ArgumentError, match="source"):
        build_index(sources, out)


def test_a_field_named_like_the_shuffle_key_keeps_its_values(out):
    with pytest.warns(MlindexWarning, match="is reserved"):
        assert list(build_index([{"__row__": 5}], out, shuffle=True)) == [{"row": 5}]


def test_outputs_that_cannot_hold_an_index_are_refused(tmp_path, http):
    (tmp_path / "a.csv").write_text("id\n1\n")
    with pytest.raises(ArgumentError, match="is a file"):
        build_index(records(0, 3), tmp_path / "a.csv")
    with pytest.raises(StorageError, match="read-only"):
        build_index(records(0, 3), f"{http.url}/index")
    with pytest.raises(ArgumentError, match="cannot see memory://"):
        build_index(records(0, 3), "memory://unseen", engine="ray")


def test_pure_python_tasks_get_processes_even_in_an_unguarded_script(tmp_path):
    script = """
        import os
        from mlindex.engine.local import local_engine

        print("started")
        with local_engine(2, processes=True) as run:
            print(set(run([os.getpid] * 4)) == {os.getpid()})
            print(os.getpid() in run([os.getpid] * 4, holds_gil=True))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["started", "True", "False"], "")


def test_a_worker_process_that_dies_fails_the_build():
    with pytest.raises(MlindexError, match="died"), local_engine(2, processes=True) as run:
        list(run([partial(os._exit, 1)], holds_gil=True))
