"""Checking all of one version of an index: every file's hash, every checksum and every count."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import xxhash

from mlindex.errors import CorruptIndexError, NotFoundError, whole_number
from mlindex.index.arrays import LARGE_BLOCK_POOL
from mlindex.index.index import index_folder
from mlindex.index.leaf import decode_blocks
from mlindex.index.lineage import DROPS, decode_block, needed_drops
from mlindex.index.node import MAX_FANOUT, Node
from mlindex.index.root import CURRENT_ROOT, Root, load_root, read_root, root_path
from mlindex.index.tree import TreeReader, all_match
from mlindex.storage import Location, Pool, StorageOptions

_FILES_AT_ONCE = 16
_PIECE_BYTES = 4 << 20
_DECODED_BLOCKS = 2  # At a time in each thread, as a small block may decode to 8 MB.
_READINGS = 4  # A file that fails its hash may have been harmed in transit, so it is read again.
_EARLIER_ROOTS = 1000

_Check = tuple[str, Callable[[], int]]  # A file's path, and what checks it and returns its size.
_Decode = Callable[[Sequence[Node], Iterable[memoryview]], object]  # Takes blocks and their bytes.
_CheckBlocks = Callable[[Sequence[Node], int, bytes], None]  # Or the file's bytes from an offset.


@dataclass(frozen=True)
class Verification:
    """What `verify_index` found. `problems` maps a file's path in the index to what is wrong."""

    version: int
    records: int
    files: int
    bytes: int
    problems: dict[str, str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        """So that `assert verify_index(url)` means what it says."""
        return self.ok


class _Decoder:
    """Decodes on any thread, until it is closed.

    Closing matters because a thread that is inside Arrow when Python exits aborts the process.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}
        self._closed = False

    def check(self, decode: _Decode, nodes: Sequence[Node], start: int, data: bytes) -> None:
        view = memoryview(data)
        for first in range(0, len(nodes), _DECODED_BLOCKS):
            some = nodes[first : first + _DECODED_BLOCKS]
            with self._locks.setdefault(threading.get_ident(), threading.Lock()):
                if self._closed:
                    raise CancelledError
                decode(some, (view[n.offset - start :][: n.length] for n in some))

    def close(self) -> None:
        """Wait for the decoding that has begun, but not for any request, and allow no more."""
        self._closed = True
        for lock in list(self._locks.values()):
            with lock:
                pass


def verify_index(
    url: str | os.PathLike[str],
    storage_options: StorageOptions | None = None,
    version: int | None = None,
    *,
    progress: Callable[[int], object] = lambda _: None,
) -> Verification:
    """Read every split of the current version, or of `version`, and name each bad file.

    It raises only if the root is unreadable or the store fails. `progress` is told bytes as they
    are checked. The files below a damaged branch cannot be found, and so are not checked.
    """
    folder = index_folder(Location.of(url, storage_options))
    version = None if version is None else whole_number("version", version, 1)
    return verify_root(folder, read_root(folder, version), progress)


def verify_root(
    folder: Location, root: Root, progress: Callable[[int], object] = lambda _: None
) -> Verification:
    """`verify_index` for a root that is already read."""
    sizes: dict[str, int] = {}
    problems: dict[str, str] = {}

    def run(check: _Check) -> tuple[str, int]:
        path, action = check
        try:
            return path, action()
        except (CorruptIndexError, NotFoundError) as error:
            problems.setdefault(path, str(error))
            return path, 0

    with closing(_Decoder()) as decoder, Pool(_FILES_AT_ONCE) as pool:
        for path, size in pool.in_order(run, _checks(folder, root, decoder, problems)):
            progress(0 if path in sizes else size)
            sizes[path] = size
    records = sum(source.rows for source in root.all_sources)
    files = len(sizes.keys() | problems.keys())
    in_order = dict(sorted(problems.items()))
    return Verification(root.version, records, files, sum(sizes.values()), in_order)


def _checks(
    folder: Location, root: Root, decoder: _Decoder, problems: dict[str, str]
) -> Iterator[_Check]:
    for version in range(root.version, max(0, root.version - _EARLIER_ROOTS), -1):
        yield root_path(version), partial(_check_root, folder, version, root)
    for source in root.all_sources:
        for path, name in source.files().items():
            yield path, partial(_check_file, folder / path, name)
        tops = [partition.top for partition in source.partitions]
        decode = partial(decode_blocks, source.schema, pool=LARGE_BLOCK_POOL)
        yield from _tree_checks(folder, "", tops, partial(decoder.check, decode), problems)

    def decode_drops(nodes: Sequence[Node], data: Iterable[memoryview]) -> None:
        for node, block in zip(nodes, data, strict=True):
            decode_block(folder / DROPS, node, block)

    check_drops = partial(decoder.check, decode_drops)
    try:
        # One at a time, as two trees may share a block and give it different numbers of rows.
        for top in needed_drops(folder, root, set()):
            yield from _tree_checks(folder / DROPS, f"{DROPS}/", [top], check_drops, problems)
    except CorruptIndexError as error:
        problems.setdefault(DROPS, f"What is needed in {DROPS}/ cannot be told: {error}")


def _tree_checks(
    folder: Location, prefix: str, tops: list[Node], decode: _CheckBlocks, problems: dict[str, str]
) -> Iterator[_Check]:
    """A check of each stretch of blocks in one leaf, and then of each file of branches.

    `prefix` is the path of `folder` in the index.
    """

    def on_damage(node: Node, error: Exception) -> None:
        problems.setdefault(prefix + node.path, str(error))

    branches = set[Node]()
    blocks = (n for n in TreeReader(folder).walk(tops, branches, on_damage) if not n.height)
    for (path, name), in_leaf in itertools.groupby(blocks, attrgetter("path", "file")):
        while stretch := set(itertools.islice(in_leaf, MAX_FANOUT)):
            yield prefix + path, partial(_check_file, folder / path, name, stretch, decode)
    for path, name in {(node.path, node.file) for node in branches}:
        yield prefix + path, partial(_check_file, folder / path, name)


def _check_root(folder: Location, version: int, checked: Root) -> int:
    file = folder / root_path(version)
    root = load_root(file, version)
    if version == checked.version and replace(root, split=checked.split) != checked:
        raise CorruptIndexError(f"{file} differs from {CURRENT_ROOT}, which has the same version.")
    return file.info().size


def _check_file(
    file: Location, name: bytes, blocks: Iterable[Node] = (), decode: _CheckBlocks = lambda *_: None
) -> int:
    """Check `file` against its ID and decode its `blocks`, reading it once, a piece at a time."""
    size = file.info().size
    for _ in range(_READINGS):
        digest = xxhash.xxh3_128()
        for start, end, nodes in _pieces(file, size, blocks):
            data = file.read_range(start, end - start, partial(all_match, nodes, start))
            digest.update(data)
            decode(nodes, start, data)
        if digest.digest() == name:
            return size
    raise CorruptIndexError(f"{file} is damaged: its content does not match its name.")


def _pieces(
    file: Location, size: int, blocks: Iterable[Node]
) -> Iterator[tuple[int, int, list[Node]]]:
    """Ranges that cover the file and split no block, each with the blocks in it."""
    ahead = deque(sorted(blocks, key=lambda node: node.offset))
    if any(a.offset + a.length > b.offset for a, b in itertools.pairwise(ahead)):
        raise CorruptIndexError(f"{file} is said by its branch to have blocks that overlap.")
    if ahead and (needed := ahead[-1].offset + ahead[-1].length) > size:
        raise CorruptIndexError(f"{file} is cut short: {size:,} bytes, expected over {needed:,}.")
    start = 0
    while start < size:
        end, nodes = min(size, start + _PIECE_BYTES), []
        while ahead and ahead[0].offset < end:
            nodes.append(ahead.popleft())
            end = max(end, nodes[-1].offset + nodes[-1].length)
        yield start, end, nodes
        start = end
