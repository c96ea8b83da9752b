"""`Source`: inputs, with the options that say how to read and shape them."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlindex.builder.known_files import Copies
from mlindex.errors import ArgumentError, unknown
from mlindex.inputs import INPUT_FLAGS
from mlindex.stages.holdout import Holdout
from mlindex.stages.options import is_name, is_reserved, mapping, switch, texts
from mlindex.stages.pipeline import FLAGS, Pipeline
from mlindex.stages.reading import Inputs, reading_options
from mlindex.stages.splits import Splits
from mlindex.storage import StorageOptions

DEFAULT_SOURCE = "default"
COPIES = ("skip", "add")
SOURCE_OPTIONS = (
    *INPUT_FLAGS,
    *FLAGS,
    *("select", "copies", "keep_removals", "allow_unmatched"),
    *("attributes", "bucket_attributes", "storage_options"),
)


class Source(Inputs):
    """One source's inputs, with options of its own. They win over those given to `build_index`.

    `inputs` is a path, glob, URL or folder, a list of those, the path of an index, an Arrow table
    or stream, or an iterable of dicts. docs/reference.md lists the options: those for reading, the
    stages, and `attributes` and `bucket_attributes`, which are JSON values that records get.

    Attributes, and the stages from `rename` to `exclude`, add to those given to `build_index`.
    """

    def __init__(self, inputs: Any, **options: Any) -> None:
        super().__init__(inputs, options)
        for name in options:
            if name not in SOURCE_OPTIONS:
                raise unknown("option", name, SOURCE_OPTIONS)
        self.stages = Pipeline.parse(self.options)
        Settings.of(self, self)

    def __repr__(self) -> str:
        return f"<Source with options {', '.join(self.options) or 'none'}>"


class LastSource(Source):
    """The source whose flags end a command, where they may have been meant for all sources."""


@dataclass(frozen=True)
class Settings:
    """A source's options, checked. `reading` has only those that were given."""

    reading: Mapping[str, Any] = dataclasses.field(repr=False)
    select: tuple[str, ...]
    stages: Pipeline
    copies: Copies
    keep_removals: bool | None
    allow_unmatched: bool
    attributes: Mapping[str, Any]
    bucket_attributes: Mapping[str, Mapping[str, Any]]
    storage_options: StorageOptions | None = dataclasses.field(repr=False)

    @classmethod
    def of(cls, own: Source, shared: Source) -> "Settings":
        given = {**shared.options, **own.options}
        reading_options(given)
        if given.get("copies") not in (None, *COPIES):
            raise unknown("copies", given["copies"], COPIES)
        first, second = (_attributes(one.options.get("attributes", {})) for one in (shared, own))
        by_bucket = mapping("bucket_attributes", given.get("bucket_attributes", {}))
        keep_removals = given.get("keep_removals")
        return cls(
            {name: given[name] for name in (*INPUT_FLAGS, "storage_options") if name in given},
            tuple(texts("select", given.get("select", ()))),
            own.stages.after(_shared_stages(own, shared)),
            given.get("copies"),
            None if keep_removals is None else switch("keep_removals", keep_removals),
            switch("allow_unmatched", given.get("allow_unmatched", False)),
            first | second,
            {bucket: _attributes(values) for bucket, values in by_bucket.items()},
            given.get("storage_options"),
        )


def _shared_stages(own: Source, shared: Source) -> Pipeline:
    """A source's own way to split its records takes the place of the shared one."""
    stages, splits = shared.stages, shared.stages.get(Splits)
    if "split_field" in own.options:
        return stages.only(lambda stage: not isinstance(stage, Holdout))
    if splits and (own.stages.get(Holdout) or Holdout()).shares:
        return stages.with_stages(dataclasses.replace(splits, field=None))
    return stages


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
