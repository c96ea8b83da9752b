"""AWS Signature Version 4, for a GET from S3 that has no query.

botocore's general signer would be a quarter of a read's CPU time.
"""

import functools
import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import Any

_NO_BODY = hashlib.sha256().hexdigest()


def signed(path: str, headers: Mapping[str, str], region: str, credentials: Any) -> dict[str, str]:
    """`headers` with a signature. Their names are in lower case and include `host`.

    `path` is as it is sent, and `credentials` are botocore's.
    """
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    keys = credentials.access_key, credentials.secret_key, credentials.token
    return dict(_signed_at(now, path, tuple(headers.items()), region, *keys))


# A range is not signed, so all that are read from one tar within a second share a signature.
@functools.lru_cache(maxsize=1024)
def _signed_at(
    now: str,
    path: str,
    headers: tuple[tuple[str, str], ...],
    region: str,
    access_key: str,
    secret_key: str,
    token: str | None,
) -> dict[str, str]:
    sent = {**dict(headers), "x-amz-content-sha256": _NO_BODY, "x-amz-date": now}
    if token:
        sent["x-amz-security-token"] = token
    names = sorted(name for name in sent if name == "host" or name.startswith("x-amz-"))
    values = "".join(f"{name}:{' '.join(sent[name].split())}\n" for name in names)
    listed, scope = ";".join(names), f"{now[:8]}/{region}/s3/aws4_request"
    request = hashlib.sha256(f"GET\n{path}\n\n{values}\n{listed}\n{_NO_BODY}".encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request}"
    signature = hmac.new(_key(secret_key, scope), text.encode(), "sha256").hexdigest()
    sent["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={access_key}/{scope}, "
        f"SignedHeaders={listed}, Signature={signature}"
    )
    return sent


@functools.lru_cache(maxsize=16)
def _key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
