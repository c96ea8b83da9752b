"""What an append needs to know about a source. Readers never open it."""

import base64
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from mlindex.builder.known_files import KnownFiles, StoredFiles
from mlindex.builder.replay import Update, renamed_keys
from mlindex.builder.source import part_name
from mlindex.errors import ArgumentError, CorruptIndexError, NotFoundError
from mlindex.index.fingerprint import Digest
from mlindex.index.node import file_id, read_checked
from mlindex.index.root import TRAIN, SourceMeta, inputs_path, ledger_path
from mlindex.stages.base import Overwrote, as_json
from mlindex.stages.bucket import Bucket
from mlindex.stages.holdout import Holdout, HoldoutRule
from mlindex.stages.key_lists import Exclude
from mlindex.stages.options import Operand
from mlindex.stages.pack import Pack
from mlindex.stages.pipeline import Pipeline
from mlindex.stages.shuffle import Shuffle
from mlindex.stages.source_by import SourceBy
from mlindex.stages.splits import Splits, names_along, split_of
from mlindex.stages.unique import Unique
from mlindex.storage import Location, Pool


@dataclass(frozen=True)
class Ledger:
    """How the `source` of `index` was made from inputs of `schema`: by `stages`, then `updates`.

    Attributes:
        name: The one that the build was given, which `source_by` makes several sources of.
        files: None in a blank ledger, which stands in for one that a source lacks.
        shown: As in `Scan`.
        reading: The options that the inputs were read with.
        overwrote: The build's, as in `Context`, or None if an earlier release made it.
        removals: Those taken over from the source that this one replaced or was derived from.
        digests: Each partition's, by its split and its bucket or "".
    """

    index: Location
    source: SourceMeta
    name: str
    schema: pa.Schema
    files: KnownFiles | StoredFiles | None = None
    shown: pa.Schema | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)
    stages: Pipeline = field(default_factory=Pipeline)
    overwrote: Overwrote | None = None
    removals: Sequence[Update] = ()
    updates: Sequence[Update] = ()
    digests: Mapping[tuple[str, str], Digest] = field(default_factory=dict)

    @classmethod
    def blank(cls, index: Location, source: SourceMeta) -> "Ledger":
        return cls(index, source, source.name, source.schema)

    @classmethod
    def read(cls, index: Location, source: SourceMeta) -> "Ledger":
        files: KnownFiles | StoredFiles
        if source.ledger is not None:
            saved = json.loads(read_checked(index / ledger_path(source.ledger), source.ledger))
            files = StoredFiles(saved["files"], saved.get("contents"), saved.get("roots", ()))
        elif source.inputs is not None:
            saved = json.loads(read_checked(index / inputs_path(source.inputs), source.inputs))
            files, saved = KnownFiles.of_names(saved["files"]), _from_format_1(saved, source)
        else:
            return cls.blank(index, source)
        saved = saved if "reading" in saved else _from_format_2(saved, source)
        return cls(
            index,
            source,
            saved["name"],
            _decoded(saved["schema"]),
            files,
            _decoded(saved["shown"]) if "shown" in saved else None,
            saved["reading"],
            Pipeline.load(saved["stages"]),
            saved.get("overwrote"),
            list(map(Update.load, saved["removals"])),
            list(map(Update.load, saved["updates"])),
            {(split, bucket): Digest(streams) for split, bucket, streams in saved["digests"]},
        )

    def store(self) -> SourceMeta:
        """Write the ledger, and return `source` with its ID."""
        if self.files is None:
            return self.source
        files = self.files.store(self.index) if isinstance(self.files, KnownFiles) else self.files
        document = {
            "name": self.name,
            **files._asdict(),
            "schema": _encoded(self.schema),
            "reading": self.reading,
            "stages": self.stages,
            "overwrote": self.overwrote,
            "removals": self.removals,
            "updates": self.updates,
            "digests": [[*key, digest.streams] for key, digest in self.digests.items()],
        }
        if self.shown is not None and self.shown != self.schema:
            document["shown"] = _encoded(self.shown)
        data = as_json(document).encode()
        (self.index / ledger_path(file_id(data))).write(data)
        names = dict.fromkeys(filter(None, [files.files, files.contents, *self.key_files()]))
        key_lists = tuple(map(bytes.fromhex, names))
        return replace(self.source, inputs=None, ledger=file_id(data), key_lists=key_lists)

    @property
    def is_blank(self) -> bool:
        return self.files is None

    @property
    def part(self) -> str:
        """The value of `source_by` that the source has the records of, or ""."""
        prefix = part_name(self.name, "")
        return self.source.name.removeprefix(prefix) if self.stages.get(SourceBy) else ""

    def known_files(self) -> KnownFiles:
        if isinstance(self.files, StoredFiles):
            return KnownFiles.read(self.index, self.files)
        return self.files or KnownFiles()

    def key_files(self) -> Iterator[str]:
        for stages in (self.stages, *(one.stages for one in (*self.removals, *self.updates))):
            yield from stages.key_files()

    def today(self, operand: Operand | None) -> Operand | None:
        """What the build's `operand` is called now, if the source still has it."""
        for update in self.updates:
            operand = operand and operand.renamed(update.stages.new_names)
        return operand if operand and operand.is_in(self.source.schema) else None

    def holdout_rules(self) -> list[HoldoutRule]:
        return [replace(rule, key=self.today(rule.key)) for rule in self.stages[Holdout].rules]

    def unique(self) -> Unique | None:
        """The latest `unique`, by its field's present name, if that still has those values."""
        schema = self.source.schema
        found = None if self.stages.get(Pack) else self.stages.get(Unique)  # Packs have no keys.
        for update in self.updates:
            found = found and found.carried(update.stages.new_names, update.overwrote or {}, schema)
            found = update.stages.get(Unique) or found
        return found if found and found.operand.is_in(schema) else None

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


def read_ledgers(index: Location, sources: Sequence[SourceMeta], *, needed: bool) -> list[Ledger]:
    """Unless they are `needed`, a lost or damaged one is blank, so that a build can mend it."""

    def read(source: SourceMeta) -> Ledger:
        try:
            return Ledger.read(index, source)
        except (CorruptIndexError, NotFoundError, ArgumentError):
            if needed:
                raise
            return Ledger.blank(index, source)

    with Pool(16) as pool:
        return list(pool.map(read, sources))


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
    stages |= json.loads(as_json(Pipeline.of([splits, Shuffle(source.shuffle, seed)])))
    if source.bucket_by:
        stages[Bucket.name] = source.bucket_by
    return {**saved, "stages": stages, "reading": {"earlier_rules": True}, "removals": []}


def _encoded(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _decoded(schema: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema)))
