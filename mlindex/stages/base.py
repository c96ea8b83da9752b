"""`Stage`: one step that shapes a source's records, with all that the builder must know of it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

import pyarrow as pa

from mlindex.engine.lookup import Used
from mlindex.engine.records import Records
from mlindex.engine.work import Needs, Work
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.records import ROW
from mlindex.index.root import HELD_OUT_NAMES, SourceMeta
from mlindex.inputs import Fault, Faults, InputOptions, Origin, write_rejects
from mlindex.stages.options import Operand, as_flag
from mlindex.storage import StorageOptions
from mlindex.wording import counted, option

T = TypeVar("T")
Overwrote: TypeAlias = dict[str, list[str]]

# These bits of ROW number a record in the input. `repeat` numbers its copies in those above.
INPUT_BITS = 42
INPUT_ROW = (1 << INPUT_BITS) - 1


class Flag(NamedTuple):
    """An option of a stage. Without a `metavar` it is a switch, whose --no- form is `negation`.

    One whose `metavar` is NAME=VALUE is given as pairs. A `shared` one applies to the whole build,
    wherever it stands on the command line. `parse` checks what is given, and makes it a value.
    """

    name: str
    metavar: str | None
    help: str
    repeatable: bool = False
    shared: bool = False
    negation: str | None = None
    parse: Callable[[Any], Any] = str

    @classmethod
    def of_field(cls, name: str, help: str) -> "Flag":
        return cls(name, "FIELD", help, parse=partial(Operand.of_option, name))


def as_json(value: Any) -> str:
    """`value` as a ledger has it. An object that is no JSON value gives one by its `saved`."""
    return json.dumps(value, default=lambda one: one.saved())


@dataclass
class Context:
    """What the stages know of the source that they shape, and where they leave what they found.

    The builder fills in these:

    Attributes:
        mode: "replay" is for new records that go through an earlier update.
        derived: Whether the records come from another index.
        origins: The input that each piece comes from.
        awaiting_joins: Each input whose records must get joined values, after its first row.
        read_fields: The fields that the inputs have, before any stage.
        known_inputs: The inputs that an append skips, as the source has them.
        olds: The sources that an append adds to, by their value of `source_by`, or by "".
        roots: The folders of loose media, whose files' paths the build made into values.
        protected: The keys that the records' splits were made by, which no stage may change.

    The stages fill in these:

    Attributes:
        stages: Each stage as the ledger will keep it. `settle` replaces one.
        notes: Lines for the summary.
        changes_values: Whether a stage may have changed a record, and not only dropped some.
        overwrote: For each field that had values and got others, the options that gave them.
        holdouts: The splits that are held out, whatever they are called.
        wants_shuffle: Whether to shuffle by default, if that is not to depend on the size.
        shuffled: The values of `source_by` whose training records were shuffled.
        clumped: Whether neighbouring records are a random sample whose media lies side by side.
        used: Each list of keys that an update excludes, with those of its keys that were found.
    """

    name: str
    work: Work
    mode: Literal["build", "append", "replay", "update"]
    storage_options: StorageOptions | None = None
    reading: InputOptions = field(default_factory=InputOptions)
    derived: bool = False
    origins: Sequence[Origin] = ()
    awaiting_joins: Sequence[tuple[int, str]] = ()
    read_fields: Sequence[str] = ()
    known_inputs: Sequence[str] = ()
    olds: Mapping[str, SourceMeta] = field(default_factory=dict)
    roots: Sequence[str] = ()
    protected: Sequence[Operand] = ()

    stages: dict[str, "Stage"] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    changes_values: bool = False
    overwrote: Overwrote = field(default_factory=dict)
    holdouts: set[str] = field(default_factory=set)
    wants_shuffle: bool | None = None
    shuffled: set[str] = field(default_factory=set)
    clumped: bool = False
    used: list[tuple[Any, Used]] = field(default_factory=list)
    is_check: bool = False

    @property
    def first_row(self) -> int:
        return sum(source.rows for source in self.olds.values())

    @property
    def skips_bad_rows(self) -> bool:
        return self.reading.on_error == "skip"

    @property
    def title(self) -> str:
        return f"Shaping {self.name}"

    @property
    def held_out_names(self) -> set[str]:
        return {*HELD_OUT_NAMES, *self.holdouts}

    def is_held_out(self, split: str) -> bool:
        return split in self.held_out_names

    def settle(self, stage: "Stage") -> None:
        """Have the ledger keep `stage`, which holds what an append must do alike."""
        self.stages[stage.name] = stage

    def warn(self, phrase: str) -> None:
        if not self.is_check:
            self.work.report.warn(f"Source {self.name!r} {phrase}")

    def tell(self, note: str) -> None:
        """Add a note that is a warning where no summary is shown."""
        self.notes.append(note)
        if not self.work.report.shown:
            self.warn(f"{note}.")

    def effect(self, stage: str, count: int, otherwise: str) -> None:
        """Warn if `stage` changes no source. An append's few records may well pass every filter."""
        if self.mode in ("build", "update") and not self.is_check:
            self.work.report.effect(stage, changed=bool(count), otherwise=f"{stage} {otherwise}.")

    def set_fields(self, names: Iterable[str], schema: pa.Schema, stage: str) -> None:
        """Note that the option `stage` sets `names` in records of `schema`, if it may."""
        protected = {one.top_field(schema) for one in self.protected}
        for key in (name for name in names if name in schema.names):
            self.overwrote.setdefault(key, []).append(stage)
            if key not in protected:
                continue
            raise ArgumentError(
                f"{stage} would change {key!r}, the key that the splits were made by, so a "
                "key could end up in two splits. Give the new values another name, or build from "
                f"this index with {option('splits', False)} and {option('holdout')}."
            )


@dataclass(frozen=True)
class Stage:
    """One step of a build, such as `--where`. To add one, subclass this and list it in `STAGES`.

    Its first fields hold the values of its `flags`, in their order, and the others whatever a build
    decides that its appends must do alike. It needs `name`, `flags`, and `apply` or `arrange`.

    Attributes:
        name: Its entry in a ledger.
        flags: Its options, from which the command line and the keywords of `Source` are made.
        in_updates: Whether an update may have it.
        sets_fields: Whether it is among the first stages, which change values and keep every row.
        removes: Whether all that it does is to drop records, each by its own values.
        given_again: Whether an append must be given it, as an index holds no files or code.
        idempotent: Whether it does no harm to apply it twice.
    """

    name: ClassVar[str]
    flags: ClassVar[tuple[Flag, ...]]
    in_updates: ClassVar[bool] = False
    sets_fields: ClassVar[bool] = False
    removes: ClassVar[bool] = False
    given_again: ClassVar[bool] = False
    idempotent: ClassVar[bool] = True

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """The stage for a source's `options`, among which is at least one of `flags`."""
        given = ((flag, options.get(flag.name)) for flag in cls.flags)
        return cls(*(None if value is None else flag.parse(value) for flag, value in given))

    def given(self) -> list[tuple[str, Any]]:
        """Each flag's name with its value, as a command line has them."""
        return [
            (flag.name, one)
            for flag, value in zip(self.flags, vars(self).values(), strict=False)
            if value is not None
            for one in (value if flag.repeatable else [value])
        ]

    def saved(self) -> Any:
        """What a ledger keeps for `load`. By default it is the first field."""
        return next(iter(vars(self).values()))

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls.parse({cls.name: saved})

    def apply(self, records: Records, context: Context) -> Records:
        """Shape `records`, in the input's order. It is first tried on none, to check the fields."""
        return records

    def arrange(self, records: Records, context: Context) -> Records:
        """Shape `records` once every stage is applied, and each piece lies in one partition."""
        return records

    def schema(self, schema: pa.Schema, context: Context) -> pa.Schema | None:
        """What `apply` makes of `schema`, or None if that is not known until it has records."""
        return self.apply(Records.of(schema), context).schema

    def after(self, shared: Self) -> Self:
        """A source's own stage, with the options that it lacks taken from the `shared` one."""
        return replace(shared, **{name: one for name, one in vars(self).items() if one is not None})

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        """The stages that an append runs, if it is given this one.

        `stored` has this kind's stage of the build, and then that of each update, and so has the
        result. By default the append must repeat the stored options, and changes nothing.
        """

        def values(name: str, stages: Sequence[Self | None]) -> list[str]:
            given = (pair for stage in stages if stage for pair in stage.given())
            return sorted(str(value) for flag, value in given if flag == name)

        for name in dict(self.given()):
            now, built, every = (values(name, some) for some in ([self], stored[:1], stored))
            if now not in (built, every):
                raise ArgumentError(
                    f"It was built with {_spelled(name, built)}, but this append has "
                    f"{_spelled(name, now)}. Leave that out, add a new source, or build this one "
                    f"again with {option('replace', True)}."
                )
        return stored

    def lines(self) -> Iterator[str]:
        """The stage as it is written on a command line."""
        return (as_flag(name, value) for name, value in self.given())

    def needs(self, storage_options: StorageOptions | None) -> Needs:
        return Needs()

    def key_files(self) -> Iterable[str]:
        """The IDs of the files in INDEX/keys/ that `saved` names."""
        return ()

    def routes_by(self) -> Iterable[Operand]:
        """The fields by which it sends records to their places."""
        return ()


@dataclass(frozen=True)
class ListStage(Stage, Generic[T]):
    """A stage that can be given several times. A source has the shared items and its own."""

    items: tuple[T, ...] = ()

    in_updates = True

    def after(self, shared: Self) -> Self:
        others = (item for item in shared.items if item not in self.items)
        return replace(self, items=(*others, *self.items))

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        if not self.given_again:
            return super().continuing(stored)
        rest = iter(self.items)  # Each stored stage gets its share of those that were given again.
        return [one and replace(one, items=tuple(next(rest) for _ in one.items)) for one in stored]

    def outline(self) -> list[object]:
        """What must be the same of each item that is given again."""
        return [None] * len(self.items)


def _spelled(name: str, values: Sequence[str]) -> str:
    return " and ".join(option(name, one) for one in values) or f"no {option(name)}"


class BadRecord(NamedTuple):
    """`number` counts the new records from 1. `advice` is a sentence, or is empty."""

    number: int
    reason: str
    advice: str = ""

    @classmethod
    def at(
        cls, batch: pa.RecordBatch, place: int, first_row: int, reason: str, advice: str = ""
    ) -> "BadRecord":
        return cls(int(batch[ROW][place].as_py() & INPUT_ROW) - first_row + 1, reason, advice)

    def error(self) -> ManifestError:
        skip = f"To leave out bad rows, pass {option('on_error', 'skip')}."
        sentences = [f"Its record {self.number:,} {self.reason}.", self.advice, skip]
        return ManifestError(" ".join(filter(None, sentences)))


class BadRecords:
    """Those that one stage finds while it is `doing` something, such as packing."""

    def __init__(self, context: Context, doing: str) -> None:
        self._context, self._doing = context, doing
        self._faults = Faults(context.work.subfolder(), context.name)

    def add(self, records: Iterable[BadRecord]) -> None:
        for record in records:
            if not self._context.skips_bad_rows:
                raise record.error()
            self._faults.add(Fault(None, f"record {record.number} {record.reason}"))

    def report(self) -> None:
        if self._faults.count:
            file = self._context.work.rejects(f"{self._doing}-{self._context.name}")
            self._faults.flush()
            write_rejects([self._faults], file)
            count = counted(self._faults.count, "bad row")
            self._context.tell(f"rejected {count} in {self._doing}, listed in {file}")
