"""Uploads in parts."""

import random
import uuid

import pytest

from mlindex import StorageError
from mlindex.storage import Location, RetryPolicy
from tests.storage.mocks.relay import relay
from tests.storage.mocks.wire import failing, xml_error

pytestmark = pytest.mark.cloud

DATA = random.Random(0).randbytes(1_000_003) * 105  # Above the size at which s3fs uses parts.


@pytest.fixture(params=["minio", "oss"])
def front(request):
    server = request.getfixturevalue(request.param)
    url, policy = f"{server.url}/{uuid.uuid4().hex}", RetryPolicy(retries=1)
    if request.param == "oss":
        yield server, Location.of(url, server.options, policy)
        server.files.pop(url.rpartition("/")[2], None)
        return
    with relay(server.endpoint) as front:
        yield front, Location.of(url, server.options | {"endpoint_url": front.url}, policy)


def second_part(request):
    return request.query.get("partNumber") == "2"


def test_an_upload_sends_again_only_the_part_that_failed(front):
    server, file = front
    server.intercept = failing(second_part, xml_error(500, "InternalError"))
    with file.writer(overwrite=True) as stream:
        stream.write(DATA)
    assert sum("partNumber=1" in request.path for request in server.requests) == 1
    assert (file.read() == DATA) is True  # Without a report of each difference.


def test_an_upload_that_fails_leaves_no_file_and_no_parts(front):
    server, file = front
    server.intercept = failing(second_part, xml_error(500, "InternalError"), 2)
    with pytest.raises(StorageError, match="in 2 attempts"), file.writer(overwrite=True) as stream:
        stream.write(DATA)
    assert any(r.method == "DELETE" and "uploadId" in r.path for r in server.requests)
    assert not file.exists()
