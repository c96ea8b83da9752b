"""Finding a tokenizer by its name or its file, and turning texts and chats into its ids."""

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
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, NotFoundError, StorageError
from mlindex.index.node import file_id
from mlindex.index.packs import IGNORED, TokenizerMark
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


Turn: TypeAlias = dict[str, Any]

_ASSISTANT = "assistant"
_SHAREGPT_ROLES = {"human": "user", "gpt": _ASSISTANT}
_OTHER_ROLES = {"system", "developer", "user", "tool"}
_STAND_IN = "\ue000"  # A private-use character, which no turn is likely to begin or end with.


class BadChatError(Exception):
    """Why a record is no chat that the template takes."""


class Rendered(NamedTuple):
    """A chat's text, and where each of the assistant's turns starts and stops in it."""

    text: str
    spans: Sequence[tuple[int, int]]


class ChatTemplate:
    """A model's template, which Transformers applies."""

    def __init__(self, files: TokenizerFiles) -> None:
        try:
            from transformers.utils.chat_template_utils import render_jinja_template
        except ImportError:
            raise MissingExtraError.of("A chat's template", "transformers", "text") from None
        assert files.template is not None
        template = files.template
        self._templates = {"default": template} if isinstance(template, str) else template
        self._render_all, self._special_tokens = render_jinja_template, files.special_tokens
        self._tokenizer = parsed(files)
        added = self._tokenizer.get_added_tokens_decoder().values()
        marks = "|".join(re.escape(token.content) for token in added if token.special)
        self._end_of_turn = re.compile(rf"(\s*({marks}))?")

    def rendered(self, chat: Any, tools: Any) -> Rendered:
        """`tools` are those that the assistant may call, as a list or as its JSON."""
        turns = _turns(chat)
        try:
            tools = (json.loads(tools or "null") if isinstance(tools, str) else tools) or None
            whole = self._render(turns, tools)
        except Exception as error:  # A template raises whatever it likes.
            raise BadChatError(f"is refused by the chat template ({error})") from None
        if whole.spans:
            return whole
        own = [number for number, turn in enumerate(turns) if turn["role"] == _ASSISTANT]
        return Rendered(whole.text, [self._span(turns, tools, n, whole.text) for n in own])

    def encode(self, chats: Sequence[Rendered | None]) -> list[tuple[Any, Any]]:
        """Each chat's ids and labels. The template has written all the marks that it needs."""
        texts = [chat.text if chat else "" for chat in chats]
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [
            (encoding.ids, _labels(encoding, chat.spans)) if chat else (None, None)
            for chat, encoding in zip(chats, encodings, strict=True)
        ]

    def _span(self, turns: list[Turn], tools: Any, number: int, text: str) -> tuple[int, int]:
        """A turn is what follows its prompt, up to where the chat would end if it were the last."""
        start = self._length_as_prefix(turns[:number], tools, text, prompt=True)
        stop = self._length_as_prefix(turns[: number + 1], tools, text, prompt=False)
        if start is not None and stop is not None:
            return start, stop
        # Some templates write a turn otherwise when it is the last. Then the turn is the text that
        # changes when it is replaced, and the mark that follows.
        replaced = turns.copy()
        replaced[number] = {"role": _ASSISTANT, "content": _STAND_IN}
        try:
            other = self._render(replaced, tools).text
        except Exception as error:
            raise BadChatError(f"has a turn that cannot be found in its text ({error})") from None
        if start is None:
            start = _in_common(text, other)
        if stop is None:
            changed = len(text) - _in_common(text[::-1], other[::-1])
            mark = self._end_of_turn.match(text, changed)
            stop = mark.end() if mark else changed
        return start, stop

    def _length_as_prefix(
        self, turns: list[Turn], tools: Any, text: str, *, prompt: bool
    ) -> int | None:
        try:
            beginning = self._render(turns, tools, prompt=prompt).text
        except Exception:  # The template may refuse a part of a chat that it takes whole.
            return None
        return len(beginning) if text.startswith(beginning) else None

    def _render(self, turns: list[Turn], tools: Any, *, prompt: bool = False) -> Rendered:
        """It has spans only if the template marks them, with `{% generation %}`."""
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        template = self._templates[name]
        texts, spans = self._render_all(
            [turns],
            tools,
            chat_template=template,
            return_assistant_tokens_mask=bool(re.search(r"\{%-?\s*generation\s*-?%\}", template)),
            add_generation_prompt=prompt,
            **self._special_tokens,
        )
        return Rendered(texts[0], spans[0] if spans else [])


def _labels(encoding: Any, spans: Sequence[tuple[int, int]]) -> Any:
    starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    is_target = np.zeros(len(starts), bool)
    for start, stop in spans:
        is_target |= (stops > start) & (starts < stop)
    return np.where(is_target, encoding.ids, IGNORED).astype(np.int32)


def _in_common(first: str, second: str) -> int:
    """How many characters both begin with."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (These are no paths.)


def _turns(chat: Any) -> list[Turn]:
    """The chat as turns with a `role` and a `content`."""
    if not (chat and isinstance(chat, list) and all(isinstance(one, Mapping) for one in chat)):
        raise BadChatError("is not a list of turns")
    turns = [{key: value for key, value in turn.items() if value is not None} for turn in chat]
    for turn in turns:
        if "role" not in turn and isinstance(turn.get("from"), str):
            speaker = turn.pop("from")
            turn["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
            turn.update({"content": turn.pop("value")} if "value" in turn else {})
        if not isinstance(turn.get("role"), str) or turn.keys() == {"role"}:
            raise BadChatError("has a turn without role and content, or from and value")
    roles = {turn["role"] for turn in turns}
    if _ASSISTANT not in roles and (strange := roles - _OTHER_ROLES):
        raise BadChatError(f"has a turn of {min(strange)!r} and none of 'assistant' or 'gpt'")
    return turns
