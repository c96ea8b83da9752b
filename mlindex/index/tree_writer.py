"""Writing a partition's tree, bottom up, in memory that grows only with its depth."""

from collections import defaultdict
from collections.abc import Iterable

from mlindex.index.node import Node, checksum, encode_branch, file_id
from mlindex.index.tree import TreeReader
from mlindex.storage import Location

DEFAULT_FANOUT = 256
_NODES_PER_FILE = 65_536  # 3 MB of branches.


class TreeWriter:
    """Puts branches over blocks that arrive in row order.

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
            branch = reader.branch(extend)
            *whole, last = [reader.child(extend, branch, n) for n in range(len(branch))]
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
