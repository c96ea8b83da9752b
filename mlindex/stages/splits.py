"""The splits that the data names: in the field of `--split-field`, or else in paths or `split`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.records import ORIGIN, SPLIT, Records
from mlindex.engine.spills import Route
from mlindex.engine.steps import Mapped, SetField
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import named, strings
from mlindex.index.root import TRAIN
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.keys import names_in, too_many_values
from mlindex.stages.operands import Operand
from mlindex.stages.split_names import (
    Clue,
    Clues,
    is_telling,
    names_along,
    nearest_names,
    split_of,
)
from mlindex.stages.values import shared_start, switch
from mlindex.wording import option

MAX_SPLITS = 64

_Named = dict[Clue, str | None]  # The split that each clue names, if any.


def _route() -> Route:
    return Route("split", MAX_SPLITS, too_many_values("split_field", MAX_SPLITS))


def with_splits(records: Records) -> Records:
    return records.with_splits(_route())


def is_among(splits: pa.Array, names: Sequence[str]) -> pa.Array:
    return pc.is_in(splits, strings([name.encode() for name in names]))


@dataclass(frozen=True)
class Splits(Stage):
    """`choice` is False to pool the records, and True to train on those that name no split.

    The rest is what an append goes on from. `found` is "splits" if the names have made some, and
    "held out" if all were held out and so became `train`. It is "unknown" for a source of an
    earlier format. `common` are the names above the inputs, which tell nothing. A source of
    held-out files alone `keeps_order`. Records from an index may have had this stage `done`.
    """

    field: Operand | None = None
    choice: bool | None = None
    found: Literal["splits", "held out", "unknown"] | None = None
    common: tuple[str, ...] | None = None
    keeps_order: bool | None = None
    done: bool | None = None

    name = "splits"
    flags = (
        Flag("split_field", "FIELD", "the field that names each record's split"),
        Flag(
            "splits",
            None,
            "keep the splits that paths name, and train on the records that name none",
            negation="pool all records, whatever their paths or their index say",
        ),
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        field, choice = options.get("split_field"), options.get("splits")
        return cls(
            None if field is None else Operand.of_option("split_field", field),
            None if choice is None else switch("splits", choice),
        )

    def given(self) -> list[tuple[str, Any]]:
        options = [("split_field", self.field and str(self.field)), ("splits", self.choice)]
        return [(name, value) for name, value in options if value is not None and not self.done]

    def saved(self) -> Any:
        return vars(self) | {"field": self.field and str(self.field), "done": None}

    @classmethod
    def load(cls, saved: Any) -> Self:
        stage = cls(**saved)
        field = saved["field"] and Operand.parse(saved["field"])
        return replace(stage, field=field, common=tuple(stage.common or ()))

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        Stage.continuing(replace(self, choice=None), stored)
        return [self.after(stored[0]) if stored[0] else self, *stored[1:]]

    def apply(self, records: Records, context: Context) -> Records:
        records = self._split(records, context)
        return records.narrowed([name for name in records.schema.names if name != ORIGIN])

    def _split(self, records: Records, context: Context) -> Records:
        if self.field and not self.done:
            fields = (self.field.top_field(records.schema),)
            step = _ByField(SPLIT, fields, self.field, bool(self.choice))
            return records.routed(_route(), step)
        if self.keeps_order:
            context.wants_shuffle = False
        if self.choice is False:
            if self.found == "splits":  # It was meant for this append, and not for all later ones.
                context.settle(replace(self, choice=None))
            return records
        return self._by_names(records, context) if records.rows and not self.done else records

    def arrange(self, records: Records, context: Context) -> Records:
        splits = dict.fromkeys(place.split for place in records.by_place())
        if context.mode == "build" and splits and TRAIN not in splits and not context.derived:
            context.warn(
                f"has no record in {TRAIN!r}, the split that samplers read by default. Its splits "
                f"are {', '.join(map(repr, splits))}."
            )
        return records

    def _by_names(self, records: Records, context: Context) -> Records:
        work, field = context.work, self._split_field(records, context)
        readers = [Clues(origin, field) for origin in context.origins]
        if any(reader.fields for reader in readers):
            records = records.measured(work).rereadable(work)
        pairs = list(zip(readers, records.pieces, strict=True))
        each = list(work.journal.run(partial(reader.in_piece, piece) for reader, piece in pairs))
        # Records that an index has held out already stay where they are.
        each = [
            clues if p.split == TRAIN else {} for clues, p in zip(each, records.places, strict=True)
        ]
        examples = {clue: example for clues in reversed(each) for clue, example in clues.items()}
        if not examples:
            return records
        splits = self._judged(examples, context)
        context.holdouts.update(set(splits.values()) - {TRAIN})
        if set(splits.values()) != {TRAIN}:
            source = f"the field {field}" if any(c.value for c in examples) else "the paths"
            context.notes.append(
                f"took the splits from {source}; {option('splits', False)} pools them"
            )
        found = [{splits[clue] for clue in clues} for clues in each]
        places = [
            place._replace(split=min(names)) if names else place
            for place, names in zip(records.places, found, strict=True)
        ]
        records = replace(records, places=places)
        if all(len(names) < 2 for names in found):
            return records
        records = with_splits(records)
        pieces = [
            Mapped(piece, _ByClue(SPLIT, reader.fields, reader, splits))
            if len(names) > 1
            else piece
            for piece, reader, names in zip(records.pieces, readers, found, strict=True)
        ]
        return replace(records, pieces=pieces)

    def _split_field(self, records: Records, context: Context) -> str | None:
        """The field called `split`, unless another stage routes by it."""
        used = {one.field for stage in context.stages.values() for one in stage.routes_by()}
        fields = (one.name for one in records.fields if pa.types.is_string(one.type))
        found = (name for name in fields if name.lower() == "split" and name not in used)
        return None if self.found == "unknown" else next(found, None)

    def _judged(self, examples: Mapping[Clue, str], context: Context) -> dict[Clue, str]:
        """Each clue's split. It stops where the names have two meanings."""
        # What all paths begin with, such as the `dev` of /home/dev, tells no records apart.
        common = shared_start(clue.names for clue in examples)
        names, by_own_name = self._named(examples, common, context)
        held_out = [clue for clue, name in names.items() if name not in (None, TRAIN)]
        unnamed = [clue for clue, name in names.items() if name is None]
        pooled = dict.fromkeys(names, TRAIN)
        kept = self.common if context.mode == "append" else common
        settled = replace(
            self, common=tuple(name for name in kept or () if split_of(name) != TRAIN)
        )
        context.settle(settled)

        if self.found == "unknown" and not self.choice:
            known = (name for path in context.known_inputs for name in names_along(path)[-1:])
            if held_out and not any(split_of(name) != TRAIN for name in known):
                raise _two_meanings(f"{examples[held_out[0]]} is named as held out", "hold it out")
            return pooled
        if self.found == "held out":
            if TRAIN in names.values():
                raise ArgumentError(
                    f"It was built from held-out files alone, which became its {TRAIN!r}. To keep "
                    f"them apart from the new records, build it again from all its inputs with "
                    f"{option('replace', True)}. To pool them, pass {option('splits', False)}."
                )
            return pooled
        if context.mode == "build" and len(held_out) == len(names) and not self.choice:
            context.settle(replace(settled, found="held out", keeps_order=by_own_name))
            context.wants_shuffle = False if by_own_name else None
            return pooled
        telling = (
            c.value or is_telling(c.names[min(len(common), len(c.names) - 1)]) for c in held_out
        )
        if self.found != "splits" and not (any(telling) or (held_out and TRAIN in names.values())):
            return pooled
        if unnamed and not self.choice:
            beside = examples[held_out[0]] if held_out else "the splits that it has"
            raise _two_meanings(
                f"{examples[unnamed[0]]} is neither {TRAIN!r} nor held out, beside {beside}",
                "keep the splits and train on such records",
            )
        context.settle(replace(settled, found="splits"))
        return {clue: name or TRAIN for clue, name in names.items()}

    def _named(
        self, clues: Iterable[Clue], common: tuple[str, ...], context: Context
    ) -> tuple[_Named, bool]:
        """The split that each clue names, and whether the inputs' own names or values say so.

        Of a path, the outermost name below `common` counts: test/train/ is a class of the test set.
        """
        names = {c: _strongest(c.value, *map(split_of, c.names[len(common) :][:1])) for c in clues}
        if not common or any(name not in (None, TRAIN) for name in names.values()):
            return names, True
        # All are in one split, if in any. Its name must be near the data, and new to the source.
        (far, last), lone = nearest_names(context.origins), common[-1]
        is_file = "." in lone
        is_home = split_of(lone) == "dev" and not is_file and self.found != "splits"
        if common == far or lone in (self.common or ()) or is_home or not is_telling(lone):
            return names, False
        is_media = any(origin.field for origin in context.origins)
        by_own_name = is_file or (is_media and lone in last)
        return {c: _strongest(name, split_of(lone)) for c, name in names.items()}, by_own_name


def _strongest(*names: str | None) -> str | None:
    """Of the splits that one record is said to be in, a held-out one goes before `train`."""
    return min(filter(None, names), key=lambda name: name == TRAIN, default=None)


def _two_meanings(finding: str, effect: str) -> ArgumentError:
    return ArgumentError(
        f"{finding}. Pass {option('splits', True)} to {effect}, or {option('splits', False)} to "
        f"train on all records. {option('split_field')} makes a split of each value of a field."
    )


@dataclass(frozen=True)
class _ByClue(SetField):
    reader: Clues
    splits: Mapping[Clue, str]

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        codes, clues = self.reader.in_batch(batch)
        return named(codes, [self.splits[clue] for clue, _ in clues])


@dataclass(frozen=True)
class _ByField(SetField):
    field: Operand
    trains_on_blanks: bool

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        names = names_in(
            self.field, batch, "split_field", MAX_SPLITS, TRAIN if self.trains_on_blanks else ""
        )
        if pc.any(is_among(names, [""])).as_py():
            raise ManifestError(
                f"A record has no {self.field}, so its split is not known. Pass "
                f"{option('splits', True)} to train on such records, or drop them with "
                f"{option('where', f'len({self.field}) > 0')}."
            )
        return names
