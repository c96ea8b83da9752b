"""s3fs, against moto and MinIO. Only MinIO checks signatures."""

import gzip
import ssl
import time
import traceback
import uuid
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from mlindex import NotFoundError, RecordDataset, StorageError, build_index
from mlindex.storage import Location, RetryPolicy, retry
from mlindex.storage.stores import buckets
from mlindex.storage.stores.s3 import signed
from tests import servers
from tests.storage.mocks.relay import RelayHandler, relay
from tests.storage.mocks.wire import Handler, failing, xml_error

DATA = bytes(range(200))
ON_MINIO = pytest.mark.parametrize(
    "s3", [pytest.param("minio", marks=pytest.mark.cloud)], indirect=True
)
ON_MOTO = pytest.mark.parametrize("s3", ["moto"], indirect=True)


@pytest.fixture(params=["moto", pytest.param("minio", marks=pytest.mark.cloud)])
def s3(request):
    """A relay before a server. `s3.file()` holds DATA, and is reached through it."""
    server = request.getfixturevalue(request.param)
    with relay(server.endpoint) as front:
        front.options = {**server.options, "endpoint_url": front.url}
        front.folder = f"{server.url}/{uuid.uuid4().hex}"
        url = f"{front.folder}/a b+é%20?~*.bin"
        Location.of(url, server.options).write(DATA)
        front.direct = Location.of(front.folder, server.options)
        front.file = lambda **more: Location.of(url, front.options | more, RetryPolicy(retries=1))
        yield front


def reads_ranges(file, count):
    return all(file.read_range(n, 10) == DATA[n : n + 10] for n in range(count))


def is_cheap(request):
    return "amz-sdk-invocation-id" not in request.headers


def test_only_a_bucket_s_first_read_goes_through_botocore(s3):
    file = s3.file()
    assert reads_ranges(file, 3)
    assert file.read() == DATA
    assert list(map(is_cheap, s3.requests)) == [False, True, True, True]
    assert len({(request.path, request.headers["Host"]) for request in s3.requests}) == 1


@pytest.mark.parametrize(
    ("options", "header"),
    [
        ({"requester_pays": True}, "x-amz-request-payer"),
        ({"s3_additional_kwargs": {"ExpectedBucketOwner": "1"}}, "x-amz-expected-bucket-owner"),
    ],
)
@ON_MINIO
def test_the_headers_that_options_add_are_sent_and_signed(s3, options, header):
    assert reads_ranges(s3.file(**options), 2)
    ordinary, cheap = s3.requests
    assert is_cheap(cheap)
    assert cheap.headers[header] == ordinary.headers[header] is not None
    assert header in cheap.headers["Authorization"]


@ON_MINIO
def test_keys_are_found_where_botocore_finds_them(s3, tmp_path, monkeypatch):
    keys = {"aws_access_key_id": servers.KEY, "aws_secret_access_key": servers.SECRET}
    (tmp_path / "keys").write_text("\n".join(["[ml]", *map("=".join, keys.items())]))
    assert reads_ranges(s3.file(key=None, secret=None), 2)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    assert reads_ranges(s3.file(key=None, secret=None, profile="ml"), 2)
    assert reads_ranges(s3.file(key=None, secret=None, client_kwargs=keys), 2)
    assert list(map(is_cheap, s3.requests)) == [False, True] * 3


@ON_MOTO
@pytest.mark.parametrize("how", ["option", "environment"])
def test_every_read_goes_through_the_proxy(s3, how, monkeypatch):
    with relay(s3.url) as proxy:
        if how == "environment":
            monkeypatch.setenv("http_proxy", proxy.url)
            monkeypatch.setenv("no_proxy", "")
        given = {"proxies": {"http": proxy.url}} if how == "option" else {}
        assert reads_ranges(s3.file(config_kwargs=given), 3)
    assert list(map(is_cheap, proxy.requests)) == [False, True, True]


@pytest.fixture
def https(s3, tmp_path):
    """The same store over HTTPS, with a private `certificate`."""
    certificate = servers.self_signed(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with servers.http_server(".", RelayHandler, tls=context) as server:
        server.upstream, server.certificate = s3.upstream, str(certificate)
        yield server


@ON_MOTO
def test_a_private_certificate_is_trusted_only_when_it_is_named(s3, https):
    for verify in (https.certificate, False):
        assert reads_ranges(s3.file(endpoint_url=https.url, client_kwargs={"verify": verify}), 2)
    with pytest.raises(StorageError, match="SSL"):
        s3.file(endpoint_url=https.url).read()
    assert list(map(is_cheap, https.requests)) == [False, True] * 2


def test_uploads_over_https_suit_a_store_that_refuses_trailing_checksums(s3, https, monkeypatch):
    def like_oss(request):
        is_chunked = "aws-chunked" in request.headers.get("Content-Encoding", "")
        return (is_chunked or "x-amz-trailer" in request.headers) and xml_error(400, "Unsupported")

    https.intercept = like_oss
    options = s3.options | {
        "endpoint_url": https.url,
        "client_kwargs": {"verify": https.certificate},
    }
    assert list(build_index([{"n": 1}], f"{s3.folder}/i", storage_options=options)) == [{"n": 1}]
    monkeypatch.setattr(buckets, "PART_BYTES", 5 << 20)
    with Location.of(f"{s3.folder}/large", options).writer(overwrite=True) as file:
        file.write(DATA * 30_000)
    assert (s3.direct / "large").read() == DATA * 30_000
    assert all("Content-MD5" in r.headers for r in https.requests if r.method == "PUT")


def drop(request):
    raise ConnectionResetError


@ON_MOTO
@pytest.mark.parametrize("obstacle", [drop, lambda _: xml_error(403, "AccessDenied")])
def test_if_only_botocore_gets_through_it_takes_over(s3, obstacle):
    s3.intercept = lambda request: is_cheap(request) and obstacle(request)
    file = s3.file()
    assert reads_ranges(file, 5)
    assert file.traffic.retries == 0
    assert sum(map(is_cheap, s3.requests)) <= 1


@ON_MOTO
def test_throttling_is_retried_after_a_pause_and_not_through_botocore(s3):
    file, s3.intercept = s3.file(), failing(is_cheap, xml_error(503, "SlowDown"))
    assert reads_ranges(file, 2)
    assert (file.traffic.retries, list(map(is_cheap, s3.requests))) == (1, [False, True, True])


def test_reads_are_signed_for_the_region_that_the_bucket_turns_out_to_be_in():
    class Abroad(Handler):
        def respond(self):
            if "/eu-west-1/" in unquote(self.path) + self.headers.get("Authorization", ""):
                return self.ranged(DATA)
            return xml_error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"})

    with servers.http_server(".", Abroad) as server:
        assert reads_ranges(Location.of("s3://bucket/file", servers.S3(server.url).options), 2)
    assert [(is_cheap(r), r.status) for r in server.requests] == [(0, 301), (0, 206), (1, 206)]


def test_a_public_bucket_is_read_cheaply_without_a_signature():
    class Public(Handler):
        def respond(self):
            return self.ranged(DATA)

    with servers.http_server(".", Public) as server:
        assert reads_ranges(Location.of("s3://b/a", {"endpoint_url": server.url, "anon": True}), 2)
    seen = [(is_cheap(request), request.headers["Authorization"]) for request in server.requests]
    assert seen == [(False, None), (True, None)]


def test_a_missing_file_is_named_on_both_paths(s3):
    file = s3.file()
    for _ in range(2):
        with pytest.raises(NotFoundError, match="/missing does not exist"):
            (file.parent / "missing").read_range(1, 2)
        assert reads_ranges(file, 1)
    assert len(s3.requests) == 4


@ON_MOTO
def test_without_the_right_to_list_a_missing_file_is_given_up_soon(s3):
    s3.intercept = lambda request: "missing" in request.path and xml_error(403, "AccessDenied")
    dataset = RecordDataset(fetch="path", storage_options=s3.options)
    assert dataset[{"path": str(s3.file())}]["__bytes__"] == DATA
    with pytest.raises(StorageError, match=r"in 3 attempts.*Without s3:ListBucket"):
        dataset[{"path": f"{s3.folder}/missing.png"}]


@ON_MOTO
def test_no_error_holds_a_signature(s3):
    file = s3.file()
    assert reads_ranges(file, 2)
    s3.intercept = drop
    with pytest.raises(StorageError, match="in 2 attempts") as caught:
        file.read()
    assert "Signature" not in "".join(traceback.format_exception(caught.value))


@ON_MOTO
def test_a_store_without_conditional_writes_is_built_on(s3):
    s3.intercept = lambda r: "If-None-Match" in r.headers and xml_error(501, "NotImplemented")
    for append in (False, True):
        index = build_index([{"n": 1}], s3.folder, append=append, storage_options=s3.options)
    assert len(index) == 2


@ON_MOTO
def test_a_build_that_cannot_commit_reads_no_input(s3):
    def rows():
        yield {"n": 0}  # A build looks at the first, to see what kind of input this is.
        pytest.fail("The work began.")

    s3.intercept = lambda r: "If-None-Match" in r.headers and xml_error(403, "AccessDenied")
    with pytest.raises(StorageError, match="Nothing can be committed"):
        build_index(rows(), s3.folder, storage_options=s3.options)


@ON_MOTO
def test_a_listing_asks_again_for_only_the_page_that_failed(s3):
    for name in "bcde":
        (s3.direct / name).write(b"")
    busy = failing(lambda request: "continuation-token" in request.query, xml_error(503, "Busy"))

    def in_pages_of_two(request):
        request.path += "&max-keys=2"
        return busy(request)

    s3.intercept = in_pages_of_two
    assert len(s3.file().parent.files()) == 5
    assert [request.status for request in s3.requests] == [200, 503, 200, 200]


@ON_MOTO
def test_a_fault_in_one_folder_does_not_leave_it_out_of_a_glob(s3):
    for name in ("x/1.csv", "y/2.csv", "y/deep/3.csv", "other/4.csv"):
        (s3.direct / name).write(b"")
    s3.intercept = failing(lambda r: r.query.get("prefix", "").endswith("/y/"), xml_error(500, "X"))
    found = (s3.file().parent / "[xy]/*.csv").glob()
    assert [file.location.name for file in found] == ["1.csv", "2.csv"]
    assert not any("other" in request.path or "deep" in request.path for request in s3.requests)


def test_a_glob_in_s3_express_lists_whole_folders():
    class Express(Handler):
        def respond(self):
            if "session" in self.query:
                keys = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
                token = (
                    "<SessionToken>t</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
                )
                return 200, {}, f"<R><Credentials>{keys}{token}</Credentials></R>".encode()
            if not self.query["prefix"].endswith("/"):
                return xml_error(400, "InvalidRequest")
            names = ("train-1.jsonl", "test-0.jsonl", "train-0.jsonl")  # It does not sort them.
            files = (f"<Contents><Key>data/{name}</Key><Size>1</Size></Contents>" for name in names)
            return 200, {}, f"<R>{''.join(files)}</R>".encode()

    with servers.http_server(".", Express) as server:
        url = "s3://fast--use1-az4--x-s3/data/train-*.jsonl"
        found = Location.of(url, servers.S3(server.url).options).glob()
    assert [file.location.name for file in found] == ["train-0.jsonl", "train-1.jsonl"]


@pytest.mark.parametrize("encoding", ["gzip", "gzip,aws-chunked"])
def test_a_content_encoding_is_inflated_on_both_paths(s3, encoding):
    uploading = {"s3_additional_kwargs": {"ContentEncoding": encoding}}
    s3.file(**uploading).write(stored := gzip.compress(DATA))
    file = s3.file()
    assert (file.read(), file.read(), file.read_range(190, 10)) == (DATA, DATA, DATA[190:])
    with file.open() as stream:
        assert stream.read() == stored


@ON_MINIO
@pytest.mark.parametrize("request_of", [Location.read, Location.info, Location.files])
def test_a_wrong_clock_is_named(s3, monkeypatch, request_of):
    import botocore.auth

    now, seconds = botocore.auth.get_current_datetime, time.time
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: now() + timedelta(hours=1))
    monkeypatch.setattr(
        retry, "time", SimpleNamespace(time=lambda: seconds() + 3600, monotonic=time.monotonic)
    )
    with pytest.raises(StorageError, match="clock is wrong") as caught:
        request_of(s3.file())
    assert "Check the credentials" not in str(caught.value)


@pytest.mark.parametrize("token", [None, "a/session+token=="])
@pytest.mark.parametrize("path", ["/a", "/bucket/a%20b//../%C3%A9~%2B"])
def test_a_signature_equals_botocore_s(monkeypatch, path, token):
    keys = Credentials("key", "se/cret", token)
    headers = {"host": "store.test:9000", "x-amz-request-payer": " two  words", "user-agent": "a"}
    request = AWSRequest("GET", f"https://store.test:9000{path}", headers)
    S3SigV4Auth(keys, "s3", "eu-west-1").add_auth(request)
    then = time.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ")
    monkeypatch.setattr(time, "gmtime", lambda: then)
    expected = {name.lower(): value for name, value in request.headers.items()}
    assert signed(path, headers, "eu-west-1", keys) == expected
