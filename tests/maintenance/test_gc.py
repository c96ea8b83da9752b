import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from mlindex import (
    ArgumentError,
    CorruptIndexError,
    Index,
    NotFoundError,
    StorageError,
    build_index,
    gc_index,
    update_index,
    verify_index,
)
from mlindex.maintenance import gc
from mlindex.storage import Location

ID = "0123456789abcdef" * 2
SMALL = {"block_rows": 2, "leaf_rows": 4, "fanout": 2, "workers": 1}


def rows(label, count=5):
    return [{"text": f"{label}-{n}"} for n in range(count)]


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def pass_time(folder, days):
    for path in files(folder):
        when = (folder / path).stat().st_mtime - days * 86400
        os.utime(folder / path, (when, when))


@pytest.fixture
def replaced(tmp_path):
    """The files of version 1 alone, in an index that was overwritten 40 days ago."""
    build_index(rows("old"), tmp_path, **SMALL)
    # Neither version has read a file, so they share their lists of those.
    old = {one for one in files(tmp_path) if not one.startswith(("index", "roots", "keys"))}
    build_index(rows("new"), tmp_path, overwrite=True, **SMALL)
    pass_time(tmp_path, 40)
    return old


def test_an_overwritten_version_goes_on_every_store(store):
    options = {"storage_options": store.options, **SMALL}
    build_index(rows("old"), store.url, **options)
    build_index(rows("new"), store.url, overwrite=True, **options)
    assert gc_index(store.url, store.options).removed == {}
    done = gc_index(store.url, store.options, keep_days=0)
    left = Location.of(store.url, store.options).files()
    found = verify_index(store.url, store.options)
    assert (done.versions, found.ok, found.files + 1) == ([2], True, len(left))
    assert done.removed.keys() >= verify_index(store.url, store.options, 1).problems.keys() != set()


def test_a_version_is_kept_by_when_it_was_replaced_and_not_by_its_age(tmp_path):
    build_index(rows("old"), tmp_path, **SMALL)
    pass_time(tmp_path, 400)
    running = Index.open(tmp_path)
    build_index(rows("new"), tmp_path, overwrite=True, **SMALL)
    pass_time(tmp_path, 29)
    assert gc_index(tmp_path) == gc.Collection([1, 2], {})
    assert list(running) == rows("old")
    pass_time(tmp_path, 2)
    assert gc_index(tmp_path).versions == [2]


def test_a_longer_keep_may_follow_a_shorter_one(tmp_path, replaced):
    assert set(gc_index(tmp_path).removed) == replaced
    assert gc_index(tmp_path, keep_days=100).removed == {}


def test_a_dry_run_says_the_same_and_removes_nothing(tmp_path, replaced):
    before = files(tmp_path)
    planned = gc_index(tmp_path, dry_run=True)
    assert (files(tmp_path), set(planned.removed)) == (before, replaced)
    assert gc_index(tmp_path) == planned
    assert files(tmp_path) == before - replaced


def test_only_our_own_old_leftovers_go(tmp_path, replaced):
    ours = {f"tasks/{ID}.json", f"scratch/{ID}/0/spill", f"index.json.{ID}.tmp"}
    ours |= {f"roots/3.json.{ID}.tmp", f"roots/3.json.{ID}.claim", f"leaves/{ID}.arrow.{ID}.tmp"}
    theirs = {"notes.txt", "leaves/mine.arrow", f"leaves/{ID}.arrow.bak", f"leaves/a/{ID}.arrow"}
    theirs |= {"scratch/mine/a", f"copy/leaves/{ID}.arrow", "rejects/a.jsonl", f"a.{ID}.tmp"}
    for path in ours | theirs:
        Location.of(tmp_path / path).write(b"x")
    pass_time(tmp_path, 40)
    (tmp_path / f"leaves/{ID}.arrow").write_bytes(b"from a running build")
    assert set(gc_index(tmp_path).removed) == replaced | ours
    assert files(tmp_path) > theirs | {"roots/1.json", f"leaves/{ID}.arrow"}
    assert os.listdir(tmp_path / "scratch") == ["mine"]


def test_files_behind_a_link_are_left(tmp_path, replaced):
    (tmp_path / "leaves").rename(tmp_path / "shared")
    (tmp_path / "leaves").symlink_to(tmp_path / "shared")
    assert set(gc_index(tmp_path).removed) == {p for p in replaced if not p.startswith("leaves")}


def test_after_a_crash_both_the_readers_and_the_writers_version_are_kept(tmp_path, replaced):
    shutil.copy2(tmp_path / "roots/1.json", tmp_path / "index.json")
    assert gc_index(tmp_path) == gc.Collection([1, 2], {})


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_nothing_goes_if_the_current_version_is_damaged(tmp_path, replaced, harm):
    branch = min(path for path in files(tmp_path) - replaced if path.startswith("branches"))
    harm(tmp_path / branch)
    with pytest.raises(CorruptIndexError, match=f"Nothing was removed.*{branch}"):
        gc_index(tmp_path)
    assert files(tmp_path) > replaced


def test_a_build_that_writes_the_same_files_during_gc_keeps_them(store, monkeypatch):
    options = {"storage_options": store.options, "overwrite": True, **SMALL}
    build_index(rows("old"), store.url, **options)
    build_index(rows("new"), store.url, **options)
    used = gc._used

    def build_meanwhile(*args):
        time.sleep(1 - time.time() % 1)  # A store's clock may count whole seconds.
        build_index(rows("old"), store.url, **options)
        return used(*args)

    monkeypatch.setattr(gc, "_used", build_meanwhile)
    assert gc_index(store.url, store.options, keep_days=0).removed == {}
    assert verify_index(store.url, store.options)


def test_on_disk_a_write_in_the_last_instant_is_kept(tmp_path, monkeypatch):
    file, rename = Location.of(tmp_path / "file"), os.rename
    file.write(b"data")
    pass_time(tmp_path, 40)
    monkeypatch.setattr(os, "rename", lambda *paths: file.write(b"data") or rename(*paths))
    assert not file.delete_if_older(time.time() - 86400)
    assert files(tmp_path) == {"file"}


def test_mistakes_are_named(tmp_path, http):
    for days in (-1, float("nan"), "30", True):
        with pytest.raises(ArgumentError, match="keep_days"):
            gc_index(tmp_path, keep_days=days)
    with pytest.raises(NotFoundError, match="There is no index"):
        gc_index(tmp_path)
    with pytest.raises(StorageError, match="read-only"):
        gc_index(http.url)


# Few different records, so that versions often share files, and bring back ones that gc took.
SOURCES = st.dictionaries(
    st.sampled_from("ab"), st.builds(rows, st.sampled_from("xy"), st.integers(1, 9)), min_size=1
)


class Lifetime(RuleBasedStateMachine):
    """The model is each version's records, and the day on which it was made."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.today, self.versions, self.whole = 0, [], {}
        self.excluded = set()  # (source, text) for what appends must leave out.

    def teardown(self):
        shutil.rmtree(self.folder)

    def record(self, index, sources):
        self.versions.append((self.today, sources))
        assert index.version == len(self.versions)
        self.whole[index.version] = index

    @initialize(sources=SOURCES)
    def build(self, sources):
        self.record(build_index(sources, self.folder, **SMALL), sources)

    @rule(sources=SOURCES)
    def append(self, sources):
        old = self.versions[-1][1]
        grown = old | {name: old.get(name, []) + new for name, new in sources.items()}
        self.record(build_index(sources, self.folder, append=True, **SMALL), self.left(grown))

    @rule(number=st.integers(1, 4))  # Each source keeps its first record.
    def update(self, number):
        old, texts = self.versions[-1][1], [f"x-{number}", f"y-{number}"]
        self.excluded |= {(name, text) for name in old for text in texts}
        index = update_index(self.folder, exclude={"text": texts}, allow_unmatched=True)
        self.record(index, self.left(old))

    def left(self, sources):
        return {
            name: [row for row in rows if (name, row["text"]) not in self.excluded]
            for name, rows in sources.items()
        }

    @rule(sources=SOURCES)
    def overwrite(self, sources):
        self.excluded = set()
        index = build_index(sources, self.folder, overwrite=True, keep_removals=False, **SMALL)
        self.record(index, sources)

    @rule(days=st.sampled_from([1, 20, 40]))
    def wait(self, days):
        self.today += days
        pass_time(self.folder, days)

    @rule(keep_days=st.sampled_from([0, 10, 30]))
    def collect(self, keep_days):
        ends = [day for day, _ in self.versions[1:]]
        kept = [n for n, end in enumerate(ends, 1) if self.today - end < keep_days]
        kept.append(len(self.versions))
        assert gc_index(self.folder, keep_days=keep_days).versions == kept
        self.whole = {version: index for version, index in self.whole.items() if version in kept}
        if not keep_days:
            assert len(files(self.folder)) == verify_index(self.folder).files + 1  # And index.json.

    @invariant()
    def every_kept_version_reads_as_it_was_built(self):
        assert Index.open(self.folder).version == len(self.versions)
        assert verify_index(self.folder)
        for version, pinned in self.whole.items():
            for index in (pinned, Index.open(self.folder, version=version)):
                found = {name: list(source) for name, source in index.sources.items()}
                assert found == self.versions[version - 1][1]


Lifetime.TestCase.settings = settings(max_examples=15, stateful_step_count=12)
TestLifetime = Lifetime.TestCase
