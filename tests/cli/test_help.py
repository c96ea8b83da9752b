"""Every flag has help, every example runs, and a usage error is short."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from mlindex import MultiLevelBatchSamplerMultiSource
from mlindex.cli import COMMANDS, parser_of
from tests.commands import mlindex

SAMPLES = Path(__file__).resolve().parents[2] / "sample_data"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(name):
    assert [action.dest for action in parser_of(name)._actions if not action.help] == []


def test_the_bare_command_lists_the_others():
    outcome = mlindex()
    assert outcome.status == 0
    assert set(COMMANDS) <= {line.split()[0] for line in outcome.out.splitlines() if line}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_rare_flags_come_last(name):
    common, _, rare = mlindex(name, "--help").out.partition("\nrarely needed:\n")
    assert "--storage-option" in rare
    for flag in ("--storage-option", "--index-version", "--lanes", "--fanout"):
        assert flag not in common
    assert re.findall(r"^\S.*:$", rare, re.M) == ["examples:"]


@pytest.mark.filterwarnings("ignore::mlindex.MlindexWarning")
@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_the_examples_in_the_help_run(name, tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path / "sample_data")
    monkeypatch.chdir(tmp_path)
    sources = "--source photos=sample_data/photos.csv --source art=sample_data/art.jsonl"
    mlindex("build", "-o", "index", *sources.split())
    state = MultiLevelBatchSamplerMultiSource("index", 4).state_dict(step=100)
    Path("state.json").write_text(json.dumps(state))
    shown = mlindex(*name.split(), "--help").out.partition("\nexamples:\n")[2]
    lines = [shlex.split(line, comments=True) for line in shown.replace("\\\n", "").splitlines()]
    examples = [words[1:] for words in lines if words]
    assert examples
    for words in examples:
        assert name in ("", words[0])
        outcome = mlindex(*words)
        assert outcome.status == 0, outcome.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bild"], "invalid choice: 'bild'"),
        *(([name], "error") for name in COMMANDS),
        (["plan", "x", "--batchsize", "2"], "unknown flag --batchsize. Did you mean --batch-size?"),
        (["plan", "x", "--steps", "1\n2\n3"], "expected a whole number"),
        (["gc", "x", "--a\nb\nc"], "unknown flag --a\\nb\\nc"),
        (["build", "x.csv", "-o", "x", "--where", "width"], "width"),
        (["gc", "x", "--storage-options=key=hunter2"], "Did you mean --storage-option?"),
        (["gc", "x", "--storage-option", "a=b", "key=hunter2"], "'key=...' belongs to no flag"),
    ],
)
def test_a_usage_error_is_two_lines_and_echoes_no_secret(words, message):
    outcome = mlindex(*words)
    first, second = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert message in first
    assert "hunter2" not in first
    assert "--help" in second
