import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlindex import ConflictError, Index, IndexExistsError, StorageError, build_index, verify_index
from mlindex.storage import Location
from tests.builder.helpers import records


def interrupted_by(rival):
    """Records whose reading lets `rival` run, between a build's first look and its commit."""
    rival()
    yield from records(0, 5)


def test_an_index_that_appears_during_a_build_is_not_replaced(store):
    def build(rows):
        return build_index(rows, store.url, storage_options=store.options)

    with pytest.raises(IndexExistsError):
        build(interrupted_by(lambda: build(records(7, 9))))
    assert list(Index.open(store.url, store.options)) == records(7, 9)


def test_a_foreign_file_that_appears_during_a_build_is_not_replaced(tmp_path):
    rows = interrupted_by(lambda: (tmp_path / "index.json").write_text("{}"))
    with pytest.raises(IndexExistsError):
        build_index(rows, tmp_path, overwrite=True)
    assert (tmp_path / "index.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("ours", "theirs", "source", "message"),
    [
        ("append", "append", "a", "changed its source 'a'"),
        ("append", "overwrite", "b", "overwrote it"),
        ("overwrite", "append", "b", "changed it"),
        ("overwrite", "overwrite", "b", "changed it"),
    ],
)
def test_a_writer_that_would_undo_another_fails_clearly(out, ours, theirs, source, message):
    build_index({"a": records(0, 2)}, out)
    rows = interrupted_by(lambda: build_index({source: records(7, 9)}, out, **{theirs: True}))
    with pytest.raises(ConflictError, match=message):
        build_index({"a": rows}, out, **{ours: True})
    index = Index.open(out)
    assert (index.version, index[-2:]) == (2, records(7, 9))


# Only these stores refuse the second of two simultaneous creations atomically.
@pytest.mark.parametrize(
    "store", ["disk", pytest.param("minio", marks=pytest.mark.cloud)], indirect=True
)
def test_simultaneous_appends_of_different_sources_all_land(store):
    names = list("abcdef")
    barrier = threading.Barrier(len(names), timeout=120)

    def append(name):
        sources = {name: interrupted_by(barrier.wait)}
        return build_index(sources, store.url, append=True, storage_options=store.options).version

    with ThreadPoolExecutor(len(names)) as pool:
        assert sorted(pool.map(append, names)) == [1, 2, 3, 4, 5, 6]
    assert sorted(Index.open(store.url, store.options).sources) == names
    assert verify_index(store.url, store.options)


def on_first_publish(monkeypatch, action):
    write, pending = Location.write, [action]

    def hooked(self, data):
        if self.name == "index.json" and pending:
            pending.pop()()
        write(self, data)

    monkeypatch.setattr(Location, "write", hooked)


def test_a_slow_writer_does_not_leave_readers_on_an_older_version(out, monkeypatch):
    on_first_publish(monkeypatch, lambda: build_index({"b": records(0, 2)}, out, append=True))
    assert build_index({"a": records(0, 2)}, out).version == 1
    assert list(Index.open(out).sources) == ["a", "b"]


def test_a_commit_that_readers_cannot_see_yet_says_so_and_is_mended(out, monkeypatch):
    def fail():
        raise StorageError("The disk is full.")

    build_index(records(0, 2), out)
    on_first_publish(monkeypatch, fail)
    with pytest.raises(StorageError, match=r"Version 2 is committed.*disk is full"):
        build_index(records(2, 4), out, append=True)
    assert Index.open(out).version == 1
    assert list(build_index(records(4, 6), out, append=True)) == records(0, 6)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_damaged_index_json_is_replaced_by_the_next_writer(out, mode):
    build_index(records(0, 2), out)
    build_index(records(2, 4), out, append=True)
    (out / "index.json").write_text('{"format": "mlin')
    build_index(records(4, 6), out, **{mode: True})
    index = Index.open(out)
    assert (index.version, list(index)) == (3, records(0 if mode == "append" else 4, 6))
