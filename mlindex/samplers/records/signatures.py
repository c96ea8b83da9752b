"""The arguments of the samplers of records, without torch. The public classes add only torch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mlindex.errors import ArgumentError, whole_number
from mlindex.index.index import internals
from mlindex.order.phase import Mix, Rules
from mlindex.samplers.ranks import find_ranks
from mlindex.samplers.records.file_sampler import FileSampler, RecordFormat
from mlindex.samplers.records.layout import Layout
from mlindex.samplers.records.opening import IndexFile
from mlindex.samplers.records.shares import BatchSize, Blend, Probabilities
from mlindex.scepter.lists import size_pair
from mlindex.storage import StorageOptions
from mlindex.stream.options import ReadOptions

_DEFAULT_READ = ReadOptions()


class SingleSource(FileSampler):
    """See `MultiLevelBatchSampler`."""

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
        **scepter: Any,
    ) -> None:
        super().__init__(
            index_file,
            batch_size,
            find_ranks(rank, num_replicas),
            Rules(seed, "batch", shuffle, endless, drop_last),
            Blend(),
            Layout(columns, prefixes, with_ids=with_ids),
            read,
            record_format=record_format,
            storage_options=storage_options,
            scepter=scepter,
        )


class MultiSource(FileSampler):
    """See `MultiLevelBatchSamplerMultiSource`."""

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
        **scepter: Any,
    ) -> None:
        super().__init__(
            index_file,
            batch_size,
            find_ranks(rank, num_replicas),
            Rules(seed, mix, shuffle, endless, drop_last),
            Blend(select_sources, probabilities, weights, temperature),
            Layout(columns, prefixes, with_source=True, with_ids=with_ids),
            read,
            record_format=record_format,
            storage_options=storage_options,
            scepter=scepter,
        )


class ByResolution(FileSampler):
    """See `ResolutionBatchSampler`."""

    def __init__(
        self,
        data_file: IndexFile,
        batch_size: BatchSize,
        *,
        max_reso: int | Sequence[int] = (1024, 1024),
        min_bucket_reso: int = 256,
        max_bucket_reso: int = 1024,
        bucket_reso_steps: int = 64,
        bucket_no_upscale: bool = False,
        seed: int = 8888,
        rank: int | None = None,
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
        **scepter: Any,
    ) -> None:
        if bucket_no_upscale:
            raise ArgumentError(
                "BUCKET_NO_UPSCALE is not supported: every bucket has about the area of MAX_RESO. "
                "Leave small images out with `mlindex build --where 'width>=N'`."
            )
        bucket = _aspect_bucket(max_reso, min_bucket_reso, max_bucket_reso, bucket_reso_steps)
        super().__init__(
            data_file,
            batch_size,
            find_ranks(rank, num_replicas),
            Rules(seed, "batch", shuffle, endless, drop_last),
            Blend(),
            Layout(columns, prefixes, with_ids=with_ids),
            read,
            record_format=record_format,
            storage_options=storage_options,
            scepter=scepter,
            bucket=bucket,
        )
        for source in internals(self.index)[1].sources:
            # What follows the sizes only names the fields.
            if not f"{source.bucket_by},".startswith(f"{bucket},"):
                raise ArgumentError(
                    f"Source {source.name!r} of {self.index.url} has "
                    f"{f'the buckets {source.bucket_by}' if source.bucket_by else 'no buckets'}. "
                    f"Build it with --bucket {bucket}, or draw it as it is with "
                    "MultiLevelBatchSampler."
                )


def _aspect_bucket(target: Any, low: int, high: int, step: int) -> str:
    if (sides := size_pair(target)) is None:
        raise ArgumentError(f"MAX_RESO must be a side or [width, height], not {target!r}.")
    step = whole_number("BUCKET_RESO_STEPS", step, 1)
    low = whole_number("MIN_BUCKET_RESO", low, step)
    high = whole_number("MAX_BUCKET_RESO", high, low)
    size = "x".join(map(str, dict.fromkeys(sides)))
    return f"aspect:{size},min={low},max={high},step={step}"
