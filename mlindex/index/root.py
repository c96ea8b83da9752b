"""The root: the description of one version of an index, and the file that holds it."""

import base64
import json
import shlex
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
import pyarrow as pa

from mlindex.errors import (
    ArgumentError,
    CorruptIndexError,
    FormatVersionError,
    NotFoundError,
    unknown,
)
from mlindex.index.node import MAX_ROWS, Node, checksum
from mlindex.storage import Location

T = TypeVar("T")

Unknown: TypeAlias = tuple[tuple[str, Any], ...]  # Stored members that this release does not know.

CURRENT_ROOT = "index.json"
MAX_RUN_ROWS = 4096
TRAIN = "train"
HELD_OUT_NAMES = ("val", "valid", "validation", "dev", "test")
FORMAT_VERSION = 3
# With more training records than either of these, the order in which a source is stored matters.
LARGE_ROWS, LARGE_BYTES = 16_384, 4_000_000
# Every folder that mlindex writes in an index.
FOLDERS = (
    *("tasks", "scratch", "leaves", "branches", "drops"),
    *("inputs", "ledgers", "keys", "statistics", "roots", "rejects"),
)

MAX_ROOT_BYTES = 16 << 20

_FORMAT = "mlindex"
_ID_BYTES = 16
_END = b'"\n}\n'  # What follows the checksum's 16 digits, which cover all that precedes them.
_MALFORMED = (KeyError, TypeError, ValueError, OSError, pa.ArrowException, msgspec.ValidationError)


# Checkpoints hold pickles of these classes. A new field needs a plain default, which is what an
# older pickle then has. A stored root is checked against their fields' types.
@dataclass(frozen=True)
class PartitionMeta:
    """The records of one source in one split and bucket (None without buckets). Never empty."""

    bucket: str | None
    top: Node
    run_rows: Annotated[int, msgspec.Meta(gt=0, le=MAX_RUN_ROWS)]
    decoded_bytes: int
    stored_bytes: int
    fingerprint: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    split: str = TRAIN
    unknown: Unknown = ()

    @property
    def rows(self) -> int:
        return self.top.rows


@dataclass(frozen=True)
class SourceMeta:
    """A named data set. `recipe` tells how it was made, and the other IDs name its `files`.

    What an append needs is in `ledger` and `key_lists`, or for format 1 in `inputs`. `shuffle` is
    the user's choice, or None for the default, and `shuffled` is what came of it for the training
    records. `holdouts` are the splits that a holdout made. `family` is the name of the source that
    `source_by` divided into this one and others. In a `clumped` source, neighbouring training
    records are a random sample, and their media lies side by side.
    """

    name: str
    schema: pa.Schema
    partitions: tuple[PartitionMeta, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    bucket_by: str | None = None
    inputs: bytes | None = None
    ledger: bytes | None = None
    key_lists: tuple[bytes, ...] = ()
    statistics: bytes | None = None
    recipe: tuple[str, ...] = ()
    unknown: Unknown = ()
    shuffle: bool | None = False
    shuffled: bool = False
    holdouts: tuple[str, ...] = ()
    family: str | None = None
    clumped: bool = False

    @property
    def rows(self) -> int:
        return sum(partition.rows for partition in self.partitions)

    @property
    def is_large(self) -> bool:
        """Whether it has too many training records for a sampler alone to shuffle them well."""
        training = [p for p in self.partitions if not self.is_held_out(p.split)]
        size = sum(p.decoded_bytes for p in training)
        return sum(p.rows for p in training) > LARGE_ROWS or size > LARGE_BYTES

    def is_held_out(self, split: str) -> bool:
        return split in HELD_OUT_NAMES or split in self.holdouts

    def is_shuffled_by_default(self, split: str) -> bool:
        """Whether the rows of `split` left the input's order without the user asking for that."""
        return self.shuffle is None and self.shuffled and not self.is_held_out(split)

    def files(self) -> dict[str, bytes]:
        """The path and ID of each file that the source uses outside its trees."""
        named = [
            (inputs_path, self.inputs),
            (ledger_path, self.ledger),
            (statistics_path, self.statistics),
            *((key_list_path, name) for name in self.key_lists),
        ]
        return {path(name): name for path, name in named if name is not None}


@dataclass(frozen=True)
class Change:
    """An update rewrote a partition, which had this `fingerprint` in the version before.

    `drops` is the top of the tree of the rows that it removed, or None if it removed none.
    """

    source: str
    split: str
    bucket: str | None
    fingerprint: str
    drops: Node | None


@dataclass(frozen=True)
class Root:
    """Version `version` of an index, which has only been appended to since `base_version`.

    `lineage` is empty unless an update wrote this version. `split` is the reader's choice, and is
    not stored.
    """

    version: int
    base_version: int
    writer: str
    created: str
    all_sources: tuple[SourceMeta, ...]
    lineage: tuple[Change, ...] = ()
    unknown: Unknown = ()
    split: str = TRAIN
    format_version: int = FORMAT_VERSION

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A root that was pickled before there were splits has only `sources`.
        self.__dict__.update({"all_sources": state.get("sources"), **state})

    @cached_property
    def sources(self) -> tuple[SourceMeta, ...]:
        """Every source, with only the partitions of `split`. A writer needs `all_sources`."""
        return tuple(
            replace(source, partitions=tuple(p for p in source.partitions if p.split == self.split))
            for source in self.all_sources
        )

    @property
    def splits(self) -> dict[str, int]:
        """Each split's number of records. `train` comes first, even if it has none."""
        rows = {TRAIN: 0}
        for source in self.all_sources:
            for partition in source.partitions:
                rows[partition.split] = rows.get(partition.split, 0) + partition.rows
        return rows

    @property
    def is_held_out(self) -> bool:
        """Whether `split` is for evaluation."""
        return any(source.is_held_out(self.split) for source in self.all_sources)

    def for_split(self, split: str) -> "Root":
        if not isinstance(split, str) or split not in self.splits:
            raise unknown("split", split, self.splits)
        return self if split == self.split else replace(self, split=split)


def next_root(
    previous: Root | None,
    sources: Iterable[SourceMeta],
    *,
    version: int,
    writer: str,
    afresh: bool = False,
    lineage: Sequence[Change] = (),
    dropped: Collection[str] = (),
) -> Root:
    """`previous` without the sources `dropped`, and with `sources` added or put in their places.

    They are taken for appends, unless they were built `afresh` or an update's `lineage` is given.
    """
    kept = previous.all_sources if previous else ()
    merged = {source.name: source for source in kept if source.name not in dropped}
    for source in sources:
        old = None if afresh else merged.get(source.name)
        merged[source.name] = _with_unknown_of(old, source) if old else source
    return Root(
        version,
        version if previous is None or afresh or lineage or dropped else previous.base_version,
        writer,
        datetime.now(UTC).isoformat(timespec="seconds"),
        tuple(merged.values()),
        tuple(lineage),
        previous.unknown if previous else (),
    )


def _with_unknown_of(old: SourceMeta, new: SourceMeta) -> SourceMeta:
    kept = {(p.split, p.bucket): p.unknown for p in old.partitions}
    partitions = (replace(p, unknown=kept.get((p.split, p.bucket), ())) for p in new.partitions)
    return replace(new, partitions=tuple(partitions), unknown=old.unknown)


def root_path(version: int) -> str:
    return f"roots/{version}.json"


def inputs_path(name: bytes) -> str:
    return f"inputs/{name.hex()}.json"


def ledger_path(name: bytes) -> str:
    return f"ledgers/{name.hex()}.json"


def key_list_path(name: bytes) -> str:
    return f"keys/{name.hex()}.bin"


def statistics_path(name: bytes) -> str:
    return f"statistics/{name.hex()}.json"


class ForeignRootError(ArgumentError):
    """An index.json that another program wrote."""


def load_root(file: Location, version: int | None = None) -> Root:
    """The root in `file`, which must be that of `version` if one is given."""
    root = file.read_as(lambda data: decode_root(data, str(file)), MAX_ROOT_BYTES + 1)
    if version not in (None, root.version):
        raise CorruptIndexError(f"{file} is damaged: it holds version {root.version}.")
    return root


def read_root(folder: Location, version: int | None = None) -> Root:
    """The current root of the index in `folder`, or that of `version`."""
    file = folder / (CURRENT_ROOT if version is None else root_path(version))
    try:
        return load_root(file, version)
    except NotFoundError as error:
        if version is not None and (folder / CURRENT_ROOT).exists():
            raise NotFoundError(f"The index at {folder} has no version {version}.") from None
        raise NotFoundError(
            f"There is no index at {folder}: {error} `mlindex build` makes one."
        ) from None


def encode_root(root: Root) -> bytes:
    document = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "version": root.version,
        "base_version": root.base_version,
        "writer": root.writer,
        "created": root.created,
        "sources": [_encode_source(source) for source in root.all_sources],
        **_if_set(lineage=[_encode_change(change) for change in root.lineage]),
        **dict(root.unknown),
        "checksum": "",
    }
    head = (json.dumps(document, indent=1, allow_nan=False) + "\n").encode().removesuffix(_END)
    data = _sealed(head)
    if len(data) > MAX_ROOT_BYTES:
        raise ArgumentError(
            f"The index's root would take {len(data):,} bytes, over the limit of "
            f"{MAX_ROOT_BYTES:,}. Use fewer sources or buckets, or smaller attributes."
        )
    return data


def decode_root(data: bytes, name: str) -> Root:
    """Parse and check the content of the file `name`."""
    if len(data) > MAX_ROOT_BYTES:
        raise ForeignRootError(
            f"{name} is larger than any mlindex root ({MAX_ROOT_BYTES:,} bytes)."
        )
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise CorruptIndexError("it is cut short, or is not JSON.") from None
    # Either mark is enough, so that damage to one is not taken for another program's file.
    if not isinstance(document, dict) or not (
        document.get("format") == _FORMAT or {"base_version", "checksum"} <= document.keys()
    ):
        raise ForeignRootError(f"{name} is not the root of an mlindex index.")
    found = document.get("format_version")
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise FormatVersionError(
            f"{name} has format version {found}, and this mlindex reads up to {FORMAT_VERSION}. "
            "Upgrade mlindex."
        )
    if data != _sealed(data[: -16 - len(_END)]):
        raise CorruptIndexError("it fails its checksum.")
    try:
        return _decode_document(document)
    except CorruptIndexError:
        raise
    except _MALFORMED as error:
        raise CorruptIndexError(f"it is malformed ({type(error).__name__}: {error}).") from None


def _sealed(head: bytes) -> bytes:
    return b"%s%016x%s" % (head, checksum(head), _END)


def _encode_source(source: SourceMeta) -> dict[str, Any]:
    return {
        "name": source.name,
        "schema": base64.b64encode(source.schema.serialize()).decode(),
        "attributes": dict(source.attributes),
        "bucket_by": source.bucket_by,
        "inputs": source.inputs and source.inputs.hex(),
        **_if_set(
            ledger=source.ledger and source.ledger.hex(),
            key_lists=[name.hex() for name in source.key_lists],
            statistics=source.statistics and source.statistics.hex(),
            recipe=source.recipe,
            holdouts=source.holdouts,
            family=source.family,
            clumped=source.clumped,
        ),
        "order": {"shuffle": source.shuffle, "shuffled": source.shuffled},
        "partitions": [_encode_partition(partition) for partition in source.partitions],
        **dict(source.unknown),
    }


def _encode_partition(partition: PartitionMeta) -> dict[str, Any]:
    return {
        **({} if partition.split == TRAIN else {"split": partition.split}),
        "bucket": partition.bucket,
        "attributes": dict(partition.attributes),
        "run_rows": partition.run_rows,
        "decoded_bytes": partition.decoded_bytes,
        "stored_bytes": partition.stored_bytes,
        "fingerprint": partition.fingerprint,
        "top": _encode_node(partition.top),
        **dict(partition.unknown),
    }


def _encode_change(change: Change) -> dict[str, Any]:
    return {**vars(change), "drops": change.drops and _encode_node(change.drops)}


def _encode_node(node: Node) -> dict[str, Any]:
    return {**node._asdict(), "file": node.file.hex(), "checksum": f"{node.checksum:016x}"}


def _if_set(**members: Any) -> dict[str, Any]:
    """Those of the optional `members` that are not empty."""
    return {key: value for key, value in members.items() if value}


def _decode_document(stored: dict[str, Any]) -> Root:
    stored = {key: value for key, value in stored.items() if key not in ("format", "checksum")}
    sources = _each(_decode_source, stored.pop("sources"))
    lineage = _each(_decode_change, stored.get("lineage", []))
    root = _decoded(Root, stored, all_sources=sources, lineage=lineage, split=TRAIN)
    _check_distinct([source.name for source in sources], "sources")
    if sum(source.rows for source in sources) > MAX_ROWS:
        raise ValueError("it counts too many records")
    if stored["format_version"] < 1 or not 1 <= root.base_version <= root.version:
        raise ValueError("a version is out of range")
    return root


def _decode_source(stored: dict[str, Any]) -> SourceMeta:
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored["schema"], validate=True)))
    _check_distinct(schema.names, "fields")
    partitions = _each(_decode_partition, stored["partitions"])
    _check_distinct([(p.split, p.bucket) for p in partitions], "buckets")
    for key in ("inputs", "ledger", "statistics"):
        if stored.get(key) is not None:
            stored[key] = _decode_id(stored[key])
    stored["key_lists"] = list(map(_decode_id, stored.get("key_lists", [])))
    if order := stored.pop("order", None):
        stored["shuffle"], stored["shuffled"] = order["shuffle"], order["shuffled"]
    source = _decoded(SourceMeta, stored, schema=schema, partitions=partitions)
    if order:
        return source
    # Before format 3, only the recipe told of a shuffle or a holdout.
    shuffled = any(line.startswith("--shuffle ") for line in source.recipe)
    flags = (shlex.split(line) for line in source.recipe if line.startswith("--holdout "))
    holdouts = tuple(share.rpartition("=")[0] for _, share in flags)
    return replace(source, shuffle=shuffled, shuffled=shuffled, holdouts=holdouts)


def _decode_partition(stored: dict[str, Any]) -> PartitionMeta:
    return _decoded(PartitionMeta, stored, top=_decode_node(stored["top"]))


def _decode_change(stored: dict[str, Any]) -> Change:
    return _decoded(Change, stored, drops=stored["drops"] and _decode_node(stored["drops"]))


def _decode_node(stored: dict[str, Any]) -> Node:
    stored = {**stored, "file": _decode_id(stored["file"]), "checksum": int(stored["checksum"], 16)}
    return msgspec.convert([stored[key] for key in Node._fields], Node).checked()


def _decode_id(text: str) -> bytes:
    name = bytes.fromhex(text)
    if len(name) != _ID_BYTES:
        raise ValueError(f"an ID has {len(name)} bytes")
    return name


def _each(decode: Callable[[dict[str, Any]], T], stored: Any) -> list[T]:
    return list(map(decode, msgspec.convert(stored, list[dict[str, Any]])))


def _decoded(kind: type[T], stored: dict[str, Any], **given: Any) -> T:
    """A `kind` from the members `stored`, and the fields `given`, whose stored form differs."""
    known = {one.name for one in fields(kind)}  # type: ignore[arg-type]
    others = [(key, value) for key, value in stored.items() if key not in known]
    return msgspec.convert({**stored, **given, "unknown": others}, kind)


def _check_distinct(names: Sequence[Hashable], kind: str) -> None:
    if len(set(names)) != len(names):
        raise ValueError(f"two {kind} have one name")
