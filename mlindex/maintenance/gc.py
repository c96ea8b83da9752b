"""`gc_index`: removing the files that no recent version of an index uses."""

import contextlib
import itertools
import math
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

from mlindex.errors import ArgumentError, CorruptIndexError, NotFoundError
from mlindex.index.index import index_folder
from mlindex.index.lineage import DROPS, needed_drops
from mlindex.index.node import Node
from mlindex.index.root import CURRENT_ROOT, FOLDERS, load_root, read_root, root_path
from mlindex.index.tree import TreeReader
from mlindex.storage import FileInfo, Location, Pool, StorageOptions

KEEP_DAYS = 30

_ID = "[0-9a-f]{32}"
_ROOT = re.compile(r"roots/([1-9][0-9]*)\.json")
_DATA = (
    rf"({DROPS}/)?(leaves/{_ID}\.arrow|branches/{_ID}\.bin)|keys/{_ID}\.bin"
    rf"|(inputs|ledgers|statistics|tasks)/{_ID}\.json"
)
_KEPT_FOR_GOOD = rf"{re.escape(CURRENT_ROOT)}|{_ROOT.pattern}|rejects/[^/]+\.jsonl"
_CLAIM = rf"{_ROOT.pattern}\.{_ID}\.claim"
_REMOVABLE = re.compile(
    rf"{_DATA}|{_CLAIM}|scratch/{_ID}/.+|({_DATA}|{_CLAIM}|{_KEPT_FOR_GOOD})\.{_ID}\.tmp"
)


@dataclass(frozen=True)
class Collection:
    """The `versions` whose files were spared, and the sizes of the files that were `removed`."""

    versions: list[int]
    removed: dict[str, int]


def gc_index(
    url: str | os.PathLike[str],
    storage_options: StorageOptions | None = None,
    *,
    keep_days: float = KEEP_DAYS,
    dry_run: bool = False,
) -> Collection:
    """Remove our own files that are older than `keep_days`, and that no version since then uses.

    Roots and other programs' files are never removed. `dry_run` only says what would be.
    """
    number = isinstance(keep_days, Real) and not isinstance(keep_days, bool)
    if not (number and 0 <= keep_days < math.inf):
        raise ArgumentError(f"keep_days must be a number of at least 0, not {keep_days!r}.")
    folder = index_folder(Location.of(url, storage_options))
    folder.check_writable()
    cutoff = time.time() - keep_days * 86400
    published = read_root(folder).version
    # Roots are listed after the files, so a build that lands meanwhile is seen to use its own.
    files = dict(_files(folder))
    versions = _recent_versions(folder, published, cutoff)
    try:
        used = _used(folder, versions, published, any(p.startswith(DROPS) for p in files))
    except (CorruptIndexError, NotFoundError) as error:
        raise CorruptIndexError(
            f"Nothing was removed, as it is not known which files are in use: {error}"
        ) from None
    unused = [
        path
        for path, file in files.items()
        if _REMOVABLE.fullmatch(path) and path not in used and file.is_older(cutoff)
    ]
    if not dry_run:
        # Names are hashes, so a running build may have written one again since it was listed.
        with Pool(16) as pool:
            gone = list(pool.in_order(lambda path: (folder / path).delete_if_older(cutoff), unused))
        unused = list(itertools.compress(unused, gone))
        if folder.on_disk:
            _remove_emptied_scratch(folder, unused)
    return Collection(versions, {path: files[path].size for path in sorted(unused)})


def _files(folder: Location) -> Iterator[tuple[str, FileInfo]]:
    found = [file for name in FOLDERS for file in (folder / name).files()]
    if folder.on_disk:
        for name in filter(_REMOVABLE.fullmatch, os.listdir(folder.path)):
            with contextlib.suppress(NotFoundError):
                found.append((folder / name).info())
    home = os.path.realpath(folder.path)
    for file in found:
        path = file.location.path[len(folder.path) :].lstrip("/")
        # Behind a link to a folder may lie the files of another index.
        if not folder.on_disk or os.path.realpath(file.location.path) == os.path.join(home, path):
            yield path, file


def _recent_versions(folder: Location, published: int, cutoff: float) -> list[int]:
    """Those that readers or writers take as current, and those replaced after `cutoff`."""
    matches = ((_ROOT.fullmatch(f"roots/{f.location.name}"), f) for f in (folder / "roots").files())
    roots = {int(match[1]): file for match, file in matches if match}
    recent = {published, *(version for version in roots if version > published)}
    for version, following in itertools.pairwise(sorted(roots)):
        if not roots[following].is_older(cutoff):
            recent.add(version)
    return sorted(recent)


def _used(folder: Location, versions: list[int], published: int, has_drops: bool) -> set[str]:
    def unless_missing(branch: Node, error: Exception) -> None:
        if not isinstance(error, NotFoundError):
            raise error

    tree, seen, used = TreeReader(folder), set[Node](), set[str]()
    drops, seen_drops, seen_versions = TreeReader(folder / DROPS), set[Node](), set[int]()
    for version in reversed(versions):  # So that a shared branch is judged as a current one.
        root = load_root(folder / root_path(version), version)
        # A replaced version may have lost files to a gc that was told to keep fewer days.
        on_damage = unless_missing if version < published else None
        for source in root.all_sources:
            nodes = tree.walk([partition.top for partition in source.partitions], seen, on_damage)
            used.update(node.path for node in nodes)
            used.update(source.files())
        if has_drops:
            # They hold only row numbers, and outlive the versions whose rows they count.
            nodes = drops.walk(needed_drops(folder, root, seen_versions), seen_drops, on_damage)
            used.update(f"{DROPS}/{node.path}" for node in nodes)
    return used


def _remove_emptied_scratch(folder: Location, removed: list[str]) -> None:
    for path in removed:
        with contextlib.suppress(OSError):  # The first folder that is not empty ends it.
            while path.startswith("scratch/") and "/" in (path := os.path.dirname(path)):
                os.rmdir((folder / path).path)
