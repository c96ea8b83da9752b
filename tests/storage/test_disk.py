"""Disks, mounted buckets and network file systems."""

import errno
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from mlindex import (
    ConflictError,
    Index,
    MultiLevelBatchSampler,
    ReadOptions,
    StorageError,
    build_index,
    export_index,
)
from mlindex.storage import Location
from mlindex.storage.disk import Disk
from tests.storage.mocks.mounts import without_rename

ROWS = [{"n": n} for n in range(2000)]


def test_a_mount_without_rename_is_built_on(tmp_path, monkeypatch):
    without_rename(monkeypatch, tmp_path)
    for append in (False, True):
        build_index(ROWS, tmp_path / "index", append=append)
    export_index(tmp_path / "index", tmp_path / "all.jsonl")
    assert len((tmp_path / "all.jsonl").read_text().splitlines()) == 4000
    assert list(tmp_path.rglob("*.tmp")) == []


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
    assert len(build_index(ROWS, tmp_path / "index")) == len(ROWS)


@pytest.fixture
def careless(monkeypatch):
    """The disk takes its time over a creation, and ignores the condition."""

    def create(self, path, data):
        time.sleep(0.05)
        self.write(path, data)
        return True

    monkeypatch.setattr(Disk, "create", create)


def test_no_writer_is_lost_on_a_store_that_cannot_refuse_to_replace(tmp_path, careless):
    together = threading.Barrier(3, timeout=60)

    def rows():
        together.wait()
        yield {"n": 1}

    with ThreadPoolExecutor(3) as pool:
        built = pool.map(lambda name: build_index({name: rows()}, tmp_path, append=True), "abc")
        assert sorted(index.version for index in built) == [1, 2, 3]
    assert sorted(Index.open(tmp_path).sources) == list("abc")
    assert sorted(os.listdir(tmp_path / "roots")) == ["1.json", "2.json", "3.json"]


def test_the_claim_of_a_killed_writer_is_named(tmp_path, careless, monkeypatch):
    monkeypatch.setattr("mlindex.storage.retry._FIRST_PAUSE", 1e-5)
    build_index(ROWS[:1], tmp_path)
    claim = tmp_path / f"roots/2.json.{'0' * 32}.claim"
    claim.touch()
    with pytest.raises(ConflictError, match=f"delete {claim}, and try again"):
        build_index(ROWS[:1], tmp_path, append=True)
    claim.unlink()
    assert len(build_index(ROWS[:1], tmp_path, append=True)) == 2


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), StorageError("The listing failed.")])
def test_a_writer_that_fails_before_its_turn_leaves_no_claim(
    tmp_path, careless, monkeypatch, fault
):
    build_index(ROWS[:1], tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(Location, "files", Mock(side_effect=fault))
        with pytest.raises(type(fault)):
            build_index(ROWS[:1], tmp_path, append=True)
    assert os.listdir(tmp_path / "roots") == ["1.json"]
    assert len(build_index(ROWS[:1], tmp_path, append=True)) == 2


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


def listed(found, top):
    return [os.path.relpath(file.location.path, top) for file in found]


def test_a_listing_follows_links_to_folders_and_has_each_folder_once(tmp_path):
    for name in ("data/v3/a", "cats/b", "cats/young/c", "beside"):
        (Location.of(tmp_path) / name).write(b"")
    data = tmp_path / "data"
    links = {"cats": "cats", "latest": "data/v3", "up": "", "kittens": "cats/young", "lost": "none"}
    links["loop"] = "data/loop"
    for name, target in links.items():
        (data / name).symlink_to(tmp_path / target)
    expected = ["cats/b", "cats/young/c", "loop", "lost", "v3/a"]
    assert listed(Location.of(data).files(), data) == expected
    assert listed(Location.of(data / "*/[ab]").glob(), data) == ["cats/b", "v3/a"]
    assert listed(Location.of(tmp_path / "d*/latest/a").glob(), data) == ["latest/a"]


@pytest.mark.parametrize("pattern", ["", "part*/*.jsonl", "*/*.jsonl", "**/*.jsonl"])
def test_a_build_has_each_linked_folder_once_whatever_other_names_it_has(tmp_path, pattern):
    folders = ["data/part0", "data/.store/one", "data/raw/two", "outside"]
    for number, folder in enumerate(folders):
        (Location.of(tmp_path) / f"{folder}/a.jsonl").write(b'{"n": %d}\n' % number)
    links = {"part1": ".store/one", "part2": "raw/two", "part3": "../outside"}
    for name, target in (links | {".last": "../outside", "part_latest": "part3"}).items():
        (tmp_path / "data" / name).symlink_to(target)
    index = build_index(tmp_path / "data" / pattern, tmp_path / "index")
    assert sorted(record["n"] for record in index) == [0, 1, 2, 3]


def test_a_folder_that_may_not_be_read_is_not_left_out(tmp_path, monkeypatch):
    for name in ("cats/a", "dogs/b", "lost+found/c", ".Trash/1001/d"):
        (Location.of(tmp_path) / name).write(b"")
    scandir, closed = os.scandir, ["lost+found", "1001"]

    def guarded(path):
        if os.path.basename(path) in closed:
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert listed(Location.of(tmp_path).files(), tmp_path) == ["cats/a", "dogs/b"]
    closed.append("dogs")
    with pytest.raises(StorageError, match="dogs may not be read"):
        Location.of(tmp_path).files()
    assert listed(Location.of(tmp_path / "c*/*").glob(), tmp_path) == ["cats/a"]


def test_a_local_build_imports_no_client(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n")
    command = [sys.executable, "-X", "importtime", "-m", "mlindex", "build", tmp_path / "a.csv"]
    done = subprocess.run([*command, "-o", tmp_path / "x"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "mlindex.storage" in imported) == (0, True)
    assert not imported & {"fsspec", "filelock", "aiohttp"}


def test_a_file_url_is_percent_encoded_unless_it_is_a_plain_path_that_exists(tmp_path):
    (tmp_path / "50%25").mkdir()
    for name in ("a b é", "100%", "50%25/new"):
        assert str(Location.of((tmp_path / name).as_uri())) == str(tmp_path / name)
    assert str(Location.of(f"file://localhost{tmp_path}/a%20b")) == f"{tmp_path}/a b"
    assert str(Location.of(f"file://{tmp_path}/50%25/new")) == f"{tmp_path}/50%25/new"
    assert str(Location.of(f"{tmp_path}/a%20b")) == f"{tmp_path}/a%20b"
