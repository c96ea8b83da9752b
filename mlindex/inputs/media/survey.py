"""Surveying loose media files, and tars and zips, whose records' paths are ranges of them."""

import contextlib
import itertools
import marshal
import posixpath
import sqlite3
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError, StorageError
from mlindex.inputs.base.input import (
    MEDIA,
    METADATA,
    SIDECARS,
    Input,
    Media,
    as_input,
    extension,
    is_hidden,
    is_medium,
    relative,
)
from mlindex.inputs.base.manifest import Manifest, ScanSetting
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.base.rejects import Fault
from mlindex.inputs.base.text import MAX_RECORD_BYTES
from mlindex.inputs.formats import MANIFESTS, TABLES
from mlindex.inputs.formats.memory import spill_records
from mlindex.inputs.media.archives import (
    IN_MEMORY_BYTES,
    DamageError,
    Member,
    members_of,
    name_as_text,
)
from mlindex.inputs.media.grouping import File, FileGroup, FileGrouper, LeftOut
from mlindex.inputs.media.records import FileData, Metadata, records_of
from mlindex.inputs.media.shards import Shards, check_address, needs_copy, writing_shards
from mlindex.inputs.types.shapes import Record
from mlindex.storage import FileInfo, Location, Pool
from mlindex.storage.web_records import is_on_the_web
from mlindex.wording import counted, listed, option

# Worker processes take a second or more to start, in which one thread indexes a gigabyte of
# pictures. So they are asked for only if there is this much to do.
_LONG_BYTES, _LONG_SECONDS = 2 << 30, 4.0

_FILES_PER_TASK = 256

_MOST_LINKS = 8  # In a chain.


def group_files(
    files: Sequence[FileInfo], root: Location, options: InputOptions
) -> tuple[list[Input], LeftOut]:
    """An input for each record's medium among loose files, and the files that are in no record."""
    with contextlib.closing(FileGrouper(str(root), options, is_folder=True)) as grouper:
        grouper.add(
            (name_as_text(relative(file, root)), number)
            for number, file in enumerate(files)
            if file.location.name not in METADATA
        )
        inputs = _loose_inputs(grouper, files, root, options)
        return sorted(inputs, key=lambda one: str(one.name)), grouper.left_out


def _loose_inputs(
    grouper: FileGrouper, files: Sequence[FileInfo], root: Location, options: InputOptions
) -> Iterator[Input]:
    tables = defaultdict[str, tuple[FileInfo, ...]](tuple)
    for file in reversed(files):
        if file.location.name in METADATA:
            tables[file.location.parent.path] += (file,)
    for _, main, group, label in grouper.groups(files.__getitem__):
        assert main is not None
        file = main.payload
        parts = [(other.suffix, other.payload) for other in group if other is not main]
        if options.earlier_rules:
            parts = [part for part in parts if part[0] in ("txt", f"{main.suffix}.txt", "json")]
        above = path = file.location.path
        while tables and above not in tables and len(above) > len(root.path):
            above = above.rpartition("/")[0]
        by_path = {info.location.path: info for _, info in parts}
        caption = by_path.get(f"{path.rpartition('.')[0]}.txt") or by_path.get(f"{path}.txt")
        yield as_input(
            file, Media(main.suffix, tuple(parts), label, caption, tables.get(above, ()))
        )


def survey_media(
    files: Sequence[Input], setting: ScanSetting, run: Runner, progress: Callable[[int], None]
) -> list[Manifest]:
    """The records of media files and archives, in their order. Each archive has a manifest."""
    manifests, left_out, concerned = list[Manifest](), LeftOut(), list[Manifest]()
    for is_loose, group in itertools.groupby(files, key=lambda one: one.media is not None):
        inputs = list(group)
        if is_loose:
            manifests.append(_survey_folder(inputs, setting, run, progress))
            continue
        for archive, (manifest, more) in zip(inputs, _surveys(inputs, setting, run), strict=True):
            manifests.append(manifest)
            if more.suffixes:
                left_out.update(more)
                concerned.append(manifest)
            progress(archive.size)
    for manifest in manifests:
        manifest.used = ("fields", "media", "probe")  # The first names a metadata file's columns.
    for manifest in concerned:  # The scan says it once for all of them.
        is_asked_for = setting.options.media is not None and manifest.pieces
        (manifest.notes if is_asked_for else manifest.warnings).append(str(left_out))
    return manifests


def _surveys(
    archives: Sequence[Input], setting: ScanSetting, run: Runner
) -> Iterator[tuple[Manifest, LeftOut]]:
    tasks = [partial(_survey_archive, archive, setting) for archive in archives]
    size = sum(archive.size for archive in archives)
    if size >= _LONG_BYTES:
        yield from run(tasks, holds_gil=True)
        return
    # The time depends on how small the members are, which the first archive shows.
    began, first = time.monotonic(), archives[0].size
    yield from run(tasks[:1])
    left = (time.monotonic() - began) * (size - first) / max(first, 1)
    yield from run(tasks[1:], holds_gil=left > _LONG_SECONDS)


def _survey_folder(
    files: Sequence[Input], setting: ScanSetting, run: Runner, progress: Callable[[int], None]
) -> Manifest:
    """Records follow the files' order. A file with several rows of metadata gets one for each."""
    options = setting.options
    name = posixpath.commonprefix([str(file.name) for file in files]).rpartition("/")[0]
    faults = setting.faults(name)
    manifest = Manifest(name, counted(len(files), "media file"), faults=[faults], path_field="path")
    starts = range(0, len(files), _FILES_PER_TASK)
    batches = [files[start : start + _FILES_PER_TASK] for start in starts]
    tasks = (partial(_read_all, batch, options) for batch in batches)

    def groups() -> Iterator[FileGroup]:
        for batch, found in zip(batches, run(tasks, holds_gil=options.probe), strict=True):
            yield from found
            progress(sum(file.size for file in batch))

    media = [file.media for file in files if file.media]
    kinds = {one.suffix.rpartition(".")[2] for one in media}
    with contextlib.closing(Metadata(manifest, setting)) as metadata:
        for table in dict.fromkeys(table for one in media for table in one.metadata):
            metadata.add(as_input(table), str(table.location), str(table.location.parent), run)
        metadata.check(kinds)
        records = records_of(groups(), metadata, faults, options.encoding)
        if options.earlier_rules and setting.schema:
            records = _only_known(records, {"caption", "label", *setting.schema.names}, manifest)
        spill_records(manifest, records, setting)
        metadata.finish(kinds)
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


def _survey_archive(archive: Input, setting: ScanSetting) -> tuple[Manifest, LeftOut]:
    """An archive's records, in the order of their first members. A damaged one gives none."""
    assert archive.location is not None
    options, name = setting.options, str(archive.location)
    faults = setting.faults(name)
    manifest = Manifest(name, "an archive", faults=[faults], path_field="key")
    try:
        with (
            contextlib.closing(FileGrouper(name, options, is_folder=False)) as grouper,
            contextlib.closing(Metadata(manifest, setting)) as metadata,
        ):
            reader = _ArchiveReader(archive.location, archive.size, setting, metadata)
            with writing_shards(setting.scratch, (archive.name, archive.stamp)) as shards:
                grouper.add(reader.parts(shards))
            kinds = grouper.media_kinds or _check_without_media(grouper, manifest, options)
            metadata.check(kinds)
            groups = grouper.groups(partial(_loaded, grouper))
            records = records_of(groups, metadata, faults, options.encoding, name)
            if not options.earlier_rules:
                short = archive.location.name
                records = (one | {"archive": one.get("archive", short)} for one in records)
            spill_records(manifest, records, setting)
            metadata.finish(kinds)
    except DamageError as error:
        faults.reject(Fault(None, f"the archive is damaged or cut off: {error}"))
        faults.flush()
        return Manifest(name, "an archive", faults=[faults], damaged=[archive.name]), LeftOut()
    except sqlite3.Error as error:
        raise StorageError(
            f"Could not list the members of {name} in a temporary file ({error}). Set TMPDIR to a "
            "folder with more room."
        ) from error
    return manifest, grouper.left_out


class _ArchiveReader:
    """Reads each member once: to probe it, to copy it, or for the fields that it gives."""

    def __init__(
        self, location: Location, size: int, setting: ScanSetting, metadata: Metadata
    ) -> None:
        self._location, self._size, self._name = location, size, str(location)
        self._setting, self._options, self._metadata = setting, setting.options, metadata
        # The stage that copies could not sign its requests, and a web site may allow it only few.
        self._unpacks_all = bool(location.query) or is_on_the_web(location)
        if self._options.copy_media is None:
            check_address(location)

    def parts(self, shards: Shards) -> Iterator[tuple[str, bytes]]:
        """Each member's name, and its FileData or the target of its link, in marshal's format."""
        for member in members_of(self._location, self._size, self._options, self._is_wanted):
            name = member.name
            if is_hidden(name) or (name.startswith("__") and name.split("/")[0].endswith("__")):
                continue
            if member.content and name.rpartition("/")[2] in METADATA:
                self._add_table(name, member.content)
            else:
                yield name, marshal.dumps(member.link or tuple(self._part(member, shards)))

    def _is_wanted(self, name: str) -> bool:
        options = self._options
        is_unpacked = options.copy_media is not None and self._unpacks_all
        return options.probe or is_unpacked or name.endswith(METADATA)

    def _part(self, member: Member, shards: Shards) -> FileData:
        name, size, content, place, problem, _ = member
        kind, options = name.rpartition(".")[2].lower(), self._options
        if content is None:
            return FileData(None, problem=problem)
        data = content.read() if kind in SIDECARS and size <= IN_MEMORY_BYTES else None
        if options.copy_media and (place is None or self._unpacks_all):
            content.seek(0)
            place = shards.add(name, size, iter(partial(content.read, 1 << 20), b""))
        elif place is None and is_medium(name, options.media):  # Now, and not at the archive's end.
            raise needs_copy(f"In {self._name}, {name} is compressed or sparse")
        part = FileData(place and str(place), data)
        is_probed = options.probe and kind in MEDIA and is_medium(name, options.media)
        return part.with_probe(content, kind) if is_probed else part

    def _add_table(self, name: str, content: IO[bytes]) -> None:
        copy = self._setting.scratch / f"metadata-{uuid.uuid4().hex}.{extension(name)}"
        with copy.writer(overwrite=True) as file:
            size = sum(map(file.write, iter(lambda: content.read(1 << 20), b"")))
        table = Input(name, size, "", copy)
        self._metadata.add(table, f"{self._name}/{name}", posixpath.dirname(name))


def _check_without_media(
    grouper: FileGrouper, manifest: Manifest, options: InputOptions
) -> set[str]:
    """Refuse manifests that were only packed, and note a choice of media that is not there.

    Returns the members' extensions.
    """
    counts = grouper.extensions()
    kinds = set(counts)
    packed = kinds & (MANIFESTS if counts.total() == 1 else TABLES)
    if kinds and options.media:  # The error for an empty source gives this.
        manifest.description = (
            f"{option('media', list(options.media))} matches no member. They end in "
            f"{listed(sorted(kinds))}"
        )
    elif packed and kinds <= {*MANIFESTS, "md"}:
        raise ManifestError(
            f"{manifest.name} holds manifests and no media. Unpack it, and name its files. If "
            f"each of them is a record, pass {option('media', sorted(packed))}."
        )
    return kinds


def _loaded(grouper: FileGrouper, payload: bytes) -> FileData:
    """A member's FileData. That of a link is its target's."""
    for _ in range(_MOST_LINKS):
        found = marshal.loads(payload)
        if not isinstance(found, str):
            return FileData._make(found)
        if (payload := grouper.payload_of(found)) is None:
            break
    return FileData(None, problem=f"it is a link to {found}, which is no file of the archive")
