"""A record as one line of JSON."""

import base64
import datetime
import json
from typing import Any

from mlindex.index.records import Record


def json_line(record: Record) -> bytes:
    """`record` as UTF-8, with its newline. Any record can be written.

    NaN and the infinities are written as Python's `json` reads them. Values that JSON lacks become
    text: bytes in Base64, times in ISO 8601, and the rest, such as decimals, as `str` gives them.
    """
    text = _ENCODER.encode(record)
    if not text.isascii():
        for character in "\x85\u2028\u2029":  # Some readers would end the line at these.
            text = text.replace(character, f"\\u{ord(character):04x}")
    return f"{text}\n".encode(errors="backslashreplace")  # A lone surrogate becomes its escape.


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_as_text)
