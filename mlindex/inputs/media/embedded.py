"""`media`: fields that hold the media itself, as the Hub's Parquet does, become range paths."""

import bisect
import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from mlindex.engine.pieces import Piece, Runner
from mlindex.errors import ArgumentError, unknown
from mlindex.index.arrays import filtered
from mlindex.inputs.base.manifest import Manifest, ScanSetting, Types
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.formats.columnar import ColumnarPiece, ParquetPiece
from mlindex.inputs.formats.memory import spill_batches
from mlindex.inputs.media.archives import Watched
from mlindex.inputs.media.probing import FIELDS, Probed, probe
from mlindex.inputs.media.shards import (
    Shards,
    check_address,
    kind_of,
    needs_copy,
    writing_shards,
)
from mlindex.inputs.types.plain import paths_type
from mlindex.storage.ranges import Range
from mlindex.wording import option, spelled

_LOOKED_AT = 16  # Rows.
_SEARCH_BYTES = 256 << 10


def locate_media(manifests: Sequence[Manifest], setting: ScanSetting, run: Runner) -> None:
    """Put paths in place of the media that the manifests' fields hold."""
    chosen = [(manifest, _chosen(manifest, setting)) for manifest in manifests]
    _warn_of_media(chosen, setting.options.copy_media is not None)
    chosen = [(manifest, fields) for manifest, fields in chosen if fields]
    owners, tasks, probed = list[Manifest](), [], set[str]()
    for manifest, fields in chosen:
        first_row = 0
        for piece in manifest.pieces:
            owners.append(manifest)
            tasks.append(partial(_locate, piece, first_row, manifest.name, fields, setting))
            first_row += piece.rows
        manifest.pieces = []
    results = run(tasks, holds_gil=setting.options.probe) if tasks else ()
    for manifest, (pieces, names, faults) in zip(owners, results, strict=True):
        manifest.pieces += pieces
        manifest.faults.append(faults)
        probed |= names
    for manifest, fields in chosen:
        manifest.columns |= {name: paths_type(kind) for name, kind in fields.items()}
        manifest.columns |= {name: kind for name, kind in FIELDS.items() if name in probed}
        manifest.blank -= probed
        manifest.used += ("media", "probe")


def _chosen(manifest: Manifest, setting: ScanSetting) -> dict[str, pa.DataType]:
    """The fields to turn into paths, with their types. An append repeats its source's choice."""
    holding = manifest.holding_bytes
    if (named := setting.options.media) is None:
        own = setting.schema or pa.schema([])
        same = [name for name in holding if name in own.names]
        return {n: holding[n] for n in same if own.field(n).type == paths_type(holding[n])}
    # Without any bytes, it is a source that the option was not meant for.
    for name in named if holding else ():
        if name not in manifest.columns:
            raise unknown("field of media", name, holding)
        if name not in holding and manifest.types[name] not in (pa.string(), pa.null()):
            raise ArgumentError(
                f"The field {name!r} of {manifest.name} holds no media. {option('media')} takes "
                f"fields of bytes: {', '.join(holding)}."
            )
    return {name: holding[name] for name in named if name in holding}


def _warn_of_media(chosen: Sequence[tuple[Manifest, Types]], copies: bool) -> None:
    """Say which media is about to be stored in the index."""
    for manifest, fields in chosen:
        left = [name for name in manifest.holding_bytes if name not in fields]
        if left and manifest.pieces and isinstance(piece := manifest.pieces[0], ColumnarPiece):
            first = next(piece.read(), pa.record_batch({}))[:_LOOKED_AT]
            if media := [n for n in left if len(first) and _has_media(first[n].to_pylist())]:
                advice: dict[str, Any] = {"media": [*fields, *media]}
                if not copies and _is_compressed(piece, media):
                    advice["copy_media"] = "FOLDER"
                manifest.warnings.append(
                    f"the media in {', '.join(map(repr, media))} is copied into the index. To "
                    f"keep it out, pass {spelled(**advice)}"
                )
            return


def _has_media(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_media, value))
    if isinstance(value, dict):
        return bool(value["bytes"])
    return value is not None and bool(kind_of(value))


def _is_compressed(piece: ColumnarPiece, fields: Sequence[str]) -> bool:
    """Whether the values of some of `fields` are not in their file as they are."""
    with _trail_of(piece) as trail:
        if isinstance(piece, ParquetPiece):  # A value that does not shrink may be there by chance.
            group = pq.read_metadata(trail.file).row_group(piece.groups[0])
            return any(
                column.compression != "UNCOMPRESSED"
                for column in map(group.column, range(group.num_columns))
                if column.path_in_schema.startswith(tuple(fields))
            )
        first = next(piece.read_from(trail.file))[:_LOOKED_AT]
        values = (_first(value) for name in fields for value in first[name].to_pylist())
        return any(data and _Finder(trail).find(data) is None for data, _ in map(_content, values))


class _Trail:
    """The bytes that have been read from `file`. They can be read again, without a request."""

    def __init__(self, source: IO[bytes], again: IO[bytes], *, is_copy: bool) -> None:
        self.file = Watched(source, self._seen)
        self._again, self._is_copy = again, is_copy
        self._bounds: list[int] = []  # Where the runs that were read start and end, by turns.

    def read_from(self, offset: int, size: int) -> tuple[int, bytes]:
        """The start, and up to `size` bytes, of what has been read at or after `offset`."""
        index = bisect.bisect_right(self._bounds, offset)
        if index == len(self._bounds):
            return offset, b""
        if index % 2 == 0:
            offset, index = self._bounds[index], index + 1
        self._again.seek(offset)
        return offset, self._again.read(min(size, self._bounds[index] - offset))

    def _seen(self, offset: int, data: bytes) -> None:
        if not data:
            return
        if self._is_copy:
            self._again.seek(offset)
            self._again.write(data)
        end = offset + len(data)
        left, right = bisect.bisect_left(self._bounds, offset), bisect.bisect(self._bounds, end)
        # An odd place is within a run, which this one then joins.
        ends = ((left, offset), (right, end))
        self._bounds[left:right] = [bound for place, bound in ends if place % 2 == 0]


@contextlib.contextmanager
def _trail_of(piece: ColumnarPiece) -> Iterator[_Trail]:
    """What is read from a store is kept in a temporary file, at the same offsets."""
    location, size = piece.location, piece.size
    with (
        location.open(size, ahead=64 << 10) as source,
        location.open(size) if location.on_disk else tempfile.TemporaryFile() as again,
    ):
        yield _Trail(source, again, is_copy=not location.on_disk)


class _Finder:
    """Finds where the values of one column lie. They are asked for in order.

    Neither Parquet's reader nor Arrow's tells that. But a value that is stored plainly is among the
    bytes that the reader has just read, and after the value before it, so a search finds it in one
    pass. Any place that has the same bytes would do as well.
    """

    def __init__(self, trail: _Trail) -> None:
        self._trail, self._next = trail, 0
        self._found: dict[int, int] = {}  # A dictionary page holds a repeated value only once.

    def find(self, value: bytes) -> int | None:
        """The offset of `value` in the file, if it lies there whole."""
        key = xxhash.xxh3_128_intdigest(value)
        if not value or key in self._found:
            return self._found.get(key, 0)
        start = self._search(value, self._next)
        if start is None and (start := self._search(value, 0)) is None:
            return None
        self._found[key], self._next = start, start + len(value)
        return start

    def _search(self, value: bytes, offset: int) -> int | None:
        size = len(value) + 64  # It usually begins within a few bytes.
        while True:
            offset, data = self._trail.read_from(offset, size)
            if not data:
                return None
            near = data.find(value[:32], 0, 96)
            if near >= 0 and data.startswith(value, near):
                return offset + near
            if (found := data.find(value)) >= 0:
                return offset + found
            # The value may straddle the end of this read, unless that is the end of a run.
            offset += len(data) if len(data) < size else size - len(value) + 1
            size = 2 * len(value) + _SEARCH_BYTES


def _locate(
    piece: Piece, first_row: int, name: str, fields: Types, setting: ScanSetting
) -> tuple[list[Piece], set[str], Faults]:
    """A piece's records with paths, spilled; the fields that probing added; and its bad rows."""
    maker, batches = _RangeMaker(name, first_row, fields, setting), piece.read()
    with contextlib.ExitStack() as stack:
        if setting.options.copy_media is not None:
            shards = writing_shards(setting.scratch, (piece, list(fields)))
            maker.shards = stack.enter_context(shards)
        elif isinstance(piece, ColumnarPiece):
            check_address(piece.location)
            trail = stack.enter_context(_trail_of(piece))
            maker.finders = {field: _Finder(trail) for field in fields}
            batches = piece.read_from(trail.file)
        pieces = list(spill_batches(map(maker.with_paths, batches), setting))
    maker.faults.flush()
    return pieces, maker.probed, maker.faults


class _RangeMaker:
    """Gives each value a range: in `shards` if it is copied, or else by its field's finder.

    With `probe`, it probes the first field, and leaves out the rows for which that fails.
    """

    def __init__(self, name: str, first_row: int, fields: Types, setting: ScanSetting) -> None:
        self._name, self._fields, self._probes = name, fields, setting.options.probe
        self._row = first_row - 1
        self.shards: Shards | None = None
        self.finders: dict[str, _Finder] = {}
        self.probed, self.faults = set[str](), setting.faults(name)

    def with_paths(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        values = {name: columns[name].to_pylist() for name in self._fields if name in columns}
        paths: dict[str, list[Any]] = {name: [] for name in values}
        kept, probed = [], []
        for row in range(len(batch)):
            self._row += 1
            found = self._probe(next((column[row] for column in values.values()), None))
            kept.append(found is not None)
            probed.append(found or {})
            for name, column in values.items():
                path = _mapped(partial(self._path, name), column[row]) if kept[-1] else None
                paths[name].append(path)
        for name, texts in paths.items():
            columns[name] = pa.array(texts, paths_type(self._fields[name]))
        for name in (name for name in FIELDS if any(name in found for found in probed)):
            columns[name] = pa.array([found.get(name) for found in probed], FIELDS[name])
            self.probed.add(name)
        return filtered(pa.record_batch(columns), kept)

    def _probe(self, value: Any) -> Probed | None:
        data, name = _content(_first(value))
        if not self._probes or data is None:
            return {}
        try:
            return probe(io.BytesIO(data), kind_of(data, name))
        except ValueError as error:
            self.faults.reject(Fault(None, str(error), file=f"{self._name}, row {self._row}"))
            return None

    def _path(self, field: str, value: Any) -> str | None:
        data, name = _content(value)
        if data is None:  # The Hub's way to refer to a file.
            return name
        if self.shards is not None:
            return str(self.shards.add(f"{self._row}.{field}", len(data), [data]))
        start = self.finders[field].find(data) if self.finders else None
        if start is None:
            why = "is compressed" if self.finders else "is in no file"
            raise needs_copy(f"The field {field!r} of {self._name} {why}")
        return str(Range(self._name, start, len(data), xxhash.xxh3_64_intdigest(data)))


def _first(value: Any) -> Any:
    while isinstance(value, list):
        value = value[0] if value else None
    return value


def _content(value: Any) -> tuple[bytes | None, str | None]:
    """A value's bytes, and its file's name."""
    return (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, None)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return [_mapped(function, v) for v in value] if isinstance(value, list) else function(value)
