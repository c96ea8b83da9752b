"""Walking through a JSON document of any size. Only one record has to fit in memory."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from mlindex.errors import ManifestError
from mlindex.inputs.base.text import (
    MAX_RECORD_BYTES,
    TOO_LONG,
    Text,
    first_undecodable,
    undecodable,
)
from mlindex.inputs.types.shapes import TOO_DEEP, Record, by_position
from mlindex.wording import option

_WINDOW = 1 << 20
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_decode = json.JSONDecoder().raw_decode


class JsonCursor:
    """A position in a stream of JSON. `last` is the text of the last value read."""

    def __init__(self, stream: TextIO, text: Text) -> None:
        self.name, self.last = str(text.location), ""
        self._stream, self._encoding = stream, text.encoding
        self._window, self._at = "", 0
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        self._line += self._window.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def records(self, path: str | None) -> Iterator[Any]:
        while first := self.peek():
            if path:
                yield from self._under(path)
            elif first == "[":
                yield from self._array()
            else:
                yield self.value()

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._window, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                if cut and self._extend():
                    continue
                self._at += error.pos - self._at if not cut else 0
                raise self._error(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except ValueError as error:
                raise self._error(str(error)) from None
            if end - self._at > MAX_RECORD_BYTES:
                raise self._error(TOO_LONG)
            length = end - self._at
            # A number near the window's end may go on.
            if end < len(self._window) - 2 or not self._extend():
                self.last, self._at = self._window[self._at : self._at + length], self._at + length
                return value

    def members(self) -> Iterator[str]:
        """The keys of an object. The caller reads or skips each one's value."""
        for _ in self._items("{", "}"):
            if self.peek() != '"':
                raise self._error("not valid JSON (expected a key)")
            key = self.value()
            self._expect(":")
            yield key

    def skip(self, depth: int = 0) -> tuple[str, int]:
        """Pass a value of any size. Return its first item's first character, and its length."""
        opening = self.peek()
        if opening not in ("[", "{") or (depth and opening == "{") or depth > 1:
            self.value()
            return "", 0
        first, length = "", 0
        for _ in self.members() if opening == "{" else self._items("[", "]"):
            first, length = first or self.peek(), length + 1
            self.skip(depth + 1)
        return first, length

    def _under(self, path: str) -> Iterator[Any]:
        if path == "*":
            yield from self._keyed()
            return
        keys, found = list[str](), False
        for key in self.members():
            if key == path and self.peek() in ("[", "{"):
                found = True
                yield from self._array() if self.peek() == "[" else self._keyed()
            elif path.startswith(f"{key}.") and self.peek() == "{":
                found = True
                yield from self._under(path[len(key) + 1 :])
            else:
                keys = [*keys, key][:20]
                self.skip()
        if not found:
            raise ManifestError(
                f"{self.name} has no records under {path!r}. Its other keys are "
                f"{', '.join(map(repr, keys)) or 'none'}; name one with {option('records')}."
            )

    def _array(self) -> Iterator[Any]:
        """An array's items. Unless it begins with an object, they get the fields f0, f1, ..."""
        objects = None
        for _ in self._items("[", "]"):
            value = self.value()
            objects = isinstance(value, dict) if objects is None else objects
            yield value if objects else by_position(value)

    def _keyed(self) -> Iterator[Record]:
        for key in self.members():
            value = self.value()
            spread = isinstance(value, dict) and "key" not in value
            yield {"key": key, **value} if spread else {"key": key, "value": value}

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        for index in itertools.count():
            if self.peek() == closing:
                break
            if index:
                self._expect(",")
            yield
        self._at += 1

    def _expect(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            what = repr(found) if found else "the end of the file"
            raise self._error(f"not valid JSON (expected {mark!r}, found {what})")
        self._at += 1

    def _extend(self) -> bool:
        """Read on, dropping what is behind. At the end of the file, nothing changes."""
        held = len(self._window) - self._at
        if held > MAX_RECORD_BYTES:
            raise self._error(TOO_LONG)
        if more := self._stream.read(max(_WINDOW, held)):
            self._line, self._window = self.line, self._window[self._at :] + more
            self._at = self._counted = 0
        if (bad := first_undecodable(more)) is not None:
            self._at = held + bad
            raise self._error(undecodable(self._encoding))
        return bool(more)

    def _error(self, reason: str) -> ManifestError:
        return ManifestError(f"{self.name}, line {self.line}: {reason}.")
