"""Credentials go only to the URLs that they are for, and into no message or stored name.

In `storage_options`, a key that is a protocol, such as "s3", or the beginning of a URL, such as
"https://example.com/", is a scope: its value holds options for those URLs alone. The others are
for every URL.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from mlindex.errors import ArgumentError

StorageOptions: TypeAlias = Mapping[str, Any]

# The options of an HTTP request that may hold a credential. Of headers, any but these may.
PRIVATE_OPTIONS = ("headers", "auth", "cookies", "params")
_PUBLIC_HEADERS = {
    *("accept", "accept-encoding", "accept-language"),
    *("cache-control", "from", "range", "referer", "user-agent"),
}

# A lone user is a token over HTTP, but a container in Azure's abfs://container@account.
# A URL that a prefix has made into a local path has only one slash left.
_USER_INFO = re.compile(r"(?i)(https?://?)[^/\s]*@|(://?)[^/\s:@]*:(?!\d*/)[^\s@]*@")
_QUERY = re.compile(r"(?i)(https?:/[^\s?]*)\?[^\s\"]*?(?='?[,)]*(?:[\s\"]|$))")
_SIGNATURE = re.compile(r"(?i)\?[^\s?]*?(?:sig|signature|token|credential)=[^\s'\"]*")
_SECRET_KEY = re.compile(r"(?i)key|secret|token|password|credential|auth|cookie|connection_string")
_SECRET_PART = re.compile(r"(?i)(?:AccountKey=|sig=|Bearer |Basic )([^;&\s]{4,})")


class ScopedOptions:
    def __init__(self, storage_options: StorageOptions | None) -> None:
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise ArgumentError(f"storage_options must be a dict, not of type {kind}.")
        self._common = dict(storage_options or {})
        scopes = sorted(
            (key for key, value in self._common.items() if _is_scope(key, value)), key=len
        )
        self._scoped = {scope: self._common.pop(scope) for scope in scopes}

    def scopes(self, url: str, protocol: str) -> tuple[str, ...]:
        """Those that cover `url`, the narrowest last."""
        return tuple(scope for scope in self._scoped if scope == protocol or _begins(url, scope))

    def merged(self, scopes: Iterable[str]) -> dict[str, Any]:
        options = dict(self._common)
        for scope in scopes:
            options.update(self._scoped[scope])
        return options


def holds_credentials(options: StorageOptions) -> bool:
    """Whether these options for HTTP may send something that is not for every host."""
    return any(
        given.get(name) and given[name] != without_credentials(given).get(name)
        for given in (options, options.get("client_kwargs") or {})
        for name in PRIVATE_OPTIONS
    )


def without_credentials(request: Mapping[str, Any]) -> dict[str, Any]:
    """The options of an HTTP request, as any host may get them."""
    given = request.get("headers") or {}
    headers = {name: value for name, value in given.items() if name.lower() in _PUBLIC_HEADERS}
    kept = {name: value for name, value in request.items() if name not in PRIVATE_OPTIONS}
    return {**kept, "headers": headers}


def _is_scope(key: Any, value: Any) -> bool:
    import fsspec

    if not isinstance(key, str):
        return False
    if "://" in key and not isinstance(value, Mapping):
        raise ArgumentError("In storage_options, the value for a URL must be a dict of options.")
    return isinstance(value, Mapping) and (
        "://" in key or key in fsspec.available_protocols() or key in fsspec.registry
    )


def _begins(url: str, scope: str) -> bool:
    """A host or a bucket must match whole, or `https://a.com` would cover `https://a.com.evil`."""
    _, mark, rest = scope.partition("://")
    if rest and "/" not in rest:
        scope += "/"
    return bool(mark) and f"{url.partition('?')[0]}/".startswith(scope)


def redact(text: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """Drop URLs' passwords and query strings from `text`, and any secret in `storage_options`."""
    text = _SIGNATURE.sub("", _QUERY.sub(r"\1", _USER_INFO.sub(r"\1\2", text)))
    for secret in _secrets(storage_options or {}):
        text = text.replace(secret, "***")
    return text


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= 4 and _SECRET_KEY.search(str(key)):
            yield value
            yield from _SECRET_PART.findall(value)
