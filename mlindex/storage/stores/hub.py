"""Repositories on the Hugging Face Hub.

A connection looks a branch up once, and then reads only that commit. HfFileSystem is left the
writing, and the Hub's buckets: it reads 5 MiB for any range, and its listings go stale.
"""

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import cachetools
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mlindex.errors import ArgumentError, MissingExtraError, StorageError
from mlindex.storage.disk_cache import DiskCache
from mlindex.storage.pool import in_thread
from mlindex.storage.retry import HttpError, http_status
from mlindex.storage.store import Answer, AsyncStore, Details, ListingPage, PagedStore, Store

try:
    from yarl import URL

    from mlindex.storage.stores import web
except ImportError as error:
    raise MissingExtraError.of("An hf:// URL", "aiohttp", "hf") from error

T = TypeVar("T")

_PATH = re.compile(
    r"(?P<root>(?:(?P<kind>dataset|space|model)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[\w-]+|[^/]+))?)(?:/(?P<file>.*))?",
    re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_KEPT = 4096
_LINK_CACHE_BYTES = 256 << 20
_LOOKUPS_BEFORE_LISTING = 4
_LISTINGS_KEPT = 64
_LINK_FAILURES = (400, 401, 403, 404, 405, 410, 501)  # Such as a link that has expired.
_LISTING_TIMEOUTS = 128  # The client retries each page of a listing by itself.


class _HubPath(NamedTuple):
    """A path in a repository. `root` is the repository and revision, as the user spelled them."""

    root: str
    kind: str
    repository: str
    revision: str
    path: str

    @classmethod
    def of(cls, path: str) -> "_HubPath":
        found = _PATH.fullmatch(path)
        if found is None or (not found["kind"] and path.startswith(("datasets/", "spaces/"))):
            raise ArgumentError(
                f"hf://{path} names no repository. Expected hf://datasets/OWNER/NAME/PATH, "
                "optionally with @REVISION after the name."
            )
        revision = unquote(found["revision"] or "main")
        kind = found["kind"] or "model"
        return cls(found["root"], kind, found["name"], revision, found["file"] or "")


class _Folder:
    """What is known of the names in a folder. None stands for one that does not exist."""

    def __init__(self) -> None:
        self.entries: dict[str, Details | None] = {}
        self.is_listed, self.lock = False, threading.Lock()


class _HubClient:
    def __init__(self, fs: Any) -> None:
        self.fs, self.api = fs, hub.HfApi(endpoint=fs.endpoint, token=fs.token)
        self.sessions, self.lock = web.sessions(), threading.Lock()
        self.endpoint = URL(fs.endpoint)
        self.proxy = web.proxy_for(self.endpoint)
        # All are of files at a commit, which never change.
        self.folders: cachetools.FIFOCache[object, _Folder] = cachetools.FIFOCache(_LISTINGS_KEPT)
        self.links: cachetools.FIFOCache[URL, asyncio.Task[URL]] = cachetools.FIFOCache(_KEPT)
        self.saved_links: DiskCache | None = None
        if os.name == "posix":
            with contextlib.suppress(StorageError):
                folder = os.path.join(constants.HF_ASSETS_CACHE, "mlindex")
                self.saved_links = DiskCache(folder, _LINK_CACHE_BYTES)


class Hub(PagedStore, AsyncStore):
    _sent: dict[str, str] | None = None

    @property
    def fs(self) -> Any:
        return self.client.fs

    def connect(self, **options: Any) -> _HubClient:
        return _HubClient(super().connect(**options))

    async def get(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        if _is_bucket(path):
            return await _off_the_loop(lambda: Answer(Store.read(self, path, start, end)))
        file = _HubPath.of(path)
        commit = self.connection.learned.get(file.root)
        commit = commit or await _off_the_loop(lambda: self._commit(file))
        text = hub.hf_hub_url(
            file.repository,
            file.path,
            repo_type=file.kind,
            revision=commit,
            endpoint=client.fs.endpoint,
        )
        url = URL(text, encoded=True)
        if start:
            try:
                return await self._read_by_link(client, url, start, end)
            except Exception as error:
                if http_status(error) not in _LINK_FAILURES:
                    raise
        with _explained(file):
            return await self._read(client, url, start, end)

    def details(self, path: str) -> Details:
        if _is_bucket(path):
            self.fs.invalidate_cache()
            return super().details(path)
        file, client = _HubPath.of(path), self.client
        where = {"repo_type": file.kind, "revision": self._commit(file)}
        if not file.path:
            return {"type": "directory", "size": 0}
        above = file.path.rpartition("/")[0]
        with client.lock:
            folder: _Folder = client.folders.setdefault(
                (file.repository, above, *where.values()), _Folder()
            )
        # The Hub counts each call, and braces stand for many names in one folder.
        with folder.lock:
            if file.path not in folder.entries and not folder.is_listed:
                if len(folder.entries) < _LOOKUPS_BEFORE_LISTING:
                    ask = partial(client.api.get_paths_info, file.repository, file.path, **where)
                    folder.entries[file.path] = next(map(_details, self._ask(file, ask)), None)
                else:
                    folder.entries |= self._listing(file._replace(path=above), deep=False)
                    folder.is_listed = True
        if (found := folder.entries.get(file.path)) is None:
            raise FileNotFoundError(path)
        return found

    def find(self, path: str, name: object) -> Mapping[str, Details]:
        if _is_bucket(path):
            self.fs.invalidate_cache()
            return Store.find(self, path, name)
        return super().find(path, name)

    def glob(self, pattern: str, name: object) -> Mapping[str, Details]:
        if _is_bucket(pattern):
            self.fs.invalidate_cache()
            return Store.glob(self, pattern, name)
        return super().glob(pattern, name)

    def page(self, folder: str, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        file = _HubPath.of(folder)
        found = self._listing(file, deep=deep)
        return ListingPage({f"{file.root}/{path}": details for path, details in found.items()})

    def check_commits(self, path: str, name: object) -> None:
        if not _is_bucket(path):
            raise StorageError(
                f"An index cannot be written in place at {name}, as each of its files would be a "
                "commit. Write it to a disk, and upload that folder with `hf upload`."
            )

    def _headers(self, client: _HubClient) -> dict[str, str]:
        """Made for each connection, so that a login takes effect in a running process."""
        self._sent = self._sent or build_hf_headers(token=client.fs.token, library_name="mlindex")
        return self._sent

    def _commit(self, file: _HubPath) -> str:
        """The commit that this connection reads of `file`'s branch."""
        learned, client = self.connection.learned, self.client
        if _COMMIT.fullmatch(file.revision):
            learned[file.root] = file.revision
        with client.lock:
            if file.root not in learned:
                options = {"repo_type": file.kind, "revision": file.revision, "expand": ["sha"]}
                found = self._ask(file, lambda: client.api.repo_info(file.repository, **options))
                learned[file.root] = found.sha
        return str(learned[file.root])

    def _ask(self, file: _HubPath, request: Callable[[], T], timeouts: int = 1) -> T:
        """Run a request of the Hub's client, most of which have no time-out of their own."""
        seconds = self.policy.timeout * timeouts
        with _explained(file):
            try:
                return in_thread(request).result(seconds)
            except TimeoutError:
                raise TimeoutError(f"no whole answer came in {seconds:g} s") from None

    def _listing(self, folder: _HubPath, *, deep: bool) -> dict[str, Details]:
        where = {"repo_type": folder.kind, "revision": self._commit(folder), "recursive": deep}

        def request() -> list[Any]:
            return list(self.client.api.list_repo_tree(folder.repository, folder.path, **where))

        found = self._ask(folder, request, _LISTING_TIMEOUTS)
        return {entry.path: _details(entry) for entry in found}

    async def _read_by_link(
        self, client: _HubClient, url: URL, start: int, end: int | None
    ) -> Answer:
        """The Hub counts its own requests, but not its CDN's, so a file's ranges share a link."""
        link = await self._shared_link(client, url, None)
        try:
            return await self._read(client, link, start, end)
        except OSError as error:
            if http_status(error) not in _LINK_FAILURES:
                raise
        return await self._read(client, await self._shared_link(client, url, link), start, end)

    async def _shared_link(self, client: _HubClient, url: URL, refused: URL | None) -> URL:
        """A link other than the one `refused`. Reads that want it together wait for one task."""
        task = client.links.get(url)
        if task is None or (task.done() and (task.exception() or task.result() == refused)):
            task = client.links[url] = asyncio.create_task(self._link(client, url, refused))
        return await asyncio.shield(task)

    async def _link(self, client: _HubClient, url: URL, refused: URL | None) -> URL:
        """Where the Hub sends a reader of `url`. Other workers and later epochs find it on disk."""
        headers, cache = self._headers(client), client.saved_links
        key = f"{url} {headers.get('authorization')}".encode()
        saved = await _off_the_loop(partial(cache.load, key)) if cache else None
        if saved and (link := URL(saved.data.decode(), encoded=True)) != refused:
            return link
        options = {"headers": headers, "proxy": client.proxy, "allow_redirects": False}
        session = await client.sessions.set_session()
        async with web.responding(session, url, self.policy, method="HEAD", **options) as response:
            link = url.join(URL(response.headers.get("Location", ""), encoded=True))
        if cache:
            await _off_the_loop(partial(cache.save, key, str(link).encode()))
        return link

    async def _read(self, client: _HubClient, url: URL, start: int, end: int | None) -> Answer:
        # The token goes to the Hub alone.
        headers = self._headers(client) if url.origin() == client.endpoint.origin() else {}
        session = await client.sessions.set_session()
        return await web.read(session, url, start, end, self.policy, headers, proxy=client.proxy)


def _is_bucket(path: str) -> bool:
    return path.startswith("buckets/")


def _off_the_loop(function: Callable[[], T]) -> "asyncio.Future[T]":
    return asyncio.wrap_future(in_thread(function))


def _details(entry: Any) -> Details:
    if not hasattr(entry, "blob_id"):
        return {"type": "directory", "size": 0}
    return {"type": "file", "size": entry.size, "etag": entry.blob_id}


@contextlib.contextmanager
def _explained(file: _HubPath) -> Iterator[None]:
    """Raise what the Hub refuses for good as an error that says what to do."""
    try:
        yield
    except errors.RevisionNotFoundError:
        raise StorageError(f"{file.repository} has no revision {file.revision!r}.") from None
    except errors.EntryNotFoundError:
        raise FileNotFoundError(file.path) from None
    except (errors.HfHubHTTPError, HttpError) as error:
        # The Hub answers alike for a private repository and for one that does not exist.
        is_hidden = isinstance(error, errors.RepositoryNotFoundError)
        if not is_hidden and http_status(error) not in (401, 403):
            raise
        raise StorageError(
            f"Could not read hf://{file.root}: it is gated or private, or does not exist. Log in "
            "with `hf auth login` or set HF_TOKEN, and accept any terms on the repository's page."
        ) from None
