"""`--bucket A --bucket B`: buckets of both."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from mlindex.stages.buckets.base import NULL_BUCKET, Assignment, Bucketing
from mlindex.stages.operands import Operand


@dataclass(frozen=True)
class BySeveral(Bucketing):
    """A bucket for each combination of its members' buckets, with a name such as `en/2..5`."""

    members: tuple[Bucketing, ...]

    def __str__(self) -> str:
        return " and ".join(map(str, self.members))

    @property
    def parts(self) -> Sequence[Bucketing]:
        return self.members

    @property
    def released(self) -> bool:
        return False

    def parts_of(self, name: str) -> Sequence[str]:
        return [unquote(part) for part in name.split("/")]

    def assign(self, batch: pa.RecordBatch) -> Assignment:
        codes, paths = np.zeros(batch.num_rows, np.int64), [""]
        for member in self.members:
            own, names = member.assign(batch)
            pairs, codes = np.unique(codes * len(names) + own, return_inverse=True)
            self.check_count(len(pairs))
            paths = [
                f"{paths[before]}/{names[last].replace('%', '%25').replace('/', '%2F')}"
                for before, last in (divmod(pair, len(names)) for pair in pairs.tolist())
            ]
        return codes, [path[1:] for path in paths]

    def attributes(self, name: str) -> dict[str, Any]:
        found = (member.attributes(part) for member, part in self._paired(name))
        return {key: value for attributes in found for key, value in attributes.items()}

    def upper_edge(self, name: str, operand: Operand) -> float | None:
        edges = (member.upper_edge(part, operand) for member, part in self._paired(name))
        return min((edge for edge in edges if edge is not None), default=None)

    def _rank(self, name: str) -> Any:
        return [member.sort_key(part) for member, part in self._paired(name)]

    def _paired(self, name: str) -> list[tuple[Bucketing, str]]:
        """Each member with its bucket. Members that `name` does not reach have the null bucket."""
        parts = itertools.chain(self.parts_of(name), itertools.repeat(NULL_BUCKET))
        return list(zip(self.members, parts, strict=False))
