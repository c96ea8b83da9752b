"""The sampler of any `index_file`, without torch."""

import inspect
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, TypeAlias, get_args

from mlindex.errors import ArgumentError, StateError, unknown, warn, whole_number
from mlindex.index.index import Index, internals
from mlindex.order.phase import Epoch, Rules
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records.index_sampler import IndexSampler
from mlindex.samplers.records.layout import Layout
from mlindex.samplers.records.opening import IndexFile, open_index_file
from mlindex.samplers.records.shares import BatchSize, Blend
from mlindex.samplers.records.walking import Walk, require_walkable, walk_weights
from mlindex.samplers.stepped import SteppedSampler, require_same
from mlindex.scepter.records import DEFAULT_IMAGE_SIZE, Finisher, Form, ScepterOptions
from mlindex.storage import StorageOptions
from mlindex.stream.options import ReadOptions

RecordFormat: TypeAlias = Literal["dict", "arrow", "scepter"]


class FileSampler(IndexSampler):
    """An `IndexSampler` that opens its file and heeds SCEPTER's options.

    A multi-level index of SCEPTER's cannot be opened as an `Index`. Then a `Walk` supplies the
    batches, and there is no attribute `index`.
    """

    def __init__(
        self,
        index_file: IndexFile,
        batch_size: BatchSize,
        ranks: Ranks,
        rules: Rules,
        blend: Blend,
        layout: Layout,
        read: ReadOptions,
        *,
        record_format: RecordFormat,
        storage_options: StorageOptions | None,
        scepter: Mapping[str, Any],
        bucket: str | None = None,
    ) -> None:
        if record_format not in get_args(RecordFormat):
            raise unknown("record_format", record_format, get_args(RecordFormat))
        if not isinstance(read, ReadOptions):
            raise ArgumentError(f"read must be a ReadOptions, not {read!r}.")
        options = ScepterOptions.of(scepter, inspect.signature(type(self)).parameters)
        arrow, as_text = record_format == "arrow", record_format == "scepter"
        if arrow and options.change_records:
            raise ArgumentError(
                f"{options.change_records[0]} does not apply to record_format='arrow'. Use "
                "`prefixes`, or another format."
            )
        opened = open_index_file(
            index_file, storage_options, read.retry_policy, options, as_text=as_text, bucket=bucket
        )
        self._opened = opened
        self._walk: Walk | None = None
        self._finisher: Finisher | None = None
        if arrow and isinstance(opened.data, Index):
            layout = replace(layout, columns=layout.columns or options.fields)
            super().__init__(opened.data, batch_size, ranks, rules, blend, layout, read, arrow=True)
            return

        options = replace(options, oss_prefix=options.oss_prefix or opened.oss_prefix)
        if opened.lines and not (layout.with_source or layout.columns or options.image_size):
            options = replace(options, image_size=[DEFAULT_IMAGE_SIZE] * 2)
        form: Form = "dict" if not as_text else "multi" if layout.with_source else "single"
        with_source = layout.with_ids or (layout.with_source and not as_text)
        if isinstance(opened.data, Index):
            if not (as_text or options.fields or options.change_records):
                super().__init__(opened.data, batch_size, ranks, rules, blend, layout, read)
                return
            layout = replace(layout, with_source=True)
            super().__init__(opened.data, batch_size, ranks, rules, blend, layout, read)
            sources = internals(opened.data)[1].sources
            fields = {source.name: source.schema.names for source in sources}
            names = {track.source for tracks in self._stages.values() for track in tracks}
            drawn = [
                (source.name, {**source.attributes, **partition.attributes})
                for source in sources
                for partition in source.partitions
                if source.name in names
            ]
        else:
            assert opened.lines is not None
            lacking = {"record_format='arrow'": arrow, "Bucketing": bucket is not None}
            require_walkable(opened, batch_size, rules, blend, layout, lacking)
            SteppedSampler.__init__(self, ranks)
            self.seed, self.batch_size = whole_number("seed", rules.seed, None), batch_size
            weights, entries = walk_weights(opened.data, blend), opened.data.entries
            self._walk = Walk(opened.data, opened.lines, weights, ranks, rules, batch_size, layout)
            fields = {entry.source: list(opened.lines.fields) for entry in entries}
            drawn = [(e.source, e.attributes) for e, n in zip(entries, weights, strict=True) if n]

        path_field = "img_path" if bucket and "img_path" in (options.fields or ()) else None
        self._finisher = Finisher(
            options, form, fields, with_source=with_source, path_field=path_field
        )
        for source, attributes in drawn:
            self._finisher.check(source, attributes)
        if self._walk:
            warn(
                f"{self._walk.index.location} holds no counts, so it is drawn with replacement, as "
                "in SCEPTER: there are no epochs, ranks overlap, records of short lists come more "
                "often, shares are not exact, and reads are neither checked nor made ahead. To "
                f"convert it, run: {opened.command}"
            )

    def stats(self) -> dict[str, Any]:
        return self._walk.stats() if self._walk else super().stats()

    def _items_from(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        batches = self._walk.batches(step) if self._walk else super()._items_from(step, stop)
        return batches if self._finisher is None else _finished(batches, self._finisher)

    def _epoch_at(self, step: int) -> Epoch | None:
        return None if self._walk else super()._epoch_at(step)

    def _largest_step(self) -> int:
        return self._walk.size * self.num_replicas if self._walk else super()._largest_step()

    def _state(self, step: int) -> dict[str, Any]:
        return {"seed": self.seed, "walk": self._walk.name} if self._walk else super()._state(step)

    def _restore(self, state: Mapping[str, Any], step: int) -> None:
        if state.get("walk") != (self._walk.name if self._walk else None):
            raise StateError(
                "The state is for other data: a multi-level index of SCEPTER's shares states only "
                "with itself, and not with its conversion."
            )
        if self._walk:
            require_same(state, seed=self.seed)
        else:
            super()._restore(state, step)


def require_index(sampler: FileSampler) -> IndexSampler:
    """For the rest of the package: `sampler`, if it has an `Index` and not just a walker."""
    if sampler._walk:
        raise ArgumentError(
            f"{sampler._walk.index.location} is a multi-level index of SCEPTER's, which holds no "
            f"counts. Convert it first: {sampler._opened.command}"
        )
    return sampler


def _finished(batches: Generator[Any, None, None], finish: Finisher) -> Generator[Any, None, None]:
    with closing(batches):
        yield from map(finish, batches)
