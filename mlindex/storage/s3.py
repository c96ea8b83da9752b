"""s3fs, with a cheaper way to read many ranges of one file.

botocore takes milliseconds of CPU to build, sign and parse a request. A presigned URL serves every
range of its file, so a read needs only the HTTP client. That is botocore's own, with its proxies
and certificates. Whatever S3 refuses in this way is asked again in the usual one.
"""

import time
from typing import Any

from botocore.awsrequest import AWSPreparedRequest
from s3fs import S3FileSystem

from mlindex.storage.http import HttpError
from mlindex.storage.retry import passes_with_time

_URL_SECONDS = 900
_KEPT_SECONDS = 300  # botocore renews temporary credentials at least ten minutes early.
_KEPT_URLS = 4096
_REST_SECONDS = 60  # After a refusal, which may be the bucket's policy.


class PresigningS3(S3FileSystem):  # type: ignore[misc]
    """Its methods all run on one event loop, so it needs no lock."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._urls: dict[str, str] = {}
        self._regions: dict[str | None, str] = {}
        self._urls_until = self._resting_until = 0.0

    async def get_s3(self, bucket: str | None = None) -> Any:
        client = await super().get_s3(bucket)
        client.meta.events.register("choose-signer.s3.GetObject", self._choose_signer, "mlindex")
        return client

    async def _cat_file(self, path: str, *args: Any, **options: Any) -> Any:
        start, end = options.get("start"), options.get("end")
        # A file's start is read once, so a URL would save nothing. That also lets the first read
        # of an index find the bucket's region.
        if start and end and not self._needs_headers and time.monotonic() >= self._resting_until:
            if (body := await self._presigned_read(path, start, end)) is not None:
                return body
            self._urls.clear()
            self._resting_until = time.monotonic() + _REST_SECONDS
        return await super()._cat_file(path, *args, **options)

    @property
    def _needs_headers(self) -> bool:
        """Such as for a bucket whose reader pays, or for the caller's own encryption key."""
        return bool(self.req_kw or self.s3_additional_kwargs or self.version_aware)

    async def _presigned_read(self, path: str, start: int, end: int) -> bytes | None:
        """None if it is refused."""
        bucket, key, _ = self.split_path(path)
        await self.set_session()
        client = await self.get_s3(bucket)
        if time.monotonic() > self._urls_until or len(self._urls) >= _KEPT_URLS:
            self._urls.clear()
            self._urls_until = time.monotonic() + _KEPT_SECONDS
        if (url := self._urls.get(path)) is None:
            url = self._urls[path] = await client.generate_presigned_url(
                "get_object", {"Bucket": bucket, "Key": key}, _URL_SECONDS
            )
        headers = {"Range": f"bytes={start}-{end - 1}", "User-Agent": client.meta.config.user_agent}
        request = AWSPreparedRequest("GET", url, headers, None, stream_output=False)
        response = await client._endpoint.http_session.send(request)
        if passes_with_time(response.status_code):
            raise HttpError(response.status_code, "from S3")
        return await response.content if response.status_code in (200, 206) else None

    def _choose_signer(
        self, signature_version: Any, region_name: str, context: dict[str, Any], **event: Any
    ) -> str | None:
        """Presign with version 4, and for the region that ordinary requests were sent on to.

        botocore would take the client's region, and in older regions version 2.
        """
        bucket = context.get("s3_redirect", {}).get("bucket")
        if signature_version not in ("v4-query", "s3v4-query"):
            self._regions[bucket] = region_name
            return None
        context.setdefault("signing", {})["region"] = self._regions.get(bucket, region_name)
        return "s3v4-query"
