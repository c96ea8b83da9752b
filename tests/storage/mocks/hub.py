"""The Hugging Face Hub's interface for reading a data set, and its CDN on another port."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
import uuid
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qsl, quote, unquote, urlencode

from tests import servers
from tests.storage.mocks.wire import Handler

PAGE_ENTRIES = 5
LFS_BYTES = 500  # A larger file is served by the CDN.
_REQUEST = re.compile(
    r"(?:/api)?/datasets/(?P<name>[^/]+/[^/]+)"
    r"(?:/(?P<verb>revision|tree|paths-info|resolve)/(?P<revision>[^/]+)(?:/(?P<path>.*))?)?"
)


class Repository:
    """A data set at `url`. With a `token`, it is private, or else `gated`."""

    def __init__(self, name, token=None, gated=False):
        self.name, self.url, self.token, self.gated = name, f"hf://datasets/{name}", token, gated
        self.commits, self.branches = {}, {}
        self.push({})

    def push(self, files, branch="main"):
        """Commit `files`, a dict of contents or a folder, and return the commit's hash."""
        if isinstance(files, Path):
            found = (path for path in files.rglob("*") if path.is_file())
            files = {str(path.relative_to(files)): path.read_bytes() for path in found}
        commit = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[commit] = {**self.commits.get(self.branches.get(branch), {}), **files}
        self.branches[branch] = commit
        return commit


def _refusal(status, code):
    return status, {"X-Error-Code": code}, json.dumps({"error": code}).encode()


def _json(value, headers=None):
    return 200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode()


def _entries(files):
    entries = {}
    for path, data in files.items():
        blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": blob}
        while path := path.rpartition("/")[0]:
            entries[path] = {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}
    return entries


class HubHandler(Handler):
    def respond(self):
        asked = _REQUEST.fullmatch(self.path.partition("?")[0])
        repository = asked and self.server.repositories.get(asked["name"])
        if not repository:
            return _refusal(401, "RepoNotFound")
        token = self.headers.get("Authorization")
        if repository.token and token != f"Bearer {repository.token}":
            if not repository.gated:
                return _refusal(404 if token else 401, "RepoNotFound")
            if asked["verb"] == "resolve":
                return _refusal(403 if token else 401, "GatedRepo")
        revision = unquote(asked["revision"] or "main")
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            return _refusal(404, "RevisionNotFound")
        files, path = repository.commits[commit], unquote(asked["path"] or "")
        if asked["verb"] == "resolve":
            return self.resolve(files.get(path), commit)
        if asked["verb"] == "tree":
            return self.tree(_entries(files), path)
        if asked["verb"] == "paths-info":
            wanted = [value for name, value in parse_qsl(self.body.decode()) if name == "paths"]
            return _json([entry for path, entry in _entries(files).items() if path in wanted])
        return _json({"id": repository.name, "sha": commit})

    def resolve(self, data, commit):
        if data is None:
            return _refusal(404, "EntryNotFound")
        if len(data) <= LFS_BYTES:
            return self.ranged(data, {"X-Repo-Commit": commit})
        # As on the real CDN, a link that was made for a range serves no other.
        link = f"/{uuid.uuid4().hex}?Signature={quote('a/b~c=', safe='')}%7E"
        self.server.cdn.links[link] = (data, self.headers.get("Range"))
        return 302, {"Location": self.server.cdn.url + link, "X-Repo-Commit": commit}, b""

    def tree(self, entries, folder):
        if folder and entries.get(folder, {}).get("type") != "directory":
            return _refusal(404, "EntryNotFound")
        above, deep = f"{folder}/" if folder else "", self.query["recursive"].lower() == "true"
        found = [
            entry
            for path, entry in sorted(entries.items())
            if path.startswith(above) and (deep or "/" not in path[len(above) :])
        ]
        stop = int(self.query.get("cursor", 0)) + PAGE_ENTRIES
        query = urlencode({**self.query, "cursor": stop})
        link = f'<{self.server.url}{self.path.partition("?")[0]}?{query}>; rel="next"'
        return _json(found[stop - PAGE_ENTRIES : stop], {"Link": link} if found[stop:] else None)


class CdnHandler(Handler):
    def respond(self):
        data, only = self.server.links.get(self.path, (None, None))
        if data is None or only not in (None, self.headers.get("Range")):
            return 403, {}, b""
        return self.ranged(data)


@contextlib.contextmanager
def hub(port):
    """The server, with its `cdn`. `create()` gives a new Repository."""
    from huggingface_hub import constants

    with (
        tempfile.TemporaryDirectory() as assets,  # Links are kept there.
        mock.patch.dict(os.environ, HF_ASSETS_CACHE=assets),
        mock.patch.object(constants, "HF_ASSETS_CACHE", assets),
        servers.http_server(".", HubHandler, port) as server,
        servers.http_server(".", CdnHandler) as cdn,
    ):
        server.repositories, server.cdn, cdn.links = {}, cdn, {}

        def create(**access):
            repository = Repository(f"owner/set-{uuid.uuid4().hex}", **access)
            return server.repositories.setdefault(repository.name, repository)

        server.create = create
        yield server
