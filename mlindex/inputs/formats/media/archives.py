"""A tar or a zip as a source: a record for each key, whose paths are ranges of the archive.

One task reads an archive once. A key's members need not be adjacent, so they are first listed in a
temporary database on disk, which then gives them back by key. Memory stays flat that way.
"""

import contextlib
import itertools
import lzma
import marshal
import operator
import posixpath
import re
import sqlite3
import tarfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from mlindex.errors import ManifestError, MlindexError, StorageError
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.kinds import MANIFESTS, MEDIA, METADATA, TABLES, extension, is_hidden
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import TOO_LONG
from mlindex.inputs.formats.media.context import Context
from mlindex.inputs.formats.media.copying import Shards, copying
from mlindex.inputs.formats.media.members import IN_MEMORY_BYTES, DamageError, Member
from mlindex.inputs.formats.media.metadata import Metadata, NoFileFieldError
from mlindex.inputs.formats.media.parts import (
    MAX_PART_NAMES,
    SIDECARS,
    BadMemberError,
    Part,
    Records,
    rank,
    split_name,
)
from mlindex.inputs.formats.media.probing import probe
from mlindex.inputs.formats.media.remarks import Remark, Remarks
from mlindex.inputs.formats.media.tars import tar_members
from mlindex.inputs.formats.media.zips import zip_members
from mlindex.inputs.formats.memory import spill_records
from mlindex.inputs.types.shapes import Record
from mlindex.wording import option

_AHEAD_BYTES = 16 << 20
_DAMAGE = (
    *(DamageError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, ValueError, OverflowError, RecursionError),
)
_OBJECT = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*\{")  # In any of JSON's encodings.
_BY_KEY = "SELECT key, part FROM parts ORDER BY min(rowid) OVER (PARTITION BY key), rowid"


def survey_archive(archive: Input, context: Context) -> tuple[Manifest, Remarks]:
    """An archive's records, in the order of their first members. A damaged one gives none."""
    assert archive.location is not None
    options, name = context.options, str(archive.location)
    faults = Faults(context.scratch if options.on_error == "skip" else None, name)
    manifest = Manifest(name, "an archive", faults=[faults])
    try:
        with (
            contextlib.closing(sqlite3.connect("")) as database,
            contextlib.closing(Metadata(manifest, context)) as metadata,
        ):
            survey = _Survey(archive, context, manifest, metadata)
            database.execute("CREATE TABLE parts (key TEXT, part BLOB)")
            with copying(options, archive.name, archive.stamp) as shards:
                database.executemany("INSERT INTO parts VALUES (?, ?)", survey.parts(shards))
            records = survey.records(database.execute(_BY_KEY))
            types = options.types or {}
            spill_records(manifest, records, types, context.scratch, context.piece_bytes)
    except DamageError as error:
        faults.add(Fault(None, f"the archive is damaged or cut off: {error}"))
        faults.check()
        faults.flush()
        return Manifest(
            name, manifest.description, faults=[faults], damaged=[archive.name]
        ), Remarks()
    except sqlite3.Error as error:
        raise StorageError(
            f"Could not list the members of {name} in a temporary file ({error}). Set TMPDIR to a "
            "folder with more room."
        ) from error
    return manifest, survey.remarks


class _Survey:
    def __init__(
        self, archive: Input, context: Context, manifest: Manifest, metadata: Metadata
    ) -> None:
        self._archive, self._context, self._options = archive, context, context.options
        self._manifest, self._metadata, self._name = manifest, metadata, manifest.name
        self._suffixes: set[str] = set()  # The first of them.
        self._media: dict[str, None] = {}
        self._count = 0
        self.remarks = Remarks()

    def parts(self, shards: Shards | None) -> Iterator[tuple[str, bytes]]:
        """Each member that belongs to a record: its key, and its Part for the database."""
        dotted = self._options.dotted_names
        for member in self._members():
            name = member.name
            if is_hidden(name) or (name.startswith("__") and name.split("/")[0].endswith("__")):
                continue
            key, suffix = split_name(name, dotted=dotted)
            if member.content is None and member.problem is None:
                self.remarks.add(Remark.LINK, name)
            elif not suffix:
                self.remarks.add(Remark.NO_EXTENSION, name)
            elif member.content and name.rpartition("/")[2] in METADATA:
                self._add_table(name, member.content)
            else:
                self._count += 1
                yield key, marshal.dumps(tuple(self._part(member, key, suffix, shards)))

    def records(self, rows: Iterator[tuple[str, bytes]]) -> Iterator[Record]:
        self._check_contents()
        maker = Records(self._options, list(self._media), self._metadata, self.remarks)
        faults, fields = self._manifest.faults[-1], set[str]()
        for key, group in itertools.groupby(rows, operator.itemgetter(0)):
            some = itertools.islice(group, MAX_PART_NAMES + 1)
            parts = [Part._make(marshal.loads(part)) for _, part in some]
            if len(parts) > 1:
                fields.update([part.suffix for part in parts])
                if len(fields) > MAX_PART_NAMES or len(parts) > MAX_PART_NAMES:
                    raise self._too_many_parts(parts)
            try:
                yield from maker.of(key, parts)
            except BadMemberError as error:
                member, reason = error.args
                faults.add(Fault(None, reason, file=f"{self._name}, member {member}"))
                faults.check()
        maker.finish()
        self._manifest.warnings += self._metadata.remarks()

    def _members(self) -> Iterator[Member]:
        location, options = self._archive.location, self._options
        assert location is not None
        encoding = options.encoding if "a".encode(options.encoding or "utf-8") == b"a" else None
        arguments = (self._name, encoding or "utf-8", self._is_wanted)
        try:
            with location.open(self._archive.size, ahead=tarfile.BLOCKSIZE) as file:
                head = file.read(tarfile.BLOCKSIZE)
            with location.open(self._archive.size, ahead=_AHEAD_BYTES) as file:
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
        return bool(options.probe or options.copy_media) or name.endswith(METADATA)

    def _part(self, member: Member, key: str, suffix: str, shards: Shards | None) -> Part:
        name, size, content, place, problem = member
        kind, options = suffix.rpartition(".")[2], self._options
        if kind in MEDIA:
            self._media[kind] = None
        if len(self._suffixes) < MAX_PART_NAMES:
            self._suffixes.add(suffix)
        if content is None:
            return Part(suffix, name, "", None, None, problem)
        data = probed = None
        is_media = rank(suffix, options.media) is not None
        if kind in SIDECARS and size <= IN_MEMORY_BYTES:
            data = content.read()
        elif suffix in SIDECARS and not is_media:
            problem = TOO_LONG
        if options.probe and is_media and kind in MEDIA:
            try:
                probed = probe(content, kind)
            except ValueError as error:
                problem = str(error)
        if shards is not None:
            place = shards.add(key, name, size, content)
        elif place is None and (is_media or suffix not in SIDECARS or _is_no_object(suffix, data)):
            raise ManifestError(
                f"In {self._name}, {name} is compressed or sparse, so it cannot be read by a "
                f"range. To copy the media into plain tars, pass {option('copy_media', 'FOLDER')}."
            )
        return Part(suffix, name, str(place), data, probed, problem)

    def _add_table(self, name: str, content: IO[bytes]) -> None:
        copy = self._context.scratch / f"metadata-{uuid.uuid4().hex}.{extension(name)}"
        with copy.writer(overwrite=True) as file:
            size = sum(map(file.write, iter(lambda: content.read(1 << 20), b"")))
        folder = posixpath.dirname(name.removeprefix("./").lstrip("/"))
        try:
            self._metadata.add(Input(name, size, "", copy), f"{self._name}/{name}", folder)
        except NoFileFieldError as error:
            self._manifest.warnings.append(f"its metadata was not used: {error}")

    def _check_contents(self) -> None:
        """Refuse manifests that were only packed, and a choice of media that is not there."""
        chosen, kinds = self._options.media, set(map(extension, (f".{s}" for s in self._suffixes)))
        if chosen is not None:
            if self._count and not any(rank(suffix, chosen) for suffix in self._suffixes):
                self._manifest.warnings.append(
                    f"{option('media', list(chosen))} matches no member of {self._name}. They end "
                    f"in {', '.join(sorted(self._suffixes)[:10])}"
                )
            return
        packed = kinds.intersection(MANIFESTS if self._count == 1 else TABLES)
        if packed and kinds <= {*MANIFESTS, "md"}:
            raise ManifestError(
                f"{self._name} holds manifests and no media. Unpack it, and name its files. If "
                f"each of them is a record, pass {option('media', sorted(packed))}."
            )

    def _too_many_parts(self, parts: list[Part]) -> ManifestError:
        return ManifestError(
            f"{self._name}: members such as {parts[0].name} and {parts[1].name} are parts of one "
            f"record, as their names agree up to the first dot, and that makes more than the "
            f"limit of {MAX_PART_NAMES:,} fields. If each is a record, pass "
            f"{option('dotted_names', True)}."
        )


def _is_no_object(suffix: str, data: bytes | None) -> bool:
    """Whether a member is JSON that gives no fields, and so needs a range."""
    return suffix == "json" and _OBJECT.match(data or b"{") is None
