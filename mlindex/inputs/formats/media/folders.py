"""A folder of media as a source: a record for each file."""

import contextlib
import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError, MissingExtraError, MlindexError
from mlindex.inputs.base.input import Input, as_input
from mlindex.inputs.base.kinds import IMAGES, extension
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.options import ReadingOptions
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import MAX_RECORD_BYTES
from mlindex.inputs.formats.media.context import Context, MediaManifest
from mlindex.inputs.formats.media.copying import copying
from mlindex.inputs.formats.media.metadata import Metadata, NoFileFieldError
from mlindex.inputs.formats.media.probing import probe
from mlindex.inputs.formats.media.remarks import Remark, Remarks
from mlindex.inputs.formats.media.sidecars import add_members, caption_of, value_of
from mlindex.inputs.formats.memory import spill_records
from mlindex.inputs.types.shapes import Record
from mlindex.storage import Pool
from mlindex.wording import counted

_FILES_PER_TASK = 256
_FILES_PER_COPY = 4096


class _Found(NamedTuple):
    """What a file and those beside it say. Text is the reason why one of them says nothing."""

    record: Record
    details: Record | str
    probed: Record | str


def survey_folder(
    files: Sequence[Input], context: Context, run: Runner, progress: Callable[[int], None]
) -> Manifest:
    """Records follow the files' order. A file with several rows of metadata gets one for each."""
    options = context.options
    name = str(files[0].location.parent) if files[0].location and len(files) == 1 else None
    name = name or posixpath.commonprefix([str(file.name) for file in files]).rpartition("/")[0]
    faults = Faults(context.scratch if options.on_error == "skip" else None, name)
    manifest = MediaManifest(name, counted(len(files), "media file"), faults=[faults])
    remarks = Remarks()
    step = _FILES_PER_COPY if options.copy_media else _FILES_PER_TASK
    groups = [files[start : start + step] for start in range(0, len(files), step)]
    # Probing a folder of pictures does not fail for the odd sound or video among them.
    of_pictures = any(map(_is_picture, files))
    tasks = (partial(_describe_all, group, options, of_pictures) for group in groups)
    known = set(context.schema.names) if context.schema else None

    def records(metadata: Metadata) -> Iterator[Record]:
        for group, results in zip(groups, run(tasks, holds_gil=options.probe), strict=True):
            for file, found in zip(group, results, strict=True):
                rows = metadata.take(file.location.path) if file.location else []
                if isinstance(found, Fault):
                    faults.add(found)
                    faults.check()
                    continue
                record, probed = _completed(file, found, known, remarks)
                for row in rows or [{}]:
                    yield {**record, **row, **probed, "path": record["path"]}
            progress(sum(file.size for file in group))

    with contextlib.closing(Metadata(manifest, context)) as metadata:
        tables = list(
            dict.fromkeys(f.media.metadata for f in files if f.media and f.media.metadata)
        )
        for table in tables:
            try:
                metadata.add(as_input(table), str(table.location), table.location.parent.path, run)
            except NoFileFieldError as error:
                raise ManifestError(
                    f"{error}. To read it as a manifest, name that file instead of the folder."
                ) from None
        types = options.types or {}
        spill_records(manifest, records(metadata), types, context.scratch, context.piece_bytes)
        if tables and not metadata.described:
            raise ManifestError(f"{tables[0].location} names none of the media files read.")
        manifest.warnings += metadata.remarks()
    remarks.tell(manifest)
    return manifest


def _completed(
    file: Input, found: _Found, known: set[str] | None, remarks: Remarks
) -> tuple[Record, Record]:
    """A file's record and probed fields. On an append, they add none to the `known` fields."""
    assert file.media is not None
    record, details, probed = found
    if isinstance(details, str):
        remarks.add(Remark.BAD_DETAILS, f"{file.media.details}: {details}")
        details = {}
    if isinstance(probed, str):
        remarks.add(Remark.UNPROBED, f"{file.name}: {probed}")
        probed = {}
    if (label := file.media.label) is not None and file.media.metadata is None:
        record["label"] = label
        remarks.labelled(label)
    own = set(record)
    add_members(record, details)
    if known is not None:
        for name in sorted((record.keys() | probed.keys()) - own - known):
            if name not in remarks.new_fields:
                remarks.new_fields.add(name)
                remarks.add(Remark.NEW_FIELD, repr(name))
            record.pop(name, None)
            probed.pop(name, None)
    return record, probed


def _describe_all(
    files: Sequence[Input], options: ReadingOptions, of_pictures: bool
) -> list[_Found | Fault]:
    describe = partial(_describe, options=options, of_pictures=of_pictures)
    if files[0].location is None or files[0].location.on_disk:
        results = list(map(describe, files))
    else:
        with Pool(16) as pool:
            results = list(pool.map(describe, files))
    with copying(options, [(file.name, file.stamp) for file in files]) as shards:
        for number, (file, found) in enumerate(zip(files, results, strict=True)):
            if shards and file.location and isinstance(found, _Found):
                name = f"{number:09}.{file.location.name.rpartition('.')[2]}"
                with file.location.open(file.size) as content:
                    found.record["path"] = str(shards.add(name, name, file.size, content))
    return results


def _describe(file: Input, options: ReadingOptions, of_pictures: bool) -> _Found | Fault:
    assert file.media is not None
    assert file.location is not None
    found = _Found({"path": file.name}, {}, {})
    if caption := file.media.caption:
        data = caption.location.read(MAX_RECORD_BYTES + 1)
        try:
            found.record["caption"] = caption_of(data, options.encoding)
        except ValueError as error:
            return Fault(None, str(error), file=str(caption.location))
    if options.probe:
        with file.location.open(file.size, ahead=64 << 10) as content:
            try:
                found = found._replace(probed=probe(content, extension(file.location.name)))
            except (ValueError, MissingExtraError) as error:
                if of_pictures and not _is_picture(file):
                    found = found._replace(probed=str(error).rstrip("."))
                elif isinstance(error, MlindexError):
                    raise
                else:
                    return Fault(None, str(error), file=file.name)
    if file.media.details is None:
        return found
    data = file.media.details.read(MAX_RECORD_BYTES + 1)
    try:
        value = value_of(data, options.encoding)
    except ValueError as error:
        return found._replace(details=str(error))
    return found._replace(details=value if isinstance(value, dict) else "it is not an object")


def _is_picture(file: Input) -> bool:
    return file.location is not None and extension(file.location.name) in IMAGES
