"""One suite for every writable store."""

import multiprocessing
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlindex import CorruptIndexError, NotFoundError
from mlindex.storage import Location

DATA = bytes(range(256)) * 4


@pytest.fixture
def folder(store):
    return Location.of(store.url, store.options)


@pytest.fixture
def file(folder):
    (folder / "deep/down/file").write(DATA)
    return folder / "deep/down/file"


def names(found):
    return [file.location.name for file in found]


def test_a_write_makes_its_folders_and_replaces_the_whole_file(folder, file):
    assert (file.read(), file.read(10), file.read(5000)) == (DATA, DATA[:10], DATA)
    file.write(memoryview(b"new"))
    assert file.read() == b"new"
    assert names(folder.files()) == ["file"]


def test_an_empty_file_reads_as_empty(folder):
    (folder / "empty").write(b"")
    assert (folder / "empty").read() == (folder / "empty").read(10) == b""
    assert (folder / "empty").info().size == 0


def test_a_range_is_exact(file):
    for start, length in [(0, 0), (5, 0), (0, 1), (1, 1), (1, 1023), (0, 1024), (1023, 1)]:
        assert file.read_range(start, length) == DATA[start : start + length]


@pytest.mark.parametrize(("start", "length"), [(1000, 25), (1024, 1), (5000, 10), (0, 2**40)])
def test_a_range_past_the_end_is_damage(file, start, length):
    with pytest.raises(CorruptIndexError, match="deep/down/file is damaged: bytes"):
        file.read_range(start, length)


def test_a_range_is_read_again_until_it_is_intact(file):
    verdicts = iter([False, True])
    assert file.read_range(3, 4, lambda _: next(verdicts)) == DATA[3:7]
    assert file.traffic.retries == 1


def test_an_open_file_seeks_and_reads(file):
    with file.open() as reader:
        reader.seek(-24, 2)
        assert reader.read() == DATA[-24:]
        reader.seek(10)
        assert (reader.read(5), reader.tell()) == (DATA[10:15], 15)


def test_a_missing_file_is_named_at_once(folder, file):
    missing = folder / "missing"
    for action in (missing.read, missing.info, missing.open, lambda: missing.read_range(1, 2)):
        with pytest.raises(NotFoundError, match="/missing does not exist"):
            action()
    missing.delete()
    assert (missing.exists(), missing.is_folder(), missing.files()) == (False, False, [])
    assert folder.traffic.retries == 0


def test_a_file_has_a_size_and_a_time(folder, file):
    for info in (file.info(), *folder.files()):
        assert (info.location, info.size) == (file, len(DATA))
        assert abs(info.modified - time.time()) < 600
    assert (file.parent.is_folder(), file.is_folder()) == (True, False)


def test_a_listing_never_hides_what_another_client_wrote(store, folder, file):
    assert names(folder.files()) == ["file"]
    other = Location.of(store.url, {**store.options, "listings_expiry_time": 1})
    (other / "deep/down/late").write(b"late")
    (other / "deep/down/file").write(DATA * 2)
    assert (file.parent / "late").info().size == 4
    with file.open() as reader:
        assert reader.read() == DATA * 2


def test_a_folder_does_not_list_its_namesakes(folder):
    for name in ("a/1", "ab/2", "a.txt"):
        (folder / name).write(b"x")
    assert names((folder / "a").files()) == ["1"]


def test_paths_are_literal_everywhere_but_in_glob(folder):
    odd = ["a[1]", "a1", "a*", "b::c", "d e+f%20é"]
    for name in odd:
        (folder / name).write(name.encode())
    assert [(folder / name).read().decode() for name in odd] == odd
    assert names((folder / "a[1]").glob()) == ["a1"]
    (folder / "a[1]").delete()
    (folder / "a*").delete()
    assert names(folder.files()) == ["a1", "b::c", "d e+f%20é"]


def test_a_glob_matches_alike_on_every_store(folder):
    for name in ("1.csv", "ab/2.csv", "b/3.csv", "ab/deep/4.csv", "5.txt"):
        (folder / name).write(b"x")
    cases = {"*.csv": "1", "*/*.csv": "23", "a*/[23].csv": "2", "**/*.csv": "1243", "a*/**": "24"}
    for pattern, found in (cases | {"*/deep/4.csv": "4", "none/*": ""}).items():
        assert names((folder / pattern).glob()) == [f"{number}.csv" for number in found]


def test_create_never_replaces_and_knows_its_own_write(folder):
    file = folder / "roots/1.json"
    assert [file.create(data) for data in (b"first", b"other", b"firs", b"first")] == [1, 0, 0, 1]
    assert (file.read(), names(folder.files())) == (b"first", ["1.json"])


def test_of_writers_that_all_find_no_file_one_creates_it(store, folder, monkeypatch):
    read, file = Location.read, folder / "root"

    def blind(location, limit=None):
        if limit == 1:
            raise NotFoundError
        return read(location, limit)

    monkeypatch.setattr(Location, "read", blind)
    won = [file.create(b"first"), file.create(b"other")]
    # The GCS emulator ignores the condition, which only a rehearsal finds out.
    assert won == [True, store.url.startswith("gs://")]


def test_of_racing_writers_exactly_one_wins(folder):
    (folder / "rehearsal").rehearse_create()
    with ThreadPoolExecutor(8) as pool:
        for race in range(10):
            file, entries = folder / str(race), [b"%d" % n * 1000 for n in range(8)]
            won = list(pool.map(file.create, entries))
            assert (sum(won), file.read()) == (1, entries[won.index(True)])


def test_a_reader_never_sees_half_a_write(folder):
    file, contents = folder / "file", [b"a" * 100_000, b"b" * 50_000]
    file.write(contents[0])
    with ThreadPoolExecutor(1) as pool:
        writes = [pool.submit(file.write, data) for data in contents * 5]
        while not writes[-1].done():
            assert file.read() in contents
    assert file.read() == contents[1]


def test_a_stream_lands_whole_or_not_at_all(folder):
    file = folder / "out/file"

    def stream(data, then=lambda: None, overwrite=False):
        with file.writer(overwrite=overwrite) as writer:
            writer.write(data)
            then()

    with pytest.raises(ZeroDivisionError):
        stream(b"half", lambda: 1 / 0)
    assert folder.files() == []
    with pytest.raises(FileExistsError):
        stream(b"ours", lambda: file.write(b"theirs"))
    assert file.read() == b"theirs"
    stream(b"ours", overwrite=True)
    assert (file.read(), names(folder.files())) == (b"ours", ["file"])


def test_a_location_survives_pickling(file):
    copy = pickle.loads(pickle.dumps(file))
    assert (copy, hash(copy), copy.read()) == (file, hash(file), DATA)


def read_in_child(file):
    assert file.read_range(1, 3) == DATA[1:4]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_parent_and_child_both_read_after_a_fork(file):
    assert file.read() == DATA
    child = multiprocessing.get_context("fork").Process(target=read_in_child, args=(file,))
    child.start()
    child.join()
    assert (child.exitcode, file.read(), file.traffic.retries) == (0, DATA, 0)
