"""Loose media files as a source. `listing` has already grouped them into records."""

import contextlib
import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError
from mlindex.inputs.base.input import Input, as_input
from mlindex.inputs.base.kinds import MEDIA, extension
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.base.text import MAX_RECORD_BYTES
from mlindex.inputs.formats.media.context import MediaContext
from mlindex.inputs.formats.media.grouping import SIDECARS, File, FileGroup
from mlindex.inputs.formats.media.metadata import Metadata
from mlindex.inputs.formats.media.records import BadFileError, FileData, records_of
from mlindex.inputs.formats.memory import spill_records
from mlindex.inputs.types.shapes import Record
from mlindex.storage import FileInfo, Pool
from mlindex.wording import counted

_FILES_PER_TASK = 256


def survey_folder(
    files: Sequence[Input], context: MediaContext, run: Runner, progress: Callable[[int], None]
) -> Manifest:
    """Records follow the files' order. A file with several rows of metadata gets one for each."""
    options = context.options
    name = posixpath.commonprefix([str(file.name) for file in files]).rpartition("/")[0]
    faults = context.faults(name)
    manifest = Manifest(name, counted(len(files), "media file"), faults=[faults], path_field="path")
    starts = range(0, len(files), _FILES_PER_TASK)
    batches = [files[start : start + _FILES_PER_TASK] for start in starts]
    tasks = (partial(_read_all, batch, options) for batch in batches)

    def records(metadata: Metadata) -> Iterator[Record]:
        for batch, groups in zip(batches, run(tasks, holds_gil=options.probe), strict=True):
            for group in groups:
                try:
                    yield from records_of(group, metadata, options.encoding)
                except BadFileError as error:
                    faults.add(error.fault())
                    faults.check()
            progress(sum(file.size for file in batch))

    with contextlib.closing(Metadata(manifest, context)) as metadata:
        for table in dict.fromkeys(file.media.metadata for file in files if file.media):
            if table is not None:
                metadata.add(as_input(table), str(table.location), str(table.location.parent), run)
        found = records(metadata)
        if options.earlier_rules and context.schema:
            found = _only_known(found, {"caption", "label", *context.schema.names}, manifest)
        spill_records(manifest, found, options.types or {}, context.scratch, context.piece_bytes)
        metadata.finish()
    return manifest


def _only_known(records: Iterator[Record], known: set[str], manifest: Manifest) -> Iterator[Record]:
    """An earlier release may have read fewer fields from the same kind of folder."""
    unknown = set[str]()
    for record in records:
        unknown |= record.keys() - known
        yield {name: value for name, value in record.items() if name in known}
    if unknown:
        count, example = counted(len(unknown), "field"), min(unknown)
        manifest.warnings.append(f"left out {count} that the source lacks, such as {example!r}")


def _read_all(files: Sequence[Input], options: InputOptions) -> list[FileGroup]:
    read = partial(_read, options=options)
    if files[0].location is None or files[0].location.on_disk:
        return list(map(read, files))
    with Pool(16) as pool:
        return list(pool.map(read, files))


def _read(file: Input, options: InputOptions) -> FileGroup:
    assert file.media is not None
    assert file.location is not None
    path = str(file.location)
    if file.location.identity != path:
        raise ManifestError(f"{path} is chosen by its URL's query. List such URLs in a manifest.")
    part = FileData(path)
    if options.probe and extension(path) in MEDIA:
        with file.location.open(file.size, ahead=64 << 10) as content:
            part = part.with_probe(content, extension(path))
    main = File(path, file.media.suffix, part)
    others = [_other(suffix, info) for suffix, info in file.media.parts]
    return FileGroup(path, main, [main, *others], file.media.label)


def _other(suffix: str, file: FileInfo) -> File:
    is_read = suffix.rpartition(".")[2] in SIDECARS and file.size <= MAX_RECORD_BYTES
    path = str(file.location)
    return File(path, suffix, FileData(path, file.location.read() if is_read else None))
