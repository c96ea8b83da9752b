"""Indexes written straight in the stored format, in shapes that a build would not choose."""

import dataclasses
import itertools
import json

import numpy as np
import pyarrow as pa

from mlindex import Index
from mlindex.index.leaf import encode_leaf
from mlindex.index.lineage import DropsWriter
from mlindex.index.lookup import Lookup
from mlindex.index.node import Node, checksum, encode_branch, file_id
from mlindex.index.root import (
    CURRENT_ROOT,
    Change,
    PartitionMeta,
    Root,
    SourceMeta,
    encode_root,
    next_root,
    root_path,
)
from mlindex.index.tree import TreeWriter
from mlindex.storage import Location

SCHEMA = pa.schema({"id": pa.int64(), "text": pa.string()})


def numbered(start, stop, label):
    ids = pa.array(np.arange(start, stop))
    text = pa.array([f"{label}-{i}" for i in range(start, stop)], pa.string())
    return pa.record_batch([ids, text], schema=SCHEMA)


def write_blocks(folder, blocks):
    data, nodes = encode_leaf(blocks[0].schema, blocks)
    (folder / nodes[0].path).write(data)
    return nodes


def write_partition(folder, label, rows, bucket, run_rows, block_rows, leaf_blocks, fanout):
    sizes = itertools.cycle(block_rows or [run_rows])
    starts = list(itertools.takewhile(rows.__gt__, itertools.accumulate(sizes, initial=0)))
    whole = numbered(0, rows, label)
    blocks = [whole[start:stop] for start, stop in itertools.pairwise([*starts, rows])]
    writer, stored = TreeWriter(folder, fanout), 0
    for first in range(0, len(blocks), leaf_blocks):
        nodes = write_blocks(folder, blocks[first : first + leaf_blocks])
        writer.add(nodes)
        stored += sum(node.length for node in nodes)
    fingerprint = file_id(f"{label}:{rows}".encode()).hex()
    return PartitionMeta(bucket, writer.finish(), run_rows, whole.nbytes, stored, fingerprint)


def commit(folder, sources):
    root = Root(1, 1, "test", "2026-01-01T00:00:00+00:00", tuple(sources))
    return publish(folder, root)


def publish(folder, root):
    for path in (root_path(root.version), CURRENT_ROOT):
        (folder / path).write(encode_root(root))
    return Index(folder, root)


def edit_root(folder, edit):
    """Change index.json, with a checksum that holds."""
    document = json.loads((folder / "index.json").read_bytes())
    del document["checksum"]
    edit(document)
    head = json.dumps({**document, "checksum": ""}, indent=1).encode()[:-3]
    (folder / "index.json").write_bytes(b'%s%016x"\n}\n' % (head, checksum(head)))


def write_index(
    url, sizes, *, run_rows=8, block_rows=None, leaf_blocks=64, fanout=256, options=None
):
    """An index whose records are {"id": n, "text": "LABEL-n"}, counted in each partition.

    `sizes` maps a source to its rows, or to {bucket: rows}; LABEL is SOURCE or SOURCE/BUCKET.
    Blocks take the sizes in `block_rows` in turn.
    """
    folder = Location.of(url, options)
    layout = (run_rows, block_rows, leaf_blocks, fanout)
    sources = []
    for name, size in sizes.items():
        buckets = size if isinstance(size, dict) else {None: size}
        partitions = tuple(
            write_partition(folder, f"{name}/{bucket}" if bucket else name, rows, bucket, *layout)
            for bucket, rows in buckets.items()
            if rows
        )
        sources.append(
            SourceMeta(name, SCHEMA, partitions, {}, None if None in buckets else "kind")
        )
    return commit(folder, sources)


def write_huge_index(url, fanouts, *, period=7, run_rows=1024):
    """A tree whose branches all share their children, so that it is vast in a few files.

    It has `run_rows * period * prod(fanouts)` rows, and row r has the id r % (run_rows * period).
    """
    folder = Location.of(url)
    blocks = [numbered(n * run_rows, (n + 1) * run_rows, "huge") for n in range(period)]
    children = write_blocks(folder, blocks)
    for fanout in fanouts:
        data = encode_branch(children * fanout)
        rows = sum(child.rows for child in children) * fanout
        top = Node(file_id(data), rows, checksum(data), 0, len(data), children[0].height + 1)
        (folder / top.path).write(data)
        children = [top]
    partition = PartitionMeta(None, top, run_rows, top.rows * 21, top.rows * 5, top.file.hex())
    return commit(folder, [SourceMeta("huge", SCHEMA, (partition,))])


def without_rows(index, dropped):
    """Commit an update of `index` that removes rows, given as {(source, bucket): rows}.

    The rows count in their partition, of the split that `index` was opened for.
    """
    folder, sources, lineage = index.folder, [], []
    for source in index.root.all_sources:
        partitions = []
        for old in source.partitions:
            rows = sorted(dropped.get((source.name, old.bucket), ()))
            if not rows or old.split != index.split:
                partitions.append(old)
                continue
            drops = DropsWriter(folder, old.rows)
            drops.add(rows)
            top = drops.finish()
            lineage.append(Change(source.name, old.split, old.bucket, old.fingerprint, top))
            if len(rows) < old.rows:
                whole = pa.concat_batches(list(Lookup(folder).scan(source.schema, old)))
                kept = whole.take(np.delete(np.arange(old.rows), rows))
                partitions.append(rewritten(folder, old, kept, f"without {rows}"))
        sources.append(dataclasses.replace(source, partitions=tuple(partitions)))
    return commit_next(index, sources, lineage)


def with_rows(index, added):
    """Commit an append to an index from `write_index`, given as {(source, bucket): count}.

    The new records' text is "vVERSION-n", and their ids begin at a million times that version.
    """
    folder, sources, version = index.folder, [], index.version + 1
    for source in index.root.all_sources:
        partitions = {p.bucket: p for p in source.partitions}
        for (name, bucket), count in added.items():
            if name == source.name:
                old = partitions.get(bucket) or PartitionMeta(bucket, None, 8, 1, 1, name)
                before = Lookup(folder).scan(SCHEMA, old) if old.top else ()
                new = numbered(version * 10**6, version * 10**6 + count, f"v{version}")
                whole = pa.concat_batches([*before, new])
                partitions[bucket] = rewritten(folder, old, whole, f"with {count} in {version}")
        sources.append(dataclasses.replace(source, partitions=tuple(partitions.values())))
    return commit_next(index, sources)


def rewritten(folder, old, whole, how):
    tree, size = TreeWriter(folder), old.run_rows
    tree.add(write_blocks(folder, [whole[n : n + size] for n in range(0, len(whole), size)]))
    fingerprint = file_id(f"{old.fingerprint} {how}".encode()).hex()
    return dataclasses.replace(old, top=tree.finish(), fingerprint=fingerprint)


def commit_next(index, sources, lineage=()):
    version = index.version + 1
    root = next_root(index.root, sources, version=version, writer="test", lineage=lineage)
    return publish(index.folder, dataclasses.replace(root, split=index.split))
