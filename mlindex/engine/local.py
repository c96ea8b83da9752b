"""Running tasks on this machine's cores."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from joblib.externals import loky

from mlindex.engine.pieces import Runner
from mlindex.errors import MlindexError
from mlindex.storage import Pool, submitted_ahead
from mlindex.wording import option, spelled_as_here

T = TypeVar("T")

_WATCH_SECONDS = 0.2


@contextmanager
def local_engine(workers: int | None, *, processes: bool) -> Iterator[Runner]:
    """Threads, as Arrow releases the GIL.

    With `processes`, the build moves to worker processes at its first task that holds the GIL, and
    stays there: a file that had to be scanned in Python has to be read in Python too.
    """
    keep_freed_memory()
    count = workers or loky.cpu_count()
    processes = processes and count > 1 and not multiprocessing.current_process().daemon
    pool: Executor
    pool = threads = Pool(workers or count + 1)  # One more, as each waits for its writes.
    with ExitStack() as stack:

        def run(tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False) -> Iterator[T]:
            nonlocal pool
            if holds_gil and processes and pool is threads:
                # Unlike multiprocessing, loky neither forks threads nor reruns the user's script.
                pool = children = loky.ProcessPoolExecutor(
                    count, initializer=_end_with, initargs=(os.getpid(),)
                )
                stack.callback(children.shutdown, kill_workers=True)
            if pool is not threads:
                tasks = map(spelled_as_here, tasks)
            try:
                for future in submitted_ahead(tasks, pool.submit, lambda: 2 * count + 1):
                    yield future.result()
            except loky.BrokenProcessPool:
                raise MlindexError(
                    "A worker process died, perhaps for lack of memory. "
                    f"Try a lower {option('workers')}."
                ) from None

        try:
            yield run
        except Exception:
            threads.shutdown(wait=True)  # Or a task could write after the clean-up.
            raise
        else:
            # A thread that drops its DuckDB connection while Python exits aborts the process.
            threads.shutdown(wait=True)
        finally:
            threads.shutdown()


def keep_freed_memory() -> None:
    """Once glibc has freed something this large, it reuses the memory of each batch.

    Until then it hands that back to the system every time, which costs a tenth of a build.
    """
    bytes(30 << 20)


def _end_with(parent: int) -> None:
    """Have this worker exit when `parent` has, since a killed parent cannot stop its workers."""

    keep_freed_memory()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="mlindex-watch", daemon=True).start()
