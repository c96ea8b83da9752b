"""Keep credentials out of messages and stored names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_USER_INFO = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*")
_SECRET_KEY = re.compile(r"key|secret|token|password|credential|auth|connection_string", re.I)


def redact(text: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """Drop URLs' passwords and query strings from `text`, and any secret in `storage_options`."""
    text = _QUERY.sub(r"\1", _USER_INFO.sub("", text))
    for secret in _secrets(storage_options or {}):
        text = text.replace(secret, "***")
    return text


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= 4 and _SECRET_KEY.search(str(key)):
            yield value
