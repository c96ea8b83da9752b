"""Listings and uploads in which each page or part is retried by itself."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.utils import glob_translate

from mlindex.errors import ArgumentError, NotFoundError, StorageError
from mlindex.storage.pool import Pool
from mlindex.storage.store import AsyncStore, Details

PART_BYTES = 32 << 20
_MOST_PARTS = 10_000
_UPLOAD_THREADS = 4
_WILDCARD = re.compile(r"[*?[]")


class ListingPage(NamedTuple):
    """Part of a listing, by path. `token` asks for the next part, if there is one."""

    entries: Mapping[str, Details]
    token: str | None = None


class PagedStore(AsyncStore):
    """A store that is listed through `page`.

    Clients start a whole listing again after a fault, or leave out the folder that failed.
    """

    @property
    def fs(self) -> Any:
        """Its client is a class of ours, which holds fsspec's."""
        return self.client.fs

    def page(self, folder: str, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        """What is in `folder`, or with `deep` anywhere below it.

        It may leave out the names that do not begin with `prefix`.
        """
        raise NotImplementedError

    def find(self, path: str, name: object) -> Mapping[str, Details]:
        return dict(self._entries(path, "", name, deep=True))

    def glob(self, pattern: str, name: object) -> Mapping[str, Details]:
        if any("**" in part and part != "**" for part in pattern.split("/")):
            raise ArgumentError(f"In {name}, ** must stand alone between slashes, as in **/*.csv.")
        wildcard = _WILDCARD.search(pattern)
        folder = pattern[: wildcard.start() if wildcard else None].rpartition("/")[0]
        if not folder.strip("/"):  # The pattern is of buckets' names.
            return super().glob(pattern, name)
        return dict(self._matches(folder, pattern[len(folder) + 1 :], name))

    def _matches(self, folder: str, pattern: str, name: object) -> Iterator[tuple[str, Details]]:
        """It lists only the folders that match, as the others may hold millions of files."""
        first, _, rest = pattern.partition("/")
        deep = "**" in first
        wanted = re.compile(glob_translate(pattern if deep else first))
        for path, details in self._entries(folder, _WILDCARD.split(first)[0], name, deep=deep):
            if not wanted.match(path[len(folder) + 1 :].rstrip("/")):
                continue
            if deep or not rest:
                if details["type"] != "directory":
                    yield path, details
            elif details["type"] == "directory":
                yield from self._matches(path.rstrip("/"), rest, name)

    def _entries(
        self, folder: str, prefix: str, name: object, *, deep: bool
    ) -> Iterator[tuple[str, Details]]:
        token = None
        while True:
            request = partial(self.page, folder, prefix, token, deep=deep)
            try:
                entries, next_token = self.connection.attempt(request, "list", name)
            except NotFoundError:
                if token is None:
                    return
                raise
            yield from entries.items()
            if not (token := next_token):
                return


class BucketStore(PagedStore):
    """A store that also takes a large file in parts."""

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
