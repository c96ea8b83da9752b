"""Leaves: standard Arrow IPC files, whose record batches are the blocks."""

import struct
from collections.abc import Iterable, Sequence

import pyarrow as pa

from mlindex.errors import CorruptIndexError
from mlindex.index.arrays import POOL
from mlindex.index.node import Node, checksum, file_id

# On blocks of 1,024 records, higher levels are slower and no smaller.
_WRITING = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
_UNCOMPRESSED = pa.ipc.IpcWriteOptions(use_threads=False)
_READING = pa.ipc.IpcReadOptions(use_threads=False)
_MAGIC_BYTES = 8


def encode_leaf(
    schema: pa.Schema, blocks: Iterable[pa.RecordBatch], *, compress: bool = True
) -> tuple[memoryview, list[Node]]:
    """A leaf file's content and its blocks' nodes. It belongs at any of those nodes' `path`."""
    sink = pa.BufferOutputStream(POOL)  # Arrow's own pool would clear fresh pages at each growth.
    counts, ends = [], []
    with pa.ipc.new_file(sink, schema, options=_WRITING if compress else _UNCOMPRESSED) as writer:
        for block in blocks:
            writer.write_batch(block)
            counts.append(block.num_rows)
            ends.append(sink.tell())
    data = memoryview(sink.getvalue())
    # The first block follows the magic and the schema message: a marker, a length and a body.
    (schema_bytes,) = struct.unpack_from("<i", data, _MAGIC_BYTES + 4)
    starts = [_MAGIC_BYTES + 8 + schema_bytes, *ends]
    name = file_id(data)
    return data, [
        Node(name, rows, checksum(data[start:end]), start, end - start, 0)
        for rows, start, end in zip(counts, starts, ends, strict=False)
    ]


def decode_blocks(
    schema: pa.Schema,
    nodes: Sequence[Node],
    data: Iterable[bytes | memoryview],
    fields: Sequence[str] | None = None,
    *,
    pool: pa.MemoryPool = POOL,
) -> list[pa.RecordBatch]:
    """One batch for each of `nodes`, whose checked bytes are `data` when joined.

    They are decoded as one stream, in one call that does not hold the GIL. With `fields`, the
    others are not decompressed.
    """
    options = _READING
    if fields:
        included = [schema.get_field_index(name) for name in fields]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=included)
    stream = pa.py_buffer(b"".join([schema.serialize(), *data]))
    try:
        table = pa.ipc.open_stream(stream, options=options, memory_pool=pool).read_all()
        table.validate(full=True)  # A checksum does not make a stranger's offsets safe.
    except (pa.ArrowException, OSError) as error:
        raise CorruptIndexError(f"A block of {_paths(nodes)} cannot be decoded: {error}") from None
    batches: list[pa.RecordBatch] = table.to_batches()
    if [batch.num_rows for batch in batches] != [node.rows for node in nodes]:
        raise CorruptIndexError(f"A block of {_paths(nodes)} differs from its branch's count.")
    return batches


def _paths(nodes: Sequence[Node]) -> str:
    return " or ".join(sorted({node.path for node in nodes}))
