"""Memory in which one worker leaves ranges that it has read for later batches.

It is a sparse file without a name, so it takes nothing of /dev/shm, and is gone with the last
process that has it open. Each range has a place of its own, which is never used again:

    mark (8 bytes)  data

The mark is 0 until the data is there, and is then a checksum of the data and its path. Nothing
depends on the spool: whatever does not arrive whole is read from the store.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import xxhash

Stretch: TypeAlias = tuple[str, int, int]  # A URL, a first byte and a length.

_SIZE = 1 << 60
_CLOSE_ON_EXEC = 1
_MARK_BYTES = 8
_NOT_YET, _NEVER = bytes(_MARK_BYTES), b"\xff" * _MARK_BYTES
_POLL_SECONDS = 0.002


def room_for(length: int) -> int:
    """Whole pages, since no less can be freed."""
    return -(-(_MARK_BYTES + length) // mmap.PAGESIZE) * mmap.PAGESIZE


class SpoolAddress(NamedTuple):
    """How any process of this user on this machine finds a spool."""

    path: str
    identity: tuple[int, int]


class Spool:
    """One process's way into a spool. Any fault ends the spool for all, so that nobody waits."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._process = descriptor, os.getpid()

    @classmethod
    def create(cls) -> "Spool":
        """A new spool, which the caller must `close`. Only on Linux is it ever open."""
        if (descriptor := _memory_file()) < 0:
            return cls(os.open(os.devnull, os.O_RDONLY))
        spool = cls(descriptor)
        with contextlib.suppress(OSError):  # As under a limit on the size of files.
            os.ftruncate(spool._descriptor, _SIZE)
        return spool

    @classmethod
    @contextlib.contextmanager
    def opened(cls, address: SpoolAddress) -> Iterator["Spool | None"]:
        """None if it has ended, or cannot be reached."""
        with contextlib.ExitStack() as stack:
            spool = None
            with contextlib.suppress(OSError):
                # By now its creator may have another file open under that number.
                handle = os.open(address.path, os.O_PATH)
                stack.callback(os.close, handle)
                if _identity(handle) == address.identity:
                    spool = cls(os.open(f"/proc/self/fd/{handle}", os.O_RDWR))
                    stack.callback(os.close, spool._descriptor)
            yield spool if spool and spool.is_open else None

    @property
    def address(self) -> SpoolAddress:
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        return SpoolAddress(path, _identity(self._descriptor))

    @property
    def is_open(self) -> bool:
        return os.fstat(self._descriptor).st_size == _SIZE

    def leave(self, part: Stretch, place: int, data: bytes | None) -> None:
        """Put `part` at `place`. None says that it could not be read."""
        try:
            if data is not None:
                os.pwrite(self._descriptor, data, place + _MARK_BYTES)
            os.pwrite(self._descriptor, _NEVER if data is None else _mark(part, data), place)
        except OSError:
            self._empty()

    def take(self, part: Stretch, place: int, deadline: float) -> bytes | None:
        """What is left at `place`, if it comes whole before the monotonic time `deadline`."""
        while (mark := os.pread(self._descriptor, _MARK_BYTES, place)) == _NOT_YET:
            if time.monotonic() > deadline or not self.is_open:
                return None
            time.sleep(_POLL_SECONDS)
        data = os.pread(self._descriptor, part[2], place + _MARK_BYTES)
        return data if mark == _mark(part, data) else None

    def free(self, start: int, end: int) -> None:
        try:
            with mmap.mmap(self._descriptor, end - start, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)
        except (OSError, ValueError):
            self._empty()

    def close(self) -> None:
        """End it for all, unless this is only a forked copy of it."""
        if os.getpid() == self._process:
            self._empty()
        os.close(self._descriptor)
        self._descriptor = -1

    def _empty(self) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, 0)


def _memory_file() -> int:
    """A descriptor, or -1. conda's Python has no `os.memfd_create`, so the C library is asked."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    return int(create(b"mlindex", _CLOSE_ON_EXEC)) if create else -1


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _mark(part: Stretch, data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(data, xxhash.xxh3_64_intdigest(ascii(part).encode()))
