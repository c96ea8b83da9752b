"""Running tasks on this machine's cores."""

import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from joblib.externals import loky

from mlindex.errors import MlindexError
from mlindex.manifests import Runner
from mlindex.storage import Pool

T = TypeVar("T")
H = TypeVar("H")


def in_order(
    tasks: Iterable[T], submit: Callable[[T], H], window: Callable[[], int]
) -> Iterator[H]:
    """What `submit` returns for each task, while it keeps `window()` tasks ahead."""
    rest = iter(tasks)
    ahead: deque[H] = deque()
    while True:
        ahead.extend(map(submit, itertools.islice(rest, max(0, window() - len(ahead)))))
        if not ahead:
            return
        yield ahead.popleft()


@contextmanager
def local_engine(workers: int | None, *, processes: bool) -> Iterator[Runner]:
    """Threads, as Arrow releases the GIL.

    With `processes`, the first pure Python task moves the rest of the build to those: records that
    took Python to scan will take it to read, too.
    """
    count = workers or loky.cpu_count()
    processes = processes and count > 1 and not multiprocessing.current_process().daemon
    pool: Executor
    pool = threads = Pool(workers or count + 1)  # One more, as each waits for its writes.
    with ExitStack() as stack:

        def run(tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False) -> Iterator[T]:
            nonlocal pool
            if holds_gil and processes and pool is threads:
                # Unlike multiprocessing, loky neither forks threads nor reruns the user's script.
                pool = children = loky.ProcessPoolExecutor(count)
                stack.callback(children.shutdown, kill_workers=True)
            try:
                for future in in_order(tasks, pool.submit, lambda: 2 * count + 1):
                    yield future.result()
            except loky.BrokenProcessPool:
                raise MlindexError(
                    "A worker process died, perhaps for lack of memory. Try fewer --workers."
                ) from None

        try:
            yield run
        except Exception:
            threads.shutdown(wait=True)  # A running task would write behind the clean-up.
            raise
        finally:
            threads.shutdown()
