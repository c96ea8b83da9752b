"""Checking that the media which an index's records name is still there, and unchanged."""

import contextlib
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from mlindex.builder.known_files import KnownFiles
from mlindex.builder.ledger import Ledger
from mlindex.errors import (
    ArgumentError,
    CorruptIndexError,
    NotFoundError,
    StorageError,
    unknown,
    whole_number,
)
from mlindex.index.index import Index
from mlindex.index.lookup import Lookup
from mlindex.index.root import SourceMeta
from mlindex.inputs import MEDIA, Media, as_input, extension
from mlindex.maintenance.verify import Verification
from mlindex.storage import FileInfo, FileReader, Pool, Read, StorageOptions
from mlindex.storage.credentials import holds_credentials, redact
from mlindex.storage.location import SecondHostError
from mlindex.storage.ranges import MARK, Range
from mlindex.wording import option

MOST_PROBLEMS = 1000

_AT_ONCE = 64
_BYTES_AT_ONCE = 128 << 20


def verify_media(
    index: Index | str | os.PathLike[str],
    storage_options: StorageOptions | None = None,
    *,
    fields: str | Sequence[str] | None = None,
    prefixes: Mapping[str, str] | None = None,
    sample: int | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> Verification:
    """Check the media of every record in every split, or of `sample` records drawn at random.

    A range is read and checked against its checksum. A whole file must exist, and if the index was
    built from its folder, it must have the same size and time or ETag. `problems` has one entry for
    each bad file, and the check stops at 1,000 of them. `files` counts the paths that were checked.

    Args:
        storage_options: fsspec's options for the media, and for an `index` that is not yet open.
        fields: The fields that hold the paths. By default, those that hold range paths. In a source
            without any, `path`, or else those whose values end like the names of media files.
        prefixes: Text to put before the values of some fields, as in a sampler.
        progress: Is told records as they are checked.
    """
    sample = None if sample is None else whole_number("sample", sample, 1)
    index = index if isinstance(index, Index) else Index.open(index, storage_options)
    sources, lookup = index.root.all_sources, Lookup(index.folder)
    named = fields.split(",") if isinstance(fields, str) else fields
    known = dict.fromkeys(name for source in sources for name in _text_fields(source))
    for name in (*(named or ()), *(prefixes or ())):
        if name not in known:
            raise unknown("field of paths", name, known)
    total = sum(source.rows for source in sources)
    rows = (
        None if sample is None or sample >= total else random.Random().sample(range(total), sample)
    )
    reader = FileReader(storage_options)
    if holds_credentials(index.folder.connection.options):  # Then its host is their first.
        reader.admit(index.folder.path)
    checker, records, first = _Checker(reader), 0, 0
    for source in sources:
        whole = _whole_file_fields(source, lookup) if named is None else named
        seen = Ledger.read(index.folder, source).known_files() if whole else None
        for batch in _batches(source, lookup, None if rows is None else [r - first for r in rows]):
            if len(checker.problems) >= MOST_PROBLEMS:
                break
            checker.check(_paths(batch, source, named, whole, prefixes or {}), seen)
            records += len(batch)
            progress(len(batch))
        first += source.rows
    if not checker.paths:
        raise ArgumentError(
            f"No record of {index.url} that was read has a path of media. Name the fields that "
            f"hold the paths with {option('fields', flag='--media-fields')}."
        )
    problems = dict(sorted(checker.problems.items()))
    return Verification(index.version, records, checker.paths, checker.bytes, problems)


def _text_fields(source: SourceMeta) -> list[str]:
    def is_text(kind: pa.DataType) -> bool:
        return is_text(kind.value_type) if pa.types.is_list(kind) else kind == pa.string()

    return [field.name for field in source.schema if is_text(field.type)]


def _texts(column: pa.Array) -> list[str]:
    while pa.types.is_list(column.type):
        column = column.flatten()
    texts: list[str] = column.drop_null().to_pylist()
    return texts


def _whole_file_fields(source: SourceMeta, lookup: Lookup) -> list[str]:
    """Judged by the first records. Beside range paths, a `url` only says where media came from."""
    if not source.partitions:
        return []
    batch = next(lookup.scan(source.schema, source.partitions[0]))[: source.partitions[0].run_rows]
    values = {name: _texts(batch[name]) for name in _text_fields(source)}
    if ranged := [name for name, texts in values.items() if any(map(_is_range, texts))]:
        return ranged
    if "path" in values:
        return ["path"]
    return [
        name
        for name, texts in values.items()
        if sum(extension(text.partition("?")[0]) in MEDIA for text in texts) > len(texts) / 2
    ]


def _is_range(text: str) -> bool:
    try:
        return MARK in text and Range.parse(text) is not None
    except ArgumentError:
        return False


def _batches(
    source: SourceMeta, lookup: Lookup, rows: list[int] | None
) -> Iterator[pa.RecordBatch]:
    """All of a source's records, or those of `rows` that it has."""
    first = 0
    for partition in source.partitions:
        if rows is None:
            yield from lookup.scan(source.schema, partition)
            continue
        own = [row - first for row in rows if 0 <= row - first < partition.rows]
        taken = [batch for _, batch in lookup.take(source.schema, partition, own)]
        yield from pa.Table.from_batches(taken, source.schema).combine_chunks().to_batches(1024)
        first += partition.rows


def _paths(
    batch: pa.RecordBatch,
    source: SourceMeta,
    named: Sequence[str] | None,
    whole: Sequence[str],
    prefixes: Mapping[str, str],
) -> Iterator[str]:
    """All values of the `whole` fields, and unless fields are `named`, any other range path."""
    for name in _text_fields(source):
        if name in whole or named is None:
            texts = _texts(batch[name])
            texts = texts if name in whole else list(filter(_is_range, texts))
            yield from (prefixes.get(name, "") + text for text in texts)


class _Checker:
    """Once a file has a problem, its other ranges are not read."""

    def __init__(self, reader: FileReader) -> None:
        self._reader = reader
        self.problems: dict[str, str] = {}
        self.paths = self.bytes = 0

    def check(self, paths: Iterator[str], seen: KnownFiles | None) -> None:
        files, parts, size = [], [], 0
        for path in paths:
            self.paths += 1
            with self._noting(path):
                if (part := Range.parse(path)) is None:
                    files.append(path)
                elif redact(part.url) not in self.problems:
                    parts.append(part)
                    size += part.length
            if len(parts) == _AT_ONCE or size >= _BYTES_AT_ONCE:
                self._check_ranges(parts)
                parts, size = [], 0
        self._check_ranges(parts)
        with Pool(_AT_ONCE) as pool:
            list(pool.map(partial(self._check_file, seen=seen), files))

    def _check_ranges(self, parts: Sequence[Range]) -> None:
        reads = [Read(part.url, part.start, part.length, part.intact) for part in parts]
        with self._reader.reading(reads) as results:
            for part, result in zip(parts, results, strict=True):
                if redact(part.url) not in self.problems:
                    with self._noting(part.url):
                        self.bytes += len(result.result())

    def _check_file(self, path: str, seen: KnownFiles | None) -> None:
        with self._noting(path):
            location = self._reader.locate(path)
            if location.on_disk and location.is_folder():
                raise NotFoundError(f"{location} is a folder.")
            file = location.info()
            if seen and all(seen.has_changed(as_input(file, one)) for one in _captions(file)):
                raise CorruptIndexError(
                    f"{location}, or its caption, has changed since it was indexed."
                )

    @contextlib.contextmanager
    def _noting(self, path: str) -> Iterator[None]:
        try:
            yield
        except SecondHostError:
            raise
        except (StorageError, ArgumentError) as error:
            self.problems.setdefault(redact(path), str(error))


def _captions(file: FileInfo) -> Iterator[Media]:
    """The ways in which a folder may have given `file`, the likeliest without a request."""
    yield Media()
    path = file.location.path
    for caption in (f"{path.rpartition('.')[0]}.txt", f"{path}.txt"):
        with contextlib.suppress(NotFoundError):
            yield Media(caption=replace(file.location, path=caption).info())
