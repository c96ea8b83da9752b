"""The root: the description of one version of an index, and the file that holds it."""

import base64
import json
import shlex
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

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

Unknown: TypeAlias = tuple[tuple[str, Any], ...]

_ID_BYTES = 16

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
_END = b'"\n}\n'  # What follows the checksum's 16 digits, which cover all that precedes them.


class Members:
    """Takes the members of a JSON object one by one. What is not taken is `unknown`.

    A missing or malformed member raises KeyError, TypeError or ValueError.
    """

    def __init__(self, item: Any) -> None:
        self._left = dict(typed("an entry", item, dict))

    def take(self, key: str, kind: type[T]) -> T:
        return typed(key, self._left.pop(key), kind)

    def take_nullable(self, key: str, kind: type[T]) -> T | None:
        value = self._left.pop(key)
        return None if value is None else typed(key, value, kind)

    def take_optional(self, key: str, kind: type[T]) -> T | None:
        """A member that a writer may leave out."""
        return self.take_nullable(key, kind) if key in self._left else None

    def take_texts(self, key: str) -> tuple[str, ...]:
        return tuple(typed(key, text, str) for text in self.take_optional(key, list) or ())

    def take_id(self, key: str) -> bytes | None:
        text = self.take_optional(key, str)
        return None if text is None else decode_id(text)

    def unknown(self) -> Unknown:
        return tuple(self._left.items())


def typed(name: str, value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"{name} is not of type {kind.__name__}")
    return value


def check_distinct(names: Sequence[Hashable], kind: str) -> None:
    if len(set(names)) != len(names):
        raise ValueError(f"two {kind} have one name")


def if_set(**members: Any) -> dict[str, Any]:
    """Those of the optional `members` that are not empty."""
    return {key: value for key, value in members.items() if value}


def decode_id(text: str) -> bytes:
    name = bytes.fromhex(text)
    if len(name) != _ID_BYTES:
        raise ValueError(f"an ID has {len(name)} bytes")
    return name


def encode_node(node: Node) -> dict[str, Any]:
    return {**node._asdict(), "file": node.file.hex(), "checksum": f"{node.checksum:016x}"}


def decode_node(item: Any) -> Node:
    members = Members(item)
    return Node(
        file=decode_id(members.take("file", str)),
        checksum=int(members.take("checksum", str), 16),
        **{key: members.take(key, int) for key in ("rows", "offset", "length", "height")},
    ).checked()


# Checkpoints hold pickles of these classes. A new field needs a plain default, which is what an
# older pickle then has.
@dataclass(frozen=True)
class PartitionMeta:
    """The records of one source in one split and bucket (None without buckets). Never empty."""

    bucket: str | None
    top: Node
    run_rows: int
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
        **if_set(lineage=[_encode_change(change) for change in root.lineage]),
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
        return _decode_document(Members(document))
    except CorruptIndexError:
        raise
    except (KeyError, TypeError, ValueError, OSError, pa.ArrowException) as error:
        raise CorruptIndexError(f"it is malformed ({type(error).__name__}: {error}).") from None


def _sealed(head: bytes) -> bytes:
    return b"%s%016x%s" % (head, checksum(head), _END)


def _decode_document(members: Members) -> Root:
    members.take_optional("format", str)
    members.take("checksum", str)
    sources = tuple(_decode_source(Members(item)) for item in members.take("sources", list))
    check_distinct([source.name for source in sources], "sources")
    if sum(source.rows for source in sources) > MAX_ROWS:
        raise ValueError("it counts too many records")
    version, base = members.take("version", int), members.take("base_version", int)
    format_version = members.take("format_version", int)
    if format_version < 1 or not 1 <= base <= version:
        raise ValueError("a version is out of range")
    lineage = members.take_optional("lineage", list) or ()
    return Root(
        version,
        base,
        members.take("writer", str),
        members.take("created", str),
        sources,
        tuple(_decode_change(Members(item)) for item in lineage),
        members.unknown(),
        format_version=format_version,
    )


def _encode_source(source: SourceMeta) -> dict[str, Any]:
    return {
        "name": source.name,
        "schema": base64.b64encode(source.schema.serialize()).decode(),
        "attributes": dict(source.attributes),
        "bucket_by": source.bucket_by,
        "inputs": source.inputs and source.inputs.hex(),
        **if_set(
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


def _decode_source(members: Members) -> SourceMeta:
    partitions = tuple(_decode_partition(Members(p)) for p in members.take("partitions", list))
    check_distinct([(p.split, p.bucket) for p in partitions], "buckets")
    encoded = base64.b64decode(members.take("schema", str), validate=True)
    schema = pa.ipc.read_schema(pa.py_buffer(encoded))
    check_distinct(schema.names, "fields")
    recipe, holdouts = members.take_texts("recipe"), members.take_texts("holdouts")
    family, clumped = (
        members.take_optional("family", str),
        bool(members.take_optional("clumped", bool)),
    )
    if stored := members.take_optional("order", dict):
        order = Members(stored)
        shuffle, shuffled = order.take_nullable("shuffle", bool), order.take("shuffled", bool)
    else:  # Before format 3, only the recipe told of a shuffle or a holdout.
        shuffle = shuffled = any(line.startswith("--shuffle ") for line in recipe)
        flags = (shlex.split(line) for line in recipe if line.startswith("--holdout "))
        holdouts = tuple(share.rpartition("=")[0] for _, share in flags)
    return SourceMeta(
        members.take("name", str),
        schema,
        partitions,
        members.take("attributes", dict),
        members.take_nullable("bucket_by", str),
        members.take_id("inputs"),
        members.take_id("ledger"),
        tuple(map(decode_id, members.take_texts("key_lists"))),
        members.take_id("statistics"),
        recipe,
        members.unknown(),
        shuffle,
        shuffled,
        holdouts,
        family,
        clumped,
    )


def _encode_partition(partition: PartitionMeta) -> dict[str, Any]:
    return {
        **({} if partition.split == TRAIN else {"split": partition.split}),
        "bucket": partition.bucket,
        "attributes": dict(partition.attributes),
        "run_rows": partition.run_rows,
        "decoded_bytes": partition.decoded_bytes,
        "stored_bytes": partition.stored_bytes,
        "fingerprint": partition.fingerprint,
        "top": encode_node(partition.top),
        **dict(partition.unknown),
    }


def _decode_partition(members: Members) -> PartitionMeta:
    run_rows = members.take("run_rows", int)
    if not 0 < run_rows <= MAX_RUN_ROWS:
        raise ValueError(f"run_rows is {run_rows}")
    split = members.take_optional("split", str)
    return PartitionMeta(
        members.take_nullable("bucket", str),
        decode_node(members.take("top", dict)),
        run_rows,
        members.take("decoded_bytes", int),
        members.take("stored_bytes", int),
        members.take("fingerprint", str),
        members.take("attributes", dict),
        TRAIN if split is None else split,
        members.unknown(),
    )


def _encode_change(change: Change) -> dict[str, Any]:
    return {**vars(change), "drops": change.drops and encode_node(change.drops)}


def _decode_change(members: Members) -> Change:
    drops = members.take_nullable("drops", dict)
    return Change(
        members.take("source", str),
        members.take("split", str),
        members.take_nullable("bucket", str),
        members.take("fingerprint", str),
        None if drops is None else decode_node(drops),
    )
