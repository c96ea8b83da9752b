"""A record as one line of JSON."""

import base64
import datetime
import json
import re
from typing import Any

from mlindex.index.records import Record

# JSON escapes only the controls below U+0020. A terminal obeys these too, or a reader may end the
# line at them: the other controls, the line separators, and the marks that turn text around.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def json_line(record: Record) -> bytes:
    """`record` as UTF-8, with its newline. Any record can be written.

    NaN and the infinities are written as Python's `json` reads them. Values that JSON lacks become
    text: bytes in Base64, times in ISO 8601, and the rest, such as decimals, as `str` gives them.
    """
    text = _ENCODER.encode(record)
    if not text.isascii() or "\x7f" in text:
        text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"{text}\n".encode(errors="backslashreplace")  # A lone surrogate becomes its escape.


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_as_text)
