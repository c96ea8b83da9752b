"""A bounded cache of checked bytes on a local disk, which the processes of a node share.

    PATH/mlindex-UID/ledger          the bytes in use, and the next folder to empty
                     ledger.lock
                     00/ ... ff/     entries: HASH-SIZE for blocks, HASH for media

An entry is checked whenever it is read, so it needs no atomic write and no lock: a torn one is a
miss. Only the ledger is locked, and a process takes room from it many entries at a time. Room is
made by emptying the folders in turn. That evicts at random, which suits epochs: on a cycle larger
than the cache, evicting the least recently used would never hit.
"""

import contextlib
import errno
import logging
import os
import re
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from mlindex.errors import ArgumentError, StorageError, whole_number

_FOLDERS = 256
_ENTRY = re.compile(r"[0-9a-f]{32}(?:-([0-9]+))?")
_LEDGER = struct.Struct("<QB")
_DISK_BLOCK = 4096
_PATIENCE = 0.2  # Seconds to wait for a lock. Its holder may be stopped, and reading must go on.
_HEADER = struct.Struct("<16sQ")  # The checksum and the version of what `save` stores.
_NOT_WRITABLE = {errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.EPERM, errno.EROFS}
_log = logging.getLogger("mlindex")


class CacheEntry(NamedTuple):
    """`confirmed` is when the store last had this `version`, in nanoseconds since 1970."""

    data: bytes
    version: int
    confirmed: int


class DiskCache:
    """Keeps at most `max_bytes` under `path`. A full or read-only disk only causes misses."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
            raise ArgumentError("cache_dir must be the path of a folder on a local disk.")
        self._path = os.path.abspath(os.path.expanduser(path))
        self._max_bytes = whole_number("cache_bytes", max_bytes)
        self._folder = f"{self._path}/mlindex-{os.getuid()}"
        # A recount of the entries misses the portions that processes have reserved and not yet
        # filled. The margin below `max_bytes` holds 64 portions.
        self._limit, self._portion = max_bytes - max_bytes // 16, max_bytes // 1024
        self._room = 0
        self._lock = threading.Lock()
        try:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            os.close(self._open_ledger())
        except OSError as error:
            if error.errno not in _NOT_WRITABLE:
                raise StorageError(f"cache_dir {self._path} cannot be used: {error}") from None
            _log.warning("Nothing is added to cache_dir %s: %s", self._path, error.strerror)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache, (self._path, self._max_bytes)

    def get(self, key: bytes, size: int, intact: Callable[[bytes], bool]) -> bytes | None:
        """The `size` bytes stored for `key`, if they are there and `intact`."""
        try:
            with open(self._entry(key, size), "rb") as file:
                data = file.read(size)
        except OSError:
            return None
        return data if len(data) == size and intact(data) else None

    def put(self, key: bytes, data: bytes) -> None:
        """Store `data` for `key`, if room can be made for it now."""
        self._write(self._entry(key, len(data)), data)

    def load(self, key: bytes) -> CacheEntry | None:
        """What `save` stored for `key`, if it is there and whole."""
        try:
            with open(self._entry(key), "rb", buffering=0) as file:
                header, data = file.read(_HEADER.size), file.readall()
                confirmed = os.fstat(file.fileno()).st_mtime_ns
            checksum, version = _HEADER.unpack(header)
        except (OSError, struct.error):
            return None
        is_whole = checksum == xxhash.xxh3_128_digest(data, version)
        return CacheEntry(data, version, confirmed) if is_whole else None

    def save(self, key: bytes, data: bytes, version: int = 0) -> None:
        """Like `put`, for data whose reader will know neither its size nor its checksum."""
        header = _HEADER.pack(xxhash.xxh3_128_digest(data, version), version)
        self._write(self._entry(key), header, data)
        self.confirm(key)  # The file system's own clock may lag.

    def confirm(self, key: bytes) -> None:
        """Note that what was saved for `key` is what the store holds now."""
        with contextlib.suppress(OSError):
            os.utime(self._entry(key), ns=(time.time_ns(),) * 2, follow_symlinks=False)

    def _entry(self, key: bytes, size: int | None = None) -> str:
        name = xxhash.xxh3_128_hexdigest(key)
        return f"{self._folder}/{name[:2]}/{name}{'' if size is None else f'-{size}'}"

    def _write(self, entry: str, *parts: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._take(_on_disk(sum(map(len, parts)))):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(os.path.dirname(entry))
                with open(entry, "wb", opener=_open_no_link) as file:
                    file.writelines(parts)

    def _take(self, size: int) -> bool:
        if size > self._limit // 2 or not self._lock.acquire(timeout=_PATIENCE):
            return False
        try:
            if self._room < size:
                self._room += self._reserve(max(size - self._room, self._portion))
            if self._room < size:
                return False
            self._room -= size
            return True
        finally:
            self._lock.release()

    def _reserve(self, size: int) -> int:
        """Enter `size` more bytes in the ledger, evicting to make room. Return those granted."""
        with self._ledger() as ledger:
            stored = os.pread(ledger, _LEDGER.size + 1, 0)
            used, hand = (
                _LEDGER.unpack(stored) if len(stored) == _LEDGER.size else (self._count(), 0)
            )
            for _ in range(2 * _FOLDERS):
                if used + size <= self._limit:
                    break
                used -= self._empty(hand)
                hand = (hand + 1) % _FOLDERS
                if not hand or used < 0:  # The ledger drifts as processes end with room unused.
                    used = self._count()
            granted = size if used + size <= self._limit else 0
            os.pwrite(ledger, _LEDGER.pack(used + granted, hand), 0)
            os.ftruncate(ledger, _LEDGER.size)
            return granted

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        import filelock  # It is slow to import, and most commands have no cache.

        os.makedirs(self._folder, mode=0o700, exist_ok=True)  # The user may have cleared it.
        with filelock.FileLock(f"{self._folder}/ledger.lock").acquire(_PATIENCE, 0.002):
            ledger = self._open_ledger()
            try:
                yield ledger
            finally:
                os.close(ledger)

    def _open_ledger(self) -> int:
        return _open_no_link(f"{self._folder}/ledger", os.O_RDWR | os.O_CREAT)

    def _entries(self, number: int) -> Iterator[tuple[str, int]]:
        folder = f"{self._folder}/{number:02x}"
        with contextlib.suppress(FileNotFoundError):
            for match in filter(None, map(_ENTRY.fullmatch, os.listdir(folder))):
                path = f"{folder}/{match[0]}"
                yield path, _on_disk(int(match[1] or os.lstat(path).st_size))

    def _count(self) -> int:
        return sum(size for number in range(_FOLDERS) for _, size in self._entries(number))

    def _empty(self, number: int) -> int:
        freed = 0
        for path, size in self._entries(number):
            with contextlib.suppress(OSError):
                os.unlink(path)
                freed += size
        return freed


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
