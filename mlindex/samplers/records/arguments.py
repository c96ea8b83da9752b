"""The arguments of the samplers of records. Configs and commands make steps of them without torch.

`MultiLevelBatchSampler` and its kin document them.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from mlindex.errors import ArgumentError, whole_number
from mlindex.order.phase import Mix, Rules
from mlindex.order.schedule import WINDOW
from mlindex.samplers.records.budget import BatchSize
from mlindex.samplers.records.opening import IndexFile
from mlindex.samplers.records.shares import Blend, Probabilities
from mlindex.scepter.lists import size_pair
from mlindex.storage import StorageOptions
from mlindex.stream.options import ReadOptions

RecordFormat: TypeAlias = Literal["dict", "arrow", "numpy", "torch", "scepter"]

DEFAULT_READ = ReadOptions()


@dataclass(frozen=True, kw_only=True)
class RecordArguments:
    """What every sampler of records takes."""

    batch_size: BatchSize
    rank: int | None = None
    seed: int = 8888
    num_replicas: int | None = None
    split: str | None = None
    endless: bool = True
    shuffle: bool = True
    drop_last: bool = False
    min_bucket: int | None = None
    window: int = WINDOW
    with_ids: bool = False
    with_seeds: bool = False
    columns: Sequence[str] | None = None
    prefixes: Mapping[str, str] | None = None
    record_format: RecordFormat = "dict"
    read: ReadOptions = DEFAULT_READ
    storage_options: StorageOptions | None = dataclasses.field(default=None, repr=False)
    # SCEPTER's
    fields: Sequence[str] | None = None
    delimiter: str | None = None
    image_size: int | Sequence[int] | None = None
    path_prefix: str | os.PathLike[str] | None = None
    prompt_prefix: str | None = None
    oss_prefix: str | None = None
    sub_resolution_map: Mapping[str, Any] | None = None
    kargs: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From a constructor's `locals()`."""
        return cls(**{field.name: given[field.name] for field in dataclasses.fields(cls)})

    @property
    def file(self) -> IndexFile:
        raise NotImplementedError

    @property
    def rules(self) -> Rules:
        return Rules(self.seed, "batch", self.shuffle, self.endless, self.drop_last, self.window)

    @property
    def blend(self) -> Blend:
        return Blend(min_bucket=self.min_bucket)

    @property
    def bucket(self) -> str | None:
        """The buckets that the data must have, or get when it is converted."""
        return None


@dataclass(frozen=True, kw_only=True)
class SingleSource(RecordArguments):
    index_file: IndexFile

    @property
    def file(self) -> IndexFile:
        return self.index_file


@dataclass(frozen=True, kw_only=True)
class MultiSource(SingleSource):
    select_sources: str | Iterable[str] | None = None
    probabilities: Probabilities | None = None
    weights: Mapping[str, float] | None = None
    temperature: float | None = None
    share_by: str | None = None
    max_passes: Mapping[str, float] | None = None
    mix: Mix = "batch"

    @property
    def rules(self) -> Rules:
        return super().rules._replace(mix=self.mix)

    @property
    def blend(self) -> Blend:
        return Blend(
            self.select_sources,
            self.probabilities,
            self.weights,
            self.temperature,
            self.share_by,
            self.max_passes,
            self.min_bucket,
        )


@dataclass(frozen=True, kw_only=True)
class ByResolution(RecordArguments):
    data_file: IndexFile
    max_reso: int | Sequence[int] = (1024, 1024)
    min_bucket_reso: int = 256
    max_bucket_reso: int = 1024
    bucket_reso_steps: int = 64
    bucket_no_upscale: bool = False

    @property
    def file(self) -> IndexFile:
        return self.data_file

    @property
    def bucket(self) -> str:
        if self.bucket_no_upscale:
            raise ArgumentError(
                "BUCKET_NO_UPSCALE is not supported: every bucket has about the area of MAX_RESO. "
                "Leave small images out with `mlindex build --where 'width>=N'`."
            )
        if (sides := size_pair(self.max_reso)) is None:
            raise ArgumentError(
                f"MAX_RESO must be a side or [width, height], not {self.max_reso!r}."
            )
        step = whole_number("BUCKET_RESO_STEPS", self.bucket_reso_steps, 1)
        low = whole_number("MIN_BUCKET_RESO", self.min_bucket_reso, step)
        high = whole_number("MAX_BUCKET_RESO", self.max_bucket_reso, low)
        size = "x".join(map(str, dict.fromkeys(sides)))
        return f"aspect:{size},min={low},max={high},step={step}"
