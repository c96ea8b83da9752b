"""Indexes as a build's inputs: their records, and what else carries over."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mlindex.builder.ledger import Ledger
from mlindex.builder.options import Options
from mlindex.builder.spills import Place
from mlindex.builder.stored import StoredSource
from mlindex.errors import ArgumentError
from mlindex.index.root import TRAIN
from mlindex.inputs import Input
from mlindex.stages.records import Records, concatenated
from mlindex.stages.splits import Splitting
from mlindex.stages.tables import records_of
from mlindex.wording import option


class Derived:
    """The stored sources that one new source is made of, in order."""

    def __init__(self, sources: Sequence[StoredSource]) -> None:
        self.sources = sources

    @property
    def inputs(self) -> list[Input]:
        return [source.input for source in self.sources]

    def among(self, inputs: Iterable[Input]) -> "Derived":
        names = {one.name for one in inputs}
        return Derived([source for source in self.sources if source.input.name in names])

    def records(self) -> tuple[Records, list[Place]]:
        """The records of every split, and the place that each piece comes from."""
        places = [
            Place("", partition.split, partition.bucket or "")
            for source in self.sources
            for partition, _ in source.pieces()
        ]
        return concatenated([(str(one), records_of(one)) for one in self.sources]), places

    def splitting(self, options: Options) -> Splitting | None:
        """The rule of the splits that carry over, for the fields after `options` rename them."""
        rules = [_splitting_of(source) for source in self.sources]
        rule: Splitting | None = self._agreed(
            rules, "were split in different ways, so a key could end up in two splits", "holdout"
        )
        return rule and rule.renamed(options.get("rename", ()))

    def bucket_by(self) -> str | None:
        specs = [source.meta.bucket_by for source in self.sources]
        spec: str | None = self._agreed(specs, "have different buckets", "bucket")
        return spec

    def attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The sources' attributes, with those `given` in place of theirs."""
        every = [source.meta.attributes for source in self.sources]
        for name in {name for some in every for name in some} - given.keys():
            values = [json.dumps(some.get(name), sort_keys=True) for some in every]
            self._agreed(values, f"differ in the attribute {name!r}", "attributes", "--attr")
        return {**every[0], **given}

    def bucket_attributes(self) -> dict[str, Mapping[str, Any]]:
        partitions = (p for source in reversed(self.sources) for p in source.meta.partitions)
        return {p.bucket: p.attributes for p in partitions if p.bucket is not None}

    def _agreed(
        self, values: Sequence[Any], differ: str, name: str, flag: str | None = None
    ) -> Any:
        for source, value in zip(self.sources, values, strict=True):
            if value != values[0]:
                raise ArgumentError(
                    f"It is made of {self.sources[0]} and {source}, which {differ}. Give them the "
                    f"same with {option(name, flag=flag)}, or keep them as two sources."
                )
        return values[0]


def _splitting_of(source: StoredSource) -> Splitting | None:
    ledger = Ledger.read(source.folder, source.meta) if source.meta.ledger else None
    if ledger is not None:
        return ledger.stored_splitting(source.meta.schema)
    return Splitting(None) if any(p.split != TRAIN for p in source.meta.partitions) else None
