"""`Source`: inputs with their options, and the sources to build that those stand for."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlindex.errors import ArgumentError, unknown
from mlindex.inputs import INPUT_FLAGS
from mlindex.scepter.importing import imported_sources, scepter_index_in
from mlindex.scepter.lists import ScepterIndex
from mlindex.stages.bucket import Bucket
from mlindex.stages.holdout import Holdout
from mlindex.stages.options import is_name, is_reserved, mapping, switch, texts
from mlindex.stages.pipeline import FLAGS, Pipeline
from mlindex.stages.reading import Inputs, StoredSource, reading_options, stored_sources
from mlindex.stages.splits import Splits
from mlindex.storage import StorageOptions
from mlindex.wording import option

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
        Given.of(DEFAULT_SOURCE, self, self)

    def __repr__(self) -> str:
        return f"<Source with options {', '.join(self.options) or 'none'}>"


class LastSource(Source):
    """The source whose flags end a command, where they may have been meant for all sources."""


@dataclass(frozen=True, repr=False)
class Given:
    """One source to build, with its options checked. `reading` has only those that were given.

    `inputs` are those of `source`, or SCEPTER's lists. If they are indexes, `stored` has the
    sources that it is made of.
    """

    name: str
    source: Source
    inputs: Any
    reading: Mapping[str, Any]
    select: Sequence[str]
    stages: Pipeline
    copies: str | None
    keep_removals: bool | None
    allow_unmatched: bool
    attributes: Mapping[str, Any]
    bucket_attributes: Mapping[str, Mapping[str, Any]]
    storage_options: StorageOptions | None
    stored: Sequence[StoredSource] = ()

    @classmethod
    def of(cls, name: str, own: Source, shared: Source) -> "Given":
        given = {**shared.options, **own.options}
        reading_options(given)
        if given.get("copies") not in (None, *COPIES):
            raise unknown("copies", given["copies"], COPIES)
        first, second = (_attributes(one.options.get("attributes", {})) for one in (shared, own))
        by_bucket = mapping("bucket_attributes", given.get("bucket_attributes", {}))
        keep_removals = given.get("keep_removals")
        return cls(
            name,
            own,
            own.inputs,
            {flag: given[flag] for flag in (*INPUT_FLAGS, "storage_options") if flag in given},
            texts("select", given.get("select", ())),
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
    if splits and own.stages[Holdout].shares:
        return stages.with_stages(replace(splits, field=None))
    return stages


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


def expanded(named: Mapping[str, Source], shared: Source) -> list[Given]:
    """The sources to build. An index as an input, ours or SCEPTER's, stands for all of its own."""
    found: dict[str, Given] = {}
    for name, source in named.items():
        for one in _sources(Given.of(name, source, shared)):
            if found.setdefault(one.name, one) is not one:
                raise ArgumentError(f"Two sources are called {one.name!r}. Give one another name.")
    derived = [one for one in found.values() if one.stored]
    for one in derived:  # Shared options may be meant for the other sources.
        given = {**(shared.options if len(derived) == len(found) else {}), **one.source.options}
        for name in given.keys() & set(INPUT_FLAGS) - {"on_error", "media", "copy_media"}:
            raise ArgumentError(
                f"{option(name)} says how to read a manifest, but {one.name!r} comes from an "
                f"index. {option('compute')} and {option('rename')} change its fields."
            )
    if "select" in shared.options and not derived:
        raise ArgumentError(f"{option('select')} picks sources of an index, but no input is one.")
    return list(found.values())


def taken_apart(named: Mapping[str, Source], shared: Source) -> dict[str, Source]:
    """`named`, with a `Source` for each source of an index, so that each can be given options."""
    apart = {}
    for given in expanded(named, shared):
        if given.stored:
            select = [one.meta.name for one in given.stored]
            apart[given.name] = Source(given.inputs, **{**given.source.options, "select": select})
        else:
            apart.update({name: one for name, one in named.items() if one is given.source})
    return apart


def _sources(given: Given) -> Iterator[Given]:
    stored = stored_sources(given.inputs, given.select, given.storage_options)
    if stored is not None:
        return _derived(given, stored)
    if "select" in given.source.options:
        raise ArgumentError(
            f"{option('select')} picks sources of an index, but {given.name!r} reads none."
        )
    index = scepter_index_in(given.inputs, reading_options(given.reading), given.storage_options)
    return _imported(given, index) if index else iter([given])


def _derived(given: Given, stored: list[StoredSource]) -> Iterator[Given]:
    """Sources of one name are merged. So are those of indexes that have one each, under a name."""
    groups = defaultdict(list)
    one_each = len({source.folder for source in stored}) == len(stored)
    for source in stored:
        merges = one_each and given.name != DEFAULT_SOURCE
        groups[given.name if merges else part_name(given.name, source.meta.name)].append(source)
    for name, sources in groups.items():
        yield replace(given, name=name, stored=sources)


def _imported(given: Given, index: ScepterIndex) -> Iterator[Given]:
    own = given.source.options.get("attributes", {})
    for one in imported_sources(index, reading_options(given.reading)):
        theirs = {name: value for name, value in one.attributes.items() if name not in own}
        source = replace(
            given,
            name=given.name if one.name is None else part_name(given.name, one.name),
            inputs=one,
            reading={**given.reading, **one.reading},
            attributes={**given.attributes, **theirs},
        )
        if one.bucket is not None:
            if given.stages.get(Bucket):
                raise ArgumentError(
                    f"The keys of {one.name!r} in {index.location} are its buckets, so "
                    f"{option('bucket')} cannot apply to it."
                )
            stages = given.stages.with_stages(Bucket.parse({"bucket": one.bucket}))
            source = replace(source, stages=stages, bucket_attributes=one.bucket_attributes)
        yield source
