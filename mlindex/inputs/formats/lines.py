"""Files of lines, surveyed and read in blocks, and split between tasks at any byte.

A span owns the records that begin in it. Its task has to guess where the first one does, as a line
break may lie inside quotes, so the caller checks the guess against the end of the span before.
"""

import contextlib
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, Protocol

import pyarrow as pa
import xxhash

from mlindex.engine.pieces import Columns
from mlindex.errors import ManifestError, StorageError
from mlindex.inputs.base.manifest import Evidence, Manifest, TextPiece, Types, changed, unchanged
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import MAX_RECORD_BYTES, TOO_LONG, Text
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


class Surveyor(Protocol):
    """Surveys one span, block after block."""

    @property
    def columns(self) -> Evidence: ...

    def survey(self, data: bytes, limit: int, final: bool) -> BlockSurvey:
        """Take the whole records that begin before `limit`. Unless `final`, more may follow."""


class LineParser(Protocol):
    """A format of lines. It is a frozen dataclass, as it is part of its pieces' keys."""

    @property
    def holds_gil(self) -> bool: ...

    def surveyor(self) -> Surveyor: ...

    def first_record(self, data: bytes) -> int:
        """The likeliest offset of a record in lines from the middle of a file."""

    def read(self, data: bytes, clean: bool, types: Types) -> Iterator[pa.RecordBatch]:
        """The good records of a surveyed block, with the fields of `types`."""

    def finish(self, manifest: Manifest, tally: Counter[str]) -> "LineParser":
        """Complete the manifest of a surveyed file, and return the parser for its pieces."""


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

    If it has a `stamp`, what its survey parses may be kept, and need not be parsed again.
    """

    text: Text
    parser: LineParser
    start: int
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


def survey_span(
    file: LineFile,
    start: int,
    stop: int,
    exact: bool,
    scratch: Location,
    skipped: Location | None,
) -> SpanSurvey:
    """Survey the records that begin before `stop`, from `start` or, unless `exact`, soon after."""
    surveyor, faults = file.parser.surveyor(), Faults(skipped, str(file.text.location))
    tally, cuts, keeper, pending = Counter[str](), list[_Cut](), _Keeper(scratch, file.stamp), b""
    with file.text.open(start if exact else start - 1) as stream:
        if not exact:
            start += len(stream.readline(MAX_RECORD_BYTES)) - 1
            pending = _lines(stream, min(stop - start, 16 << 10))
            first = file.parser.first_record(_ended(pending)) if pending else 0
            start, pending = start + first, pending[first:]
        position, unfinished = start, 0  # So many bytes were too few for the next record.
        while position < stop:
            # Each column of a block has a cost of its own, so wide rows get larger blocks.
            usual = BLOCK_BYTES * min(max(len(surveyor.columns) // _USUAL_COLUMNS, 1), 3)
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
            block = surveyor.survey(_ended(data), 1 if unfinished else stop - position, final)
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
    return SpanSurvey(piece, None if gave_up else position, tally, surveyor.columns, faults)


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
