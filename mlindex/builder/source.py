"""`Source`: inputs, with the options that say how to read and shape them."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mlindex.builder.shaping.buckets import parse_bucketing
from mlindex.builder.shaping.pipeline import Shaping
from mlindex.builder.shaping.where import Condition
from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.manifests import ReadingOptions
from mlindex.storage import StorageOptions

DEFAULT_SOURCE = "default"
READING_OPTIONS = tuple(field.name for field in dataclasses.fields(ReadingOptions))
SOURCE_OPTIONS = (
    *READING_OPTIONS,
    *("where", "columns", "bucket", "shuffle", "seed"),
    *("attributes", "bucket_attributes", "storage_options"),
)

_DEFAULT_SEED = 8888


class Source:
    """One source's inputs, with options of its own. They win over those given to `build_index`.

    `inputs` is a path, glob, URL or folder, a list of those, an Arrow table or stream, or an
    iterable of dicts. The options are:

    - for reading: `format`, `fields`, `delimiter`, `header`, `encoding`, `quoting`, `types`,
      `records`, `probe`, `on_error` and `storage_options`;
    - for shaping: `where` (a condition or a list), `columns`, `bucket`, `shuffle` and `seed`;
    - `attributes`, JSON values that every record gets, and `bucket_attributes`, which maps a
      bucket's name to more of them.

    Conditions and attributes add to those given to `build_index`.
    """

    def __init__(self, inputs: Any, **options: Any) -> None:
        self.inputs = inputs
        self.options = {name: value for name, value in options.items() if value is not None}
        for name in options:
            if name not in SOURCE_OPTIONS:
                raise unknown("option", name, SOURCE_OPTIONS)
        Settings.of(self.options, {})

    def __repr__(self) -> str:
        return f"<Source with options {', '.join(self.options) or 'none'}>"


@dataclass(frozen=True)
class Settings:
    """A source's options, checked."""

    reading: ReadingOptions
    shaping: Shaping
    attributes: Mapping[str, Any]
    bucket_attributes: Mapping[str, Mapping[str, Any]]
    storage_options: StorageOptions | None = dataclasses.field(repr=False)

    @classmethod
    def of(cls, own: Mapping[str, Any], shared: Mapping[str, Any]) -> "Settings":
        given = {**shared, **own}
        where = [text for one in (shared, own) for text in _listed("where", one.get("where", ()))]
        seed = whole_number("seed", given.get("seed", _DEFAULT_SEED), None)
        shaping = Shaping(
            tuple(dict.fromkeys(map(Condition.parse, where))),
            _columns(given["columns"]) if "columns" in given else None,
            parse_bucketing(given["bucket"]) if "bucket" in given else None,
            seed if switch("shuffle", given.get("shuffle", False)) else None,
        )
        by_bucket = _mapping("bucket_attributes", given.get("bucket_attributes", {}))
        return cls(
            ReadingOptions(**{name: given[name] for name in READING_OPTIONS if name in given}),
            shaping,
            _attributes(shared.get("attributes", {})) | _attributes(own.get("attributes", {})),
            {bucket: _attributes(values) for bucket, values in by_bucket.items()},
            given.get("storage_options"),
        )


def named_sources(sources: Any) -> dict[str, Source]:
    named = sources if isinstance(sources, Mapping) else {DEFAULT_SOURCE: sources}
    if not named:
        raise ArgumentError("There are no sources to index.")
    for name in named:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise ArgumentError(f"A source's name must be printable text, not {name!r}.")
    return {name: one if isinstance(one, Source) else Source(one) for name, one in named.items()}


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False, not {value!r}.")
    return value


def _listed(option: str, value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"{option} must be text or a list of texts, not {value!r}.")
    return list(items)


def _columns(value: Iterable[str]) -> tuple[str, ...]:
    split = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    names = _listed("columns", split)
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"columns must name one or more fields, each once, not {value!r}.")
    return tuple(names)


def _mapping(option: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ArgumentError(f"{option} must be a mapping whose keys are text, not {value!r}.")
    return value


def _attributes(given: Any) -> dict[str, Any]:
    """The attributes as they will be read back from the root."""
    checked = {}
    for name, value in _mapping("attributes", given).items():
        if not name or (name.startswith("__") and name.endswith("__")):
            raise ArgumentError(f"An attribute cannot be called {name!r}: the name is reserved.")
        try:
            checked[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise ArgumentError(f"The attribute {name!r} is not a JSON value: {error}.") from None
    return checked
