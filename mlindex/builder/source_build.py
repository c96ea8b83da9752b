"""One source's way through a build: from its inputs to its entry in the root."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote

from mlindex.builder.commit import Transaction
from mlindex.builder.fingerprint import Digest
from mlindex.builder.ledger import Ledger
from mlindex.builder.partitions import Partition
from mlindex.builder.report import Report
from mlindex.builder.shaping.buckets import NULL_BUCKET
from mlindex.builder.source import Settings
from mlindex.builder.spills import reshape
from mlindex.builder.tasks import Journal
from mlindex.errors import ArgumentError, ManifestError
from mlindex.index.root import SourceMeta
from mlindex.manifests import Piece, Runner, find_inputs, scan
from mlindex.scepter.importing import ScepterLists
from mlindex.storage import Location
from mlindex.wording import counted, in_bytes


class SourceBuild:
    """Finds the source's new inputs. If there are any, call `read`, `divide` and `finish`."""

    def __init__(
        self, name: str, inputs: Any, settings: Settings, transaction: Transaction, report: Report
    ) -> None:
        self.name = name
        self._settings, self._folder, self._report = settings, transaction.folder, report
        self._old = transaction.source(name)
        self._ledger = None
        self._shaping, self._attributes = settings.shaping, settings.attributes
        self._partitions: list[Partition] = []
        self._notes: list[str] = []
        self._rows_read = 0
        self._lists = lists = inputs if isinstance(inputs, ScepterLists) else None
        with self._named_errors():
            found = lists.inputs if lists else find_inputs(inputs, settings.storage_options)
            self.inputs = found
            if self._old is not None:
                self._ledger = Ledger.read(self._folder, self._old)
                self._shaping = self._ledger.continued(settings.shaping)
                self._attributes = _unchanged(self._old.attributes, settings.attributes)
                self.inputs = self._ledger.unseen(found)
            if settings.bucket_attributes and self._shaping.bucket is None:
                raise ArgumentError("It has bucket_attributes, but no bucket.")
        if known := len(found) - len(self.inputs):
            self._notes.append(f"skipped {counted(known, 'file')} that it already has")

    @property
    def input_bytes(self) -> int:
        return sum(one.size for one in self.inputs)

    @property
    def new_rows(self) -> int:
        return sum(partition.new_rows for partition in self._partitions)

    def read(self, run: Runner, scratch: Location, writer: str) -> None:
        """Make the first pass over the inputs, and check the options against their fields."""
        rejects = self._folder / f"rejects/{quote(self.name, safe='')[:64]}-{writer[:8]}.jsonl"
        stage = self._report.stage(f"Reading {self.name}", self.input_bytes, "B")
        with self._named_errors(), stage as progress:
            self._scan = (self._lists.scan if self._lists else scan)(
                self.inputs,
                self._settings.reading,
                run=run,
                scratch=scratch,
                rejects=rejects,
                schema=self._ledger.schema if self._ledger else None,
                progress=progress,
            )
            self._schema = self._shaping.stored_schema(self._scan.schema)
            self._check_names()
        self._rows_read = sum(piece.rows for piece in self._scan.pieces)
        self._notes += self._scan.notes
        self._notes.append("fields: " + ", ".join(f"{f.name} ({f.type})" for f in self._schema))
        if self._scan.rejected:
            note = f"rejected {counted(self._scan.rejected, 'bad row')}, listed in {rejects}"
            self._notes.append(note)
            if not self._report.shown:
                self._report.warn(f"Source {self.name!r} {note}.")

    def divide(self, journal: Journal, scratch: Location) -> list[Partition]:
        """Filter, bucket and shuffle the records, and return the partitions that get some."""
        pieces = [piece for piece in self._scan.pieces if piece.rows]
        found = {"": pieces} if pieces else {}
        with self._named_errors():
            if pieces and self._shaping.moves_rows:
                found = reshape(
                    pieces,
                    self._shaping,
                    self._scan.schema,
                    first_row=self._old.rows if self._old else 0,
                    scratch=scratch,
                    journal=journal,
                    stage=partial(self._report.stage, f"Shaping {self.name}"),
                )
            self._partitions = self._merged(found)
        self._describe_shaping()
        return [partition for partition in self._partitions if partition.pieces]

    def finish(self) -> SourceMeta:
        """Once the partitions are written, store the ledger and describe the source."""
        files = dict(self._ledger.files) if self._ledger else {}
        files.update((one.name, one.stamp) for one in self.inputs if one.name)
        digests = {partition.bucket or "": partition.digest for partition in self._partitions}
        ledger = Ledger(files, self._scan.schema, self._shaping, digests)
        return SourceMeta(
            self.name,
            self._schema,
            tuple(partition.meta for partition in self._partitions if partition.meta),
            self._attributes,
            str(self._shaping.bucket) if self._shaping.bucket else None,
            ledger.write(self._folder),
        )

    def summary(self) -> list[str]:
        head = f"{self.name}: {counted(self.new_rows, 'new record' if self._old else 'record')}"
        if files := sum(one.name is not None for one in self.inputs):
            head += f" from {counted(files, 'file')} ({in_bytes(self.input_bytes)})"
        return [head, *(f"  {note}" for note in self._notes)]

    def _merged(self, found: Mapping[str, list[Piece]]) -> list[Partition]:
        """The old partitions and the new ones, in their final order."""
        old = {p.bucket or "": p for p in self._old.partitions} if self._old else {}
        names = list({*old, *found})
        if bucketing := self._shaping.bucket:
            bucketing.check_count(len(names))
            names = bucketing.ordered(names)
        partitions = []
        for name in names:
            attributes = self._bucket_attributes(name)
            if name in old:
                attributes = _unchanged(old[name].attributes, attributes)
            digest = self._ledger.digests[name] if self._ledger and name in old else Digest()
            bucket, pieces = name if bucketing else None, found.get(name, [])
            partitions.append(
                Partition(self._schema, bucket, attributes, pieces, old.get(name), digest)
            )
        return partitions

    def _bucket_attributes(self, name: str) -> Mapping[str, Any]:
        own = self._shaping.bucket.attributes(name) if self._shaping.bucket else {}
        return {**own, **self._settings.bucket_attributes.get(name, {})}

    def _check_names(self) -> None:
        fields = self._schema.names
        buckets = (NULL_BUCKET, *self._settings.bucket_attributes)
        for attributes in (self._attributes, *map(self._bucket_attributes, buckets)):
            for name in attributes.keys() & fields:
                raise ArgumentError(
                    f"The attribute {name!r} would hide the field of that name. Rename one of "
                    "them, or leave the field out with --columns."
                )

    def _describe_shaping(self) -> None:
        shaping, source = self._shaping, f"Source {self.name!r}"
        conditions = " and ".join(map(str, shaping.where))
        if conditions:
            dropped = counted(self._rows_read - self.new_rows, "record")
            self._notes.append(f"dropped {dropped}, keeping those where {conditions}")
        if shaping.bucket:
            self._notes.append(f"{counted(len(self._partitions), 'bucket')} by {shaping.bucket}")
        if shaping.seed is not None:
            self._notes.append(f"shuffled with seed {shaping.seed}")
        if not self._partitions:
            self._report.warn(f"{source} is empty: {self.why_empty()}.")
        sizes = {partition.bucket: partition.new_rows for partition in self._partitions}
        if sizes.get(NULL_BUCKET):
            self._report.warn(
                f"{source} has {counted(sizes[NULL_BUCKET], 'record')} without a value to bucket "
                f"by, in the bucket {NULL_BUCKET!r}. --where can drop them."
            )
        if unused := [name for name in self._settings.bucket_attributes if name not in sizes]:
            self._report.warn(f"{source} has attributes for {unused[0]!r}, but no such bucket.")

    def why_empty(self) -> str:
        if self._rows_read:
            return f"--where dropped all of its {counted(self._rows_read, 'record')}"
        return "it has no records"

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (ArgumentError, ManifestError) as error:
            error.args = (f"Source {self.name!r}: {error}",)
            raise


def _unchanged(old: Mapping[str, Any], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The old attributes, which an append may repeat but not change: old records have them too."""
    for name, value in given.items():
        if name not in old or old[name] != value:
            was = json.dumps(old[name]) if name in old else "not set"
            raise ArgumentError(
                f"The attribute {name!r} is {was}, and an append cannot make it "
                f"{json.dumps(value)}. Add a new source, or build again with --overwrite."
            )
    return old
