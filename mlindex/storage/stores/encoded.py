"""Stores that can hold a file with `Content-Encoding: gzip`, as `gsutil cp -z` writes it.

They report its compressed size, and their clients inflate what they receive, even a range. So we
always ask for the stored bytes, and inflate them here if the content is wanted.
"""

from typing import Any

import pyarrow as pa

from mlindex.errors import CorruptIndexError
from mlindex.storage.store import AsyncStore

_STEP = 8 << 20


class EncodingStore(AsyncStore):
    async def get_stored(
        self, client: Any, path: str, start: int, end: int | None
    ) -> tuple[bytes, str | None]:
        """A range of the stored bytes, and the file's encoding. Past the end, that is unknown."""
        raise NotImplementedError

    async def get(self, client: Any, path: str, start: int, end: int | None, stored: bool) -> bytes:
        body, encoding = await self.get_stored(client, path, start, end)
        if stored:
            return body
        if start and not body:  # The range may yet lie within the inflated content.
            _, encoding = await self.get_stored(client, path, 0, 1)
        if encoding != "gzip":
            return body
        if start or len(body) == end:
            body, _ = await self.get_stored(client, path, 0, None)
        return _inflated(body, start, end)


def _inflated(body: bytes, start: int, end: int | None) -> bytes:
    """It goes no further than `end`, as the content may be a thousand times the size of `body`."""
    parts, position = [], 0
    try:
        with pa.CompressedInputStream(pa.BufferReader(body), "gzip") as stream:
            while (end is None or position < end) and (part := stream.read(_STEP)):
                stop = None if end is None else end - position
                parts.append(part[max(0, start - position) : stop])
                position += len(part)
    except OSError as error:
        raise CorruptIndexError(f"its Content-Encoding is gzip, but it is not: {error}") from None
    return b"".join(parts)
