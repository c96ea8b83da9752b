"""Which run lies at each place of a pass."""

import itertools
from typing import NamedTuple

import numpy as np

from mlindex.order.hashing import Ints
from mlindex.order.lanes import divide
from mlindex.order.passes import PassOrder

_RUNS_AHEAD = 4


class Run(NamedTuple):
    """Rows `start` to `stop`, in the order that pass `pass_number` has them, or else as stored.

    A partition that is permuted whole is one such run, as stored.
    """

    start: int
    stop: int
    pass_number: int | None


class RunFinder:
    """Finds one partition's runs.

    A permutation costs about as much for one place as for a thousand. So the runs that follow in
    each lane are worked out too, and kept.
    """

    def __init__(self) -> None:
        self._scope: tuple[PassOrder, int] | None = None
        self._known: dict[int, Run] = {}

    def find(self, order: PassOrder, first_pass: int, places: Ints) -> list[Run]:
        """`places` count runs, from the start of `first_pass` and on through later passes."""
        wanted = places.tolist()
        if self._scope != (order, first_pass) or not all(map(self._known.__contains__, wanted)):
            near = (places[:, None] + np.arange(_RUNS_AHEAD + 1)).ravel()
            passes, run_places = divide(near, order.run_count)
            passes += first_pass
            starts = order.runs(passes, run_places) * order.run_rows
            stops = np.minimum(starts + order.run_rows, order.rows)
            numbers = itertools.repeat(None) if order.key is None else passes.tolist()
            runs = map(Run, starts.tolist(), stops.tolist(), numbers)
            self._scope = order, first_pass
            self._known = dict(zip(near.tolist(), runs, strict=True))
        return [self._known[place] for place in wanted]
