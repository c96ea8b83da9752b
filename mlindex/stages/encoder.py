"""Finding a tokenizer by its name or its file, and turning texts into its ids."""

import contextlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, NotFoundError, StorageError
from mlindex.index.node import file_id
from mlindex.index.packs import TokenizerMark
from mlindex.storage import Location, StorageOptions

_DEFINITION = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
# What Transformers may read of a model's folder to make its tokenizer.
_MODEL_FILES = (
    *(_DEFINITION, _CONFIG, "config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model"),
)
# For a tokenizer that does not name its end-of-text token: the usual names, from the most telling.
_END_NAMES = ("end.?of.?text", "/s", "eos", "eot", "sep")
_NO_ID = 2**32 - 1
# Tokenizers with one vocabulary that treat text differently are likely to differ on this.
_PROBE = "The quick fox's 12345 CAFÉS,  ﬁne\tand 日本語 😀.\n\n  if x:\n    return"
_loading = threading.Lock()


class TokenizerFiles(NamedTuple):
    """A tokenizer as it was found. `name` finds it again from any folder.

    `special_tokens` are those that it names, such as `eos_token`.
    """

    name: str
    definition: bytes
    special_tokens: Mapping[str, str]
    template: str | Mapping[str, str] | None = None
    splits_special: bool = False


@dataclass(frozen=True)
class Encoder:
    """All that a task needs to tokenize, so that none needs the Hub or the files.

    A text gets the ids `head` and `tail` around it, except those that it has there already if
    marks come `once`. `digest` tells encoders apart, and `vocabulary` what their ids mean.
    """

    digest: str
    files: TokenizerFiles = field(repr=False, compare=False)
    vocabulary: str
    size: int
    head: tuple[int, ...]
    tail: tuple[int, ...]
    once: bool = True

    @classmethod
    def of(cls, files: TokenizerFiles, end: int | None) -> "Encoder":
        """`end` follows each text, unless the tokenizer puts it there itself."""
        tokenizer = parsed(files)
        head, tail = _own_marks(tokenizer)
        if end is not None and (*head, *tail)[-1:] != (end,):
            tail = (*tail, end)
        tokens = tokenizer.get_vocab()
        size = max([*tokens.values(), *head, *tail, 0]) + 1
        # Added tokens are left out, as a model that is tuned often gets a few more.
        vocabulary = _digest(sorted(tokenizer.get_vocab(with_added_tokens=False).items()))
        # The definition itself is not compared, as each version of Transformers may spell it anew.
        probed = None
        with contextlib.suppress(Exception):  # It may lack a token for what is unknown.
            probed = tokenizer.encode(_PROBE).ids
        digest = _digest(sorted(tokens.items()), head, tail, probed, files.splits_special)
        return cls(digest, files, vocabulary, size, head, tail)

    @classmethod
    def of_format_2(cls, files: TokenizerFiles, end: int | None) -> "Encoder":
        """As it was for a source of format 2, whose appends must get the same tokens."""
        encoder = cls.of(files, end)
        added = end if encoder.tail != _own_marks(parsed(files))[1] else None
        return replace(
            encoder, digest=file_id(files.definition + str(added).encode()).hex(), once=False
        )

    @property
    def type(self) -> pa.DataType:
        """Lists of the narrowest integers that hold every id."""
        return pa.list_(pa.from_numpy_dtype(np.min_scalar_type(self.size - 1)))

    @property
    def mark(self) -> TokenizerMark:
        return TokenizerMark(self.vocabulary, self.files.name)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = parsed(self.files)
        first, last = (
            "".join(map(tokenizer.id_to_token, marks[-1:])) for marks in (self.head, self.tail)
        )
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        found = []
        for text, encoding in zip(texts, encodings, strict=True):
            ids, head, tail = encoding.ids, self.head, self.tail
            # A template may leave white space outside the marks. Spelt as text, they are not ids.
            if self.once and head and text.lstrip().startswith(first) and head[-1] in ids:
                head = ()
            if self.once and tail and text.rstrip().endswith(last) and tail[-1] in ids:
                tail = ()
            found.append([*head, *ids, *tail])
        return found


def find_tokenizer(
    name: str, storage_options: StorageOptions | None, *, as_model: bool = True
) -> TokenizerFiles:
    """`name` is a tokenizer's JSON file, a model's folder, or a model on the Hub.

    Transformers loads one that has a config. Without `as_model`, the config only names its end.
    """
    _library()  # Before any download.
    is_path = os.path.exists(name) or "://" in name or name.endswith(".json")
    if not is_path and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        if as_model:
            return _from_transformers(name, name)
        return _from_files(name, _from_hub(name, _DEFINITION), _from_hub(name, _CONFIG))
    place = Location.of(name, storage_options)
    file = place if name.endswith(".json") or os.path.isfile(name) else place / _DEFINITION
    # A config beside a file of another name may well be that of another tokenizer.
    config = _read(file.parent / _CONFIG) if file.name == _DEFINITION else None
    if config is None or not as_model:
        return _from_files(str(place), _read(file), config)
    with tempfile.TemporaryDirectory() as folder:  # Transformers reads no bucket.
        for each in _MODEL_FILES:
            if (data := _read(file.parent / each)) is not None:
                Path(folder, each).write_bytes(data)
        return _from_transformers(str(place), folder)


def end_token(files: TokenizerFiles) -> str | None:
    """The `eos_token`, or else the token that has a usual name for it."""
    if named := files.special_tokens.get("eos_token"):
        return named
    bracketed = sorted(token for token in parsed(files).get_vocab() if token[:1] in ("<", "["))
    for name in _END_NAMES:
        for token in bracketed:
            if re.fullmatch(rf"(<\|?|\[){name}(\|?>|\])", token, re.I):
                return str(token)
    return None


def parsed(files: TokenizerFiles) -> Any:
    """The tokenizer of Hugging Face `tokenizers`."""
    with _loading:  # Threads that begin together share one.
        try:
            return _parsed(files.definition, files.splits_special)
        except ValueError as error:
            raise ArgumentError(
                f"{files.name} is not a tokenizer.json of Hugging Face `tokenizers`: {error}"
            ) from None


@lru_cache(maxsize=4)
def _parsed(definition: bytes, splits_special: bool) -> Any:
    tokenizer = _library().Tokenizer.from_buffer(definition)
    tokenizer.encode_special_tokens = splits_special
    # A file may be saved with these set, which would lose tokens, add some, or draw them at random.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def _own_marks(tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the tokenizer itself puts before a text, and after it."""
    text = tokenizer.encode("", add_special_tokens=False)
    text.pad(1, pad_id=_NO_ID)
    ids = tuple(tokenizer.post_process(text).ids)
    return ids[: ids.index(_NO_ID)], ids[ids.index(_NO_ID) + 1 :]


def _from_transformers(name: str, model: str) -> TokenizerFiles:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise MissingExtraError.of("A model's tokenizer", "transformers", "text") from None
    try:
        found = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        definition = found.backend_tokenizer.to_str().encode()
    except Exception as error:  # It raises those of several libraries.
        if isinstance(error, OSError) and name == model:
            raise NotFoundError(
                f"The tokenizer {name!r} is not a file here, and the Hugging Face Hub gave none "
                f"of that name: {error}"
            ) from None
        raise ArgumentError(f"Transformers cannot load the tokenizer {name}: {error}") from None
    special_tokens = dict(found.special_tokens_map)
    return TokenizerFiles(
        name, definition, special_tokens, found.chat_template, found.split_special_tokens
    )


def _from_files(name: str, definition: bytes | None, config: bytes | None) -> TokenizerFiles:
    if definition is None:
        raise NotFoundError(f"There is no tokenizer at {name}.")
    try:
        end = json.loads(config or "{}").get("eos_token")
    except (ValueError, AttributeError):
        raise ArgumentError(f"The {_CONFIG} of {name} is not a JSON object.") from None
    end = end.get("content") if isinstance(end, dict) else end
    return TokenizerFiles(name, definition, {"eos_token": str(end)} if end else {})


def _from_hub(name: str, file: str) -> bytes | None:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise MissingExtraError.of("A tokenizer's name", "huggingface_hub", "text") from None
    try:
        return Path(hf_hub_download(name, file)).read_bytes()
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The Hub's client raises those of several HTTP libraries.
        raise StorageError(f"The Hugging Face Hub gave no {file} for {name!r}: {error}") from None


def _read(file: Location) -> bytes | None:
    try:
        return file.read()
    except NotFoundError:
        return None


def _digest(*parts: object) -> str:
    return file_id(json.dumps(parts).encode()).hex()


def _library() -> Any:
    with contextlib.suppress(ImportError):
        import tokenizers

        if tokenizers.__version__.startswith("0."):  # Version 1 has another interface.
            return tokenizers
    raise MissingExtraError.of("Tokenizing", "'tokenizers<1'", "text")
