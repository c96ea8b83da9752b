"""Concurrent reading of the files, and parts of files, that a batch's records name.

A DataLoader gives a worker one batch at a time, so each would begin with a wait for the store. It
deals the batches out in turn, though. So the Loader knows which one a worker gets next, and sends
that one's paths along. They are only a hint: reads are used for no other paths than their own.
If the paths are ranges of remote files, the Loader also looks further ahead, for their clumps.
"""

import contextlib
import functools
import io
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from operator import call
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, get_args

import pyarrow as pa

from mlindex.errors import ArgumentError, CorruptIndexError, NotFoundError, StorageError, unknown
from mlindex.loading.batches import is_whole, records_of
from mlindex.loading.clumps import ClumpPlanner, Handover, SharedReading, Spool
from mlindex.storage import FileReader, Read, Result, RetryPolicy, StorageOptions
from mlindex.storage.credentials import redact
from mlindex.storage.ranges import MARK, Range
from mlindex.storage.reader import CLUMP_RECORDS, REQUEST_BYTES, LazyFile
from mlindex.storage.urls import is_remote, origin_of
from mlindex.storage.web_records import WebRecord, check_allowed
from mlindex.stream.options import ReadOptions

Content: TypeAlias = Callable[[], Any]  # Waits for a record's files, and gives them or raises.
FetchAs: TypeAlias = Literal["bytes", "file"]
Remap: TypeAlias = Mapping[str, str | os.PathLike[str]]

_SMALL_MEMBER_BYTES = 1 << 20  # Reading parts of a smaller one would take longer than reading all.
_SKIP_DEADLINE = 2.0
_SKIP_SILENCE = 3.0
_MOST_ORIGINS = 4096  # A list of web addresses may have millions of hosts.
# A clump's records come from one of max(1,024, 4 G) lanes, which take turns.
_RECORDS_AHEAD, _BATCHES_AHEAD = CLUMP_RECORDS * 1024, CLUMP_RECORDS * 4
_DRAWN_AT_ONCE = 16  # Batches. No step waits for all the records ahead.
POSITIONS_ADVICE = (
    "A RecordDataset takes records, and a number is a position. Use a sampler of records, such as "
    "MultiLevelBatchSampler, or give a sampler of positions a dataset with rows, such as an Index."
)


class Hinted(NamedTuple):
    """What a Loader asks a RecordDataset for, in place of the bare `records`.

    `upcoming` has the paths of the next batch that this process will load, if they are known.
    """

    records: Any
    lookahead: "_Lookahead"
    handover: Handover | None
    upcoming: list[Any] | None = None
    upcoming_handover: Handover | None = None


class Fetcher:
    """It holds no thread or client between batches, so it can be forked and pickled."""

    def __init__(
        self,
        fetch: str | Sequence[str] | None,
        options: StorageOptions | None,
        read: ReadOptions,
        remap: Remap | None = None,
        fetch_as: FetchAs = "bytes",
    ) -> None:
        fields = [] if fetch is None else [fetch] if isinstance(fetch, str) else fetch
        names = isinstance(fields, Sequence) and all(isinstance(name, str) for name in fields)
        if not names or (fetch is not None and not fetch):
            raise ArgumentError(f"fetch must be a field's name or a list of them, not {fetch!r}.")
        if fetch_as not in get_args(FetchAs):
            raise unknown("fetch_as", fetch_as, get_args(FetchAs))
        if not fields and (options or remap or fetch_as == "file"):
            raise ArgumentError(
                "storage_options, remap and fetch_as are for files that fetch names. Pass fetch."
            )
        if not isinstance(read, ReadOptions):
            raise ArgumentError(f"read must be a ReadOptions, not {read!r}.")
        self.fields, self._by_field = list(dict.fromkeys(fields)), not isinstance(fetch, str)
        self._reader, self._options = read.file_reader(options), dict(options or {})
        self._remap, self._as_files = _checked_remap(remap), fetch_as == "file"
        self._patience, self._memory_bytes = _Patience(self._reader, read), read.memory_bytes

    @contextlib.contextmanager
    def reading(
        self,
        records: Sequence[Any],
        hint: Hinted | None = None,
        *,
        skipping: bool = False,
        vital: bool = False,
    ) -> Iterator[Sequence[Content | None]]:
        """Begin to read all files. Each record gets its content, or None if nothing is fetched.

        If `skipping`, a file that keeps failing is given up early, unless the batch is `vital` and
        would be left empty. With a `hint`, the next batch's files are read while the block runs.
        """
        if not self.fields:
            yield [None] * len(records)
            return
        policy = self._patience.brief if skipping else None
        begin = partial(_BatchFiles, self._reader, policy, self._as_files)
        wanted = self._paths(records), hint.handover if hint else None
        files = (hint.lookahead.take(wanted) if hint else None) or begin(*wanted)
        with files.shared:
            if skipping:
                self._patience.settle(files, vital=vital)
            if hint and hint.upcoming and (files.is_slow or hint.upcoming_handover):
                for result in files.results:  # So that no more than `concurrency` are in flight.
                    with contextlib.suppress(Exception):  # It is raised again for its record.
                        result.result()
                with contextlib.suppress(ArgumentError):  # It is raised again in its batch's turn.
                    hint.lookahead.hold(begin(hint.upcoming, hint.upcoming_handover))
            yield files.contents
            files.shared.finish()

    def hinted(
        self, batches: Iterator[Any], spool: Spool, workers: int, in_flight: int
    ) -> Iterator[Hinted]:
        """Each batch, with the paths of the one that its worker gets after it.

        At most `in_flight` batches are being loaded at a time, including the one that is asked for.
        """
        turn = max(1, workers)
        drawn = deque[tuple[Any, list[Any] | None]]()  # Batches with their paths.
        handovers = deque[Handover | None]()  # Those of the first batches in `drawn`.
        planner, wanted = ClumpPlanner(spool, self._memory_bytes), turn + 1
        with contextlib.closing(_Lookahead()) as lookahead:
            for number in itertools.count():
                if number >= in_flight:
                    planner.release()
                lacking = max(0, wanted - len(drawn))
                for batch in itertools.islice(batches, min(lacking, turn + _DRAWN_AT_ONCE)):
                    paths = None
                    with contextlib.suppress(Exception):  # It is raised again in that batch's turn.
                        records = records_of(batch, self.fields) if is_whole(batch) else batch
                        paths = self._paths(records)
                    drawn.append((batch, paths))
                    planner.add(parts := self._remote_ranges(paths))
                    if paths and parts and spool.is_open:
                        wanted = turn + max(_BATCHES_AHEAD, _RECORDS_AHEAD // len(paths))
                if not drawn:
                    return
                while len(handovers) < min(len(drawn), turn + 1):
                    handovers.append(planner.plan())
                upcoming = (drawn[turn][1], handovers[turn]) if len(drawn) > turn else ()
                yield Hinted(drawn.popleft()[0], lookahead, handovers.popleft(), *upcoming)

    def arrow_type(self, schema: pa.Schema) -> pa.DataType | None:
        """The type of the contents, so that it does not depend on which paths are null."""
        if self._as_files:
            raise ArgumentError(
                "An Arrow batch cannot hold files. With fetch_as='file', give the sampler another "
                "record_format."
            )
        types = {name: _bytes_type(schema.field(name).type) for name in self.fields}
        if any(kind is None for kind in types.values()):
            return None
        return pa.struct(types) if self._by_field else types[self.fields[0]]

    def redact(self, text: str) -> str:
        return redact(text, self._options)

    def _paths(self, records: Sequence[Any]) -> list[Any]:
        """What to read for each record's fields. A path that may not be read becomes its error."""
        if not self._by_field and not self._remap:
            name = self.fields[0]
            paths = [record[name] for record in records if type(record) is dict and name in record]
            if len(paths) == len(records):
                return paths
        return list(map(self._paths_of, records))

    def _remote_ranges(self, paths: list[Any] | None) -> list[Range]:
        """Those of a batch's `paths` that may share a request to a store.

        It also stops at a second host for the credentials, which no one worker might see.
        """
        found = []

        def note(path: Any) -> None:
            if not isinstance(path, str):
                return
            self._reader.admit(path)
            if MARK in path and is_remote(path):
                with contextlib.suppress(ArgumentError):  # It is raised again for its record.
                    part = Range.parse(path)
                    is_short = part is not None and 0 < part.length < REQUEST_BYTES
                    if part and is_short and (not self._as_files or _is_read_whole(part)):
                        found.append(part)

        _mapped(note, paths)
        return found

    def _paths_of(self, record: Any) -> Any:
        if isinstance(record, Integral):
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
        found = paths if self._by_field else paths[self.fields[0]]
        if self._remap:
            found = _mapped(self._remapped, found)
        if isinstance(record, WebRecord):
            found = _mapped(partial(_allowed, (*record.prefixes, *self._remap.values())), found)
        return found

    def _remapped(self, path: Any) -> Any:
        for old, new in self._remap.items():
            if isinstance(path, str) and path.startswith(old):
                return new + path.removeprefix(old)
        return path


class _BatchFiles:
    """The reads that bring a batch's `paths`, which may lie in lists and dicts.

    `contents` has one for each record. Closing `shared` drops the reads that are unfinished.
    """

    def __init__(
        self,
        reader: FileReader,
        policy: RetryPolicy | None,
        as_files: bool,
        paths: list[Any],
        handover: Handover | None,
    ) -> None:
        self._reader, self.shared = reader, SharedReading(reader)
        self.wanted, self._as_files = (paths, handover), as_files
        self.reads: list[Read | str] = []
        self.results: list[Result] = []
        self.contents: list[Content] = [
            self._add(path)
            if type(path) is str
            else partial(_mapped, call, _mapped(self._add, path))
            for path in paths
        ]
        try:
            self.results += self.shared.begin(self.reads, policy, handover)
        except BaseException:
            self.shared.close()
            raise
        self.is_slow = not all(result.done() for result in self.results)

    def _add(self, path: Any) -> Content:
        if isinstance(path, ArgumentError):
            return partial(_raise, path)
        try:
            part = Range.parse(path) if isinstance(path, str) and MARK in path else None
        except ArgumentError as error:
            return partial(_raise, error)
        if self._as_files and not (part and _is_read_whole(part)):
            return partial(LazyFile, self._reader, part.url if part else path, part)
        self.reads.append(Read.of(part) if part else path)
        return partial(_content, self.results, len(self.reads) - 1, part, self._as_files)


class _Lookahead:
    """Holds what one process has begun to read for one Loader's next batch."""

    def __init__(self) -> None:
        self._begun: dict[int, _BatchFiles] = {}  # By process: a forked child must not touch any.

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_this_worker, ()

    def hold(self, files: _BatchFiles) -> None:
        self.close()
        self._begun[os.getpid()] = files

    def take(self, wanted: tuple[list[Any], Handover | None]) -> _BatchFiles | None:
        """What is held, if it reads just what is `wanted`. Anything else is dropped."""
        if (files := self._begun.get(os.getpid())) and files.wanted != wanted:
            self.close()
        return self._begun.pop(os.getpid(), None)

    def close(self) -> None:
        if files := self._begun.pop(os.getpid(), None):
            files.shared.close()


@functools.cache
def _of_this_worker() -> _Lookahead:
    """A worker serves one Loader, so all the batches that are sent to it share one."""
    return _Lookahead()


class _Patience:
    """How long `on_error="skip"` waits for a file.

    One dead address must not hold up a batch, and an outage must not cost batch after batch. To
    tell them apart, a file that was read from the same bucket or host before is asked for again.
    If that one answers, the fault is the file's own.
    """

    def __init__(self, reader: FileReader, read: ReadOptions) -> None:
        self._reader, self._patient, usual = reader, read.retry_policy, RetryPolicy()
        self.brief = self._patient
        # Settings that the user has changed are kept.
        if read.retry_policy.retries <= usual.retries and read.deadline == usual.deadline:
            silence = _SKIP_SILENCE if read.timeout == usual.timeout else None
            self.brief = replace(self._patient, deadline=_SKIP_DEADLINE, silence=silence)
        self._once = replace(self.brief, retries=0)
        self._good: dict[str, str] = {}  # A path that was read, by its bucket or host.

    def settle(self, files: _BatchFiles, *, vital: bool) -> None:
        """Of the results that were begun with `brief`, replace those that deserve another try.

        A `vital` batch is not given up early if all of it fails.
        """
        reads, failed = files.reads, self._failures(files) if self.brief != self._patient else {}
        all_failed = sum(map(len, failed.values())) == len(reads)
        again: dict[RetryPolicy, list[int]] = {self._patient: [], self._once: []}
        for origin, numbers in failed.items():
            # It is forgotten, so that a host that has gone for good is waited for only once.
            good = self._good.pop(origin, None)
            if good is None:
                again[self._patient] += numbers if vital and all_failed else []
            elif _is_minor_site(origin, len(numbers) / len(reads)) or self._answers(good):
                self._good[origin] = good
                again[self._once] += numbers
            else:
                again[self._patient] += numbers
        for policy, numbers in again.items():
            results = files.shared.begin([reads[number] for number in numbers], policy)
            for number, result in zip(numbers, results, strict=True):
                files.results[number] = result
        if failed:
            self._failures(files)

    def _failures(self, files: _BatchFiles) -> dict[str, list[int]]:
        """Wait for the remote reads and note the good ones. Return those whose fault may pass."""
        failed = dict[str, list[int]]()
        if len(self._good) > _MOST_ORIGINS:
            self._good.clear()
        for number, (read, result) in enumerate(zip(files.reads, files.results, strict=True)):
            path = read.path if isinstance(read, Read) else read
            if not isinstance(path, str) or "://" not in path:
                continue
            origin = origin_of(path)
            try:
                result.result()
            except Exception as error:  # It is raised again for its record.
                if _may_pass(error):
                    failed.setdefault(origin, []).append(number)
            else:
                self._good[origin] = path
        return failed

    def _answers(self, path: str) -> bool:
        try:
            self._reader.locate(path).reconnected(self._once).read(1)
        except StorageError as error:
            return not _may_pass(error)
        return True


def _is_minor_site(origin: str, share: float) -> bool:
    """In a list of web addresses some host is always going down, and none is worth a wait."""
    return origin.startswith("http") and share < 1 / 4


def _may_pass(error: Exception) -> bool:
    lasting = isinstance(error, NotFoundError | CorruptIndexError)
    return isinstance(error, StorageError) and not lasting


def _is_read_whole(part: Range) -> bool:
    """Whether a range that is wanted as a file is read at once all the same."""
    return part.deflated or part.length <= _SMALL_MEMBER_BYTES


def _content(results: Sequence[Result], number: int, part: Range | None, as_file: bool) -> Any:
    data = results[number].result()
    data = data if part is None else part.content(data)
    return io.BytesIO(data) if as_file else data


def _raise(error: Exception) -> NoReturn:
    raise error


def _allowed(prefixes: Sequence[str], path: Any) -> Any:
    try:
        if isinstance(path, str):
            check_allowed(path, prefixes)
    except ArgumentError as error:
        return error
    return path


def _checked_remap(remap: Remap | None) -> dict[str, str]:
    """The longest beginning comes first. A folder stays a folder, though a Path drops its slash."""
    if not isinstance(remap, Mapping | None) or not all(
        isinstance(old, str) and isinstance(new, str | os.PathLike)
        for old, new in (remap or {}).items()
    ):
        raise ArgumentError(
            "remap must map the beginnings of paths to their replacements, as in "
            "{'s3://bucket/': '/nvme/'}."
        )
    checked = {}
    for old, target in sorted((remap or {}).items(), key=lambda pair: -len(pair[0])):
        new = os.fspath(target)
        is_folder = old.endswith("/") or (isinstance(target, os.PathLike) and not old)
        checked[old] = f"{new}/" if is_folder and new and not new.endswith("/") else new
    return checked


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
