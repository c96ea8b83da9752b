"""The root: one small JSON file that describes one version of an index."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa

from mlindex.errors import ArgumentError, CorruptIndexError, FormatVersionError, NotFoundError
from mlindex.index.node import MAX_ROWS, Node, checksum
from mlindex.storage import Location

FORMAT_VERSION = 1
CURRENT_ROOT = "index.json"
MAX_ROOT_BYTES = 16 << 20
MAX_RUN_ROWS = 4096

_FORMAT = "mlindex"
_END = b'"\n}\n'  # What follows the checksum's 16 digits, which cover all that precedes them.
T = TypeVar("T")


class ForeignRootError(ArgumentError):
    """An index.json that another program wrote."""


@dataclass(frozen=True)
class PartitionMeta:
    """The records of one source in one bucket (None if the source has no buckets). Never empty."""

    bucket: str | None
    top: Node
    run_rows: int
    decoded_bytes: int
    stored_bytes: int
    fingerprint: str
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.top.rows


@dataclass(frozen=True)
class SourceMeta:
    """A named data set. `inputs` is the ID of the file that lists what it was built from."""

    name: str
    schema: pa.Schema
    partitions: tuple[PartitionMeta, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    bucket_by: str | None = None
    inputs: bytes | None = None

    @property
    def rows(self) -> int:
        return sum(partition.rows for partition in self.partitions)


@dataclass(frozen=True)
class Root:
    """Version `version` of an index, which has only been appended to since `base_version`."""

    version: int
    base_version: int
    writer: str
    created: str
    sources: tuple[SourceMeta, ...]


def root_path(version: int) -> str:
    return f"roots/{version}.json"


def inputs_path(name: bytes) -> str:
    return f"inputs/{name.hex()}.json"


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
        "sources": [_encode_source(source) for source in root.sources],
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
        sources = tuple(_decode_source(source) for source in _member(document, "sources", list))
        _distinct([source.name for source in sources], "sources")
        if sum(source.rows for source in sources) > MAX_ROWS:
            raise ValueError("it counts too many records")
        version, base = _member(document, "version", int), _member(document, "base_version", int)
        if found != FORMAT_VERSION or not 1 <= base <= version:
            raise ValueError("a version is out of range")
        return Root(
            version,
            base,
            _member(document, "writer", str),
            _member(document, "created", str),
            sources,
        )
    except CorruptIndexError:
        raise
    except (KeyError, TypeError, ValueError, OSError, pa.ArrowException) as error:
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
        "partitions": [
            {
                "bucket": partition.bucket,
                "attributes": dict(partition.attributes),
                "run_rows": partition.run_rows,
                "decoded_bytes": partition.decoded_bytes,
                "stored_bytes": partition.stored_bytes,
                "fingerprint": partition.fingerprint,
                "top": {
                    **partition.top._asdict(),
                    "file": partition.top.file.hex(),
                    "checksum": f"{partition.top.checksum:016x}",
                },
            }
            for partition in source.partitions
        ],
    }


def _decode_source(item: Any) -> SourceMeta:
    partitions = tuple(
        _decode_partition(partition) for partition in _member(item, "partitions", list)
    )
    _distinct([partition.bucket for partition in partitions], "buckets")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(item["schema"], validate=True)))
    _distinct(schema.names, "fields")
    return SourceMeta(
        _member(item, "name", str),
        schema,
        partitions,
        _member(item, "attributes", dict),
        _text_or_null(item, "bucket_by"),
        None if item["inputs"] is None else bytes.fromhex(item["inputs"]),
    )


def _decode_partition(item: Any) -> PartitionMeta:
    top = item["top"]
    node = Node(
        file=bytes.fromhex(top["file"]),
        checksum=int(top["checksum"], 16),
        **{key: _member(top, key, int) for key in ("rows", "offset", "length", "height")},
    )
    run_rows = _member(item, "run_rows", int)
    if not 0 < run_rows <= MAX_RUN_ROWS:
        raise ValueError(f"run_rows is {run_rows}")
    return PartitionMeta(
        _text_or_null(item, "bucket"),
        node.checked(),
        run_rows,
        _member(item, "decoded_bytes", int),
        _member(item, "stored_bytes", int),
        _member(item, "fingerprint", str),
        _member(item, "attributes", dict),
    )


def _member(item: Any, key: str, kind: type[T]) -> T:
    value = item[key]
    if type(value) is not kind:
        raise TypeError(f"{key} is not of type {kind.__name__}")
    return value


def _text_or_null(item: Any, key: str) -> str | None:
    return None if item[key] is None else _member(item, key, str)


def _distinct(names: list[Any], kind: str) -> None:
    if len(set(names)) != len(names):
        raise ValueError(f"two {kind} have one name")
