"""`--pack`: documents of any length become records of one length."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.errors import ArgumentError, ManifestError, unknown
from mlindex.index.arrays import int_array
from mlindex.index.records import PACKED, ROLE, SEQ_LENS, SOURCE
from mlindex.stages import pack_layout
from mlindex.stages.pack_layout import Ints
from mlindex.wording import option

PIECES = "seq_lens"
RECORD = SOURCE  # A document's number in the input, under a name that no stored field can have.
MAX_LENGTH = 1 << 20
BLOCK_TOKENS = 1 << 19  # In one spilled block of documents or of packs.

# Documents are packed in groups of about this many tokens, but of no fewer and no more packs than
# these. Changing either would change which documents share a pack.
_GROUP_TOKENS = 1 << 22
_GROUP_PACKS = (32, 32_768)


@dataclass(frozen=True)
class Packing:
    """`alike` are the lists that are packed, once a build has settled which those are."""

    field: str
    length: int
    whole: bool = False
    pad: int = 0
    alike: tuple[str, ...] | None = None

    @classmethod
    def parse(cls, text: object) -> "Packing":
        """`FIELD:LENGTH[,whole][,pad=N]`"""
        field, _, rest = text.strip().rpartition(":") if isinstance(text, str) else ("", "", "")
        length, *flags = (item.strip() for item in rest.split(","))
        pads = [flag[4:] for flag in flags if re.fullmatch(r"pad=-?[0-9]{1,18}", flag)]
        whole = "whole" in flags
        if not (field and re.fullmatch("[0-9]{1,18}", length) and len(flags) == whole + bool(pads)):
            raise ArgumentError(
                f"Expected {option('pack', 'input_ids:2048')}, or in full "
                f"{option('pack', 'input_ids:2048,whole,pad=0')}, not {text!r}."
            )
        if not 0 < int(length) <= MAX_LENGTH:
            raise ArgumentError(f"A pack holds 1 to {MAX_LENGTH:,} tokens, not {int(length):,}.")
        return cls(field, int(length), whole, int(pads[0]) if pads else 0)

    def __str__(self) -> str:
        flags = ["whole"] * self.whole + [f"pad={self.pad}"] * bool(self.pad)
        return ",".join([f"{self.field}:{self.length}", *flags])

    def saved(self) -> list[Any]:
        return [str(self), self.alike]

    @classmethod
    def load(cls, saved: Sequence[Any]) -> "Packing":
        return replace(cls.parse(saved[0]), alike=saved[1] and tuple(saved[1]))

    @property
    def group_tokens(self) -> int:
        least, most = _GROUP_PACKS
        return self.length * min(max(least, _GROUP_TOKENS // self.length), most)

    def list_fields(self, schema: pa.Schema) -> list[str]:
        """The fields that may be packed, once `schema` is seen to hold documents."""
        if self.field not in schema.names:
            hint = f" Text needs {option('tokenize')} first." * (self.field == "input_ids")
            raise ArgumentError(f"{unknown('field', self.field, schema.names)}{hint}")
        kind = schema.field(self.field).type
        if not (_is_list(kind) and pa.types.is_integer(kind.value_type)):
            raise ArgumentError(
                f"Only lists of whole numbers can be packed, but {self.field} holds {kind}. Text "
                f"needs {option('tokenize', {self.field: 'gpt2'})}, which makes input_ids."
            )
        if PIECES in schema.names:
            raise ArgumentError(
                f"It has the field {PIECES}, so it seems to be packed already, and its padding "
                "would become tokens. Pack the documents that it was made from, or if these are "
                f"documents, pass {option('rename', {PIECES: 'lengths'})}."
            )
        self._padding(schema.field(self.field))
        lists = [field.name for field in schema if _is_list(field.type)]
        for name in self.alike or ():
            if name not in lists:
                raise ArgumentError(f"Packs keep only lists. {unknown('list', name, lists)}")
        return list(self.alike or lists)

    def lengths(self, documents: pa.RecordBatch, name: str | None = None) -> Ints:
        """The lengths of the documents, or of their lists `name`. That of a null is 0."""
        lengths = pc.list_value_length(documents[name or self.field])
        return np.asarray(lengths.fill_null(0), np.int64)

    def faults(self, documents: pa.RecordBatch) -> dict[int, str]:
        """Why some documents cannot be packed, by their place in the batch."""
        lengths, found = self.lengths(documents), {}
        for name in self.alike or ():
            own = self.lengths(documents, name)
            for at in np.flatnonzero((own != lengths) & (lengths > 0)).tolist():
                found[at] = f"has {own[at]:,} {name} for {lengths[at]:,} {self.field}"
        if (ids := documents[self.field].flatten()).null_count:
            nulls = np.flatnonzero(np.asarray(ids.is_null()))
            for at in np.searchsorted(np.cumsum(lengths), nulls, side="right").tolist():
                found[at] = f"has a null among its {self.field}"
        for at in np.flatnonzero(lengths > self.length).tolist() if self.whole else ():
            found[at] = f"has {lengths[at]:,} tokens, more than the {self.length:,} of a whole pack"
        return dict(sorted(found.items()))

    def packed_schema(self, documents: pa.Schema) -> pa.Schema:
        fields = map(documents.field, self.alike or [self.field])
        lists = [
            pa.field(one.name, pa.list_(one.type.value_type, self.length), metadata={ROLE: PACKED})
            for one in fields
        ]
        return pa.schema(
            [*lists, pa.field(PIECES, pa.list_(pa.int32()), metadata={ROLE: SEQ_LENS})]
        )

    def packed(
        self, documents: pa.RecordBatch, start: int, stop: int, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """The packs of one group, which is tokens `start` to `stop` of `documents`, in blocks."""
        arrange = pack_layout.fit if self.whole else pack_layout.cut
        group = arrange(self.lengths(documents), start, stop, self.length)
        # The padding comes first among each list's values, so slot 0 is padding.
        values = [
            pa.concat_arrays([self._padding(field), documents[field.name].flatten()])
            for field in list(schema)[:-1]
        ]
        for packs in group.split(max(1, BLOCK_TOKENS // self.length)):
            places, filled = packs.places(self.length)
            slots = np.zeros(filled.shape, np.int64)
            slots[filled] = places + 1
            picks = int_array(slots.ravel())
            lists = [pa.FixedSizeListArray.from_arrays(v.take(picks), self.length) for v in values]
            pieces = pa.ListArray.from_arrays(packs.offsets, packs.lengths.astype(np.int32))
            yield pa.record_batch([*lists, pieces], schema=schema)

    def _padding(self, field: pa.Field) -> pa.Array:
        """One value. Only tokens are padded with `pad`: in a mask it would mean "true"."""
        kind = field.type.value_type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
            return pa.nulls(1, kind)
        try:
            return int_array([self.pad if field.name in (self.field, "labels") else 0]).cast(kind)
        except pa.ArrowInvalid:
            raise ArgumentError(
                f"pad={self.pad} does not fit {field.name}, whose values are {kind}."
            ) from None


@dataclass(frozen=True)
class Documents:
    """Keeps what packing needs of a record: its lists, and its number among the new records.

    Unless bad rows are to be `skipped`, it raises at the first, before the rest is tokenized.
    """

    packing: Packing
    first_row: int
    skipped: bool

    def __call__(self, batch: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
        lists = self.packing.list_fields(batch.schema)
        numbers = rows - self.first_row + 1
        for at, reason in () if self.skipped else self.packing.faults(batch).items():
            raise bad_document(numbers[at], reason)
        return batch.select(lists).append_column(RECORD, int_array(numbers))


def bad_document(number: int, reason: str) -> ManifestError:
    return ManifestError(
        f"Its record {number:,} {reason}. To leave out bad rows, pass {option('on_error', 'skip')}."
    )


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind))
