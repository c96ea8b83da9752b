"""`seq_len`: the length of the rows that packs are cut into, at each step."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mlindex.errors import ArgumentError, whole_number
from mlindex.index.packs import (
    PackFields,
    marked_schema,
)
from mlindex.index.root import SourceMeta
from mlindex.wording import option

SeqLen: TypeAlias = int | Mapping[int, int] | None


class SeqLens(NamedTuple):
    """Rows have `lengths[i]` tokens from step `starts[i]` on. None is a whole pack."""

    starts: Sequence[int]
    lengths: Sequence[int | None]

    @classmethod
    def of(cls, seq_len: SeqLen, sources: Iterable[SourceMeta]) -> "SeqLens":
        """The argument `seq_len`, checked against the sources that are drawn."""
        if seq_len is None:
            return WHOLE_PACKS
        given = seq_len if isinstance(seq_len, Mapping) else {0: seq_len}
        by_step = {_step(step): whole_number("seq_len", n, 1) for step, n in given.items()}
        if 0 not in by_step:
            raise ArgumentError(f"seq_len must give a length for step 0, but is {seq_len!r}.")
        for source in sources:
            for length in by_step.values():
                _check_cuttable(source, length)
        starts = sorted(by_step)
        return cls(starts, [by_step[start] for start in starts])

    def at(self, step: int) -> int | None:
        return self.lengths[bisect_right(self.starts, step) - 1]


WHOLE_PACKS = SeqLens([0], [None])


def _step(step: object) -> int:
    is_digits = isinstance(step, str) and step.isdecimal()  # As a key of JSON is.
    return whole_number("A step of seq_len", int(str(step)) if is_digits else step, 0)


def _check_cuttable(source: SourceMeta, length: int) -> None:
    packs, given = PackFields.of(marked_schema(source)), option("seq_len", length)
    if packs is None:
        raise ArgumentError(
            f"{given} cuts packs, but source {source.name!r} has none. Build it with "
            f"--pack input_ids:{length}."
        )
    if packs.length % length:
        raise ArgumentError(
            f"{given} must divide the length of a pack, which is {packs.length:,} in source "
            f"{source.name!r}. Choose a length that does, or pack at a multiple of {length:,}."
        )
    if length < packs.length and "whole" in packs.packing.split(",")[1:]:
        raise ArgumentError(
            f"{given} would cut the documents that source {source.name!r} keeps whole. Leave it "
            "out, or pack the source without `whole`."
        )
