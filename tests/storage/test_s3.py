"""Ranges read through presigned URLs."""

import re
import traceback
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from mlindex import NotFoundError, StorageError
from mlindex.storage import Location, RetryPolicy, s3
from tests import servers

DATA = bytes(range(200))


@pytest.fixture(params=["moto", pytest.param("minio", marks=pytest.mark.cloud)])
def proxy(request):
    """Stands before a server. `proxy.file()` holds DATA, and is reached through it."""
    server = request.getfixturevalue(request.param)
    url = f"{server.url}/presigned/a b+é%20?.bin"
    Location.of(url, server.options).write(DATA)
    with servers.faulty_proxy(server.endpoint, 0) as proxy:
        options = {**server.options, "endpoint_url": proxy.url}
        proxy.file = lambda **more: Location.of(url, options | more, RetryPolicy(retries=1))
        yield proxy


def ranges(file, count):
    return [file.read_range(n, 10) for n in range(1, count + 1)]


def expected(count):
    return [DATA[n : n + 10] for n in range(1, count + 1)]


def test_a_files_ranges_share_one_url_that_is_signed_with_version_4(proxy):
    assert ranges(proxy.file(), 5) == expected(5)
    (path,) = set(proxy.paths)
    assert "X-Amz-Algorithm=AWS4-HMAC-SHA256" in path
    assert (len(proxy.paths), proxy.authorization) == (5, None)


def test_after_a_refusal_requests_are_signed_as_usual_for_a_while(proxy, monkeypatch):
    file = proxy.file()
    proxy.script = ["expired"]
    assert ranges(file, 3) == expected(3)
    assert ["X-Amz-Signature" in path for path in proxy.paths] == [True, False, False, False]
    assert file.traffic.retries == 0
    monkeypatch.setattr(file.connection.fs, "_resting_until", 0)
    assert ranges(file, 1) == expected(1)
    assert "X-Amz-Signature" in proxy.paths[-1]


def test_a_url_in_steady_use_is_renewed_before_it_expires(proxy, monkeypatch):
    file = proxy.file()
    for now in range(1, 800, 100):
        monkeypatch.setattr(s3, "time", SimpleNamespace(monotonic=lambda now=now: now))
        monkeypatch.setattr(s3, "_URL_SECONDS", 1000 + now)  # So that a URL tells when it was made.
        assert ranges(file, 1) == expected(1)
    made = [int(re.search(r"X-Amz-Expires=(\d+)", path)[1]) - 1000 for path in proxy.paths]
    assert made == [1] * 4 + [401] * 4


def test_throttling_is_retried_after_a_pause_and_not_at_once(proxy):
    file = proxy.file()
    proxy.script = ["throttle"]
    assert ranges(file, 1) == expected(1)
    assert (file.traffic.retries, len(set(proxy.paths))) == (1, 1)


@pytest.mark.parametrize(
    "options", [{"requester_pays": True}, {"s3_additional_kwargs": {"ExpectedBucketOwner": "1"}}]
)
def test_options_that_need_headers_turn_it_off(proxy, options):
    proxy.rate, proxy.faults = 1, ["5xx"]
    with pytest.raises(StorageError):
        ranges(proxy.file(**options), 1)
    assert proxy.authorization.startswith("AWS4-HMAC-SHA256")


def test_urls_are_signed_for_the_region_that_the_bucket_turns_out_to_be_in():
    seen = []

    class Abroad(servers.FaultyHandler):
        def do_GET(self):
            is_right = "/eu-west-1/" in unquote(self.path) + self.headers.get("Authorization", "")
            seen.append(("X-Amz-Signature" in self.path, is_right))
            body = b"data" if is_right else b"<Error><Code>PermanentRedirect</Code></Error>"
            headers = {"Content-Length": len(body), "x-amz-bucket-region": "eu-west-1"}
            self.answer(206 if is_right else 301, headers, body)

    with servers.http_server(".", Abroad) as server:
        file = Location.of("s3://bucket/file", servers.S3(server.url).options)
        assert file.read_range(0, 4) == file.read_range(4, 4) == b"data"
    assert seen == [(False, False), (False, True), (True, True)]


def test_a_missing_file_is_named(proxy):
    with pytest.raises(NotFoundError, match="presigned/missing does not exist"):
        (proxy.file().parent / "missing").read_range(1, 2)


@pytest.mark.parametrize("fault", ["5xx", "reset", "short"])
def test_no_error_holds_the_url_s_signature(proxy, fault):
    proxy.rate, proxy.faults = 1, [fault]
    with pytest.raises(StorageError, match="in 2 attempts") as caught:
        ranges(proxy.file(), 1)
    assert "X-Amz-Signature" in proxy.paths[-1]
    assert "X-Amz" not in "".join(traceback.format_exception(caught.value))
