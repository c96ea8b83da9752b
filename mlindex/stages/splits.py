"""The splits that the data names: in the field of `--split-field`, or else in paths or `split`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import ORIGIN, SPLIT, Records
from mlindex.engine.spills import Route
from mlindex.engine.steps import Constant, CopyField, Mapped, SetField
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.arrays import as_numpy, named, strings
from mlindex.index.root import HELD_OUT_NAMES, TRAIN
from mlindex.inputs import Origin
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.keys import names_in, too_many_values
from mlindex.stages.options import Operand, shared_start, switch
from mlindex.wording import option

_SPLITS = {name: name for name in (TRAIN, *HELD_OUT_NAMES, "eval")}
_SPLITS |= {"training": TRAIN, "testing": "test"}
_LONGEST_VALUE = 32
# A picture's own name counts only as in `test_001.jpg`, since it may be a caption.
_FILE_NAME = rf"(?i)(^|/)((?:{'|'.join(_SPLITS)})[-_.]?\d)?[^/]*$"
# ImageNet has this class beside `bullet_train`. Any other name is taken at its word, since no rule
# tells such a pair from `augmented_train` and `test_original`.
_CLASS = re.compile(r"test[-_ ]?tube")
# A folder such as `test_images` is held out beside one that names no split, such as `images`.
_DATA = re.compile(r"(?<![a-z])(?:data|dataset|set|split|file|audio|image|img|video)s?(?![a-z])")
_BARE = re.compile(r"(split=)?[a-z]+[-_.0]*")


def split_of(name: str | None) -> str | None:
    """The split that a word of `name` stands for, as in `val2017`, unless it has several."""
    text = _CLASS.sub("", (name or "").lower())
    words = (word.removesuffix("set") for word in re.findall("[a-z]+", text))
    found = {_SPLITS[word] for word in words if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def names_along(path: str) -> tuple[str, ...]:
    """The folders and the file of `path` that name a split.

    Their numbers are made alike, and only the file's name keeps its dots.
    """
    *folders, file = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower().split("/")
    names = [*(folder.replace(".", "_") for folder in folders), file]
    return tuple(re.sub(r"\d+", "0", name) for name in names if split_of(name))


def _is_file(name: str) -> bool:
    return "." in name


def _is_telling(name: str) -> bool:
    """Whether a name in a path means its split even with no `train` beside it.

    A folder `test` and a file `my_test.csv` do. A folder `test_run` and `web-dev.csv` do not.
    """
    is_bare = _BARE.fullmatch(name.partition(".")[0])
    return bool(is_bare or (_is_file(name) and split_of(name) != "dev"))


def _names_data(name: str) -> bool:
    """Whether a held-out name means its split beside names that have none."""
    return _is_telling(name) or bool(_DATA.search(name))


def _deciding_name(names: Sequence[str]) -> str | None:
    """Of the names along one path, the outermost: test/train/ is a class of the test set.

    But train/val.csv and training_sets/val/ are held out, and /home/dev/train.csv is not.
    """
    if not names:
        return None
    outer, *others = names
    for inner in filter(_is_telling, others):
        if outer == "dev" and _is_file(inner):
            return inner
        if split_of(outer) == TRAIN != split_of(inner) and (
            _is_file(inner) or not _is_telling(outer)
        ):
            return inner
    return outer


def with_origins(records: Records, origins: Sequence[Origin]) -> Records:
    """Media's records with ORIGIN, before any stage can rename or change their paths."""
    if not any(origin.field for origin in origins):
        return records
    steps = (
        CopyField(ORIGIN, (o.field,)) if o.field else Constant(ORIGIN, (), "") for o in origins
    )
    schema = records.schema.append(pa.field(ORIGIN, pa.string()))
    return replace(records, schema=schema, pieces=list(map(Mapped, records.pieces, steps)))


class Clue(NamedTuple):
    """The split that a record's field names, and the names along its path."""

    value: str | None
    names: tuple[str, ...]


@dataclass(frozen=True)
class Clues:
    """Reads the clues of records from `origin`, which may have the field `split_field`."""

    origin: Origin
    split_field: str | None

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.split_field, self.origin.field and ORIGIN)))

    def in_piece(self, piece: Piece) -> dict[Clue, str]:
        """Each clue that some record has, with an example for messages."""
        if not self.fields:
            return dict([self._clue(None, None)] if piece.rows else [])
        found: dict[Clue, str] = {}
        for batch in read_pieces([piece], self.fields):
            for clue, example in self.in_batch(batch)[1]:
                found.setdefault(clue, example)
        return found

    def in_batch(self, batch: pa.RecordBatch) -> tuple[NDArray[np.int64], list[tuple[Clue, str]]]:
        """Each record's place in a list of clues, and that list."""
        values = folders = pa.nulls(len(batch), pa.string())
        if self.split_field:
            values = batch[self.split_field]
        if self.origin.field:
            paths = batch[ORIGIN]
            folders = pc.replace_substring_regex(paths, _FILE_NAME, r"\1\2", max_replacements=1)
        first, second = (one.dictionary_encode(null_encoding="encode") for one in (values, folders))
        count = len(second.dictionary)
        mixed = as_numpy(first.indices, np.int32) * np.int64(count) + as_numpy(
            second.indices, np.int32
        )
        present, codes = np.unique(mixed, return_inverse=True)
        texts, places = first.dictionary.to_pylist(), second.dictionary.to_pylist()
        return codes, [self._clue(texts[n // count], places[n % count]) for n in present.tolist()]

    def _clue(self, value: str | None, folder: str | None) -> tuple[Clue, str]:
        path = self.origin.name or ""
        if folder and folder.startswith(f"{path}/"):  # A loose file has its whole path.
            path, names = folder, names_along(folder)
        else:
            names = (*names_along(path), *names_along(folder or ""))
            path += f"/{folder}" if folder else ""
        split = split_of(value) if len(value or "") <= _LONGEST_VALUE else None
        example = f"{self.split_field} {value!r:.80}" if self.split_field else path
        return Clue(split, names), example or "data in memory"


def _shared_path(origins: Sequence[Origin]) -> tuple[str, ...]:
    return shared_start((one.name or "").split("/") for one in origins)


MAX_SPLITS = 64


def _route() -> Route:
    return Route("split", MAX_SPLITS, too_many_values("split_field", MAX_SPLITS))


def with_splits(records: Records) -> Records:
    return records.with_splits(_route())


def is_among(splits: pa.Array, names: Sequence[str]) -> pa.Array:
    return pc.is_in(splits, strings([name.encode() for name in names]))


@dataclass(frozen=True)
class Splits(Stage):
    """The options, and then what a build has settled for its appends.

    Attributes:
        field: That of `--split-field`.
        choice: False pools the records. True trains on those that name no split.
        found: "splits" if the names have made some, and "held out" if all were held out and so
            became `train`. "unknown" is for a source of an earlier format.
        common: The names that all the build's paths began with, which told no records apart.
        keeps_order: Whether all files are named as held out, and so are not shuffled.
        done: Whether the records come from an index that has split them already.
    """

    field: Operand | None = None
    choice: bool | None = None
    found: Literal["splits", "held out", "unknown"] | None = None
    common: tuple[str, ...] | None = None
    keeps_order: bool | None = None
    done: bool | None = None

    name = "splits"
    flags = (
        Flag.of_field("split_field", "the field that names each record's split"),
        Flag(
            name,
            None,
            "keep the splits that paths name, and train on the records that name none",
            negation="pool all records, whatever their paths or their index say",
            parse=partial(switch, name),
        ),
    )

    @property
    def is_anew(self) -> bool:
        """Whether these options put aside the splits that the records had in an index."""
        return self.choice is False or self.field is not None

    def given(self) -> list[tuple[str, Any]]:
        return [] if self.done else super().given()

    def saved(self) -> Any:
        return vars(self) | {"done": None}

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
            pairs = zip(readers, records.pieces, strict=True)
            each = list(work.journal.run(partial(one.in_piece, piece) for one, piece in pairs))
        else:  # Nothing need be read.
            each = list(map(Clues.in_piece, readers, records.pieces))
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
        if context.known_inputs:
            ends = (min(context.known_inputs), max(context.known_inputs))
            folders = shared_start(path.split("/")[:-1] for path in ends)
            common = shared_start([common, names_along("/".join([*folders, ""]))])
        is_first = context.mode == "build" and self.common is None
        settled = replace(self, common=common) if is_first else self
        context.settle(settled)
        names = {clue: _deciding_name(clue.names[len(common) :]) for clue in examples}
        splits = {clue: _strongest(clue.value, split_of(names[clue])) for clue in examples}
        by_own_name = True
        if common and set(splits.values()) <= {None, TRAIN}:
            lone = self._lone_name(common, examples, context)
            names = dict.fromkeys(examples, lone)
            splits = {clue: _strongest(split, split_of(lone)) for clue, split in splits.items()}
            by_own_name = _is_own_name(lone, context)
        held_out = [clue for clue, split in splits.items() if split not in (None, TRAIN)]
        unnamed = [clue for clue, split in splits.items() if split is None]
        pooled = dict.fromkeys(examples, TRAIN)

        if self.found == "held out":
            if TRAIN in splits.values():
                raise ArgumentError(
                    f"It was built from held-out files alone, which became its {TRAIN!r}. To keep "
                    f"them apart from the new records, build it again from all its inputs with "
                    f"{option('replace', True)}. To pool them, pass {option('splits', False)}."
                )
            return pooled
        if context.mode == "build" and len(held_out) == len(splits) and not self.choice:
            context.settle(replace(settled, found="held out", keeps_order=by_own_name))
            context.wants_shuffle = False if by_own_name else None
            return pooled
        has_train = TRAIN in splits.values() or self._was_built_from_train()
        counted = [c for c in held_out if has_train or c.value or _names_data(names[c] or "")]
        if not counted and self.found != "splits":
            return pooled
        if self.found == "unknown" and not self.choice:
            known = (name for path in context.known_inputs for name in names_along(path))
            if any(split_of(name) != TRAIN and name not in common for name in known):
                return pooled  # It has always pooled such files.
            raise _two_meanings(f"{examples[counted[0]]} is named as held out", "hold it out")
        if unnamed and not self.choice:
            beside = examples[held_out[0]] if held_out else "the splits that it has"
            raise _two_meanings(
                f"{examples[unnamed[0]]} is neither {TRAIN!r} nor held out, beside {beside}",
                "keep the splits and train on such records",
            )
        context.settle(replace(settled, found="splits"))
        return {clue: split or TRAIN for clue, split in splits.items()}

    def _was_built_from_train(self) -> bool:
        return bool(self.common and split_of(self.common[-1]) == TRAIN)

    def _lone_name(
        self, common: Sequence[str], examples: Mapping[Clue, str], context: Context
    ) -> str | None:
        """The last of the names that all paths share, if it says which split they are all in."""
        name = common[-1]
        far = names_along("/".join([*_shared_path(context.origins)[:-2], ""]))
        split, is_near, is_sure = split_of(name), tuple(common) != far, _is_telling(name)
        if split == TRAIN:
            return name if self.found == "splits" or (is_near and is_sure) else None
        if name in (self.common or ()):
            return None  # It has always been above the data.
        own = (clue.value or any(map(_is_file, clue.names[len(common) :])) for clue in examples)
        if (name == "dev" or not is_sure) and any(own):
            return None  # The records' field, or their files' names, say `train`.
        had = {p.split for old in context.olds.values() for p in old.partitions}
        if self.found == "splits":
            if not (is_near or split in had):
                return None
        elif context.known_inputs:
            return None  # Those lie in that folder too, and are in `train`.
        elif not self._was_built_from_train():
            return name if is_near and is_sure and name != "dev" else None
        if not (self.choice or (is_sure and (is_near or split in had))):
            example = next(iter(examples.values()))
            raise _two_meanings(f"{example} lies in a folder that says {split!r}", "hold it out")
        return name


def _is_own_name(name: str | None, context: Context) -> bool:
    """Whether `name` is that of the files, or of the very folder that holds the media."""
    is_media = any(origin.field for origin in context.origins)
    last = names_along("".join(_shared_path(context.origins)[-1:]))
    return name is not None and (_is_file(name) or (is_media and name in last))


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
