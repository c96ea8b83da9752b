"""A root as a file: reading it, checking it, and writing it."""

import base64
import json
import shlex
from typing import Any

import pyarrow as pa

from mlindex.errors import (
    ArgumentError,
    CorruptIndexError,
    FormatVersionError,
    NotFoundError,
)
from mlindex.index.members import (
    Members,
    check_distinct,
    decode_id,
    decode_node,
    encode_node,
    if_set,
)
from mlindex.index.node import MAX_ROWS, checksum
from mlindex.index.root import (
    CURRENT_ROOT,
    FORMAT_VERSION,
    MAX_RUN_ROWS,
    TRAIN,
    Change,
    PartitionMeta,
    Root,
    SourceMeta,
    root_path,
)
from mlindex.storage import Location

MAX_ROOT_BYTES = 16 << 20

_FORMAT = "mlindex"
_END = b'"\n}\n'  # What follows the checksum's 16 digits, which cover all that precedes them.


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
