"""No command lets a name or a value control the terminal."""

import json
import re
import shlex

import pytest

from mlindex import Index, Source, build_index
from tests.commands import mlindex
from tests.indexes import edit_root

NASTY = "a\x1b[2J\x07\x7f\x9b\u202eb"
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
RUN = "--batch-size 2 --steps 2"


@pytest.fixture
def index(tmp_path):
    rows = [{"id": n, NASTY: NASTY} for n in range(4)]
    source = Source(rows, attributes={f"{NASTY}2": NASTY}, bucket=NASTY)
    build_index({"odd": source, "plain": rows}, tmp_path / NASTY)
    # A build refuses such a name for a source, but another writer may not.
    edit_root(tmp_path / NASTY, lambda root: root["sources"][0].update(name=NASTY))
    return Index.open(tmp_path / NASTY)


@pytest.mark.parametrize(
    "command",
    [
        "inspect INDEX",
        "inspect INDEX --json",
        "inspect INDEX/NASTY",
        "inspect INDEX --NASTY",
        f"sample INDEX {RUN}",
        f"plan INDEX {RUN}",
        f"plan INDEX {RUN} --json",
        f"locate INDEX {RUN} --row 0",
        "export INDEX -o INDEX.csv --source NASTY",
        "export INDEX -o INDEX.csv",
        "update INDEX --where id>0 --source NASTY",
        "build INDEX -o INDEX2",
    ],
)
def test_names_and_values_are_spelled_out(index, command):
    words = [w.replace("INDEX", index.url).replace("NASTY", NASTY) for w in shlex.split(command)]
    outcome = mlindex(*words)
    printed = outcome.out + outcome.err
    assert "[2J" in printed
    assert not CONTROLS.search(printed)


def test_the_paths_that_gc_and_verify_print_are_spelled_out(index):
    (index.folder / f"scratch/{'0' * 32}/{NASTY}").write(b"left over")
    (index.folder / index.root.sources[0].partitions[0].top.path).write(b"")
    problems = mlindex("verify", index.url).out
    build_index([{"id": 1}], index.url, overwrite=True)
    for printed in (problems, mlindex("gc", index.url, "--keep-days", 0).out):
        assert "[2J" in printed
        assert not CONTROLS.search(printed)


def test_sampled_records_read_back_unchanged(index):
    first, *_ = mlindex("sample", index.url, *RUN.split()).out.splitlines()
    assert json.loads(first)[NASTY] == NASTY
