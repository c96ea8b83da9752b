"""The parts of a path or URL: its store, and what names a file there."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

import xxhash

from mlindex.errors import ArgumentError, MissingExtraError
from mlindex.storage.credentials import redact

SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")

# The package and the extra that each remote store needs.
_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
    "oss": ("ossfs", "oss"),
    "hf": ("huggingface_hub", "hf"),
}
_CHAINED_URL = re.compile(r"\w+(://.*?)?::(\w+::)*\w+://")
_KEYS_IN_URL = re.compile(r"[^/]*:[^@]*@")
_BUCKET_STORES = ("s3", "s3a", "gs", "gcs", "oss")
_AZURE_ACCOUNT = re.compile(r"[^/@]+@([^/]+)")
# The parameters of a query that grant access. They change each time that a URL is signed.
_GRANT = re.compile(
    r"(?i)x-(amz|goog|oss)-.*|policy|expires|key-pair-id|googleaccessid|"
    r".*(signature|token|secret|credential|password|access_?key|api[_-]?key|hmac).*|sig|auth"
)
_AZURE_GRANT = re.compile(r"s(e|t|p|v|r|i|s|pr|ip|rt|dd|es|k[a-z]+|[au]?u?oid|cid)")


class Url(NamedTuple):
    """`origin` is the scheme with the bucket or host, and `account` is that of an Azure URL."""

    protocol: str
    origin: str
    path: str
    query: str = ""
    account: str = ""


def parse(url: str | os.PathLike[str]) -> Url:
    """Split `url`, without any request. A relative path is made absolute."""
    text = os.fspath(url) if isinstance(url, str | os.PathLike) else None
    if not text or not isinstance(text, str):
        raise ArgumentError(f"Expected a path or URL, not {redact(repr(url)):.80}.")
    if "::" in text and _CHAINED_URL.match(text):
        raise ArgumentError(
            f"{redact(text)} is a chained URL, which is not supported. Give the store's own "
            "URL; a sampler's cache_dir keeps a local copy of what it reads."
        )
    match = SCHEME.match(text)
    if match is None:
        return Url("file", "", os.path.abspath(os.path.expanduser(text)))
    protocol, rest = match[1].lower(), text[match.end() :]
    if protocol in ("file", "local"):
        return Url("file", "", _local_path(rest))
    text, origin = f"{protocol}://{rest}", origin_of(text)
    if protocol in _BUCKET_STORES and _KEYS_IN_URL.match(rest):
        raise ArgumentError(f"Give the keys for {redact(text)} in storage_options, not its URL.")
    client = filesystem_class(protocol)
    if protocol in ("http", "https"):
        path, mark, query = text.partition("#")[0].partition("?")
        return Url(protocol, origin, path, mark + query)
    account = _AZURE_ACCOUNT.match(rest) if protocol in ("az", "abfs", "abfss") else None
    path = client._strip_protocol(text).rstrip("/")
    return Url(protocol, origin, path, account=account[1] if account else "")


def filesystem_class(protocol: str) -> Any:
    import fsspec

    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise MissingExtraError.of(f"A {protocol}:// URL", *_EXTRAS[protocol]) from error
        raise MissingExtraError(f"A {protocol}:// URL cannot be opened: {error}") from error
    except ValueError:
        raise ArgumentError(f"fsspec knows no {protocol}:// file system.") from None


def origin_of(url: str) -> str:
    """The scheme, with the bucket or host."""
    protocol, _, rest = url.partition("://")
    return f"{protocol.lower()}://{rest.partition('/')[0].partition('?')[0]}"


def is_remote(path: str) -> bool:
    """Whether `path` is in a store that is known to be elsewhere. `zip://`, for one, may not be."""
    protocol, mark, _ = path.partition("://")
    return bool(mark) and protocol.lower() in _EXTRAS


def query_mark(query: str) -> str:
    """A suffix that tells `get?id=1` from `get?id=2`, but not one signature from another.

    It is a hash, since any part of a query may be a secret.
    """
    pairs = [(pair.partition("=")[0], pair) for pair in query[1:].split("&") if pair]
    is_azure = any(name == "sig" for name, _ in pairs)
    kept = sorted(
        pair
        for name, pair in pairs
        if not _GRANT.fullmatch(name) and not (is_azure and _AZURE_GRANT.fullmatch(name))
    )
    return f"#query-{xxhash.xxh3_64_hexdigest('&'.join(kept).encode())}" if kept else ""


def _local_path(rest: str) -> str:
    """What follows `file://` is percent-encoded, though people also put a plain path there."""
    if rest.startswith("localhost/"):
        rest = rest.removeprefix("localhost")
    path = os.path.abspath(os.path.expanduser(rest))
    literal = path
    # A new file's path is taken as plain if the part of it that exists has an escape.
    while "%" in literal:
        if os.path.lexists(literal):
            return path
        literal = os.path.dirname(literal)
    return unquote(path, errors="surrogateescape")
