import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from mlindex import Index, IndexExistsError, NotFoundError, build_index, verify_index
from mlindex.builder.commit import Transaction
from mlindex.builder.leaves import WriteLeaves
from mlindex.engine.spills import Scatter
from tests.builder.helpers import files, records, write_parts


def contents(folder):
    try:
        index = Index.open(folder)
    except NotFoundError:
        return None
    assert verify_index(folder).problems == {}
    return index.version, list(index)


@pytest.mark.parametrize(
    "options", [{}, {"append": True}, {"overwrite": True, "where": "id>3"}], ids=str
)
@pytest.mark.slow
def test_kill_9_at_any_step_leaves_the_old_version_or_the_new(tmp_path, small_tasks, options):
    runs = tmp_path / "runs"
    (runs / "old").mkdir(parents=True)
    glob = write_parts(tmp_path / "in", records(0, 10))
    if options:
        build_index(glob, runs / "old")
    write_parts(tmp_path / "in", records(10, 400), [200])
    script = Path(__file__).with_name("killed_builds.py")
    subprocess.run([sys.executable, script, glob, runs, json.dumps(options)], check=True)

    *killed, finished = (runs / str(n) for n in range(len(list(runs.iterdir())) - 1))
    old, new = contents(runs / "old"), contents(finished)
    assert new[1] == records(4 if "where" in options else 0, 400)
    found = [contents(folder) for folder in killed]
    assert len(found) > 20
    assert all(one in (old, new) for one in found)
    assert (found[0], found[-1]) == (old, new)
    for folder in killed:
        with contextlib.suppress(IndexExistsError):  # A first build that had committed.
            build_index(glob, folder, **options)
        assert contents(folder)[1] == new[1]


@pytest.fixture
def unfinished(out, tmp_path, small_tasks, monkeypatch):
    """Runs a build that stops short of its commit and clean-up, and then counts tasks that run."""
    glob = write_parts(tmp_path / "in", records(0, 800), [200, 400, 600])
    ran = []

    def start(**options):
        with monkeypatch.context() as patch:
            patch.setattr(Transaction, "commit", lambda *_, **__: sys.exit())
            patch.setattr("mlindex.builder.commit.removed_afterwards", contextlib.nullcontext)
            with pytest.raises(SystemExit):
                build_index(glob, out, **options)
        for task in (WriteLeaves, Scatter):
            monkeypatch.setattr(task, "__call__", lambda s, f=task.__call__: ran.append(s) or f(s))
        return glob, ran

    return start


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "bucket": "kind"},
        {"join": records(100, 400), "on": "id", "exclude": {"id": range(50)}},
    ],
    ids=["plain", "shuffled", "joined"],
)
def test_a_second_run_reuses_every_finished_task(out, tmp_path, unfinished, capsys, options):
    glob, ran = unfinished(**options)
    before, tasks = files(out, "leaves/*"), len(files(out, "tasks/*"))
    index = build_index(glob, out, workers=3, progress=True, **options)
    assert (ran, files(out, "leaves/*"), files(out, "tasks/*")) == ([], before, {})
    assert f"Reused {tasks} finished tasks" in capsys.readouterr().err
    assert index.fingerprint == build_index(glob, tmp_path / "fresh", **options).fingerprint


def test_a_transforms_tasks_are_not_reused(out, unfinished):
    def marking(mark):
        return lambda batch: batch.append_column("mark", pa.repeat(mark, len(batch)))

    glob, _ = unfinished(transform=marking(1))
    assert {record["mark"] for record in build_index(glob, out, transform=marking(2))} == {2}


@pytest.mark.parametrize("kind", ["leaves", "tasks"])
@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda file: os.truncate(file, 100),
        lambda file: file.write_bytes(file.read_bytes().replace(b"1", b"2")),
    ],
)
def test_a_task_with_a_damaged_file_is_run_again(out, unfinished, kind, damage):
    glob, ran = unfinished()
    damage(min((out / kind).iterdir()))
    assert list(build_index(glob, out)) == records(0, 800)
    assert len(ran) == 1
    assert verify_index(out)


def test_a_task_is_not_reused_once_its_input_has_changed(out, tmp_path, unfinished):
    glob, _ = unfinished(where="kind==0")
    (tmp_path / "in/00003.parquet").unlink()
    write_parts(tmp_path / "in", records(900, 1100))
    index = build_index(glob, out, where="kind==0")
    assert list(index) == [r for r in records(0, 600) + records(900, 1100) if r["kind"] == 0]


def test_old_leaves_are_made_young_when_reused_so_that_gc_spares_them(out, unfinished):
    glob, ran = unfinished()
    for leaf in (out / "leaves").iterdir():
        os.utime(leaf, (1000, 1000))
    build_index(glob, out)
    assert ran == []
    assert min(leaf.stat().st_mtime for leaf in (out / "leaves").iterdir()) > 1000
