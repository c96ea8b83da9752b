"""How a job goes on through updates of its index.

The order knows nothing of removed rows. A pass that was in progress finishes in the *numbering*
that it began in, and the stream maps its rows to today's as it reads them. A removed row leaves an
*empty slot*, so its batch is shorter and no other record moves. The next pass is full again.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from mlindex.index.lineage import Lineage, RowMap
from mlindex.index.root import Root
from mlindex.order.draws import RowIn
from mlindex.order.passes import Numbering
from mlindex.order.phase import PartitionName, Phase, Track
from mlindex.storage import Location, Pool

_CHECKS_AT_ONCE = 32


class Renumbering:
    """Maps the numberings that a timeline holds to that of `root`."""

    def __init__(self, folder: Location, root: Root) -> None:
        self._lineage = Lineage(folder, root)
        self._maps: dict[tuple[PartitionName, Numbering], RowMap | None] = {}

    def row_map(self, name: PartitionName, numbering: Numbering) -> RowMap | None:
        """None if the index does not descend from those records."""
        if (name, numbering) not in self._maps:
            self._maps[name, numbering] = self._lineage.since(*name, *numbering)
        return self._maps[name, numbering]

    def row_map_until(self, track: Track, numbering: Numbering) -> RowMap | None:
        """`row_map`, without the updates that were made after `track` was drawn."""
        whole, later = (self.row_map(track.name, one) for one in (numbering, track.numbering))
        if whole is None or later is None or not later.drops:
            return whole
        return replace(whole, drops=whole.drops[: -len(later.drops)])

    def fate(
        self, name: PartitionName, numbering: Numbering
    ) -> Literal["same", "renumbered", "emptied"]:
        row_map = self.row_map(name, numbering)
        if row_map and not row_map.drops:
            return "same"
        return "emptied" if row_map and row_map.emptied else "renumbered"

    def row_in(self, name: PartitionName, row: int) -> RowIn:
        """From a numbering to the number that it has for today's `row` of the partition."""

        def old_row(numbering: Numbering) -> int | None:
            row_map = self.row_map(name, numbering)
            return None if row_map is None else row_map.old_row(row)

        return old_row

    def removals(self, phase: Phase) -> dict[tuple[PartitionName, Numbering], RowMap]:
        """The numberings of the phase's passes from which rows have been removed since."""
        keys = {
            (track.name, numbering)
            for track, cursor in zip(phase.tracks, phase.cursors, strict=True)
            for numbering in (track.numbering, cursor.numbering)
        }
        return {key: row_map for key in keys if (row_map := self.row_map(*key)) and row_map.drops}

    def check(self, phase: Phase, names: Iterable[PartitionName]) -> None:
        """Raise StateError unless the rows that `phase` has lost from `names` can be read."""
        wanted = set(names)
        needed = [found for (name, _), found in self.removals(phase).items() if name in wanted]
        with Pool(_CHECKS_AT_ONCE) as pool:
            for _ in pool.in_order(RowMap.check, needed):
                pass
