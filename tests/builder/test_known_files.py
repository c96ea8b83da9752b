"""An append takes no file twice, wherever it has gone."""

import os
import shutil
from pathlib import Path

import pytest

from mlindex import ManifestError, build_index, update_index
from mlindex.builder import known_files
from mlindex.inputs import InputOptions, find_inputs
from tests.builder.helpers import ids, media, records


def write(file, start, stop):
    file.parent.mkdir(exist_ok=True)
    file.write_text("id,text\n" + "".join(f"{n},record {n:06}\n" for n in range(start, stop)))
    return file


@pytest.mark.parametrize("count", [3, 16_000])
@pytest.mark.parametrize("way", [shutil.move, os.symlink])
def test_a_file_that_was_moved_or_linked_is_skipped(out, tmp_path, way, count):
    write(tmp_path / "a" / "0.csv", 0, count)
    build_index(tmp_path / "a", out)
    way(tmp_path / "a", tmp_path / "b")
    assert build_index(tmp_path / "b", out, append=True).version == 1
    write(tmp_path / "b" / "1.csv", count, count + 1)
    assert ids(build_index(tmp_path / "b", out, append=True)) == list(range(count + 1))


def test_a_url_that_is_signed_anew_is_skipped(out, tmp_path, http):
    write(tmp_path / "a.csv", 0, 3)
    build_index(f"{http.url}/a.csv?expires=1&mac=x", out)
    assert build_index(f"{http.url}/a.csv?expires=2&mac=y", out, append=True).version == 1


@pytest.mark.parametrize("appended", [False, True])
def test_a_copy_stops_until_it_is_skipped_or_added(tmp_path, appended):
    files = [write(tmp_path / name, 0, 3) for name in ("a.csv", "a (1).csv")]
    for copies, count in (("skip", 3), ("add", 6)):
        out = tmp_path / copies
        if appended:
            build_index(files[0], out)
        with pytest.raises(ManifestError, match=r"a \(1\).csv has the same content as .*a.csv"):
            build_index(files, out, append=True)
        assert len(build_index(files, out, append=True, copies=copies)) == count


def test_files_without_records_are_no_copies(out, tmp_path):
    files = [write(tmp_path / f"{n}.csv", 0, count) for n, count in enumerate([2, 0, 0])]
    assert len(build_index(files, out)) == 2


def test_a_file_that_differs_in_one_byte_is_new_and_a_touched_one_is_not(out, tmp_path):
    old = write(tmp_path / "a.csv", 0, 20_000)
    build_index(old, out, shuffle=False)
    os.utime(old, (1, 1))
    assert build_index(old, out, append=True).version == 1
    (tmp_path / "b.csv").write_text(old.read_text().replace("record 003333", "record 003334"))
    old.unlink()
    assert len(build_index(tmp_path / "b.csv", out, append=True)) == 40_000


def test_known_files_are_not_read_again(out, tmp_path, monkeypatch):
    write(tmp_path / "in" / "0.csv", 0, 3)
    build_index(tmp_path / "in", out)
    new, read, digest = write(tmp_path / "in" / "1.csv", 3, 4), [], known_files._content_of
    monkeypatch.setattr(
        known_files, "_content_of", lambda one, **how: read.append(one.name) or digest(one, **how)
    )
    build_index(tmp_path / "in", out, append=True)
    assert read == [str(new)]


@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_media_is_skipped_after_a_move_and_a_takedown_by_path_holds(out, tmp_path, kind):
    given = media(tmp_path / "here", kind, "a/0.jpg", "a/1.jpg", "b/0.jpg")
    update_index(out, exclude={"path": [build_index(given, out)[0]["path"]]})
    for last, name in (("here", "there"), ("there", "where")):
        shutil.move(tmp_path / last, tmp_path / name)
        moved = str(given).replace("here", name)
        assert len(build_index(moved, out, append=True)) == 2
        assert len(index := build_index(moved, out, replace=True)) == 2
        assert all(name in record["path"] for record in index)


def test_loose_files_of_one_name_and_size_are_told_from_copies(out, tmp_path):
    build_index(media(tmp_path / "monday", "folder", "0.jpg"), out)
    (media(tmp_path / "tuesday", "folder") / "0.jpg").write_bytes(b"other")
    assert len(build_index(tmp_path / "tuesday", out, append=True)) == 2
    with pytest.raises(ManifestError, match="same content"):
        build_index(shutil.copytree(tmp_path / "monday", tmp_path / "copy"), out, append=True)


def test_a_derived_index_knows_the_files_of_its_input(out, tmp_path):
    write(tmp_path / "in" / "0.csv", 0, 3)
    build_index(build_index(tmp_path / "in", tmp_path / "first").url, out, where="id > 0")
    write(tmp_path / "in" / "1.csv", 3, 4)
    assert ids(build_index(tmp_path / "in", out, append=True)) == [1, 2, 3]


def test_a_source_without_digests_asks_after_a_move_and_gains_them_in_an_append(
    out, tmp_path, monkeypatch
):
    write(tmp_path / "a" / "0.csv", 0, 3)
    with monkeypatch.context() as patch:  # As an earlier format has it.
        store = known_files.KnownFiles.store
        patch.setattr(known_files.KnownFiles, "store", lambda *a: store(*a)._replace(contents=None))
        build_index(tmp_path / "a", out)
    with pytest.raises(ManifestError, match="a file that had another name"):
        build_index(shutil.move(tmp_path / "a", tmp_path / "b"), out, append=True)
    write(Path(shutil.move(tmp_path / "b", tmp_path / "a")) / "1.csv", 3, 4)
    build_index(tmp_path / "a", out, append=True)
    assert len(build_index(shutil.move(tmp_path / "a", tmp_path / "c"), out, append=True)) == 4


def test_an_append_reads_as_the_build_did_unless_it_is_told_otherwise(out, tmp_path):
    for n in range(3):
        (tmp_path / f"{n}.csv").write_text(f'id,text\n{n},"a"\n')
    build_index(tmp_path / "0.csv", out, quoting="none")
    build_index(tmp_path / "1.csv", out, append=True, quoting="csv")
    index = build_index(tmp_path / "2.csv", out, append=True, on_error="skip")
    assert [record["text"] for record in index] == ['"a"', "a", '"a"']


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_a_takedown_by_path_holds_through_moves_that_appends_have_seen(out, tmp_path, kind):
    home = tmp_path / "0"
    home.mkdir()
    for n in range(3):
        media(home / f"part{n}", kind, f"gone{n}.jpg", f"kept{n}.jpg")
        index = build_index(f"{home}/*/*", out, append=True)
        home = home.rename(tmp_path / str(n + 1)) if n < 2 else home
    update_index(out, exclude={"path": [one["path"] for one in index[::2]]})
    for n in range(3):
        index = build_index(f"{home}/*/*", out, replace=True)
        names = [Path(one.get("key", one["path"])).stem for one in index]
        assert names == ["kept0", "kept1", "kept2"]
        home = home.rename(tmp_path / f"later-{n}")


@pytest.mark.parametrize("kind", ["file", "copy", "media", "derived"])
@pytest.mark.parametrize("appended", [False, True])
def test_indexes_that_have_read_one_file_are_merged_only_once_told_how(
    out, tmp_path, kind, appended
):
    first, second = tmp_path / "first", tmp_path / "second"
    given = write(tmp_path / "in" / "a.csv", 0, 3)
    if kind == "media":
        given = media(tmp_path / "media", "folder", "0.jpg", "1.jpg", "2.jpg")
    build_index(records(0, 3) if kind == "derived" else given, first)
    again = {"copy": write(tmp_path / "in" / "b.csv", 0, 3), "derived": first}.get(kind, given)
    key = "path" if kind == "media" else "id"
    build_index(again, second, shuffle=True, seed=1)
    inputs, out = (second, first) if appended else ([first, second], out)
    with pytest.raises(ManifestError, match=r"twice.*copies='add'"):
        build_index(inputs, out, append=appended)
    if not appended:
        assert len(build_index(inputs, tmp_path / "once", unique=key)) == 3
    assert len(build_index(inputs, out, append=appended, copies="add")) == 6


def test_indexes_of_other_files_are_merged(out, tmp_path):
    files = [write(tmp_path / f"{n}.csv", 3 * n, 3 * n + 3) for n in range(3)]
    indexes = [build_index(file, tmp_path / file.stem).url for file in files]
    build_index(indexes[:2], out)
    assert ids(build_index(indexes[2], out, append=True)) == list(range(9))


def test_indexes_that_have_only_empty_files_in_common_are_merged(out, tmp_path):
    shared, indexes = write(tmp_path / "empty.csv", 0, 0), []
    for n in range(2):
        own = write(tmp_path / f"{n}-empty.csv", 0, 0)
        files = [write(tmp_path / f"{n}.csv", n, n + 1), own, shared]
        indexes.append(build_index(files, tmp_path / str(n)).url)
    assert sorted(ids(build_index(indexes, out))) == [0, 1]


@pytest.mark.parametrize(("count", "most"), [(9000, 1), (20_000, 2)])
def test_a_remote_digest_takes_few_requests_and_finds_the_file_on_a_disk(
    out, tmp_path, http, count, most
):
    file = write(tmp_path / "a.csv", 0, count)
    (remote,) = find_inputs(f"{http.url}/a.csv", None, InputOptions())
    http.requests.clear()
    known_files._content_of(remote)
    assert len(http.requests) == most
    build_index(f"{http.url}/a.csv", out)
    assert build_index(file.rename(tmp_path / "b.csv"), out, append=True).version == 1


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_forgotten_source_name_brings_no_removed_record_back(out, tmp_path, mode):
    write(tmp_path / "in" / "0.csv", 0, 3)
    build_index({"book": tmp_path / "in"}, out)
    update_index(out, exclude={"id": [1]})
    write(tmp_path / "in" / "1.csv", 3, 5)
    with pytest.raises(ManifestError, match=r"book has read .*0\.csv .* --source book=INPUT"):
        build_index(tmp_path / "in", out, **{mode: True})
    assert ids(build_index({"book": tmp_path / "in"}, out, **{mode: True})) == [0, 2, 3, 4]
    other = write(tmp_path / "other.csv", 5, 6)
    assert len(build_index({"other": other}, out, **{mode: True})) == 5
    assert len(build_index(tmp_path / "in", out, copies="add", **{mode: True})) == 10
