"""INDEX/inputs/ID.json: what an append needs to know about a source. Readers never open it."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from mlindex.builder.fingerprint import Digest
from mlindex.builder.shaping.buckets import parse_bucketing
from mlindex.builder.shaping.pipeline import Shaping
from mlindex.builder.shaping.where import Condition
from mlindex.errors import ArgumentError, CorruptIndexError, ManifestError
from mlindex.index.node import file_id
from mlindex.index.root import SourceMeta, inputs_path
from mlindex.manifests import Input
from mlindex.storage import Location


@dataclass(frozen=True)
class Ledger:
    """`files` maps inputs to their stamps, and `digests` buckets ("" for none) to their digests.

    `schema` is that of the inputs, before any columns were left out.
    """

    files: Mapping[str, str]
    schema: pa.Schema
    shaping: Shaping
    digests: Mapping[str, Digest]

    @classmethod
    def read(cls, index: Location, source: SourceMeta) -> "Ledger":
        if source.inputs is None:
            raise ArgumentError("It has no list of its inputs, so it cannot be appended to.")

        def parse(data: bytes) -> Ledger:
            if file_id(data) != source.inputs:
                raise CorruptIndexError("it fails its checksum.")
            saved = json.loads(data)
            shaping = Shaping(
                tuple(map(Condition.parse, saved["where"])),
                saved["columns"] and tuple(saved["columns"]),
                parse_bucketing(source.bucket_by) if source.bucket_by else None,
            )
            return cls(
                saved["files"],
                pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved["schema"]))),
                shaping,
                {bucket: Digest(streams) for bucket, streams in saved["digests"].items()},
            )

        return (index / inputs_path(source.inputs)).read_as(parse)

    def write(self, index: Location) -> bytes:
        """Store the ledger, and return its ID."""
        document = {
            "files": self.files,
            "schema": base64.b64encode(self.schema.serialize()).decode(),
            "where": list(map(str, self.shaping.where)),
            "columns": self.shaping.columns,
            "digests": {bucket: digest.streams for bucket, digest in self.digests.items()},
        }
        data = json.dumps(document).encode()
        (index / inputs_path(file_id(data))).write(data)
        return file_id(data)

    def unseen(self, inputs: Sequence[Input]) -> list[Input]:
        """The inputs that are not in the source yet. Data in memory never is."""
        changed = [
            one.name
            for one in inputs
            if one.name and self.files.get(one.name, one.stamp) != one.stamp
        ]
        if changed:
            more = f" (and {len(changed) - 1:,} more)" if len(changed) > 1 else ""
            raise ManifestError(
                f"{changed[0]}{more} has changed since it was indexed. Put new records in a new "
                "file, or build again with --overwrite."
            )
        return [one for one in inputs if one.name not in self.files]

    def continued(self, given: Shaping) -> Shaping:
        """The source's own shaping, which `given` may repeat or leave out, but not change."""
        old = self.shaping
        for flag, was, now in (
            ("where", sorted(map(str, old.where)), sorted(map(str, given.where))),
            ("columns", old.columns, given.columns),
            ("bucket", str(old.bucket or ""), str(given.bucket or "")),
        ):
            if now and now != was:
                raise ArgumentError(
                    f"It was built with {_flag(flag, was)}, but this append has {_flag(flag, now)}."
                    " Leave the flag out, add a new source, or build again with --overwrite."
                )
        return replace(old, seed=given.seed)


def _flag(name: str, value: Sequence[str] | None) -> str:
    if not value:
        return f"no --{name}"
    return f"--{name} `{value if isinstance(value, str) else ', '.join(value)}`"
