"""Threads for concurrent requests."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

THREAD_PREFIX = "mlindex-"


def submitted_ahead(
    items: Iterable[S], submit: Callable[[S], T], window: Callable[[], int]
) -> Iterator[T]:
    """What `submit` returns for each item, while it keeps `window()` items submitted."""
    rest = iter(items)
    ahead: deque[T] = deque()
    while True:
        ahead.extend(map(submit, itertools.islice(rest, max(0, window() - len(ahead)))))
        if not ahead:
            return
        yield ahead.popleft()


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Run `function` in a thread of its own, which its caller is free to abandon."""
    pool = Pool(1)
    future = pool.submit(function)
    pool.shutdown(cancel_futures=False)
    return future


class Pool(Executor):
    """A first-in, first-out executor that never holds up Ctrl-C or exit.

    `ThreadPoolExecutor` joins its threads at exit, so one stalled request would hang the process.
    These are daemons, and leaving a `with` block drops the work that has not begun.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads: list[threading.Thread] = []
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._closed = self._cancelling = False
        self._lock = threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._closed:  # No thread would take it, and its caller would wait for ever.
                future.cancel()
                return future
            self._jobs.put((future, partial(fn, *args, **kwargs)))
            if len(self._threads) < self.size:
                thread = threading.Thread(target=self._work, name=f"{THREAD_PREFIX}io", daemon=True)
                self._threads.append(thread)
                thread.start()
        if self._cancelling:  # A shutdown may have come in between.
            future.cancel()
        return future

    def in_order(self, fn: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
        """Like `map`, but it runs only one item for each thread ahead of its caller."""
        futures = submitted_ahead(items, lambda item: self.submit(fn, item), lambda: self.size + 1)
        return (future.result() for future in futures)

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = True) -> None:
        # Without the lock, which a forked child may have inherited in its held state.
        self._closed = True
        self._cancelling |= cancel_futures
        self._jobs.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _work(self) -> None:
        while job := self._jobs.get():
            future, request = job
            if self._cancelling:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(request())
                except BaseException as error:
                    future.set_exception(error)
            del job, future, request  # An idle thread must not keep the last result alive.
        self._jobs.put(None)  # For the next thread.
