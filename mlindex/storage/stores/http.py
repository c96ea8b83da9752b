"""Files on a web server, through the session of fsspec's client.

The client's own methods would hold all of a file that a server sends in place of a range, call
any fault of a HEAD "not found", and log signed URLs.
"""

import email.utils
import urllib.request
from typing import Any
from urllib.parse import urljoin

from yarl import URL

from mlindex.storage.scopes import PRIVATE_OPTIONS
from mlindex.storage.store import PAST_THE_END, Answer, AsyncStore, Details, wait
from mlindex.storage.stores import web
from mlindex.storage.urls import origin_of


class Http(AsyncStore):
    def connect(self, **options: Any) -> Any:
        # aiohttp looks proxies up in another thread for each request, so it is told to only if
        # there are any.
        has_proxies = bool({"http", "https"} & urllib.request.getproxies().keys())
        given = {"trust_env": has_proxies, **(options.get("client_kwargs") or {})}
        # What a session holds would follow every redirect, so each request is given it instead.
        options["headers"] = {
            **(given.pop("headers", None) or {}),
            **(options.get("headers") or {}),
        }
        options = {name: given.pop(name) for name in PRIVATE_OPTIONS if name in given} | options
        return web.sessions(**{**options, "client_kwargs": given})

    async def get(self, client: Any, path: str, start: int, end: int | None) -> Answer:
        session = await client.set_session()
        return await web.read(session, _exact(path), start, end, self.policy, **_options(client))

    def details(self, path: str) -> Details:
        return wait(self._details(self.client, path))

    async def _details(self, client: Any, path: str) -> Details:
        """It asks for one byte, as a signed URL may refuse a HEAD."""
        options = _options(client)
        options["headers"] |= web.range_header(0, 1)
        session = await client.set_session()
        async with web.responding(session, _exact(path), self.policy, **options) as response:
            headers = response.headers
            total = headers.get("Content-Range", "").rpartition("/")[2]
            size = {200: response.content_length, PAST_THE_END: 0}.get(response.status)
            if response.status != 200:
                await web.body(response, 0, 1)  # A finished answer frees its connection for reuse.
            when = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
            return {
                "type": "file",
                "size": int(total) if total.isdecimal() else size,
                "mtime": when and email.utils.mktime_tz(when),
                "ETag": headers.get("ETag"),
            }


def _options(client: Any) -> dict[str, Any]:
    """The user's options for a request. Their headers may not ask for compression."""
    given = client.kwargs["headers"]
    headers = {name: value for name, value in given.items() if name.lower() != "accept-encoding"}
    return {**client.kwargs, "headers": headers}


def _exact(url: str) -> URL:
    """`url` as a browser would send it."""
    origin = origin_of(url)
    path, mark, query = url[len(origin) :].partition("?")
    if "/." in path:
        path = urljoin("http://host", f"/.{path}").removeprefix("http://host")
    return URL(str(URL(origin)) + web.quoted(path + mark + query), encoded=True)
