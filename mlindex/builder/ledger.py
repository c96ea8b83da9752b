"""What an append needs to know about a source. Readers never open it."""

import base64
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import pyarrow as pa

from mlindex.builder.known_files import KnownFiles
from mlindex.builder.replay import Update, renamed_keys
from mlindex.builder.source import part_name
from mlindex.errors import ArgumentError, CorruptIndexError, NotFoundError
from mlindex.index.fingerprint import Digest
from mlindex.index.node import file_id, read_checked
from mlindex.index.root import TRAIN, SourceMeta, inputs_path, key_list_path, ledger_path
from mlindex.stages.base import Overwrote
from mlindex.stages.bucket import Bucket
from mlindex.stages.holdout import Holdout, HoldoutRule
from mlindex.stages.key_lists import Exclude
from mlindex.stages.options import Operand
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.source_by import SourceBy
from mlindex.stages.splits import Splits, names_along, split_of
from mlindex.stages.unique import Unique
from mlindex.storage import Location

PartitionKey: TypeAlias = tuple[str, str]  # A split, and a bucket or "".


@dataclass(frozen=True)
class StoredFiles:
    """The IDs of the files in INDEX/keys/ that hold `KnownFiles`, which are read only if needed."""

    stamps: bytes
    contents: bytes | None
    roots: tuple[str, ...]

    @classmethod
    def of(cls, index: Location, files: KnownFiles) -> "StoredFiles":
        stamps, contents = (_write(index, key_list_path, data) for data in files.encoded())
        return cls(stamps, contents, files.roots)

    def read(self, index: Location) -> KnownFiles:
        def content(name: bytes) -> bytes:
            return read_checked(index / key_list_path(name), name)

        return KnownFiles.decode(
            content(self.stamps), self.contents and content(self.contents), self.roots
        )


@dataclass(frozen=True)
class Ledger:
    """How a source was made from inputs of `schema`: by `stages`, and then `updates`.

    `name` is the one that the build was given, which `source_by` makes several sources of.
    `reading` are the options that its inputs were read with, and `shown` is as in `Scan`.
    `removals` were taken over from the source that this one replaced or was derived from.
    `overwrote` is the build's, as in `Context`, or None if an earlier release made it.
    """

    name: str
    files: KnownFiles | StoredFiles
    schema: pa.Schema
    shown: pa.Schema | None
    reading: Mapping[str, Any]
    stages: Pipeline
    overwrote: Overwrote | None
    removals: Sequence[Update] = ()
    updates: Sequence[Update] = ()
    digests: Mapping[PartitionKey, Digest] = field(default_factory=dict)

    @classmethod
    def read(cls, index: Location, source: SourceMeta) -> "Ledger | None":
        files: KnownFiles | StoredFiles
        if source.ledger is not None:
            saved = json.loads(read_checked(index / ledger_path(source.ledger), source.ledger))
            contents = bytes.fromhex(saved["contents"]) if saved.get("contents") else None
            files = StoredFiles(
                bytes.fromhex(saved["files"]), contents, tuple(saved.get("roots", ()))
            )
        elif source.inputs is not None:
            saved = json.loads(read_checked(index / inputs_path(source.inputs), source.inputs))
            files, saved = KnownFiles.of_names(saved["files"]), _from_format_1(saved, source)
        else:
            return None
        saved = saved if "reading" in saved else _from_format_2(saved, source)
        return cls(
            saved["name"],
            files,
            _decoded(saved["schema"]),
            _decoded(saved["shown"]) if "shown" in saved else None,
            saved["reading"],
            Pipeline.load(saved["stages"]),
            saved.get("overwrote"),
            list(map(Update.load, saved["removals"])),
            list(map(Update.load, saved["updates"])),
            {(split, bucket): Digest(streams) for split, bucket, streams in saved["digests"]},
        )

    @classmethod
    def blank(cls, source: SourceMeta) -> "Ledger":
        """In place of one that a source lacks."""
        return cls(source.name, KnownFiles(), source.schema, None, {}, Pipeline(), None)

    @classmethod
    def read_if_whole(cls, index: Location, source: SourceMeta) -> "Ledger | None":
        """For a build afresh, which is how a source with a lost or damaged ledger is mended."""
        try:
            return cls.read(index, source)
        except (CorruptIndexError, NotFoundError, ArgumentError):
            return None

    def known_files(self, index: Location) -> KnownFiles:
        return self.files if isinstance(self.files, KnownFiles) else self.files.read(index)

    def today(self, operand: Operand | None, schema: pa.Schema) -> Operand | None:
        """What the build's `operand` is called in the source's `schema`, if that still has it."""
        for update in self.updates:
            operand = operand and operand.renamed(update.stages.new_names)
        return operand if operand and operand.top_field(schema) in schema.names else None

    def holdout_rules(self, schema: pa.Schema) -> list[HoldoutRule]:
        holdout = self.stages.get(Holdout)
        rules = holdout.rules or () if holdout else ()
        return [replace(rule, key=self.today(rule.key, schema)) for rule in rules]

    def unique(self, schema: pa.Schema) -> Unique | None:
        """The latest `unique`, by its field's name in `schema`, if that still has those values."""
        found = self.stages.get(Unique)
        for update in self.updates:
            found = found and found.carried(update.stages.new_names, update.overwrote or {}, schema)
            found = update.stages.get(Unique) or found
        return found if found and found.operand.top_field(schema) in schema.names else None

    def all_removals(self, *, as_built: bool) -> list[Update]:
        """All that was taken out on purpose, with the fields' names `as_built`, or as of today."""
        exclude, overwrote = self.stages.get(Exclude), self.overwrote
        found, built_names = list(self.removals), dict[str, str]()
        if exclude:
            found.append(Update("", Pipeline.of([exclude]), overwrote=overwrote))
        for update in self.updates:
            new_names = update.stages.new_names
            if overwrote is not None:
                overwrote = renamed_keys(overwrote, new_names)
                for name, stages in (update.overwrote or {}).items():
                    overwrote[name] = [*overwrote.get(name, ()), *stages]
            filters = update.stages.only(lambda stage: stage.removes)
            own = replace(update, stages=filters, overwrote=overwrote)
            if as_built:
                built_names |= {new: built_names.get(old, old) for old, new in new_names.items()}
                own = own.renamed(built_names)
            elif new_names:
                found = [one.renamed(new_names) for one in found]
            found += [own] if own.stages else []
        return found

    def part_of(self, source: SourceMeta) -> str:
        """The value of `source_by` that `source` has the records of, or ""."""
        prefix = part_name(self.name, "")
        return source.name.removeprefix(prefix) if self.stages.get(SourceBy) else ""

    def stored_in(self, index: Location, source: SourceMeta) -> SourceMeta:
        """Write the ledger, and return `source` with its ID."""
        files = (
            self.files if isinstance(self.files, StoredFiles) else StoredFiles.of(index, self.files)
        )
        document = {
            "name": self.name,
            "files": files.stamps.hex(),
            "contents": files.contents and files.contents.hex(),
            "roots": files.roots,
            "schema": _encoded(self.schema),
            "reading": self.reading,
            "stages": self.stages.saved(),
            "overwrote": self.overwrote,
            "removals": [one.saved() for one in self.removals],
            "updates": [one.saved() for one in self.updates],
            "digests": [[*key, digest.streams] for key, digest in self.digests.items()],
        }
        if self.shown is not None and self.shown != self.schema:
            document["shown"] = _encoded(self.shown)
        every = [self.stages, *(one.stages for one in (*self.removals, *self.updates))]
        lists = (bytes.fromhex(name) for stages in every for name in stages.key_files())
        key_lists = tuple(dict.fromkeys(filter(None, [files.stamps, files.contents, *lists])))
        name = _write(index, ledger_path, json.dumps(document).encode())
        return replace(source, inputs=None, ledger=name, key_lists=key_lists)


def _from_format_1(saved: Mapping[str, Any], source: SourceMeta) -> dict[str, Any]:
    return {
        **saved,
        "name": source.name,
        "stages": {name: saved[name] for name in ("where", "columns") if saved[name]},
        "splitting": None,
        "paths": saved["files"],
        "updates": [],
        "digests": [(TRAIN, bucket, streams) for bucket, streams in saved["digests"].items()],
    }


def _from_format_2(saved: Mapping[str, Any], source: SourceMeta) -> dict[str, Any]:
    """With the stages that such a source goes on by, which are not the defaults of a new one."""
    stages, splitting = dict(saved["stages"]), saved["splitting"]
    shares, key, _ = (stages.pop(name, None) for name in ("holdout", "holdout_key", "split_field"))
    # Held-out names in the paths that it was built from were pooled, and stay so.
    paths = [*saved.get("paths", ()), *"".join(source.recipe[:1]).split()]
    names = {name for path in paths for name in names_along(path) if split_of(name) != TRAIN}
    splits = Splits(found="unknown", common=tuple(sorted(names)))
    if splitting and splitting["shares"]:
        stages[Holdout.name] = {"shares": shares, "key": key, "rules": [splitting]}
    elif splitting:
        named_by = splitting["field"] and Operand.parse(splitting["field"])
        splits = Splits(named_by, choice=True if named_by else None, found="splits")
    seeds = (re.fullmatch(r"--shuffle --seed (-?\d+)", line) for line in source.recipe)
    seed = next((int(found[1]) for found in seeds if found), None)
    stages |= Pipeline.of([splits, Shuffle(source.shuffle, seed)]).saved()
    if source.bucket_by:
        stages[Bucket.name] = source.bucket_by
    return {**saved, "stages": stages, "reading": {"earlier_rules": True}, "removals": []}


def _write(index: Location, path_of: Callable[[bytes], str], data: bytes) -> bytes:
    (index / path_of(file_id(data))).write(data)
    return file_id(data)


def _encoded(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _decoded(schema: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema)))
