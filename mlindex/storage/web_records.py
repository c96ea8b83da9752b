"""The mark on records that came from the web, which keeps `fetch` from reading local files.

Whoever wrote an index that is served over HTTP or from the Hub chose its paths. A dataset gets
records without knowing their sampler, so the records themselves say where they are from. The mark
holds the prefixes that the user gave, and changes no key or value.
"""

import json
import os
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from mlindex.errors import ArgumentError
from mlindex.storage.credentials import redact
from mlindex.storage.location import Location
from mlindex.storage.urls import is_remote, parse
from mlindex.wording import option

_WEB = ("http://", "https://", "hf://")
_ARROW_KEY = b"mlindex.web"


class WebRecord(dict[str, Any]):
    prefixes: tuple[str, ...] = ()


class WebColumn(list[Any]):
    prefixes: tuple[str, ...] = ()


def is_on_the_web(location: Location) -> bool:
    """By its name, so that a manifest which was converted in memory counts too."""
    return not location.on_disk and str(location).startswith(_WEB)


def marked(batch: Any, prefixes: Iterable[str] = ()) -> Any:
    """A record, or a batch in any format, as it comes from an index that `is_on_the_web`."""
    prefixes = tuple(prefixes)
    if type(batch) is dict:
        return _as(WebRecord, batch, prefixes)
    if isinstance(batch, list):
        return [_as(WebRecord, one, prefixes) if type(one) is dict else one for one in batch]
    if isinstance(batch, pa.RecordBatch):
        metadata = {**(batch.schema.metadata or {}), _ARROW_KEY: json.dumps(prefixes)}
        return batch.replace_schema_metadata(metadata)
    return type(batch)(
        (name, _as(WebColumn, column, prefixes) if _may_hold_paths(column) else column)
        for name, column in batch.items()
    )


def mark_of(value: Any) -> tuple[str, ...] | None:
    """The prefixes with which a record or a batch of columns was marked, or None if it was not."""
    if isinstance(value, WebRecord):
        return value.prefixes
    if isinstance(value, pa.RecordBatch):
        text = (value.schema.metadata or {}).get(_ARROW_KEY)
        return None if text is None else tuple(json.loads(text))
    marks = (column.prefixes for column in value.values() if isinstance(column, WebColumn))
    return next(marks, None)


def check_allowed(path: str, prefixes: Iterable[str]) -> None:
    """Refuse a path from the web, unless it is in a remote store or below one of `prefixes`."""
    if is_remote(path) or any(_is_below(path, prefix) for prefix in prefixes if prefix):
        return
    raise ArgumentError(
        f"{redact(path)!r:.300} may be a local file, and its record is from the web. Such a file "
        "is read only if it lies in a folder that you name: give the sampler "
        f"{option('prefixes', flag='--prefix')}, or the RecordDataset `remap`."
    )


def _is_below(path: str, prefix: str) -> bool:
    """A prefix may end within a name, as `img_` does. But the folder `data` is not `data2`."""
    if not path.startswith(prefix) or _steps_up(path) != _steps_up(prefix):
        return False
    return path.startswith(f"{prefix.removesuffix('/')}/") or not os.path.isdir(parse(prefix).path)


def _steps_up(path: str) -> int:
    return unquote(path).removeprefix("file://").split("/").count("..")


def _as(kind: type[WebRecord | WebColumn], content: Any, prefixes: tuple[str, ...]) -> Any:
    made = kind(content)
    made.prefixes = prefixes
    return made


def _may_hold_paths(column: Any) -> bool:
    return isinstance(column, list) and any(isinstance(one, str | list | dict) for one in column)
