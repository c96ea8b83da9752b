"""Azure Blob Storage. Its SDK signs and sends each read, so there is no cheap path."""

from typing import Any

from mlindex.storage.retry import http_status
from mlindex.storage.store import Answer, AsyncStore, TimeLimit

_FIRST_ANSWER_BYTES = 32 << 20  # What the SDK reads of a file before it tells its size.


class Azure(AsyncStore):
    async def get(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        container, name, version = client.split_path(path)
        length = None if end is None else end - start
        async with (
            TimeLimit(self.policy.seconds_for, length or _FIRST_ANSWER_BYTES) as limit,
            client.service_client.get_blob_client(container, name) as blob,
        ):
            try:
                # The SDK's retries are off because they would multiply with ours.
                download = await blob.download_blob(
                    start, length, version_id=version, decompress=False, retry_total=0
                )
            except Exception as error:
                if http_status(error) == 404:
                    raise FileNotFoundError(path) from error
                raise
            limit.allow(download.size)
            encoding = download.properties.content_settings.content_encoding
            return Answer(await download.readall(), download.properties.etag, encoding or "")
