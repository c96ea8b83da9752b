import errno
import multiprocessing
import os
import pickle
import shutil

import filelock
import pytest

from mlindex import ArgumentError, MultiLevelBatchSampler, ReadOptions, StorageError
from mlindex.index.tree import TreeReader, decode_spans
from mlindex.storage import DiskCache, Location
from tests.indexes import SCHEMA, write_index

LIMIT = 1 << 20


def entries(path):
    return list(path.glob("mlindex-*/*/*-*"))


def used(path):
    return sum(entry.stat().st_size for entry in entries(path))


def content(number):
    return b"%08d" % number * 1024


def get(cache, number):
    return cache.get(b"%d" % number, len(content(number)), content(number).__eq__)


def fill(cache, numbers):
    for number in numbers:
        cache.put(b"%d" % number, content(number))
        assert get(cache, number) in (None, content(number))


def read_all(url, index, cache):
    top = index.root.sources[0].partitions[0].top
    tree = TreeReader(Location.of(url), disk_cache=cache)
    spans = [tree.span([*tree.blocks(top, n, n + 8)], n, n + 8) for n in range(0, top.rows, 8)]
    return [record for batch in decode_spans(SCHEMA, spans) for record in batch.to_pylist()]


def test_a_second_reader_asks_the_store_for_nothing(tmp_path, http):
    index = write_index(tmp_path, {"a": 80}, fanout=4)
    cache = DiskCache(tmp_path / "cache", LIMIT)
    assert read_all(http.url, index, cache) == list(index)
    http.requests.clear()
    assert read_all(http.url, index, pickle.loads(pickle.dumps(cache))) == list(index)
    assert http.requests == []


def test_a_rebuild_at_the_same_url_is_never_stale(tmp_path):
    cache = DiskCache(tmp_path / "cache", LIMIT)
    for name in "ab":
        index = write_index(tmp_path, {name: 16})
        assert read_all(tmp_path, index, cache)[0]["text"] == f"{name}-0"


def test_a_damaged_entry_is_a_miss_and_is_mended(tmp_path, http):
    index = write_index(tmp_path, {"a": 80})
    cache = DiskCache(tmp_path / "cache", LIMIT)
    read_all(http.url, index, cache)
    cut, zeroed, *_ = entries(tmp_path / "cache")
    cut.write_bytes(cut.read_bytes()[:-1])
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    for misses in (2, 0):
        http.requests.clear()
        assert read_all(http.url, index, cache) == list(index)
        assert len(http.requests) == misses


def test_the_cache_fills_up_to_its_limit_and_no_further(tmp_path):
    cache, sizes = DiskCache(tmp_path, LIMIT), []
    for start in range(0, 1000, 50):
        fill(cache, range(start, start + 50))
        sizes.append(used(tmp_path))
    assert 0.8 * LIMIT < min(sizes[3:]) <= max(sizes) <= LIMIT
    assert get(cache, 999) == content(999)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_share_one_limit(tmp_path):
    work = [(DiskCache(tmp_path, LIMIT), range(n * 100, n * 100 + 400)) for n in range(4)]
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap(fill, work)
    assert LIMIT / 2 < used(tmp_path) <= LIMIT


def test_a_lower_limit_shrinks_the_cache(tmp_path):
    fill(DiskCache(tmp_path, LIMIT), range(100))
    fill(DiskCache(tmp_path, LIMIT // 4), [100])
    assert 0 < used(tmp_path) <= LIMIT // 4


def test_only_its_own_files_are_deleted_or_written(tmp_path):
    cache = DiskCache(tmp_path, LIMIT)
    fill(cache, [0])
    (entry,) = entries(tmp_path)
    theirs = [tmp_path / entry.name, entry.parent / "notes", entry.parent.parent / "notes"]
    for file in theirs:
        file.write_text("keep")
    entry.unlink()
    entry.symlink_to(theirs[0])
    fill(cache, range(500))
    assert [file.read_text() for file in theirs] == ["keep"] * 3


@pytest.mark.parametrize("ledger", [b"", b"\xff" * 9, b"garbage" * 9, None])
def test_it_goes_on_after_its_ledger_is_damaged_or_its_folder_is_removed(tmp_path, ledger):
    cache = DiskCache(tmp_path, LIMIT)
    fill(cache, range(100))
    (folder,) = tmp_path.iterdir()
    if ledger is None:
        shutil.rmtree(folder)
    else:
        (folder / "ledger").write_bytes(ledger)
    fill(cache, range(100, 200))
    assert get(cache, 199) == content(199)
    assert used(tmp_path) <= LIMIT


def test_a_stopped_process_that_holds_the_lock_does_not_stop_reading(tmp_path):
    cache = DiskCache(tmp_path, LIMIT)
    with filelock.FileLock(tmp_path / f"mlindex-{os.getuid()}/ledger.lock"):
        fill(cache, [1])
    assert get(cache, 1) is None


def test_a_folder_that_cannot_be_used_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"cache_dir .*file cannot be used"):
        DiskCache(tmp_path / "file", LIMIT)
    with pytest.raises(ArgumentError, match="local disk"):
        DiskCache("s3://bucket/cache", LIMIT)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_folder_only_causes_misses(tmp_path, monkeypatch, http, caplog, code):
    def refuse(*args, **options):
        raise OSError(code, os.strerror(code))

    write_index(tmp_path, {"a": 80})
    monkeypatch.setattr(os, "mkdir", refuse)
    read = ReadOptions(cache_dir=tmp_path / "cache")
    assert sum(map(len, MultiLevelBatchSampler(http.url, 8, endless=False, read=read))) == 80
    assert "Nothing is added to cache_dir" in caplog.text


def test_entries_of_unknown_size_are_checked_and_count_towards_the_limit(tmp_path):
    cache = DiskCache(tmp_path, LIMIT)
    for number in range(300):
        cache.save(b"%d" % number, content(number))
    saved = list(tmp_path.glob("mlindex-*/??/*"))
    assert LIMIT / 2 < sum(entry.stat().st_size for entry in saved) <= LIMIT
    assert cache.load(b"299").data == content(299)
    for entry in saved:
        entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.load(b"299") is None
