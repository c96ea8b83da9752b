"""Disks, mounted buckets and network file systems."""

import errno
import os
import threading
import time

import pytest

from mlindex import (
    Index,
    MlindexWarning,
    MultiLevelBatchSampler,
    ReadOptions,
    StorageError,
    build_index,
    export_index,
)
from mlindex.storage import Location
from tests.storage.mocks.mounts import without_rename

ROWS = [{"n": n} for n in range(2000)]


def test_a_mount_without_rename_is_built_on_with_a_warning(tmp_path, monkeypatch):
    without_rename(monkeypatch, tmp_path)
    for append in (False, True):
        with pytest.warns(MlindexWarning, match="one writer at a time is safe"):
            build_index(ROWS, tmp_path / "index", append=append)
    export_index(tmp_path / "index", tmp_path / "all.jsonl")
    assert len((tmp_path / "all.jsonl").read_text().splitlines()) == 4000
    assert list(tmp_path.rglob("*.tmp")) == []


@pytest.mark.filterwarnings("ignore:.*one writer at a time")
def test_a_mount_that_replaces_no_file_takes_a_build_and_refuses_an_append(tmp_path, monkeypatch):
    without_rename(monkeypatch, tmp_path, overwrites=False)
    build_index(ROWS, tmp_path)
    with pytest.raises(StorageError, match="Nothing can be committed"):
        build_index(ROWS[:5], tmp_path, append=True)
    assert os.listdir(tmp_path / "roots") == ["1.json"]
    assert list(Index.open(tmp_path)) == ROWS


def test_a_disk_without_hard_links_can_be_written(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    file = Location.of(tmp_path / "file")
    assert file.create(b"first")
    with pytest.raises(FileExistsError), file.writer(overwrite=False):
        pass
    assert (file.read(), os.listdir(tmp_path)) == (b"first", ["file"])
    with pytest.warns(MlindexWarning, match="one writer at a time"):
        build_index(ROWS, tmp_path / "index")


def before_each_read(monkeypatch, action):
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *args: action() or pread(*args))


def records(index, **settings):
    sampler = MultiLevelBatchSampler(index, 100, endless=False, read=ReadOptions(**settings))
    return sum(map(len, sampler))


def test_retries_apply_to_a_local_path_when_they_are_given(tmp_path, monkeypatch):
    index, faults = build_index(ROWS[:10], tmp_path), []

    def stale():
        if faults:
            raise OSError(faults.pop(), "Stale file handle")

    before_each_read(monkeypatch, stale)
    faults[:] = [errno.ESTALE] * 3
    with pytest.raises(StorageError, match="in 3 attempts"):
        records(index)
    faults[:] = [errno.ESTALE] * 4
    assert records(index, retries=10) == 10  # The default's number, but given.


@pytest.mark.parametrize(("settings", "least", "most"), [({}, 1, 4), ({"concurrency": 64}, 5, 64)])
def test_concurrency_applies_to_a_local_path_when_it_is_given(
    tmp_path, monkeypatch, settings, least, most
):
    index, threads = build_index(ROWS, tmp_path, block_rows=10), set()
    before_each_read(monkeypatch, lambda: threads.add(threading.get_ident()) or time.sleep(0.003))
    assert records(index, **settings) == len(ROWS)
    assert least <= len(threads - {threading.get_ident()}) <= most


def test_a_passing_fault_does_not_leave_a_folder_out_of_a_listing(tmp_path, monkeypatch):
    for name in ("a/1", "b/deep/2"):
        (Location.of(tmp_path) / name).write(b"")
    scandir, faults = os.scandir, [OSError(errno.EIO, "Input/output error")]

    def flaky(path):
        if str(path).endswith("deep") and faults:
            raise faults.pop()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", flaky)
    assert [file.location.name for file in Location.of(tmp_path).files()] == ["1", "2"]


def test_a_file_url_is_percent_encoded_unless_it_is_a_plain_path_that_exists(tmp_path):
    (tmp_path / "50%25").mkdir()
    for name in ("a b é", "100%", "50%25/new"):
        assert str(Location.of((tmp_path / name).as_uri())) == str(tmp_path / name)
    assert str(Location.of(f"file://localhost{tmp_path}/a%20b")) == f"{tmp_path}/a b"
    assert str(Location.of(f"file://{tmp_path}/50%25/new")) == f"{tmp_path}/50%25/new"
    assert str(Location.of(f"{tmp_path}/a%20b")) == f"{tmp_path}/a%20b"
