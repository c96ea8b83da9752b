"""Range paths, the cache of media, and how long a file that fails is waited for."""

import os
import threading
import tracemalloc
import zlib
from collections import Counter

import pytest
import xxhash

from mlindex import (
    ArgumentError,
    CorruptIndexError,
    MlindexError,
    ReadOptions,
    RecordDataset,
    StorageError,
    build_index,
)
from mlindex.loading import fetching
from mlindex.storage import ranges
from tests import servers
from tests.inputs.media.files import tar, zipped

DATA = bytes(range(256)) * 200


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_bytes(DATA)


def checked(url, first, last):
    return f"{url}#bytes={first}-{last}&xxh3={xxhash.xxh3_64_hexdigest(DATA[first : last + 1])}"


def contents(dataset, *paths):
    return [item["__bytes__"] for item in dataset.__getitems__([{"path": p} for p in paths])]


def test_a_range_is_one_request_for_just_its_bytes(http):
    url = f"{http.url}/data"
    paths = [f"{url}#bytes=0-0", checked(f"{url}?v=1", 10, 19), f"{url}#bytes=5-4"]
    assert contents(RecordDataset(fetch="path"), *paths) == [DATA[:1], DATA[10:20], b""]
    assert sorted(request.sent for request in http.requests) == [1, 10]


def test_a_records_adjacent_parts_are_one_request(http):
    url = f"{http.url}/data"
    record = {
        "mask": checked(url, 2000, 2999),
        "more": [
            checked(url, 40_000, 40_009),
            None,
            checked(url, 100, 109),
            "data#bytes=3000-3000",
        ],
        "path": checked(url, 0, 999),
    }
    assert RecordDataset(fetch=list(record))[record]["__bytes__"] == {
        "mask": DATA[2000:3000],
        "more": [DATA[40_000:40_010], None, DATA[100:110], DATA[3000:3001]],
        "path": DATA[:1000],
    }
    assert sorted(request.sent for request in http.requests) == [10, 3000]


def test_ranges_that_are_harmed_on_the_way_are_read_again(http):
    with servers.faulty_proxy(http.url, 0.3) as proxy:
        paths = [checked(f"{proxy.url}/data?{n // 2}", n, n + 500) for n in range(40)]
        dataset = RecordDataset(fetch="path", read=ReadOptions(timeout=2))
        assert contents(dataset, *paths) == [DATA[n : n + 501] for n in range(40)]
    assert sum(proxy.made.values()) > 5


@pytest.mark.parametrize(("pack", "name"), [(tar, "a.tar"), (zipped, "a.zip")])
def test_a_flipped_byte_or_a_replaced_shard_is_an_error(tmp_path, pack, name):
    shard, dataset = tmp_path / name, RecordDataset(fetch=["path", "seg.png"])
    shard.write_bytes(whole := pack({"a.jpg": DATA[:999], "a.seg.png": DATA[1:999]}))
    [record] = build_index(shard, "index")
    assert dataset[record]["__bytes__"] == {"path": DATA[:999], "seg.png": DATA[1:999]}
    at = ranges.Range.parse(record["seg.png"]).start + 9
    for changed in (
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :],
        pack({"a.jpg": DATA[5:1004], "a.seg.png": DATA[6:1004]}),
        whole[:at],
    ):
        shard.write_bytes(changed)
        with pytest.raises(CorruptIndexError, match=name):
            dataset[record]


def test_a_local_file_with_such_a_name_wins(tmp_path):
    for name in ("data#bytes=0-1", "data#bytes=all"):
        (tmp_path / name).write_bytes(b"literal")
        assert contents(RecordDataset(fetch="path"), name) == [b"literal"]


@pytest.mark.parametrize("tail", ["5-3", "5-", "0-9&xxh3=12", "0-9&codec=lzma", "0-9&size=1"])
def test_a_malformed_range_fails_its_record(tail):
    with pytest.raises(ArgumentError, match="is not a range path"):
        contents(RecordDataset(fetch="path"), f"data#bytes={tail}")
    skipping = RecordDataset(fetch="path", on_error="skip")
    assert contents(skipping, f"data#bytes={tail}", "data#bytes=1-1") == [b"\1"]


def test_a_deflated_range_is_whole_and_within_the_limit(tmp_path, monkeypatch):
    size = (tmp_path / "z").write_bytes(zlib.compress(DATA, wbits=-15))
    dataset, path = RecordDataset(fetch="path"), "z#bytes=0-{}&codec=deflate".format
    assert contents(dataset, path(size - 1)) == [DATA]
    with pytest.raises(CorruptIndexError, match="end before their deflate stream"):
        contents(dataset, path(size - 9))
    monkeypatch.setattr(ranges, "MAX_INFLATED_BYTES", len(DATA) - 1)
    with pytest.raises(CorruptIndexError, match="more than the limit"):
        contents(dataset, path(size - 1))


@pytest.mark.slow
def test_refusing_an_oversized_deflated_range_takes_little_memory(tmp_path):
    deflater = zlib.compressobj(wbits=-15)
    zeros = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    size = (tmp_path / "z").write_bytes(zeros * 1025 + deflater.flush())
    tracemalloc.start()
    try:
        with pytest.raises(CorruptIndexError, match="more than the limit of 1 GiB"):
            contents(RecordDataset(fetch="path"), f"z#bytes=0-{size - 1}&codec=deflate")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(ArgumentError, match="more than the limit of 1 GiB"):
        contents(RecordDataset(fetch="path"), f"z#bytes=0-{1 << 40}&codec=deflate")


def test_a_deflated_range_that_is_measured_first_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_UNMEASURED_BYTES", 1000)
    monkeypatch.setattr(ranges, "_STEP", 100)
    size = (tmp_path / "z").write_bytes(zlib.compress(DATA, wbits=-15))
    assert contents(RecordDataset(fetch="path"), f"z#bytes=0-{size - 1}&codec=deflate") == [DATA]


@pytest.mark.parametrize("path", ["fifo", "fifo#bytes=0-1", "/dev/zero", "file:///dev/zero", "."])
def test_only_regular_files_are_read(path):
    os.mkfifo("fifo")
    with pytest.raises(StorageError, match="not a regular file"):
        contents(RecordDataset(fetch="path"), path)


def test_remap_reads_a_copy_and_leaves_the_record_as_it_is(tmp_path, http):
    (tmp_path / "other").write_bytes(b"other")
    remap = {"s3://bucket/": tmp_path, "s3://bucket/far/": f"{http.url}/"}
    paths = ["s3://bucket/other", checked("s3://bucket/far/data", 5, 9), None, "data"]
    item = RecordDataset(fetch="paths", remap=remap)[{"paths": paths}]
    assert item == {"paths": paths, "__bytes__": [b"other", DATA[5:10], None, DATA]}
    assert [request.sent for request in http.requests] == [5]
    (tmp_path / "data").write_bytes(DATA[::-1])
    with pytest.raises(CorruptIndexError, match="checksum"):
        contents(RecordDataset(fetch="path", remap=remap), checked("s3://bucket/data", 5, 9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fetch": "path", "remap": "/nvme"}, "remap must map"),
        ({"fetch": "path", "remap": {"s3://": None}}, "remap must map"),
        ({"fetch": "path", "fetch_as": "files"}, "Did you mean 'file'"),
        ({"fetch": "path", "storage_options": {"s3://a/": True}}, "must be a dict"),
        ({"remap": {"a": "b"}}, "Pass fetch"),
    ],
)
def test_a_mistaken_option_is_named(options, message):
    with pytest.raises(ArgumentError, match=message):
        RecordDataset(**options)


def test_media_is_cached_within_the_limit(http, tmp_path):
    url = f"{http.url}/data"
    read = ReadOptions(cache_dir="cache", cache_bytes=400_000)
    dataset = RecordDataset(fetch="path", read=read)
    for _ in range(2):
        assert contents(dataset, url, checked(url, 1, 9)) == [DATA, DATA[1:10]]
    assert len(http.requests) == 2
    contents(dataset, *(checked(url, n, n + 30_000) for n in range(40)))
    assert 0 < sum(f.stat().st_size for f in tmp_path.glob("cache/*/*/*")) <= 400_000


def test_the_cache_does_not_answer_for_a_shard_that_was_indexed_again(http, tmp_path):
    dataset = RecordDataset(fetch="path", read=ReadOptions(cache_dir="cache"))
    for content in (b"old", b"new"):
        (tmp_path / "a.tar").write_bytes(tar({"a.jpg": content}))
        [record] = build_index(f"{http.url}/a.tar", "index", overwrite=True)
        assert dataset[record]["__bytes__"] == content


@pytest.fixture
def failing(tmp_path, monkeypatch):
    """A server of `data` under any query. It counts them, and fails those that `fails` picks."""
    monkeypatch.setattr(fetching, "_SKIP_DEADLINE", 0.01)  # Less than the first pause.
    released = threading.Event()

    class Handler(servers.FileHandler):
        def do_GET(self):
            query = self.path.partition("?")[2]
            server.asked[query] += 1
            if query == "silent":
                released.wait(60)
            elif server.fails(query):
                self.send_error(503)
            else:
                super().do_GET()

    with servers.http_server(tmp_path, Handler) as server:
        server.asked, server.fails = Counter(), "dead".__eq__
        server.at = lambda *queries: [f"{server.url}/data?{query}" for query in queries]
        yield server
        released.set()


def test_skip_gives_up_on_a_dead_address_while_its_host_answers(failing):
    dataset = RecordDataset(fetch="path", on_error="skip")
    assert contents(dataset, *failing.at("a", "dead", "b")) == [DATA, DATA]
    assert contents(dataset, *failing.at("dead")) == [DATA]
    assert (failing.asked["dead"], dataset.skipped) == (4, 2)


@pytest.mark.slow
def test_skip_gives_up_on_an_address_that_never_answers(failing):
    dataset = RecordDataset(fetch="path", on_error="skip")
    assert contents(dataset, *failing.at("silent", "a")) == [DATA]
    assert failing.asked["silent"] == 2


@pytest.mark.parametrize("earlier", [["a"], []])
def test_skip_waits_for_an_outage_to_end(failing, earlier):
    dataset = RecordDataset(fetch="path", on_error="skip")
    contents(dataset, *failing.at(*earlier))
    failing.fails = lambda _: failing.asked.total() < 10
    assert contents(dataset, *failing.at("b", "c")) == [DATA, DATA]
    assert dataset.skipped == 0


def test_a_host_that_is_gone_is_waited_for_once(failing):
    dataset = RecordDataset(fetch="path", on_error="skip", read=ReadOptions(retries=3))
    contents(dataset, *failing.at("a"))
    failing.fails = lambda _: True
    for query in "bc":
        assert contents(dataset, "data", *failing.at(query)) == [DATA]
    assert (failing.asked["b"], failing.asked["c"]) == (5, 1)


def test_a_site_with_little_of_the_batch_is_not_waited_for(failing):
    dataset = RecordDataset(fetch="path", on_error="skip")
    contents(dataset, *failing.at("a"))
    failing.fails = lambda _: True
    assert contents(dataset, *["data"] * 4, *failing.at("b")) == [DATA] * 4
    assert failing.asked["b"] == 2


def test_a_deadline_that_the_user_sets_is_kept(failing):
    dataset = RecordDataset(fetch="path", on_error="skip", read=ReadOptions(retries=3, deadline=99))
    with pytest.raises(MlindexError, match="Every record"):
        contents(dataset, *failing.at("dead"))
    assert failing.asked["dead"] == 4
