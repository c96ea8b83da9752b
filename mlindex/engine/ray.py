"""Running tasks on a Ray cluster."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mlindex.engine.local import keep_freed_memory
from mlindex.engine.pieces import Runner
from mlindex.errors import ArgumentError, MissingExtraError, MlindexError
from mlindex.storage import Location, submitted_ahead
from mlindex.wording import option, spelled_as_here

T = TypeVar("T")

_RETRIES = 5  # For a task whose worker or node died. One that raises is not run again.


@contextmanager
def ray_engine(address: str | None, workers: int | None, scratch: Location) -> Iterator[Runner]:
    """Use the Ray that this process is connected to, or else connect until the block ends."""
    try:
        import ray
    except ImportError as error:
        raise MissingExtraError.of(option("engine", "ray"), "ray", "ray") from error

    ours = not ray.is_initialized()
    if ours:
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise MlindexError(f"Could not connect to Ray: {error}") from None
    elif address is not None:
        raise ArgumentError(
            f"This process is already connected to Ray. Leave out {option('ray_address')}."
        )
    # By default, short tasks may queue on one node while another stands idle.
    remote = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(_run)
    marker = scratch / "shared" if scratch.on_disk else None
    running = set()

    def submit(task: Callable[[], Any]) -> Any:
        running.add(handle := remote.remote(spelled_as_here(task), marker))
        return handle

    def window() -> int:
        # More tasks than cores, which also tells an autoscaler that there is work waiting.
        return workers or 2 * int(ray.cluster_resources().get("CPU", 0)) + 2

    def run(tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False) -> Iterator[T]:
        for handle in submitted_ahead(tasks, submit, window):
            try:
                result = ray.get(handle)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                if isinstance(cause, MlindexError):
                    raise cause from None
                raise MlindexError(f"A task failed on Ray: {error}") from error
            running.discard(handle)
            yield result

    def wait() -> None:
        # Or a task could write after the clean-up. None is cancelled, as Ray aborts this process
        # if a cancelled task's answer is already on its way.
        if running:
            ray.wait(list(running), num_returns=len(running), fetch_local=False)

    try:
        if marker is not None:
            marker.write(b"")
        yield run
    except Exception:
        wait()
        raise
    finally:
        if ours:
            ray.shutdown()


def _run(task: Callable[[], T], marker: Location | None) -> T:
    # A node that wrote leaves to a disk of its own would leave an index without them.
    if marker is not None and not marker.exists():
        raise ArgumentError(
            f"A Ray node cannot see {marker.parent.parent.parent}. "
            "Build on a store, or on a disk that every node mounts."
        )
    keep_freed_memory()
    return task()
