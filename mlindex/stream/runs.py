"""Runs: which one lies at each place of a pass, and how one is held."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.index.arrays import take
from mlindex.order.hashing import Ints
from mlindex.order.lanes import divide
from mlindex.order.passes import PassOrder
from mlindex.stream.formats import Lent

# What an array of *holes* says about each slot. Any other value is a row of the partition: the
# slot's record is in a run too large to hold, and has yet to be read from that row.
PRESENT = -1  # The slot's record is at hand.
EMPTY = -2  # An update removed it.

_RUNS_AHEAD = 4


class Run(NamedTuple):
    """Rows `start` to `stop`, in the order that pass `pass_number` has them, or else as stored.

    A partition that is permuted whole is one such run, as stored. If an update has removed rows
    since the pass began, `fingerprint` is that of the version which `start` and `stop` count in.
    """

    start: int
    stop: int
    pass_number: int | None
    fingerprint: str | None


class HeldRun:
    """A run's records in the order of their use. `holes` is None if all of them are present."""

    __slots__ = ("_before", "holes", "nbytes", "records")

    def __init__(self, records: pa.RecordBatch, holes: Ints | None = None) -> None:
        self.records, self.holes = records, holes
        self.nbytes: int = records.get_total_buffer_size()
        if holes is not None:
            self._before = np.concatenate([[0], (holes == PRESENT).cumsum()])
            self.nbytes += holes.nbytes + self._before.nbytes

    def records_in(self, first: int, slots: int) -> pa.RecordBatch:
        """The records that are present in `slots` slots from `first` on."""
        if self.holes is None:
            return self.records.slice(first, slots)
        start = self._before.item(first)
        return self.records.slice(start, self._before.item(first + slots) - start)

    def holes_in(self, first: int, slots: int) -> Ints:
        return np.full(slots, PRESENT) if self.holes is None else self.holes[first : first + slots]


class HeldPacks(HeldRun):
    """A complete run of packs, which stay as they are stored and are used in `order`.

    `tokens` is a view of their one packed `field`. Their other fields are in `records` from row
    `first` on, with those of the runs that were decoded together, and with nulls for the tokens.
    """

    __slots__ = ("field", "first", "order", "tokens")

    def __init__(
        self, records: pa.RecordBatch, first: int, order: Ints, field: str, tokens: NDArray[Any]
    ) -> None:
        super().__init__(records)
        self.first, self.order, self.field, self.tokens = first, order, field, tokens
        self.nbytes = tokens.nbytes + self.nbytes * len(order) // len(records)

    def records_in(self, first: int, slots: int) -> pa.RecordBatch:
        rows = self.order[first : first + slots]
        return Lent(self.field, self.tokens[rows]).put_in(take(self.records, self.first + rows))


class RunFinder:
    """Finds one partition's runs.

    A permutation costs about as much for one place as for a thousand. So the runs that follow in
    each lane are worked out too, and kept.
    """

    def __init__(self) -> None:
        self._scope: tuple[PassOrder, int] | None = None
        self._known: dict[int, Run] = {}

    def find(
        self, order: PassOrder, first_pass: int, places: Ints, fingerprint: str | None
    ) -> list[Run]:
        """`places` count runs, from the start of `first_pass` and on through later passes."""
        wanted = places.tolist()
        if self._scope != (order, first_pass) or not all(map(self._known.__contains__, wanted)):
            near = (places[:, None] + np.arange(_RUNS_AHEAD + 1)).ravel()
            passes, run_places = divide(near, order.run_count)
            passes += first_pass
            starts = order.runs(passes, run_places) * order.run_rows
            stops = np.minimum(starts + order.run_rows, order.rows)
            numbers = itertools.repeat(None) if order.key is None else passes.tolist()
            runs = map(Run, starts.tolist(), stops.tolist(), numbers, itertools.repeat(fingerprint))
            self._scope = order, first_pass
            self._known = dict(zip(near.tolist(), runs, strict=True))
        return [self._known[place] for place in wanted]
