"""A store that takes a large file in parts, each of which is retried by itself."""

import contextlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from mlindex.errors import StorageError
from mlindex.storage.pool import Pool
from mlindex.storage.store import AsyncStore, PagedStore

PART_BYTES = 32 << 20
_MOST_PARTS = 10_000
_UPLOAD_THREADS = 4


class BucketStore(PagedStore, AsyncStore):
    """Its client is a class of ours, which holds fsspec's as `fs`."""

    @property
    def fs(self) -> Any:
        return self.client.fs

    def begin_upload(self, path: str) -> str:
        raise NotImplementedError

    def upload_part(self, path: str, upload: str, number: int, data: bytes) -> Any:
        raise NotImplementedError

    def end_upload(self, path: str, upload: str, parts: list[Any] | None) -> None:
        """Join `parts` into the file. With None, throw the upload away."""
        raise NotImplementedError

    def upload(self, source: str, path: str, name: object) -> None:
        size = os.path.getsize(source)
        attempt = partial(self.connection.attempt, verb="write", name=name)
        if size <= PART_BYTES:
            attempt(partial(self.write, path, Path(source).read_bytes()))
            return
        step = max(PART_BYTES, -(-size // _MOST_PARTS))

        def send(start: int) -> Any:
            with open(source, "rb") as file:
                file.seek(start)
                data = file.read(step)
            return attempt(partial(self.upload_part, path, upload, start // step + 1, data))

        upload = attempt(partial(self.begin_upload, path))
        try:
            with Pool(_UPLOAD_THREADS) as pool:
                parts = list(pool.in_order(send, range(0, size, step)))
            attempt(partial(self.end_upload, path, upload, parts))
        except StorageError:
            with contextlib.suppress(Exception):  # Parts that are left behind are paid for.
                self.end_upload(path, upload, None)
            raise
