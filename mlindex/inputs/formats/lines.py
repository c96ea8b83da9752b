"""Files of lines, surveyed and read in blocks, and split between tasks at any byte.

A span owns the records that begin in it. Its task has to guess where the first one does, as a line
break may lie inside quotes, so the caller checks the guess against the end of the span before.
"""

import abc
import contextlib
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import xxhash

from mlindex.engine.pieces import Columns, Runner
from mlindex.errors import ManifestError, StorageError
from mlindex.inputs.base.manifest import (
    Evidence,
    Manifest,
    ScanSetting,
    TextPiece,
    Types,
    changed,
    unchanged,
)
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import MAX_RECORD_BYTES, TOO_LONG, Text
from mlindex.inputs.types.cells import CellSorts
from mlindex.storage import Location

BLOCK_BYTES = 4 << 20
_ENOUGH_FAULTS = 1000
_USUAL_COLUMNS = 1024


@dataclass
class BlockSurvey:
    """What a parser found in the first `size` bytes. Arrow can read a `clean` block as it is.

    `tally` counts "rows" and "lines", and whatever else the parser wants summed over the file.
    `parsed` has the records, if the parser had to make them and that is slow.
    """

    size: int
    tally: Counter[str]
    clean: bool = False
    faults: list[Fault] = field(default_factory=list)
    parsed: pa.Table | None = None


class LineParser(abc.ABC):
    """A format of lines. It is a frozen dataclass, as it is part of its pieces' keys.

    A parser may be a guess that the whole file overturns. It then has a rival.
    """

    @abc.abstractmethod
    def survey(self, data: bytes, limit: int, final: bool, columns: Evidence) -> BlockSurvey:
        """Take the whole records that begin before `limit`. Unless `final`, more may follow.

        What they show is added to `columns`.
        """

    @abc.abstractmethod
    def read(self, data: bytes, clean: bool, types: Types) -> Iterator[pa.RecordBatch]:
        """The good records of a surveyed block, with the fields of `types`."""

    @abc.abstractmethod
    def finish(self, manifest: Manifest, tally: Counter[str]) -> "LineParser":
        """Complete the manifest of a surveyed file, and return the parser for its pieces."""

    def first_record(self, data: bytes) -> int:
        """The likeliest offset of a record in lines from the middle of a file."""
        return 0

    def is_sure(self, tally: Counter[str]) -> bool:
        """Whether nothing so far suggests that a rival would do better."""
        return True

    def rival(self, tally: Counter[str]) -> "LineParser | None":
        """Another parser that is worth a try, given the whole file's tally."""
        return None

    def wins(self, name: str, tally: Counter[str], rivals: Counter[str]) -> bool:
        """Whether it has read the file `name` better than its rival, whose tally is `rivals`."""
        return True


class _Cut(NamedTuple):
    """A block of the survey, which the second pass reads again."""

    size: int
    clean: bool
    checksum: int


@dataclass(frozen=True)
class Parsed:
    """A span's records as its survey parsed them, from an input that then had `stamp`."""

    stamp: str
    schema: pa.Schema
    file: Location

    def opened(self) -> pa.NativeFile | None:
        """None once the file has been used up."""
        with _as_storage_error("read", self.file), contextlib.suppress(FileNotFoundError):
            return pa.OSFile(self.file.path)
        return None


class _Keeper:
    """Writes a span's blocks to a file, for as long as all come parsed and with the same types."""

    def __init__(self, scratch: Location, stamp: str | None) -> None:
        # Sending records to a store and fetching them again costs as much as parsing them twice.
        self._stamp = stamp if scratch.on_disk else None
        self._file = scratch / f"parsed-{uuid.uuid4().hex}.arrows"
        self.parsed: Parsed | None = None

    def add(self, table: pa.Table | None) -> None:
        if table is None or (self.parsed and self.parsed.schema != table.schema):
            self._stamp = self.parsed = None
        elif self._stamp:
            if not self.parsed:
                self._file.write_unsynced(memoryview(table.schema.serialize()))
                self.parsed = Parsed(self._stamp, table.schema, self._file)
            with _as_storage_error("write", self._file), pa.OSFile(self._file.path, "ab") as file:
                for batch in table.to_batches():
                    file.write(batch.serialize())


@contextlib.contextmanager
def _as_storage_error(verb: str, file: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Could not {verb} {file}: {error}") from error


@dataclass(frozen=True)
class LineFile:
    """A file whose records begin at `start`, after `lines_before` lines of titles and header.

    `names` are its fields, if its layout gives them. `holds_gil` says that Python is likely to
    parse most of it. If it has a `stamp`, what its survey parses may be kept, and need not be
    parsed again.
    """

    text: Text
    parser: LineParser
    start: int
    holds_gil: bool
    names: tuple[str, ...] = ()
    lines_before: int = 0
    warnings: tuple[str, ...] = ()
    stamp: str | None = None

    def spans(self, piece_bytes: int) -> list[tuple[int, int]]:
        starts = range(self.start, self.text.size, piece_bytes) if self.text.splittable else ()
        inner = list(starts[1:])
        return list(zip([self.start, *inner], [*inner, sys.maxsize], strict=True))


@dataclass(frozen=True)
class LinePiece(TextPiece):
    """The records of a span. The checksums of its `cuts` stand for the file."""

    text: Text = field(compare=False)
    start: int = field(compare=False)
    parser: LineParser
    cuts: tuple[_Cut, ...]
    rows: int
    parsed: Parsed | None = field(compare=False)

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        parsed, every = self.parsed, self.types
        types = {name: every[name] for name in columns or () if name in every} or every
        # The rest of the source may have widened a type.
        fits = parsed and all(every.get(field.name) == field.type for field in parsed.schema)
        if parsed and fits and (file := parsed.opened()):
            reading = _as_storage_error("read", parsed.file)
            with file, unchanged(self.text.location, parsed.stamp), reading:
                yield from pa.ipc.open_stream(file)
            if len(types) == len(every):  # Whole records are seldom read twice, so free the disk.
                with contextlib.suppress(StorageError):
                    parsed.file.delete()
            return
        with self.text.open(self.start) as stream:
            for cut in self.cuts:
                data = stream.read(cut.size)
                if xxhash.xxh3_64_intdigest(data) != cut.checksum:
                    raise changed(self.text.location)
                try:
                    yield from self.parser.read(_ended(data), cut.clean, types)
                except ValueError as error:
                    raise ManifestError(f"{self.text.location}: {error}.") from None


@dataclass
class SpanSurvey:
    """A span's findings. `end` is None if its faults made the task give up."""

    piece: LinePiece
    end: int | None
    tally: Counter[str]
    columns: Evidence
    faults: Faults


def _survey_span(
    file: LineFile, start: int, stop: int, exact: bool, setting: ScanSetting
) -> SpanSurvey:
    """Survey the records that begin before `stop`, from `start` or, unless `exact`, soon after."""
    columns: Evidence = dict.fromkeys(file.names, CellSorts())
    faults, keeper = setting.faults(str(file.text.location)), _Keeper(setting.scratch, file.stamp)
    tally, cuts, pending = Counter[str](), list[_Cut](), b""
    with file.text.open(start if exact else start - 1) as stream:
        if not exact:
            start += len(stream.readline(MAX_RECORD_BYTES)) - 1
            pending = _lines(stream, min(stop - start, 16 << 10))
            first = file.parser.first_record(_ended(pending)) if pending else 0
            start, pending = start + first, pending[first:]
        position, unfinished = start, 0  # So many bytes were too few for the next record.
        while position < stop:
            # Each column of a block has a cost of its own, so wide rows get larger blocks.
            usual = BLOCK_BYTES * min(max(len(columns) // _USUAL_COLUMNS, 1), 3)
            wanted = 2 * unfinished or min(usual, stop - position)
            pending += _lines(stream, wanted - len(pending))
            if not pending:
                break
            data = _without_long_line(pending[: pending.find(b"\n", wanted - 1) + 1 or None])
            if not data:
                faults.add(Fault(tally["lines"] + 1, TOO_LONG, fatal=True))
                break
            # A record that needed a longer look is taken alone: its quote may never close, and
            # then all that was read ahead is ordinary rows.
            final = bool(unfinished) and not unfinished < len(data) <= MAX_RECORD_BYTES
            limit = 1 if unfinished else stop - position
            block = file.parser.survey(_ended(data), limit, final, columns)
            used, pending = data[: block.size], pending[block.size :]
            unfinished = 0 if block.size else len(data)
            for fault in block.faults:
                faults.add(fault._replace(line=tally["lines"] + (fault.line or 0)))
            if used:
                cuts.append(_Cut(len(used), block.clean, xxhash.xxh3_64_intdigest(used)))
                keeper.add(block.parsed)
            tally.update(block.tally)
            position += len(used)
            if faults.blocking and faults.count >= _ENOUGH_FAULTS:
                break
    faults.flush()
    tally["bad"] += faults.count
    gave_up = faults.blocking and (faults.blocking.fatal or faults.count >= _ENOUGH_FAULTS)
    piece = LinePiece(file.text, start, file.parser, tuple(cuts), tally["rows"], keeper.parsed)
    return SpanSurvey(piece, None if gave_up else position, tally, columns, faults)


def _lines(stream: BinaryIO, size: int) -> bytes:
    """At least `size` bytes and the rest of their last line, as far as the file and limit allow."""
    data = stream.read(max(size, 0))
    if data and not data.endswith(b"\n"):
        data += stream.readline(MAX_RECORD_BYTES + 1)
    return data


def _without_long_line(data: bytes) -> bytes:
    """`data` without its last line, if that is over the limit."""
    last = data.rfind(b"\n", 0, -1) + 1
    return data[:last] if len(data) - data.endswith(b"\n") - last > MAX_RECORD_BYTES else data


def _ended(data: bytes) -> bytes:
    return data if data.endswith(b"\n") else data + b"\n"


class _FileSurvey:
    """One way of reading one file, and the surveys of its spans so far."""

    def __init__(self, file: LineFile, piece_bytes: int) -> None:
        self.file, self.spans = file, file.spans(piece_bytes)
        self.surveys = dict[int, SpanSurvey]()
        self.sound = 0  # So many surveys are known to begin where a record does.
        self.tally = Counter[str]()

    def todo(self) -> Iterator[tuple[int, int, bool]]:
        """The spans to survey (again), each with its start and whether that is exact."""
        if not self.surveys:
            yield from ((i, start, i == 0) for i, (start, _) in enumerate(self.spans))
            return
        for index in range(self.sound, len(self.spans)):
            end = self.surveys[index - 1].end
            if end is None and index == self.sound:
                return
            if end is not None and end != self.surveys[index].piece.start:
                yield index, end, True

    def accept(self, index: int, survey: SpanSurvey) -> None:
        if index < self.sound:
            return  # The first guess proved right after all.
        self.surveys[index] = survey
        while following := self.surveys.get(self.sound):
            if self.sound and self.surveys[self.sound - 1].end != following.piece.start:
                return
            following.faults.lines_before = self.file.lines_before + self.tally["lines"]
            self.tally.update(following.tally)
            self.sound += 1
            if self.file.parser.is_sure(self.tally):
                following.faults.check()

    def manifest(self) -> Manifest:
        """The sum of the file's spans."""
        file, surveys = self.file, [self.surveys[index] for index in range(self.sound)]
        manifest = Manifest(str(file.text.location), "", warnings=list(file.warnings))
        for survey in surveys:
            survey.faults.check()
            manifest.faults.append(survey.faults)
            manifest.learn(survey.columns)
        parser = file.parser.finish(manifest, self.tally)
        manifest.pieces += [replace(survey.piece, parser=parser) for survey in surveys]
        manifest.description = ", ".join([manifest.description, *file.text.traits])
        return manifest


def survey_files(
    files: Sequence[LineFile], setting: ScanSetting, run: Runner, progress: Callable[[int], None]
) -> list[Manifest]:
    """Survey files in parallel, and again with their parsers' rivals where those may be right."""
    readings = [_FileSurvey(file, setting.piece_bytes) for file in files]
    _survey(readings, setting, run, progress)
    others = {
        index: _FileSurvey(replace(reading.file, parser=rival), setting.piece_bytes)
        for index, reading in enumerate(readings)
        if (rival := reading.file.parser.rival(reading.tally))
    }
    _survey(list(others.values()), setting, run, lambda _: None)
    for index, other in others.items():
        file, tally = files[index], readings[index].tally
        if not file.parser.wins(str(file.text.location), tally, other.tally):
            readings[index] = other
    return [reading.manifest() for reading in readings]


def _survey(
    readings: list[_FileSurvey], setting: ScanSetting, run: Runner, progress: Callable[[int], None]
) -> None:
    """Survey all spans, and again those that began at the wrong place, until none did.

    A round corrects at least the first such span of each file, and usually all of them.
    """
    while jobs := [(reading, *todo) for reading in readings for todo in reading.todo()]:
        tasks = (
            partial(_survey_span, reading.file, start, reading.spans[index][1], exact, setting)
            for reading, index, start, exact in jobs
        )
        holds_gil = any(reading.file.holds_gil for reading in readings)
        for (reading, index, *_), survey in zip(jobs, run(tasks, holds_gil=holds_gil), strict=True):
            if index not in reading.surveys:
                start, stop = reading.spans[index]
                progress(min(stop, reading.file.text.size) - (start if index else 0))
            reading.accept(index, survey)
