"""The members of a root's JSON objects: their types, and those that this version does not know."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

from mlindex.index.node import Node

T = TypeVar("T")

Unknown: TypeAlias = tuple[tuple[str, Any], ...]

_ID_BYTES = 16


class Members:
    """Takes the members of a JSON object one by one. What is not taken is `unknown`.

    A missing or malformed member raises KeyError, TypeError or ValueError.
    """

    def __init__(self, item: Any) -> None:
        self._left = dict(typed("an entry", item, dict))

    def take(self, key: str, kind: type[T]) -> T:
        return typed(key, self._left.pop(key), kind)

    def take_nullable(self, key: str, kind: type[T]) -> T | None:
        value = self._left.pop(key)
        return None if value is None else typed(key, value, kind)

    def take_optional(self, key: str, kind: type[T]) -> T | None:
        """A member that a writer may leave out."""
        return self.take_nullable(key, kind) if key in self._left else None

    def take_texts(self, key: str) -> tuple[str, ...]:
        return tuple(typed(key, text, str) for text in self.take_optional(key, list) or ())

    def take_id(self, key: str) -> bytes | None:
        text = self.take_optional(key, str)
        return None if text is None else decode_id(text)

    def unknown(self) -> Unknown:
        return tuple(self._left.items())


def typed(name: str, value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"{name} is not of type {kind.__name__}")
    return value


def check_distinct(names: Sequence[Hashable], kind: str) -> None:
    if len(set(names)) != len(names):
        raise ValueError(f"two {kind} have one name")


def if_set(**members: Any) -> dict[str, Any]:
    """Those of the optional `members` that are not empty."""
    return {key: value for key, value in members.items() if value}


def decode_id(text: str) -> bytes:
    name = bytes.fromhex(text)
    if len(name) != _ID_BYTES:
        raise ValueError(f"an ID has {len(name)} bytes")
    return name


def encode_node(node: Node) -> dict[str, Any]:
    return {**node._asdict(), "file": node.file.hex(), "checksum": f"{node.checksum:016x}"}


def decode_node(item: Any) -> Node:
    members = Members(item)
    return Node(
        file=decode_id(members.take("file", str)),
        checksum=int(members.take("checksum", str), 16),
        **{key: members.take(key, int) for key in ("rows", "offset", "length", "height")},
    ).checked()
