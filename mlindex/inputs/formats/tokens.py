"""Files of token ids: Megatron's pairs, NumPy's arrays and flat files. All give `input_ids`."""

import contextlib
import io
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from mlindex.engine.pieces import Columns
from mlindex.errors import ManifestError, NotFoundError
from mlindex.index.arrays import Ints
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.manifest import Manifest, ScanSetting, unchanged
from mlindex.inputs.detect.head import Head
from mlindex.inputs.types.plain import plain_batches
from mlindex.storage import FileInfo, Location
from mlindex.wording import counted, option

FIELD = "input_ids"
FLAT_FORMATS = ("tokens:uint16", "tokens:uint32", "tokens:uint8", "tokens:int32", "tokens:int64")
FLAT_TOKENS = 65_536  # A flat file has records of this length, unless its documents are marked.

_MOST_DOCUMENT_BYTES = 256 << 20
_WINDOW = 1 << 18  # How many tokens or documents a survey holds at once.
_NUMPY = b"\x93NUMPY"
_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Then each sequence's length and place, and so on.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The flat files of llm.c begin with 256 numbers: one of these, a version and their length.
_LLM_C = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}


@dataclass(frozen=True)
class TokenFile:
    """A file that has `count` tokens of `dtype`, after `offset` bytes."""

    info: FileInfo
    dtype: str
    offset: int
    count: int

    @classmethod
    def of(cls, file: FileInfo, dtype: str, offset: int, count: int) -> "TokenFile":
        """Refuses a file that is not exactly as long as that."""
        expected = offset + count * np.dtype(dtype).itemsize
        if file.size != expected:
            fault = "is cut off" if file.size < expected else "is too long"
            raise ManifestError(
                f"{file.location} {fault}: it has {file.size:,} bytes, but {count:,} tokens of "
                f"{np.dtype(dtype).name} need {expected:,}."
            )
        return cls(file, dtype, offset, count)

    @property
    def width(self) -> int:
        return int(np.dtype(self.dtype).itemsize)

    def tokens(self, stream: BinaryIO, span: range) -> Ints:
        return _numbers(stream, self.dtype, self.offset, span)


@dataclass(frozen=True)
class MegatronIndex:
    """An `.idx`, which says where `sequences` begin and which of them make its `documents`."""

    info: FileInfo
    width: int
    sequences: int
    documents: int

    def bounds(self, stream: BinaryIO, documents: range) -> Ints:
        """At which token each of some documents begins, and where the last one ends."""
        lengths_at, count = _MEGATRON_HEADER.size, self.sequences
        places_at, firsts_at = lengths_at + 4 * count, lengths_at + 12 * count
        firsts = _numbers(stream, "<i8", firsts_at, range(documents.start, documents.stop + 1))
        span = range(int(firsts[0]), int(firsts[-1]))
        whole = (span.start == 0 or documents.start) and (
            span.stop == count or documents.stop < self.documents
        )
        if not whole or span.start < 0 or span.stop > count or (np.diff(firsts) < 0).any():
            raise ManifestError(f"{self.info.location} is damaged: its documents are not in order.")
        # The sequence before them shows that nothing lies between it and them.
        span = range(max(span.start - 1, 0), span.stop)
        lengths, places = (
            _numbers(stream, *at, span) for at in (("<i4", lengths_at), ("<i8", places_at))
        )
        first = places[0] // self.width if span.start else 0
        bounds = first + np.concatenate(([0], lengths.cumsum(dtype=np.int64)))
        if (lengths < 0).any() or (bounds[:-1] * self.width != places).any():
            raise ManifestError(f"{self.info.location} is damaged: its sequences do not follow on.")
        chosen: Ints = bounds[firsts - span.start]
        return chosen


@dataclass(frozen=True)
class TokenPiece:
    """The tokens in `span`, as `rows` records.

    They are the documents of `index` from `first_row`, or are cut after each `eos`, or else have
    `length` tokens each.
    """

    file: TokenFile
    span: range
    rows: int
    length: int = 0
    eos: int | None = None
    index: MegatronIndex | None = None
    first_row: int = 0

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        with _opened(self.file.info) as stream:
            tokens = self.file.tokens(stream, self.span)
        kind = pa.from_numpy_dtype(tokens.dtype)
        bounds = self._bounds(tokens).astype(np.int32)
        values = pa.Array.from_buffers(kind, len(tokens), [None, pa.py_buffer(tokens)])
        lists = pa.Array.from_buffers(
            pa.list_(kind), len(bounds) - 1, [None, pa.py_buffer(bounds)], children=[values]
        )
        yield from plain_batches(pa.record_batch([lists], [FIELD]))

    def _bounds(self, tokens: Ints) -> Ints:
        if self.index:
            with _opened(self.index.info) as stream:
                rows = range(self.first_row, self.first_row + self.rows)
                return self.index.bounds(stream, rows) - self.span.start
        if self.eos is None:
            return np.minimum(np.arange(self.rows + 1) * self.length, len(tokens))
        return np.concatenate(([0], np.flatnonzero(tokens[:-1] == self.eos) + 1, [len(tokens)]))


def is_megatron(head: Head) -> bool:
    cut_off = head.extension == "idx" and _MEGATRON.startswith(head.stored)
    return head.stored.startswith(_MEGATRON) or cut_off


def survey_megatron(head: Head, setting: ScanSetting) -> Manifest:
    """A pair is told by its `.idx`. Where the format is named, either file stands for both."""
    try:
        idx, bin = (_partner(head.location, suffix).info() for suffix in ("idx", "bin"))
    except NotFoundError as error:
        raise ManifestError(
            f"{head.name} is half of Megatron's pair of an .idx and a .bin: {error}"
        ) from None
    index, dtype = _megatron_index(idx)
    windows = [range(index.documents)[at:][:_WINDOW] for at in range(0, index.documents, _WINDOW)]
    with _opened(index.info) as stream:
        ends = (index.bounds(stream, window)[1:] for window in windows)
        cuts = list(_cuts(ends, index.width, setting.piece_bytes, head.name))
    file = TokenFile.of(bin, dtype, 0, cuts[-1][0].stop if cuts else 0)
    firsts = itertools.accumulate((rows for _, rows in cuts), initial=0)
    pieces = [
        TokenPiece(file, span, rows, index=index, first_row=first)
        for (span, rows), first in zip(cuts, firsts, strict=False)
    ]
    return _manifest(head, "Megatron's documents", file, pieces)


def is_numpy(head: Head) -> bool:
    return head.stored.startswith(_NUMPY) or head.extension == "npy"


def survey_numpy(head: Head, setting: ScanSetting) -> Manifest:
    """An array of two dimensions has a record in each row. One of one dimension is flat."""
    stream, npy = io.BytesIO(head.stored), np.lib.format
    try:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
    except ValueError:
        raise ManifestError(
            f"{head.name} lacks NumPy's header, or is cut off or compressed. If it is a flat "
            f"file of token ids, pass {option('format', 'tokens:uint16')} or "
            f"{option('format', 'tokens:uint32')}."
        ) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise ManifestError(
            f"{head.name} holds {dtype} in the shape {shape}, but tokens are whole numbers in "
            f"one or two dimensions. For a record for each file, pass {option('media', 'npy')}."
        )
    if by_columns and len(shape) == 2:
        raise ManifestError(
            f"{head.name} is stored by columns. Save it again with numpy.ascontiguousarray."
        )
    file = TokenFile.of(head.info(), dtype.str, stream.tell(), int(np.prod(shape)))
    if len(shape) == 1:
        return _flat(head, file, setting)
    pieces = _even(file, shape[1], setting.piece_bytes)
    return _manifest(head, f"rows of {counted(shape[1], 'token')}", file, pieces)


def is_llm_c(head: Head) -> bool:
    return head.stored[:4] in _LLM_C


def survey_flat(head: Head, setting: ScanSetting) -> Manifest:
    """Little-endian ids and nothing else, as nanoGPT writes, or those under llm.c's header."""
    if is_llm_c(head):
        count = int.from_bytes(head.stored[8:12], "little")
        return _flat(head, TokenFile.of(head.info(), _LLM_C[head.stored[:4]], 1024, count), setting)
    if head.stored.startswith((_NUMPY, _MEGATRON)):
        raise ManifestError(f"{head.name} has a header. Leave out {option('format')}.")
    if head.name.endswith((".gz", ".zst", ".zstd")):
        raise ManifestError(f"{head.name} is compressed. Decompress it.")
    dtype = np.dtype(str(head.options.format).partition(":")[2]).newbyteorder("<")
    file = TokenFile.of(head.info(), dtype.str, 0, -(-head.size // dtype.itemsize))
    return _flat(head, file, setting)


def spare_halves(inputs: Sequence[Input], format: str | None) -> set[Input]:
    """One file of each pair of Megatron's that is among `inputs` whole, and would be read twice."""
    spare, kept = ("idx", "bin") if format in FLAT_FORMATS else ("bin", "idx")
    files = {one.location: one for one in inputs if one.location and not one.media}
    return {
        one
        for location, one in files.items()
        if location.path.endswith(f".{spare}") and _partner(location, kept) in files
    }


@contextlib.contextmanager
def _opened(file: FileInfo) -> Iterator[BinaryIO]:
    with unchanged(file.location, file.stamp), file.location.open(file.size) as stream:
        yield stream


def _partner(location: Location, suffix: str) -> Location:
    return replace(location, path=f"{location.path.rpartition('.')[0]}.{suffix}")


def _megatron_index(file: FileInfo) -> tuple[MegatronIndex, str]:
    """An index that is whole, and the type of its tokens."""
    header = file.location.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    mark, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(header)
    expected = _MEGATRON_HEADER.size + 12 * sequences + 8 * bounds
    # A multimodal index ends with a byte for each sequence.
    if file.size not in (expected, expected + sequences) or not bounds:
        raise ManifestError(
            f"{file.location} is cut off, or is not Megatron's index: it has {file.size:,} bytes, "
            f"and its header calls for {expected:,}."
        )
    if (mark, version) != (_MEGATRON, 1) or code not in _MEGATRON_TYPES:
        raise ManifestError(f"{file.location} is not Megatron's index of whole numbers, version 1.")
    dtype = _MEGATRON_TYPES[code]
    width = np.dtype(dtype).itemsize
    return MegatronIndex(file, width, sequences, bounds - 1), dtype


def _flat(head: Head, file: TokenFile, setting: ScanSetting) -> Manifest:
    eos = head.options.eos
    if eos is None:
        pieces = _even(file, FLAT_TOKENS, setting.piece_bytes)
        return _manifest(head, f"flat tokens in records of {FLAT_TOKENS:,}", file, pieces)
    found = False

    def ends(stream: BinaryIO) -> Iterator[Ints]:
        nonlocal found
        for start in range(0, file.count, _WINDOW):
            span = range(start, min(start + _WINDOW, file.count))
            last = file.tokens(stream, span) == eos
            found |= bool(last.any())
            last[-1] |= span.stop == file.count
            yield np.flatnonzero(last) + start + 1
        if file.count and not found:
            raise ManifestError(f"{head.name} has no token {eos}. Check {option('eos')}.")

    with _opened(file.info) as stream:
        cuts = _cuts(ends(stream), file.width, setting.piece_bytes, head.name)
        pieces = [TokenPiece(file, span, rows, eos=eos) for span, rows in cuts]
    manifest = _manifest(head, f"documents that end in the token {eos}", file, pieces)
    manifest.used = ("eos",)
    return manifest


def _even(file: TokenFile, length: int, piece_bytes: int) -> list[TokenPiece]:
    """Pieces whose records have `length` tokens. The last record may have fewer."""
    if not file.count:
        return []
    _check_length(length, file.width, file.info.location)
    step = max(piece_bytes // (length * file.width), 1) * length
    spans = (range(start, min(start + step, file.count)) for start in range(0, file.count, step))
    return [TokenPiece(file, span, -(-len(span) // length), length) for span in spans]


def _cuts(
    ends: Iterator[Ints], width: int, piece_bytes: int, name: str
) -> Iterator[tuple[range, int]]:
    """Each piece's tokens and its number of documents, from where the documents end."""
    start = last = rows = 0
    for some in ends:
        _check_length(int(np.diff(some, prepend=last).max(initial=0)), width, name)
        while len(some):
            taken = min(int(some.searchsorted(start + piece_bytes // width)) + 1, len(some))
            last, rows, some = int(some[taken - 1]), rows + taken, some[taken:]
            if (last - start) * width >= piece_bytes or rows >= _WINDOW:
                yield range(start, last), rows
                start, rows = last, 0
    if rows:
        yield range(start, last), rows


def _check_length(tokens: int, width: int, name: object) -> None:
    if tokens * width > _MOST_DOCUMENT_BYTES:
        raise ManifestError(
            f"{name} has a record of {tokens:,} tokens, which is over the limit of "
            f"{_MOST_DOCUMENT_BYTES >> 20} MiB."
        )


def _manifest(head: Head, what: str, file: TokenFile, pieces: list[TokenPiece]) -> Manifest:
    dtype = np.dtype(file.dtype).newbyteorder("=")
    columns = {FIELD: pa.list_(pa.from_numpy_dtype(dtype))}
    manifest = Manifest(head.name, f"{what}, as {dtype.name}", columns)
    manifest.pieces += pieces
    return manifest


def _numbers(stream: BinaryIO, dtype: str, offset: int, span: range) -> Ints:
    """Some of the numbers that follow `offset` bytes, in this machine's byte order."""
    stored = np.dtype(dtype)
    stream.seek(offset + span.start * stored.itemsize)
    numbers = np.frombuffer(stream.read(len(span) * stored.itemsize), stored, len(span))
    return numbers.astype(stored.newbyteorder("="), copy=False)
