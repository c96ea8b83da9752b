"""`build_index`."""

import os
from collections.abc import Sequence
from typing import Any

from mlindex.builder import summary
from mlindex.builder.agreement import check_forgotten_splits, check_holdouts, check_trailing_lists
from mlindex.builder.commit import Mode, Transaction
from mlindex.builder.expanding import expanded
from mlindex.builder.plan import SourceBuild
from mlindex.builder.source import Source, named_sources
from mlindex.builder.write import Sizes, write_partitions
from mlindex.engine.report import Report
from mlindex.engine.work import Engine, Work
from mlindex.errors import ArgumentError, ManifestError, whole_number
from mlindex.index.index import Index, index_folder
from mlindex.index.node import MAX_FANOUT
from mlindex.index.root import MAX_RUN_ROWS, Root
from mlindex.index.tree import DEFAULT_FANOUT
from mlindex.stages.options import switch
from mlindex.storage import Location, StorageOptions
from mlindex.wording import counted, in_bytes, option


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
        lines = list(summary.summary_lines(builds))
        report.close(lines, f"Nothing to add to {folder}: {_contents(root)}.")
        return Index(folder, root)

    needs = [one for build in growing for one in build.needs]
    with transaction.writing() as scratch, runner.work(folder, scratch, report, needs) as work:
        _write(growing, sizes, transaction, work)
        made = [source for build in growing for source in build.finish()]
        rebuilt = {name for build in growing if not build.appends for name in build.family}
        root = transaction.commit(
            made, work.writer, dropped=set() if overwrite else rebuilt - {s.name for s in made}
        )
    lines = [*summary.summary_lines(builds), *summary.lost_sources(transaction, root)]
    if report.shown:
        lines += summary.media_lines(folder, made)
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
        if transaction.mode == "replace":
            check_forgotten_splits(build)
    check_holdouts(builds, transaction)
    check_trailing_lists(builds)
    partitions = [partition for build in builds for partition in build.divide()]
    if not partitions and not (transaction.base and transaction.mode == "append"):
        reasons = "; ".join(f"source {one.name!r}: {summary.why_empty(one)}" for one in builds)
        raise ManifestError(f"There are no records to index ({reasons}).")
    _check_names(builds, transaction)
    for message in (message for build in builds for message in summary.warnings(build)):
        work.report.warn(message)
    if sizes == Sizes(None, None, DEFAULT_FANOUT):
        copied = {partition for build in builds for partition in build.copy(work)}
        partitions = [partition for partition in partitions if partition not in copied]
    write_partitions(partitions, sizes, work)


def _check_names(builds: Sequence[SourceBuild], transaction: Transaction) -> None:
    """A source that is named after a field's value must not take another's place."""
    taken = set()
    for build in builds:
        for name in (target.name for target in build.targets):
            if name in taken or (transaction.source(name) and name not in build.family):
                raise ArgumentError(
                    f"Two sources would be called {name!r}. Give the one with "
                    f"{option('source_by')} a name, which then goes before each value."
                )
            taken.add(name)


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
