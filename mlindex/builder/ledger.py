"""What an append needs to know about a source. Readers never open it.

The first release of mlindex appends by `inputs/ID.json`, and repeats only `where`, `columns` and
simple buckets. A source with any other stage has `ledgers/ID.json` instead, which that release
does not find, so it refuses to append.
"""

import base64
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import xxhash

from mlindex.builder import options as stages
from mlindex.builder.fingerprint import Digest
from mlindex.builder.options import Options
from mlindex.errors import ArgumentError, CorruptIndexError, ManifestError, NotFoundError
from mlindex.index.node import file_id
from mlindex.index.root import TRAIN, SourceMeta, inputs_path, key_list_path, ledger_path
from mlindex.inputs import Input
from mlindex.stages.buckets import stored_bucketing
from mlindex.stages.key_lists import key_lists_in, read_checked
from mlindex.stages.splits import Splitting
from mlindex.storage import Location
from mlindex.wording import option

PartitionKey: TypeAlias = tuple[str, str]  # A split, and a bucket or "".

_DAMAGED = "damaged:"  # Goes before the name of an input that was left out whole.


class Update(NamedTuple):
    """The stages of the update that `writer` made."""

    writer: str
    options: Options


@dataclass(frozen=True)
class SeenFiles:
    """The stamp of each input, by its name. Both are `hashed` where a name may be a removed key."""

    stamps: Mapping[str, str]
    hashed: bool = False

    def unseen(self, inputs: Sequence[Input]) -> list[Input]:
        """The inputs that are not in the source yet. Data in memory never is.

        One that was left out as damaged is among them once it has changed.
        """
        stamps = [self._stamp_of(one) for one in inputs]
        pairs = list(zip(inputs, stamps, strict=True))
        changed = [one.name for one, old in pairs if old is not None and self._differs(one, old)]
        if changed:
            more = f" (and {len(changed) - 1:,} more)" if len(changed) > 1 else ""
            raise ManifestError(
                f"{changed[0]}{more} has changed since it was indexed. Put new records in a new "
                f"file, or build the source again with {option('replace', True)}."
            )
        return [one for one, old in pairs if old is None and not self.is_still_damaged(one)]

    def is_still_damaged(self, one: Input) -> bool:
        stamp = self.stamps.get(self._text(f"{_DAMAGED}{one.name}"))
        return stamp is not None and stamp == self._text(one.stamp) and not self._stamp_of(one)

    def extended(self, inputs: Sequence[Input], damaged: Collection[str | None]) -> "SeenFiles":
        """With `inputs`, of which those named in `damaged` gave nothing."""
        new = {
            self._text(_DAMAGED * (one.name in damaged) + one.name): self._text(one.stamp)
            for one in inputs
            if one.name
        }
        return replace(self, stamps={**self.stamps, **new})

    def encoded(self) -> bytes:
        """The hashes of each name and stamp, 32 bytes an input."""
        pairs = (name + stamp for name, stamp in self.stamps.items())
        if not self.hashed:
            pairs = (_hash(name) + _hash(stamp) for name, stamp in self.stamps.items())
        return bytes.fromhex("".join(sorted(pairs)))

    @classmethod
    def decode(cls, data: bytes) -> "SeenFiles":
        text = data.hex()
        return cls({text[i : i + 32]: text[i + 32 : i + 64] for i in range(0, len(text), 64)}, True)

    def _differs(self, one: Input, old: str) -> bool:
        # A file whose store gave no time or ETag, as the Hub did to version 0.1, has only its size.
        return old not in (self._text(one.stamp), self._text(f"{one.size}:None"))

    def _stamp_of(self, one: Input) -> str | None:
        if one.name is None:
            return None
        stamp = self.stamps.get(self._text(one.name))
        if stamp is None and one.location is not None and one.name == one.location.identity:
            return self.stamps.get(self._text(one.location.former_identity))
        return stamp

    def _text(self, text: str) -> str:
        return _hash(text) if self.hashed else text


def _hash(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


@dataclass(frozen=True)
class Ledger:
    """How a source was made from inputs of `schema`: by the stages `options`, and then `updates`.

    `name` is the one that the build was given, which `source_by` makes several sources of.
    `splitting` is the rule of its splits, even if those came from another index. `files` is the ID
    of the file of `SeenFiles`, until `seen` has read it. `shown` is as in `Scan`.
    """

    name: str
    files: SeenFiles | bytes
    schema: pa.Schema
    options: Options
    splitting: Splitting | None
    updates: Sequence[Update]
    digests: Mapping[PartitionKey, Digest]
    shown: pa.Schema | None = None

    @classmethod
    def read(cls, index: Location, source: SourceMeta) -> "Ledger | None":
        if source.ledger is not None:
            saved = json.loads(read_checked(index / ledger_path(source.ledger), source.ledger))
            return cls(
                saved["name"],
                bytes.fromhex(saved["files"]),
                _decoded(saved["schema"]),
                stages.loaded(saved["stages"]),
                saved["splitting"] and Splitting.load(saved["splitting"]),
                [Update(one["writer"], stages.loaded(one["stages"])) for one in saved["updates"]],
                {(split, bucket): Digest(streams) for split, bucket, streams in saved["digests"]},
                _decoded(saved["shown"]) if "shown" in saved else None,
            )
        if source.inputs is None:
            return None
        saved = json.loads(read_checked(index / inputs_path(source.inputs), source.inputs))
        stored = {"where": saved["where"], "columns": saved["columns"], "bucket": source.bucket_by}
        return cls(
            source.name,
            SeenFiles(saved["files"]),
            _decoded(saved["schema"]),
            stages.loaded({name: value for name, value in stored.items() if value}),
            None,
            (),
            {(TRAIN, bucket): Digest(streams) for bucket, streams in saved["digests"].items()},
            _decoded(saved["shown"]) if "shown" in saved else None,
        )

    @classmethod
    def read_if_whole(cls, index: Location, source: SourceMeta) -> "Ledger | None":
        """For a build afresh, which is how a source with a lost or damaged ledger is mended."""
        try:
            return cls.read(index, source)
        except (CorruptIndexError, NotFoundError, ArgumentError):
            return None

    def seen(self, index: Location) -> SeenFiles:
        if isinstance(self.files, SeenFiles):
            return self.files
        return SeenFiles.decode(read_checked(index / key_list_path(self.files), self.files))

    def stored_splitting(self, schema: pa.Schema) -> Splitting | None:
        """`splitting`, for the fields of `schema`, which the source has today."""
        splitting = self.splitting
        for update in self.updates:
            splitting = splitting and splitting.renamed(update.options.get("rename", ()))
        return splitting and splitting.within(schema)

    def stored_in(self, index: Location, source: SourceMeta) -> SourceMeta:
        """Write the ledger, and return `source` with its ID."""
        schemas = {"schema": _encoded(self.schema)}
        if self.shown is not None and self.shown != self.schema:
            schemas["shown"] = _encoded(self.shown)
        if isinstance(self.files, SeenFiles) and self._fits_first_release(source):
            document: dict[str, Any] = {
                "files": self.files.stamps,
                **schemas,
                "where": list(map(str, self.options.get("where", ()))),
                "columns": self.options.get("columns"),
                "digests": {bucket: one.streams for (_, bucket), one in self.digests.items()},
            }
            name = _write(index, inputs_path, json.dumps(document).encode())
            return replace(source, inputs=name, ledger=None, key_lists=())
        files = self.files if isinstance(self.files, bytes) else store_files(index, self.files)
        document = {
            "name": self.name,
            "files": files.hex(),
            **schemas,
            "stages": stages.saved(self.options),
            "splitting": self.splitting and self.splitting.saved(),
            "updates": [{"writer": w, "stages": stages.saved(o)} for w, o in self.updates],
            "digests": [[*key, digest.streams] for key, digest in self.digests.items()],
        }
        every = [self.options, *(update.options for update in self.updates)]
        hashed = [one.hashed for options in every for one in key_lists_in(options) if one.hashed]
        lists = [bytes.fromhex(name) for one in hashed for name in one.files.values()]
        name = _write(index, ledger_path, json.dumps(document).encode())
        return replace(source, inputs=None, ledger=name, key_lists=(files, *dict.fromkeys(lists)))

    def _fits_first_release(self, source: SourceMeta) -> bool:
        simple = source.bucket_by is None or (
            "bucket" in self.options and stored_bucketing(source.bucket_by).released
        )
        plain = self.options.keys() <= {"where", "columns", "bucket"} and not self.updates
        hashed = isinstance(self.files, bytes) or self.files.hashed
        return simple and plain and self.splitting is None and not hashed


def store_files(index: Location, files: SeenFiles) -> bytes:
    return _write(index, key_list_path, files.encoded())


def _write(index: Location, path_of: Callable[[bytes], str], data: bytes) -> bytes:
    (index / path_of(file_id(data))).write(data)
    return file_id(data)


def _encoded(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _decoded(schema: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema)))
