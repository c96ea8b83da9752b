import os

import pytest

from mlindex import ArgumentError, build_index
from mlindex.maintenance import media
from mlindex.maintenance.media import verify_media
from mlindex.storage import Location
from tests.inputs.media.files import tar


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shard(number):
    content = {f"{number}-{n}.jpg": f"picture {number} {n}" for n in range(10)}
    return tar(content | {f"{number}-9.seg.png": "mask", f"{number}-9.json": '{"url": "x.jpg"}'})


@pytest.fixture
def shards(tmp_path):
    paths = [tmp_path / f"{number}.tar" for number in range(4)]
    for number, path in enumerate(paths):
        path.write_bytes(shard(number))
    build_index(paths, "index", holdout={"val": 0.5}, holdout_key="key", block_rows=4)
    return paths


def test_each_missing_or_changed_archive_is_named_once(shards):
    found = verify_media("index")
    assert (found.ok, found.records, found.files) == (True, 40, 44)
    shards[0].unlink()
    shards[1].write_bytes(shard(1).replace(b"mask", b"musk"))
    shards[2].write_bytes(shard(7))
    problems = verify_media("index").problems
    assert list(problems) == list(map(str, shards[:3]))
    assert "does not exist" in problems[str(shards[0])]
    assert "checksum" in problems[str(shards[1])]
    assert list(verify_media("index", fields="path").problems) == [str(shards[n]) for n in (0, 2)]


def test_a_sample_reads_that_many_records_from_all_over(shards):
    assert [verify_media("index", sample=n).records for n in (1, 7, 99)] == [1, 7, 40]
    for path in shards:
        path.unlink()
    assert len(verify_media("index", sample=31).problems) == 4  # Three shards hold only 30.


@pytest.mark.parametrize("stages", [{}, {"rename": {"caption": "text"}}])
def test_a_folders_files_are_compared_with_what_was_indexed(store, stages):
    folder = Location.of(store.url, store.options)
    for name in ("a.png", "b.png", "b.txt", "c.png", "d.png", "d.png.txt"):
        (folder / name).write(b"first")
    index = build_index(store.url, "index", storage_options=store.options, **stages)
    assert verify_media(index, store.options).ok
    (folder / "a.png").delete()
    (folder / "d.png").write(b"second")
    missing, changed = verify_media(index, store.options).problems.values()
    assert "a.png does not exist" in missing
    assert "d.png, or its caption, has changed" in changed


def test_a_manifests_paths_are_found_by_their_look_and_take_prefixes(tmp_path):
    os.makedirs("root/folder.png")
    (tmp_path / "root/a.png").touch()
    records = [{"images": ["a.png", "b.png", "folder.png", None], "text": "a.png is a dot"}]
    index = build_index({"pictures": records, "words": [{"text": "no media"}]}, "index")
    assert len(verify_media(index).problems) == 3
    found = verify_media(index, prefixes={"images": "root/"})
    assert list(found.problems) == ["root/b.png", "root/folder.png"]


def test_it_does_not_pass_an_index_of_which_it_checked_nothing():
    index = build_index([{"file": "no-extension", "n": 1}], "index")
    with pytest.raises(ArgumentError, match="Name the fields"):
        verify_media(index)
    with pytest.raises(ArgumentError, match="Unknown field of paths 'n'"):
        verify_media(index, fields="n")
    assert not verify_media(index, fields=["file"])


def test_it_stops_after_many_problems(monkeypatch):
    monkeypatch.setattr(media, "MOST_PROBLEMS", 5)
    index = build_index([{"path": f"{n}.png"} for n in range(100)], "index", block_rows=1)
    assert 5 <= len(verify_media(index).problems) < 100
