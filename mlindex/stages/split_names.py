"""What records' paths, and their field `split`, say about their splits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import ORIGIN, Records
from mlindex.engine.steps import Constant, CopyField, Mapped
from mlindex.index.arrays import as_numpy
from mlindex.index.root import HELD_OUT_NAMES, TRAIN
from mlindex.inputs import Origin
from mlindex.stages.values import shared_start

_SPLITS = {name: name for name in (TRAIN, *HELD_OUT_NAMES, "eval")}
_SPLITS |= {"training": TRAIN, "testing": "test"}
_LONGEST_VALUE = 32
# A picture's own name counts only as in `test_001.jpg`, since it may be a caption.
_FILE_NAME = rf"(?i)(^|/)((?:{'|'.join(_SPLITS)})[-_.]?\d)?[^/]*$"
_BARE = re.compile(r"(split=)?[a-z]+[-_.0]*")


def split_of(name: str | None) -> str | None:
    """The split that a word of `name` stands for, as in `val2017`, unless it has several."""
    words = (word.removesuffix("set") for word in re.findall("[a-z]+", (name or "").lower()))
    found = {_SPLITS[word] for word in words if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def names_along(path: str) -> tuple[str, ...]:
    """The folders and the file of `path` that name a split.

    Their numbers are made alike, and only the file's name keeps its dots.
    """
    *folders, file = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower().split("/")
    names = [*(folder.replace(".", "_") for folder in folders), file]
    return tuple(re.sub(r"\d+", "0", name) for name in names if split_of(name))


def is_file(name: str) -> bool:
    return "." in name


def is_telling(name: str) -> bool:
    """Whether a name in a path means its split even with no `train` beside it.

    A folder `test` and a file `my_test.csv` do. A folder `test_tube` and `web-dev.csv` do not.
    """
    is_bare = _BARE.fullmatch(name.partition(".")[0])
    return bool(is_bare or (is_file(name) and split_of(name) != "dev"))


def deciding_name(names: Sequence[str]) -> str | None:
    """Of the names along one path, the outermost: test/train/ is a class of the test set.

    But train/val.csv and training_sets/val/ are held out, and /home/dev/train.csv is not.
    """
    if not names:
        return None
    outer, *others = names
    for inner in filter(is_telling, others):
        if outer == "dev" and is_file(inner):
            return inner
        if split_of(outer) == TRAIN != split_of(inner) and (
            is_file(inner) or not is_telling(outer)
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


def shared_path(origins: Sequence[Origin]) -> tuple[str, ...]:
    return shared_start((one.name or "").split("/") for one in origins)
