"""ossfs and oss2, against a mock of OSS."""

import gzip
import uuid

import pytest

from mlindex import ArgumentError, Index, NotFoundError, StorageError, build_index
from mlindex.storage import Location, RetryPolicy
from tests.storage.mocks.wire import failing, xml_error

pytestmark = pytest.mark.cloud


@pytest.fixture
def folder(oss):
    return Location.of(f"{oss.url}/{uuid.uuid4().hex}", oss.options, RetryPolicy(retries=2))


def test_a_build_works_and_its_commit_forbids_overwriting(oss, folder):
    build_index([{"n": 1}], str(folder), storage_options=oss.options)
    assert list(Index.open(str(folder), oss.options)) == [{"n": 1}]
    (commit,) = [r for r in oss.requests if r.method == "PUT" and r.path.endswith("1.json")]
    assert commit.headers["x-oss-forbid-overwrite"] == "true"


def test_a_range_moves_exactly_its_bytes(oss, folder):
    (folder / "file").write(bytes(range(100)))
    assert (folder / "file").read_range(10, 20) == bytes(range(10, 30))
    assert [request.sent for request in oss.requests] == [0, 20]


def test_where_signed_urls_are_refused_the_client_reads(oss, folder):
    file = Location.of(f"{folder}/file", oss.options | {"listings_expiry_time": 1})  # A new client.
    file.write(b"0123456789")
    oss.intercept = lambda request: "x-oss-signature" in request.query and xml_error(403, "Denied")
    assert (file.read_range(2, 3), file.read(50), file.read()) == (b"234", *[b"0123456789"] * 2)
    assert [request.status for request in oss.requests] == [200, 403, 206, 206, 200]
    with pytest.raises(NotFoundError):
        (file.parent / "missing").read()


def test_a_listing_asks_again_for_only_the_page_that_failed(oss, folder):
    names = [f"{n:02}" for n in range(12)]
    for name in names:
        (folder / name).write(b"")
    oss.requests.clear()
    oss.intercept = failing(lambda r: r.query["marker"].endswith("09"), xml_error(503, "Busy"))
    assert [file.location.name for file in folder.files()] == names
    assert [request.status for request in oss.requests] == [200, 200, 503, 200]


def test_a_refused_listing_is_not_taken_for_an_empty_one(oss, folder):
    oss.intercept = lambda request: xml_error(403, "AccessDenied")
    with pytest.raises(StorageError, match=r"Could not list.*Check the credentials"):
        folder.files()


def test_a_misplaced_double_star_is_explained(folder):
    with pytest.raises(ArgumentError, match=r"as in \*\*/\*\.csv"):
        (folder / "**.csv").glob()


def test_a_missing_endpoint_or_bucket_is_named(oss, monkeypatch):
    monkeypatch.delenv("OSS_ENDPOINT", raising=False)
    with pytest.raises(ArgumentError, match="Set OSS_ENDPOINT"):
        Index.open("oss://bucket/index")
    with pytest.raises(NotFoundError, match="nor does its bucket"):
        Index.open("oss://mistyped/index", oss.options)


@pytest.mark.parametrize(
    ("endpoint", "region"),
    [
        ("https://oss-cn-hangzhou.aliyuncs.com", "cn-hangzhou"),
        ("oss-ap-southeast-1-internal.aliyuncs.com", "ap-southeast-1"),
        ("https://cn-beijing.oss.aliyuncs.com", "cn-beijing"),
        ("https://oss-accelerate-overseas.aliyuncs.com", None),
        ("https://files.example.com", None),
    ],
)
def test_the_region_is_taken_from_the_endpoint(endpoint, region):
    from mlindex.storage.stores.oss import region_of

    assert region_of(endpoint) == region


def test_a_temporary_token_is_sent_and_signed(oss, folder):
    file = Location.of(f"{folder}/a b+é", oss.options | {"token": "t0ken"})
    file.write(b"data")
    assert file.read_range(1, 2) == b"at"
    written, read = oss.requests
    assert written.headers["x-oss-security-token"] == "t0ken"
    assert "x-oss-security-token=t0ken" in read.path


def test_without_a_region_an_old_bucket_works_and_a_new_one_asks_for_it(oss, folder, monkeypatch):
    def write(client):
        options = oss.options | {"region": None, "listings_expiry_time": client}
        Location.of(f"{folder}/file", options).write(b"")

    monkeypatch.delenv("OSS_REGION", raising=False)
    with pytest.raises(StorageError, match="Set OSS_REGION"):
        write(2)
    with monkeypatch.context() as old_bucket:
        old_bucket.setattr(oss, "takes_v1", True)
        write(2)
    monkeypatch.setenv("OSS_REGION", oss.options["region"])
    write(3)


@pytest.mark.parametrize("signed_urls", [True, False])
def test_a_content_encoding_is_inflated_once(oss, folder, signed_urls):
    def encoded(request):
        if "x-oss-signature" in request.query and not signed_urls:
            return xml_error(403, "AccessDenied")
        return request.ranged(gzip.compress(b"0123456789", mtime=0), {"Content-Encoding": "gzip"})

    oss.intercept = encoded
    file = Location.of(f"{folder}/file", oss.options | {"listings_expiry_time": 4 + signed_urls})
    assert (file.read(), file.read_range(2, 3)) == (b"0123456789", b"234")
