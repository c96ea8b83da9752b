"""`--tokenize`: a field of text becomes `input_ids`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from mlindex.engine.records import Records
from mlindex.engine.steps import Step
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.tokenizing import Tokenizing


@dataclass(frozen=True)
class Tokenize(Stage):
    """An append may be given another `stand_in` for the tokenizer, which may have moved."""

    tokenizing: Tokenizing
    stand_in: Tokenizing | None = None

    name = "tokenize"
    flags = (
        Flag(
            "tokenize",
            "FIELD=TOKENIZER",
            "replace text by input_ids; a name such as gpt2, or a file, then optionally ,eos=TOKEN",
        ),
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        return cls(Tokenizing.parse(options["tokenize"]))

    def given(self) -> list[tuple[str, Any]]:
        return [("tokenize", str(self.tokenizing))]

    def saved(self) -> Any:
        return self.tokenizing.saved()

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls(Tokenizing(*saved))

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        if stored[0] is None:
            return super().continuing(stored)
        return [replace(stored[0], stand_in=self.tokenizing), *stored[1:]]

    def apply(self, records: Records, context: Context) -> Records:
        old, given = self.tokenizing, self.stand_in or self.tokenizing
        new = context.work.once(given, lambda: given.loaded(context.storage_options))
        tokenizing = new.continuing(old) if old.digest else new
        context.settle(Tokenize(tokenizing))
        context.notes.append(tokenizing.note(records.fields))
        return replace(records.measured(context.work).mapped(_Encode(tokenizing)), costly=True)


@dataclass(frozen=True)
class _Encode(Step):
    tokenizing: Tokenizing

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return self.tokenizing.apply(batch)
