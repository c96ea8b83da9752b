"""Concurrent reading of the files, and parts of files, that a batch's records name."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from mlindex.errors import ArgumentError, unknown
from mlindex.loading.fetch_skipping import Skipping
from mlindex.manifests import MARK, Range
from mlindex.storage import Read, StorageOptions
from mlindex.storage.redact import redact
from mlindex.stream.options import ReadOptions

Content: TypeAlias = Callable[[], Any]  # Waits for a record's files, and gives them or raises.

POSITIONS_ADVICE = (
    "A RecordDataset takes records, and a number is a position. Use a sampler of records, such as "
    "MultiLevelBatchSampler, or give a sampler of positions a dataset with rows, such as an Index."
)

# Ranges of a record that are at most this far apart are one request. It spans a tar's headers and
# a caption or two.
_ADJACENT_BYTES = 8 << 10


class Fetcher:
    """It holds no thread or client between batches, so it can be forked and pickled."""

    def __init__(
        self, fetch: str | Sequence[str] | None, options: StorageOptions | None, read: ReadOptions
    ) -> None:
        fields = [] if fetch is None else [fetch] if isinstance(fetch, str) else fetch
        names = isinstance(fields, Sequence) and all(isinstance(name, str) for name in fields)
        if not names or (fetch is not None and not fetch):
            raise ArgumentError(f"fetch must be a field's name or a list of them, not {fetch!r}.")
        if not isinstance(options, Mapping | None):
            kind = type(options).__name__
            raise ArgumentError(f"storage_options must be a dict, not of type {kind}.")
        if options and not fields:
            raise ArgumentError("storage_options are for the files that fetch names. Pass fetch.")
        if not isinstance(read, ReadOptions):
            raise ArgumentError(f"read must be a ReadOptions, not {read!r}.")
        self.fields, self._by_field = list(dict.fromkeys(fields)), not isinstance(fetch, str)
        self._options, self._reader = dict(options or {}), read.file_reader(options)
        self._skipping = Skipping(self._reader, read)

    @contextlib.contextmanager
    def reading(
        self, records: Sequence[Any], *, skipping: bool = False, vital: bool = False
    ) -> Iterator[Sequence[Content | None]]:
        """Begin to read all files. Each record gets its content, or None if nothing is fetched.

        If `skipping`, a file that keeps failing is given up early, unless the batch is `vital` and
        would be left empty.
        """
        if not self.fields:
            yield [None] * len(records)
            return
        values = self._paths(records)
        plan = None if all(type(v) is str and MARK not in v for v in values) else _Plan(values)
        reads = values if plan is None else plan.reads
        read = partial(self._skipping.reading, vital=vital) if skipping else self._reader.reading
        with read(reads) as results:
            files = [result.result for result in results]
            yield files if plan is None else plan.contents(files)

    def arrow_type(self, schema: pa.Schema) -> pa.DataType | None:
        """The type of the contents, so that it does not depend on which paths are null."""
        types = {name: _bytes_type(schema.field(name).type) for name in self.fields}
        if any(kind is None for kind in types.values()):
            return None
        return pa.struct(types) if self._by_field else types[self.fields[0]]

    def redact(self, text: str) -> str:
        return redact(text, self._options)

    def _paths(self, records: Sequence[Any]) -> list[Any]:
        if not self._by_field:
            name = self.fields[0]
            paths = [record[name] for record in records if type(record) is dict and name in record]
            if len(paths) == len(records):
                return paths
        return list(map(self._paths_of, records))

    def _paths_of(self, record: Any) -> Any:
        if isinstance(record, numbers.Integral):
            raise ArgumentError(f"fetch needs records that are dicts. {POSITIONS_ADVICE}")
        if not isinstance(record, Mapping):
            raise ArgumentError(
                f"fetch needs records that are dicts, and this one is a {type(record).__name__}. "
                "Give the loader a sampler of records as batch_sampler, with record_format='dict'."
            )
        for name in self.fields:
            if name not in record:
                raise unknown("field to fetch", name, record)
        paths = {name: record[name] for name in self.fields}
        return paths if self._by_field else paths[self.fields[0]]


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


class _Plan:
    """The reads that bring records' paths, which may lie in lists and dicts."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.reads: list[Read | str] = []
        self._slots = list(map(self._add, values))

    def contents(self, files: Sequence[Callable[[], bytes]]) -> list[Content]:
        """Each record's content, given what waits for each read."""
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


def _bytes_type(paths: pa.DataType) -> pa.DataType | None:
    if pa.types.is_list(paths):
        items = _bytes_type(paths.value_type)
        return None if items is None else pa.large_list(items)
    return pa.large_binary() if pa.types.is_string(paths) or pa.types.is_null(paths) else None
