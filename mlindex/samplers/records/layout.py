"""What the records of a sampler hold, checked against the sources that it draws."""

import importlib.util
import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, unknown
from mlindex.index.index import Index
from mlindex.index.packs import check_drawn_tokenizers
from mlindex.index.records import RecordMaker
from mlindex.index.root import SourceMeta
from mlindex.order.phase import PartitionName
from mlindex.samplers.opening import Opened
from mlindex.samplers.records.arguments import MultiSourceArguments, RecordArguments
from mlindex.scepter.lists import ScepterIndex
from mlindex.scepter.records import DEFAULT_IMAGE_SIZE, Finisher, ScepterOptions
from mlindex.storage.web_records import is_on_the_web, marked
from mlindex.stream.formats import tensor_schema
from mlindex.stream.partition import Partition
from mlindex.wording import option


class RecordLayout:
    """What a sampler's records hold, and in which format its batches come.

    A column or prefix applies to the sources that have that field or attribute. `finisher` applies
    SCEPTER's options, if there are any.
    """

    def __init__(self, given: RecordArguments, scepter: ScepterOptions, opened: Opened) -> None:
        data, is_multi = opened.data, isinstance(given, MultiSourceArguments)
        self.record_format = given.record_format if given.in_columns else "dict"
        self.columns = given.columns or (scepter.fields if given.in_columns else given.columns)
        self.prefixes, self._mix_tokenizers = given.prefixes, given.mix_tokenizers
        self._with_ids, self._with_seeds = given.with_ids, given.with_seeds
        self._web_prefixes = None  # If the index is on the web, what the user puts before paths.
        if is_on_the_web(data.folder if isinstance(data, Index) else data.location):
            own = given.prefixes.values() if isinstance(given.prefixes, Mapping) else ()
            self._web_prefixes = tuple(filter(None, [*own, scepter.path_prefix]))
        self.finisher = None if given.in_columns else _finisher(given, scepter, opened)
        self._with_source = is_multi or given.with_ids or self.finisher is not None

    def finished(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """`batches` as they are handed out. None stands for a step that this rank sits out."""
        with closing(batches):
            for batch in batches:
                if batch is not None and self.finisher:
                    batch = self.finisher(batch)
                if batch is not None and self._web_prefixes is not None:
                    batch = marked(batch, self._web_prefixes)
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
                    with_source=self._with_source,
                    with_row=self._with_ids,
                    with_seed=self._with_seeds,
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
        if not self._mix_tokenizers:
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
        if self.finisher:
            for one in sources:
                for partition in one.partitions:
                    self.finisher.check(one.name, {**one.attributes, **partition.attributes})


def _finisher(given: RecordArguments, scepter: ScepterOptions, opened: Opened) -> Finisher | None:
    is_multi, as_text = isinstance(given, MultiSourceArguments), given.record_format == "scepter"
    scepter = replace(scepter, oss_prefix=scepter.oss_prefix or opened.oss_prefix)
    if opened.lines and not (is_multi or given.columns or scepter.image_size):
        scepter = replace(scepter, image_size=[DEFAULT_IMAGE_SIZE] * 2)
    if isinstance(opened.data, ScepterIndex):
        assert opened.lines is not None
        fields = {entry.source: list(opened.lines.fields) for entry in opened.data.entries}
    elif as_text or scepter.fields or scepter.change_records:
        fields = {source.name: source.schema.names for source in opened.data.root.sources}
    else:
        return None
    return Finisher(
        scepter,
        "dict" if not as_text else "multi" if is_multi else "single",
        fields,
        with_source=given.with_ids or (is_multi and not as_text),
        path_field="img_path" if given.bucket and "img_path" in (scepter.fields or ()) else None,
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
