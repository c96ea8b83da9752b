"""Keeping each partition near the steps that it is due, however often the shares change.

A schedule rounds, and inside a window it is as uneven as chance. Phases that each start from
nothing let those errors add up, until a share that keeps falling is never drawn. So a phase notes
what each partition is owed at its start, and its schedule repays that.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mlindex.order.hashing import derive_key
from mlindex.order.quotas import ONE, Name
from mlindex.order.schedule import Schedule, window_end

_TOLERATED = 2 * ONE
# Any step may bring the next change, so a repaying schedule shuffles only so many steps together.
_REPAYING_WINDOW = 4


class Debts(NamedTuple):
    """What each partition is `owed`, in parts of ONE step. Overdrawn ones have less than 0.

    Small debts are only noted. From the first that is not small, all phases are `repaying`.
    """

    owed: tuple[int, ...]
    repaying: bool


class Mixing(NamedTuple):
    """How an endless phase deals its steps, from `start` on.

    With `one_chooser`, the whole job draws the same partition at each step. Otherwise `start` is
    the end of a window.
    """

    key: int
    names: Sequence[Name]
    weights: Sequence[int]
    start: int
    window: int
    one_chooser: bool
    debts: Debts | None = None

    def schedule(self) -> Schedule:
        if self.debts is None or not self.debts.repaying:
            # Windows count from the job's step 0, not the phase's. If every change of weights
            # began the count again, a small source would never fall due.
            return Schedule(self.key, self.names, self.weights, window=self.window)
        return Schedule(
            derive_key(self.key, self.start),
            self.names,
            self.weights,
            origin=self.start,
            window=_REPAYING_WINDOW if self.one_chooser else self.window,
            owed=self.debts.owed,
        )

    def owed_at(self, step: int) -> list[int]:
        schedule = self.schedule()
        turns = (schedule.counts(step) - schedule.counts(self.start)).tolist()
        owed = self.debts.owed if self.debts else [0] * len(turns)
        due, total = (step - self.start) * ONE, sum(self.weights) or 1
        return [
            before + due * weight // total - count * ONE
            for before, weight, count in zip(owed, self.weights, turns, strict=True)
        ]

    def debts_after(self, earlier: "Mixing") -> Debts:
        """The debts that these steps take over from the `earlier` ones, which end at `start`."""
        by_name = dict(zip(earlier.names, earlier.owed_at(self.start), strict=True))
        noted = Debts(tuple(by_name.get(name, 0) for name in self.names), repaying=False)
        if earlier.debts is not None and earlier.debts.repaying:
            return noted._replace(repaying=True)
        if self._drawn == earlier._drawn:  # The same schedule goes on, and settles by itself.
            return noted
        unpaid = self._replace(debts=noted).owed_at(window_end(self.start, self.window))
        return noted._replace(repaying=max(map(self._largest, (noted.owed, unpaid))) > _TOLERATED)

    @property
    def _drawn(self) -> dict[Name, int]:
        return {name: w for name, w in zip(self.names, self.weights, strict=True) if w}

    def _largest(self, owed: Sequence[int]) -> int:
        """The largest debt or credit of a partition or a source."""
        by_source = Counter[str]()
        for (source, _), amount in zip(self.names, owed, strict=True):
            by_source[source] += amount
        return max(map(abs, [*owed, *by_source.values()]))
