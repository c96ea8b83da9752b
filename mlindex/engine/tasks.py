"""`Task`: work whose output is files that are named by their content, and so can be run twice.

The journal keeps each output until the commit, so that a killed build's work is found again.
"""

import re
import time
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import msgspec
import pyarrow as pa

from mlindex.engine.pieces import Runner, key_of
from mlindex.errors import NotFoundError
from mlindex.index.leaf import encode_leaf
from mlindex.index.node import Node, file_id
from mlindex.storage import Location

T = TypeVar("T")

TASK_BYTES = 64 << 20  # Of decoded records: what one task is given, and may hold at once.

_REFRESH_SECONDS = 12 * 3600


class Block(NamedTuple):
    node: Node
    decoded_bytes: int


@dataclass(frozen=True)
class Output(Generic[T]):
    """The blocks that a task wrote, and what else it found."""

    blocks: list[Block]
    result: T


@dataclass(frozen=True)
class Task(ABC, Generic[T]):
    """Work that writes files, and that a restarted build need not do again.

    A subclass is a frozen dataclass whose fields say all that the work depends on: their hash is
    its key in the journal. `folder` is where it writes, the index or scratch. T is the type of its
    result, which must be plain data, since the journal keeps it as JSON.
    """

    folder: Location = field(compare=False)

    @property
    @abstractmethod
    def rows(self) -> int:
        """How many records it reads, for the progress bar."""

    @abstractmethod
    def __call__(self) -> Output[T]: ...

    def spill(self, batches: Iterable[pa.RecordBatch], *, compress: bool = True) -> list[Block]:
        """Write a block for each batch that has rows."""
        blocks: list[Block] = []
        sized = ((batch, batch.nbytes) for batch in batches if batch.num_rows)
        # Uncompressed files are written while their records are still in the processor's cache.
        for held in grouped(sized, lambda one: one[1], TASK_BYTES if compress else TASK_BYTES / 8):
            data, nodes = encode_leaf(held[0][0].schema, (b for b, _ in held), compress=compress)
            (self.folder / nodes[0].path).write_unsynced(data)
            blocks += map(Block, nodes, (size for _, size in held))
            held.clear()
        return blocks


def grouped(
    items: Iterable[T], size: Callable[[T], float], limit: float | None = None
) -> Iterator[list[T]]:
    """Consecutive items, as many at a time as fit in `limit` or a task, and at least one."""
    group: list[T] = []
    total = 0.0
    for item in items:
        more = size(item)
        if group and total + more > (limit or TASK_BYTES):
            yield group
            group, total = [], 0
        group.append(item)
        total += more
    if group:
        yield group


@dataclass(frozen=True)
class _JournalEntry:
    """An output as a file. `folder` is its task's, relative to the index."""

    folder: str
    output: msgspec.Raw
    checksum: str


@dataclass
class Journal:
    """Runs tasks, and keeps each one's output in INDEX/tasks/."""

    index: Location
    run: Runner
    reused: int = 0
    entries: set[Location] = field(default_factory=set)

    def outputs(self, tasks: Iterable[Task[T]], *, holds_gil: bool = False) -> Iterator[Output[T]]:
        def call(task: Task[T]) -> Callable[[], tuple[Output[T], bool]]:
            entry = self.index / f"tasks/{key_of(task)}.json"
            is_first = entry not in self.entries  # Two sources may have the same records.
            self.entries.add(entry)
            return partial(_reuse_or_run, task, self.index, entry if is_first else None)

        for output, reused in self.run(map(call, tasks), holds_gil=holds_gil):
            self.reused += reused
            yield output


def _reuse_or_run(task: Task[T], index: Location, file: Location | None) -> tuple[Output[T], bool]:
    if file is None:
        return task(), False
    try:
        if output := _reuse(task, index, file):
            return output, True
    except (NotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        pass
    output = task()
    folder, data = task.folder.path.removeprefix(index.path), msgspec.json.encode(output)
    entry = _JournalEntry(folder, msgspec.Raw(data), key_of(folder, data))
    file.write_unsynced(msgspec.json.encode(entry))
    return output, False


def _reuse(task: Task[T], index: Location, file: Location) -> Output[T] | None:
    """The output in `file`, if it and all its blocks are whole."""
    entry = msgspec.json.decode(file.read(), type=_JournalEntry)
    is_whole = entry.checksum == key_of(entry.folder, bytes(entry.output))
    if not (is_whole and re.fullmatch(r"(/scratch/[0-9a-f]{32})?", entry.folder)):
        return None
    (kind,) = typing.get_args(type(task).__orig_bases__[0])  # type: ignore[attr-defined]
    output: Output[T] = msgspec.json.decode(entry.output, type=Output[kind])  # type: ignore[valid-type]
    for path, name in {node.path: node.file for node, _ in output.blocks}.items():
        found, wanted = index / f"{entry.folder}/{path}".lstrip("/"), task.folder / path
        data = found.read()
        if file_id(data) != name:
            return None
        # Another build may yet delete its spills, and gc spares only young unused files.
        if found != wanted or time.time() - (found.info().modified or 0) > _REFRESH_SECONDS:
            wanted.write(data)
    return output
