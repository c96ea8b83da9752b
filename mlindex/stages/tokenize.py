"""`--tokenize`: a field of text becomes `input_ids`, and one of chats gets `labels` too."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.records import Records
from mlindex.engine.steps import Step
from mlindex.errors import ArgumentError, ManifestError, unknown
from mlindex.index.arrays import offsets_of
from mlindex.index.node import file_id
from mlindex.index.packs import (
    INPUT_IDS,
    ROLE,
    TOKENS,
    PackFields,
    TokenizerMark,
    is_list,
    labels_name,
)
from mlindex.index.records import ROW, python_values
from mlindex.stages.base import BadRecord, BadRecords, Context, Flag, Stage
from mlindex.stages.encoder import (
    BadChatError,
    ChatTemplate,
    Encoder,
    end_token,
    find_tokenizer,
    parsed,
)
from mlindex.stages.keys import Having
from mlindex.stages.options import Pair
from mlindex.storage import StorageOptions
from mlindex.wording import option

_TOOLS = "tools"
_FAULT = "__fault__"  # Why a chat is bad, while bad rows are being skipped.
# While the library works, it holds some hundred bytes for each token.
_TEXT_BYTES_AT_ONCE = 1 << 20
_TEXTS_AT_ONCE = 8192
_CHATS_AT_ONCE = 64


@dataclass(frozen=True)
class Tokenizing:
    """One field's tokenizer, with `eos` and `special` if the user gave them.

    A build settles `digest`, and for chats `template`, by which an append knows it again. Format 2
    read the tokenizer's file alone, and its sources go on `as_format_2`.
    """

    field: str
    tokenizer: str
    eos: str | None = None
    special: str | None = None
    digest: str | None = None
    template: str | None = None
    as_format_2: bool = False

    @classmethod
    def parse(cls, given: object) -> Self:
        """From `("text", "gpt2")` or `text=gpt2`, and then any of `,eos=TOKEN,special=text`."""
        pair = given.partition("=")[::2] if isinstance(given, str) else given
        field, value = pair if isinstance(pair, tuple | list) and len(pair) == 2 else ("", "")
        if not (
            field and value and isinstance(field, str) and isinstance(value, str | os.PathLike)
        ):
            raise _malformed(given)
        name, *rest = re.split(",(eos|special)=", os.fspath(value))
        options = dict(zip(rest[::2], rest[1::2], strict=True))
        if options.get("special") not in (None, "text", "token"):
            raise unknown("value of special=:", options["special"], ("text", "token"))
        return cls(field, name, options.get("eos"), options.get("special"))

    def __str__(self) -> str:
        options = {"eos": self.eos, "special": self.special}
        given = (f"{name}={value}" for name, value in options.items() if value is not None)
        return ",".join([f"{self.field}={self.tokenizer}", *given])

    def encoder(self, storage_options: StorageOptions | None) -> Encoder:
        files = find_tokenizer(self.tokenizer, storage_options, as_model=not self.as_format_2)
        if self.special is not None:
            files = files._replace(splits_special=self.special == "text")
        token = end_token(files) if self.eos is None else self.eos
        end = None if token is None or token == "none" else parsed(files).token_to_id(token)
        if end is None and self.eos != "none" and (token or not files.template):
            found = "names no end-of-text token" if token is None else f"has no token {token!r}"
            advice = option("tokenize", {self.field: f"{self.tokenizer},eos=TOKEN"})
            raise ArgumentError(
                f"The tokenizer {files.name} {found}. Name one with {advice}, or write eos=none."
            )
        return Encoder.of_format_2(files, end) if self.as_format_2 else Encoder.of(files, end)

    def check_same(self, old: "Tokenizing") -> None:
        """Refuse an append that would get other tokens than `old` gave."""
        same_template = self.template == old.template or None in (self.template, old.template)
        if self.digest != old.digest or not same_template:
            why = (
                "that tokenizer has changed"
                if str(self) == str(old)
                else f"{self} gives other tokens"
            )
            raise _not_as_built([old], why)


@dataclass(frozen=True)
class Tokenize(Stage):
    """An append may be given `stand_ins` for the tokenizers, which may have moved."""

    items: tuple[Tokenizing, ...]
    stand_ins: tuple[Tokenizing, ...] | None = None

    name = "tokenize"
    flags = (
        Flag(
            "tokenize",
            "FIELD=TOKENIZER",
            "replace text or chats by input_ids; a model such as gpt2, or a file, then optionally "
            ",eos=TOKEN and ,special=text",
            repeatable=True,
        ),
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        given = options["tokenize"]
        listed = (
            given if isinstance(given, list | tuple) and not isinstance(given, Pair) else [given]
        )
        items = tuple(
            map(Tokenizing.parse, given.items() if isinstance(given, Mapping) else listed)
        )
        if not items:
            raise _malformed(given)
        for first, second in itertools.combinations(items, 2):
            if first.field == second.field:
                raise ArgumentError(f"{option('tokenize')} has {first.field!r} twice.")
        return cls(items)

    def saved(self) -> Any:
        return [asdict(item) for item in self.items]

    @classmethod
    def load(cls, saved: Any) -> Self:
        if isinstance(saved[0], str):
            field, tokenizer, eos, digest = saved
            return cls((Tokenizing(field, tokenizer, eos, digest=digest, as_format_2=True),))
        return cls(tuple(Tokenizing(**item) for item in saved))

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        if (built := stored[0]) is None:
            return super().continuing(stored)
        by_field = {item.field: item for item in self.items}
        if by_field.keys() != {old.field for old in built.items}:
            raise _not_as_built(built.items, f"this append tokenizes {', '.join(by_field)}")
        stand_ins = (
            replace(by_field[old.field], as_format_2=old.as_format_2) for old in built.items
        )
        return [replace(built, stand_ins=tuple(stand_ins)), *stored[1:]]

    def apply(self, records: Records, context: Context) -> Records:
        settled, records = [], records.measured(context.work)
        for old, given in zip(self.items, self.stand_ins or self.items, strict=True):
            encoder = context.work.once(given, partial(given.encoder, context.storage_options))
            name = INPUT_IDS if len(self.items) == 1 else f"{given.field}_ids"
            step = _step(records.fields, given.field, name, encoder, context)
            is_chat = isinstance(step, _EncodeChats)
            template = (
                file_id(json.dumps(encoder.files.template).encode()).hex() if is_chat else None
            )
            new = replace(
                given, tokenizer=encoder.files.name, digest=encoder.digest, template=template
            )
            if old.digest:
                new.check_same(old)
            settled.append(replace(new, template=template or old.template))
            context.notes.append(step.note())
            holds_gil = records.holds_gil or is_chat
            records = replace(records.mapped(step), costly=True, holds_gil=holds_gil)
            if _FAULT in records.schema.names:
                records = _without_bad_chats(records, context)
        context.settle(Tokenize(tuple(settled)))
        return records


@dataclass(frozen=True)
class _Encode(Step):
    """Puts the field `name` in the place of `field`. A null stays a null."""

    field: str
    name: str
    encoder: Encoder

    def note(self) -> str:
        raise NotImplementedError

    def _replaced(self, batch: pa.RecordBatch, ids: pa.Array) -> pa.RecordBatch:
        field = self.encoder.mark.on(pa.field(self.name, ids.type, metadata={ROLE: TOKENS}))
        return batch.set_column(batch.schema.names.index(self.field), field, ids)


@dataclass(frozen=True)
class _CheckIds(_Encode):
    """For a field that was tokenized elsewhere."""

    def note(self) -> str:
        return f"took {self.field} as tokens of {self.encoder.files.name} already, and added none"

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        column, size, tokenizer = batch[self.field], self.encoder.size, self.encoder.files.name
        theirs = TokenizerMark.of(batch.schema.field(self.field))
        if theirs and theirs.vocabulary not in ("", self.encoder.vocabulary):
            raise ArgumentError(
                f"Its {self.field} were made by {theirs.name}, and mean other tokens to "
                f"{tokenizer}. Build it from the text, or give that tokenizer."
            )
        if not pa.types.is_null(column.type.value_type):
            for end in pc.min_max(column.flatten()).as_py().values():
                if end is not None and not 0 <= end < size:
                    raise ManifestError(
                        f"It holds the token id {end:,}, but {tokenizer} has ids from 0 to "
                        f"{size - 1:,}. Was it made by another tokenizer?"
                    )
        if PackFields.of(batch.schema):  # Packs stay packs.
            field = self.encoder.mark.on(batch.schema.field(self.field)).with_name(self.name)
            return batch.set_column(batch.schema.names.index(self.field), field, column)
        return self._replaced(batch, column.cast(self.encoder.type))


@dataclass(frozen=True)
class _EncodeTexts(_Encode):
    def note(self) -> str:
        ending = "with no end-of-text token"
        for end in self.encoder.tail[-1:]:
            ending = f"ending in {parsed(self.encoder.files).id_to_token(end)} ({end})"
        return f"tokenized {self.field} with {self.encoder.files.name}, {ending}"

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        parts = []
        for texts in _slices(batch[self.field].cast(pa.string())):
            values = texts.to_pylist()
            try:
                ids = iter(self.encoder.encode([text for text in values if text is not None]))
            except Exception as error:  # The library raises nothing narrower.
                name = self.encoder.files.name
                raise ManifestError(f"{name} cannot encode {self.field}: {error}") from None
            found = [None if text is None else next(ids) for text in values]
            parts.append(pa.array(found, self.encoder.type))
        return self._replaced(batch, pa.chunked_array(parts, self.encoder.type).combine_chunks())


@dataclass(frozen=True)
class _EncodeChats(_Encode):
    """`template` is a part of the step's key. If it `skips` bad chats, it adds the field _FAULT."""

    template: str
    first_row: int
    skips: bool

    def note(self) -> str:
        return (
            f"tokenized {self.field} with the chat template of {self.encoder.files.name}, with "
            f"{labels_name(self.name)} for the assistant's turns"
        )

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        template, encoded, faults = ChatTemplate(self.encoder.files), [], []
        tools = batch[_TOOLS] if _TOOLS in batch.schema.names else pa.nulls(len(batch))
        kind = pa.struct({"ids": self.encoder.type, "labels": pa.list_(pa.int32())})
        for start in range(0, len(batch), _CHATS_AT_ONCE):
            some, chats = slice(start, start + _CHATS_AT_ONCE), []
            given = zip(_as_written(batch[self.field][some]), _as_written(tools[some]), strict=True)
            for at, (turns, own_tools) in enumerate(given, start):
                chat = fault = None
                try:
                    chat = None if turns is None else template.rendered(turns, own_tools)
                except BadChatError as error:
                    fault = str(error)
                    if not self.skips:
                        raise BadRecord.at(batch, at, self.first_row, fault).error() from None
                chats.append(chat)
                faults.append(fault)
            encoded.append(pa.array(template.encode(chats), kind))
        ids, labels = pa.chunked_array(encoded, kind).combine_chunks().flatten()
        after = batch.schema.names.index(self.field) + 1
        batch = self._replaced(batch, ids).add_column(after, labels_name(self.name), labels)
        return batch.append_column(_FAULT, pa.array(faults, pa.string())) if self.skips else batch


def _step(schema: pa.Schema, field: str, name: str, encoder: Encoder, context: Context) -> _Encode:
    """What turns `field` into `name`. A source that has only `name` was tokenized elsewhere."""
    if field not in schema.names:
        if name in schema.names and _holds_ids(schema.field(name).type):
            return _CheckIds(name, name, encoder)
        raise unknown("field", field, schema.names)
    kind = schema.field(field).type
    is_chat = isinstance(kind, pa.JsonType) or (
        pa.types.is_list(kind) and pa.types.is_struct(kind.value_type)
    )
    for new in [name, labels_name(name)] if is_chat else [name]:
        if new != field and new in schema.names:
            raise ArgumentError(
                f"Tokenizing {field} would replace the field {new}. To keep both, pass "
                f"{option('rename', {new: f'old_{new}'})}."
            )
    if _holds_ids(kind):
        return _CheckIds(field, name, encoder)
    if pa.types.is_string(kind) or pa.types.is_null(kind):
        return _EncodeTexts(field, name, encoder)
    if not is_chat:
        raise ArgumentError(
            f"Only text and chats can be tokenized, but {field} holds {kind}. Make text of it with "
            f"{option('types', {field: 'str'})}, {option('compute')} or {option('transform')}."
        )
    if not encoder.files.template:
        raise ArgumentError(
            f"{field} holds chats, but {encoder.files.name} has no chat template. Give the name or "
            "the folder of a model that has one, such as the one that was tuned to chat."
        )
    if encoder.files.splits_special:
        raise ArgumentError(
            f"{field} holds chats, whose template needs its special tokens, but they are to stay "
            "text. Write special=token after the tokenizer."
        )
    template = json.dumps(encoder.files.template)
    return _EncodeChats(field, name, encoder, template, context.first_row, context.skips_bad_rows)


def _without_bad_chats(records: Records, context: Context) -> Records:
    records, bad = records.rereadable(context.work), BadRecords(context, "tokenizing")
    for some in context.work.each(partial(_bad_chats, context.first_row), records.pieces):
        bad.add(some)
    bad.report()
    kept, _ = records.sifted([Having(_FAULT, False)], [_FAULT], context.work, context.title)
    return kept.narrowed([name for name in records.schema.names if name != _FAULT])


def _bad_chats(first_row: int, piece: Piece) -> list[BadRecord]:
    return [
        BadRecord.at(batch, at, first_row, reason)
        for batch in read_pieces([piece], [_FAULT, ROW])
        for at, reason in enumerate(batch[_FAULT].to_pylist())
        if reason
    ]


def _as_written(column: pa.Array) -> list[Any]:
    """The values without the nulls that a struct has for the keys of its neighbours."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        return list(map(without_nulls, value)) if isinstance(value, list) else value

    values = python_values(column)
    return values if isinstance(column.type, pa.JsonType) else list(map(without_nulls, values))


def _holds_ids(kind: pa.DataType) -> bool:
    return is_list(kind) and (pa.types.is_integer(kind.value_type) or kind.value_type == pa.null())


def _slices(texts: pa.Array) -> Iterator[pa.Array]:
    start = 0
    while start < len(texts):
        offsets = offsets_of(texts[start : start + _TEXTS_AT_ONCE])
        count = max(1, int(np.searchsorted(offsets[1:] - offsets[0], _TEXT_BYTES_AT_ONCE)))
        yield texts[start : start + count]
        start += count


def _malformed(given: object) -> ArgumentError:
    return ArgumentError(
        "Expected a field, and the name or the file of its tokenizer, as in "
        f"{option('tokenize', {'text': 'gpt2'})}, not {given!r:.200}."
    )


def _not_as_built(built: Sequence[Tokenizing], why: str) -> ArgumentError:
    flags = " and ".join(option("tokenize", str(item)) for item in built)
    return ArgumentError(
        f"It was built with {flags}, but {why}. Give the one that it was built with, or build it "
        f"again with {option('replace', True)}."
    )
