"""The root: the description of one version of an index, and the paths of the files it names."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import pyarrow as pa

from mlindex.errors import unknown
from mlindex.index.members import Unknown
from mlindex.index.node import Node

CURRENT_ROOT = "index.json"
MAX_RUN_ROWS = 4096
TRAIN = "train"
HELD_OUT_NAMES = ("val", "valid", "validation", "dev", "test")
FORMAT_VERSION = 3
# With more training records than either of these, the order in which a source is stored matters.
LARGE_ROWS, LARGE_BYTES = 16_384, 4_000_000
# Every folder that mlindex writes in an index.
FOLDERS = (
    *("tasks", "scratch", "leaves", "branches", "drops"),
    *("inputs", "ledgers", "keys", "statistics", "roots", "rejects"),
)


# Checkpoints hold pickles of these classes. A new field needs a plain default, which is what an
# older pickle then has.
@dataclass(frozen=True)
class PartitionMeta:
    """The records of one source in one split and bucket (None without buckets). Never empty."""

    bucket: str | None
    top: Node
    run_rows: int
    decoded_bytes: int
    stored_bytes: int
    fingerprint: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    split: str = TRAIN
    unknown: Unknown = ()

    @property
    def rows(self) -> int:
        return self.top.rows


@dataclass(frozen=True)
class SourceMeta:
    """A named data set. `recipe` tells how it was made, and the other IDs name its `files`.

    What an append needs is in `ledger` and `key_lists`, or for format 1 in `inputs`. `shuffle` is
    the user's choice, or None for the default, and `shuffled` is what came of it for the training
    records. `holdouts` are the splits that a holdout made. `family` is the name of the source that
    `source_by` divided into this one and others. In a `clumped` source, neighbouring training
    records are a random sample, and their media lies side by side.
    """

    name: str
    schema: pa.Schema
    partitions: tuple[PartitionMeta, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    bucket_by: str | None = None
    inputs: bytes | None = None
    ledger: bytes | None = None
    key_lists: tuple[bytes, ...] = ()
    statistics: bytes | None = None
    recipe: tuple[str, ...] = ()
    unknown: Unknown = ()
    shuffle: bool | None = False
    shuffled: bool = False
    holdouts: tuple[str, ...] = ()
    family: str | None = None
    clumped: bool = False

    @property
    def rows(self) -> int:
        return sum(partition.rows for partition in self.partitions)

    @property
    def is_large(self) -> bool:
        """Whether it has too many training records for a sampler alone to shuffle them well."""
        training = [p for p in self.partitions if not self.is_held_out(p.split)]
        size = sum(p.decoded_bytes for p in training)
        return sum(p.rows for p in training) > LARGE_ROWS or size > LARGE_BYTES

    def is_held_out(self, split: str) -> bool:
        return split in HELD_OUT_NAMES or split in self.holdouts

    def is_shuffled_by_default(self, split: str) -> bool:
        """Whether the rows of `split` left the input's order without the user asking for that."""
        return self.shuffle is None and self.shuffled and not self.is_held_out(split)

    def files(self) -> dict[str, bytes]:
        """The path and ID of each file that the source uses outside its trees."""
        named = [
            (inputs_path, self.inputs),
            (ledger_path, self.ledger),
            (statistics_path, self.statistics),
            *((key_list_path, name) for name in self.key_lists),
        ]
        return {path(name): name for path, name in named if name is not None}


@dataclass(frozen=True)
class Change:
    """An update rewrote a partition, which had this `fingerprint` in the version before.

    `drops` is the top of the tree of the rows that it removed, or None if it removed none.
    """

    source: str
    split: str
    bucket: str | None
    fingerprint: str
    drops: Node | None


@dataclass(frozen=True)
class Root:
    """Version `version` of an index, which has only been appended to since `base_version`.

    `lineage` is empty unless an update wrote this version. `split` is the reader's choice, and is
    not stored.
    """

    version: int
    base_version: int
    writer: str
    created: str
    all_sources: tuple[SourceMeta, ...]
    lineage: tuple[Change, ...] = ()
    unknown: Unknown = ()
    split: str = TRAIN
    format_version: int = FORMAT_VERSION

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A root that was pickled before there were splits has only `sources`.
        self.__dict__.update({"all_sources": state.get("sources"), **state})

    @cached_property
    def sources(self) -> tuple[SourceMeta, ...]:
        """Every source, with only the partitions of `split`. A writer needs `all_sources`."""
        return tuple(
            replace(source, partitions=tuple(p for p in source.partitions if p.split == self.split))
            for source in self.all_sources
        )

    @property
    def splits(self) -> dict[str, int]:
        """Each split's number of records. `train` comes first, even if it has none."""
        rows = {TRAIN: 0}
        for source in self.all_sources:
            for partition in source.partitions:
                rows[partition.split] = rows.get(partition.split, 0) + partition.rows
        return rows

    @property
    def is_held_out(self) -> bool:
        """Whether `split` is for evaluation."""
        return any(source.is_held_out(self.split) for source in self.all_sources)

    def for_split(self, split: str) -> "Root":
        if not isinstance(split, str) or split not in self.splits:
            raise unknown("split", split, self.splits)
        return self if split == self.split else replace(self, split=split)


def next_root(
    previous: Root | None,
    sources: Iterable[SourceMeta],
    *,
    version: int,
    writer: str,
    afresh: bool = False,
    lineage: Sequence[Change] = (),
    dropped: Collection[str] = (),
) -> Root:
    """`previous` without the sources `dropped`, and with `sources` added or put in their places.

    They are taken for appends, unless they were built `afresh` or an update's `lineage` is given.
    """
    kept = previous.all_sources if previous else ()
    merged = {source.name: source for source in kept if source.name not in dropped}
    for source in sources:
        old = None if afresh else merged.get(source.name)
        merged[source.name] = _with_unknown_of(old, source) if old else source
    return Root(
        version,
        version if previous is None or afresh or lineage or dropped else previous.base_version,
        writer,
        datetime.now(UTC).isoformat(timespec="seconds"),
        tuple(merged.values()),
        tuple(lineage),
        previous.unknown if previous else (),
    )


def _with_unknown_of(old: SourceMeta, new: SourceMeta) -> SourceMeta:
    kept = {(p.split, p.bucket): p.unknown for p in old.partitions}
    partitions = (replace(p, unknown=kept.get((p.split, p.bucket), ())) for p in new.partitions)
    return replace(new, partitions=tuple(partitions), unknown=old.unknown)


def root_path(version: int) -> str:
    return f"roots/{version}.json"


def inputs_path(name: bytes) -> str:
    return f"inputs/{name.hex()}.json"


def ledger_path(name: bytes) -> str:
    return f"ledgers/{name.hex()}.json"


def key_list_path(name: bytes) -> str:
    return f"keys/{name.hex()}.bin"


def statistics_path(name: bytes) -> str:
    return f"statistics/{name.hex()}.json"
