"""What the records of a sampler hold, checked against the sources that it draws."""

import importlib.util
import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, unknown
from mlindex.index.packs import check_drawn_tokenizers
from mlindex.index.records import RecordMaker
from mlindex.index.root import SourceMeta
from mlindex.order.phase import PartitionName
from mlindex.scepter.records import Finisher
from mlindex.storage.web_records import marked
from mlindex.stream.formats import tensor_schema
from mlindex.stream.partition import Partition
from mlindex.wording import option


@dataclass(frozen=True)
class RecordOptions:
    """What a sampler's records hold, and in which format its batches come.

    A column or prefix applies to the sources that have that field or attribute. `web_prefixes`
    is set if the index is on the web, and holds what the user puts before its paths.
    """

    columns: Sequence[str] | None = None
    prefixes: Mapping[str, str] | None = None
    with_source: bool = False
    with_ids: bool = False
    with_seeds: bool = False
    record_format: str = "dict"
    mix_tokenizers: bool = False
    web_prefixes: tuple[str, ...] | None = None

    def finished(
        self, batches: Generator[Any, None, None], finisher: Finisher | None
    ) -> Generator[Any, None, None]:
        """`batches` as they are handed out. None stands for a step that this rank sits out."""
        with closing(batches):
            for batch in batches:
                if batch is not None and finisher:
                    batch = finisher(batch)
                if batch is not None and self.web_prefixes is not None:
                    batch = marked(batch, self.web_prefixes)
                yield batch

    def partitions(self, sources: Iterable[SourceMeta]) -> dict[PartitionName, Partition]:
        found = {}
        for source in sources:
            firsts = itertools.accumulate((meta.rows for meta in source.partitions), initial=0)
            for meta, first_row in zip(source.partitions, firsts, strict=False):
                maker = RecordMaker(
                    source,
                    meta,
                    columns=self.columns,
                    prefixes=self.prefixes,
                    with_source=self.with_source or self.with_ids,
                    with_row=self.with_ids,
                    with_seed=self.with_seeds,
                    record_format=self.record_format,
                )
                found[source.name, meta.bucket] = Partition(source, meta, first_row, maker)
        return found

    def check(self, sources: Sequence[SourceMeta]) -> None:
        """Refuse bad options, and columns and prefixes that do not fit `sources`."""
        if self.record_format == "torch" and importlib.util.find_spec("torch") is None:
            raise MissingExtraError.of("record_format='torch'", "torch", "torch")
        if isinstance(self.columns, str) or not isinstance(self.columns, Sequence | None):
            raise ArgumentError(f"columns must be a list of names, not {self.columns!r}.")
        if not isinstance(self.prefixes, Mapping | None):
            raise ArgumentError(f"prefixes must map fields to text, not be {self.prefixes!r}.")
        if not self.mix_tokenizers:
            check_drawn_tokenizers(sources, self.columns)
        is_text = {source.name: _is_text(source) for source in sources}
        known = dict.fromkeys(name for names in is_text.values() for name in names)
        for name in [*(self.columns or ()), *(self.prefixes or ())]:
            if name not in known:
                raise unknown("field", name, known)
        if self.columns is not None and len(set(self.columns)) < max(1, len(self.columns)):
            raise ArgumentError(f"columns must name each field once, not be {self.columns!r}.")
        for source, names in is_text.items():
            if self.columns is not None and not names.keys() & set(self.columns):
                raise ArgumentError(f"Source {source!r} has none of the columns {self.columns!r}.")
            for name, prefix in (self.prefixes or {}).items():
                if not isinstance(prefix, str):
                    raise ArgumentError(f"prefixes[{name!r}] must be text, not {prefix!r}.")
                if not names.get(name, True):
                    raise ArgumentError(
                        f"{name!r} of {source!r} is not text, so it takes no prefix."
                    )


def check_mixable(partitions: Sequence[Partition], *, same_types: bool) -> None:
    """Refuse partitions whose records cannot share a batch."""
    firsts: dict[str | None, Partition] = {}
    for partition in partitions:
        name, first = partition.source.name, firsts.setdefault(partition.meta.bucket, partition)
        differing = set(first.maker.keys) ^ set(partition.maker.keys)
        if same_types and not differing:
            ours, theirs = _arrow_schema(first), _arrow_schema(partition)
            differing = {a.name for a, b in zip(ours, theirs, strict=True) if a != b}
        if differing:
            raise ArgumentError(
                f"{option('mix', 'record')} needs sources with the same fields, but "
                f"{first.source.name!r} and {name!r} differ in {sorted(differing)}. Pick common "
                f"ones with {option('columns')}."
            )


def _arrow_schema(partition: Partition) -> pa.Schema:
    maker = partition.maker
    schema = maker.arrow_schema(partition.source.schema)
    if maker.record_format == "arrow":
        return schema
    # The order of a dict's keys does not matter.
    schema = pa.schema(sorted(schema, key=lambda field: field.name))
    return tensor_schema(maker, schema) if maker.record_format == "torch" else schema


def _is_text(source: SourceMeta) -> dict[str, bool]:
    """Whether each field and attribute is text. A null may stand for text."""
    attributes = [source.attributes, *(partition.attributes for partition in source.partitions)]
    return {field.name: field.type in (pa.string(), pa.null()) for field in source.schema} | {
        name: isinstance(value, str | None) for group in attributes for name, value in group.items()
    }
