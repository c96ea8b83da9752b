"""aiohttp, against loopback servers."""

import email.utils
import gzip
import time
import uuid

import pytest

from mlindex import CorruptIndexError, RecordDataset, StorageError, build_index
from mlindex.storage import Location, RetryPolicy, ranges
from tests import servers
from tests.storage.mocks.relay import relay
from tests.storage.mocks.wire import Handler, failing

DATA = bytes(range(100))
SIGNED = "/a%2Fb%7E%3d//c/?Signature=x%2Fy%7e%3D&name=a%20b+c"


class Site(Handler):
    def respond(self):
        return self.ranged(DATA)


@pytest.fixture
def site():
    with servers.http_server(".", Site) as server:
        yield server


def fetch(url):
    return RecordDataset(fetch="url")[{"url": url}]["__bytes__"]


def test_a_signed_url_and_a_redirect_to_one_are_sent_byte_for_byte(site):
    site.intercept = lambda request: request.path == "/moved" and (302, {"Location": SIGNED}, b"")
    assert fetch(site.url + SIGNED) == fetch(f"{site.url}/moved") == DATA
    assert [request.path for request in site.requests] == [SIGNED, "/moved", SIGNED]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/a b/é?q=a b", "/a%20b/%C3%A9?q=a%20b"),
        ("/100%.png", "/100%25.png"),
        ("/a/../b/./.c#part", "/b/.c"),
        ("", "/"),
    ],
)
def test_what_a_browser_would_mend_is_mended(site, given, sent):
    assert fetch(site.url + given) == DATA
    assert site.requests[0].path == sent


@pytest.mark.parametrize(("no_proxy", "relayed"), [("", 1), ("127.0.0.1", 0)])
def test_the_environment_s_proxy_is_used(site, monkeypatch, no_proxy, relayed):
    with relay(site.url) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", no_proxy)
        options = {"headers": {"X-Test": uuid.uuid4().hex}}  # So that the client is a new one.
        assert Location.of(f"{site.url}/a", options).read() == DATA
    assert len(proxy.requests) == relayed


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_waited_for(site, form):
    began = time.time()
    after = "1" if form == "seconds" else email.utils.formatdate(began + 2, usegmt=True)
    site.intercept = failing(bool, (503, {"Retry-After": after}, b""))
    assert Location.of(f"{site.url}/a").read() == DATA
    assert time.time() - began >= 1


def test_a_pause_far_past_the_deadline_is_not_waited_for(site):
    site.intercept = lambda request: (429, {"Retry-After": "3600"}, b"")
    with pytest.raises(StorageError, match=r"/a\. .*429.*asks for a pause of 3,600 s"):
        Location.of(f"{site.url}/a", policy=RetryPolicy(retries=1)).read()


def test_an_append_tells_queries_apart_but_not_signatures(site, tmp_path):
    site.intercept = lambda request: request.ranged(b'{"n": %s}\n' % request.query["id"].encode())

    def append(query):
        index = build_index(f"{site.url}/get?{query}", tmp_path, append=True, format="jsonl")
        return [record["n"] for record in index]

    assert append("id=1&X-Amz-Signature=first") == [1]
    assert append("X-Amz-Date=now&X-Amz-Signature=second&id=1") == [1]
    assert append("id=2&sig=a&se=today") == append("id=2&sig=b&se=tomorrow") == [1, 2]


@pytest.mark.parametrize(
    "answer",
    [
        (206, {}, DATA[10:]),
        (206, {"Content-Range": "bytes 10-14/100"}, DATA[10:16]),
        (206, {"Content-Range": "bytes 11-15/100"}, DATA[11:16]),
        (200, {}, DATA[10:15]),
        (206, {}, DATA[10:14]),
    ],
)
def test_a_body_of_unexpected_length_is_never_cut_to_fit(site, answer):
    site.intercept = lambda request: answer
    with pytest.raises(CorruptIndexError):
        Location.of(f"{site.url}/a", policy=RetryPolicy(retries=0)).read_range(10, 5)


@pytest.mark.parametrize(
    "answer", [(200, {}, DATA), (206, {"Content-Range": "bytes 8-63/100"}, DATA[8:64])]
)
def test_a_range_is_taken_from_a_larger_answer_that_says_what_it_holds(site, answer):
    site.intercept = lambda request: answer
    assert Location.of(f"{site.url}/a").read_range(10, 5) == DATA[10:15]


def test_a_file_that_is_longer_than_its_store_said_is_not_read_in_part(site):
    file = Location.of(f"{site.url}/a", policy=RetryPolicy(retries=0))
    with pytest.raises(CorruptIndexError, match="more than the 60 bytes"), file.open(60) as stream:
        stream.read()


def test_silence_cuts_off_a_stall_long_before_the_time_out(http):
    with servers.faulty_proxy(http.url, 1, ["stall"]) as proxy:
        policy = RetryPolicy(retries=0, timeout=1000, silence=0.1)
        with pytest.raises(StorageError, match="Timeout"):
            Location.of(f"{proxy.url}/a", policy=policy).read()


def test_a_content_encoding_is_inflated_within_the_limit(site, monkeypatch):
    stored = gzip.compress(DATA * 100)
    site.intercept = lambda request: request.ranged(stored, {"Content-Encoding": "gzip"})
    assert fetch(f"{site.url}/a") == DATA * 100
    assert fetch(f"{site.url}/a#bytes=9000-9009") == DATA[:10]
    monkeypatch.setattr(ranges, "MAX_INFLATED_BYTES", 9999)
    with pytest.raises(StorageError, match="inflates to more than the limit"):
        fetch(f"{site.url}/a")


@pytest.mark.parametrize(
    ("target", "message"), [("/a", "redirected 10 times"), ("file:///a", "not a web address")]
)
def test_a_redirect_that_leads_nowhere_is_not_retried(site, target, message):
    site.intercept = lambda request: (302, {"Location": target}, b"")
    with pytest.raises(StorageError, match=message):
        fetch(f"{site.url}/a")
    assert len(site.requests) <= 10
