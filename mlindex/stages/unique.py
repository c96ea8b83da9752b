"""`--unique`: a source's first record of each key. A held-out record wins over a training one.

The records are made a table of their own, whose entry for a key is the number of its first record.
The ledger keeps the hashes of the keys, so that an append knows them even if no field is stored.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.lookup import look_up, table_of
from mlindex.engine.records import SPLIT, Records
from mlindex.engine.steps import CopyField, SetField
from mlindex.errors import ArgumentError
from mlindex.index.records import ROW
from mlindex.stages.base import Context, Flag, Overwrote, Stage
from mlindex.stages.keys import Key, KeyFiles, text_unless_blank, unlisted
from mlindex.stages.options import Operand
from mlindex.stages.splits import is_among, with_splits
from mlindex.wording import counted, option

_HELD_OUT_KEY, _TRAINING_KEY, _KEY = "__held_out_key__", "__training_key__", "__unique__"
_OWN, _FIRST = "__own__", "__first__"


@dataclass(frozen=True)
class Unique(Stage):
    """`held_out` and `training` are the keys that the source has had, from each of its builds."""

    operand: Operand
    held_out: tuple[KeyFiles, ...] = ()
    training: tuple[KeyFiles, ...] = ()

    name = "unique"
    flags = (Flag.of_field(name, "keep only the first record of each value of this field"),)
    in_updates = True

    def saved(self) -> Any:
        return [self.operand, self.held_out, self.training]

    @classmethod
    def load(cls, saved: Any) -> Self:
        field, *lists = saved
        return cls(
            Operand.parse(field), *(tuple(KeyFiles(**one) for one in some) for some in lists)
        )

    def key_files(self) -> Iterable[str]:
        return (name for one in (*self.held_out, *self.training) for name in one.files.values())

    def carried(
        self, new_names: Mapping[str, str], overwrote: Overwrote, schema: pa.Schema
    ) -> Self | None:
        """This stage for records that others have changed, unless their keys are no longer its."""
        operand = self.operand.renamed(new_names)
        return None if operand.top_field(schema) in overwrote else replace(self, operand=operand)

    def apply(self, records: Records, context: Context) -> Records:
        work, title, before = context.work, context.title, records.rows
        records = records.measured(work).rereadable(work)
        keyed, held_out = with_splits(records), tuple(sorted(context.held_out_names))
        fields = (self.operand.top_field(records.schema), SPLIT)
        for name, wanted in ((_KEY, None), (_HELD_OUT_KEY, True), (_TRAINING_KEY, False)):
            keyed = keyed.mapped(_KeyText(name, fields, self.operand, held_out, wanted))
        if not before:
            return records
        if unlisted(keyed, Operand(_HELD_OUT_KEY), self.training, work, title)[0].rows < before:
            raise ArgumentError(
                f"A new held-out record has the {self.operand} of a training record that the "
                "source has already. Build it again from all its inputs, with "
                f"{option('replace', True)}, and the held-out one is kept."
            )
        keyed, _ = unlisted(keyed, Operand(_KEY), (*self.held_out, *self.training), work, title)

        keys = [Key(Operand(_HELD_OUT_KEY)), Key(Operand(_TRAINING_KEY))]
        firsts = pa.schema({_FIRST: pa.int64()})
        numbered = keyed.mapped(CopyField(_FIRST, (ROW,)))
        table = table_of([(numbered, key) for key in keys], firsts, work, title)
        matches, _ = look_up(keyed, Key(Operand(_KEY)), table, work, title)
        keyed = keyed.mapped(CopyField(_OWN, (ROW,)))
        keyed = keyed.annotated(matches, keyed.schema.append(firsts.field(0)))
        kept, _ = keyed.sifted([_IsFirst()], [_OWN, _FIRST], work, title)

        new = [KeyFiles.store([(kept, key)], work, title) for key in keys]
        held, training = (
            (*old, one) if one.entries else old
            for old, one in zip((self.held_out, self.training), new, strict=True)
        )
        context.settle(replace(self, held_out=held, training=training))
        dropped = before - kept.rows
        context.notes.append(
            f"dropped {counted(dropped, 'record')} whose {self.operand} came before"
        )
        return replace(kept, routes=records.routes).narrowed(records.schema.names)


@dataclass(frozen=True)
class _KeyText(SetField):
    """The key's text, or null if it is blank, or if being held out is not as `wanted`."""

    operand: Operand
    held_out: tuple[str, ...]
    wanted: bool | None

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        text = text_unless_blank(self.operand, batch)
        if self.wanted is None:
            return text
        choices = (text, pa.nulls(len(text), text.type))
        is_held_out = is_among(batch[SPLIT], self.held_out)
        return pc.if_else(is_held_out, *(choices if self.wanted else reversed(choices)))


@dataclass(frozen=True)
class _IsFirst:
    """A record without a key has no first one, and is kept."""

    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        return pc.equal(batch[_OWN], pc.coalesce(batch[_FIRST], batch[_OWN]))
