"""`--bucket FIELD:2,5,10` and `FIELD:auto`: a bucket for each range of numbers."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from mlindex.stages.buckets.base import NULL_BUCKET, Assignment, Bucketing, name_of
from mlindex.stages.operands import Operand

# The edges of `FIELD:auto`, from 0.001 to 10^12. Each is a tenth above the last, as nearly as three
# digits allow. Buckets' names key the sampling order, so these never change.
_DECADE = (
    *(100, 110, 121, 133, 147, 162, 178, 196, 215, 237, 261, 287),
    *(316, 348, 383, 422, 464, 511, 562, 619, 681, 750, 825, 909),
)
AUTO_EDGES = (*(float(f"{digits}e{power}") for power in range(-5, 10) for digits in _DECADE), 1e12)


@dataclass(frozen=True)
class ByRange(Bucketing):
    """A range includes its lower edge. There is one below the first edge and one from the last."""

    operand: Operand
    edges: tuple[float, ...]

    def __str__(self) -> str:
        edges = "auto" if self.edges == AUTO_EDGES else ",".join(map(name_of, self.edges))
        return f"{self.operand}:{edges}"

    @property
    def released(self) -> bool:
        return self.edges != AUTO_EDGES

    @cached_property
    def _names(self) -> list[str]:
        edges = [name_of(edge) for edge in self.edges]
        between = [f"{low}..{high}" for low, high in itertools.pairwise(edges)]
        return [f"<{edges[0]}", *between, f">={edges[-1]}", NULL_BUCKET]

    def assign(self, batch: pa.RecordBatch) -> Assignment:
        values = self.operand.numbers(batch)
        with np.errstate(over="ignore"):
            edges = np.array(self.edges, values.dtype)  # So that a float32 0.7 is on the edge 0.7.
        codes = np.searchsorted(edges, values, side="right")
        codes = np.where(np.isnan(values), len(self._names) - 1, codes)
        return codes, self._names

    def upper_edge(self, name: str, operand: Operand) -> float | None:
        place = self._names.index(name)
        return self.edges[place] if operand == self.operand and place < len(self.edges) else None

    def _rank(self, name: str) -> Any:
        return self._names.index(name)
