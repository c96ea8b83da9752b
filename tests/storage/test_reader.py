"""Batches of reads, on the event loop, in threads and in the caller's own thread."""

import pickle
import threading
import time

import pytest

from mlindex import ArgumentError, CorruptIndexError, NotFoundError, ReadOptions, StorageError
from mlindex.storage import DiskCache, FileReader, Location, Read, RetryPolicy, disk
from tests import servers
from tests.storage.mocks.wire import Handler, failing

DATA = bytes(range(200))


class Site(Handler):
    def respond(self):
        return (404, {}, b"") if "missing" in self.path else self.ranged(DATA)


@pytest.fixture
def site():
    with servers.http_server(".", Site) as server:
        yield server


def outcomes(reader, reads, policy=None):
    """Each read's bytes, or the class of its error."""

    def outcome(result):
        try:
            return result.result()
        except Exception as error:
            return type(error)

    with reader.reading(reads, policy) as results:
        return list(map(outcome, results))


def test_each_read_of_a_batch_has_its_own_outcome(store):
    path = f"{store.url}/file"
    Location.of(path, store.options).write(DATA)
    cases = [
        (path, DATA),
        (Read(path, 10, 5, DATA[10:15].__eq__), DATA[10:15]),
        (Read(path, 190), DATA[190:]),
        (Read(path, 5, 0), b""),
        (Read(path, 195, 10), CorruptIndexError),
        (Read(path, 0, 5, lambda _: False), CorruptIndexError),
        (f"{store.url}/missing", NotFoundError),
        ("", ArgumentError),
        (7, ArgumentError),
    ]
    reader = pickle.loads(pickle.dumps(FileReader(store.options, RetryPolicy(retries=1))))
    assert outcomes(reader, [read for read, _ in cases]) == [wanted for _, wanted in cases]


def test_remote_reads_are_one_request_each_and_start_no_thread(site):
    reader, threads = FileReader(), set()
    site.intercept = lambda request: threads.update(t.name for t in threading.enumerate())
    before = {thread.name for thread in threading.enumerate()}
    reads = [Read(f"{site.url}/{n}", n, 2) for n in range(20)]
    assert outcomes(reader, reads) == [DATA[n : n + 2] for n in range(20)]
    assert (len(site.requests), "mlindex-io" in threads - before) == (20, False)


def test_as_many_reads_are_in_flight_as_concurrency_allows(site):
    together, flying, counts = threading.Barrier(3, timeout=60), set(), []

    def meet(request):
        flying.add(request.path)
        counts.append(len(flying))
        together.wait()
        flying.remove(request.path)

    site.intercept = meet
    reads = [f"{site.url}/{n}" for n in range(9)]
    assert (outcomes(FileReader(concurrency=3), reads), max(counts)) == ([DATA] * 9, 3)


def test_a_fault_is_retried_as_often_as_the_call_s_policy_says(site):
    reader, url = FileReader(), f"{site.url}/file"
    site.intercept = failing(bool, (503, {}, b""), 3)
    assert outcomes(reader, [url], RetryPolicy(retries=1)) == [StorageError]
    assert outcomes(reader, [url]) == [DATA]
    assert [request.status for request in site.requests] == [503, 503, 503, 200]


def test_leaving_the_block_ends_the_retries(site):
    site.intercept = lambda request: (503, {"Retry-After": "100"}, b"")
    before = set(threading.enumerate())
    with FileReader().reading([f"{site.url}/file"]):
        waiting = []
        while not waiting:  # A thread is listed a moment before it has started.
            time.sleep(0.01)
            new = set(threading.enumerate()) - before
            waiting = [one for one in new if one.name == "mlindex-io" and one.is_alive()]
    waiting[0].join(60)
    assert (waiting[0].is_alive(), len(site.requests)) == (False, 1)


def test_a_cache_serves_remote_reads_and_checks_them_again(site, tmp_path):
    url = f"{site.url}/file"
    reads = [url, Read(url, 0, 5), Read(url, 5, 5), f"{url}?id=2"]
    reader = FileReader(cache=DiskCache(tmp_path, 1 << 20))
    for _ in range(2):
        assert outcomes(reader, reads) == [DATA, DATA[:5], DATA[5:10], DATA]
    assert len(site.requests) == 3
    site.intercept = lambda request: request.ranged(b"other")
    assert outcomes(reader, [Read(url, 0, 5, b"other".__eq__)]) == [b"other"]


@pytest.mark.parametrize(
    ("settings", "seconds", "by_caller"), [({}, 0.002, 2), ({"concurrency": 64}, 0, 0)]
)
def test_threads_take_local_files_from_a_slow_disk_or_when_asked_to(
    tmp_path, monkeypatch, settings, seconds, by_caller
):
    (tmp_path / "file").write_bytes(DATA)
    opened, read = [], disk.read

    def slow(path, start, end):
        if threading.current_thread() is threading.main_thread():
            opened.append(path)
        time.sleep(seconds)
        return read(path, start, end)

    monkeypatch.setattr(disk, "read", slow)
    reader = ReadOptions(**settings).file_reader()
    assert (outcomes(reader, [str(tmp_path / "file")] * 8), len(opened)) == ([DATA] * 8, by_caller)


def test_options_may_be_given_for_each_protocol(site, tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    reader = FileReader({"http": {"headers": {"X-Key": "1"}}, "s3": {"anon": True}})
    assert outcomes(reader, [f"{site.url}/a", (tmp_path / "file").as_uri()]) == [DATA, DATA]
    assert site.requests[0].headers["X-Key"] == "1"


def test_neighbours_are_one_request_and_a_bad_one_costs_only_itself(site):
    def part(start, is_good=True):
        return Read(f"{site.url}/file", start, 10, lambda got: is_good and got == DATA[start:][:10])

    reader = FileReader(policy=RetryPolicy(retries=0))
    assert outcomes(reader, [part(40), part(0), part(5)]) == [DATA[40:50], DATA[:10], DATA[5:15]]
    assert [request.sent for request in site.requests] == [50]
    harmed = (206, {"Content-Range": "bytes 0-199/200"}, b"x" + DATA[1:])
    site.intercept, site.requests = failing(bool, harmed), []
    found = outcomes(reader, [part(0), part(10, False), part(20), part(195)])
    assert found == [DATA[:10], CorruptIndexError, DATA[20:30], CorruptIndexError]
    assert sorted(request.sent for request in site.requests) == [5, 10, 10, 200]


def test_a_new_reader_checks_what_has_no_checksum_once(store, tmp_path):
    file = Location.of(f"{store.url}/file", store.options)
    reads = [str(file), Read(str(file), 2, 3)]

    def read_twice():
        reader = FileReader(store.options, cache=DiskCache(tmp_path / "cache", 1 << 20))
        found, traffic = outcomes(reader, reads), reader.locate(str(file)).traffic
        requests = traffic.requests
        assert outcomes(reader, reads) == found
        assert traffic.requests == requests or file.connection.is_local
        return found

    for content in (DATA, DATA[::-1]):
        file.write(content)
        assert read_twice() == read_twice() == [content, content[2:5]]


@pytest.mark.parametrize(
    ("headers", "sent"), [({"ETag": "1"}, 1), ({"Last-Modified": "then"}, 1), ({}, len(DATA))]
)
def test_checking_an_entry_moves_one_byte_if_the_store_names_versions(
    site, tmp_path, headers, sent
):
    site.intercept = lambda request: request.ranged(DATA, headers)
    reads = [f"{site.url}/a", Read(f"{site.url}/b", 0, 5, DATA[:5].__eq__)]
    for _ in range(2):
        site.requests.clear()
        assert outcomes(FileReader(cache=DiskCache(tmp_path, 1 << 20)), reads) == [DATA, DATA[:5]]
    assert [request.sent for request in site.requests] == [sent]
