"""An index as an input, ours or SCEPTER's, stands for all the sources that it holds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mlindex.builder.deriving import Derived
from mlindex.builder.source import DEFAULT_SOURCE, Settings, Source, part_name
from mlindex.errors import ArgumentError
from mlindex.inputs import INPUT_FLAGS
from mlindex.scepter.importing import imported_sources, scepter_index_in
from mlindex.scepter.lists import ScepterIndex
from mlindex.stages.bucket import Bucket
from mlindex.stages.reading import StoredSource, reading_options, stored_sources
from mlindex.wording import option


class Given(NamedTuple):
    """One source to build. `inputs` are `source`'s own, or a `Derived`, or SCEPTER's lists."""

    name: str
    inputs: Any
    settings: Settings
    source: Source


def expanded(named: Mapping[str, Source], shared: Source) -> list[Given]:
    found: dict[str, Given] = {}
    for name, source in named.items():
        for one in _sources(Given(name, source.inputs, Settings.of(source, shared), source)):
            if found.setdefault(one.name, one) is not one:
                raise ArgumentError(f"Two sources are called {one.name!r}. Give one another name.")
    derived = [one for one in found.values() if isinstance(one.inputs, Derived)]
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
    for name, inputs, _, source in expanded(named, shared):
        if isinstance(inputs, Derived):
            select = [one.meta.name for one in inputs.sources]
            apart[name] = Source(source.inputs, **{**source.options, "select": select})
        else:
            apart.update({given: source for given in named if named[given] is source})
    return apart


def _sources(given: Given) -> Iterator[Given]:
    settings = given.settings
    if (
        stored := stored_sources(given.inputs, settings.select, settings.storage_options)
    ) is not None:
        yield from _derived(given, stored)
    elif "select" in given.source.options:
        raise ArgumentError(
            f"{option('select')} picks sources of an index, but {given.name!r} reads none."
        )
    elif index := scepter_index_in(
        given.inputs, reading_options(settings.reading), settings.storage_options
    ):
        yield from _imported(given, index)
    else:
        yield given


def _derived(given: Given, stored: list[StoredSource]) -> Iterator[Given]:
    """Sources of one name are merged. So are those of indexes that have one each, under a name."""
    groups = defaultdict(list)
    one_each = len({source.folder for source in stored}) == len(stored)
    for source in stored:
        merges = one_each and given.name != DEFAULT_SOURCE
        groups[given.name if merges else part_name(given.name, source.meta.name)].append(source)
    for name, sources in groups.items():
        yield given._replace(name=name, inputs=Derived(sources))


def _imported(given: Given, index: ScepterIndex) -> Iterator[Given]:
    for one in imported_sources(index, reading_options(given.settings.reading)):
        own = given.source.options.get("attributes", {})
        theirs = {name: value for name, value in one.attributes.items() if name not in own}
        attributes = {**given.settings.attributes, **theirs}
        settings = replace(
            given.settings, reading={**given.settings.reading, **one.reading}, attributes=attributes
        )
        if one.bucket is not None:
            if settings.stages.get(Bucket):
                raise ArgumentError(
                    f"The keys of {one.name!r} in {index.location} are its buckets, so "
                    f"{option('bucket')} cannot apply to it."
                )
            stages = settings.stages.with_stages(Bucket.parse({"bucket": one.bucket}))
            settings = replace(settings, stages=stages, bucket_attributes=one.bucket_attributes)
        name = given.name if one.name is None else part_name(given.name, one.name)
        yield Given(name, one.lists, settings, given.source)
