"""What a build tells its user about each source: the summary's lines, and the warnings."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa

from mlindex.builder.commit import Transaction
from mlindex.builder.plan import SourceBuild
from mlindex.builder.write import PartitionDraft
from mlindex.errors import StorageError
from mlindex.index.root import TRAIN, Root, SourceMeta
from mlindex.stages.bucket import Bucket
from mlindex.stages.source_by import SourceBy
from mlindex.storage import Location
from mlindex.stream.media_cost import Drawn, media_cost
from mlindex.wording import counted, in_bytes, listed, option


def summary_lines(builds: Sequence[SourceBuild]) -> Iterator[str]:
    # A flag that was meant for all sources but follows the last shows in the others' "none".
    any_stages = any(build.stages.lines() for build in builds)
    for build in builds:
        rows = sum(target.new_rows for target in build.targets)
        head = f"{build.name}: {counted(rows, 'new record' if build.appends else 'record')}"
        if files := sum(one.name is not None for one in build.inputs):
            noun = "stored source" if build.derives else "file"
            head += f" from {counted(files, noun)} ({in_bytes(build.input_bytes)})"
        yield head
        if build.targets and any_stages:
            yield f"  stages: {' '.join(build.stages.lines()) or 'none'}"
        yield from (f"  {note}" for note in (*build.notes, *_results(build)))


def _results(build: SourceBuild) -> Iterator[str]:
    if not build.targets:
        return
    partitions = [partition for target in build.targets for partition in target.partitions]
    splits = Counter({TRAIN: 0})
    for partition in partitions:
        splits[partition.split] += partition.new_rows
    if len(splits) > 1:
        yield _counts("split", splits)
    if build.stages.get(SourceBy):
        yield _counts("source", Counter({t.name: t.new_rows for t in build.targets}))
    if bucket := build.stages.get(Bucket):
        yield f"{counted(len({p.bucket for p in partitions}), 'bucket')} by {bucket.bucketing}"
    yield _fields(build.targets[0].schema, partitions)


def _counts(noun: str, counts: Counter[str]) -> str:
    each = [f"{name} {rows:,}" for name, rows in counts.items()]
    return f"{counted(len(counts), noun)}: {listed(each)}"


def _fields(schema: pa.Schema, partitions: Sequence[PartitionDraft]) -> str:
    """The fields with their types, and how many of the records just written lack each."""

    def shown(field: pa.Field) -> str:
        measured = (partition.new_statistics.get(field.name) for partition in partitions)
        nulls = sum(one.nulls for one in measured if one)
        return f"{field.name} ({field.type}{f', {nulls:,} null' if nulls else ''})"

    return "fields: " + ", ".join(map(shown, schema))


def why_empty(build: SourceBuild) -> str:
    filters = [option(stage.name) for stage in build.stages if stage.removes]
    if build.rows_read:
        dropped_by = " and ".join(filters) or "its stages"
        return f"{dropped_by} dropped all of its {counted(build.rows_read, 'record')}"
    return "it has no records"


def warnings(build: SourceBuild) -> Iterator[str]:
    buckets = {partition.bucket for target in build.targets for partition in target.partitions}
    if not buckets:
        yield f"Source {build.name!r} is empty: {why_empty(build)}."
    elif unused := [name for name in build.given.settings.bucket_attributes if name not in buckets]:
        yield f"Source {build.name!r} has attributes for {unused[0]!r}, but no such bucket."


def media_lines(folder: Location, sources: Sequence[SourceMeta]) -> Iterator[str]:
    """What an epoch over these sources' training records will cost, if their media is remote."""
    drawn = [Drawn(s, p, p.rows) for s in sources for p in s.partitions if p.split == TRAIN]
    with contextlib.suppress(StorageError):  # The build is committed, whatever a read does now.
        if cost := media_cost(folder, drawn, shuffle=True):
            yield cost.told("Fetched through a Loader, an epoch's media is")


def lost_sources(transaction: Transaction, root: Root) -> Iterator[str]:
    """A line about the sources that the version before had, and `root` has not."""
    before = transaction.replaced or transaction.base
    kept = {source.name for source in root.all_sources}
    lost = [s for s in (before.all_sources if before else ()) if s.name not in kept]
    if before and lost:
        named = listed([f"{s.name} ({counted(s.rows, 'record')})" for s in lost])
        line = f"Dropped {counted(len(lost), 'source')} of version {before.version}: {named}."
        advice = f" {option('replace', True)} keeps the sources that it is not given."
        yield line + advice if transaction.mode == "overwrite" else line
