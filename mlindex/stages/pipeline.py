"""The stages in their order, and `Pipeline`: those that one source goes through."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import pyarrow as pa

from mlindex.engine.annotations import with_rows
from mlindex.engine.records import Records
from mlindex.engine.work import Needs
from mlindex.errors import ArgumentError
from mlindex.stages.base import Context, Stage
from mlindex.stages.bucket import Bucket
from mlindex.stages.columns import KeepColumns
from mlindex.stages.compute import Compute
from mlindex.stages.copy_media import CopyMedia
from mlindex.stages.holdout import Holdout
from mlindex.stages.join import Join
from mlindex.stages.key_lists import Exclude, Include
from mlindex.stages.pack import Pack
from mlindex.stages.rename import Rename
from mlindex.stages.repeat import Repeat
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.source_by import SourceBy
from mlindex.stages.splits import Splits
from mlindex.stages.tokenize import Tokenize
from mlindex.stages.transform import Transform
from mlindex.stages.unique import Unique
from mlindex.stages.where import Where
from mlindex.storage import StorageOptions

STAGES: tuple[type[Stage], ...] = (
    Rename,
    Join,
    Compute,
    Transform,
    Where,
    Include,
    Exclude,
    Splits,
    Holdout,
    Unique,
    Repeat,
    SourceBy,
    Tokenize,
    Bucket,
    KeepColumns,
    Shuffle,
    Pack,
    CopyMedia,
)
FLAGS = {flag.name: flag for kind in STAGES for flag in kind.flags}
UPDATE_FLAGS = {flag.name: flag for kind in STAGES if kind.in_updates for flag in kind.flags}

S = TypeVar("S", bound=Stage)


@dataclass(frozen=True)
class Pipeline:
    """At most one stage of each kind, by its name."""

    stages: Mapping[str, Stage] = field(default_factory=dict)

    @classmethod
    def of(cls, stages: Iterable[Stage | None]) -> "Pipeline":
        """A later stage takes the place of an earlier one of its kind. An empty list is none."""
        found = {one.name: one for one in stages if one and getattr(one, "items", True)}
        return cls({kind.name: found[kind.name] for kind in STAGES if kind.name in found})

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Pipeline":
        kinds = (kind for kind in STAGES if any(flag.name in options for flag in kind.flags))
        return cls.of(kind.parse(options) for kind in kinds)

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "Pipeline":
        kinds = {kind.name: kind for kind in STAGES}
        for name in saved.keys() - kinds.keys():
            raise ArgumentError(
                f"It was made with the stage {name!r}, which needs a newer mlindex."
            )
        return cls.of(kinds[name].load(value) for name, value in saved.items())

    def saved(self) -> Any:
        return self.stages

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages.values())

    def __len__(self) -> int:
        return len(self.stages)

    def get(self, kind: type[S]) -> S | None:
        stage = self.stages.get(kind.name)
        return stage if isinstance(stage, kind) else None

    def __getitem__(self, kind: type[S]) -> S:
        """The stage of `kind`, or else one without options, for the kinds that need none."""
        return self.get(kind) or kind()

    def with_stages(self, *stages: Stage | None) -> "Pipeline":
        return Pipeline.of([*self, *stages])

    def only(self, wanted: Callable[[Stage], bool]) -> "Pipeline":
        return Pipeline.of(stage for stage in self if wanted(stage))

    def cut_after(self, *kinds: type[Stage]) -> list["Pipeline"]:
        """The stages down to each of `kinds`, and the later ones."""
        ends = [0, *(STAGES.index(kind) + 1 for kind in kinds), len(STAGES)]
        return [Pipeline.of(map(self.get, STAGES[a:b])) for a, b in itertools.pairwise(ends)]

    @property
    def new_names(self) -> dict[str, str]:
        """What the stages rename."""
        return dict(self[Rename].items)

    def after(self, shared: "Pipeline") -> "Pipeline":
        """The stages of a source that has these of its own, beside those of the whole build."""
        both = (one.after(shared.stages[one.name]) for one in self if one.name in shared.stages)
        return Pipeline.of([*shared, *self, *both])

    def lines(self) -> list[str]:
        return [line for stage in self for line in stage.lines()]

    def key_files(self) -> Iterator[str]:
        return (name for stage in self for name in stage.key_files())

    def needs(self, storage_options: StorageOptions | None) -> list[Needs]:
        return [stage.needs(storage_options) for stage in self]

    def check(self, schema: pa.Schema, context: Context) -> pa.Schema | None:
        """Try the stages on no records, and return the fields that come out, if that is known."""
        trial = replace(context, stages=dict(self.stages), origins=(), is_check=True)
        trial.notes, trial.holdouts, trial.used, trial.overwrote = [], set(), [], {}  # No trace.
        shaped = with_rows(schema)
        for stage in self:
            if (shaped := stage.schema(shaped, trial)) is None:
                return None
        return Records.of(shaped).fields

    def apply(self, records: Records, context: Context) -> Records:
        """The first half of a run, on numbered records. `context.stages` gets what is settled."""
        context.stages = {**self.stages, **context.stages}
        for stage in self:
            records = stage.apply(records, context)
            context.changes_values |= stage.sets_fields
        return records

    def arrange(self, records: Records, context: Context) -> Records:
        """The second half: one scatter, and then the work on each partition."""
        records = records.placed(context.work, context.title)
        for name in self.stages:
            records = context.stages[name].arrange(records, context)
        return records
