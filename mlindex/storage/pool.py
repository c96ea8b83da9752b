"""Threads for concurrent requests."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Pool(Executor):
    """A first-in, first-out executor that never holds up Ctrl-C or exit.

    `ThreadPoolExecutor` joins its threads at exit, so one stalled request would hang the process.
    These are daemons, and leaving a `with` block drops the work that has not begun.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._threads: list[threading.Thread] = []
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        if len(self._threads) < self._size:
            self._threads.append(
                threading.Thread(target=self._work, name="mlindex-io", daemon=True)
            )
            self._threads[-1].start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = True) -> None:
        self._closed = cancel_futures
        for _ in self._threads:
            self._jobs.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _work(self) -> None:
        while job := self._jobs.get():
            future, request = job
            if self._closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(request())
                except BaseException as error:
                    future.set_exception(error)
            del job, future, request  # An idle thread must not keep the last result alive.
