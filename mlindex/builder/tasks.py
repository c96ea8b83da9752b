"""What all tasks share: how pieces are dealt out, and how a killed build's work is found again."""

import base64
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from mlindex import __version__
from mlindex.engine.pieces import Piece, Runner
from mlindex.errors import ManifestError, NotFoundError
from mlindex.index.node import Branch, Node, file_id
from mlindex.storage import Location

T = TypeVar("T")

TASK_BYTES = 64 << 20  # Of decoded records: what one task is given, and may hold at once.

_REFRESH_SECONDS = 12 * 3600


@dataclass(frozen=True)
class Output:
    """The blocks that a task wrote, packed as a branch, and plain JSON `details` about them."""

    blocks: bytes
    rows: int
    details: Any
    reused: bool = False

    def nodes(self) -> Iterator[Node]:
        branch = Branch(Node(b"", self.rows, 0, 0, len(self.blocks), 1), self.blocks)
        return map(branch.child, range(len(branch)))


class Task(Protocol):
    @property
    def key(self) -> str:
        """Tasks with one key write the same records."""

    @property
    def folder(self) -> Location:
        """What its nodes' paths are relative to: the index, or the build's scratch folder."""

    def __call__(self) -> Output: ...


def key_of(*parts: object) -> str:
    return file_id(repr((__version__, parts)).encode()).hex()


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


def read_pieces(pieces: Iterable[Piece]) -> Iterator[pa.RecordBatch]:
    """The pieces' batches, none of them empty."""
    for piece in pieces:
        rows = 0
        for batch in piece.read():
            rows += batch.num_rows
            if batch.num_rows:
                yield batch
        if rows != piece.rows:
            raise ManifestError(
                f"An input changed during the build: a part with {piece.rows:,} records now has "
                f"{rows:,}. Build again once nothing is writing to it."
            )


@dataclass
class Journal:
    """Runs tasks, and keeps each one's output in INDEX/tasks/ until the build is committed."""

    index: Location
    run: Runner
    reused: int = 0
    entries: set[Location] = field(default_factory=set)
    abandoned: set[Location] = field(default_factory=set)

    def outputs(self, tasks: Iterable[Task], *, holds_gil: bool = False) -> Iterator[Output]:
        def call(task: Task) -> Callable[[], Output]:
            entry = self.index / f"tasks/{task.key}.json"
            if entry in self.entries:  # Two sources have the same records.
                return task
            self.entries.add(entry)
            return partial(_reuse_or_run, task, self.index, entry)

        for output in self.run(map(call, tasks), holds_gil=holds_gil):
            self.reused += output.reused
            yield output

    def abandon(self) -> None:
        """Give up the tasks so far. No later build needs them, whatever becomes of this one."""
        self.abandoned |= self.entries
        self.reused = 0


def _reuse_or_run(task: Task, index: Location, entry: Location) -> Output:
    try:
        if output := _reuse(task, index, entry):
            return output
    except NotFoundError:
        pass
    output = task()
    body = {
        "folder": task.folder.path.removeprefix(index.path),
        "blocks": base64.b64encode(output.blocks).decode(),
        "rows": output.rows,
        "details": output.details,
    }
    entry.write(json.dumps({"checksum": key_of(json.dumps(body)), "output": body}).encode())
    return output


def _reuse(task: Task, index: Location, entry: Location) -> Output | None:
    """The output in `entry`, if it and all its files are whole."""
    try:
        saved = json.loads(entry.read())
        body = saved["output"]
        if saved["checksum"] != key_of(json.dumps(body)):
            return None
    except (ValueError, KeyError, TypeError):
        return None
    if not re.fullmatch(r"(/scratch/[0-9a-f]{32})?", body["folder"]):
        return None
    output = Output(base64.b64decode(body["blocks"]), body["rows"], body["details"], reused=True)
    for path, name in {node.path: node.file for node in output.nodes()}.items():
        found, wanted = index / f"{body['folder']}/{path}".lstrip("/"), task.folder / path
        if body["folder"] and not found.exists():
            found = index / path  # It waited in the scratch folder for a guess to be confirmed.
        data = found.read()
        if file_id(data) != name:
            return None
        # Another build may yet delete its spills, and gc spares only young unused files.
        if found != wanted or time.time() - (found.info().modified or 0) > _REFRESH_SECONDS:
            wanted.write(data)
    return output
