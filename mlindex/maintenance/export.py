"""`export_index`: an index's records as one file."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from mlindex.errors import (
    ArgumentError,
    IndexExistsError,
    MlindexError,
    StorageError,
    unknown,
    warn,
)
from mlindex.index.index import Index
from mlindex.index.root import CURRENT_ROOT, FOLDERS, TRAIN, SourceMeta
from mlindex.index.selection import Selection, chosen
from mlindex.maintenance.export_formats import Formulas, write_csv, write_jsonl, write_parquet
from mlindex.scepter.exporting import write_scepter
from mlindex.storage import Location, StorageOptions
from mlindex.wording import option

FORMATS = ("jsonl", "csv", "parquet", "scepter")
ALL_SPLITS = "all"

# An export may go to these, which hold no part of any version.
_WORKING_FOLDERS = ("tasks", "scratch", "rejects")


@dataclass(frozen=True)
class Export:
    """What was written. With `build_options`, `build_index` reads the same values from it.

    `formulas` counts a CSV file's cells that a spreadsheet would evaluate unless they are escaped.
    """

    records: int
    build_options: dict[str, Any]
    formulas: int = 0


def export_index(
    index: str | os.PathLike[str] | Index,
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    sources: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    escape_formulas: bool | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> Export:
    """Write the records of `index`, as it gives them and in its order, to the file `output`.

    `format` is one of FORMATS, by default the one that `output` ends with. Records of several
    `sources` get `__source__`. If they are in several splits, `split` must name one, or be "all",
    which adds a column. `progress` is told records as they are done.

    A value that the format cannot hold is an error, and then nothing is written. No value is
    changed, unless `escape_formulas` puts an apostrophe before CSV cells such as `=1+1`. If
    that is None, the first such cell is an error.
    """
    target = Location.of(output, storage_options)
    format = _format(format, target)
    if escape_formulas and format != "csv":
        raise ArgumentError(f"{option('escape_formulas')} is for CSV, and this export is {format}.")
    target.check_writable()
    opened = index if isinstance(index, Index) else Index.open(index, storage_options)
    parts = {CURRENT_ROOT, *FOLDERS}.difference(_WORKING_FOLDERS)
    if any(f"{target}/".startswith(f"{opened.folder / part}/") for part in parts):
        raise ArgumentError(f"{target} would be a part of the index. Choose another output.")
    exported = exported_sources(opened, sources, split)
    split_column = None
    if split == ALL_SPLITS and split not in opened.splits:
        if format == "scepter":
            raise ArgumentError(
                "SCEPTER's files have no splits, so it would train on all. Export one at a time, "
                f"as with {option('split', TRAIN)}."
            )
        exported, split_column = _with_split_column(exported)
        if columns is not None:
            columns = [*([columns] if isinstance(columns, str) else columns), split_column]
    selection = Selection(opened.folder, exported, columns, progress)
    formulas = Formulas(escape=escape_formulas)
    with _whole_file(target, overwrite) as file:
        if format == "jsonl":
            build_options = write_jsonl(selection, file)
        elif format == "csv":
            build_options = write_csv(selection, file, formulas)
        elif format == "parquet":
            build_options = write_parquet(selection, file)
        else:
            build_options = write_scepter(selection, file, target)
    if split_column is not None:
        build_options["split_field"] = split_column
    _warn_of_random_order(exported)
    return Export(selection.rows, build_options, formulas.count)


def exported_sources(
    index: Index, names: Sequence[str] | None, split: str | None
) -> list[SourceMeta]:
    """The sources called `names`, or all, with their partitions of `split`."""
    by_name = {source.name: source for source in index.root.all_sources}
    names = list(by_name) if names is None else chosen("source", names, list(by_name))
    sources = [by_name[name] for name in names]
    if split is None and index.split != TRAIN:
        split = index.split
    if split is None:
        found = {partition.split for source in sources for partition in source.partitions}
        if len(found) > 1:
            splits = [name for name in index.splits if name in found]
            raise ArgumentError(
                f"The records are in the splits {', '.join(splits)}. Pass one, such as "
                f"{option('split', splits[0])}, or {option('split', ALL_SPLITS)} for all of them, "
                "with a column that names each record's split."
            )
    elif split in index.splits:
        by_name = {source.name: source for source in index.root.for_split(split).sources}
        return [by_name[name] for name in names]
    elif split != ALL_SPLITS:
        raise unknown("split", split, [*index.splits, ALL_SPLITS])
    return sources


def _with_split_column(sources: Sequence[SourceMeta]) -> tuple[list[SourceMeta], str]:
    """`sources` with each partition's split as an attribute, and the name of that.

    It is `split` if that is free, since a build then finds the splits again by itself.
    """
    taken = {name for source in sources for name in (*source.schema.names, *source.attributes)}
    column = "split"
    while column in taken:
        column = f"index_{column}"

    def labelled(source: SourceMeta) -> SourceMeta:
        partitions = (
            replace(partition, attributes={**partition.attributes, column: partition.split})
            for partition in source.partitions
        )
        return replace(source, partitions=tuple(partitions))

    return list(map(labelled, sources)), column


def _warn_of_random_order(sources: Sequence[SourceMeta]) -> None:
    shuffled = [
        repr(source.name)
        for source in sources
        if any(source.is_shuffled_by_default(partition.split) for partition in source.partitions)
    ]
    if shuffled:
        warn(
            f"The records of {', '.join(shuffled)} were exported in a random order, as a large "
            "source is shuffled when it is built. For the order of its input, build it with "
            f"{option('shuffle', False)}."
        )


def _format(name: str | None, output: Location) -> str:
    extension = output.name.rpartition(".")[2].lower()
    if extension in ("gz", "zst"):
        raise ArgumentError(f"{output} would not be compressed. Leave out .{extension}.")
    if name is None and extension not in FORMATS:
        raise ArgumentError(f"Say which format {output} is to have: {', '.join(FORMATS)}.")
    if name is not None and name not in FORMATS:
        raise unknown("format", name, FORMATS)
    return name or extension


@contextmanager
def _whole_file(output: Location, overwrite: bool) -> Iterator[BinaryIO]:
    """The output, which appears only once it is whole."""
    if output.on_disk and os.path.exists(output.path) and not os.path.isfile(output.path):
        raise ArgumentError(f"{output} is a folder or a device. Name a file to write.")
    taken = IndexExistsError(
        f"{output} already exists. Pass {option('overwrite', True)} to replace it."
    )
    if not overwrite and output.exists():
        raise taken
    try:
        with output.writer(overwrite=overwrite) as file:
            yield file
    except FileExistsError:
        raise taken from None
    except MlindexError:
        raise
    except OSError as error:  # The system's own, such as that of a full disk, names no file.
        spool = f" It waits for its upload in {tempfile.gettempdir()}, which TMPDIR can change."
        raise StorageError(
            f"Could not write {output}: {error.strerror or error}.{'' if output.on_disk else spool}"
        ) from error
