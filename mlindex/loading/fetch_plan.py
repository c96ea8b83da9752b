"""From the paths that records name to reads, and from what those bring back to each record."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from mlindex.errors import ArgumentError
from mlindex.storage import Read
from mlindex.storage.ranges import MARK, Range

Content: TypeAlias = Callable[[], Any]  # Waits for a record's files, and gives them or raises.

# Ranges of a record that are at most this far apart are one request. It spans a tar's headers and
# a caption or two.
_ADJACENT_BYTES = 8 << 10


class _Slot:
    """One path of a record: a whole file, a range of one, or what is wrong with it."""

    def __init__(self, path: Any) -> None:
        self.part: Range | None = None
        self.error: ArgumentError | None = None
        self.read, self.offset = 0, 0  # Which read brings it, and where in that it lies.
        try:
            self.part = Range.parse(path) if isinstance(path, str) else None
        except ArgumentError as error:
            self.error = error

    def content(self, files: Sequence[Callable[[], bytes]]) -> bytes:
        if self.error:
            raise self.error
        data = files[self.read]()
        if self.part is None:
            return data
        return self.part.content(data[self.offset : self.offset + self.part.length])


class FetchPlan:
    """The reads that bring records' paths, which may lie in lists and dicts."""

    def __init__(self, paths: list[Any]) -> None:
        self.paths = paths
        are_whole_files = all(type(path) is str and MARK not in path for path in paths)
        self.reads: list[Read | str] = paths if are_whole_files else []
        self._slots = None if are_whole_files else list(map(self._add, paths))

    def contents(self, files: Sequence[Callable[[], bytes]]) -> list[Content]:
        """Each record's content, given what waits for each read."""
        if self._slots is None:
            return list(files)
        content = partial(_Slot.content, files=files)
        return [partial(_mapped, content, slots) for slots in self._slots]

    def _add(self, value: Any) -> Any:
        ranged: list[tuple[Range, _Slot]] = []

        def slot_of(path: Any) -> _Slot:
            slot = _Slot(path)
            if slot.part is not None:
                ranged.append((slot.part, slot))
            elif slot.error is None:
                slot.read = len(self.reads)
                self.reads.append(path)
            return slot

        slots = _mapped(slot_of, value)
        ranged.sort(key=lambda pair: pair[0][:2])
        while ranged:
            first, count = ranged[0][0], 0
            end = first.end
            for part, slot in ranged:
                if part.url != first.url or part.start > end + _ADJACENT_BYTES:
                    break
                slot.read, slot.offset = len(self.reads), part.start - first.start
                end, count = max(end, part.end), count + 1
            intact = partial(_all_intact, [part for part, _ in ranged[:count]])
            self.reads.append(Read(first.url, first.start, end - first.start, intact))
            del ranged[:count]
        return slots


def _all_intact(parts: Sequence[Range], data: bytes) -> bool:
    view, start = memoryview(data), parts[0].start
    return all(part.intact(view[part.start - start : part.end - start]) for part in parts)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to all that its lists and dicts hold, except None."""
    if isinstance(value, list | tuple):
        return [_mapped(function, item) for item in value]
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return None if value is None else function(value)
