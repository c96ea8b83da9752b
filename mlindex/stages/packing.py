"""The rules of `--pack`: which documents it takes, and the packs that it makes of them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.errors import ArgumentError, unknown
from mlindex.index.arrays import bool_array, int_array, true_flags, with_column
from mlindex.index.packs import (
    ATTENTION_MASK,
    KEPT,
    LABELS,
    PACKED,
    PACKING,
    ROLE,
    SEQ_LENS,
    is_list,
    labels_name,
)
from mlindex.stages import pack_layout
from mlindex.stages.bad_records import BadRecord
from mlindex.stages.pack_layout import Ints
from mlindex.wording import option

PIECES = "seq_lens"
MAX_LENGTH = 1 << 20
BLOCK_TOKENS = 1 << 19  # In one spilled block of documents or of packs.

# Documents are packed in groups of about this many tokens, but of no fewer and no more packs than
# these. Changing either would change which documents share a pack.
_GROUP_TOKENS = 1 << 22
_GROUP_PACKS = (32, 32_768)
_SPEC = re.compile(r"(.+?):\s*([0-9]{1,18})\s*(,.*)?")
_FLAG = re.compile(r"whole|truncate|pad=-?[0-9]{1,18}|keep=.+")


@dataclass(frozen=True)
class Packing:
    """`alike` are the lists that are packed, once a build has settled which those are."""

    field: str
    length: int
    whole: bool = False
    truncate: bool = False
    pad: int = 0
    keep: tuple[str, ...] = ()
    alike: tuple[str, ...] | None = None

    @classmethod
    def parse(cls, text: object) -> "Packing":
        """`FIELD:LENGTH[,whole[,truncate]][,pad=N][,keep=FIELD]...`"""
        spec = _SPEC.fullmatch(text.strip()) if isinstance(text, str) else None
        flags = [flag.strip() for flag in (spec[3] or "").split(",")[1:]] if spec else []
        pads = [
            int(flag[4:]) for flag in flags if flag.startswith("pad=") and _FLAG.fullmatch(flag)
        ]
        if not (spec and all(map(_FLAG.fullmatch, flags))) or len(pads) > 1:
            raise ArgumentError(
                f"Expected {option('pack', 'input_ids:2048')}, or in full "
                f"{option('pack', 'input_ids:2048,whole,truncate,pad=0,keep=id')}, not {text!r}."
            )
        field, length = spec[1], int(spec[2])
        if not 0 < length <= MAX_LENGTH:
            raise ArgumentError(f"A pack holds 1 to {MAX_LENGTH:,} tokens, not {length:,}.")
        if "truncate" in flags and "whole" not in flags:
            raise ArgumentError(
                "Without `whole`, a long document goes on in the next pack. Leave `truncate` out, "
                f"or pass {option('pack', f'{field}:{length},whole,truncate')}."
            )
        keep = dict.fromkeys(flag[5:] for flag in flags if flag.startswith("keep="))
        return cls(field, length, "whole" in flags, "truncate" in flags, sum(pads), tuple(keep))

    def __str__(self) -> str:
        flags = {"whole": self.whole, "truncate": self.truncate, f"pad={self.pad}": self.pad}
        given = [flag for flag, is_set in flags.items() if is_set]
        return ",".join([f"{self.field}:{self.length}", *given, *(f"keep={n}" for n in self.keep)])

    @property
    def group_tokens(self) -> int:
        least, most = _GROUP_PACKS
        return self.length * min(max(least, _GROUP_TOKENS // self.length), most)

    def list_fields(self, schema: pa.Schema) -> list[str]:
        """The fields that may be packed, once `schema` is seen to hold documents."""
        if self.field not in schema.names:
            hint = f" Text needs {option('tokenize')} first." if self.field == "input_ids" else ""
            raise ArgumentError(f"{unknown('field', self.field, schema.names)}{hint}")
        kind = schema.field(self.field).type
        if not (is_list(kind) and pa.types.is_integer(kind.value_type)):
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
        for name in self.keep:
            if name not in schema.names:
                raise unknown("field to keep:", name, schema.names)
            if pa.types.is_nested(kept := schema.field(name).type):
                raise ArgumentError(f"keep={name} needs text or a number, but it holds {kept}.")
        self._padding(schema.field(self.field))
        lists = _lists_in(schema)
        for name in self.alike or ():
            if name not in lists:
                raise ArgumentError(f"Packs keep only lists. {unknown('list', name, lists)}")
        return list(self.alike or lists)

    def needed_fields(self, schema: pa.Schema) -> list[str]:
        """The lists, the values to keep, and a mask that tells of padding even if it is dropped."""
        mask = [ATTENTION_MASK] if ATTENTION_MASK in _lists_in(schema) else []
        return list(dict.fromkeys([*self.list_fields(schema), *mask, *self.keep]))

    def lengths(self, documents: pa.RecordBatch, name: str | None = None) -> Ints:
        """The lengths of the documents, or of their lists `name`. That of a null is 0."""
        lengths = pc.list_value_length(documents[name or self.field])
        return np.array(lengths.fill_null(0), np.int64)

    def faults(self, documents: pa.RecordBatch, first_row: int) -> dict[int, BadRecord]:
        """The documents that cannot be packed, by their place in the batch."""
        lengths, found = self.lengths(documents), dict[int, tuple[str, str]]()
        for name in self.alike or filter(self.is_labels, _lists_in(documents.schema)):
            own = self.lengths(documents, name)
            for at in np.flatnonzero((own != lengths) & (lengths > 0)).tolist():
                advice = f"To pack without {name}, name the other lists in {option('columns')}."
                if own[at] + 1 == lengths[at]:
                    advice = f"If tokenizing added an end-of-text token, write eos=none. {advice}"
                found[at] = f"has {own[at]:,} {name} for {lengths[at]:,} {self.field}", advice
        if (ids := documents[self.field].flatten()).null_count:
            nulls = np.flatnonzero(true_flags(ids.is_null()))
            for at in np.searchsorted(np.cumsum(lengths), nulls, side="right").tolist():
                found[at] = f"has a null among its {self.field}", ""
        for at in np.flatnonzero(true_flags(documents[self.field].is_null())).tolist():
            advice = (
                "If its text is under another key, join the two, as in "
                f"{option('compute', {'text': 'coalesce(text, content)'})}."
            )
            found[at] = f"has no {self.field}", advice
        if self.whole and not self.truncate and (lengths > self.length).any():
            lengths = self.lengths(self.unpadded(documents))
            for at in np.flatnonzero(lengths > self.length).tolist():
                reason = (
                    f"has {lengths[at]:,} tokens, more than the {self.length:,} of a whole pack"
                )
                cutting = option("pack", str(replace(self, truncate=True)))
                found[at] = reason, f"To cut such documents short, pass {cutting}."
        return {at: BadRecord.at(documents, at, first_row, *found[at]) for at in sorted(found)}

    def unpadded(self, documents: pa.RecordBatch) -> pa.RecordBatch:
        """The documents without the tokens for which their `attention_mask` is 0."""
        if ATTENTION_MASK not in _lists_in(documents.schema):
            return documents
        mask = true_flags(documents[ATTENTION_MASK].flatten().cast(pa.bool_()))
        if mask.all():
            return documents
        lengths, masks = self.lengths(documents), self.lengths(documents, ATTENTION_MASK)
        for name in _lists_in(documents.schema):
            own = self.lengths(documents, name)
            fits = (own == lengths) & (masks == lengths)
            flags = np.ones(own.sum(), bool)
            flags[fits.repeat(own)] = mask[fits.repeat(masks)]
            offsets = np.concatenate([[0], flags.cumsum()])[np.concatenate([[0], own.cumsum()])]
            values = documents[name].flatten().filter(bool_array(flags))
            lists = pa.ListArray.from_arrays(offsets.astype(np.int32), values)
            documents = with_column(documents, name, lists)
        return documents

    def truncated(self, documents: pa.RecordBatch) -> pa.RecordBatch:
        for name in _lists_in(documents.schema):
            documents = with_column(documents, name, pc.list_slice(documents[name], 0, self.length))
        return documents

    def is_labels(self, name: str) -> bool:
        return name in (LABELS, labels_name(self.field))

    def packed_schema(self, documents: pa.Schema) -> pa.Schema:
        fields = []
        for one in map(documents.field, self.alike or [self.field]):
            marks = {PACKING: str(self)} if one.name == self.field else {}
            metadata = {**(one.metadata or {}), ROLE: PACKED, **marks}
            fields.append(
                pa.field(one.name, pa.list_(one.type.value_type, self.length), metadata=metadata)
            )
        fields.append(pa.field(PIECES, pa.list_(pa.int32()), metadata={ROLE: SEQ_LENS}))
        for one in map(documents.field, self.keep):
            fields.append(pa.field(one.name, pa.list_(one.type), metadata={ROLE: KEPT}))
        return pa.schema(fields)

    def packed(
        self, documents: pa.RecordBatch, start: int, stop: int, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """The packs of one group, which is tokens `start` to `stop` of `documents`, in blocks."""
        lengths = self.lengths(documents)
        arrange = pack_layout.fit if self.whole else pack_layout.cut
        group, ends = arrange(lengths, start, stop, self.length), lengths.cumsum()
        values = [
            self.after_padding(schema.field(name), documents[name])
            for name in self.alike or [self.field]
        ]
        for packs in group.split(max(1, BLOCK_TOKENS // self.length)):
            slots, owners = packs.slots(self.length), ends.searchsorted(packs.starts, side="right")
            columns = [self.filled(one, slots) for one in values]
            columns.append(packs.listed(int_array(packs.lengths).cast(pa.int32())))
            columns += [packs.listed(documents[name].take(int_array(owners))) for name in self.keep]
            yield pa.record_batch(columns, schema=schema)

    def after_padding(self, field: pa.Field, lists: pa.Array) -> pa.Array:
        """The values of `lists`, after one of padding. So slot 0 is padding."""
        return pa.concat_arrays([self._padding(field), lists.flatten()])

    def filled(self, values: pa.Array, slots: pa.Array) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(values.take(slots), self.length)

    def _padding(self, field: pa.Field) -> pa.Array:
        """One value. Only tokens are padded with `pad`: in a mask it would mean "true"."""
        kind = field.type.value_type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
            return pa.nulls(1, kind)
        try:
            return int_array([self.pad if field.name in (self.field, LABELS) else 0]).cast(kind)
        except pa.ArrowInvalid:
            raise ArgumentError(
                f"pad={self.pad} does not fit {field.name}, whose values are {kind}."
            ) from None


def with_any_lengths(schema: pa.Schema) -> pa.Schema:
    """`schema` with lists of any length in place of those of a fixed one, as they may be cut."""
    return pa.schema(
        field.with_type(pa.list_(field.type.value_type)) if is_list(field.type) else field
        for field in schema
    )


def _lists_in(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if is_list(field.type)]
