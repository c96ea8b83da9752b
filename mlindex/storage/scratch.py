"""Removing working files. A failure here never hides the outcome of the work: gc gets the rest."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlindex.errors import StorageError
from mlindex.storage.location import Location
from mlindex.storage.pool import Pool, in_thread

_THREADS = 16
_RETRIES_AFTER_FAILURE = 2  # The store itself may be what failed.
_SECONDS_AFTER_CTRL_C = 2.0


@contextlib.contextmanager
def removed_afterwards(folder: Location) -> Iterator[Location]:
    """Remove `folder` when the block ends. After Ctrl-C, a stalled store is not waited for."""
    try:
        yield folder
    except BaseException as error:
        policy = folder.connection.policy
        folder = folder.reconnected(replace(policy, retries=_RETRIES_AFTER_FAILURE))
        seconds = policy.timeout if isinstance(error, Exception) else _SECONDS_AFTER_CTRL_C
        with contextlib.suppress(TimeoutError):
            in_thread(lambda: _remove_folder(folder)).result(seconds)
        folder.connection.closing.set()
        raise
    _remove_folder(folder)


def remove_files(files: Iterable[Location]) -> None:
    with Pool(_THREADS) as pool, contextlib.suppress(StorageError):
        for _ in pool.in_order(Location.delete, files):
            pass


def _remove_folder(folder: Location) -> None:
    if folder.on_disk:
        shutil.rmtree(folder.path, ignore_errors=True)
        return
    with contextlib.suppress(StorageError):
        remove_files([file.location for file in folder.files()])
