"""A partition's tree: read from a range of rows to checked blocks, and written bottom up."""

import itertools
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from cachetools import LRUCache
from numpy.typing import NDArray

from mlindex.errors import CorruptIndexError, NotFoundError
from mlindex.index.arrays import join
from mlindex.index.leaf import decode_blocks
from mlindex.index.node import Branch, Node, checksum, encode_branch, file_id
from mlindex.storage import DiskCache, Location

BRANCH_CACHE_BYTES = 32 << 20

DEFAULT_FANOUT = 256
_NODES_PER_FILE = 65_536  # 3 MB of branches.


class Span(NamedTuple):
    """Consecutive rows, read and checked but not decoded: `rows` of them, after `skip` others."""

    nodes: list[Node]
    data: list[bytes]
    skip: int
    rows: int


class Found(NamedTuple):
    """Of some wanted rows, those at `places` are the rows `within` the block `node`."""

    node: Node
    places: NDArray[np.int64]
    within: NDArray[np.int64]


class TreeReader:
    """Descends the trees of the index in `folder`. Threads may share one."""

    def __init__(
        self,
        folder: Location,
        cache_bytes: int = BRANCH_CACHE_BYTES,
        disk_cache: DiskCache | None = None,
    ) -> None:
        self.folder = folder
        self._disk = disk_cache
        self._branches: LRUCache[Node, Branch] = LRUCache(cache_bytes, attrgetter("nbytes"))
        self._loading: dict[Node, Future[Branch]] = {}
        self._lock = threading.Lock()

    @property
    def cached_bytes(self) -> int:
        return int(self._branches.currsize)

    def blocks(self, top: Node, start: int, stop: int) -> Iterator[tuple[int, Node]]:
        """The blocks that hold rows `start` to `stop` of `top`, each after its first row."""
        if not top.height:
            yield 0, top
            return
        branch = self.branch(top)
        for number in range(max(0, bisect_right(branch.starts, start) - 1), len(branch)):
            first = branch.starts[number]
            if first >= stop:
                return
            child = self.child(top, branch, number)
            for row, block in self.blocks(child, start - first, stop - first):
                yield first + row, block

    def block_of(self, top: Node, row: int) -> tuple[int, Node]:
        """The block that holds `row` of `top`, after its first row."""
        if not 0 <= row < top.rows:
            raise IndexError(f"Row {row:,} is not among the {top.rows:,} of its tree.")
        return next(self.blocks(top, row, row + 1))

    def find(self, top: Node, rows: NDArray[np.int64]) -> list[Found]:
        """The blocks that hold `rows` of `top`, in stored order."""
        places = rows.argsort(kind="stable")
        ascending, found, low = rows[places], [], 0
        while low < len(rows):
            first, node = self.block_of(top, ascending.item(low))
            high = int(ascending.searchsorted(first + node.rows))
            found.append(Found(node, places[low:high], ascending[low:high] - first))
            low = high
        return found

    def walk(
        self,
        tops: Iterable[Node],
        seen: set[Node],
        on_damage: Callable[[Node, Exception], None] | None = None,
    ) -> Iterator[Node]:
        """Every node under `tops`, parents first, but no branch that is in `seen` already.

        Branches join `seen`, so a subtree that several parents or versions share is read once.
        A damaged or missing branch goes to `on_damage` if that is given, and the walk goes on.
        """
        for node in tops:
            if not node.height:
                yield node
            elif node not in seen:
                seen.add(node)
                yield node
                try:
                    children = self.children(node)
                except (CorruptIndexError, NotFoundError) as error:
                    if on_damage is None:
                        raise
                    on_damage(node, error)
                else:
                    yield from self.walk(children, seen, on_damage)

    def span(self, blocks: Sequence[tuple[int, Node]], start: int, stop: int) -> Span:
        """Read rows `start` to `stop` of `blocks`, in one request for each adjacent stretch."""
        nodes = [node for _, node in blocks]
        data = [self.read(stretch) for stretch in _stretches(nodes)]
        return Span(nodes, data, start - blocks[0][0], stop - start)

    def read(self, nodes: Sequence[Node]) -> bytes:
        """The checked bytes of adjacent nodes of one file."""
        start = nodes[0].offset
        length = nodes[-1].offset + nodes[-1].length - start
        intact = partial(all_match, nodes, start)
        if self._disk is None:
            return (self.folder / nodes[0].path).read_range(start, length, intact)
        key = encode_branch(nodes)  # It names the content, so no rebuild can make an entry stale.
        data = self._disk.get(key, length, intact)
        if data is None:
            data = (self.folder / nodes[0].path).read_range(start, length, intact)
            self._disk.put(key, data)
        return data

    def child(self, parent: Node, branch: Branch, number: int) -> Node:
        try:
            return branch.child(number)
        except CorruptIndexError as error:
            raise self._damaged(parent, error) from None

    def children(self, parent: Node) -> list[Node]:
        """All of them, read afresh and not kept."""
        branch = self._load(parent)
        return [self.child(parent, branch, number) for number in range(len(branch))]

    def branch(self, node: Node) -> Branch:
        """The branch at `node`. Threads that want it at once share one request."""
        with self._lock:
            if node in self._branches:
                return self._branches[node]
            theirs = self._loading.get(node)
            if theirs is None:
                ours = self._loading[node] = Future()
        if theirs is not None:
            return theirs.result()
        try:
            branch = self._load(node)
            self.keep(node, branch)
            ours.set_result(branch)
        except BaseException as error:
            ours.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._loading[node]
        return branch

    def keep(self, node: Node, branch: Branch) -> None:
        if branch.nbytes <= self._branches.maxsize:
            with self._lock:
                self._branches[node] = branch

    def branches(self) -> dict[Node, Branch]:
        """Those in the cache."""
        with self._lock:
            return dict(self._branches)

    def _load(self, node: Node) -> Branch:
        data = self.read([node])
        try:
            return Branch(node, data)
        except CorruptIndexError as error:
            raise self._damaged(node, error) from None

    def _damaged(self, node: Node, error: CorruptIndexError) -> CorruptIndexError:
        return CorruptIndexError(f"{self.folder / node.path} is damaged: {error}")


def all_match(nodes: Iterable[Node], start: int, data: bytes) -> bool:
    """Whether `nodes` pass their checksums in `data`, which is their file from byte `start`."""
    view = memoryview(data)
    for _, _, expected, offset, length, _ in nodes:
        if checksum(view[offset - start : offset - start + length]) != expected:
            return False
    return True


def decode_spans(schema: pa.Schema, spans: Sequence[Span]) -> list[pa.RecordBatch]:
    """One batch for each span."""
    nodes = [node for span in spans for node in span.nodes]
    blocks = iter(decode_blocks(schema, nodes, (data for span in spans for data in span.data)))
    return [
        join(list(itertools.islice(blocks, len(span.nodes)))).slice(span.skip, span.rows)
        for span in spans
    ]


def blocks_of(schema: pa.Schema, span: Span) -> Iterator[pa.RecordBatch]:
    """The span's blocks, whole, each decoded when it is asked for."""
    for nodes, data in zip(_stretches(span.nodes), span.data, strict=True):
        for node in nodes:
            part = memoryview(data)[node.offset - nodes[0].offset :][: node.length]
            yield from decode_blocks(schema, [node], [part])


def _stretches(nodes: Iterable[Node]) -> list[list[Node]]:
    stretches: list[list[Node]] = []
    end = None
    for node in nodes:
        if (node.file, node.offset) != end:
            stretches.append([])
        stretches[-1].append(node)
        end = (node.file, node.offset + node.length)
    return stretches


class TreeWriter:
    """Puts branches over blocks that arrive in row order, in memory that grows only with the depth.

    With `extend`, the blocks follow that tree's rows. Only its rightmost branches are written
    again, and the old tree stays as it was.
    """

    def __init__(
        self, folder: Location, fanout: int = DEFAULT_FANOUT, extend: Node | None = None
    ) -> None:
        self._folder, self._fanout = folder, fanout
        self._flush_at = fanout * max(1, _NODES_PER_FILE // fanout)
        self._orphans: defaultdict[int, list[Node]] = defaultdict(list)  # By height.
        reader = TreeReader(folder)
        while extend is not None and extend.height:
            *whole, last = reader.children(extend)
            self._orphans[last.height] = whole
            extend = last
        if extend is not None:
            self._orphans[0].append(extend)

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._orphans[node.height].append(node)
            if len(self._orphans[node.height]) >= self._flush_at:
                self._adopt(node.height)

    def finish(self) -> Node:
        """Write what is left, and return the top branch. There must be at least one block."""
        while True:
            lowest, *higher = sorted(height for height, nodes in self._orphans.items() if nodes)
            if lowest and not higher and len(self._orphans[lowest]) == 1:
                return self._orphans[lowest][0]
            self._adopt(lowest)

    def _adopt(self, height: int) -> None:
        """Write one file of branches over the nodes of `height` that have no parent yet."""
        nodes = self._orphans.pop(height)
        families = [nodes[i : i + self._fanout] for i in range(0, len(nodes), self._fanout)]
        branches = [encode_branch(family) for family in families]
        data = b"".join(branches)
        name, offset, parents = file_id(data), 0, []
        for family, branch in zip(families, branches, strict=True):
            rows = sum(child.rows for child in family)
            parents.append(Node(name, rows, checksum(branch), offset, len(branch), height + 1))
            offset += len(branch)
        (self._folder / parents[0].path).write(data)
        self.add(parents)
