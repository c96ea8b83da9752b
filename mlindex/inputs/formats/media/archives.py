"""A tar or a zip as a source: its records' paths are ranges of it. One task reads it, once."""

import contextlib
import lzma
import marshal
import posixpath
import sqlite3
import tarfile
import uuid
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import IO

from mlindex.errors import ManifestError, MlindexError, StorageError
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.kinds import MEDIA, METADATA, extension, is_hidden
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.rejects import Fault
from mlindex.inputs.formats.media.context import MediaContext
from mlindex.inputs.formats.media.grouping import SIDECARS, FileGrouper, LeftOut, is_medium
from mlindex.inputs.formats.media.listing import MANIFESTS, TABLES
from mlindex.inputs.formats.media.members import IN_MEMORY_BYTES, DamageError, Member
from mlindex.inputs.formats.media.metadata import Metadata
from mlindex.inputs.formats.media.records import BadFileError, FileData, records_of
from mlindex.inputs.formats.media.shards import Shards, check_address, needs_copy, writing_shards
from mlindex.inputs.formats.media.tars import tar_members
from mlindex.inputs.formats.media.zips import zip_members
from mlindex.inputs.formats.memory import spill_records
from mlindex.inputs.types.shapes import Record
from mlindex.storage import Location
from mlindex.storage.web_records import is_on_the_web
from mlindex.wording import listed, option

_AHEAD_BYTES = 16 << 20
_MOST_LINKS = 8  # In a chain.
_DAMAGE = (
    *(DamageError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, ValueError, OverflowError, RecursionError),
)


def survey_archive(archive: Input, context: MediaContext) -> tuple[Manifest, LeftOut]:
    """An archive's records, in the order of their first members. A damaged one gives none."""
    assert archive.location is not None
    options, name = context.options, str(archive.location)
    faults = context.faults(name)
    manifest = Manifest(name, "an archive", faults=[faults], path_field="key")
    try:
        with (
            contextlib.closing(FileGrouper(name, options, is_folder=False)) as grouper,
            contextlib.closing(Metadata(manifest, context)) as metadata,
        ):
            reader = _ArchiveReader(archive.location, archive.size, context, metadata)
            with writing_shards(context.scratch, (archive.name, archive.stamp)) as shards:
                grouper.add(reader.parts(shards))
            records, types = reader.records(grouper, manifest), options.types or {}
            spill_records(manifest, records, types, context.scratch, context.piece_bytes)
            metadata.finish()
    except DamageError as error:
        faults.add(Fault(None, f"the archive is damaged or cut off: {error}"))
        faults.check()
        faults.flush()
        return Manifest(name, "an archive", faults=[faults], damaged=[archive.name]), LeftOut()
    except sqlite3.Error as error:
        raise StorageError(
            f"Could not list the members of {name} in a temporary file ({error}). Set TMPDIR to a "
            "folder with more room."
        ) from error
    return manifest, grouper.left_out


class _ArchiveReader:
    def __init__(
        self, location: Location, size: int, context: MediaContext, metadata: Metadata
    ) -> None:
        self._location, self._size, self._name = location, size, str(location)
        self._context, self._options, self._metadata = context, context.options, metadata
        # The stage that copies could not sign its requests, and a web site may allow it only few.
        self._unpacks_all = bool(location.query) or is_on_the_web(location)
        if self._options.copy_media is None:
            check_address(location)

    def parts(self, shards: Shards) -> Iterator[tuple[str, bytes]]:
        """Each member's name, and its FileData or the target of its link, in marshal's format."""
        for member in self._members():
            name = member.name
            if is_hidden(name) or (name.startswith("__") and name.split("/")[0].endswith("__")):
                continue
            if member.content and name.rpartition("/")[2] in METADATA:
                self._add_table(name, member.content)
            else:
                yield name, marshal.dumps(member.link or tuple(self._part(member, shards)))

    def records(self, grouper: FileGrouper, manifest: Manifest) -> Iterator[Record]:
        if not grouper.media_kinds:
            self._check_without_media(grouper.extensions(), manifest)
        faults, archive = manifest.faults[-1], self._location.name
        for group in grouper.groups(partial(_loaded, grouper)):
            try:
                for record in records_of(group, self._metadata, self._options.encoding, self._name):
                    if not self._options.earlier_rules:
                        record.setdefault("archive", archive)
                    yield record
            except BadFileError as error:
                faults.add(error.fault(f"{self._name}, member "))
                faults.check()

    def _members(self) -> Iterator[Member]:
        location, options = self._location, self._options
        encoding = options.encoding if "a".encode(options.encoding or "utf-8") == b"a" else None
        arguments = (self._name, encoding or "utf-8", self._is_wanted)
        try:
            with location.open(self._size, ahead=tarfile.BLOCKSIZE) as file:
                head = file.read(tarfile.BLOCKSIZE)
            with location.open(self._size, ahead=_AHEAD_BYTES) as file:
                if head.startswith(b"version https://"):
                    raise DamageError("it is a Git LFS pointer. Fetch it with `git lfs pull`")
                named_zip = (options.format or extension(location.name)) == "zip"
                if head.startswith(b"PK\x03\x04") or (named_zip and b"ustar" not in head):
                    yield from zip_members(file, *arguments)
                else:
                    yield from tar_members(file, head, *arguments)
        except MlindexError:
            raise
        except NotImplementedError as error:
            raise ManifestError(f"{self._name} cannot be read: {error}. Unpack it.") from None
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.errno:  # Decompressors give no number.
                raise StorageError(f"Could not read {self._name}: {error}.") from error
            raise DamageError(str(error).rstrip(". ") or "it ends too soon") from None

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
        copy = self._context.scratch / f"metadata-{uuid.uuid4().hex}.{extension(name)}"
        with copy.writer(overwrite=True) as file:
            size = sum(map(file.write, iter(lambda: content.read(1 << 20), b"")))
        table = Input(name, size, "", copy)
        self._metadata.add(table, f"{self._name}/{name}", posixpath.dirname(name))

    def _check_without_media(self, kinds: Counter[str], manifest: Manifest) -> None:
        """Refuse manifests that were only packed, and note a choice of media that is not there."""
        packed = set(kinds).intersection(MANIFESTS if kinds.total() == 1 else TABLES)
        if kinds and (chosen := self._options.media):  # The error for an empty source gives this.
            manifest.description = (
                f"{option('media', list(chosen))} matches no member. They end in "
                f"{listed(sorted(kinds))}"
            )
        elif packed and set(kinds) <= {*MANIFESTS, "md"}:
            raise ManifestError(
                f"{self._name} holds manifests and no media. Unpack it, and name its files. If "
                f"each of them is a record, pass {option('media', sorted(packed))}."
            )


def _loaded(grouper: FileGrouper, payload: bytes) -> FileData:
    """A member's FileData. That of a link is its target's."""
    for _ in range(_MOST_LINKS):
        found = marshal.loads(payload)
        if not isinstance(found, str):
            return FileData._make(found)
        if (payload := grouper.payload_of(found)) is None:
            break
    return FileData(None, problem=f"it is a link to {found}, which is no file of the archive")
