"""The members of a tar or a zip, read once from start to end.

`tarfile` takes a damaged or cut-off header for the end of the archive, and stops at the first of
several tars that were joined. Either would lose records without a word.
"""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import posixpath
import re
import stat
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Self, cast

import pyarrow as pa
import xxhash

from mlindex.errors import ManifestError, MlindexError, StorageError
from mlindex.inputs.base.input import extension
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.base.text import MAX_RECORD_BYTES
from mlindex.storage import Location
from mlindex.storage.ranges import LIMIT, MAX_INFLATED_BYTES, Range

IN_MEMORY_BYTES = MAX_RECORD_BYTES
_TOO_LARGE = f"it inflates to more than {LIMIT}"

Wanted = Callable[[str], bool]  # Whether the content of a large member of this name is needed.

_AHEAD_BYTES = 16 << 20
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, ValueError, OverflowError, RecursionError),
)
_STEP_BYTES = 1 << 20
# In Shift-JIS and its like, the second byte of a character may be that of a backslash.
_BACKSLASH = re.compile(r"(?<![\udc80-\udcff])\\")

_INFLATERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_PASSED_OVER = (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError)  # type: ignore[attr-defined]
_MOST_ZEROS = 4 << 20  # More than tars usually pad with. Downloaders leave zeros where they stop.
_MOST_HEADER_BYTES = 1 << 20

# A header of a file, or of PAX records, with all of its name in one field: that name, the size,
# the checksum and the type. `_TIMES` are PAX records that change nothing which is used here.
_SIMPLE = re.compile(
    rb"(?=([^\0]{1,99})\0).{124}([0-7]{11})[\0 ].{12}(([0-7]{6})\0 )([0x]).{100}ustar.{83}\0.{166}",
    re.S,
)
_TIMES = re.compile(rb"(?:[0-9]{2} [amc]time=[0-9.]+\n)+\0+")
_ADLER_MODULUS = 65521

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # Among a member's flags.
_UNICODE_PATH = 0x7075  # Among its extra fields.
_LONGEST_PATH = 4096
_RANGED = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class DamageError(Exception):
    """An archive that cannot be read to its end. The message is the reason."""


class Member(NamedTuple):
    """A file in an archive, whose `content` is open until the next one is asked for.

    It has no `place` if it cannot be read by a range. It has no `content` if it has a `problem`,
    or is a `link` to the member of that name.
    """

    name: str
    size: int = 0
    content: IO[bytes] | None = None
    place: Range | None = None
    problem: str | None = None
    link: str | None = None


def members_of(
    location: Location, size: int, options: InputOptions, wanted: Wanted
) -> Iterator[Member]:
    """An archive's files and links, in the order in which they lie. It may raise DamageError."""
    url, encoding = str(location), options.encoding or "utf-8"
    encoding = encoding if "a".encode(encoding) == b"a" else "utf-8"  # No names are in UTF-16.
    try:
        with location.open(size, ahead=tarfile.BLOCKSIZE) as file:
            head = file.read(tarfile.BLOCKSIZE)
        if head.startswith(b"version https://"):
            raise DamageError("it is a Git LFS pointer. Fetch it with `git lfs pull`")
        named_zip = (options.format or extension(location.name)) == "zip"
        with location.open(size, ahead=_AHEAD_BYTES) as file:
            if head.startswith(b"PK\x03\x04") or (named_zip and b"ustar" not in head):
                yield from _zip_members(file, url, encoding, wanted)
            else:
                yield from _tar_members(file, head, url, encoding, wanted)
    except MlindexError:
        raise
    except NotImplementedError as error:
        raise ManifestError(f"{url} cannot be read: {error}. Unpack it.") from None
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # Decompressors give no number.
            raise StorageError(f"Could not read {url}: {error}.") from error
        raise DamageError(str(error).rstrip(". ") or "it ends too soon") from None


class Watched(io.RawIOBase):
    """A file that shows `seen` each run of bytes that is read from it, with its offset."""

    def __init__(self, file: IO[bytes], seen: Callable[[int, bytes], None]) -> None:
        self._file, self.seen = file, seen

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        offset, data = self._file.tell(), self._file.read(size)
        self.seen(offset, data)
        return data


@contextlib.contextmanager
def _held(source: IO[bytes], size: int, wanted: bool, digest: Any = None) -> Iterator[IO[bytes]]:
    """The next `size` bytes of `source`, as a file, which is empty if they are many and not wanted.

    A large member waits in a temporary file that has no name. `digest` is updated with the bytes.
    """
    small = size <= IN_MEMORY_BYTES
    with tempfile.TemporaryFile() if wanted and not small else io.BytesIO() as file:
        while size:
            data = source.read(min(size, _STEP_BYTES))
            if not data:
                raise DamageError("it ends in the middle of a member")
            size -= len(data)
            if digest is not None:
                digest.update(data)
            if small or wanted:
                file.write(data)
        file.seek(0)
        yield file


def _symbolic_link(name: str, target: str) -> Member:
    return Member(name, link=posixpath.join(posixpath.dirname(name), name_as_text(target)) or ".")


def name_as_text(name: str) -> str:
    """A member's name with `/` between its folders, and escapes for bytes that are not text."""
    if name.isascii():
        return name.replace("\\", "/")
    name = _BACKSLASH.sub("/", name)
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


class _BadHeaderError(tarfile.ReadError):
    pass


class _HeaderFile:
    """A tar's file while one member's headers are read, which `tarfile` would do at any size."""

    def __init__(self, file: Any, used: int) -> None:
        self._file, self._left, self.tell = file, _MOST_HEADER_BYTES - used, file.tell

    def read(self, size: int) -> Any:
        self._left -= size
        if size < 0 or self._left < 0:
            limit = f"{_MOST_HEADER_BYTES >> 20} MiB"
            raise DamageError(f"a member's headers take more than the limit of {limit}")
        return self._file.read(size)


class _StrictInfo(tarfile.TarInfo):
    __slots__ = ()

    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        file, shared = tar.fileobj, tar.pax_headers  # Those hold for all later members.
        if not isinstance(file, _HeaderFile):  # One header may lead to another.
            tar.fileobj = _HeaderFile(file, sum(len(key) + len(shared[key]) for key in shared))
        try:
            return super().fromtarfile(tar)
        except _PASSED_OVER as error:
            raise _BadHeaderError(f"{error} at byte {tar.offset:,}") from None
        finally:
            tar.fileobj = file


def _tar_members(
    file: IO[bytes], head: bytes, url: str, encoding: str, wanted: Wanted
) -> Iterator[Member]:
    """The files and links of the tar `file`, which begins with `head`."""
    inflate = next((f for magic, f in _INFLATERS.items() if re.match(magic, head)), None)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(inflate(file)) if inflate else file
        options: dict[str, Any] = {"tarinfo": _StrictInfo, "ignore_zeros": True}
        options |= {"mode": "r|" if inflate else "r:", "encoding": encoding}
        tar = stack.enter_context(tarfile.open(fileobj=source, **options))
        for info in _headers(tar, seekable=not inflate):
            name, size = name_as_text(info.name), info.size
            if info.islnk():
                yield Member(name, link=name_as_text(info.linkname) or ".")
            elif info.issym():
                yield _symbolic_link(name, info.linkname)
            elif not info.isreg():
                continue
            elif (inflate or info.issparse()) and size > MAX_INFLATED_BYTES:
                yield Member(name, problem=_TOO_LARGE)
            elif inflate or info.issparse():
                inflated = tar.extractfile(info)
                assert inflated is not None
                with _held(inflated, size, wanted=True) as content:
                    yield Member(name, size, content)
            elif size <= IN_MEMORY_BYTES:  # The usual case, so it takes the fewest steps.
                if len(data := file.read(size)) < size:
                    raise DamageError("it ends in the middle of a member")
                place = Range(url, info.offset_data, size, xxhash.xxh3_64_intdigest(data))
                yield Member(name, size, io.BytesIO(data), place)
            else:
                digest = xxhash.xxh3_64()
                with _held(file, size, wanted(name), digest) as content:
                    place = Range(url, info.offset_data, size, digest.intdigest())
                    yield Member(name, size, content, place)


def _headers(tar: Any, *, seekable: bool) -> Iterator[tarfile.TarInfo]:
    """Each header, with the file at its member's data. The tar must end as tars do."""
    end = 0  # Of the last member.
    # Each miss of the short cut seeks back, which may cost a request. So it must earn its tries.
    tries = 100 if seekable else 0
    while True:
        if end and tries and not tar.pax_headers:
            if simple := _simple_header(tar):
                end, tries = tar.offset, tries + 1
                yield simple
                continue
            tar.fileobj.seek(tar.offset)
            tries -= 1
        try:
            info = tar.next()
        except _BadHeaderError:
            if tar.offset - end < 2 * tarfile.BLOCKSIZE or not _is_filler(tar.fileobj):
                raise
            info = None
        zeros = (tar.offset if info is None else info.offset) - end
        if zeros > _MOST_ZEROS and (info or (seekable and not _is_padded(tar, end))):
            raise DamageError(f"it has {zeros:,} bytes of zeros, as an unfinished download does")
        if info is None:
            if not zeros:
                raise DamageError("it stops without the blocks that end a tar")
            return
        if info.size < 0:
            raise DamageError(f"the header at byte {info.offset:,} gives a negative size")
        end = tar.offset
        tar.members.clear()  # It would keep every header.
        yield info


def _simple_header(tar: Any) -> tarfile.TarInfo | None:
    """The next header if it is of the simplest kind. `tarfile` spends half of a build on those."""
    tar.fileobj.seek(start := tar.offset)
    for _ in range(2):
        block, start = tar.fileobj.read(tarfile.BLOCKSIZE), start + tarfile.BLOCKSIZE
        if (found := _SIMPLE.fullmatch(block)) is None:
            return None
        name, size, checksum_field, checksum, kind = found.groups()
        # The checksum is the sum of the bytes, with spaces for its own. So is Adler's low half.
        total = (zlib.adler32(block, 0) & 0xFFFF) - sum(checksum_field) + sum(b" " * 8)
        if (total - int(checksum, 8)) % _ADLER_MODULUS:
            return None
        if kind == tarfile.REGTYPE:
            info = tarfile.TarInfo(name.decode(tar.encoding, tar.errors))
            info.size, info.offset_data = int(size, 8), start
            tar.offset = start + info.size + -info.size % tarfile.BLOCKSIZE
            return info
        records, start = tar.fileobj.read(tarfile.BLOCKSIZE), start + tarfile.BLOCKSIZE
        if int(size, 8) >= tarfile.BLOCKSIZE or not _TIMES.fullmatch(records):
            return None
    return None


def _is_padded(tar: Any, end: int) -> bool:
    """Whether the many zeros after `end` only fill a last record, as those of `tar -b 20000` do.

    That size is a round number, and a download nearly always stops inside a member.
    """
    blocks = tar.offset // tarfile.BLOCKSIZE
    tar.fileobj.seek(max(0, end - tarfile.BLOCKSIZE))
    is_round = blocks % 1000 == 0 or blocks % 1024 == 0
    return is_round and any(tar.fileobj.read(tarfile.BLOCKSIZE))


def _is_filler(rest: IO[bytes]) -> bool:
    """Some programs fill the last record, after the tar's end, with whatever was in memory."""
    data = rest.read(tarfile.RECORDSIZE)
    return len(data) < tarfile.RECORDSIZE and b"ustar" not in data


def _zip_members(file: IO[bytes], url: str, encoding: str, wanted: Wanted) -> Iterator[Member]:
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
                yield _symbolic_link(name, target)
                continue
            if info.compress_type != zipfile.ZIP_STORED and size > MAX_INFLATED_BYTES:
                yield Member(name, problem=_TOO_LARGE)
                continue
            with archive.open(info) as inflated:
                start = file.tell()  # After the local header, whose length only it gives.
                digest.reset()
                ranged = info.compress_type in _RANGED
                with _held(inflated, size, wanted(name) or not ranged) as content:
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
