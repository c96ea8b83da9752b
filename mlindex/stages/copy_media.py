"""`--copy-media`: the kept records' media goes into plain tars, in the order of the index.

Neighbours in a tar are then a random sample, whatever the filters and buckets, so one request can
bring many of them. Media that has no range was unpacked into scratch by the scan.
"""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import pyarrow as pa
import xxhash

from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.spills import Spilled
from mlindex.engine.steps import Chain
from mlindex.engine.tasks import Output, Task, grouped
from mlindex.engine.work import Needs
from mlindex.errors import ArgumentError, CorruptIndexError, NotFoundError
from mlindex.index.arrays import filtered, join, with_column
from mlindex.inputs import Fault, Faults, InputOptions, write_rejects
from mlindex.inputs.base.input import MEDIA
from mlindex.inputs.media.shards import Shards, kind_of, remove_abandoned, writing_shards
from mlindex.stages.base import Context, Stage
from mlindex.storage import Location, Locator, Pool, StorageOptions
from mlindex.storage.credentials import redact
from mlindex.storage.ranges import MARK, Range
from mlindex.storage.web_records import check_allowed, is_on_the_web
from mlindex.wording import counted, in_bytes, option

_ROWS_PER_TASK = 4096
_READS_AT_ONCE = 16
_STEP_BYTES = 8 << 20


@dataclass(frozen=True)
class CopyMedia(Stage):
    """`named` are the names that `media` gave, and `fields` those in which paths were replaced.

    Its options are among those for reading, since the scan needs them too.
    """

    folder: str = field(repr=False)
    named: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()

    name = "copy_media"
    flags = ()

    @classmethod
    def of(cls, reading: InputOptions) -> Self | None:
        url = reading.copy_media
        return None if url is None else cls(os.fspath(url), tuple(reading.media or ()))

    @classmethod
    def of_recipe(cls, recipe: Sequence[str]) -> Self | None:
        """What is known of the copies of a source whose ledger is older than format 3."""
        flags = dict(line.partition(" ")[::2] for line in recipe)
        named = flags.get("--media", "").strip("'").split(",")
        return cls("", fields=("path", *named)) if "--copy-media" in flags else None

    def saved(self) -> Any:
        return {"folder": redact(self.folder), "named": self.named, "fields": self.fields}

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls(saved["folder"], tuple(saved["named"]), tuple(saved["fields"]))

    def needs(self, storage_options: StorageOptions | None) -> Needs:
        return Needs([Locator(storage_options).locate(self.folder)])

    def apply(self, records: Records, context: Context) -> Records:
        folder = Locator(context.storage_options).locate(self.folder)
        folder.check_writable()
        if folder.connection.protocol == "memory" != context.work.index.connection.protocol:
            raise ArgumentError(
                f"{option(self.name)} can be in memory:// only if the index is too."
            )
        return records

    def arrange(self, records: Records, context: Context) -> Records:
        work, records = context.work, records.measured(context.work)
        folder = Locator(context.storage_options).locate(self.folder)
        remove_abandoned(folder)
        paths = _PathFinder.of(self.named, records.fields, context)
        cuts = [
            (place, _CutBlocks(work.scratch, Chain(group)))
            for place, pieces in records.by_place().items()
            for group in grouped(pieces, lambda piece: piece.rows * records.size)
        ]
        outputs = work.outputs([cut for _, cut in cuts], context.title)
        blocks = [
            (place, Spilled(work.scratch, records.schema, [block]))
            for (place, _), output in zip(cuts, outputs, strict=True)
            for block in output.blocks
        ]
        skips = context.skips_bad_rows
        copies = (_CopyBlock(work.scratch, piece, folder, paths, skips) for _, piece in blocks)
        pieces, results = [], []
        with work.report.bar(f"Copying the media of {context.name}", records.rows) as progress:
            # Not in the journal, which cannot tell whether an earlier build's tars are still there.
            for (place, piece), copied in zip(blocks, work.journal.run(copies), strict=True):
                pieces.append((place, Spilled(work.scratch, records.schema, copied.blocks)))
                results.append(copied.result)
                progress(piece.rows)
        self._report(results, folder, context)
        return records.with_pieces(pieces)

    def check_removals(self, fields: Iterable[str]) -> None:
        """Refuse to carry removals by these `fields` over to a source that is built again."""
        for name in (one for one in fields if one in self.fields or one.split(".")[-1] in MEDIA):
            raise ArgumentError(
                f"Records were removed from it by their {name!r}, which is the path of a copy. The "
                "new ones have other paths, so those could be back. Build from the index instead "
                f"of its inputs, or remove them by another field and pass "
                f"{option('keep_removals', False)}."
            )

    def _report(self, results: list["_Copied"], folder: Location, context: Context) -> None:
        fields = sorted({name for result in results for name in result.fields})
        context.settle(replace(self, fields=tuple(fields) or self.fields))
        if fields:
            context.clumped = True
            count, size = sum(one.files for one in results), sum(one.size for one in results)
            context.notes.append(f"copied {counted(count, 'file')}, {in_bytes(size)}, to {folder}")
        elif results:
            context.warn(
                f"has no media for {option(self.name)} to copy. If a field holds paths, name it "
                f"with {option('media')}."
            )
        if faults := [result.faults for result in results if result.faults.count]:
            file = context.work.rejects(f"media-{context.name}")
            write_rejects(faults, file)
            count_text = counted(sum(some.count for some in faults), "missing file")
            context.tell(f"left out the records of {count_text}, listed in {file}")


class _Medium(NamedTuple):
    """A file or a range to copy. `identity` changes when its content does."""

    file: Location
    part: Range
    identity: object

    def steps(self) -> Iterator[bytes]:
        """Its stored bytes, checked."""
        part, digest = self.part, xxhash.xxh3_64()
        for start in range(part.start, part.end, _STEP_BYTES):
            is_whole = part.length <= _STEP_BYTES  # A bad read can then be made again.
            length = min(_STEP_BYTES, part.end - start)
            data = self.file.read_range(start, length, part.intact if is_whole else None)
            digest.update(data)
            yield data
        if part.checksum not in (None, digest.intdigest()):
            raise CorruptIndexError(f"{redact(str(part))} fails its checksum.")

    def begun(self) -> tuple[int, bytes, Iterator[bytes]]:
        """Its size, its first bytes and the rest of them."""
        steps = self.steps()
        if self.part.deflated:
            content = self.part.content(b"".join(steps))
            return len(content), content, steps
        return self.part.length, next(steps, b""), steps


@dataclass(frozen=True)
class _PathFinder:
    """Tells which texts are paths of media, and where those lead.

    All in the `named` fields are. In other `fields` they are those that a build made: ranges of
    `archives` (of any, if that is None), and files below `roots`. So text in a downloaded shard's
    JSON cannot have some other file copied. `keys` are the fields that decided the records' places.
    """

    fields: tuple[str, ...]
    named: tuple[str, ...]
    keys: frozenset[str]
    archives: frozenset[str] | None
    roots: tuple[str, ...]
    is_from_web: bool
    scratch: Location
    locator: Locator

    @classmethod
    def of(cls, named: tuple[str, ...], schema: pa.Schema, context: Context) -> Self:
        origins = {origin.name or "" for origin in context.origins}
        # Credentials that name no host go to the first that is located, which must be an input's.
        locator = Locator(context.storage_options)
        remote = [locator.locate(name) for name in origins if "://" in name]
        return cls(
            tuple(one.name for one in schema if _holds_text(one.type)),
            named,
            frozenset(one.field for stage in context.stages.values() for one in stage.routes_by()),
            None if context.derived else frozenset(origins),
            tuple(f"{root}/" for root in (*context.roots, context.work.scratch)),
            any(map(is_on_the_web, remote)),
            context.work.scratch,
            locator,
        )

    def is_path(self, name: str, text: str) -> bool:
        """Raises ArgumentError if a stage has relied on where the scan unpacked a medium."""
        place = text.find(str(self.scratch))
        if place > 0 or (place == 0 and name in self.keys):
            raise ArgumentError(
                f"{name!r} holds the path of a medium that is unpacked only until it is copied, so "
                "it cannot be part of a longer text, or decide a record's split. Use another "
                "field, such as an archive's `key`, or first build an index that only copies."
            )
        if name in self.named or text.startswith(self.roots):
            return bool(text)
        return MARK in text and (self.archives is None or text.rpartition(MARK)[0] in self.archives)

    def locate(self, path: str) -> _Medium | NotFoundError:
        part, scratch = Range.parse(path), f"{self.scratch}/"
        url = part.url if part else path
        try:
            if self.is_from_web:
                check_allowed(url, [scratch])
        except ArgumentError:
            raise ArgumentError(
                f"{redact(url)!r:.300} may be a local file, and the list that names it is on the "
                "web. If you trust that list, download it and build from your copy."
            ) from None
        is_unpacked = url.startswith(scratch)  # The index's store may need other credentials.
        file = self.scratch / url.removeprefix(scratch) if is_unpacked else self.locator.locate(url)
        if part and part.checksum is not None:
            return _Medium(file, part, (part.length, part.checksum))
        try:
            info = file.info()
        except NotFoundError as error:
            return error
        return _Medium(file, part or Range(url, 0, info.size), (redact(path), info.stamp))


def _holds_text(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return kind == pa.string() or any(map(_holds_text, inner))


@dataclass(frozen=True)
class _CutBlocks(Task[None]):
    """Spills a piece as blocks that are each one task's to copy."""

    piece: Piece

    @property
    def rows(self) -> int:
        return self.piece.rows

    def __call__(self) -> Output[None]:
        whole = join(list(read_pieces([self.piece])))
        starts = range(0, len(whole), _ROWS_PER_TASK)
        return Output(self.spill(whole.slice(start, _ROWS_PER_TASK) for start in starts), None)


class _Copied(NamedTuple):
    fields: list[str]
    files: int
    size: int
    faults: Faults


@dataclass(frozen=True)
class _CopyBlock(Task[_Copied]):
    """Copies a block's media into tars of its own, and spills the block with their paths."""

    piece: Piece
    target: Location
    paths: _PathFinder
    skips_bad_rows: bool

    @property
    def rows(self) -> int:
        return self.piece.rows

    def __call__(self) -> Output[_Copied]:
        batch = join(list(self.piece.read()))
        columns = {name: batch[name].to_pylist() for name in self.paths.fields}
        found = [
            (row, name, text)
            for row in range(len(batch))
            for name, values in columns.items()
            for text in _texts(values[row])
            if self.paths.is_path(name, text)
        ]
        faults, lost = Faults(self.folder if self.skips_bad_rows else None), set()
        with Pool(_READS_AT_ONCE) as pool:
            located = list(pool.in_order(self.paths.locate, [text for _, _, text in found]))
            for (row, _, text), medium in zip(found, located, strict=True):
                if isinstance(medium, NotFoundError):
                    faults.add(Fault(None, _why_missing(text), file=redact(text)))
                    faults.check()
                    lost.add(row)
            media = {
                (row, text): medium
                for (row, _, text), medium in zip(found, located, strict=True)
                if isinstance(medium, _Medium) and row not in lost
            }
            # The tars are named by their content, so one that an index uses is never changed.
            identities = [(row, medium.identity) for (row, _), medium in media.items()]
            with writing_shards(self.target, identities) as shards:
                ranges = dict(zip(media, _written(media, shards, pool), strict=True))
        fields = sorted({name for _, name, _ in found})
        for name in fields:
            values = [_mapped(partial(_moved, ranges, r), v) for r, v in enumerate(columns[name])]
            batch = with_column(batch, name, pa.array(values, batch[name].type))
        kept = filtered(batch, pa.array([row not in lost for row in range(len(batch))]))
        faults.flush()
        size = sum(part.length for part in ranges.values())
        return Output(self.spill([kept]), _Copied(fields, len(ranges), size, faults))


def _written(
    media: Mapping[tuple[int, str], _Medium], shards: Shards, pool: Pool
) -> Iterator[Range]:
    contents = pool.in_order(_Medium.begun, media.values())
    numbers = Counter[int]()
    for (row, path), (size, head, rest) in zip(media, contents, strict=True):
        name = f"{row:09}.{numbers[row]}.{kind_of(head, path) or 'bin'}"
        numbers[row] += 1
        yield shards.add(name, size, itertools.chain([head], rest))


def _why_missing(path: str) -> str:
    is_relative = "://" not in path and not os.path.isabs(path)
    return f"this medium does not exist{f' in {os.getcwd()}' if is_relative else ''}"


def _moved(ranges: Mapping[tuple[int, str], Range], row: int, text: str) -> str:
    return str(ranges.get((row, text), text))


def _texts(value: Any) -> list[str]:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _mapped(function: Callable[[str], str], value: Any) -> Any:
    """`value`, with `function` applied to each of its `_texts`."""
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_mapped(function, item) for item in value]
    return function(value) if isinstance(value, str) else value
