import time

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from mlindex.storage.stores.signing import signed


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
