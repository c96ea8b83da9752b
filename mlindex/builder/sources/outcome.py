"""What a build tells its user about each source: the summary's lines, and the warnings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from mlindex.builder.commit import Transaction
from mlindex.builder.ledger import Ledger
from mlindex.builder.options import flags
from mlindex.builder.source import part_name
from mlindex.builder.sources.building import SourceBuild
from mlindex.builder.sources.summary import counts_line, fields_line
from mlindex.index.root import TRAIN, Root, SourceMeta
from mlindex.stages.key_lists import KeyList
from mlindex.stages.operands import Operand
from mlindex.stages.splits import NULL_SOURCE
from mlindex.storage import Pool
from mlindex.wording import counted, in_bytes, option

_MOST_NAMED = 12
_FILTERS = ("where", "include", "exclude")


def summary_lines(builds: Sequence[SourceBuild]) -> Iterator[str]:
    # A flag that was meant for all sources but follows the last shows in the others' "none".
    any_stages = any(build.options for build in builds)
    for build in builds:
        rows = sum(target.new_rows for target in build.targets)
        head = f"{build.name}: {counted(rows, 'new record' if build.appends else 'record')}"
        if files := sum(one.name is not None for one in build.inputs):
            noun = "stored source" if build.derives else "file"
            head += f" from {counted(files, noun)} ({in_bytes(build.input_bytes)})"
        yield head
        if build.targets and any_stages:
            yield f"  stages: {' '.join(flags(build.options)) or 'none'}"
        yield from (f"  {note}" for note in (*build.notes, *_results(build)))


def _results(build: SourceBuild) -> Iterator[str]:
    if not build.targets:
        return
    partitions = [partition for target in build.targets for partition in target.partitions]
    if build.routing.splitting:
        yield counts_line("split", _rows_by_split(build))
    if "source_by" in build.options:
        yield counts_line("source", Counter({t.name: t.new_rows for t in build.targets}))
    if bucketing := build.routing.bucketing:
        yield f"{counted(len({p.bucket for p in partitions}), 'bucket')} by {bucketing}"
    if build.seed is not None:
        yield f"shuffled with seed {build.seed}"
    yield fields_line(build.targets[0].schema, partitions)


def _rows_by_split(build: SourceBuild) -> Counter[str]:
    counts = Counter({TRAIN: 0})
    for target in build.targets:
        for partition in target.partitions:
            counts[partition.split] += partition.new_rows
    return counts


def why_empty(build: SourceBuild) -> str:
    filters = [option(name) for name in _FILTERS if name in build.options]
    if build.rows_read and filters:
        return f"{' and '.join(filters)} dropped all of its {counted(build.rows_read, 'record')}"
    return "it has no records"


def source_warnings(build: SourceBuild) -> Iterator[str]:
    return (f"Source {build.name!r} {phrase}" for phrase in _phrases(build))


def _phrases(build: SourceBuild) -> Iterator[str]:
    partitions = [partition for target in build.targets for partition in target.partitions]
    if not partitions:
        yield f"is empty: {why_empty(build)}."
        return
    sizes = Counter[str]()
    for partition in partitions:
        sizes[partition.bucket or ""] += partition.new_rows
    if build.routing.bucketing and not build.routing.keeps_buckets:
        yield from build.routing.bucketing.warnings(sizes)
    if unused := [name for name in build.given_buckets if name not in sizes]:
        yield f"has attributes for {unused[0]!r}, but no such bucket."
    for target in build.targets:
        if target.name == part_name(build.name, NULL_SOURCE) and target.new_rows:
            yield (
                f"has {counted(target.new_rows, 'record')} without a value for "
                f"{option('source_by')}, in the source {target.name!r}. {option('where')} can drop "
                "them."
            )
    if (splitting := build.routing.splitting) and build.unsplit:
        yield f"has {counted(build.unsplit, 'record')} without {splitting.field}, all in {TRAIN!r}."
    if splitting and not build.appends and not build.routing.keeps_splits:
        rows = _rows_by_split(build)
        if not rows[TRAIN]:
            yield (
                f"has no record in {TRAIN!r}, the split that samplers read by default. Its splits "
                f"are {', '.join(repr(name) for name in rows if rows[name])}."
            )
        for name in (name for name, _ in splitting.shares if not rows[name]):
            yield f"has no record in {name!r}: its keys are too few for that share."


def index_warnings(builds: Sequence[SourceBuild], transaction: Transaction) -> Iterator[str]:
    """What the sources that are built afresh do not share with those of the version before."""
    before = transaction.replaced or transaction.base
    fresh = [build for build in builds if not build.appends]
    if before is None or not fresh:
        return
    sources = [source for source in before.all_sources if source.ledger]
    with Pool(16) as pool:
        ledgers = list(pool.map(partial(Ledger.read_if_whole, transaction.folder), sources))
    for build in fresh:
        for source, ledger in zip(sources, ledgers, strict=True):
            if ledger is None:
                continue
            if build.name in (source.name, ledger.name):
                phrase = _lost_removals(build, ledger)
            else:
                phrase = _leak(build, source, ledger) if transaction.base else None
            if phrase:
                yield f"Source {build.name!r} {phrase}"
                break


def _lost_removals(build: SourceBuild, old: Ledger) -> str | None:
    removals = [
        line
        for _, options in old.updates
        for name in _FILTERS
        if name in options and not _filters_alike(build.options.get(name, ()), options[name])
        for line in flags({name: options[name]})
    ]
    if not removals or build.derives:
        return None
    return (
        f"was built afresh, without the removals of its updates ({' '.join(removals):.300}). If "
        "its inputs still have those records, they are back: remove them again."
    )


def _filters_alike(new: Sequence[Any], old: Sequence[Any]) -> bool:
    """Whether the build filters by every field that an update did."""

    def fields(filters: Sequence[Any]) -> set[Operand]:
        return {one.field if isinstance(one, KeyList) else one.operand for one in filters}

    return fields(old) <= fields(new)


def _leak(build: SourceBuild, other: SourceMeta, ledger: Ledger) -> str | None:
    theirs = ledger.stored_splitting(other.schema)
    if build.routing.splitting or theirs is None or theirs.key is None:
        return None
    if theirs.within(build.targets[0].schema).key is None:
        return None
    shares = option("holdout", dict(theirs.shares))
    return (
        f"is all in {TRAIN!r}, but {other.name!r} holds out by {theirs.key}, which it also has. If "
        f"they share keys, held-out ones will be trained on: build it with {shares} and "
        f"{option('holdout_key', str(theirs.key))}."
    )


def lost_sources(transaction: Transaction, root: Root) -> Iterator[str]:
    """A line about the sources that the version before had, and `root` has not."""
    before = transaction.replaced or transaction.base
    kept = {source.name for source in root.all_sources}
    lost = [s for s in (before.all_sources if before else ()) if s.name not in kept]
    if before and lost:
        named = [f"{s.name} ({counted(s.rows, 'record')})" for s in lost[:_MOST_NAMED]]
        named += [f"and {len(lost) - _MOST_NAMED:,} more"] * (len(lost) > _MOST_NAMED)
        line = f"Dropped {counted(len(lost), 'source')} of version {before.version}: "
        advice = f" {option('replace', True)} keeps the sources that it is not given."
        yield f"{line}{', '.join(named)}.{advice * (transaction.mode == 'overwrite')}"
