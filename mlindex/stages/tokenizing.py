"""`--tokenize`: a field of text becomes `input_ids`, by Hugging Face `tokenizers`."""

import dataclasses
import itertools
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlindex.errors import ArgumentError, ManifestError, MissingExtraError, unknown
from mlindex.index.arrays import offsets_of
from mlindex.index.node import file_id
from mlindex.index.records import ROLE, TOKENS
from mlindex.stages.tokenizer_files import end_token, find_tokenizer
from mlindex.storage import StorageOptions
from mlindex.wording import option

INPUT_IDS = "input_ids"

# While the library works, it holds some hundred bytes for each token.
_TEXT_BYTES_AT_ONCE = 1 << 20
_TEXTS_AT_ONCE = 8192
_loading = threading.Lock()


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's definition, which every task is given, so that none needs the Hub or the file.

    `end` is the token that each text gets, or None if it gets none or the tokenizer adds it.
    """

    size: int
    end: int | None
    ending: str = dataclasses.field(repr=False)  # In words, for the summary.
    definition: bytes = dataclasses.field(repr=False, compare=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.size - 1)


@dataclass(frozen=True)
class Tokenizing:
    """`eos` is the end-of-text token, if the user named it. Call `loaded` before `apply`.

    `digest` tells tokenizers apart. It is known once one has been loaded.
    """

    field: str
    tokenizer: str
    eos: str | None = None
    digest: str | None = None
    vocabulary: Vocabulary | None = None

    @classmethod
    def parse(cls, given: object) -> "Tokenizing":
        """From `{"text": "gpt2"}` or `text=gpt2`. The tokenizer may be followed by `,eos=TOKEN`."""
        pairs = [given.partition("=")[::2]] if isinstance(given, str) else []
        pairs += given.items() if isinstance(given, Mapping) else []
        pairs += [given] if isinstance(given, tuple) and len(given) == 2 else []  # From a flag.
        field, name = pairs[0] if len(pairs) == 1 else ("", "")
        if not (field and name and isinstance(field, str) and isinstance(name, str | os.PathLike)):
            raise ArgumentError(
                f"Expected one field, and the name or the file of its tokenizer, as in "
                f"{option('tokenize', {'text': 'gpt2'})}, not {given!r:.200}."
            )
        name, named, eos = os.fspath(name).partition(",eos=")
        return cls(field, name, eos if named else None)

    def __str__(self) -> str:
        return f"{self.field}={self.tokenizer}" + ("" if self.eos is None else f",eos={self.eos}")

    def saved(self) -> list[str | None]:
        return [self.field, self.tokenizer, self.eos, self.digest]

    def continuing(self, old: "Tokenizing") -> "Tokenizing":
        """This loaded stage, if it gives the tokens that `old` gave."""
        if self.field != old.field or self.digest != old.digest:
            same = str(self) == str(old)
            raise ArgumentError(
                f"It was built with {option('tokenize', str(old))}, but "
                f"{'that tokenizer has changed' if same else f'{self} gives other tokens'}. Give "
                f"the one that it was built with, or build it again with {option('replace', True)}."
            )
        return self

    def loaded(self, storage_options: StorageOptions | None) -> "Tokenizing":
        _library()  # Before any download.
        files = find_tokenizer(self.tokenizer, storage_options)
        try:
            tokenizer = _tokenizer(files.definition)
        except Exception as error:  # The library raises nothing narrower.
            raise ArgumentError(
                f"{files.name} is not a tokenizer.json of Hugging Face `tokenizers`: {error}"
            ) from None
        token = end_token(files, tokenizer) if self.eos is None else self.eos
        end = None if token is None else tokenizer.token_to_id(token)
        if end is None and self.eos != "none":
            found = "names no end-of-text token" if token is None else f"has no token {token!r}"
            advice = option("tokenize", {self.field: f"{self.tokenizer},eos=TOKEN"})
            raise ArgumentError(
                f"The tokenizer {files.name} {found}. Name one with {advice}, or write eos=none."
            )
        ending = "with no end-of-text token" if self.eos == "none" else f"ending in {token} ({end})"
        added = tokenizer.encode("").ids
        if self.eos == "none" or added[-1:] == [end]:
            end = None
        size = max([*tokenizer.get_vocab().values(), *added, 0]) + 1
        digest = file_id(files.definition + str(end).encode()).hex()
        vocabulary = Vocabulary(size, end, ending, files.definition)
        return dataclasses.replace(self, tokenizer=files.name, digest=digest, vocabulary=vocabulary)

    def note(self, schema: pa.Schema) -> str:
        """What is done to records of `schema`, for the summary."""
        assert self.vocabulary is not None
        name = self._read_field(schema)
        if _holds_ids(schema.field(name).type):
            return f"took {name} as tokens of {self.tokenizer} already, and added none"
        return f"tokenized {name} with {self.tokenizer}, {self.vocabulary.ending}"

    def apply(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The batch with `input_ids` in place of the text. A null stays a null."""
        assert self.vocabulary is not None
        name = self._read_field(batch.schema)
        column = batch[name]
        kind = pa.list_(pa.from_numpy_dtype(self.vocabulary.dtype))
        if _holds_ids(column.type):
            ids = self._checked(column, self.vocabulary).cast(kind)
        elif pa.types.is_string(column.type) or pa.types.is_null(column.type):
            parts = [self._encode(part, self.vocabulary) for part in _slices(column.cast("string"))]
            ids = pa.concat_arrays([pa.nulls(0, kind), *parts])
        else:
            raise ArgumentError(
                f"Only text can be tokenized, but {name} holds {column.type}. Make text of it with "
                f"{option('types', {name: 'str'})}, {option('compute')} or {option('transform')}."
            )
        field = pa.field(INPUT_IDS, kind, metadata={ROLE: TOKENS})
        return batch.set_column(batch.schema.names.index(name), field, ids)

    def _read_field(self, schema: pa.Schema) -> str:
        """The field to replace. A source that has only `input_ids` was tokenized elsewhere."""
        has_ids = INPUT_IDS in schema.names
        if self.field not in schema.names:
            if has_ids and _holds_ids(schema.field(INPUT_IDS).type):
                return INPUT_IDS
            raise unknown("field", self.field, schema.names)
        if has_ids and self.field != INPUT_IDS:
            raise ArgumentError(
                f"Tokenizing {self.field} would replace the field {INPUT_IDS}. To keep both, pass "
                f"{option('rename', {INPUT_IDS: 'old_ids'})}."
            )
        return self.field

    def _checked(self, column: pa.Array, vocabulary: Vocabulary) -> pa.Array:
        if not pa.types.is_null(column.type.value_type):
            for end in pc.min_max(column.flatten()).as_py().values():
                if end is not None and not 0 <= end < vocabulary.size:
                    raise ManifestError(
                        f"It holds the token id {end:,}, but {self.tokenizer} has ids from 0 to "
                        f"{vocabulary.size - 1:,}. Was it made by another tokenizer?"
                    )
        return column

    def _encode(self, texts: pa.Array, vocabulary: Vocabulary) -> pa.Array:
        tokenizer = _tokenizer(vocabulary.definition)
        try:
            encodings = tokenizer.encode_batch_fast(texts.drop_null().to_pylist())
        except Exception as error:
            raise ManifestError(f"{self.tokenizer} cannot encode {self.field}: {error}") from None
        end = [] if vocabulary.end is None else [vocabulary.end]
        nulls = texts.is_null()
        lengths = np.zeros(len(texts) + 1, np.int32)
        lengths[1:][~nulls.to_numpy(zero_copy_only=False)] = [len(e) + len(end) for e in encodings]
        ids = itertools.chain.from_iterable(part for e in encodings for part in (e.ids, end))
        offsets = np.cumsum(lengths, dtype=np.int32)
        values = np.fromiter(ids, vocabulary.dtype, offsets[-1])
        return pa.ListArray.from_arrays(offsets, values, mask=nulls)


def _holds_ids(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and (pa.types.is_integer(kind.value_type) or kind.value_type == pa.null()))


def _slices(texts: pa.Array) -> Iterator[pa.Array]:
    start = 0
    while start < len(texts):
        offsets = offsets_of(texts[start : start + _TEXTS_AT_ONCE])
        count = max(1, int(np.searchsorted(offsets[1:] - offsets[0], _TEXT_BYTES_AT_ONCE)))
        yield texts[start : start + count]
        start += count


def _library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise MissingExtraError.of("Tokenizing", "tokenizers", "text") from None
    return tokenizers


def _tokenizer(definition: bytes) -> Any:
    with _loading:  # Threads that begin together share one.
        return _parsed(definition)


@lru_cache(maxsize=2)
def _parsed(definition: bytes) -> Any:
    tokenizer = _library().Tokenizer.from_buffer(definition)
    # A file may be saved with these set, which would lose tokens, add some, or draw them at random.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer
