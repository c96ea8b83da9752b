"""`build_index`."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from mlindex.builder.commit import Mode, Transaction
from mlindex.builder.engines.local import local_engine
from mlindex.builder.engines.ray import ray_engine
from mlindex.builder.partitions import Layout, write_partitions
from mlindex.builder.report import Report
from mlindex.builder.source import Settings, Source, named_sources, switch
from mlindex.builder.source_build import SourceBuild
from mlindex.builder.tasks import Journal
from mlindex.errors import ArgumentError, ManifestError, StorageError, unknown, whole_number
from mlindex.index.index import Index, index_folder
from mlindex.index.node import MAX_FANOUT
from mlindex.index.root import MAX_RUN_ROWS, Root
from mlindex.index.tree_writer import DEFAULT_FANOUT
from mlindex.manifests import Runner
from mlindex.scepter.importing import with_scepter_indexes
from mlindex.storage import Location, Pool, StorageOptions
from mlindex.wording import counted, in_bytes

ENGINES = ("local", "ray")

_PROCESS_BYTES = 16 << 20  # Less input than this is read before processes would have started.


def build_index(
    sources: Any,
    output: str | os.PathLike[str],
    *,
    append: bool = False,
    overwrite: bool = False,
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

    An index that exists is left alone unless `append` or `overwrite` is set, and readers see its
    old version until the new one is whole. `progress` shows bars and a summary on stderr.
    """
    named = named_sources(sources)
    shared = Source(None, storage_options=storage_options, **options).options
    mode = _mode(append, overwrite)
    layout = Layout(
        None if block_rows is None else _within("block_rows", block_rows, 1, MAX_RUN_ROWS),
        None if leaf_rows is None else whole_number("leaf_rows", leaf_rows, 1),
        _within("fanout", fanout, 2, MAX_FANOUT),
    )
    workers = None if workers is None else whole_number("workers", workers, 1)
    if engine not in ENGINES:
        raise unknown("engine", engine, ENGINES)
    if ray_address is not None and engine != "ray":
        raise ArgumentError("--ray-address needs --engine ray.")
    folder = _output_folder(output, storage_options)

    report = Report(shown=switch("progress", progress))
    transaction = Transaction.begin(folder, mode)
    builds = [
        SourceBuild(name, source.inputs, Settings.of(source.options, shared), transaction, report)
        for name, source in with_scepter_indexes(named, shared).items()
    ]
    growing = [build for build in builds if build.inputs]
    if transaction.base is not None and not growing:
        root, outcome = transaction.base, "Nothing to add to"
        lines = [line for build in builds for line in build.summary()]
    else:
        writer = uuid.uuid4().hex
        scratch = folder / f"scratch/{writer}"
        try:
            with _engine(engine, ray_address, workers, growing, scratch) as run:
                journal = Journal(folder, run)
                _write(growing, layout, journal, scratch, report, must_grow=not transaction.base)
            root = transaction.commit([build.finish() for build in growing], writer)
        finally:
            _remove_scratch(scratch)
        _remove(journal.entries)
        outcome = "Appended to" if transaction.base else "Built"
        lines = [line for build in builds for line in build.summary()]
        if journal.reused:
            lines.append(f"Reused {counted(journal.reused, 'finished task')} of an earlier build.")
    report.close(lines, f"{outcome} {folder}: {_contents(root)}.")
    return Index(folder, root)


def _write(
    builds: Sequence[SourceBuild],
    layout: Layout,
    journal: Journal,
    scratch: Location,
    report: Report,
    *,
    must_grow: bool,
) -> None:
    # All sources are read first, so that a fault in the last is found before the long work.
    for number, build in enumerate(builds):
        build.read(journal.run, scratch / str(number), scratch.name)
    partitions = [partition for build in builds for partition in build.divide(journal, scratch)]
    if must_grow and not partitions:
        reasons = "; ".join(f"source {build.name!r}: {build.why_empty()}" for build in builds)
        raise ManifestError(f"There are no records to index ({reasons}).")
    with report.stage("Writing", sum(p.new_rows for p in partitions)) as progress:
        write_partitions(partitions, layout, journal, progress)


def _mode(append: bool, overwrite: bool) -> Mode:
    if switch("append", append) & switch("overwrite", overwrite):
        raise ArgumentError("Pass append or overwrite, not both.")
    return "append" if append else "overwrite" if overwrite else "create"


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


def _engine(
    name: str,
    address: str | None,
    workers: int | None,
    builds: Sequence[SourceBuild],
    scratch: Location,
) -> AbstractContextManager[Runner]:
    places = [scratch, *(one.location for build in builds for one in build.inputs)]
    private = any(place and place.connection.protocol == "memory" for place in places)
    if name == "local":
        large = sum(build.input_bytes for build in builds) >= _PROCESS_BYTES
        return local_engine(workers, processes=large and not private)
    if private:
        raise ArgumentError("Ray's workers cannot see memory://. Use a store or a shared disk.")
    return ray_engine(address, workers, scratch)


def _remove_scratch(scratch: Location) -> None:
    if scratch.on_disk:
        shutil.rmtree(scratch.path, ignore_errors=True)
        return
    with contextlib.suppress(StorageError):
        _remove(file.location for file in scratch.files())


def _remove(files: Iterable[Location]) -> None:
    """Delete working files. A failure must not hide the build's outcome, and gc gets the rest."""
    with Pool(16) as pool, contextlib.suppress(StorageError):
        list(pool.map(Location.delete, files))


def _contents(root: Root) -> str:
    records = counted(sum(source.rows for source in root.sources), "record")
    size = sum(p.stored_bytes for source in root.sources for p in source.partitions)
    sources = counted(len(root.sources), "source")
    return f"version {root.version}, {records} in {sources}, {in_bytes(size)}"
