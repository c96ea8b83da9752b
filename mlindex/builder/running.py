"""Where a build or an update runs its tasks, and the working files that they leave."""

import contextlib
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from mlindex.builder.commit import Transaction
from mlindex.builder.report import Report
from mlindex.builder.tasks import Journal
from mlindex.engine.local import local_engine
from mlindex.engine.pieces import Runner
from mlindex.engine.ray import ray_engine
from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.storage import Location, remove_files
from mlindex.wording import option

T = TypeVar("T")

ENGINES = ("local", "ray")
_PROCESS_BYTES = 16 << 20  # Less input than this is read before processes would have started.


class Needs(NamedTuple):
    """The `places` that tasks will read from, and whether they are best kept in `this_process`."""

    places: Sequence[Location | None] = ()
    this_process: bool = False


@dataclass(frozen=True)
class Work:
    """What the steps of one build or update share. `scratch` is removed when it ends."""

    journal: Journal
    scratch: Location
    report: Report
    _results: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def writer(self) -> str:
        """Text that is unique to this build."""
        return self.scratch.name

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
        return self.journal.index / f"rejects/{quote(name, safe='')[:64]}-{self.writer[:8]}.jsonl"

    def subfolder(self) -> Location:
        """A part of `scratch` that nothing else uses."""
        return self.scratch / uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Running:
    workers: int | None
    engine: str
    ray_address: str | None

    @classmethod
    def of(
        cls, *, workers: int | None = None, engine: str = "local", ray_address: str | None = None
    ) -> "Running":
        if engine not in ENGINES:
            raise unknown("engine", engine, ENGINES)
        if ray_address is not None and engine != "ray":
            raise ArgumentError(f"{option('ray_address')} needs {option('engine', 'ray')}.")
        count = None if workers is None else whole_number("workers", workers, 1)
        return cls(count, engine, ray_address)

    @contextlib.contextmanager
    def work(self, transaction: Transaction, report: Report, *needs: Needs) -> Iterator[Work]:
        """Start the engine. Commit inside the block, as finished tasks are forgotten after it."""
        abandoned = set[Location]()
        with transaction.writing() as scratch:
            try:
                with self._engine(scratch, needs) as run:
                    journal = Journal(transaction.folder, run, abandoned=abandoned)
                    yield Work(journal, scratch, report)
            finally:
                remove_files(abandoned)  # Only now, when no task can still be writing one.
        remove_files(journal.entries)

    def _engine(self, scratch: Location, needs: Sequence[Needs]) -> AbstractContextManager[Runner]:
        places = [scratch, *(place for one in needs for place in one.places)]
        private = any(place and place.connection.protocol == "memory" for place in places)
        if self.engine == "local":
            threads = private or any(one.this_process for one in needs)
            return local_engine(self.workers, processes=not threads)
        if private:
            raise ArgumentError("Ray's workers cannot see memory://. Use a store or a shared disk.")
        return ray_engine(self.ray_address, self.workers, scratch)
