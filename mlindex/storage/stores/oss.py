"""Alibaba OSS, through the oss2 bucket that ossfs sets up.

ossfs itself (2025.5) cannot list without its cache, takes a refused listing for an empty one, lists
a whole folder to describe one file, and reads a byte too many. It also signs only with V1, which
Alibaba has withdrawn for new accounts and buckets.
"""

import asyncio
import os
import re
from typing import Any, NamedTuple

import oss2
from yarl import URL

from mlindex.errors import ArgumentError
from mlindex.storage.pool import in_thread
from mlindex.storage.retry import FaultKind
from mlindex.storage.store import Answer, Details, ListingPage
from mlindex.storage.stores import web
from mlindex.storage.stores.buckets import BucketStore

_URL_SECONDS = 900
_PAGE_KEYS = 1000
# Without this, OSS answers a range that ends past the file's end with the whole file.
_STANDARD_RANGES = {"x-oss-range-behavior": "standard"}
_REGION = re.compile(
    r"(?:\w+://)?(?:oss-(?!accelerate)([a-z0-9-]+?)(?:-internal)?|([a-z0-9-]+)\.oss)\.aliyuncs\.com"
)


class _OssClient(NamedTuple):
    fs: Any
    auth: Any
    region: str | None
    sessions: Any
    shortcut: web.Shortcut
    proxies: dict[str, str | None]  # By bucket.


class Oss(BucketStore):
    def advice(self, fault: FaultKind) -> str:
        if fault not in (FaultKind.DENIED, FaultKind.FORBIDDEN) or self.client.region:
            return super().advice(fault)
        return (
            "The endpoint names no region, without which newer buckets refuse every signature. "
            "Set OSS_REGION or the storage option `region`, as to cn-hangzhou. If that is not the "
            "cause, check the credentials."
        )

    def connect(self, **options: Any) -> _OssClient:
        fs = super().connect(**options)
        if not fs._endpoint:
            raise ArgumentError(
                "An oss:// URL needs its region's address, such as "
                "https://oss-cn-hangzhou.aliyuncs.com. Set OSS_ENDPOINT, or give the storage "
                "option `endpoint`."
            )
        region = options.get("region") or region_of(fs._endpoint) or os.environ.get("OSS_REGION")
        auth = fs._auth
        if region and options.get("key"):
            keys = options["key"], options.get("secret"), options.get("token") or ""
            auth = oss2.ProviderAuthV4(oss2.credentials.StaticCredentialsProvider(*keys))
        return _OssClient(fs, auth, region, web.sessions(), web.Shortcut(), {})

    async def get(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        bucket, key = self._split(path, client)

        async def cheaply() -> Answer:
            signed = bucket.sign_url("GET", key, _URL_SECONDS, dict(_STANDARD_RANGES))
            url, session = URL(signed, encoded=True), await client.sessions.set_session()
            if bucket.bucket_name not in client.proxies:
                client.proxies[bucket.bucket_name] = web.proxy_for(url)
            options = {"proxy": client.proxies[bucket.bucket_name], "allow_redirects": False}
            return await web.read(
                session, url, start, end, self.policy, _STANDARD_RANGES, **options
            )

        def ordinarily() -> Answer:
            span = (start, None if end is None else end - 1) if start or end else None
            try:
                found = bucket.get_object(key, span, _STANDARD_RANGES)
                # Its own `read` would inflate a file that has a Content-Encoding.
                return Answer.of(found.resp.response.raw.read(), found.headers)
            except oss2.exceptions.NotFound as error:
                raise FileNotFoundError(path) from error

        answer: Answer = await client.shortcut.read(
            cheaply, lambda: asyncio.wrap_future(in_thread(ordinarily))
        )
        return answer

    def details(self, path: str) -> Details:
        bucket, key = self._split(path)
        try:
            if key:
                found = bucket.head_object(key)
                return _file(found.content_length, found.etag, found.last_modified)
        except oss2.exceptions.NotFound:
            pass
        below = bucket.list_objects(f"{key}/" if key else "", max_keys=1)
        if key and not below.object_list:
            raise FileNotFoundError(path)
        return {"type": "directory", "size": 0}

    def page(self, folder: str, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        bucket, key = self._split(folder)
        above = f"{key}/" if key else ""
        found = bucket.list_objects(above + prefix, "" if deep else "/", token or "", _PAGE_KEYS)
        entries: dict[str, Details] = {name: {"type": "directory"} for name in found.prefix_list}
        for file in found.object_list:
            if not file.key.endswith("/"):  # A console's marker of a folder.
                entries[file.key] = _file(file.size, file.etag, file.last_modified)
        return ListingPage(
            {f"{folder}/{name[len(above) :]}": details for name, details in entries.items()},
            found.next_marker if found.is_truncated else None,
        )

    def write(self, path: str, data: bytes | memoryview) -> None:
        bucket, key = self._split(path)
        bucket.put_object(key, bytes(data))

    def write_new(self, path: str, data: bytes) -> None:
        bucket, key = self._split(path)
        bucket.put_object(key, data, {"x-oss-forbid-overwrite": "true"})

    def delete(self, path: str) -> None:
        bucket, key = self._split(path)
        bucket.delete_object(key)

    def begin_upload(self, path: str) -> str:
        bucket, key = self._split(path)
        return str(bucket.init_multipart_upload(key).upload_id)

    def upload_part(self, path: str, upload: str, number: int, data: bytes) -> Any:
        bucket, key = self._split(path)
        return oss2.models.PartInfo(number, bucket.upload_part(key, upload, number, data).etag)

    def end_upload(self, path: str, upload: str, parts: list[Any] | None) -> None:
        bucket, key = self._split(path)
        if parts is None:
            bucket.abort_multipart_upload(key, upload)
        else:
            bucket.complete_multipart_upload(key, upload, parts)

    def _split(self, path: str, client: _OssClient | None = None) -> tuple[Any, str]:
        name, _, key = path.lstrip("/").partition("/")
        client = client or self.client
        bucket = client.fs._get_bucket(name, self.policy.timeout)
        bucket.auth, bucket.region = client.auth, client.region
        return bucket, key


def region_of(endpoint: str) -> str | None:
    """None for an address that serves several, such as one for acceleration or the user's own."""
    found = _REGION.match(endpoint)
    return found and (found[1] or found[2])


def _file(size: int, etag: str, modified: int) -> Details:
    return {"type": "file", "size": size, "etag": etag, "mtime": modified}
