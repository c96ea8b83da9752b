"""`copy_media`: the kept records' media, in plain tars, in the index's order."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import Source, build_index, update_index
from mlindex.errors import (
    ArgumentError,
    CorruptIndexError,
    ManifestError,
    MlindexWarning,
    StorageError,
)
from mlindex.storage import Location
from mlindex.storage.ranges import Range
from tests import servers
from tests.inputs.media.files import fetched, picture, tar, zipped

COUNT = 40
PICTURES = [picture(shade=n) for n in range(COUNT)]
FILES = {f"{n:02}.png": data for n, data in enumerate(PICTURES)}
FILES |= {f"{n:02}.json": f'{{"n": {n}, "odd": {n % 2}}}'.encode() for n in range(COUNT)}


@pytest.fixture
def copies(tmp_path):
    return tmp_path / "copies"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def written(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def source_of(kind, data):
    """A source whose records have `path`, `n` and `odd`."""
    if kind in ("tar", "tgz", "zip"):
        packed = zipped(FILES) if kind == "zip" else tar(FILES, "w:gz" if kind == "tgz" else "w")
        return Source(written(data, {f"a.{kind}": packed}))
    table = {"n": range(COUNT), "odd": [n % 2 for n in range(COUNT)]}
    if kind == "parquet":
        pq.write_table(pa.table({"path": PICTURES, **table}), data / "a.parquet")
        return Source(data, media="path")
    written(data, FILES)
    if kind == "manifest":
        paths = [str(data / f"{n:02}.png") for n in range(COUNT)]
        return Source(pa.table({"path": paths, **table}), media="path")
    if kind == "index":
        build_index(data, data.parent / "first")
        return Source(data.parent / "first")
    return Source(data)


def members(folder):
    found = []
    for path in folder.iterdir():
        with tarfile.open(path) as archive:
            found += [archive.extractfile(info).read() for info in archive]
    return found


@pytest.mark.parametrize("kind", ["folder", "tar", "tgz", "zip", "parquet", "manifest", "index"])
def test_only_kept_media_is_copied_and_in_the_order_of_the_index(kind, data, copies, out):
    stages = {"where": "n >= 10", "bucket": "odd", "shuffle": True}
    index = build_index(source_of(kind, data), out, copy_media=copies, **stages)
    shutil.rmtree(data)
    records = list(index)
    assert [r["path"] for r in fetched(records)] == [PICTURES[r["n"]] for r in records]
    assert sorted(members(copies)) == sorted(PICTURES[10:])
    assert [r["n"] for r in records[:15]] != sorted(r["n"] for r in records[:15])
    for bucket in (records[:15], records[15:]):
        for one, after in pairwise(Range.parse(record["path"]) for record in bucket):
            assert after.url == one.url
            assert 0 < after.start - one.end < 1024


def test_every_part_and_list_is_copied_under_whatever_name(data, copies, out):
    written(data, {"0.jpg": b"J", "0.mask.png": b"M", "1.jpg": b"K"})
    index = build_index(data, out, copy_media=copies, rename={"path": "image"})
    assert fetched(index) == [{"image": b"J", "mask.png": b"M"}, {"image": b"K", "mask.png": None}]
    lists = [{"views": [str(data / "1.jpg"), None, str(data / "0.jpg")]}, {"views": []}]
    index = build_index(lists, out, copy_media=copies, media="views", overwrite=True)
    assert fetched(index) == [{"views": [b"K", None, b"J"]}, {"views": []}]


def test_text_in_a_shard_cannot_have_another_file_copied(data, copies, out, tmp_path):
    (tmp_path / "private").write_text("private")
    note = f"{tmp_path}/private#bytes=0-6"
    written(data, {"a.tar": tar({"0.png": "P", "0.json": f'{{"note": "{note}"}}'})})
    assert build_index(data, out, copy_media=copies)[0]["note"] == note
    assert members(copies) == [b"P"]


def test_nor_can_a_manifest_on_the_web(http, copies, out, tmp_path):
    written(tmp_path, {"a.png": b"P", "a.csv": f"path,n\n{tmp_path}/a.png,1\n".encode()})
    with pytest.raises(ArgumentError, match="may be a local file"):
        build_index(f"{http.url}/a.csv", out, copy_media=copies, media="path")


@pytest.mark.parametrize("name", ["a.csv", "first"])
def test_an_inputs_key_is_not_sent_to_a_host_that_it_names(http, copies, out, tmp_path, name):
    options = {"headers": {"X-Api-Key": "secret"}}
    with servers.http_server(tmp_path) as other:
        written(tmp_path, {"a.png": b"P", "a.csv": f"path,n\n{other.url}/a.png,1\n".encode()})
        build_index(tmp_path / "a.csv", tmp_path / "first")
        with pytest.raises(ArgumentError, match="name no host"):
            build_index(
                f"{http.url}/{name}", out, copy_media=copies, media="path", storage_options=options
            )
        assert not other.requests


def test_a_tar_on_the_web_is_read_once(http, copies, out, tmp_path):
    written(tmp_path, {"a.tar": tar(FILES)})
    index = build_index(f"{http.url}/a.tar", out, copy_media=copies, shuffle=True)
    assert len(http.requests) < 10
    assert [r["path"] for r in fetched(index)] == [PICTURES[r["n"]] for r in index]


def test_large_media_and_many_records_are_copied_in_steps(data, copies, out, monkeypatch):
    monkeypatch.setattr("mlindex.stages.copy_media._STEP_BYTES", 16)
    monkeypatch.setattr("mlindex.stages.copy_media._ROWS_PER_TASK", 16)
    index = build_index(source_of("tar", data), out, copy_media=copies, workers=1)
    assert [record["path"] for record in fetched(index)] == PICTURES
    assert len(list(copies.iterdir())) == 3


@pytest.mark.parametrize("step", [16, 1 << 20])
def test_a_damaged_original_is_not_copied(data, copies, out, monkeypatch, step):
    monkeypatch.setattr("mlindex.stages.copy_media._STEP_BYTES", step)
    build_index(source_of("tar", data), data.parent / "first")
    written(data, {"a.tar": tar(FILES).replace(PICTURES[7], PICTURES[8])})
    with pytest.raises(CorruptIndexError, match="checksum"):
        build_index(data.parent / "first", out, copy_media=copies)
    assert not list(copies.iterdir())


def test_a_missing_file_is_a_bad_row(data, copies, out):
    source = source_of("manifest", data)
    (data / "07.png").unlink()
    with pytest.raises(ManifestError, match=r"07\.png: this medium does not exist"):
        build_index(source, out, copy_media=copies)
    with pytest.warns(MlindexWarning, match="1 missing file"):
        index = build_index(source, out, copy_media=copies, on_error="skip")
    assert [record["path"] for record in fetched(index)] == PICTURES[:7] + PICTURES[8:]


def test_a_manifests_paths_must_be_named(copies, out):
    with pytest.warns(MlindexWarning, match="name it with `media`"):
        assert build_index([{"path": "a.png"}], out, copy_media=copies)[0]["path"] == "a.png"


@pytest.mark.parametrize("kind", ["folder", "tgz"])
def test_the_same_build_writes_the_same_tars_and_another_changes_none(kind, data, copies, tmp_path):
    source = source_of(kind, data)
    first, second = (build_index(source, tmp_path / name, copy_media=copies) for name in "ab")
    assert list(first) == list(second)
    build_index(source, tmp_path / "c", copy_media=copies, shuffle=True)
    written(data, {"00.png": PICTURES[1]} if kind == "folder" else {})
    build_index(source, tmp_path / "d", copy_media=copies)
    assert [record["path"] for record in fetched(first)] == PICTURES


def test_an_append_copies_too_and_takes_no_copy_for_an_input(data, out):
    build_index(source_of("tar", data), out, copy_media=data / "copies")
    written(data, {"b.tar": tar({"x.png": "X", "x.json": '{"n": 99, "odd": 1}'})})
    index = build_index(data, out, append=True)
    assert [record["path"] for record in fetched(index)] == [*PICTURES, b"X"]
    assert index[COUNT]["path"].startswith(f"{data}/copies/")


def test_a_takedown_by_a_copys_path_is_not_undone_by_a_rebuild(data, copies, out):
    source = source_of("tar", data)
    index = build_index(source, out, copy_media=copies)
    update_index(out, exclude={"key": [index[1]["key"]]})
    index = build_index(source, out, copy_media=copies, replace=True)
    assert len(index) == COUNT - 1
    update_index(out, exclude={"path": [index[0]["path"]]})
    with pytest.raises(ArgumentError, match="keep_removals"):
        build_index(source, out, copy_media=copies, replace=True)


@pytest.mark.parametrize(
    "options",
    [{"holdout": {"val": 0.5}, "holdout_key": "path"}, {"compute": {"url": "'file://' || path"}}],
)
def test_no_stage_may_rely_on_where_media_is_unpacked(data, copies, out, tmp_path, options):
    with pytest.raises(ArgumentError, match="first build an index that only copies"):
        build_index(source_of("tgz", data), out, copy_media=copies, **options)
    build_index(source_of("tgz", data), tmp_path / "copied", copy_media=copies)
    assert build_index(tmp_path / "copied", out, **options)[0]["path"].startswith(f"{copies}/")


def test_the_copies_of_a_records_parts_are_not_taken_for_records(data, copies, out, tmp_path):
    names = [f"{n}.{suffix}" for n in range(3) for suffix in ("jpg", "mask.png")]
    build_index(written(data, dict.fromkeys(names, b"?")), out, copy_media=copies)
    with pytest.raises(ManifestError, match="dotted_names"):
        build_index(copies, tmp_path / "again")
    assert len(build_index(copies, tmp_path / "again", dotted_names=False)) == 3


def test_nor_if_only_the_recipe_tells_of_the_copies(data, copies, out, monkeypatch):
    source = source_of("tar", data)
    with monkeypatch.context() as patch:  # As before format 3, the ledger gets no stage.
        patch.setattr("mlindex.stages.copy_media.CopyMedia.of", lambda reading: None)
        index = build_index(source, out, copy_media=copies)
    update_index(out, exclude={"path": [index[0]["path"]]})
    with pytest.raises(ArgumentError, match="keep_removals"):
        build_index(source, out, copy_media=copies, replace=True)


def test_a_path_inside_a_struct_is_copied(data, copies, out):
    compute = {"image": "{'file': path, 'n': n}"}
    index = build_index(source_of("tgz", data), out, copy_media=copies, compute=compute)
    assert index[3]["image"] == {"file": index[3]["path"], "n": 3}
    assert index[3]["path"].startswith(f"{copies}/")


def test_copies_and_the_index_can_be_on_any_store(store, data):
    options = {"storage_options": store.options}
    copies = f"{store.url}/copies"
    index = build_index(source_of("tgz", data), f"{store.url}/i", copy_media=copies, **options)
    assert [record["path"] for record in fetched(index, store.options)] == PICTURES
    assert len(Location.of(copies, store.options).files()) == 1


def test_copies_go_only_where_they_can_be_kept(data, out, http):
    source = source_of("tar", data)
    with pytest.raises(StorageError, match="read-only"):
        build_index(source, out, copy_media=http.url)
    with pytest.raises(ArgumentError, match="memory:// only if"):
        build_index(source, out, copy_media="memory://copies")
    with pytest.raises(StorageError, match=r"Could not .*a\.tar"):
        build_index(source, out, copy_media=data / "a.tar", on_error="skip")


def test_a_full_disk_is_named_and_leaves_nothing(data, copies, out):
    written(data, {"a.png": bytes(200_000), "b.png": bytes(5)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (201_000, limits[1]))  # Closing the tar fails too.
    try:
        with pytest.raises(StorageError, match=f"Could not copy media to {copies}"):
            build_index(data, out, copy_media=copies, workers=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(copies.iterdir())


KILLED = """
import os, signal, sys
import mlindex
from mlindex.inputs.media.shards import Shards

Shards.finish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
mlindex.build_index(sys.argv[1], sys.argv[2], copy_media=sys.argv[3], workers=1)
"""


@pytest.mark.slow
def test_what_a_killed_build_left_is_removed_by_the_next(data, copies, out):
    source = source_of("folder", data)
    killed = subprocess.run([sys.executable, "-c", KILLED, data, out, copies])
    assert killed.returncode == -signal.SIGKILL
    assert len(list(copies.glob("*.tmp"))) == 1
    others = [copies / f"copy-{n * 32}-00000.tar.{n * 32}.tmp" for n in "01"]
    for path in others:
        path.touch()
    os.utime(others[0], (0, 0))
    build_index(source, out, copy_media=copies)
    assert list(copies.glob("*.tmp")) == others[1:]  # Another build may be writing it.
