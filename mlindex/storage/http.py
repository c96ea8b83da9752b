"""Reading over HTTP, on the session of an fsspec client.

The client's own methods would hold all of a file that a server sends in place of a range, call
any fault of a HEAD "not found", and log signed URLs.
"""

import contextlib
import email.utils
import re
from collections.abc import AsyncIterator
from typing import Any

from mlindex.storage.retry import EXPIRY_MARKS

_FIRST_BYTE = re.compile(r"bytes (\d+)-")
_PAST_THE_END = 416


class HttpError(OSError):
    """An answer that is not the file."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"{status} {reason}")
        self.status = status


async def read(fs: Any, url: str, start: int, end: int | None) -> bytes:
    """The file's bytes from `start` to `end`, or as many of them as it has."""
    async with _get(fs, url, start, end) as response:
        if response.status == _PAST_THE_END:
            return b""
        first = _FIRST_BYTE.match(response.headers.get("Content-Range", ""))
        position = int(first[1]) if first else start if response.status == 206 else 0
        if position > start:
            raise OSError(f"the server sent a range from byte {position:,}, not {start:,}")
        parts = []
        while (end is None or position < end) and (part := await response.content.readany()):
            if position + len(part) > start:
                parts.append(
                    part[max(0, start - position) : None if end is None else end - position]
                )
            position += len(part)
        return b"".join(parts)


async def details(fs: Any, url: str) -> dict[str, Any]:
    """What fsspec's `info` gives. It asks for one byte, as a signed URL may refuse a HEAD."""
    async with _get(fs, url, 0, 1) as response:
        headers = response.headers
        total = headers.get("Content-Range", "").rpartition("/")[2]
        size = {200: response.content_length, _PAST_THE_END: 0}.get(response.status)
        if response.status == 206:
            await response.content.read(1)  # A finished answer frees its connection for reuse.
        when = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
        return {
            "type": "file",
            "size": int(total) if total.isdecimal() else size,
            "mtime": when and email.utils.mktime_tz(when),
            "ETag": headers.get("ETag"),
        }


@contextlib.asynccontextmanager
async def _get(fs: Any, url: str, start: int, end: int | None) -> AsyncIterator[Any]:
    # Offsets count stored bytes, so nothing may be compressed or decompressed on the way.
    headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    if start or end is not None:
        headers["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
    options = {**fs.kwargs, "headers": headers, "auto_decompress": False}
    session = await fs.set_session()
    async with session.get(fs.encode_url(url), **options) as response:
        if response.status in (404, 410):
            raise FileNotFoundError
        if response.status not in (200, 203, 206, _PAST_THE_END):
            # Only known words are taken from the body, which may repeat the signature.
            body = await response.content.read(4096)
            marks = [f"({mark})" for mark in EXPIRY_MARKS if mark.encode() in body]
            raise HttpError(response.status, " ".join([response.reason or "", *marks]))
        yield response
