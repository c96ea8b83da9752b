"""The inputs that stages read beside a source's own: a join's table, or a list of keys."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from mlindex.engine.records import Records, concatenated
from mlindex.engine.work import Work
from mlindex.errors import ArgumentError
from mlindex.inputs import INPUT_FLAGS, Input, InputOptions, find_inputs, scan
from mlindex.stages.stored import StoredSource, stored_sources
from mlindex.stages.values import quoted, shared_start
from mlindex.storage import Location, StorageOptions
from mlindex.storage.credentials import redact
from mlindex.wording import counted, option

_MOST_NAMED = 3


class Inputs:
    """Inputs with options, as they were given. `Source` is the public kind."""

    def __init__(self, inputs: Any, options: Mapping[str, Any]) -> None:
        self.inputs = inputs
        self.options = {name: value for name, value in options.items() if value is not None}


def reading_options(given: Mapping[str, Any]) -> InputOptions:
    names = (one.name for one in dataclasses.fields(InputOptions))
    return InputOptions(**{name: given[name] for name in names if name in given})


def given_reading(options: Mapping[str, Any]) -> dict[str, Any]:
    """The reading options among `options`, checked, as plain JSON without credentials."""
    checked = reading_options(options)
    values = {name: getattr(checked, name) for name in INPUT_FLAGS if name in options}
    return {
        name: redact(os.fspath(value)) if name == "copy_media" else value
        for name, value in values.items()
    }


def reading_flags(options: Mapping[str, Any]) -> list[str]:
    """The reading options among `options`, as they are written on a command line."""
    lines = []
    for name, value in given_reading(options).items():
        flag = name.replace("_", "-")
        if value == getattr(InputOptions, name):
            continue
        if isinstance(value, bool):
            lines.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            items = [f"{a}={b}" for a, b in value.items()] if isinstance(value, dict) else value
            text = ",".join(items) if isinstance(items, list | tuple) else str(items)
            lines.append(f"--{flag} {quoted(text)}")
    return lines


def described(inputs: Any) -> str:
    """Where `inputs` are, without credentials. Many files are not named, as they may be records."""
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    if not given or not all(isinstance(one, str | os.PathLike) for one in given):
        return "(data in memory)"
    names = [str(Location.of(one)) if "://" in str(one) else os.fspath(one) for one in given]
    if len(names) <= _MOST_NAMED:
        return " ".join(names)
    folders = [f"{one}/" for one in shared_start(name.split("/")[:-1] for name in names)]
    return f"{''.join(folders)}... ({len(names):,} inputs)"


@dataclass(frozen=True, eq=False)
class SideInput:
    """Any input of a build, with options for reading it. `flag` is the option that gave it."""

    flag: str
    inputs: Any = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)

    @classmethod
    def of(cls, flag: str, given: Any, more: Sequence[str] = ()) -> "SideInput":
        """From inputs, or from a `Source` with reading options and perhaps `more`."""
        if not isinstance(given, Inputs):
            return cls(flag, given, {})
        allowed = {*INPUT_FLAGS, "storage_options", "select", *more} - {"copy_media"}
        for name in given.options.keys() - allowed:
            raise ArgumentError(
                f"The input of {option(flag)} cannot have {option(name)}. Build an index of it "
                "first, and give that."
            )
        return cls(flag, given.inputs, given.options)

    def __str__(self) -> str:
        return described(self.inputs)

    def locations(self, storage_options: StorageOptions | None) -> list[Location]:
        given = self.inputs if isinstance(self.inputs, list | tuple) else [self.inputs]
        options = self.options.get("storage_options", storage_options)
        return [Location.of(one, options) for one in given if isinstance(one, str | os.PathLike)]

    def found(self, storage_options: StorageOptions | None, work: Work) -> "FoundInput":
        """Look for the files. All sources share them, as an iterator can be read only once."""
        return work.once(self, partial(self._find, storage_options))

    def _find(self, storage_options: StorageOptions | None) -> "FoundInput":
        options = {"storage_options": storage_options, **self.options}
        select = options.get("select", ())
        select = [select] if isinstance(select, str) else select
        stored = stored_sources(self.inputs, select, options["storage_options"])
        if stored is not None:
            return FoundInput(self, options, [one.input for one in stored], stored)
        found = find_inputs(self.inputs, options["storage_options"], reading_options(options))
        return FoundInput(self, options, found, None)


@dataclass(frozen=True, eq=False)
class FoundInput:
    given: SideInput
    options: Mapping[str, Any] = field(repr=False)
    inputs: Sequence[Input]
    stored: Sequence[StoredSource] | None

    @cached_property
    def is_files(self) -> bool:
        """Whether these are manifests, which can be read again in another way."""
        return self.stored is None and all(one.location and not one.media for one in self.inputs)

    def read(self, work: Work, **defaults: Any) -> Records:
        """Make the first pass. The user's own reading options win over `defaults`."""
        options = reading_options({**defaults, **self.options})
        return work.once((self.given, repr(options)), partial(self._read, options, work))

    def _read(self, options: InputOptions, work: Work) -> Records:
        if self.stored is not None:
            return concatenated([(str(one), one.records()) for one in self.stored])
        size = sum(one.size for one in self.inputs)
        title = f"{option(self.given.flag)} {self.given}"
        rejects = work.rejects(f"{self.given.flag}-{str(self.given)[-40:]}")
        with work.report.bar(f"Reading {self.given}", size, "B") as progress:
            found = scan(
                self.inputs,
                options,
                run=work.reader(size),
                scratch=work.subfolder(),
                rejects=rejects,
                progress=progress,
            )
        if found.rejected:
            work.report.warn(f"{title}: {counted(found.rejected, 'bad row')}, listed in {rejects}.")
        for warning in found.warnings:
            work.report.warn(f"{title}: {warning}.")
        return Records.of(found.schema, [piece for piece in found.pieces if piece.rows])

    def with_text(self, records: Records, name: str, work: Work, **defaults: Any) -> Records:
        """`records`, read again if the text of the key `name` was lost, as 1.10 became 1.1."""
        if not self.is_files or name not in records.schema.names:
            return records
        kind = records.schema.field(name).type
        if not (pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            return records
        types = {name: "str", **(reading_options(self.options).types or {})}
        return replace(self, options={**self.options, "types": types}).read(work, **defaults)
