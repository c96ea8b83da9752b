"""The samplers of an index's records."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from mlindex.errors import ArgumentError, unknown
from mlindex.index.index import Index, index_folder
from mlindex.index.root import read_root
from mlindex.order.phase import Mix, Rules
from mlindex.samplers.base import BaseSampler
from mlindex.samplers.index_sampler import IndexSampler
from mlindex.samplers.layout import Layout
from mlindex.samplers.ranks import find_ranks
from mlindex.samplers.shares import BatchSize, Blend, Probabilities
from mlindex.storage import Location, StorageOptions
from mlindex.stream.options import ReadOptions

IndexFile: TypeAlias = str | os.PathLike[str] | Index
RecordFormat: TypeAlias = Literal["dict", "arrow"]

_DEFAULT_READ = ReadOptions()


class MultiLevelBatchSampler(IndexSampler, BaseSampler[Any]):
    """Batches of an index's records, read lazily. Give it to a DataLoader as `batch_sampler`.

    In each pass every record is drawn once, over all ranks together. A batch holds one source and
    one bucket, and those are drawn so that their passes take equally long.

    Args:
        index_file: An index's path or URL, or an `Index`.
        batch_size: Records for each rank: a number, or a mapping from source or (source, bucket).
        rank: This process in the data-parallel group. By default it is detected.
        seed: Decides the order. It must be the same on every rank.
        num_replicas: The size of the data-parallel group. By default it is detected.
        endless: Whether to go on from pass to pass. Otherwise an iteration is one epoch.
        shuffle: If false, rows come in their stored order.
        drop_last: With `endless=False`, whether to drop each partition's short last step.
        with_ids: Whether to add `__source__` and `__row__`, which find a record in the index.
        columns: The fields and attributes to keep.
        prefixes: Text to put before the values of some fields.
        record_format: "dict" for a list of dicts, or "arrow" for a RecordBatch.
        read: Lanes, memory, disk cache and retries.
        storage_options: fsspec's options for the index's store.
    """

    def __init__(
        self,
        index_file: IndexFile,
        batch_size: BatchSize,
        rank: int | None = None,
        seed: int = 8888,
        *,
        num_replicas: int | None = None,
        endless: bool = True,
        shuffle: bool = True,
        drop_last: bool = False,
        with_ids: bool = False,
        columns: Sequence[str] | None = None,
        prefixes: Mapping[str, str] | None = None,
        record_format: RecordFormat = "dict",
        read: ReadOptions = _DEFAULT_READ,
        storage_options: StorageOptions | None = None,
    ) -> None:
        super().__init__(
            _opened(index_file, storage_options, read),
            batch_size,
            find_ranks(rank, num_replicas),
            Rules(seed, "batch", shuffle, endless, drop_last),
            Blend(),
            Layout(columns, prefixes, with_ids=with_ids),
            read,
            arrow=_is_arrow(record_format),
        )


class MultiLevelBatchSamplerMultiSource(IndexSampler, BaseSampler[Any]):
    """`MultiLevelBatchSampler` with a say in how sources mix. Records gain `__source__`.

    Shares are exact at the end of every window of 1,024 steps. Give at most one of
    `probabilities`, `weights` and `temperature`.

    Args:
        select_sources: The sources to draw. By default, all.
        probabilities: Each source's share of the steps, in any scale; one left out is not drawn.
            Or a curriculum, `{first_step: {source: share}}`.
        weights: Multipliers on the sources' sizes; one left out has 1.
        temperature: Shares in proportion to `size ** (1 / temperature)`.
        mix: What picks a source: each step ("batch"), each rank's batch ("rank"), or each record
            ("record").
    """

    def __init__(
        self,
        index_file: IndexFile,
        batch_size: BatchSize,
        rank: int | None = None,
        seed: int = 8888,
        *,
        select_sources: str | Iterable[str] | None = None,
        probabilities: Probabilities | None = None,
        weights: Mapping[str, float] | None = None,
        temperature: float | None = None,
        mix: Mix = "batch",
        num_replicas: int | None = None,
        endless: bool = True,
        shuffle: bool = True,
        drop_last: bool = False,
        with_ids: bool = False,
        columns: Sequence[str] | None = None,
        prefixes: Mapping[str, str] | None = None,
        record_format: RecordFormat = "dict",
        read: ReadOptions = _DEFAULT_READ,
        storage_options: StorageOptions | None = None,
    ) -> None:
        super().__init__(
            _opened(index_file, storage_options, read),
            batch_size,
            find_ranks(rank, num_replicas),
            Rules(seed, mix, shuffle, endless, drop_last),
            Blend(select_sources, probabilities, weights, temperature),
            Layout(columns, prefixes, with_source=True, with_ids=with_ids),
            read,
            arrow=_is_arrow(record_format),
        )


def _opened(index_file: IndexFile, options: StorageOptions | None, read: ReadOptions) -> Index:
    if not isinstance(read, ReadOptions):
        raise ArgumentError(f"read must be a ReadOptions, not {read!r}.")
    if isinstance(index_file, Index):
        return index_file
    folder = index_folder(Location.of(index_file, options, read.retry_policy))
    return Index(folder, read_root(folder))


def _is_arrow(record_format: str) -> bool:
    if record_format not in get_args(RecordFormat):
        raise unknown("record_format", record_format, get_args(RecordFormat))
    return record_format == "arrow"
