import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from mlindex import Index, build_index
from mlindex.cli import main


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("path,width\na.jpg,100\nb.jpg,600\nc.jpg,900\n")
    Path("b.txt").write_text("x.wav|7\ny.wav|8\n")


def build(line, *more):
    return main(["build", "-o", "index", *line.split(), *more])


def test_the_summary_goes_to_stderr(capsys):
    assert build("a.csv --where width>=512 --bucket width:700 --shuffle --seed 3") == 0
    out, err = capsys.readouterr()
    assert out == ""
    for text in (
        "default: 2 records from 1 file (41 B)",
        "fields: path (string), width (int64)",
        "dropped 1 record,",
        "2 buckets by width:700",
        "shuffled with seed 3",
        "version 1, 2 records in 1 source",
    ):
        assert text in err
    assert "\r" not in err


def test_a_terminal_gets_progress_bars_unless_quiet(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    assert build("a.csv -q") == 0
    assert sys.stderr.getvalue() == ""
    assert build("a.csv --overwrite --shuffle") == 0
    for stage in ("Reading default:", "Shuffling default:", "Writing:"):
        assert stage in sys.stderr.getvalue()


def test_flags_apply_to_the_source_before_them_or_else_to_all():
    line = """--types width=float --where width>7 --source b=b.txt --delimiter | --no-header
        --fields path,width --source a.v2=a.csv --where width<700 --columns width
        --attr a.v2.size=[1,2] --attr b.kind="speech" """
    assert build(line) == 0
    assert json.dumps(list(Index.open("index"))) == json.dumps(
        [
            {"path": "y.wav", "width": 8.0, "kind": "speech"},
            {"width": 100.0, "size": [1, 2]},
            {"width": 600.0, "size": [1, 2]},
        ]
    )


def test_a_repeated_source_gains_inputs_and_matches_the_python_call():
    Path("c.csv").write_text("path,width\nd.jpg,1\n")
    assert build("--source a=a.csv --source a=c.csv --shuffle --block-rows 2 --workers 1") == 0
    same = build_index({"a": ["a.csv", "c.csv"]}, "other", shuffle=True)
    assert (len(same), same.fingerprint) == (4, Index.open("index").fingerprint)


def test_an_existing_index_needs_append_or_overwrite(capsys):
    assert [build(f"a.csv {flag}") for flag in ("", "", "--append", "--overwrite")] == [0, 1, 0, 0]
    err = capsys.readouterr().err
    assert "mlindex: error: There is already an index" in err
    assert "Nothing to add" in err
    assert Index.open("index").version == 2


def test_storage_options_reach_the_store_and_no_message(moto, capsys):
    options = [f"--storage-option={key}={value}" for key, value in moto.options.items()]
    assert main(["build", "a.csv", "-o", f"{moto.url}/from-cli", *options]) == 0
    assert len(Index.open(f"{moto.url}/from-cli", moto.options)) == 3
    assert moto.options["secret"] not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "at least one INPUT"),
        ("--source a.csv", "expected NAME=VALUE"),
        ("a.csv --append --overwrite", "not allowed with"),
        ("a.csv --seed x", "seed must be a whole number"),
        ("a.csv --ray-address auto", "needs --engine ray"),
        ("a.csv --where width", "Expected FIELD OP VALUE"),
        ("a.csv --types width=long", "Unknown type"),
        ("a.csv --workers 0", "at least 1"),
        ("--columns width --columns path --source a=a.csv", "--columns is given twice"),
        ("a.csv --attr size=1", "default.size="),
        ("--source art=a.csv --attr atr.size=1", "Did you mean 'art'"),
        ("a.csv --attr default.style=oil", "Text needs quotes"),
    ],
)
def test_a_usage_error_exits_with_2(capsys, line, message):
    with pytest.raises(SystemExit) as exit:
        build(line)
    assert exit.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [("none.csv", "none.csv does not exist"), ("a.csv --columns size", "Unknown column 'size'")],
)
def test_a_failed_build_exits_with_1(capsys, line, message):
    assert build(line) == 1
    assert message in capsys.readouterr().err


def test_the_script_is_the_same_command():
    script = Path(__file__).parents[2] / "scripts/build_index.py"
    subprocess.run([sys.executable, script, "a.csv", "-o", "index", "-q"], check=True)
    assert len(Index.open("index")) == 3
