import shlex

import pytest

from mlindex import Index, build_index
from mlindex.cli import main
from tests.indexes import write_index


def test_the_flags_that_export_prints_rebuild_the_same_records(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"zip code": "10115", "tags": ["a"]}, {"zip code": "75001", "tags": []}]
    build_index(rows, "index")
    assert main(["export", "index", "-o", "out.csv"]) == 0
    out, err = capsys.readouterr()
    assert (out, err.splitlines()[0]) == ("", "Exported 2 records.")
    assert main(["build", "out.csv", "-o", "again", *shlex.split(err.split("pass: ")[1])]) == 0
    assert list(Index.open("again")) == rows


def test_sources_and_columns_are_chosen_and_nothing_is_replaced_unasked(tmp_path, capsys):
    write_index(tmp_path, {"a": 1, "b": 2})
    command = ["export", str(tmp_path), "-o", str(tmp_path / "out"), "--format", "jsonl"]
    assert main([*command, "--source", "b", "--columns", "text"]) == 0
    assert main(command) == 1
    assert "Pass --overwrite" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == '{"text": "b-0"}\n{"text": "b-1"}\n'
    assert main([*command, "--overwrite", "--index-version", "1"]) == 0
    assert len((tmp_path / "out").read_text().splitlines()) == 3


def test_a_dash_is_not_taken_for_a_file_name(tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(tmp_path), "-o", "-"])


def test_each_flag_that_a_stop_names_works(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": "=1+1", "part": part} for part in ("train", "test")]
    build_index(rows, "index", split_field="part")
    command = ["export", "index", "-o", "out.csv", "--columns", "text"]
    for flags in (["--split", "all"], ["--no-escape-formulas"]):
        assert main(command) == 1
        assert " ".join(flags) in capsys.readouterr().err
        command += flags
    assert main(command) == 0
    printed = shlex.split(capsys.readouterr().err.split("pass: ")[1])
    assert main(["build", "out.csv", "-o", "again", *printed]) == 0
    assert [record["text"] for record in Index.open("again", split="test")] == ["=1+1"]
