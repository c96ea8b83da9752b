"""JSON that is not one record a line: an array, an object that holds arrays, or several objects.

The document is streamed, so only one record has to fit in memory.
"""

import codecs
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import pyarrow as pa

from mlindex.errors import ManifestError
from mlindex.manifests.detect import looks
from mlindex.manifests.manifest import Manifest, Types, Values, digest
from mlindex.manifests.rejects import Fault, Faults
from mlindex.manifests.text import MAX_RECORD_BYTES, TOO_LONG, Text
from mlindex.manifests.types.shapes import TOO_DEEP, Record, Shapes, by_position, to_batch

_WINDOW = 1 << 20
_MANY = 100  # More members than a record is likely to have.
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class JsonChunk:
    """A whole document. `path` leads to its records; None means the top-level values."""

    text: Text
    stamp: str
    path: str | None
    types: Mapping[str, str]
    rows: int = 0

    @property
    def key(self) -> str:
        return digest(self)

    def read(self, types: Types) -> Iterator[pa.RecordBatch]:
        batch, size = [], 0
        for record, length in self.records(Shapes(self.types), Faults(None)):
            batch.append(record)
            if (size := size + length) > _WINDOW:
                yield to_batch(batch, types)
                batch, size = [], 0
        yield to_batch(batch, types)

    def records(self, shapes: Shapes, faults: Faults) -> Iterator[tuple[Record, int]]:
        """Each good record, and its length."""
        with self.text.open() as stream:
            cursor = _Cursor(stream, self.text)
            for value in cursor.records(self.path):
                try:
                    yield shapes.admit(value), len(cursor.last)
                except ValueError as error:
                    faults.add(
                        Fault(cursor.line - cursor.last.count("\n"), str(error), cursor.last)
                    )


def survey_document(
    text: Text, stamp: str, path: str | None, types: Mapping[str, str], faults: Faults
) -> Manifest:
    """Survey a document whose records are under the key `path`, if the user has named one."""
    with text.open() as stream:
        cursor = _Cursor(stream, text)
        description = "a JSON array"
        if cursor.peek() == "[":
            path = None
        elif path := path or _find_records(cursor):
            description = f"JSON with its records under {path!r}"
        else:
            description = "JSON objects"
    chunk, shapes = JsonChunk(text, stamp, path, types), Shapes(types)
    rows = sum(1 for _ in chunk.records(shapes, faults))
    faults.flush()
    columns = {name: Values(shape) for name, shape in shapes.fields.items()}
    description = ", ".join([description, *text.traits])
    return Manifest(faults.file, description, columns, [replace(chunk, rows=rows)], [], [faults])


def _find_records(cursor: "_Cursor") -> str | None:
    """The key of a lone object's only array of objects, or None if objects are the records."""
    arrays, others, count, containers, keyed = list[str](), list[str](), 0, 0, False
    for key in cursor.members():
        count, keyed = count + 1, keyed or looks.look(key) in ("file", "number")
        containers += cursor.peek() in "[{"
        start, items = cursor.skip()
        if start == "[{":
            arrays += [key] * (len(arrays) < 20)
        elif start[1:] in ("[", "{") or items > _MANY:
            others += [key] * (len(others) < 20)
    if cursor.peek():
        return None
    keyed = keyed or count > _MANY
    if len(arrays) == 1 and not others and not keyed:
        return arrays[0]
    if not keyed and (arrays or (others and containers < count)):
        places = arrays + others
        raise ManifestError(
            f"{cursor.name} may have its records under {', '.join(map(repr, places))}. Say where, "
            f"as in --records {places[-1]}."
        )
    if keyed or containers == count > 0:
        raise ManifestError(
            f"{cursor.name} is one JSON object without an array of records. Pass --records '*' if "
            "each of its members is a record, or --records KEY to go into one."
        )
    return None


class _Cursor:
    """A position in a stream of JSON. `last` is the text of the last value read."""

    def __init__(self, stream: BinaryIO, text: Text) -> None:
        self.name, self.last = str(text.location), ""
        self._stream, self._undecodable = stream, text.undecodable
        self._decoder = codecs.getincrementaldecoder("utf-8")()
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
        """Pass a value of any size. Return how it and its first item begin, and its length."""
        start = self.peek()
        if start not in ("[", "{") or (depth and start == "{") or depth > 1:
            self.value()
            return start, 0
        firsts, items = "", 0
        for _ in self.members() if start == "{" else self._items("[", "]"):
            first, _ = self.skip(depth + 1)
            firsts, items = firsts or first[0], items + 1
        return start + firsts, items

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
                keys += [key] * (len(keys) < 20)
                self.skip()
        if not found:
            raise ManifestError(
                f"{self.name} has no records under {path!r}. Its other keys are "
                f"{', '.join(map(repr, keys)) or 'none'}; name one with --records."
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
        data = self._stream.read(max(_WINDOW, held))
        try:
            more = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            self._at = len(self._window)
            self._line += data.count(b"\n", 0, error.start)
            raise self._error(self._undecodable) from None
        if data:
            self._line, self._window = self.line, self._window[self._at :] + more
            self._at = self._counted = 0
        return bool(data)

    def _error(self, reason: str) -> ManifestError:
        return ManifestError(f"{self.name}, line {self.line}: {reason}.")
