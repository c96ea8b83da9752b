"""A folder of media as a source: a record for each file."""

import json
import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from mlindex.errors import ManifestError, MissingExtraError, MlindexError
from mlindex.manifests.inputs import IMAGES, Input, extension
from mlindex.manifests.manifest import Manifest
from mlindex.manifests.options import ReadingOptions
from mlindex.manifests.readers.memory import spill_records
from mlindex.manifests.rejects import Fault, Faults
from mlindex.manifests.tasks import Runner, Scan
from mlindex.manifests.text import MAX_RECORD_BYTES, TOO_LONG, Text
from mlindex.manifests.types.shapes import Record
from mlindex.storage import Location, Pool
from mlindex.wording import counted

_FILES_PER_TASK = 256
_FILE_FIELDS = ("file_name", "filename", "file", "path", "image", "audio", "video")


def survey_media(
    files: Sequence[Input],
    options: ReadingOptions,
    *,
    run: Runner,
    scan_metadata: Callable[[Input], Scan],
    scratch: Location,
    faults: Faults,
    piece_bytes: int,
    progress: Callable[[int], None],
) -> Manifest:
    """Records follow the files' order. A file with several rows of metadata gets one for each."""
    name = str(files[0].location.parent) if files[0].location and len(files) == 1 else None
    name = name or posixpath.commonprefix([str(file.name) for file in files]).rpartition("/")[0]
    manifest = Manifest(name, counted(len(files), "media file"), faults=[faults])
    faults.file = name
    tables = dict.fromkeys(f.media.metadata for f in files if f.media and f.media.metadata)
    metadata = dict[str, list[Record]]()
    for table in tables:
        scan = scan_metadata(table)
        manifest.notes += scan.notes
        for path, row in _metadata_rows(table, scan):
            metadata.setdefault(path, []).append(row)
    groups = [files[i : i + _FILES_PER_TASK] for i in range(0, len(files), _FILES_PER_TASK)]

    def records() -> Iterator[Record]:
        lacking = 0
        tasks = (partial(_describe_all, group, options) for group in groups)
        for group, results in zip(groups, run(tasks, holds_gil=options.probe), strict=True):
            for file, found in zip(group, results, strict=True):
                rows = metadata.pop(file.location.path, None) if file.location else None
                if isinstance(found, Fault):
                    faults.add(found)
                    faults.check()
                    continue
                lacking += rows is None
                for row in rows or [{}]:
                    probed = {k: found[k] for k in ("width", "height") if found.get(k)}
                    yield {**found, **row, **probed, "path": found["path"]}
            progress(sum(file.size for file in group))
        if tables and lacking:
            manifest.notes.append(f"no metadata for {counted(lacking, 'file')}")
        if metadata:
            manifest.notes.append(
                f"the metadata names {counted(len(metadata), 'file')} not among those read, "
                f"such as {next(iter(metadata))}"
            )
        if tables and lacking == len(files):
            raise ManifestError(f"{next(iter(tables)).name} names none of the media files read.")

    spill_records(manifest, records(), options.types or {}, scratch, piece_bytes)
    return manifest


def _metadata_rows(table: Input, scan: Scan) -> Iterator[tuple[str, Record]]:
    key = next((name for name in _FILE_FIELDS if name in scan.schema.names), None)
    if key is None or table.location is None:
        raise ManifestError(
            f"{table.name} needs a field called file_name, with each file's path from its folder. "
            f"Its fields are {', '.join(scan.schema.names)}. To read it as a manifest, name that "
            "file instead of the folder."
        )
    encoded = [field.name for field in scan.schema if field.type == pa.json_()]
    for piece in scan.pieces:
        for batch in piece.read():
            for row in batch.to_pylist():
                row.update({name: json.loads(row[name] or "null") for name in encoded})
                relative = str(row.pop(key)).replace("\\", "/")
                yield posixpath.join(table.location.parent.path, posixpath.normpath(relative)), row


def _describe_all(files: Sequence[Input], options: ReadingOptions) -> list[Record | Fault]:
    describe = partial(_describe, options=options)
    if files[0].location is None or files[0].location.on_disk:
        return list(map(describe, files))
    with Pool(16) as pool:
        return list(pool.map(describe, files))


def _describe(file: Input, options: ReadingOptions) -> Record | Fault:
    assert file.media is not None
    assert file.location is not None
    record: dict[str, Any] = {"path": file.name}
    if caption := file.media.caption:
        data = caption.read(MAX_RECORD_BYTES + 1)
        text = Text.detect(caption, len(data), data, options.encoding)
        if len(data) > MAX_RECORD_BYTES:
            return Fault(None, TOO_LONG, file=str(caption))
        try:
            record["caption"] = data.decode(text.encoding).removeprefix("\ufeff").rstrip("\r\n")
        except UnicodeDecodeError:
            return Fault(None, text.undecodable, file=str(caption))
    if file.media.label is not None and file.media.metadata is None:
        record["label"] = file.media.label
    if options.probe and extension(file.location.name) in IMAGES:
        try:
            record["width"], record["height"] = _image_size(file.location, file.size)
        except MlindexError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            reason = f"its size cannot be read from its header ({type(error).__name__})"
            return Fault(None, reason, file=file.name)
    return record


def _image_size(location: Location, size: int) -> tuple[int, int]:
    try:
        from PIL import Image
    except ImportError:
        raise MissingExtraError.of("--probe", "pillow", "images") from None
    with Text(location, size).open(ahead=32 << 10) as stream, Image.open(stream) as image:
        return image.size
