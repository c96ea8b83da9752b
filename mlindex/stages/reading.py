"""Any input as records: manifests, a stored index, or a table that a stage reads beside them."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from mlindex.engine import tasks
from mlindex.engine.pieces import BATCH_ROWS, Columns, Piece
from mlindex.engine.records import Records, concatenated
from mlindex.engine.spills import Place
from mlindex.engine.work import Work
from mlindex.errors import ArgumentError, NotFoundError, StorageError, unknown
from mlindex.index.arrays import join
from mlindex.index.index import Index, index_folder
from mlindex.index.leaf import decode_blocks
from mlindex.index.node import Node, file_id
from mlindex.index.packs import marked_schema
from mlindex.index.root import CURRENT_ROOT, PartitionMeta, Root, SourceMeta, read_root
from mlindex.index.tree import TreeReader
from mlindex.inputs import INPUT_FLAGS, Input, InputOptions, find_inputs, scan
from mlindex.stages.base import Context
from mlindex.stages.options import as_flag, shared_start, texts
from mlindex.storage import Location, Locator, Pool, StorageOptions
from mlindex.storage.credentials import redact
from mlindex.wording import counted, option

_REQUEST_BYTES = 4 << 20
_BATCH_BYTES = 4 << 20
_BLOCKS_AT_ONCE = 4  # A block may decode to 8 MB, however small it is when stored.
_REQUESTS_AT_ONCE = 4
_MOST_INDEXES = 256  # A longer list of inputs is not searched for indexes one by one.
_ROOT_START = b'{\n "format": "mlindex"'


@dataclass(frozen=True)
class StoredPiece:
    """Rows `start` to `stop` of the tree at `top`."""

    folder: Location = field(compare=False)
    schema: pa.Schema
    top: Node
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        def share(block: pa.RecordBatch) -> float:
            return float(max(len(block) / BATCH_ROWS, block.get_total_buffer_size() / _BATCH_BYTES))

        return map(join, tasks.grouped(self._blocks(columns), share, 1))

    def _blocks(self, columns: Columns) -> Iterator[pa.RecordBatch]:
        tree = TreeReader(self.folder)
        found = list(tree.blocks(self.top, self.start, self.stop))
        requests, row = _requests([node for _, node in found]), found[0][0]
        with Pool(_REQUESTS_AT_ONCE) as pool:
            each = map if self.folder.connection.is_local else pool.in_order
            for nodes, data in zip(requests, each(tree.read, requests), strict=True):
                for at in range(0, len(nodes), _BLOCKS_AT_ONCE):
                    some = nodes[at : at + _BLOCKS_AT_ONCE]
                    part = memoryview(data)[some[0].offset - nodes[0].offset :]
                    length = sum(node.length for node in some)
                    for block in decode_blocks(self.schema, some, [part[:length]], columns):
                        whole = self.start <= row and row + len(block) <= self.stop
                        yield block if whole else block[max(0, self.start - row) : self.stop - row]
                        row += len(block)


def _requests(nodes: Sequence[Node]) -> list[list[Node]]:
    """Stretches of adjacent blocks, each short enough to read at once."""
    requests: list[list[Node]] = []
    end = None
    for node in nodes:
        if (node.file, node.offset) != end or node.offset - requests[-1][0].offset > _REQUEST_BYTES:
            requests.append([])
        requests[-1].append(node)
        end = (node.file, node.offset + node.length)
    return requests


def stored_pieces(folder: Location, schema: pa.Schema, partition: PartitionMeta) -> list[Piece]:
    """A partition's rows in order, cut between runs. Nothing is read until a piece is."""
    run_bytes = max(1, partition.decoded_bytes * partition.run_rows // partition.rows)
    step = max(1, tasks.TASK_BYTES // 2 // run_bytes) * partition.run_rows
    return [
        StoredPiece(folder, schema, partition.top, start, min(start + step, partition.rows))
        for start in range(0, partition.rows, step)
    ]


@dataclass(frozen=True)
class StoredSource:
    """One source of an index, with all its splits."""

    folder: Location
    meta: SourceMeta

    def __str__(self) -> str:
        return f"the source {self.meta.name!r} of {self.folder}"

    @property
    def input(self) -> Input:
        partitions = self.meta.partitions
        stamp = file_id(
            repr([(p.split, p.bucket, p.fingerprint) for p in partitions]).encode()
        ).hex()
        size = sum(partition.stored_bytes for partition in partitions)
        return Input(f"{self.folder}#{self.meta.name}", size, stamp, self.folder, data=self)

    def records(self) -> Records:
        meta = self.meta
        size = sum(p.decoded_bytes for p in meta.partitions) / max(1, meta.rows)
        return Records(marked_schema(meta), [], [], size).with_pieces(
            (place_of(partition), piece)
            for partition in meta.partitions
            for piece in stored_pieces(self.folder, meta.schema, partition)
        )


def place_of(partition: PartitionMeta) -> Place:
    return Place("", partition.split, partition.bucket or "")


def stored_sources(
    inputs: Any, select: Sequence[str], storage_options: StorageOptions | None
) -> list[StoredSource] | None:
    """The sources of the indexes that `inputs` name, or None if they name no index."""
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    if given and isinstance(given[0], Index) and len(given[0].splits) > 1:
        raise ArgumentError(
            "To derive from an index, with its sources, splits and removals, give its path, "
            f"{str(given[0].folder)!r}. For only the records that it lists, give iter(index)."
        )
    if not given or len(given) > _MOST_INDEXES or not isinstance(given[0], str | os.PathLike):
        return None
    locator = Locator(storage_options)  # So that a repository's branch is looked up once.
    with Pool(16) as pool:
        indexes = list(filter(None, pool.map(partial(_opened, locator, len(given) == 1), given)))
    if not indexes:
        return None
    if len(indexes) < len(given):
        raise ArgumentError(
            f"{indexes[0][0]} is an index, so it cannot be read together with other inputs. Give "
            "those a source of their own, or append them afterwards."
        )
    if len({folder for folder, _ in indexes}) < len(indexes):
        raise ArgumentError("An index is named twice, which would repeat its records.")
    found = [StoredSource(folder, meta) for folder, root in indexes for meta in root.all_sources]
    names = dict.fromkeys(one.meta.name for one in found)
    for name in select:
        if name not in names:
            raise unknown(f"source in {option('select')}:", name, names)
    return [one for one in found if not select or one.meta.name in select]


def _opened(locator: Locator, alone: bool, item: Any) -> tuple[Location, Root] | None:
    if not isinstance(item, str | os.PathLike):
        return None
    location = locator.locate(item)
    folder = index_folder(location)
    return (folder, read_root(folder)) if _is_index(location, folder, alone) else None


def _is_index(given: Location, folder: Location, alone: bool) -> bool:
    # HTTP has no folders to tell an index by, and a server may answer any path with any error.
    is_http = folder.connection.is_http
    if given == folder and ("." in given.name and not alone if is_http else not given.is_folder()):
        return False
    try:
        return (folder / CURRENT_ROOT).read(len(_ROOT_START)) == _ROOT_START
    except StorageError as error:
        if is_http or isinstance(error, NotFoundError):
            return False
        raise


_MOST_NAMED = 3


class Inputs:
    """Inputs with options, as they were given. `Source` is the public kind."""

    def __init__(self, inputs: Any, options: Mapping[str, Any]) -> None:
        self.inputs = inputs
        self.options = {name: value for name, value in options.items() if value is not None}


def reading_options(given: Mapping[str, Any]) -> InputOptions:
    names = (one.name for one in dataclasses.fields(InputOptions))
    return InputOptions(**{name: given[name] for name in names if name in given})


def given_reading(options: Mapping[str, Any]) -> dict[str, Any]:
    """The reading options among `options`, checked, as plain JSON without credentials."""
    checked = reading_options(options)
    values = {name: getattr(checked, name) for name in INPUT_FLAGS if name in options}
    return {
        name: redact(os.fspath(value)) if name == "copy_media" else value
        for name, value in values.items()
    }


def reading_flags(options: Mapping[str, Any]) -> list[str]:
    """The reading options among `options`, as they are written on a command line."""
    lines = []
    for name, value in given_reading(options).items():
        if value != getattr(InputOptions, name):
            items = [f"{a}={b}" for a, b in value.items()] if isinstance(value, dict) else value
            joined = ",".join(items) if isinstance(items, list | tuple) else items
            lines.append(as_flag(name, joined))
    return lines


def described(inputs: Any) -> str:
    """Where `inputs` are, without credentials. Many files are not named, as they may be records."""
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    if not given or not all(isinstance(one, str | os.PathLike) for one in given):
        return "(data in memory)"
    names = [str(Location.of(one)) if "://" in str(one) else os.fspath(one) for one in given]
    if len(names) <= _MOST_NAMED:
        return " ".join(names)
    folders = [f"{one}/" for one in shared_start(name.split("/")[:-1] for name in names)]
    return f"{''.join(folders)}... ({len(names):,} inputs)"


@dataclass(frozen=True, eq=False)
class SideInput:
    """Any input of a build, with options for reading it. `flag` is the option that gave it."""

    flag: str
    inputs: Any = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)

    @classmethod
    def of(cls, flag: str, given: Any, more: Sequence[str] = ()) -> "SideInput":
        """From inputs, or from a `Source` with reading options and perhaps `more`."""
        if not isinstance(given, Inputs):
            return cls(flag, given, {})
        allowed = {*INPUT_FLAGS, "storage_options", "select", *more} - {"copy_media"}
        for name in given.options.keys() - allowed:
            raise ArgumentError(
                f"The input of {option(flag)} cannot have {option(name)}. Build an index of it "
                "first, and give that."
            )
        return cls(flag, given.inputs, given.options)

    def __str__(self) -> str:
        return described(self.inputs)

    def locations(self, storage_options: StorageOptions | None) -> list[Location]:
        given = self.inputs if isinstance(self.inputs, list | tuple) else [self.inputs]
        options = self.options.get("storage_options", storage_options)
        return [Location.of(one, options) for one in given if isinstance(one, str | os.PathLike)]

    def found(self, context: Context) -> "FoundInput":
        """Look for the files. All sources share them, as an iterator can be read only once."""
        return context.work.once(self, partial(self._find, context))

    def _find(self, context: Context) -> "FoundInput":
        options = {"storage_options": context.storage_options, **self.options}
        select, access = texts("select", options.get("select", ())), options["storage_options"]
        if (stored := stored_sources(self.inputs, select, access)) is not None:
            return FoundInput(self, options, [one.input for one in stored], stored, context.work)
        found = find_inputs(self.inputs, access, reading_options(options))
        return FoundInput(self, options, found, None, context.work)


@dataclass(frozen=True, repr=False)
class FoundInput:
    given: SideInput
    options: Mapping[str, Any]
    inputs: Sequence[Input]
    stored: Sequence[StoredSource] | None
    work: Work

    @property
    def is_files(self) -> bool:
        """Whether these are manifests, which can be read again in another way."""
        return self.stored is None and all(one.location and not one.media for one in self.inputs)

    def with_defaults(self, **defaults: Any) -> "FoundInput":
        """The user's own reading options win over these."""
        return replace(self, options={**defaults, **self.options})

    def read(self, text_key: str | None = None) -> Records:
        """Make the first pass, and another if the text of a key was lost, as 1.10 became 1.1."""
        options = reading_options(self.options)
        records = self.work.once((self.given, repr(options)), partial(self._read, options))
        if not (text_key and self.is_files and text_key in records.schema.names):
            return records
        kind = records.schema.field(text_key).type
        if not (pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            return records
        types = {text_key: "str", **(options.types or {})}
        return replace(self, options={**self.options, "types": types}).read()

    def _read(self, options: InputOptions) -> Records:
        if self.stored is not None:
            return concatenated([(str(one), one.records()) for one in self.stored])
        work, size = self.work, sum(one.size for one in self.inputs)
        title = f"{option(self.given.flag)} {self.given}"
        rejects = work.rejects(f"{self.given.flag}-{str(self.given)[-40:]}")
        with work.report.bar(f"Reading {self.given}", size, "B") as progress:
            found = scan(
                self.inputs,
                options,
                run=work.reader(size),
                scratch=work.subfolder(),
                rejects=rejects,
                progress=progress,
            )
        if found.rejected:
            work.report.warn(f"{title}: {counted(found.rejected, 'bad row')}, listed in {rejects}.")
        for warning in found.warnings:
            work.report.warn(f"{title}: {warning}.")
        return Records.of(found.schema, [piece for piece in found.pieces if piece.rows])
