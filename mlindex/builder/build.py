"""`build_index`: the checks among its sources, and what it tells its user about each."""

import contextlib
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from mlindex.builder.commit import Mode, Transaction
from mlindex.builder.ledger import Ledger, read_ledgers
from mlindex.builder.plan import SourceBuild
from mlindex.builder.source import LastSource, Source, expanded, named_sources
from mlindex.builder.write import PartitionDraft, Sizes, write_partitions
from mlindex.engine.report import Report
from mlindex.engine.work import Engine, Work
from mlindex.errors import ArgumentError, ManifestError, StorageError, whole_number
from mlindex.index.index import Index, index_folder
from mlindex.index.node import MAX_FANOUT
from mlindex.index.root import MAX_RUN_ROWS, TRAIN, Root, SourceMeta
from mlindex.index.tree import DEFAULT_FANOUT
from mlindex.stages.bucket import Bucket
from mlindex.stages.holdout import Holdout, HoldoutRule
from mlindex.stages.key_lists import Exclude
from mlindex.stages.options import switch
from mlindex.stages.source_by import SourceBy
from mlindex.storage import Location, StorageOptions
from mlindex.stream.media_cost import Drawn, media_cost
from mlindex.wording import counted, in_bytes, listed, option


def build_index(
    sources: Any,
    output: str | os.PathLike[str],
    *,
    append: bool = False,
    overwrite: bool = False,
    replace: bool = False,
    workers: int | None = None,
    engine: str = "local",
    ray_address: str | None = None,
    storage_options: StorageOptions | None = None,
    block_rows: int | None = None,
    leaf_rows: int | None = None,
    fanout: int = DEFAULT_FANOUT,
    progress: bool = False,
    **options: Any,
) -> Index:
    """Index `sources` at the path or URL `output`, and return the new version.

    `sources` is one source, which is called "default", or a mapping of names to sources. Each is a
    `Source`, or just its inputs. `options` are those of `Source`, and apply to every source.

    An index that exists is left alone unless `append` adds to it, `replace` builds these sources
    again and keeps the others, or `overwrite` keeps none. Readers see its old version until the
    new one is whole. `progress` shows bars and a summary on stderr.
    """
    named = named_sources(sources)
    shared = Source(None, storage_options=storage_options, **options)
    mode = _mode({"append": append, "overwrite": overwrite, "replace": replace})
    sizes = Sizes(
        None if block_rows is None else _within("block_rows", block_rows, 1, MAX_RUN_ROWS),
        None if leaf_rows is None else whole_number("leaf_rows", leaf_rows, 1),
        _within("fanout", fanout, 2, MAX_FANOUT),
    )
    runner = Engine.of(engine, workers, ray_address)
    folder = _output_folder(output, storage_options)

    report = Report(shown=switch("progress", progress))
    transaction = Transaction.begin(folder, mode)
    builds = [SourceBuild(given, transaction) for given in expanded(named, shared)]
    growing = [build for build in builds if build.inputs]
    if transaction.base is not None and not growing:
        root = transaction.base
        report.close(list(_summary(builds)), f"Nothing to add to {folder}: {_contents(root)}.")
        return Index(folder, root)

    needs = [one for build in growing for one in build.needs]
    with transaction.writing() as scratch, runner.work(folder, scratch, report, needs) as work:
        _write(growing, sizes, transaction, work)
        made = [source for build in growing for source in build.finish()]
        rebuilt = {name for build in growing if not build.history for name in build.family}
        root = transaction.commit(
            made, work.writer, dropped=set() if overwrite else rebuilt - {s.name for s in made}
        )
    lines = [*_summary(builds), *_lost_sources(transaction, root)]
    if report.shown:
        lines += _media_lines(folder, made)
    if work.journal.reused:
        lines.append(f"Reused {counted(work.journal.reused, 'finished task')} of an earlier build.")
    verb = "Built" if not transaction.base else "Appended to" if append else "Replaced sources of"
    report.close(lines, f"{verb} {folder}: {_contents(root)}.")
    return Index(folder, root)


def _write(
    builds: Sequence[SourceBuild], sizes: Sizes, transaction: Transaction, work: Work
) -> None:
    # All sources are read first, so that a fault in the last is found before the long work.
    total_bytes = sum(build.input_bytes for build in builds)
    for build in builds:
        build.read(work, total_bytes)
    _check_holdouts(builds, transaction)
    _check_trailing_lists(builds)
    partitions = [partition for build in builds for partition in build.divide()]
    if not partitions and not (transaction.base and transaction.mode == "append"):
        reasons = "; ".join(f"source {one.name!r}: {_why_empty(one)}" for one in builds)
        raise ManifestError(f"There are no records to index ({reasons}).")
    _check_names(builds, transaction)
    for message in (message for build in builds for message in _warnings(build)):
        work.report.warn(message)
    if sizes == Sizes(None, None, DEFAULT_FANOUT):
        copied = {partition for build in builds for partition in build.copy(work)}
        partitions = [partition for partition in partitions if partition not in copied]
    write_partitions(partitions, sizes, work)


def _check_names(builds: Sequence[SourceBuild], transaction: Transaction) -> None:
    """A source that is named after a field's value must not take another's place."""
    taken = set()
    for build in builds:
        for name in (target.ledger.source.name for target in build.targets):
            if name in taken or (transaction.source(name) and name not in build.family):
                raise ArgumentError(
                    f"Two sources would be called {name!r}. Give the one with "
                    f"{option('source_by')} a name, which then goes before each value."
                )
            taken.add(name)


class _Splitting(NamedTuple):
    """A source's fields and holdouts. It `is_new` if this build decides how it is split."""

    name: str
    fields: pa.Schema
    holdout: Holdout
    is_new: bool
    is_stored: bool = False


def _check_holdouts(builds: Sequence[SourceBuild], transaction: Transaction) -> None:
    """Sources that have a holdout's key must have that holdout, unless they are exempt."""
    every = []
    for build in builds:
        holdout = build.stages[Holdout]
        is_new = not build.history and (not build.derived or holdout.rules != holdout.done)
        every.append(_Splitting(build.name, build.fields, holdout, is_new))
    if not any(one.is_new for one in every):
        return
    built = {name for build in builds for name in build.family}
    kept = transaction.base.all_sources if transaction.base else ()
    sources = [source for source in kept if source.name not in built and source.rows]
    every += map(_stored_splitting, read_ledgers(transaction.folder, sources, needed=False))
    holders = {(r.key, r.shares, one.is_new): (one, r) for one in every for r in one.holdout.rules}
    for (key, shares, _), (holder, rule) in holders.items():
        for other in every:
            is_concerned = key and key.is_in(other.fields) and (holder.is_new or other.is_new)
            agrees = any((own.key, own.shares) == (key, shares) for own in other.holdout.rules)
            if is_concerned and not agrees and other.holdout.shares != ():
                raise _leak(holder, rule, other, transaction)


def _stored_splitting(ledger: Ledger) -> _Splitting:
    """A key that is no longer stored still decided the source's splits."""
    source, holdout = ledger.source, ledger.stages[Holdout]
    lost = [one for one in ledger.schema if one.name not in source.schema.names]
    rules = (HoldoutRule(ledger.today(one.key) or one.key, one.shares) for one in holdout.rules)
    fields, holdout = pa.schema([*source.schema, *lost]), Holdout(holdout.shares, rules=(*rules,))
    return _Splitting(source.name, fields, holdout, is_new=False, is_stored=True)


def _leak(
    holder: _Splitting, rule: HoldoutRule, other: _Splitting, transaction: Transaction
) -> ArgumentError:
    how = "Flags before the first --source, and keywords of build_index, apply to every source."
    if other.is_stored:
        index = shlex.quote(str(transaction.folder))
        command = f"mlindex build {index} -o {index} --replace --select {shlex.quote(other.name)}"
        how = f"As it is stored, first run `{command}` with those flags."
    return ArgumentError(
        f"Source {holder.name!r} holds out by {rule.key}, which {other.name!r} also has, so keys "
        f"that one holds out could be trained on in the other. Give {other.name!r} {rule} too, or "
        f"if they share no keys, {option('holdout', 'none')}. {how}"
    )


def _check_trailing_lists(builds: Sequence[SourceBuild]) -> None:
    """An --exclude at the end of a command applies to the last source, but may be meant for all."""
    for last in (build for build in builds if isinstance(build.given.source, LastSource)):
        for operand in (one.operand for one in last.given.source.stages[Exclude].items):
            for other in (one for one in builds if one.given.source is not last.given.source):
                own = {one.operand for one in other.stages[Exclude].items}
                if operand.is_in(other.fields) and operand not in own:
                    raise ArgumentError(
                        f"The --exclude after the last --source would clean {last.name!r} alone, "
                        f"but {other.name!r} has {operand} too. To clean all sources, put it "
                        f"before the first --source. To clean only {last.name!r}, put that source "
                        f"and its --exclude before {other.name!r}."
                    )


def _mode(switches: dict[Mode, bool]) -> Mode:
    chosen = [name for name, value in switches.items() if switch(name, value)]
    if len(chosen) > 1:
        raise ArgumentError(f"Pass {chosen[0]} or {chosen[1]}, not both.")
    return chosen[0] if chosen else "create"


def _within(name: str, value: Any, least: int, most: int) -> int:
    number = whole_number(name, value, least)
    if number > most:
        raise ArgumentError(f"{name} must be at most {most:,}, not {number:,}.")
    return number


def _output_folder(output: str | os.PathLike[str], options: StorageOptions | None) -> Location:
    folder = index_folder(Location.of(output, options))
    folder.check_writable()
    if folder.on_disk and os.path.isfile(folder.path):
        raise ArgumentError(f"{folder} is a file, but an index is a folder. Choose another output.")
    return folder


def _contents(root: Root) -> str:
    records = counted(sum(root.splits.values()), "record")
    size = sum(p.stored_bytes for source in root.all_sources for p in source.partitions)
    sources = counted(len(root.all_sources), "source")
    return f"version {root.version}, {records} in {sources}, {in_bytes(size)}"


def _summary(builds: Sequence[SourceBuild]) -> Iterator[str]:
    # A flag that was meant for all sources but follows the last shows in the others' "none".
    any_stages = any(build.stages.lines() for build in builds)
    for build in builds:
        rows = sum(target.new_rows for target in build.targets)
        head = f"{build.name}: {counted(rows, 'new record' if build.history else 'record')}"
        if files := sum(one.name is not None for one in build.inputs):
            noun = "stored source" if build.derived else "file"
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
        yield _counts("source", Counter({t.ledger.source.name: t.new_rows for t in build.targets}))
    if bucket := build.stages.get(Bucket):
        yield f"{counted(len({p.bucket for p in partitions}), 'bucket')} by {bucket.bucketing}"
    yield _fields(build.targets[0].ledger.source.schema, partitions)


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


def _why_empty(build: SourceBuild) -> str:
    filters = [option(stage.name) for stage in build.stages if stage.removes]
    if build.rows_read:
        dropped_by = " and ".join(filters) or "its stages"
        return f"{dropped_by} dropped all of its {counted(build.rows_read, 'record')}"
    return "it has no records"


def _warnings(build: SourceBuild) -> Iterator[str]:
    buckets = {partition.bucket for target in build.targets for partition in target.partitions}
    if not buckets:
        yield f"Source {build.name!r} is empty: {_why_empty(build)}."
    elif unused := [name for name in build.given.bucket_attributes if name not in buckets]:
        yield f"Source {build.name!r} has attributes for {unused[0]!r}, but no such bucket."


def _media_lines(folder: Location, sources: Sequence[SourceMeta]) -> Iterator[str]:
    """What an epoch over these sources' training records will cost, if their media is remote."""
    drawn = [Drawn(s, p, p.rows) for s in sources for p in s.partitions if p.split == TRAIN]
    with contextlib.suppress(StorageError):  # The build is committed, whatever a read does now.
        if cost := media_cost(folder, drawn, shuffle=True):
            yield cost.told("Fetched through a Loader, an epoch's media is")


def _lost_sources(transaction: Transaction, root: Root) -> Iterator[str]:
    """A line about the sources that the version before had, and `root` has not."""
    before = transaction.replaced or transaction.base
    kept = {source.name for source in root.all_sources}
    lost = [s for s in (before.all_sources if before else ()) if s.name not in kept]
    if before and lost:
        named = listed([f"{s.name} ({counted(s.rows, 'record')})" for s in lost])
        line = f"Dropped {counted(len(lost), 'source')} of version {before.version}: {named}."
        advice = f" {option('replace', True)} keeps the sources that it is not given."
        yield line + advice if transaction.mode == "overwrite" else line
