"""Where a build or an update runs its tasks, and what those share."""

import contextlib
import uuid
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from mlindex.engine.local import local_engine
from mlindex.engine.pieces import Runner
from mlindex.engine.ray import ray_engine
from mlindex.engine.report import Report
from mlindex.engine.tasks import Journal, Output, Task
from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.storage import Location, remove_files
from mlindex.wording import option

T = TypeVar("T")

ENGINES = ("local", "ray")
_PROCESS_BYTES = 16 << 20  # Less input than this is read before processes would have started.


class Needs(NamedTuple):
    """The `locations` that tasks will read, and whether they are best kept in `this_process`."""

    locations: Sequence[Location | None] = ()
    this_process: bool = False


@dataclass(frozen=True)
class Work:
    """What the steps of one build or update share. `scratch` is removed when it ends."""

    journal: Journal
    scratch: Location
    report: Report
    _results: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def index(self) -> Location:
        return self.journal.index

    @property
    def writer(self) -> str:
        """Text that is unique to this build."""
        return self.scratch.name

    def outputs(
        self, tasks: Sequence[Task[T]], title: str, *, holds_gil: bool = False
    ) -> Generator[Output[T], None, None]:
        """The tasks' outputs in order, under a progress bar."""
        with self.report.bar(title, sum(task.rows for task in tasks)) as progress:
            outputs = self.journal.outputs(tasks, holds_gil=holds_gil)
            for task, output in zip(tasks, outputs, strict=True):
                progress(task.rows)
                yield output

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """`map` on the engine, for work that writes nothing and so is not in the journal."""
        return self.journal.run(partial(function, item) for item in items)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, which is kept for the other sources that ask for `key`."""
        if key not in self._results:
            self._results[key] = make()
        result: T = self._results[key]
        return result

    def reader(self, input_bytes: int) -> Runner:
        """What runs the first pass over so many bytes."""

        def run(tasks: Iterable[Callable[[], T]], /, *, holds_gil: bool = False) -> Iterator[T]:
            return self.journal.run(tasks, holds_gil=holds_gil and input_bytes >= _PROCESS_BYTES)

        return run

    def rejects(self, name: str) -> Location:
        """Where the bad rows of the source or file `name` are listed."""
        return self.index / f"rejects/{quote(name, safe='')[:64]}-{self.writer[:8]}.jsonl"

    def subfolder(self) -> Location:
        """A part of `scratch` that nothing else uses."""
        return self.scratch / uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Engine:
    name: str
    workers: int | None
    ray_address: str | None

    @classmethod
    def of(cls, name: str, workers: int | None, ray_address: str | None) -> "Engine":
        if name not in ENGINES:
            raise unknown("engine", name, ENGINES)
        if ray_address is not None and name != "ray":
            raise ArgumentError(f"{option('ray_address')} needs {option('engine', 'ray')}.")
        count = None if workers is None else whole_number("workers", workers, 1)
        return cls(name, count, ray_address)

    @contextlib.contextmanager
    def work(
        self, index: Location, scratch: Location, report: Report, needs: Sequence[Needs]
    ) -> Iterator[Work]:
        """Start the engine. Commit inside the block, as finished tasks are forgotten after it."""
        with self._start(scratch, needs) as run:
            journal = Journal(index, run)
            yield Work(journal, scratch, report)
        remove_files(journal.entries)

    def _start(self, scratch: Location, needs: Sequence[Needs]) -> AbstractContextManager[Runner]:
        locations = [scratch, *(location for one in needs for location in one.locations)]
        private = any(one and one.connection.protocol == "memory" for one in locations)
        if self.name == "local":
            threads = private or any(one.this_process for one in needs)
            return local_engine(self.workers, processes=not threads)
        if private:
            raise ArgumentError("Ray's workers cannot see memory://. Use a store or a shared disk.")
        return ray_engine(self.ray_address, self.workers, scratch)
