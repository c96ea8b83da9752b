"""Keep credentials out of messages and stored names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# A lone user is a token over HTTP, but a container in Azure's abfs://container@account.
# A URL that a prefix has made into a local path has only one slash left.
_USER_INFO = re.compile(r"(?i)(https?://?)[^/\s]*@|(://?)[^/\s:@]*:(?!\d*/)[^\s@]*@")
_QUERY = re.compile(r"(?i)(https?:/[^\s?]*)\?[^\s\"]*?(?='?[,)]*(?:[\s\"]|$))")
_SIGNATURE = re.compile(r"(?i)\?[^\s?]*?(?:sig|signature|token|credential)=[^\s'\"]*")
_SECRET_KEY = re.compile(r"(?i)key|secret|token|password|credential|auth|cookie|connection_string")
_SECRET_PART = re.compile(r"(?i)(?:AccountKey=|sig=|Bearer |Basic )([^;&\s]{4,})")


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
