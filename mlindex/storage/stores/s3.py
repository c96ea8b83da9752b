"""S3 and its look-alikes.

The first read from a bucket goes through botocore, which works out the host, the region and the
headers that the user's settings call for. Later reads copy that request, and sign it anew.
"""

import asyncio
import base64
import contextlib
import functools
import hashlib
import hmac
import mimetypes
import os
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

from botocore.credentials import ReadOnlyCredentials
from botocore.httpsession import get_cert_path
from s3fs import S3FileSystem
from yarl import URL

from mlindex.storage.retry import FaultKind, RetryPolicy
from mlindex.storage.store import Answer, ListingPage, TimeLimit
from mlindex.storage.stores import web
from mlindex.storage.stores.buckets import BucketStore

_CONNECTIONS = 128  # s3fs's own pool of 10 would cap the read-ahead.
_ROUTE_SECONDS = 1.0
_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=(.+?)/\d{8}/([^/]*)/s3/aws4_request,")
# Those that signing makes anew, and those that belong to one request or to botocore's own parsing.
_NOT_COPIED = re.compile(
    r"authorization|range|amz-sdk-.*|x-amz-(date|content-sha256|security-token|checksum-mode)"
)

_NO_BODY = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class _BucketRoute:
    """How botocore reached a bucket. `region` is None if it did not sign the request."""

    prefix: str
    region: str | None
    headers: dict[str, str]
    transport: dict[str, Any]
    shortcut: web.Shortcut = field(default_factory=web.Shortcut)


class _S3Client:
    """s3fs, and the routes that it has taken. All of it runs on one event loop, without locks."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self._sessions = web.sessions()
        self._routes: dict[str, _BucketRoute | None] = {}
        self._sent: dict[object, Any] = {}  # The latest request of each task that is watching.
        self._finding: dict[str, asyncio.Event] = {}
        self._trust: ssl.SSLContext | bool = False

    async def read(self, path: str, start: int, end: int | None, policy: RetryPolicy) -> Answer:
        bucket, _, key = path.partition("/")
        if bucket not in self._routes:
            if bucket not in self._finding:
                return await self._read_and_watch(bucket, path, start, end, policy)
            # A whole batch through botocore would cost more than this wait.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._finding[bucket].wait(), _ROUTE_SECONDS)
        route = self._routes.get(bucket)
        if route is None or not key or "?versionId=" in key:
            return await self._read_ordinarily(path, start, end, policy)
        return await route.shortcut.read(
            lambda: self._read_cheaply(route, key, start, end, policy),
            lambda: self._read_and_watch(bucket, path, start, end, policy),
        )

    async def _read_cheaply(
        self, route: _BucketRoute, key: str, start: int, end: int | None, policy: RetryPolicy
    ) -> Answer:
        url, headers = URL(route.prefix + quote(key, safe="/~"), encoded=True), route.headers
        if route.region is not None:
            headers = signed(url.raw_path, headers, route.region, await self._credentials())
        session = await self._sessions.set_session()
        return await web.read(session, url, start, end, policy, headers, **route.transport)

    async def _read_ordinarily(
        self, path: str, start: int, end: int | None, policy: RetryPolicy
    ) -> Answer:
        """Like s3fs's `cat_file`, which does not say whether the server heeded the range."""
        bucket, key, version = self.fs.split_path(path)
        options = web.range_header(start, end) | ({"VersionId": version} if version else {})
        async with TimeLimit(policy.seconds_for) as limit:
            answer = await self.fs._call_s3(
                "get_object", self.fs.req_kw, Bucket=bucket, Key=key, **options
            )
            limit.allow(answer.get("ContentLength", 0))
            try:
                body: bytes = await answer["Body"].read()
            finally:
                answer["Body"].close()
        response = answer["ResponseMetadata"]
        is_whole = response["HTTPStatusCode"] == 200 and "ContentRange" not in answer
        return Answer.of(body[start:end] if is_whole else body, response["HTTPHeaders"])

    async def _read_and_watch(
        self, bucket: str, path: str, start: int, end: int | None, policy: RetryPolicy
    ) -> Answer:
        """Read through botocore, and take the bucket's route from its request."""
        task = asyncio.current_task()
        found = self._finding[bucket] = asyncio.Event()
        self._sent[task] = None
        try:
            async with TimeLimit(policy.seconds_for):
                await self.fs.set_session()
                client = await self.fs.get_s3(self.fs.split_path(path)[0])
            client.meta.events.register("before-send.s3.GetObject", self._note, "mlindex")
            answer = await self._read_ordinarily(path, start, end, policy)
            self._routes[bucket] = await self._route(client, path, self._sent[task])
            return answer
        finally:
            del self._sent[task]
            self._finding.pop(bucket, None)
            found.set()

    def _note(self, request: Any, **event: Any) -> None:
        if (task := asyncio.current_task()) in self._sent:
            self._sent[task] = request

    async def _route(self, client: Any, path: str, request: Any) -> _BucketRoute | None:
        """None if `request` needs more than the cheap path does, as S3 Express's sessions do."""
        bucket, _, key = path.partition("/")
        config, key = client.meta.config, quote(key, safe="/~")
        if request is None or not request.url.endswith(f"/{key}") or bucket.startswith("arn:"):
            return None
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
        }
        region = None
        if "authorization" in headers:
            scope, credentials = _SCOPE.match(headers["authorization"]), await self._credentials()
            if not scope or not credentials or scope[1] != credentials.access_key:
                return None
            region = scope[2]
        resolves = "resolver" in (getattr(config, "connector_args", None) or {})
        if config.proxies_config or config.client_cert or resolves:
            return None
        prefix = request.url.removesuffix(key)
        proxy = web.proxy_for(URL(prefix), config.proxies)
        transport: dict[str, Any] = {"allow_redirects": False, "proxy": proxy}
        if prefix.startswith("https:"):
            transport["ssl"] = self._trust = self._trust or self._tls()
        copied = {name: value for name, value in headers.items() if not _NOT_COPIED.fullmatch(name)}
        copied.setdefault("host", urlsplit(prefix).netloc.rpartition("@")[2])
        known = self._routes.get(bucket)
        shortcut = known.shortcut if known else web.Shortcut()
        return _BucketRoute(prefix, region, copied, transport, shortcut)

    async def _credentials(self) -> Any:
        """The keys in the options, or else those of botocore's session, which renews them."""
        fs, given = self.fs, self.fs.client_kwargs
        if key := fs.key or given.get("aws_access_key_id"):
            secret = fs.secret or given.get("aws_secret_access_key")
            return ReadOnlyCredentials(key, secret, fs.token or given.get("aws_session_token"))
        found = await fs.session.get_credentials()
        return found and await found.get_frozen_credentials()

    def _tls(self) -> ssl.SSLContext | bool:
        """Trust the certificates that botocore does."""
        verify = self.fs.client_kwargs.get("verify")
        if verify is None:
            verify = self.fs.session.get_config_variable("ca_bundle")
        if verify is None:
            verify = os.environ.get("REQUESTS_CA_BUNDLE", True)
        return ssl.create_default_context(cafile=get_cert_path(verify)) if verify else False


class S3(BucketStore):
    def advice(self, fault: FaultKind) -> str:
        missing = " Without s3:ListBucket, this is also the answer for a file that does not exist."
        return super().advice(fault) + (missing if fault is FaultKind.FORBIDDEN else "")

    def connect(self, **options: Any) -> _S3Client:
        # The client's retries are off because they would multiply with ours. Over HTTPS it would
        # send its checksum after a body in chunks, which OSS, Tencent COS and OVH refuse.
        checksums = os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        options["config_kwargs"] = {
            "max_pool_connections": _CONNECTIONS,
            "retries": {"total_max_attempts": 1},
            "request_checksum_calculation": checksums,
            **(options.get("config_kwargs") or {}),
        }
        fs = S3FileSystem(**options)
        fs.retries = 1
        return _S3Client(fs)

    async def get(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        answer: Answer = await client.read(path, start, end, self.policy)
        return answer

    def page(self, folder: str, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        bucket, key, _ = self.fs.split_path(folder)
        above = f"{key}/" if key else ""
        # S3 Express lists only whole folders.
        options = {"Prefix": above if bucket.endswith("--x-s3") else above + prefix}
        options |= {} if deep else {"Delimiter": "/"}
        options |= {"ContinuationToken": token} if token else {}
        found = self._call("list_objects_v2", folder, **options)
        entries: dict[str, Any] = {
            below["Prefix"]: {"type": "directory"} for below in found.get("CommonPrefixes", [])
        }
        for file in found.get("Contents", []):
            if not file["Key"].endswith("/"):  # A console's marker of a folder.
                entries[file["Key"]] = {**file, "type": "file", "size": file["Size"]}
        return ListingPage(
            {f"{folder}/{name[len(above) :]}": details for name, details in entries.items()},
            found["NextContinuationToken"] if found.get("IsTruncated") else None,
        )

    def write(self, path: str, data: bytes | memoryview) -> None:
        self._call("put_object", path, **_body(bytes(data)), **_content_type(path))

    def write_new(self, path: str, data: bytes) -> None:
        self._call("put_object", path, IfNoneMatch="*", **_body(data), **_content_type(path))

    def begin_upload(self, path: str) -> str:
        return str(self._call("create_multipart_upload", path, **_content_type(path))["UploadId"])

    def upload_part(self, path: str, upload: str, number: int, data: bytes) -> Any:
        options = {"UploadId": upload, "PartNumber": number, **_body(data)}
        return {"PartNumber": number, "ETag": self._call("upload_part", path, **options)["ETag"]}

    def end_upload(self, path: str, upload: str, parts: list[Any] | None) -> None:
        if parts is None:
            self._call("abort_multipart_upload", path, UploadId=upload)
        else:  # Joining the parts may take minutes.
            options = {"UploadId": upload, "MultipartUpload": {"Parts": parts}, "size": 1 << 28}
            self._call("complete_multipart_upload", path, **options)

    def _call(self, method: str, path: str, **options: Any) -> Any:
        """One request of S3's own interface, with the headers that the user's options add."""
        bucket, key, _ = self.fs.split_path(path)
        where = {"Bucket": bucket} | ({} if method == "list_objects_v2" else {"Key": key})
        return self.call("call_s3", method, self.fs.req_kw, **where, **options)


def _body(data: bytes) -> dict[str, Any]:
    """Every store checks an upload against Content-MD5, and a bucket with Object Lock needs it."""
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(digest).decode(), "size": len(data)}


def _content_type(path: str) -> dict[str, str]:
    kind = mimetypes.guess_type(path)[0]
    return {"ContentType": kind} if kind else {}


def signed(path: str, headers: Mapping[str, str], region: str, credentials: Any) -> dict[str, str]:
    """`headers` with a signature. Their names are in lower case and include `host`.

    `path` is as it is sent, and `credentials` are botocore's. This is Signature Version 4 for a GET
    that has no query: botocore's general signer would be a quarter of a read's CPU time.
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
