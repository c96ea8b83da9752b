"""The members of a zip, in the order in which they lie."""

import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

import xxhash

from mlindex.inputs.formats.media.members import (
    TOO_LARGE,
    DamageError,
    Member,
    Wanted,
    Watched,
    held,
    name_as_text,
    symbolic_link,
)
from mlindex.storage.ranges import MAX_INFLATED_BYTES, Range

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # Among a member's flags.
_UNICODE_PATH = 0x7075  # Among its extra fields.
_LONGEST_PATH = 4096
_RANGED = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def zip_members(file: IO[bytes], url: str, encoding: str, wanted: Wanted) -> Iterator[Member]:
    """The files and links of the zip `file`. Each is checked against its CRC."""
    # A member's stored bytes are hashed as `zipfile` reads them, so that they are read once.
    digest = xxhash.xxh3_64()
    watched = Watched(file, lambda _, data: digest.update(data))
    with zipfile.ZipFile(cast(IO[bytes], watched)) as archive:
        end = 0
        for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
            name, size = _name(info, encoding), info.file_size
            if info.header_offset < end:
                raise DamageError(f"its member {name} overlaps another")
            if name.endswith("/"):
                continue
            if info.flag_bits & _ENCRYPTED:
                raise NotImplementedError("it is encrypted")
            if stat.S_ISLNK(info.external_attr >> 16):
                with archive.open(info) as link:
                    target = link.read(_LONGEST_PATH).decode(encoding, "surrogateescape")
                yield symbolic_link(name, target)
                continue
            if info.compress_type != zipfile.ZIP_STORED and size > MAX_INFLATED_BYTES:
                yield Member(name, problem=TOO_LARGE)
                continue
            with archive.open(info) as inflated:
                start = file.tell()  # After the local header, whose length only it gives.
                digest.reset()
                ranged = info.compress_type in _RANGED
                with held(inflated, size, wanted(name) or not ranged) as content:
                    end = file.tell()
                    deflated = size > 0 and info.compress_type == zipfile.ZIP_DEFLATED
                    if deflated:  # Its last bytes may only say that it ends.
                        watched.read(max(0, start + info.compress_size - end))
                        end = file.tell()
                    place = Range(url, start, end - start, digest.intdigest(), deflated)
                    yield Member(name, size, content, place if ranged else None)


def _name(info: zipfile.ZipInfo, encoding: str) -> str:
    """macOS and Linux write UTF-8 without saying so, and `zipfile` then reads it as cp437."""
    if info.flag_bits & _UTF8_NAME:
        return name_as_text(info.filename)
    stored, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        field, size = struct.unpack_from("<HH", extra)
        data, extra = extra[4 : 4 + size], extra[4 + size :]
        # Info-ZIP's true name holds only while the stored one has the checksum that it gives.
        head = struct.pack("<BL", 1, zlib.crc32(stored))
        if field == _UNICODE_PATH and data.startswith(head) and data != head:
            return name_as_text(data.removeprefix(head).decode("utf-8", "surrogateescape"))
    return name_as_text(stored.decode(encoding, "surrogateescape"))
