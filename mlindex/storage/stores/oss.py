"""Alibaba OSS, through the oss2 bucket that ossfs sets up.

ossfs itself (2025.5) cannot list without its cache, takes a refused listing for an empty one, lists
a whole folder to describe one file, and reads a byte too many.
"""

import asyncio
from pathlib import Path
from typing import Any, NamedTuple

import oss2
from yarl import URL

from mlindex.errors import ArgumentError
from mlindex.storage.faults import http_status
from mlindex.storage.pool import in_thread
from mlindex.storage.store import PAST_THE_END, Details
from mlindex.storage.stores import web
from mlindex.storage.stores.buckets import BucketStore, ListingPage

_URL_SECONDS = 900
_PAGE_KEYS = 1000
# Without this, OSS answers a range that ends past the file's end with the whole file.
_STANDARD_RANGES = {"x-oss-range-behavior": "standard"}


class _OssClient(NamedTuple):
    fs: Any
    sessions: Any
    shortcut: web.Shortcut
    proxies: dict[str, str | None]  # By bucket.


class Oss(BucketStore):
    @property
    def fs(self) -> Any:
        return self.client.fs

    def connect(self, **options: Any) -> _OssClient:
        fs = super().connect(**options)
        if not fs._endpoint:
            raise ArgumentError(
                "An oss:// URL needs its region's address, such as "
                "https://oss-cn-hangzhou.aliyuncs.com. Set OSS_ENDPOINT, or give the storage "
                "option `endpoint`."
            )
        return _OssClient(fs, web.sessions(), web.Shortcut(), {})

    async def get(self, client: Any, path: str, start: int, end: int | None, stored: bool) -> bytes:
        bucket, key = self._split(path, client.fs)

        async def cheaply() -> bytes:
            signed = bucket.sign_url("GET", key, _URL_SECONDS, dict(_STANDARD_RANGES))
            url, session = URL(signed, encoded=True), await client.sessions.set_session()
            if bucket.bucket_name not in client.proxies:
                client.proxies[bucket.bucket_name] = web.proxy_for(url)
            options = {"proxy": client.proxies[bucket.bucket_name], "allow_redirects": False}
            return await web.read(
                session, url, start, end, self.policy, _STANDARD_RANGES, **options
            )

        def ordinarily() -> bytes:
            span = (start, None if end is None else end - 1) if start or end else None
            try:
                return bytes(bucket.get_object(key, span, _STANDARD_RANGES).read())
            except oss2.exceptions.NotFound as error:
                raise FileNotFoundError(path) from error
            except oss2.exceptions.OssError as error:
                if http_status(error) != PAST_THE_END:
                    raise
                return b""

        body: bytes = await client.shortcut.read(
            cheaply, lambda: asyncio.wrap_future(in_thread(ordinarily))
        )
        return body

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

    def upload_whole(self, source: str, path: str, name: object) -> None:
        """ossfs would keep a record of the upload in the user's home folder."""
        data = Path(source).read_bytes()
        self.connection.attempt(lambda: self.write(path, data), "write", name)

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

    def _split(self, path: str, fs: Any = None) -> tuple[Any, str]:
        name, _, key = path.lstrip("/").partition("/")
        return (fs or self.fs)._get_bucket(name, self.policy.timeout), key


def _file(size: int, etag: str, modified: int) -> Details:
    return {"type": "file", "size": size, "etag": etag, "mtime": modified}
