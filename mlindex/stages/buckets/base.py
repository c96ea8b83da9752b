"""What every way of bucketing can do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.errors import ArgumentError
from mlindex.stages.operands import Operand
from mlindex.wording import counted, option

NULL_BUCKET = "__null__"
MAX_BUCKETS = 4096

# Record i belongs in the bucket names[codes[i]].
Assignment: TypeAlias = tuple[NDArray[np.integer], Sequence[str]]


class Bucketing(ABC):
    """`str()` gives the spec, and equal bucketings give the same one."""

    @abstractmethod
    def assign(self, batch: pa.RecordBatch) -> Assignment: ...

    @abstractmethod
    def _rank(self, name: str) -> Any: ...

    @property
    def parts(self) -> Sequence["Bucketing"]:
        """The bucketings that were given, one for each `--bucket`."""
        return [self]

    @property
    def released(self) -> bool:
        """Whether the first release of mlindex can read the spec, and so append by it."""
        return True

    def parts_of(self, name: str) -> Sequence[str]:
        """The bucket of each of `parts` that the bucket `name` lies in."""
        return [name]

    def sort_key(self, name: str) -> Any:
        return (1,) if name == NULL_BUCKET else (0, self._rank(name))

    def ordered(self, names: Sequence[str]) -> list[str]:
        return sorted(names, key=self.sort_key)

    def attributes(self, name: str) -> dict[str, Any]:
        return {}

    def upper_edge(self, name: str, operand: Operand) -> float | None:
        """What `operand` is below in all of the bucket `name`, if the bucketing says."""
        return None

    def check_count(self, count: int) -> None:
        if count > MAX_BUCKETS:
            raise ArgumentError(
                f"Bucketing by {self} makes more than {MAX_BUCKETS:,} buckets. Use a field with "
                "fewer values, or ranges: FIELD:auto, or your own as in FIELD:2,5,10."
            )

    def warnings(self, sizes: Mapping[str, int]) -> list[str]:
        """What is amiss with buckets of these sizes, in phrases that follow a source's name."""
        found = []
        unknown = {
            name: rows
            for name, rows in sizes.items()
            if rows and NULL_BUCKET in self.parts_of(name)
        }
        if unknown:
            found.append(
                f"has {counted(sum(unknown.values()), 'record')} without a value to bucket by, in "
                f"the bucket {next(iter(unknown))!r}{' and others' * (len(unknown) > 1)}. "
                f"{option('where')} can drop them."
            )
        for place, part in enumerate(self.parts):
            names = {self.parts_of(name)[place] for name, rows in sizes.items() if rows}
            found += part.too_fine(names - {NULL_BUCKET}, sum(sizes.values()))
        return found

    def too_fine(self, names: Set[str], records: int) -> list[str]:
        """A warning, if the buckets `names` seem to be more than the user meant to make."""
        return []


def name_of(value: Any) -> str:
    if value is None or value != value:
        return NULL_BUCKET
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")  # Adding zero turns -0.0 into 0.0.
    return str(value).lower() if isinstance(value, bool) else str(value)
