"""The order of a partition's rows in each pass.

The rows are cut into runs. A pass permutes the runs (a short one stays last) and the rows inside
each, which gives its *sequence*. That is rotated and cut into lanes, and *position* p of the pass
is the next row of lane p % lanes. So a batch draws on many runs, and yet each run is read once.

The runs of a *clumped* partition keep their stored order, which its build has made random. Records
whose media lie side by side then reach one rank in nearby steps.

A pass can be *recut*: what its lanes have left is joined, and cut into another number of lanes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlindex.order.hashing import Ints, Keys, hashed
from mlindex.order.lanes import Laning, divide
from mlindex.order.permutation import permute, tables, unpermute

_MOST_RUNS_PERMUTED_WHOLE = 16
_RUNS, _ROWS, _ROTATION = range(3)


class Numbering(NamedTuple):
    """How one version of an index numbers a partition's rows, until an update drops some."""

    rows: int
    fingerprint: str


_NO_NUMBERING = Numbering(0, "")


class Recut(NamedTuple):
    """A pass had `lanes` lanes up to position `offset`."""

    offset: int
    lanes: int


@dataclass(frozen=True)
class PassOrder:
    """Every pass through `rows` rows. Without a `key` they come in row order.

    Methods take the pass number of each element, so that one call can span many short passes.
    They know nothing of the positions before the last of `recuts`. Rows count in `numbering`.
    """

    key: int | None
    rows: int
    run_rows: int
    lanes: int
    recuts: tuple[Recut, ...] = ()
    numbering: Numbering = _NO_NUMBERING
    clumped: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether the rows are few enough to be permuted all together, without runs or lanes."""
        is_small = self.rows <= _MOST_RUNS_PERMUTED_WHOLE * self.run_rows
        return is_small and self.key is not None and not self.clumped

    @property
    def run_count(self) -> int:
        """A short last run counts too."""
        return -(-self.rows // self.run_rows)

    def rows_at(self, passes: Ints, positions: Ints) -> Ints:
        if self.key is None:
            return positions
        if self.is_whole:
            return permute(positions, self.rows, self._keys(_ROWS, passes))
        run_places, within = divide(self.places(passes, positions), self.run_rows)
        runs = self.runs(passes, run_places)
        return runs * self.run_rows + self._inside_runs(passes, runs, within, inverse=False)

    def positions_of(self, passes: Ints, rows: Ints) -> Ints:
        """The inverse of `rows_at`. It gives -1 for a row that came before the last recut."""
        if self.key is None:
            return rows
        if self.is_whole:
            return unpermute(rows, self.rows, self._keys(_ROWS, passes))
        runs, within = divide(rows, self.run_rows)
        places = self.runs(passes, runs, inverse=True) * self.run_rows
        places += self._inside_runs(passes, runs, within, inverse=True)
        places = (places - self._rotations(passes)) % self.rows
        start, drawn = 0, np.zeros(len(rows), bool)
        for offset, lanes in self.recuts:
            laning = Laning(self.rows - start, lanes)
            drawn |= laning.position_of(places) < offset - start
            places = np.where(drawn, 0, laning.rest_of(offset - start, places))
            start = offset
        return np.where(
            drawn, -1, start + Laning(self.rows - start, self.lanes).position_of(places)
        )

    def places(self, passes: Ints, positions: Ints) -> Ints:
        """Where `positions` are in their passes' sequences."""
        if self.key is None:
            return positions
        starts = [0, *(recut.offset for recut in self.recuts)]
        places = Laning(self.rows - starts[-1], self.lanes).place_of(positions - starts[-1])
        for start, (offset, lanes) in reversed(list(zip(starts, self.recuts, strict=False))):
            places = Laning(self.rows - start, lanes).place_of_rest(offset - start, places)
        return divide(places + self._rotations(passes), self.rows)[1]

    def runs(self, passes: Ints, run_places: Ints, *, inverse: bool = False) -> Ints:
        """Which runs are at `run_places` of their passes' sequences, counted in runs."""
        runs, count = run_places.copy(), self.rows // self.run_rows
        if self.key is not None:
            full = runs < count
            keys = self._keys(_RUNS, passes[full])
            runs[full] = (unpermute if inverse else permute)(runs[full], count, keys)
        return runs

    def run_orders(self, passes: Ints, runs: Ints) -> list[Ints]:
        """The rows of each shuffled run in their sequence's order, counted from the run's start."""
        count, rest = divmod(self.rows, self.run_rows)
        if self.clumped:
            return [np.arange(rest if run == count else self.run_rows) for run in runs]
        keys = self._run_keys(passes, runs)
        orders = list(tables(self.run_rows, keys))
        for short in np.flatnonzero(runs == count):
            orders[short] = tables(rest, keys[short])[0]
        return orders

    def _inside_runs(self, passes: Ints, runs: Ints, within: Ints, *, inverse: bool) -> Ints:
        if self.clumped:
            return within
        count, rest = divmod(self.rows, self.run_rows)
        keys, result = self._run_keys(passes, runs), np.empty_like(within)
        for which, size in ((runs < count, self.run_rows), (runs == count, rest)):
            result[which] = (unpermute if inverse else permute)(within[which], size, keys[which])
        return result

    def _rotations(self, passes: Ints) -> Ints:
        # Unrotated, the short run would end every pass, and drop_last would always drop its rows.
        if len(passes) and passes.min() == passes.max():
            passes = passes[:1]
        return (self._keys(_ROTATION, passes) % np.uint64(self.rows)).astype(np.int64)

    def _run_keys(self, passes: ArrayLike, runs: ArrayLike) -> Keys:
        return hashed(self._keys(_ROWS, passes), runs)

    def _keys(self, purpose: int, passes: ArrayLike) -> Keys:
        return hashed(hashed(self.key or 0, purpose), passes)
