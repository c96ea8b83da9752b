"""SCEPTER's config keys that act on records, and the layouts that its datasets take."""

import copy
import dataclasses
import itertools
import json
import operator
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from mlindex.errors import ArgumentError, unknown
from mlindex.index.records import BUCKET, SOURCE, Record
from mlindex.inputs import InputOptions
from mlindex.scepter.lists import DATA_KEY, size_pair, under

DEFAULT_IMAGE_SIZE = 512

# Our dicts, or what SCEPTER's single-source or multi-source sampler yields.
Form: TypeAlias = Literal["dict", "single", "multi"]

_PROMPTS = ("prompt", "caption", "text")  # The names under which its datasets find a prompt.


@dataclass(frozen=True)
class ScepterOptions:
    """SCEPTER's arguments. docs/reference.md says what each does."""

    fields: Sequence[str] | None = None
    delimiter: str | None = None
    image_size: int | Sequence[int] | None = None
    path_prefix: str = ""
    prompt_prefix: str = ""
    oss_prefix: str = ""
    sub_resolution_map: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    kargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ScepterOptions":
        """Pick these arguments out of `given`, and check them."""
        known = [field.name for field in dataclasses.fields(cls)]
        values = {name: given[name] for name in known if given.get(name) is not None}
        reading = InputOptions(fields=values.get("fields"), delimiter=values.get("delimiter"))
        values |= {"fields": reading.fields, "delimiter": reading.delimiter}
        if isinstance(values.get("path_prefix"), os.PathLike):
            values["path_prefix"] = os.fspath(values["path_prefix"])
        for name in ("path_prefix", "prompt_prefix", "oss_prefix"):
            if not isinstance(values.get(name, ""), str):
                raise ArgumentError(f"{name} must be text, not {values[name]!r}.")
        for name in ("sub_resolution_map", "kargs"):
            values[name] = _lowered(name, values.get(name, {}))
        sizes = values["sub_resolution_map"]
        sizes.update({k: _size(f"sub_resolution_map[{k!r}]", size) for k, size in sizes.items()})
        if "image_size" in values:
            values["image_size"] = _size("image_size", values["image_size"])
        return cls(**values)

    @property
    def change_records(self) -> list[str]:
        """The names of those given that add to records or alter them."""
        return [k for k, value in vars(self).items() if value and k not in ("fields", "delimiter")]


class Finisher:
    """Applies `options` to batches of dicts, and puts the records into `form`.

    `fields` are each source's stored fields. Records must have `__source__`, which they lose unless
    `with_source`. `path_field` takes the path prefix, and by default is each source's first.
    """

    def __init__(
        self,
        options: ScepterOptions,
        form: Form,
        fields: Mapping[str, Sequence[str]],
        *,
        with_source: bool,
        path_field: str | None = None,
    ) -> None:
        self._options, self._form, self._with_source = options, form, with_source
        self._stored, self._path_field = fields, path_field
        self._image_size = options.image_size
        if form != "dict":
            self._image_size = options.image_size or size_pair(DEFAULT_IMAGE_SIZE)
        kargs = {name: value for name, value in options.kargs.items() if value not in (None, [])}
        own = {s: _lowered(f"kargs[{s!r}]", kargs[s.lower()]) for s in fields if s.lower() in kargs}
        names = {source.lower() for source in own}
        shared = {
            name: _lowered(name, value) if isinstance(value, Mapping) else value
            for name, value in kargs.items()
            if name not in names
        }
        self._extras = {source: shared | own.get(source, {}) for source in fields}

    def check(self, source: str, attributes: Mapping[str, Any]) -> None:
        """Refuse options that do not fit the records of `source` that have `attributes`."""
        options, known = self._options, [*self._stored[source], *attributes]
        for name in options.fields or ():
            if name not in known:
                raise unknown(f"field of source {source!r}:", name, known)
        prompts = set(_PROMPTS).intersection(options.fields or known)
        if options.prompt_prefix and self._form == "dict" and not prompts:
            raise ArgumentError(
                f"prompt_prefix needs a field called prompt, caption or text, and source "
                f"{source!r} has none. Name another field in `prefixes`."
            )
        kind, sizes = attributes.get("image_type"), options.sub_resolution_map
        unsized = kind is not None and not (attributes.get("image_size") or options.image_size)
        if unsized and (sizes or self._form != "dict") and str(kind).lower() not in sizes:
            raise ArgumentError(
                f"Source {source!r} has no image_size, and sub_resolution_map has none for its "
                f"image_type {kind!r}."
            )

    def __call__(self, records: list[Record]) -> list[Any]:
        groups = itertools.groupby(records, operator.itemgetter(SOURCE))
        return [made for source, some in groups for made in self._finished(source, list(some))]

    def _finished(self, source: str, records: list[Record]) -> list[Any]:
        """`records` are of one source and one bucket, so they have the same keys."""
        options, stored, first = self._options, self._stored[source], records[0]
        names = self._names(stored, first)
        sizes = [record.get("image_size") or self._default_size(record) for record in records]
        records = [{name: record[name] for name in names} for record in records]

        def change(name: str | None, function: Callable[[Any], Any]) -> None:
            if name is not None and name in names:
                for record in records:
                    record[name] = function(record[name])

        if self._form != "dict":
            for name in stored:
                change(name, as_text)
        elif options.prompt_prefix:
            prompt = next((name for name in _PROMPTS if name in names), None)
            change(prompt, lambda text: options.prompt_prefix + as_text(text))
        if (options.path_prefix or options.oss_prefix) and self._form != "multi":
            change(self._path_field or (options.fields or stored)[0], self._joined)
        for record, size in zip(records, sizes, strict=True):
            if self._extras[source]:
                record.update(copy.deepcopy(self._extras[source]))
            if size is not None:
                record["image_size"] = size.copy() if isinstance(size, list) else size

        if self._form == "single":
            names = [*records[0], "prompt_prefix"]
            return [[*record.values(), options.prompt_prefix, names.copy()] for record in records]
        if self._form == "multi":
            key = "/".join(filter(None, (source, first.get(BUCKET))))
            added = {} if DATA_KEY in names else {DATA_KEY: key}
            added["prefix"] = under(options.oss_prefix, options.path_prefix)
            added |= {"prompt_prefix": options.prompt_prefix} if options.prompt_prefix else {}
            return [record | added for record in records]
        return records

    def _names(self, stored: Sequence[str], record: Record) -> list[str]:
        """The keys to keep of `record`, in order."""
        fields = self._options.fields or [name for name in record if name in stored]
        others = [name for name in record if name not in stored or name == DATA_KEY]
        dropped = set() if self._with_source else {SOURCE}
        if self._form != "dict":
            dropped |= {BUCKET, "image_type"}.difference(fields) | {"image_size"}
        return [n for n in dict.fromkeys([*fields, *others]) if n in record and n not in dropped]

    def _default_size(self, record: Record) -> Any:
        sizes = self._options.sub_resolution_map
        return (sizes and sizes.get(str(record.get("image_type")).lower())) or self._image_size

    def _joined(self, path: Any) -> str | None:
        if path is None:
            return None
        joined = posixpath.join(self._options.path_prefix, as_text(path))
        return under(self._options.oss_prefix, joined)


def as_text(value: Any) -> str:
    """A value as a plain list would hold it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _lowered(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a mapping, not {value!r}.")
    return {str(key).lower(): item for key, item in value.items()}


def _size(name: str, value: Any) -> list[int]:
    if (size := size_pair(value)) is None:
        raise ArgumentError(f"{name} must be a side or [height, width] in pixels, not {value!r}.")
    return size
