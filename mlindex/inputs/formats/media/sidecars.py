"""The small files that share a media file's name, and become its fields."""

import json
import re
from typing import Any

import orjson

from mlindex.inputs.base.text import MAX_RECORD_BYTES, TOO_LONG, decode_text
from mlindex.inputs.types.shapes import Record

_LONG_NUMBER = re.compile(rb"[:,\[]\s*-?\d{19}")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def caption_of(data: bytes, encoding: str | None) -> str:
    """The text of a `.txt`. Like the others here, it raises ValueError with the reason."""
    if len(data) > MAX_RECORD_BYTES:
        raise ValueError(TOO_LONG)
    return decode_text(data, encoding).rstrip("\r\n")


def label_of(data: bytes, encoding: str | None) -> int | str:
    """The class in a `.cls`."""
    text = caption_of(data, encoding).strip()
    return int(text) if _INTEGER.fullmatch(text) else text


def value_of(data: bytes, encoding: str | None) -> Any:
    """The value in a `.json`."""
    # orjson is several times faster, but takes only strict UTF-8 JSON, and rounds long integers.
    if encoding is None and len(data) <= MAX_RECORD_BYTES and not _LONG_NUMBER.search(data):
        try:
            return orjson.loads(data)
        except ValueError:
            pass
    text = caption_of(data, encoding)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def add_members(record: Record, members: Record) -> None:
    """Add a JSON object's members. One that differs from a field of its name is `json.NAME`."""
    for name, value in members.items():
        if name not in record:
            record[name] = value
        elif value is not None and value != record[name]:
            record[f"json.{name}"] = value
