"""`Source`: inputs, with the options that say how to read and shape them."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlindex.builder.options import OPTIONS, Options, merged, parse_options
from mlindex.builder.values import is_name, is_reserved, mapping, switch, texts
from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.inputs import ReadingOptions
from mlindex.stages.tables import READING_OPTIONS, Inputs, reading_options
from mlindex.storage import StorageOptions

DEFAULT_SOURCE = "default"
SOURCE_OPTIONS = (
    *READING_OPTIONS,
    *OPTIONS,
    *("on", "select", "shuffle", "seed", "attributes", "bucket_attributes", "storage_options"),
)

_DEFAULT_SEED = 8888


class Source(Inputs):
    """One source's inputs, with options of its own. They win over those given to `build_index`.

    `inputs` is a path, glob, URL or folder, a list of those, the path of an index, an Arrow table
    or stream, or an iterable of dicts. The options are:

    - for reading: `format`, `fields`, `delimiter`, `header`, `encoding`, `quoting`, `types`,
      `records`, `probe`, `media`, `copy_media`, `dotted_names`, `select`, `on_error` and
      `storage_options`;
    - the stages, in the order in which they run: `rename`, `join` with `on`, `compute`,
      `transform`, `where`, `include`, `exclude`, `holdout` with `holdout_key`, `split_field`,
      `source_by`, `tokenize`, `shuffle` with `seed`, `pack`, `bucket` and `columns`;
    - `attributes`, JSON values that every record gets, and `bucket_attributes`, which maps a
      bucket's name to more of them.

    Attributes, and the stages from `rename` to `exclude`, add to those given to `build_index`.
    """

    def __init__(self, inputs: Any, **options: Any) -> None:
        super().__init__(inputs, options)
        for name in options:
            if name not in SOURCE_OPTIONS:
                raise unknown("option", name, SOURCE_OPTIONS)
        self.stages = parse_options(self.options)
        Settings.of(self, self)

    def __repr__(self) -> str:
        return f"<Source with options {', '.join(self.options) or 'none'}>"


@dataclass(frozen=True)
class Settings:
    """A source's options, checked. `seed` is None unless its records are shuffled."""

    reading: ReadingOptions
    select: tuple[str, ...]
    stages: Options
    seed: int | None
    attributes: Mapping[str, Any]
    bucket_attributes: Mapping[str, Mapping[str, Any]]
    storage_options: StorageOptions | None = dataclasses.field(repr=False)

    @classmethod
    def of(cls, own: Source, shared: Source) -> "Settings":
        given = {**shared.options, **own.options}
        seed = whole_number("seed", given.get("seed", _DEFAULT_SEED), None)
        first, second = (_attributes(one.options.get("attributes", {})) for one in (shared, own))
        by_bucket = mapping("bucket_attributes", given.get("bucket_attributes", {}))
        return cls(
            reading_options(given),
            tuple(texts("select", given.get("select", ()))),
            merged(shared.stages, own.stages),
            seed if switch("shuffle", given.get("shuffle", False)) else None,
            first | second,
            {bucket: _attributes(values) for bucket, values in by_bucket.items()},
            given.get("storage_options"),
        )


def named_sources(sources: Any) -> dict[str, Source]:
    named = sources if isinstance(sources, Mapping) else {DEFAULT_SOURCE: sources}
    if not named:
        raise ArgumentError("There are no sources to index.")
    for name in named:
        if not is_name(name):
            raise ArgumentError(f"A source's name must be printable text, not {name!r}.")
    return {name: one if isinstance(one, Source) else Source(one) for name, one in named.items()}


def part_name(name: str, part: str) -> str:
    """The name of one of several sources that the source `name` becomes."""
    return part if name == DEFAULT_SOURCE else f"{name}/{part}"


def _attributes(given: Any) -> dict[str, Any]:
    """The attributes as they will be read back from the root."""
    checked = {}
    for name, value in mapping("attributes", given).items():
        if not name or is_reserved(name):
            raise ArgumentError(f"An attribute cannot be called {name!r}: the name is reserved.")
        try:
            checked[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise ArgumentError(f"The attribute {name!r} is not a JSON value: {error}.") from None
    return checked
