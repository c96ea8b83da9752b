"""What a user can say about how to read a source. Whatever is left unsaid is detected."""

import codecs
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mlindex.errors import ArgumentError, unknown
from mlindex.storage import StorageOptions

QUOTINGS = ("csv", "none")
TYPES = ("int", "float", "str", "bool", "json")

_DELIMITER_ALIASES = {"\\t": "\t", "tab": "\t", "space": " "}


class InputFlag(NamedTuple):
    """How a command line gives an option. One without a `metavar` or `choices` is a switch.

    `negation` is the help of its --no- form, if it has one.
    """

    help: str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None
    type: Callable[[str], object] = str
    negation: str | None = None


def _flag(help: str, metavar: str | None = None, *, default: Any = None, **more: Any) -> Any:
    return field(default=default, metadata={"flag": InputFlag(help, metavar, **more)})


@dataclass(frozen=True)
class InputOptions:
    """How to read one source's inputs. None means "detect"; docs/manifests.md has the rules.

    `fields`, `media` and `types` may also be given as on the command line: "a,b" and
    "a=int,b=str". `storage_options` are for `copy_media`. `earlier_rules` is not for users: it
    says that an append's source was built before format 3, and groups media files as then.
    """

    format: str | None = _flag("one of {formats}", "FORMAT")
    fields: Sequence[str] | None = _flag("the names of a delimited file's columns", "A,B")
    delimiter: str | None = _flag("any text, or tab, space or none", "D")
    header: bool | None = _flag(
        "the first row names the columns", negation="the first row is a record"
    )
    encoding: str | None = _flag("the text's encoding, such as cp1252", "E")
    quoting: str | None = _flag("whether quotes are CSV's, or text", choices=QUOTINGS)
    ragged: bool = _flag("fill short rows; a long row's last field takes the rest", default=False)
    types: Mapping[str, str] | None = _flag(
        f"fields' types, among {', '.join(TYPES)}", "A=int,B=str"
    )
    records: str | None = _flag("the key of a JSON object's array of records", "KEY")
    eos: int | None = _flag("in a flat file of tokens, the id that ends a document", "ID", type=int)
    probe: bool = _flag("add media's width, height, frames and duration", default=False)
    media: Sequence[str] | None = _flag(
        "the fields that hold media, or the extensions of the files that are media", "A,B"
    )
    copy_media: str | os.PathLike[str] | None = _flag(  # noqa: RUF009
        "copy the media into plain tars in this folder", "URL"
    )
    dotted_names: bool | None = _flag(
        "files such as a.0.jpg and a.1.jpg are two records", negation="they are parts of one record"
    )
    on_error: str = _flag(
        "stop at a bad row, or list it and go on", choices=("fail", "skip"), default="fail"
    )
    earlier_rules: bool = False
    storage_options: StorageOptions | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("format", "delimiter", "encoding", "quoting", "records"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ArgumentError(f"{name} must be text, not {value!r}.")
        for name in ("header", "probe", "dotted_names", "ragged"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise ArgumentError(f"{name} must be True or False, not {value!r}.")
        if not isinstance(self.copy_media, str | os.PathLike | None) or self.copy_media == "":
            raise ArgumentError(f"copy_media must be a path or URL, not {self.copy_media!r}.")
        if self.eos is not None and (not np.issubdtype(type(self.eos), np.integer) or self.eos < 0):
            raise ArgumentError(f"eos must be a token's id, not {self.eos!r}.")
        if self.quoting not in (None, *QUOTINGS):
            raise unknown("quoting", self.quoting, QUOTINGS)
        if self.on_error not in ("fail", "skip"):
            raise unknown("on_error", self.on_error, ("fail", "skip"))
        checks: dict[str, Callable[[Any], object]] = {
            "format": str.lower,
            "eos": int,
            "fields": _fields,
            "media": lambda names: _fields(names, "media"),
            "delimiter": _delimiter,
            "encoding": _encoding,
            "types": _types,
        }
        for name, check in checks.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(value))


def _fields(fields: object, option: str = "fields") -> tuple[str, ...]:
    names = [name.strip() for name in fields.split(",")] if isinstance(fields, str) else fields
    if not isinstance(names, Sequence) or not names:
        raise ArgumentError(f"{option} must be a list of names, not {fields!r}.")
    for name in names:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"Every field needs a name, but {option} is {fields!r}.")
        if names.count(name) > 1:
            raise ArgumentError(f"{option} names {name!r} twice.")
    return tuple(names)


def _delimiter(text: str) -> str:
    if not text or set(text) & set('"\r\n'):
        raise ArgumentError(
            f"The delimiter cannot be {text!r}: it must not be empty, or hold a quote or a line "
            "break. Use 'none' for a file of one column."
        )
    return _DELIMITER_ALIASES.get(text, text)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ArgumentError(
            f"Unknown encoding {name!r}. Use one of Python's names, such as utf-8, utf-16, "
            "cp1252, latin-1, shift_jis or gb18030."
        ) from None


def _types(types: object) -> dict[str, str]:
    if isinstance(types, str):
        pairs = (pair.rpartition("=") for pair in types.split(","))
        given = {name.strip(): kind.strip() for name, _, kind in pairs}
    elif isinstance(types, Mapping):
        given = {name: str(getattr(kind, "__name__", kind)) for name, kind in types.items()}
    else:
        given = {"": ""}
    for name, kind in given.items():
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"types must map fields to types, as in a=int,b=str: {types!r}.")
        if kind not in TYPES:
            raise unknown("type", kind, TYPES)
    return given
