"""What each of an index's last versions did, told by comparing its root with the one before."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from mlindex.errors import StorageError
from mlindex.index.root import Root, SourceMeta, read_root
from mlindex.storage import Location, Pool


@dataclass(frozen=True)
class Version:
    """`sources` are those that it added, changed or dropped. `records` count every split.

    `difference` is the change in records, or None if the root before it cannot be read.
    """

    number: int
    created: str
    kind: Literal["built", "appended", "updated"]
    sources: list[str]
    records: int
    difference: int | None


def history(folder: Location, root: Root, count: int) -> list[Version]:
    """The `count` versions that end with `root`, without those whose roots cannot be read."""
    numbers = range(max(1, root.version - count), root.version)
    with Pool(16) as pool:
        roots = dict(zip(numbers, pool.in_order(partial(_root, folder), numbers), strict=True))
    roots[root.version] = root
    return [
        _compared(found, roots.get(number - 1))
        for number, found in roots.items()
        if found and number > root.version - count
    ]


def _root(folder: Location, version: int) -> Root | None:
    try:
        return read_root(folder, version)
    except StorageError:  # Readers need no earlier root, and `verify` says what is wrong with one.
        return None


def _compared(root: Root, before: Root | None) -> Version:
    now = {source.name: _content(source) for source in root.all_sources}
    then = {source.name: _content(source) for source in before.all_sources} if before else {}
    records = sum(root.splits.values())
    difference = records - sum(before.splits.values()) if before else None
    kind: Literal["built", "appended", "updated"]
    if root.base_version == root.version:
        kind = "updated" if root.lineage else "built"
    else:  # An update that changes no record keeps the base version, as an append does.
        kind = "updated" if difference == 0 and now.keys() == then.keys() else "appended"
    changed = [name for name in now | then if now.get(name) != then.get(name)]
    return Version(
        root.version,
        root.created,
        kind,
        changed if before or kind == "built" else [],
        records,
        records if root.version == 1 else difference,
    )


def _content(source: SourceMeta) -> object:
    return source.schema, [(p.split, p.bucket, p.fingerprint) for p in source.partitions]
