"""Running tasks on this machine's cores."""

import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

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
    """Threads, as Arrow releases the GIL. With `processes`, pure Python tasks get those instead."""
    count = workers or loky.cpu_count()
    processes = processes and count > 1 and not multiprocessing.current_process().daemon
    threads = Pool(count)
    with ExitStack() as stack:

        @cache
        def process_pool() -> Any:
            # Unlike multiprocessing, loky neither forks threads nor runs the user's script again.
            pool = loky.ProcessPoolExecutor(count)
            stack.callback(pool.shutdown, kill_workers=True)
            return pool

        def run(tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False) -> Iterator[T]:
            def submit(task: Callable[[], T]) -> Future[T]:
                pool = process_pool() if holds_gil and processes else threads
                return pool.submit(task)

            try:
                for future in in_order(tasks, submit, lambda: 2 * count + 1):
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
