"""`export_index`: an index's records as one file."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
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
from mlindex.index.root import CURRENT_ROOT, FOLDERS
from mlindex.index.selection import Selection, chosen
from mlindex.maintenance.export_formats import Formulas, write_csv, write_jsonl, write_parquet
from mlindex.scepter.exporting import write_scepter
from mlindex.storage import Location, StorageOptions
from mlindex.wording import counted, option

FORMATS = ("jsonl", "csv", "parquet", "scepter")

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
    escape_formulas: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> Export:
    """Write the records of `index`, as it gives them and in its order, to the file `output`.

    `format` is one of FORMATS, by default the one that `output` ends with. `split` is by default
    `train`, or the one that an `Index` was opened for. Records of several `sources` get
    `__source__`. `progress` is told records as they are done.

    A value that the format cannot hold is an error, and then nothing is written. No value is
    changed, unless `escape_formulas` puts an apostrophe before CSV cells such as `=1+1`.
    """
    target = Location.of(output, storage_options)
    format = _format(format, target)
    if escape_formulas and format != "csv":
        raise ArgumentError(f"{option('escape_formulas')} is for CSV, and this export is {format}.")
    target.check_writable()
    opened = index if isinstance(index, Index) else Index.open(index, storage_options)
    opened = opened if split is None else opened.with_split(split)
    parts = {CURRENT_ROOT, *FOLDERS}.difference(_WORKING_FOLDERS)
    if any(f"{target}/".startswith(f"{opened.folder / part}/") for part in parts):
        raise ArgumentError(f"{target} would be a part of the index. Choose another output.")
    by_name = {source.name: source for source in opened.root.sources}
    names = list(by_name) if sources is None else chosen("source", sources, list(by_name))
    selection = Selection(opened.folder, [by_name[name] for name in names], columns, progress)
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
    if formulas.count and not escape_formulas:
        warn(
            f"{target} has {counted(formulas.count, 'cell')} that a spreadsheet may run as a "
            "formula, as it does text that begins with =, +, - or @. To open the file in one, "
            f"export it with {option('escape_formulas', True)}."
        )
    return Export(selection.rows, build_options, formulas.count)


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
