"""The arguments of the samplers of records, which constructors, configs and commands all fill.

`MultiLevelBatchSampler` and its kin document them. Nothing here needs torch.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, TypeAlias, get_args

from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.order.phase import Mix, Rules
from mlindex.order.schedule import DEFAULT_WINDOW, WINDOW
from mlindex.samplers.arguments import checked_window, from_block
from mlindex.samplers.opening import IndexFile
from mlindex.samplers.records.budget import Budget
from mlindex.samplers.records.shares import Blend
from mlindex.scepter.lists import size_pair
from mlindex.storage import StorageOptions
from mlindex.stream.options import ReadOptions
from mlindex.stream.packs import SeqLen
from mlindex.wording import option

RecordFormat: TypeAlias = Literal["dict", "arrow", "numpy", "torch", "scepter"]

_DEFAULT_READ = ReadOptions()


BatchSize: TypeAlias = int | Budget | Mapping[Any, int | Budget]


@dataclass(frozen=True)
class RecordArguments:
    """What every sampler of records takes. None leaves a choice to the data, or to a state."""

    index_file: IndexFile
    batch_size: BatchSize
    rank: int | None = None
    seed: int = 8888
    _: KW_ONLY
    num_replicas: int | None = None
    check_ranks: bool = True
    split: str | None = None
    mix: Mix | None = None
    endless: bool | None = None
    shuffle: bool = True
    drop_last: bool = False
    padding: bool | None = None
    min_bucket: int | None = None
    window: int | None = None
    seq_len: SeqLen = None
    mix_tokenizers: bool = False
    with_ids: bool = False
    with_seeds: bool = False
    columns: Sequence[str] | None = None
    prefixes: Mapping[str, str] | None = None
    record_format: RecordFormat = "dict"
    read: ReadOptions = _DEFAULT_READ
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

    def __post_init__(self) -> None:
        """The checks that need no data."""
        whole_number("seed", self.seed, None)
        if self.mix not in (None, *get_args(Mix)):
            raise unknown("mix", self.mix, get_args(Mix))
        if self.record_format not in get_args(RecordFormat):
            raise unknown("record_format", self.record_format, get_args(RecordFormat))
        for field in dataclasses.fields(self):
            value, is_switch = getattr(self, field.name), field.type in (bool, bool | None)
            if is_switch and value not in (True, False, field.default):
                raise ArgumentError(f"{field.name} must be True or False, not {value!r}.")
        if self.min_bucket is not None:
            whole_number("min_bucket", self.min_bucket, 1)
        if self.window is not None:
            checked_window(self.window)
        if not isinstance(self.read, ReadOptions):
            raise ArgumentError(f"read must be a ReadOptions, not {self.read!r}.")

    @property
    def blend(self) -> Blend:
        return Blend()

    @property
    def bucket(self) -> str | None:
        """The buckets that the data must have, or get when it is converted."""
        return None

    @property
    def in_columns(self) -> bool:
        return self.record_format not in ("dict", "scepter")

    @property
    def endless_for(self) -> str | None:
        """An argument that only an endless job can have, if one was given."""
        blend = self.blend
        needs = [*blend.given, *(n for n in ("share_by", "max_passes") if getattr(blend, n))]
        needs += [option("mix", "rank")] if self.mix == "rank" else []
        return needs[0] if needs else None

    def rules(self, seed: int, *, held_out: bool) -> Rules:
        """Those of a job that has loaded no state."""
        needing = self.endless_for
        endless = bool((needing or not held_out) if self.endless is None else self.endless)
        if needing and not endless:
            raise not_in_epochs(needing, is_chosen=True)
        if self.blend.max_passes and self.mix == "rank":
            raise ArgumentError(no_limits_by_rank())
        if endless and self.padding is not None and not self.padding:
            raise ArgumentError(
                f"{option('padding', False)} lets ranks make unequal steps in an epoch, so it "
                f"needs {option('endless', False)}."
            )
        # An epoch is exact with any window, and the largest mixes its partitions best.
        window = int(self.window or (DEFAULT_WINDOW if endless else WINDOW))
        drop_last = bool(self.drop_last) and not endless  # An endless job has no short step.
        return Rules(seed, self.mix or "batch", bool(self.shuffle), endless, drop_last, window)


@dataclass(frozen=True)
class MultiSourceArguments(RecordArguments, Blend):
    @property
    def blend(self) -> Blend:
        return Blend(**{one.name: getattr(self, one.name) for one in dataclasses.fields(Blend)})


@dataclass(frozen=True, kw_only=True)
class ResolutionArguments(RecordArguments):
    renamed_keys: ClassVar[Mapping[str, str]] = {"index_file": "DATA_FILE"}

    max_reso: int | Sequence[int] = (1024, 1024)
    min_bucket_reso: int = 256
    max_bucket_reso: int = 1024
    bucket_reso_steps: int = 64
    bucket_no_upscale: bool = False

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


def not_in_epochs(argument: str, *, is_chosen: bool) -> ArgumentError:
    why = (
        option("endless", False) if is_chosen else f"Without {option('endless', True)}, this split"
    )
    return ArgumentError(f"{why} draws each record once an epoch, so it excludes {argument}.")


def no_limits_by_rank() -> str:
    return (
        f"{option('max_passes')} needs {option('mix', 'batch')} or 'record': with 'rank', a source "
        "could stop only at the end of a window."
    )


def with_objects(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A config's `arguments`, with a `ReadOptions` and `Budget`s in place of their blocks."""
    made = dict(arguments)
    if isinstance(made.get("read"), Mapping):
        made["read"] = from_block(ReadOptions, "READ", made["read"])
    return made | {"batch_size": _with_budgets(made["batch_size"])}


def _with_budgets(size: Any) -> Any:
    if not isinstance(size, Mapping):
        return size
    # A source may be called FIELD too, but its batch size is never text.
    if any(str(key).upper() == "FIELD" and isinstance(size[key], str) for key in size):
        return from_block(Budget, "a budget", size)
    return {key: _with_budgets(own) for key, own in size.items()}
