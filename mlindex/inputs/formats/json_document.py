"""JSON that is not in lines: an array, an object that holds arrays, or several objects.

A document may have any size. Only one record has to fit in memory.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TextIO

import pyarrow as pa

from mlindex.engine.pieces import Columns
from mlindex.engine.tasks import grouped
from mlindex.errors import ManifestError
from mlindex.inputs.base.manifest import Manifest, ScanSetting, TextPiece, unchanged, values_in
from mlindex.inputs.base.rejects import Fault, Faults
from mlindex.inputs.base.text import (
    MAX_RECORD_BYTES,
    TOO_LONG,
    Text,
    first_undecodable,
    undecodable,
)
from mlindex.inputs.detect.head import Head
from mlindex.inputs.detect.looks import look
from mlindex.inputs.types.shapes import TOO_DEEP, Record, Shapes, by_position, to_batches
from mlindex.wording import option

_BATCH_CHARACTERS = 1 << 20

_WINDOW = 1 << 20
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_decode = json.JSONDecoder().raw_decode

_MANY = 100  # More members than a record is likely to have.
_MOST_LISTED = 20
# These are advised before a longer list, which may be one of categories.
_USUAL_KEYS = frozenset(("annotations", "images", "videos", "data", "database", "records"))


@dataclass(frozen=True)
class JsonPiece(TextPiece):
    """A whole document. `path` leads to its records; None means the top-level values."""

    text: Text
    stamp: str
    path: str | None
    forced: Mapping[str, str]
    rows: int = 0

    def read(self, columns: Columns = None) -> Iterator[pa.RecordBatch]:
        records = self.records(Shapes(self.forced), Faults(None))
        for some in grouped(records, lambda pair: pair[1], _BATCH_CHARACTERS):
            yield from to_batches([record for record, _ in some], self.types)

    def records(self, shapes: Shapes, faults: Faults) -> Iterator[tuple[Record, int]]:
        """Each good record, and its length."""
        with unchanged(self.text.location, self.stamp), self.text.characters() as stream:
            cursor = JsonCursor(stream, self.text)
            for value in cursor.records(self.path):
                try:
                    yield shapes.admit(value), len(cursor.last)
                except ValueError as error:
                    faults.add(
                        Fault(cursor.line - cursor.last.count("\n"), str(error), cursor.last)
                    )


def survey_json(head: Head, setting: ScanSetting) -> Manifest:
    if head.is_blank:
        return Manifest(head.name, "empty")
    text, stamp, types = head.text, head.info().stamp, head.options.types or {}
    with text.characters() as stream:
        cursor = JsonCursor(stream, text)
        path = None if cursor.peek() == "[" else head.options.records or find_records(cursor)
    piece, shapes = JsonPiece(text, stamp, path, types), Shapes(types)
    faults = setting.faults(head.name)
    rows = sum(1 for _ in piece.records(shapes, faults))
    faults.flush()
    description = f"JSON with its records under {path!r}" if path else "a JSON document"
    manifest = Manifest(head.name, ", ".join([description, *text.traits]), values_in(shapes))
    manifest.pieces.append(replace(piece, rows=rows))
    manifest.faults.append(faults)
    manifest.used = ("records",) if path else ()
    return manifest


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


@dataclass
class _Outline:
    """The members of an object. Those that could hold records map to their lengths.

    `arrays` are arrays of objects, and `others` are large, or made of containers. `inner` has the
    arrays of objects one level down. A `keyed` object's keys are ids or files, not names.
    """

    count: int = 0
    containers: int = 0
    keyed: bool = False
    first: str = ""
    arrays: dict[str, int] = field(default_factory=dict)
    others: dict[str, int] = field(default_factory=dict)
    inner: dict[str, dict[str, int]] = field(default_factory=dict)


def find_records(cursor: JsonCursor) -> str | None:
    """The key of a lone object's only array of objects, or None if objects are the records."""
    top = _outline(cursor, descend=True)
    if cursor.peek():
        return None
    if len(top.arrays) == 1 and not top.others and not top.keyed:
        return next(iter(top.arrays))
    places = top.arrays | top.others
    only_containers = top.containers == top.count > 0
    alike = only_containers and top.count > 1 and len(top.inner) != 1 and not top.arrays
    if places and not top.keyed and (not alike or max(places.values()) > _MANY):
        for key, arrays in top.inner.items():
            places.pop(key, None)
            places |= {f"{key}.{name}": length for name, length in arrays.items()}
        best = max(places, key=lambda path: (path.rpartition(".")[2] in _USUAL_KEYS, places[path]))
        listed = ", ".join(f"{path!r} ({length:,})" for path, length in places.items())
        raise ManifestError(
            f"{cursor.name} may have its records under {listed}. Say where, as in "
            f"{option('records', best)}."
        )
    if top.keyed or only_containers:
        raise ManifestError(
            f"{cursor.name} is one JSON object without an array of records. If each of its "
            f"members is a record, pass {option('records', '*')}. A key in place of the star "
            "reads that member's records."
        )
    return None


def _outline(cursor: JsonCursor, *, descend: bool) -> _Outline:
    found = _Outline()
    for key in cursor.members():
        opening = cursor.peek()
        found.count += 1
        found.containers += opening in "[{"
        found.first = found.first or opening
        found.keyed = found.keyed or found.count > _MANY or look(key) in ("file", "number")
        if opening == "{" and descend and not found.keyed:
            inner = _outline(cursor, descend=False)
            first, length = inner.first, inner.count
            if inner.arrays and not inner.keyed:
                found.inner[key] = inner.arrays
        else:
            first, length = cursor.skip(depth=0 if descend or opening == "[" else 1)
        if opening + first == "[{":
            if len(found.arrays) < _MOST_LISTED:
                found.arrays[key] = length
        elif (first in ("[", "{") or length > _MANY) and len(found.others) < _MOST_LISTED:
            found.others[key] = length
    return found
