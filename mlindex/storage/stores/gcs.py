"""Google Cloud Storage."""

from typing import Any
from urllib.parse import quote

from gcsfs.core import GCSFileSystem
from yarl import URL

from mlindex.storage.retry import HttpError
from mlindex.storage.store import Answer, AsyncStore, TimeLimit
from mlindex.storage.stores import web


class Gcs(AsyncStore):
    def connect(self, **options: Any) -> Any:
        # gcsfs's default class opens gRPC at its first read, and a forked child then crashes.
        return GCSFileSystem(**options)

    async def get(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        url = client.url(path)
        if payer := client.requester_pays:
            url += f"&userProject={quote(payer if isinstance(payer, str) else client.project)}"
        # Unless the request accepts gzip, GCS inflates such a file itself and ignores the range.
        headers = {"Accept-Encoding": "gzip"}
        client.credentials.apply(headers)
        session, target = await client._set_session(), URL(url, encoded=True)
        try:
            return await web.read(session, target, start, end, self.policy, headers)
        except HttpError as error:
            if error.status in (400, 403):  # gcsfs's error says why, as for a bucket's payer.
                async with TimeLimit(self.policy.seconds_for):
                    await client._cat_file(path, start=0, end=1)
            raise
