"""A chat's tokens, by the model's template, and labels for what the assistant says in it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mlindex.errors import MissingExtraError
from mlindex.index.packs import IGNORED
from mlindex.stages.encoder import TokenizerFiles, parsed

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
